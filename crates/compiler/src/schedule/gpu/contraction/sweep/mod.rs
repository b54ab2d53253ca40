//! The kernel for a [`crate::nest::Sweep`]. A group keeps its rows' operands in shared memory and
//! streams the others past them. A tile of scores is born in registers, and dies there as weights.

mod staging;

use itertools::{Itertools, iproduct};
use millstream_kernel::tensor::{Queue, TensorOp};
use millstream_kernel::{Builder, Reg, Scalar, scalar};

use self::staging::{SPAN, Slot, Staged, StagedPass, Staging, padded};
use super::axis::{Axis, advance, divide};
use super::cores::{self, BLOCK_ROWS, Factor, Rows, SUBGROUP};
use super::tile::Tile;
use crate::nest::{ExprId, Nest};
use crate::schedule::{Evaluator, Job, Point, Signature};
use crate::target::Gpu;

pub fn takes_sweep(nest: &Nest, gpu: &Gpu) -> bool {
    Staging::choose(nest, gpu).is_some()
}

pub fn job(nest: &Nest, gpu: &Gpu) -> Option<Job> {
    let staging = &Staging::choose(nest, gpu)?;
    let index = if nest.fits_32_bits() { Scalar::I32 } else { Scalar::I64 };
    let signature = Signature::new(index, false);
    let mut builder = Builder::new(staging.threads() as u32);
    let b = &mut builder;
    b.use_fast_functions();
    b.keep_resident(staging.resident as u32);
    b.local(Scalar::U32, staging.words());

    let group = b.group(index, staging.groups() as u64);
    let mut sweeper = Sweeper::locate(b, nest, Evaluator::new(nest, &signature), staging, group);
    for slot in &staging.near.slots {
        let start = b.zero(Scalar::I32);
        sweeper.fetch(b, slot, sweeper.first_row, start);
    }
    for pass in &staging.passes {
        sweeper.pass(b, pass);
    }
    sweeper.store(b);
    Some(signature.finish(builder, staging.groups() as u64))
}

/// One of the two rows that a thread has a part of.
struct Row {
    /// Past the edge it is the last row, so that nothing but stores needs a mask.
    point: Point,
    is_inside: Option<Reg>,
}

struct Sweeper<'a> {
    nest: &'a Nest,
    evaluator: Evaluator<'a>,
    staging: &'a Staging,
    batch: Point,
    first_row: Reg,
    /// This subgroup's first row in the group.
    own_rows: Reg,
    rows: [Row; 2],
    /// The weighted sums of finished passes.
    blocks: Vec<(ExprId, Reg)>,
}

/// Lanes of a block that one point covers.
struct Run {
    row: usize,
    column: usize,
    count: usize,
}

impl Run {
    /// All of a block's, in the order of its lanes.
    fn all(axis: &Axis, columns: usize) -> impl Iterator<Item = Self> {
        let count = axis.run(2);
        iproduct!((0..columns).step_by(8), 0..2, (0..2).step_by(count))
            .map(move |(eighth, row, odd)| Self { row, column: eighth + odd, count })
    }

    fn of(&self, b: &mut Builder, block: Reg) -> Reg {
        let lane = self.column / 8 * 4 + 2 * self.row + self.column % 2;
        b.slice(block, lane as u16, self.count as u16)
    }

    /// Its position on an axis along which the block starts at `first`.
    fn position(&self, b: &mut Builder, first: Reg) -> Reg {
        let (_, column) = cores::seat(b);
        let own = advance(b, first, column, 1);
        b.add_int(own, self.column as i64)
    }
}

impl<'a> Sweeper<'a> {
    fn locate(
        b: &mut Builder,
        nest: &'a Nest,
        evaluator: Evaluator<'a>,
        staging: &'a Staging,
        group: Reg,
    ) -> Self {
        let (batch, tile) = divide(b, group, staging.row_tiles());
        let batch = staging.batch.at(b, &Point::default(), batch);
        let first_row = b.mul_int(tile, staging.group_rows as i64);
        let thread = b.thread(Scalar::I32);
        let (subgroup, _) = divide(b, thread, SUBGROUP);
        let (own_rows, (seat, _)) = (b.mul_int(subgroup, BLOCK_ROWS as i64), cores::seat(b));
        let upper = b.add(own_rows, seat);
        let upper = advance(b, first_row, upper, 1);
        let rows = [0, 8].map(|lower| {
            let row = b.add_int(upper, lower);
            let nearest = b.min_int(row, staging.rows.extent() as i64 - 1);
            Row {
                point: staging.rows.at(b, &batch, nearest),
                is_inside: staging.rows.contains(b, row),
            }
        });
        Self { nest, evaluator, staging, batch, first_row, own_rows, rows, blocks: Vec::new() }
    }

