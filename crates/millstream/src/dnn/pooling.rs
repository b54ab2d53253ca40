//! Pooling and its gradient.

use itertools::{Itertools, izip};
use millstream_graph::{BinaryOp, Direction, Monoid, Op, PadAxis, TensorType, UnaryOp, WindowAxis};

use super::has_shape;
use super::window::{Window, reversed, spatial_axes};
use crate::layout::Operand;
use crate::stream::Value;
use crate::{Float, Result, Stream, Tensor, require};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PoolingKind {
    /// The gradient goes to the first of equal maxima.
    Max,
    /// Over the elements that are inside the image.
    Average,
    /// Over the whole window, with its padding as zeros.
    PaddedAverage,
    /// The Lp norm, for this p.
    Norm(u32),
}

/// A window and how it slides, with an entry for each spatial axis. Spare ones are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pooling {
    pub kind: PoolingKind,
    pub size: [usize; 3],
    pub stride: [usize; 3],
    /// Before and after the axis. Each is less than the window's size.
    pub padding: [[usize; 2]; 3],
}

impl Pooling {
    /// The same size and stride along every axis, and no padding.
    pub fn new(kind: PoolingKind, size: usize, stride: usize) -> Self {
        Self { kind, size: [size; 3], stride: [stride; 3], padding: [[0; 2]; 3] }
    }

    /// The shape of `y`, given that of `x`.
    pub fn output_shape(&self, x: &[usize]) -> Result<Vec<usize>> {
        self.output("pooling", x)
    }

    fn output(&self, call: &str, x: &[usize]) -> Result<Vec<usize>> {
        require!((3..=5).contains(&x.len()), "{call}: x has {} axes, and needs 3 to 5", x.len());
        require!(self.kind != PoolingKind::Norm(0), "{call}: the norm's power is zero");
        let shape = self.window(x.len() - 2).output(call, x)?;
        let is_covered = izip!(self.padding, self.size, &x[1..x.len() - 1])
            .all(|([low, high], size, &own)| low.max(high) < size && own > 0);
        require!(is_covered, "{call}: the padding leaves a window with no element of x");
        Ok(shape.to_vec())
    }

    fn check(&self, call: &str, x: &Operand, y: &Operand) -> Result<()> {
        spatial_axes(call, x)?;
        has_shape(call, y, &self.output(call, &x.layout.shape())?)
    }

    fn window(&self, axes: usize) -> Window<'_> {
        Window {
            size: &self.size[..axes],
            stride: self.stride,
            padding: self.padding,
            dilation: [1; 3],
        }
    }

    /// The window along every axis of `x`.
    fn axes(&self, x: Value) -> Vec<WindowAxis> {
        let whole = [WindowAxis::default()];
        [&whole[..], &self.window(x.ty().rank() - 2).axes(), &whole].concat()
    }

    /// What an average divides each sum by.
    fn counts<'a>(&self, x: Value<'a>, y: Value<'a>) -> Value<'a> {
        let counts = self.axes(x).into_iter().enumerate().filter(|(_, axis)| axis.size > 1).map(
            |(at, axis)| {
                if self.kind == PoolingKind::PaddedAverage || axis.pad_low + axis.pad_high == 0 {
                    return x.scope().full(x.dtype(), &[], axis.size);
                }
                let start = y.positions(at) * axis.stride - axis.pad_low;
                ((start + axis.size).min(x.size(at)) - start.max(0)).convert(x.dtype())
            },
        );
        counts.fold(x.scope().full(x.dtype(), &[], 1), |all, count| all * count)
    }
}

pub(super) fn reduce_windows(monoid: Monoid, x: Value, window: Vec<WindowAxis>) -> Value {
    let (scope, dtype) = (x.scope(), x.dtype());
    scope.add(&[x, scope.constant(monoid.identity(dtype))], |graph, x| {
        graph.add(Op::ReduceWindow { window, combiner: monoid.region(dtype)? }, x)
    })
}

