//! Powers with a small constant exponent, as products and square roots.

use millstream_graph::{BinaryOp, DType, Direction, Graph, Result, Scalar, UnaryOp, Value};

use super::Simpler;
use crate::passes::patterns::Patterns;

/// Each product adds up to half a unit in the last place.
const MAX_EXPONENT: f64 = 4.0;

pub fn power(graph: &mut Graph, base: Value, exponent: Value) -> Simpler {
    let dtype = graph.dtype(base);
    match graph.uniform(exponent) {
        Some(Scalar::Int(exponent)) => match u8::try_from(exponent) {
            Ok(exponent) => whole_power(graph, base, exponent).map(Some),
            Err(_) => Ok(None),
        },
        Some(Scalar::Float(exponent)) if is_cheap(exponent) => {
            let base = graph.convert(base, dtype.accumulator())?;
            let result = float_power(graph, base, exponent)?;
            graph.convert(result, dtype).map(Some)
        }
        _ if matches!(dtype, DType::F32 | DType::F64) && graph.is_all(base, 2.0) => {
            graph.unary(UnaryOp::Exp2, exponent).map(Some)
        }
        _ => Ok(None),
    }
}

fn is_cheap(exponent: f64) -> bool {
    (-2.0..=MAX_EXPONENT).contains(&exponent) && exponent.fract() == 0.0
        || [0.5, 1.5].contains(&exponent.abs())
}

fn whole_power(graph: &mut Graph, base: Value, exponent: u8) -> Result<Value> {
    match exponent {
        0 => Ok(graph.full_like(base, 1)),
        1 => Ok(base),
        _ => {
            let half = whole_power(graph, base, exponent / 2)?;
            let square = graph.binary(BinaryOp::Multiply, half, half)?;
            match exponent % 2 {
                0 => Ok(square),
                _ => graph.binary(BinaryOp::Multiply, square, base),
            }
        }
    }
}

fn float_power(graph: &mut Graph, base: Value, exponent: f64) -> Result<Value> {
    if exponent.fract() == 0.0 {
        // Inverting first keeps a product from overflowing when the result does not.
        let one = graph.full_like(base, 1);
        let base = if exponent < 0.0 { graph.binary(BinaryOp::Divide, one, base)? } else { base };
        return whole_power(graph, base, exponent.abs() as u8);
    }
    // Unlike a root, a power ignores the sign of a zero and of an infinity.
    let magnitude = graph.unary(UnaryOp::Abs, base)?;
    let infinite = graph.compare_with(Direction::Eq, base, f64::NEG_INFINITY)?;
    let unsigned_zero = graph.binary_with(BinaryOp::Add, base, 0)?;
    let base = graph.select(infinite, magnitude, unsigned_zero)?;
    let (root, scale) = match exponent > 0.0 {
        true => (UnaryOp::Sqrt, BinaryOp::Multiply),
        false => (UnaryOp::Rsqrt, BinaryOp::Divide),
    };
    let root = graph.unary(root, base)?;
    if exponent.abs() < 1.0 { Ok(root) } else { graph.binary(scale, root, base) }
}
