//! Hyperbolic and inverse functions, which HLO has opcodes for and graphs do not.

use std::f64::consts::LN_2;

use millstream_graph::BinaryOp::{Add, Atan2, Divide, Multiply, Subtract};
use millstream_graph::UnaryOp::{Abs, Exp, Expm1, Log, Log1p, Negate, Sqrt};
use millstream_graph::{Direction, Error, Graph, Result, Value};

type Function = fn(&mut Graph, Value) -> Result<Value>;

/// Above this, one is lost beside a square in any float type.
const LARGE: f64 = 1e9;

pub fn named(opcode: &str) -> Option<Function> {
    Some(match opcode {
        "asin" => |g, x| cosine_of_sine(g, x).and_then(|cosine| g.binary(Atan2, x, cosine)),
        "acos" => |g, x| cosine_of_sine(g, x).and_then(|sine| g.binary(Atan2, sine, x)),
        "sinh" => |g, x| odd(g, x, sinh),
        "cosh" => cosh,
        "asinh" => |g, x| odd(g, x, asinh),
        "acosh" => acosh,
        "atanh" => |g, x| odd(g, x, atanh),
        _ => return None,
    })
}

/// Narrow floats are rounded only once.
pub fn apply(graph: &mut Graph, function: Function, input: Value) -> Result<Value> {
    let dtype = graph.dtype(input);
    if !dtype.is_float() {
        return Err(Error::Unsupported(format!("this function of {dtype}")));
    }
    let wide = graph.convert(input, dtype.accumulator())?;
    let result = function(graph, wide)?;
    graph.convert(result, dtype)
}

/// Extends a function of positive numbers by `f(-x) = -f(x)`.
fn odd(g: &mut Graph, x: Value, function: Function) -> Result<Value> {
    let is_negative = g.compare_with(Direction::Lt, x, 0.0)?;
    let negated = g.unary(Negate, x)?;
    let magnitude = g.select(is_negative, negated, x)?;
    let positive = function(g, magnitude)?;
    let negative = g.unary(Negate, positive)?;
    g.select(is_negative, negative, positive)
}

/// `√((1 - x)(1 + x))`.
fn cosine_of_sine(g: &mut Graph, x: Value) -> Result<Value> {
    let one = g.full_like(x, 1.0);
    let (below, above) = (g.binary(Subtract, one, x)?, g.binary(Add, one, x)?);
    let square = g.binary(Multiply, below, above)?;
    g.unary(Sqrt, square)
}

/// `eˣ / 2`, even where `eˣ` overflows.
fn half_exp(g: &mut Graph, x: Value) -> Result<Value> {
    let half = g.binary_with(Multiply, x, 0.5)?;
    let root = g.unary(Exp, half)?;
    let half_root = g.binary_with(Multiply, root, 0.5)?;
    g.binary(Multiply, half_root, root)
}

fn cosh(g: &mut Graph, x: Value) -> Result<Value> {
    let magnitude = g.unary(Abs, x)?;
    let (rising, quarter) = (half_exp(g, magnitude)?, g.full_like(x, 0.25));
    let falling = g.binary(Divide, quarter, rising)?;
    g.binary(Add, rising, falling)
}

/// `(t + t / (t + 1)) / 2`, with `t = eˣ - 1`.
fn sinh(g: &mut Graph, x: Value) -> Result<Value> {
    let growth = g.unary(Expm1, x)?;
    let power = g.binary_with(Add, growth, 1.0)?;
    let decay = g.binary(Divide, growth, power)?;
    let sum = g.binary(Add, growth, decay)?;
    let (moderate, large) = (g.binary_with(Multiply, sum, 0.5)?, half_exp(g, x)?);
    let is_large = g.compare_with(Direction::Gt, x, LARGE.ln())?;
    g.select(is_large, large, moderate)
}

/// `ln(1 + excess)`, or `ln 2x` where `x` is large.
fn area(g: &mut Graph, x: Value, excess: Value) -> Result<Value> {
    let (moderate, logarithm) = (g.unary(Log1p, excess)?, g.unary(Log, x)?);
    let large = g.binary_with(Add, logarithm, LN_2)?;
    let is_large = g.compare_with(Direction::Gt, x, LARGE)?;
    g.select(is_large, large, moderate)
}

/// `ln(1 + x + x² / (1 + √(1 + x²)))`.
fn asinh(g: &mut Graph, x: Value) -> Result<Value> {
    let square = g.binary(Multiply, x, x)?;
    let sum = g.binary_with(Add, square, 1.0)?;
    let root = g.unary(Sqrt, sum)?;
    let divisor = g.binary_with(Add, root, 1.0)?;
    let rest = g.binary(Divide, square, divisor)?;
    let excess = g.binary(Add, x, rest)?;
    area(g, x, excess)
}

/// `ln(1 + (x - 1) + √(x - 1) √(x + 1))`.
fn acosh(g: &mut Graph, x: Value) -> Result<Value> {
    let (below, above) = (g.binary_with(Subtract, x, 1.0)?, g.binary_with(Add, x, 1.0)?);
    let (low_root, high_root) = (g.unary(Sqrt, below)?, g.unary(Sqrt, above)?);
    let root = g.binary(Multiply, low_root, high_root)?;
    let excess = g.binary(Add, below, root)?;
    area(g, x, excess)
}

/// `ln(1 + 2x / (1 - x)) / 2`.
fn atanh(g: &mut Graph, x: Value) -> Result<Value> {
    let one = g.full_like(x, 1.0);
    let (twice, gap) = (g.binary(Add, x, x)?, g.binary(Subtract, one, x)?);
    let ratio = g.binary(Divide, twice, gap)?;
    let logarithm = g.unary(Log1p, ratio)?;
    g.binary_with(Multiply, logarithm, 0.5)
}
