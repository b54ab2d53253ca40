//! Real signals, as complex ones that take half the work.

use std::f64::consts::TAU;

use num_complex::Complex;

use super::{Float, root_of_unity};
use crate::vectorised;

/// Shorter signals are transformed sooner than they are compared.
const SHORTEST_PAIRED: usize = 32;

/// A signal of even length is a complex one of half that, whose parts are its even and odd samples.
/// These say what each frequency after the first takes of its own element in the other's spectrum.
pub struct Halving<T>(Vec<Complex<T>>);

impl<T: Float> Halving<T> {
    pub fn new(length: usize, inverse: bool) -> Self {
        let weight = |at: usize| {
            let root = root_of_unity::<f64>(TAU * at as f64 / length as f64);
            let im = if inverse { root.re } else { -root.re };
            Complex::new(T::nearest(0.5 * (1.0 - root.im)), T::nearest(0.5 * im))
        };
        Self((1..length / 2).map(weight).collect())
    }

    /// The real signal's spectrum, from the complex one's.
    pub fn unfold(&self, halved: &[Complex<T>], spectrum: &mut [Complex<T>]) {
        let Complex { re, im } = halved[0];
        (spectrum[0], spectrum[halved.len()]) = (Complex::from(re + im), Complex::from(re - im));
        self.mix_mirrored(&halved[1..], &mut spectrum[1..]);
    }

    /// The other way. A frequency that is its own mirror image has no imaginary part.
    pub fn fold(&self, spectrum: &[Complex<T>], halved: &mut [Complex<T>]) {
        let (first, last) = (spectrum[0].re, spectrum[halved.len()].re);
        halved[0] = Complex::new(first + last, first - last) * T::nearest(0.5);
        self.mix_mirrored(&spectrum[1..halved.len()], &mut halved[1..]);
    }

    fn mix_mirrored(&self, from: &[Complex<T>], to: &mut [Complex<T>]) {
        vectorised(
            #[inline(always)]
            || {
                let pairs = from.iter().zip(from.iter().rev()).zip(&self.0);
                for (to, ((own, other), weight)) in to.iter_mut().zip(pairs) {
                    *to = other.conj() + (own - other.conj()) * weight;
                }
            },
        );
    }
}

/// The whole spectrum of a signal of odd length, from its first half.
pub fn mirror<T: Float>(spectrum: &[Complex<T>], whole: &mut [Complex<T>]) {
    let (first, second) = whole.split_at_mut(spectrum.len());
    first.copy_from_slice(spectrum);
    first[0].im = T::zero();
    second.iter_mut().zip(spectrum.iter().rev()).for_each(|(to, from)| *to = from.conj());
}

/// Whether two signals can be the parts of one. Rounding errors pass between the parts, so they must
/// be finite, and alike in size.
pub fn can_pair<T: Float>(first: &[T], second: &[T]) -> bool {
    if first.len() < SHORTEST_PAIRED {
        return false;
    }
    let [own, other] = [first, second].map(energy);
    own.is_normal() && other.is_normal() && own < 16.0 * other && other < 16.0 * own
}

/// Makes a complex signal of one real one, or of two that follow each other.
pub fn pair<T: Float>(signals: &[T], line: &mut [Complex<T>]) {
    match signals.split_at(line.len()) {
        (only, []) => line.iter_mut().zip(only).for_each(|(to, &re)| *to = Complex::from(re)),
        (first, second) => {
            let parts = first.iter().zip(second);
            line.iter_mut().zip(parts).for_each(|(to, (&re, &im))| *to = Complex::new(re, im));
        }
    }
}

/// The spectra of the one or two signals that were paired, from the pair's.
pub fn separate<T: Float>(line: &[Complex<T>], spectra: &mut [Complex<T>]) {
    let ((of_first, of_second), half) = (spectra.split_at_mut(line.len() / 2 + 1), T::nearest(0.5));
    if of_second.is_empty() {
        of_first.copy_from_slice(&line[..of_first.len()]);
        of_first[0].im = T::zero();
        return;
    }
    (of_first[0], of_second[0]) = (Complex::from(line[0].re), Complex::from(line[0].im));
    let mirrored = line[1..].iter().zip(line.iter().rev());
    for ((x, y), (own, other)) in of_first[1..].iter_mut().zip(&mut of_second[1..]).zip(mirrored) {
        *x = Complex::new(own.re + other.re, own.im - other.im) * half;
        *y = Complex::new(own.im + other.im, other.re - own.re) * half;
    }
}

/// The sum of squares, in several totals so that it runs in vectors.
fn energy<T: Float>(signal: &[T]) -> f64 {
    let (mut totals, (whole, rest)) = ([T::zero(); 16], signal.as_chunks::<16>());
    let mut add = |parts: &[T]| {
        totals.iter_mut().zip(parts).for_each(|(total, &part)| *total = *total + part * part);
    };
    whole.iter().for_each(|parts| add(parts));
    add(rest);
    totals.into_iter().map(Into::into).sum()
}
