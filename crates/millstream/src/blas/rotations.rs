//! Builds plane rotations. These take a few numbers, so they run on the host.

use num_complex::{Complex, Complex64};

use crate::number::widen;
use crate::{Number, Real};

/// The rotation that takes `(a, b)` to `(r, 0)`, as `(c, s, r)`. For real numbers `r` has the sign
/// of the larger of the two, and for complex ones the phase of `a`.
pub fn rotg<T: Number>(a: T, b: T) -> (T::Real, Complex<T::Real>, Complex<T::Real>) {
    let (a, b) = (widen(a), widen(b));
    let (size, is_complex) = (a.norm().hypot(b.norm()), T::DTYPE.is_complex());
    let (c, s, r) = if b == Complex64::ZERO {
        (1.0, b, a)
    } else if is_complex {
        let phase = if a == Complex64::ZERO { Complex64::ONE } else { a.unscale(a.norm()) };
        (a.norm() / size, phase * b.conj().unscale(size), phase * size)
    } else {
        let r = size.copysign(if a.norm() > b.norm() { a.re } else { b.re });
        (a.re / r, b / r, r.into())
    };
    let narrow = |z: Complex64| Complex::new(T::Real::nearest(z.re), T::Real::nearest(z.im));
    (T::Real::nearest(c), narrow(s), narrow(r))
}

/// A modified Givens transformation `[[h11, h12], [h21, h22]]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Givens<T> {
    Identity,
    /// `h11` and `h22` are one.
    OffDiagonal {
        h12: T,
        h21: T,
    },
    /// `h12` is one, and `h21` is minus one.
    Diagonal {
        h11: T,
        h22: T,
    },
    Full([[T; 2]; 2]),
}

impl<T: Real> Givens<T> {
    pub(super) fn matrix(self) -> Option<[[f64; 2]; 2]> {
        Some(match self {
            Self::Identity => return None,
            Self::OffDiagonal { h12, h21 } => [[1.0, h12.into()], [h21.into(), 1.0]],
            Self::Diagonal { h11, h22 } => [[h11.into(), 1.0], [-1.0, h22.into()]],
            Self::Full(rows) => rows.map(|row| row.map(Into::into)),
        })
    }
}

/// The weights are kept within a factor of this squared from one.
const RESCALING: f64 = 4096.0;

/// The transformation that zeroes the second element of `(sqrt(d1) * x, sqrt(d2) * y)`. It updates
/// the weights `[d1, d2]` and `x` to what they are afterwards.
pub fn rotmg<T: Real>(weights: &mut [T; 2], x: &mut T, y: T) -> Givens<T> {
    let ([d1, d2], x1, y1): ([f64; 2], f64, f64) = (weights.map(Into::into), (*x).into(), y.into());
    let (p1, p2) = (d1 * x1, d2 * y1);
    if d1 >= 0.0 && p2 == 0.0 {
        return Givens::Identity;
    }
    let keeps_first = (p1 * x1).abs() > (p2 * y1).abs();
    let (mut h, growth) = match keeps_first {
        true => ([[1.0, p2 / p1], [-y1 / x1, 1.0]], 1.0 + p2 / p1 * y1 / x1),
        false => ([[p1 / p2, 1.0], [-1.0, x1 / y1]], 1.0 + p1 / p2 * x1 / y1),
    };
    if d1 < 0.0 || if keeps_first { growth <= 0.0 } else { d2 < 0.0 } {
        let zero = T::nearest(0.0);
        (*weights, *x) = ([zero; 2], zero);
        return Givens::Full([[zero; 2]; 2]);
    }
    let (mut d, mut first) =
        if keeps_first { ([d1, d2], x1 * growth) } else { ([d2, d1], y1 * growth) };
    let mut rescaled = false;
    for (row, weight) in d.iter_mut().enumerate() {
        *weight /= growth;
        while weight.is_normal()
            && (weight.abs() <= RESCALING.powi(-2) || weight.abs() >= RESCALING.powi(2))
        {
            let factor = if weight.abs() < 1.0 { RESCALING.recip() } else { RESCALING };
            *weight /= factor * factor;
            h[row] = h[row].map(|entry| entry * factor);
            first *= if row == 0 { factor } else { 1.0 };
            rescaled = true;
        }
    }
    (*weights, *x) = (d.map(T::nearest), T::nearest(first));
    match h.map(|row| row.map(T::nearest)) {
        rows if rescaled => Givens::Full(rows),
        [[_, h12], [h21, _]] if keeps_first => Givens::OffDiagonal { h12, h21 },
        [[h11, _], [_, h22]] => Givens::Diagonal { h11, h22 },
    }
}
