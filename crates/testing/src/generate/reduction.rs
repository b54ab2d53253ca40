//! Steps that combine many elements.

use itertools::Itertools;
use millstream_graph::{
    BinaryOp, DType, Direction, Monoid, Op, Result, TensorType, UnaryOp, Value, WindowAxis, infer,
};

use super::operands::{is_arithmetic, is_wide_float};
use super::{Generator, require};

/// A monoid, and a tensor that it cannot overflow on.
fn reducible(g: &mut Generator) -> Result<(Monoid, Value)> {
    use Monoid::*;
    let x = g.pick(1, |dtype| dtype == DType::Bool || is_arithmetic(dtype))?;
    let dtype = g.graph.dtype(x);
    if is_wide_float(dtype) && g.one_in(10) {
        let small = g.bounded(x, 1.0 / 4096.0)?;
        return Ok((Multiply, g.graph.binary_with(BinaryOp::Add, small, 1)?));
    }
    let monoids: &[Monoid] = match dtype {
        _ if dtype.is_complex() => &[Add],
        _ if dtype.is_float() => &[Add, Add, Add, Max, Min],
        _ => &[Add, Add, Multiply, Max, Min, And, Or, Xor],
    };
    Ok((g.choose(monoids), x))
}

fn some_axes(g: &mut Generator, x: Value) -> Vec<usize> {
    let rank = g.ty(x).rank();
    match g.rng.u8(..4) {
        0 => vec![0],
        1 => vec![rank - 1],
        _ => g.subset(rank),
    }
}

pub fn reduce(g: &mut Generator) -> Result<Vec<Value>> {
    let (monoid, x) = reducible(g)?;
    let axes = some_axes(g, x);
    if !g.one_in(6) {
        return Ok(vec![g.graph.reduce(monoid, x, &axes)?]);
    }
    let dtype = g.graph.dtype(x);
    let initial = g.like(&TensorType::scalar(dtype))?;
    let op = Op::Reduce { axes: axes.into(), combiner: monoid.region(dtype)? };
    Ok(vec![g.graph.add(op, &[x, initial])?])
}

/// The largest element and its first position, reduced together.
pub fn arg_max(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick_exact(1, |dtype| dtype.is_integer() || is_wide_float(dtype))?;
    let ty = g.ty(x);
    let axis = g.rng.usize(..ty.rank());
    let positions = g.graph.iota(ty.with_dtype(DType::I32), axis)?;
    let least = g.graph.constant(Monoid::Max.identity(ty.dtype));
    let last = g.graph.constant(Monoid::Min.identity(DType::I32));
    let scalars = [ty.dtype, DType::I32, ty.dtype, DType::I32].map(TensorType::scalar);
    let combiner = g.graph.region(scalars, |region, values| {
        let (a, i, b, j) = (values[0], values[1], values[2], values[3]);
        let greater = region.compare(Direction::Gt, a, b)?;
        let equal = region.compare(Direction::Eq, a, b)?;
        let earlier = region.compare(Direction::Lt, i, j)?;
        let wins_tie = region.binary(BinaryOp::And, equal, earlier)?;
        let wins = region.binary(BinaryOp::Or, greater, wins_tie)?;
        Ok(vec![region.select(wins, a, b)?, region.select(wins, i, j)?])
    })?;
    g.graph.add_all(Op::Reduce { axes: [axis][..].into(), combiner }, &[x, positions, least, last])
}

/// A softmax or a normalisation: reductions that are spread back over what they reduced.
pub fn normalise(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick(1, is_wide_float)?;
    let (ty, axes) = (g.ty(x), some_axes(g, x));
    let spread = |g: &mut Generator, monoid, value| -> Result<_> {
        let reduced = g.graph.reduce(monoid, value, &axes)?;
        Ok((reduced, g.graph.broadcast(reduced, &ty.shape, &ty.other_axes(&axes))?))
    };
    if g.rng.bool() {
        let (_, largest) = spread(g, Monoid::Max, x)?;
        let shifted = g.graph.binary(BinaryOp::Subtract, x, largest)?;
        let weights = g.graph.unary(UnaryOp::Exp, shifted)?;
        let (sum, total) = spread(g, Monoid::Add, weights)?;
        return Ok(vec![sum, g.graph.binary(BinaryOp::Divide, weights, total)?]);
    }
    let share = 1.0 / axes.iter().map(|&axis| ty.shape[axis].max(1)).product::<usize>() as f64;
    let (_, total) = spread(g, Monoid::Add, x)?;
    let mean = g.graph.binary_with(BinaryOp::Multiply, total, share)?;
    let centred = g.graph.binary(BinaryOp::Subtract, x, mean)?;
    let source = g.choose(&[x, centred]);
    let squares = g.graph.binary(BinaryOp::Multiply, source, source)?;
    let (sum, total) = spread(g, Monoid::Add, squares)?;
    let variance = g.graph.binary_with(BinaryOp::Multiply, total, share)?;
    let variance = g.graph.binary_with(BinaryOp::Add, variance, 0.25)?;
    let scale = g.graph.unary(UnaryOp::Rsqrt, variance)?;
    Ok(vec![sum, g.graph.binary(BinaryOp::Multiply, centred, scale)?])
}

