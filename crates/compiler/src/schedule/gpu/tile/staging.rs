//! Brings a tile of an operand into shared memory. Neighbouring threads take neighbouring runs of a row.
//!
//! A swizzled tile is filled by asynchronous copies where the operand is a plain load. Any other
//! passes through registers, which hold it while the last tile is multiplied.

use itertools::{Itertools, iproduct};
use millstream_kernel::tensor::TensorOp;
use millstream_kernel::{Access, Builder, Reg, Scalar, scalar};

use super::layout::{PIECE_WORDS, ROW_PIECES};
use super::{Format, Layout, Operand, SHARED, Tile, advance, divide};
use crate::nest::{Expr, Load};
use crate::schedule::{Evaluator, Point};

/// The most widened elements that a thread takes at once.
const WIDENED_RUN: usize = 4;

/// The part of an operand that goes into one tile.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub operand: &'a Operand,
    pub evaluator: Evaluator<'a>,
    pub batch: &'a Point,
    /// Where it begins on the free axis and on the summed one.
    pub first: [Reg; 2],
}

/// Words on their way to shared memory.
pub struct Fetched {
    /// From the start of the tile.
    offset: Reg,
    words: Reg,
    mask: Reg,
}

/// A thread's share of a tile.
struct Share {
    /// The elements that are evaluated at once, and those that are stored at once: whole words.
    run: usize,
    unit: usize,
    /// The thread's first row, and which of that row's units it takes.
    row: Reg,
    own: Reg,
    has_work: Reg,
    /// The rows and the columns from there to each of its units.
    steps: Vec<(usize, usize)>,
}

