//! Joins the partial results of the threads that share a row: by exchange within a subgroup, and
//! through shared memory beyond it.
//!
//! The tree follows from the team's size alone, so the order never changes, and every member gets the
//! total. Groups do not meet here: that takes split-K and another launch.

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::{Builder, Reg, Scalar, Type, scalar};

use super::part::{Group, div_rem};
use crate::nest::{ExprId, Nest, Order};

/// How many results a thread joins in one round through shared memory.
const RADIX: i64 = 8;

/// A group's threads as `width` rows with `size` members each. Both are powers of two.
#[derive(Clone, Copy, Debug)]
pub struct Teams {
    pub size: i64,
    pub width: i64,
    /// Whether a row's members are neighbouring threads. Otherwise neighbours have different rows.
    pub adjacent: bool,
}

impl Teams {
    pub fn threads(self) -> i64 {
        self.size * self.width
    }

    fn stride(self) -> i64 {
        if self.adjacent { 1 } else { self.width }
    }

    /// A thread's row among all of its part's, and its number in that row's team.
    pub fn seat(self, b: &mut Builder, group: &Group) -> (Reg, Reg) {
        let (slow, fast) =
            div_rem(b, group.thread, if self.adjacent { self.size } else { self.width });
        let (slot, member) = if self.adjacent { (slow, fast) } else { (fast, slow) };
        let first = b.mul_int(group.number, self.width);
        (b.add(first, slot), member)
    }

    /// The shared memory that joining any one of the nest's reductions takes.
    pub fn scratch_words(self, nest: &Nest, lanes: i64, subgroup: i64) -> i64 {
        if self.size == 1 || self.size * self.stride() <= subgroup {
            return 0;
        }
        self.threads() * lanes * accumulator_words(nest).max().unwrap_or(0)
    }

    /// The join of all the members' `values`, for each of them.
    pub fn total(
        self,
        b: &mut Builder,
        group: &Group,
        nest: &Nest,
        reduce: ExprId,
        values: Vec<Reg>,
    ) -> Vec<Reg> {
        let merge = |b: &mut Builder, x: &[Reg], y: &[Reg]| group.evaluator.merge(b, reduce, x, y);
        self.join(b, group, &merge, values, None, nest.exprs.order(reduce)).0
    }

    /// The same for a `merge` whose operands may come in any order.
    pub fn join_freely(
        self,
        b: &mut Builder,
        group: &Group,
        merge: &Merge,
        values: Vec<Reg>,
    ) -> Vec<Reg> {
        self.join(b, group, merge, values, None, Order::Free).0
    }

    /// The join of all the members' `values`, and that of the members before this one.
    pub fn scan(
        self,
        b: &mut Builder,
        group: &Group,
        reduce: ExprId,
        values: Vec<Reg>,
    ) -> (Vec<Reg>, Vec<Reg>) {
        let nothing = group.evaluator.initial(b, reduce, 1);
        let merge = |b: &mut Builder, x: &[Reg], y: &[Reg]| group.evaluator.merge(b, reduce, x, y);
        let (total, before) = self.join(b, group, &merge, values, Some(nothing), Order::Fixed);
        (total, before.unwrap_or_default())
    }

    /// Each round joins blocks of members into larger ones, of which every member knows the total.
    fn join(
        self,
        b: &mut Builder,
        group: &Group,
        in_order: &Merge,
        mut total: Vec<Reg>,
        mut before: Option<Vec<Reg>>,
        order: Order,
    ) -> (Vec<Reg>, Option<Vec<Reg>>) {
        let merge = |b: &mut Builder, x: &[Reg], y: &[Reg]| {
            let Order::ByPosition(slot) = order else {
                return in_order(b, x, y);
            };
            let is_first = b.le(x[slot], y[slot]);
            let (first, second) = (select(b, is_first, x, y), select(b, is_first, y, x));
            in_order(b, &first, &second)
        };
        let (mut step, end) = (self.stride(), self.stride() * self.size);
        while step < end {
            let radix = if step < group.subgroup { 2 } else { RADIX.min(end / step) };
            let block = div_rem(b, group.thread, step).0;
            let own = div_rem(b, block, radix).1;
            let blocks = if step < group.subgroup {
                let other = partner(b, group, &total, step);
                let is_first = if order == Order::Free { b.bool(true) } else { b.eq_int(own, 0) };
                vec![select(b, is_first, &total, &other), select(b, is_first, &other, &total)]
            } else {
                through_scratch(b, group, &total, own, step, radix)
            };
            total = blocks[0].clone();
            let mut earlier = total.clone();
            for (position, block) in (1..).zip(&blocks[1..]) {
                let is_own = b.eq_int(own, position);
                earlier = select(b, is_own, &total, &earlier);
                total = merge(b, &total, block);
            }
            before = before.map(|before| {
                let (joined, is_first) = (merge(b, &earlier, &before), b.eq_int(own, 0));
                select(b, is_first, &before, &joined)
            });
            step *= radix;
        }
        (total, before)
    }
}

