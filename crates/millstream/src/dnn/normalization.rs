//! Batch normalisation and local response normalisation.

use millstream_graph::{BinaryOp, Monoid, UnaryOp, WindowAxis};
use smallvec::SmallVec;

use super::pooling::reduce_windows;
use super::{channel_sums, channels, has_shape, per_channel, same_shapes};
use crate::layout::Operand;
use crate::number::Numbers;
use crate::stream::{Call, Trace, Value};
use crate::{Element, Float, Result, Stream, Tensor};

/// Where batch normalisation gets its means and variances.
#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "it lives on the stack, for one call")]
pub enum Statistics<'a, P> {
    /// They are read, as in inference.
    Given,
    /// They are measured over the batch and written, as in training.
    Measured,
    /// As `Measured`, and these running averages move by `rate` towards the mean and the unbiased variance.
    Tracked { mean: Tensor<'a, P>, variance: Tensor<'a, P>, rate: f64 },
}

/// `y = scale * (x - mean) / sqrt(variance + epsilon) + offset`, with each of those for each channel.
#[derive(Clone)]
pub struct BatchNorm<'a, P> {
    pub scale: Tensor<'a, P>,
    pub offset: Tensor<'a, P>,
    pub mean: Tensor<'a, P>,
    pub variance: Tensor<'a, P>,
    pub epsilon: f64,
    pub statistics: Statistics<'a, P>,
}

/// `y = x / (bias + alpha * sum)^beta`, where the sum is of the squares of the channels that are
/// up to `radius` away.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LocalResponseNorm {
    pub radius: usize,
    pub bias: f64,
    pub alpha: f64,
    pub beta: f64,
}

/// The first `images` operands have one shape, and the others a number for each channel.
fn check(call: &str, operands: &[Operand], images: usize) -> Result<()> {
    same_shapes(call, &operands[..images])?;
    let shape = [channels(call, &operands[0])?];
    operands[images..].iter().try_for_each(|operand| has_shape(call, operand, &shape))
}

/// How many elements each channel has.
fn count(x: Value) -> f64 {
    x.shape().iter().rev().skip(1).map(|&size| size as f64).product()
}

/// Each channel's mean and variance, from one pass over `x` and one over a sixteenth of it. The sums
/// are taken around that part's mean, which is within four deviations of the whole's, so little cancels.
fn moments(x: Value) -> [Value; 2] {
    let longest = (0..x.ty().rank() - 1).rev().max_by_key(|&axis| x.size(axis));
    let part = longest.map_or(x, |axis| x.slice(axis, 0..x.size(axis).div_ceil(16)));
    let guess = channel_sums(part) / count(part);
    let guess = guess.only_if(guess.is_finite(), 0);
    let centred = x - per_channel(guess, x);
    let [error, square] = [centred, centred * centred].map(|terms| channel_sums(terms) / count(x));
    [guess + error, (square - error * error).max(0)]
}

fn neighbours(x: Value, radius: usize) -> Value {
    let mut window = vec![WindowAxis::default(); x.ty().rank() - 1];
    window.push(WindowAxis {
        size: 2 * radius + 1,
        pad_low: radius as i64,
        pad_high: radius as i64,
        ..WindowAxis::default()
    });
    reduce_windows(Monoid::Add, x, window)
}

impl Stream {
    pub fn batch_norm<T: Float, P: Float>(
        &self,
        norm: &BatchNorm<P>,
        x: &Tensor<T>,
        y: &Tensor<T>,
    ) -> Result<&Self> {
        let measures = !matches!(norm.statistics, Statistics::Given);
        let mut operands: SmallVec<[Operand; 8]> = SmallVec::new();
        operands.extend([
            x.named("x"),
            y.named("y").written(),
            norm.scale.named("scale"),
            norm.offset.named("offset"),
        ]);
        operands.extend(
            [norm.mean.named("mean"), norm.variance.named("variance")]
                .map(|operand| Operand { written: measures, ..operand }),
        );
        let mut numbers = [norm.epsilon, 0.0];
        if let Statistics::Tracked { mean, variance, rate } = &norm.statistics {
            operands.extend([
                mean.named("the running mean").written(),
                variance.named("the running variance").written(),
            ]);
            numbers[1] = *rate;
        }
        check("batch_norm", &operands, 2)?;
        let numbers = Numbers::of(T::DTYPE, numbers);
        self.call(Call {
            name: "batch_norm",
            options: measures,
            operands: &operands,
            numbers,
            work: 0,
            build: |trace, &measures| {
                let x = trace.widened(0);
                let (dtype, count) = (x.dtype(), count(x));
                let (epsilon, rate, read) = (trace.number(dtype), trace.number(dtype), |operand| {
                    trace.read(operand).convert(dtype)
                });
                let [mean, variance] = if measures { moments(x) } else { [read(4), read(5)] };
                let centred = x - per_channel(mean, x);
                let factor = read(2) * (variance + epsilon).unary(UnaryOp::Rsqrt);
                let y = centred * per_channel(factor, x) + per_channel(read(3), x);
                let unbiased = variance * (count / (count - 1.0).max(1.0));
                let moved: Vec<_> = (6..trace.operands())
                    .zip([mean, unbiased])
                    .map(|(operand, own)| read(operand) + (own - read(operand)) * rate)
                    .collect();
                trace.write(1, y);
                if measures {
                    (4..)
                        .zip([mean, variance].into_iter().chain(moved))
                        .for_each(|(operand, value)| trace.write(operand, value));
                }
            },
        })
    }

