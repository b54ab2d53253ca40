//! Lets dots and convolutions read their operands as they are stored.

use itertools::izip;
use millstream_graph::{Convolution, Dims, Dot, Graph, Node, Op, PadAxis};

use super::Simpler;
use crate::passes::axes::{other_axes, pick, positions_in, proper_axes, sorted, squeeze};
use crate::passes::patterns::Patterns;

pub fn dot(graph: &mut Graph, node: &Node, dot: &Dot) -> Simpler {
    let mut new = dot.clone();
    let mut operands = [node.inputs[0], node.inputs[1]];
    let Dot { lhs_batch, rhs_batch, lhs_contract, rhs_contract, .. } = &mut new;
    for (operand, batch, contract) in
        izip!(&mut operands, [lhs_batch, rhs_batch], [lhs_contract, rhs_contract])
    {
        let shape = graph.shape(*operand);
        if shape.contains(&1) {
            let proper = proper_axes(shape);
            (*batch, *contract) = (positions_in(&proper, batch), positions_in(&proper, contract));
            *operand = squeeze(graph, *operand)?;
        } else if let Some((source, permutation)) = graph.as_transpose(*operand) {
            let bound: Dims = batch.iter().chain(&*contract).copied().collect();
            // The source must be as good a matrix, and its free axes order the result's.
            let free = pick(&permutation, &other_axes(shape.len(), &bound));
            if is_run(&free) && is_run(&sorted(&pick(&permutation, contract))) {
                (*batch, *contract) = (pick(&permutation, batch), pick(&permutation, contract));
                *operand = source;
            }
        }
    }
    if operands[..] == node.inputs[..] {
        return Ok(None);
    }
    let result = graph.add(Op::Dot(Box::new(new)), &operands)?;
    graph.reshape(result, &node.types[0].shape).map(Some)
}

fn is_run(axes: &[usize]) -> bool {
    axes.windows(2).all(|pair| pair[0] + 1 == pair[1])
}

/// Folds padding of the input, and reversal of the filter, into the window.
pub fn convolution(graph: &mut Graph, node: &Node, convolution: &Convolution) -> Simpler {
    let mut new = convolution.clone();
    let (mut input, mut filter) = (node.inputs[0], node.inputs[1]);
    if let Op::Pad(padding) = graph.op(input)
        && graph.is_all(graph.producer(input).inputs[1], 0.0)
        && padding.iter().all(|axis| axis.low >= 0 && axis.high >= 0)
        && [new.input.batch, new.input.feature].iter().all(|&it| padding[it] == PadAxis::default())
    {
        for (window, &axis) in izip!(&mut new.window, &new.input.spatial) {
            super::windows::absorb_padding(window, padding[axis]);
        }
        input = graph.source(input);
    }
    if let Op::Reverse(axes) = graph.op(filter)
        && axes.iter().all(|axis| new.filter.spatial.contains(axis))
    {
        for (window, axis) in izip!(&mut new.window, &new.filter.spatial) {
            window.reversed ^= axes.contains(axis);
        }
        filter = graph.source(filter);
    }
    for window in new.window.iter_mut().filter(|window| window.size == 1) {
        (window.reversed, window.window_dilation) = (false, 1);
    }
    if new == *convolution && node.inputs[..] == [input, filter] {
        return Ok(None);
    }
    graph.add(Op::Convolution(Box::new(new)), &[input, filter]).map(Some)
}
