//! Moves work out of loops.

mod counter;
mod state;

use millstream_graph::{Graph, Op, Result};

pub use self::counter::trip_count;
use super::rewrite::{contains, rewrite};
use super::simplify;

fn is_control(op: &Op) -> bool {
    matches!(op, Op::While { .. } | Op::Case { .. })
}

/// Takes a simplified graph, and returns one.
pub fn optimize_loops(graph: Graph) -> Result<Graph> {
    if !contains(&graph, &is_control) {
        return Ok(graph);
    }
    trim(graph)
}

fn trim(graph: Graph) -> Result<Graph> {
    simplify(rewrite(graph, is_control, |graph, node| match node.op {
        Op::While { .. } => state::trim_state(graph, node),
        _ => state::trim_branch_inputs(graph, node),
    })?)
}
