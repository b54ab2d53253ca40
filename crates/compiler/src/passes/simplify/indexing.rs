//! Turns indexing by computed positions into the plainest op that does the same.

use itertools::{Itertools, izip};
use millstream_graph::{
    BinaryOp, DType, Dims, Direction, Graph, IndexingAxes, Monoid, Node, Op, Result, SliceAxis,
    UnaryOp, Value,
};

use super::{Simpler, lattice};
use crate::passes::axes::{other_axes, pick, proper_axes};
use crate::passes::lift::{is_liftable, lift};
use crate::passes::patterns::{Patterns, gathers_matrices};
use crate::passes::rewrite::{Replacement, replace};

/// The longest axis along which a gather becomes selects.
const MAX_CHOICES: usize = 4;

pub fn dynamic_slice(graph: &mut Graph, node: &Node, shape: &[usize]) -> Simpler {
    let (input, starts) = (node.inputs[0], &node.inputs[1..]);
    let fixed = izip!(starts, shape, graph.shape(input)).map(|(&start, &size, &extent)| {
        let start = if size == extent { 0 } else { graph.as_integer(start)? };
        let start = start.clamp(0, (extent - size) as i128) as usize;
        Some(SliceAxis { start, limit: start + size, stride: 1 })
    });
    if let Some(axes) = fixed.collect::<Option<Vec<_>>>() {
        return graph.slice(input, &axes).map(Some);
    }
    if let Some(window) = super::updates::slice_of_choice(graph, node)? {
        return Ok(Some(window));
    }
    let producer = graph.producer(input);
    if producer.op == Op::DynamicUpdateSlice && producer.inputs[2..] == *starts {
        let update = producer.inputs[1];
        return Ok(Some(update).filter(|&update| graph.shape(update)[..] == *shape));
    }
    let proper = proper_axes(graph.shape(input));
    if let Op::Reshape(from) = &producer.op
        && *graph.shape(graph.source(input)) == pick(from, &proper)
    {
        let starts = proper.iter().map(|&axis| starts[axis]).collect_vec();
        let part = graph.dynamic_slice(graph.source(input), &starts, &pick(shape, &proper))?;
        return graph.reshape(part, shape).map(Some);
    }
    let broadcast = graph.as_broadcast(input).filter(|(it, _)| !graph.shape(*it).contains(&1));
    let Some((source, axes)) = broadcast else { return Ok(None) };
    let starts = axes.iter().map(|&axis| starts[axis]).collect_vec();
    let part = graph.dynamic_slice(source, &starts, &pick(shape, &axes))?;
    graph.broadcast(part, shape, &axes).map(Some)
}

pub fn dynamic_update(graph: &Graph, node: &Node) -> Option<Value> {
    let (input, update) = (node.inputs[0], node.inputs[1]);
    if graph.shape(update) == graph.shape(input) {
        return Some(update);
    }
    let read = graph.producer(update);
    let rewritten = matches!(read.op, Op::DynamicSlice(_))
        && read.inputs[0] == input
        && read.inputs[1..] == node.inputs[2..];
    (rewritten || graph.ty(update).elements() == 0).then_some(input)
}

/// A gather of one window is a dynamic slice.
pub fn gather(graph: &mut Graph, node: &Node, axes: &IndexingAxes, sizes: &[usize]) -> Simpler {
    let (input, indices, ty) = (node.inputs[0], node.inputs[1], &node.types[0]);
    if sizes.iter().product::<usize>() != ty.elements() {
        return match lattice::gather(graph, node, axes)? {
            None => choose_among_few(graph, node, axes, sizes),
            sliced => Ok(sliced),
        };
    }
    let Some(starts) = single_start(graph, axes, indices, sizes.len())? else { return Ok(None) };
    let window = graph.dynamic_slice(input, &starts, sizes)?;
    graph.reshape(window, &ty.shape).map(Some)
}

/// A gather along one short axis is a choice between that axis's slices, which vectorises.
fn choose_among_few(
    graph: &mut Graph,
    node: &Node,
    axes: &IndexingAxes,
    sizes: &[usize],
) -> Simpler {
    let (input, indices, shape) = (node.inputs[0], node.inputs[1], &node.types[0].shape);
    let (from, &[axis]) = (graph.shape(input).clone(), &axes.index_map[..]) else {
        return Ok(None);
    };
    if !(1..=MAX_CHOICES).contains(&from[axis])
        || gathers_matrices(&node.op)
        || sizes[axis] != 1
        || sizes.contains(&0)
        || graph.dtype(indices).bits() < 8
    {
        return Ok(None);
    }
    let batch = other_axes(shape.len(), &axes.window);
    let mut part =
        sizes.iter().map(|&limit| SliceAxis { start: 0, limit, stride: 1 }).collect_vec();
    let mut places = izip!(axes.operand_window(from.len()), axes.window.clone()).collect_vec();
    for (&own, &along) in izip!(&axes.operand_batch, &axes.indices_batch) {
        part[own].limit = from[own];
        places.push((own, batch[along - usize::from(along > axes.index_vector)]));
    }
    let places: Dims = places.into_iter().sorted().map(|(_, place)| place).collect();
    let indices = graph.reshape(indices, &pick(shape, &batch))?;
    let indices = graph.broadcast(indices, shape, &batch)?;
    let mut result = None;
    for start in 0..from[axis] {
        part[axis] = SliceAxis { start, limit: start + 1, stride: 1 };
        let choice = graph.slice(input, &part)?;
        let choice = graph.reshape(choice, &pick(shape, &places))?;
        let choice = graph.broadcast(choice, shape, &places)?;
        let reached = graph.compare_with(Direction::Ge, indices, start)?;
        result = Some(graph.select(reached, choice, result.unwrap_or(choice))?);
    }
    Ok(result)
}

