//! What each elementwise graph op computes, as kernel IR, for every back end.
//!
//! A value of a graph type lives in a register of that type's [`carrier`], and is always one that
//! the graph type can represent. Operands may mix one lane with many. Complex types are expanded
//! before they get here. Types of up to 32 bits use no 64-bit lanes, which some GPUs lack.

mod float;
mod integer;
mod maths;
mod narrow;
pub(crate) mod value;

use millstream_graph::{BinaryOp, Comparison, DType, UnaryOp};

use self::value::{Value, formula};
use crate::{Builder, Reg, Scalar};

/// The type of the registers that hold values of `dtype`.
pub fn carrier(dtype: DType) -> Scalar {
    match dtype {
        DType::Bool => Scalar::Bool,
        DType::I2 | DType::I4 | DType::I8 => Scalar::I8,
        DType::I16 => Scalar::I16,
        DType::I32 => Scalar::I32,
        DType::I64 => Scalar::I64,
        DType::U2 | DType::U4 | DType::U8 => Scalar::U8,
        DType::U16 => Scalar::U16,
        DType::U32 => Scalar::U32,
        DType::U64 => Scalar::U64,
        DType::F64 | DType::C128 => Scalar::F64,
        _ => Scalar::F32,
    }
}

/// The type of the memory that holds values of `dtype`.
pub fn storage(dtype: DType) -> Scalar {
    match dtype {
        DType::F16 => Scalar::F16,
        DType::Bf16 => Scalar::Bf16,
        _ if dtype.bits() < 8 || dtype.is_float() && dtype.bits() == 8 => Scalar::U8,
        _ => carrier(dtype),
    }
}

/// Turns what was loaded from memory into a value.
pub fn decode(b: &mut Builder, dtype: DType, stored: Reg) -> Reg {
    formula(b, [stored], |[stored]| match narrow::emulated(dtype) {
        Some(format) => narrow::decode(format, stored),
        None if dtype.is_signed() => integer::wrap(dtype, stored.convert(carrier(dtype))),
        None => stored.convert(carrier(dtype)),
    })
}

/// Turns a value into what memory holds.
pub fn encode(b: &mut Builder, dtype: DType, value: Reg) -> Reg {
    formula(b, [value], |[value]| match narrow::emulated(dtype) {
        Some(format) => narrow::encode(format, value),
        None if dtype.is_signed() && dtype.bits() < 8 => integer::unsigned_bits(dtype, value),
        None => value.convert(storage(dtype)),
    })
}

/// The value, in one lane, of an element that memory holds as `stored_bits`.
pub fn constant(b: &mut Builder, dtype: DType, stored_bits: u64) -> Reg {
    if dtype.bits() >= 32 {
        return b.constant(carrier(dtype), stored_bits);
    }
    match millstream_graph::Scalar::from_bits(dtype, stored_bits.into()) {
        millstream_graph::Scalar::Int(value) => b.int(carrier(dtype), value as i64),
        value => {
            let magnitude = (value.to_f64() as f32).abs().to_bits();
            let sign = u32::from(value.to_f64().is_sign_negative()) << 31;
            b.constant(Scalar::F32, (sign | magnitude).into())
        }
    }
}

pub fn unary(b: &mut Builder, op: UnaryOp, dtype: DType, x: Reg) -> Reg {
    formula(b, [x], |[x]| {
        if dtype.is_float() { float::unary(op, dtype, x) } else { integer::unary(op, dtype, x) }
    })
}

pub fn binary(b: &mut Builder, op: BinaryOp, dtype: DType, x: Reg, y: Reg) -> Reg {
    formula(b, [x, y], |[x, y]| match dtype {
        DType::Bool => integer::logical(op, x, y),
        _ if dtype.is_float() => float::binary(op, dtype, x, y),
        _ => integer::binary(op, dtype, x, y),
    })
}

/// `x * y + z`.
pub fn fma(b: &mut Builder, dtype: DType, x: Reg, y: Reg, z: Reg) -> Reg {
    formula(b, [x, y, z], |[x, y, z]| fit(dtype, x.fma(y, z)))
}

pub fn compare(b: &mut Builder, comparison: Comparison, dtype: DType, x: Reg, y: Reg) -> Reg {
    formula(b, [x, y], |operands| {
        let [x, y] = operands.map(|operand| match dtype {
            DType::Bool => operand.convert(Scalar::I32),
            _ if dtype.is_float() && comparison.total_order => float::order_key(operand),
            _ => operand,
        });
        x.compare(comparison.direction, y)
    })
}

pub fn convert(b: &mut Builder, from: DType, to: DType, x: Reg) -> Reg {
    formula(b, [x], |[x]| match (from, to) {
        _ if from == to => x,
        _ if from.is_float() && to.is_integer() => float::to_integer(to, x),
        (DType::F64, _) if to.is_float() && to.bits() < 32 => fit(to, float::round_to_odd(x)),
        (DType::Bool, DType::F16 | DType::Bf16) => x.convert(Scalar::F32),
        _ => fit(to, x.convert(carrier(to))),
    })
}

/// Rounds as if to an IEEE format with these fields and no subnormals.
pub fn reduce_precision(
    b: &mut Builder,
    dtype: DType,
    exponent_bits: u32,
    mantissa_bits: u32,
    x: Reg,
) -> Reg {
    formula(b, [x], |[x]| float::reduce_precision(dtype, exponent_bits, mantissa_bits, x))
}

/// Rounds or wraps any value of the carrier type to one of `dtype`.
fn fit(dtype: DType, x: Value) -> Value {
    match narrow::emulated(dtype) {
        Some(format) => narrow::round(format, x),
        None if dtype.is_float() => x.convert(storage(dtype)).convert(carrier(dtype)),
        None if dtype.is_integer() => integer::wrap(dtype, x),
        None => x,
    }
}
