//! Random chains of views, elementwise ops, reductions, dots and indexing.

use fastrand::Rng;
use itertools::Itertools;
use millstream_graph::{
    BinaryOp, DType, Dims, Direction, Dot, Graph, IndexingAxes, Monoid, Op, PadAxis, Precision,
    Result, SliceAxis, TensorType, UnaryOp, Value,
};

use super::{SPECIAL, WHOLE, check_random, choose, input, named, shuffled};
use crate::passes::axes::{other_axes, pick};

#[test]
fn random_chains_keep_their_bits() {
    for numbers in [WHOLE, SPECIAL] {
        check_random(1500, numbers, |graph, rng| {
            let shape: Dims = (0..rng.usize(..4)).map(|_| rng.usize(1..5)).collect();
            let mut values = vec![like(graph, rng, &shape, &[])?];
            for _ in 0..rng.usize(1..9) {
                let last = values[values.len() - 1];
                let next = if rng.bool() {
                    view(graph, rng, last, &values)?
                } else {
                    compute(graph, rng, last, &values)?
                };
                values.extend(
                    (graph.ty(next).elements() < 300 && graph.ty(next).rank() < 6).then_some(next),
                );
            }
            Ok(vec![values[values.len() - 1], *choose(rng, &values)])
        });
    }
}

#[test]
fn evenly_spaced_indices_become_slices() {
    let graphs = check_random(400, SPECIAL, |graph, rng| {
        let (tensor, counts) = (input(graph, &[8, 3, 9]), [rng.usize(1..4), rng.usize(2..4)]);
        let mut components = Vec::new();
        for along in [rng.usize(..2), rng.usize(..2)] {
            let steps =
                graph.iota(TensorType::new(DType::I32, &[counts[0], counts[1], 1]), along)?;
            let steps = graph.binary_with(BinaryOp::Multiply, steps, rng.i32(-2..4))?;
            components.push(graph.binary_with(BinaryOp::Add, steps, rng.i32(0..5))?);
        }
        let indices = graph.concatenate(&components, 2)?;
        let axes = Box::new(IndexingAxes {
            window: [rng.usize(..3)][..].into(),
            collapsed: [0, 2][..].into(),
            index_map: choose(rng, &[[0, 2], [2, 0]])[..].into(),
            index_vector: 2,
            ..IndexingAxes::default()
        });
        let gather = Op::Gather { axes: axes.clone(), slice_sizes: [1, 2, 1][..].into() };
        let gathered = graph.add(gather, &[tensor, indices])?;
        let updates = graph.parameter(graph.ty(gathered).clone());
        let scatter =
            Op::Scatter { axes, unique: false, combiner: Monoid::Add.region(DType::F32)? };
        Ok(vec![gathered, graph.add(scatter, &[tensor, indices, updates])?])
    });
    let is_plain =
        |graph: &&Graph| named(graph, "gather").is_empty() && named(graph, "scatter").is_empty();
    assert!(graphs.iter().filter(is_plain).count() * 10 > graphs.len());
}

#[test]
fn gathers_along_a_short_axis_become_selects() {
    let graphs = check_random(100, WHOLE, |graph, rng| {
        let tensor = input(graph, &[5, rng.usize(1..5), 6]);
        let indices = graph.parameter(TensorType::new(DType::I32, &[3, 1, 6]));
        let axes = Box::new(IndexingAxes {
            window: [rng.usize(..3)][..].into(),
            collapsed: [1][..].into(),
            operand_batch: [2][..].into(),
            indices_batch: [2][..].into(),
            index_map: [1][..].into(),
            index_vector: 1,
        });
        let slice_sizes = [rng.usize(1..6), 1, 1][..].into();
        graph.add_all(Op::Gather { axes, slice_sizes }, &[tensor, indices])
    });
    assert!(graphs.iter().all(|graph| named(graph, "gather").is_empty()));
}

