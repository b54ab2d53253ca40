//! The stream API, against references that are written here and share nothing with the compiler.

mod blas;
mod dnn;
mod kernels;
mod order;
mod recurrent;
mod routines;
mod signals;

use std::ops::Index;

use itertools::Itertools;
use millstream::{Array, Error, Float, Result, Stream, Tensor, bf16, f16};

/// A stream on the CPU and on each GPU.
fn streams() -> impl Iterator<Item = Stream> {
    let devices = crate::DEVICES.iter().filter(|device| device.settings().libraries);
    devices.map(|device| Stream::new(device).unwrap())
}

fn cpu() -> Stream {
    streams().next().unwrap()
}

fn array<T: millstream::Element>(stream: &Stream, elements: &[T]) -> Array<T> {
    Array::from_slice(stream.device(), elements).unwrap()
}

/// Recorded calls are never padded.
fn exactly(stream: &Stream, calls: impl FnOnce(&Stream) -> Result<&Stream>) {
    stream.submit(&stream.record_commands(calls).unwrap(), None).unwrap();
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, words: &str) {
    match outcome.err() {
        Some(Error::Invalid(message)) => assert!(message.contains(words), "{message}"),
        other => panic!("{other:?} is not a refusal that says {words:?}"),
    }
}

#[track_caller]
fn assert_close(what: &str, got: &[f64], wanted: &[f64], tolerance: f64) {
    assert_eq!(got.len(), wanted.len(), "{what}");
    let scale = wanted.iter().fold(1.0, |scale: f64, value| scale.max(value.abs()));
    for (at, (got, wanted)) in got.iter().zip(wanted).enumerate() {
        assert!(
            (got - wanted).abs() <= tolerance * scale,
            "{what}: element {at} is {got}, not {wanted}"
        );
    }
}

trait Tested: Float {
    const TOLERANCE: f64;
    const OF: fn(f64) -> Self;
    const TO: fn(Self) -> f64;
}

macro_rules! tested {
    ($($type:ty: $tolerance:expr, $of:expr;)*) => {$(
        impl Tested for $type {
            const TOLERANCE: f64 = $tolerance;
            const OF: fn(f64) -> Self = $of;
            const TO: fn(Self) -> f64 = f64::from;
        }
    )*};
}

tested! {
    f16: 3e-3, f16::from_f64;
    bf16: 2e-2, bf16::from_f64;
    f32: 1e-5, |value| value as f32;
    f64: 1e-8, |value| value;
}

/// A row-major tensor on the host.
#[derive(Clone, Debug)]
struct Host {
    shape: Vec<usize>,
    data: Vec<f64>,
}

fn positions(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> + use<> {
    shape.iter().map(|&size| 0..size).collect_vec().into_iter().multi_cartesian_product()
}

impl Host {
    fn from_fn(shape: &[usize], mut element: impl FnMut(&[usize]) -> f64) -> Self {
        Self { shape: shape.into(), data: positions(shape).map(|at| element(&at)).collect() }
    }

    /// Odd multiples of 1/128, which every float type holds. Any 128 in a row are distinct.
    fn random(shape: &[usize], seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut values = (-127..=127).step_by(2).map(|odd| f64::from(odd) / 128.0).collect_vec();
        random.shuffle(&mut values);
        Self {
            shape: shape.into(),
            data: values.into_iter().cycle().take(shape.iter().product()).collect(),
        }
    }

    fn map(&self, of: impl Fn(f64) -> f64) -> Self {
        Self { shape: self.shape.clone(), data: self.data.iter().copied().map(of).collect() }
    }
}

impl<P: AsRef<[usize]>> Index<P> for Host {
    type Output = f64;

    fn index(&self, at: P) -> &f64 {
        &self.data[at.as_ref().iter().zip(&self.shape).fold(0, |flat, (at, size)| flat * size + at)]
    }
}

/// A tensor on a device, stored with its channels last or first.
struct Stored<T> {
    array: Array<T>,
    shape: Vec<usize>,
    /// The tensor's axis for each stored one.
    order: Vec<usize>,
}

impl<T: Tested> Stored<T> {
    fn new(stream: &Stream, host: &Host, channels_first: bool) -> Self {
        let mut order = (0..host.shape.len()).collect_vec();
        if channels_first {
            order[1..].rotate_right(usize::from(host.shape.len() > 1));
        }
        let shape = order.iter().map(|&axis| host.shape[axis]).collect_vec();
        let logical =
            |at: Vec<usize>| order.iter().zip(at).sorted().map(|(_, at)| at).collect_vec();
        let elements = positions(&shape).map(|at| T::OF(host[logical(at)])).collect_vec();
        Self { array: array(stream, &elements), shape, order }
    }

    fn view(&self) -> Tensor<'_, T> {
        if self.order.is_sorted() {
            Tensor::new(&self.array, &self.shape)
        } else {
            Tensor::channels_first(&self.array, &self.shape)
        }
    }

    fn read(&self) -> Vec<f64> {
        let stored = Host {
            shape: self.shape.clone(),
            data: self.array.to_vec().unwrap().into_iter().map(T::TO).collect(),
        };
        Host::from_fn(&self.view().shape(), |at| {
            stored[self.order.iter().map(|&axis| at[axis]).collect_vec()]
        })
        .data
    }
}

