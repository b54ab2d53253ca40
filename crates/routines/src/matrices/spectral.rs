//! Eigenvalues and singular values.

use bytemuck::cast_slice_mut;
use faer::dyn_stack::{MemStack, StackReq};
use faer::linalg::evd::{self, ComputeEigenvectors};
use faer::linalg::svd::ComputeSvdVectors;
use faer::traits::RealField;
use faer::{Mat, MatMut, Par};
use num_complex::{Complex, Complex64};

use super::number::Number;
use super::{Workspace, store, store_adjoint};

/// Brings the elements near one by a power of two, which it returns, if they are all finite.
fn normalise<T: Number>(a: &mut Mat<T>) -> Option<f64> {
    let mut largest = f64::MIN_POSITIVE;
    for element in
        (0..a.ncols()).flat_map(|column| a.col_as_slice(column)).map(|element| element.widen())
    {
        element.is_finite().then_some(())?;
        largest = largest.max(element.re.abs()).max(element.im.abs());
    }
    let scale =
        f64::from_bits(largest.to_bits() & f64::INFINITY.to_bits()).min(1.0 / f64::MIN_POSITIVE);
    let reciprocal = scale.recip();
    for column in 0..a.ncols() {
        a.col_as_slice_mut(column)
            .iter_mut()
            .for_each(|element| *element = T::narrow(element.widen() * reciprocal));
    }
    Some(scale)
}

fn store_real_values<T: Number>(values: &Mat<T>, scale: f64, output: &mut [u8]) {
    for (to, value) in cast_slice_mut::<u8, T::Part>(output).iter_mut().zip(values.col_as_slice(0))
    {
        *to = Number::narrow(value.widen() * scale);
    }
}

fn if_wanted<T>(matrix: &mut Mat<T>, wanted: bool) -> Option<MatMut<'_, T>> {
    wanted.then(|| matrix.as_mut())
}

pub fn eigh_scratch<T: Number>(size: usize, par: Par) -> StackReq {
    evd::self_adjoint_evd_scratch::<T>(size, ComputeEigenvectors::Yes, par, Default::default())
}

pub fn eigh<T: Number>(
    work: &mut Workspace<T>,
    lower: bool,
    outputs: &mut [&mut [u8]],
) -> Option<()> {
    work.keep_triangle(lower);
    let Workspace { a, u, values, scratch, par, .. } = work;
    let (scale, stack) = (normalise(a)?, MemStack::new(scratch));
    let diagonal = values.col_mut(0).as_diagonal_mut();
    evd::self_adjoint_evd(a.as_ref(), diagonal, Some(u.as_mut()), *par, stack, Default::default())
        .ok()?;
    store(u.as_ref(), cast_slice_mut(outputs[0]));
    store_real_values(values, scale, outputs[1]);
    Some(())
}

pub fn svd_scratch<T: Number>(
    [rows, columns]: [usize; 2],
    vectors: bool,
    full: bool,
    par: Par,
) -> StackReq {
    let wanted = match (vectors, full) {
        (false, _) => ComputeSvdVectors::No,
        (true, false) => ComputeSvdVectors::Thin,
        (true, true) => ComputeSvdVectors::Full,
    };
    faer::linalg::svd::svd_scratch::<T>(rows, columns, wanted, wanted, par, Default::default())
}

pub fn svd<T: Number>(
    work: &mut Workspace<T>,
    vectors: bool,
    outputs: &mut [&mut [u8]],
) -> Option<()> {
    let Workspace { a, u, v, values, scratch, par } = work;
    let (scale, stack) = (normalise(a)?, MemStack::new(scratch));
    let diagonal = values.col_mut(0).as_diagonal_mut();
    let (left, right) = (if_wanted(u, vectors), if_wanted(v, vectors));
    faer::linalg::svd::svd(a.as_ref(), diagonal, left, right, *par, stack, Default::default())
        .ok()?;
    store_real_values(values, scale, outputs[0]);
    if vectors {
        store(u.as_ref(), cast_slice_mut(outputs[1]));
        store_adjoint(v.as_ref(), cast_slice_mut(outputs[2]));
    }
    Some(())
}

