//! Compares a device's result with the interpreter's.

use millstream_graph::{DType, Literal};
use serde::Serialize;

#[derive(Serialize)]
pub struct Comparison {
    /// The largest difference, over the largest finite magnitude that was expected.
    pub error: f64,
    pub tolerance: f64,
    /// How many elements are beyond the tolerance, and the first of them.
    pub wrong: usize,
    pub first_wrong: Option<String>,
    /// How many were expected to be NaN or infinite, which proves little.
    pub not_finite: usize,
}

/// Room for reordered sums, for TF32, and for narrow types that fusion does not round.
fn default_tolerance(dtype: DType) -> f64 {
    match dtype.real() {
        DType::F64 => 1e-9,
        DType::F32 => 1e-3,
        DType::F16 | DType::Bf16 => 3e-2,
        _ => 0.25,
    }
}

pub fn compare(actual: &Literal, expected: &Literal, tolerance: Option<f64>) -> Comparison {
    let dtype = expected.ty().dtype;
    let exact = !dtype.real().is_float();
    let tolerance = if exact { 0.0 } else { tolerance.unwrap_or_else(|| default_tolerance(dtype)) };
    let magnitudes = || expected.iter().map(|element| element.to_complex().norm());
    // Devices flush subnormal numbers, so a tensor of nothing larger has no scale of its own.
    let least = if dtype.real() == DType::F64 { 1e-290 } else { 1e-30 };
    let scale = magnitudes().filter(|it| it.is_finite()).fold(least, f64::max);
    let not_finite = magnitudes().filter(|it| !it.is_finite()).count();

    let mut comparison =
        Comparison { error: 0.0, tolerance, wrong: 0, first_wrong: None, not_finite };
    for (position, (actual, expected)) in actual.iter().zip(expected.iter()).enumerate() {
        let (a, e) = (actual.to_complex(), expected.to_complex());
        if actual == expected || (a.is_nan() && e.is_nan()) {
            continue;
        }
        let error = (a - e).norm() / scale;
        comparison.error = comparison.error.max(if error.is_nan() { f64::INFINITY } else { error });
        if exact || error.is_nan() || error > tolerance {
            comparison.wrong += 1;
            let describe = || format!("element {position} is {actual}, not {expected}");
            comparison.first_wrong.get_or_insert_with(describe);
        }
    }
    comparison
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_passes_and_anything_else_fails() {
        let floats = |values: [f32; 3]| Literal::from_slice(&[3], &values).unwrap();
        let wrong = |actual| compare(&floats(actual), &floats([100.0, 0.0, f32::NAN]), None).wrong;
        assert_eq!(wrong([100.01, 0.01, f32::NAN]), 0);
        assert_eq!(wrong([101.0, f32::NAN, 0.0]), 3);
        let integer = |value: i64| Literal::from_slice(&[], &[value]).unwrap();
        assert_eq!(compare(&integer(i64::MAX), &integer(i64::MAX - 1), Some(1.0)).wrong, 1);
    }
}
