//! Matrix products and convolutions, on machines of every vector width and cache size.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use itertools::Itertools;
use millstream_compiler::target::{ByteProducts, Cpu};
use millstream_compiler::{Candidate, Options};
use millstream_cpu::Isa;
use millstream_graph::{
    BinaryOp, Convolution, ConvolutionAxes, DType, Dims, Dot, Graph, Literal, Op, Precision,
    Program, TensorType, Value, WindowAxis, interpret,
};
use millstream_runtime::{Executable, Settings};
use millstream_testing::check_tunable_bits;

const SEEDS: u64 = 36;

/// Each instruction set's machine in turn, with caches so small that small shapes need blocks.
fn machine(number: u64) -> Cpu {
    let typical = Isa::ALL[number as usize % 3].typical();
    match number / 3 % 2 {
        0 => Cpu { threads: 16, l1_bytes: 4 << 10, l2_bytes: 64 << 10, ..typical },
        _ => Cpu { threads: 1, ..typical },
    }
}

fn run(graph: &Graph, arguments: &[Literal], cpu: Cpu, generic: bool) -> Literal {
    run_with(graph, arguments, cpu, Options { generic: Some(generic), ..Options::default() })
}

fn run_with(graph: &Graph, arguments: &[Literal], cpu: Cpu, options: Options) -> Literal {
    let settings = Settings { threads: 2, ..Settings::default() };
    let device = crate::plans::device_like(&settings, cpu);
    let program = Program { name: "test".into(), graph: graph.clone(), donated: Vec::new() };
    let options = Options { verify: true, ..options };
    let executable = Executable::compile_with(&device, &program, options).unwrap();
    let buffers = arguments.iter().map(|argument| device.upload(&argument.dense_bytes()).unwrap());
    let bytes = executable.run(buffers.collect()).unwrap().results[0].to_vec().unwrap();
    Literal::new(executable.results()[0].ty.clone(), bytes).unwrap()
}

fn arguments(graph: &Graph, mut element: impl FnMut() -> f64) -> Vec<Literal> {
    let literal = |&parameter: &Value| Literal::from_fn(graph.ty(parameter).clone(), |_| element());
    graph.parameters().iter().map(literal).collect()
}

/// The graph of one op, perhaps with work before and after it to fuse.
fn around(op: Op, types: [TensorType; 2], mut fused: impl FnMut() -> bool) -> Graph {
    let mut g = Graph::new();
    let operands = types.map(|ty| {
        let parameter = g.parameter(ty);
        if fused() { g.binary_with(BinaryOp::Maximum, parameter, -1).unwrap() } else { parameter }
    });
    let mut result = g.add(op, &operands).unwrap();
    if fused() {
        let residual = g.parameter(g.ty(result).clone());
        result = g.binary(BinaryOp::Add, result, residual).unwrap();
    }
    if fused() {
        result = g.transpose(result, &(0..g.shape(result).len()).rev().collect_vec()).unwrap();
    }
    g.outputs = vec![result];
    g
}

/// Sums of small whole numbers are exact in any order.
fn check_exactly(op: Op, types: [TensorType; 2], seed: u64, rng: &mut Rng) {
    let graph = around(op, types, || rng.u8(..4) == 0);
    let arguments = arguments(&graph, || rng.i32(-2..=2).into());
    let expected = interpret(&graph, &arguments).unwrap().remove(0);
    let any_schedule = |_: &str, all: &[Candidate]| {
        assert!(all.iter().map(|it| it.schedule.to_string()).all_unique());
        Rng::with_seed(seed).usize(..all.len())
    };
    let forced =
        Options { choose: Some(&any_schedule), generic: Some(false), ..Options::default() };
    let best = run(&graph, &arguments, machine(seed), rng.u8(..5) == 0);
    for actual in [best, run_with(&graph, &arguments, machine(seed), forced)] {
        let wrong = expected.iter().zip(actual.iter()).position(|(x, y)| x.to_f64() != y.to_f64());
        assert_eq!(wrong, None, "seed {seed}: {graph}");
    }
}

/// Puts sizes in a random order. Returns the shape, and the axis that each size went to.
fn shuffled(rng: &mut Rng, sizes: &[usize]) -> (Dims, Dims) {
    let mut axes: Dims = (0..sizes.len()).collect();
    rng.shuffle(&mut axes);
    (placed(sizes, &axes), axes)
}

fn placed(sizes: &[usize], axes: &[usize]) -> Dims {
    axes.iter().zip(sizes).sorted().map(|(_, &size)| size).collect()
}

