//! Expands `SelectAndScatter`, the gradient of max pooling.
//!
//! Each window first finds the element that it selects. Then each element looks at the few windows
//! that cover it, so that the result is made of views and elementwise ops alone. Only where many
//! windows overlap is it cheaper for the windows to scatter.

use itertools::{Itertools, izip};
use millstream_graph::{
    BinaryOp, DType, Dims, Direction, Graph, IndexingAxes, Node, Op, PadAxis, Region, Result,
    SliceAxis, TensorType, UnaryOp, Value, WindowAxis,
};

use super::lift::{is_liftable, lift};
use super::rewrite::{replace, rewrite};

/// The most elements of a window, and windows over an element, that are written out one by one.
const MAX_WINDOW: usize = 64;
const MAX_OVERLAP: usize = 16;

pub fn expand_select_and_scatter(graph: Graph) -> Result<Graph> {
    let wanted = |op: &Op| matches!(op, Op::SelectAndScatter { .. });
    rewrite(graph, wanted, |graph, node| {
        let Op::SelectAndScatter { window, select, scatter } = &node.op else { return Ok(None) };
        replace(Pooling::new(graph, node, window).expand(graph, select, scatter)?)
    })
}

struct Pooling<'a> {
    input: Value,
    source: Value,
    initial: Value,
    window: &'a [WindowAxis],
    shape: Dims,
    pooled: Dims,
}

/// How many windows can cover one element.
fn overlap(axis: &WindowAxis) -> usize {
    axis.size.div_ceil(axis.stride)
}

/// Every position in a box with these sides, in row-major order.
fn positions(sides: impl Iterator<Item = usize>) -> Vec<Vec<usize>> {
    sides.map(|side| 0..side).multi_cartesian_product().collect()
}

impl<'a> Pooling<'a> {
    fn new(graph: &Graph, node: &Node, window: &'a [WindowAxis]) -> Self {
        let [input, source, initial] = [0, 1, 2].map(|at| node.inputs[at]);
        let (shape, pooled) = (graph.shape(input).clone(), graph.shape(source).clone());
        Self { input, source, initial, window, shape, pooled }
    }

    fn expand(&self, graph: &mut Graph, select: &Region, scatter: &Region) -> Result<Value> {
        if self.shape.contains(&0) || self.pooled.contains(&0) {
            return graph.broadcast(self.initial, &self.shape, &[]);
        }
        let small = self.window.iter().map(|axis| axis.size).product::<usize>() <= MAX_WINDOW
            && self.window.iter().map(overlap).product::<usize>() <= MAX_OVERLAP
            && self.window.iter().all(|axis| axis.stride <= MAX_WINDOW);
        if small && is_liftable(select) && is_liftable(scatter) {
            let chosen = self.choose(graph, select)?;
            return self.collect(graph, chosen, scatter);
        }
        self.by_scattering(graph, select, scatter)
    }

    /// What one step along each axis adds to the number that names a place in a window. Places just
    /// past the window's end get numbers too, since `collect` asks about them.
    fn place_weights(&self) -> Dims {
        let sides: Dims = self.window.iter().map(|axis| overlap(axis) * axis.stride).collect();
        TensorType::new(DType::I32, &sides).strides()
    }

    /// The place that each window selects, counted from 1. A window that covers only padding gets 0,
    /// which is what a masked load gives at no cost.
    fn choose(&self, graph: &mut Graph, select: &Graph) -> Result<Value> {
        let padding = self.window.iter().map(|it| PadAxis {
            low: it.pad_low,
            high: it.pad_high,
            interior: 0,
        });
        let padding = padding.collect_vec();
        let is_padded = padding.iter().any(|axis| axis.low > 0 || axis.high > 0);
        let padded = graph.pad(self.input, self.initial, &padding)?;
        let everywhere = graph.splat(TensorType::new(DType::Bool, &self.shape), true);
        let nowhere = graph.scalar(DType::Bool, false);
        let present =
            if is_padded { Some(graph.pad(everywhere, nowhere, &padding)?) } else { None };

        let weights = self.place_weights();
        let mut chosen = graph.splat(TensorType::new(DType::I32, &self.pooled), 0);
        let (mut best, mut has_one) = (None, nowhere);
        for place in positions(self.window.iter().map(|axis| axis.size)) {
            let part =
                izip!(&place, self.window, &self.pooled).map(|(&start, axis, &count)| SliceAxis {
                    start,
                    limit: start + (count - 1) * axis.stride + 1,
                    stride: axis.stride,
                });
            let part = part.collect_vec();
            let candidate = graph.slice(padded, &part)?;
            let mut keep = match best {
                Some(best) => lift(graph, select, &self.pooled, &[best, candidate])?[0],
                None => nowhere,
            };
            if let Some(present) = present {
                let present = graph.slice(present, &part)?;
                let absent = graph.unary(UnaryOp::Not, present)?;
                keep = graph.binary(BinaryOp::And, keep, has_one)?;
                keep = graph.binary(BinaryOp::Or, keep, absent)?;
                has_one = graph.binary(BinaryOp::Or, has_one, present)?;
            }
            let number = izip!(&place, &weights).map(|(at, weight)| at * weight).sum::<usize>();
            let number = graph.full_like(chosen, number + 1);
            chosen = graph.select(keep, chosen, number)?;
            best = Some(graph.select(keep, best.unwrap_or(candidate), candidate)?);
        }
        Ok(chosen)
    }

