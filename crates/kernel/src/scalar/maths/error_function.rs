//! The error function and its complement.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E};

use super::exponential::{exponent_limits, scaled_exp};
use super::hardware::ratio;
use super::{Table, Value, ln_2_parts};
use crate::{Binary, Unary};

/// For f32, `erf(x) / x` as a ratio of polynomials in `x²`, for `|x| <= 3.92`. It then passes one.
const ERF_NUMERATOR: [f64; 6] =
    [FRAC_2_SQRT_PI, 0.19049968, 0.052757792, 0.0037687975, 0.00028480878, 2.0473883e-6];
const ERF_DENOMINATOR: [f64; 6] =
    [1.0, 0.5021587, 0.11414469, 0.014975608, 0.0011630424, 3.8060083e-5];

/// For f64, `erf(x) / x - 1` in `x²`, for `|x| <= 1`.
const ERF_NEAR_ZERO: [f64; 12] = [
    0.12837916709551256,
    -0.3761263890318355,
    0.11283791670945248,
    -0.026866170643275507,
    0.00522397760741807,
    -0.0008548325989456198,
    0.00012055295313783474,
    -1.4924744542692176e-5,
    1.644751628042998e-6,
    -1.6209165833988965e-7,
    1.372293509890128e-8,
    -7.801116103859484e-10,
];

/// `erfc(x) exp(x²)` as a ratio of polynomials, from zero to where `erfc` underflows.
const ERFC_NUMERATOR: Table = Table {
    single: &[1.0, 1.2303357, 0.7230746, 0.22512254, 0.03192338],
    double: &[
        1.0,
        2.188677295650027,
        2.3700208506689098,
        1.6304643068549045,
        0.7776145268159745,
        0.2655307907994503,
        0.0649081446677107,
        0.010989800061538652,
        0.0011782917612811236,
        6.183041823890198e-5,
    ],
};
const ERFC_DENOMINATOR: Table = Table {
    single: &[1.0, 2.3587153, 2.384593, 1.3094318, 0.39904946, 0.056581885],
    double: &[
        1.0,
        3.317056462745531,
        5.112918259310985,
        4.834971069032565,
        3.115641834494734,
        1.4347649038496906,
        0.4803257372761337,
        0.11609092471880299,
        0.01953370922472462,
        0.0020884677697188964,
        0.00010959156291101632,
    ],
};

pub fn erf(x: Value) -> Value {
    if x.by_width(true, false) {
        let x = x.clamp(-4.3, 4.3);
        let square = x * x;
        let odd = x * square.polynomial(&ERF_NUMERATOR);
        return ratio(odd, square.polynomial(&ERF_DENOMINATOR)).clamp(-1.0, 1.0);
    }
    let near_zero = x.fma((x * x).polynomial(&ERF_NEAR_ZERO), x);
    let far = (x.number(1.0) - erfc_of_magnitude(x)).with_sign_of(x);
    far.unless(x.abs().lt(1.0), near_zero)
}

pub fn erfc(x: Value) -> Value {
    let tail = erfc_of_magnitude(x);
    tail.unless(x.lt(0.0), x.number(2.0) - tail)
}

/// `gaussian` is `exp(-x²)`.
pub(super) fn erfc_from_gaussian<'a>(x: Value<'a>, gaussian: Value<'a>) -> Value<'a> {
    let magnitude = x.abs().binary(Binary::FastMinimum, 10.0);
    let reciprocal = ERFC_DENOMINATOR.at(magnitude).unary(Unary::FastReciprocal);
    let tail = ERFC_NUMERATOR.at(magnitude) * reciprocal * gaussian;
    tail.unless(x.lt(0.0), x.number(2.0) - tail)
}

fn erfc_of_magnitude(x: Value) -> Value {
    let x = x.abs().at_most((-exponent_limits(x).0 * LN_2).sqrt());
    let [high, low] = ln_2_parts(x);
    let n = (x * x * -LOG2_E).round();
    // The square is never rounded, for the exponential would magnify that.
    let r = n.fma(-low, (-x).fma(x, n * -high));
    ratio(ERFC_NUMERATOR.at(x), ERFC_DENOMINATOR.at(x)) * scaled_exp(n, r)
}
