//! Hands a group's sums to the rest of its nest. They pass through shared memory, so that each
//! thread gets a run of neighbours and the nest's loads and stores are whole and coalesced.

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::{Builder, Reg, Scalar, scalar};

use super::axis::{advance, divide};
use super::cores::{BLOCK_ROWS, seat};
use super::problem::Problem;
use super::tile::SHARED;
use super::tiling::Shape;
use crate::nest::{Expr, ExprId, Nest};
use crate::schedule::{Evaluator, Point};

/// The instructions, roughly, that are written out in each turn of the loop over a thread's runs.
const UNROLLED_COST: usize = 400;

pub struct Epilogue<'a> {
    nest: &'a Nest,
    problem: &'a Problem,
    shape: Shape,
    /// The sum rounded to 16 bits, if the nest uses nothing else of it. That is then what passes.
    rounded: Option<(ExprId, DType)>,
}

impl<'a> Epilogue<'a> {
    pub fn new(nest: &'a Nest, problem: &'a Problem, shape: Shape) -> Self {
        let is_sum = |id| matches!(nest.exprs[id], Expr::Reduced(..));
        let users = nest.exprs.iter().filter(|(_, expr)| expr.children().into_iter().any(is_sum));
        let is_whole = shape.subgroups[2] == 1 && !nest.stores.iter().any(|it| is_sum(it.value));
        let rounded = match users.exactly_one() {
            Ok((id, &Expr::Convert(dtype @ (DType::F16 | DType::Bf16), _))) => Some((id, dtype)),
            _ => None,
        };
        let rounded = rounded.filter(|_| is_whole && problem.n.run(2) == 2);
        Self { nest, problem, shape, rounded }
    }

    fn sums_per_word(&self) -> usize {
        if self.rounded.is_some() { 2 } else { 1 }
    }

    /// The padding puts each row of a block in banks of its own.
    fn row_words(&self) -> usize {
        (self.shape.columns + 8) / self.sums_per_word()
    }

    fn layer_words(&self) -> usize {
        self.shape.rows * self.row_words()
    }

    pub fn words(&self) -> usize {
        self.shape.subgroups[2] * self.layer_words()
    }

    /// Writes this subgroup's blocks. `place` is its position along rows, columns and summed axis.
    pub fn spill(&self, b: &mut Builder, place: [Reg; 3], blocks: &[Reg]) {
        let (row, column) = seat(b);
        let row = advance(b, row, place[0], BLOCK_ROWS);
        let column = advance(b, column, place[1], self.shape.block_columns());
        let (word, _) = divide(b, column, self.sums_per_word());
        let word = advance(b, word, row, self.row_words());
        let word = advance(b, word, place[2], self.layer_words());
        for (position, &block) in blocks.iter().enumerate() {
            for pair in 0..usize::from(b.lanes_of(block)) / 2 {
                let row = position * self.shape.subgroups[0] * BLOCK_ROWS + pair % 2 * 8;
                let offset = row * self.row_words() + pair / 2 * 8 / self.sums_per_word();
                let mut sums = b.slice(block, 2 * pair as u16, 2);
                if let Some((_, dtype)) = self.rounded {
                    sums = b.convert(sums, scalar::storage(dtype));
                }
                let (index, words) = (b.add_int(word, offset as i64), b.bitcast(sums, Scalar::U32));
                b.store(SHARED, index, words, None);
            }
        }
    }

    /// Does the nest's stores for the tile whose first row and column are `first`.
    pub fn store(&self, b: &mut Builder, evaluator: Evaluator, batch: &Point, first: [Reg; 2]) {
        let (Shape { rows, columns, .. }, threads) = (self.shape, self.shape.threads());
        let stored = self.nest.stores.iter().map(|it| self.nest.exprs.dtype(it.value).bytes());
        let widest = (16 / stored.min().unwrap_or(4).max(2)).min(rows * columns / threads);
        let run = self.problem.n.run(widest.max(self.sums_per_word()));
        let across = (columns / run).min(threads);
        let (down, thread) = ((threads / across).min(rows), b.thread(Scalar::I32));
        let (row, column) = divide(b, thread, across);
        let column = b.mul_int(column, run as i64);

        let cost: i64 = self.nest.exprs.iter().map(|(_, expr)| expr.cost()).sum();
        let together = (UNROLLED_COST / (run * cost as usize).max(1)).clamp(1, 4);
        let together = (1 << together.ilog2()).min(rows / down);
        let has_work = b.lt_int(row, down as i64);
        b.if_then(has_work, |b| {
            b.repeat(Scalar::I32, (rows / down / together) as i64, &[], |b, turn, _| {
                let row = advance(b, row, turn, down * together);
                let places = (0..together).cartesian_product((0..columns).step_by(across * run));
                let points = places.map(|(lower, further)| {
                    let place =
                        [b.add_int(row, (lower * down) as i64), b.add_int(column, further as i64)];
                    self.evaluate(b, evaluator, batch, first, place, run)
                });
                let positions = (0..self.nest.stores.len()).collect_vec();
                for mut point in points.collect_vec() {
                    evaluator.store_all(b, &mut point, &positions);
                }
                Vec::new()
            });
        });
    }

    /// The point of a run in the tile, with the values that the nest stores there.
    fn evaluate(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        batch: &Point,
        first: [Reg; 2],
        [row, column]: [Reg; 2],
        run: usize,
    ) -> Point {
        let Problem { m, n, reduce, .. } = self.problem;
        let (down, across) = (advance(b, first[0], row, 1), advance(b, first[1], column, 1));
        let (in_rows, in_columns) = (m.contains(b, down), n.contains(b, across));
        let point = m.at(b, batch, down);
        let mut point = n.across(b, &point, across, run).masked(b.and_masks(in_rows, in_columns));

        let (word, _) = divide(b, column, self.sums_per_word());
        let word = advance(b, word, row, self.row_words());
        let layers = (0..self.shape.subgroups[2]).map(|layer| {
            let index = b.add_int(word, (layer * self.layer_words()) as i64);
            b.load(SHARED, index, (run / self.sums_per_word()) as u16, None)
        });
        let layers = layers.collect_vec();
        if let Some((id, dtype)) = self.rounded {
            let stored = b.bitcast(layers[0], scalar::storage(dtype));
            evaluator.assume_stored(b, &mut point, id, stored);
        } else {
            let parts = layers.into_iter().map(|words| b.bitcast(words, Scalar::F32)).collect_vec();
            let sum = parts[1..].iter().fold(parts[0], |sum, &part| b.add(sum, part));
            point.set_results(*reduce, &[sum]);
        }
        evaluator.values(b, &mut point, &self.nest.roots());
        point
    }
}
