//! The pieces that kernels are made of, and how several share one launch.

use millstream_kernel::index::Var;
use millstream_kernel::{Builder, Memory, Reg, Scalar};

use crate::nest::{Nest, points};
use crate::schedule::{Evaluator, Job, Lanes, Point, Signature, div_ceil};
use crate::target::Gpu;

/// A nest, and how a number of groups share its work.
pub trait Part {
    fn nest(&self) -> &Nest;

    /// The type that holds its indices.
    fn index(&self) -> Scalar {
        index_type(self.nest())
    }

    fn size(&self) -> Size;

    /// Emits what one group does.
    fn emit(&self, b: &mut Builder, group: &Group);
}

#[derive(Clone, Copy)]
pub struct Size {
    pub groups: i64,
    pub threads: i64,
    /// How much of `Group::scratch` it uses.
    pub scratch_words: i64,
    /// How many groups a multiprocessor should hold at once, or zero.
    pub resident: i64,
}

impl Size {
    pub fn new(groups: i64, threads: i64) -> Self {
        Self { groups, threads, scratch_words: 0, resident: 0 }
    }

    /// A thread for each item.
    pub fn covering(items: i64, threads: i64) -> Self {
        Self::new(div_ceil(items, threads), threads)
    }
}

/// Independent parts with equally many threads, which run side by side.
pub type Launch = Vec<Box<dyn Part>>;

/// What a part's code is given.
pub struct Group<'a> {
    pub evaluator: Evaluator<'a>,
    /// Counted from the part's first group.
    pub number: Reg,
    pub thread: Reg,
    /// Shared memory, as `U32`.
    pub scratch: Memory,
    pub subgroup: i64,
}

impl Group<'_> {
    /// The thread's number among all of its part's.
    pub fn item(&self, b: &mut Builder) -> Reg {
        let first = b.mul_int(self.number, b.threads().into());
        b.add(first, self.thread)
    }

    /// Runs `body` on each thread whose number is below `items`.
    pub fn for_item(&self, b: &mut Builder, items: i64, body: impl FnOnce(&mut Builder, Reg)) {
        let item = self.item(b);
        let wanted = b.lt_int(item, items);
        b.if_then(wanted, |b| body(b, item));
    }

    /// The thread's items where each has several, with whether each is below `items`. One that is not
    /// is replaced by the last.
    pub fn several_items(&self, b: &mut Builder, items: i64, each: i64) -> Vec<(Reg, Reg)> {
        let threads = i64::from(b.threads());
        let start = b.mul_int(self.number, each * threads);
        let first = b.add(start, self.thread);
        let item = |position| {
            let item = b.add_int(first, position * threads);
            (b.min_int(item, items - 1), b.lt_int(item, items))
        };
        (0..each).map(item).collect()
    }

    pub fn int(&self, b: &mut Builder, value: i64) -> Reg {
        b.int(self.evaluator.signature.index, value)
    }
}

/// The type that holds a nest's indices, and counts all the points of any of its stages.
pub fn index_type(nest: &Nest) -> Scalar {
    let updates = nest.scatter.as_ref().map_or(1, |scatter| points(&scatter.ordered));
    let fits = nest.fits_32_bits() && nest.rows().saturating_mul(updates) < 1 << 30;
    if fits { Scalar::I32 } else { Scalar::I64 }
}

pub fn assemble(parts: &[Box<dyn Part>], gpu: &Gpu) -> Job {
    let sizes: Vec<Size> = parts.iter().map(|part| part.size()).collect();
    let groups: i64 = sizes.iter().map(|size| size.groups).sum();
    let wide = parts.iter().any(|part| part.index() == Scalar::I64);
    let signature = Signature::new(if wide { Scalar::I64 } else { Scalar::I32 }, false);

    let mut b = gpu.builder(sizes[0].threads);
    b.keep_resident(sizes[0].resident as u32);
    let words = sizes.iter().map(|size| size.scratch_words).max().unwrap_or(0);
    let scratch = b.local(Scalar::U32, words as usize);
    let (number, thread) = (b.group(signature.index, groups as u64), b.thread(signature.index));
    dispatch(&mut b, number, &sizes, 0, &|b, position, number| {
        let evaluator = Evaluator::new(parts[position].nest(), &signature);
        let group = Group { evaluator, number, thread, scratch, subgroup: gpu.subgroup_size() };
        parts[position].emit(b, &group);
    });
    signature.finish(b, groups as u64)
}

/// Finds by bisection the part that a group belongs to. `sizes` start at the part `first`.
fn dispatch(
    b: &mut Builder,
    number: Reg,
    sizes: &[Size],
    first: usize,
    emit: &dyn Fn(&mut Builder, usize, Reg),
) {
    if let [size] = sizes {
        // This changes nothing, but tells the builder the range.
        let number = b.max_int(number, 0);
        let number = b.min_int(number, size.groups - 1);
        return emit(b, first, number);
    }
    let (early, late) = sizes.split_at(sizes.len() / 2);
    let boundary = early.iter().map(|size| size.groups).sum();
    let is_early = b.lt_int(number, boundary);
    b.branch(is_early, |b, is_early| {
        if is_early {
            dispatch(b, number, early, first, emit);
        } else {
            let number = b.sub_int(number, boundary);
            dispatch(b, number, late, first + early.len(), emit);
        }
        Vec::new()
    });
}

pub fn power_above(value: i64) -> i64 {
    (value.max(1) as u64).next_power_of_two() as i64
}

pub fn power_below(value: i64) -> i64 {
    1 << value.max(1).ilog2()
}

/// The quotient and the remainder of a value that is not negative.
pub fn div_rem(b: &mut Builder, value: Reg, by: i64) -> (Reg, Reg) {
    if by.count_ones() == 1 {
        return (b.shr_int(value, by.ilog2().into()), b.and_int(value, by - 1));
    }
    let scalar = b.scalar_of(value);
    let unsigned = b.convert(value, scalar.unsigned());
    let [quotient, rest] = [b.div_int(unsigned, by), b.rem_int(unsigned, by)];
    (b.convert(quotient, scalar), b.convert(rest, scalar))
}

/// The point that is number `item` in the row-major order of `vars`, where an item takes `lanes`
/// values of the last of them.
pub fn locate(b: &mut Builder, base: &Point, vars: &[Var], lanes: u16, item: Reg) -> Point {
    let Some((&last, slower)) = vars.split_last() else { return base.clone() };
    let mut rest = item;
    let mut values = Vec::new();
    for (position, var) in vars.iter().enumerate().rev() {
        let step = if position == slower.len() { lanes.into() } else { 1 };
        let mut value = rest;
        if position > 0 {
            (rest, value) = div_rem(b, rest, var.extent / step);
        }
        values.push((*var, b.mul_int(value, step)));
    }
    let first = values[0].1;
    let point = base.with_all(values.into_iter().rev());
    if lanes == 1 {
        return point;
    }
    let mask = (last.extent % i64::from(lanes) != 0).then(|| {
        let offsets = b.lane_index(b.scalar_of(first).lanes(lanes));
        let each = b.add(first, offsets);
        b.lt_int(each, last.extent)
    });
    let mask = b.and_masks(mask, None);
    point.across(first, Lanes { var: last, count: lanes, mask })
}

/// The mask for `value < limit`, unless that always holds.
pub fn below(b: &mut Builder, value: Reg, limit: i64) -> Option<Reg> {
    let holds = b.lt_int(value, limit);
    b.and_masks(Some(holds), None)
}
