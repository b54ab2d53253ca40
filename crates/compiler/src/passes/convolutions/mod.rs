//! Brings convolutions into the forms that run fastest.

mod as_dot;
mod channels_last;
mod cropping;
mod multipliers;
mod phases;
mod widening;

use millstream_graph::{Convolution, Graph, Op, Result, Value};

use super::rewrite::{contains, for_each_graph, replace, rewrite};
use super::simplify;
use crate::Target;
use crate::target::Machine;

/// Takes a simplified graph, and returns one that is to be simplified.
pub fn optimize_convolutions(mut graph: Graph, target: &Target) -> Result<Graph> {
    let misplaced = |op: &Op| matches!(op, Op::Convolution(it) if !channels_last::is_in_place(it));
    if contains(&graph, &misplaced) {
        graph = simplify(for_each_graph(graph, &misplaced, &mut channels_last::relayout)?)?;
    }
    let is_convolution = |op: &Op| matches!(op, Op::Convolution(_));
    rewrite(
        for_each_graph(graph, &is_convolution, &mut cropping::absorb_slices)?,
        is_convolution,
        |graph, node| {
            let Op::Convolution(convolution) = &node.op else { return Ok(None) };
            replace(add(graph, target, convolution, [node.inputs[0], node.inputs[1]])?)
        },
    )
}

/// Adds what computes a convolution best.
fn add(
    graph: &mut Graph,
    target: &Target,
    convolution: &Convolution,
    operands: [Value; 2],
) -> Result<Value> {
    let op = Op::Convolution(Box::new(convolution.clone()));
    let types = operands.map(|operand| graph.ty(operand));
    let is_taken = target.has_routine(&op, &types);
    let direct = graph.add(op, &operands)?;
    let shape = graph.shape(direct).clone();
    if any_is_empty(graph, [operands[0], operands[1], direct]) {
        return Ok(direct);
    }
    if !is_taken {
        let mut add =
            |graph: &mut Graph, dense: &Convolution, operands| add(graph, target, dense, operands);
        if let Some(result) = phases::without_gaps(graph, convolution, operands, &shape, &mut add)?
        {
            return Ok(result);
        }
        if let Some(result) = widening::with_whole_words(graph, target, convolution, operands)? {
            return Ok(result);
        }
    }
    if matches!(target.machine, Machine::Cpu(_))
        && let Some((repeated, operands)) =
            multipliers::with_repeated_channels(graph, convolution, operands)?
    {
        return add(graph, target, &repeated, operands);
    }
    // A library reads strided and padded operands in place only when it runs a convolution.
    Ok(as_dot::as_dot(graph, convolution, operands, &shape, !is_taken)?.unwrap_or(direct))
}

fn any_is_empty(graph: &Graph, values: [Value; 3]) -> bool {
    values.iter().any(|&value| graph.ty(value).elements() == 0)
}