impl Source<'_> {
    fn share(self, b: &mut Builder, layout: Layout) -> Share {
        let (Layout { rows, columns, .. }, threads) = (layout, b.threads() as usize);
        let (exprs, each) = (self.evaluator.exprs(), (rows * columns / threads).clamp(1, columns));
        let run = match layout.format {
            Format::Widened(_) => self.operand.run(exprs, each.min(WIDENED_RUN), false),
            _ => self.operand.run(exprs, layout.piece(), true),
        };
        let unit = run.max(layout.per_word());
        let widest = match layout.format {
            Format::Swizzled => (ROW_PIECES * layout.piece() / unit).max(threads / rows),
            _ => threads,
        };
        let across = (columns / unit).min(widest);
        let (down, thread) = ((threads / across).min(rows), b.thread(Scalar::I32));
        let (row, own) = divide(b, thread, across);
        let steps = iproduct!((0..rows).step_by(down), (0..columns).step_by(across * unit));
        Share { run, unit, row, own, has_work: b.lt_int(row, down as i64), steps: steps.collect() }
    }

    /// Has the group start to fill a swizzled tile. What hangs over the matrix's edges becomes zero.
    pub fn copy_to(self, b: &mut Builder, tile: Tile) {
        let (Self { operand, evaluator, .. }, layout) = (self, tile.layout);
        let Share { run, unit, row, own, has_work, steps } = self.share(b, layout);
        let (first, [rows, columns]) = (operand.arrange(self.first), operand.axes());
        let per_piece = layout.piece() / unit;
        b.if_then(has_work, |b| {
            let (piece, part) = divide(b, own, per_piece);
            let first = [advance(b, first[0], row, 1), advance(b, first[1], own, unit)];
            for (lower, further) in steps {
                let position = b.add_int(first[0], lower as i64);
                let (point, mask) = (rows.at(b, self.batch, position), rows.contains(b, position));
                let to = tile.locate(b, (row, lower), (piece, further / layout.piece()));
                let to = advance(b, to, part, PIECE_WORDS / per_piece);
                let locate = |b: &mut Builder, offset: usize| {
                    let column = b.add_int(first[1], (further + offset) as i64);
                    let inside = columns.contains(b, column);
                    let mask = b.and_masks(mask, inside);
                    (columns.across(b, &point, column, run), mask)
                };
                match &evaluator.exprs()[operand.value] {
                    Expr::Load(load) if run == unit => {
                        let (point, mask) = locate(b, 0);
                        copy(b, evaluator, &point, mask, load, run, to);
                    }
                    _ => {
                        let words = self.compute(b, layout, [run, unit], locate);
                        b.store(SHARED, to, words, None);
                    }
                }
            }
        });
    }

    /// Reads the thread's share of a tile that is not swizzled. Past its end the free axis repeats
    /// its last run, which needs no mask and reaches only sums that are never stored.
    pub fn fetch(self, b: &mut Builder, layout: Layout) -> Vec<Fetched> {
        let Share { run, unit, row, own, has_work, steps } = self.share(b, layout);
        let (operand @ Operand { free, summed, .. }, column) =
            (self.operand, b.mul_int(own, unit as i64));
        let (row, lanes) = (b.min_int(row, layout.rows as i64 - 1), operand.arrange([1, run]));
        let fetched = steps.into_iter().map(|(lower, further)| {
            let [row, column] = [b.add_int(row, lower as i64), b.add_int(column, further as i64)];
            let words = self.compute(b, layout, [run, unit], |b, offset| {
                let within = operand.arrange([row, b.add_int(column, offset as i64)]);
                let [own, k] = [0, 1].map(|axis| advance(b, self.first[axis], within[axis], 1));
                let own = b.min_int(own, (free.extent() - lanes[0]) as i64);
                let point = free.across(b, self.batch, own, lanes[0]);
                (summed.across(b, &point, k, lanes[1]), summed.contains(b, k))
            });
            Fetched { offset: layout.offset(b, [row, column]), words, mask: has_work }
        });
        fetched.collect()
    }

    /// The prologue: evaluates a unit of the operand, as the tile's words. `locate` gives the point of
    /// the run at an offset in it, and the mask outside which that is zero.
    fn compute(
        self,
        b: &mut Builder,
        layout: Layout,
        [run, unit]: [usize; 2],
        locate: impl Fn(&mut Builder, usize) -> (Point, Option<Reg>),
    ) -> Reg {
        let (evaluator, id) = (self.evaluator, self.operand.value);
        let runs = (0..unit).step_by(run).map(|offset| {
            let (point, mask) = locate(b, offset);
            let point = &mut point.masked(mask);
            let value = if let Format::Widened(dtype) = layout.format {
                let value = evaluator.value(b, point, id);
                scalar::convert(b, evaluator.exprs().dtype(id), dtype, value)
            } else {
                evaluator.stored(b, point, id)
            };
            let zero = b.zero(b.type_of(value));
            let value = mask.map_or(value, |mask| b.select(mask, value, zero));
            b.splat(value, run as u16)
        });
        let runs = runs.collect_vec();
        let elements = b.concat(&runs);
        match layout.format {
            Format::Widened(_) => elements,
            _ => b.bitcast(elements, Scalar::U32),
        }
    }
}

impl Fetched {
    pub fn store(&self, b: &mut Builder, tile: Tile) {
        let mut index = b.add(tile.start, self.offset);
        if tile.layout.swaps_axes() {
            let (lanes, pitch) = (i64::from(b.lanes_of(self.words)), tile.layout.pitch() as i64);
            let each = (0..lanes).map(|lane| b.add_int(index, lane * pitch)).collect_vec();
            index = b.concat(&each);
        }
        b.store(tile.memory, index, self.words, Some(self.mask));
    }
}

/// Starts to copy a run of a load's elements to shared memory.
pub fn copy(
    b: &mut Builder,
    evaluator: Evaluator,
    point: &Point,
    mask: Option<Reg>,
    load: &Load,
    run: usize,
    to: Reg,
) {
    let (mut point, memory) = (point.masked(mask), evaluator.memory(b, load.buffer, load.dtype));
    let guard = evaluator.guard(b, &mut point, &load.guard);
    let index = evaluator.index(b, &mut point, &load.index);
    let from = Access { memory, index, mask: b.and_masks(mask, guard) };
    let to = Access { memory: SHARED, index: to, mask: None };
    b.tensor(TensorOp::Copy { to, from, bytes: (run * load.dtype.bytes()) as u8 });
}
