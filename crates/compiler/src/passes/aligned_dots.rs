//! Pads the rows of a library's products to whole pieces, without which it has only slow kernels
//! for tensor cores. A vocabulary's size is often odd.

use itertools::Itertools;
use millstream_graph::{DType, Dot, Graph, Node, Op, PadAxis, Precision, Result, SliceAxis, Value};

use super::rewrite::{replace, rewrite};
use crate::Target;
use crate::target::Machine;

const PIECE_BYTES: usize = 16;

pub fn align_dots(graph: Graph, target: &Target) -> Result<Graph> {
    let (Machine::Gpu(_), Some(libraries)) = (&target.machine, &target.libraries) else {
        return Ok(graph);
    };
    rewrite(
        graph,
        |op| matches!(op, Op::Dot(_)),
        |graph, node| {
            let Op::Dot(dot) = &node.op else { return Ok(None) };
            let types = node.inputs.iter().map(|&input| graph.ty(input)).collect_vec();
            let dtype = types[0].dtype;
            let suits = (dtype.bits() == 16
                || (dtype, dot.precision) == (DType::F32, Precision::Default))
                && target.has_routine(&node.op, &types)
                && !libraries.loses_to_fusion(&node.op, &types);
            if suits { padded(graph, node, dot)?.map_or(Ok(None), replace) } else { Ok(None) }
        },
    )
}

fn padded(graph: &mut Graph, node: &Node, dot: &Dot) -> Result<Option<Value>> {
    let types = [0, 1].map(|side| graph.ty(node.inputs[side]).clone());
    let (summed, batch) =
        ([&dot.lhs_contract, &dot.rhs_contract], [&dot.lhs_batch, &dot.rhs_batch]);
    let mut padding = types.each_ref().map(|ty| vec![PadAxis::default(); ty.rank()]);
    let last_of_result = dot.rhs_free(types[1].rank()).last().map(|&axis| (1, axis));
    for (side, axis) in
        [0, 1].map(|side| (side, types[side].rank() - 1)).into_iter().chain(last_of_result)
    {
        let (size, piece) = (types[side].shape[axis], PIECE_BYTES / types[side].dtype.bytes());
        // A short axis is part of a row, and padding it would add much work.
        if batch[side].contains(&axis) || size < 16 * piece {
            continue;
        }
        let high = (size.next_multiple_of(piece) - size) as i64;
        padding[side][axis].high = high;
        if let Some(pair) = summed[side].iter().position(|&own| own == axis) {
            padding[1 - side][summed[1 - side][pair]].high = high;
        }
    }
    if padding.iter().flatten().all(|axis| axis.high == 0) {
        return Ok(None);
    }
    let (zero, mut inputs) = (graph.scalar(types[0].dtype, 0), node.inputs.clone());
    for (input, padding) in inputs.iter_mut().zip(&padding) {
        if padding.iter().any(|axis| axis.high > 0) {
            *input = graph.pad(*input, zero, padding)?;
        }
    }
    let result = graph.add(node.op.clone(), &inputs)?;
    if *graph.ty(result) == node.types[0] {
        return Ok(Some(result));
    }
    let kept = node.types[0].shape.iter().map(|&limit| SliceAxis { start: 0, limit, stride: 1 });
    graph.slice(result, &kept.collect_vec()).map(Some)
}
