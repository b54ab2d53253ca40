//! Convolution and its gradients.

use itertools::{Itertools, izip};
use millstream_graph::{
    self as graph, ConvolutionAxes, DType, Dims, Op, Precision, SliceAxis, WindowAxis,
};

use super::dense::{Epilogue, factors, matmul, sum_type};
use super::has_shape;
use super::window::{Window, reversed, span, spatial_axes};
use crate::layout::Operand;
use crate::number::Numbers;
use crate::stream::{Call, Trace, Value};
use crate::{Algorithm, Float, Result, Sample, Stream, Tensor, require};

/// [`Algorithm::Unfolded`] writes out windows of up to this many taps.
const MOST_UNFOLDED: usize = 128;

/// How a filter slides over images, with an entry for each spatial axis. Spare ones are ignored.
///
/// A filter has the axes `[spatial..., input channels of one group, output channels]`. As in the
/// frameworks, it is not reversed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub stride: [usize; 3],
    /// The zeros before and after the axis.
    pub padding: [[usize; 2]; 3],
    pub dilation: [usize; 3],
    pub groups: usize,
}

impl Default for Convolution {
    fn default() -> Self {
        Self::new(1, 0)
    }
}

impl Convolution {
    /// The same stride and padding along every axis.
    pub fn new(stride: usize, padding: usize) -> Self {
        Self { stride: [stride; 3], padding: [[padding; 2]; 3], dilation: [1; 3], groups: 1 }
    }

    /// The shape of `y`, given those of `x` and the filter.
    pub fn output_shape(&self, x: &[usize], filter: &[usize]) -> Result<Vec<usize>> {
        Ok(self.output("convolution", x, filter)?.to_vec())
    }

    fn window<'a>(&self, filter: &'a [usize]) -> Window<'a> {
        Window {
            size: &filter[..filter.len() - 2],
            stride: self.stride,
            padding: self.padding,
            dilation: self.dilation,
        }
    }

    fn output(&self, call: &str, x: &[usize], filter: &[usize]) -> Result<Dims> {
        let (rank, groups) = (x.len(), self.groups);
        require!(
            (3..=5).contains(&rank) && filter.len() == rank,
            "{call}: x has {rank} axes and filter has {}, and both need the same 3 to 5",
            filter.len()
        );
        let (depth, outputs) = (filter[rank - 2], filter[rank - 1]);
        require!(
            groups > 0 && outputs % groups == 0,
            "{call}: the {outputs} outputs of filter do not make {groups} groups"
        );
        require!(
            depth.checked_mul(groups) == Some(x[rank - 1]),
            "{call}: x has {} channels, and filter takes {groups} groups of {depth}",
            x[rank - 1]
        );
        let mut shape = self.window(filter).output(call, x)?;
        shape[rank - 1] = outputs;
        Ok(shape)
    }

    /// Checks the shapes of `x`, the filter and `y`, and counts the multiplications.
    fn check(&self, call: &str, [x, filter, y]: [&Operand; 3]) -> Result<usize> {
        let (axes, filter) = (spatial_axes(call, x)?, filter.layout.shape());
        has_shape(call, y, &self.output(call, &x.layout.shape(), &filter)?)?;
        Ok(filter[..=axes]
            .iter()
            .fold(y.layout.elements(), |work, &size| work.saturating_mul(size)))
    }
}

/// The op for images and a filter with their axes in the usual order.
fn op(
    window: Vec<WindowAxis>,
    groups: usize,
    dtype: DType,
    precision: Precision,
) -> graph::Convolution {
    let axes = window.len();
    let images = ConvolutionAxes { batch: 0, feature: axes + 1, spatial: (1..=axes).collect() };
    let filter = ConvolutionAxes { batch: axes + 1, feature: axes, spatial: (0..axes).collect() };
    graph::Convolution {
        window,
        input: images.clone(),
        filter,
        output: images,
        feature_groups: groups,
        batch_groups: 1,
        dtype,
        precision,
    }
}

