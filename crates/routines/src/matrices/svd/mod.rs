//! Singular values, by way of a real bidiagonal matrix. faer's own are out of order, or their
//! vectors are off, for too many matrices of low rank or with many scales.

mod bidiagonal;
mod bisection;
mod divide;
mod reduction;
mod secular;

use bytemuck::cast_slice_mut;
use faer::dyn_stack::MemStack;
use faer::reborrow::ReborrowMut;
use faer::{Mat, MatMut};

use self::bidiagonal::Bidiagonal;
use self::reduction::{Reduced, reduce};
use super::number::{Number, elements_mut};
use super::qr;
use super::{Outcome, Workspace, matrix, normalise, store, store_adjoint};
use crate::{Threads, vectorised};

/// Whether it saves work to start with a QR factorisation.
pub fn is_tall(rows: usize, columns: usize) -> bool {
    3 * rows >= 5 * columns
}

/// The workspace holds the matrix, or its adjoint if that has more rows.
pub fn svd<T: Number>(
    work: &mut Workspace<T>,
    is_adjoint: bool,
    outputs: &mut [&mut [u8]],
    threads: &dyn Threads,
) -> Outcome {
    let Workspace { a, u, v, scratch, .. } = work;
    let (scale, size, has_vectors) = (normalise(a)?, a.ncols(), u.nrows() > 0);
    u.diagonal_mut().fill(T::of(1.0));
    let values = if is_tall(a.nrows(), size) {
        let (mut scales, mut r) = (vec![T::zeroed(); size], matrix([size, size])?);
        qr::factor(a.as_mut(), &mut scales, threads, MemStack::new(scratch));
        r.copy_from_triangular_upper(a.get(..size, ..));
        let corner = u.get_mut(..v.nrows(), ..v.nrows());
        let values = decompose(&mut r, corner, v.as_mut(), threads)?;
        if has_vectors {
            qr::apply(a.as_ref(), &scales, u.as_mut(), threads);
        }
        values
    } else {
        decompose(a, u.as_mut(), v.as_mut(), threads)?
    };
    for (to, value) in cast_slice_mut(outputs[0]).iter_mut().zip(values) {
        *to = T::Part::of(value * scale);
    }
    if has_vectors {
        let (u, v) = if is_adjoint { (v, u) } else { (u, v) };
        store(u.as_ref(), cast_slice_mut(outputs[1]));
        store_adjoint(v.as_ref(), cast_slice_mut(outputs[2]));
    }
    Ok(())
}

/// Returns the descending values. `u` starts as the identity, and like `v` is empty if not wanted.
fn decompose<T: Number>(
    a: &mut Mat<T>,
    mut u: MatMut<'_, T>,
    mut v: MatMut<'_, T>,
    threads: &dyn Threads,
) -> Outcome<Vec<f64>> {
    let (size, wanted) = (a.ncols(), v.nrows());
    let mut of_rows = matrix([wanted, size])?;
    let Reduced { mut diagonal, mut above, scales } = vectorised(
        #[inline(always)]
        || reduce(a.as_mut(), of_rows.as_mut()),
    );
    if wanted == 0 {
        bisection::values(&mut diagonal, &above, T::EPSILON, threads);
        diagonal.reverse();
        return Ok(diagonal);
    }
    let [mut left, mut right] = [matrix::<T::Part>([size; 2])?, matrix([size; 2])?];
    let whole = Bidiagonal { d: &mut diagonal, e: &mut above, u: left.as_mut(), v: right.as_mut() };
    divide::solve(whole)?;

    let mut order: Vec<_> = (0..size).collect();
    order.sort_by(|&x, &y| diagonal[y].total_cmp(&diagonal[x]));
    for (mut to, from) in [(u.rb_mut(), left), (v.rb_mut(), right)] {
        for (at, &source) in order.iter().enumerate() {
            let column = elements_mut(to.rb_mut().col_mut(at)).iter_mut();
            column.zip(from.col_as_slice(source)).for_each(|(to, x)| *to = T::narrow(x.widen()));
        }
    }
    qr::apply(a.as_ref(), &scales[0], u, threads);
    qr::apply(of_rows.get(1.., ..size - 1), &scales[1], v.get_mut(1.., ..), threads);
    Ok(order.into_iter().map(|at| diagonal[at]).collect())
}
