//! Fourier transforms of any length and kind. They come down to the complex ones that a library or a
//! GPU's own routine takes, and otherwise to a few products with small matrices of roots of unity.

use std::f64::consts::TAU;
use std::ops::Range;

use millstream_graph::{FftKind, Literal, Op, TensorType};

use super::call_library;
use crate::Target;
use crate::arrays::Array;

/// Lengths are split into factors of about this size.
const RADIX: usize = 32;
/// A prime factor above this is turned into a convolution.
const MAX_RADIX: usize = 128;
/// More twiddle factors than this are computed in each run.
const LONGEST_TABLE: usize = 1 << 16;

pub fn transform<'a>(
    kind: FftKind,
    lengths: &[usize],
    input: Array<'a>,
    target: &Target,
) -> Array<'a> {
    let (last, length) = (input.ty().rank() - 1, lengths[lengths.len() - 1]);
    let axes = last + 1 - lengths.len()..last + 1;
    let (others, half) = (axes.start..last, FftKind::half_spectrum(length));
    let forward = |x, axes| transform_axes(x, axes, -TAU, target);
    let backward = |x, axes| transform_axes(x, axes, TAU, target);
    let scale = 1.0 / lengths.iter().product::<usize>() as f64;
    match kind {
        FftKind::Forward => forward(input, axes),
        FftKind::Inverse => backward(input, axes) * scale,
        FftKind::RealForward if length <= MAX_RADIX => {
            let [real, imaginary] =
                roots(input, length, half, -TAU).map(|part| input.dot(last, part, 0, 0));
            forward(real.with_imaginary(imaginary), others)
        }
        FftKind::RealForward if length.is_multiple_of(2) => {
            let pairs = input.reshape(&[&input.shape()[..last], &[length / 2, 2]].concat());
            let [even, odd] =
                pairs.split(last + 1, 1).map(|part| part.reshape(&pairs.shape()[..=last]));
            forward(spectrum_of_reals(forward(even.with_imaginary(odd), last..last + 1)), others)
        }
        FftKind::RealForward => {
            let whole = forward(input.convert(input.dtype().complex()), last..last + 1);
            forward(whole.slice(last, 0..half), others)
        }
        FftKind::RealInverse if length.is_multiple_of(2) => {
            let pairs = forward(spectrum_of_pairs(input * scale, others), axes);
            let parts = [pairs.real(), pairs.imaginary()].map(|part| part.with_new_axis(last + 1));
            Array::concatenate(&parts, last + 1)
                .reshape(&[&input.shape()[..last], &[length]].concat())
        }
        FftKind::RealInverse => {
            let spectrum = backward(input, others);
            let mirrored = spectrum.slice(last, 1..half).reverse(&[last]).conjugate();
            backward(Array::concatenate(&[spectrum, mirrored], last), last..last + 1).real() * scale
        }
    }
}

/// A complex transform, not scaled. `turn` is a whole turn in its direction.
fn transform_axes<'a>(x: Array<'a>, axes: Range<usize>, turn: f64, target: &Target) -> Array<'a> {
    let shape = x.shape();
    let along = |x: Array<'a>, axis: usize| {
        by_library(x, axis..axis + 1, turn, target).unwrap_or_else(|| {
            let planes =
                [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()];
            transform_middle(x.reshape(&planes), turn, target).reshape(&shape)
        })
    };
    let whole =
        axes.contains(&(shape.len() - 1)).then(|| by_library(x, axes.clone(), turn, target));
    whole.flatten().unwrap_or_else(|| axes.rev().fold(x, along))
}

/// `axes` are the last ones, or a single one. A library may go only forward, and only along the last
/// axes. The conjugates and the transposes then fuse with their neighbours.
fn by_library<'a>(
    x: Array<'a>,
    axes: Range<usize>,
    turn: f64,
    target: &Target,
) -> Option<Array<'a>> {
    let op = Op::Fft { kind: FftKind::Forward, lengths: x.shape()[axes.clone()].into() };
    let oriented = |x: Array<'a>| {
        (if turn > 0.0 { x.conjugate() } else { x }).swap_axes(axes.end - 1, x.ty().rank() - 1)
    };
    Some(oriented(call_library(target, op, &[oriented(x)])?[0]))
}

