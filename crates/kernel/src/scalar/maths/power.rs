//! Powers and cube roots. `exp(y ln x)` magnifies the logarithm's error, so that is computed with
//! about twice the precision, and a power that is a float comes out exactly.

use std::f64::consts::{LN_2, LOG2_E};

use super::exponential::{EXP_TAIL, exp2, exponent_limits, half_power};
use super::logarithm::{log2, split, with_limits};
use super::{Table, Value, ln_2_parts};

/// `(2 atanh(s) - 2 s - 2 s³ / 3) / s⁵` in `s²`, for `|s| <= 3 - 2√2`.
const ATANH_TAIL: Table = Table {
    single: &[0.40000153, 0.28547078, 0.23419893],
    double: &[
        0.4000000000000227,
        0.28571428570090757,
        0.22222222521516502,
        0.18181784225514935,
        0.15386763970241593,
        0.13256660243760945,
        0.13197818385449767,
    ],
};

/// A number held as the sum of a float and a much smaller one.
#[derive(Clone, Copy)]
struct Wide<'a> {
    high: Value<'a>,
    low: Value<'a>,
}

impl<'a> Wide<'a> {
    /// The exact sum, where `large` is zero or has at least the exponent of `small`.
    fn sum(large: Value<'a>, small: Value<'a>) -> Self {
        let high = large + small;
        Self { high, low: (large - high) + small }
    }

    fn plus_smaller(self, other: Self) -> Self {
        let sum = Self::sum(self.high, other.high);
        Self { low: sum.low + (self.low + other.low), ..sum }
    }

    fn scaled(self, factor: Value<'a>) -> Self {
        let high = self.high * factor;
        Self { high, low: self.low.fma(factor, self.high.fma(factor, -high)) }
    }

    fn times(self, other: Self) -> Self {
        let product = self.scaled(other.high);
        Self { low: self.high.fma(other.low, product.low), ..product }
    }
}

fn wide_log(x: Value) -> Wide {
    let (e, f) = split(x);
    let quotient = f / (f + 2.0);
    let s = Wide { high: quotient, low: (-quotient).fma(f, quotient.fma(-2.0, f)) / (f + 2.0) };
    let square = s.times(s);

    let rounding_of_two_thirds = x.by_width(-1.9868215517249155e-8, 3.700743415417188e-17);
    let rest = square.high.fma(ATANH_TAIL.at(square.high), rounding_of_two_thirds);
    let tail = square.times(s).times(Wide::sum(x.number(2.0 / 3.0), rest));
    let near_one = Wide { high: s.high * 2.0, low: s.low * 2.0 }.plus_smaller(tail);

    let [high, low] = ln_2_parts(x);
    let total = Wide { high: e * high, low: e * low }.plus_smaller(near_one);
    let total = Wide::sum(total.high, total.low);
    Wide { high: with_limits(x, total.high), ..total }
}

fn wide_exp(x: Wide) -> Value {
    let (least, greatest) = exponent_limits(x.high);
    let clamped = x.high.clamp(least * LN_2, greatest * LN_2);
    let [high, low] = ln_2_parts(x.high);
    let n = (clamped * LOG2_E).round();
    let r = Wide::sum(n.fma(-high, clamped), n.fma(-low, x.low.unless(clamped.ne(x.high), 0.0)));

    let head = Wide::sum(r.high.number(1.0), r.high);
    let rest = (r.high * r.high).fma(EXP_TAIL.at(r.high), r.low.fma(head.high, head.low));
    (head.high + rest) * 2.0 * half_power(n)
}

pub fn pow<'a>(x: Value<'a>, y: Value<'a>) -> Value<'a> {
    let magnitude = wide_exp(wide_log(x.abs()).scaled(y)).unless(x.abs().eq(1.0), 1.0);
    let is_whole = y.round().eq(y);
    let is_odd = is_whole & (y * 0.5).round().ne(y * 0.5);
    magnitude
        .unless(is_odd, magnitude.with_sign_of(x))
        .unless(x.lt(0.0) & x.is_finite() & !is_whole, f64::NAN)
        .unless(y.eq(0.0), 1.0)
}

pub fn cbrt(x: Value) -> Value {
    let magnitude = x.abs();
    let estimate = exp2(log2(magnitude) * (1.0 / 3.0));
    let root = (magnitude / (estimate * estimate) - estimate).fma(1.0 / 3.0, estimate);
    x.unless(x.is_finite() & x.ne(0.0), root.with_sign_of(x))
}
