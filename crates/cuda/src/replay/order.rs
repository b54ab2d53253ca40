//! Finds which steps must wait for which, from the memory that they touch.
//!
//! Steps are dealt onto a few lanes, each a chain. A clock with one entry a lane then tells what a
//! step already waits for, so implied edges are left out in time proportional to the steps.

use std::collections::BTreeMap;

use millstream_compiler::plan::Base;
use rustc_hash::FxHashMap;

use crate::steps::Use;

const LANES: usize = 6;

/// The latest of some set of steps on each lane.
type Clock = [Option<usize>; LANES];

fn join(clock: &mut Clock, other: &Clock) {
    clock.iter_mut().zip(other).for_each(|(mine, &theirs)| *mine = theirs.max(*mine));
}

/// Who has touched a range of bytes.
#[derive(Clone, Copy, Default)]
struct History {
    writer: Clock,
    readers: Clock,
}

#[derive(Default)]
pub struct Order {
    /// Each range runs from its key to the next.
    ranges: FxHashMap<Base, BTreeMap<usize, History>>,
    /// For each step, all that has finished before it starts.
    ancestors: Vec<Clock>,
    tails: Clock,
}

impl Order {
    /// Adds the next step, and returns the fewest earlier ones that it must wait for.
    pub fn add(&mut self, uses: &[Use]) -> Vec<usize> {
        let step = self.ancestors.len();
        let mut needed = Clock::default();
        for &access in uses {
            for history in self.histories(access) {
                join(&mut needed, &history.writer);
                if access.written {
                    join(&mut needed, &history.readers);
                }
            }
        }
        let lane = self.choose_lane(&needed);
        needed[lane] = self.tails[lane];
        let mut ancestors = self.ancestors_of(&needed);
        let direct = (0..LANES).filter(|&lane| needed[lane] > ancestors[lane]);
        let direct = direct.filter_map(|lane| needed[lane]).collect();
        join(&mut ancestors, &needed);
        self.ancestors.push(ancestors);
        self.tails[lane] = Some(step);

        for &access in uses {
            for history in self.histories(access) {
                if access.written {
                    *history = History::default();
                    history.writer[lane] = Some(step);
                } else {
                    history.readers[lane] = Some(step);
                }
            }
        }
        direct
    }

    /// The steps that no other waits for.
    pub fn ends(&self) -> Vec<usize> {
        let ancestors = self.ancestors_of(&self.tails);
        let open = self.tails.iter().zip(ancestors).filter(|&(&tail, ancestor)| tail > ancestor);
        open.filter_map(|(&tail, _)| tail).collect()
    }

    /// A lane whose end the step waits for anyway, or else the one that has been idle longest.
    fn choose_lane(&self, needed: &Clock) -> usize {
        let mut before = self.ancestors_of(needed);
        join(&mut before, needed);
        let lanes = 0..LANES;
        let free = lanes.clone().filter(|&lane| before[lane] == self.tails[lane]);
        let tail = |lane: &usize| self.tails[*lane];
        free.max_by_key(tail).or(lanes.min_by_key(tail)).unwrap_or(0)
    }

    fn ancestors_of(&self, steps: &Clock) -> Clock {
        let mut ancestors = Clock::default();
        steps.iter().flatten().for_each(|&step| join(&mut ancestors, &self.ancestors[step]));
        ancestors
    }

    fn histories(&mut self, Use { span, .. }: Use) -> impl Iterator<Item = &mut History> {
        let ranges = self.ranges.entry(span.base).or_default();
        let (start, end) = (span.offset, span.offset + span.bytes);
        for cut in [start, end] {
            let around = ranges.range(..=cut).next_back().map(|(_, history)| *history);
            ranges.insert(cut, around.unwrap_or_default());
        }
        ranges.range_mut(start..end).map(|(_, history)| history)
    }
}

#[cfg(test)]
mod tests {
    use millstream_compiler::plan::Span;

    use super::*;

    fn access(offset: usize, bytes: usize, written: bool) -> Use {
        Use { span: Span { base: Base::Arena, offset, bytes }, written }
    }

    #[test]
    fn readers_run_side_by_side_and_a_writer_waits_for_them() {
        let mut order = Order::default();
        assert_eq!(order.add(&[access(0, 8, true)]), [0; 0]);
        assert_eq!(order.add(&[access(0, 8, false), access(8, 8, true)]), [0]);
        assert_eq!(order.add(&[access(4, 4, false), access(16, 8, true)]), [0]);
        assert_eq!(order.ends().len(), 2);
        let mut waits = order.add(&[access(7, 1, true)]);
        waits.sort_unstable();
        assert_eq!((waits, order.ends()), (vec![1, 2], vec![3]));
    }

    #[test]
    fn every_conflict_is_ordered() {
        let mut seed = 1_u64;
        let mut below = |limit: u64| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            ((seed >> 33) % limit) as usize
        };
        let conflict = |a: &Use, b: &Use| {
            let overlap = |a: Span, b: Span| a.offset < b.offset + b.bytes;
            (a.written || b.written) && overlap(a.span, b.span) && overlap(b.span, a.span)
        };
        let mut order = Order::default();
        let mut steps: Vec<([Use; 2], u128)> = Vec::new();
        for _ in 0..128 {
            let uses = [false, true].map(|written| access(below(200), 1 + below(12), written));
            let waits = order.add(&uses).into_iter();
            let ancestors = waits.fold(0, |all, step| all | steps[step].1 | 1 << step);
            for (step, (earlier, _)) in steps.iter().enumerate() {
                let conflicts = earlier.iter().any(|a| uses.iter().any(|b| conflict(a, b)));
                assert!(!conflicts || ancestors >> step & 1 == 1);
            }
            steps.push((uses, ancestors));
        }
    }
}
