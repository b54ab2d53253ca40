//! Maths functions for f32 and f64. `docs/numerics.md` states their error bounds.
//!
//! Coefficients are minimax fits on the range that each table names, from the constant term up.

mod error_function;
mod exponential;
mod hardware;
mod logarithm;
mod power;
mod remainder;
mod trigonometric;

pub(super) use error_function::{erf, erfc};
pub(super) use exponential::{exp, exp2, expm1, logistic, tanh};
pub(super) use hardware::{fast_quotient, fast_unary};
pub(super) use logarithm::{log, log1p, log2};
pub(super) use power::{cbrt, pow};
pub(super) use remainder::remainder;
pub(super) use trigonometric::{atan2, cos, sin, tan};

use super::value::Value;

/// Constants for each precision.
struct Table {
    single: &'static [f64],
    double: &'static [f64],
}

impl Table {
    fn of(&self, x: Value) -> &'static [f64] {
        x.by_width(self.single, self.double)
    }

    /// The polynomial that has these coefficients.
    fn at<'a>(&self, x: Value<'a>) -> Value<'a> {
        x.polynomial(self.of(x))
    }
}

/// ln 2 in two parts. The first is short enough that its product with any exponent is exact.
fn ln_2_parts(x: Value) -> [f64; 2] {
    x.by_width(
        [0.693145751953125, 1.428606765330187e-6],
        [0.6931471805601177, -1.7239444525614835e-13],
    )
}

/// A float whose low mantissa bits hold the integer `n + offset`, for a whole `n` of modest size.
fn integer_bits(n: Value, offset: i64) -> Value {
    (n + ((3i64 << (n.mantissa_bits() - 1)) + offset) as f64).bits()
}

/// Scales subnormals up into normal numbers. Returns where it did, and the scaled value.
fn normalize(x: Value) -> (Value, Value) {
    let is_subnormal = x.lt(x.by_width(f32::MIN_POSITIVE.into(), f64::MIN_POSITIVE));
    (is_subnormal, x.unless(is_subnormal, x * (1i64 << x.mantissa_bits()) as f64))
}