/// Half the spectrum of a real signal, from that of its pairs of samples taken as complex numbers.
fn spectrum_of_reals(of_pairs: Array<'_>) -> Array<'_> {
    let last = of_pairs.ty().rank() - 1;
    let periodic = Array::concatenate(&[of_pairs, of_pairs.slice(last, 0..1)], last) * 0.5;
    let mirrored = periodic.reverse(&[last]).conjugate();
    periodic + mirrored + twisted(mirrored - periodic, 2 * of_pairs.size(last))
}

/// The way back from half a spectrum: a forward transform of the result, along `others` and the last
/// axis, has the pairs of samples. The frequencies are negated for that.
fn spectrum_of_pairs(half: Array<'_>, others: Range<usize>) -> Array<'_> {
    let last = half.ty().rank() - 1;
    let count = half.size(last) - 1;
    let negated = others.fold(half, |x, axis| {
        let positions = x.positions(axis);
        x.take(axis, (-positions + x.size(axis)).except(positions.eq(0), 0))
    });
    // At the lowest and the highest frequency, only what a real signal can have counts.
    let symmetric = |at: usize| {
        (half.slice(last, at..at + 1).conjugate() + negated.slice(last, at..at + 1)) * 0.5
    };
    let rising = half.slice(last, 0..count).conjugate();
    let falling = negated.slice(last, 1..count + 1).reverse(&[last]);
    let is_first = rising.positions(last).eq(0);
    let [rising, falling] =
        [(rising, 0), (falling, count)].map(|(x, edge)| x.except(is_first, symmetric(edge)));
    rising + falling + twisted(rising - falling, 2 * count)
}

/// Multiplies element `k` of the last axis by `i exp(-2πik / length)`.
fn twisted(x: Array<'_>, length: usize) -> Array<'_> {
    let (positions, step) = (x.positions(x.ty().rank() - 1), TAU / length as f64);
    let [cosines, sines] = if length / 2 <= LONGEST_TABLE {
        table(x, &positions.shape(), |at| step * at as f64)
    } else {
        let angles = positions.convert(x.dtype().real()) * step;
        [angles.cos(), angles.sin()]
    };
    x * sines.with_imaginary(cosines)
}

/// Transforms the middle one of three axes.
fn transform_middle<'a>(x: Array<'a>, turn: f64, target: &Target) -> Array<'a> {
    let (outer, length, inner) = (x.size(0), x.size(1), x.size(2));
    if length == 1 {
        return x;
    }
    let Some(radix) = radix_of(length) else { return by_convolution(x, turn, target) };
    let rest = length / radix;
    let [real, imaginary] = roots(x, radix, radix, turn);
    let mut partial =
        real.with_imaginary(imaginary).dot(1, x.reshape(&[outer, radix, rest, inner]), 1, 0);
    if rest > 1 {
        let steps = partial.positions(0) * partial.positions(2);
        // Small angles are the more accurate ones.
        let steps = steps.except(steps.gt(length / 2), steps - length);
        let angles = steps.convert(x.dtype().real()) * (turn / length as f64);
        partial = partial * angles.cos().with_imaginary(angles.sin());
    }
    let whole = transform_axes(partial.reshape(&[radix * outer, rest, inner]), 1..2, turn, target);
    whole.reshape(&[radix, outer, rest, inner]).transpose(&[1, 2, 0, 3]).reshape(&x.shape())
}

/// The factor that splits `length` into the most even stages.
fn radix_of(length: usize) -> Option<usize> {
    let stages = (length as f64).log(RADIX as f64).round().max(1.0);
    let ideal = (length as f64).powf(1.0 / stages).min(2.0 * RADIX as f64);
    let misfit = |&factor: &usize| (factor as f64 / ideal).ln().abs();
    let factors = (2..=MAX_RADIX.min(length)).filter(|&factor| length.is_multiple_of(factor));
    factors.min_by(|a, b| misfit(a).total_cmp(&misfit(b)))
}

/// Bluestein's method: since `2jk = j² + k² - (k - j)²`, a transform is a convolution with a chirp.
fn by_convolution<'a>(x: Array<'a>, turn: f64, target: &Target) -> Array<'a> {
    let length = x.size(1);
    let padded = (2 * length - 1).next_power_of_two();
    let [real, imaginary] = table(x, &[1, length, 1], |at| {
        turn * (at * at % (2 * length)) as f64 / (2 * length) as f64
    });
    let chirp = real.with_imaginary(imaginary);
    let backwards = chirp.slice(1, 1..length).reverse(&[1]).pad(1, [padded + 1 - 2 * length, 0]);
    let filter = Array::concatenate(&[chirp, backwards], 1).conjugate() / padded;
    let signal = (x * chirp).pad(1, [0, padded - length]);
    let spectrum =
        transform_axes(signal, 1..2, -TAU, target) * transform_axes(filter, 1..2, -TAU, target);
    transform_axes(spectrum, 1..2, TAU, target).slice(1, 0..length) * chirp
}

/// The first columns of the matrix of a transform of this length.
fn roots(like: Array<'_>, length: usize, columns: usize, turn: f64) -> [Array<'_>; 2] {
    table(like, &[length, columns], |at| {
        turn * (at / columns * (at % columns) % length) as f64 / length as f64
    })
}

/// The cosines and the sines of these angles, at the precision of `like`.
fn table<'a>(like: Array<'a>, shape: &[usize], angle: impl Fn(usize) -> f64) -> [Array<'a>; 2] {
    let ty = TensorType::new(like.dtype().real(), shape);
    // Quarter turns are exact, so that sums of whole numbers stay whole.
    let part = |of: fn(f64) -> f64| {
        let exact = |at| Some(of(angle(at))).filter(|part| part.abs() > 1e-15).unwrap_or(0.0);
        like.scope().constant(Literal::from_fn(ty.clone(), exact))
    };
    [part(f64::cos), part(f64::sin)]
}
