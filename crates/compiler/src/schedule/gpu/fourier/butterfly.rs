//! Short transforms of values in registers, and the roots of unity between them.

use std::f64::consts::{FRAC_PI_2, TAU};

use itertools::Itertools;
use millstream_kernel::{Builder, Reg, Scalar};

use crate::schedule::gpu::part::div_rem;

/// The real part and the imaginary one.
pub type Complex = [Reg; 2];

fn add(b: &mut Builder, x: Complex, y: Complex) -> Complex {
    [0, 1].map(|part| b.add(x[part], y[part]))
}

fn subtract(b: &mut Builder, x: Complex, y: Complex) -> Complex {
    [0, 1].map(|part| b.sub(x[part], y[part]))
}

fn multiply(b: &mut Builder, x: Complex, y: Complex) -> Complex {
    let (both, mixed) = (b.mul(x[1], y[1]), b.mul(x[1], y[0]));
    let both = b.neg(both);
    [b.loose_fma(x[0], y[0], both), b.loose_fma(x[0], y[1], mixed)]
}

fn times_minus_i(b: &mut Builder, x: Complex) -> Complex {
    [x[1], b.neg(x[0])]
}

/// `x exp(-2πi step / period)`. Quarter turns are exact.
fn rotated(b: &mut Builder, x: Complex, step: usize, period: usize) -> Complex {
    if (4 * step).is_multiple_of(period) {
        return (0..4 * step / period).fold(x, |x, _| times_minus_i(b, x));
    }
    let (sine, cosine) = (-TAU * step as f64 / period as f64).sin_cos();
    let root = [cosine, sine].map(|part| b.float_like(x[0], part));
    multiply(b, x, root)
}

/// The forward transform, by Cooley and Tukey's split down to primes.
pub fn transform(b: &mut Builder, x: &[Complex]) -> Vec<Complex> {
    let length = x.len();
    let Some(radix) =
        [4].into_iter().chain(2..length).find(|&it| it < length && length.is_multiple_of(it))
    else {
        return match *x {
            [even, odd] => vec![add(b, even, odd), subtract(b, even, odd)],
            _ => transform_odd(b, x),
        };
    };
    let every = |first: usize| x[first..].iter().step_by(radix).copied().collect_vec();
    let parts = (0..radix).map(|first| transform(b, &every(first))).collect_vec();
    let (rest, mut spectrum) = (length / radix, x.to_vec());
    for k in 0..rest {
        let twiddled = parts.iter().enumerate().map(|(j, part)| rotated(b, part[k], j * k, length));
        let twiddled = twiddled.collect_vec();
        for (j, value) in transform(b, &twiddled).into_iter().enumerate() {
            spectrum[k + j * rest] = value;
        }
    }
    spectrum
}

/// Opposite points share their cosines and sines, and so do opposite frequencies.
fn transform_odd(b: &mut Builder, x: &[Complex]) -> Vec<Complex> {
    let (length, mut spectrum) = (x.len(), x.to_vec());
    let pairs = (1..=length / 2)
        .map(|j| (j, add(b, x[j], x[length - j]), subtract(b, x[j], x[length - j])));
    let pairs = pairs.collect_vec();
    spectrum[0] = pairs.iter().fold(x[0], |total, &(_, sum, _)| add(b, total, sum));
    for k in 1..=length / 2 {
        let (mut even, mut odd) = (x[0], [b.float_like(x[0][0], 0.0); 2]);
        for &(j, sum, difference) in &pairs {
            let (sine, cosine) = (TAU * (j * k % length) as f64 / length as f64).sin_cos();
            let [sine, cosine] = [sine, cosine].map(|part| b.float_like(sum[0], part));
            even = [0, 1].map(|part| b.loose_fma(sum[part], cosine, even[part]));
            odd = [0, 1].map(|part| b.loose_fma(difference[part], sine, odd[part]));
        }
        let odd = times_minus_i(b, odd);
        (spectrum[k], spectrum[length - k]) = (add(b, even, odd), subtract(b, even, odd));
    }
    spectrum
}

/// Multiplies point `j` by `exp(-2πi (first + j step) / period)`. Each factor is a product of at most
/// two roots, so that few are computed and no error piles up.
pub fn twiddle(b: &mut Builder, x: &mut [Complex], first: Option<Reg>, step: Reg, period: i64) {
    let (element, side) = (b.scalar_of(x[0][0]), x.len().isqrt());
    let mut root_at = |j: usize, first: Option<Reg>| {
        let exponent = b.mul_int(step, j as i64);
        let exponent = first.map_or(exponent, |first| b.add(first, exponent));
        (j > 0 || first.is_some()).then(|| root(b, exponent, period, element))
    };
    let fine = (0..side).map(|j| root_at(j, first)).collect_vec();
    let coarse = (0..x.len()).step_by(side).map(|j| root_at(j, None)).collect_vec();
    for (j, point) in x.iter_mut().enumerate() {
        *point = [fine[j % side], coarse[j / side]]
            .into_iter()
            .flatten()
            .fold(*point, |x, root| multiply(b, x, root));
    }
}

/// `exp(-2πi exponent / period)`, for an exponent below the period. The nearest quarter turn is taken
/// off in integers, and what is left is small enough for Taylor's series.
fn root(b: &mut Builder, exponent: Reg, period: i64, element: Scalar) -> Complex {
    let quarters = b.mul_int(exponent, 4);
    let rounded = b.add_int(quarters, period / 2);
    let (turns, rest) = div_rem(b, rounded, period);
    let rest = b.sub_int(rest, period / 2);
    let (rest, unit) = (b.convert(rest, element), b.float(element, -FRAC_PI_2 / period as f64));
    let angle = b.mul(rest, unit);
    let (square, terms) = (b.mul(angle, angle), if element == Scalar::F32 { 5 } else { 9 });
    let [cosine, sine] = [0, 1].map(|odd| {
        let coefficient = |b: &mut Builder, term: i32| {
            let factorial: f64 = (1..=2 * term + odd).map(f64::from).product();
            b.float(element, (-1.0_f64).powi(term) / factorial)
        };
        (0..terms - 1).rfold(coefficient(b, terms - 1), |sum, term| {
            let coefficient = coefficient(b, term);
            b.loose_fma(sum, square, coefficient)
        })
    });
    let mut root = [cosine, b.mul(sine, angle)];
    for bit in [1, 2] {
        let (turned, is_set) = (rotated(b, root, bit, 4), b.and_int(turns, bit as i64));
        let is_set = b.ne_int(is_set, 0);
        root = [0, 1].map(|part| b.select(is_set, turned[part], root[part]));
    }
    root
}
