//! Checks an op's inputs and works out its result types.

use smallvec::SmallVec;

use crate::{Error, Op, Result, TensorType};

pub fn infer(op: &Op, _inputs: &[&TensorType]) -> Result<SmallVec<[TensorType; 1]>> {
    Err(Error::Unsupported(op.name().into()))
}
