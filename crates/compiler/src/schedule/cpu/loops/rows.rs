//! Runs each row's stages one after another, with accumulators in registers.

use itertools::Itertools;
use millstream_kernel::index::{Index, Vars};
use millstream_kernel::{Builder, Memory, Reg, scalar};

use super::shuffles;
use super::split::Chunked;
use super::vectors::Vectors;
use super::walk::{Span, cascade, each, walk};
use crate::nest::{Expr, ExprId, Nest, Order, Stage, points};
use crate::schedule::cascade::{Inside, LONGEST_RUN, Totals, block_trips};
use crate::schedule::{Evaluator, Point, div_ceil};

/// A value that costs this much is kept for a later stage, and not computed again.
const WORTH_KEEPING: i64 = 12;

pub struct Rows<'a> {
    pub nest: &'a Nest,
    pub evaluator: Evaluator<'a>,
    pub stages: &'a [Stage],
    pub vectors: &'a Vectors,
    /// If each row is cut into chunks: how, and this task's chunk.
    pub split: Option<(&'a Chunked, Reg)>,
    kept: Vec<Kept>,
}

/// A value that one stage leaves in scratch memory for later ones.
struct Kept {
    id: ExprId,
    stage: usize,
    memory: Memory,
    index: Index,
}

impl<'a> Rows<'a> {
    pub fn new(
        b: &mut Builder,
        nest: &'a Nest,
        evaluator: Evaluator<'a>,
        stages: &'a [Stage],
        vectors: &'a Vectors,
        split: Option<(&'a Chunked, Reg)>,
    ) -> Self {
        let keeps = vectors.outer.is_none() && !evaluator.signature.is_generic();
        let kept =
            worth_keeping(nest, if keeps { stages } else { &[] }).into_iter().map(|(id, stage)| {
                let inner = &stages[stage].inner;
                let memory = b.local(scalar::storage(nest.exprs.dtype(id)), points(inner) as usize);
                Kept { id, stage, memory, index: Index::row_major(inner) }
            });
        Self { nest, evaluator, stages, vectors, split, kept: kept.collect() }
    }

    pub fn emit(&self, b: &mut Builder, spans: &[Span]) {
        let row = |b: &mut Builder, mut row: Point| {
            for (position, stage) in self.stages.iter().enumerate() {
                match (stage.inner.is_empty(), self.split) {
                    (false, _) => self.pass(b, &mut row, position),
                    (true, None) => self.store(b, &mut row, stage),
                    (true, Some(_)) => {}
                }
            }
        };
        match shuffles::transposition(self.nest, self.vectors) {
            Some(transposition) => transposition.emit(b, self.evaluator, self.nest, spans, row),
            None => each(b, self.evaluator.signature, Point::default(), spans, row),
        }
    }

    /// The part of a stage's loops that this task runs for each row.
    pub fn inner_spans(&self, b: &mut Builder, position: usize) -> Vec<Span> {
        let signature = self.evaluator.signature;
        match self.split {
            Some((split, chunk)) => split.chunks.spans(b, signature, chunk),
            None => {
                let loops = self.vectors.inner_loops(position, &self.stages[position]);
                loops.into_iter().map(|own| own.whole(b, signature)).collect()
            }
        }
    }

    pub fn totals(&self, position: usize) -> Totals<'a> {
        Totals { evaluator: self.evaluator, reductions: &self.stages[position].reductions }
    }

    /// For each of a stage's inner spans, the sizes of its nested blocks. The accumulators take in
    /// so many `values` of the innermost as one term.
    pub fn block_sizes(&self, b: &mut Builder, position: usize, values: i64) -> Vec<Vec<Reg>> {
        let signature = self.evaluator.signature;
        let loops = self.vectors.inner_loops(position, &self.stages[position]);
        let mut steps = loops.iter().map(|own| i64::from(own.lanes)).collect_vec();
        steps[loops.len() - 1] *= values;
        let trips = loops.iter().zip(&steps).enumerate().map(|(at, (own, &step))| {
            div_ceil(self.split.map_or(own.var.extent, |(split, _)| split.chunks.reach(at)), step)
        });
        let (trips, longest) =
            (trips.collect_vec(), self.totals(position).longest_run(LONGEST_RUN));
        let mut blocks = block_trips(&trips, 1, longest);
        // Short sums then share their generic kernels with longer ones.
        if signature.is_generic() && longest == LONGEST_RUN && blocks.iter().all(Vec::is_empty) {
            blocks[0].push(trips[0]);
        }
        let sizes = blocks.into_iter().zip(steps).map(|(blocks, step)| {
            blocks.into_iter().map(|trips| signature.size(b, trips * step)).collect()
        });
        sizes.collect()
    }

