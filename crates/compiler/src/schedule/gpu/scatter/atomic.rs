//! Scatters by integer atomics, whose results do not depend on their order.
//!
//! The extremes of floats are those of integers in the same order. Sums of floats become sums of
//! integers: one pass finds the largest update of each element, the next adds up the updates in fixed
//! point, scaled to that one, and the last rounds each sum once. In a large scatter, most updates
//! skip that for a `Window`.

use millstream_graph::{DType, Monoid};
use millstream_kernel::{Binary, Builder, Inst, Memory, Reg, Scalar, scalar};

use super::fixed_point::{INFINITY_BITS, Sums, magnitude};
use super::update::Update;
use super::window::Window;
use super::{monoid_of, scatter_of, updates_each};
use crate::nest::{BufferId, Nest, points};
use crate::schedule::gpu::part::{Group, Launch, Part, Size, locate};
use crate::schedule::gpu::survey::Survey;
use crate::schedule::{Context, Point, div_ceil};
use crate::target::Gpu;

/// A sort costs the same for any number of rows, so beyond this many it is the cheaper way to a sum.
const MOST_FLOAT_ROWS: i64 = 4;
/// With fewer terms than this, its many launches cost more than that saves.
const FEW_TERMS: i64 = 1 << 20;

/// With this many terms for each busy thread, a window saves more than its launch costs.
const WINDOW_TERMS: i64 = 4;
/// The updates that each thread of one group looks at, to place a window.
const SAMPLES: i64 = 8;

const SIGN: i64 = 1 << 31;

#[derive(Clone, Copy)]
enum Pass {
    Integers(Binary),
    Sample(Window),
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
    window: Option<Window>,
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
    let launch = |pass, window| -> Launch {
        vec![Box::new(Atomic { nest: nest.clone(), threads, each, pass, window })]
    };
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
        return Some(vec![launch(Pass::Integers(op), None)]);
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
            let sums = Sums::new([scatter.elements; 2], updates, context);
            (Table::Sums(sums), Some(Pass::Add(sums)))
        }
        _ => return None,
    };
    let subgroups = div_ceil(terms, each * threads) * threads / gpu.subgroup_size();
    let is_large = terms >= WINDOW_TERMS * gpu.busy_threads();
    let window = (add.is_some() && is_large && (2..=32).contains(&gpu.subgroup_size()))
        .then(|| Window::new(scatter.elements, updates, subgroups, context));
    let passes = [
        window.map(Pass::Sample),
        Some(Pass::Clear(table)),
        Some(Pass::Measure(table)),
        add,
        Some(Pass::Finish(table)),
    ];
    Some(passes.into_iter().flatten().map(|pass| launch(pass, window)).collect())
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
        let items = group.several_items(b, self.items(), self.each);
        items.into_iter().map(|item| self.update(b, group, item)).collect()
    }

    fn update(&self, b: &mut Builder, group: &Group, (number, exists): (Reg, Reg)) -> Update {
        let (nest, scatter, evaluator) = (&self.nest, scatter_of(&self.nest), group.evaluator);
        let mut vars = [&scatter.ordered[..], &nest.outer].concat();
        let survey = Survey::of_only_stage(nest);
        vars.sort_by_key(|&var| survey.coalesced_bytes(var));
        let may_collide = vars.last().is_some_and(|var| scatter.ordered.contains(var));
        let mut point = locate(b, &Point::default(), &vars, 1, number);
        let [value, valid] =
            [nest.stores[0].value, scatter.valid].map(|id| evaluator.value(b, &mut point, id));
        let element = evaluator.index(b, &mut point, &nest.stores[0].index);
        Update { number, may_collide, element, value, valid: b.and(exists, valid) }
    }

    /// The same updates, valid only where the window does not take them.
    fn outside_window(&self, b: &mut Builder, group: &Group, all: &[Update]) -> Vec<Update> {
        let outside = |&update: &Update| {
            let Some(window) = self.window else { return update };
            let size = magnitude(b, update.value);
            let is_inside = window.holds(b, group, size);
            let is_outside = b.not(is_inside);
            update.with(b, update.value, is_outside)
        };
        all.iter().map(outside).collect()
    }

    fn sample(&self, b: &mut Builder, group: &Group, window: Window) {
        // An odd distance does not keep to one column.
        let (distance, zero) =
            ((self.items() / (SAMPLES * self.threads) - 1) | 1, b.zero(Scalar::I32));
        let seen = (0..SAMPLES).fold(zero, |seen, round| {
            let number = b.add_int(group.thread, round * self.threads);
            let number = b.mul_int(number, distance.max(1));
            let item = (b.min_int(number, self.items() - 1), b.bool(true));
            let update = self.update(b, group, item);
            let size = magnitude(b, update.value);
            let size = b.select(update.valid, size, zero);
            b.max(seen, size)
        });
        window.place(b, group, seen);
    }

    fn clear(&self, b: &mut Builder, group: &Group, table: Table, element: Reg) {
        let mut memories = vec![table.largest(b, group, true)];
        if let Table::Sums(sums) = table {
            memories.push(sums.fixed(b, group, true));
        }
        if let Some(window) = self.window {
            memories.push(window.sums.fixed(b, group, true));
            let old = self.old(b, group, element).1;
            window.close_for(b, group, old);
        }
        for memory in memories {
            let zero = b.zero(b.element_of(memory));
            b.store(memory, element, zero, None);
        }
    }

    /// Also adds up what the window takes.
    fn measure(&self, b: &mut Builder, group: &Group, table: Table) {
        let (memory, all) = (table.largest(b, group, true), self.updates(b, group));
        let outside = self.outside_window(b, group, &all);
        let measure = |b: &mut Builder| {
            for &update in &outside {
                let value = table.measure(b, update.value);
                Update { value, ..update }.apply(b, group, Binary::Maximum, memory);
            }
        };
        let Some(window) = self.window else { return measure(b) };
        let (ceiling, fixed) = (window.ceiling(b, group), window.sums.fixed(b, group, true));
        for update in all {
            let (bits, size) = (b.bitcast(update.value, Scalar::I32), magnitude(b, update.value));
            let (is_inside, is_nonzero) = (window.holds(b, group, size), b.ne_int(size, 0));
            let (counts, largest) = (b.and(is_inside, is_nonzero), b.max(ceiling, size));
            let value = window.sums.encode(b, [bits, largest, update.number]);
            update.with(b, value, counts).apply(b, group, Binary::Add, fixed);
        }
        let misses = outside.iter().fold(b.bool(false), |any, update| b.or(any, update.valid));
        let misses = b.emit(Scalar::U32.into(), Inst::SubgroupBallot(misses));
        let (any_misses, (table, own)) = (b.ne_int(misses, 0), window.miss(b, group, true));
        let flag = b.convert(any_misses, Scalar::U8);
        b.store(table, own, flag, None);
        b.if_then(any_misses, measure);
    }

    fn add(&self, b: &mut Builder, group: &Group, sums: Sums) {
        let [largest, fixed] = [sums.largest(b, group, false), sums.fixed(b, group, true)];
        let all = self.updates(b, group);
        let scaled = self.outside_window(b, group, &all).into_iter().map(|update| {
            let (bits, size) = (b.bitcast(update.value, Scalar::I32), magnitude(b, update.value));
            let largest = b.load(largest, update.element, 1, Some(update.valid));
            // An invalid update may be the larger.
            let largest = b.max(largest, size);
            Update { value: sums.encode(b, [bits, largest, update.number]), ..update }
        });
        for update in scaled.collect::<Vec<_>>() {
            update.apply(b, group, Binary::Add, fixed);
        }
    }

    /// The scattered tensor, and what an element of it holds.
    fn old(&self, b: &mut Builder, group: &Group, element: Reg) -> (Memory, Reg) {
        let store = &self.nest.stores[0];
        let dtype = self.nest.exprs.dtype(store.value);
        let memory = group.evaluator.memory(b, store.buffer, dtype);
        let stored = b.load(memory, element, 1, None);
        (memory, scalar::decode(b, dtype, stored))
    }

    fn finish(&self, b: &mut Builder, group: &Group, table: Table, element: Reg) {
        let (combiner, dtype) =
            (&scatter_of(&self.nest).combiner, self.nest.exprs.dtype(self.nest.stores[0].value));
        let ((memory, old), largest) =
            (self.old(b, group, element), table.largest(b, group, false));
        let largest = b.load(largest, element, 1, None);
        let mut is_touched = b.ne_int(largest, 0);
        let mut total = table.total(b, group, element, largest);
        if let Some(window) = self.window {
            let (fixed, ceiling) = (window.sums.fixed(b, group, false), window.ceiling(b, group));
            let fixed = b.load(fixed, element, 1, None);
            let (inside, has_sum) = (window.sums.decode(b, fixed, ceiling), b.ne_int(fixed, 0));
            (total, is_touched) = (b.add(total, inside), b.or(is_touched, has_sum));
        }
        let new = group.evaluator.combine(b, combiner, DType::F32, &[old], &[total])[0];
        let new = scalar::convert(b, DType::F32, dtype, new);
        let stored = scalar::encode(b, dtype, new);
        b.store(memory, element, stored, Some(is_touched));
    }
}

