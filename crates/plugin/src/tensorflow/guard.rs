//! Finds out whether a run would rely on XLA's forgiveness: an index that it clamps or drops, or an
//! integer division by zero. TensorFlow's kernels raise an error there, so they must take that run.

use std::sync::Arc;

use itertools::Itertools;
use millstream_compiler::passes::rewrite::{Rewriter, contains};
use millstream_graph::{
    BinaryOp, DType, Direction, Error, Graph, IndexingAxes, Literal, Monoid, Node, Op, Region,
    Result, TensorType, Value,
};

/// Whether the graph has any op that could be at fault.
pub fn is_needed(graph: &Graph) -> bool {
    let in_regions = |node: &Node| node.op.regions().into_iter().any(|region| is_needed(region));
    graph.nodes().iter().any(|node| is_forgiving(node) || in_regions(node))
}

fn is_forgiving(node: &Node) -> bool {
    match node.op {
        Op::Gather { .. } | Op::Scatter { .. } | Op::DynamicSlice(_) | Op::DynamicUpdateSlice => {
            true
        }
        Op::Binary(BinaryOp::Divide | BinaryOp::Remainder | BinaryOp::Power) => {
            node.types[0].dtype.is_integer()
        }
        _ => false,
    }
}

/// Whether a graph that computes only the fault would repeat much of the work.
pub fn is_costly(graph: &Graph) -> bool {
    contains(graph, &|op| matches!(op, Op::Dot(_) | Op::Convolution(_)))
}

/// The same graph with one more output: a boolean scalar that is true if there was a fault.
pub fn with_fault(graph: &Graph) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph);
    let mut fault = rewriter.new.scalar(DType::Bool, false);
    for id in graph.ids() {
        let mut node = rewriter.begin(id);
        let new = &mut rewriter.new;
        let is_nested = node.op.regions().into_iter().any(|region| is_needed(region));
        match &node.op {
            Op::While { condition, body } if is_nested => {
                node.inputs.insert(0, fault);
                let op = watched_loop(new, condition, body)?;
                let results = new.add_all(op, &node.inputs)?;
                fault = results[0];
                rewriter.replace(id, &results[1..])?;
            }
            Op::Case { branches } if is_nested => {
                let branches =
                    branches.iter().map(|each| with_fault(each).map(Arc::new)).try_collect()?;
                let mut results = new.add_all(Op::Case { branches }, &node.inputs)?;
                fault = any(new, fault, results.pop())?;
                rewriter.replace(id, &results)?;
            }
            _ => {
                if is_forgiving(&node) {
                    let faults = faults(new, &node)?;
                    fault = any(new, fault, faults)?;
                }
                rewriter.keep(id, node);
            }
        }
    }
    let mut watched = rewriter.finish();
    watched.outputs.push(fault);
    Ok(watched)
}

/// A loop that carries the fault before all else.
fn watched_loop(graph: &Graph, condition: &Region, body: &Region) -> Result<Op> {
    if is_needed(condition) {
        return Err(Error::Unsupported(
            "indexing or integer division in a loop's condition".into(),
        ));
    }
    let state = body.parameters().iter().map(|&parameter| body.ty(parameter).clone());
    let types = [TensorType::scalar(DType::Bool)].into_iter().chain(state);
    let watched = with_fault(body)?;
    Ok(Op::While {
        condition: graph.region(types.clone(), |g, state| g.inline(condition, &state[1..]))?,
        body: graph.region(types, |g, state| {
            let mut results = g.inline(&watched, &state[1..])?;
            let fault = any(g, state[0], results.pop())?;
            Ok([fault].into_iter().chain(results).collect())
        })?,
    })
}

/// Whether `fault` holds, or any element of the others.
fn any(g: &mut Graph, fault: Value, others: impl IntoIterator<Item = Value>) -> Result<Value> {
    others.into_iter().try_fold(fault, |fault, other| {
        let axes = (0..g.ty(other).rank()).collect_vec();
        let other = if axes.is_empty() { other } else { g.reduce(Monoid::Or, other, &axes)? };
        g.binary(BinaryOp::Or, fault, other)
    })
}

fn faults(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let inputs = &node.inputs;
    let whole = g.shape(inputs[0]).clone();
    let starts = |g: &mut Graph, starts: &[Value], window: &[usize]| {
        let axes = starts.iter().zip(whole.iter().zip(window));
        axes.map(|(&start, (whole, window))| outside(g, start, None, &[whole - window])).collect()
    };
    let indices = |g: &mut Graph, indices: Value, axes: &IndexingAxes, window: &[usize]| {
        let limits = axes.index_map.iter().map(|&axis| whole[axis].saturating_sub(window[axis]));
        let axis = (axes.index_vector < g.ty(indices).rank()).then_some(axes.index_vector);
        Ok(vec![outside(g, indices, axis, &limits.collect_vec())?])
    };
    match &node.op {
        Op::DynamicSlice(window) => starts(g, &inputs[1..], window),
        Op::DynamicUpdateSlice => starts(g, &inputs[2..], &g.shape(inputs[1]).clone()),
        Op::Gather { axes, slice_sizes } => indices(g, inputs[1], axes, slice_sizes),
        Op::Scatter { axes, .. } => {
            let count = node.types.len();
            let updates = g.shape(inputs[count + 1]);
            let mut window = vec![1; whole.len()];
            for (axis, &own) in axes.operand_window(whole.len()).into_iter().zip(&axes.window) {
                window[axis] = updates[own];
            }
            indices(g, inputs[count], axes, &window)
        }
        Op::Binary(BinaryOp::Power) => Ok(vec![g.compare_with(Direction::Lt, inputs[1], 0)?]),
        _ => Ok(vec![g.compare_with(Direction::Eq, inputs[1], 0)?]),
    }
}

/// Where indices are negative or over their limits, of which there is one for each place along `axis`.
fn outside(g: &mut Graph, indices: Value, axis: Option<usize>, limits: &[usize]) -> Result<Value> {
    let TensorType { dtype, shape } = g.ty(indices).clone();
    let limit = |place: usize| (limits[place] as i128).min(dtype.integer_range().1);
    let ty = TensorType::new(dtype, axis.map(|_| limits.len()).as_slice());
    let limits = g.constant(Literal::from_fn(ty, limit));
    let limits = g.broadcast(limits, &shape, axis.as_slice())?;
    let (below, above) =
        (g.compare_with(Direction::Lt, indices, 0)?, g.compare(Direction::Gt, indices, limits)?);
    g.binary(BinaryOp::Or, below, above)
}