fn any_dot(rng: &mut Rng) -> (Op, [TensorType; 2]) {
    use DType::{Bf16, F16, F32, F64, I8, I32, I64};
    let sizes = std::iter::repeat_with(|| {
        let large =
            [(); 3].map(|()| rng.choice([2, 5, 13, 16, 33, 48, 100, 257, 700, 4100]).unwrap());
        (large, [(); 4].map(|()| rng.choice([1, 1, 1, 2, 3]).unwrap()))
    });
    let work =
        |(large, small): &([usize; 3], [usize; 4])| large.iter().chain(small).product::<usize>();
    let ([m, n, k], [batch, more_m, more_n, more_k]) =
        sizes.into_iter().find(|sizes| work(sizes) < 3_000_000).unwrap();
    let (lhs, lhs_axes) = shuffled(rng, &[batch, k, more_k, m, more_m]);
    let (rhs, rhs_axes) = shuffled(rng, &[batch, k, more_k, n, more_n]);
    let types = [
        (F32, F32),
        (F32, F32),
        (F32, F32),
        (F64, F64),
        (Bf16, F32),
        (F16, F16),
        (I8, I32),
        (I64, I64),
    ];
    let (operands, dtype) = rng.choice(types).unwrap();
    let dot = Dot {
        lhs_batch: lhs_axes[..1].into(),
        rhs_batch: rhs_axes[..1].into(),
        lhs_contract: lhs_axes[1..3].into(),
        rhs_contract: rhs_axes[1..3].into(),
        dtype,
        precision: Precision::Default,
    };
    let types = [lhs, rhs].map(|shape| TensorType::new(operands, &shape));
    (Op::Dot(dot.into()), types)
}

#[test]
fn dots_of_any_size_layout_and_type_are_exact() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let (op, types) = any_dot(rng);
        check_exactly(op, types, seed, rng);
    }
}

/// A channels-last layer.
#[derive(Clone, Debug)]
struct Layer {
    batch: usize,
    channels: [usize; 2],
    image: Vec<usize>,
    window: Vec<WindowAxis>,
}

impl Layer {
    fn dense(
        batch: usize,
        channels: [usize; 2],
        image: &[usize],
        filter: &[usize],
        padded: bool,
    ) -> Self {
        let axis = |&size: &usize| {
            let padding = if padded { size as i64 - 1 } else { 0 };
            let (pad_low, pad_high) = (padding / 2, padding - padding / 2);
            WindowAxis {
                size,
                stride: 1,
                pad_low,
                pad_high,
                base_dilation: 1,
                window_dilation: 1,
                reversed: false,
            }
        };
        Self { batch, channels, image: image.into(), window: filter.iter().map(axis).collect() }
    }

    /// The convolution (0), its input gradient (1) or its filter gradient (2).
    fn pass(&self, pass: u64, precision: Precision) -> (Op, [TensorType; 2]) {
        let rank = self.image.len();
        let (mut results, mut window) = (Vec::new(), Vec::new());
        for (&axis, &size) in self.window.iter().zip(&self.image) {
            let WindowAxis { stride, window_dilation, pad_low, pad_high, .. } = axis;
            let reach = ((axis.size - 1) * window_dilation) as i64;
            let last = size as i64 + pad_low + pad_high - reach - 1;
            let (count, spare) = (last as usize / stride + 1, last % stride as i64);
            results.push(count);
            window.push(match pass {
                0 => axis,
                1 => {
                    let (pad_low, pad_high) = (reach - pad_low, reach - pad_high + spare);
                    WindowAxis {
                        stride: 1,
                        base_dilation: stride,
                        pad_low,
                        pad_high,
                        reversed: true,
                        ..axis
                    }
                }
                _ => WindowAxis {
                    size: count,
                    stride: window_dilation,
                    window_dilation: stride,
                    pad_high: pad_high - spare,
                    ..axis
                },
            });
        }
        let image = [&[self.batch], &self.image[..], &self.channels[..1]].concat();
        let result = [&[self.batch], &results[..], &self.channels[1..]].concat();
        let filter = self.window.iter().map(|axis| axis.size).chain(self.channels).collect_vec();
        let images =
            |batch, feature| ConvolutionAxes { batch, feature, spatial: (1..=rank).collect() };
        let filters =
            |batch, feature| ConvolutionAxes { batch, feature, spatial: (0..rank).collect() };
        let last = rank + 1;
        let (shapes, input, filter, output) = match pass {
            0 => ([image, filter], images(0, last), filters(last, rank), images(0, last)),
            1 => ([result, filter], images(0, last), filters(rank, last), images(0, last)),
            _ => ([image, result], images(last, 0), images(last, 0), filters(rank, last)),
        };
        let dtype = DType::F32;
        let convolution = Convolution {
            window,
            input,
            filter,
            output,
            feature_groups: 1,
            batch_groups: 1,
            dtype,
            precision,
        };
        (Op::Convolution(convolution.into()), shapes.map(|shape| TensorType::new(dtype, &shape)))
    }
}

