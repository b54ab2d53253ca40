//! Ops that both formats have and graphs do not, written with those that graphs have.

mod batch_norm;
mod custom_call;
mod ragged_dot;
mod random;
mod tridiagonal;

use millstream_graph::{BinaryOp, DType, Error, Graph, Op, Result, TensorType, UnaryOp, Value};

pub use batch_norm::BatchNorm;
pub use custom_call::{CustomCall, approximate_top_k, has_op};
pub use random::{Distribution, SEED_CHANNEL, random};
pub use tridiagonal::solve as solve_tridiagonal;

pub fn exactly<const N: usize>(inputs: &[Value]) -> Result<[Value; N]> {
    inputs.try_into().map_err(|_| Error::Invalid(format!("{} operands, not {N}", inputs.len())))
}

pub fn zeros(graph: &mut Graph, ty: &TensorType) -> Value {
    graph.splat(ty.clone(), 0)
}

/// The unary or binary op that has this name in StableHLO.
pub fn elementwise(name: &str) -> Option<Op> {
    let ours = match name {
        "cosine" => "cos",
        "count_leading_zeros" => "leading_zeros",
        "exponential" => "exp",
        "exponential_minus_one" => "expm1",
        "log_plus_one" => "log1p",
        "popcnt" => "pop_count",
        "round_nearest_afz" => "round_away",
        "round_nearest_even" => "round_even",
        "sine" => "sin",
        same => same,
    };
    (ours.parse::<BinaryOp>().map(Op::Binary)).or(ours.parse::<UnaryOp>().map(Op::Unary)).ok()
}

/// The bounds may be scalars.
pub fn clamp(graph: &mut Graph, [low, input, high]: [Value; 3]) -> Result<Value> {
    let raised = graph.binary(BinaryOp::Maximum, input, low)?;
    graph.binary(BinaryOp::Minimum, raised, high)
}

pub fn dimension_size(graph: &mut Graph, input: Value, axis: usize) -> Result<Value> {
    let size = graph.shape(input).get(axis).and_then(|&size| i32::try_from(size).ok());
    let size = size.ok_or_else(|| Error::Invalid(format!("axis {axis} has no 32-bit size")))?;
    Ok(graph.scalar(DType::I32, size))
}

/// Applies a function of scalars to each element, by repeating its ops on whole tensors.
pub fn map(graph: &mut Graph, inputs: &[Value], function: &Graph) -> Result<Value> {
    let (Some(&first), &[output], true) =
        (inputs.first(), &function.outputs[..], inputs.len() == function.parameters().len())
    else {
        return Err(Error::Invalid("a map's function does not fit its operands".into()));
    };
    let shape = graph.shape(first).clone();
    let mut mapped: Vec<Value> = Vec::new();
    for node in function.nodes() {
        let operands: Vec<_> = node.inputs.iter().map(|input| mapped[input.node.index()]).collect();
        let is_scalar = matches!(&node.types[..], [ty] if ty.elements() == 1);
        mapped.push(match &node.op {
            Op::Parameter(position) => inputs[*position],
            Op::Constant(literal) if is_scalar => graph.constant(literal.reshaped(&shape)?),
            Op::Reshape(_) | Op::Broadcast { .. } if is_scalar => operands[0],
            op if is_scalar && (op.is_elementwise() || matches!(op, Op::Bitcast(_))) => {
                graph.add(op.clone(), &operands)?
            }
            op => return Err(Error::Unsupported(format!("{} inside a map", op.name()))),
        });
    }
    Ok(mapped[output.node.index()])
}

/// Adds any op, first converting its inputs where the formats let types differ and graphs do not:
/// a product's operands to one type, and what is combined to the combiner's types.
pub fn promoted(graph: &mut Graph, op: Op, inputs: &[Value]) -> Result<Vec<Value>> {
    let given: Vec<_> = inputs.iter().map(|&input| graph.dtype(input)).collect();
    let combined = |combiner: &Graph| -> Vec<DType> {
        combiner.outputs.iter().map(|&output| combiner.dtype(output)).collect()
    };
    let wanted = match (&op, &given[..]) {
        (Op::Dot(dot), &[lhs, rhs]) => vec![common_type(lhs, rhs, dot.dtype); 2],
        (Op::Convolution(product), &[lhs, rhs]) => vec![common_type(lhs, rhs, product.dtype); 2],
        (Op::Reduce { combiner, .. } | Op::ReduceWindow { combiner, .. }, _) => {
            combined(combiner).repeat(2)
        }
        (Op::Scatter { combiner, .. }, _) => {
            let (tensors, indices) = (combined(combiner), given.get(combiner.outputs.len()));
            tensors.iter().chain(indices).chain(&tensors).copied().collect()
        }
        _ => return graph.add_all(op, inputs),
    };
    let mut inputs = inputs.to_vec();
    for (input, dtype) in inputs.iter_mut().zip(wanted) {
        *input = graph.convert(*input, dtype)?;
    }
    graph.add_all(op, &inputs)
}

/// The type in which to multiply.
fn common_type(lhs: DType, rhs: DType, result: DType) -> DType {
    let kind = |dtype: DType| (dtype.is_complex(), dtype.is_float());
    if lhs == rhs && kind(lhs) == kind(result) {
        return lhs;
    }
    let rank = |dtype: &DType| (kind(*dtype), dtype.bits());
    [lhs, rhs, result].into_iter().max_by_key(rank).unwrap_or(result).accumulator()
}
