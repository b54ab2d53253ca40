//! Recognises the nests that are matrix products or convolutions.

use millstream_kernel::index::{Var, Vars};

use super::{Combiner, ExprId, Nest};

/// A nest whose one reduction sums `lhs * rhs` over `k`, from zero. Its stores are the epilogue:
/// they depend on outer variables only, and read the sum through `reduce`.
///
/// The operands are usually one load each, perhaps guarded or converted. Each list of variables
/// keeps the nest's order, and `m` and `n` are never empty.
#[derive(Clone, Debug)]
pub struct Contraction {
    pub reduce: ExprId,
    pub lhs: ExprId,
    pub rhs: ExprId,
    /// The outer variables that both operands depend on.
    pub batch: Vec<Var>,
    /// Those that `rhs` does not depend on.
    pub m: Vec<Var>,
    /// Those that only `rhs` depends on.
    pub n: Vec<Var>,
    pub k: Vec<Var>,
}

impl Nest {
    pub fn contraction(&self) -> Option<Contraction> {
        let outer = Vars::of(&self.outer);
        let epilogue = self.stores.iter().all(|store| store.index.vars().without(outer).is_empty());
        self.first_contraction().filter(|_| epilogue && self.reductions().count() == 1)
    }

    /// The first reduction as a contraction, whatever follows it.
    pub fn first_contraction(&self) -> Option<Contraction> {
        let (reduce, reduction) = self.reductions().next()?;
        let (Combiner::Products(_), &[lhs, rhs]) =
            (&reduction.combiner, reduction.operands.as_slice())
        else {
            return None;
        };
        let (lhs, rhs) = (self.exprs.unpacked(lhs), self.exprs.unpacked(rhs));
        let (left, right) = (self.exprs.vars(lhs), self.exprs.vars(rhs));
        let pick = |keep: &dyn Fn(Var) -> bool| -> Vec<Var> {
            self.outer.iter().copied().filter(|&var| keep(var)).collect()
        };
        let batch = pick(&|var| left.contains(var) && right.contains(var));
        let m = pick(&|var| !right.contains(var));
        let n = pick(&|var| !left.contains(var) && right.contains(var));
        let k = reduction.vars.clone();
        (!m.is_empty() && !n.is_empty()).then_some(Contraction { reduce, lhs, rhs, batch, m, n, k })
    }
}

/// How a product's rows are grouped, for a nest that reduces each group down its columns.
///
/// Such a nest has further reductions over `rows`, each of which covers only one block, and stores
/// them under `block`. They are monoids of f32s, or else keep any one of their operands.
pub struct Blocks {
    pub rows: Vec<Var>,
    pub block: Var,
    pub size: i64,
}
