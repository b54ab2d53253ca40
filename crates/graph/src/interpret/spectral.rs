//! Eigenvalues and singular values, by plane rotations. A vector's phase is not specified.

use itertools::Itertools;
use num_complex::Complex64;

use super::element::divide;
use super::matrix::{Matrix, householder_product, qr};

/// Far more than Jacobi's methods need, since they converge quadratically.
const MAX_SWEEPS: usize = 60;
const MAX_STEPS_PER_EIGENVALUE: usize = 300;

/// The unitary matrix that is `[c, -conj(s); s, conj(c)]` in rows and columns `p` and `q`.
#[derive(Clone, Copy)]
struct Rotation {
    p: usize,
    q: usize,
    c: Complex64,
    s: Complex64,
}

impl Rotation {
    /// The rotation whose first column lies along `[x, y]`.
    fn along(p: usize, q: usize, x: Complex64, y: Complex64) -> Self {
        match x.norm().hypot(y.norm()) {
            0.0 => Self { p, q, c: Complex64::ONE, s: Complex64::ZERO },
            norm => Self { p, q, c: x / norm, s: y / norm },
        }
    }

    /// The least rotation that diagonalises `[a, conj(b); b, d]`, unless `b` is negligible.
    fn diagonalising(p: usize, q: usize, [a, d]: [f64; 2], b: Complex64) -> Option<Self> {
        let gap = (a - d) / 2.0;
        let x = gap.abs() + gap.hypot(b.norm());
        let negligible = b.norm() <= f64::EPSILON * a.abs().sqrt() * d.abs().sqrt();
        (!negligible).then(|| Self::along(p, q, x.into(), b * gap.signum()))
    }

    fn multiply_right(self, a: &mut Matrix) {
        for row in 0..a.rows {
            let (x, y) = (a[(row, self.p)], a[(row, self.q)]);
            a[(row, self.p)] = x * self.c + y * self.s;
            a[(row, self.q)] = y * self.c.conj() - x * self.s.conj();
        }
    }

    /// Rotates the basis in which `a` is written.
    fn change_basis(self, a: &mut Matrix, basis: &mut Matrix) {
        for column in 0..a.columns {
            let (x, y) = (a[(self.p, column)], a[(self.q, column)]);
            a[(self.p, column)] = x * self.c.conj() + y * self.s.conj();
            a[(self.q, column)] = y * self.c - x * self.s;
        }
        self.multiply_right(a);
        self.multiply_right(basis);
    }
}

/// Offers every pair to `rotate`, over and over until it changes none.
fn sweep(size: usize, mut rotate: impl FnMut(usize, usize) -> Option<()>) {
    for _ in 0..MAX_SWEEPS {
        if (0..size).tuple_combinations().filter_map(|(p, q)| rotate(p, q)).count() == 0 {
            return;
        }
    }
}

fn ascending(size: usize, key: impl Fn(usize) -> f64) -> Vec<usize> {
    (0..size).sorted_by(|&a, &b| key(a).total_cmp(&key(b))).collect()
}

/// Scales a matrix to elements of about one, whose products neither overflow nor vanish.
fn normalise(a: &mut Matrix) -> f64 {
    let scale =
        a.elements.iter().fold(f64::MIN_POSITIVE, |max, z| max.max(z.re.abs()).max(z.im.abs()));
    a.elements.iter_mut().for_each(|z| *z /= scale);
    scale
}

pub fn eigh(mut a: Matrix) -> Vec<Matrix> {
    let mut vectors = Matrix::identity(a.rows, a.rows);
    sweep(a.rows, |p, q| {
        let rotation = Rotation::diagonalising(p, q, [a[(p, p)].re, a[(q, q)].re], a[(q, p)])?;
        rotation.change_basis(&mut a, &mut vectors);
        (a[(p, q)], a[(q, p)]) = (Complex64::ZERO, Complex64::ZERO);
        Some(())
    });
    let order = ascending(a.rows, |k| a[(k, k)].re);
    vec![vectors.pick_columns(&order), Matrix::vector(order.iter().map(|&k| a[(k, k)].re))]
}

