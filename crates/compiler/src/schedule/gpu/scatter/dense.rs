//! Turns a scatter into few places into a reduction, in which each place picks out its updates.

use itertools::Itertools;
use millstream_graph::{Comparison, DType, Direction};
use millstream_kernel::index::{Atom, Index, Vars};

use super::{Places, monoid_of};
use crate::nest::{Combiner, Expr, Nest, Reduction, Scatter, Store, points};
use crate::schedule::gpu::split::load;
use crate::target::Gpu;

/// Sorting an update costs about as much as this many comparisons.
const SORTING_COST: i64 = 2048;

/// A thread makes about this many comparisons while a sort's launches start.
const LAUNCH_COST: i64 = 256;

pub fn rewrite(nest: &Nest, scatter: &Scatter, places: &Places, gpu: &Gpu) -> Option<Nest> {
    let (monoid, wide, identity) = monoid_of(nest)?;
    let updates = points(&scatter.ordered);
    let comparisons = nest.rows().saturating_mul(updates).saturating_mul(places.count());
    let sorting = updates.saturating_mul(SORTING_COST + 16 * nest.rows());
    if comparisons > sorting.saturating_add(LAUNCH_COST * gpu.busy_threads()) {
        return None;
    }
    let place = Vars::of(&nest.vars()).fresh(places.count())?;
    let index = Index::from(place) * places.stride + &places.base;
    let (low, high) = index.range();
    let covers_rows = Vars::of(&nest.outer).without(index.vars()).is_empty();
    if !covers_rows || !is_injective(&index) || low < 0 || high >= scatter.elements as i64 {
        return None;
    }

    let (mut exprs, store) = (nest.exprs.clone(), &nest.stores[0]);
    let dtype = exprs.dtype(store.value);
    let key = exprs.add(Expr::Index(DType::I32, places.key.clone().into()));
    let own = exprs.add(Expr::Index(DType::I32, Index::from(place).into()));
    let equal = Comparison { direction: Direction::Eq, total_order: false };
    let lands = exprs.add(Expr::Compare(equal, key, own));
    let nothing = exprs.add(Expr::Constant(wide, identity));
    let update = exprs.add(Expr::Convert(wide, store.value));
    let update = exprs.add(Expr::Select(scatter.valid, update, nothing));
    let reduce = Reduction {
        vars: scatter.ordered.clone(),
        operands: vec![exprs.add(Expr::Select(lands, update, nothing))],
        initial: vec![nothing],
        combiner: Combiner::Monoid(monoid),
        running: false,
    };
    let reduce = exprs.add(Expr::Reduce(reduce.into()));
    let total = exprs.add(Expr::Reduced(reduce, 0));
    let old = exprs.add(load(store.buffer, dtype, index.clone()));
    let old = exprs.add(Expr::Convert(wide, old));
    let value = exprs.add(Expr::Binary(monoid.op(), old, total));
    let value = exprs.add(Expr::Convert(dtype, value));

    let outer =
        [&nest.outer[..], &[place]].concat().into_iter().filter(|var| var.extent > 1).collect();
    let stores = vec![Store { buffer: store.buffer, index, value }];
    let mut reduction = Nest { exprs, outer, stores, scatter: None }.pruned();
    reduction.normalize();
    Some(reduction)
}

/// Whether each stride steps over all that the shorter ones reach.
fn is_injective(index: &Index) -> bool {
    let mut reach = 0;
    index.terms().iter().sorted_by_key(|(_, scale)| scale.abs()).all(|(atom, scale)| {
        let Atom::Var(var) = atom else { return false };
        let clears = scale.abs() > reach;
        reach += scale.abs() * (var.extent - 1);
        clears
    })
}
