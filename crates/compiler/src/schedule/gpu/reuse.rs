//! Gives each thread several neighbouring rows, where they share loads or arithmetic: the taps of
//! a window, a channel's scale, the other body of a pair.

use itertools::{Either, Itertools};
use millstream_graph::{BinaryOp, Monoid};
use millstream_kernel::index::{Index, Var};

use crate::nest::{Combiner, Expr, ExprId, Exprs, Nest, Reduction, Stage, Store, Substitution};

/// The most rows that a thread takes along one variable.
const MOST_COPIES: i64 = 7;

/// The nest over `start..start + extent` of an outer variable.
pub fn restrict(nest: &Nest, var: Var, start: i64, extent: i64) -> Nest {
    let part = Index::from(Var { extent, ..var }) + start;
    nest.substituted(&Substitution::from_iter([(var, part)]))
}

/// A nest whose every row stands for `copies` neighbouring rows of another along one variable.
pub struct Jammed {
    pub nest: Nest,
    pub copies: i64,
    /// The rows that were left over.
    pub rest: Option<Nest>,
}

/// The jam that saves the most, if it saves a tenth. `cost` gives the instructions for a row, or
/// `None` for a nest that is too large for a thread or has too few rows.
pub fn jam(
    nest: &Nest,
    candidates: &[Var],
    may_leave_rest: bool,
    cost: impl Fn(&Nest) -> Option<i64>,
) -> Option<Jammed> {
    let before = cost(nest)? as f64;
    let tries = candidates.iter().filter_map(|&var| {
        let dividing = [4, 3, 2, 5, 7].into_iter().filter(|copies| var.extent % copies == 0);
        let whole = (var.extent <= MOST_COPIES).then_some(var.extent);
        let ragged = (may_leave_rest && var.extent >= 128).then_some(4);
        whole.into_iter().chain(ragged).chain(dividing).find_map(|copies| {
            let jammed = jam_along(nest, var, copies)?;
            Some((cost(&jammed.nest)? as f64 / copies as f64, jammed))
        })
    });
    // On a tie, the faster variable wins.
    let (after, best) = tries.rev().min_by(|a, b| a.0.total_cmp(&b.0))?;
    (after < 0.9 * before).then_some(best)
}

fn jam_along(nest: &Nest, var: Var, copies: i64) -> Option<Jammed> {
    let (left_over, position) = (var.extent % copies, nest.outer.iter().position(|&v| v == var)?);
    let whole = Var { extent: var.extent - left_over, ..var };
    let mut jammed = restrict(nest, var, 0, whole.extent);
    if whole.extent == copies {
        jammed.unroll(whole);
    } else if jammed.split(whole, copies) {
        jammed.unroll(jammed.outer[position + 1]);
    } else {
        return None;
    }
    let rest = (left_over > 0).then(|| restrict(nest, var, whole.extent, left_over));
    Some(Jammed { nest: jammed, copies, rest })
}

/// Like `jam`, along the last inner variable of a nest that goes along its rows once.
pub fn jam_inner(nest: &Nest, cost: impl Fn(&Nest) -> Option<i64>) -> Option<Nest> {
    let stages = nest.stages();
    let (stage, later) = stages.split_first()?;
    let is_sum = |&id: &ExprId| match nest.exprs.reduction(id).combiner {
        Combiner::Monoid(_) => true,
        Combiner::Products(_) => nest.exprs.dtype(id).is_float(),
        Combiner::General(_) => false,
    };
    let is_trailing = |stage: &Stage| stage.inner.is_empty() && stage.reductions.is_empty();
    if !stage.reductions.iter().all(is_sum) || !later.iter().all(is_trailing) {
        return None;
    }
    // A window slides along a variable of its own, and one alone would be a plain row.
    let ([_, .., var], before) = (&stage.inner[..], cost(nest)?) else { return None };
    [4, 7, 3, 2].into_iter().filter(|copies| var.extent % copies == 0).find_map(|copies| {
        let jammed = jam_stage(nest, stage, *var, copies);
        (10 * cost(&jammed)? < 9 * before * copies).then_some(jammed)
    })
}

fn jam_stage(nest: &Nest, stage: &Stage, var: Var, copies: i64) -> Nest {
    let coarse = Var { extent: var.extent / copies, ..var };
    let (own, mut stores): (Vec<_>, Vec<Store>) =
        (0..nest.stores.len()).partition_map(|position| {
            let store = nest.stores[position].clone();
            if stage.stores.contains(&position) {
                Either::Left(store)
            } else {
                Either::Right(store)
            }
        });
    let mut exprs = nest.exprs.clone();
    let mut terms: Vec<Option<ExprId>> = vec![None; stage.reductions.len()];
    for copy in 0..copies {
        let substitution = Substitution::from_iter([(var, Index::from(coarse) * copies + copy)]);
        let imported =
            exprs.import(&nest.exprs, &nest.stage_roots(stage), &substitution, Exprs::add);
        stores.extend(own.iter().map(|store| imported.store(&exprs, store)));
        for (term, &reduce) in terms.iter_mut().zip(&stage.reductions) {
            let (reduction, dtype) = (nest.exprs.reduction(reduce), nest.exprs.dtype(reduce));
            let widen = |&id: &ExprId| exprs.add(Expr::Convert(dtype, imported.id(id)));
            let operands = reduction.operands.iter().map(widen).collect_vec();
            *term = Some(match (&operands[..], *term) {
                (&[x, y], None) => exprs.add(Expr::Binary(BinaryOp::Multiply, x, y)),
                (&[x, y], Some(sum)) => exprs.add(Expr::Fma(x, y, sum)),
                (_, Some(sum)) => {
                    exprs.add(Expr::Binary(monoid_of(reduction).op(), sum, operands[0]))
                }
                (_, None) => operands[0],
            });
        }
    }

    let vars = stage.inner.iter().map(|&own| if own == var { coarse } else { own });
    let vars = vars.filter(|var| var.extent > 1).collect_vec();
    let (jammed, same) = (Nest { exprs, ..nest.clone() }, Substitution::default());
    jammed.rebuilt(stores, |exprs, id, expr| {
        let term = stage.reductions.iter().position(|&own| own == id).and_then(|it| terms[it]);
        let (Expr::Reduce(reduction), Some(term)) = (&expr, term) else { return expr };
        let operands = vec![exprs.import(&jammed.exprs, &[term], &same, Exprs::add).id(term)];
        let (vars, combiner) = (vars.clone(), Combiner::Monoid(monoid_of(reduction)));
        Expr::Reduce(Reduction { vars, operands, combiner, ..(**reduction).clone() }.into())
    })
}

fn monoid_of(reduction: &Reduction) -> Monoid {
    match reduction.combiner {
        Combiner::Monoid(monoid) => monoid,
        _ => Monoid::Add,
    }
}
