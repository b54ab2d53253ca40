//! Random convolutions, poolings and their gradients.

use fastrand::Rng;
use itertools::{Itertools, izip};
use millstream_graph::{
    BinaryOp, Convolution, ConvolutionAxes, DType, Dims, Direction, Graph, Monoid, Op, PadAxis,
    Precision, Result, SliceAxis, TensorType, Value, WindowAxis,
};

use super::{SPECIAL, WHOLE, check_random, choose, input, named, shuffled};
use crate::passes::axes::{pick, sorting};

/// A window, and an extent that it fits in.
fn window(rng: &mut Rng) -> (WindowAxis, usize) {
    let mut sometimes = |most: usize| if rng.usize(..3) == 0 { rng.usize(2..=most) } else { 1 };
    let (stride, base_dilation, window_dilation) =
        (sometimes(3), sometimes(4), sometimes(4) / 4 + 1);
    let (size, extent) = (rng.usize(1..6), rng.usize(1..6));
    let pad_low = rng.i64(-1..3);
    let least =
        ((size - 1) * window_dilation) as i64 - ((extent - 1) * base_dilation) as i64 - pad_low;
    let pad_high = rng.i64(-1..2).max(least);
    let reversed = rng.bool();
    (
        WindowAxis { size, stride, pad_low, pad_high, base_dilation, window_dilation, reversed },
        extent,
    )
}

fn arranged(rng: &mut Rng, rank: usize) -> ConvolutionAxes {
    let axes = shuffled(rng, rank);
    ConvolutionAxes { batch: axes[0], feature: axes[1], spatial: axes[2..].into() }
}

fn operand(
    graph: &mut Graph,
    axes: &ConvolutionAxes,
    sizes: [usize; 2],
    spatial: &[usize],
) -> Value {
    let places = [&[axes.batch, axes.feature], &axes.spatial[..]].concat();
    input(graph, &pick(&[&sizes, spatial].concat(), &sorting(&places)))
}

fn convolve(graph: &mut Graph, rng: &mut Rng) -> Result<Value> {
    let (window, extents): (Vec<_>, Dims) = (0..rng.usize(..3)).map(|_| window(rng)).unzip();
    let [image, kernel, output] = [(); 3].map(|()| arranged(rng, window.len() + 2));
    let [feature_groups, batch_groups] = *choose(rng, &[[1, 1], [1, 1], [1, 1], [2, 1], [1, 2]]);
    let [batch, depth, outputs] = [(); 3].map(|()| rng.usize(1..4));
    let mut x = operand(graph, &image, [batch * batch_groups, depth * feature_groups], &extents);
    let sizes = window.iter().map(|axis| axis.size).collect_vec();
    let mut w = operand(graph, &kernel, [outputs * feature_groups * batch_groups, depth], &sizes);
    if let Some(&axis) = image.spatial.first().filter(|_| rng.usize(..4) == 0) {
        let mut padding = vec![PadAxis::default(); window.len() + 2];
        padding[axis] = PadAxis { low: 1, high: 2, interior: rng.usize(..2) };
        let zero = graph.scalar(DType::F32, 0);
        (x, w) = (graph.pad(x, zero, &padding)?, graph.reverse(w, &kernel.spatial)?);
    }
    let (dtype, precision) = (DType::F32, Precision::Highest);
    let op = Convolution {
        window,
        input: image,
        filter: kernel,
        output,
        feature_groups,
        batch_groups,
        dtype,
        precision,
    };
    graph.add(Op::Convolution(Box::new(op)), &[x, w])
}

#[test]
fn convolutions_keep_their_values_and_lose_their_gaps() {
    for graph in check_random(1500, WHOLE, |graph, rng| Ok(vec![convolve(graph, rng)?])) {
        for op in named(&graph, "convolution") {
            let Op::Convolution(convolution) = op else { unreachable!() };
            let is_dense =
                |it: &WindowAxis| it.base_dilation == 1 || it.stride > 1 || it.window_dilation > 1;
            assert!(convolution.window.iter().all(is_dense), "{graph}");
        }
    }
}

