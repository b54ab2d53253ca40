//! One pass of a group over the streamed axis.

use itertools::{Itertools, iproduct};
use millstream_kernel::tensor::{Queue, TensorOp};
use millstream_kernel::{Builder, Reg, Scalar, scalar};

use super::masks::span;
use super::route::Route;
use super::staging::{SPAN, Staged, StagedPass, Staging, padded};
use super::{Emitter, Run, factor_of};
use crate::nest::{Expr, ExprId};
use crate::schedule::gpu::tile::mma::{self, BLOCK_ROWS, Factor, Rows};
use crate::schedule::gpu::tile::{Copies, SHARED, advance, copy};

/// What a subgroup's weights for one tile are computed from.
struct Scores {
    /// The tile's first streamed position.
    first: Reg,
    blocks: Vec<Reg>,
    /// For each line, this thread's pair of words from every eight.
    lines: Vec<Vec<Reg>>,
}

impl Emitter<'_> {
    pub(super) fn pass(&mut self, b: &mut Builder, pass: &StagedPass) {
        let Staging { cores, stages, streamed, features, .. } = self.staging;
        let route = self.open_route(b, pass);
        let copies = Copies { cores: *cores, lead: (route.tiles as usize).min(stages - 1) };
        copies.fill(b, |b, round| self.fetch_round(b, pass, &route, round));
        for row in &mut self.rows {
            self.evaluator.values(b, &mut row.point, &pass.invariants);
        }
        let rounds = self.rounds(b, pass, &route);

        let initial = |(&id, _)| self.evaluator.initial(b, id, streamed.run(2) as u16)[0];
        let mut state = iproduct!(&pass.totals, 0..2).map(initial).collect_vec();
        state.extend(pass.weighted.iter().map(|_| mma::empty_block(b, padded(features))));
        let [zero, one] = [0, 1].map(|value| b.int(Scalar::I32, value));
        let state = b.for_loop(zero, rounds, one, &state, |b, round, state| {
            self.round(b, pass, (&route, copies), [round, rounds], state)
        });
        b.tensor(TensorOp::Wait(Queue::Copies, 0));

        let (totals, blocks) = state.split_at(2 * pass.totals.len());
        for ((&id, row), &total) in iproduct!(&pass.totals, 0..2).zip(totals) {
            let total = self.gather(b, id, total);
            let total = self.with_omitted(b, pass, &route, rounds, id, total);
            self.rows[row].point.set_results(id, &[total]);
        }
        let sums = pass.weighted.iter().map(|weighted| weighted.sum.reduce);
        self.blocks.extend(sums.zip(blocks.iter().copied()));
    }

    /// `state` is two rows of each total, and then each weighted sum.
    fn round(
        &self,
        b: &mut Builder,
        pass: &StagedPass,
        (route, copies): (&Route, Copies),
        [round, rounds]: [Reg; 2],
        state: &[Reg],
    ) -> Vec<Reg> {
        let (totals, blocks) = state.split_at(2 * pass.totals.len());
        copies.receive(b);
        let start = self.staging.ring(pass).start(b, round);
        let scores = self.start_scores(b, pass, start);
        copies.refill(b, [round, rounds], |b, ahead| self.fetch_round(b, pass, route, ahead));
        mma::finish(b, copies.cores, 0);

        let first = route.first_streamed(b, round);
        let scores = scores.into_iter().map(|block| b.hold(block)).collect_vec();
        let is_open = self.is_open(b, first);
        let weighed = b.branch(is_open, |b, open| {
            let tile = Scores { first, blocks: scores.clone(), lines: read_lines(b, pass, start) };
            self.weigh(b, pass, &tile, totals, open)
        });
        let (totals, fragments) = weighed.split_at(totals.len());
        [totals, &self.add_weighted(b, pass, start, fragments, blocks)].concat()
    }

    /// Whether every edge's condition holds all over this subgroup's part of a tile.
    fn is_open(&self, b: &mut Builder, first: Reg) -> Reg {
        let first_row = advance(b, self.first_row, self.own_rows, 1);
        let rows = span(b, &self.staging.rows, first_row, BLOCK_ROWS);
        let streamed = span(b, &self.staging.streamed, first, SPAN);
        self.staging.edges.iter().fold(b.bool(true), |all, edge| {
            let is_open = edge.is_open(b, rows, streamed);
            b.and(all, is_open)
        })
    }

    fn fetch_round(&self, b: &mut Builder, pass: &StagedPass, route: &Route, round: Reg) {
        let (first, start) =
            (route.first_streamed(b, round), self.staging.ring(pass).start(b, round));
        pass.far.slots.iter().for_each(|slot| self.fetch(b, slot, first, start));
        let (streamed, thread) = (&self.staging.streamed, b.thread(Scalar::I32));
        let has_work = b.lt_int(thread, SPAN as i64);
        b.if_then(has_work, |b| {
            let position = advance(b, first, thread, 1);
            let (point, mask) =
                (streamed.at(b, &self.batch, position), streamed.contains(b, position));
            for (line, &id) in pass.lines.iter().enumerate() {
                let Expr::Load(load) = &self.nest.exprs[id] else {
                    unreachable!("a line is a load")
                };
                let own = b.add(start, thread);
                let to = b.add_int(own, (pass.far.words + line * SPAN) as i64);
                copy(b, self.evaluator, &point, mask, load, 1, to);
            }
        });
    }

    fn start_scores(&self, b: &mut Builder, pass: &StagedPass, start: Reg) -> Vec<Reg> {
        let (cores, zero) = (self.staging.cores, b.zero(Scalar::I32));
        let empty = pass.scores.iter().map(|_| mma::empty_block(b, SPAN)).collect_vec();
        mma::begin(b, cores);
        let blocks =
            pass.scores.iter().zip(empty).map(|(&Staged { near, far, steps, .. }, block)| {
                let near = &self.staging.near.slots[near.expect("a score's operands are in tiles")];
                let near = Factor { free: (self.own_rows, 0), ..factor_of(b, near, zero) };
                let far = factor_of(b, &pass.far.slots[far], start);
                mma::multiply(b, cores, (&[Rows::Shared(near)], far), steps, &[block])[0]
            });
        let blocks = blocks.collect_vec();
        mma::commit(b, cores);
        blocks
    }

    /// Takes a tile of scores into the totals. Returns those, and then each weighted sum's fragments.
    /// In an `open` tile every edge's condition holds.
    fn weigh(
        &self,
        b: &mut Builder,
        pass: &StagedPass,
        tile: &Scores,
        totals: &[Reg],
        open: bool,
    ) -> Vec<Reg> {
        let (streamed, evaluator) = (&self.staging.streamed, self.evaluator);
        let (mut totals, mut weights) = (totals.to_vec(), vec![Vec::new(); pass.weighted.len()]);
        for run in Run::all(streamed, SPAN) {
            let position = run.position(b, tile.first);
            let is_inside = streamed.contains(b, position);
            let last = (streamed.extent() - run.count) as i64;
            let nearest = if is_inside.is_some() { b.min_int(position, last) } else { position };
            let mut point = streamed.across(b, &self.rows[run.row].point, nearest, run.count);
            for (score, &block) in pass.scores.iter().zip(&tile.blocks) {
                point.set_results(score.sum.reduce, &[run.of(b, block)]);
            }
            for (&id, words) in pass.lines.iter().zip(&tile.lines) {
                let words = words[run.column / 8];
                let own = b.slice(words, run.column as u16 % 2, run.count as u16);
                let stored = b.bitcast(own, scalar::storage(self.nest.exprs.dtype(id)));
                evaluator.assume_stored(b, &mut point, id, stored);
            }
            for edge in self.staging.edges.iter().filter(|_| open) {
                evaluator.assume(&mut point, edge.condition, b.bool(true));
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
        for (weighted, runs) in pass.weighted.iter().zip(weights) {
            let (block, element) = (b.concat(&runs), self.nest.exprs.dtype(weighted.sum.far));
            totals.extend(mma::fragments_of(b, block, scalar::storage(element)));
        }
        totals
    }

    fn add_weighted(
        &self,
        b: &mut Builder,
        pass: &StagedPass,
        start: Reg,
        fragments: &[Reg],
        blocks: &[Reg],
    ) -> Vec<Reg> {
        if blocks.is_empty() {
            return Vec::new();
        }
        let cores = self.staging.cores;
        let mut fragments = fragments.iter();
        let rows = pass.weighted.iter().map(|weighted| {
            Rows::Fragments(fragments.by_ref().take(weighted.steps).map(|&it| b.hold(it)).collect())
        });
        let rows = rows.collect_vec();
        mma::begin(b, cores);
        let sums =
            itertools::izip!(&pass.weighted, rows, blocks).map(|(weighted, rows, &block)| {
                let far = factor_of(b, &pass.far.slots[weighted.far], start);
                // The slot's first axis is the streamed one, which is here the one that is summed.
                let far = Factor { transposed: !far.transposed, follows_block: true, ..far };
                mma::multiply(b, cores, (&[rows], far), weighted.steps, &[block])[0]
            });
        let sums = sums.collect_vec();
        mma::commit(b, cores);
        mma::finish(b, cores, 0);
        sums
    }

    /// A row's total, from the lanes of the four threads that share it.
    fn gather(&self, b: &mut Builder, id: ExprId, part: Reg) -> Reg {
        let merge = |b: &mut Builder, x, y| self.evaluator.merge(b, id, &[x], &[y])[0];
        let own = b.reduce_lanes(part, merge);
        mma::join_across(b, self.evaluator, id, own, 1..4)
    }
}

fn read_lines(b: &mut Builder, pass: &StagedPass, start: Reg) -> Vec<Vec<Reg>> {
    let (_, column) = mma::seat(b);
    let own = b.add(start, column);
    let lines = (0..pass.lines.len()).map(|line| {
        let pairs = (0..SPAN).step_by(8).map(|eighth| {
            let index = b.add_int(own, (pass.far.words + line * SPAN + eighth) as i64);
            b.load(SHARED, index, 2, None)
        });
        pairs.collect()
    });
    lines.collect()
}
