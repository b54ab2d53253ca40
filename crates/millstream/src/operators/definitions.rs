//! The operators and their parameters. A published block only ever gets a new id, never a new layout.

use std::sync::LazyLock;

use super::block::{Direction, Field, Resource, Type, Words, lay_out, record};
use super::catalogue::{Resources, create_from_block, operator};
use super::layout::MAX_RANK;
use super::{AnyPrepared, Block, Description, Layout, Operator};
use crate::dnn::{self, Activation, PoolingKind};
use crate::{Device, Result};

operator! {
    1, "convolution",
    /// output = activation(input * filter + bias), over one to three spatial axes.
    ///
    /// The axes and the window are those of [`dnn::Convolution`].
    Convolution {
        input: Layout,
        filter: Layout,
        /// A number for each output channel.
        bias: Option<Layout>,
        output: Layout,
        stride: [usize; 3],
        padding: [[usize; 2]; 3],
        dilation: [usize; 3],
        groups: usize,
        activation: Activation,
        /// Lets an NVIDIA GPU round `f32` factors to TF32.
        allow_tf32: bool,
    }
    ConvolutionInitialization { Input filter, Input bias }
    ConvolutionExecution { Input input, Input filter, Input bias, Output output }
}

impl Convolution {
    /// With no bias and no activation.
    pub fn new(input: Layout, filter: Layout, output: Layout, window: dnn::Convolution) -> Self {
        let dnn::Convolution { stride, padding, dilation, groups } = window;
        let (bias, activation, allow_tf32) = Default::default();
        Self {
            input,
            filter,
            bias,
            output,
            stride,
            padding,
            dilation,
            groups,
            activation,
            allow_tf32,
        }
    }
}

operator! {
    2, "gemm",
    /// output = activation(alpha * a * b + beta * c).
    ///
    /// `a` is `[batch..., m, k]`, and `b` is `[k, n]` or has the same batch. Strides transpose them.
    Gemm {
        a: Layout,
        b: Layout,
        /// It is broadcast to the output, as NumPy would. A `beta` of zero ignores it.
        c: Option<Layout>,
        output: Layout,
        alpha: f64,
        beta: f64,
        activation: Activation,
        /// Lets an NVIDIA GPU round `f32` factors to TF32.
        allow_tf32: bool,
    }
    GemmInitialization { Input a, Input b, Input c }
    GemmExecution { Input a, Input b, Input c, Output output }
}

impl Gemm {
    /// With no `c`, no activation, and an `alpha` and a `beta` of one.
    pub fn new(a: Layout, b: Layout, output: Layout) -> Self {
        let (c, activation, allow_tf32) = Default::default();
        Self { a, b, c, output, alpha: 1.0, beta: 1.0, activation, allow_tf32 }
    }
}

operator! {
    3, "mvn",
    /// output = activation(scale * (input - mean) / sqrt(variance + epsilon) + bias).
    MeanVarianceNormalization {
        input: Layout,
        /// It and the bias are broadcast to the input, as NumPy would.
        scale: Option<Layout>,
        bias: Option<Layout>,
        output: Layout,
        /// Which axes the mean and the variance are taken over.
        axes: [bool; MAX_RANK],
        /// Without it, only the mean is taken away.
        normalize_variance: bool,
        epsilon: f64,
        activation: Activation,
    }
    MeanVarianceNormalizationInitialization { Input scale, Input bias }
    MeanVarianceNormalizationExecution { Input input, Input scale, Input bias, Output output }
}

operator! {
    4, "pooling",
    /// The maximum, the average or the Lp norm of each window.
    ///
    /// The axes and the window are those of [`dnn::Pooling`].
    Pooling {
        input: Layout,
        output: Layout,
        kind: PoolingKind,
        size: [usize; 3],
        stride: [usize; 3],
        padding: [[usize; 2]; 3],
    }
    PoolingInitialization {}
    PoolingExecution { Input input, Output output }
}

operator! {
    5, "tensor_copy",
    /// Copies between tensors of one shape, converting their type and layout.
    ///
    /// Floats become integers by truncation, saturating.
    TensorCopy {
        input: Layout,
        output: Layout,
    }
    TensorCopyInitialization {}
    TensorCopyExecution { Input input, Output output }
}

operator! {
    6, "gdeflate",
    /// Decodes the GDeflate tile streams that a control buffer lists, with a status for each.
    ///
    /// `input` and `output` are arrays of `u8`. `control` has the `1 + 4 * streams` words that
    /// [`gdeflate::control`](crate::gdeflate::control) lays out, and `status` a `u32` for each stream.
    Decompression {
        input_bytes: usize,
        output_bytes: usize,
        /// The most in one execution. The first word of `control` says how many there are.
        streams: usize,
    }
    DecompressionInitialization {}
    DecompressionExecution { Input input, Input control, InputOutput output, InputOutput status }
}
