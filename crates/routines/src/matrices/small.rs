//! Factors and solves with small real matrices, a whole row at a time.
//!
//! Rows are padded to one of a few fixed widths and live on the stack, so each step is a few vector
//! instructions and a call allocates nothing. What is in the padding, or in the triangle that an op
//! ignores, stays in its own lanes. Nothing is blocked, which larger matrices need.

use std::ops::Div;

use bytemuck::{cast_slice, cast_slice_mut};

use super::number::Number;
use super::{Op, Problem, lu};
use crate::{Result, Threads, items_per_task, share, vectorised};

/// The most rows for a solve or a Cholesky factor, and for LU, whose blocked form starts slower.
const LARGEST: usize = 32;
const LARGEST_LU: usize = 64;
/// With more right-hand sides than this, a solve gains from sharing them between threads.
const MOST_SIDES: usize = 256;

trait Real: Number + PartialOrd + Div<Output = Self> {
    const LEAST_NORMAL: Self;

    fn root(self) -> Self;

    fn magnitude(self) -> Self;
}

macro_rules! reals {
    ($($real:ty),*) => {$(
        impl Real for $real {
            const LEAST_NORMAL: Self = <$real>::MIN_POSITIVE;

            #[inline(always)]
            fn root(self) -> Self {
                self.sqrt()
            }

            #[inline(always)]
            fn magnitude(self) -> Self {
                self.abs()
            }
        }
    )*};
}

reals!(f32, f64);

/// Gives `None`, and does nothing, unless the problem is of this kind.
pub fn run(
    problem: Problem,
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
    threads: &dyn Threads,
) -> Option<Result> {
    let Problem { op, batch, rows, columns, complex, double_precision } = problem;
    let suits = match op {
        Op::Lu => rows <= LARGEST_LU,
        _ if rows > LARGEST => false,
        Op::Cholesky => true,
        Op::TriangularSolve { .. } => inputs[1].len() * rows <= inputs[0].len() * MOST_SIDES,
        _ => false,
    };
    if !suits || complex || rows != columns {
        return None;
    }
    let run_part = if double_precision { run_part::<f64> } else { run_part::<f32> };
    let inputs = [inputs[0], inputs[inputs.len() - 1]];
    if batch == 1 {
        run_part(op, [1, rows], inputs, outputs);
        return Some(Ok(()));
    }
    let items = items_per_task(threads, batch, 20 * rows + outputs[0].len() / batch * rows / 16);
    let mut outputs: Vec<_> =
        outputs.iter_mut().map(|all| all.chunks_mut(all.len() / batch * items)).collect();
    let [first, second] = inputs.map(|all| all.chunks(all.len() / batch * items));
    let tasks = (0..batch).step_by(items).zip(first.zip(second)).map(|(start, inputs)| {
        let parts: Vec<_> = outputs.iter_mut().filter_map(Iterator::next).collect();
        (items.min(batch - start), inputs, parts)
    });
    Some(share(threads, tasks, |(count, inputs, mut outputs)| {
        run_part(op, [count, rows], inputs.into(), &mut outputs);
        Ok(())
    }))
}

