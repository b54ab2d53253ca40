//! Rewrites a nest whose arrays disagree on the order of memory, so that it needs no gathers.

use millstream_kernel::index::{Index, Var};

use super::cycles;
use super::vectors::Vectors;
use crate::nest::{Expr, Load, Nest, Stage, Store, Substitution, by_stride, points};
use crate::schedule::cpu::contraction::with_long_runs;
use crate::schedule::{Context, MOST_INTERLEAVED};
use crate::target::Cpu;

/// Gathers from a smaller array than this stay in the first-level cache.
const LARGE: i64 = 1 << 14;
/// The shortest side that fills the squares of a transposition.
const SIDE: i64 = 16;

/// A pointwise nest with its few interleaved components written out, as shuffles then join them.
pub fn by_components(nest: &Nest, cpu: &Cpu) -> Option<Nest> {
    let is_woven = |var: &&Var| {
        let mut whole = nest.accesses().filter(|(index, _)| points(&by_stride(index)) >= LARGE);
        var.extent <= MOST_INTERLEAVED && whole.any(|(index, _)| index.stride(**var) == Some(1))
    };
    let &var = nest.outer.iter().find(is_woven).filter(|_| nest.is_pointwise())?;
    let mut unrolled = nest.clone();
    unrolled.unroll(var);
    unrolled.normalize();
    (cycles(&unrolled, cpu) <= cycles(nest, cpu)).then_some(unrolled)
}

/// A pointwise nest whose rows are too short for a vector, with one loop over all their elements.
pub fn with_joined_rows(nest: &Nest, cpu: &Cpu) -> Option<Nest> {
    let joined = with_long_runs(nest).filter(|_| nest.is_pointwise())?;
    // Finding an element's row takes a division, which the estimate does not count.
    (1.5 * cycles(&joined, cpu) <= cycles(nest, cpu)).then_some(joined)
}

/// A transposed copy of an array that a reduction would gather from, and the nest that reads that.
pub fn with_transposed_copy(
    nest: &Nest,
    stages: &[Stage],
    vectors: &Vectors,
    context: &mut Context,
) -> Option<[Nest; 2]> {
    let passes = stages
        .iter()
        .zip(&vectors.inner)
        .filter(|(stage, _)| !stage.inner.is_empty() && vectors.short_rows(nest, stage).is_none());
    let (load, lanes) = { passes }.find_map(|(stage, inner)| {
        let lanes = inner.or(vectors.outer)?.var;
        nest.stage_exprs(stage).into_iter().find_map(|id| match &nest.exprs[id] {
            Expr::Load(load) if is_across(load, lanes) && !context.is_temporary(load.buffer) => {
                Some((load, lanes))
            }
            _ => None,
        })
    })?;
    let mut outer = by_stride(&load.index);
    outer.sort_by_key(|&var| var == lanes);
    let index = Index::row_major(&outer);
    let buffer = context.temporary(points(&outer) as usize * load.dtype.bytes());

    let mut copy = Nest { outer, ..Nest::default() };
    let value = copy.exprs.add(Expr::Load(load.clone()));
    copy.stores.push(Store { buffer, index: index.clone(), value });
    copy.normalize();
    let reader = nest.rewritten(&Substitution::default(), |exprs, expr| match expr {
        Expr::Load(own) if own == *load => {
            exprs.add(Expr::Load(Load { buffer, index: index.clone(), ..*own }.into()))
        }
        other => exprs.add(other),
    });
    Some([copy, reader])
}

/// Whether a load reads each element of a large array once, in runs that cross the lanes.
fn is_across(load: &Load, lanes: Var) -> bool {
    let (index, vars) = (&load.index, by_stride(&load.index));
    let runs = |var: &Var| var.extent >= SIDE && index.stride(*var) == Some(1);
    index.is_affine()
        && load.guard.is_empty()
        && (LARGE..=index.range().1 + 1).contains(&points(&vars))
        && lanes.extent >= SIDE
        && index.stride(lanes).is_some_and(|stride| stride >= SIDE)
        && vars.last().is_some_and(runs)
}
