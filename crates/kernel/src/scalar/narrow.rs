//! Floats of eight bits or fewer, which no target converts by itself.

use millstream_graph::{DType, FloatFormat, Specials};

use super::float::round_mantissa;
use super::value::Value;
use crate::Scalar;

/// The bits of 2^-127, the least value of the format that holds only powers of two. It is a
/// subnormal f32, so it is handled as bits.
const LEAST_POWER: i64 = 1 << 22;

pub(super) fn emulated(dtype: DType) -> Option<FloatFormat> {
    dtype.float_format().filter(|_| dtype.bits() <= 8)
}

/// The gap between subnormal numbers.
fn least_step(format: FloatFormat) -> f64 {
    2f64.powi(format.min_exponent() - format.mantissa_bits as i32)
}

fn least_normal(format: FloatFormat) -> f64 {
    2f64.powi(format.min_exponent())
}

/// How far a normal number's fields move to become an f32's, and what its exponent gains there.
fn widening(format: FloatFormat) -> (i64, i64) {
    (23 - i64::from(format.mantissa_bits), i64::from(127 - format.bias) << 23)
}

/// How far the sign moves to become an f32's.
fn sign_shift(format: FloatFormat) -> i64 {
    31 - i64::from(format.exponent_bits + format.mantissa_bits)
}

pub(super) fn decode(format: FloatFormat, stored: Value) -> Value {
    let bits = stored.convert(Scalar::U32);
    let fields = bits & format.magnitude_mask() as i64;
    let (shift, rebias) = widening(format);
    let normal = (fields << shift) + rebias;
    let max = format.max_bits() as i64;
    if !format.signed {
        let power = normal.unless(fields.eq(0), LEAST_POWER).bitcast(Scalar::F32);
        return power.unless(fields.gt(max), f64::NAN);
    }
    let subnormal = fields.bitcast(Scalar::I32).convert(Scalar::F32) * least_step(format);
    let magnitude = normal
        .bitcast(Scalar::F32)
        .unless(fields.lt(1 << format.mantissa_bits), subnormal)
        .unless(fields.gt(max), f64::NAN);
    let magnitude = match format.specials {
        Specials::Ieee => magnitude.unless(fields.eq(max + 1), f64::INFINITY),
        Specials::NegativeZeroNan => magnitude.unless(bits.eq(format.nan_bits() as i64), f64::NAN),
        Specials::AllOnesNan | Specials::None => magnitude,
    };
    magnitude.flip_sign(bits << sign_shift(format))
}

/// The bits of a value that the format can represent.
pub(super) fn encode(format: FloatFormat, x: Value) -> Value {
    let magnitude = x.abs();
    let (shift, rebias) = widening(format);
    let mut bits = (magnitude.bits() - rebias) >> shift;
    if format.signed {
        let steps = (magnitude * least_step(format).recip()).convert(Scalar::I32).bits();
        bits = bits.unless(magnitude.lt(least_normal(format)), steps);
    }
    if format.specials == Specials::Ieee {
        bits = bits.unless(magnitude.eq(f64::INFINITY), format.max_bits() as i64 + 1);
    }
    let sign = (x.bits() >> sign_shift(format)) & format.sign_mask() as i64;
    (bits.unless(x.is_nan(), format.nan_bits() as i64) | sign).convert(Scalar::U8)
}

/// The nearest value that the format can represent.
pub(super) fn round(format: FloatFormat, x: Value) -> Value {
    if !format.signed {
        return round_to_power_of_two(x);
    }
    let (magnitude, step) = (x.abs(), least_step(format));
    let rounded = round_mantissa(magnitude, format.mantissa_bits)
        .unless(magnitude.lt(least_normal(format)), (magnitude * step.recip()).round() * step);
    let overflow = match format.specials {
        Specials::Ieee => f64::INFINITY,
        Specials::AllOnesNan | Specials::NegativeZeroNan => f64::NAN,
        Specials::None => format.max(),
    };
    let result = rounded.unless(rounded.gt(format.max()), overflow).with_sign_of(x);
    match format.specials {
        Specials::None => result.unless(x.is_nan(), x.number(0.0).with_sign_of(-x)),
        Specials::NegativeZeroNan => {
            let result = result.unless(rounded.eq(0.0), 0.0);
            result.unless(x.is_nan() | result.is_nan(), -x.number(f64::NAN))
        }
        Specials::Ieee | Specials::AllOnesNan => result.unless(x.is_nan(), x),
    }
}

/// Ties go up. What is not positive, or overflows, becomes NaN.
fn round_to_power_of_two(x: Value) -> Value {
    let bits = x.bitcast(Scalar::I32);
    let infinity = x.number(f64::INFINITY).bitcast(Scalar::I32);
    let power = ((bits + (1 << 22)) & infinity).unless(bits.lt(LEAST_POWER * 3 / 2), LEAST_POWER);
    power.bitcast(Scalar::F32).unless(bits.le(0) | bits.ge(infinity - (1 << 22)), f64::NAN)
}
