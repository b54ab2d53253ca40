//! Layers and their gradients.

use itertools::{Itertools, izip};
use millstream::dnn::{
    Activation, BatchNorm, Combine, Convolution, Epilogue, LocalResponseNorm, Pooling, PoolingKind,
    Statistics,
};
use millstream::{Algorithm, Array, Tensor};

use super::{
    Bench, Host, Layer, Tested, array, assert_close, assert_refused, cpu, in_each_type, positions,
    streams,
};

/// The element of images that a tap of the window at `at` meets, unless that is padding.
fn tapped(
    x: &Host,
    at: &[usize],
    tap: &[usize],
    options: &Convolution,
    channel: usize,
) -> Option<f64> {
    let mut place = vec![at[0]];
    for (axis, tap) in tap.iter().enumerate() {
        let padded = at[axis + 1] * options.stride[axis] + tap * options.dilation[axis];
        place.push(
            padded.checked_sub(options.padding[axis][0]).filter(|&own| own < x.shape[axis + 1])?,
        );
    }
    place.push(channel);
    Some(x[place])
}

fn convolved(options: &Convolution, x: &Host, filter: &Host, shape: &[usize]) -> Host {
    let axes = shape.len() - 2;
    let (depth, outputs) = (filter.shape[axes], filter.shape[axes + 1]);
    let taps = positions(&filter.shape[..=axes]).collect_vec();
    Host::from_fn(shape, |at| {
        let first = at[axes + 1] / (outputs / options.groups) * depth;
        let term = |tap: &Vec<usize>| {
            Some(
                tapped(x, at, &tap[..axes], options, first + tap[axes])?
                    * filter[[tap, &at[axes + 1..]].concat()],
            )
        };
        taps.iter().filter_map(term).sum()
    })
}

fn convolutions<T: Tested>(bench: &Bench) {
    let uneven = Convolution {
        stride: [2, 1, 1],
        padding: [[1, 0], [2, 1], [0; 2]],
        dilation: [1, 2, 1],
        groups: 2,
    };
    let cases: [(_, [&[usize]; 3]); 3] = [
        (uneven, [&[2, 5, 3, 4], &[3, 2, 2, 6], &[2, 2, 4, 6]]),
        (Convolution::new(3, 2), [&[2, 8, 3], &[2, 3, 5], &[2, 4, 5]]),
        (Convolution::new(1, 0), [&[1, 3, 2, 4, 2], &[2, 2, 3, 2, 3], &[1, 2, 1, 2, 3]]),
    ];
    for (options, [x, filter, y]) in cases {
        assert_eq!(options.output_shape(x, filter).unwrap(), y);
        let reference = |x: &[Host]| {
            let sums = convolved(&options, &x[0], &x[1], y);
            vec![Host::from_fn(y, |at| sums[at] + x[2][&at[at.len() - 1..]])]
        };
        bench.check::<T>(
            "convolution",
            &[x, filter, &y[y.len() - 1..]],
            3,
            &reference,
            &|stream, Layer { x, y, dy, dx }| {
                stream
                    .convolve(
                        &options,
                        &x[0],
                        &x[1],
                        &Epilogue::new(&x[2], Activation::Identity),
                        &y[0],
                    )?
                    .convolve_backward_data(&options, &x[1], &dy[0], &dx[0])?
                    .convolve_backward_filter(&options, &x[0], &dy[0], &dx[1])?
                    .bias_backward(&dy[0], &dx[2])
            },
        );
    }
}

#[test]
fn convolution_and_its_gradients() {
    in_each_type!(convolutions);
}

#[test]
fn a_separable_convolution_with_a_whole_epilogue() {
    let (options, y) = (Convolution::new(1, 1), [2, 3, 4, 5]);
    let reference = |x: &[Host]| {
        let alone = convolved(&Convolution { groups: 3, ..options }, &x[0], &x[1], &[2, 3, 4, 6]);
        vec![Host::from_fn(&y, |at| {
            let sum: f64 = (0..6)
                .map(|channel| alone[[at[0], at[1], at[2], channel]] * x[2][[channel, at[3]]])
                .sum();
            (0.5 * x[3][[at[3]]] * sum - 2.0 * x[4][at] + x[5][[at[3]]]).max(0.0)
        })]
    };
    for stream in streams() {
        let shapes: [&[usize]; 6] = [&[2, 3, 4, 3], &[3, 3, 1, 6], &[6, 5], &[5], &y, &[5]];
        Bench { stream, channels_first: false }.check::<f32>(
            "separable",
            &shapes,
            0,
            &reference,
            &|stream, Layer { x, y, .. }| {
                let (scales, side) = (Some((&x[3]).into()), Some((&x[4]).into()));
                let epilogue = Epilogue {
                    scale: 0.5,
                    scales,
                    side,
                    side_scale: -2.0,
                    ..Epilogue::new(&x[5], Activation::Relu)
                };
                stream.convolve_separable(&options, &x[0], [&x[1], &x[2]], &epilogue, &y[0])
            },
        );
    }
}