pub fn svd(mut a: Matrix, full: bool) -> [Matrix; 3] {
    if a.rows < a.columns {
        let [values, u, v_adjoint] = svd(a.adjoint(), full);
        return [values, v_adjoint.adjoint(), u.adjoint()];
    }
    let scale = normalise(&mut a);
    let mut v = Matrix::identity(a.columns, a.columns);
    sweep(a.columns, |p, q| {
        let gram =
            |i, j| (0..a.rows).map(|row| a[(row, i)].conj() * a[(row, j)]).sum::<Complex64>();
        let rotation = Rotation::diagonalising(p, q, [gram(p, p).re, gram(q, q).re], gram(q, p))?;
        rotation.multiply_right(&mut a);
        rotation.multiply_right(&mut v);
        Some(())
    });
    let order = ascending(a.columns, |k| -a.column_norm(k, 0..a.rows));
    let values = Matrix::vector(order.iter().map(|&k| a.column_norm(k, 0..a.rows) * scale));
    // The columns are orthogonal, so R is diagonal, and Q is complete even where they are zero.
    let [r, scales] = qr(a.pick_columns(&order));
    let q = householder_product(&r, &scales, if full { a.rows } else { a.columns });
    let sign = |k| if k < a.columns { r[(k, k)].re.signum() } else { 1.0 };
    let u = Matrix::new(q.rows, q.columns, |row, column| q[(row, column)] * sign(column));
    [values, u, v.pick_columns(&order).adjoint()]
}

pub fn eig(mut a: Matrix, left: bool, right: bool) -> Option<Vec<Matrix>> {
    let size = a.rows;
    let scale = normalise(&mut a);
    let basis = schur(&mut a)?;
    let mut results = vec![Matrix::vector((0..size).map(|k| a[(k, k)] * scale))];
    if left {
        // The adjoint is upper triangular again once its rows and columns are reversed.
        let reversed = (0..size).rev().collect_vec();
        let flipped = a.pick_columns(&reversed).adjoint().pick_columns(&reversed);
        results
            .push(eigenvectors(&flipped, &basis.pick_columns(&reversed)).pick_columns(&reversed));
    }
    if right {
        results.push(eigenvectors(&a, &basis));
    }
    Some(results)
}

/// Makes `a` upper triangular by the shifted QR method, and returns the basis in which it is so.
fn schur(a: &mut Matrix) -> Option<Matrix> {
    let mut basis = Matrix::identity(a.rows, a.rows);
    let mut clear = |a: &mut Matrix, p: usize, q: usize, x, y| {
        Rotation::along(p, q, x, y).change_basis(a, &mut basis);
    };
    for column in 0..a.rows {
        for row in column + 2..a.rows {
            clear(a, column + 1, row, a[(column + 1, column)], a[(row, column)]);
            a[(row, column)] = Complex64::ZERO;
        }
    }
    for last in (1..a.rows).rev() {
        for step in 1.. {
            let split = |&k: &usize| a[(k, k - 1)].norm() <= f64::EPSILON;
            let first = (1..=last).rfind(split).unwrap_or(0);
            if first > 0 {
                a[(first, first - 1)] = Complex64::ZERO;
            }
            if first == last {
                break;
            } else if step > MAX_STEPS_PER_EIGENVALUE {
                return None;
            }
            clear(
                a,
                first,
                first + 1,
                a[(first, first)] - shift(a, last, step),
                a[(first + 1, first)],
            );
            for k in first + 1..last {
                clear(a, k, k + 1, a[(k, k - 1)], a[(k + 1, k - 1)]);
                a[(k + 1, k - 1)] = Complex64::ZERO;
            }
        }
    }
    Some(basis)
}

/// Wilkinson's shift, and now and then another, to break a cycle.
fn shift(a: &Matrix, last: usize, step: usize) -> Complex64 {
    let (corner, below) = (a[(last, last)], a[(last, last - 1)]);
    if step.is_multiple_of(10) {
        return corner + 0.75 * below.norm();
    }
    let gap = (a[(last - 1, last - 1)] - corner) / 2.0;
    let root = (gap * gap + below * a[(last - 1, last)]).sqrt();
    corner + std::cmp::min_by(gap + root, gap - root, |x, y| x.norm().total_cmp(&y.norm()))
}

/// The unit eigenvectors of a matrix that is upper `triangular` in `basis`.
fn eigenvectors(triangular: &Matrix, basis: &Matrix) -> Matrix {
    let size = basis.rows;
    let mut x = Matrix::identity(size, size);
    for k in 0..size {
        for row in (0..k).rev() {
            let known = (row + 1..=k).map(|j| triangular[(row, j)] * x[(j, k)]).sum();
            let gap = triangular[(k, k)] - triangular[(row, row)];
            x[(row, k)] =
                divide(known, if gap.norm() < f64::EPSILON { f64::EPSILON.into() } else { gap });
            let norm = x.column_norm(k, 0..size);
            (0..size).for_each(|j| x[(j, k)] /= norm);
        }
    }
    Matrix::new(size, size, |row, k| (0..=k).map(|j| basis[(row, j)] * x[(j, k)]).sum())
}
