//! Applies a region on scalars to whole tensors.

use millstream_graph::{Graph, Node, Op, Result, Value};

use super::rewrite::Rewriter;

/// Whether each result element depends only on the input elements at the same position.
pub fn is_pointwise(graph: &Graph, node: &Node) -> bool {
    match node.op {
        Op::Bitcast(dtype) => dtype.bits() == graph.dtype(node.inputs[0]).bits(),
        _ => node.op.is_elementwise(),
    }
}

pub fn is_liftable(region: &Graph) -> bool {
    region.nodes().iter().all(|node| {
        let simple = matches!(node.op, Op::Parameter(_) | Op::Constant(_));
        (simple || is_pointwise(region, node)) && node.types[0].rank() == 0
    })
}

/// Applies a liftable region at each position of `shape`. Scalar arguments are broadcast.
pub fn lift(
    graph: &mut Graph,
    region: &Graph,
    shape: &[usize],
    arguments: &[Value],
) -> Result<Vec<Value>> {
    let mut rewriter = Rewriter::onto(region, std::mem::take(graph));
    for id in region.ids() {
        let node = region.node(id);
        let inputs: Vec<_> = node.inputs.iter().map(|&input| rewriter.get(input)).collect();
        let new = &mut rewriter.new;
        let value = match &node.op {
            Op::Parameter(at) if new.shape(arguments[*at])[..] == *shape => arguments[*at],
            Op::Parameter(at) => new.broadcast(arguments[*at], shape, &[])?,
            Op::Constant(literal) => new.constant(literal.reshaped(shape)?),
            op => new.add(op.clone(), &inputs)?,
        };
        rewriter.set(id.result(0), value);
    }
    let outputs = region.outputs.iter().map(|&output| rewriter.get(output)).collect();
    *graph = rewriter.new;
    Ok(outputs)
}
