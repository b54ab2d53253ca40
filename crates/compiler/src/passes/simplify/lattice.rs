//! Gathers and scatters at evenly spaced positions, such as `x.at[1::2].add(y)`, as slices and pads.

use itertools::{Itertools, izip};
use millstream_graph::{
    BinaryOp, DType, Dims, Graph, IndexingAxes, Node, Op, PadAxis, Scalar, SliceAxis, TensorType,
    Value,
};

use super::Simpler;
use crate::passes::axes::{alike, other_axes, pick, positions_in, proper_axes, sorting};
use crate::passes::lift::{is_liftable, lift};
use crate::passes::patterns::Patterns;

/// How many producers back the indices are followed.
const MAX_DEPTH: usize = 8;
/// A scatter stays one if it updates less than one in this many of the elements that it spans.
const MAX_SPARSITY: usize = 16;

/// Integers that are `start + step * i` at position `i` along one axis, if any, of their tensor.
#[derive(Clone, Copy)]
struct Ramp {
    start: i128,
    step: i128,
    along: Option<usize>,
}

fn ramp(graph: &Graph, value: Value, depth: usize) -> Option<Ramp> {
    let (node, ty) = (graph.producer(value), graph.ty(value));
    let input = || ramp(graph, node.inputs[0], depth.checked_sub(1)?);
    let moved =
        |to: &dyn Fn(usize) -> usize| input().map(|it| Ramp { along: it.along.map(to), ..it });
    let found = match &node.op {
        Op::Constant(literal) if literal.is_splat() => {
            Ramp { start: graph.as_integer(value)?, step: 0, along: None }
        }
        Op::Constant(literal) => {
            let along = proper_axes(&ty.shape).into_iter().exactly_one().ok();
            let mut steps = literal.iter().map(Scalar::to_i128).tuple_windows().map(|(a, b)| b - a);
            Ramp {
                start: literal.get(0).to_i128(),
                step: along.and(steps.all_equal_value().ok())?,
                along,
            }
        }
        Op::Iota { axis, .. } => {
            Ramp { start: 0, step: 1, along: Some(*axis).filter(|&it| ty.shape[it] > 1) }
        }
        Op::Broadcast { axes, .. } => moved(&|axis| axes[axis])?,
        Op::Reshape(shape) => {
            let from = graph.shape(node.inputs[0]);
            let (old, new) = (proper_axes(from), proper_axes(shape));
            alike(from, shape).then(|| moved(&|axis| new[positions_in(&old, &[axis])[0]]))??
        }
        Op::Convert(_) if graph.dtype(node.inputs[0]).is_integer() => input()?,
        Op::Binary(op) => match (op, graph.as_integer(node.inputs[1])?, input()?) {
            (BinaryOp::Add, by, it) => Ramp { start: it.start + by, ..it },
            (BinaryOp::Multiply, by, it) => {
                Ramp { start: it.start.checked_mul(by)?, step: it.step.checked_mul(by)?, ..it }
            }
            _ => return None,
        },
        _ => return None,
    };
    let count = found.along.map_or(1, |axis| ty.shape[axis]) as i128;
    let last = found.step.checked_mul(count - 1)?.checked_add(found.start)?;
    let (min, max) = ty.dtype.integer_range();
    ((min..=max).contains(&found.start) && (min..=max).contains(&last)).then_some(found)
}

/// The part of a tensor that a gather reads or a scatter updates.
struct Lattice {
    slice: Vec<SliceAxis>,
    sizes: Dims,
    reversed: Dims,
    /// For each of `sizes` that is not one, the axis of the gathered values or the updates.
    places: Dims,
}