    fn pass(&self, b: &mut Builder, row: &mut Point, position: usize) {
        let (stage, vector) = (&self.stages[position], self.vectors.inner[position]);
        let lanes = vector.or(self.vectors.outer).map_or(1, |vector| vector.lanes);
        let (mut initial, spans) = (self.initial(b, stage, lanes), self.inner_spans(b, position));
        let (signature, sizes) = (self.evaluator.signature, self.block_sizes(b, position, 1));
        if sizes.iter().any(|sizes| !sizes.is_empty()) {
            initial = self.totals(position).with_base(&initial);
        }
        let apart = &|b: &mut Builder, totals: &[Reg], inside: &mut Inside| {
            self.totals(position).apart(b, totals, inside)
        };
        let short = self.vectors.short_rows(self.nest, stage).filter(|_| !signature.is_generic());
        let short = short.map(|short| (short.turn(b, self.evaluator, row), short));
        let body = &mut |b: &mut Builder, mut point: Point, totals: &[Reg]| {
            if let Some((turned, short)) = &short {
                short.recall(b, self.evaluator, &mut point, turned);
            }
            self.visit(b, point, position, totals)
        };
        let totals = cascade(
            b,
            (signature, row.clone()),
            (&spans, &sizes, apart),
            &initial,
            &mut |b, point, span, totals| walk(b, signature, point, &[span], totals, body),
        );
        let totals = self.by_reduction(stage, &totals).flat_map(|(reduce, totals)| {
            let mut totals = totals.to_vec();
            while vector.is_some() && b.lanes_of(totals[0]) > 1 {
                let half = b.lanes_of(totals[0]) / 2;
                let [mut low, mut high] = [0, half]
                    .map(|start| totals.iter().map(|&x| b.slice(x, start, half)).collect_vec());
                if let Order::ByPosition(slot) = self.nest.exprs.order(reduce) {
                    let swapped = b.gt(low[slot], high[slot]);
                    for (x, y) in low.iter_mut().zip(&mut high) {
                        (*x, *y) = (b.select(swapped, *y, *x), b.select(swapped, *x, *y));
                    }
                }
                totals = self.evaluator.merge(b, reduce, &low, &high);
            }
            totals
        });
        let totals = totals.collect_vec();
        self.finish(b, row, stage, &totals);
    }

    /// All of a stage's accumulators, one reduction after another.
    pub fn initial(&self, b: &mut Builder, stage: &Stage, lanes: u16) -> Vec<Reg> {
        stage
            .reductions
            .iter()
            .flat_map(|&reduce| self.evaluator.initial(b, reduce, lanes))
            .collect()
    }

    /// Hands a stage's totals to the rest of the row, or to the kernel that joins the chunks.
    pub fn finish(&self, b: &mut Builder, row: &mut Point, stage: &Stage, totals: &[Reg]) {
        match self.split {
            Some((split, chunk)) => split.store(b, self.evaluator, row, chunk, totals),
            None => self
                .by_reduction(stage, totals)
                .for_each(|(reduce, totals)| row.set_results(reduce, totals)),
        }
    }

