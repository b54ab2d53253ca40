//! Removes barriers, once nothing will merge equal nodes any more.

use millstream_graph::{Graph, Op, Result};

use super::rewrite::rewrite;

pub fn remove_barriers(graph: Graph) -> Result<Graph> {
    rewrite(graph, |op| *op == Op::Barrier, |_, node| Ok(Some(node.inputs[..].into())))
}
