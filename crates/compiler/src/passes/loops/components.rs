//! Splits state that a loop builds by stacking a few components, such as a position and a velocity,
//! into one tensor for each. The body then has no stacking and slicing left, and fuses into one kernel.
//!
//! Each op on such a tensor becomes the concatenation of that op on slices, and simplifying cancels
//! each slice against the concatenation before it.

use itertools::Itertools;
use millstream_graph::{Graph, Monoid, Node, Op, PadAxis, Result, Value};

use super::edit::extend_loop;
use crate::passes::axes::{alike, other_axes, positions_in, proper_axes};
use crate::passes::lift::is_pointwise;
use crate::passes::patterns::Patterns;
use crate::passes::rewrite::{PerValue, Replacement, use_counts};

const MAX_COMPONENTS: usize = 12;
/// The most nodes that a body may grow by.
const MAX_NODES: usize = 4000;
/// How many times components are followed around the loop.
const ROUNDS: usize = 3;

pub fn split_components(graph: &mut Graph, node: &Node) -> Replacement {
    let Op::While { condition, body } = &node.op else { return Ok(None) };
    let (carried, tests) = (node.types.len(), use_counts(condition));
    let stacked =
        |(at, &input)| stacking_axis(graph, graph.producer(input)).filter(|_| at >= carried);
    let mut input_axes = node.inputs.iter().enumerate().map(stacked).collect_vec();
    for _ in 0..ROUNDS {
        let axes = component_axes(body, &input_axes);
        for at in (0..carried).filter(|&at| tests[condition.parameters()[at]] == 0) {
            input_axes[at] = axes[body.outputs[at]];
        }
    }
    let axes = component_axes(body, &input_axes);
    let values = body.ids().flat_map(|id| body.results(id));
    let growth: usize = values.filter_map(|it| Some(body.shape(it)[axes[it]?])).sum();
    if input_axes[..carried].iter().all(Option::is_none) || growth > MAX_NODES {
        return Ok(None);
    }

    // Each split input's position and axis, and where its components are among the added inputs.
    let (mut splits, mut added) = (Vec::new(), Vec::new());
    for (at, axis) in input_axes.iter().enumerate().filter_map(|(at, axis)| Some((at, (*axis)?))) {
        let start = added.len();
        added.extend(components(graph, node.inputs[at], axis)?);
        splits.push((at, axis, start..added.len()));
    }
    let state = splits.iter().take_while(|split| split.0 < carried).collect_vec();
    let (added_state, added_fixed) = added.split_at(state.last().map_or(0, |split| split.2.end));
    let (mut results, parts) = extend_loop(graph, node, added_state, added_fixed, |new| {
        let parameters = [&new.carried[..], &new.fixed].concat();
        for (at, axis, range) in &splits {
            let whole = new.rewriter.new.concatenate(&parameters[range.clone()], *axis)?;
            new.rewriter.set(body.parameters()[*at], whole);
        }
        new.copy(|new, id| {
            let inputs_axes = body.node(id).inputs.iter().map(|&input| axes[input]).collect_vec();
            let inner = new.rewriter.begin(id);
            let axis = body.results(id).next().and_then(|result| axes[result]);
            if let Some(value) = by_component(&mut new.rewriter.new, &inner, &inputs_axes, axis)? {
                new.rewriter.set(id.result(0), value);
            }
            Ok(())
        })?;
        let next = state.iter().map(|&&(at, axis, _)| {
            let whole = new.rewriter.get(body.outputs[at]);
            components(&mut new.rewriter.new, whole, axis)
        });
        next.flatten_ok().collect()
    })?;
    for (at, axis, range) in state {
        results[*at] = graph.concatenate(&parts[range.clone()], *axis)?;
    }
    Ok(Some(results.into()))
}

fn components(graph: &mut Graph, value: Value, axis: usize) -> Result<Vec<Value>> {
    (0..graph.shape(value)[axis]).map(|at| graph.slice_axis(value, axis, at..at + 1)).collect()
}

/// The short axis along which a node puts pieces together.
fn stacking_axis(graph: &Graph, node: &Node) -> Option<usize> {
    let axis = match &node.op {
        Op::Concatenate { axis } => *axis,
        Op::Pad(axes) => {
            axes.iter().positions(|it| *it != PadAxis::default()).exactly_one().ok()?
        }
        Op::DynamicUpdateSlice => {
            let sizes = node.types[0].shape.iter().zip(graph.shape(node.inputs[1]));
            let axis = sizes.positions(|(whole, part)| whole != part).exactly_one().ok()?;
            graph.as_integer(node.inputs[2 + axis]).and(Some(axis))?
        }
        _ => return None,
    };
    Some(axis).filter(|&axis| (2..=MAX_COMPONENTS).contains(&node.types[0].shape[axis]))
}

