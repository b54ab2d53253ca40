//! Sums of tensors that are padded with zeros where the other has its elements, as concatenations.
//! The gradient of a split is such a sum, and so is the interleaving in an associative scan.

use itertools::Itertools;
use millstream_graph::{BinaryOp, Graph, Op, PadAxis, Value};

use super::Simpler;
use crate::passes::patterns::Patterns;

/// A tensor that is zero except at `count` positions along one axis, `step` apart from `start`.
struct Placed {
    piece: Value,
    axis: usize,
    start: usize,
    step: usize,
    count: usize,
}

fn placed(graph: &Graph, value: Value) -> Option<Placed> {
    let Op::Pad(axes) = graph.op(value) else { return None };
    let axis = axes.iter().positions(|it| *it != PadAxis::default()).exactly_one().ok()?;
    let (piece, start) = (graph.source(value), usize::try_from(axes[axis].low).ok()?);
    let (step, count) = (axes[axis].interior + 1, graph.shape(piece)[axis]);
    (axes[axis].high >= 0 && graph.is_all(graph.producer(value).inputs[1], 0.0)).then_some(Placed {
        piece,
        axis,
        start,
        step,
        count,
    })
}

pub fn sum_of_pads(graph: &mut Graph, lhs: Value, rhs: Value) -> Simpler {
    let (Some(mut a), Some(mut b)) = (placed(graph, lhs), placed(graph, rhs)) else {
        return Ok(None);
    };
    if a.start > b.start {
        std::mem::swap(&mut a, &mut b);
    }
    let (axis, mut shape) = (a.axis, graph.shape(lhs).clone());
    let follows = a.step == 1 && b.step == 1 && a.start + a.count == b.start;
    let alternates = a.step == 2 && b.step == 2 && a.start + 1 == b.start && b.count <= a.count;
    if axis != b.axis || !(follows || alternates) {
        return Ok(None);
    }
    // Adding zero is what turned a negative zero positive.
    let first = graph.binary_with(BinaryOp::Add, a.piece, 0)?;
    let second = graph.binary_with(BinaryOp::Add, b.piece, 0)?;
    let joined = if follows {
        graph.concatenate(&[first, second], axis)?
    } else {
        let second = graph.pad_axis(second, axis, [0, a.count - b.count], 0)?;
        let column = [&shape[..axis], &[a.count, 1], &shape[axis + 1..]].concat();
        let columns = [graph.reshape(first, &column)?, graph.reshape(second, &column)?];
        let pairs = graph.concatenate(&columns, axis + 1)?;
        let room = std::mem::replace(&mut shape[axis], 2 * a.count) - a.start;
        let interleaved = graph.reshape(pairs, &shape)?;
        graph.slice_axis(interleaved, axis, 0..room.min(2 * a.count))?
    };
    let rest = graph.shape(lhs)[axis] - a.start - graph.shape(joined)[axis];
    graph.pad_axis(joined, axis, [a.start, rest], 0).map(Some)
}
