//! The singular values alone of a real bidiagonal matrix, by bisection of all of them at once.
//!
//! The signs in the stationary qd transform tell how many values are below a bound. Each step of that waits
//! for a division, but the bounds of different values are independent, and so fill vectors. Halving the
//! bits of a bound finds a small value to as many digits as a large one, and the values come out in order.

use crate::matrices::strips::for_each;
use crate::{Threads, vectorised};

/// The values that are sought together: enough vectors to keep a divider busy.
const LANES: usize = 32;
/// The matrix's norm is near one, so a value with a smaller square counts as zero.
const LEAST_SQUARE: f64 = 1e-250;
/// What stands for a smaller pivot, so that no quotient overflows.
const LEAST_PIVOT: f64 = 1e-280;
/// From this many values, threads share them.
const SHARED_FROM: usize = 64;

/// Replaces the diagonal `d` with the values in ascending order, each within `epsilon` of its own size.
pub fn values(d: &mut [f64], e: &[f64], epsilon: f64, threads: &dyn Threads) {
    let above = e.iter().chain(&[0.0]);
    let squares: Vec<_> = d.iter().zip(above).map(|(d, e)| [d * d, e * e]).collect();
    let greatest = 4.0 * squares.as_flattened().iter().fold(LEAST_SQUARE, |a, &b| a.max(b));
    let range = [LEAST_SQUARE, greatest].map(f64::to_bits);
    let resolution = ((epsilon / f64::EPSILON / 4.0) as u64).max(1);
    let share = if d.len() < SHARED_FROM { SHARED_FROM } else { LANES };
    for_each(threads, (0..).step_by(share).zip(d.chunks_mut(share)).collect(), |(first, part)| {
        for (first, values) in (first..).step_by(LANES).zip(part.chunks_mut(LANES)) {
            let found = vectorised(
                #[inline(always)]
                || bisect(&squares, first, range, resolution),
            );
            for (value, bits) in values.iter_mut().zip(found) {
                *value = if bits == range[0] { 0.0 } else { f64::from_bits(bits).sqrt() };
            }
        }
    });
}

/// The bits of the squares of the values from the `first` least on, rounded down to the resolution.
#[inline(always)]
fn bisect(squares: &[[f64; 2]], first: usize, range: [u64; 2], resolution: u64) -> [u64; LANES] {
    // Each bit is tried in turn, so a square with few digits comes out exactly.
    let (mut found, mut step) = ([0; LANES], 1 << 62);
    while step >= resolution {
        let mut bounds = [0.0; LANES];
        for lane in 0..LANES {
            bounds[lane] = f64::from_bits((found[lane] + step).clamp(range[0], range[1]));
        }
        let below = count_below(squares, bounds);
        for lane in 0..LANES {
            let is_low = below[lane] <= (first + lane) as u64 && found[lane] + step <= range[1];
            found[lane] += step * u64::from(is_low);
        }
        step /= 2;
    }
    found.map(|bits| bits.max(range[0]))
}

/// For each bound, how many of the values' squares are below it.
#[inline(always)]
fn count_below(squares: &[[f64; 2]], bounds: [f64; LANES]) -> [u64; LANES] {
    let (mut counts, mut excess) = ([0; LANES], [0.0; LANES]);
    for &[diagonal, above] in squares {
        for lane in 0..LANES {
            let shifted = excess[lane] - bounds[lane];
            let pivot = diagonal + shifted;
            counts[lane] += u64::from(pivot < 0.0);
            let size = if pivot.abs() > LEAST_PIVOT { pivot.abs() } else { LEAST_PIVOT };
            excess[lane] = shifted / size.copysign(pivot) * above;
        }
    }
    counts
}