#[test]
fn each_algorithm_of_a_convolution_gives_the_same_sums() {
    let options = Convolution { stride: [2, 1, 1], dilation: [1, 2, 1], ..Convolution::new(1, 1) };
    let (x, filter, shape) =
        (Host::random(&[2, 7, 6, 8], 1), Host::random(&[3, 2, 8, 8], 2), [2, 4, 6, 8]);
    for stream in streams() {
        let [own_x, own_filter] =
            [&x, &filter].map(|host| super::Stored::<f32>::new(&stream, host, false));
        let y = super::Stored::<f32>::new(&stream, &Host::random(&shape, 3), false);
        let all = stream
            .algorithms(|s| {
                s.convolve(
                    &options,
                    &own_x.view(),
                    &own_filter.view(),
                    &Epilogue::default(),
                    &y.view(),
                )
            })
            .unwrap();
        assert!(all.iter().any(|commands| commands.algorithm() == Algorithm::Unfolded));
        for commands in all {
            stream.clear(&y.array).unwrap().submit(&commands, None).unwrap();
            assert_close(
                &format!("{:?}", commands.algorithm()),
                &y.read(),
                &convolved(&options, &x, &filter, &shape).data,
                1e-5,
            );
        }
    }
}

#[test]
fn quantized_layers_sum_exactly_and_saturate() {
    for stream in streams() {
        let (x, weights) = (
            array(&stream, &[100i8, -128, 3, 1, 2, 3]),
            array(&stream, &[127i8, 1, -128, 1, 5, 1]),
        );
        let (exact, narrow) = (array(&stream, &[0i32; 4]), array(&stream, &[0i8; 4]));
        let (bias, scales) = (array(&stream, &[1i32 << 30, 1]), array(&stream, &[0.5f32, 0.25]));
        let (rows, matrix) = (Tensor::new(&x, &[2, 3]), Tensor::new(&weights, &[3, 2]));
        stream
            .fully_connected(
                &rows,
                &matrix,
                &Epilogue::new(&bias, Activation::Identity),
                &Tensor::new(&exact, &[2, 2]),
            )
            .unwrap();
        assert_eq!(exact.to_vec().unwrap(), [(1 << 30) + 29099, -24, (1 << 30) - 114, 7]);

        let scaled = Epilogue { scales: Some((&scales).into()), ..Epilogue::default() };
        let (images, filter) = (Tensor::new(&x, &[1, 2, 3]), Tensor::new(&weights, &[1, 3, 2]));
        stream
            .convolve(
                &Convolution::default(),
                &images,
                &filter,
                &scaled,
                &Tensor::new(&narrow, &[1, 2, 2]),
            )
            .unwrap();
        assert_eq!(narrow.to_vec().unwrap(), [127, -6, -57, 2]);

        let (floats, y) = (array(&stream, &[0.5f32, 0.25, 2.0]), array(&stream, &[0f32; 2]));
        stream
            .fully_connected(&Tensor::from(&floats), &matrix, &scaled, &Tensor::from(&y))
            .unwrap();
        assert_eq!(y.to_vec().unwrap(), [20.75, 0.6875]);

        let (bytes, sums) = (array(&stream, &[0u8; 3]), array(&stream, &[0u8; 3]));
        let (quantized, whole) = (Tensor::from(&bytes), Tensor::from(&floats));
        stream
            .quantize(0.1, 240, &whole, &quantized)
            .unwrap()
            .dequantize(2.0, 240, &quantized, &whole)
            .unwrap();
        stream
            .elementwise(
                Combine::Add,
                &[(0.75, &quantized), (-0.25, &quantized)],
                &Tensor::from(&sums),
            )
            .unwrap();
        assert_eq!(
            (bytes.to_vec().unwrap(), sums.to_vec().unwrap()),
            (vec![245, 242, 255], vec![122, 121, 128])
        );
        assert_eq!(floats.to_vec().unwrap(), [10.0, 4.0, 30.0]);
    }
}

