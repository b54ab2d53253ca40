//! Each prepared operator against plain loops, through its types and through the catalogue alone.

use std::collections::HashMap;

use itertools::{Itertools, iproduct};
use millstream::dnn::{self, Activation, PoolingKind};
use millstream::gdeflate::{self, Request};
use millstream::graph::DType::{F16, F32, I8};
use millstream::operators::*;
use millstream::{Array, Device, Scratch, Stream, f16};
use serde_json::{Value, json};

use crate::DEVICES;

/// Gives the array with a name, if it belongs to the stage.
type Named<'a, 'b> = &'b dyn Fn(&str) -> Resource<'a>;

/// Lays values out by what `millstream ops --json` prints. What is left out is zero.
fn encode(ty: &Value, value: &Value, block: &mut [u8]) {
    let word = match ty["kind"].as_str().unwrap_or("record") {
        _ if value.is_null() => return,
        "record" => {
            for field in ty.get("fields").unwrap_or(&ty["parameters"]).as_array().unwrap() {
                let at = field["offset"].as_u64().unwrap() as usize;
                encode(&field["type"], &value[field["name"].as_str().unwrap()], &mut block[at..]);
            }
            return;
        }
        "list" => {
            let stride = 8 * ty["of"]["count"].as_u64().unwrap_or(1) as usize;
            let elements = value.as_array().unwrap().iter().zip(block.chunks_mut(stride));
            return elements.for_each(|(element, own)| encode(&ty["of"], element, own));
        }
        "optional" => return encode(&ty["of"], value, block),
        "choice" => {
            ty["choices"].as_array().unwrap().iter().position(|it| it == value).unwrap() as i64
        }
        "float" => value.as_f64().unwrap().to_bits() as i64,
        "flag" => value.as_bool().unwrap().into(),
        _ => value.as_i64().unwrap(),
    };
    block[..8].copy_from_slice(&word.to_le_bytes());
}

fn block(layout: &Block, values: &Value) -> Vec<u8> {
    let mut bytes = vec![0; layout.bytes];
    encode(&serde_json::to_value(layout).unwrap(), values, &mut bytes);
    bytes
}

fn described(it: Layout) -> Value {
    json!({
        "dtype": it.dtype.to_string(), "rank": it.rank, "sizes": it.sizes, "strides": it.strides,
        "offset": it.offset, "array_len": it.array_len, "is_fixed": it.is_fixed,
    })
}

fn create(device: &Device, name: &str, values: &Value) -> millstream::Result<AnyPrepared> {
    let description = catalogue().iter().find(|it| it.name == name).unwrap();
    description.create(device, &block(&description.creation, values))
}

