//! Triangular solves, and the Cholesky and LU factorisations.

use millstream_graph::{DType, MatrixOp, Op, TensorType};

use super::{Array, Matrices, call_library, is_negligible};

/// An LU is split down to so many columns if a routine takes those.
const NARROW_PANEL: usize = 32;

impl<'a> Matrices<'a, '_> {
    fn call_library(self, op: MatrixOp, inputs: &[Array<'a>]) -> Option<Vec<Array<'a>>> {
        (self.row == 1).then(|| call_library(self.target, Op::Matrix(op), inputs))?
    }

    /// Solves `a x = b`, reading only one triangle of `a`.
    pub fn solve(self, a: Array<'a>, b: Array<'a>, lower: bool, unit_diagonal: bool) -> Array<'a> {
        let (size, [transpose, conjugate]) = (a.size(self.row), [false; 2]);
        let op =
            MatrixOp::TriangularSolve { left: true, lower, unit_diagonal, transpose, conjugate };
        if let Some(solved) = self.call_library(op, &[a, b]) {
            return solved[0];
        }
        if size > self.panel {
            let half = self.half(size);
            let (a, mut x) = (self.quarters(a, half), b.split(self.row, half));
            let (first, second) = if lower { (0, 1) } else { (1, 0) };
            x[first] = self.solve(a[first][first], x[first], lower, unit_diagonal);
            let rest = x[second] - self.product(a[second][first], x[first]);
            x[second] = self.solve(a[second][second], rest, lower, unit_diagonal);
            return self.stacked(x[0], x[1]);
        }
        let [x] = self.scope.repeat(size, [b], |step, [b]| {
            let (k, row) = (if lower { step } else { -step + (size - 1) }, b.positions(self.row));
            let (column, known) = (a.at(self.column, k), b.at(self.row, k));
            let x = if unit_diagonal { known } else { known / column.at(self.row, k) };
            let unsolved = if lower { row.gt(k) } else { row.lt(k) };
            [b.except(unsolved, b - column * x).except(row.eq(k), x)]
        });
        x
    }

    /// Only the lower triangles count, of `a` and of the result. A failure leaves a NaN on the diagonal.
    pub fn cholesky(self, a: Array<'a>) -> Array<'a> {
        let (size, upper) = (a.size(self.row), MatrixOp::Cholesky { lower: false });
        if let Some(factor) = self.call_library(upper, &[self.adjoint(a)]) {
            return self.adjoint(factor[0]);
        }
        if size > self.panel {
            let [[first, unused], [below, rest]] = self.quarters(a, self.half(size));
            let first = self.cholesky(first);
            let above = self.solve(first, self.adjoint(below), true, false);
            let below = self.adjoint(above);
            let rest = self.cholesky(rest - self.product(below, above));
            return self.stacked(self.side_by_side(first, unused), self.side_by_side(below, rest));
        }
        let [factor] = self.scope.repeat(size, [a], |k, [a]| {
            let ((row, column), current) = (self.indices(a), a.at(self.column, k));
            let pivot = current.at(self.row, k).real();
            let root = pivot.only_if(pivot.gt(0), f64::NAN).sqrt();
            let current = (current / root).except(row.eq(k), root);
            [a.except(column.gt(k), a - current * self.adjoint(current))
                .except(column.eq(k), current)]
        });
        factor
    }

    /// Both factors, the pivots and the permutation.
    pub fn lu(self, a: Array<'a>) -> [Array<'a>; 3] {
        let (rows, columns) = self.sizes(a);
        if let Some(results) = self.call_library(MatrixOp::Lu, &[a]) {
            return [results[0], results[1].with_new_axis(2), results[2].with_new_axis(2)];
        }
        let narrow = TensorType::new(a.dtype(), &[self.count, rows, NARROW_PANEL.min(columns)]);
        let is_narrow =
            self.row == 1 && self.target.has_routine(&Op::Matrix(MatrixOp::Lu), &[&narrow]);
        let panel = if is_narrow { NARROW_PANEL } else { self.panel };
        if columns <= panel || rows <= 1 {
            return self.lu_of_panel(a);
        }
        let half = Self { panel, ..self }.half(rows.min(columns));
        let [left, right] = a.split(self.column, half);
        let [left, early, order] = self.lu(left);
        let [first, below] = left.split(self.row, half);
        let [above, rest] = right.take(self.row, order).split(self.row, half);
        let above = self.solve(first, above, true, true);
        if half == rows {
            return [self.side_by_side(first, above), early, order];
        }
        let [rest, late, reorder] = self.lu(rest - self.product(below, above));
        let [settled, moved] = order.split(self.row, half);
        let below = self.side_by_side(below.take(self.row, reorder), rest);
        [
            self.stacked(self.side_by_side(first, above), below),
            self.stacked(early, late + half),
            self.stacked(settled, moved.take(self.row, reorder)),
        ]
    }

    fn lu_of_panel(self, a: Array<'a>) -> [Array<'a>; 3] {
        let (rows, columns) = self.sizes(a);
        let pivots = self.zeros(DType::I32, rows.min(columns), 1);
        let order = self.zeros(DType::I32, rows, 1) + a.positions(self.row);
        if columns == 0 {
            return [a, pivots, order];
        }
        self.scope.repeat(rows.min(columns), [a, pivots, order], |k, [a, pivots, order]| {
            let ((row, column), current) = (self.indices(a), a.at(self.column, k));
            let sizes = current.real().abs() + current.imaginary().abs();
            let pivot = self.largest_row(sizes.only_if(row.ge(k), -1), k);
            let swapped = |of: Array<'a>| {
                of.except(row.eq(pivot), of.at(self.row, k))
                    .except(row.eq(k), of.take(self.row, pivot))
            };
            let top = a.take(self.row, pivot);
            let divisor = top.at(self.column, k);
            let multipliers = swapped(current) / divisor.except(is_negligible(divisor), 1);
            let a = swapped(a);
            let reduced =
                a.except(column.gt(k), a - multipliers * top).except(column.eq(k), multipliers);
            let pivots = pivots.except(pivots.positions(self.row).eq(k), pivot);
            [a.except(row.gt(k), reduced), pivots, swapped(order)]
        })
    }
}
