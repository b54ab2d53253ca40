//! Rewrites sorts, transforms, random bits and matrix ops as simpler ops, unless a library runs them.

mod fft;
mod matrices;
mod random;
mod sort;

use itertools::Itertools;
use millstream_graph::{Error, Graph, Op, Result, TensorType};
pub use sort::{SHORT_ROW, has_one_key, is_key_sort, select};

use crate::Target;
use crate::arrays::{Array, Scope};
use crate::passes::rewrite::rewrite;

/// Within these limits, positions fit in an i32 and padded tensors in a `TensorType`.
pub const MAX_AXIS: usize = 1 << 30;
const MAX_ELEMENTS: usize = 1 << 40;

pub fn expand(graph: Graph, target: &Target) -> Result<Graph> {
    use Op::*;
    let wanted = |op: &Op| {
        matches!(op, Sort { .. } | TopK { .. } | Fft { .. } | RandomBits { .. } | Matrix(_))
    };
    rewrite(graph, wanted, |graph, node| {
        if node.types.iter().all(|ty| ty.elements() == 0) {
            return Ok(Some(node.types.iter().map(|ty| graph.splat(ty.clone(), 0)).collect()));
        }
        let input_types = node.inputs.iter().map(|&input| graph.ty(input)).collect_vec();
        if target.has_routine(&node.op, &input_types) {
            return Ok(None);
        }
        let too_large = |ty: &&TensorType| {
            let too_long = ty.shape.iter().any(|&size| size > MAX_AXIS);
            ty.elements() > MAX_ELEMENTS || too_long && !matches!(node.op, RandomBits { .. })
        };
        if let Some(ty) = input_types.into_iter().chain(&node.types).find(too_large) {
            return Err(Error::Unsupported(format!(
                "{} with a {ty}, which is too large",
                node.op.name()
            )));
        }
        let results = Scope::build(graph, &node.inputs, |inputs| match &node.op {
            Sort { axis, comparator } => sort::sort(*axis, comparator, inputs, target),
            TopK { k } => Ok(sort::top_k(*k, inputs[0], target)),
            Fft { kind, lengths } => Ok(vec![fft::transform(*kind, lengths, inputs[0], target)]),
            RandomBits { algorithm, ty } => Ok(random::bits(*algorithm, inputs[0], ty)),
            Matrix(op) => Ok(matrices::decompose(*op, inputs, &node.types, target)),
            _ => unreachable!("only composites are wanted"),
        })?;
        Ok(Some(results.into()))
    })
}

/// Adds `op` itself, if a library will run it.
fn call_library<'a>(target: &Target, op: Op, inputs: &[Array<'a>]) -> Option<Vec<Array<'a>>> {
    let types = inputs.iter().map(|input| input.ty()).collect_vec();
    target
        .has_routine(&op, &types.iter().collect_vec())
        .then(|| inputs[0].scope().add_all(inputs, |graph, inputs| graph.add_all(op, inputs)))
}
