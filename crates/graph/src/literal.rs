//! Tensors whose contents are known.

use std::sync::Arc;

use crate::{Error, Result, TensorType};

/// A constant tensor, as little-endian bytes. Equality is by bits.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Literal {
    ty: TensorType,
    bytes: Arc<[u8]>,
}

impl Literal {
    /// Takes every element in row-major order, or one element that stands for all.
    pub fn new(ty: TensorType, bytes: impl Into<Arc<[u8]>>) -> Result<Self> {
        let bytes = bytes.into();
        if bytes.len() != ty.bytes() && bytes.len() != ty.dtype.bytes() {
            return Err(Error::Invalid(format!("{} bytes cannot hold a {ty}", bytes.len())));
        }
        Ok(Self { ty, bytes })
    }

    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// The stored bytes: one element if `is_splat`, else all of them.
    pub fn bytes(&self) -> &Arc<[u8]> {
        &self.bytes
    }

    /// Whether one stored element stands for all.
    pub fn is_splat(&self) -> bool {
        self.bytes.len() == self.ty.dtype.bytes()
    }
}
