//! Ops on integers and booleans, which are defined for all operands and never trap.

use millstream_graph::{BinaryOp, DType, UnaryOp};

use super::value::Value;
use crate::{Binary, Scalar, Unary};

/// Keeps the low bits that `dtype` has.
pub(super) fn wrap(dtype: DType, x: Value) -> Value {
    match spare_bits(dtype, x) {
        0 => x,
        spare if dtype.is_signed() => (x << spare) >> spare,
        _ => unsigned_bits(dtype, x),
    }
}

/// The bits of `dtype`, with no copies of the sign above them.
pub(super) fn unsigned_bits(dtype: DType, x: Value) -> Value {
    x.bits() & (u64::MAX >> (64 - dtype.bits())) as i64
}

fn spare_bits(dtype: DType, x: Value) -> i64 {
    i64::from(x.scalar().bits()) - dtype.bits() as i64
}

pub(super) fn unary(op: UnaryOp, dtype: DType, x: Value) -> Value {
    if dtype == DType::Bool {
        return if matches!(op, UnaryOp::Not | UnaryOp::LeadingZeros) { !x } else { x };
    }
    let count = |op| unsigned_bits(dtype, x).unary(op).bitcast(x.scalar());
    let result = match op {
        UnaryOp::Abs => x.binary(Binary::Maximum, if dtype.is_signed() { -x } else { x }),
        UnaryOp::Negate => -x,
        UnaryOp::Sign if dtype.is_signed() => {
            x.binary(Binary::Minimum, 1).binary(Binary::Maximum, -1)
        }
        UnaryOp::Sign => x.binary(Binary::Minimum, 1),
        UnaryOp::Not => !x,
        UnaryOp::PopCount => count(Unary::PopCount),
        UnaryOp::LeadingZeros => count(Unary::LeadingZeros) - spare_bits(dtype, x),
        _ => unreachable!("a graph has no {op:?} of {dtype}"),
    };
    wrap(dtype, result)
}

pub(super) fn binary<'a>(op: BinaryOp, dtype: DType, x: Value<'a>, y: Value<'a>) -> Value<'a> {
    let last_bit = dtype.bits() as i64 - 1;
    let count = || y.bits().binary(Binary::Minimum, last_bit);
    let shifts_all_out = || y.bits().gt(last_bit);
    let result = match op {
        BinaryOp::Add => x + y,
        // The emitters for GPUs must know a negation when they see one.
        BinaryOp::Subtract if x.is_constant(0) => -y,
        BinaryOp::Multiply if x.is_constant(-1) => -y,
        BinaryOp::Multiply if y.is_constant(-1) => -x,
        BinaryOp::Subtract => x - y,
        BinaryOp::Multiply => x * y,
        BinaryOp::Divide => (x / safe_divisor(x, y)).unless(y.eq(0), -1),
        BinaryOp::Remainder => (x % safe_divisor(x, y)).unless(y.eq(0), x),
        BinaryOp::Power => power(x, y),
        BinaryOp::Maximum => x.binary(Binary::Maximum, y),
        BinaryOp::Minimum => x.binary(Binary::Minimum, y),
        BinaryOp::And => x & y,
        BinaryOp::Or => x | y,
        BinaryOp::Xor => x ^ y,
        BinaryOp::ShiftLeft => (x.bits() << count()).unless(shifts_all_out(), 0),
        BinaryOp::ShiftRightLogical => {
            (unsigned_bits(dtype, x) >> count()).unless(shifts_all_out(), 0)
        }
        BinaryOp::ShiftRightArithmetic => {
            let (signed, spare) = (x.scalar().signed(), spare_bits(dtype, x));
            ((x.bitcast(signed) << spare) >> spare) >> count().bitcast(signed)
        }
        BinaryOp::Atan2 | BinaryOp::Complex => unreachable!("a graph has no {op:?} of {dtype}"),
    };
    wrap(dtype, result.bitcast(x.scalar()))
}

pub(super) fn logical<'a>(op: BinaryOp, x: Value<'a>, y: Value<'a>) -> Value<'a> {
    match op {
        BinaryOp::Or | BinaryOp::Add | BinaryOp::Maximum => x | y,
        BinaryOp::And | BinaryOp::Multiply | BinaryOp::Minimum => x & y,
        BinaryOp::Xor | BinaryOp::Subtract => x ^ y,
        _ => binary(op, DType::U8, x.convert(Scalar::U8), y.convert(Scalar::U8)).ne(0),
    }
}

/// One where the division would trap, which also gives `MIN / -1` its wrapped result.
fn safe_divisor<'a>(x: Value<'a>, y: Value<'a>) -> Value<'a> {
    let nonzero = y.unless(y.eq(0), 1);
    if x.scalar().is_signed() { nonzero.unless(x.eq(x.sign_mask()) & y.eq(-1), 1) } else { nonzero }
}

/// A negative exponent gives the truncated reciprocal: zero, unless the base is 1 or -1.
fn power<'a>(base: Value<'a>, exponent: Value<'a>) -> Value<'a> {
    let is_negative = exponent.lt(0);
    let bits = exponent.unless(is_negative, exponent & 1).bits();
    let [product, ..] = Value::iterate(
        [base.number(1), base, bits],
        |[_, _, bits]| bits.ne(0),
        |[product, square, bits]| {
            [product.unless((bits & 1).ne(0), product * square), square * square, bits >> 1]
        },
    );
    product.unless(is_negative & base.ne(1) & base.ne(-1), 0)
}
