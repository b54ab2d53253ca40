//! Stores a loop's tensors with their short axes first. A batch of small vectors or matrices, as
//! `vmap` makes, then has the batch in its rows, where it fills the lanes.
//!
//! Each op is put between transposes, and simplifying cancels all but those outside the loop.

use itertools::Itertools;
use millstream_graph::{Dims, Graph, Node, Op, Value};

use super::edit::extend_loop;
use super::invariants::is_view;
use crate::passes::axes::{alike, proper_axes, sorting};
use crate::passes::lift::is_pointwise;
use crate::passes::patterns::Patterns;
use crate::passes::reorder::in_order;
use crate::passes::rewrite::{Replacement, use_counts};

const SHORT: usize = 8;
const LONG: usize = 32;

/// The order to store a tensor's axes in, if its rows are short and need not be.
fn better_order(shape: &[usize]) -> Option<Dims> {
    let row = shape[*proper_axes(shape).last()?];
    let order: Dims = (0..shape.len()).sorted_by_key(|&axis| shape[axis] > SHORT).collect();
    (row <= SHORT && shape[order[order.len() - 1]] >= LONG).then_some(order)
}

/// Whether a node runs as well on tensors that are stored in a better order.
fn adapts(body: &Graph, node: &Node) -> bool {
    let shapes = node.inputs.iter().map(|&input| body.shape(input));
    match &node.op {
        Op::Reshape(to) if alike(body.shape(node.inputs[0]), to) => true,
        Op::Parameter(_) | Op::Constant(_) | Op::Reduce { .. } | Op::Pad(_) => true,
        Op::Concatenate { .. } | Op::DynamicSlice(_) | Op::DynamicUpdateSlice => true,
        op if is_view(op) && !matches!(op, Op::Reshape(_)) || is_pointwise(body, node) => true,
        _ => {
            shapes.chain(node.types.iter().map(|ty| &ty.shape)).all(|it| better_order(it).is_none())
        }
    }
}

pub fn put_short_axes_first(graph: &mut Graph, node: &Node) -> Replacement {
    let Op::While { condition, body } = &node.op else { return Ok(None) };
    let (carried, tests) = (node.types.len(), use_counts(condition));
    let unread = (0..node.inputs.len()).filter(|&at| tests[condition.parameters()[at]] == 0);
    let moved = unread.filter_map(|at| Some((at, better_order(graph.shape(node.inputs[at]))?)));
    let moved = moved.collect_vec();
    let state = &moved[..moved.partition_point(|(at, _)| *at < carried)];
    let is_stack = |(at, _): &(usize, Dims)| *body.op(body.outputs[*at]) == Op::DynamicUpdateSlice;
    if state.iter().all(is_stack) || !body.nodes().iter().all(|inner| adapts(body, inner)) {
        return Ok(None);
    }
    let added: Vec<Value> =
        moved.iter().map(|(at, order)| graph.transpose(node.inputs[*at], order)).try_collect()?;
    let (added_state, added_fixed) = added.split_at(state.len());
    let (mut results, ends) = extend_loop(graph, node, added_state, added_fixed, |new| {
        for ((at, order), &stored) in moved.iter().zip(new.carried.iter().chain(&new.fixed)) {
            let parameter = new.rewriter.new.transpose(stored, &sorting(order))?;
            new.rewriter.set(body.parameters()[*at], parameter);
        }
        new.copy(|new, id| {
            let inner = new.rewriter.begin(id);
            let graph = &mut new.rewriter.new;
            let types = inner.inputs.iter().map(|&input| graph.ty(input)).chain(&inner.types);
            let Some(order) =
                types.max_by_key(|ty| ty.elements()).and_then(|ty| better_order(&ty.shape))
            else {
                return Ok(());
            };
            in_order(graph, &inner, &order)?
                .map_or(Ok(()), |values| new.rewriter.replace(id, &values))
        })?;
        let next = state.iter().map(|(at, order)| {
            let value = new.rewriter.get(body.outputs[*at]);
            new.rewriter.new.transpose(value, order)
        });
        next.collect()
    })?;
    for ((at, order), end) in state.iter().zip(ends) {
        results[*at] = graph.transpose(end, &sorting(order))?;
    }
    Ok(Some(results.into()))
}
