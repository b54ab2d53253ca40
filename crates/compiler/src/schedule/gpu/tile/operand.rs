//! An expression seen as a matrix, turned so that its memory is read in runs.

use itertools::Itertools;
use millstream_kernel::index::Var;
use millstream_kernel::scalar;

use super::layout::PIECE_BYTES;
use super::{Axis, Format, Layout};
use crate::nest::{Expr, ExprId, Exprs, Load, by_stride, points};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operand {
    pub value: ExprId,
    pub free: Axis,
    pub summed: Axis,
    /// Whether the matrix's rows, not its columns, are the summed axis.
    pub transposed: bool,
}

impl Operand {
    /// Puts the axis along which memory runs in the columns.
    pub fn new(exprs: &Exprs, value: ExprId, free: &Axis, summed: &Axis) -> Self {
        let transposed = closeness(exprs, value, free) > closeness(exprs, value, summed);
        Self { transposed, ..Self::plain(value, free, summed) }
    }

    pub fn plain(value: ExprId, free: &Axis, summed: &Axis) -> Self {
        Self { value, free: free.clone(), summed: summed.clone(), transposed: false }
    }

    /// Something for the free axis and something for the summed one, as a row and a column. The same
    /// swap turns a row and a column back.
    pub fn arrange<T>(&self, [free, summed]: [T; 2]) -> [T; 2] {
        if self.transposed { [summed, free] } else { [free, summed] }
    }

    /// The rows and the columns.
    pub fn axes(&self) -> [&Axis; 2] {
        self.arrange([&self.free, &self.summed])
    }

    /// For a tile of this much of the free axis and of the summed one.
    pub fn layout(&self, exprs: &Exprs, format: Format, size: [usize; 2]) -> Layout {
        let element = match format {
            Format::Widened(dtype) => scalar::carrier(dtype),
            _ => scalar::storage(exprs.dtype(self.value)),
        };
        let [rows, columns] = self.arrange(size);
        Layout { rows, columns, transposed: self.transposed, element, format }
    }

    /// How many elements of a row a thread should take at once, up to `most`. If they need not be
    /// `aligned`, they are picked from the vectors that hold them.
    pub fn run(&self, exprs: &Exprs, most: usize, aligned: bool) -> usize {
        let [_, columns] = self.axes();
        let is_dense =
            |load: &Load| columns.fastest().and_then(|it| load.index.stride(it)) == Some(1);
        match largest_load(exprs, self.value) {
            Some(load) if aligned || !is_dense(load) => adjacent(load, columns).min(most),
            _ => columns.run(most),
        }
    }
}

/// The summed variables in the order of one operand's memory: the one that lets all be read in the
/// longest runs. Each operand comes with its free axis.
pub fn summing_order(exprs: &Exprs, vars: &[Var], operands: &[(ExprId, &Axis)]) -> Axis {
    let orders = operands.iter().rev().map(|&(value, _)| {
        let stored = largest_load(exprs, value).map_or(Vec::new(), |load| by_stride(&load.index));
        let rank = |var: &Var| stored.iter().position(|own| own == var);
        Axis(vars.iter().copied().sorted_by_key(rank).collect())
    });
    let runs = |k: &Axis| {
        let run = |&(value, free)| closeness(exprs, value, k).max(closeness(exprs, value, free)).0;
        operands.iter().map(run).sum::<usize>()
    };
    orders.max_by_key(runs).unwrap_or_default()
}

/// The load that decides how an operand is read: its weights, say, and not their scales.
fn largest_load(exprs: &Exprs, value: ExprId) -> Option<&Load> {
    let needed = exprs.needed(&[value], |id| matches!(exprs[id], Expr::Load(_)));
    let loads = needed.into_iter().filter_map(|id| match &exprs[id] {
        Expr::Load(load) => Some(&**load),
        _ => None,
    });
    loads.max_by_key(|load| points(&by_stride(&load.index)).min(load.index.range().1 + 1))
}

/// How near each other in memory an operand's neighbours along an axis are. More is nearer.
fn closeness(exprs: &Exprs, value: ExprId, axis: &Axis) -> (usize, i64) {
    let of_load = |load: &Load| {
        let stride = load.index.stride(axis.fastest()?).filter(|&stride| stride != 0)?;
        Some((adjacent(load, axis), -stride.abs()))
    };
    largest_load(exprs, value).and_then(of_load).unwrap_or_default()
}

/// How many elements of a load lie side by side along an axis, aligned and under one guard.
fn adjacent(load: &Load, axis: &Axis) -> usize {
    let Some(var) = axis.fastest() else { return 1 };
    if load.index.stride(var) != Some(1)
        || load.guard.iter().any(|it| it.index.vars().contains(var))
    {
        return 1;
    }
    let longest = axis.run(PIECE_BYTES / load.dtype.bytes());
    let mut runs = std::iter::successors(Some(longest), |run| Some(run / 2));
    runs.find(|&run| load.index.is_aligned(var, run as i64)).unwrap_or(1)
}
