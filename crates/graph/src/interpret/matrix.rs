//! The matrix ops that take a fixed number of steps. Real matrices are run as complex ones.

use std::ops::{Index, IndexMut, Range};

use itertools::Itertools;
use num_complex::Complex64;

use super::element::divide;
use super::spectral;
use crate::{Literal, MatrixOp, TensorType};

#[derive(Clone)]
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub elements: Vec<Complex64>,
}

impl Index<(usize, usize)> for Matrix {
    type Output = Complex64;

    fn index(&self, (row, column): (usize, usize)) -> &Complex64 {
        &self.elements[row * self.columns + column]
    }
}

impl IndexMut<(usize, usize)> for Matrix {
    fn index_mut(&mut self, (row, column): (usize, usize)) -> &mut Complex64 {
        &mut self.elements[row * self.columns + column]
    }
}

impl Matrix {
    pub fn new(rows: usize, columns: usize, element: impl Fn(usize, usize) -> Complex64) -> Self {
        let elements = (0..rows * columns).map(|at| element(at / columns, at % columns)).collect();
        Self { rows, columns, elements }
    }

    pub fn vector<T: Into<Complex64>>(elements: impl IntoIterator<Item = T>) -> Self {
        let elements = elements.into_iter().map(T::into).collect_vec();
        Self { rows: 1, columns: elements.len(), elements }
    }

    pub fn identity(rows: usize, columns: usize) -> Self {
        Self::new(rows, columns, |row, column| f64::from(row == column).into())
    }

    pub fn transpose(&self) -> Self {
        Self::new(self.columns, self.rows, |row, column| self[(column, row)])
    }

    pub fn adjoint(&self) -> Self {
        Self::new(self.columns, self.rows, |row, column| self[(column, row)].conj())
    }

    pub fn pick_columns(&self, columns: &[usize]) -> Self {
        Self::new(self.rows, columns.len(), |row, column| self[(row, columns[column])])
    }

    pub fn column_norm(&self, column: usize, rows: Range<usize>) -> f64 {
        rows.fold(0.0, |norm, row| self[(row, column)].norm().hypot(norm))
    }

    /// Multiplies `columns` by `I - scale v v^H`, for a `v` that is one at row `first`, `tail` below
    /// and zero above.
    fn reflect(
        &mut self,
        scale: Complex64,
        first: usize,
        tail: &[Complex64],
        columns: Range<usize>,
    ) {
        let v = || (first..).zip([Complex64::ONE].iter().chain(tail));
        for column in columns {
            let product: Complex64 = v().map(|(row, v)| v.conj() * self[(row, column)]).sum();
            v().for_each(|(row, v)| self[(row, column)] -= scale * v * product);
        }
    }

    fn below_diagonal(&self, column: usize) -> Vec<Complex64> {
        (column + 1..self.rows).map(|row| self[(row, column)]).collect()
    }
}

pub fn run(op: MatrixOp, inputs: &[&Literal], types: &[TensorType]) -> Vec<Literal> {
    let batch_rank = inputs[0].ty().rank() - 2;
    let batch: usize = inputs[0].ty().shape[..batch_rank].iter().product();
    let mut results = vec![Vec::new(); types.len()];
    for item in 0..batch {
        let input = |which: usize| {
            let (rows, columns) = match inputs[which].ty().shape[batch_rank..] {
                [rows, columns] => (rows, columns),
                ref vector => (1, vector[0]),
            };
            let at = |row, column| (item * rows + row) * columns + column;
            Matrix::new(rows, columns, |row, column| {
                inputs[which].get(at(row, column)).to_complex()
            })
        };
        let matrices = run_one(op, input(0), || input(1));
        for (which, (result, ty)) in results.iter_mut().zip(types).enumerate() {
            match &matrices {
                Some(matrices) => result.extend(&matrices[which].elements),
                None => {
                    result.resize(ty.elements() / batch * (item + 1), Complex64::ONE * f64::NAN)
                }
            }
        }
    }
    let literal =
        |(ty, result): (&TensorType, Vec<_>)| Literal::from_fn(ty.clone(), |at| result[at]);
    types.iter().zip(results).map(literal).collect()
}

