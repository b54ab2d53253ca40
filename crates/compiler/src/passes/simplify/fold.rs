//! Works out at compile time what depends only on small or uniform constants.

use millstream_graph::{Graph, Literal, MatrixOp, Node, Op, TensorType, evaluate};

use crate::passes::lift::is_pointwise;
use crate::passes::rewrite::{Replacement, contains, replace};

/// The interpreter is slow, and large constants cost more to load than to compute.
const MAX_ELEMENTS: usize = 256;

pub fn fold(graph: &mut Graph, node: &Node) -> Replacement {
    let is_empty = |ty: &TensorType| ty.elements() == 0;
    match &node.op {
        Op::Constant(literal) if literal.is_splat() => return Ok(None),
        Op::Constant(literal) => {
            let compact = literal.compacted();
            return if compact.is_splat() { replace(graph.constant(compact)) } else { Ok(None) };
        }
        Op::Parameter(_) | Op::Barrier => return Ok(None),
        op if op.has_effects() => return Ok(None),
        _ => {}
    }
    let operand_is_empty = || node.inputs.iter().any(|&input| is_empty(graph.ty(input)));
    let sums_nothing = matches!(node.op, Op::Dot(_) | Op::Convolution(_)) && operand_is_empty();
    if sums_nothing || node.types.iter().all(is_empty) {
        return Ok(Some(node.types.iter().map(|ty| graph.splat(ty.clone(), 0)).collect()));
    }
    let Some(first) = node.inputs.first().and_then(|&first| graph.literal(first)) else {
        return Ok(None);
    };
    let shape = &node.types[0].shape;
    if matches!(node.op, Op::Reshape(_)) || first.is_splat() && only_moves(&node.op) {
        let moved = first.reshaped(shape)?;
        return replace(graph.constant(moved));
    }
    let inputs: Option<Vec<_>> = node.inputs.iter().map(|&input| graph.literal(input)).collect();
    let Some(inputs) = inputs else { return Ok(None) };
    let results = if is_pointwise(graph, node) && inputs.iter().all(|input| input.is_splat()) {
        let scalars = inputs.iter().map(|input| input.reshaped(&[]));
        let scalars = scalars.collect::<Result<Vec<_>, _>>()?;
        vec![evaluate(&node.op, &scalars.iter().collect::<Vec<_>>())?[0].reshaped(shape)?]
    } else if is_quick(node, &inputs) {
        evaluate(&node.op, &inputs)?
    } else {
        return Ok(None);
    };
    Ok(Some(results.into_iter().map(|result| graph.constant(result)).collect()))
}

/// Whether every result element is an element of the first input.
fn only_moves(op: &Op) -> bool {
    use Op::*;
    matches!(
        op,
        Broadcast { .. } | Transpose(_) | Reverse(_) | Slice(_) | DynamicSlice(_) | Gather { .. }
    )
}

fn is_quick(node: &Node, inputs: &[&Literal]) -> bool {
    let loops = |op: &Op| matches!(op, Op::While { .. });
    let suitable = match &node.op {
        // A broadcast stays, so that what uses it can see that it repeats.
        Op::Broadcast { .. } | Op::While { .. } | Op::Case { .. } => false,
        // Their vectors are not unique, and should not change with whether the input is a constant.
        Op::Matrix(MatrixOp::Eigh { .. } | MatrixOp::Svd { .. } | MatrixOp::Eig { .. }) => false,
        Op::ReduceWindow { window, .. } | Op::SelectAndScatter { window, .. } => {
            window.iter().map(|axis| axis.size).product::<usize>() <= MAX_ELEMENTS
        }
        _ => true,
    };
    let mut types = inputs.iter().map(|input| input.ty()).chain(&node.types);
    // The interpreter walks the other axes even of an empty tensor.
    let walked = |ty: &TensorType| ty.shape.iter().map(|&size| size.max(1)).product::<usize>();
    suitable
        && types.all(|ty| walked(ty) <= MAX_ELEMENTS)
        && !node.op.regions().iter().any(|region| contains(region, &loops))
}
