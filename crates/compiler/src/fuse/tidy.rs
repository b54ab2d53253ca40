//! Removes stores that nobody reads, and gives nests their final form.

use millstream_kernel::index::{Var, Vars};
use rustc_hash::FxHashSet;

use super::{NEST_LIMIT, Rules};
use crate::nest::{BufferId, Expr, Nest};
use crate::step::{Step, Work};

/// A loop of up to this many points is unrolled if that saves work.
pub const TINY_LOOP: i64 = 4;
/// A loop of up to this many points is unrolled if it chooses between expressions.
const CHOOSING_LOOP: i64 = 8;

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
    let mut unrolled = false;
    while let Some(var) = nest.outer.iter().copied().find(|&var| pays_to_unroll(nest, var)) {
        nest.unroll(var);
        unrolled = true;
    }
    if unrolled {
        nest.refine();
        nest.normalize();
    }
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
    if chooses || var.extent > TINY_LOOP {
        return chooses && size <= 4 * NEST_LIMIT;
    }
    let shared = nest.stages().into_iter().map(|stage| {
        let others = Vars::of(&nest.outer).union(Vars::of(&stage.inner)).without(own);
        let exprs = nest.stage_exprs(&stage).into_iter();
        let independent = exprs.filter(|&id| nest.exprs.vars(id) == others && !others.is_empty());
        independent.map(|id| nest.exprs[id].cost()).sum::<i64>()
    });
    // A window's taps share a load, which is worth as much as several operations.
    let is_window = nest.reductions().next().is_some() && nest.outer.last() != Some(&var);
    size <= NEST_LIMIT && shared.sum::<i64>() >= if is_window { 1 } else { 4 }
}