pub type Merge<'a> = dyn Fn(&mut Builder, &[Reg], &[Reg]) -> Vec<Reg> + 'a;

/// The sum of an integer over the whole group, and over the threads before this one. It takes a
/// word of scratch for each thread.
pub fn prefix_sum(b: &mut Builder, group: &Group, value: Reg) -> (Reg, Reg) {
    let (all, zero) =
        (Teams { size: b.threads().into(), width: 1, adjacent: true }, b.int_like(value, 0));
    let add = |b: &mut Builder, x: &[Reg], y: &[Reg]| vec![b.add(x[0], y[0])];
    let (total, before) = all.join(b, group, &add, vec![value], Some(vec![zero]), Order::Fixed);
    (total[0], before.map_or(zero, |before| before[0]))
}

/// The 32-bit words that each reduction's accumulators take.
pub fn accumulator_words(nest: &Nest) -> impl Iterator<Item = i64> {
    let words = |dtype: DType| scalar::carrier(dtype).bytes().div_ceil(4) as i64;
    nest.reductions().map(move |(_, reduction)| {
        reduction.initial.iter().map(|&id| words(nest.exprs.dtype(id))).sum()
    })
}

pub fn select(b: &mut Builder, condition: Reg, then: &[Reg], otherwise: &[Reg]) -> Vec<Reg> {
    then.iter().zip(otherwise).map(|(&x, &y)| b.select(condition, x, y)).collect()
}

fn to_words(b: &mut Builder, value: Reg) -> Reg {
    match b.scalar_of(value).bits() {
        32.. => b.bitcast(value, Scalar::U32),
        _ => b.convert(value, Scalar::U32),
    }
}

fn from_words(b: &mut Builder, words: Reg, ty: Type) -> Reg {
    match ty.scalar.bits() {
        32.. => b.bitcast(words, ty.scalar),
        _ => b.convert(words, ty.scalar),
    }
}

/// What the thread whose number differs in the bit `step` holds.
fn partner(b: &mut Builder, group: &Group, values: &[Reg], step: i64) -> Vec<Reg> {
    let lane = b.and_int(group.thread, group.subgroup - 1);
    let lane = b.xor_int(lane, step);
    let lane = b.convert(lane, Scalar::U32);
    values.iter().map(|&value| read_lane(b, value, lane)).collect()
}

/// What a lane of this subgroup holds, of any type.
pub fn read_lane(b: &mut Builder, value: Reg, lane: Reg) -> Reg {
    let words = to_words(b, value);
    let words = b.subgroup_read(words, lane);
    from_words(b, words, b.type_of(value))
}

/// What each of `radix` threads holds. They are `step` apart, and this one is number `own`.
fn through_scratch(
    b: &mut Builder,
    group: &Group,
    values: &[Reg],
    own: Reg,
    step: i64,
    radix: i64,
) -> Vec<Vec<Reg>> {
    let threads = i64::from(b.threads());
    let words = values.iter().map(|&value| to_words(b, value)).collect_vec();
    // Each plane has a vector of at most four words for each thread.
    let mut planes = Vec::new();
    let mut start = 0;
    b.barrier();
    for &words in &words {
        let lanes = b.lanes_of(words).min(4);
        let mut starts = Vec::new();
        for first in (0..b.lanes_of(words)).step_by(lanes.into()) {
            let (vector, index) =
                (b.slice(words, first, lanes), b.mul_int(group.thread, lanes.into()));
            let index = b.add_int(index, start);
            b.store(group.scratch, index, vector, None);
            starts.push(start);
            start += threads * i64::from(lanes);
        }
        planes.push((starts, lanes));
    }
    b.barrier();
    let back = b.mul_int(own, step);
    let first = b.sub(group.thread, back);
    let read = |position: i64| {
        let thread = b.add_int(first, position * step);
        let value = |(&value, (starts, lanes)): (&Reg, &(Vec<i64>, u16))| {
            let index = b.mul_int(thread, (*lanes).into());
            let vector = |&start: &i64| {
                let index = b.add_int(index, start);
                b.load(group.scratch, index, *lanes, None)
            };
            let vectors = starts.iter().map(vector).collect_vec();
            let words = b.concat(&vectors);
            from_words(b, words, b.type_of(value))
        };
        values.iter().zip(&planes).map(value).collect()
    };
    (0..radix).map(read).collect()
}
