//! Complex transforms of many lines of one length, which are the rows or the columns of a tensor.

use std::sync::Arc;

use num_complex::Complex;
use rustfft::{Fft, FftDirection, FftPlanner};

use super::lanes::{self, LANES, Stockham, Vector};
use super::{Float, zeros};
use crate::{Result, vectorised};

/// A vector for each element of a longer line would not stay in the cache.
const LONGEST_IN_LANES: usize = 2048;
/// rustfft has code of its own for each length up to this.
const SHORT_ROW: usize = 9;
const LONG_ROW: usize = 256;
/// rustfft has passes for these. What is left of a length becomes a longer convolution.
const RUSTFFT_FACTORS: [usize; 5] = [2, 3, 5, 7, 11];

pub enum Lines<T> {
    OneByOne(Arc<dyn Fft<T>>),
    InLanes(Stockham<T>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Rows,
    Columns,
}

/// The most elements in the tables for a length.
pub fn table_elements(length: usize) -> usize {
    let in_lanes = lanes::table_elements(length).filter(|_| length <= LONGEST_IN_LANES);
    let convolved = without_factors(length, &RUSTFFT_FACTORS).saturating_mul(12);
    (length + length / 2).saturating_add(convolved.max(in_lanes.unwrap_or(0)))
}

fn without_factors(mut length: usize, factors: &[usize]) -> usize {
    for &factor in factors {
        while length.is_multiple_of(factor) {
            length /= factor;
        }
    }
    length
}

/// rustfft fills its vectors from one line if that is long or has only twos and threes as factors. A row
/// is then faster as it lies, but columns have to be gathered either way.
fn lanes_lead(length: usize, layout: Layout) -> bool {
    let has_only = |factors: &[usize]| without_factors(length, factors) == 1;
    match layout {
        Layout::Rows if length <= SHORT_ROW => false,
        Layout::Rows => !has_only(if length > LONG_ROW { &RUSTFFT_FACTORS } else { &[2, 3] }),
        Layout::Columns => length <= LONG_ROW || !has_only(&[2, 3]),
    }
}

/// Columns that were a power of two apart would compete for the same places in the cache.
fn stride(height: usize) -> usize {
    height + 4
}

impl<T: Float> Lines<T> {
    /// For `count` lines in all.
    pub fn new(
        planner: &mut FftPlanner<T>,
        (length, count): (usize, usize),
        layout: Layout,
        inverse: bool,
    ) -> Self {
        let suits = 2 * count >= LANES && length <= LONGEST_IN_LANES && lanes_lead(length, layout);
        let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };
        match suits.then(|| Stockham::new(length, inverse)).flatten() {
            Some(stockham) => Self::InLanes(stockham),
            None => Self::OneByOne(planner.plan_fft(length, direction)),
        }
    }

    pub fn length(&self) -> usize {
        match self {
            Self::OneByOne(fft) => fft.len(),
            Self::InLanes(stockham) => stockham.length,
        }
    }

    /// How many lines are best transformed together.
    pub fn together(&self) -> usize {
        if matches!(self, Self::InLanes(_)) { LANES } else { 1 }
    }

    /// The elements to work in, for rows, or for planes of so many `columns`.
    pub fn scratch(&self, columns: Option<usize>) -> usize {
        match (self, columns) {
            (Self::InLanes(stockham), _) => (2 * stockham.length + 1) * LANES,
            (Self::OneByOne(fft), None) => fft.get_immutable_scratch_len(),
            (Self::OneByOne(fft), Some(columns)) => {
                LANES.min(columns) * stride(fft.len()) + fft.get_inplace_scratch_len()
            }
        }
    }

    pub fn transform_rows(
        &self,
        input: &[Complex<T>],
        output: &mut [Complex<T>],
        scratch: &mut [Complex<T>],
    ) {
        match self {
            Self::OneByOne(fft) => fft.process_immutable_with_scratch(input, output, scratch),
            Self::InLanes(stockham) => rows_in_lanes(stockham, input, output, scratch),
        }
    }

    /// Transforms the columns of some planes in place. `rows` has one plane after another.
    pub fn transform_columns(&self, rows: &mut [&mut [Complex<T>]]) -> Result {
        let mut scratch = zeros(self.scratch(Some(rows[0].len())))?;
        match self {
            Self::OneByOne(fft) => columns_one_by_one(&**fft, rows, &mut scratch),
            Self::InLanes(stockham) => columns_in_lanes(stockham, rows, &mut scratch),
        }
        Ok(())
    }
}

/// All but one of the vectors that `scratch` has room for, from the start of a cache line.
fn aligned_vectors<T>(scratch: &mut [Complex<T>]) -> &mut [Vector<T>] {
    let (start, count) = (scratch.as_ptr().align_offset(64), scratch.len() / LANES - 1);
    &mut scratch[start..].as_chunks_mut().0[..count]
}

fn rows_in_lanes<T: Float>(
    stockham: &Stockham<T>,
    input: &[Complex<T>],
    output: &mut [Complex<T>],
    scratch: &mut [Complex<T>],
) {
    let (length, vectors) = (stockham.length, aligned_vectors(scratch));
    for (input, output) in input.chunks(LANES * length).zip(output.chunks_mut(LANES * length)) {
        output.copy_from_slice(input);
        pair_with_lanes(output, &mut vectors[..length], |row, lanes| *lanes = *row);
        pair_with_lanes(output, stockham.run(vectors), |row, lanes| *row = *lanes);
    }
}