fn subset(rng: &mut Rng, rank: usize) -> Dims {
    shuffled(rng, rank).into_iter().filter(|_| rng.bool()).collect()
}

/// Some value of this shape.
fn like(graph: &mut Graph, rng: &mut Rng, shape: &[usize], earlier: &[Value]) -> Result<Value> {
    let ty = TensorType::new(DType::F32, shape);
    let same = earlier.iter().copied().filter(|&value| *graph.ty(value) == ty).collect_vec();
    match rng.usize(..8) {
        0 | 1 => Ok(graph.splat(ty, *choose(rng, SPECIAL))),
        2 if !shape.is_empty() => graph.iota(ty, rng.usize(..shape.len())),
        3 | 4 => {
            let axes = subset(rng, shape.len());
            let source = input(graph, &pick(shape, &axes));
            graph.broadcast(source, shape, &axes)
        }
        5 | 6 if !same.is_empty() => Ok(*choose(rng, &same)),
        _ => Ok(input(graph, shape)),
    }
}

fn index(graph: &mut Graph, rng: &mut Rng, shape: &[usize]) -> Value {
    let ty = TensorType::new(DType::I32, shape);
    if rng.bool() { graph.parameter(ty) } else { graph.splat(ty, rng.i32(-1..4)) }
}

fn view(graph: &mut Graph, rng: &mut Rng, value: Value, earlier: &[Value]) -> Result<Value> {
    let shape = graph.shape(value).clone();
    let (rank, axis) = (shape.len(), rng.usize(..shape.len().max(1)));
    match rng.usize(..if rank == 0 { 2 } else { 10 }) {
        0 => {
            let mut axes = shuffled(rng, rank + 1);
            let mut to = Dims::from_elem(rng.usize(1..4), rank + 1);
            axes.pop();
            axes.iter()
                .zip(&shape)
                .for_each(|(&at, &size)| to[at] = if size == 1 { to[at] } else { size });
            graph.broadcast(value, &to, &axes)
        }
        1 => {
            let (mut left, mut to) = (graph.ty(value).elements(), Dims::new());
            for _ in 0..rng.usize(..4) {
                to.push(*choose(rng, &(1..=left.max(1)).filter(|it| left % it == 0).collect_vec()));
                left /= to[to.len() - 1];
            }
            graph.reshape(value, &[&to[..], &[left]].concat())
        }
        2 => graph.transpose(value, &shuffled(rng, rank)),
        3 => graph.reverse(value, &subset(rng, rank)),
        4 | 5 => {
            let part = shape.iter().map(|&size| {
                let start = rng.usize(..size.max(1));
                SliceAxis {
                    start,
                    limit: rng.usize((start + 1).min(size)..=size),
                    stride: rng.usize(1..3),
                }
            });
            graph.slice(value, &part.collect_vec())
        }
        6 => {
            let padding = shape.iter().map(|&size| {
                let least = -i64::from(size > 1);
                PadAxis {
                    low: rng.i64(least..3),
                    high: rng.i64(least..2),
                    interior: rng.usize(..3) / 2,
                }
            });
            let padding = padding.collect_vec();
            let fill = if rng.bool() { graph.scalar(DType::F32, 0) } else { input(graph, &[]) };
            graph.pad(value, fill, &padding)
        }
        7 => {
            let other = like(graph, rng, &shape, earlier)?;
            graph.concatenate(&(0..3).map(|_| *choose(rng, &[value, other])).collect_vec(), axis)
        }
        _ => {
            let (cut, size) = (rng.usize(..=shape[axis]), shape[axis]);
            let (a, b) =
                (graph.slice_axis(value, axis, 0..cut)?, graph.slice_axis(value, axis, cut..size)?);
            if rng.bool() {
                return graph.concatenate(&[a, b], axis);
            }
            let (a, b) = (
                graph.pad_axis(a, axis, [1, size - cut], 0)?,
                graph.pad_axis(b, axis, [1 + cut, 0], 0)?,
            );
            graph.binary(BinaryOp::Add, b, a)
        }
    }
}

