//! Neural network layers and their gradients, as methods of [`Stream`].
//!
//! Images have the axes `[batch, spatial..., channels]`, with one to three spatial axes, whatever
//! their order in memory: [`Tensor::channels_first`](crate::Tensor::channels_first) views NCHW so.
//! In names, `x` is a layer's input, `y` its output, and `dx` and `dy` the gradients with respect to
//! them. Every result replaces what was there, and may be in the same array as an input.
//!
//! ```
//! use millstream::dnn::{Activation, Convolution, Epilogue};
//! use millstream::{Array, Stream, Tensor, default_device};
//!
//! let device = default_device()?;
//! let x = Array::from_slice(&device, &[1.0f32, 2.0, 4.0, 3.0])?;
//! let filter = Array::from_slice(&device, &[-1.0f32, 1.0])?;
//! let y = Array::<f32>::zeros(&device, 3)?;
//! Stream::new(&device)?.convolve(
//!     &Convolution::default(),
//!     &Tensor::new(&x, &[1, 4, 1]),
//!     &Tensor::new(&filter, &[2, 1, 1]),
//!     &Epilogue { activation: Activation::Relu, ..Epilogue::default() },
//!     &Tensor::new(&y, &[1, 3, 1]),
//! )?;
//! assert_eq!(y.to_vec()?, [1.0, 2.0, 0.0]);
//! # Ok::<(), millstream::Error>(())
//! ```

pub(crate) mod activation;
pub(crate) mod convolution;
pub(crate) mod dense;
mod elementwise;
mod normalization;
pub(crate) mod pooling;
mod recurrent;
mod shapes;
mod window;

use std::hash::Hash;

use itertools::Itertools;
use millstream_graph::Monoid;

pub use self::activation::Activation;
pub use self::convolution::Convolution;
pub use self::dense::Epilogue;
pub use self::elementwise::Combine;
pub use self::normalization::{BatchNorm, LocalResponseNorm, Statistics};
pub use self::pooling::{Pooling, PoolingKind};
pub use self::recurrent::{Cell, Rnn, RnnGradients, RnnState, RnnWeights};
use crate::layout::Operand;
use crate::number::Numbers;
use crate::stream::{Call, Trace, Value};
use crate::{Result, Stream, require};

fn has_shape(call: &str, Operand { name, layout, .. }: &Operand, shape: &[usize]) -> Result<()> {
    let fits = layout.axes.iter().map(|axis| &axis.size).eq(shape);
    require!(fits, "{call}: {name} has the shape {:?}, and needs {shape:?}", layout.shape());
    Ok(())
}

fn same_shapes(call: &str, operands: &[Operand]) -> Result<()> {
    let shape = operands[0].layout.shape();
    operands[1..].iter().try_for_each(|operand| has_shape(call, operand, &shape))
}

/// The size of the last axis.
fn channels(call: &str, Operand { name, layout, .. }: &Operand) -> Result<usize> {
    require!(!layout.axes.is_empty(), "{call}: {name} has no axes");
    Ok(layout.axes[layout.axes.len() - 1].size)
}

/// A vector, along the last axis of `like`.
fn per_channel<'a>(vector: Value<'a>, like: Value<'a>) -> Value<'a> {
    let mut shape = vec![1; like.ty().rank() - 1];
    shape.push(vector.size(0));
    vector.convert(like.dtype()).reshape(&shape)
}

/// The sums over all but the last axis, as a vector.
fn channel_sums(x: Value) -> Value {
    let last = x.ty().rank() - 1;
    x.reduce(Monoid::Add, &(0..last).collect_vec()).reshape(&[x.size(last)])
}

/// Writes an operand. If it has integers, floats go to the nearest one that it can hold.
fn write_rounded<'a>(trace: &Trace<'a>, operand: usize, value: Value<'a>) {
    let rounds = trace.dtype(operand).is_integer() && value.dtype().is_float();
    trace.write(
        operand,
        if rounds { value.unary(millstream_graph::UnaryOp::RoundEven) } else { value },
    );
}

impl Stream {
    /// A short call with no numbers.
    fn layer<D: Hash + 'static>(
        &self,
        name: &'static str,
        options: D,
        operands: &[Operand],
        build: fn(&Trace<'_>, &D),
    ) -> Result<&Self> {
        self.call(Call { name, options, operands, numbers: Numbers::default(), work: 0, build })
    }
}