impl Generator<'_> {
    pub fn window_axis(&mut self, extent: usize, dilated: bool) -> WindowAxis {
        let size = self.choose(&[1, 2, 2, 3, 3, 3, 5, 7]).min(extent + 1);
        let [pad_low, pad_high] = match self.rng.u8(..3) {
            0 => [0, 0],
            1 => [(size as i64 - 1) / 2, size as i64 / 2],
            _ => [(); 2].map(|()| self.rng.i64(-i64::from(dilated)..4)),
        };
        let dilations: &[usize] = if dilated { &[1, 1, 1, 1, 1, 2, 3] } else { &[1] };
        WindowAxis {
            size,
            stride: self.choose(&[1, 1, 1, 2, 2, 3]),
            pad_low,
            pad_high,
            base_dilation: self.choose(dilations),
            window_dilation: self.choose(dilations),
            reversed: false,
        }
    }

    fn pooling(&mut self, shape: &[usize], dilated: bool) -> Result<Vec<WindowAxis>> {
        let axis = |&extent| {
            if self.rng.bool() { self.window_axis(extent, dilated) } else { WindowAxis::default() }
        };
        let window = shape.iter().map(axis).collect_vec();
        require(window.iter().map(|axis| axis.size).product::<usize>() < 50)?;
        Ok(window)
    }
}

pub fn reduce_window(g: &mut Generator) -> Result<Vec<Value>> {
    let (monoid, x) = reducible(g)?;
    let ty = g.ty(x);
    let mut window = g.pooling(&ty.shape, true)?;
    let axis = g.rng.usize(..ty.rank());
    // Frameworks write a running reduction as a window that is as wide as its axis.
    if let size @ 1..100 = ty.shape[axis]
        && g.one_in(5)
    {
        window.fill(WindowAxis::default());
        let before = g.choose(&[0, size as i64 - 1]);
        (window[axis].size, window[axis].pad_low) = (size, before);
        window[axis].pad_high = size as i64 - 1 - before;
    }
    let initial = g.graph.constant(monoid.identity(ty.dtype));
    Ok(vec![
        g.graph
            .add(Op::ReduceWindow { window, combiner: monoid.region(ty.dtype)? }, &[x, initial])?,
    ])
}

pub fn select_and_scatter(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick_exact(1, is_wide_float)?;
    let ty = g.ty(x);
    let (scalar, scatter) = (TensorType::scalar(ty.dtype), Monoid::Add.region(ty.dtype)?);
    let window = g.pooling(&ty.shape, false)?;
    let pool = Op::ReduceWindow { window: window.clone(), combiner: scatter.clone() };
    let source = g.like(&infer(&pool, &[&ty, &scalar])?[0])?;
    let direction = g.choose(&[Direction::Ge, Direction::Ge, Direction::Le]);
    let select = g.graph.region([scalar.clone(), scalar], |region, pair| {
        Ok(vec![region.compare(direction, pair[0], pair[1])?])
    })?;
    let zero = g.graph.scalar(ty.dtype, 0);
    Ok(vec![g.graph.add(Op::SelectAndScatter { window, select, scatter }, &[x, source, zero])?])
}

pub fn scan(g: &mut Generator) -> Result<Vec<Value>> {
    let (monoid, x) = reducible(g)?;
    let ty = g.ty(x);
    let (axis, reverse) = (g.rng.usize(..ty.rank()), g.one_in(3));
    let initial = g.graph.constant(monoid.identity(ty.dtype));
    Ok(vec![
        g.graph
            .add(Op::Scan { axis, reverse, combiner: monoid.region(ty.dtype)? }, &[x, initial])?,
    ])
}