    /// Starts to fill a slot in the stage at `start`, from position `first` of its first axis.
    fn fetch(&self, b: &mut Builder, slot: &Slot, first: Reg, start: Reg) {
        let (zero, tile) = (b.zero(self.evaluator.signature.index), tile_of(b, slot, start));
        let first = slot.operand.arrange(first, zero);
        slot.operand.matrix.fetch(b, self.evaluator, &self.batch, first, tile);
    }

    fn stage(&self, b: &mut Builder, pass: &StagedPass, round: Reg) -> Reg {
        let (_, stage) = divide(b, round, self.staging.stages);
        let first = b.int(Scalar::I32, self.staging.near.words as i64);
        advance(b, first, stage, pass.far.words)
    }

    fn first_swept(&self, b: &mut Builder, round: Reg) -> Reg {
        let zero = b.zero(self.evaluator.signature.index);
        advance(b, zero, round, SPAN)
    }

    fn fetch_round(&self, b: &mut Builder, pass: &StagedPass, round: Reg, rounds: i64) {
        let exists = b.lt_int(round, rounds);
        b.if_then(exists, |b| {
            let round = b.min_int(round, rounds - 1);
            let (first, start) = (self.first_swept(b, round), self.stage(b, pass, round));
            pass.far.slots.iter().for_each(|slot| self.fetch(b, slot, first, start));
        });
        b.tensor(TensorOp::Commit(Queue::Copies));
    }

    fn pass(&mut self, b: &mut Builder, pass: &StagedPass) {
        let Staging { cores, stages, swept, features, .. } = self.staging;
        let (rounds, lead) = (swept.extent().div_ceil(SPAN) as i64, stages - 1);
        // The pass before may still be reading the stages.
        b.barrier();
        for round in 0..lead {
            let round = b.int(Scalar::I32, round as i64);
            self.fetch_round(b, pass, round, rounds);
        }
        let lanes = swept.run(2) as u16;
        let totals =
            iproduct!(&pass.totals, 0..2).map(|(&id, _)| self.evaluator.initial(b, id, lanes)[0]);
        let mut state = totals.collect_vec();
        state.extend(pass.weighted.iter().map(|_| cores::empty_block(b, padded(features))));
        let state = b.repeat(Scalar::I32, rounds, &state, |b, round, state| {
            let (totals, blocks) = state.split_at(2 * pass.totals.len());
            cores::receive(b, *cores, lead - 1);
            let start = self.stage(b, pass, round);
            let scores = self.start_scores(b, pass, start);
            let ahead = b.add_int(round, lead as i64);
            self.fetch_round(b, pass, ahead, rounds);
            cores::finish(b, *cores, 0);
            let scores = scores.into_iter().map(|block| b.hold(block)).collect_vec();
            let mut totals = totals.to_vec();
            let first = self.first_swept(b, round);
            let weights = self.weigh(b, pass, first, &scores, &mut totals);
            [totals, self.add_weighted(b, pass, start, &weights, blocks)].concat()
        });

        let (totals, blocks) = state.split_at(2 * pass.totals.len());
        for ((&id, row), &total) in iproduct!(&pass.totals, 0..2).zip(totals) {
            let total = self.gather(b, id, total);
            self.rows[row].point.set_results(id, &[total]);
        }
        self.blocks
            .extend(pass.weighted.iter().map(|it| it.sum.reduce).zip(blocks.iter().copied()));
    }

    fn start_scores(&self, b: &mut Builder, pass: &StagedPass, start: Reg) -> Vec<Reg> {
        let (cores, zero) = (self.staging.cores, b.zero(Scalar::I32));
        let empty = pass.scores.iter().map(|_| cores::empty_block(b, SPAN)).collect_vec();
        cores::begin(b, cores);
        let blocks =
            pass.scores.iter().zip(empty).map(|(&Staged { near, far, steps, .. }, block)| {
                let near = &self.staging.near.slots[near.expect("a score's operands are in tiles")];
                let near = Factor { free: (self.own_rows, 0), ..factor_of(b, near, zero) };
                let far = factor_of(b, &pass.far.slots[far], start);
                cores::multiply(b, cores, (&[Rows::Shared(near)], far), steps, &[block])[0]
            });
        let blocks = blocks.collect_vec();
        cores::commit(b, cores);
        blocks
    }

