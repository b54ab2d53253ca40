//! Loads lanes that lie close together in a fixed pattern, as one vector and a shuffle.
//!
//! The pattern is known where one vector holds all the values of its variable, and the index divides that
//! variable, as it does to find the row of an element. Nothing outside the pattern's ends is touched.

use itertools::Itertools;
use millstream_kernel::index::{Bound, Index, Var, Vars};
use millstream_kernel::{Builder, Reg, Scalar};

use super::Evaluator;
use crate::nest::Load;
use crate::schedule::Point;

/// A pattern may spread over this many vectors.
const WIDEST_SPREAD: i64 = 2;

pub struct LanePattern {
    lowest: Index,
    /// For each lane, its element counted from the lowest, unless a guard always fails there.
    picks: Vec<Option<u16>>,
    /// The guards that depend on more than the lane.
    guard: Vec<Bound>,
}

impl LanePattern {
    pub fn of(load: &Load, var: Var, lanes: i64) -> Option<Self> {
        (var.extent == lanes && load.index.stride(var).is_none()).then_some(())?;
        let (first, offsets) = by_lane(&load.index, var)?;
        let (mut is_read, mut guard, mut moving) = (vec![true; offsets.len()], vec![], vec![]);
        for bound in &load.guard {
            let (start, steps) = by_lane(&bound.index, var)?;
            match start.as_constant().filter(|_| bound.index.vars() == Vars::of(&[var])) {
                Some(start) => is_read.iter_mut().zip(steps).for_each(|(is_read, step)| {
                    *is_read &= (0..bound.limit).contains(&(start + step));
                }),
                None => {
                    guard.push(bound.clone());
                    moving.push(steps);
                }
            }
        }
        let read = || is_read.iter().positions(|&is_read| is_read);
        let (low, high) = read().map(|lane| offsets[lane]).minmax().into_option()?;
        // An element has one bit of mask, however many lanes take it.
        let agree = |(a, b): (usize, usize)| {
            offsets[a] != offsets[b] || moving.iter().all(|steps| steps[a] == steps[b])
        };
        let suits = high - low < WIDEST_SPREAD * lanes
            && read().collect_vec().into_iter().tuple_combinations().all(agree);
        let picks = offsets.iter().zip(&is_read);
        let picks = picks.map(|(offset, is_read)| is_read.then(|| (offset - low) as u16));
        suits.then(|| Self { lowest: first + low, picks: picks.collect(), guard })
    }
}

/// An index at the first lane, and how far each lane's is from that, if that is fixed.
fn by_lane(index: &Index, var: Var) -> Option<(Index, Vec<i64>)> {
    let mut is_known = true;
    index.visit_data(&mut |data| is_known &= !data.vars.contains(var));
    is_known.then_some(())?;
    let at = |lane: i64| {
        let fixed = |own: Var| if own == var { lane.into() } else { own.into() };
        index.substitute(&fixed, &|&data| data.into())
    };
    let first = at(0);
    let offsets = (0..var.extent).map(|lane| (at(lane) - &first).as_constant());
    offsets.collect::<Option<_>>().map(|offsets| (first, offsets))
}

impl Evaluator<'_> {
    /// On a CPU, a load whose lanes follow a pattern.
    pub(super) fn load_pattern(
        &self,
        b: &mut Builder,
        point: &mut Point,
        load: &Load,
    ) -> Option<Reg> {
        let is_specialised = b.threads() == 1 && !self.signature.is_generic();
        let lanes = point.lanes.filter(|lanes| is_specialised && lanes.mask.is_none())?;
        let LanePattern { lowest, picks, guard } =
            LanePattern::of(load, lanes.var, lanes.count.into())?;
        let span = picks.iter().flatten().max()? + 1;
        let width = span.next_power_of_two().max(2);
        let guard = self.guard(b, point, &guard);
        let mask = match b.and_masks(point.mask, guard) {
            Some(mask) if b.lanes_of(mask) > 1 => {
                let taker = |element| picks.iter().position(|&pick| pick == Some(element));
                let takers = (0..width).map(|at| taker(at).map_or(lanes.count, |lane| lane as u16));
                let never = b.zero(b.type_of(mask));
                Some(b.shuffle(mask, never, takers))
            }
            mask => {
                let element = b.lane_index(Scalar::I32.lanes(width));
                let is_inside = (span < width).then(|| b.lt_int(element, span.into()));
                b.and_masks(mask, is_inside)
            }
        };
        let (memory, lowest) =
            (self.memory(b, load.buffer, load.dtype), self.index(b, point, &lowest));
        let loaded = b.load(memory, lowest, width, mask);
        let zeros = b.zero(b.type_of(loaded));
        Some(b.shuffle(loaded, zeros, picks.iter().map(|pick| pick.unwrap_or(width))))
    }
}
