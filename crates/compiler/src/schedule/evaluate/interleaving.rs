//! Joins stores that fill the gaps between each other's elements, as a complex number's parts do.

use itertools::Itertools;
use millstream_kernel::Builder;
use millstream_kernel::index::Var;

use super::Evaluator;
use crate::nest::Store;
use crate::schedule::{Lanes, Point};

pub const MOST_INTERLEAVED: i64 = 4;

/// The stores that together with this one fill consecutive elements along `var`, in that order.
pub fn interleaved_with(
    stores: &[Store],
    positions: &[usize],
    own: usize,
    var: Var,
) -> Option<Vec<usize>> {
    let store = &stores[own];
    let stride =
        store.index.stride(var).filter(|stride| (2..=MOST_INTERLEAVED).contains(stride))?;
    let first = store.index.offset() - store.index.offset().rem_euclid(stride);
    let members = (first..first + stride).map(|offset| {
        positions.iter().copied().find(|&position| {
            let other = &stores[position];
            other.buffer == store.buffer
                && other.index.terms() == store.index.terms()
                && other.index.offset() == offset
        })
    });
    members.collect()
}

impl Evaluator<'_> {
    /// The group that a store is in, if that can go in whole vectors. A GPU's must be aligned.
    pub(super) fn woven_with(
        &self,
        b: &Builder,
        lanes: Lanes,
        positions: &[usize],
        own: usize,
    ) -> Option<Vec<usize>> {
        let group = interleaved_with(self.stores, positions, own, lanes.var)?;
        let is_aligned = self.stores[group[0]].index.is_aligned(lanes.var, lanes.count.into());
        (b.threads() == 1 || is_aligned).then_some(group)
    }

    pub(super) fn store_woven(
        &self,
        b: &mut Builder,
        point: &mut Point,
        lanes: Lanes,
        group: &[usize],
    ) {
        let (store, ways) = (&self.stores[group[0]], group.len() as u16);
        let parts = group.iter().map(|&member| {
            let stored = self.stored(b, point, self.stores[member].value);
            b.splat(stored, lanes.count)
        });
        let parts = parts.collect_vec();
        let memory = self.memory(b, store.buffer, self.exprs.dtype(store.value));
        let first = self.index(b, point, &store.index);
        let wanted = b.and_masks(point.mask, lanes.mask);
        for vector in 0..ways {
            let elements = (0..lanes.count).map(|lane| vector * lanes.count + lane);
            let mut woven = b.permute(parts[0], elements.clone().map(|element| element / ways));
            for (part, &value) in (0..).zip(&parts).skip(1) {
                let picks = (0..).zip(elements.clone());
                let picks = picks.map(|(lane, element)| {
                    if element % ways == part { lanes.count + element / ways } else { lane }
                });
                woven = b.shuffle(woven, value, picks);
            }
            let mask = wanted.map(|mask| {
                b.uniform(mask).unwrap_or_else(|| b.permute(mask, elements.map(|it| it / ways)))
            });
            let index = b.add_int(first, (vector * lanes.count).into());
            b.store(memory, index, woven, mask);
        }
    }
}