    /// Takes a tile of scores into the totals, and returns a block of weights for each weighted sum.
    fn weigh(
        &self,
        b: &mut Builder,
        pass: &StagedPass,
        first: Reg,
        scores: &[Reg],
        totals: &mut [Reg],
    ) -> Vec<Reg> {
        let (swept, evaluator) = (&self.staging.swept, self.evaluator);
        let mut weights = vec![Vec::new(); pass.weighted.len()];
        for run in Run::all(swept, SPAN) {
            let position = run.position(b, first);
            let is_inside = swept.contains(b, position);
            let last = (swept.extent() - run.count) as i64;
            let nearest = if is_inside.is_some() { b.min_int(position, last) } else { position };
            let mut point = swept.across(b, &self.rows[run.row].point, nearest, run.count);
            for (score, &block) in pass.scores.iter().zip(scores) {
                point.set_results(score.sum.reduce, &[run.of(b, block)]);
            }
            for (&id, total) in pass.totals.iter().zip(totals.iter_mut().skip(run.row).step_by(2)) {
                let updated = evaluator.accumulate(b, &mut point, id, &[*total])[0];
                *total = is_inside.map_or(updated, |inside| b.select(inside, updated, *total));
            }
            for (weighted, runs) in pass.weighted.iter().zip(&mut weights) {
                let weight = evaluator.value(b, &mut point, weighted.sum.near);
                let zero = b.zero(Scalar::F32);
                let weight = is_inside.map_or(weight, |inside| b.select(inside, weight, zero));
                runs.push(b.splat(weight, run.count as u16));
            }
        }
        weights.iter().map(|runs| b.concat(runs)).collect()
    }

    fn add_weighted(
        &self,
        b: &mut Builder,
        pass: &StagedPass,
        start: Reg,
        weights: &[Reg],
        blocks: &[Reg],
    ) -> Vec<Reg> {
        if blocks.is_empty() {
            return Vec::new();
        }
        let cores = self.staging.cores;
        let rows = pass.weighted.iter().zip(weights).map(|(weighted, &block)| {
            let element = scalar::storage(self.nest.exprs.dtype(weighted.sum.far));
            Rows::of_block(b, block, element)
        });
        let rows = rows.collect_vec();
        cores::begin(b, cores);
        let sums =
            itertools::izip!(&pass.weighted, rows, blocks).map(|(weighted, rows, &block)| {
                let far = factor_of(b, &pass.far.slots[weighted.far], start);
                // The slot's first axis is the swept one, which is here the one that is summed.
                let far = Factor { transposed: !far.transposed, follows_block: true, ..far };
                cores::multiply(b, cores, (&[rows], far), weighted.steps, &[block])[0]
            });
        let sums = sums.collect_vec();
        cores::commit(b, cores);
        cores::finish(b, cores, 0);
        sums
    }

    /// A row's total, from the lanes of the four threads that share it.
    fn gather(&self, b: &mut Builder, id: ExprId, part: Reg) -> Reg {
        let merge = |b: &mut Builder, x, y| self.evaluator.merge(b, id, &[x], &[y])[0];
        let (own, thread) = (b.reduce_lanes(part, merge), b.thread(Scalar::U32));
        [1, 2].into_iter().fold(own, |own, distance| {
            let lane = b.and_int(thread, SUBGROUP as i64 - 1);
            let partner = b.xor_int(lane, distance);
            let other = b.subgroup_read(own, partner);
            merge(b, own, other)
        })
    }

    fn store(&self, b: &mut Builder) {
        let features = &self.staging.features;
        let has_features = |&position: &usize| {
            features.0.iter().any(|&var| self.nest.stores[position].index.vars().contains(var))
        };
        let (wide, narrow): (Vec<_>, Vec<_>) = (0..self.nest.stores.len()).partition(has_features);
        let (_, column) = cores::seat(b);
        let is_first = b.eq_int(column, 0);
        for row in &self.rows {
            let mut point = row.point.masked(b.and_masks(row.is_inside, Some(is_first)));
            self.evaluator.store_all(b, &mut point, &narrow);
        }
        let blocks = self.blocks.iter().map(|&(id, block)| (id, b.hold(block))).collect_vec();
        let zero = b.zero(self.evaluator.signature.index);
        for run in Run::all(features, features.extent()).filter(|_| !wide.is_empty()) {
            let (row, position) = (&self.rows[run.row], run.position(b, zero));
            let is_inside = features.contains(b, position);
            let point = features.across(b, &row.point, position, run.count);
            let mut point = point.masked(b.and_masks(row.is_inside, is_inside));
            blocks.iter().for_each(|&(id, block)| point.set_results(id, &[run.of(b, block)]));
            self.evaluator.store_all(b, &mut point, &wide);
        }
    }
}

fn tile_of(b: &mut Builder, slot: &Slot, start: Reg) -> Tile {
    Tile { layout: slot.layout, start: b.add_int(start, slot.offset as i64) }
}

fn factor_of(b: &mut Builder, slot: &Slot, start: Reg) -> Factor {
    let tile = tile_of(b, slot, start);
    Factor::new(b, tile, slot.operand.transposed)
}
