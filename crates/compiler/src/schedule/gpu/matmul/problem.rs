//! Sees a contraction as a batch of matrix products, laid out so that its memory is read in runs.

use itertools::Itertools;
use millstream_graph::{DType, Precision};
use millstream_kernel::index::Vars;
use millstream_kernel::{Scalar, scalar};

use crate::nest::{Combiner, Expr, ExprId, Exprs, Nest};
use crate::schedule::gpu::tile::{Axis, Operand, summing_order};
use crate::target::Gpu;

/// With less than this, most of what tensor cores multiply would be padding.
const LEAST_SIDE: usize = 4;
const LEAST_AREA: usize = 128;
/// Fewer take no time that would be worth the rounding to TF32.
const LEAST_ROUNDED_PRODUCTS: usize = 1 << 18;

#[derive(Clone, Debug)]
pub struct Problem {
    pub nest: Nest,
    pub reduce: ExprId,
    pub batch: Axis,
    pub m: Axis,
    /// The result's memory runs along this one.
    pub n: Axis,
    pub k: Axis,
    /// The left one and the right one.
    pub operands: [Operand; 2],
}

impl Problem {
    /// `None` unless the nest starts with a contraction.
    pub fn of(nest: &Nest) -> Option<Self> {
        let (found, exprs) = (nest.first_contraction()?, &nest.exprs);
        let (m, n) = (Axis(found.m), Axis(found.n));
        let mut sides = [(found.lhs, &m), (found.rhs, &n)];
        sides.sort_by_key(|(_, axis)| {
            nest.outer.iter().position(|&var| Some(var) == axis.fastest())
        });
        let k = summing_order(exprs, &found.k, &sides);
        let operands = sides.map(|(value, free)| Operand::new(exprs, value, free, &k));
        let [m, n] = sides.map(|(_, free)| free.clone());
        let (reduce, batch) = (found.reduce, Axis(found.batch));
        Some(Self { nest: nest.clone(), reduce, batch, m, n, k, operands })
    }

    /// The type of the sums.
    pub fn dtype(&self) -> DType {
        self.nest.exprs.dtype(self.reduce)
    }

    /// The left operand's, as memory would hold it.
    pub fn element(&self) -> Scalar {
        scalar::storage(self.nest.exprs.dtype(self.operands[0].value))
    }

    /// Whether an operand is computed on its way to shared memory.
    pub fn has_prologue(&self) -> bool {
        self.operands.iter().any(|it| !matches!(self.nest.exprs[it.value], Expr::Load(_)))
    }

    pub fn results(&self) -> usize {
        self.batch.extent() * self.m.extent() * self.n.extent()
    }

    /// Whether tensor cores may do it, and would do it well.
    pub fn suits_tensor_cores(&self) -> bool {
        let [m, n, k] = [&self.m, &self.n, &self.k].map(Axis::extent);
        let is_large = self.results().saturating_mul(k) >= LEAST_ROUNDED_PRODUCTS;
        core_element(&self.nest.exprs, self.reduce).is_some_and(|it| it != DType::F32 || is_large)
            && m.min(n).min(k) >= LEAST_SIDE
            && m * n >= LEAST_AREA
    }

    /// Split-K needs a variable for its parts.
    pub fn can_split(&self) -> bool {
        Vars::of(&self.nest.vars()).fresh(2).is_some()
    }

    /// The numbers of parts to try for split-K, none shorter than `least`. Each is a `1 / density` above
    /// the last.
    pub fn splits(&self, gpu: &Gpu, least: usize, density: usize) -> Vec<usize> {
        // Tensor cores have no registers for a second set of sums, and a longer one would lose digits.
        const LONGEST_RUN: usize = 1 << 16;
        let fewest = self.k.extent().div_ceil(LONGEST_RUN).max(1);
        let most = (self.k.extent() / least).min(4 * gpu.multiprocessors).max(fewest);
        let most = if self.can_split() { most } else { 1 };
        let all = std::iter::successors(Some(fewest), |splits| Some(splits + 1 + splits / density));
        all.take_while(|&splits| splits <= most).collect()
    }
}

/// The type of a sum's operands, if tensor cores may multiply them.
pub fn core_element(exprs: &Exprs, reduce: ExprId) -> Option<DType> {
    let reduction = exprs.reduction(reduce);
    let dtype = reduction.operands.iter().map(|&id| exprs.dtype(id)).all_equal_value().ok()?;
    let is_allowed = match dtype {
        DType::F32 => reduction.combiner == Combiner::Products(Precision::Default),
        _ => matches!(dtype, DType::F16 | DType::Bf16),
    };
    (is_allowed && exprs.dtype(reduce) == DType::F32).then_some(dtype)
}
