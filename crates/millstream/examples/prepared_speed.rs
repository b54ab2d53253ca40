//! Times a layer as a prepared operator and as a stream's call, for `bench/prepared.py`.
//!
//! Each line of input is `M K N` for a product with weights stored as `[N, K]`, or `SIDE INPUTS
//! OUTPUTS WINDOW STRIDE` for a convolution of one NHWC image with an OIHW filter. Both add a bias
//! and a ReLU. Each line of output is the seconds that one takes, prepared and then not.

use std::time::Instant;

use millstream::dnn::{self, Activation::Relu, Epilogue};
use millstream::graph::DType::F32;
use millstream::operators::*;
use millstream::{Array, Result, Stream, Tensor, default_device};

const ROUNDS: usize = 7;
const ROUND_SECONDS: f64 = 0.01;

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let stream = Stream::new(&default_device()?)?;
    for line in std::io::stdin().lines() {
        let sizes: Vec<usize> =
            line?.split(' ').map(str::parse).collect::<std::result::Result<_, _>>()?;
        let [prepared, called] = match sizes[..] {
            [m, k, n] => product(&stream, [m, k, n])?,
            [side, inputs, outputs, window, stride] => {
                convolution(&stream, side, [outputs, inputs, window, window], stride)?
            }
            _ => Err("a line has three numbers or five")?,
        };
        println!("{prepared} {called}");
    }
    Ok(())
}

fn filled(stream: &Stream, shape: &[usize]) -> Result<Array<f32>> {
    let elements: Vec<_> =
        (0..shape.iter().product()).map(|_: usize| fastrand::f32() - 0.5).collect();
    Array::from_slice(stream.device(), &elements)
}

/// The best of several rounds, in which the two take turns.
fn race(stream: &Stream, calls: [&dyn Fn() -> Result<()>; 2]) -> Result<[f64; 2]> {
    let mut best = [f64::INFINITY; 2];
    for which in [0, 1].repeat(ROUNDS) {
        let (start, mut count) = (Instant::now(), 0.0);
        while start.elapsed().as_secs_f64() < ROUND_SECONDS {
            calls[which]()?;
            stream.synchronize()?;
            count += 1.0;
        }
        best[which] = best[which].min(start.elapsed().as_secs_f64() / count);
    }
    Ok(best)
}

fn product(stream: &Stream, [m, k, n]: [usize; 3]) -> Result<[f64; 2]> {
    let (x, w) = (filled(stream, &[m, k])?, filled(stream, &[n, k])?);
    let (bias, y) = (filled(stream, &[n])?, filled(stream, &[m, n])?);
    let [a, b, c, output] =
        [&[m, k][..], &[n, k], &[n], &[m, n]].map(|shape| Layout::new(F32, shape));
    let gemm = Gemm {
        c: Some(c.fixed()),
        activation: Relu,
        ..Gemm::new(a, b.permute(&[1, 0]).fixed(), output)
    };
    let mut prepared = Prepared::new(stream.device(), &gemm)?;
    prepared.initialize(
        stream,
        &GemmInitialization { b: (&w).into(), c: (&bias).into(), ..Default::default() },
    )?;
    let given = GemmExecution { a: (&x).into(), output: (&y).into(), ..Default::default() };

    let (x, w, y) = (
        Tensor::new(&x, &[m, k]),
        Tensor::new(&w, &[n, k]).permute(&[1, 0]),
        Tensor::new(&y, &[m, n]),
    );
    let epilogue = Epilogue::new(&Tensor::from(&bias), Relu);
    let call = || stream.fully_connected(&x, &w, &epilogue, &y).map(drop);
    race(stream, [&|| prepared.execute(stream, &given), &call])
}

fn convolution(
    stream: &Stream,
    side: usize,
    stored: [usize; 4],
    stride: usize,
) -> Result<[f64; 2]> {
    let [outputs, inputs, size, _] = stored;
    let (window, image) = (dnn::Convolution::new(stride, size / 2), [1, side, side, inputs]);
    let result = window.output_shape(&image, &[size, size, inputs, outputs])?;
    let (x, w) = (filled(stream, &image)?, filled(stream, &stored)?);
    let (bias, y) = (filled(stream, &[outputs])?, filled(stream, &result)?);
    let [input, filter, offsets, output] =
        [&image[..], &stored, &[outputs], &result].map(|shape| Layout::new(F32, shape));
    let plain = Convolution::new(input, filter.permute(&[2, 3, 1, 0]).fixed(), output, window);
    let mut prepared = Prepared::new(
        stream.device(),
        &Convolution { bias: Some(offsets.fixed()), activation: Relu, ..plain },
    )?;
    prepared.initialize(
        stream,
        &ConvolutionInitialization {
            filter: (&w).into(),
            bias: (&bias).into(),
            ..Default::default()
        },
    )?;
    let given =
        ConvolutionExecution { input: (&x).into(), output: (&y).into(), ..Default::default() };

    let (x, w, y) =
        (Tensor::new(&x, &image), Tensor::outputs_first(&w, &stored), Tensor::new(&y, &result));
    let epilogue = Epilogue::new(&Tensor::from(&bias), Relu);
    let call = || stream.convolve(&window, &x, &w, &epilogue, &y).map(drop);
    race(stream, [&|| prepared.execute(stream, &given), &call])
}