fn add<'a>(op: graph::Convolution, x: Value<'a>, filter: Value<'a>) -> Value<'a> {
    x.scope().add(&[x, filter], |graph, inputs| graph.add(Op::Convolution(op.into()), inputs))
}

/// The sums, in the type that they accumulate in. The shapes have been checked.
pub(crate) fn forward<'a>(
    options: &Convolution,
    x: Value<'a>,
    filter: Value<'a>,
    precision: Precision,
) -> Value<'a> {
    let [x, filter] = factors(x, filter);
    add(
        op(options.window(&filter.shape()).axes(), options.groups, sum_type(x.dtype()), precision),
        x,
        filter,
    )
}

fn by_algorithm<'a>(
    trace: &Trace<'a>,
    options: &Convolution,
    x: Value<'a>,
    filter: Value<'a>,
) -> Value<'a> {
    let window = options.window(&filter.shape()).axes();
    let taps: usize = window.iter().map(|axis| axis.size).product();
    if trace.algorithm != Algorithm::Unfolded || options.groups > 1 || taps > MOST_UNFOLDED {
        return forward(options, x, filter, trace.precision());
    }
    let padded = (0..window.len()).fold(x, |x, at| x.pad(at + 1, options.padding[at]));
    let shifted = |tap: Vec<usize>| {
        let mut cuts = padded
            .shape()
            .iter()
            .map(|&limit| SliceAxis { start: 0, limit, stride: 1 })
            .collect_vec();
        for (cut, axis, tap) in izip!(&mut cuts[1..], &window, tap) {
            let start = tap * axis.window_dilation;
            *cut = SliceAxis {
                start,
                limit: cut.limit - span(axis) as usize + start,
                stride: axis.stride,
            };
        }
        x.scope().add(&[padded], |graph, x| graph.slice(x[0], &cuts))
    };
    let last = window.len() + 1;
    let windows = Value::concatenate(
        &window
            .iter()
            .map(|axis| 0..axis.size)
            .multi_cartesian_product()
            .map(shifted)
            .collect_vec(),
        last,
    );
    matmul(windows, filter.reshape(&[windows.size(last), filter.size(last)]), trace.precision())
}

impl Stream {
    /// `y = epilogue(x * filter)`. Integers are summed exactly, in `i32`, and a filter of integers
    /// may meet images of floats.
    pub fn convolve<X: Sample, W: Sample, Y: Sample>(
        &self,
        options: &Convolution,
        x: &Tensor<X>,
        filter: &Tensor<W>,
        epilogue: &Epilogue,
        y: &Tensor<Y>,
    ) -> Result<&Self> {
        let operands = [y.named("y").written(), x.named("x"), filter.named("filter")];
        let work = options.check("convolve", [&operands[1], &operands[2], &operands[0]])?;
        self.with_epilogue("convolve", *options, operands, epilogue, work, |trace, options| {
            by_algorithm(trace, options, trace.read(1), trace.read(2))
        })
    }

    /// Convolves each channel alone with `depthwise`, which is `[spatial..., 1, channels *
    /// multiplier]`, and mixes the results with the matrix `pointwise`. `options.groups` is ignored.
    pub fn convolve_separable<T: Float>(
        &self,
        options: &Convolution,
        x: &Tensor<T>,
        [depthwise, pointwise]: [&Tensor<T>; 2],
        epilogue: &Epilogue,
        y: &Tensor<T>,
    ) -> Result<&Self> {
        const NAME: &str = "convolve_separable";
        let operands = [
            y.named("y").written(),
            x.named("x"),
            depthwise.named("depthwise"),
            pointwise.named("pointwise"),
        ];
        let options = Convolution { groups: super::channels(NAME, &operands[1])?, ..*options };
        let mut shape = options.output(NAME, &x.shape(), &depthwise.shape())?;
        let (last, outputs) = (shape.len() - 1, super::channels(NAME, &operands[3])?);
        let depth = std::mem::replace(&mut shape[last], outputs);
        has_shape(NAME, &operands[3], &[depth, outputs])?;
        has_shape(NAME, &operands[0], &shape)?;
        let work = operands[0].layout.elements().saturating_mul(depth);
        self.with_epilogue(NAME, options, operands, epilogue, work, |trace, options| {
            let alone = forward(options, trace.read(1), trace.read(2), trace.precision());
            matmul(alone.convert(trace.dtype(3)), trace.read(3), trace.precision())
        })
    }

