//! Result types of the ops that work on each element alone.

use super::{Checked, require};
use crate::{BinaryOp, DType, TensorType, UnaryOp};

fn is_inexact(dtype: DType) -> bool {
    dtype.is_float() || dtype.is_complex()
}

fn is_bitwise(dtype: DType) -> bool {
    dtype.is_integer() || dtype == DType::Bool
}

fn same<'a>(inputs: &[&'a TensorType]) -> Checked<&'a TensorType> {
    require!(inputs.iter().all(|ty| *ty == inputs[0]), "the inputs must have one type");
    Ok(inputs[0])
}

pub fn unary(op: UnaryOp, [input]: [&TensorType; 1]) -> Checked<TensorType> {
    use UnaryOp::*;
    let dtype = input.dtype;
    let defined = match op {
        Abs | Negate | Sign => dtype != DType::Bool,
        Not => is_bitwise(dtype),
        PopCount | LeadingZeros => dtype.is_integer(),
        Floor | Ceil | RoundAway | RoundEven | IsFinite | Erf | Erfc => dtype.is_float(),
        Sqrt | Rsqrt | Cbrt | Exp | Exp2 | Expm1 | Log | Log2 | Log1p | Logistic | Tanh | Sin
        | Cos | Tan | Real | Imag => is_inexact(dtype),
    };
    require!(defined, "it is not defined for {dtype}");
    Ok(input.with_dtype(match op {
        IsFinite => DType::Bool,
        Abs | Real | Imag => dtype.real(),
        _ => dtype,
    }))
}

pub fn binary(op: BinaryOp, inputs: [&TensorType; 2]) -> Checked<TensorType> {
    use BinaryOp::*;
    let ty = same(&inputs)?;
    let dtype = ty.dtype;
    let defined = match op {
        Add | Multiply | Maximum | Minimum => true,
        Subtract | Divide | Power => dtype != DType::Bool,
        Remainder => dtype.is_integer() || dtype.is_float(),
        Atan2 => is_inexact(dtype),
        And | Or | Xor => is_bitwise(dtype),
        ShiftLeft | ShiftRightLogical | ShiftRightArithmetic => dtype.is_integer(),
        Complex => matches!(dtype, DType::F32 | DType::F64),
    };
    require!(defined, "it is not defined for {dtype}");
    Ok(ty.with_dtype(if op == Complex { dtype.complex() } else { dtype }))
}

pub fn on_floats<const N: usize>(inputs: [&TensorType; N]) -> Checked<TensorType> {
    let ty = same(&inputs)?;
    require!(ty.dtype.is_float(), "it is not defined for {}", ty.dtype);
    Ok(ty.clone())
}

pub fn compare(inputs: [&TensorType; 2]) -> Checked<TensorType> {
    Ok(same(&inputs)?.with_dtype(DType::Bool))
}

pub fn select([condition, then, otherwise]: [&TensorType; 3]) -> Checked<TensorType> {
    require!(then == otherwise, "the two choices must have one type");
    let expected = then.with_dtype(DType::Bool);
    require!(*condition == expected, "the condition must be a {expected}");
    Ok(then.clone())
}

pub fn bitcast(dtype: DType, [input]: [&TensorType; 1]) -> Checked<TensorType> {
    let (from, to) = (input.dtype.bits(), dtype.bits());
    let mut result = input.with_dtype(dtype);
    if from > to {
        result.shape.push(from / to);
    } else if from < to {
        let parts = to / from;
        require!(result.shape.pop() == Some(parts), "a {dtype} needs a last axis of {parts}");
    }
    Ok(result)
}