/// A layer's tensors: its inputs, its outputs, and the gradients of both.
struct Layer<'a, T> {
    x: Vec<Tensor<'a, T>>,
    y: Vec<Tensor<'a, T>>,
    dy: Vec<Tensor<'a, T>>,
    dx: Vec<Tensor<'a, T>>,
}

/// Where a layer is tested.
struct Bench {
    stream: Stream,
    channels_first: bool,
}

impl Bench {
    /// Checks the outputs against `reference`, and the gradients of the first `differentiated` inputs
    /// against its central differences.
    fn check<T: Tested>(
        &self,
        name: &str,
        shapes: &[&[usize]],
        differentiated: usize,
        reference: &dyn Fn(&[Host]) -> Vec<Host>,
        calls: &dyn for<'s> Fn(&'s Stream, &Layer<T>) -> Result<&'s Stream>,
    ) {
        let inputs =
            shapes.iter().zip(1..).map(|(shape, seed)| Host::random(shape, seed)).collect_vec();
        let outputs = reference(&inputs);
        let seeds =
            outputs.iter().zip(100..).map(|(y, seed)| Host::random(&y.shape, seed)).collect_vec();
        let gradients = central_differences(&inputs, differentiated, &seeds, reference);
        let unset = |all: &[Host]| all.iter().map(|host| host.map(|_| f64::NAN)).collect_vec();
        let stored = [&inputs, &unset(&outputs), &seeds, &unset(&gradients)].map(|all| {
            all.iter()
                .map(|host| Stored::<T>::new(&self.stream, host, self.channels_first))
                .collect_vec()
        });
        let [x, y, dy, dx] = stored.each_ref().map(|all| all.iter().map(Stored::view).collect());
        let name = format!("{name} in {} on {}", T::DTYPE, self.stream.device().info().name);
        calls(&self.stream, &Layer { x, y, dy, dx })
            .and_then(Stream::synchronize)
            .unwrap_or_else(|error| panic!("{name}: {error}"));
        for (what, got, wanted) in
            [("output", &stored[1], outputs), ("gradient", &stored[3], gradients)]
        {
            for (position, (got, wanted)) in got.iter().zip(wanted).enumerate() {
                assert_close(
                    &format!("{what} {position} of {name}"),
                    &got.read(),
                    &wanted.data,
                    T::TOLERANCE,
                );
            }
        }
    }
}

fn central_differences(
    inputs: &[Host],
    count: usize,
    seeds: &[Host],
    layer: &dyn Fn(&[Host]) -> Vec<Host>,
) -> Vec<Host> {
    const STEP: f64 = 1e-6;
    let loss = |input: usize, at: usize, step: f64| -> f64 {
        let mut moved = inputs.to_vec();
        moved[input].data[at] += step;
        layer(&moved)
            .iter()
            .zip(seeds)
            .flat_map(|(y, dy)| y.data.iter().zip(&dy.data))
            .map(|(y, dy)| y * dy)
            .sum()
    };
    let gradient = |(input, host): (usize, &Host)| {
        let slopes = (0..host.data.len())
            .map(|at| (loss(input, at, STEP) - loss(input, at, -STEP)) / (2.0 * STEP));
        Host { shape: host.shape.clone(), data: slopes.collect() }
    };
    inputs[..count].iter().enumerate().map(gradient).collect()
}

/// Runs `test::<T>(&Bench)` in each float type on the CPU and on NVIDIA GPUs, with both layouts
/// among them. Software Vulkan compiles slowly, so wgpu gets two types.
macro_rules! in_each_type {
    ($test:ident) => {
        for stream in super::streams() {
            let bench = |channels_first| super::Bench { stream: stream.clone(), channels_first };
            $test::<f32>(&bench(true));
            $test::<millstream::f16>(&bench(false));
            if stream.device().info().kind != millstream::DeviceKind::Wgpu {
                $test::<f64>(&bench(false));
                $test::<millstream::bf16>(&bench(true));
            }
        }
    };
}
use in_each_type;
