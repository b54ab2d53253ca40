//! Fourier transforms, by their definition.

use std::f64::consts::TAU;

use itertools::Itertools;
use num_complex::Complex64;

use super::lines;
use crate::{FftKind, Literal, Scalar, TensorType};

pub fn transform(
    kind: FftKind,
    lengths: &[usize],
    input: &Literal,
    result: &TensorType,
) -> Literal {
    let inverse = matches!(kind, FftKind::Inverse | FftKind::RealInverse);
    let mut ty = input.ty().clone();
    let mut values = input.iter().map(Scalar::to_complex).collect_vec();
    for (axis, &length) in (ty.rank() - lengths.len()..).zip(lengths) {
        let (turn, scale) = if inverse { (TAU, 1.0 / length as f64) } else { (-TAU, 1.0) };
        let root = |step| Complex64::from_polar(scale, turn * step as f64 / length as f64);
        let roots = (0..length).map(root).collect_vec();

        let sources = lines(&ty, axis);
        ty.shape[axis] = result.shape[axis];
        let mut next = vec![Complex64::ZERO; ty.elements()];
        for (source, target) in sources.zip(lines(&ty, axis)) {
            // The frequencies that a real signal's spectrum leaves out mirror those that it has.
            let term = |step: usize| match source.get(step) {
                Some(&position) => values[position],
                None => values[source[length - step]].conj(),
            };
            for (frequency, position) in target.into_iter().enumerate() {
                next[position] =
                    (0..length).map(|step| term(step) * roots[step * frequency % length]).sum();
            }
        }
        values = next;
    }
    Literal::from_fn(ty.with_dtype(result.dtype), |position| values[position])
}
