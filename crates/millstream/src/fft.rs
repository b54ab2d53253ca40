//! Discrete Fourier transforms of any length, over the last one to three axes of a tensor. The other
//! axes are a batch, and the views may have any strides. A stream plans each shape once.

use millstream_graph::{FftKind, Op};
use num_complex::Complex;

use crate::layout::Operand;
use crate::number::Numbers;
use crate::stream::Call;
use crate::{Element, Real, Result, Stream, Tensor, require};

/// As in NumPy, the forward transform has the exponent's sign negative and no factor, and the
/// inverse divides by the number of points.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Inverse,
}

impl Stream {
    /// A complex transform over the last `axes` axes. `from` and `to` may be the same.
    pub fn fft<T: Real>(
        &self,
        direction: Direction,
        axes: usize,
        from: &Tensor<Complex<T>>,
        to: &Tensor<Complex<T>>,
    ) -> Result<&Self>
    where
        Complex<T>: Element,
    {
        let kind =
            if direction == Direction::Forward { FftKind::Forward } else { FftKind::Inverse };
        self.transform_axes("fft", kind, axes, [from.named("from"), to.named("to")])
    }

    /// The forward transform of real numbers. A last axis of `n` gives its first `n / 2 + 1` frequencies.
    pub fn real_fft<T: Real>(
        &self,
        axes: usize,
        from: &Tensor<T>,
        to: &Tensor<Complex<T>>,
    ) -> Result<&Self>
    where
        Complex<T>: Element,
    {
        self.transform_axes(
            "real_fft",
            FftKind::RealForward,
            axes,
            [from.named("from"), to.named("to")],
        )
    }

    /// The inverse of [`real_fft`](Self::real_fft).
    pub fn inverse_real_fft<T: Real>(
        &self,
        axes: usize,
        from: &Tensor<Complex<T>>,
        to: &Tensor<T>,
    ) -> Result<&Self>
    where
        Complex<T>: Element,
    {
        self.transform_axes(
            "inverse_real_fft",
            FftKind::RealInverse,
            axes,
            [from.named("from"), to.named("to")],
        )
    }

    fn transform_axes(
        &self,
        name: &'static str,
        kind: FftKind,
        axes: usize,
        [from, to]: [Operand; 2],
    ) -> Result<&Self> {
        let (signal, spectrum) =
            if kind == FftKind::RealInverse { (&to, &from) } else { (&from, &to) };
        let mut shape = signal.layout.shape();
        require!(
            (1..=shape.len().min(3)).contains(&axes),
            "{name}: axes is {axes}, and must be from 1 to 3 and at most the rank"
        );
        let lengths: millstream_graph::Dims = shape[shape.len() - axes..].into();
        if let (FftKind::RealForward | FftKind::RealInverse, Some(last)) = (kind, shape.last_mut())
        {
            *last = FftKind::half_spectrum(*last);
        }
        require!(
            spectrum.layout.shape() == shape,
            "{name}: {} has the shape {:?}, and needs {shape:?}",
            spectrum.name,
            spectrum.layout.shape()
        );
        self.call(Call {
            name,
            options: Op::Fft { kind, lengths },
            operands: &[from, to.written()],
            numbers: Numbers::default(),
            work: 0,
            build: |trace, op| {
                trace.write(
                    1,
                    trace.scope().add(&[trace.read(0)], |graph, x| graph.add(op.clone(), x)),
                )
            },
        })
    }
}