fn compute(graph: &mut Graph, rng: &mut Rng, value: Value, earlier: &[Value]) -> Result<Value> {
    use BinaryOp::*;
    let shape = graph.shape(value).clone();
    let other = like(graph, rng, &shape, earlier)?;
    let (a, b) = if rng.bool() { (value, other) } else { (other, value) };
    match rng.usize(..10) {
        0 => graph.unary(*choose(rng, &[UnaryOp::Negate, UnaryOp::Abs]), value),
        1 | 2 => graph.binary(*choose(rng, &[Add, Subtract, Multiply, Maximum, Minimum]), a, b),
        3 => graph.binary_with(*choose(rng, &[Divide, Power]), value, *choose(rng, &[1, 2])),
        4 => {
            let test = graph.compare(
                *choose(rng, &[Direction::Lt, Direction::Ge, Direction::Eq]),
                a,
                b,
            )?;
            graph.select(test, b, a)
        }
        5 | 6 => graph.reduce(
            *choose(rng, &[Monoid::Add, Monoid::Max]),
            value,
            &subset(rng, shape.len()),
        ),
        7 => dot(graph, rng, value),
        _ if shape.contains(&0) => Ok(value),
        _ => indexing(graph, rng, value),
    }
}

fn dot(graph: &mut Graph, rng: &mut Rng, lhs: Value) -> Result<Value> {
    let mut lhs_batch = subset(rng, graph.ty(lhs).rank());
    let mut natural = pick(graph.shape(lhs), &lhs_batch);
    natural.extend((0..rng.usize(..3)).map(|_| rng.usize(1..6)));
    let order = shuffled(rng, natural.len());
    let rhs = input(graph, &natural);
    let rhs = graph.transpose(rhs, &order)?;
    let mut rhs_batch: Dims = crate::passes::axes::sorting(&order)[..lhs_batch.len()].into();
    let batch = rng.usize(..=lhs_batch.len());
    let (lhs_contract, rhs_contract) =
        (lhs_batch.drain(batch..).collect(), rhs_batch.drain(batch..).collect());
    let dot = Dot {
        lhs_batch,
        rhs_batch,
        lhs_contract,
        rhs_contract,
        dtype: DType::F32,
        precision: Precision::Highest,
    };
    graph.add(Op::Dot(Box::new(dot)), &[lhs, rhs])
}

fn indexing(graph: &mut Graph, rng: &mut Rng, value: Value) -> Result<Value> {
    let shape = graph.shape(value).clone();
    let sizes: Dims = shape.iter().map(|&size| rng.usize(1..=size)).collect();
    let starts = shape.iter().map(|_| index(graph, rng, &[])).collect_vec();
    let collapsed: Dims = (0..shape.len()).filter(|&axis| sizes[axis] == 1 && rng.bool()).collect();
    let window = pick(&sizes, &other_axes(shape.len(), &collapsed));
    let index_map = subset(rng, shape.len());
    let indices = index(graph, rng, &[index_map.len()]);
    let axes = Box::new(IndexingAxes {
        window: (0..window.len()).collect(),
        collapsed,
        index_map,
        ..IndexingAxes::default()
    });
    match rng.usize(..4) {
        0 => graph.dynamic_slice(value, &starts, &sizes),
        1 => {
            let update = input(graph, &sizes);
            graph.dynamic_update_slice(value, update, &starts)
        }
        2 => graph.add(Op::Gather { axes, slice_sizes: sizes }, &[value, indices]),
        _ => {
            let (updates, combiner) = (input(graph, &window), Monoid::Add.region(DType::F32)?);
            graph.add(Op::Scatter { axes, unique: true, combiner }, &[value, indices, updates])
        }
    }
}
