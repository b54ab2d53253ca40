//! Multiplies swizzled tiles on NVIDIA's tensor cores, by `mma` or by `wgmma`.
//!
//! A subgroup sums blocks of 16 rows. A block is one vector: each four lanes cover eight columns,
//! with a pair of neighbours in the thread's row and then the same pair eight rows down.

use std::ops::Range;

use itertools::Itertools;
use millstream_kernel::tensor::{self, Left, Queue, TensorOp};
use millstream_kernel::{Builder, Reg, Scalar};

use super::layout::Offset;
use super::{LOCAL, SHARED, Tile, advance, divide};
use crate::nest::ExprId;
use crate::schedule::Evaluator;
use crate::target::{Gpu, TensorCores};

pub const SUBGROUP: usize = 32;
pub const BLOCK_ROWS: usize = 16;
/// The subgroups that share an asynchronous product.
pub const WARPGROUP: usize = 4;
/// What the driver keeps of shared memory, for each group.
const RESERVED_BYTES: usize = 1024;

/// How many groups fit on a multiprocessor, if each thread needs this many registers.
pub fn resident_groups(gpu: &Gpu, threads: usize, registers: usize, shared_bytes: usize) -> usize {
    let by_memory = (gpu.shared_bytes + RESERVED_BYTES) / (shared_bytes + RESERVED_BYTES);
    by_memory.min(gpu.figures.registers / (threads * registers))
}

/// How far along the summed axis one instruction goes.
pub fn step_depth(element: Scalar) -> usize {
    32 / element.bytes()
}

/// This thread's row in a block, and its first column.
pub fn seat(b: &mut Builder) -> (Reg, Reg) {
    let (row, pair) = split_lane(b, 4);
    (row, b.mul_int(pair, 2))
}

fn split_lane(b: &mut Builder, by: usize) -> (Reg, Reg) {
    let thread = b.thread(Scalar::I32);
    let (_, lane) = divide(b, thread, SUBGROUP);
    divide(b, lane, by)
}

/// Joins the parts of a reduction that threads of a subgroup hold, whose lane numbers differ only in
/// the bits from `distances.start` up to `distances.end`. Each gets the whole.
pub fn join_across(
    b: &mut Builder,
    evaluator: Evaluator,
    reduce: ExprId,
    part: Reg,
    distances: Range<usize>,
) -> Reg {
    let thread = b.thread(Scalar::U32);
    let lane = b.and_int(thread, SUBGROUP as i64 - 1);
    (distances.start.ilog2()..distances.end.ilog2()).fold(part, |own, bit| {
        let partner = b.xor_int(lane, 1 << bit);
        let other = b.subgroup_read(own, partner);
        evaluator.merge(b, reduce, &[own], &[other])[0]
    })
}

/// A block of zeros.
pub fn empty_block(b: &mut Builder, columns: usize) -> Reg {
    let zero = b.zero(Scalar::F32.lanes((columns / 2) as u16));
    b.hold(zero)
}

/// A tile as an operand, from where this subgroup's share of it begins.
#[derive(Clone, Copy)]
pub struct Factor {
    pub tile: Tile,
    /// Whether the tile's rows, not its columns, are the summed axis.
    pub transposed: bool,
    pub free: Offset,
    /// Counted in steps.
    pub first_step: Reg,
    /// Whether the left operand comes from [`fragments_of`].
    pub follows_block: bool,
}

/// A block's left operand.
#[derive(Clone)]
pub enum Rows {
    Shared(Factor),
    /// One for each step.
    Fragments(Vec<Reg>),
}

/// A block as the left operand of another product, a fragment for each step. Its lanes are already
/// where 16-bit fragments want them. For TF32 the right operand is read in the block's order instead.
pub fn fragments_of(b: &mut Builder, block: Reg, element: Scalar) -> Vec<Reg> {
    let lanes = step_depth(element) as u16 / 2;
    let steps = (0..b.lanes_of(block)).step_by(lanes.into()).map(|first| {
        if element == Scalar::F32 {
            let part = b.permute(block, [0, 2, 1, 3].map(|lane| first + lane));
            let words = b.bitcast(part, Scalar::U32);
            return round_to_tf32(b, words);
        }
        let part = b.slice(block, first, lanes);
        let narrow = b.convert(part, element);
        b.bitcast(narrow, Scalar::U32)
    });
    steps.collect()
}

impl Factor {
    pub fn new(b: &mut Builder, tile: Tile) -> Self {
        let (zero, transposed) = (b.zero(Scalar::I32), tile.layout.transposed);
        Self { tile, transposed, free: (zero, 0), first_step: zero, follows_block: false }
    }

    pub fn further(self, by: usize) -> Self {
        Self { free: (self.free.0, self.free.1 + by), ..self }
    }

    /// The tile's row and piece for a step, moved on by `shift` along the free and the summed axis.
    fn place(self, b: &mut Builder, step: usize, shift: [Reg; 2]) -> (Offset, Offset) {
        let layout = self.tile.layout;
        let depth = step_depth(layout.element);
        let free = (b.add(self.free.0, shift[0]), self.free.1);
        let summed = (advance(b, shift[1], self.first_step, depth), step * depth);
        let (row, column) = if self.transposed { (summed, free) } else { (free, summed) };
        (row, (divide(b, column.0, layout.piece()).0, column.1 / layout.piece()))
    }