/// Runs a stage through the catalogue.
fn with_block<'a>(
    layout: &Block,
    named: Named<'a, '_>,
    run: impl FnOnce(&[u8], &[Resource<'a>]) -> millstream::Result<()>,
) {
    let numbers =
        layout.parameters.iter().zip(1..).map(|(it, number)| (it.name.into(), json!(number)));
    let resources = layout.parameters.iter().map(|it| named(it.name)).collect_vec();
    run(&block(layout, &Value::Object(numbers.collect())), &resources).unwrap();
}

fn place(layout: &Layout, index: &[usize]) -> usize {
    let steps = index.iter().zip(layout.strides).map(|(&at, stride)| at as isize * stride);
    (layout.offset as isize + steps.sum::<isize>()) as usize
}

fn indices(layout: &Layout) -> impl Iterator<Item = Vec<usize>> {
    layout.sizes[..layout.rank].iter().map(|&size| 0..size).multi_cartesian_product()
}

fn contents(layout: &Layout, seed: u64) -> Vec<f32> {
    let len = indices(layout).map(|index| place(layout, &index) + 1).max().unwrap();
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len.max(layout.array_len)).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

/// Checks an operator on `f32` tensors, of which the output is the last. `expected` gives one of its
/// elements, from a function that reads the inputs.
fn check<O: Operator>(
    operator: &O,
    mut fields: Value,
    tensors: &[(&str, Layout)],
    stages: (
        impl for<'a> Fn(Named<'a, '_>, &'a ()) -> O::Initialization<'a>,
        impl for<'a> Fn(Named<'a, '_>, &'a ()) -> O::Execution<'a>,
    ),
    expected: impl Fn(&dyn Fn(usize, &[usize]) -> f64, &[usize]) -> f64,
) {
    let data = tensors.iter().zip(0..).map(|(it, seed)| contents(&it.1, seed)).collect_vec();
    let (output, mut wanted) = (&tensors[tensors.len() - 1].1, data[data.len() - 1].clone());
    let read =
        |tensor: usize, index: &[usize]| data[tensor][place(&tensors[tensor].1, index)].into();
    indices(output)
        .for_each(|index| wanted[place(output, &index)] = expected(&read, &index) as f32);
    tensors.iter().for_each(|&(name, layout)| fields[name] = described(layout));

    for (device, is_typed) in iproduct!(&DEVICES[1..], [true, false]) {
        let (stream, name) = (Stream::new(device).unwrap(), O::description().name);
        let array = |(it, data): (&(_, Layout), &Vec<f32>)| {
            (it.0, (it.1.is_fixed, Array::from_slice(device, data).unwrap()))
        };
        let arrays: HashMap<&str, _> = tensors.iter().zip(&data).map(array).collect();
        let (mut typed, mut any) =
            (Prepared::new(device, operator).unwrap(), create(device, name, &fields).unwrap());
        let persistent = Array::<u8>::zeros(device, any.persistent_bytes()).unwrap();
        let temporary = Scratch::new(device, any.temporary_bytes()).unwrap();
        let named = |is_early: bool, name: &str| match name {
            "persistent" if !is_typed => (&persistent).into(),
            "temporary" if !is_typed => (&temporary).into(),
            _ => arrays
                .get(name)
                .filter(|it| it.0 == is_early)
                .map_or_else(Resource::default, |it| (&it.1).into()),
        };
        let (early, late) = (&|name: &str| named(true, name), &|name: &str| named(false, name));

        match is_typed {
            true => typed.initialize(&stream, &stages.0(early, &())).unwrap(),
            false => with_block(&any.description().initialization, early, |block, all| {
                any.initialize(&stream, block, all)
            }),
        }
        for (_, array) in arrays.values().filter(|it| it.0) {
            array.write(&vec![f32::NAN; array.len()]).unwrap();
        }
        match is_typed {
            true => typed.execute(&stream, &stages.1(late, &())).unwrap(),
            false => with_block(&any.description().execution, late, |block, all| {
                any.execute(&stream, block, all)
            }),
        }
        for (at, (got, wanted)) in
            arrays["output"].1.to_vec().unwrap().iter().zip_eq(&wanted).enumerate()
        {
            let is_close = (got - wanted).abs() < 3e-4 * wanted.abs().max(1.0);
            assert!(
                is_close,
                "{name} on {}, typed {is_typed}: {got} for {wanted} at {at}",
                device.info().name
            );
        }
    }
}

/// Fills a stage's struct by its fields' names.
macro_rules! stage {
    ($name:ident $($field:ident)*) => {
        |named, _| $name { $($field: named(stringify!($field)),)* persistent: named("persistent"), temporary: named("temporary") }
    };
}

fn f32s(shape: &[usize]) -> Layout {
    Layout::new(F32, shape)
}

/// Where a tap of a window is, unless it is in the padding.
fn tap(at: usize, step: usize, padding: usize, size: usize) -> Option<usize> {
    (at + step).checked_sub(padding).filter(|&place| place < size)
}