fn component_axes(body: &Graph, input_axes: &[Option<usize>]) -> PerValue<Option<usize>> {
    let mut axes = PerValue::new(body, None);
    for id in body.ids().filter(|&id| body.node(id).types.len() == 1) {
        let node = body.node(id);
        let followed = |(at, &input)| follow(body, node, at, axes[input]?);
        axes[id.result(0)] = match node.op {
            Op::Parameter(position) => input_axes[position],
            _ => stacking_axis(body, node)
                .or_else(|| node.inputs.iter().enumerate().find_map(followed)),
        };
    }
    axes
}

/// The axis of a node's result that an axis of one of its inputs becomes, with components kept apart.
fn follow(graph: &Graph, node: &Node, input: usize, axis: usize) -> Option<usize> {
    let (from, to) = (graph.shape(node.inputs[input]), &node.types[0].shape);
    let followed = match &node.op {
        _ if is_pointwise(graph, node) => axis,
        Op::Slice(_) | Op::DynamicSlice(_) => axis,
        Op::DynamicUpdateSlice if graph.shape(node.inputs[1])[axis] == to[axis] => axis,
        Op::Broadcast { axes, .. } => axes[axis],
        Op::Transpose(permutation) => *positions_in(permutation, &[axis]).first()?,
        Op::Reduce { axes, .. } => *positions_in(&other_axes(from.len(), axes), &[axis]).first()?,
        Op::Reshape(_) if alike(from, to) => {
            proper_axes(to)[*positions_in(&proper_axes(from), &[axis]).first()?]
        }
        _ => return None,
    };
    Some(followed).filter(|&followed| to[followed] == from[axis])
}

/// What replaces a node whose result has components along `axis`, or whose input has.
fn by_component(
    graph: &mut Graph,
    node: &Node,
    input_axes: &[Option<usize>],
    axis: Option<usize>,
) -> Result<Option<Value>> {
    let Some(axis) = axis else { return reduce_components(graph, node, input_axes) };
    let count = node.types[0].shape[axis];
    if stacking_axis(graph, node) == Some(axis) {
        if node.op != Op::DynamicUpdateSlice {
            return Ok(None);
        }
        let size = graph.shape(node.inputs[1])[axis];
        let start = graph.as_integer(node.inputs[2 + axis]).unwrap_or(0);
        let start = start.clamp(0, (count - size) as i128) as usize;
        let [before, after] =
            [0..start, start + size..count].map(|it| graph.slice_axis(node.inputs[0], axis, it));
        return graph.concatenate(&[before?, node.inputs[1], after?], axis).map(Some);
    }
    let mut op = node.op.clone();
    match &mut op {
        Op::Broadcast { shape, .. } | Op::Reshape(shape) | Op::DynamicSlice(shape) => {
            shape[axis] = 1
        }
        Op::Slice(axes) => axes[axis].limit = 1,
        _ => {}
    }
    let part = |component: usize| {
        let inputs = node.inputs.iter().enumerate().map(|(at, &input)| {
            let own =
                (0..graph.ty(input).rank()).find(|&own| follow(graph, node, at, own) == Some(axis));
            own.map_or(Ok(input), |own| graph.slice_axis(input, own, component..component + 1))
        });
        let inputs: Vec<_> = inputs.try_collect()?;
        graph.add(op.clone(), &inputs)
    };
    let parts: Vec<_> = (0..count).map(part).try_collect()?;
    graph.concatenate(&parts, axis).map(Some)
}

/// Combines the components that a reduction runs over before it starts.
fn reduce_components(
    graph: &mut Graph,
    node: &Node,
    input_axes: &[Option<usize>],
) -> Result<Option<Value>> {
    let (Op::Reduce { axes, combiner }, &[Some(axis), _]) = (&node.op, input_axes) else {
        return Ok(None);
    };
    let dtype = node.types[0].dtype;
    let monoid =
        Monoid::of(combiner).filter(|_| axes.contains(&axis) && dtype.accumulator() == dtype);
    let Some(monoid) = monoid else { return Ok(None) };
    let parts = components(graph, node.inputs[0], axis)?;
    let combined = parts[1..].iter().try_fold(parts[0], |a, &b| graph.binary(monoid.op(), a, b))?;
    graph.add(node.op.clone(), &[combined, node.inputs[1]]).map(Some)
}