    /// Sixteen of the free axis by one step, as four quarters. A left operand's go down the free
    /// axis first, and a right operand's down the summed one.
    pub fn fragments(self, b: &mut Builder, step: usize, is_left: bool) -> Reg {
        let layout = self.tile.layout;
        let halves = |b: &mut Builder, quarter: Reg| {
            let (slow, fast) = divide(b, quarter, 2);
            let (free, summed) = if is_left { (fast, slow) } else { (slow, fast) };
            [b.mul_int(free, 8), b.mul_int(summed, layout.piece() as i64)]
        };
        let words = if self.transposed && layout.element == Scalar::F32 {
            // The instruction that loads matrices can only transpose 16-bit elements.
            let (free, summed) = split_lane(b, 4);
            let words = [0, 1, 2, 3].map(|quarter| {
                let quarter = b.int(Scalar::I32, quarter);
                let shift = halves(b, quarter);
                let mut shift = [b.add(shift[0], free), b.add(shift[1], summed)];
                if self.follows_block {
                    let (half, pair) = divide(b, shift[1], 4);
                    shift[1] = advance(b, half, pair, 2);
                }
                let (row, piece) = self.place(b, step, shift);
                let (piece, word) = (self.tile.locate(b, row, piece), b.and_int(free, 3));
                let index = b.add(piece, word);
                b.load(SHARED, index, 1, None)
            });
            b.concat(&words)
        } else {
            let (quarter, line) = split_lane(b, 8);
            let mut shift = halves(b, quarter);
            let down = usize::from(self.transposed);
            shift[down] = b.add(shift[down], line);
            let (row, piece) = self.place(b, step, shift);
            let index = self.tile.locate(b, row, piece);
            b.load_matrices(LOCAL, index, self.transposed)
        };
        if layout.element == Scalar::F32 { round_to_tf32(b, words) } else { words }
    }

    /// The part of the tile that a whole warpgroup reads in one step.
    fn window(self, b: &mut Builder, step: usize) -> tensor::Tile {
        let zero = b.zero(Scalar::I32);
        let (row, piece) = self.place(b, step, [zero, zero]);
        let transposed = self.transposed.then_some(4 * self.tile.layout.band_words() as u32);
        tensor::Tile { local: LOCAL, index: self.tile.corner(b, row, piece), transposed }
    }

    /// The same rows as the first subgroup of this one's warpgroup has.
    fn of_warpgroup(self, b: &mut Builder) -> Self {
        let first = b.and_int(self.free.0, -((WARPGROUP * BLOCK_ROWS) as i64));
        Self { free: (first, self.free.1), ..self }
    }
}

/// The cores drop the low bits, which would make every product a little too small.
pub fn round_to_tf32(b: &mut Builder, words: Reg) -> Reg {
    let value = b.bitcast(words, Scalar::F32);
    let (rounded, is_number) = (b.add_int(words, 1 << 12), b.eq(value, value));
    let nan = b.int(Scalar::U32, i32::MAX.into());
    b.select(is_number, rounded, nan)
}

/// Adds `steps` of each block's rows times `right` to the block. Asynchronous products go between
/// [`begin`] and [`finish`].
pub fn multiply(
    b: &mut Builder,
    cores: TensorCores,
    (left, right): (&[Rows], Factor),
    steps: usize,
    blocks: &[Reg],
) -> Vec<Reg> {
    let input = right.tile.layout.element;
    if cores == TensorCores::Asynchronous {
        return (0..steps).fold(blocks.to_vec(), |blocks, step| {
            let right = right.window(b, step);
            let products = left.iter().zip(blocks).map(|(rows, block)| {
                let left = match rows {
                    Rows::Shared(factor) => Left::Tile(factor.of_warpgroup(b).window(b, step)),
                    Rows::Fragments(fragments) => Left::Fragment(fragments[step]),
                };
                b.multiply_async(input, left, right, block)
            });
            products.collect()
        });
    }
    let eighths = b.lanes_of(blocks[0]) / 4;
    let mut sums = (blocks.iter())
        .map(|&block| (0..eighths).map(|i| b.slice(block, 4 * i, 4)).collect_vec())
        .collect_vec();
    for step in 0..steps {
        let left = left.iter().map(|rows| match rows {
            Rows::Shared(factor) => factor.fragments(b, step, true),
            Rows::Fragments(fragments) => fragments[step],
        });
        let left = left.collect_vec();
        for first in (0..usize::from(eighths)).step_by(2) {
            let both = right.further(8 * first).fragments(b, step, false);
            for (half, (block, &left)) in (0..2).cartesian_product(left.iter().enumerate()) {
                let right = b.slice(both, 2 * half as u16, 2);
                let sum = &mut sums[block][first + half];
                *sum = b.multiply_fragments(input, left, right, *sum);
            }
        }
    }
    sums.iter().map(|parts| b.concat(parts)).collect()
}

/// Comes before a batch of products, and after everything that computes their operands.
pub fn begin(b: &mut Builder, cores: TensorCores) {
    if cores == TensorCores::Asynchronous {
        b.tensor(TensorOp::PublishValues);
    }
}

pub fn commit(b: &mut Builder, cores: TensorCores) {
    if cores == TensorCores::Asynchronous {
        b.tensor(TensorOp::Commit(Queue::Products));
    }
}

/// Waits for all but the last few batches.
pub fn finish(b: &mut Builder, cores: TensorCores, unfinished: usize) {
    if cores == TensorCores::Asynchronous {
        b.tensor(TensorOp::Wait(Queue::Products, unfinished as u8));
    }
}
