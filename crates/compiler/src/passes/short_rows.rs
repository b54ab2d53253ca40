//! Undoes the split of a last axis into short groups, as a group norm makes, for the work on the
//! whole tensor. That work then runs along full rows, and only the statistics see the groups.

use itertools::Itertools;
use millstream_graph::{BinaryOp, DType, Dims, Graph, Monoid, Node, Op, Result, TensorType, Value};

use super::axes::{other_axes, pick, positions_in, take};
use super::lift::is_pointwise;
use super::patterns::Patterns;
use super::rewrite::{Replacement, replace, rewrite};

/// A row of a multiple of this many elements fills its vectors, and a long one nearly does.
const LANES: usize = 16;
const LONG_ROW: usize = 64;
/// How many times smaller than the tensor a table of statistics must be.
const MIN_REUSE: usize = 8;

/// Takes a simplified graph, and returns one that is to be simplified.
pub fn join_short_rows(graph: Graph) -> Result<Graph> {
    rewrite(graph, |op| op.is_elementwise() || matches!(op, Op::Reduce { .. }), join)
}

/// The shape with the last two axes joined, if `value` is a split of such rows into short groups.
fn joined_shape(graph: &Graph, value: Value) -> Option<Dims> {
    let Op::Reshape(shape) = graph.op(value) else { return None };
    let [ref rows @ .., groups, size] = shape[..] else { return None };
    let is_short = size < LONG_ROW && !size.is_multiple_of(LANES);
    let was_joined = graph.shape(graph.source(value)).last()?.is_multiple_of(groups * size);
    (is_short && was_joined && rows.iter().product::<usize>() >= MIN_REUSE)
        .then(|| [rows, &[groups * size]].concat().into())
}

fn join(graph: &mut Graph, node: &Node) -> Replacement {
    let Some(joined) = node.inputs.iter().find_map(|&input| joined_shape(graph, input)) else {
        return Ok(None);
    };
    if !is_pointwise(graph, node) {
        return reduce_rows_first(graph, node, &joined);
    }
    let whole = node.types[0].elements();
    let is_large_table = |&input: &Value| {
        let table = table_axes(graph, input).map(|axes| pick(&joined, &axes));
        table.is_some_and(|shape| shape.iter().product::<usize>() * MIN_REUSE > whole)
    };
    if node.inputs.iter().any(is_large_table) {
        return Ok(None);
    }
    let inputs = node.inputs.iter().map(|&input| match table_axes(graph, input) {
        Some(axes) => spread_over_rows(graph, input, &axes, &joined),
        None => graph.reshape(input, &joined),
    });
    let inputs: Vec<_> = inputs.try_collect()?;
    let result = graph.add(node.op.clone(), &inputs)?;
    replace(graph.reshape(result, &node.types[0].shape)?)
}

/// For a broadcast that varies along just one of the last two axes: the axes of the joined shape
/// that it varies along.
fn table_axes(graph: &Graph, value: Value) -> Option<Dims> {
    let (_, mut axes) = graph.as_broadcast(value).filter(|(_, axes)| axes.is_sorted())?;
    let row = graph.ty(value).rank() - 2;
    let last = axes.pop().filter(|&last| last >= row && !axes.contains(&row))?;
    axes.push(last.min(row));
    Some(axes)
}

/// Looks up the broadcast's element for each place in a row. Unlike a view, the table that this makes
/// is stored, so that reading it needs no division.
fn spread_over_rows(
    graph: &mut Graph,
    value: Value,
    axes: &[usize],
    joined: &[usize],
) -> Result<Value> {
    let (source, row) = (graph.source(value), joined.len() - 1);
    let by_group = graph.as_broadcast(value).is_some_and(|(_, own)| own.contains(&row));
    let places = graph.iota(TensorType::new(DType::I32, &[joined[row]]), 0)?;
    let op = if by_group { BinaryOp::Divide } else { BinaryOp::Remainder };
    let indices = graph.binary_with(op, places, graph.shape(value)[row + 1])?;
    let table = take(graph, source, axes.len() - 1, indices)?;
    graph.broadcast(table, joined, axes)
}

/// Reduces over the axes before the rows, and then over what is left of the groups.
fn reduce_rows_first(graph: &mut Graph, node: &Node, joined: &[usize]) -> Replacement {
    let Op::Reduce { axes, combiner } = &node.op else { return Ok(None) };
    let (input, dtype) = (node.inputs[0], node.types[0].dtype);
    let Some(monoid) = Monoid::of(combiner).filter(|_| dtype.accumulator() == dtype) else {
        return Ok(None);
    };
    let first: Dims = axes.iter().copied().filter(|&axis| axis + 1 < joined.len()).collect();
    if pick(joined, &first).iter().product::<usize>() < MIN_REUSE {
        return Ok(None);
    }
    let kept = other_axes(joined.len() + 1, &first);
    let rows = graph.reshape(input, joined)?;
    let partial = graph.reduce(monoid, rows, &first)?;
    let partial = graph.reshape(partial, &pick(graph.shape(input), &kept))?;
    let rest = Op::Reduce { axes: positions_in(&kept, axes), combiner: combiner.clone() };
    replace(graph.add(rest, &[partial, node.inputs[1]])?)
}
