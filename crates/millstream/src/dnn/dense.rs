//! Fully connected layers, biases, and what follows the sums of any layer.

use std::hash::Hash;

use millstream_graph::{DType, Dims, Dot, Op, Precision};
use smallvec::SmallVec;

use super::{Activation, channel_sums, channels, has_shape, per_channel, write_rounded};
use crate::layout::Operand;
use crate::number::Numbers;
use crate::stream::{Call, Trace, Value};
use crate::{AnyTensor, Float, Result, Sample, Stream, Tensor, require};

/// What a layer does with its sums: `activation(scale * scales * sums + side_scale * side + bias)`.
/// A result of integers is rounded to the nearest that it can hold, which requantizes it.
#[derive(Clone)]
pub struct Epilogue<'a> {
    pub scale: f64,
    /// A factor for each output channel, such as the scales of quantized weights.
    pub scales: Option<AnyTensor<'a>>,
    /// A number for each output channel.
    pub bias: Option<AnyTensor<'a>>,
    /// It has the shape of the result.
    pub side: Option<AnyTensor<'a>>,
    pub side_scale: f64,
    pub activation: Activation,
}

impl Default for Epilogue<'_> {
    fn default() -> Self {
        Self {
            scale: 1.0,
            scales: None,
            bias: None,
            side: None,
            side_scale: 1.0,
            activation: Activation::Identity,
        }
    }
}

impl<'a> Epilogue<'a> {
    pub fn new(bias: impl Into<AnyTensor<'a>>, activation: Activation) -> Self {
        Self { bias: Some(bias.into()), activation, ..Self::default() }
    }
}

/// The operands of a product, in a type that holds both.
pub(super) fn factors<'a>(x: Value<'a>, weights: Value<'a>) -> [Value<'a>; 2] {
    let dtype = match (x.dtype(), weights.dtype()) {
        (left, right) if left == right => left,
        (left, right) if left.is_integer() && right.is_integer() => DType::I32,
        (float, right) if right.is_integer() && right.bits() == 8 => float,
        (DType::F64, _) | (_, DType::F64) => DType::F64,
        _ => DType::F32,
    };
    [x.convert(dtype), weights.convert(dtype)]
}

pub(super) fn sum_type(dtype: DType) -> DType {
    if dtype.is_integer() { DType::I32 } else { dtype.accumulator() }
}

/// Multiplies the last axis of `x` into a matrix, or into one for each of its first axes.
pub(crate) fn matmul<'a>(x: Value<'a>, weights: Value<'a>, precision: Precision) -> Value<'a> {
    let ([x, weights], batch) = (factors(x, weights), weights.ty().rank() - 2);
    let [lhs_contract, rhs_contract] =
        [x.ty().rank() - 1, batch].map(|axis| Dims::from_slice(&[axis]));
    let dot = Dot {
        lhs_batch: (0..batch).collect(),
        rhs_batch: (0..batch).collect(),
        lhs_contract,
        rhs_contract,
        dtype: sum_type(x.dtype()),
        precision,
    };
    x.scope().add(&[x, weights], |graph, inputs| graph.add(Op::Dot(dot.into()), inputs))
}