    fn by_reduction<'t>(
        &self,
        stage: &Stage,
        mut totals: &'t [Reg],
    ) -> impl Iterator<Item = (ExprId, &'t [Reg])> {
        stage.reductions.iter().map(move |&reduce| {
            let count = self.nest.exprs.reduction(reduce).initial.len();
            (reduce, totals.split_off(..count).expect("each accumulator has a register"))
        })
    }

    /// Does a stage's work at one point.
    pub fn visit(
        &self,
        b: &mut Builder,
        mut point: Point,
        position: usize,
        totals: &[Reg],
    ) -> Vec<Reg> {
        let (stage, evaluator) = (&self.stages[position], self.evaluator);
        let inner = Vars::of(&stage.inner);
        for kept in
            self.kept.iter().filter(|kept| kept.index.vars() == inner && kept.stage <= position)
        {
            if kept.stage == position {
                let stored = evaluator.stored(b, &mut point, kept.id);
                evaluator.write(b, &mut point, kept.memory, &kept.index, stored, None);
            } else {
                let stored = evaluator.read(b, &mut point, kept.memory, &kept.index, None);
                evaluator.assume_stored(b, &mut point, kept.id, stored);
            }
        }
        let mut next = Vec::with_capacity(totals.len());
        let base = &totals[self.by_reduction(stage, totals).map(|own| own.1.len()).sum()..];
        for (reduce, totals) in self.by_reduction(stage, totals) {
            let running = self.nest.exprs.reduction(reduce).running;
            match self.vectors.inner[position].filter(|_| running) {
                Some(vector) => {
                    let prefixes = self.prefixes(b, &mut point, reduce, totals, vector.lanes);
                    point.set_results(reduce, &self.totals(position).on_base(b, base, &prefixes));
                    let last = std::iter::repeat_n(vector.lanes - 1, vector.lanes.into());
                    next.extend(prefixes.into_iter().map(|x| b.permute(x, last.clone())));
                }
                None => {
                    let totals = evaluator.accumulate(b, &mut point, reduce, totals);
                    if running {
                        point.set_results(reduce, &self.totals(position).on_base(b, base, &totals));
                    }
                    next.extend(totals);
                }
            }
        }
        self.store(b, &mut point, stage);
        next.extend(base);
        next
    }

    /// A scan across the lanes, in steps that double, on top of the total of earlier vectors.
    fn prefixes(
        &self,
        b: &mut Builder,
        point: &mut Point,
        reduce: ExprId,
        before: &[Reg],
        lanes: u16,
    ) -> Vec<Reg> {
        let identities = self.evaluator.initial(b, reduce, lanes);
        let mut sums = self.evaluator.values(b, point, &self.nest.exprs.reduction(reduce).operands);
        for distance in (0..lanes.ilog2()).map(|step| 1 << step) {
            let earlier = identities.iter().zip(&sums).map(|(&identity, &sum)| {
                let sum = b.splat(sum, lanes);
                b.shuffle(identity, sum, (0..lanes).map(|lane| lanes + lane - distance))
            });
            let earlier = earlier.collect_vec();
            sums = self.evaluator.merge(b, reduce, &earlier, &sums);
        }
        let totals = self.evaluator.merge(b, reduce, before, &sums);
        totals.into_iter().map(|total| b.splat(total, lanes)).collect()
    }

    pub fn store(&self, b: &mut Builder, point: &mut Point, stage: &Stage) {
        self.evaluator.store_all(b, point, &stage.stores);
    }
}

/// The costly values that a later stage needs again, each with the first stage to compute it.
fn worth_keeping(nest: &Nest, stages: &[Stage]) -> Vec<(ExprId, usize)> {
    let mut kept: Vec<(ExprId, usize)> = Vec::new();
    if stages.iter().filter(|stage| !stage.inner.is_empty()).count() < 2 {
        return kept;
    }
    let computed = stages.iter().map(|stage| nest.stage_exprs(stage)).collect_vec();
    for (position, stage) in stages.iter().enumerate() {
        let inner = Vars::of(&stage.inner);
        let first_in = |id: ExprId| {
            (0..position).find(|&earlier| {
                Vars::of(&stages[earlier].inner) == inner
                    && computed[earlier].binary_search(&id).is_ok()
            })
        };
        let is_leaf = |id: ExprId| {
            !nest.exprs.vars(id).meets(inner) || matches!(nest.exprs[id], Expr::Reduced(..))
        };
        for id in
            nest.exprs.needed(&nest.stage_roots(stage), |id| is_leaf(id) || first_in(id).is_some())
        {
            let Some(first) = first_in(id).filter(|_| !is_leaf(id)) else { continue };
            let cone = nest.exprs.needed(&[id], is_leaf).into_iter().filter(|&id| !is_leaf(id));
            if cone.map(|id| nest.exprs[id].cost()).sum::<i64>() >= WORTH_KEEPING
                && !kept.contains(&(id, first))
            {
                kept.push((id, first));
            }
        }
    }
    kept
}