impl Lattice {
    /// `windows` is the shape of the gathered values or the updates.
    fn of(
        graph: &Graph,
        axes: &IndexingAxes,
        tensor: &[usize],
        indices: Value,
        windows: &[usize],
    ) -> Option<Self> {
        let is_stacked = *graph.op(indices) == Op::Concatenate { axis: axes.index_vector };
        let components = if is_stacked { &graph.producer(indices).inputs[..] } else { &[indices] };
        if components.len() != axes.index_map.len()
            || !axes.operand_batch.is_empty()
            || windows.contains(&0)
        {
            return None;
        }
        let mut sizes = Dims::from_elem(1, tensor.len());
        let mut places = sizes.clone();
        for (axis, &place) in izip!(axes.operand_window(tensor.len()), &axes.window) {
            (sizes[axis], places[axis]) = (windows[place], place);
        }
        let mut slice =
            sizes.iter().map(|&limit| SliceAxis { start: 0, limit, stride: 1 }).collect_vec();
        let (batch, mut reversed) = (other_axes(windows.len(), &axes.window), Dims::new());
        for (&component, &axis) in izip!(components, &axes.index_map) {
            let Ramp { start, step, along } = ramp(graph, component, MAX_DEPTH)?;
            let (mut first, mut stride) = (start, 1);
            if let Some(along) = along {
                places[axis] = batch[along - usize::from(along > axes.index_vector)];
                stride =
                    usize::try_from(step.abs()).ok().filter(|&it| it > 0 && sizes[axis] == 1)?;
                sizes[axis] = windows[places[axis]];
                first = start.min(start + step * (sizes[axis] as i128 - 1));
                reversed.extend((step < 0).then_some(axis));
            }
            let start = usize::try_from(first).ok()?;
            slice[axis] = SliceAxis {
                start,
                limit: start.checked_add((sizes[axis] - 1) * stride)?.checked_add(1)?,
                stride,
            };
        }
        let places = pick(&places, &proper_axes(&sizes));
        let inside = izip!(&slice, tensor).all(|(axis, &size)| axis.limit <= size);
        let each_once = places.iter().sorted().eq(&proper_axes(windows));
        (inside && each_once).then_some(Self { slice, sizes, reversed, places })
    }
}

pub fn gather(graph: &mut Graph, node: &Node, axes: &IndexingAxes) -> Simpler {
    let (input, shape) = (node.inputs[0], &node.types[0].shape);
    let Some(lattice) = Lattice::of(graph, axes, graph.shape(input), node.inputs[1], shape) else {
        return Ok(None);
    };
    let part = graph.slice(input, &lattice.slice)?;
    let part = graph.reverse(part, &lattice.reversed)?;
    let part = graph.reshape(part, &pick(shape, &lattice.places))?;
    graph.broadcast(part, shape, &lattice.places).map(Some)
}

pub fn scatter(graph: &mut Graph, node: &Node, axes: &IndexingAxes, combiner: &Graph) -> Simpler {
    let [input, indices, updates] = node.inputs[..] else { return Ok(None) };
    let windows = graph.shape(updates).clone();
    let Some(Lattice { slice, sizes, reversed, places }) =
        Lattice::of(graph, axes, &node.types[0].shape, indices, &windows)
    else {
        return Ok(None);
    };
    let sparsity = slice.iter().fold(1usize, |product, axis| product.saturating_mul(axis.stride));
    if sparsity > MAX_SPARSITY || !is_liftable(combiner) {
        return Ok(None);
    }
    let updates = graph.reshape(updates, &pick(&windows, &proper_axes(&windows)))?;
    let updates = graph.transpose(updates, &sorting(&sorting(&places)))?;
    let updates = graph.reshape(updates, &sizes)?;
    let updates = graph.reverse(updates, &reversed)?;

    // Everything between the first and the last update is written, so that no store has a stride.
    let gaps = slice
        .iter()
        .map(|axis| PadAxis { interior: axis.stride - 1, ..PadAxis::default() })
        .collect_vec();
    let old = graph
        .slice(input, &slice.iter().map(|&axis| SliceAxis { stride: 1, ..axis }).collect_vec())?;
    let (zero, no) = (graph.scalar(node.types[0].dtype, 0), graph.scalar(DType::Bool, false));
    let everywhere = graph.splat(TensorType::new(DType::Bool, &sizes), true);
    let (updates, updated) = (graph.pad(updates, zero, &gaps)?, graph.pad(everywhere, no, &gaps)?);
    let span = graph.shape(old).clone();
    let combined = lift(graph, combiner, &span, &[old, updates])?[0];
    let new = graph.select(updated, combined, old)?;
    let index = if node.types[0].elements() > i32::MAX as usize { DType::I64 } else { DType::I32 };
    let starts = slice.iter().map(|axis| graph.scalar(index, axis.start)).collect_vec();
    graph.dynamic_update_slice(input, new, &starts).map(Some)
}
