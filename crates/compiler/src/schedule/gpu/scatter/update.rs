//! One atomic update, joined with those of its neighbours in the subgroup.

use millstream_kernel::{Binary, Builder, Inst, Memory, Reg, Scalar, Unary};

use crate::schedule::gpu::part::Group;
use crate::schedule::gpu::team::read_lane;

/// An atomic's operands.
#[derive(Clone, Copy)]
pub struct Update {
    pub number: Reg,
    /// Whether the next thread's may be for the same element.
    pub may_collide: bool,
    pub element: Reg,
    pub value: Reg,
    pub valid: Reg,
}

impl Update {
    /// With another value, and only where `condition` holds too.
    pub fn with(self, b: &mut Builder, value: Reg, condition: Reg) -> Self {
        Self { value, valid: b.and(self.valid, condition), ..self }
    }

    /// Atomics on one element run one at a time, so neighbouring threads that share one first join theirs.
    pub fn apply(self, b: &mut Builder, group: &Group, op: Binary, memory: Memory) {
        let Self { element, value, valid, may_collide, .. } = self;
        if !may_collide || !(2..=32).contains(&group.subgroup) {
            return b.atomic(op, memory, element, value, Some(valid));
        }
        let lane = b.and_int(group.thread, group.subgroup - 1);
        let lane = b.convert(lane, Scalar::U32);
        let earlier = |b: &mut Builder, value: Reg, distance: i64| {
            let source = b.sub_int(lane, distance);
            let source = b.and_int(source, group.subgroup - 1);
            read_lane(b, value, source)
        };
        let nowhere = b.int_like(element, -1);
        let place = b.select(valid, element, nowhere);
        let previous = earlier(b, place, 1);
        let (same, has_previous) = (b.eq(previous, place), b.ne_int(lane, 0));
        let follows = b.and(same, has_previous);
        let followers = b.emit(Scalar::U32.into(), Inst::SubgroupBallot(follows));
        let join = |b: &mut Builder| {
            // Counts the lanes before this one in its run.
            let top = b.int(Scalar::U32, 31);
            let above = b.sub(top, lane);
            let own_first = b.shl(followers, above);
            let own_first = b.not(own_first);
            let behind = b.unary(Unary::LeadingZeros, own_first);
            let total = (0..group.subgroup.ilog2()).fold(value, |total, round| {
                let (other, is_in_run) =
                    (earlier(b, total, 1 << round), b.ge_int(behind, 1 << round));
                let joined = b.binary(op, total, other);
                b.select(is_in_run, joined, total)
            });
            vec![total]
        };
        let any_follows = b.ne_int(followers, 0);
        let total = b.if_else(any_follows, join, |_| vec![value])[0];
        let from_here = b.shr(followers, lane);
        let next_follows = b.and_int(from_here, 2);
        let is_last = b.eq_int(next_follows, 0);
        let applies = b.and(valid, is_last);
        b.atomic(op, memory, element, total, Some(applies));
    }
}
