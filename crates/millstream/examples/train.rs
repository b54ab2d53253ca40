//! Trains a small convolutional network to tell four kinds of stripes apart, with the stream API alone.
//!
//!     cargo run --release -p millstream --example train

use millstream::blas::Matrix;
use millstream::dnn::{Activation, Convolution, Epilogue, Pooling, PoolingKind};
use millstream::random::Generator;
use millstream::{Array, Result, Stream, Tensor, default_device};

const SIDE: usize = 12;
const CLASSES: usize = 4;
const CHANNELS: usize = 16;
const FEATURES: usize = (SIDE / 2).pow(2) * CHANNELS;
const BATCH: usize = 32;
const STEPS: usize = 200;
const RATE: f32 = 0.03;

/// Values, and the gradient of the loss with respect to them.
struct Variable {
    shape: Vec<usize>,
    value: Array<f32>,
    gradient: Array<f32>,
}

impl Variable {
    fn zeros(stream: &Stream, shape: &[usize]) -> Result<Self> {
        let zeros = || Array::zeros(stream.device(), shape.iter().product());
        Ok(Self { shape: shape.into(), value: zeros()?, gradient: zeros()? })
    }

    fn view(&self) -> Tensor<'_, f32> {
        Tensor::new(&self.value, &self.shape)
    }

    fn gradient_view(&self) -> Tensor<'_, f32> {
        Tensor::new(&self.gradient, &self.shape)
    }
}

/// A batch of horizontal, vertical and diagonal stripes at various phases, and their one-hot labels.
fn stripes() -> (Vec<f32>, Vec<f32>) {
    let pixel = |at: usize| {
        let (image, row, column) = (at / (SIDE * SIDE), at / SIDE % SIDE, at % SIDE);
        let position = [row, column, row + column, row + SIDE - column][image % CLASSES];
        if (position + image / CLASSES) % 4 < 2 { 1.0 } else { -1.0 }
    };
    let label = |at: usize| f32::from(at / CLASSES % CLASSES == at % CLASSES);
    ((0..BATCH * SIDE * SIDE).map(pixel).collect(), (0..BATCH * CLASSES).map(label).collect())
}

/// The mean probability of the right class, at every fortieth step. Each step has new noise.
fn train(stream: &Stream) -> Result<Vec<f32>> {
    let (device, (clean, labels)) = (stream.device(), stripes());
    let (clean, labels) = (Array::from_slice(device, &clean)?, Array::from_slice(device, &labels)?);
    let (random, right) = (Generator::new(device, 1)?, Array::zeros(device, 1)?);
    let variable = |shape: &[usize]| Variable::zeros(stream, shape);
    let (filter, bias, weights) =
        (variable(&[3, 3, 1, CHANNELS])?, variable(&[CHANNELS])?, variable(&[FEATURES, CLASSES])?);
    let (images, maps) =
        (variable(&[BATCH, SIDE, SIDE, 1])?, variable(&[BATCH, SIDE, SIDE, CHANNELS])?);
    let (pooled, scores) =
        (variable(&[BATCH, SIDE / 2, SIDE / 2, CHANNELS])?, variable(&[BATCH, CLASSES])?);
    let (window, pooling) = (Convolution::new(1, 1), Pooling::new(PoolingKind::Max, 2, 2));
    let [features, dfeatures] =
        [&pooled.value, &pooled.gradient].map(|array| Matrix::row_major(array, BATCH, FEATURES));
    let [matrix, dmatrix] = [&weights.value, &weights.gradient]
        .map(|array| Matrix::row_major(array, FEATURES, CLASSES));
    let [logits, dlogits] =
        [&scores.value, &scores.gradient].map(|array| Matrix::row_major(array, BATCH, CLASSES));

    stream.gaussian(&random, 0.0, 0.2, &filter.view())?.gaussian(
        &random,
        0.0,
        0.02,
        &weights.view(),
    )?;
    let step = stream.record_commands(|s| {
        s.gaussian(&random, 0.0, 1.0, &images.view())?
            .axpy(1.0, &clean, &images.value)?
            .convolve(
                &window,
                &images.view(),
                &filter.view(),
                &Epilogue::new(&bias.value, Activation::Relu),
                &maps.view(),
            )?
            .pool(&pooling, &maps.view(), &pooled.view())?
            .gemm(1.0, features, matrix, 0.0, logits)?
            .softmax(&scores.view(), &scores.gradient_view())?
            .dot(&scores.gradient, &labels, &right)?
            // The gradient of the cross-entropy is the probabilities less the labels.
            .axpy(-1.0, &labels, &scores.gradient)?
            .gemm(1.0, features.transpose(), dlogits, 0.0, dmatrix)?
            .gemm(1.0, dlogits, matrix.transpose(), 0.0, dfeatures)?
            .pool_backward(&pooling, &maps.view(), &pooled.gradient_view(), &maps.gradient_view())?
            .activate_backward(
                Activation::Relu,
                &maps.view(),
                &maps.gradient_view(),
                &maps.gradient_view(),
            )?
            .convolve_backward_filter(
                &window,
                &images.view(),
                &maps.gradient_view(),
                &filter.gradient_view(),
            )?
            .bias_backward(&maps.gradient_view(), &bias.gradient_view())?;
        [&filter, &bias, &weights].into_iter().try_fold(s, |s, parameter| {
            s.axpy(-RATE / BATCH as f32, &parameter.gradient, &parameter.value)
        })
    })?;

    let mut history = Vec::new();
    for done in 0..=STEPS {
        stream.submit(&step, None)?;
        if done % 40 == 0 {
            let probability = right.to_vec()?[0] / BATCH as f32;
            println!("step {done:3}: the right class has a probability of {probability:.3}");
            history.push(probability);
        }
    }
    Ok(history)
}

fn main() -> Result<()> {
    let device = default_device()?;
    println!("training on {}", device.info().description);
    train(&Stream::new(&device)?).map(drop)
}

#[test]
fn the_network_learns() {
    let history = train(&Stream::new(&default_device().unwrap()).unwrap()).unwrap();
    assert!(history[0] < 0.4 && history[history.len() - 1] > 0.9, "{history:?}");
}
