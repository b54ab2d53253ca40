//! Hands a group's sums to the rest of its nest, in runs of neighbours, so that the nest's loads and
//! stores are whole and coalesced. Sums that a thread does not hold in runs pass through shared memory.

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::index::Vars;
use millstream_kernel::{Builder, Reg, Scalar, scalar};

use super::problem::Problem;
use crate::nest::{Combiner, Expr, ExprId, Nest};
use crate::schedule::gpu::tile::mma::{SUBGROUP, join_across};
use crate::schedule::gpu::tile::{SHARED, advance, divide};
use crate::schedule::{Evaluator, Point};

/// The instructions, roughly, that are written out in each turn of the loop over a thread's runs.
const UNROLLED_COST: usize = 1300;
/// The bytes that a thread loads in each turn, before it uses any.
pub const BYTES_IN_FLIGHT: usize = 160;

pub struct Epilogue<'a> {
    nest: &'a Nest,
    problem: &'a Problem,
    /// The sum rounded to 16 bits, if the nest uses nothing else of it.
    pub rounded: Option<(ExprId, DType)>,
    /// The positions of the stores that each element makes, and of those that each column makes.
    stores: [Vec<usize>; 2],
    /// The reductions down the columns.
    reductions: Vec<ExprId>,
    loads: Vec<ExprId>,
    /// For each element, the instructions, roughly, and the bytes that are loaded and stored.
    pub cost: usize,
    pub loaded: usize,
    pub stored: usize,
}

/// Where a group's tile is.
#[derive(Clone)]
pub struct ResultTile<'a> {
    pub evaluator: Evaluator<'a>,
    /// It has every variable but those of the rows and the columns.
    pub point: Point,
    /// The first row and column.
    pub first: [Reg; 2],
}

/// Rows of sums at the start of shared memory.
#[derive(Clone, Copy)]
pub struct Spill {
    pub rows: usize,
    pub columns: usize,
    /// Each has the sums of a part of the summed axis.
    pub layers: usize,
    /// See [`Epilogue::rounded`].
    pub rounded: Option<(ExprId, DType)>,
}

impl Spill {
    pub fn per_word(self) -> usize {
        if self.rounded.is_some() { 2 } else { 1 }
    }

    /// The words from one row to the next. The padding puts each row of a block in banks of its own.
    pub fn pitch(self) -> usize {
        (self.columns + 8) / self.per_word()
    }

    pub fn layer_words(self) -> usize {
        self.rows * self.pitch()
    }

    pub fn words(self) -> usize {
        self.layers * self.layer_words()
    }

    /// The word of a sum in the first layer.
    pub fn offset(self, b: &mut Builder, [row, column]: [Reg; 2]) -> Reg {
        let (word, _) = divide(b, column, self.per_word());
        advance(b, word, row, self.pitch())
    }
}