fn poolings<T: Tested>(bench: &Bench) {
    let window = Convolution {
        stride: [2, 1, 1],
        padding: [[1, 1], [0, 1], [0; 2]],
        ..Convolution::default()
    };
    for kind in
        [PoolingKind::Max, PoolingKind::Average, PoolingKind::PaddedAverage, PoolingKind::Norm(3)]
    {
        let options =
            Pooling { kind, size: [3, 2, 1], stride: window.stride, padding: window.padding };
        let reference = |x: &[Host]| {
            vec![Host::from_fn(&[2, 3, 3, 3], |at| {
                let inside = positions(&[3, 2])
                    .filter_map(|tap| tapped(&x[0], at, &tap, &window, at[3]))
                    .collect_vec();
                match kind {
                    PoolingKind::Max => inside.into_iter().fold(f64::MIN, f64::max),
                    PoolingKind::Average => inside.iter().sum::<f64>() / inside.len() as f64,
                    PoolingKind::PaddedAverage => inside.iter().sum::<f64>() / 6.0,
                    PoolingKind::Norm(_) => {
                        inside.iter().map(|value| value.abs().powi(3)).sum::<f64>().cbrt()
                    }
                }
            })]
        };
        bench.check::<T>(
            &format!("{kind:?} pooling"),
            &[&[2, 6, 3, 3]],
            1,
            &reference,
            &|stream, Layer { x, y, dy, dx }| {
                stream.pool(&options, &x[0], &y[0])?.pool_backward(&options, &x[0], &dy[0], &dx[0])
            },
        );
    }
}

#[test]
fn pooling_and_its_gradient() {
    in_each_type!(poolings);
}

fn normalizations<T: Tested>(bench: &Bench) {
    let shapes: [&[usize]; 5] = [&[2, 3, 2, 5], &[5], &[5], &[5], &[5]];
    for measures in [true, false] {
        // The large epsilon keeps a given variance, which may be negative here, above zero.
        let epsilon = if measures { 0.01 } else { 1.5 };
        let reference = |x: &[Host]| {
            let channel = |at: usize| x[0].data.iter().skip(at).step_by(5);
            let mean = if measures {
                Host::from_fn(&[5], |at| channel(at[0]).sum::<f64>() / 12.0)
            } else {
                x[3].clone()
            };
            let spread = |at: &[usize]| {
                channel(at[0]).map(|value| (value - mean[at]).powi(2)).sum::<f64>() / 12.0
            };
            let variance = if measures { Host::from_fn(&[5], spread) } else { x[4].clone() };
            vec![Host::from_fn(shapes[0], |at| {
                (x[0][at] - mean[&at[3..]]) / (variance[&at[3..]] + epsilon).sqrt() * x[1][&at[3..]]
                    + x[2][&at[3..]]
            })]
        };
        bench.check::<T>(
            "batch norm",
            &shapes,
            3,
            &reference,
            &|stream, Layer { x, y, dy, dx }| {
                let [scale, offset, mean, variance] = [1, 2, 3, 4].map(|at| x[at].clone());
                let statistics = if measures { Statistics::Measured } else { Statistics::Given };
                let norm = BatchNorm { scale, offset, mean, variance, epsilon, statistics };
                stream.batch_norm(&norm, &x[0], &y[0])?.batch_norm_backward(
                    &norm,
                    &x[0],
                    &dy[0],
                    &dx[0],
                    [&dx[1], &dx[2]],
                )
            },
        );
    }
    let norm = LocalResponseNorm { radius: 1, bias: 0.5, alpha: 0.75, beta: 0.75 };
    let reference = |x: &[Host]| {
        vec![Host::from_fn(shapes[0], |at| {
            let near = (at[3].saturating_sub(1)..5.min(at[3] + 2))
                .map(|channel| x[0][[at[0], at[1], at[2], channel]].powi(2));
            x[0][at] / (0.5 + 0.75 * near.sum::<f64>()).powf(0.75)
        })]
    };
    bench.check::<T>(
        "local response norm",
        &shapes[..1],
        1,
        &reference,
        &|stream, Layer { x, y, dy, dx }| {
            stream
                .local_response_norm(&norm, &x[0], &y[0])?
                .local_response_norm_backward(&norm, &x[0], &dy[0], &dx[0])
        },
    );
}

