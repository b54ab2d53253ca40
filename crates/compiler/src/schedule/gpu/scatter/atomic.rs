//! Scatters by integer atomics, whose results do not depend on their order.
//!
//! The extremes of floats are those of integers in the same order. Sums of floats become sums of
//! integers: one pass finds the largest update of each element, the next adds up the updates in fixed
//! point, scaled to that one, and the last rounds each sum once.

use millstream_graph::{DType, Monoid};
use millstream_kernel::{Binary, Builder, Inst, Memory, Reg, Scalar, Unary, scalar};

use super::fixed_point::{INFINITY_BITS, Sums};
use super::{monoid_of, scatter_of, updates_each};
use crate::nest::{BufferId, Nest, points};
use crate::schedule::gpu::part::{Group, Launch, Part, Size, locate};
use crate::schedule::gpu::survey::Survey;
use crate::schedule::gpu::team::read_lane;
use crate::schedule::{Context, Point, div_ceil};
use crate::target::Gpu;

/// A sort costs the same for any number of rows, so beyond this many it is the cheaper way to a sum.
const MOST_FLOAT_ROWS: i64 = 4;
/// With fewer terms than this, its many launches cost more than that saves.
const FEW_TERMS: i64 = 1 << 20;

const SIGN: i64 = 1 << 31;

#[derive(Clone, Copy)]
enum Pass {
    Integers(Binary),
    Clear(Table),
    /// Keeps the largest rank or magnitude.
    Measure(Table),
    Add(Sums),
    Finish(Table),
}

/// What the atomics work on in place of floats, with an element for each of the scattered tensor's.
#[derive(Clone, Copy)]
enum Table {
    Sums(Sums),
    /// For a maximum or a minimum: the rank of the update that prevails, or zero if there was none.
    Ranks(Monoid, BufferId),
}

struct Atomic {
    nest: Nest,
    threads: i64,
    /// The updates of a thread.
    each: i64,
    pass: Pass,
}

pub fn plan(
    nest: &Nest,
    is_sort_free: bool,
    gpu: &Gpu,
    context: &mut Context,
) -> Option<Vec<Launch>> {
    let ((monoid, dtype, _), scatter) = (monoid_of(nest)?, scatter_of(nest));
    let (updates, threads) = (points(&scatter.ordered), gpu.group_threads());
    let terms = nest.rows() * updates;
    let each = updates_each(terms, gpu);
    let launch =
        |pass| -> Launch { vec![Box::new(Atomic { nest: nest.clone(), threads, each, pass })] };
    if dtype.is_integer() && (dtype.bits() == 32 || dtype.bits() == 64 && gpu.wide_atomics) {
        let op = match monoid {
            Monoid::Add => Binary::Add,
            Monoid::Max => Binary::Maximum,
            Monoid::Min => Binary::Minimum,
            Monoid::And => Binary::And,
            Monoid::Or => Binary::Or,
            Monoid::Xor => Binary::Xor,
            Monoid::Multiply => return None,
        };
        return Some(vec![launch(Pass::Integers(op))]);
    }
    if !dtype.is_float() || dtype.bits() > 32 || scatter.elements as i64 > (8 * terms).min(1 << 30)
    {
        return None;
    }
    let sort_leads = terms >= FEW_TERMS && (is_sort_free || nest.rows() > MOST_FLOAT_ROWS);
    let (table, add) = match monoid {
        Monoid::Max | Monoid::Min => {
            (Table::Ranks(monoid, context.temporary(4 * scatter.elements)), None)
        }
        Monoid::Add if gpu.wide_atomics && updates <= 1 << 30 && !sort_leads => {
            let sums = Sums::new(scatter.elements, updates, context);
            (Table::Sums(sums), Some(Pass::Add(sums)))
        }
        _ => return None,
    };
    let passes = [Pass::Clear(table), Pass::Measure(table)].into_iter().chain(add);
    Some(passes.chain([Pass::Finish(table)]).map(launch).collect())
}

impl Table {
    /// Where this is zero, the element stays as it is.
    fn largest(self, b: &mut Builder, group: &Group, written: bool) -> Memory {
        match self {
            Self::Sums(sums) => sums.largest(b, group, written),
            Self::Ranks(_, ranks) => {
                group.evaluator.signature.memory(b, ranks, Scalar::U32, written)
            }
        }
    }

    /// What an update puts into `largest`.
    fn measure(self, b: &mut Builder, value: Reg) -> Reg {
        let Self::Ranks(monoid, _) = self else {
            let bits = b.bitcast(value, Scalar::I32);
            let (size, is_positive) = (b.and_int(bits, i32::MAX.into()), b.ge_int(bits, 0));
            let least = b.convert(is_positive, Scalar::I32);
            return b.max(size, least);
        };
        let bits = b.bitcast(value, Scalar::U32);
        let (is_negative, magnitude) = (b.ge_int(bits, SIGN), b.and_int(bits, SIGN - 1));
        let (flipped, raised) = (b.not(bits), b.or_int(bits, SIGN));
        let rising = b.select(is_negative, flipped, raised);
        let rank = if monoid == Monoid::Max { rising } else { b.not(rising) };
        let (is_nan, highest) =
            (b.gt_int(magnitude, INFINITY_BITS), b.int_like(rank, u32::MAX.into()));
        b.select(is_nan, highest, rank)
    }

