//! Rules that follow from the values that integers can take, as positions made from iotas and tables do.

use millstream_graph::{BinaryOp, DType, Direction, Element, Graph, Literal, Monoid, Op, Value};

use super::Simpler;
use crate::passes::patterns::Patterns;

/// How many producers back an expression is followed.
const MAX_DEPTH: usize = 8;

/// The least and the greatest value of an integer tensor's elements.
fn range(graph: &Graph, value: Value, depth: usize) -> (i128, i128) {
    let node = graph.producer(value);
    let (min, max) = graph.dtype(value).integer_range();
    let input = |at: usize| range(graph, node.inputs[at], depth - 1);
    let constant = || graph.as_integer(node.inputs[1]).filter(|&it| it >= 0);
    let found = match &node.op {
        Op::Constant(literal) if !literal.is_splat() => match graph.dtype(value) {
            DType::I32 => extremes::<i32>(literal),
            DType::I64 => extremes::<i64>(literal),
            _ => None,
        },
        Op::Constant(_) => graph.as_integer(value).map(|it| (it, it)),
        Op::Iota { ty, axis } => Some((0, ty.shape[*axis] as i128 - 1)),
        _ if depth == 0 => None,
        Op::Broadcast { .. } | Op::Reshape(_) | Op::Transpose(_) | Op::Reverse(_) => Some(input(0)),
        Op::Slice(_) | Op::DynamicSlice(_) | Op::Gather { .. } => Some(input(0)),
        Op::Convert(_) if graph.dtype(node.inputs[0]).is_integer() => Some(input(0)),
        Op::Binary(BinaryOp::Multiply) => constant().and_then(|by| {
            let (low, high) = input(0);
            low.checked_mul(by).zip(high.checked_mul(by))
        }),
        Op::Binary(BinaryOp::And) => constant().map(|mask| (0, mask)),
        Op::Binary(
            op @ (BinaryOp::Add | BinaryOp::Subtract | BinaryOp::Maximum | BinaryOp::Minimum),
        ) => {
            let (a, b) = (input(0), input(1));
            Some(match op {
                BinaryOp::Add => (a.0 + b.0, a.1 + b.1),
                BinaryOp::Subtract => (a.0 - b.1, a.1 - b.0),
                BinaryOp::Maximum => (a.0.max(b.0), a.1.max(b.1)),
                _ => (a.0.min(b.0), a.1.min(b.1)),
            })
        }
        _ => None,
    };
    found.filter(|&(low, high)| min <= low && high <= max).unwrap_or((min, max))
}

/// Of a table of indices, which may be far too large to fold.
fn extremes<T: Element + Ord + Into<i128>>(literal: &Literal) -> Option<(i128, i128)> {
    let elements = literal.to_vec::<T>().ok()?;
    let (low, high) =
        (elements.iter().copied().reduce(T::min), elements.into_iter().reduce(T::max));
    Some((low?.into(), high?.into()))
}

/// The outcome of a comparison with a constant, if it is the same for every element.
pub fn decide(graph: &Graph, direction: Direction, lhs: Value, rhs: Value) -> Option<bool> {
    let bound = graph.as_integer(rhs).filter(|_| graph.dtype(rhs).is_integer())?;
    let (low, high) = range(graph, lhs, MAX_DEPTH);
    let outcome = |number: i128| match direction {
        Direction::Lt => Some(number < bound),
        Direction::Le => Some(number <= bound),
        Direction::Gt => Some(number > bound),
        Direction::Ge => Some(number >= bound),
        _ => (bound < low || bound > high).then_some(direction == Direction::Ne),
    };
    outcome(low).filter(|&it| outcome(high) == Some(it))
}

/// Whether shifting `value` right by `bits` leaves nothing.
pub fn shifts_away(graph: &Graph, value: Value, bits: i128) -> bool {
    let (low, high) = range(graph, value, MAX_DEPTH);
    low >= 0 && (0..64).contains(&bits) && high >> bits == 0
}

/// Computes positions in the narrower type that they are converted to. Random numbers count their
/// elements in 64 bits, which halves a vector's lanes.
pub fn narrow(graph: &mut Graph, input: Value, dtype: DType) -> Simpler {
    if let Some(sum) = narrow_sum(graph, input, dtype)? {
        return Ok(Some(sum));
    }
    let from = graph.dtype(input);
    let narrows = from.is_integer() && dtype.is_integer() && dtype.bits() == 32 && from.bits() > 32;
    if !narrows || !is_position(graph, input, MAX_DEPTH) {
        return Ok(None);
    }
    let node = graph.producer(input).clone();
    if let Op::Iota { ty, axis } = node.op {
        let fits = i32::try_from(ty.shape[axis]).is_ok();
        return fits.then(|| graph.iota(ty.with_dtype(dtype), axis)).transpose();
    }
    let inputs =
        node.inputs.iter().map(|&it| graph.convert(it, dtype)).collect::<Result<Vec<_>, _>>()?;
    graph.add(node.op, &inputs).map(Some)
}

/// Sums integers in their own type, if they were widened only for a sum that is narrowed again.
fn narrow_sum(graph: &mut Graph, input: Value, dtype: DType) -> Simpler {
    let node = graph.producer(input).clone();
    let (Op::Reduce { axes, combiner }, &[terms, initial]) = (&node.op, &node.inputs[..]) else {
        return Ok(None);
    };
    let wide = graph.dtype(input);
    let wraps_alike = Monoid::of(combiner) == Some(Monoid::Add)
        && graph.is_identity(initial, Monoid::Add)
        && wide.is_integer()
        && dtype.is_integer()
        && dtype.bits() < wide.bits()
        && matches!(graph.op(terms), Op::Convert(_))
        && graph.dtype(graph.source(terms)) == dtype;
    wraps_alike.then(|| graph.reduce(Monoid::Add, graph.source(terms), axes)).transpose()
}

/// Whether a value is made of iotas and constants, by ops whose low bits depend only on low bits.
fn is_position(graph: &Graph, value: Value, depth: usize) -> bool {
    let node = graph.producer(value);
    match node.op {
        Op::Iota { .. } => true,
        Op::Constant(_) => depth < MAX_DEPTH,
        Op::Binary(BinaryOp::Add | BinaryOp::Multiply) | Op::Broadcast { .. } | Op::Reshape(_) => {
            depth > 0 && node.inputs.iter().all(|&input| is_position(graph, input, depth - 1))
        }
        _ => false,
    }
}
