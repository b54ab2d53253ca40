//! Recognises the nests that reduce a matrix of scores without storing it, as attention does.

use itertools::Itertools;
use millstream_kernel::index::{Var, Vars};

use super::{Combiner, ExprId, Nest, by_stride};

/// A nest whose reductions all run over `streamed`, and take in functions of short sums of products:
/// the scores. Unlike other nests it has reductions inside reductions.
#[derive(Clone, Debug)]
pub struct Attention {
    /// The outer variables that some far operand depends on.
    pub batch: Vec<Var>,
    /// The other outer variables.
    pub rows: Vec<Var>,
    pub streamed: Vec<Var>,
    /// What weighted sums, and the stores of them, depend on beside the outer variables.
    pub features: Vec<Var>,
    /// The near operand is a row's, and the far one a streamed position's.
    pub scores: Vec<Pairing>,
    /// Each uses the results of those before it.
    pub passes: Vec<Pass>,
}

/// A sum of products, and its operands.
#[derive(Clone, Copy, Debug)]
pub struct Pairing {
    pub reduce: ExprId,
    pub near: ExprId,
    pub far: ExprId,
}

/// Reductions that can share one pass over the streamed axis.
#[derive(Clone, Debug, Default)]
pub struct Pass {
    /// Monoids, with one result for each row.
    pub totals: Vec<ExprId>,
    /// The near operand is a weight, and the far one has features.
    pub weighted: Vec<Pairing>,
}

impl Nest {
    pub fn attention(&self) -> Option<Attention> {
        let streamed = self.reductions().last()?.1.vars.clone();
        let (along, outer) = (Vars::of(&streamed), Vars::of(&self.outer));
        let (inner, reductions): (Vec<_>, Vec<_>) =
            self.reductions().partition(|&(id, _)| self.exprs.vars(id).meets(along));
        let scores = inner.iter().map(|&(id, _)| self.pairing(id, |far| far.meets(along)));
        let scores = scores.collect::<Option<Vec<_>>>().filter(|scores| !scores.is_empty())?;

        let mut passes: Vec<Pass> = Vec::new();
        let mut levels: Vec<(ExprId, usize)> = Vec::new();
        let has_features = |vars: Vars| !vars.without(outer).without(along).is_empty();
        for (id, reduction) in reductions {
            (Vars::of(&reduction.vars) == along && !reduction.running).then_some(())?;
            let needed = self.exprs.needed(&reduction.operands, |_| false);
            let earlier = levels.iter().filter(|(earlier, _)| needed.contains(earlier));
            let level = earlier.map(|(_, level)| level + 1).max().unwrap_or(0);
            levels.push((id, level));
            passes.resize_with(passes.len().max(level + 1), Pass::default);
            match reduction.combiner {
                Combiner::Monoid(_) if !has_features(self.exprs.vars(id)) => {
                    passes[level].totals.push(id);
                }
                _ => passes[level].weighted.push(self.pairing(id, has_features)?),
            }
        }

        let weighted = || passes.iter().flat_map(|pass| &pass.weighted);
        let stored = self.stores.iter().flat_map(|store| by_stride(&store.index));
        let features = stored.filter(|&var| !outer.contains(var)).unique().collect_vec();
        let own_features = |vars: Vars| vars.without(outer).without(along);
        let is_far =
            |var| scores.iter().chain(weighted()).any(|it| self.exprs.vars(it.far).contains(var));
        let (batch, rows): (Vec<_>, Vec<_>) = self.outer.iter().partition(|&&var| is_far(var));
        let is_regular = !rows.is_empty()
            && !Vars::of(&features).meets(along)
            && scores.iter().all(|score| !has_features(self.exprs.vars(score.reduce)))
            && weighted().all(|sum| own_features(self.exprs.vars(sum.far)) == Vars::of(&features))
            && (features.is_empty() || weighted().next().is_some());
        is_regular.then_some(Attention { batch, rows, streamed, features, scores, passes })
    }

    /// A sum of products of which exactly one operand is far, and that one holds no reduction.
    fn pairing(&self, reduce: ExprId, is_far: impl Fn(Vars) -> bool) -> Option<Pairing> {
        let reduction = self.exprs.reduction(reduce);
        let (Combiner::Products(_), &[a, b]) = (&reduction.combiner, &reduction.operands[..])
        else {
            return None;
        };
        let (near, far) = match [a, b].map(|operand| is_far(self.exprs.vars(operand))) {
            [false, true] => (a, b),
            [true, false] => (b, a),
            _ => return None,
        };
        (!self.holds_reduction(far)).then_some(Pairing { reduce, near, far })
    }

    /// Whether it also reduces a product's results, along one of its outer variables.
    pub fn has_epilogue_reduction(&self) -> bool {
        let outer = Vars::of(&self.outer);
        self.reductions().skip(1).any(|(_, it)| outer.meets(Vars::of(&it.vars)))
    }

    pub fn holds_reduction(&self, id: ExprId) -> bool {
        let needed = self.exprs.needed(&[id], |_| false);
        needed.iter().any(|&id| matches!(self.exprs[id], super::Expr::Reduce(_)))
    }
}
