//! Tensor graphs: types, ops, the text form and the reference interpreter.
//!
//! Ops have StableHLO's semantics. Tensors are dense, row-major and statically shaped.

mod error;
mod graph;
mod infer;
mod literal;
mod op;
mod types;

pub use error::{Error, Result};
pub use graph::{Graph, Node, NodeId, Origin, Program, Region, Value};
pub use literal::Literal;
pub use op::*;
pub use types::{DType, Dims, TensorType};