#[test]
fn convolution() {
    let nchw = |shape: &[usize]| f32s(shape).permute(&[0, 2, 3, 1]);
    for (input, filter, output, stride, groups) in [
        (f32s(&[1, 12, 12, 32]), f32s(&[3, 3, 32, 32]).fixed(), f32s(&[1, 12, 12, 32]), 1, 1),
        (
            nchw(&[2, 6, 7, 9]),
            f32s(&[10, 3, 3, 3]).permute(&[2, 3, 1, 0]).fixed(),
            nchw(&[2, 10, 4, 5]),
            2,
            2,
        ),
        (f32s(&[1, 5, 5, 3]), f32s(&[3, 3, 3, 4]), f32s(&[1, 5, 5, 4]), 1, 1),
    ] {
        let (depth, outputs) = (filter.sizes[2], filter.sizes[3]);
        let (bias, window) = (
            f32s(&[outputs]).fixed(),
            dnn::Convolution { groups, ..dnn::Convolution::new(stride, 1) },
        );
        check(
            &Convolution {
                bias: Some(bias),
                activation: Activation::LeakyRelu(0.25),
                ..Convolution::new(input, filter, output, window)
            },
            json!({
                "stride": window.stride, "padding": window.padding, "dilation": window.dilation,
                "groups": groups, "activation": {"kind": "leaky_relu", "parameter": 0.25},
            }),
            &[("input", input), ("filter", filter), ("bias", bias), ("output", output)],
            (
                stage!(ConvolutionInitialization filter bias),
                stage!(ConvolutionExecution input filter bias output),
            ),
            |read, at| {
                let terms = iproduct!(0..3, 0..3, 0..depth).filter_map(|(i, j, c)| {
                    let y = tap(at[1] * stride, i, 1, input.sizes[1])?;
                    let x = tap(at[2] * stride, j, 1, input.sizes[2])?;
                    let channel = at[3] / (outputs / groups) * depth + c;
                    Some(read(0, &[at[0], y, x, channel]) * read(1, &[i, j, c, at[3]]))
                });
                let sum = terms.sum::<f64>() + read(2, &at[3..]);
                sum.max(sum * 0.25)
            },
        );
    }
}

#[test]
fn gemm() {
    let inset =
        Layout { offset: 3, array_len: 90, ..Layout::strided(F32, &[(2, 40), (3, 9), (5, 1)]) };
    for (a, b, c, output) in [
        (
            f32s(&[1, 1, 70]),
            f32s(&[50, 70]).permute(&[1, 0]).fixed(),
            f32s(&[50]).fixed(),
            f32s(&[1, 1, 50]),
        ),
        (f32s(&[1, 1, 900]), f32s(&[900, 75]).fixed(), f32s(&[75]), f32s(&[1, 1, 75])),
        (
            f32s(&[1, 1, 70]),
            f32s(&[99, 70]).permute(&[1, 0]).fixed(),
            f32s(&[99]),
            f32s(&[1, 1, 99]),
        ),
        (f32s(&[1, 40, 96]), f32s(&[96, 130]).fixed(), f32s(&[130]), f32s(&[1, 40, 130])),
        (f32s(&[2, 3, 4]).fixed(), f32s(&[2, 4, 5]), f32s(&[5]), inset),
        (f32s(&[2, 3, 4]).fixed(), f32s(&[2, 4, 5]).fixed(), f32s(&[5]).fixed(), f32s(&[2, 3, 5])),
    ] {
        check(
            &Gemm { c: Some(c), alpha: 0.5, beta: -2.0, ..Gemm::new(a, b, output) },
            json!({"alpha": 0.5, "beta": -2.0}),
            &[("a", a), ("b", b), ("c", c), ("output", output)],
            (stage!(GemmInitialization a b c), stage!(GemmExecution a b c output)),
            |read, at| {
                let term =
                    |k| read(0, &[at[0], at[1], k]) * read(1, &[at[0], k, at[2]][3 - b.rank..]);
                0.5 * (0..a.sizes[2]).map(term).sum::<f64>() - 2.0 * read(2, &at[2..])
            },
        );
    }
}

#[test]
fn mean_variance_normalization() {
    let (input, scale, bias) = (f32s(&[3, 4, 21]), f32s(&[4, 1]).fixed(), f32s(&[21]));
    for normalize_variance in [true, false] {
        let (axes, epsilon, activation) =
            ([true, false, true, false, false], 0.01, Activation::Identity);
        check(
            &MeanVarianceNormalization {
                input,
                scale: Some(scale),
                bias: Some(bias),
                output: input,
                axes,
                normalize_variance,
                epsilon,
                activation,
            },
            json!({"axes": axes, "normalize_variance": normalize_variance, "epsilon": epsilon}),
            &[("input", input), ("scale", scale), ("bias", bias), ("output", input)],
            (
                stage!(MeanVarianceNormalizationInitialization scale bias),
                stage!(MeanVarianceNormalizationExecution input scale bias output),
            ),
            |read, at| {
                let group = || iproduct!(0..3, 0..21).map(|(i, k)| read(0, &[i, at[1], k]));
                let mean = group().sum::<f64>() / 63.0;
                let variance = group().map(|x| (x - mean).powi(2)).sum::<f64>() / 63.0;
                let deviation = if normalize_variance { (variance + epsilon).sqrt() } else { 1.0 };
                (read(0, at) - mean) / deviation * read(1, &[at[1], 0]) + read(2, &at[2..])
            },
        );
    }
}

