//! Combines tensors element by element, and quantizes them.

use itertools::Itertools;
use millstream_graph::{BinaryOp, DType};

use super::{same_shapes, write_rounded};
use crate::layout::Operand;
use crate::number::Numbers;
use crate::stream::Call;
use crate::{Float, Result, Sample, Stream, Tensor, require};

/// How [`Stream::elementwise`] combines its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Combine {
    Add,
    Multiply,
    Max,
    Min,
}

/// The float type that holds every operand's elements exactly.
fn exact_type(operands: &[Operand]) -> DType {
    if operands.iter().any(|operand| matches!(operand.slot.dtype, DType::F64 | DType::I32)) {
        DType::F64
    } else {
        DType::F32
    }
}

impl Stream {
    /// Multiplies each input by its scale, and combines them. A result of integers is rounded to
    /// the nearest that it can hold, so the scales also requantize.
    pub fn elementwise<X: Sample, Y: Sample>(
        &self,
        combine: Combine,
        inputs: &[(f64, &Tensor<X>)],
        y: &Tensor<Y>,
    ) -> Result<&Self> {
        require!(!inputs.is_empty(), "elementwise: inputs is empty");
        let operands = [y.named("y").written()]
            .into_iter()
            .chain(inputs.iter().map(|(_, x)| x.named("an input")))
            .collect_vec();
        same_shapes("elementwise", &operands)?;
        let dtype = exact_type(&operands);
        let numbers = Numbers::of(dtype, inputs.iter().map(|&(scale, _)| scale));
        self.call(Call {
            name: "elementwise",
            options: (combine, dtype),
            operands: &operands,
            numbers,
            work: 0,
            build: |trace, &(combine, dtype)| {
                let op = match combine {
                    Combine::Add => BinaryOp::Add,
                    Combine::Multiply => BinaryOp::Multiply,
                    Combine::Max => BinaryOp::Maximum,
                    Combine::Min => BinaryOp::Minimum,
                };
                let scaled = (1..trace.operands())
                    .map(|operand| trace.read(operand).convert(dtype) * trace.number(dtype));
                write_rounded(
                    trace,
                    0,
                    scaled.reduce(|all, x| all.binary(op, x)).expect("there is an input"),
                );
            },
        })
    }

    /// `y = round(x / scale) + zero`, with ties to even, saturating.
    pub fn quantize<X: Float, Y: Sample>(
        &self,
        scale: f64,
        zero: i32,
        x: &Tensor<X>,
        y: &Tensor<Y>,
    ) -> Result<&Self> {
        self.rescale(
            "quantize",
            true,
            [scale, zero.into()],
            &[x.named("x"), y.named("y").written()],
        )
    }

    /// `y = (x - zero) * scale`
    pub fn dequantize<X: Sample, Y: Float>(
        &self,
        scale: f64,
        zero: i32,
        x: &Tensor<X>,
        y: &Tensor<Y>,
    ) -> Result<&Self> {
        self.rescale(
            "dequantize",
            false,
            [scale, zero.into()],
            &[x.named("x"), y.named("y").written()],
        )
    }

    fn rescale(
        &self,
        name: &'static str,
        quantizes: bool,
        numbers: [f64; 2],
        operands: &[Operand],
    ) -> Result<&Self> {
        same_shapes(name, operands)?;
        require!(numbers[0].is_normal(), "{name}: scale is {}", numbers[0]);
        let dtype = exact_type(operands);
        self.call(Call {
            name,
            options: (quantizes, dtype),
            operands,
            numbers: Numbers::of(dtype, numbers),
            work: 0,
            build: |trace, &(quantizes, dtype)| {
                let (x, scale, zero) =
                    (trace.read(0).convert(dtype), trace.number(dtype), trace.number(dtype));
                trace.write(
                    1,
                    if quantizes {
                        (x / scale).unary(millstream_graph::UnaryOp::RoundEven) + zero
                    } else {
                        (x - zero) * scale
                    },
                );
            },
        })
    }
}
