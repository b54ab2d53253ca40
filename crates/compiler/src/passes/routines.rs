//! Settles what libraries are asked for, before other passes look at the graph.

use millstream_graph::{Graph, MatrixOp, Op, Result};

use super::rewrite::{Rewriter, for_each_graph, rewrite, use_counts};
use crate::Target;

/// Replaces each BLAS call that no library takes by its body.
pub fn inline_blas(graph: Graph, target: &Target) -> Result<Graph> {
    rewrite(
        graph,
        |op| matches!(op, Op::Blas(_)),
        |graph, node| {
            let types: Vec<_> = node.inputs.iter().map(|&input| graph.ty(input)).collect();
            let Op::Blas(blas) = &node.op else { return Ok(None) };
            if target.has_routine(&node.op, &types) {
                return Ok(None);
            }
            let body = inline_blas(Graph::clone(&blas.body), target)?;
            Ok(Some(graph.inline(&body, &node.inputs)?.into()))
        },
    )
}

/// Leaves out eigenvectors that nothing uses, which JAX's `eigvalsh` asks for.
pub fn drop_unused_vectors(graph: Graph) -> Result<Graph> {
    let wanted = |op: &Op| matches!(op, Op::Matrix(MatrixOp::Eigh { .. }));
    for_each_graph(graph, &wanted, &mut |graph| {
        let (uses, mut rewriter) = (use_counts(graph), Rewriter::new(graph));
        for id in graph.ids() {
            let node = rewriter.begin(id);
            match node.op {
                Op::Matrix(MatrixOp::Eigh { lower }) if uses[id.result(0)] == 0 => {
                    let op = Op::Matrix(MatrixOp::Eigvalsh { lower });
                    let values = rewriter.new.add(op, &node.inputs)?;
                    rewriter.replace(id, &[node.inputs[0], values])?;
                }
                _ => rewriter.keep(id, node),
            }
        }
        Ok(rewriter.finish())
    })
}
