//! Factorisations and solves. A small matrix is a loop of masked updates of the whole batch, and a
//! large one is split in halves, so that most of its work is in products.

mod balance;
mod eig;
mod elimination;
mod householder;
mod jacobi;

use itertools::Itertools;
use millstream_graph::{DType, MatrixOp, Monoid, Op, TensorType};

use super::call_library;
use crate::Target;
use crate::arrays::Array;
use crate::arrays::Scope;
use crate::target::Machine;

/// Matrices up to this size have the batch as their last axis, where it fills vectors.
const SMALL: usize = 16;

/// How a batch of matrices lies in three axes. A vector is a matrix of one column.
#[derive(Clone, Copy)]
struct Matrices<'a, 't> {
    scope: &'a Scope,
    target: &'t Target,
    count: usize,
    row: usize,
    column: usize,
    /// The most columns that one loop eliminates.
    panel: usize,
}

pub fn decompose<'a>(
    op: MatrixOp,
    inputs: &[Array<'a>],
    types: &[TensorType],
    target: &Target,
) -> Vec<Array<'a>> {
    if inputs[0].dtype().bits() < 32 {
        let wide = inputs.iter().map(|input| input.convert(DType::F32)).collect_vec();
        let results = call_or_decompose(op, &wide, types, target);
        return results.iter().zip(types).map(|(result, ty)| result.convert(ty.dtype)).collect();
    }
    let batch_rank = inputs[0].ty().rank() - 2;
    if op == (MatrixOp::Cholesky { lower: true }) {
        // A library may take only the upper triangle. The transposes then fuse with their neighbours.
        let transposed = |a: Array<'a>| a.swap_axes(batch_rank, batch_rank + 1);
        let upper = call_or_decompose(
            MatrixOp::Cholesky { lower: false },
            &[transposed(inputs[0])],
            types,
            target,
        );
        return vec![transposed(upper[0])];
    }
    let count = inputs[0].shape()[..batch_rank].iter().product();
    let small = inputs
        .iter()
        .all(|input| input.shape()[batch_rank..].iter().all(|&size| size <= SMALL.min(count)));
    let (to_layout, from_layout) =
        if small { ([1, 2, 0], [2, 0, 1]) } else { ([0, 1, 2], [0, 1, 2]) };
    // On a GPU a step over a wide panel takes no longer than launching it.
    let panel = match (&target.machine, op, inputs[0].dtype()) {
        // A thread's registers hold half as many of these.
        (Machine::Gpu(_), MatrixOp::Cholesky { .. }, DType::F64) => 64,
        (Machine::Gpu(_), ..) => 128,
        (Machine::Cpu(_), ..) => 32,
    };
    let matrices = Matrices {
        scope: inputs[0].scope(),
        target,
        count,
        row: from_layout[1],
        column: from_layout[2],
        panel,
    };

    let inputs = inputs.iter().map(|input| {
        let mut shape = [&[count], &input.shape()[batch_rank..]].concat();
        shape.resize(3, 1);
        input.reshape(&shape).transpose(&to_layout)
    });
    let results = matrices.run(op, &inputs.collect_vec()).into_iter().zip(types);
    results.map(|(result, ty)| result.transpose(&from_layout).reshape(&ty.shape)).collect()
}

fn call_or_decompose<'a>(
    op: MatrixOp,
    inputs: &[Array<'a>],
    types: &[TensorType],
    target: &Target,
) -> Vec<Array<'a>> {
    call_library(target, Op::Matrix(op), inputs)
        .unwrap_or_else(|| decompose(op, inputs, types, target))
}