/// Visits the elements of some rows with their lanes, in squares of two by two that each take a shuffle.
#[inline(always)]
fn pair_with_lanes<T: Float>(
    rows: &mut [Complex<T>],
    vectors: &mut [Vector<T>],
    visit: impl Fn(&mut Complex<T>, &mut Complex<T>),
) {
    let length = vectors.len();
    let paired = rows.len() / length / 2 * 2;
    for (pair, rows) in (0..LANES / 2).zip(rows.chunks_exact_mut(2 * length)) {
        let (upper, lower) = rows.split_at_mut(length);
        let squares = upper.as_chunks_mut::<2>().0.iter_mut().zip(lower.as_chunks_mut::<2>().0);
        for ((upper, lower), [left, right]) in squares.zip(vectors.as_chunks_mut().0) {
            let [left, right] = [left, right].map(|it| &mut it.as_chunks_mut::<2>().0[pair]);
            visit(&mut upper[0], &mut left[0]);
            visit(&mut lower[0], &mut left[1]);
            visit(&mut upper[1], &mut right[0]);
            visit(&mut lower[1], &mut right[1]);
        }
    }
    for (lane, row) in (0..LANES).zip(rows.chunks_exact_mut(length)) {
        let first = if lane < paired { length / 2 * 2 } else { 0 };
        (first..length).for_each(|at| visit(&mut row[at], &mut vectors[at][lane]));
    }
}

fn columns_in_lanes<T: Float>(
    stockham: &Stockham<T>,
    rows: &mut [&mut [Complex<T>]],
    scratch: &mut [Complex<T>],
) {
    let (height, width, vectors) = (stockham.length, rows[0].len(), aligned_vectors(scratch));
    let columns = rows.len() / height * width;
    let place =
        |column: usize| (column / width * height..(column / width + 1) * height, column % width);
    for first in (0..columns).step_by(LANES) {
        let (plane, start) = place(first);
        if start + LANES <= width {
            for (vector, row) in vectors.iter_mut().zip(&rows[plane.clone()]) {
                vector.copy_from_slice(&row[start..][..LANES]);
            }
            for (vector, row) in stockham.run(vectors).iter().zip(&mut rows[plane]) {
                row[start..][..LANES].copy_from_slice(vector);
            }
            continue;
        }
        // These lanes are in several planes, or run past the last.
        let lanes = || (0..LANES).zip((first..columns).map(place));
        for (lane, (plane, column)) in lanes() {
            vectors
                .iter_mut()
                .zip(&rows[plane])
                .for_each(|(vector, row)| vector[lane] = row[column]);
        }
        let results = stockham.run(vectors);
        for (lane, (plane, column)) in lanes() {
            results
                .iter()
                .zip(&mut rows[plane])
                .for_each(|(vector, row)| row[column] = vector[lane]);
        }
    }
}

fn columns_one_by_one<T: Float>(
    fft: &dyn Fft<T>,
    rows: &mut [&mut [Complex<T>]],
    memory: &mut [Complex<T>],
) {
    let (height, width) = (fft.len(), rows[0].len());
    let stride = stride(height);
    let (lines, scratch) = memory.split_at_mut(LANES.min(width) * stride);
    for plane in rows.chunks_exact_mut(height) {
        for start in (0..width).step_by(LANES) {
            let count = LANES.min(width - start);
            let lines = &mut lines[..count * stride];
            pair_up(plane, start, lines, stride, |value, turned| *turned = *value);
            for line in lines.chunks_exact_mut(stride) {
                fft.process_with_scratch(&mut line[..height], scratch);
            }
            pair_up(plane, start, lines, stride, |value, turned| *value = *turned);
        }
    }
}

/// Visits each element of the columns from `start` on, with its place in `lines`. Going in squares
/// lets the moves become a few shuffles of vectors.
fn pair_up<T>(
    plane: &mut [&mut [T]],
    start: usize,
    lines: &mut [T],
    stride: usize,
    visit: impl Fn(&mut T, &mut T),
) {
    const SIDE: usize = 4;
    let (height, count) = (plane.len(), lines.len() / stride);
    let (bands, whole) = (plane.as_chunks_mut::<SIDE>().0, count - count % SIDE);
    vectorised(
        #[inline(always)]
        || {
            for (band, rows) in bands.iter_mut().enumerate() {
                for (square, lines) in lines.chunks_exact_mut(SIDE * stride).enumerate() {
                    let mut rows =
                        rows.each_mut().map(|row| &mut row[start + square * SIDE..][..SIDE]);
                    for (column, line) in lines.chunks_exact_mut(stride).take(SIDE).enumerate() {
                        let line = &mut line[band * SIDE..][..SIDE];
                        (0..SIDE).for_each(|row| visit(&mut rows[row][column], &mut line[row]));
                    }
                }
            }
        },
    );
    for (at, row) in plane.iter_mut().enumerate() {
        let first = if at < height - height % SIDE { whole } else { 0 };
        (first..count).for_each(|own| visit(&mut row[start + own], &mut lines[own * stride + at]));
    }
}
