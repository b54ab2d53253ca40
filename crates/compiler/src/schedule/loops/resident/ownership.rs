//! Finds an axis along which each place of a loop's body reads only what it wrote itself.

use itertools::Itertools;
use millstream_kernel::index::{Atom, Index, Var};

use super::{ResidentLoop, Slots, Use};
use crate::nest::{Nest, Substitution};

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
        let slots = slots(&nests, axis).filter(|slots| slots.count() <= MOST_SLOTS)?;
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

/// What can stay in registers, or `None` if one place may see what another writes.
fn slots(nests: &[Nest], axis: Var) -> Option<Slots> {
    Slots::of(nests, |uses| {
        Some(match uses.iter().map(|it| it.index.stride(axis)).all_equal_value().ok()?? {
            0 => {
                uses.iter().all(Use::is_fixed)
                    || axis.extent == 1
                    || uses.iter().all(|it| !it.is_load)
            }
            stride => {
                stride > 0 && uses.iter().all(|it| stays_at_its_place(it.index, axis, stride))
            }
        })
    })
}

/// Whether `index / stride % axis.extent` is the place, whatever else the index depends on.
fn stays_at_its_place(index: &Index, axis: Var, stride: i64) -> bool {
    let period = stride * axis.extent;
    let mut others = index.terms().iter().filter(|(atom, _)| *atom != Atom::Var(axis));
    index.offset().rem_euclid(period) < stride && others.all(|(_, scale)| scale % period == 0)
}
