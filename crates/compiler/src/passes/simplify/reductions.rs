//! Moves reductions past the views that feed them.

use itertools::Itertools;
use millstream_graph::{BinaryOp, DType, Dims, Graph, Monoid, Node, Op, Region, UnaryOp, Value};

use super::Simpler;
use crate::passes::axes::{other_axes, pick, positions_in, proper_axes, sorted, sorting, squeeze};
use crate::passes::lift::{is_liftable, lift};
use crate::passes::patterns::Patterns;
use crate::passes::rewrite::Replacement;

pub fn reduce(graph: &mut Graph, node: &Node, axes: &[usize], combiner: &Region) -> Replacement {
    let (inputs, initial) = node.inputs.split_at(node.types.len());
    let (from, shape) = (graph.shape(inputs[0]).clone(), &node.types[0].shape);
    let reduce = |graph: &mut Graph, inputs: &[Value], axes: Dims| {
        graph.add_all(Op::Reduce { axes, combiner: combiner.clone() }, &[inputs, initial].concat())
    };
    if from.contains(&0) {
        return initial.iter().map(|&it| graph.broadcast(it, shape, &[])).try_collect().map(Some);
    }
    if from.contains(&1) || !axes.is_sorted() {
        let inputs: Vec<_> = inputs.iter().map(|&input| squeeze(graph, input)).try_collect()?;
        let results = reduce(graph, &inputs, positions_in(&proper_axes(&from), &sorted(axes)))?;
        return results.into_iter().map(|it| graph.reshape(it, shape)).try_collect().map(Some);
    }
    if axes.is_empty() && is_liftable(combiner) {
        return Ok(Some(lift(graph, combiner, shape, &[initial, inputs].concat())?.into()));
    }
    let monoid = Monoid::of(combiner);
    if let Some((_, permutation)) = graph.as_transpose(inputs[0]) {
        let reduced = pick(&permutation, axes);
        let is_view = |&input: &Value| match graph.op(input) {
            Op::Transpose(other) => *other == permutation,
            op => matches!(op, Op::Broadcast { .. }),
        };
        if inputs.iter().all(is_view) && (monoid.is_some() || reduced.is_sorted()) {
            let inverse = sorting(&permutation);
            let inputs: Vec<_> =
                inputs.iter().map(|&it| graph.transpose(it, &inverse)).try_collect()?;
            let kept = pick(&permutation, &other_axes(from.len(), axes));
            let order = positions_in(&sorted(&kept), &kept);
            let results = reduce(graph, &inputs, sorted(&reduced))?.into_iter();
            return results.map(|result| graph.transpose(result, &order)).try_collect().map(Some);
        }
    }
    let Some(monoid) = monoid.filter(|&it| graph.is_identity(initial[0], it)) else {
        return Ok(None);
    };
    let result = match graph.as_unary(inputs[0], UnaryOp::Negate) {
        // Subtracting from zero, unlike negating, keeps a sum of zero positive.
        Some(source) if monoid == Monoid::Add && graph.dtype(source).bits() >= 16 => {
            let sum = graph.reduce(monoid, source, axes)?;
            Some(graph.binary(BinaryOp::Subtract, initial[0], sum)?)
        }
        _ => of_broadcast(graph, monoid, inputs[0], axes)?,
    };
    Ok(result.map(|result| [result].into()))
}

/// Reduces what a broadcast repeats only once.
fn of_broadcast(graph: &mut Graph, monoid: Monoid, input: Value, axes: &[usize]) -> Simpler {
    let (shape, dtype) = (graph.shape(input).clone(), graph.dtype(input));
    let (source, varying) = match (graph.as_broadcast(input), graph.uniform(input)) {
        (Some((source, varying)), _) if varying.is_sorted() => (source, varying),
        (None, Some(value)) if !shape.is_empty() => (graph.scalar(dtype, value), Dims::new()),
        _ => return Ok(None),
    };
    let repeats: usize =
        axes.iter().filter(|it| !varying.contains(it)).map(|&it| shape[it]).product();
    let countable = dtype.is_integer() || matches!(dtype, DType::F32 | DType::F64);
    let idempotent = matches!(monoid, Monoid::Max | Monoid::Min | Monoid::And | Monoid::Or);
    if !(repeats == 1 || idempotent || monoid == Monoid::Add && countable) {
        return Ok(None);
    }
    let mut result = graph.reduce(monoid, source, &positions_in(&varying, axes))?;
    if !idempotent && repeats > 1 {
        result = graph.binary_with(BinaryOp::Multiply, result, repeats)?;
    }
    let kept = other_axes(shape.len(), axes);
    graph.broadcast(result, &pick(&shape, &kept), &positions_in(&kept, &varying)).map(Some)
}
