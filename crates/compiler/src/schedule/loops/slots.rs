//! The elements of a loop's buffers that each place keeps in registers from trip to trip.
//!
//! A written buffer is held in slots if all its accesses are at fixed offsets from the place. It is then
//! loaded before the first trip and stored after the last. Any other, such as a stack, stays in memory.

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::index::{Index, Var};
use millstream_kernel::{Builder, Reg, scalar};

use super::ownership::{Ownership, accesses};
use crate::nest::{BufferId, Expr, Nest, points};
use crate::schedule::{Evaluator, Point};

/// The buffer that holds a carried buffer's first value, or `None` for a buffer that only passes
/// values along within a trip.
pub type Start<'a> = &'a dyn Fn(BufferId) -> Option<BufferId>;

pub struct Slots(Vec<Slot>);

struct Slot {
    buffer: BufferId,
    dtype: DType,
    index: Index,
}

impl Slot {
    /// Whether all places have the same element, as with a counter.
    fn is_common(&self) -> bool {
        self.index.as_constant().is_some()
    }
}

impl Slots {
    /// `None` unless each place, which is one point of `lanes`, sees only what it wrote itself.
    pub fn of(nests: &[Nest], lanes: &[Var]) -> Option<Self> {
        let axes: Vec<_> =
            lanes.iter().map(|&it| Ownership::of(nests, it)).collect::<Option<_>>()?;
        let mut uses = nests.iter().flat_map(accesses).into_group_map_by(|it| it.buffer);
        let mut slots = Vec::new();
        for (&buffer, owner) in axes[0].owners.iter().sorted_by_key(|it| it.0) {
            let is_common =
                axes.iter().map(|it| it.owners[&buffer].run == 0).all_equal_value().ok()?;
            let uses = uses.remove(&buffer)?;
            if uses.iter().all(|it| it.index.is_affine() && it.guard.is_empty()) {
                let indices = uses.iter().map(|it| it.index).unique().cloned();
                slots.extend(indices.map(|index| Slot { buffer, dtype: owner.dtype, index }));
            } else if is_common && points(lanes) > 1 && uses.iter().any(|it| it.is_load) {
                // It stays in memory, where only the leading place writes it.
                return None;
            }
        }
        Some(Self(slots))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn position(&self, buffer: BufferId, index: &Index) -> Option<usize> {
        self.0.iter().position(|slot| slot.buffer == buffer && slot.index == *index)
    }

    /// The buffers that every place reads at the start, and the first place writes at the end.
    pub fn common_buffers(&self) -> impl Iterator<Item = BufferId> {
        self.0.iter().filter(|slot| slot.is_common()).map(|slot| slot.buffer).unique()
    }

    /// The first values at a place. It comes before any other use of the nests' buffers.
    pub fn load(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        nests: &[Nest],
        place: &Point,
        start: Start,
    ) -> Vec<Reg> {
        let signature = evaluator.signature;
        for nest in nests {
            for store in &nest.stores {
                let dtype = nest.exprs.dtype(store.value);
                if self.position(store.buffer, &store.index).is_none()
                    || start(store.buffer).is_some()
                {
                    signature.memory(b, store.buffer, scalar::storage(dtype), true);
                }
            }
        }
        let initial = self.0.iter().map(|slot| {
            let storage = scalar::storage(slot.dtype);
            let lanes = place.lanes().filter(|_| !slot.is_common()).map_or(1, |lanes| lanes.count);
            let Some(buffer) = start(slot.buffer) else { return b.zero(storage.lanes(lanes)) };
            let memory = signature.memory(b, buffer, storage, false);
            evaluator.read(b, &mut place.clone(), memory, &slot.index, None)
        });
        initial.collect()
    }

    /// Writes back the carried buffers. The place that `leads` writes those that are common.
    pub fn store(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        (place, leads): (&Point, Reg),
        values: &[Reg],
        start: Start,
    ) {
        for (slot, &value) in self.0.iter().zip(values).filter(|it| start(it.0.buffer).is_some()) {
            let storage = scalar::storage(slot.dtype);
            let memory = evaluator.signature.memory(b, slot.buffer, storage, true);
            let mask = slot.is_common().then_some(leads);
            evaluator.write(b, &mut place.clone(), memory, &slot.index, value, mask);
        }
    }

    /// `place`, where a nest's loads of slots have these values.
    pub fn enter(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        place: &Point,
        values: &[Reg],
    ) -> Point {
        let mut point = place.clone();
        for (id, expr) in evaluator.exprs().iter() {
            if let Expr::Load(load) = expr
                && let Some(slot) = self.position(load.buffer, &load.index)
            {
                evaluator.assume_stored(b, &mut point, id, values[slot]);
            }
        }
        point
    }

    /// Runs a nest at a place. The place that `leads` does the stores that are the same for all.
    pub fn step(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        nest: &Nest,
        (place, leads): (&Point, Reg),
        values: &mut [Reg],
    ) {
        let mut point = self.enter(b, evaluator, place, values);
        evaluator.values(b, &mut point, &nest.roots());
        for (position, store) in nest.stores.iter().enumerate() {
            match self.position(store.buffer, &store.index) {
                Some(slot) => values[slot] = evaluator.stored(b, &mut point, store.value),
                None if nest.outer.is_empty() => {
                    evaluator.store_all(b, &mut point.masked(Some(leads)), &[position]);
                }
                None => evaluator.store_all(b, &mut point, &[position]),
            }
        }
    }
}
