//! Hermitian eigenproblems and singular values.

use bytemuck::cast_slice_mut;
use faer::dyn_stack::{MemStack, StackReq};
use faer::linalg::evd::{self, ComputeEigenvectors, SelfAdjointEvdParams};
use faer::linalg::svd::{ComputeSvdVectors, SvdParams};
use faer::traits::math_utils::{eps, from_real};
use faer::{Col, Mat, MatMut, MatRef, Par, Spec};

use super::number::Number;
use super::{Workspace, qr, store, store_adjoint, tridiagonal};
use crate::Threads;

/// Divide and conquer beats the QR method down to this size, which is well below faer's default.
const SMALLEST_DIVIDED: usize = 32;

/// The sizes from which each try divides. On some matrices of low rank or with many scales, faer's
/// divide and conquer gives NaNs or wrong vectors, so its results are checked.
const TRIES: [usize; 2] = [SMALLEST_DIVIDED, usize::MAX];

fn eigh_options<T: Number>(divided: usize) -> Spec<SelfAdjointEvdParams, T> {
    let mut options = Spec::<SelfAdjointEvdParams, T>::default();
    options.recursion_threshold = divided;
    options
}

fn svd_options<T: Number>(divided: usize) -> Spec<SvdParams, T> {
    let mut options = Spec::<SvdParams, T>::default();
    options.recursion_threshold = divided;
    options
}

/// Whether, on one irregular vector, `u` and `v` are orthonormal and `A v = u diag(values)`.
fn is_sound<T: Number>(
    times_a: impl Fn(&Col<T>) -> Col<T>,
    [u, v]: [MatRef<'_, T>; 2],
    values: &Mat<T>,
) -> bool {
    let values = values.col_as_slice(0);
    let probe = Col::from_fn(values.len(), |at| T::of(((at * at + 1) as f64).sin()));
    let scaled = Col::from_fn(values.len(), |at| probe[at] * values[at]);
    let [u, v] = [u, v].map(|vectors| vectors.subcols(0, values.len()));
    let length = |x: &Col<T>| x.iter().map(|x| x.widen().norm_sqr()).sum::<f64>().sqrt();
    let unit = from_real::<T>(&eps()).widen().re;
    let allowed = 16.0 * unit * (u.nrows().max(v.nrows()) as f64).sqrt() * length(&probe);
    let largest = values.iter().map(|value| value.widen().norm()).fold(0.0, f64::max);
    let (left, right) = (u * &probe, v * &probe);
    length(&(times_a(&right) - u * &scaled)) <= allowed * largest
        && length(&(u.adjoint() * left - &probe)) <= allowed
        && length(&(v.adjoint() * right - &probe)) <= allowed
}

/// Brings the elements near one by a power of two, which it returns, if they are all finite.
pub fn normalise<T: Number>(a: &mut Mat<T>) -> Option<f64> {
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

pub fn if_wanted<T>(matrix: &mut Mat<T>, wanted: bool) -> Option<MatMut<'_, T>> {
    wanted.then(|| matrix.as_mut())
}

pub fn eigh_scratch<T: Number>(size: usize, vectors: bool) -> StackReq {
    let wanted = if vectors { ComputeEigenvectors::Yes } else { ComputeEigenvectors::No };
    let needs =
        |divided| evd::self_adjoint_evd_scratch::<T>(size, wanted, Par::Seq, eigh_options(divided));
    StackReq::any_of(&TRIES.map(needs))
}

pub fn eigh<T: Number>(
    work: &mut Workspace<T>,
    [lower, vectors]: [bool; 2],
    outputs: &mut [&mut [u8]],
    threads: &dyn Threads,
) -> Option<()> {
    keep_triangle(&mut work.a, lower);
    let Workspace { a, u, v: reduced, values, scratch } = work;
    let (size, scale, stack) = (a.nrows(), normalise(a)?, MemStack::new(scratch));
    reduced.get_mut(..size, ..size).copy_from(&*a);
    for column in 0..size {
        let rows = column - column % tridiagonal::BLOCK..column;
        rows.for_each(|row| reduced[(row, column)] = a[(column, row)].conjugate());
    }
    let mut scales = vec![T::zeroed(); size - 1];
    tridiagonal::reduce(reduced, &mut scales, threads);

    let reflectors = reduced.get(1..size, ..size - 1);
    let times_a =
        |x: &Col<T>| &*a * x + a.adjoint() * x - Col::from_fn(size, |at| a[(at, at)] * x[at]);
    TRIES.into_iter().find(|&divided| {
        let outcome = evd::tridiagonal_self_adjoint_evd(
            reduced.get(..size, ..size).diagonal(),
            reflectors.diagonal(),
            values.col_mut(0).as_diagonal_mut(),
            if_wanted(u, vectors),
            Par::Seq,
            stack,
            eigh_options(divided),
        );
        outcome.is_ok()
            && (!vectors || {
                qr::apply(reflectors, &scales, u.get_mut(1.., ..), threads);
                size < divided || is_sound(times_a, [u.as_ref(); 2], values)
            })
    })?;
    if vectors {
        store(u.as_ref(), cast_slice_mut(outputs[0]));
    }
    store_real_values(values, scale, outputs[usize::from(vectors)]);
    Some(())
}

/// Leaves the lower triangle of the Hermitian matrix that one triangle stands for, with zeros above.
fn keep_triangle<T: Number>(a: &mut Mat<T>, lower: bool) {
    for column in 0..a.ncols() {
        if !lower {
            (0..column).for_each(|row| a[(column, row)] = a[(row, column)].conjugate());
        }
        let elements = a.col_as_slice_mut(column);
        elements[..column].fill(T::zeroed());
        elements[column] = T::of(elements[column].widen().re);
    }
}

pub fn svd_scratch<T: Number>([rows, columns]: [usize; 2], vectors: bool, full: bool) -> StackReq {
    let wanted = match (vectors, full) {
        (false, _) => ComputeSvdVectors::No,
        (true, false) => ComputeSvdVectors::Thin,
        (true, true) => ComputeSvdVectors::Full,
    };
    let needs = |divided| {
        faer::linalg::svd::svd_scratch::<T>(
            rows,
            columns,
            wanted,
            wanted,
            Par::Seq,
            svd_options(divided),
        )
    };
    StackReq::any_of(&TRIES.map(needs))
}

pub fn svd<T: Number>(
    work: &mut Workspace<T>,
    vectors: bool,
    outputs: &mut [&mut [u8]],
) -> Option<()> {
    let Workspace { a, u, v, values, scratch } = work;
    let (scale, stack) = (normalise(a)?, MemStack::new(scratch));
    // Values alone cannot be checked, and the QR method finds them quickly.
    TRIES.into_iter().skip(usize::from(!vectors)).find(|&divided| {
        let (diagonal, options) = (values.col_mut(0).as_diagonal_mut(), svd_options(divided));
        let (left, right) = (if_wanted(u, vectors), if_wanted(v, vectors));
        faer::linalg::svd::svd(a.as_ref(), diagonal, left, right, Par::Seq, stack, options).is_ok()
            && (values.nrows() < divided || is_sound(|x| &*a * x, [u.as_ref(), v.as_ref()], values))
    })?;
    store_real_values(values, scale, outputs[0]);
    if vectors {
        store(u.as_ref(), cast_slice_mut(outputs[1]));
        store_adjoint(v.as_ref(), cast_slice_mut(outputs[2]));
    }
    Some(())
}