impl Stream {
    /// A call that applies `epilogue` to its `sums`. Its first operand is the result.
    pub(super) fn with_epilogue<'a, D: Hash + 'static>(
        &self,
        name: &'static str,
        options: D,
        operands: impl IntoIterator<Item = Operand<'a>>,
        epilogue: &Epilogue<'a>,
        work: usize,
        sums: for<'t> fn(&Trace<'t>, &D) -> Value<'t>,
    ) -> Result<&Self> {
        let mut operands: SmallVec<[Operand; 6]> = operands.into_iter().collect();
        let shape = operands[0].layout.shape();
        let last = &shape[shape.len() - 1..];
        for (own, tensor, shape) in [
            ("scales", &epilogue.scales, last),
            ("bias", &epilogue.bias, last),
            ("side", &epilogue.side, &shape[..]),
        ] {
            if let Some(operand) = tensor.as_ref().map(|tensor| tensor.named(own)) {
                has_shape(name, &operand, shape)?;
                require!(!operand.slot.dtype.is_complex(), "{name}: {own} is complex");
                operands.push(operand);
            }
        }
        let dtype = if operands.iter().any(|operand| operand.slot.dtype == DType::F64) {
            DType::F64
        } else {
            DType::F32
        };
        let is_scaled = epilogue.scale != 1.0;
        let numbers = is_scaled
            .then_some(epilogue.scale)
            .into_iter()
            .chain(epilogue.side.as_ref().map(|_| epilogue.side_scale));
        self.call(Call {
            name,
            options: (options, sums, dtype, is_scaled, epilogue.activation),
            operands: &operands,
            numbers: Numbers::of(dtype, numbers),
            work,
            build: |trace, &(ref options, sums, dtype, is_scaled, activation)| {
                let sums = sums(trace, options);
                let [scales, bias, side] =
                    ["scales", "bias", "side"].map(|name| trace.optional(name));
                // Sums of integers that stay integers need more digits than an `f32` has.
                if (sums.dtype(), trace.dtype(0)) == (DType::I32, DType::I32)
                    && !is_scaled
                    && scales.or(side).is_none()
                    && bias.is_none_or(|bias| bias.dtype().is_integer())
                    && matches!(activation, Activation::Identity | Activation::Relu)
                {
                    return trace.write(
                        0,
                        activation.apply(bias.map_or(sums, |bias| sums + per_channel(bias, sums))),
                    );
                }
                let y = sums.convert(dtype);
                let y = if is_scaled { y * trace.number(dtype) } else { y };
                let y = scales.map_or(y, |scales| y * per_channel(scales, y));
                let y = side.map_or(y, |side| y + side.convert(dtype) * trace.number(dtype));
                write_rounded(
                    trace,
                    0,
                    activation.apply(bias.map_or(y, |bias| y + per_channel(bias, y))),
                );
            },
        })
    }

    /// `y = epilogue(x * weights)`, over the last axis of `x`, with types as for
    /// [`convolve`](Self::convolve). Its gradients are this call on permuted views, or `gemm`.
    pub fn fully_connected<X: Sample, W: Sample, Y: Sample>(
        &self,
        x: &Tensor<X>,
        weights: &Tensor<W>,
        epilogue: &Epilogue,
        y: &Tensor<Y>,
    ) -> Result<&Self> {
        const NAME: &str = "fully_connected";
        let operands = [y.named("y").written(), x.named("x"), weights.named("weights")];
        let (depth, outputs, mut shape) = (
            channels(NAME, &operands[1])?,
            channels(NAME, &operands[2])?,
            operands[1].layout.shape(),
        );
        has_shape(NAME, &operands[2], &[depth, outputs])?;
        shape.pop();
        shape.push(outputs);
        has_shape(NAME, &operands[0], &shape)?;
        let work = operands[0].layout.elements().saturating_mul(depth);
        self.with_epilogue(NAME, (), operands, epilogue, work, |trace, ()| {
            matmul(trace.read(1), trace.read(2), trace.precision())
        })
    }

    /// Adds a number to each channel.
    pub fn bias_add<T: Float>(
        &self,
        x: &Tensor<T>,
        bias: &Tensor<T>,
        y: &Tensor<T>,
    ) -> Result<&Self> {
        let operands = [x.named("x"), y.named("y").written(), bias.named("bias")];
        super::same_shapes("bias_add", &operands[..2])?;
        has_shape("bias_add", &operands[2], &[channels("bias_add", &operands[0])?])?;
        self.layer("bias_add", (), &operands, |trace, ()| {
            let x = trace.widened(0);
            trace.write(1, x + per_channel(trace.read(2), x));
        })
    }

    /// The gradient of the bias of any layer: the sum of each channel of `dy`.
    pub fn bias_backward<T: Float>(&self, dy: &Tensor<T>, dbias: &Tensor<T>) -> Result<&Self> {
        let operands = [dy.named("dy"), dbias.named("dbias").written()];
        has_shape("bias_backward", &operands[1], &[channels("bias_backward", &operands[0])?])?;
        self.layer("bias_backward", (), &operands, |trace, ()| {
            trace.write(1, channel_sums(trace.widened(0)))
        })
    }
}
