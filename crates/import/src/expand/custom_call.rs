//! Custom calls and composites, by their names.

use millstream_graph::{
    Error, Graph, MatrixOp, Op, Precision, Region, Result, TensorType, UnaryOp, Value,
};

use super::ragged_dot::ragged_dot;

/// Whether a composite of this name is better served by `CustomCall` than by its decomposition.
pub fn has_op(composite: &str) -> bool {
    matches!(composite, "chlo.erf" | "chlo.erfc" | "chlo.tan" | "chlo.top_k")
}

pub struct CustomCall<'a> {
    pub target: &'a str,
    /// The back end's configuration. For millstream's own targets, a list of words with commas.
    pub config: &'a str,
    pub inputs: &'a [Value],
    pub results: &'a [TensorType],
}

enum Meaning {
    Identity,
    /// Its results' contents are unspecified.
    Allocation,
    TridiagonalSolve {
        perturbed: bool,
    },
    RaggedDot(Precision),
    Op(Op),
}

impl CustomCall<'_> {
    pub fn knows(target: &str) -> bool {
        CustomCall { target, config: "", inputs: &[], results: &[] }.meaning().is_some()
    }

    pub fn add(&self, graph: &mut Graph) -> Result<Vec<Value>> {
        match self.meaning() {
            Some(Meaning::Identity) => Ok(self.inputs.to_vec()),
            Some(Meaning::Allocation) => {
                Ok(self.results.iter().map(|ty| super::zeros(graph, ty)).collect())
            }
            Some(Meaning::TridiagonalSolve { perturbed }) => {
                Ok(vec![super::solve_tridiagonal(graph, self.inputs, perturbed)?])
            }
            Some(Meaning::RaggedDot(precision)) => {
                let product = |ty| ragged_dot(graph, self.inputs, ty, precision);
                self.results.iter().map(product).collect()
            }
            Some(Meaning::Op(op)) => graph.add_all(op, self.inputs),
            None => Err(Error::Unsupported(format!("the custom call {}", self.target))),
        }
    }

    fn meaning(&self) -> Option<Meaning> {
        let has = |word| self.config.split(',').any(|given| given == word);
        Some(Meaning::Op(match self.target {
            // Hints about placement and layout, of which there is only one.
            "Sharding"
            | "SPMDFullToShardShape"
            | "SPMDShardToFullShape"
            | "LayoutConstraint"
            | "annotate_device_placement"
            | "xla.sdy.FuncResultSharding" => return Some(Meaning::Identity),
            "AllocateBuffer" => return Some(Meaning::Allocation),
            "millstream.tridiagonal_solve" => {
                return Some(Meaning::TridiagonalSolve { perturbed: has("perturbed") });
            }
            "millstream.ragged_dot" => {
                let precision =
                    if has("highest") { Precision::Highest } else { Precision::Default };
                return Some(Meaning::RaggedDot(precision));
            }
            "chlo.erf" | "mhlo.erf" => Op::Unary(UnaryOp::Erf),
            "chlo.erfc" => Op::Unary(UnaryOp::Erfc),
            "chlo.tan" | "mhlo.tan" => Op::Unary(UnaryOp::Tan),
            "chlo.top_k" | "mhlo.topk" | "TopK" => {
                let k = self.results.first().and_then(|values| values.shape.last());
                Op::TopK { k: k.copied().unwrap_or(0) }
            }
            "LuDecomposition" => Op::Matrix(MatrixOp::Lu),
            "Qr" => Op::Matrix(MatrixOp::Qr),
            "ProductOfElementaryHouseholderReflectors" => Op::Matrix(MatrixOp::HouseholderProduct),
            // XLA's configuration is "lower,sort,iterations,tolerance".
            "Eigh" => Op::Matrix(MatrixOp::Eigh { lower: !self.config.starts_with('0') }),
            "millstream.svd" => {
                Op::Matrix(MatrixOp::Svd { vectors: has("vectors"), full: has("full") })
            }
            "millstream.eig" => {
                Op::Matrix(MatrixOp::Eig { left: has("left"), right: has("right") })
            }
            _ => return None,
        }))
    }
}

/// Answers the custom call `ApproxTopK` exactly. Its inputs are N tensors, then N initial values,
/// which are not needed.
pub fn approximate_top_k(
    graph: &mut Graph,
    inputs: &[Value],
    comparator: Region,
    axis: usize,
    result: &TensorType,
) -> Result<Vec<Value>> {
    let sorted = graph.add_all(Op::Sort { axis, comparator }, &inputs[..inputs.len() / 2])?;
    let count = result.shape.get(axis).copied().unwrap_or(0);
    sorted.into_iter().map(|tensor| graph.slice_axis(tensor, axis, 0..count)).collect()
}
