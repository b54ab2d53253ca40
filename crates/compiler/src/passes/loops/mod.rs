//! Moves work out of loops.

mod after;
mod batch;
mod before;
mod components;
mod counter;
mod edit;
mod flatten;
mod invariants;
mod layout;
mod recompute;
mod rotate;
mod siblings;
mod state;
mod sums;

use millstream_graph::{Graph, Node, NodeId, Op, Result};

pub use self::counter::trip_count;
use super::rewrite::{Replacement, contains, rewrite};
use super::simplify;
use crate::Target;

type Rule<'a> = &'a dyn Fn(&mut Graph, &Node) -> Replacement;

fn is_control(op: &Op) -> bool {
    matches!(op, Op::While { .. } | Op::Case { .. })
}

/// Takes a simplified graph, and returns one.
pub fn optimize_loops(mut graph: Graph, target: &Target) -> Result<Graph> {
    if !contains(&graph, &is_control) {
        return Ok(graph);
    }
    // The constants that one round moves into a region are moved on inwards by the next.
    let nests = |op: &Op| op.regions().iter().any(|region| contains(region, &is_control));
    if graph.nodes().iter().any(|node| nests(&node.op)) {
        graph = apply(graph, state::trim)?;
    }
    let machine = &target.machine;
    let rules: &[Rule] = &[
        &state::trim,
        &|graph, node| invariants::hoist_invariants(graph, node, machine),
        &components::split_components,
        &state::reshape_state,
        &sums::regroup_sums,
        &after::sink_collectors,
        &before::hoist_products,
        &|graph, node| siblings::join_siblings(graph, node, machine),
        &state::trim,
        &recompute::recompute_slices,
        &rotate::rotate,
        &|graph, node| flatten::flatten(graph, node, machine),
    ];
    rules.iter().try_fold(graph, apply)
}

/// The positions of the carried values that a `While` node writes in full and never reads.
pub fn overwritten_state(graph: &Graph, node: NodeId) -> Vec<usize> {
    let collectors =
        batch::Trips::of(graph, graph.node(node)).map(|trips| after::collectors(&trips));
    let stacks = collectors.into_iter().flatten().filter(|it| it.kind != after::Kind::Sum);
    stacks.map(|stack| stack.position).collect()
}

/// Takes a simplified graph whose small dots are products and sums, and returns a simplified one.
pub fn lay_out_loops(graph: Graph) -> Result<Graph> {
    apply(graph, layout::put_short_axes_first)
}

fn apply(graph: Graph, rule: impl Fn(&mut Graph, &Node) -> Replacement) -> Result<Graph> {
    let mut changed = false;
    let graph = rewrite(graph, is_control, |graph, node| {
        rule(graph, node).inspect(|replacement| changed |= replacement.is_some())
    })?;
    if changed { simplify(graph) } else { Ok(graph) }
}
