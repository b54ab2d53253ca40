//! Computes once, before a loop, what is the same in each of its trips.

use itertools::Itertools;
use millstream_graph::{Graph, Node, Op, Value};

use super::counter::Loop;
use super::edit::extend_loop;
use crate::passes::lift::is_pointwise;
use crate::passes::patterns::gathers_matrices;
use crate::passes::rewrite::{PerValue, Replacement, Rewriter};
use crate::target::Machine;

/// A value of at most this many bytes is hoisted however little it is computed from.
const SMALL_BYTES: usize = 16 << 10;

/// Whether an op only changes where elements are found.
pub fn is_view(op: &Op) -> bool {
    use Op::*;
    matches!(op, Broadcast { .. } | Reshape(_) | Transpose(_) | Reverse(_) | Slice(_))
}

/// For each node of a loop's body, whether it is the same in each trip and may run outside.
pub fn invariant_nodes(old: &Loop) -> Vec<bool> {
    let mut invariant: Vec<bool> = Vec::new();
    let surely_runs = old.trips().is_some_and(|trips| trips > 0);
    for node in old.body.nodes() {
        let movable = match &node.op {
            Op::Parameter(position) => *position >= old.carried(),
            Op::Barrier => false,
            // An inner loop might never end for inputs with which this one never starts.
            Op::While { .. } | Op::Case { .. } => surely_runs && !node.op.has_effects(),
            op => !op.has_effects(),
        };
        invariant.push(movable && node.inputs.iter().all(|input| invariant[input.node.index()]));
    }
    invariant
}

/// Copies the invariant nodes of a loop's body to the graph around it, and says where they went.
pub fn copy_outside(graph: &mut Graph, node: &Node, invariant: &[bool]) -> PerValue<Option<Value>> {
    let body = node.op.regions()[1];
    let mut rewriter = Rewriter::onto(body, std::mem::take(graph));
    let mut outside = PerValue::new(body, None);
    for id in body.ids().filter(|id| invariant[id.index()]) {
        match body.node(id).op {
            Op::Parameter(position) => rewriter.set(id.result(0), node.inputs[position]),
            _ => rewriter.copy(id),
        }
        body.results(id).for_each(|value| outside[value] = rewriter.lookup(value));
    }
    *graph = rewriter.new;
    outside
}

/// Whether what each trip of a loop reads in full is too much for a CPU's caches, as a language model's
/// weights are. A trip then takes as long as fetching that does, so a wider or joined copy only costs.
pub fn streams_invariants(body: &Graph, carried: usize, machine: &Machine) -> bool {
    let whole =
        body.nodes().iter().filter(|it| !matches!(it.op, Op::DynamicSlice(_) | Op::Gather { .. }));
    let is_fixed =
        |it: &&Value| matches!(body.node(it.node).op, Op::Parameter(at) if at >= carried);
    let fixed = whole.flat_map(|it| &it.inputs).filter(is_fixed).unique();
    let bytes = fixed.map(|&it| body.ty(it).bytes()).fold(0, usize::saturating_add);
    matches!(machine, Machine::Cpu(cpu) if bytes > cpu.figures.cached_bytes)
}

pub fn hoist_invariants(graph: &mut Graph, node: &Node, machine: &Machine) -> Replacement {
    let Some(old) = Loop::of(graph, node) else { return Ok(None) };
    let (invariant, body) = (invariant_nodes(&old), node.op.regions()[1]);
    let most_growth = if streams_invariants(body, old.carried(), machine) { 1 } else { 2 };
    // The bytes that are read to come by each invariant value inside the loop.
    let mut read = PerValue::new(body, 0usize);
    let mut hoisted = Vec::new();
    for id in body.ids().filter(|id| invariant[id.index()]) {
        let inner = body.node(id);
        let sources = inner.inputs.iter().unique().fold(0, |sum, &it| read[it].saturating_add(sum));
        let inflates =
            || inner.types[0].bytes() > SMALL_BYTES.max(sources.saturating_mul(most_growth));
        let (stays, is_stored) = match &inner.op {
            Op::Parameter(_) => (true, true),
            Op::Constant(literal) => (true, !literal.is_splat()),
            Op::Iota { .. } | Op::Pad(_) => (true, false),
            op => {
                let can_fuse = is_pointwise(body, inner) || gathers_matrices(op);
                let stays = is_view(op) || can_fuse && inflates();
                (stays, !stays)
            }
        };
        for value in body.results(id) {
            let bytes = body.ty(value).bytes();
            read[value] = if is_stored { bytes } else { sources.min(bytes) };
            hoisted.extend((!stays).then_some(value));
        }
    }
    if hoisted.is_empty() {
        return Ok(None);
    }
    let outside = copy_outside(graph, node, &invariant);
    let fixed = hoisted.iter().filter_map(|&value| outside[value]).collect_vec();
    let (results, _) = extend_loop(graph, node, &[], &fixed, |body| {
        hoisted.iter().zip(&body.fixed).for_each(|(&old, &new)| body.rewriter.set(old, new));
        body.copy(|_, _| Ok(())).map(|()| Vec::new())
    })?;
    Ok(Some(results.into()))
}