/// A scatter of one window is a dynamic update, which puts the old window back if it is out of range.
pub fn scatter(
    graph: &mut Graph,
    node: &Node,
    axes: &IndexingAxes,
    combiner: &Graph,
) -> Replacement {
    let (inputs, rest) = node.inputs.split_at(node.types.len());
    let (indices, updates, shape) = (rest[0], &rest[1..], &node.types[0].shape);
    if graph.ty(updates[0]).elements() == 0 {
        return Ok(Some(inputs.into()));
    }
    if let Some(sum) = subtraction_as_sum(graph, node)? {
        return replace(sum);
    }
    let sizes = window_sizes(graph, node, axes);
    if sizes.iter().product::<usize>() != graph.ty(updates[0]).elements() {
        return lattice::scatter(graph, node, axes, combiner)?.map_or(Ok(None), replace);
    }
    if !is_liftable(combiner) {
        return Ok(None);
    }
    let Some(starts) = single_start(graph, axes, indices, shape.len())? else { return Ok(None) };
    let mut fits = graph.scalar(DType::Bool, true);
    for &axis in &axes.index_map {
        let last =
            ((shape[axis] - sizes[axis]) as i128).min(graph.dtype(indices).integer_range().1);
        for (direction, bound) in [(Direction::Ge, 0), (Direction::Le, last)] {
            let holds = graph.compare_with(direction, starts[axis], bound)?;
            fits = graph.binary(BinaryOp::And, fits, holds)?;
        }
    }
    let old: Vec<_> =
        inputs.iter().map(|&it| graph.dynamic_slice(it, &starts, &sizes)).try_collect()?;
    let incoming: Vec<_> = updates.iter().map(|&it| graph.reshape(it, &sizes)).try_collect()?;
    let new = lift(graph, combiner, &sizes, &[&old[..], &incoming].concat())?;
    let results = izip!(inputs, old, new).map(|(&input, old, new)| {
        let window = graph.select(fits, new, old)?;
        graph.dynamic_update_slice(input, window, &starts)
    });
    results.try_collect().map(Some)
}

/// Only a sum may be reordered, which is what keeps a crowded place accurate.
fn subtraction_as_sum(graph: &mut Graph, node: &Node) -> Simpler {
    let (Op::Scatter { axes, unique, combiner }, &[tensor, indices, updates]) =
        (&node.op, &node.inputs[..])
    else {
        return Ok(None);
    };
    let (result, dtype) = (combiner.producer(combiner.outputs[0]), graph.dtype(tensor));
    let subtracts =
        result.op == Op::Binary(BinaryOp::Subtract) && result.inputs[..] == *combiner.parameters();
    if !subtracts || !dtype.real().is_float() || dtype.bits() < 16 {
        return Ok(None);
    }
    let negated = graph.unary(UnaryOp::Negate, updates)?;
    let combiner = Monoid::Add.region(dtype)?;
    let op = Op::Scatter { axes: axes.clone(), unique: *unique, combiner };
    graph.add(op, &[tensor, indices, negated]).map(Some)
}

/// The size of a scatter's window along each of its tensor's axes.
pub fn window_sizes(graph: &Graph, node: &Node, axes: &IndexingAxes) -> Dims {
    let (rank, updates) = (node.types[0].rank(), node.inputs[node.types.len() + 1]);
    let mut sizes = Dims::from_elem(1, rank);
    for (axis, &along) in izip!(axes.operand_window(rank), &axes.window) {
        sizes[axis] = graph.shape(updates)[along];
    }
    sizes
}

/// A scalar start for each of the tensor's axes, if the indices hold just one index vector.
fn single_start(
    graph: &mut Graph,
    axes: &IndexingAxes,
    indices: Value,
    rank: usize,
) -> Result<Option<Vec<Value>>> {
    let components = axes.index_map.len();
    if graph.ty(indices).elements() != components {
        return Ok(None);
    }
    let vector = graph.reshape(indices, &[components])?;
    let mut starts = vec![graph.scalar(graph.dtype(indices), 0); rank];
    for (component, &axis) in axes.index_map.iter().enumerate() {
        let start = graph.slice_axis(vector, 0, component..component + 1)?;
        starts[axis] = graph.reshape(start, &[])?;
    }
    Ok(Some(starts))
}