#[test]
fn pooling() {
    let (input, output) = (f32s(&[2, 7, 6, 5]), f32s(&[2, 4, 3, 5]));
    let (size, stride, padding) = ([3; 3], [2; 3], [[1; 2]; 3]);
    for (name, kind) in
        [("max", PoolingKind::Max), ("average", PoolingKind::Average), ("lp", PoolingKind::Norm(3))]
    {
        check(
            &Pooling { input, output, kind, size, stride, padding },
            json!({"kind": {"kind": name, "power": 3}, "size": size, "stride": stride, "padding": padding}),
            &[("input", input), ("output", output)],
            (stage!(PoolingInitialization), stage!(PoolingExecution input output)),
            |read, at| {
                let window = iproduct!(0..3, 0..3).filter_map(|(i, j)| {
                    Some(read(
                        0,
                        &[at[0], tap(2 * at[1], i, 1, 7)?, tap(2 * at[2], j, 1, 6)?, at[3]],
                    ))
                });
                match kind {
                    PoolingKind::Max => window.fold(f64::MIN, f64::max),
                    PoolingKind::Average => window.clone().sum::<f64>() / window.count() as f64,
                    _ => window.map(|x| x.abs().powi(3)).sum::<f64>().cbrt(),
                }
            },
        );
    }
}

#[test]
fn tensor_copy() {
    let input =
        Layout { offset: 40, ..Layout::strided(F32, &[(2, -30), (3, 0), (4, 1), (2, 2), (3, 7)]) };
    let spread = Layout::strided(F32, &[(2, 2), (3, 5), (4, 100), (2, 45), (3, 15)]);
    for output in [f32s(&[2, 3, 4, 2, 3]), spread] {
        check(
            &TensorCopy { input, output },
            json!({}),
            &[("input", input), ("output", output)],
            (stage!(TensorCopyInitialization), stage!(TensorCopyExecution input output)),
            |read, at| read(0, at),
        );
    }
    for device in &DEVICES[1..] {
        let (input, output) =
            (Layout::new(F16, &[2, 3]).permute(&[1, 0]), Layout::new(I8, &[3, 2]));
        let (mut copy, stream) = (
            Prepared::new(device, &TensorCopy { input, output }).unwrap(),
            Stream::new(device).unwrap(),
        );
        let from =
            Array::from_slice(device, &[1.5, -2.5, 300.0, 4.0, -999.0, 6.0].map(f16::from_f32))
                .unwrap();
        let to = Array::<i8>::zeros(device, 6).unwrap();
        copy.initialize(&stream, &Default::default()).unwrap();
        copy.execute(
            &stream,
            &TensorCopyExecution {
                input: (&from).into(),
                output: (&to).into(),
                ..Default::default()
            },
        )
        .unwrap();
        assert_eq!(to.to_vec().unwrap(), [1, 4, -2, -128, 127, 6]);
    }
}

#[test]
fn decompression() {
    let stream_bytes = gdeflate::file::compress_to_vec(&[9; 100], 6, 1).unwrap();
    let whole =
        Request { input_bytes: stream_bytes.len() as u32, output_bytes: 100, ..Request::default() };
    let words =
        gdeflate::control(&[Request { input_bytes: 20, output_offset: 100, ..whole }, whole]);
    for device in &DEVICES[1..] {
        let fields = json!({"input_bytes": stream_bytes.len(), "output_bytes": 200, "streams": 2});
        let (any, stream) =
            (create(device, "gdeflate", &fields).unwrap(), Stream::new(device).unwrap());
        let (input, control) = (
            Array::from_slice(device, &stream_bytes).unwrap(),
            Array::from_slice(device, &words).unwrap(),
        );
        let (output, status) =
            (Array::<u8>::zeros(device, 200).unwrap(), Array::<u32>::zeros(device, 2).unwrap());
        let scratch = Scratch::new(device, any.temporary_bytes()).unwrap();
        let all = [
            (&input).into(),
            (&control).into(),
            (&output).into(),
            (&status).into(),
            (&scratch).into(),
        ];
        let numbers = json!({"input": 1, "control": 2, "output": 3, "status": 4, "temporary": 5});
        any.execute(&stream, &block(&any.description().execution, &numbers), &all).unwrap();
        assert_eq!(status.to_vec().unwrap(), [gdeflate::Fault::Truncated as u32, 0]);
        assert_eq!(output.to_vec().unwrap(), [[9; 100], [0; 100]].concat());
    }
}

