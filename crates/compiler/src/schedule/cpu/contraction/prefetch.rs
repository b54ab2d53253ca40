//! Fetches what later tiles will read while the present ones are summed.

use millstream_kernel::index::Var;
use millstream_kernel::{Builder, Memory, Reg};

use super::axis::{Axis, divide};
use super::product::{Operand, Product, is_gathered};
use crate::nest::Load;
use crate::schedule::{Evaluator, Point, div_ceil};
use crate::target::Cpu;

pub const LINE_BYTES: usize = 64;
/// Lines that one turn of the tile loop asks for, at most.
const MAX_BURST: i64 = 4;
/// Bits after the point in a rate.
const FRACTION: i64 = 12;

/// A rectangle of memory that is asked for row by row, evenly over many steps of the tile loop.
pub struct Stream {
    memory: Memory,
    start: Reg,
    width: i64,
    row_stride: i64,
    line: i64,
    /// Elements for each step.
    rate: i64,
    /// The steps that came before this tile's.
    earlier_steps: Reg,
}

/// Where a tile is among the tiles that share a stream.
#[derive(Clone, Copy)]
pub struct Turn {
    pub number: Reg,
    pub tiles: i64,
}

pub struct Fetcher<'a> {
    pub product: &'a Product<'a>,
    pub evaluator: Evaluator<'a>,
    pub cpu: &'a Cpu,
    /// The depth of a block.
    pub steps: i64,
}

impl Fetcher<'_> {
    /// A stream for each large array that an operand reads in the block that starts at `depth`, and
    /// in one piece of its other side.
    pub fn streams(
        &self,
        b: &mut Builder,
        (operand, side): (&Operand, &[Var]),
        (point, depth): (&Point, Reg),
        (piece, piece_size): (Reg, i64),
        turn: Turn,
    ) -> Vec<Stream> {
        let (evaluator, signature) = (self.evaluator, self.evaluator.signature);
        let [side, deep] =
            [side, &self.product.depth].map(|vars| Axis::new(vars, operand.indices()));
        let first = b.mul_int(piece, piece_size);
        let corner = side.bind(b, signature, point, first);
        let mut corner = deep.bind(b, signature, &corner, depth);
        let stream = |load: &Load| {
            let edges = [(&side, piece_size.min(side.extent())), (&deep, self.steps)].map(
                |(axis, count)| {
                    Some((
                        load.index.stride(axis.fastest()).filter(|_| count <= axis.run())?,
                        count,
                    ))
                },
            );
            let ([(1, width), (row_stride, rows)] | [(row_stride, rows), (1, width)]) =
                [edges[0]?, edges[1]?]
            else {
                return None;
            };
            Some(Stream {
                memory: evaluator.memory(b, load.buffer, load.dtype),
                start: evaluator.index(b, &mut corner, &load.index),
                width,
                row_stride,
                line: (LINE_BYTES / load.dtype.bytes()) as i64,
                rate: div_ceil((rows * width) << FRACTION, turn.tiles * self.steps),
                earlier_steps: b.mul_int(turn.number, self.steps),
            })
        };
        operand
            .loads()
            .filter(|load| is_worth_fetching(load, self.cpu))
            .filter_map(stream)
            .take(2)
            .collect()
    }
}

impl Stream {
    /// Asks for the share of `steps` steps from `position`.
    pub fn advance(&self, b: &mut Builder, position: Reg, steps: i64) {
        let step = b.add(position, self.earlier_steps);
        let scaled = b.mul_int(step, self.rate);
        let first = b.shr_int(scaled, FRACTION);
        for line in 0..div_ceil(self.rate * steps, self.line << FRACTION).min(MAX_BURST) {
            let (element, width) =
                (b.add_int(first, line * self.line), b.int_like(first, self.width));
            let (row, _) = divide(b, element, width);
            let gaps = b.mul_int(row, self.row_stride - self.width);
            let index = b.add(element, gaps);
            let index = b.add(index, self.start);
            b.prefetch(self.memory, index);
        }
    }
}

/// Whether an array is too large to be in the cache already, and its addresses are safe to compute
/// out of range.
pub fn is_worth_fetching(access: &Load, cpu: &Cpu) -> bool {
    let (low, high) = access.index.range();
    !is_gathered(access) && (high - low) as usize * access.dtype.bytes() > cpu.l2_bytes / 2
}
