//! Goes through the updates of one batch of a scatter, and combines each with what is in its place.

use itertools::Itertools;
use millstream_graph::{BinaryOp, Comparison, DType, Direction};
use millstream_kernel::{Builder, Reg, scalar};

use super::runs::{Apply, Runs};
use super::walk::{Span, each, walk};
use crate::nest::{Expr, ExprId, Nest, Scatter};
use crate::schedule::{Evaluator, Point};

pub struct Updates<'a> {
    pub nest: &'a Nest,
    pub scatter: &'a Scatter,
    pub evaluator: Evaluator<'a>,
    /// The loops that tell updates apart, and those over the elements of one.
    pub sites: Vec<Span>,
    pub window: Vec<Span>,
    /// Whether a branch skips a dropped update. Otherwise its stores are masked.
    pub skips: bool,
    pub runs: Option<Runs<'a>>,
}

impl Updates<'_> {
    /// Calls `apply` for each update that is not skipped, or for each run of them.
    pub fn walk(&self, b: &mut Builder, batch: &Point, carried: &[Reg], apply: &Apply) -> Vec<Reg> {
        let (evaluator, sites) = (self.evaluator, &self.sites[..]);
        let one_by_one = |b: &mut Builder| {
            walk(b, evaluator.signature, batch.clone(), sites, carried, &mut |b, mut site, now| {
                let mut kept = site.clone();
                let is_wanted = match self.skips {
                    true => self.holds(b, [&mut site, &mut kept], self.scatter.valid),
                    false => b.bool(true),
                };
                b.if_else(is_wanted, |b| apply(b, kept, None, now), |_| now.to_vec())
            })
        };
        let Some(runs) = &self.runs else { return one_by_one(b) };
        let has_runs = runs.are_common(b, evaluator, batch, sites);
        b.if_else(has_runs, |b| runs.walk(b, (evaluator, batch), sites, carried, apply), one_by_one)
    }

    /// Evaluates a condition at `site`, and notes in `kept` the starts that need no clamp where it holds.
    fn holds(&self, b: &mut Builder, [site, kept]: [&mut Point; 2], condition: ExprId) -> Reg {
        let (exprs, evaluator) = (&self.nest.exprs, self.evaluator);
        match exprs[condition] {
            Expr::Binary(BinaryOp::And, first, second) => {
                let [first, second] = [first, second].map(|it| self.holds(b, [site, kept], it));
                b.and(first, second)
            }
            Expr::Compare(Comparison { direction: Direction::Eq, .. }, start, held)
                if matches!(exprs.dtype(start), DType::U32 | DType::U64) =>
            {
                let last = match exprs[held] {
                    Expr::Binary(BinaryOp::Minimum, clamped, last) if clamped == start => last,
                    _ => return evaluator.value(b, site, condition),
                };
                let [start, last] = [start, last].map(|it| evaluator.value(b, site, it));
                evaluator.assume(kept, held, start);
                b.le(start, last)
            }
            _ => evaluator.value(b, site, condition),
        }
    }

    /// Applies the update at a site, or the `total` of a run that ends there.
    pub fn apply(&self, b: &mut Builder, site: Point, total: Option<Reg>) {
        let (Self { nest, scatter, evaluator, .. }, stores) = (self, &self.nest.stores);
        let dtypes = stores.iter().map(|store| nest.exprs.dtype(store.value)).collect_vec();
        each(b, evaluator.signature, site, &self.window, |b, mut point| {
            let valid = (!self.skips).then(|| evaluator.value(b, &mut point, scatter.valid));
            let (mut olds, mut news, mut memories) = (Vec::new(), Vec::new(), Vec::new());
            for (store, &dtype) in stores.iter().zip(&dtypes) {
                let memory = evaluator.memory(b, store.buffer, dtype);
                let old = evaluator.read(b, &mut point, memory, &store.index, None);
                olds.push(scalar::decode(b, dtype, old));
                news.push(total.unwrap_or_else(|| evaluator.value(b, &mut point, store.value)));
                memories.push(memory);
            }
            let combined = evaluator.combine(b, &scatter.combiner, dtypes[0], &olds, &news);
            for (position, store) in stores.iter().enumerate() {
                let stored = scalar::encode(b, dtypes[position], combined[position]);
                evaluator.write(b, &mut point, memories[position], &store.index, stored, valid);
            }
        });
    }
}
