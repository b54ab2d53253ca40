//! Times one layer or transform. `bench/layers.py` says what a case's words mean.

use millstream::dnn::{
    Activation, BatchNorm, Cell, Convolution, Epilogue, Pooling, PoolingKind, Rnn, RnnGradients,
    RnnState, RnnWeights, Statistics,
};
use millstream::fft::Direction;
use millstream::random::Generator;
use millstream::{Algorithm, Array, Complex32, Number, Result, Stream, Tensor};

use crate::{Outcome, time};

/// Random tensors, with their shapes.
struct Tensors<T, const N: usize>([(Array<T>, Vec<usize>); N]);

impl<T: Number, const N: usize> Tensors<T, N> {
    fn new(stream: &Stream, shapes: [&[usize]; N]) -> Outcome<Self> {
        let (generator, mut all) = (Generator::new(stream.device(), 1)?, Vec::new());
        for shape in shapes {
            let array = Array::zeros(stream.device(), shape.iter().product())?;
            stream.uniform(&generator, &Tensor::from(&array))?.synchronize()?;
            all.push((array, shape.to_vec()));
        }
        Ok(Self(all.try_into().map_err(|_| "there is one for each shape")?))
    }

    fn views(&self) -> [Tensor<'_, T>; N] {
        self.0.each_ref().map(|(array, shape)| Tensor::new(array, shape))
    }
}

fn timed(stream: &Stream, calls: impl Fn(&Stream) -> Result<&Stream>) -> Outcome<f64> {
    time(|rounds| {
        Ok((0..rounds)
            .try_fold(stream, |stream, _| calls(stream).map(Stream::flush))?
            .synchronize()?)
    })
}

fn seconds(stream: &Stream, name: &str, sizes: &[usize]) -> Outcome<f64> {
    let plain = &Epilogue::default();
    match (name, sizes) {
        (
            "conv" | "conv_bias_relu" | "conv_data" | "conv_filter",
            &[batch, side, inputs, outputs, size, stride, groups],
        ) => {
            let options = &Convolution { groups, ..Convolution::new(stride, size / 2) };
            let (x, filter) = ([batch, side, side, inputs], [size, size, inputs / groups, outputs]);
            let all = Tensors::<f32, 4>::new(
                stream,
                [&x, &filter, &options.output_shape(&x, &filter)?, &[outputs]],
            )?;
            let [x, filter, y, bias] = &all.views();
            // As PyTorch does by default.
            timed(
                &stream.using(if stream.device().uses_host_memory() {
                    Algorithm::Auto
                } else {
                    Algorithm::Tf32
                }),
                |s| match name {
                    "conv" => s.convolve(options, x, filter, plain, y),
                    "conv_bias_relu" => {
                        s.convolve(options, x, filter, &Epilogue::new(bias, Activation::Relu), y)
                    }
                    "conv_data" => s.convolve_backward_data(options, filter, y, x),
                    _ => s.convolve_backward_filter(options, x, y, filter),
                },
            )
        }
        ("max_pool" | "max_pool_backward" | "avg_pool", &[batch, side, channels]) => {
            let kind =
                if name == "avg_pool" { PoolingKind::PaddedAverage } else { PoolingKind::Max };
            let (options, x) = (
                &Pooling { padding: [[1; 2]; 3], ..Pooling::new(kind, 3, 2) },
                [batch, side, side, channels],
            );
            let all = Tensors::<f32, 3>::new(stream, [&x, &x, &options.output_shape(&x)?])?;
            let [x, dx, y] = &all.views();
            timed(stream, |s| {
                if name.ends_with("backward") {
                    s.pool_backward(options, x, y, dx)
                } else {
                    s.pool(options, x, y)
                }
            })
        }
        ("batch_norm" | "batch_norm_backward", &[batch, side, channels]) => {
            let images = Tensors::<f32, 3>::new(stream, [&[batch, side, side, channels]; 3])?;
            let vectors = Tensors::<f32, 6>::new(stream, [&[channels]; 6])?;
            let ([x, y, dx], [scale, offset, mean, variance, dscale, doffset]) =
                (&images.views(), vectors.views());
            let norm = &BatchNorm {
                scale,
                offset,
                mean,
                variance,
                epsilon: 1e-5,
                statistics: Statistics::Measured,
            };
            timed(stream, |s| {
                if name == "batch_norm" {
                    s.batch_norm(norm, x, y)
                } else {
                    s.batch_norm_backward(norm, x, y, dx, [&dscale, &doffset])
                }
            })
        }
        ("lstm" | "lstm_train", &[steps, batch, hidden]) => {
            let sequences = Tensors::<f32, 4>::new(stream, [&[steps, batch, hidden]; 4])?;
            let (matrices, biases) = (
                Tensors::<f32, 4>::new(stream, [&[hidden, 4 * hidden]; 4])?,
                Tensors::new(stream, [&[2, 4 * hidden]; 2])?,
            );
            let ([x, y, dy, dx], matrices, biases, none) =
                (sequences.views(), matrices.views(), biases.views(), &RnnState::default());
            let [weights, dweights] = [0, 1].map(|at| {
                [RnnWeights {
                    input: Some(matrices[at].clone()),
                    recurrent: matrices[at + 2].clone(),
                    biases: biases[at].clone(),
                }]
            });
            let rnn =
                &Rnn { cell: Cell::Lstm, bidirectional: false, weights: &weights, lengths: None };
            let gradients = &RnnGradients { x: dx, initial: none.clone(), weights: &dweights };
            let kept = Tensors::<f32, 1>::new(stream, [&[rnn.kept_length(steps, batch)]])?;
            let [kept] = &kept.views();
            timed(&stream.using(Algorithm::Tf32), |s| {
                if name == "lstm" {
                    return s.rnn(rnn, &x, none, &y, none);
                }
                s.rnn_keeping(rnn, &x, none, &y, none, kept)?;
                s.rnn_backward_from(rnn, &x, kept, &dy, none, gradients)
            })
        }
        ("fft", [_, lengths @ ..]) => {
            let all = Tensors::<Complex32, 2>::new(stream, [sizes; 2])?;
            let [from, to] = &all.views();
            timed(stream, |s| s.fft(Direction::Forward, lengths.len(), from, to))
        }
        ("rfft", &[batch, length]) => {
            let (from, to) = (
                Tensors::<f32, 1>::new(stream, [sizes])?,
                Tensors::<Complex32, 1>::new(stream, [&[batch, length / 2 + 1]])?,
            );
            let ([from], [to]) = (&from.views(), &to.views());
            timed(stream, |s| s.real_fft(1, from, to))
        }
        _ => Err(format!("there is no case {name} with {} sizes", sizes.len()).into()),
    }
}

/// Prints the seconds that a case takes.
pub fn report(stream: &Stream, case: &str) -> Outcome {
    let (name, sizes) = case.split_once(' ').ok_or("a case is a name and some sizes")?;
    let sizes: Vec<usize> = sizes.split(' ').map(str::parse).collect::<Result<_, _>>()?;
    println!("{}", seconds(stream, name, &sizes)?);
    Ok(())
}
