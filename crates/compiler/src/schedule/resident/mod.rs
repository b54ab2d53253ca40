//! Runs many trips of a loop in one kernel, where its work is independent along an axis: an
//! ensemble of small simulations, a fixed-point iteration, a recurrence for each channel.
//!
//! Each thread, or each lane of a CPU's vector, takes one place on the axis through all the trips.
//! What the body reads and writes at fixed offsets stays in registers.

mod ownership;

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::index::{Index, Var};
use millstream_kernel::{Builder, Reg, Scalar, scalar};

use super::{Evaluator, Job, Lanes, Point, Signature};
use crate::nest::{BufferId, Expr, Nest};
use crate::target::Machine;

/// With more places than this, a CPU is faster going through each trip's slice of a stack in order.
const STRIDED_PLACES: i64 = 2048;

/// A loop's body as nests whose only variable, if any, is the axis.
pub struct ResidentLoop {
    axis: Var,
    nests: Vec<Nest>,
    slots: Vec<Slot>,
}

/// An element of a buffer that a place keeps in a register.
#[derive(PartialEq)]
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

impl ResidentLoop {
    /// `body` is pointwise nests, in the order in which they run.
    pub fn of(body: &[Nest], machine: &Machine) -> Option<Self> {
        let found = ownership::find(body)?;
        let is_streamed = |index: &Index| !index.is_affine() && index.vars().contains(found.axis);
        let streams =
            found.nests.iter().any(|nest| nest.accesses().any(|(index, _)| is_streamed(index)));
        let fits = match machine {
            Machine::Cpu(_) => !streams || found.axis.extent <= STRIDED_PLACES,
            Machine::Gpu(_) => true,
        };
        fits.then_some(found)
    }

    pub fn places(&self) -> i64 {
        self.axis.extent
    }

    /// The buffers that every place reads at the start, and the first place writes at the end.
    pub fn common_buffers(&self) -> impl Iterator<Item = BufferId> {
        self.slots.iter().filter(|slot| slot.is_common()).map(|slot| slot.buffer).unique()
    }

    /// `start` gives the buffer that holds each carried buffer's first value, and `None` for a
    /// buffer that only passes values along within a trip.
    pub fn job(
        &self,
        trips: i64,
        machine: &Machine,
        start: impl Fn(BufferId) -> Option<BufferId>,
    ) -> Job {
        let places = self.places();
        let (threads, lanes, is_narrow) = match machine {
            Machine::Cpu(cpu) => {
                // Two vectors hide some of the latency of a chain of trips.
                let vector = cpu.vector_bytes as i64 / 4;
                let lanes =
                    if places >= 4 * vector * cpu.threads as i64 { 2 * vector } else { vector };
                (1, lanes.min((places as u64).next_power_of_two() as i64), false)
            }
            Machine::Gpu(gpu) => {
                let narrow = self.nests.iter().all(Nest::fits_32_bits) && trips < 1 << 30;
                (gpu.max_threads.min(64) as i64, 1, narrow)
            }
        };
        let signature = Signature::new(if is_narrow { Scalar::I32 } else { Scalar::I64 }, false);
        let groups = (places as u64).div_ceil((threads * lanes) as u64);
        let mut b = match machine {
            Machine::Cpu(_) => Builder::new(1),
            Machine::Gpu(gpu) => gpu.builder(threads),
        };
        let (group, thread) = (b.group(signature.index, groups), b.thread(signature.index));
        let first = b.mul_int(group, threads * lanes);
        let first = b.add(first, thread);
        let exists = b.lt_int(first, places);
        b.if_then(exists, |b| {
            let (offsets, count) =
                (b.lane_index(signature.index.lanes(lanes as u16)), lanes as u16);
            let each = b.add(first, offsets);
            let mask = (places % lanes != 0).then(|| b.lt_int(each, places));
            let place = Point::default().across(first, Lanes { var: self.axis, count, mask });
            let leads = b.eq_int(first, 0);
            self.run(b, &signature, trips, &place, leads, start);
        });
        signature.finish(b, groups)
    }

    /// The place that `leads` does the stores that are the same for all.
    fn run(
        &self,
        b: &mut Builder,
        signature: &Signature,
        trips: i64,
        place: &Point,
        leads: Reg,
        start: impl Fn(BufferId) -> Option<BufferId>,
    ) {
        let evaluator = Evaluator::new(&self.nests[0], signature);
        for nest in &self.nests {
            for store in &nest.stores {
                let dtype = nest.exprs.dtype(store.value);
                if self.slot(store.buffer, &store.index).is_none() || start(store.buffer).is_some()
                {
                    signature.memory(b, store.buffer, scalar::storage(dtype), true);
                }
            }
        }
        let initial = self.slots.iter().map(|slot| {
            let storage = scalar::storage(slot.dtype);
            let lanes = place.lanes().filter(|_| !slot.is_common()).map_or(1, |lanes| lanes.count);
            let Some(buffer) = start(slot.buffer) else { return b.zero(storage.lanes(lanes)) };
            let memory = signature.memory(b, buffer, storage, false);
            evaluator.read(b, &mut place.clone(), memory, &slot.index, None)
        });
        let initial = initial.collect_vec();
        let last = b.repeat(signature.index, trips, &initial, |b, _, values| {
            let mut values = values.to_vec();
            for nest in &self.nests {
                self.step(b, Evaluator::new(nest, signature), nest, place, leads, &mut values);
            }
            values
        });
        for (slot, value) in
            self.slots.iter().zip(last).filter(|(slot, _)| start(slot.buffer).is_some())
        {
            let memory = signature.memory(b, slot.buffer, scalar::storage(slot.dtype), true);
            let mask = slot.is_common().then_some(leads);
            evaluator.write(b, &mut place.clone(), memory, &slot.index, value, mask);
        }
    }

    fn slot(&self, buffer: BufferId, index: &Index) -> Option<usize> {
        self.slots.iter().position(|slot| slot.buffer == buffer && slot.index == *index)
    }

    fn step(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        nest: &Nest,
        place: &Point,
        leads: Reg,
        values: &mut [Reg],
    ) {
        let mut point = place.clone();
        for (id, expr) in nest.exprs.iter() {
            if let Expr::Load(load) = expr
                && let Some(slot) = self.slot(load.buffer, &load.index)
            {
                evaluator.assume_stored(b, &mut point, id, values[slot]);
            }
        }
        evaluator.values(b, &mut point, &nest.roots());
        for (position, store) in nest.stores.iter().enumerate() {
            match self.slot(store.buffer, &store.index) {
                Some(slot) => values[slot] = evaluator.stored(b, &mut point, store.value),
                None if nest.outer.is_empty() => {
                    evaluator.store_all(b, &mut point.masked(Some(leads)), &[position]);
                }
                None => evaluator.store_all(b, &mut point, &[position]),
            }
        }
    }
}
