//! A kernel's arguments and results, which move between host and device only when they must.

use millstream::Buffer;
use millstream_graph::TensorType;

use super::api::{Context, Failure, Result, Tensor};
use super::device::client;

/// Below this, a copy is cheaper than sharing the host's memory.
const MIN_BORROWED_BYTES: usize = 1 << 14;

pub enum Value {
    /// On the host or on the device.
    Tensor(Tensor),
    Computed(TensorType, Buffer),
}

pub enum Argument {
    Tensor(Tensor),
    Variable {
        value: Tensor,
        /// Whether no other tensor has the value, so that it may be overwritten.
        is_unshared: bool,
        /// The position of the first argument that is the same variable.
        first: usize,
    },
}

/// What a call gives. Variables may have changed even if it failed.
pub struct Outcome {
    pub results: Result<Vec<Value>>,
    /// New values, by the position of the argument.
    pub updates: Vec<(usize, Value)>,
}

impl Argument {
    pub fn tensor(&self) -> &Tensor {
        match self {
            Self::Tensor(tensor) | Self::Variable { value: tensor, .. } => tensor,
        }
    }
}

impl Value {
    pub fn ty(&self) -> Option<TensorType> {
        match self {
            Self::Tensor(tensor) => tensor.ty(),
            Self::Computed(ty, _) => Some(ty.clone()),
        }
    }

    pub fn into_host_tensor(self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => on_host(&tensor),
            Self::Computed(ty, buffer) => Tensor::download(&ty, &buffer),
        }
    }

    pub fn into_device_tensor(self, context: &Context) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => {
                context.device_tensor(client(), &numeric_type(&tensor)?, on_device(&tensor)?)
            }
            Self::Computed(ty, buffer) => context.device_tensor(client(), &ty, buffer),
        }
    }
}

fn numeric_type(tensor: &Tensor) -> Result<TensorType> {
    tensor.ty().ok_or_else(|| Failure::internal("the device holds only numbers"))
}

pub fn on_host(tensor: &Tensor) -> Result<Tensor> {
    match tensor.ty() {
        Some(ty) if tensor.is_on_device() => Tensor::download(&ty, &on_device(tensor)?),
        _ => Ok(tensor.clone()),
    }
}

pub fn on_device(tensor: &Tensor) -> Result<Buffer> {
    if let Some(buffer) = tensor.device_buffer() {
        return Ok(buffer.contents()?);
    }
    let bytes = tensor.host_bytes().ok_or_else(|| Failure::internal("a tensor has no contents"))?;
    if bytes.len() >= MIN_BORROWED_BYTES {
        // SAFETY: TensorFlow does not write to contents that another tensor refers to.
        return Ok(unsafe { client().device.borrow(bytes, tensor.clone()) }?);
    }
    Ok(client().device.upload(bytes)?)
}
