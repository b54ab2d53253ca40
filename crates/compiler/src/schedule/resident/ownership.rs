//! Finds an axis along which each place of a loop's body reads only what it wrote itself.

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::index::{Atom, Index, Var};

use super::{ResidentLoop, Slot};
use crate::nest::{BufferId, Nest, Substitution};

/// The most points of one nest that a place takes.
const MOST_POINTS: i64 = 16;
const MOST_SLOTS: usize = 160;
/// Before those that the points share are merged.
const MOST_EXPRS: usize = 16_000;

/// Tries the longest axes first, each as the slowest and as the fastest part of a nest's points.
pub fn find(body: &[Nest]) -> Option<ResidentLoop> {
    let extents =
        body.iter().flat_map(|nest| nest.outer.iter().map(|var| var.extent).chain([nest.rows()]));
    let lengths = extents.chain([1]).sorted().rev().dedup();
    lengths.cartesian_product([true, false]).find_map(|(length, is_slowest)| {
        let share = |nest: &Nest| {
            if nest.rows() % length == 0 { nest.rows() / length } else { nest.rows() }
        };
        if body.iter().any(|nest| share(nest) > MOST_POINTS)
            || body.iter().map(|nest| nest.exprs.len() * share(nest) as usize).sum::<usize>()
                > MOST_EXPRS
        {
            return None;
        }
        let axis = Var { id: 0, extent: length };
        let nests =
            body.iter().map(|nest| along(nest, axis, share(nest), is_slowest)).collect_vec();
        let slots = slots(&nests, axis).filter(|slots| slots.len() <= MOST_SLOTS)?;
        Some(ResidentLoop { axis, nests, slots })
    })
}

/// The nest with `share` of its points written out. Unless that is all of them, `axis` counts the rest.
fn along(nest: &Nest, axis: Var, share: i64, is_slowest: bool) -> Nest {
    let (axis, own) = (Var { extent: nest.rows() / share, ..axis }, Var { id: 1, extent: share });
    let point = Index::row_major(&if is_slowest { [axis, own] } else { [own, axis] });
    let shape = nest.outer.iter().map(|var| var.extent as usize).collect_vec();
    let substitution: Substitution =
        nest.outer.iter().copied().zip(point.unflatten(&shape)).collect();
    let mut nest = nest.substituted(&substitution);
    nest.unroll(own);
    nest.outer = [axis].into_iter().filter(|axis| axis.extent > 1).collect();
    nest
}

struct Use<'a> {
    buffer: BufferId,
    dtype: DType,
    index: &'a Index,
    is_load: bool,
    is_guarded: bool,
}

/// What can stay in registers, or `None` if one place may see what another writes.
fn slots(nests: &[Nest], axis: Var) -> Option<Vec<Slot>> {
    let uses = nests.iter().flat_map(|nest| {
        let loads = nest.loads().map(|load| Use {
            buffer: load.buffer,
            dtype: load.dtype,
            index: &load.index,
            is_load: true,
            is_guarded: !load.guard.is_empty(),
        });
        loads.chain(nest.stores.iter().map(|store| Use {
            buffer: store.buffer,
            dtype: nest.exprs.dtype(store.value),
            index: &store.index,
            is_load: false,
            is_guarded: false,
        }))
    });
    let mut slots = Vec::new();
    for (buffer, uses) in &uses.sorted_by_key(|it| it.buffer).chunk_by(|it| it.buffer) {
        let uses = uses.collect_vec();
        if uses.iter().all(|it| it.is_load) {
            continue;
        }
        let dtype = uses.iter().map(|it| it.dtype).all_equal_value().ok()?;
        let stride = uses.iter().map(|it| it.index.stride(axis)).all_equal_value().ok()??;
        let is_fixed = uses.iter().all(|it| it.index.is_affine() && !it.is_guarded);
        let is_private = match stride {
            0 => is_fixed || axis.extent == 1 || uses.iter().all(|it| !it.is_load),
            _ => stride > 0 && uses.iter().all(|it| stays_at_its_place(it.index, axis, stride)),
        };
        if !is_private {
            return None;
        }
        if is_fixed {
            let indices = uses.iter().map(|it| it.index).unique();
            slots.extend(indices.map(|index| Slot { buffer, dtype, index: index.clone() }));
        }
    }
    Some(slots)
}

/// Whether `index / stride % axis.extent` is the place, whatever else the index depends on.
fn stays_at_its_place(index: &Index, axis: Var, stride: i64) -> bool {
    let period = stride * axis.extent;
    let mut others = index.terms().iter().filter(|(atom, _)| *atom != Atom::Var(axis));
    index.offset().rem_euclid(period) < stride && others.all(|(_, scale)| scale % period == 0)
}