#[test]
fn normalizations_and_their_gradients() {
    in_each_type!(normalizations);
}

#[test]
fn batch_norm_moves_its_running_averages() {
    let stream = cpu();
    let x = array(&stream, &[1f32, 3.0, 8.0]);
    let parts = [1f32, 0.0, 0.0, 0.0, 2.0, 1.0].map(|value| array(&stream, &[value]));
    let [scale, offset, mean, variance, running, spread] = parts.each_ref().map(Tensor::from);
    let statistics = Statistics::Tracked { mean: running, variance: spread, rate: 0.25 };
    let images = Tensor::new(&x, &[3, 1]);
    stream
        .batch_norm(
            &BatchNorm { scale, offset, mean, variance, epsilon: 0.0, statistics },
            &images,
            &images,
        )
        .unwrap();
    let got = parts[2..].iter().map(|part| f64::from(part.to_vec().unwrap()[0])).collect_vec();
    assert_close("statistics", &got, &[4.0, 26.0 / 3.0, 2.5, 4.0], 1e-6);
}

#[test]
fn batch_norm_measures_a_narrow_spread_far_from_zero() {
    let stream = cpu();
    let values = (0..1024).map(|at| 4096.0 + f32::from(u8::from(at < 64))).collect_vec();
    let x = array(&stream, &values);
    let parts = [1f32; 4].map(|value| array(&stream, &[value]));
    let [scale, offset, mean, variance] = parts.each_ref().map(Tensor::from);
    let (statistics, images) = (Statistics::Measured, Tensor::new(&x, &[1024, 1]));
    let norm = BatchNorm { scale, offset, mean, variance, epsilon: 0.0, statistics };
    stream.batch_norm(&norm, &images, &images).unwrap();
    assert_eq!(parts[2].to_vec().unwrap(), [4096.0625]);
    assert_eq!(parts[3].to_vec().unwrap(), [15.0 / 256.0]);
}

#[test]
fn activations_and_their_gradients() {
    let erf = |x: f64| {
        (0..30)
            .map(|n| {
                x.powi(2 * n + 1)
                    / f64::from(2 * n + 1)
                    / (1..=n).map(|k| -f64::from(k)).product::<f64>()
            })
            .sum::<f64>()
            * std::f64::consts::FRAC_2_SQRT_PI
    };
    let all: [(Activation, &dyn Fn(f64) -> f64); 9] = [
        (Activation::Relu, &|x| x.max(0.0)),
        (Activation::ClippedRelu(0.5), &|x| x.clamp(0.0, 0.5)),
        (Activation::LeakyRelu(0.1), &|x| x.max(0.1 * x)),
        (Activation::Elu(2.0), &|x| if x > 0.0 { x } else { 2.0 * x.exp_m1() }),
        (Activation::BandPass(0.25), &|x| x.clamp(-0.25, 0.25)),
        (Activation::Sigmoid, &|x| 1.0 / (1.0 + (-x).exp())),
        (Activation::Tanh, &f64::tanh),
        (Activation::Gelu, &|x| x * (1.0 + erf(x / 2f64.sqrt())) / 2.0),
        (Activation::Silu, &|x| x / (1.0 + (-x).exp())),
    ];
    let reference = |x: &[Host]| {
        let softmax = Host::from_fn(&[2, 5], |at| {
            x[9][at].exp() / (0..5).map(|column| x[9][[at[0], column]].exp()).sum::<f64>()
        });
        izip!(x, &all).map(|(x, (_, of))| x.map(of)).chain([softmax]).collect()
    };
    for stream in streams() {
        Bench { stream, channels_first: false }.check::<f32>(
            "activations",
            &[&[2, 5][..]; 10],
            10,
            &reference,
            &|stream, Layer { x, y, dy, dx }| {
                for (at, &(activation, _)) in all.iter().enumerate() {
                    stream
                        .activate(activation, &x[at], &y[at])?
                        .activate_backward(activation, &x[at], &dy[at], &dx[at])?;
                }
                stream.softmax(&x[9], &y[9])?.softmax_backward(&y[9], &dy[9], &dx[9])
            },
        );
    }
}

