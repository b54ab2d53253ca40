//! Moves matrices between the operands' row-major order and the column-major one that faer works in.

use faer::reborrow::ReborrowMut;
use faer::{MatMut, MatRef};

use super::number::{Number, elements, elements_mut};
use crate::vectorised;

/// The rows that a transposition takes at a time.
const TILE: usize = 16;
/// Rows of this many elements in all stay in the first-level cache while each column is taken from them.
const BAND: usize = 2048;

/// Returns through a function for one width, if the rows are so short that shuffles can turn them.
macro_rules! if_narrow {
    ($width:expr, $function:ident $arguments:tt) => {
        if_narrow!($width, $function $arguments, 1 2 3 4 5 6 7 8)
    };
    ($width:expr, $function:ident $arguments:tt, $($narrow:literal)*) => {
        match $width {
            $($narrow => return vectorised(#[inline(always)] || $function::<T, $narrow> $arguments),)*
            _ => {}
        }
    };
}

#[inline(always)]
fn load_narrow<T: Number, const WIDTH: usize>(mut to: MatMut<'_, T>, from: &[T]) {
    let height = BAND / WIDTH;
    for (first, band) in (0..to.nrows()).step_by(height).zip(from.chunks(height * WIDTH)) {
        for at in 0..WIDTH {
            let column = &mut elements_mut(to.rb_mut().col_mut(at))[first..][..band.len() / WIDTH];
            let (rows, last) = band[at..].as_chunks::<WIDTH>();
            column.iter_mut().zip(rows).for_each(|(to, row)| *to = row[0]);
            if let Some(&last) = last.first() {
                column[rows.len()] = last;
            }
        }
    }
}

#[inline(always)]
fn store_narrow<T: Number, const WIDTH: usize>(from: MatRef<'_, T>, to: &mut [T]) {
    let rows = to.as_chunks_mut::<WIDTH>().0;
    let mut columns: [&[T]; WIDTH] = [&[]; WIDTH];
    for (at, column) in columns.iter_mut().enumerate() {
        *column = &elements(from.col(at))[..rows.len()];
    }
    for at in 0..rows.len() {
        for (to, column) in rows[at].iter_mut().zip(&columns) {
            *to = column[at];
        }
    }
}

pub fn load<T: Number>(mut to: MatMut<'_, T>, from: &[T]) {
    let width = to.ncols();
    if_narrow!(width, load_narrow(to, from));
    let height = TILE.max(BAND / width.max(1));
    for first in (0..to.nrows()).step_by(height) {
        for at in 0..width {
            let column = elements_mut(to.rb_mut().col_mut(at))[first..].iter_mut().take(height);
            column
                .zip(from[first * width..].chunks_exact(width))
                .for_each(|(to, row)| *to = row[at]);
        }
    }
}

pub fn store<T: Number>(from: MatRef<'_, T>, to: &mut [T]) {
    let width = from.ncols();
    if_narrow!(width, store_narrow(from, to));
    if width < TILE && width < from.nrows() {
        for (at, column) in from.col_iter().enumerate() {
            let rows = to.chunks_exact_mut(width);
            rows.zip(elements(column)).for_each(|(row, &element)| row[at] = element);
        }
        return;
    }
    for first in (0..width).step_by(TILE) {
        let columns: [&[T]; TILE] =
            std::array::from_fn(|at| elements(from.col((first + at).min(width - 1))));
        for (at, row) in to.chunks_exact_mut(width).enumerate() {
            row[first..].iter_mut().zip(columns).for_each(|(to, column)| *to = column[at]);
        }
    }
}

pub fn store_adjoint<T: Number>(from: MatRef<'_, T>, to: &mut [T]) {
    for (row, column) in to.chunks_exact_mut(from.nrows()).zip(from.col_iter()) {
        row.iter_mut().zip(elements(column)).for_each(|(to, from)| *to = from.conjugate());
    }
}
