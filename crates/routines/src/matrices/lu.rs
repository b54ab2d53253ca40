//! LU factorisation with row pivoting, by halves. Unlike faer's, it carries on past a zero pivot,
//! so that a singular matrix has a determinant of zero.

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_unit_lower_triangular_in_place;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, MatMut, Par};

use super::number::{Number, divide_all, elements_mut, subtract_multiple};
use super::strips::{for_each, strips};
use crate::{Threads, vectorised};

/// The widest panel that is eliminated a column at a time.
const PANEL: usize = 16;

pub fn factor<T: Number>(a: MatMut<'_, T>, pivots: &mut [u32], threads: &dyn Threads) {
    if pivots.len() <= PANEL {
        return vectorised(
            #[inline(always)]
            || eliminate(a, pivots),
        );
    }
    let half = (pivots.len() / 2).next_multiple_of(PANEL);
    let (early, late) = pivots.split_at_mut(half);
    let (mut left, mut right) = a.split_at_col_mut(half);
    factor(left.rb_mut(), early, threads);
    let (diagonal, below) = left.rb().split_at_row(half);
    for_each(threads, strips(right.rb_mut(), left.nrows() * half), |(_, mut strip)| {
        swap_rows(strip.rb_mut(), early);
        let (mut above, rest) = strip.split_at_row_mut(half);
        solve_unit_lower_triangular_in_place(diagonal, above.rb_mut(), Par::Seq);
        matmul(rest, Accum::Add, below, above.rb(), T::of(-1.0), Par::Seq);
    });
    factor(right.get_mut(half.., ..), late, threads);
    swap_rows(left.get_mut(half.., ..), late);
    late.iter_mut().for_each(|pivot| *pivot += half as u32);
}

#[inline(always)]
fn eliminate<T: Number>(mut a: MatMut<'_, T>, pivots: &mut [u32]) {
    for (step, pivot) in pivots.iter_mut().enumerate() {
        let (mut best, mut largest) = (step, 0.0);
        for (row, element) in elements_mut(a.rb_mut().col_mut(step)).iter().enumerate().skip(step) {
            if element.widen().l1_norm() > largest {
                (best, largest) = (row, element.widen().l1_norm());
            }
        }
        *pivot = best as u32;
        a.rb_mut().col_iter_mut().for_each(|column| elements_mut(column).swap(step, best));

        let (done, rest) = a.rb_mut().split_at_col_mut(step + 1);
        let (head, multipliers) = elements_mut(done.col_mut(step)).split_at_mut(step + 1);
        if head[step] != T::zeroed() {
            divide_all(multipliers, head[step].widen());
        }
        for column in rest.col_iter_mut() {
            let (head, tail) = elements_mut(column).split_at_mut(step + 1);
            subtract_multiple(tail, head[step], multipliers);
        }
    }
}

fn swap_rows<T>(a: MatMut<'_, T>, pivots: &[u32]) {
    a.col_iter_mut().for_each(|column| swap_all(elements_mut(column), pivots));
}

fn swap_all<T>(column: &mut [T], pivots: &[u32]) {
    pivots.iter().enumerate().for_each(|(row, &pivot)| column.swap(row, pivot as usize));
}

pub fn permutation(pivots: &[u32], rows: &mut [u32]) {
    rows.iter_mut().zip(0..).for_each(|(row, position)| *row = position);
    swap_all(rows, pivots);
}
