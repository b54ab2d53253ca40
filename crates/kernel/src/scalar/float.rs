//! Ops on floats of every width. Those narrower than 32 bits compute in f32 and round once.

use millstream_graph::{BinaryOp, DType, Specials, UnaryOp};

use super::value::Value;
use super::{carrier, fit, maths};
use crate::{Binary, Scalar, Unary};

pub(super) fn unary(op: UnaryOp, dtype: DType, x: Value) -> Value {
    if let Some(result) = maths::fast_unary(op, dtype, x) {
        return fit(dtype, result);
    }
    let result = match op {
        UnaryOp::IsFinite => return x.is_finite(),
        UnaryOp::Real => x,
        UnaryOp::Imag => x.number(0.0),
        UnaryOp::Abs => x.abs(),
        UnaryOp::Negate => -x,
        UnaryOp::Sign => x.unless(x.gt(0.0), 1.0).unless(x.lt(0.0), -1.0),
        UnaryOp::Floor => x.unary(Unary::Floor),
        UnaryOp::Ceil => x.unary(Unary::Ceil),
        UnaryOp::RoundEven => x.round(),
        UnaryOp::RoundAway => {
            let just_under_half = x.by_width(0.5f32.next_down().into(), 0.5f64.next_down());
            (x + x.number(just_under_half).with_sign_of(x)).unary(Unary::Truncate)
        }
        UnaryOp::Sqrt => x.unary(Unary::Sqrt),
        UnaryOp::Rsqrt => x.number(1.0) / x.unary(Unary::Sqrt),
        UnaryOp::Cbrt => maths::cbrt(x),
        UnaryOp::Exp => maths::exp(x),
        UnaryOp::Exp2 => maths::exp2(x),
        UnaryOp::Expm1 => maths::expm1(x),
        UnaryOp::Log => maths::log(x),
        UnaryOp::Log2 => maths::log2(x),
        UnaryOp::Log1p => maths::log1p(x),
        UnaryOp::Logistic => maths::logistic(x),
        UnaryOp::Tanh => maths::tanh(x),
        UnaryOp::Sin => maths::sin(x),
        UnaryOp::Cos => maths::cos(x),
        UnaryOp::Tan => maths::tan(x),
        UnaryOp::Erf => maths::erf(x),
        UnaryOp::Erfc => maths::erfc(x),
        UnaryOp::Not | UnaryOp::PopCount | UnaryOp::LeadingZeros => {
            unreachable!("a graph has no {op:?} of {dtype}")
        }
    };
    use UnaryOp::{Abs, Ceil, Floor, Negate, RoundAway, RoundEven, Sign};
    let is_exact = matches!(op, Abs | Negate | Sign | Floor | Ceil | RoundEven | RoundAway);
    if is_exact && dtype.bits() >= 16 { result } else { fit(dtype, result) }
}

pub(super) fn binary<'a>(op: BinaryOp, dtype: DType, x: Value<'a>, y: Value<'a>) -> Value<'a> {
    let result = match op {
        BinaryOp::Maximum => return x.binary(Binary::Maximum, y),
        BinaryOp::Minimum => return x.binary(Binary::Minimum, y),
        BinaryOp::Add => x + y,
        BinaryOp::Subtract => x - y,
        BinaryOp::Multiply => x * y,
        BinaryOp::Divide => maths::fast_quotient(dtype, x, y).unwrap_or_else(|| x / y),
        BinaryOp::Remainder => maths::remainder(x, y),
        BinaryOp::Power => maths::pow(x, y),
        BinaryOp::Atan2 => maths::atan2(x, y),
        _ => unreachable!("a graph has no {op:?} of {dtype}"),
    };
    fit(dtype, result)
}

/// A signed integer that compares as the float does in total order.
pub(super) fn order_key(x: Value) -> Value {
    let signed = x.bitcast(x.bits().scalar().signed());
    signed.unless(signed.lt(0), signed ^ !x.sign_mask())
}

/// Truncates and saturates; NaN becomes zero.
pub(super) fn to_integer(to: DType, x: Value) -> Value {
    let (min, max) = to.integer_range();
    let x = x.unless(x.is_nan(), 0.0);
    if to.bits() < 32 {
        return x.clamp(min as f64, max as f64).convert(Scalar::I32).convert(carrier(to));
    }
    // The greatest integer may not be a float, but the power of two after it is.
    let overflows = x.ge((max + 1) as f64);
    let inside = x.unless(x.lt(min as f64), min as f64).unless(overflows, 0.0);
    inside.convert(carrier(to)).unless(overflows, max as i64)
}

/// Narrows an f64 to an f32 whose last bit says whether anything was lost, so that rounding it to
/// fewer bits again gives what rounding once would.
pub(super) fn round_to_odd(x: Value) -> Value {
    let nearest = x.convert(Scalar::F32);
    let back = nearest.convert(Scalar::F64);
    let truncated = nearest.bits() - back.abs().gt(x.abs()).convert(Scalar::U32);
    (truncated | back.ne(x).convert(Scalar::U32)).bitcast(Scalar::F32)
}

/// Rounds to this many mantissa bits, with ties to even. NaN does not survive.
pub(super) fn round_mantissa(x: Value, mantissa_bits: u32) -> Value {
    let dropped = x.mantissa_bits() - i64::from(mantissa_bits);
    if dropped <= 0 {
        return x;
    }
    let under_half = (1 << (dropped - 1)) - 1;
    let rounded = x.bits() + ((x.bits() >> dropped) & 1) + under_half;
    (rounded & (-1 << dropped)).bitcast(x.scalar())
}

pub(super) fn reduce_precision(
    dtype: DType,
    exponent_bits: u32,
    mantissa_bits: u32,
    x: Value,
) -> Value {
    let Some(format) = dtype.float_format() else { return x };
    let mut result = x;
    if mantissa_bits < format.mantissa_bits {
        result = round_mantissa(x, mantissa_bits);
        if format.exponent_bits < 8 && format.specials == Specials::Ieee {
            // The dropped bits of a subnormal are those of its own format, not of its carrier.
            let step = 2f64.powi(format.min_exponent() - mantissa_bits as i32);
            let is_subnormal = x.abs().lt(2f64.powi(format.min_exponent()));
            result = result.unless(is_subnormal, (x * step.recip()).round() * step);
        }
    }
    if exponent_bits < format.exponent_bits {
        let bias = (1 << exponent_bits.saturating_sub(1)) - 1;
        let magnitude = result.abs();
        result = magnitude
            .unless(magnitude.ge(2f64.powi(bias + 1)), f64::INFINITY)
            .unless(magnitude.lt(2f64.powi(1 - bias)), 0.0)
            .with_sign_of(x);
    }
    fit(dtype, result.unless(x.is_nan(), x))
}
