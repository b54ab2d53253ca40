//! Runs an op on tensors whose axes are stored in another order.

use itertools::Itertools;
use millstream_graph::{Graph, Node, Op, Result, Value};

use super::axes::{pick, sorting};
use super::lift::is_pointwise;

/// Adds the node between transposes of its tensors into `order` and transposes of its results back,
/// if it is of a kind that keeps its axes apart and does not mind their order.
pub fn in_order(graph: &mut Graph, node: &Node, order: &[usize]) -> Result<Option<Vec<Value>>> {
    let places = sorting(order);
    let (mut op, mut inputs) = (node.op.clone(), node.inputs.to_vec());
    match &mut op {
        _ if is_pointwise(graph, node) => {}
        Op::Slice(axes) => permute(axes, order),
        Op::Pad(axes) => permute(axes, order),
        Op::Reverse(axes) => *axes = pick(&places, axes),
        Op::Concatenate { axis } => *axis = places[*axis],
        Op::DynamicSlice(shape) => {
            permute(shape, order);
            permute(&mut inputs[1..], order);
        }
        Op::DynamicUpdateSlice => permute(&mut inputs[2..], order),
        Op::ReduceWindow { window, .. } | Op::SelectAndScatter { window, .. } => {
            // The order in which a window is visited decides between equal elements.
            let sliding = (0..window.len()).filter(|&axis| window[axis].size > 1).collect_vec();
            if !pick(&places, &sliding).is_sorted() {
                return Ok(None);
            }
            permute(window, order);
        }
        _ => return Ok(None),
    }
    for input in &mut inputs {
        if graph.ty(*input).rank() > 0 {
            *input = graph.transpose(*input, order)?;
        }
    }
    let results = graph.add_all(op, &inputs)?.into_iter();
    results.map(|result| graph.transpose(result, &places)).try_collect().map(Some)
}

fn permute<T: Copy>(items: &mut [T], order: &[usize]) {
    let permuted = order.iter().map(|&axis| items[axis]).collect_vec();
    items.copy_from_slice(&permuted);
}