pub fn eig_scratch<T: Number>(size: usize, wanted: [bool; 2], par: Par) -> StackReq {
    let [left, right] = wanted
        .map(|wanted| if wanted { ComputeEigenvectors::Yes } else { ComputeEigenvectors::No });
    evd::evd_scratch::<T>(size, left, right, par, Default::default())
}

pub fn eig_real<T: Number + RealField>(
    work: &mut Workspace<T>,
    [left, right]: [bool; 2],
    outputs: &mut [&mut [u8]],
) -> Option<()> {
    let Workspace { a, u, v, values, scratch, par } = work;
    let (scale, stack) = (normalise(a)?, MemStack::new(scratch));
    let (real, imaginary) = values.as_mut().two_cols_mut(0, 1);
    let (real, imaginary) = (real.as_diagonal_mut(), imaginary.as_diagonal_mut());
    let (left, right) = (if_wanted(u, left), if_wanted(v, right));
    evd::evd_real(a.as_ref(), real, imaginary, left, right, *par, stack, Default::default())
        .ok()?;

    // A conjugate pair's first vector has its real and imaginary parts in the pair's two columns.
    let mut places = Vec::with_capacity(a.nrows());
    while places.len() < a.nrows() {
        let at = places.len();
        let signs: &[f64] = if values[(at, 1)] == T::zeroed() { &[0.0] } else { &[1.0, -1.0] };
        places.extend(signs.iter().map(|&sign| (at, at + signs.len() - 1, sign)));
    }
    let join = |real: T, imaginary: T, sign: f64| {
        Complex64::new(real.widen().re, sign * imaginary.widen().re + 0.0)
    };
    let value = |at: usize| {
        join(values[(places[at].0, 0)], values[(places[at].0, 1)], places[at].2) * scale
    };
    let vector = |of: &Mat<T>, row, at: usize| {
        join(of[(row, places[at].0)], of[(row, places[at].1)], places[at].2)
    };
    store_eigenpairs::<T, T>(value, [u, v], vector, outputs);
    Some(())
}

pub fn eig_complex<T: Number + RealField>(
    work: &mut Workspace<Complex<T>>,
    [left, right]: [bool; 2],
    outputs: &mut [&mut [u8]],
) -> Option<()>
where
    Complex<T>: Number,
{
    let Workspace { a, u, v, values, scratch, par } = work;
    let (scale, stack) = (normalise(a)?, MemStack::new(scratch));
    let diagonal = values.col_mut(0).as_diagonal_mut();
    let (left, right) = (if_wanted(u, left), if_wanted(v, right));
    evd::evd_cplx(a.as_ref(), diagonal, left, right, *par, stack, Default::default()).ok()?;
    let value = |at| values[(at, 0)].widen() * scale;
    store_eigenpairs::<_, T>(value, [u, v], |of, row, at| of[(row, at)].widen(), outputs);
    Some(())
}

/// Writes the values, and the vectors with a length of one and their largest element real.
fn store_eigenpairs<T, Part: Number>(
    value: impl Fn(usize) -> Complex64,
    vectors: [&Mat<T>; 2],
    element: impl Fn(&Mat<T>, usize, usize) -> Complex64,
    outputs: &mut [&mut [u8]],
) {
    let narrow = |z: Complex64| Complex::new(Part::of(z.re), Part::of(z.im));
    cast_slice_mut(outputs[0]).iter_mut().enumerate().for_each(|(at, to)| *to = narrow(value(at)));
    for (vectors, output) in vectors.into_iter().filter(|of| of.nrows() > 0).zip(&mut outputs[1..])
    {
        let (size, output) = (vectors.nrows(), cast_slice_mut(output));
        for at in 0..size {
            let column = (0..size).map(|row| element(vectors, row, at));
            let larger = |best: Complex64, z: Complex64| {
                if z.norm_sqr() > best.norm_sqr() { z } else { best }
            };
            let largest = column.clone().fold(Complex64::ZERO, larger);
            let length = column.clone().map(|z| z.norm_sqr()).sum::<f64>().sqrt();
            let turn = largest.conj() / largest.norm() * largest.re.signum();
            for (row, z) in column.enumerate() {
                let turned = if z == largest { (z * turn).re.into() } else { z * turn };
                output[row * size + at] = narrow(turned / length);
            }
        }
    }
}