#[test]
fn elements_move_to_the_right_places() {
    let reference = |x: &[Host]| {
        let (a, b) = (&x[0], &x[1]);
        vec![
            Host::from_fn(&[2, 2, 4, 5], |at| {
                if at[3] < 4 { a[at] } else { b[[at[0], at[1], at[2], 0]] }
            }),
            Host::from_fn(&[2, 1, 2, 16], |at| {
                a[[at[0], at[3] / 8, 2 * at[2] + at[3] / 4 % 2, at[3] % 4]]
            }),
            Host::from_fn(&[2, 4, 8, 1], |at| {
                a[[at[0], at[1] / 2, at[2] / 2, at[1] % 2 * 2 + at[2] % 2]]
            }),
            Host::from_fn(&[2, 3, 6, 1], |at| {
                if at[1] >= 1 && at[2] < 4 { b[[at[0], at[1] - 1, at[2], 0]] } else { 0.0 }
            }),
            Host::from_fn(&[2, 2, 4, 3], |at| b[[at[0], at[1], at[2], 0]]),
            Host::from_fn(&[2, 1, 2, 4], |at| a[[at[0], 1, at[2] + 1, at[3]]]),
            Host { shape: vec![4, 8, 2], data: a.data.clone() },
            Host::from_fn(&a.shape, |at| a[at] + x[2][&at[3..]]),
            a.map(|value| -6.0 * value * value),
        ]
    };
    for stream in streams() {
        Bench { stream, channels_first: true }.check::<f32>(
            "movement",
            &[&[2, 2, 4, 4], &[2, 2, 4, 1], &[4]],
            0,
            &reference,
            &|stream, Layer { x, y, .. }| {
                stream
                    .concatenate(3, &[&x[0], &x[1]], &y[0])?
                    .space_to_depth(2, &x[0], &y[1])?
                    .depth_to_space(2, &x[0], &y[2])?
                    .pad(&[[1, 0], [0, 2]], &x[1], &y[3])?
                    .broadcast(&x[1], &y[4])?
                    .copy_tensor(&x[0].clone().slice(1, 1..2).slice(2, 1..3), &y[5])?
                    .reshape(&x[0], &y[6])?
                    .bias_add(&x[0], &x[2], &y[7])?
                    .elementwise(Combine::Multiply, &[(2.0, &x[0]), (-3.0, &x[0])], &y[8])
            },
        );
    }
}

#[test]
fn a_wrong_layer_is_refused_by_the_name_of_its_argument() {
    let stream = cpu();
    let memory: Array<f32> = array(&stream, &[1.0; 64]);
    let of = |shape: &[usize]| Tensor::new(&memory, shape);
    let convolve = |options, x: &[usize], filter: &[usize], y: &[usize]| {
        stream.convolve(&options, &of(x), &of(filter), &Epilogue::default(), &of(y))
    };
    let plain = Convolution::default();
    assert_refused(
        convolve(plain, &[1, 4, 2], &[2, 2, 3], &[1, 4, 3]),
        "y has the shape [1, 4, 3], and needs [1, 3, 3]",
    );
    assert_refused(convolve(plain, &[1, 4, 2], &[2, 3, 3], &[1, 3, 3]), "x has 2 channels");
    assert_refused(convolve(plain, &[1, 4, 2], &[5, 2, 3], &[1, 0, 3]), "does not fit");
    assert_refused(
        convolve(plain, &[1, 40, 2], &[40, 2, 1], &[1, 1, 1]),
        "x reaches elements 0 to 79",
    );
    assert_refused(convolve(plain, &[4], &[], &[4]), "x has 1 axes");
    assert_refused(
        convolve(Convolution::new(0, 0), &[1, 4, 2], &[2, 2, 3], &[1, 3, 3]),
        "stride is 0",
    );
    assert_refused(
        convolve(Convolution::new(1, usize::MAX), &[1, 4, 2], &[2, 2, 3], &[1, 3, 3]),
        "padding",
    );
    assert_refused(
        stream.fully_connected(
            &of(&[2, 3]),
            &of(&[3, 4]),
            &Epilogue::new(&memory, Activation::Relu),
            &of(&[2, 4]),
        ),
        "bias has the shape",
    );
    assert_refused(
        stream.activate(Activation::Tanh, &of(&[4]), &Tensor::strided(&memory, &[(4, 0)])),
        "y is written",
    );
    assert_refused(
        stream.activate(Activation::Tanh, &of(&[usize::MAX; 2]), &of(&[usize::MAX; 2])),
        "x has over 2^40",
    );
    assert_refused(stream.space_to_depth(0, &of(&[1, 2, 1]), &of(&[1, 2, 1])), "blocks of 0");
    assert_eq!(memory.to_vec().unwrap(), [1.0; 64]);
}
