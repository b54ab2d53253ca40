//! Lets most updates of a sum of floats take one atomic, where their own scale would cost three accesses.
//!
//! A sample of the updates places a window of magnitudes, which one integer can add up exactly. Only
//! the updates outside it are scaled to the largest at their element. The sample decides how long the
//! scatter takes, and never makes it less accurate.

use millstream_kernel::{Builder, Memory, Reg, Scalar};

use super::fixed_point::{FRACTION_BITS, INFINITY_BITS, Sums};
use crate::nest::BufferId;
use crate::schedule::Context;
use crate::schedule::gpu::part::{Group, div_rem};
use crate::schedule::gpu::team::Teams;

/// The ceiling that no update is under.
const CLOSED: i64 = -1;

#[derive(Clone, Copy)]
pub struct Window {
    /// All its elements have one `largest`: the window's ceiling.
    pub sums: Sums,
    /// For each subgroup, whether any of its updates was outside.
    misses: BufferId,
}

impl Window {
    pub fn new(elements: usize, updates: i64, subgroups: i64, context: &mut Context) -> Self {
        let sums = Sums::new([1, elements], updates, context);
        Self { sums, misses: context.temporary(subgroups as usize) }
    }

    pub fn ceiling(self, b: &mut Builder, group: &Group) -> Reg {
        let (memory, first) = (self.sums.largest(b, group, false), group.int(b, 0));
        b.load(memory, first, 1, None)
    }

    /// Puts the ceiling a binade above the largest magnitude that the group's threads have seen.
    pub fn place(self, b: &mut Builder, group: &Group, seen: Reg) {
        let all = Teams { size: b.threads().into(), width: 1, adjacent: true };
        let larger = |b: &mut Builder, x: &[Reg], y: &[Reg]| vec![b.max(x[0], y[0])];
        let largest = all.join_freely(b, group, &larger, vec![seen])[0];
        let largest = b.min_int(largest, INFINITY_BITS - (2 << FRACTION_BITS));
        let full = b.or_int(largest, (1 << FRACTION_BITS) - 1);
        let (ceiling, leads) = (b.add_int(full, 1 << FRACTION_BITS), b.eq_int(group.thread, 0));
        self.set_ceiling(b, group, ceiling, leads);
    }

    /// A sum of zero does not tell whether there were any updates, which matters only to a -0.
    pub fn close_for(self, b: &mut Builder, group: &Group, old: Reg) {
        let bits = b.bitcast(old, Scalar::I32);
        let (closed, is_negative_zero) =
            (b.int(Scalar::I32, CLOSED), b.eq_int(bits, i32::MIN.into()));
        self.set_ceiling(b, group, closed, is_negative_zero);
    }

    fn set_ceiling(self, b: &mut Builder, group: &Group, ceiling: Reg, mask: Reg) {
        let (memory, first) = (self.sums.largest(b, group, true), group.int(b, 0));
        b.store(memory, first, ceiling, Some(mask));
    }

    /// Whether the window takes an update of this magnitude.
    pub fn holds(self, b: &mut Builder, group: &Group, size: Reg) -> Reg {
        let ceiling = self.ceiling(b, group);
        let (is_exact, is_zero) = (self.sums.is_exact(b, size, ceiling), b.eq_int(size, 0));
        let (is_high, is_low) = (b.or(is_exact, is_zero), b.le(size, ceiling));
        b.and(is_high, is_low)
    }

    /// The table of misses, and the place of this thread's subgroup in it.
    pub fn miss(self, b: &mut Builder, group: &Group, written: bool) -> (Memory, Reg) {
        let (memory, thread) =
            (group.evaluator.signature.memory(b, self.misses, Scalar::U8, written), group.item(b));
        (memory, div_rem(b, thread, group.subgroup).0)
    }
}