    /// The total of an element's updates.
    fn total(self, b: &mut Builder, group: &Group, element: Reg, largest: Reg) -> Reg {
        match self {
            Self::Sums(sums) => {
                let fixed = sums.fixed(b, group, false);
                let fixed = b.load(fixed, element, 1, None);
                sums.decode(b, fixed, largest)
            }
            Self::Ranks(monoid, _) => {
                let rising = if monoid == Monoid::Max { largest } else { b.not(largest) };
                let (is_positive, lowered, flipped) =
                    (b.ge_int(rising, SIGN), b.and_int(rising, SIGN - 1), b.not(rising));
                let bits = b.select(is_positive, lowered, flipped);
                b.bitcast(bits, Scalar::F32)
            }
        }
    }
}

/// An atomic's operands.
struct Update {
    number: Reg,
    /// Whether the next thread's may be for the same element.
    may_collide: bool,
    element: Reg,
    value: Reg,
    valid: Reg,
}

impl Update {
    /// Atomics on one element run one at a time, so neighbouring threads that share one first join theirs.
    fn apply(self, b: &mut Builder, group: &Group, op: Binary, memory: Memory) {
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

impl Atomic {
    fn items(&self) -> i64 {
        let scatter = scatter_of(&self.nest);
        match self.pass {
            Pass::Clear(_) | Pass::Finish(_) => scatter.elements as i64,
            _ => self.nest.rows() * points(&scatter.ordered),
        }
    }

    /// Those past the last are not valid.
    fn updates(&self, b: &mut Builder, group: &Group) -> Vec<Update> {
        let (nest, scatter, evaluator) = (&self.nest, scatter_of(&self.nest), group.evaluator);
        let mut vars = [&scatter.ordered[..], &nest.outer].concat();
        let survey = Survey::of_only_stage(nest);
        vars.sort_by_key(|&var| survey.coalesced_bytes(var));
        let may_collide = vars.last().is_some_and(|var| scatter.ordered.contains(var));
        let updates =
            group.several_items(b, self.items(), self.each).into_iter().map(|(number, exists)| {
                let mut point = locate(b, &Point::default(), &vars, 1, number);
                let [value, valid] = [nest.stores[0].value, scatter.valid]
                    .map(|id| evaluator.value(b, &mut point, id));
                let element = evaluator.index(b, &mut point, &nest.stores[0].index);
                Update { number, may_collide, element, value, valid: b.and(exists, valid) }
            });
        updates.collect()
    }

    fn finish(&self, b: &mut Builder, group: &Group, table: Table, element: Reg) {
        let (store, combiner) = (&self.nest.stores[0], &scatter_of(&self.nest).combiner);
        let dtype = self.nest.exprs.dtype(store.value);
        let (memory, largest) =
            (group.evaluator.memory(b, store.buffer, dtype), table.largest(b, group, false));
        let [old, largest] = [memory, largest].map(|memory| b.load(memory, element, 1, None));
        let (old, total) = (scalar::decode(b, dtype, old), table.total(b, group, element, largest));
        let new = group.evaluator.combine(b, combiner, DType::F32, &[old], &[total])[0];
        let new = scalar::convert(b, DType::F32, dtype, new);
        let (stored, is_touched) = (scalar::encode(b, dtype, new), b.ne_int(largest, 0));
        b.store(memory, element, stored, Some(is_touched));
    }
}

impl Part for Atomic {
    fn nest(&self) -> &Nest {
        &self.nest
    }

    fn size(&self) -> Size {
        let each =
            if matches!(self.pass, Pass::Clear(_) | Pass::Finish(_)) { 1 } else { self.each };
        Size::covering(div_ceil(self.items(), each), self.threads)
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let store = &self.nest.stores[0];
        match self.pass {
            Pass::Integers(op) => {
                let memory =
                    group.evaluator.memory(b, store.buffer, self.nest.exprs.dtype(store.value));
                self.updates(b, group).into_iter().for_each(|it| it.apply(b, group, op, memory));
            }
            Pass::Clear(table) => group.for_item(b, self.items(), |b, element| {
                let mut memories = vec![table.largest(b, group, true)];
                if let Table::Sums(sums) = table {
                    memories.push(sums.fixed(b, group, true));
                }
                for memory in memories {
                    let zero = b.zero(b.element_of(memory));
                    b.store(memory, element, zero, None);
                }
            }),
            Pass::Measure(table) => {
                let memory = table.largest(b, group, true);
                for update in self.updates(b, group) {
                    let value = table.measure(b, update.value);
                    Update { value, ..update }.apply(b, group, Binary::Maximum, memory);
                }
            }
            Pass::Add(sums) => {
                let [largest, fixed] = [sums.largest(b, group, false), sums.fixed(b, group, true)];
                let scaled = self.updates(b, group).into_iter().map(|update| {
                    let bits = b.bitcast(update.value, Scalar::I32);
                    let largest = b.load(largest, update.element, 1, None);
                    // An invalid update may be the larger.
                    let size = b.and_int(bits, i32::MAX.into());
                    let largest = b.max(largest, size);
                    Update { value: sums.encode(b, [bits, largest, update.number]), ..update }
                });
                for update in scaled.collect::<Vec<_>>() {
                    update.apply(b, group, Binary::Add, fixed);
                }
            }
            Pass::Finish(table) => {
                group.for_item(b, self.items(), |b, element| self.finish(b, group, table, element));
            }
        }
    }
}
