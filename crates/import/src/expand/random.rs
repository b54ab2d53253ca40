//! The `rng` op, whose state the program does not hold.

use millstream_graph::BinaryOp::{self, Add, Multiply, Subtract};
use millstream_graph::{
    DType, Direction, Error, Graph, Op, RandomAlgorithm, Result, TensorType, UnaryOp, Value,
};

/// Whoever runs an imported program answers a host call on this channel with fresh random bytes.
pub const SEED_CHANNEL: i64 = -1;

#[derive(Clone, Copy)]
pub enum Distribution {
    /// Parameters: the lowest value, and the first value above the highest.
    Uniform,
    /// Parameters: the mean and the standard deviation.
    Normal,
}

pub fn random(
    graph: &mut Graph,
    distribution: Distribution,
    [first, second]: [Value; 2],
    ty: &TensorType,
) -> Result<Value> {
    match distribution {
        Distribution::Uniform if ty.dtype.is_integer() => integers(graph, first, second, ty),
        _ if !ty.dtype.is_float() => Err(Error::Unsupported(format!("rng of {}", ty.dtype))),
        Distribution::Uniform => {
            let unit = unit_interval(graph, ty)?;
            let span = graph.binary(Subtract, second, first)?;
            let drawn = affine(graph, unit, span, first)?;
            // Rounding may reach the end of the range, which is not in it.
            let inside = graph.compare(Direction::Lt, drawn, second)?;
            graph.select(inside, drawn, first)
        }
        Distribution::Normal => {
            let standard = standard_normal(graph, ty)?;
            affine(graph, standard, second, first)
        }
    }
}

fn affine(graph: &mut Graph, drawn: Value, scale: Value, offset: Value) -> Result<Value> {
    let drawn = graph.convert(drawn, graph.dtype(scale))?;
    let scaled = graph.binary(Multiply, drawn, scale)?;
    graph.binary(Add, scaled, offset)
}

/// Random words with at least as many bits as the type's elements.
fn words(graph: &mut Graph, ty: &TensorType) -> Result<Value> {
    let results = vec![TensorType::new(DType::U64, &[2])];
    let seed = graph.add(Op::HostCall { channel: SEED_CHANNEL, results }, &[])?;
    let ty = ty.with_dtype(if ty.dtype.bits() > 32 { DType::U64 } else { DType::U32 });
    Ok(graph
        .add_node(Op::RandomBits { algorithm: RandomAlgorithm::ThreeFry, ty }, &[seed])?
        .result(1))
}

fn integers(graph: &mut Graph, low: Value, high: Value, ty: &TensorType) -> Result<Value> {
    let words = words(graph, ty)?;
    let unsigned = graph.dtype(words);
    let (low, high) = (graph.convert(low, unsigned)?, graph.convert(high, unsigned)?);
    let span = graph.binary(Subtract, high, low)?;
    let steps = graph.binary(BinaryOp::Remainder, words, span)?;
    let drawn = graph.binary(Add, steps, low)?;
    graph.convert(drawn, ty.dtype)
}

/// Evenly spread over [0, 1), in f32 or f64.
fn unit_interval(graph: &mut Graph, ty: &TensorType) -> Result<Value> {
    let dtype = ty.dtype.accumulator();
    let digits =
        if dtype == DType::F64 { f64::MANTISSA_DIGITS } else { f32::MANTISSA_DIGITS } as i32;
    let words = words(graph, ty)?;
    let kept =
        graph.binary_with(BinaryOp::ShiftRightLogical, words, dtype.bits() as i32 - digits)?;
    let kept = graph.convert(kept, dtype)?;
    graph.binary_with(Multiply, kept, 0.5f64.powi(digits))
}

/// By the Box-Muller transform.
fn standard_normal(graph: &mut Graph, ty: &TensorType) -> Result<Value> {
    let (distance, turn) = (unit_interval(graph, ty)?, unit_interval(graph, ty)?);
    let negated = graph.unary(UnaryOp::Negate, distance)?;
    let logarithm = graph.unary(UnaryOp::Log1p, negated)?;
    let square = graph.binary_with(Multiply, logarithm, -2.0)?;
    let radius = graph.unary(UnaryOp::Sqrt, square)?;
    let angle = graph.binary_with(Multiply, turn, std::f64::consts::TAU)?;
    let cosine = graph.unary(UnaryOp::Cos, angle)?;
    graph.binary(Multiply, radius, cosine)
}