    /// `norm` has the means and the variances that [`batch_norm`](Self::batch_norm) used.
    pub fn batch_norm_backward<T: Float, P: Float>(
        &self,
        norm: &BatchNorm<P>,
        x: &Tensor<T>,
        dy: &Tensor<T>,
        dx: &Tensor<T>,
        [dscale, doffset]: [&Tensor<P>; 2],
    ) -> Result<&Self> {
        let (name, measured) =
            ("batch_norm_backward", !matches!(norm.statistics, Statistics::Given));
        let operands = &[
            x.named("x"),
            dy.named("dy"),
            dx.named("dx").written(),
            dscale.named("dscale").written(),
            doffset.named("doffset").written(),
            norm.scale.named("scale"),
            norm.mean.named("mean"),
            norm.variance.named("variance"),
        ];
        check(name, operands, 3)?;
        self.call(Call {
            name,
            options: measured,
            operands,
            numbers: Numbers::of(T::DTYPE, [norm.epsilon]),
            work: 0,
            build: |trace, &measured| {
                let (x, dy) = (trace.widened(0), trace.widened(1));
                let [scale, mean, variance] =
                    [5, 6, 7].map(|operand| trace.read(operand).convert(x.dtype()));
                let (inverse, centred) = (
                    (variance + trace.number(x.dtype())).unary(UnaryOp::Rsqrt),
                    x - per_channel(mean, x),
                );
                let (dscale, doffset) = (channel_sums(dy * centred) * inverse, channel_sums(dy));
                let through_statistics = per_channel(doffset / count(x), x)
                    + centred * per_channel(dscale * inverse / count(x), x);
                let dx = if measured { dy - through_statistics } else { dy }
                    * per_channel(scale * inverse, x);
                (2..)
                    .zip([dx, dscale, doffset])
                    .for_each(|(operand, value)| trace.write(operand, value));
            },
        })
    }

    pub fn local_response_norm<T: Float>(
        &self,
        norm: &LocalResponseNorm,
        x: &Tensor<T>,
        y: &Tensor<T>,
    ) -> Result<&Self> {
        self.respond::<T>("local_response_norm", norm, &[x.named("x"), y.named("y").written()])
    }

    pub fn local_response_norm_backward<T: Float>(
        &self,
        norm: &LocalResponseNorm,
        x: &Tensor<T>,
        dy: &Tensor<T>,
        dx: &Tensor<T>,
    ) -> Result<&Self> {
        self.respond::<T>(
            "local_response_norm_backward",
            norm,
            &[x.named("x"), dx.named("dx").written(), dy.named("dy")],
        )
    }

    fn respond<T: Element>(
        &self,
        name: &'static str,
        norm: &LocalResponseNorm,
        operands: &[Operand],
    ) -> Result<&Self> {
        same_shapes(name, operands)?;
        let (options, numbers) = (
            (norm.radius.min(channels(name, &operands[0])?), norm.beta.to_bits()),
            Numbers::of(T::DTYPE, [norm.bias, norm.alpha]),
        );
        self.call(Call {
            name,
            options,
            operands,
            numbers,
            work: 0,
            build: |trace: &Trace, &(radius, beta)| {
                let (x, beta) = (trace.widened(0), f64::from_bits(beta));
                let [bias, alpha] = [(); 2].map(|()| trace.number(x.dtype()));
                let base = neighbours(x * x, radius) * alpha + bias;
                let factor = base.binary(BinaryOp::Power, -beta);
                trace.write(
                    1,
                    match trace.optional("dy") {
                        None => x * factor,
                        Some(dy) => {
                            dy * factor
                                - x * neighbours(dy * x * factor / base, radius)
                                    * (alpha * (2.0 * beta))
                        }
                    },
                );
            },
        })
    }
}
