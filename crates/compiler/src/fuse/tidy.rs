//! Removes stores that nobody reads, and gives nests their final form.

use millstream_kernel::index::{Atom, Bound, Var, Vars};
use rustc_hash::FxHashSet;

use super::{NEST_LIMIT, Rules};
use crate::nest::{BufferId, Expr, Nest};
use crate::step::{Step, Work};

/// A loop of up to this many points is unrolled if that saves work.
pub const TINY_LOOP: i64 = 4;
/// A loop of up to this many points is unrolled if it chooses between expressions, or runs over taps.
const CHOOSING_LOOP: i64 = 8;

/// More than these would not stay in registers.
const MOST_ACCUMULATORS: usize = 12;

pub fn remove_unread(steps: Vec<Step>, rules: &Rules) -> Vec<Step> {
    let mut read: FxHashSet<BufferId> = rules.outputs.clone();
    let mut live = Vec::with_capacity(steps.len());
    for mut step in steps.into_iter().rev() {
        if step.effects.is_none() && !step.writes().iter().any(|buffer| read.contains(buffer)) {
            continue;
        }
        if let Work::Nest(nest) = &mut step.work
            && nest.scatter.is_none()
        {
            nest.stores.retain(|store| read.contains(&store.buffer));
            step.updates.retain(|update| read.contains(&update.new));
            nest.prune();
        }
        read.extend(step.reads());
        live.push(step);
    }
    live.reverse();
    live
}

pub fn finish(nest: &mut Nest) {
    nest.normalize();
    if nest.scatter.is_some() || nest.contraction().is_some() || nest.is_scan() {
        return;
    }
    let seam = nest.exprs.iter().find_map(|(_, expr)| match expr {
        Expr::Within(bound) => seam(bound, nest),
        _ => None,
    });
    if let Some((var, piece)) = seam {
        nest.split(var, piece);
    }
    let mut unrolled = seam.is_some();
    while let Some(var) = nest.outer.iter().copied().rfind(|&var| pays_to_unroll(nest, var)) {
        nest.unroll(var);
        unrolled = true;
    }
    if unrolled {
        nest.refine();
        nest.normalize();
    }
}

/// The outer variable that a bound cuts into a few equal pieces, and the length of a piece.
fn seam(bound: &Bound, nest: &Nest) -> Option<(Var, i64)> {
    let (&[(Atom::Var(var), 1)], piece) = (bound.index.terms(), bound.limit) else { return None };
    let is_even = piece > 1 && var.extent % piece == 0 && bound.index.offset() % piece == 0;
    (is_even && (2..=CHOOSING_LOOP).contains(&(var.extent / piece)) && nest.outer.contains(&var))
        .then_some((var, piece))
}

/// Unrolling decides the choices that only this variable makes, and shares what does not depend on it.
fn pays_to_unroll(nest: &Nest, var: Var) -> bool {
    if var.extent > CHOOSING_LOOP {
        return false;
    }
    let own = Vars::of(&[var]);
    let chooses = nest
        .exprs
        .iter()
        .any(|(id, expr)| matches!(expr, Expr::Within(_)) && nest.exprs.vars(id) == own);
    let size = nest.exprs.len() * var.extent as usize;
    if chooses {
        return size <= 4 * NEST_LIMIT;
    }
    let shared = nest.stages().into_iter().map(|stage| {
        // What would be evaluated about as often as anything, were it not shared.
        let inner = Vars::of(&stage.inner);
        let others = Vars::of(&nest.outer).without(own);
        let is_hot = |used: Vars| match inner.is_empty() {
            true => used == others && !others.is_empty(),
            false => used.meets(inner) && used.meets(others) && !used.contains(var),
        };
        let exprs = nest.stage_exprs(&stage).into_iter().filter(|&id| is_hot(nest.exprs.vars(id)));
        exprs.map(|id| nest.exprs[id].cost()).sum::<i64>()
    });
    // The taps of a window's gradient share only a load, but do little else.
    let accumulators = nest.reductions().count() * var.extent as usize;
    let pays = match shared.sum::<i64>() {
        1.. if accumulators > 0 && nest.outer.last() != Some(&var) => true,
        4.. => var.extent <= TINY_LOOP,
        _ => false,
    };
    pays && size <= NEST_LIMIT && accumulators <= MOST_ACCUMULATORS
}