/// Calls a function whose second generic argument is the least of these widths that holds `$size`.
macro_rules! with_width {
    ($size:expr, [$($width:literal),*], $widest:literal, $function:ident $arguments:tt) => {
        match $size {
            $(size if size <= $width => {
                vectorised(#[inline(always)] || $function::<T, $width> $arguments)
            })*
            _ => vectorised(#[inline(always)] || $function::<T, $widest> $arguments),
        }
    };
}

fn run_part<T: Real>(
    op: Op,
    [count, size]: [usize; 2],
    inputs: [&[u8]; 2],
    outputs: &mut [&mut [u8]],
) {
    let ([a, second], (first, others)) =
        (inputs.map(cast_slice::<u8, T>), outputs.split_first_mut().expect("there is a result"));
    let (results, each) = (cast_slice_mut::<u8, T>(first), second.len() / count);
    for item in 0..count {
        let (a, result) =
            (&a[item * size * size..][..size * size], &mut results[item * each..][..each]);
        match op {
            Op::Cholesky => with_width!(size, [4, 8, 16], 32, cholesky(a, size, result)),
            Op::TriangularSolve { left, lower, unit_diagonal, transpose, .. } => {
                // X A = B is the transpose of A' X' = B'.
                let (turned, sides) = (transpose == left, each / size);
                let system = System {
                    a,
                    size,
                    sides,
                    a_strides: if turned { [1, size] } else { [size, 1] },
                    left,
                    lower: lower != turned,
                    unit_diagonal,
                };
                let b = &second[item * each..][..each];
                with_width!(sides, [1, 4, 8], 16, solve(&system, b, result));
            }
            _ => {
                let [pivots, permutation] = others else { unreachable!("the graph was checked") };
                let [pivots, permutation] = [pivots, permutation]
                    .map(|all| &mut cast_slice_mut::<u8, u32>(all)[item * size..][..size]);
                with_width!(size, [4, 8, 16, 32, 48], 64, eliminate(a, pivots, result));
                lu::permutation(pivots, permutation);
            }
        }
    }
}

/// `array::from_fn` for a row, which would not always be inlined, and so get the widest vectors.
macro_rules! row {
    (|$lane:ident| $element:expr) => {{
        let (mut row, mut $lane) = ([T::zeroed(); N], 0);
        while $lane < N {
            row[$lane] = $element;
            $lane += 1;
        }
        row
    }};
}

/// The `N` elements from `start`. Past the end of a row they are the next row's, or zeros.
#[inline(always)]
fn read<T: Real, const N: usize>(from: &[T], start: usize) -> [T; N] {
    match from[start..].first_chunk() {
        Some(&whole) => whole,
        None => row!(|lane| from.get(start + lane).map_or(T::zeroed(), |&it| it)),
    }
}

/// Writes rows of `width` elements one after another. Each overwrites the padding of the one before.
#[inline(always)]
fn write<T: Real, const N: usize>(rows: &[[T; N]], width: usize, to: &mut [T]) {
    for (at, row) in rows.iter().enumerate() {
        match to[at * width..].first_chunk_mut() {
            Some(whole) => *whole = *row,
            None => to[at * width..][..width].copy_from_slice(&row[..width]),
        }
    }
}

#[inline(always)]
fn minus_multiple<T: Real, const N: usize>(from: [T; N], factor: T, of: &[T; N]) -> [T; N] {
    row!(|lane| from[lane] - factor * of[lane])
}

/// The lanes of `low` before `split`, and those of `high` from there on.
#[inline(always)]
fn spliced<T: Real, const N: usize>(low: [T; N], split: usize, high: [T; N]) -> [T; N] {
    row!(|lane| if (lane as i32) < split as i32 { low[lane] } else { high[lane] })
}

/// The upper factor, from the upper triangle.
#[inline(always)]
fn cholesky<T: Real, const N: usize>(a: &[T], size: usize, factor: &mut [T]) {
    let zeros = [T::zeroed(); N];
    let mut rows = [zeros; N];
    for at in 0..size {
        let (mut row, mut pivot) = (read(a, at * size), a[at * size + at]);
        for above in &rows[..at] {
            (row, pivot) = (minus_multiple(row, above[at], above), pivot - above[at] * above[at]);
        }
        if pivot.partial_cmp(&T::zeroed()) != Some(std::cmp::Ordering::Greater) {
            return factor.fill(T::of(f64::NAN));
        }
        let root = pivot.root();
        let row = spliced([root; N], at + 1, row!(|lane| row[lane] / root));
        // Left to grow, the padding could turn subnormal, which is slow.
        rows[at] = spliced(spliced(zeros, at, row), size, zeros);
    }
    write(&rows[..size], size, factor);
}

/// `a x = b`, where `x` and `b` are stored transposed unless `left`.
struct System<'a, T> {
    a: &'a [T],
    size: usize,
    sides: usize,
    a_strides: [usize; 2],
    left: bool,
    lower: bool,
    unit_diagonal: bool,
}

/// Takes `N` right-hand sides at a time.
#[inline(always)]
fn solve<T: Real, const N: usize>(system: &System<T>, b: &[T], x: &mut [T]) {
    let &System { a, size, sides, a_strides, left, lower, unit_diagonal } = system;
    let [down, across] = if left { [sides, 1] } else { [1, size] };
    let mut rows = [[T::zeroed(); N]; LARGEST];
    for first in (0..sides).step_by(N) {
        let width = N.min(sides - first);
        for step in 0..size {
            let at = if lower { step } else { size - 1 - step };
            let mut row = match left {
                true => read(b, at * down + first),
                false => row!(|lane| b[at + (first + lane.min(width - 1)) * across]),
            };
            let element = |column: usize| a[at * a_strides[0] + column * a_strides[1]];
            // The latest row comes last, so that the rest need not wait for it.
            for earlier in 0..step {
                let known = if lower { earlier } else { size - 1 - earlier };
                row = minus_multiple(row, element(known), &rows[known]);
            }
            let pivot = element(at);
            rows[at] = if unit_diagonal { row } else { row!(|it| row[it] / pivot) };
        }
        if left && width == sides {
            return write(&rows[..size], width, x);
        }
        for (at, row) in rows[..size].iter().enumerate() {
            if left && width == N {
                x[at * down + first..][..N].copy_from_slice(row);
            } else {
                (0..width).for_each(|lane| x[at * down + (first + lane) * across] = row[lane]);
            }
        }
    }
}

/// LU with row pivoting, which carries on past a zero pivot.
#[inline(always)]
fn eliminate<T: Real, const N: usize>(a: &[T], pivots: &mut [u32], factors: &mut [T]) {
    let (size, zeros) = (pivots.len(), [T::zeroed(); N]);
    let mut rows = [zeros; N];
    let rows = &mut rows[..size];
    for (at, row) in rows.iter_mut().enumerate() {
        *row = spliced(read(a, at * size), size, zeros);
    }
    for (step, pivot) in pivots.iter_mut().enumerate() {
        let (mut best, mut largest) = (step, T::zeroed());
        for (at, row) in rows.iter().enumerate().skip(step) {
            let is_larger = row[step].magnitude() > largest;
            (best, largest) = std::hint::select_unpredictable(
                is_larger,
                (at, row[step].magnitude()),
                (best, largest),
            );
        }
        *pivot = best as u32;
        let (top, divisor) = (rows[best], rows[best][step]);
        (rows[best], rows[step]) = (rows[step], top);
        // The reciprocal of a subnormal overflows, and that of a huge number loses digits.
        let has_reciprocal = largest >= T::LEAST_NORMAL && largest * T::LEAST_NORMAL < T::of(1.0);
        let reciprocal = T::of(1.0) / divisor;
        let top = spliced(zeros, step + 1, top);
        for row in &mut rows[step + 1..] {
            let multiplier = match has_reciprocal {
                true => row[step] * reciprocal,
                false if divisor == T::zeroed() => row[step],
                false => row[step] / divisor,
            };
            *row = minus_multiple(*row, multiplier, &top);
            row[step] = multiplier;
        }
    }
    write(rows, size, factors);
}