/// Zero or subnormal. A GPU may take a subnormal for zero in a division but not in a comparison.
fn is_negligible(a: Array<'_>) -> Array<'_> {
    let is_single = a.dtype().real() == DType::F32;
    a.abs().lt(if is_single { f32::MIN_POSITIVE.into() } else { f64::MIN_POSITIVE })
}

impl<'a> Matrices<'a, '_> {
    fn run(self, op: MatrixOp, inputs: &[Array<'a>]) -> Vec<Array<'a>> {
        let a = inputs[0];
        let (rows, columns) = self.sizes(a);
        match op {
            MatrixOp::Cholesky { .. } => {
                let factor = self.cholesky(self.transpose(a));
                let (row, column) = self.indices(a);
                let failed = self.any(factor.ne(factor) & row.eq(column));
                vec![self.transpose(factor.only_if(row.ge(column), 0)).except(failed, f64::NAN)]
            }
            MatrixOp::TriangularSolve { left, lower, unit_diagonal, transpose, conjugate } => {
                let a = if conjugate { a.conjugate() } else { a };
                // X A = B is the transpose of A' X' = B'.
                let (a, lower) =
                    if transpose == left { (self.transpose(a), !lower) } else { (a, lower) };
                let oriented = |b| if left { b } else { self.transpose(b) };
                vec![oriented(self.solve(a, oriented(inputs[1]), lower, unit_diagonal))]
            }
            MatrixOp::Lu => self.lu(a).into(),
            MatrixOp::Qr => self.qr(a).into(),
            MatrixOp::HouseholderProduct => vec![self.householder_product(a, inputs[1], columns)],
            MatrixOp::Eigh { lower } => {
                let (a, (row, column)) = (if lower { a } else { self.adjoint(a) }, self.indices(a));
                let a = a.only_if(row.gt(column), self.adjoint(a)).except(row.eq(column), a.real());
                self.normalised(a, 1, |a| self.eigh(a).into())
            }
            MatrixOp::Eigvalsh { lower } => self.run(MatrixOp::Eigh { lower }, inputs).split_off(1),
            MatrixOp::Svd { .. } if rows.min(columns) == 0 => {
                vec![
                    a.real(),
                    self.identity(a.dtype(), rows, rows),
                    self.identity(a.dtype(), columns, columns),
                ]
            }
            MatrixOp::Svd { full, .. } => self.normalised(a, 0, |a| self.svd(a, full).into()),
            MatrixOp::Eig { left, right } => {
                self.normalised(a.convert(a.dtype().complex()), 0, |a| self.eig(a, left, right))
            }
        }
    }

    /// Runs an iteration on matrices whose elements are at most one, and scales its result at
    /// `values` back. Where an element is not finite, all results are NaN.
    fn normalised(
        self,
        a: Array<'a>,
        values: usize,
        iterate: impl FnOnce(Array<'a>) -> Vec<Array<'a>>,
    ) -> Vec<Array<'a>> {
        let largest = a.abs().reduce(Monoid::Max, &[self.row, self.column]);
        let (finite, scale) = (largest.is_finite(), largest.except(largest.eq(0), 1));
        let mut results = iterate((a / scale).only_if(finite, 0));
        results[values] = results[values] * scale;
        results.into_iter().map(|result| result.only_if(finite, f64::NAN)).collect()
    }

    fn sizes(self, a: Array<'a>) -> (usize, usize) {
        (a.size(self.row), a.size(self.column))
    }

    fn indices(self, a: Array<'a>) -> (Array<'a>, Array<'a>) {
        (a.positions(self.row), a.positions(self.column))
    }

    fn zeros(self, dtype: DType, rows: usize, columns: usize) -> Array<'a> {
        let mut shape = [self.count; 3];
        (shape[self.row], shape[self.column]) = (rows, columns);
        self.scope.full(dtype, &shape, 0)
    }

    fn identity(self, dtype: DType, rows: usize, columns: usize) -> Array<'a> {
        let zeros = self.zeros(dtype, rows, columns);
        let (row, column) = self.indices(zeros);
        zeros.except(row.eq(column), 1)
    }

    fn transpose(self, a: Array<'a>) -> Array<'a> {
        a.swap_axes(self.row, self.column)
    }

    fn adjoint(self, a: Array<'a>) -> Array<'a> {
        self.transpose(a).conjugate()
    }

    /// For each matrix, whether any element is true.
    fn any(self, flags: Array<'a>) -> Array<'a> {
        flags.reduce(Monoid::Or, &[self.row, self.column])
    }

    /// The diagonal, as a row.
    fn diagonal(self, a: Array<'a>) -> Array<'a> {
        let (row, column) = self.indices(a);
        a.only_if(row.eq(column), 0).sum(self.row)
    }

    /// The first row at which a column of real numbers is largest, or `otherwise` if it has a NaN.
    fn largest_row(self, sizes: Array<'a>, otherwise: Array<'a>) -> Array<'a> {
        let (row, rows) = (sizes.positions(self.row), sizes.size(self.row));
        let is_largest = sizes.eq(sizes.reduce(Monoid::Max, &[self.row]));
        let first = row.only_if(is_largest, rows).reduce(Monoid::Min, &[self.row]);
        first.only_if(first.lt(rows), otherwise)
    }

    fn product(self, a: Array<'a>, b: Array<'a>) -> Array<'a> {
        if self.row == 1 {
            return a.dot(2, b, 1, 1);
        }
        let terms = a.with_new_axis(2) * b.with_new_axis(0);
        terms.sum(1).reshape(&[a.size(0), b.size(1), self.count])
    }

    /// Where to split more columns than a panel.
    fn half(self, columns: usize) -> usize {
        columns.div_ceil(2).next_multiple_of(self.panel).min(columns)
    }

    /// The four blocks around the diagonal element `at`, by rows.
    fn quarters(self, a: Array<'a>, at: usize) -> [[Array<'a>; 2]; 2] {
        a.split(self.row, at).map(|rows| rows.split(self.column, at))
    }

    fn stacked(self, above: Array<'a>, below: Array<'a>) -> Array<'a> {
        Array::concatenate(&[above, below], self.row)
    }

    fn side_by_side(self, left: Array<'a>, right: Array<'a>) -> Array<'a> {
        Array::concatenate(&[left, right], self.column)
    }
}
