//! The exponential and its relatives, from `x = n ln 2 + r` with `|r| <= ln 2 / 2`.

use std::f64::consts::{LN_2, LOG2_E};

use super::hardware::ratio;
use super::{Table, Value, integer_bits, ln_2_parts};

/// `(exp(r) - 1 - r) / r²` for `|r| <= ln 2 / 2`.
pub(super) const EXP_TAIL: Table = Table {
    single: &[0.49999997, 0.16666543, 0.041667197, 0.008366634, 0.0013883028],
    double: &[
        0.5000000000000006,
        0.16666666666666594,
        0.04166666666657533,
        0.008333333333385814,
        0.0013888888932053255,
        0.0001984126972803774,
        2.480150465817102e-5,
        2.755739859470083e-6,
        2.762629381104634e-7,
        2.505689713701353e-8,
    ],
};

/// `tanh(x) / x` as a ratio of polynomials in `x²`, for `|x| <= 9`. It passes one before 10.
const TANH_NUMERATOR: [f64; 5] = [1.0, 0.13384238, 0.0034993014, 2.066622e-5, 1.34265425e-8];
const TANH_DENOMINATOR: [f64; 5] = [1.0, 0.4671756, 0.025891371, 0.0003291535, 7.807513e-7];

/// The least and the greatest `n` that `half_power` takes. At these two, results become zero and
/// infinity, with no subnormal on the way: those are slow on many CPUs.
pub(super) fn exponent_limits(x: Value) -> (f64, f64) {
    let bias = x.exponent_bias() as f64;
    (1.0 - bias, bias + 1.25)
}

/// `2^(n - 1)`, which unlike `2^n` is finite wherever the exponential is.
pub(super) fn half_power(n: Value) -> Value {
    (integer_bits(n, n.exponent_bias() - 1) << n.mantissa_bits()).bitcast(n.scalar())
}

/// `2^n exp(r)`.
pub(super) fn scaled_exp<'a>(n: Value<'a>, r: Value<'a>) -> Value<'a> {
    let coefficients = [1.0, 1.0].iter().chain(EXP_TAIL.of(r));
    let doubled: Vec<f64> = coefficients.map(|coefficient| 2.0 * coefficient).collect();
    r.polynomial(&doubled) * half_power(n)
}

/// Returns `n` and `r`.
fn reduce(x: Value) -> (Value, Value) {
    let [high, low] = ln_2_parts(x);
    let n = (x * LOG2_E).round();
    (n, n.fma(-low, n.fma(-high, x)))
}

pub fn exp(x: Value) -> Value {
    let (low, high) = exponent_limits(x);
    let (n, r) = reduce(x.clamp(low * LN_2, high * LN_2));
    scaled_exp(n, r)
}

pub fn exp2(x: Value) -> Value {
    let (low, high) = exponent_limits(x);
    let x = x.clamp(low, high);
    scaled_exp(x.round(), (x - x.round()) * LN_2)
}

pub fn expm1(x: Value) -> Value {
    let (n, r) = reduce(x.clamp(-40.0, exponent_limits(x).1 * LN_2));
    let scale = half_power(n);
    let half = (r * r).fma(EXP_TAIL.at(r), r).fma(scale, scale - 0.5);
    (half + half).unless(x.abs().lt(1e-20), x)
}

pub fn logistic(x: Value) -> Value {
    x.number(1.0) / (exp(-x) + 1.0)
}

pub fn tanh(x: Value) -> Value {
    if x.by_width(true, false) {
        let x = x.clamp(-10.0, 10.0);
        let square = x * x;
        let odd = x * square.polynomial(&TANH_NUMERATOR);
        return ratio(odd, square.polynomial(&TANH_DENOMINATOR)).clamp(-1.0, 1.0);
    }
    let growth = expm1(x.abs().at_most(20.0) * 2.0);
    (growth / (growth + 2.0)).with_sign_of(x)
}