impl<'a> Epilogue<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let (nest, exprs) = (&problem.nest, &problem.nest.exprs);
        let is_sum = |id| matches!(exprs[id], Expr::Reduced(reduce, _) if reduce == problem.reduce);
        let users = exprs.iter().filter(|(_, expr)| expr.children().into_iter().any(is_sum));
        let is_narrowed = problem.n.run(2) == 2 && !nest.stores.iter().any(|it| is_sum(it.value));
        let rounded = match users.exactly_one() {
            Ok((id, &Expr::Convert(dtype @ (DType::F16 | DType::Bf16), _))) => Some((id, dtype)),
            _ => None,
        };

        let sides = [&problem.m, &problem.n].map(|axis| Vars::of(&axis.0));
        let is_own = |vars: Vars| sides.iter().all(|&side| vars.meets(side));
        let positions = 0..nest.stores.len();
        let (each, columns): (Vec<_>, Vec<_>) =
            positions.partition(|&i| is_own(nest.stores[i].index.vars()));
        let reductions = nest.reductions().filter(|(_, it)| Vars::of(&it.vars) == sides[0]);
        let reductions = reductions.map(|(id, _)| id).collect_vec();
        let operands = reductions.iter().flat_map(|&id| exprs.reduction(id).operands.clone());
        let roots = each.iter().flat_map(|&i| nest.stores[i].roots()).chain(operands).collect_vec();
        let needed = exprs.needed(&roots, is_sum);
        let loads =
            needed.iter().copied().filter(|&id| matches!(exprs[id], Expr::Load(_))).collect_vec();
        let own = |id: &&ExprId| is_own(exprs.vars(**id));
        Self {
            nest,
            problem,
            rounded: rounded.filter(|_| is_narrowed),
            cost: reductions.len()
                + needed.iter().filter(own).map(|&id| exprs[id].cost() as usize).sum::<usize>(),
            loaded: loads.iter().filter(own).map(|&id| exprs.dtype(id).bytes()).sum(),
            stored: each.iter().map(|&i| exprs.dtype(nest.stores[i].value).bytes()).sum(),
            stores: [each, columns],
            reductions,
            loads,
        }
    }

    /// The shared memory, after a spill, through which subgroups join their reductions.
    pub fn reduction_words(&self, threads: usize, columns: usize) -> usize {
        self.reductions.len() * threads / SUBGROUP * columns
    }

    /// Starts to bring into the cache what the nest loads for each element of a tile, so that it
    /// arrives while the cores are at work.
    pub fn prefetch(&self, b: &mut Builder, place: &ResultTile, [rows, columns]: [usize; 2]) {
        const LINE_BYTES: usize = 128;
        let Problem { m, n, .. } = self.problem;
        for &id in &self.loads {
            let Expr::Load(load) = &self.nest.exprs[id] else { continue };
            let is_tile = load.index.is_affine()
                && load.index.vars().meets(Vars::of(&m.0))
                && n.fastest().is_some_and(|var| load.index.stride(var) == Some(1));
            if !is_tile {
                continue;
            }
            let line = LINE_BYTES / load.dtype.bytes();
            let (across, thread) = (columns.div_ceil(line), b.thread(Scalar::I32));
            let memory = place.evaluator.memory(b, load.buffer, load.dtype);
            for first in (0..rows * across).step_by(b.threads() as usize) {
                let item = b.add_int(thread, first as i64);
                let item = b.min_int(item, (rows * across) as i64 - 1);
                let (row, column) = divide(b, item, across);
                let row = advance(b, place.first[0], row, 1);
                let column = advance(b, place.first[1], column, line);
                let row = b.min_int(row, m.extent() as i64 - 1);
                let column = b.min_int(column, n.extent() as i64 - 1);
                let point = m.at(b, &place.point, row);
                let mut point = n.at(b, &point, column);
                let index = place.evaluator.index(b, &mut point, &load.index);
                b.prefetch(memory, index);
            }
        }
    }

    /// Does the nest's stores for sums in registers, which run along a row from a place in the tile.
    pub fn store_run(&self, b: &mut Builder, place: &ResultTile, at: [Reg; 2], sums: Reg) {
        let (Problem { m, n, reduce, .. }, lanes) = (self.problem, b.lanes_of(sums));
        let [row, column] = [0, 1].map(|axis| advance(b, place.first[axis], at[axis], 1));
        let (line, run) = (m.at(b, &place.point, row), n.run(lanes.into()));
        for first in (0..lanes).step_by(run) {
            let column = b.add_int(column, first.into());
            let masks = [m.contains(b, row), n.contains(b, column)];
            let mut point = n.across(b, &line, column, run).masked(b.and_masks(masks[0], masks[1]));
            point.set_results(*reduce, &[b.slice(sums, first, run as u16)]);
            place.evaluator.store_all(b, &mut point, &self.stores[0]);
        }
    }

    /// Does the nest's stores for sums in shared memory. A thread stays in one run of columns.
    pub fn store_spilled(&self, b: &mut Builder, place: &ResultTile, spill: Spill) {
        let (Spill { rows, columns, .. }, threads) = (spill, b.threads() as usize);
        let stored = self.stores[0]
            .iter()
            .map(|&i| self.nest.exprs.dtype(self.nest.stores[i].value).bytes());
        let widest = (16 / stored.min().unwrap_or(4).max(2)).min(rows * columns / threads);
        let run = self.problem.n.run(widest.max(spill.per_word()));
        let (down, thread) = (threads / (columns / run), b.thread(Scalar::I32));
        let (row, column) = divide(b, thread, columns / run);
        let column = b.mul_int(column, run as i64);
        let together = (UNROLLED_COST / (run * self.cost).max(1))
            .min(BYTES_IN_FLIGHT / (run * self.loaded).max(1));
        let together = (1 << together.clamp(1, 8).ilog2()).min(rows.div_ceil(down));

        let across = advance(b, place.first[1], column, 1);
        let inside = self.problem.n.contains(b, across);
        let mut strip = self.problem.n.across(b, &place.point, across, run).masked(inside);
        let rows_vars = Vars::of(&self.problem.m.0);
        let shared =
            self.loads.iter().copied().filter(|&id| !self.nest.exprs.vars(id).meets(rows_vars));
        place.evaluator.values(b, &mut strip, &shared.collect_vec());

        let is_sample = |id| matches!(self.nest.exprs.reduction(id).combiner, Combiner::General(_));
        let initial = self.reductions.iter().map(|&id| {
            if !is_sample(id) {
                return place.evaluator.initial(b, id, run as u16)[0];
            }
            let top = b.zero(Scalar::I32);
            let mut point = self.evaluate(b, (place, spill), (&strip, inside), [top, column], run);
            let sample =
                place.evaluator.value(b, &mut point, self.nest.exprs.reduction(id).operands[0]);
            strip.set_results(id, &[sample]);
            b.splat(sample, run as u16)
        });
        let initial = initial.collect_vec();
        let turns = rows.div_ceil(down * together) as i64;
        let partials = b.repeat(Scalar::I32, turns, &initial, |b, turn, partials| {
            let row = advance(b, row, turn, down * together);
            let points = (0..together).map(|lower| {
                let row = b.add_int(row, (lower * down) as i64);
                self.evaluate(b, (place, spill), (&strip, inside), [row, column], run)
            });
            let mut partials = partials.to_vec();
            for mut point in points.collect_vec() {
                for (&id, total) in
                    self.reductions.iter().zip(&mut partials).filter(|(id, _)| !is_sample(**id))
                {
                    *total = place.evaluator.accumulate(b, &mut point, id, &[*total])[0];
                }
                place.evaluator.store_all(b, &mut point, &self.stores[0]);
            }
            partials
        });
        if !partials.is_empty() {
            self.store_reductions(b, (place, spill), &partials, column);
        }
    }

    /// The point of a run in the tile, with its sums and all that the nest loads there.
    fn evaluate(
        &self,
        b: &mut Builder,
        (place, spill): (&ResultTile, Spill),
        (strip, inside): (&Point, Option<Reg>),
        [row, column]: [Reg; 2],
        run: usize,
    ) -> Point {
        let Problem { m, reduce, .. } = self.problem;
        let (down, in_tile) =
            (advance(b, place.first[0], row, 1), b.lt_int(row, spill.rows as i64));
        let (in_rows, in_tile) = (m.contains(b, down), b.and_masks(Some(in_tile), None));
        let mask = [in_rows, in_tile].into_iter().fold(inside, |mask, it| b.and_masks(mask, it));
        let mut point = m.at(b, strip, down).masked(mask);

        let word = spill.offset(b, [row, column]);
        let layers = (0..spill.layers).map(|layer| {
            let index = b.add_int(word, (layer * spill.layer_words()) as i64);
            b.load(SHARED, index, (run / spill.per_word()) as u16, in_tile)
        });
        let layers = layers.collect_vec();
        if let Some((id, dtype)) = spill.rounded {
            let stored = b.bitcast(layers[0], scalar::storage(dtype));
            place.evaluator.assume_stored(b, &mut point, id, stored);
        } else {
            let parts = layers.into_iter().map(|words| b.bitcast(words, Scalar::F32)).collect_vec();
            let sum = parts[1..].iter().fold(parts[0], |sum, &part| b.add(sum, part));
            point.set_results(*reduce, &[sum]);
        }
        place.evaluator.values(b, &mut point, &self.loads);
        point
    }

    /// Joins the threads' partial sums: within a subgroup by exchange, and then through shared memory.
    fn store_reductions(
        &self,
        b: &mut Builder,
        (place, spill): (&ResultTile, Spill),
        partials: &[Reg],
        column: Reg,
    ) {
        let (evaluator, thread) = (place.evaluator, b.thread(Scalar::I32));
        let across = spill.columns / usize::from(b.lanes_of(partials[0]));
        let layers = b.threads() as usize / across.max(SUBGROUP);
        let (layer, within) = divide(b, thread, across.max(SUBGROUP));
        let start = |position| (spill.words() + position * layers * spill.columns) as i64;
        let (is_first, own) =
            (b.lt_int(within, across as i64), advance(b, column, layer, spill.columns));
        for (position, (&id, &part)) in self.reductions.iter().zip(partials).enumerate() {
            let part = join_across(b, evaluator, id, part, across..SUBGROUP);
            let (index, words) = (b.add_int(own, start(position)), b.bitcast(part, Scalar::U32));
            b.store(SHARED, index, words, Some(is_first));
        }
        b.barrier();
        let has_column = b.lt_int(thread, spill.columns as i64);
        b.if_then(has_column, |b| {
            let across = advance(b, place.first[1], thread, 1);
            let mut point = self
                .problem
                .n
                .at(b, &place.point, across)
                .masked(self.problem.n.contains(b, across));
            for (position, &id) in self.reductions.iter().enumerate() {
                let parts = (0..layers).map(|layer| {
                    let index = b.add_int(thread, start(position) + (layer * spill.columns) as i64);
                    let word = b.load(SHARED, index, 1, None);
                    b.bitcast(word, Scalar::F32)
                });
                let parts = parts.collect_vec();
                let total = parts[1..]
                    .iter()
                    .fold(parts[0], |sum, &it| evaluator.merge(b, id, &[sum], &[it])[0]);
                point.set_results(id, &[total]);
            }
            evaluator.store_all(b, &mut point, &self.stores[1]);
        });
    }
}