    /// Gathers into each element the sources of the windows that chose it. Each axis is split into
    /// cells of one stride, so that a cell is covered by the window that starts there and the few before.
    fn collect(&self, graph: &mut Graph, chosen: Value, scatter: &Graph) -> Result<Value> {
        let cells = izip!(self.window, &self.pooled).map(|(axis, count)| count + overlap(axis) - 1);
        let split = izip!(cells, self.window).flat_map(|(cells, axis)| [cells, axis.stride]);
        let split: Dims = split.collect();
        let cell_axes: Dims = (0..split.len()).step_by(2).collect();
        let weights = self.place_weights();
        let mut within_cell = graph.splat(TensorType::new(DType::I32, &split), 1);
        for (axis, &weight) in weights.iter().enumerate() {
            let phase = graph.iota(TensorType::new(DType::I32, &split), 2 * axis + 1)?;
            let phase = graph.binary_with(BinaryOp::Multiply, phase, weight)?;
            within_cell = graph.binary(BinaryOp::Add, within_cell, phase)?;
        }
        let none = graph.scalar(DType::I32, 0);
        let mut result = graph.broadcast(self.initial, &split, &[])?;
        // The window that lies furthest back comes first in the source.
        for back in positions(self.window.iter().map(overlap)).into_iter().rev() {
            let shift = izip!(&back, self.window).map(|(&low, axis)| PadAxis {
                low: low as i64,
                high: (overlap(axis) - 1 - low) as i64,
                interior: 0,
            });
            let shift = shift.collect_vec();
            let mut spread = |value, fill| {
                let shifted = graph.pad(value, fill, &shift)?;
                graph.broadcast(shifted, &split, &cell_axes)
            };
            let (chosen, source) = (spread(chosen, none)?, spread(self.source, self.initial)?);
            let steps = izip!(&back, self.window, &weights);
            let offset: usize = steps.map(|(back, axis, weight)| back * axis.stride * weight).sum();
            let place = graph.binary_with(BinaryOp::Add, within_cell, offset)?;
            let hit = graph.compare(Direction::Eq, chosen, place)?;
            let combined = lift(graph, scatter, &split, &[result, source])?[0];
            result = graph.select(hit, combined, result)?;
        }
        let covered: Dims = split.chunks(2).map(|pair| pair[0] * pair[1]).collect();
        let result = graph.reshape(result, &covered)?;
        let trim =
            izip!(self.window, &self.shape, &covered).map(|(axis, &size, &covered)| PadAxis {
                low: -axis.pad_low,
                high: size as i64 + axis.pad_low - covered as i64,
                interior: 0,
            });
        graph.pad(result, self.initial, &trim.collect_vec())
    }

    /// Reduces each window to the row-major position that it selects, and scatters to those.
    fn by_scattering(&self, graph: &mut Graph, select: &Graph, scatter: &Region) -> Result<Value> {
        let (dtype, count) = (graph.dtype(self.input), graph.ty(self.input).elements());
        let index = if i32::try_from(count).is_ok() { DType::I32 } else { DType::I64 };
        let parameters = [dtype, index, dtype, index].map(TensorType::scalar);
        let combiner = graph.region(parameters, |region, values| {
            let [a, a_at, b, b_at] = [0, 1, 2, 3].map(|at| values[at]);
            // The selector takes the earlier element first, in whatever order they are combined.
            let a_first = region.compare(Direction::Lt, a_at, b_at)?;
            let (earlier, later) = (region.select(a_first, a, b)?, region.select(a_first, b, a)?);
            let earlier_wins = region.inline(select, &[earlier, later])?[0];
            let a_wins = region.compare(Direction::Eq, a_first, earlier_wins)?;
            let a_present = region.compare_with(Direction::Ge, a_at, 0)?;
            let b_absent = region.compare_with(Direction::Lt, b_at, 0)?;
            let keep = region.binary(BinaryOp::And, a_wins, a_present)?;
            let keep = region.binary(BinaryOp::Or, keep, b_absent)?;
            Ok(vec![region.select(keep, a, b)?, region.select(keep, a_at, b_at)?])
        })?;
        let numbers = graph.iota(TensorType::new(index, &[count]), 0)?;
        let inputs = [
            self.input,
            graph.reshape(numbers, &self.shape)?,
            self.initial,
            graph.scalar(index, -1),
        ];
        let choose = Op::ReduceWindow { window: self.window.into(), combiner };
        let chosen = graph.add_all(choose, &inputs)?[1];
        let axes = IndexingAxes {
            collapsed: [0][..].into(),
            index_map: [0][..].into(),
            index_vector: self.pooled.len(),
            ..IndexingAxes::default()
        };
        let flat = graph.broadcast(self.initial, &[count], &[])?;
        let op = Op::Scatter { axes: Box::new(axes), unique: false, combiner: scatter.clone() };
        let flat = graph.add(op, &[flat, chosen, self.source])?;
        graph.reshape(flat, &self.shape)
    }
}