impl Part for Atomic {
    fn nest(&self) -> &Nest {
        &self.nest
    }

    fn size(&self) -> Size {
        match self.pass {
            Pass::Sample(_) => Size { scratch_words: self.threads, ..Size::new(1, self.threads) },
            Pass::Clear(_) | Pass::Finish(_) => Size::covering(self.items(), self.threads),
            _ => Size::covering(div_ceil(self.items(), self.each), self.threads),
        }
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let store = &self.nest.stores[0];
        match (self.pass, self.window) {
            (Pass::Integers(op), _) => {
                let memory =
                    group.evaluator.memory(b, store.buffer, self.nest.exprs.dtype(store.value));
                self.updates(b, group).into_iter().for_each(|it| it.apply(b, group, op, memory));
            }
            (Pass::Sample(window), _) => self.sample(b, group, window),
            (Pass::Clear(table), _) => {
                group.for_item(b, self.items(), |b, element| self.clear(b, group, table, element));
            }
            (Pass::Measure(table), _) => self.measure(b, group, table),
            (Pass::Add(sums), None) => self.add(b, group, sums),
            (Pass::Add(sums), Some(window)) => {
                let (table, own) = window.miss(b, group, false);
                let flag = b.load(table, own, 1, None);
                let has_missed = b.ne_int(flag, 0);
                b.if_then(has_missed, |b| self.add(b, group, sums));
            }
            (Pass::Finish(table), _) => {
                group.for_item(b, self.items(), |b, element| self.finish(b, group, table, element));
            }
        }
    }
}