fn run_one(op: MatrixOp, a: Matrix, second: impl Fn() -> Matrix) -> Option<Vec<Matrix>> {
    let finite = |a: Matrix| a.elements.iter().all(|z| z.is_finite()).then_some(a);
    Some(match op {
        MatrixOp::Cholesky { lower: true } => vec![cholesky(&a)?],
        MatrixOp::Cholesky { lower: false } => vec![cholesky(&a.adjoint())?.adjoint()],
        MatrixOp::TriangularSolve { left, lower, unit_diagonal, transpose, conjugate } => {
            let a = if conjugate { a.adjoint().transpose() } else { a };
            // X A = B is the transpose of A' X' = B'.
            let (a, lower) = if transpose == left { (a.transpose(), !lower) } else { (a, lower) };
            let oriented = |b: Matrix| if left { b } else { b.transpose() };
            vec![oriented(substitute(&a, oriented(second()), lower, unit_diagonal))]
        }
        MatrixOp::Lu => lu(a),
        MatrixOp::Qr => qr(a).into(),
        MatrixOp::HouseholderProduct => vec![householder_product(&a, &second(), a.columns)],
        MatrixOp::Eigh { lower } | MatrixOp::Eigvalsh { lower } => {
            let a = if lower { a } else { a.adjoint() };
            let mirrored = |row: usize, column: usize| match row.cmp(&column) {
                std::cmp::Ordering::Less => a[(column, row)].conj(),
                std::cmp::Ordering::Equal => a[(row, row)].re.into(),
                std::cmp::Ordering::Greater => a[(row, column)],
            };
            let mut results = spectral::eigh(finite(Matrix::new(a.rows, a.rows, mirrored))?);
            results.split_off(usize::from(op == MatrixOp::Eigvalsh { lower }))
        }
        MatrixOp::Svd { full, .. } => spectral::svd(finite(a)?, full).into(),
        MatrixOp::Eig { left, right } => spectral::eig(finite(a)?, left, right)?,
    })
}

fn cholesky(a: &Matrix) -> Option<Matrix> {
    let mut factor = Matrix::new(a.rows, a.rows, |_, _| Complex64::ZERO);
    for row in 0..a.rows {
        for column in 0..=row {
            let known: Complex64 =
                (0..column).map(|k| factor[(row, k)] * factor[(column, k)].conj()).sum();
            let rest = a[(row, column)] - known;
            factor[(row, column)] = if column < row {
                rest / factor[(column, column)].re
            } else {
                (rest.re > 0.0).then(|| rest.re.sqrt().into())?
            };
        }
    }
    Some(factor)
}

fn substitute(a: &Matrix, mut b: Matrix, lower: bool, unit_diagonal: bool) -> Matrix {
    for (step, column) in (0..a.rows).cartesian_product(0..b.columns) {
        let (row, solved) =
            if lower { (step, 0..step) } else { (a.rows - 1 - step, a.rows - step..a.rows) };
        let rest =
            b[(row, column)] - solved.map(|k| a[(row, k)] * b[(k, column)]).sum::<Complex64>();
        b[(row, column)] = if unit_diagonal { rest } else { divide(rest, a[(row, row)]) };
    }
    b
}

fn lu(mut a: Matrix) -> Vec<Matrix> {
    let mut permutation = (0..a.rows).collect_vec();
    let mut pivots = Vec::new();
    for k in 0..a.rows.min(a.columns) {
        let size = |row: usize| a[(row, k)].l1_norm();
        let pivot =
            (k..a.rows).fold(k, |best, row| if size(row) > size(best) { row } else { best });
        pivots.push(pivot);
        permutation.swap(k, pivot);
        for column in 0..a.columns {
            a.elements.swap(k * a.columns + column, pivot * a.columns + column);
        }
        for row in k + 1..a.rows {
            if a[(k, k)] != Complex64::ZERO {
                a[(row, k)] = divide(a[(row, k)], a[(k, k)]);
            }
            for column in k + 1..a.columns {
                a[(row, column)] = a[(row, column)] - a[(row, k)] * a[(k, column)];
            }
        }
    }
    let vector = |positions: Vec<usize>| Matrix::vector(positions.iter().map(|&at| at as f64));
    vec![a, vector(pivots), vector(permutation)]
}

pub fn qr(mut a: Matrix) -> [Matrix; 2] {
    let mut scales = vec![Complex64::ZERO; a.rows.min(a.columns)];
    for (k, scale) in scales.iter_mut().enumerate() {
        let (head, tail_norm) = (a[(k, k)], a.column_norm(k, k + 1..a.rows));
        // Among subnormals a reflector would not come out orthogonal.
        let vanishing = head.norm().hypot(tail_norm) < f64::MIN_POSITIVE / f64::EPSILON;
        if vanishing || tail_norm == 0.0 && head.im == 0.0 {
            continue;
        }
        let diagonal = -head.norm().hypot(tail_norm).copysign(head.re);
        *scale = (diagonal - head) / diagonal;
        a[(k, k)] = diagonal.into();
        for row in k + 1..a.rows {
            a[(row, k)] = divide(a[(row, k)], head - diagonal);
        }
        a.reflect(scale.conj(), k, &a.below_diagonal(k), k + 1..a.columns);
    }
    [a, Matrix::vector(scales)]
}

pub fn householder_product(reflectors: &Matrix, scales: &Matrix, columns: usize) -> Matrix {
    let mut q = Matrix::identity(reflectors.rows, columns);
    for (k, &scale) in scales.elements.iter().enumerate().rev() {
        q.reflect(scale, k, &reflectors.below_diagonal(k), 0..columns);
    }
    q
}