#[test]
fn convolutions_and_their_gradients_are_exact() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let rank = rng.choice([1, 2, 2, 3]).unwrap();
        let image = (0..rank).map(|_| rng.usize(5..[0, 60, 13, 7][rank])).collect_vec();
        let filter = (0..rank).map(|_| rng.usize(1..=3)).collect_vec();
        let channels = [(); 2].map(|()| rng.choice([1, 3, 8, 19, 32]).unwrap());
        let mut layer = Layer::dense(rng.usize(1..4), channels, &image, &filter, rng.bool());
        for axis in &mut layer.window {
            (axis.stride, axis.window_dilation) =
                (rng.choice([1, 1, 2, 3]).unwrap(), rng.choice([1, 1, 2]).unwrap());
        }
        let (op, types) = layer.pass(rng.u64(..3), Precision::Highest);
        check_exactly(op, types, seed, rng);
    }
}

/// Each way to multiply bytes. Where another processor's instruction is missing, it is written out.
fn byte_machines() -> Vec<Cpu> {
    let own = Isa::ALL.into_iter().filter(|isa| isa.runs_here());
    let foreign = match Isa::Neon.runs_here() {
        true => (Isa::Avx2, ByteProducts::Mixed),
        false => (Isa::Neon, ByteProducts::Alike),
    };
    let all = own.flat_map(|isa| [(isa, isa.byte_products_here()), (isa, ByteProducts::None)]);
    let machine = |(isa, byte_products): (Isa, _)| Cpu { byte_products, ..isa.typical() };
    all.chain([foreign]).map(machine).collect()
}

#[test]
fn narrow_integers_are_multiplied_in_words_and_wrap_exactly() {
    use DType::{I8, I16, I32, U8, U32};
    let (machines, mut packed) = (byte_machines(), 0);
    for seed in 0..3 * SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let (mut op, types) = if seed % 3 == 0 {
            let channels = [(); 2].map(|()| rng.choice([1, 3, 8, 19]).unwrap());
            let layer = Layer::dense(2, channels, &[9, 7], &[3, rng.usize(1..=5)], rng.bool());
            layer.pass(rng.u64(..3), Precision::Default)
        } else {
            let [m, n] = [(); 2].map(|()| rng.choice([1, 5, 16, 37]).unwrap());
            let k = rng.choice([7, 64, 130, 3600]).unwrap();
            let [(lhs, left), (rhs, right)] = [m, n].map(|free| shuffled(rng, &[k, free]));
            let dot = Dot {
                lhs_batch: Dims::new(),
                rhs_batch: Dims::new(),
                lhs_contract: left[..1].into(),
                rhs_contract: right[..1].into(),
                dtype: I32,
                precision: Precision::Default,
            };
            (Op::Dot(dot.into()), [lhs, rhs].map(|shape| TensorType::new(I32, &shape)))
        };
        let kinds = [[I8, I8, I32], [U8, U8, U32], [U8, I8, I32], [I8, I8, I8], [I16, I8, I16]];
        let [lhs, rhs, result] = rng.choice(kinds).unwrap();
        match &mut op {
            Op::Dot(dot) => dot.dtype = result,
            Op::Convolution(convolution) => convolution.dtype = result,
            _ => unreachable!(),
        }
        let mut graph = Graph::new();
        let operands = [(lhs, &types[0]), (rhs, &types[1])].map(|(dtype, ty)| {
            let mut value = graph.parameter(TensorType::new(dtype, &ty.shape));
            if rng.u8(..4) == 0 {
                value = graph.binary_with(BinaryOp::Add, value, 3).unwrap();
            }
            graph.convert(value, if lhs == rhs { lhs } else { result }).unwrap()
        });
        graph.outputs = vec![graph.add(op, &operands).unwrap()];
        let any_bits = |&parameter: &Value| {
            let ty = graph.ty(parameter).clone();
            let bytes = ty.shape.iter().product::<usize>() * ty.dtype.bytes();
            Literal::new(ty, (0..bytes).map(|_| rng.u8(..)).collect_vec()).unwrap()
        };
        let arguments = graph.parameters().iter().map(any_bits).collect_vec();
        let expected = interpret(&graph, &arguments).unwrap().remove(0);

        let is_packed = AtomicBool::new(false);
        let first = |_: &str, all: &[Candidate]| {
            is_packed.fetch_or(all[0].schedule.to_string().contains("packed integers"), Relaxed);
            0
        };
        let options = Options { choose: Some(&first), generic: Some(false), ..Options::default() };
        let machine = rng.choice(&machines).unwrap();
        let actual = run_with(&graph, &arguments, machine.clone(), options);
        assert!(actual == expected, "seed {seed} on {machine:?}: {graph}");
        packed += u64::from(is_packed.into_inner());
    }
    assert!(packed > SEEDS, "only {packed} products were of words");
}