#[test]
fn transposes_after_a_convolution_move_on_soundly() {
    check_random(500, WHOLE, |graph, rng| {
        let mut value = convolve(graph, rng)?;
        for _ in 0..4 {
            let mut shape = graph.shape(value).clone();
            let axis = rng.usize(..shape.len());
            value = match rng.usize(..7) {
                5 => {
                    let mut axes = shape
                        .iter()
                        .map(|&limit| SliceAxis { start: 0, limit, stride: 1 })
                        .collect_vec();
                    let start = rng.usize(..shape[axis]);
                    axes[axis] = SliceAxis {
                        start,
                        limit: rng.usize(start + 1..=shape[axis]),
                        stride: rng.usize(1..3),
                    };
                    graph.slice(value, &axes)?
                }
                0 => graph.pad_axis(value, axis, [1, 0], 1)?,
                1 => graph.reverse(value, &[axis])?,
                2 => graph.concatenate(&[value, value], axis)?,
                3 => pool_gradient(graph, rng, value)?,
                4 if axis > 0 => {
                    let merged = shape.remove(axis);
                    shape[axis - 1] *= merged;
                    if shape[0] % 2 == 0 {
                        shape[0] /= 2;
                        shape.insert(1, 2);
                    }
                    graph.reshape(value, &shape)?
                }
                _ => {
                    let other = input(graph, &shape);
                    graph.binary(BinaryOp::Add, other, value)?
                }
            };
        }
        Ok(vec![value])
    });
}

fn pool_gradient(graph: &mut Graph, rng: &mut Rng, value: Value) -> Result<Value> {
    let most = if graph.ty(value).rank() > 2 { 3 } else { 7 };
    let window = graph.shape(value).iter().map(|&extent| {
        let (size, pad_low) = (rng.usize(1..most), rng.i64(0..3));
        let pad_high = rng.i64(0..2).max(size as i64 - extent as i64 - pad_low);
        WindowAxis { size, stride: rng.usize(1..4), pad_low, pad_high, ..WindowAxis::default() }
    });
    let (window, zero) = (window.collect_vec(), graph.scalar(DType::F32, 0));
    let scatter = Monoid::Add.region(DType::F32)?;
    let pooled = graph.add(
        Op::ReduceWindow { window: window.clone(), combiner: scatter.clone() },
        &[value, zero],
    )?;
    let source = graph.parameter(graph.ty(pooled).clone());
    let scalars = [DType::F32; 2].map(TensorType::scalar);
    let select = graph
        .region(scalars, |region, it| Ok(vec![region.compare(Direction::Ge, it[0], it[1])?]))?;
    graph.add(Op::SelectAndScatter { window, select, scatter }, &[value, source, zero])
}

#[test]
fn pooling_gradients_keep_their_bits() {
    let graphs = check_random(500, SPECIAL, |graph, rng| {
        let value = input(graph, &(0..rng.usize(..4)).map(|_| rng.usize(1..7)).collect_vec());
        Ok(vec![pool_gradient(graph, rng, value)?])
    });
    assert!(graphs.iter().all(|graph| named(graph, "select_and_scatter").is_empty()));
    assert!(
        graphs.iter().filter(|graph| !named(graph, "scatter").is_empty()).count() * 20
            < graphs.len()
    );
}

#[test]
fn windowed_reductions_keep_their_bits() {
    let graphs = check_random(1500, SPECIAL, |graph, rng| {
        let (mut window, shape): (Vec<_>, Dims) = (0..rng.usize(1..3)).map(|_| window(rng)).unzip();
        for (axis, &size) in izip!(&mut window, &shape) {
            let (whole, lead_in) =
                (WindowAxis { size, ..WindowAxis::default() }, size as i64 - rng.i64(0..2));
            let plain = WindowAxis { reversed: false, ..*axis };
            let choices = [
                plain,
                plain,
                WindowAxis::default(),
                whole,
                WindowAxis { pad_low: lead_in, ..whole },
                WindowAxis { pad_high: lead_in, ..whole },
            ];
            *axis = *choose(rng, &choices);
        }
        let monoid = *choose(rng, &[Monoid::Add, Monoid::Max]);
        let initial = if rng.bool() {
            graph.scalar(DType::F32, 0)
        } else {
            graph.constant(monoid.identity(DType::F32))
        };
        let (value, combiner) = (input(graph, &shape), monoid.region(DType::F32)?);
        graph.add_all(Op::ReduceWindow { window, combiner }, &[value, initial])
    });
    assert!(graphs.iter().any(|graph| !named(graph, "scan").is_empty()));
}
