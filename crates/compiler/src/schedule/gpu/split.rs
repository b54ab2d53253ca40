//! Rewrites a nest as several that pass results through memory, so that more groups can work on it.

use itertools::Itertools;
use millstream_graph::Monoid;
use millstream_kernel::index::{Index, Var, Vars};

use crate::nest::{Combiner, Expr, ExprId, Exprs, Nest, Reduction, Stage, Store};
use crate::schedule::Context;

/// The value of each accumulator of these reductions.
fn results_of(exprs: &mut Exprs, reductions: &[ExprId]) -> Vec<ExprId> {
    let mut results = Vec::new();
    for &reduce in reductions {
        let count = exprs.reduction(reduce).initial.len();
        results.extend((0..count).map(|position| exprs.add(Expr::Reduced(reduce, position))));
    }
    results
}

/// Stores each value at `index` in an array of its own. Those of one type share a temporary.
fn keep(exprs: &Exprs, values: &[ExprId], index: &Index, context: &mut Context) -> Vec<Store> {
    let elements = index.range().1 + 1;
    let mut stores = Vec::new();
    for dtype in values.iter().map(|&value| exprs.dtype(value)).unique() {
        let alike = values.iter().filter(|&&value| exprs.dtype(value) == dtype).collect_vec();
        let buffer = context.temporary(alike.len() * elements as usize * dtype.bytes());
        let store = |(position, &value)| Store {
            buffer,
            index: index.clone() + position * elements,
            value,
        };
        stores.extend((0i64..).zip(alike).map(store));
    }
    stores
}

/// Loads what one of `kept` stored for `value`.
fn reload(exprs: &Exprs, kept: &[Store], value: ExprId) -> Option<Expr> {
    let store = kept.iter().find(|store| store.value == value)?;
    Some(Expr::load(store.buffer, exprs.dtype(value), store.index.clone()))
}

fn stores_of(nest: &Nest, stages: &[Stage]) -> Vec<Store> {
    stages.iter().flat_map(|stage| &stage.stores).map(|&store| nest.stores[store].clone()).collect()
}

/// A nest for each stage. One with reductions also does the stores to whole rows that follow it.
pub fn separate(nest: &Nest, context: &mut Context) -> Vec<Nest> {
    let (mut nest, stages) = (nest.clone(), nest.stages());
    let row = Index::row_major(&nest.outer);
    let mut runs: Vec<Vec<Stage>> = Vec::new();
    for stage in stages {
        let is_trailing = stage.inner.is_empty() && stage.reductions.is_empty();
        match runs.last_mut() {
            Some(run) if is_trailing && !run[0].reductions.is_empty() => run.push(stage),
            _ => runs.push(vec![stage]),
        }
    }

    let mut kept = Vec::new();
    let mut nests = Vec::new();
    for (position, run) in runs.iter().enumerate() {
        let later = runs[position + 1..].iter().flatten().flat_map(|stage| nest.stage_exprs(stage));
        let later = later.collect_vec();
        let mut results = results_of(&mut nest.exprs, &run[0].reductions);
        results.retain(|result| later.contains(result));
        let results = keep(&nest.exprs, &results, &row, context);

        let stores = [stores_of(&nest, run), results.clone()].concat();
        let mut part =
            nest.rebuilt(stores, |_, id, expr| reload(&nest.exprs, &kept, id).unwrap_or(expr));
        if run[0].reductions.is_empty() {
            part.outer.extend(&run[0].inner);
        }
        part.normalize();
        nests.push(part);
        kept.extend(results);
    }
    nests
}

pub struct Split {
    /// The first stage, with `share` as a new outer variable. Its schedule must give each value of
    /// `share` its own stretch of the inner points.
    pub partial: Nest,
    pub share: Var,
    /// Joins the partial results in order, and does the later stages.
    pub finish: Nest,
}

/// Splits a nest whose reductions are all in its first stage.
pub fn split_reductions(nest: &Nest, shares: i64, context: &mut Context) -> Option<Split> {
    let (mut nest, stages) = (nest.clone(), nest.stages());
    let share = Vars::of(&nest.vars()).fresh(shares)?;
    let outer = [&[share], &nest.outer[..]].concat();
    let results = results_of(&mut nest.exprs, &stages[0].reductions);
    let kept = keep(&nest.exprs, &results, &Index::row_major(&outer), context);
    let stores = [stores_of(&nest, &stages[..1]), kept.clone()].concat();
    let partial = Nest { outer, stores, ..nest.clone() }.pruned();

    let finish = nest.rebuilt(stores_of(&nest, &stages[1..]), |exprs, id, expr| {
        let Expr::Reduce(reduction) = &expr else { return expr };
        let own = results
            .iter()
            .filter(|&&result| matches!(nest.exprs[result], Expr::Reduced(of, _) if of == id));
        let loads = own.filter_map(|&result| reload(&nest.exprs, &kept, result));
        let operands = loads.map(|load| exprs.add(load)).collect();
        let combiner = match &reduction.combiner {
            Combiner::Products(_) => Combiner::Monoid(Monoid::Add),
            other => other.clone(),
        };
        let initial = reduction.initial.clone();
        Expr::Reduce(Box::new(Reduction {
            vars: vec![share],
            operands,
            initial,
            combiner,
            running: false,
        }))
    });
    Some(Split { partial, share, finish })
}
