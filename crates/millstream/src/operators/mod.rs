//! Prepared operators: created once, initialised once, and executed many times.
//!
//! Creation compiles. Initialisation packs the [`fixed`](Layout::fixed) tensors into persistent
//! memory, after which their arrays may go. Execution compiles and allocates nothing. The
//! [`catalogue`] describes the same operators to a caller that does not know their types.
//!
//! ```
//! use millstream::graph::DType::F32;
//! use millstream::operators::{Gemm, GemmExecution, GemmInitialization, Layout, Prepared};
//! use millstream::{Array, Stream, default_device};
//!
//! let device = default_device()?;
//! let stream = Stream::new(&device)?;
//! let [row, square] = [[1, 2], [2, 2]].map(|shape| Layout::new(F32, &shape));
//! let mut gemm = Prepared::new(&device, &Gemm::new(row, square.fixed(), row))?;
//!
//! let b = Array::from_slice(&device, &[1.0f32, 2.0, 3.0, 4.0])?;
//! gemm.initialize(&stream, &GemmInitialization { b: (&b).into(), ..Default::default() })?;
//!
//! let (a, y) = (Array::from_slice(&device, &[1.0f32, 10.0])?, Array::<f32>::zeros(&device, 2)?);
//! gemm.execute(&stream, &GemmExecution { a: (&a).into(), output: (&y).into(), ..Default::default() })?;
//! assert_eq!(y.to_vec()?, [31.0, 42.0]);
//! # Ok::<(), millstream::Error>(())
//! ```

mod block;
mod catalogue;
mod definitions;
mod graphs;
mod layout;
mod prepared;

use std::marker::PhantomData;

pub use self::block::{Direction, Parameter, Resource, Type, WORD_BYTES};
pub use self::catalogue::{Block, Description, Operator, catalogue};
pub use self::definitions::*;
pub use self::layout::Layout;
pub use self::prepared::AnyPrepared;
use crate::{Device, Result, Stream};

/// An operator that has been compiled for a device.
pub struct Prepared<O> {
    any: AnyPrepared,
    operator: PhantomData<O>,
}

impl<O: Operator> Prepared<O> {
    pub fn new(device: &Device, operator: &O) -> Result<Self> {
        Ok(Self { any: operator.create(device)?, operator: PhantomData })
    }

    /// See [`AnyPrepared::persistent_bytes`].
    pub fn persistent_bytes(&self) -> usize {
        self.any.persistent_bytes()
    }

    /// See [`AnyPrepared::temporary_bytes`].
    pub fn temporary_bytes(&self) -> usize {
        self.any.temporary_bytes()
    }

    /// Does the work that depends only on the fixed tensors. Calling it again replaces them.
    pub fn initialize(&mut self, stream: &Stream, given: &O::Initialization<'_>) -> Result<()> {
        self.any.initialize_with(stream, &O::initialization_resources(given))
    }

    pub fn execute(&self, stream: &Stream, given: &O::Execution<'_>) -> Result<()> {
        self.any.execute_with(stream, &O::execution_resources(given))
    }
}
