//! Steps that work on each element alone.

use millstream_graph::{BinaryOp, Comparison, DType, Direction, Op, Result, UnaryOp, Value};

use super::operands::{is_arithmetic, is_wide_float};
use super::{Generator, require};

pub fn unary(g: &mut Generator) -> Result<Vec<Value>> {
    use UnaryOp::*;
    let x = g.pick(0, |_| true)?;
    let dtype = g.graph.dtype(x);
    let (op, x) = match g.rng.u8(..5) {
        _ if dtype == DType::Bool => (Not, x),
        _ if dtype.is_integer() => (g.choose(&[Abs, Negate, Sign, Not, PopCount, LeadingZeros]), x),
        0 if dtype.is_complex() => {
            let x = g.fresh(g.ty(x));
            (
                g.choose(&[
                    Sign, Sqrt, Rsqrt, Exp, Expm1, Log, Log1p, Logistic, Tanh, Sin, Cos, Tan,
                ]),
                x,
            )
        }
        _ if dtype.is_complex() => (g.choose(&[Abs, Negate, Real, Imag]), x),
        0 if g.is_exact(x) => (g.choose(&[Sign, Floor, Ceil, RoundAway, RoundEven, IsFinite]), x),
        _ if !is_wide_float(dtype) => (g.choose(&[Abs, Negate]), x),
        1 => {
            let x = if g.is_exact(x) && g.one_in(4) { x } else { g.positive(x)? };
            (g.choose(&[Sqrt, Rsqrt, Cbrt, Log, Log2, Log1p]), x)
        }
        2 => (g.choose(&[Exp, Exp, Exp2, Expm1, Erfc, Tan]), g.bounded(x, 1.25)?),
        _ => (g.choose(&[Abs, Negate, Logistic, Tanh, Tanh, Sin, Cos, Erf]), x),
    };
    Ok(vec![g.graph.unary(op, x)?])
}

pub fn binary(g: &mut Generator) -> Result<Vec<Value>> {
    use BinaryOp::*;
    let x = g.pick(0, |_| true)?;
    let (y, dtype) = (g.like(&g.ty(x))?, g.graph.dtype(x));
    let (x, y) = if g.rng.bool() { (x, y) } else { (y, x) };
    let exact = g.is_exact(x) && g.is_exact(y);
    let integer_ops = [
        Divide,
        Remainder,
        Power,
        And,
        Or,
        Xor,
        ShiftLeft,
        ShiftRightLogical,
        ShiftRightArithmetic,
    ];
    let (op, x, y) = match g.rng.u8(..12) {
        _ if dtype == DType::Bool => {
            (g.choose(&[And, Or, Xor, Add, Multiply, Maximum, Minimum]), x, y)
        }
        0..6 if dtype.is_integer() => (g.choose(&integer_ops), x, y),
        0..3 if dtype.is_complex() => (Divide, x, g.fresh(g.ty(y))),
        0 if exact && is_wide_float(dtype) => (g.choose(&[Divide, Remainder, Atan2, Power]), x, y),
        1 if is_wide_float(dtype) => (g.choose(&[Divide, Divide, Atan2]), x, g.positive(y)?),
        2 if is_wide_float(dtype) => (Power, g.positive(x)?, g.bounded(y, 2.0)?),
        3 if g.profile.dtypes.contains(&dtype.complex()) && g.one_in(3) => (Complex, x, y),
        4..7 if !dtype.is_complex() => (g.choose(&[Maximum, Minimum]), x, y),
        _ => {
            require(exact || is_arithmetic(dtype))?;
            (g.choose(&[Add, Add, Subtract, Multiply, Multiply]), x, y)
        }
    };
    Ok(vec![g.graph.binary(op, x, y)?])
}

pub fn select(g: &mut Generator) -> Result<Vec<Value>> {
    use Direction::*;
    let then = g.pick(0, |_| true)?;
    let ty = g.ty(then);
    let compared = ty.with_dtype(g.dtype(|_| true)?);
    let (x, y) = (g.exact_like(&compared)?, g.exact_like(&compared)?);
    let total_order = compared.dtype.is_float() && g.one_in(5);
    let comparison = Comparison { direction: g.choose(&[Eq, Ne, Lt, Le, Gt, Ge]), total_order };
    let condition = g.graph.add(Op::Compare(comparison), &[x, y])?;
    let otherwise = g.like(&ty)?;
    Ok(vec![condition, g.graph.select(condition, then, otherwise)?])
}

pub fn convert(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick(0, |_| true)?;
    let exact = g.is_exact(x);
    let dtype = g.dtype(|dtype| exact || is_wide_float(dtype) || dtype.is_complex())?;
    Ok(vec![g.graph.add(Op::Convert(dtype), &[x])?])
}

/// Only to integers: other bits would be subnormals and NaNs, which devices need not keep.
pub fn bitcast(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick_exact(0, |dtype| dtype.is_integer() || is_wide_float(dtype))?;
    let dtype = g.dtype(DType::is_integer)?;
    Ok(vec![g.graph.add(Op::Bitcast(dtype), &[x])?])
}

pub fn float_only(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick(0, is_wide_float)?;
    let ty = g.ty(x);
    Ok(vec![match g.rng.u8(..6) {
        0 if g.is_exact(x) => {
            let (exponent_bits, mantissa_bits) = (g.rng.u32(2..9), g.rng.u32(..12));
            g.graph.add(Op::ReducePrecision { exponent_bits, mantissa_bits }, &[x])?
        }
        1 => {
            let (y, z) = (g.like(&ty)?, g.like(&ty)?);
            g.graph.add(Op::Fma, &[x, y, z])?
        }
        2 => {
            let draw = g.fresh(ty.with_dtype(DType::I32));
            let rarely = g.graph.compare_with(Direction::Eq, draw, 7)?;
            let special = g.choose(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]);
            let spoiled = g.graph.binary_with(BinaryOp::Add, x, special)?;
            g.graph.select(rarely, spoiled, x)?
        }
        // A leaky rectifier compares what was rounded, but is continuous.
        _ => {
            let is_positive = g.graph.compare_with(Direction::Gt, x, 0)?;
            let leak = g.graph.binary_with(BinaryOp::Multiply, x, 0.125)?;
            g.graph.select(is_positive, x, leak)?
        }
    }])
}
