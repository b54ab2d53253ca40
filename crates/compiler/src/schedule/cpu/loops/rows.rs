//! Runs each row's stages one after another, with accumulators in registers.

use itertools::Itertools;
use millstream_kernel::index::{Index, Vars};
use millstream_kernel::{Builder, Memory, Reg, scalar};

use super::shuffles;
use super::split::Split;
use super::vectors::Vectors;
use super::walk::{Span, each, walk};
use crate::nest::{Expr, ExprId, Nest, Order, Stage, points};
use crate::schedule::{Evaluator, Point};

/// A value that costs this much is kept for a later stage, and not computed again.
const WORTH_KEEPING: i64 = 12;

pub struct Rows<'a> {
    pub nest: &'a Nest,
    pub evaluator: Evaluator<'a>,
    pub stages: &'a [Stage],
    pub vectors: &'a Vectors,
    /// If each row is cut into chunks: how, and this task's chunk.
    pub split: Option<(&'a Split, Reg)>,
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
        split: Option<(&'a Split, Reg)>,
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

    fn pass(&self, b: &mut Builder, row: &mut Point, position: usize) {
        let (stage, vector) = (&self.stages[position], self.vectors.inner[position]);
        let lanes = vector.or(self.vectors.outer).map_or(1, |vector| vector.lanes);
        let (initial, spans) = (self.initial(b, stage, lanes), self.inner_spans(b, position));
        let body = &mut |b: &mut Builder, point: Point, totals: &[Reg]| {
            self.visit(b, point, position, totals)
        };
        let totals = walk(b, self.evaluator.signature, row.clone(), &spans, &initial, body);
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
            Some((split, chunk)) => split.store(b, self.evaluator, self.nest, row, chunk, totals),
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
        for (reduce, totals) in self.by_reduction(stage, totals) {
            let running = self.nest.exprs.reduction(reduce).running;
            match self.vectors.inner[position].filter(|_| running) {
                Some(vector) => {
                    let prefixes = self.prefixes(b, &mut point, reduce, totals, vector.lanes);
                    point.set_results(reduce, &prefixes);
                    let last = std::iter::repeat_n(vector.lanes - 1, vector.lanes.into());
                    next.extend(prefixes.into_iter().map(|x| b.permute(x, last.clone())));
                }
                None => {
                    let totals = evaluator.accumulate(b, &mut point, reduce, totals);
                    if running {
                        point.set_results(reduce, &totals);
                    }
                    next.extend(totals);
                }
            }
        }
        self.store(b, &mut point, stage);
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
