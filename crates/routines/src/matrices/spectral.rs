//! Hermitian eigenproblems and singular values.

use bytemuck::cast_slice_mut;
use faer::dyn_stack::{MemStack, StackReq};
use faer::linalg::evd::{self, ComputeEigenvectors, SelfAdjointEvdParams};
use faer::linalg::svd::{ComputeSvdVectors, SvdParams};
use faer::{Mat, MatMut, Par, Spec};

use super::number::Number;
use super::{Workspace, qr, store, store_adjoint, tridiagonal};
use crate::Threads;

/// Divide and conquer beats the QR method down to this size, which is well below faer's default.
const SMALLEST_DIVIDED: usize = 32;

fn eigh_options<T: Number>() -> Spec<SelfAdjointEvdParams, T> {
    let mut options = Spec::<SelfAdjointEvdParams, T>::default();
    options.recursion_threshold = SMALLEST_DIVIDED;
    options
}

fn svd_options<T: Number>() -> Spec<SvdParams, T> {
    let mut options = Spec::<SvdParams, T>::default();
    options.recursion_threshold = SMALLEST_DIVIDED;
    options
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
    evd::self_adjoint_evd_scratch::<T>(size, wanted, Par::Seq, eigh_options())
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
    evd::tridiagonal_self_adjoint_evd(
        reduced.get(..size, ..size).diagonal(),
        reflectors.diagonal(),
        values.col_mut(0).as_diagonal_mut(),
        if_wanted(u, vectors),
        Par::Seq,
        stack,
        eigh_options(),
    )
    .ok()?;
    if vectors {
        qr::apply(reflectors, &scales, u.get_mut(1.., ..), threads);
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
    faer::linalg::svd::svd_scratch::<T>(rows, columns, wanted, wanted, Par::Seq, svd_options())
}

pub fn svd<T: Number>(
    work: &mut Workspace<T>,
    vectors: bool,
    outputs: &mut [&mut [u8]],
) -> Option<()> {
    let Workspace { a, u, v, values, scratch } = work;
    let (scale, stack) = (normalise(a)?, MemStack::new(scratch));
    let diagonal = values.col_mut(0).as_diagonal_mut();
    let (left, right) = (if_wanted(u, vectors), if_wanted(v, vectors));
    faer::linalg::svd::svd(a.as_ref(), diagonal, left, right, Par::Seq, stack, svd_options())
        .ok()?;
    store_real_values(values, scale, outputs[0]);
    if vectors {
        store(u.as_ref(), cast_slice_mut(outputs[1]));
        store_adjoint(v.as_ref(), cast_slice_mut(outputs[2]));
    }
    Some(())
}
