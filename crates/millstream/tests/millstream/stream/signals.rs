//! Fourier transforms and random fills.

use std::f64::consts::TAU;

use itertools::Itertools;
use millstream::fft::Direction;
use millstream::random::Generator;
use millstream::{Array, Complex, Complex32, Complex64, DeviceKind, Element, Real, Stream, Tensor};

use super::{Host, Tested, array, assert_close, assert_refused, cpu, positions, streams};

/// The definition, over all axes but the first, for the frequencies in `kept`.
fn transformed(real: &Host, imaginary: &Host, kept: &[usize]) -> Vec<f64> {
    let (shape, points) = (&real.shape, positions(&real.shape[1..]).collect_vec());
    let sums = positions(kept).map(|at| -> Complex64 {
        points
            .iter()
            .map(|point| {
                let turns: f64 = (1..shape.len())
                    .map(|axis| (at[axis] * point[axis - 1]) as f64 / shape[axis] as f64)
                    .sum();
                let place = [&at[..1], point].concat();
                Complex64::new(real[&place], imaginary[&place]) * Complex64::cis(-TAU * turns)
            })
            .sum()
    });
    sums.flat_map(|sum| [sum.re, sum.im]).collect()
}

fn check_transforms<T: Real + Tested>(stream: &Stream, shape: &[usize])
where
    Complex<T>: Element,
{
    let (what, axes) =
        (format!("{shape:?} in {} on {}", T::DTYPE, stream.device().info().name), shape.len() - 1);
    let parts = |array: &Array<Complex<T>>| {
        array.to_vec().unwrap().into_iter().flat_map(|z| [z.re, z.im]).map(T::TO).collect_vec()
    };
    let (real, imaginary) = (Host::random(shape, 1), Host::random(shape, 2));
    let signal = array(
        stream,
        &real
            .data
            .iter()
            .zip(&imaginary.data)
            .map(|(&re, &im)| Complex::new(T::OF(re), T::OF(im)))
            .collect_vec(),
    );
    let (view, original) = (Tensor::new(&signal, shape), parts(&signal));
    stream.fft(Direction::Forward, axes, &view, &view).unwrap();
    assert_close(&what, &parts(&signal), &transformed(&real, &imaginary, shape), T::TOLERANCE);
    stream.fft(Direction::Inverse, axes, &view, &view).unwrap();
    assert_close(&what, &parts(&signal), &original, T::TOLERANCE);

    let half = [&shape[..axes], &[shape[axes] / 2 + 1]].concat();
    let samples = array(stream, &real.data.iter().copied().map(T::OF).collect_vec());
    let spectrum = Array::zeros(stream.device(), half.iter().product()).unwrap();
    let (times, frequencies) = (Tensor::new(&samples, shape), Tensor::new(&spectrum, &half));
    stream
        .real_fft(axes, &times, &frequencies)
        .unwrap()
        .clear(&samples)
        .unwrap()
        .inverse_real_fft(axes, &frequencies, &times)
        .unwrap();
    assert_close(
        &what,
        &parts(&spectrum),
        &transformed(&real, &real.map(|_| 0.0), &half),
        T::TOLERANCE,
    );
    assert_close(
        &what,
        &samples.to_vec().unwrap().into_iter().map(T::TO).collect_vec(),
        &real.data,
        T::TOLERANCE,
    );
}

#[test]
fn transforms_match_their_definition() {
    for stream in streams() {
        check_transforms::<f32>(&stream, &[2, 5, 6]);
        if stream.device().info().kind != DeviceKind::Wgpu {
            check_transforms::<f32>(&stream, &[2, 131]);
            check_transforms::<f64>(&stream, &[1, 3, 4, 7]);
            check_transforms::<f64>(&stream, &[3, 257]);
        }
    }
    let (stream, x) = (cpu(), array(&cpu(), &[Complex32::ONE; 8]));
    assert_refused(
        stream.fft(Direction::Forward, 2, &Tensor::from(&x), &Tensor::from(&x)),
        "axes is 2",
    );
    assert_refused(
        stream.real_fft(1, &Tensor::from(&array(&stream, &[0f32; 8])), &Tensor::from(&x)),
        "to has the shape [8], and needs [5]",
    );
}

/// The known answers that Random123 publishes for Philox 4x32-10.
#[test]
fn random_bits_match_the_published_vectors() {
    let vectors = [
        (0, 0, [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]),
        (u64::MAX, u128::MAX, [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]),
        (
            0x299f31d0_a4093822,
            0x03707344_13198a2e_85a308d3_243f6a88,
            [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1u32],
        ),
    ];
    for stream in streams() {
        let bits = array(&stream, &[0u32; 4]);
        for (key, counter, wanted) in vectors {
            // The second fill shows that the counter moves on, and carries.
            let generator = Generator::at(stream.device(), key, counter.wrapping_sub(1)).unwrap();
            (0..2).for_each(|_| _ = stream.random_bits(&generator, &Tensor::from(&bits)).unwrap());
            assert_eq!(bits.to_vec().unwrap(), wanted);
        }
    }
}

/// The Kolmogorov-Smirnov test against the uniform distribution, at a level of 0.001.
fn assert_uniform(samples: impl Iterator<Item = f64>) {
    let sorted = samples.sorted_by(f64::total_cmp).collect_vec();
    let count = sorted.len() as f64;
    let distance = (0..)
        .zip(&sorted)
        .map(|(rank, sample)| (sample - (f64::from(rank) + 0.5) / count).abs())
        .fold(0.0, f64::max);
    assert!(
        distance * count.sqrt() < 1.95 && sorted[0] >= 0.0 && sorted[sorted.len() - 1] < 1.0,
        "{distance}"
    );
}

#[test]
fn fills_have_their_distributions_and_are_the_same_on_each_device() {
    const COUNT: usize = 40_001;
    let fills = streams().map(|stream| {
        let generator = Generator::new(stream.device(), 7).unwrap();
        let (uniform, normal) =
            (array(&stream, &[Complex32::ZERO; COUNT]), array(&stream, &[0f32; COUNT]));
        stream
            .uniform(&generator, &Tensor::from(&uniform))
            .unwrap()
            .gaussian(&generator, 3.0, 2.0, &Tensor::from(&normal))
            .unwrap();
        (
            uniform.to_vec().unwrap(),
            normal.to_vec().unwrap().into_iter().map(|x| (f64::from(x) - 3.0) / 2.0).collect_vec(),
        )
    });
    let fills = fills.collect_vec();
    let (uniform, normal) = &fills[0];
    assert_uniform(uniform.iter().flat_map(|z| [z.re.into(), z.im.into()]));
    assert_uniform(uniform.iter().map(|z| f64::from(z.re.max(z.im)).powi(2)));
    // Neighbours from different blocks must be independent too.
    for skipped in 0..2 {
        assert_uniform(
            normal[skipped..].iter().tuples().map(|(x, y)| -(-(x * x + y * y) / 2.0).exp_m1()),
        );
        assert_uniform(
            normal[skipped..].iter().tuples().map(|(x, y)| (x.atan2(*y) / TAU).rem_euclid(1.0)),
        );
    }
    for other in &fills[1..] {
        assert!(other.0 == *uniform);
        assert_close("gaussian", &other.1, normal, 1e-5);
    }
    let (stream, wide) = (cpu(), array(&cpu(), &vec![0f64; COUNT]));
    stream.uniform(&Generator::new(stream.device(), 8).unwrap(), &Tensor::from(&wide)).unwrap();
    assert_uniform(wide.to_vec().unwrap().into_iter());
}
