//! Stores the images that convolutions read and write with their channels last.
//!
//! Each convolution gets transposes around it. Those after it are pushed on through the ops that do
//! not mind the order of axes, until they cancel against those before the next convolution.

use itertools::Itertools;
use millstream_graph::{Convolution, ConvolutionAxes, Dims, Graph, Node, Op, Result, Value};
use rustc_hash::FxHashSet;

use crate::passes::axes::{pick, positions_in, proper_axes, sorting};
use crate::passes::patterns::Patterns;
use crate::passes::reorder::in_order;
use crate::passes::rewrite::Rewriter;

/// A filter gradient sums over the images' batch, so that is what it calls their features.
pub fn is_filter_gradient(convolution: &Convolution) -> bool {
    convolution.input.feature < convolution.input.batch
}

/// The order in which the axes of the input, the filter and the output should be stored.
fn best_orders(convolution: &Convolution) -> [Dims; 3] {
    let Convolution { input, filter, output, .. } = convolution;
    let image = |first, axes: &ConvolutionAxes, last| {
        [&[first], &axes.spatial[..], &[last]].concat().into()
    };
    if is_filter_gradient(convolution) {
        let weights = [&output.spatial[..], &[output.batch, output.feature]].concat().into();
        return [
            image(input.feature, input, input.batch),
            image(filter.feature, filter, filter.batch),
            weights,
        ];
    }
    let unchanged = (0..convolution.window.len() + 2).collect();
    [
        image(input.batch, input, input.feature),
        unchanged,
        image(output.batch, output, output.feature),
    ]
}

pub fn is_in_place(convolution: &Convolution) -> bool {
    best_orders(convolution).iter().all(|order| order.is_sorted())
}

pub fn relayout(graph: &Graph) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph);
    // The transposes that are being pushed on.
    let mut moving = FxHashSet::default();
    for id in graph.ids() {
        let node = rewriter.begin(id);
        let new = &mut rewriter.new;
        let pending = node.inputs.iter().find(|input| moving.contains(*input));
        let results = match (&node.op, pending.and_then(|&input| new.as_transpose(input))) {
            (Op::Convolution(convolution), _) => {
                let result = reordered(new, convolution, &node)?;
                moving.extend((!is_filter_gradient(convolution)).then_some(result));
                rewriter.replace(id, &[result])?;
                continue;
            }
            (_, Some((_, permutation))) => push_through(new, &node, &permutation)?,
            _ => None,
        };
        match results {
            Some(results) => {
                moving.extend(results.iter().copied());
                rewriter.replace(id, &results)?;
            }
            None => rewriter.keep(id, node),
        }
    }
    Ok(rewriter.finish())
}

fn reordered(graph: &mut Graph, convolution: &Convolution, node: &Node) -> Result<Value> {
    let orders = best_orders(convolution);
    let mut new = convolution.clone();
    for (axes, order) in [&mut new.input, &mut new.filter, &mut new.output].into_iter().zip(&orders)
    {
        let place = sorting(order);
        let spatial = pick(&place, &axes.spatial);
        *axes = ConvolutionAxes { batch: place[axes.batch], feature: place[axes.feature], spatial };
    }
    let operands = [
        graph.transpose(node.inputs[0], &orders[0])?,
        graph.transpose(node.inputs[1], &orders[1])?,
    ];
    let result = graph.add(Op::Convolution(Box::new(new)), &operands)?;
    graph.transpose(result, &sorting(&orders[2]))
}

/// Runs a node before the transpose by `permutation` that one of its inputs is.
fn push_through(
    graph: &mut Graph,
    node: &Node,
    permutation: &[usize],
) -> Result<Option<Vec<Value>>> {
    let order = sorting(permutation);
    let Op::Reshape(shape) = &node.op else { return in_order(graph, node, &order) };
    let Some(order) = order_after_reshape(graph.shape(node.inputs[0]), &order, shape) else {
        return Ok(None);
    };
    let result = graph.reshape(graph.source(node.inputs[0]), &pick(shape, &order))?;
    Ok(Some(vec![graph.transpose(result, &sorting(&order))?]))
}

/// The order in which the axes of `to` lie in memory, if those of `from` lie in `order` and the
/// reshape joins only axes that are neighbours there.
fn order_after_reshape(from: &[usize], order: &[usize], to: &[usize]) -> Option<Dims> {
    if from.contains(&0) {
        return None;
    }
    let proper = proper_axes(from);
    let depth = sorting(&positions_in(&proper, order));
    let (mut old, mut new) = (0..proper.len(), proper_axes(to).into_iter());
    // Each new axis, after the depth in memory of the first old axis that it is made from.
    let mut placed =
        (0..to.len()).filter(|&axis| to[axis] == 1).map(|axis| (0, axis)).collect_vec();
    while let Some(first) = old.next() {
        let (mut have, mut used) = (from[proper[first]], 1);
        while have != used {
            if used < have {
                let axis = new.next()?;
                used *= to[axis];
                placed.push((depth[first] + 1, axis));
            } else {
                have *=
                    from[proper[old.next().filter(|&next| depth[next] == depth[next - 1] + 1)?]];
            }
        }
    }
    Some(placed.into_iter().sorted().map(|(_, axis)| axis).collect())
}