/// The layers are large enough that a method with fewer multiplications would be tempting.
#[test]
fn a_convolution_of_default_precision_sums_only_its_own_windows() {
    let layers = [
        Layer::dense(4, [64, 64], &[16, 16], &[3, 3], true),
        Layer::dense(9, [32, 48], &[14, 15], &[5, 5], true),
        Layer::dense(8, [128, 128], &[128], &[5], true),
    ];
    for (seed, (layer, pass)) in (0..).zip(layers.iter().cartesian_product(0..3)) {
        let rng = &mut Rng::with_seed(seed);
        let (op, types) = layer.pass(pass, Precision::Default);
        let graph = around(op, types, || false);
        let masks = arguments(&graph, || f64::from(rng.u8(..16) == 0));
        let counts = run(&graph, &masks, machine(3 + seed % 3), false).to_vec::<f32>().unwrap();
        let is_count = |&count: &f32| count >= 0.0 && count.fract() == 0.0;
        assert!(counts.iter().all(is_count), "pass {pass} of {layer:?}");
        assert!(counts.iter().any(|&count| count > 0.0));
    }
}

#[test]
fn bits_do_not_depend_on_the_number_of_threads() {
    let pointwise = Layer::dense(8, [24, 40], &[40, 40], &[1, 1], false);
    let windowed = Layer::dense(8, [64, 64], &[24, 24], &[3, 3], true);
    let deep = Layer::dense(1, [1500, 80], &[70], &[1], false);
    for (layer, pass) in [(&pointwise, 2), (&windowed, 0), (&windowed, 2), (&deep, 0)] {
        let (op, types) = layer.pass(pass, Precision::Default);
        let (graph, mut rng) = (around(op, types, || false), Rng::with_seed(pass));
        let arguments = arguments(&graph, || rng.f64() - 0.5);
        let [one, many] =
            [1, 13].map(|threads| run(&graph, &arguments, Cpu { threads, ..machine(3) }, false));
        assert!(one == many, "pass {pass} of {layer:?}");
    }
}

#[test]
fn bits_do_not_depend_on_what_a_tuner_takes() {
    let layers = [
        Layer::dense(2, [19, 40], &[12, 13], &[3, 3], true),
        Layer::dense(3, [32, 24], &[14, 14], &[3, 2], false),
        // Its filter's gradient is summed in shares.
        Layer::dense(8, [24, 40], &[40, 40], &[1, 1], false),
    ];
    let passes = layers.iter().cartesian_product(0..3);
    let passes = passes.map(|(layer, pass)| layer.pass(pass, Precision::Default));
    let dots = (0..SEEDS).map(|seed| any_dot(&mut Rng::with_seed(seed)));
    let mut others = 0;
    for (seed, (op, types)) in (0..).zip(passes.chain(dots)) {
        let (rng, cpu) = (&mut Rng::with_seed(seed), machine(seed));
        let graph = around(op, types, || rng.u8(..4) == 0);
        let arguments = arguments(&graph, || 4.0 * rng.f64() - 2.0);
        let run = |options: Options| vec![run_with(&graph, &arguments, cpu.clone(), options)];
        let target = millstream_cpu::target(cpu.clone());
        others += check_tunable_bits(&target, &format!("seed {seed}: {graph}"), run);
    }
    assert!(others >= 100, "only {others} schedules were tried");
}

#[test]
fn a_few_queries_score_a_cache_of_keys_exactly() {
    let sizes = [2, 3, 4].into_iter().cartesian_product([8, 36, 64, 67]);
    for (seed, (queries, keys)) in (0..).zip(sizes.cycle().take(SEEDS as usize)) {
        let dot = Dot {
            lhs_batch: [1, 0][..].into(),
            rhs_batch: [2, 0][..].into(),
            lhs_contract: [3][..].into(),
            rhs_contract: [3][..].into(),
            dtype: DType::F32,
            precision: Precision::Highest,
        };
        let types = [[2, 3, queries, 40], [2, keys, 3, 40]];
        let types = types.map(|shape| TensorType::new(DType::F32, &shape));
        check_exactly(Op::Dot(dot.into()), types, seed + seed / 12, &mut Rng::with_seed(seed));
    }
}
