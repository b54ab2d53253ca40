//! Where lanes run along each row, what a row computes once would run in scalars. If that is much,
//! it goes into nests of its own, before and after the rows, whose lanes run across them.

use itertools::{Either, Itertools};
use millstream_kernel::index::{Index, Vars};

use super::vectors::Vectors;
use crate::nest::{Expr, ExprId, Nest, Stage, Store};
use crate::schedule::Context;

/// A value that costs less than this is not worth a trip through memory.
const WORTH_MOVING: i64 = 24;
/// What is moved must be this share of the estimate, which is kind to long chains of scalars.
const LEAST_SHARE: f64 = 0.25;
const FEWEST_ROWS: i64 = 8;

/// Two nests that together do this one's work, if they are faster.
pub fn rewrite(
    nest: &Nest,
    stages: &[Stage],
    vectors: &Vectors,
    context: &mut Context,
) -> Option<[Nest; 2]> {
    let has_lanes_in_rows = vectors.outer.is_none() && vectors.inner.iter().any(Option::is_some);
    if !has_lanes_in_rows || nest.rows() < FEWEST_ROWS || nest.is_scan() {
        return None;
    }
    let outer = Vars::of(&nest.outer);
    let is_by_row = |id: ExprId| nest.exprs.vars(id).without(outer).is_empty();
    let is_result = |id: ExprId| matches!(nest.exprs[id], Expr::Reduced(..));
    let is_worthwhile = |roots: &[ExprId]| {
        let needed = nest.exprs.needed(roots, is_result).into_iter();
        let varying = needed.filter(|&id| !nest.exprs.vars(id).is_empty());
        let cost: i64 = varying.map(|id| nest.exprs[id].cost()).sum();
        cost >= WORTH_MOVING && 0.4 * (cost * nest.rows()) as f64 >= LEAST_SHARE * vectors.cycles
    };

    let (last, passes): (Vec<_>, Vec<_>) = stages.iter().partition(|stage| stage.inner.is_empty());
    let last_roots = last.iter().flat_map(|stage| nest.stage_roots(stage)).collect_vec();
    if is_worthwhile(&last_roots) {
        let results = nest.exprs.needed(&last_roots, is_result).into_iter();
        let moved = last.iter().flat_map(|stage| &stage.stores).collect_vec();
        let results = results.filter(|&id| is_result(id)).collect_vec();
        return Some(divide(nest, &results, |store| moved.contains(&&store), context));
    }
    let is_early = |id: ExprId| is_by_row(id) && !nest.holds_reduction(id);
    let roots = passes.iter().flat_map(|stage| nest.stage_roots(stage)).collect_vec();
    let mut early = nest.exprs.needed(&roots, |id| is_early(id) || is_result(id));
    early.retain(|&id| {
        is_early(id) && !nest.exprs.vars(id).is_empty() && !nest.exprs[id].children().is_empty()
    });
    is_worthwhile(&early).then(|| divide(nest, &early, |_| true, context))
}

/// The first nest hands over each row's `values`, and the second does the stores that `is_late`.
fn divide(
    nest: &Nest,
    values: &[ExprId],
    is_late: impl Fn(usize) -> bool,
    context: &mut Context,
) -> [Nest; 2] {
    let index = Index::row_major(&nest.outer);
    let stores = nest.stores.iter().cloned().enumerate();
    let (late, mut early): (Vec<Store>, Vec<Store>) =
        stores.partition_map(|(position, store)| match is_late(position) {
            true => Either::Left(store),
            false => Either::Right(store),
        });
    let handed = values.iter().map(|&value| {
        let buffer = context.temporary(nest.rows() as usize * nest.exprs.dtype(value).bytes());
        Store { buffer, index: index.clone(), value }
    });
    let handed = handed.collect_vec();
    early.extend_from_slice(&handed);

    let second = nest.rebuilt(late, |_, id, expr| {
        handed
            .iter()
            .find(|store| store.value == id)
            .map_or(expr, |store| Expr::load(store.buffer, nest.exprs.dtype(id), index.clone()))
    });
    [Nest { stores: early, ..nest.clone() }.pruned(), second]
}