    pub fn convolve_backward_data<T: Float>(
        &self,
        options: &Convolution,
        filter: &Tensor<T>,
        dy: &Tensor<T>,
        dx: &Tensor<T>,
    ) -> Result<&Self> {
        let (name, operands) = (
            "convolve_backward_data",
            &[dx.named("dx").written(), filter.named("filter"), dy.named("dy")],
        );
        let work = options.check(name, operands.each_ref())?;
        self.call(Call {
            name,
            options: *options,
            operands,
            numbers: Numbers::default(),
            work,
            build: |trace, options| {
                let (filter, dy, shape, groups) =
                    (trace.read(1), trace.read(2), trace.shape(1), options.groups);
                let (spatial, &[depth, outputs]) =
                    shape.split_last_chunk().expect("the filter has been checked");
                let axes = spatial.len();
                let swapped = filter
                    .reshape(&[spatial, &[depth, groups, outputs / groups]].concat())
                    .swap_axes(axes, axes + 2);
                let filter = swapped
                    .reshape(&[spatial, &[outputs / groups, groups * depth]].concat())
                    .reverse(&(0..axes).collect_vec());
                let window = izip!(
                    options.window(&shape).axes(),
                    trace.shape(0).into_iter().skip(1),
                    dy.shape().into_iter().skip(1)
                )
                .map(|(axis, x, y)| reversed(&axis, x, y))
                .collect();
                trace.write(
                    0,
                    add(op(window, groups, sum_type(dy.dtype()), trace.precision()), dy, filter),
                );
            },
        })
    }

    pub fn convolve_backward_filter<T: Float>(
        &self,
        options: &Convolution,
        x: &Tensor<T>,
        dy: &Tensor<T>,
        dfilter: &Tensor<T>,
    ) -> Result<&Self> {
        let (name, operands) = (
            "convolve_backward_filter",
            &[x.named("x"), dfilter.named("dfilter").written(), dy.named("dy")],
        );
        let work = options.check(name, operands.each_ref())?;
        self.call(Call {
            name,
            options: *options,
            operands,
            numbers: Numbers::default(),
            work,
            build: |trace, options| {
                let (x, dy) = (trace.read(0), trace.read(2));
                // The output's gradient is the window, and the batch is what is summed over.
                let window = izip!(
                    options.window(&trace.shape(1)).axes(),
                    x.shape().into_iter().skip(1),
                    dy.shape().into_iter().skip(1)
                )
                .map(|(axis, inputs, size)| {
                    let pad_high = ((size - 1) * axis.stride + 1) as i64 + span(&axis)
                        - inputs as i64
                        - axis.pad_low;
                    WindowAxis {
                        size,
                        stride: axis.window_dilation,
                        window_dilation: axis.stride,
                        pad_high,
                        ..axis
                    }
                })
                .collect();
                let usual = op(window, 1, sum_type(x.dtype()), trace.precision());
                let swapped = |axes: &ConvolutionAxes| ConvolutionAxes {
                    batch: axes.feature,
                    feature: axes.batch,
                    spatial: axes.spatial.clone(),
                };
                let (images, output) = (swapped(&usual.input), swapped(&usual.filter));
                let op = graph::Convolution {
                    input: images.clone(),
                    filter: images,
                    output,
                    batch_groups: options.groups,
                    ..usual
                };
                trace.write(1, add(op, x, dy));
            },
        })
    }
}