/// The shapes have been checked, and `x` is not a narrow float.
pub(crate) fn forward<'a>(options: &Pooling, x: Value<'a>) -> Value<'a> {
    let window = options.axes(x);
    match options.kind {
        PoolingKind::Max => reduce_windows(Monoid::Max, x, window),
        PoolingKind::Average | PoolingKind::PaddedAverage => {
            let sums = reduce_windows(Monoid::Add, x, window);
            sums / options.counts(x, sums)
        }
        PoolingKind::Norm(power) => {
            let sums = reduce_windows(Monoid::Add, x.abs().binary(BinaryOp::Power, power), window);
            if power == 2 {
                sums.sqrt()
            } else {
                sums.binary(BinaryOp::Power, 1.0 / f64::from(power))
            }
        }
    }
}

fn backward<'a>(options: &Pooling, x: Value<'a>, dy: Value<'a>) -> Value<'a> {
    let (scope, window) = (x.scope(), options.axes(x));
    let zero = scope.full(x.dtype(), &[], 0);
    // Gives each input the sum of the shares of the windows that cover it.
    let spread = |shares: Value<'a>| {
        let back = izip!(&window, x.shape(), dy.shape())
            .map(|(axis, x, y)| reversed(axis, x, y))
            .collect_vec();
        let padding = back
            .iter()
            .map(|axis| PadAxis {
                low: axis.pad_low,
                high: axis.pad_high,
                interior: axis.base_dilation - 1,
            })
            .collect_vec();
        let padded = scope.add(&[shares, zero], |graph, x| graph.pad(x[0], x[1], &padding));
        reduce_windows(
            Monoid::Add,
            padded,
            back.iter()
                .map(|axis| WindowAxis { size: axis.size, ..WindowAxis::default() })
                .collect(),
        )
    };
    match options.kind {
        PoolingKind::Max => scope.add(&[x, dy, zero], |graph, inputs| {
            let dtype = graph.dtype(inputs[0]);
            let select = graph.region(vec![TensorType::scalar(dtype); 2], |region, pair| {
                Ok(vec![region.compare(Direction::Ge, pair[0], pair[1])?])
            })?;
            graph.add(
                Op::SelectAndScatter {
                    window: window.clone(),
                    select,
                    scatter: Monoid::Add.region(dtype)?,
                },
                inputs,
            )
        }),
        PoolingKind::Average | PoolingKind::PaddedAverage => spread(dy / options.counts(x, dy)),
        PoolingKind::Norm(power) => {
            let (y, lowered) =
                (forward(options, x), |size: Value<'a>| size.binary(BinaryOp::Power, power - 1));
            spread((dy / lowered(y)).only_if(y.ne(0), 0))
                * x.unary(UnaryOp::Sign)
                * lowered(x.abs())
        }
    }
}

impl Stream {
    pub fn pool<T: Float>(&self, options: &Pooling, x: &Tensor<T>, y: &Tensor<T>) -> Result<&Self> {
        let operands = [x.named("x"), y.named("y").written()];
        options.check("pool", &operands[0], &operands[1])?;
        self.layer("pool", *options, &operands, |trace, options| {
            trace.write(1, forward(options, trace.widened(0)))
        })
    }

    pub fn pool_backward<T: Float>(
        &self,
        options: &Pooling,
        x: &Tensor<T>,
        dy: &Tensor<T>,
        dx: &Tensor<T>,
    ) -> Result<&Self> {
        let operands = [x.named("x"), dx.named("dx").written(), dy.named("dy")];
        options.check("pool_backward", &operands[0], &operands[2])?;
        super::same_shapes("pool_backward", &operands[..2])?;
        self.layer("pool_backward", *options, &operands, |trace, options| {
            trace.write(1, backward(options, trace.widened(0), trace.widened(2)))
        })
    }
}