#[test]
fn execution_compiles_and_allocates_nothing() {
    for device in crate::open_devices() {
        let (image, filter) =
            (f32s(&[1, 16, 16, 32]), f32s(&[32, 32, 3, 3]).permute(&[2, 3, 1, 0]).fixed());
        let operator = Convolution::new(image, filter, image, dnn::Convolution::new(1, 1));
        let (mut prepared, stream) =
            (Prepared::new(&device, &operator).unwrap(), Stream::new(&device).unwrap());
        let [x, w, y] = [8192, 9216, 8192].map(|len| Array::<f32>::zeros(&device, len).unwrap());
        prepared
            .initialize(
                &stream,
                &ConvolutionInitialization { filter: (&w).into(), ..Default::default() },
            )
            .unwrap();
        let (before, given) = (
            device.stats(),
            ConvolutionExecution { input: (&x).into(), output: (&y).into(), ..Default::default() },
        );
        (0..10).for_each(|_| prepared.execute(&stream, &given).unwrap());
        stream.synchronize().unwrap();
        let after = device.stats();
        assert_eq!(
            (after.compiles, after.allocations, after.executions),
            (before.compiles, before.allocations, before.executions + 10)
        );
    }
}

#[test]
fn mistakes_are_named() {
    let (device, square) = (&DEVICES[0], f32s(&[2, 2]));
    let refusal = |operator: Gemm| Prepared::new(device, &operator).err().unwrap().to_string();
    assert!(refusal(Gemm::new(square, f32s(&[3, 2]), square)).contains("b has the shape [3, 2]"));
    assert!(refusal(Gemm::new(f32s(&[1; 6]), square, square)).contains("a has 6 axes"));
    assert!(refusal(Gemm::new(square, square, square.fixed())).contains("output cannot be fixed"));
    assert!(
        refusal(Gemm::new(Layout { array_len: 3, ..square }, square, square)).contains("a reaches")
    );
    assert!(
        refusal(Gemm::new(square, square, Layout::strided(F32, &[(2, 1), (2, 1)])))
            .contains("overlap")
    );

    let (mut gemm, stream) = (
        Prepared::new(device, &Gemm::new(square, square.fixed(), square)).unwrap(),
        Stream::new(device).unwrap(),
    );
    let [a, b, y, short] = [4, 4, 4, 3].map(|len| Array::<f32>::zeros(device, len).unwrap());
    let good = GemmExecution { a: (&a).into(), output: (&y).into(), ..Default::default() };
    assert!(gemm.execute(&stream, &good).unwrap_err().to_string().contains("not been initialised"));
    gemm.initialize(&stream, &GemmInitialization { b: (&b).into(), ..Default::default() }).unwrap();
    for (given, expected) in [
        (GemmExecution { b: (&b).into(), ..good }, "b takes no array"),
        (GemmExecution { a: Resource::default(), ..good }, "a has no array"),
        (GemmExecution { a: (&short).into(), ..good }, "f32[3], and needs f32[4]"),
        (GemmExecution { a: (&y).into(), ..good }, "the same array"),
    ] {
        let message = gemm.execute(&stream, &given).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_block_with_any_word_changed_is_refused_or_makes_an_operator() {
    let image = described(f32s(&[1, 2, 2]));
    let fields = json!({
        "input": image, "output": image, "filter": image, "a": image, "b": image, "groups": 1, "axes": [true],
        "size": [1], "stride": [1], "dilation": [1], "streams": 1,
    });
    for description in catalogue() {
        let good = block(&description.creation, &fields);
        description.create(&DEVICES[0], &good).unwrap();
        assert!(description.create(&DEVICES[0], &good[1..]).is_err());
        for (at, word) in iproduct!((0..good.len()).step_by(8), [-1, 0, i64::MAX, i64::MIN]) {
            let changed = [&good[..at], &word.to_le_bytes(), &good[at + 8..]].concat();
            let error = description.create(&DEVICES[0], &changed).err();
            assert!(
                !matches!(error, Some(millstream::Error::Internal(_))),
                "{} with {word} at {at}: {error:?}",
                description.name
            );
        }
    }
}
