//! The identities of binary ops that hold for every input, NaN and signed zero included.

use millstream_graph::{BinaryOp, DType, Graph, Monoid, Op, Scalar, UnaryOp, Value};

use super::{Simpler, integers, padded_sums, power};
use crate::passes::patterns::Patterns;

pub fn commutes(op: BinaryOp, dtype: DType) -> bool {
    use BinaryOp::*;
    matches!(op, Add | Multiply | Maximum | Minimum | And | Or | Xor) && !dtype.is_complex()
}

pub fn binary(graph: &mut Graph, op: BinaryOp, lhs: Value, rhs: Value) -> Simpler {
    use BinaryOp::*;
    let dtype = graph.dtype(lhs);
    if commutes(op, dtype) && graph.literal(lhs).is_some() && graph.literal(rhs).is_none() {
        return graph.binary(op, rhs, lhs).map(Some);
    }
    if op == Power {
        return power::power(graph, lhs, rhs);
    }
    if dtype.is_complex() {
        return Ok(None);
    }
    let exact = !dtype.is_float();
    let unchanged = match op {
        Add => graph.is_all(rhs, -0.0) || graph.is_all(rhs, 0.0) && lacks_minus_zero(graph, lhs, 3),
        Subtract | Xor | ShiftLeft | ShiftRightLogical | ShiftRightArithmetic => {
            graph.is_all(rhs, 0.0)
        }
        Multiply | Divide => graph.is_all(rhs, 1.0),
        Maximum => lhs == rhs || graph.is_identity(rhs, Monoid::Max),
        Minimum => lhs == rhs || graph.is_identity(rhs, Monoid::Min),
        And => lhs == rhs || graph.is_identity(rhs, Monoid::And),
        Or => lhs == rhs || graph.is_all(rhs, 0.0),
        _ => false,
    };
    if unchanged {
        return Ok(Some(lhs));
    }
    let absorbed = match op {
        Multiply | And => exact && graph.is_all(rhs, 0.0),
        Or => graph.is_identity(rhs, Monoid::And),
        _ => false,
    };
    if absorbed {
        return Ok(Some(rhs));
    }
    if exact { on_integers(graph, op, lhs, rhs) } else { on_floats(graph, op, lhs, rhs) }
}

fn on_integers(graph: &mut Graph, op: BinaryOp, lhs: Value, rhs: Value) -> Simpler {
    use BinaryOp::*;
    if matches!(op, Subtract | Xor) && lhs == rhs {
        return Ok(Some(graph.full_like(lhs, 0)));
    }
    let Some(constant) = graph.as_integer(rhs) else {
        return if op == Add { padded_sums::sum_of_pads(graph, lhs, rhs) } else { Ok(None) };
    };
    if op == ShiftRightLogical && integers::shifts_away(graph, lhs, constant) {
        return Ok(Some(graph.full_like(lhs, 0)));
    }
    if op == Subtract {
        return graph.binary_with(Add, lhs, -constant).map(Some);
    }
    if let Some([from, x]) = graph.as_binary(lhs, Subtract)
        && op == Add
        && graph.uniform(from).is_some()
    {
        let gathered = graph.binary(Add, from, rhs)?;
        return graph.binary(Subtract, gathered, x).map(Some);
    }
    // Constants gather: (x op a) op b is x op (a op b).
    match graph.as_binary(lhs, op) {
        Some([x, inner]) if commutes(op, graph.dtype(lhs)) && graph.uniform(inner).is_some() => {
            let gathered = graph.binary(op, inner, rhs)?;
            graph.binary(op, x, gathered).map(Some)
        }
        _ => Ok(None),
    }
}

fn on_floats(graph: &mut Graph, op: BinaryOp, lhs: Value, rhs: Value) -> Simpler {
    use BinaryOp::*;
    let dtype = graph.dtype(lhs);
    // The narrowest types lack a sign, or a negative zero.
    if dtype.bits() < 16 {
        return Ok(None);
    }
    let negated = [lhs, rhs].map(|operand| graph.as_unary(operand, UnaryOp::Negate));
    let constant = graph.uniform(rhs).map(Scalar::to_f64);
    match (op, negated, constant) {
        (Add, [_, Some(rhs)], _) => graph.binary(Subtract, lhs, rhs).map(Some),
        (Add, [Some(lhs), _], _) => graph.binary(Subtract, rhs, lhs).map(Some),
        (Add, _, None) => padded_sums::sum_of_pads(graph, lhs, rhs),
        (Subtract, [_, Some(rhs)], _) => graph.binary(Add, lhs, rhs).map(Some),
        (Multiply | Divide, [Some(lhs), Some(rhs)], _) => graph.binary(op, lhs, rhs).map(Some),
        (Multiply | Divide, [Some(lhs), _], Some(by)) => graph.binary_with(op, lhs, -by).map(Some),
        // The derivative of `rsqrt`, to within a few roundings and with no division.
        (Divide, ..) if dtype.bits() >= 32 && graph.as_unary(lhs, UnaryOp::Rsqrt) == Some(rhs) => {
            let (square, size) =
                (graph.binary(Multiply, lhs, lhs)?, graph.unary(UnaryOp::Abs, lhs)?);
            graph.binary(Multiply, square, size).map(Some)
        }
        (Divide, _, Some(by)) if has_exact_inverse(by, dtype) => {
            graph.binary_with(Multiply, lhs, by.recip()).map(Some)
        }
        _ => Ok(None),
    }
}

/// Whether it is a power of two whose inverse is a normal number in every 16-bit or wider type.
fn has_exact_inverse(number: f64, dtype: DType) -> bool {
    let limit = if dtype == DType::F16 { 14 } else { 126 };
    let exponent = number.abs().log2().round();
    exponent.abs() <= limit.into() && 2f64.powi(exponent as i32) == number.abs()
}

/// Whether no element can be a negative zero, as far as `depth` producers show.
fn lacks_minus_zero(graph: &Graph, value: Value, depth: usize) -> bool {
    let node = graph.producer(value);
    let lacks = |&input: &Value| depth > 0 && lacks_minus_zero(graph, input, depth - 1);
    match &node.op {
        Op::Constant(literal) => literal.is_splat() && !graph.is_all(value, -0.0),
        // A tiny negative sum would round to a negative zero in a type of less range.
        Op::Dot(_) | Op::Convolution(_) => {
            graph.dtype(value).float_format().is_none_or(|format| format.exponent_bits >= 8)
        }
        Op::Unary(UnaryOp::Abs | UnaryOp::Exp) => true,
        Op::Reduce { .. } => graph.summed_axes(node).is_some(),
        Op::Binary(BinaryOp::Add) => node.inputs.iter().any(lacks),
        Op::Binary(BinaryOp::Subtract) => lacks(&node.inputs[0]),
        Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast { .. } => lacks(&node.inputs[0]),
        Op::Concatenate { .. } => node.inputs.len() <= 32 && node.inputs.iter().all(lacks),
        _ => false,
    }
}
