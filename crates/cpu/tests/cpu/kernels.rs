//! Emitted code gives the kernel IR's results on each instruction set that this machine runs, and
//! compiles for the others.

use bytemuck::{Pod, cast_slice};
use half::{bf16, f16};
use itertools::{Itertools, iproduct};
use millstream_cpu::Isa;
use millstream_kernel::{Binary, Builder, Kernel, Reg, Scalar};
use millstream_runtime::Settings;

use crate::plans::{download, load, plan};

/// The last of `buffers` is written. Returns what each instruction set leaves in it.
fn run<T: Pod>(kernel: Kernel, buffers: &[&[u8]]) -> Vec<Vec<T>> {
    kernel.verify().unwrap();
    let settings = Settings::default();
    let (here, elsewhere): (Vec<_>, Vec<_>) = Isa::ALL.into_iter().partition(|isa| isa.runs_here());
    for isa in elsewhere {
        let assembly =
            millstream_cpu::listings(&settings, isa, &kernel).unwrap().pop().unwrap().text;
        assert!(!assembly.contains("\tbl\t") && !assembly.contains("\tcall"), "{assembly}");
    }
    let plan = plan(kernel, &buffers.iter().map(|bytes| bytes.len()).collect_vec(), 1, true);
    let run_on = |isa: Isa| {
        let device = millstream_cpu::open_with(&settings, isa, isa.typical()).unwrap();
        let arguments = buffers.iter().map(|bytes| device.upload(bytes).unwrap()).collect();
        download(&load(&device, &plan).run(arguments).unwrap().results[0])
    };
    here.into_iter().map(run_on).collect()
}

/// Applies `function` to whole vectors of the inputs.
fn map<I: Pod, O: Pod>(
    (from, to): (Scalar, Scalar),
    lanes: u16,
    inputs: &[&[I]],
    function: impl Fn(&mut Builder, &[Reg]) -> Reg,
) -> Vec<Vec<O>> {
    let mut b = Builder::new(1);
    let sources = inputs.iter().map(|_| b.buffer(from, false)).collect_vec();
    let output = b.buffer(to, true);
    let count = inputs[0].len();
    let [start, end, step] = [0, count as i64, lanes.into()].map(|bound| b.int(Scalar::I64, bound));
    b.for_each(start, end, step, |b, index| {
        let values = sources.iter().map(|&source| b.load(source, index, lanes, None)).collect_vec();
        let result = function(b, &values);
        b.store(output, index, result, None);
    });
    let room = vec![0; count * to.bytes()];
    run(b.finish(), &inputs.iter().map(|input| cast_slice(input)).chain([&room[..]]).collect_vec())
}

fn assert_same(actual: &[f32], expected: impl IntoIterator<Item = f32>) {
    let bits = |x: f32| if x.is_nan() { u32::MAX } else { x.to_bits() };
    assert_eq!(
        actual.iter().map(|&x| bits(x)).collect_vec(),
        expected.into_iter().map(bits).collect_vec()
    );
}

const SPECIAL: [f32; 8] =
    [0.0, -0.0, 1.5, -2.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, -f32::NAN];

#[test]
fn maximum_and_minimum_keep_nans_and_order_zeros() {
    const F32: (Scalar, Scalar) = (Scalar::F32, Scalar::F32);
    let (xs, ys): (Vec<f32>, Vec<f32>) = iproduct!(SPECIAL, SPECIAL).unzip();
    for (op, lanes) in iproduct!([Binary::Maximum, Binary::Minimum], [1, 16]) {
        let expected = |x: f32, y: f32| match x.total_cmp(&y).is_gt() == (op == Binary::Maximum) {
            _ if x.is_nan() || y.is_nan() => f32::NAN,
            true => x,
            false => y,
        };
        for actual in map(F32, lanes, &[&xs, &ys], |b, v| b.binary(op, v[0], v[1])) {
            assert_same(&actual, xs.iter().zip(&ys).map(|(&x, &y)| expected(x, y)));
        }
        for y in [0.0, -0.0, 1.5] {
            let with_constant = |b: &mut Builder, v: &[Reg]| {
                let y = b.float_like(v[0], y);
                b.binary(op, v[0], y)
            };
            for actual in map(F32, lanes, &[&xs], with_constant) {
                assert_same(&actual, xs.iter().map(|&x| expected(x, y as f32)));
            }
        }
    }
}

#[test]
fn half_types_convert_exactly() {
    let scattered = (0..4088u32).map(|i| f32::from_bits(i.wrapping_mul(0x9e37_79b9) & !0xfff));
    let floats = scattered.chain(SPECIAL).collect_vec();
    let halves = (0..=u16::MAX).collect_vec();
    type Widen = fn(u16) -> f32;
    type Narrow = fn(f32) -> f32;
    let formats: [(Scalar, Widen, Narrow); 2] = [
        (Scalar::F16, |bits| f16::from_bits(bits).into(), |x| f16::from_f32(x).into()),
        (Scalar::Bf16, |bits| bf16::from_bits(bits).into(), |x| bf16::from_f32(x).into()),
    ];
    for ((half, widen, narrow), lanes) in iproduct!(formats, [1, 16]) {
        for actual in
            map((half, Scalar::F32), lanes, &[&halves], |b, v| b.convert(v[0], Scalar::F32))
        {
            assert_same(&actual, halves.iter().map(|&bits| widen(bits)));
        }
        for actual in map((Scalar::F32, half), lanes, &[&floats], |b, v| b.convert(v[0], half)) {
            let actual = actual.into_iter().map(widen).collect_vec();
            assert_same(&actual, floats.iter().map(|&x| narrow(x)));
        }
    }
}

#[test]
fn products_and_sums_round_apart_and_subnormals_flush() {
    let (x, tiny) = (1.0 + 2f32.powi(-12), f32::MIN_POSITIVE);
    let inputs: [&[f32]; 3] = [&[x, tiny], &[x, 0.5], &[-1.0, 0.0]];
    let product_plus = |b: &mut Builder, v: &[Reg]| {
        let product = b.mul(v[0], v[1]);
        b.add(product, v[2])
    };
    for actual in map((Scalar::F32, Scalar::F32), 2, &inputs, product_plus) {
        assert_same(&actual, [x * x - 1.0, 0.0]);
    }
    assert!(std::hint::black_box(tiny) * 0.5 > 0.0, "the caller's mode is restored");
}

#[test]
fn one_narrowed_lane_leaves_its_neighbours() {
    for (from, to) in iproduct!([Scalar::U32, Scalar::U64], [Scalar::U8, Scalar::U16]) {
        let mut b = Builder::new(1);
        let (input, output) = (b.buffer(from, false), b.buffer(to, true));
        let (first, lanes) = (b.int(Scalar::I64, 0), b.lane_index(Scalar::I32.lanes(8)));
        let (wide, mask) = (b.load(input, first, 8, None), b.eq_int(lanes, 0));
        let narrow = b.convert(wide, to);
        b.store(output, first, narrow, Some(mask));
        let kernel = b.finish();

        // This shows on any machine that AVX-512's store keeps its mask.
        let listings =
            millstream_cpu::listings(&Settings::default(), Isa::Avx512, &kernel).unwrap();
        assert!(listings[1].text.contains(") {%k"), "{}", listings[1].text);
        let expected = (0..16).map(|byte| if byte < to.bytes() { 1 } else { 9 }).collect_vec();
        for actual in run::<u8>(kernel, &[&[1; 64], &[9; 16]]) {
            assert_eq!(actual, expected);
        }
    }
}

#[test]
fn vectors_of_integers_divide_exactly() {
    macro_rules! check {
        ($($ty:ty, $scalar:ident);*) => {$({
            let (least, most) = (<$ty>::MIN, <$ty>::MAX);
            let edges = [least, least + 1, least / 3, 1, 2, 3, 7, most / 2, most / 2 + 1, most - 1, most];
            let pairs = iproduct!(edges, edges).filter(|&(x, y)| x.checked_div(y).is_some());
            let (x, y): (Vec<$ty>, Vec<$ty>) = pairs.cycle().take(128).unzip();
            for op in [Binary::Divide, Binary::Remainder] {
                let one = |(x, y): (&$ty, &$ty)| if op == Binary::Divide { x / y } else { x % y };
                let expected = x.iter().zip(&y).map(one).collect_vec();
                let types = (Scalar::$scalar, Scalar::$scalar);
                for actual in map::<$ty, $ty>(types, 16, &[&x, &y], |b, it| b.binary(op, it[0], it[1])) {
                    assert_eq!(actual, expected, "{op} of {}", types.0);
                }
            }
        })*};
    }
    check!(i8, I8; u8, U8; i16, I16; u16, U16; i32, I32; u32, U32);
}

#[test]
fn packed_products_take_each_processors_own_instruction() {
    use Scalar::{I8, I16, U8};
    for (isa, parts, instruction) in [
        (Isa::Avx512, [I8, U8], "vpdpbusd"),
        (Isa::Avx2, [U8, I8], "{vex}\tvpdpbusd"),
        (Isa::Avx2, [I16, I16], "vpmaddwd"),
        (Isa::Neon, [I8, I8], "sdot"),
        (Isa::Neon, [U8, U8], "udot"),
    ] {
        let mut b = Builder::new(1);
        let (words, first) = (b.buffer(Scalar::I32, true), b.int(Scalar::I64, 0));
        let [x, y, sum] = [0, 16, 32].map(|start| {
            let index = b.int(Scalar::I64, start);
            b.load(words, index, 16, None)
        });
        let sum = b.packed_fma(parts, x, y, sum);
        b.store(words, first, sum, None);
        let listings = millstream_cpu::listings(&Settings::default(), isa, &b.finish()).unwrap();
        assert!(listings[1].text.contains(instruction), "{}", listings[1].text);
    }
}

#[test]
fn masked_lanes_load_zero_and_store_nothing() {
    const VECTORS: usize = 6;
    let scalars = [Scalar::U8, Scalar::U16, Scalar::F32, Scalar::I64];
    let either = [false, true];
    for (scalar, lanes, by_lane, one_mask) in iproduct!(scalars, [3, 16], either, either) {
        let (width, size) = (usize::from(lanes), scalar.bytes());
        let count = VECTORS * width;
        let on = |i: usize| if one_mask { i / width % 2 == 1 } else { i < width || i % 5 > 1 };
        let place = |i: usize| if by_lane { count - 1 - i } else { i };
        // A lane that is off has an index that would fault.
        let indices =
            (0..count).map(|i| if on(i) { place(i) as i32 } else { -1 << 30 }).collect_vec();

        let mut b = Builder::new(1);
        let (table, input) = (b.buffer(Scalar::I32, false), b.buffer(scalar, false));
        let output = b.buffer(scalar, true);
        let [start, end, step] = [0, count, width].map(|bound| b.int(Scalar::I64, bound as i64));
        b.for_each(start, end, step, |b, first| {
            let deciding = b.load(table, first, if one_mask { 1 } else { lanes }, None);
            let mask = Some(b.ge_int(deciding, 0));
            let index = if by_lane { b.load(table, first, lanes, None) } else { first };
            let value = b.load(input, index, lanes, mask);
            b.store(output, index, value, mask);
            let second_half = b.add_int(first, count as i64);
            b.store(output, second_half, value, None);
        });

        let input = (0..count * size).map(|byte| (byte % 100) as u8 + 1).collect_vec();
        let before = vec![200; 2 * count * size];
        let mut expected = before.clone();
        for (i, byte) in iproduct!(0..count, 0..size) {
            let at = place(i) * size + byte;
            expected[(count + i) * size + byte] = if on(i) { input[at] } else { 0 };
            expected[at] = if on(i) { input[at] } else { before[at] };
        }
        for actual in run::<u8>(b.finish(), &[cast_slice(&indices), &input, &before]) {
            assert_eq!(actual, expected, "{scalar}x{lanes}, {by_lane}, {one_mask}");
        }
    }
}

#[test]
fn loops_and_branches_carry_values() {
    let inputs = [0, 1, 6, 27];
    let collatz_steps_plus_fibonacci = |b: &mut Builder, v: &[Reg]| {
        let [zero, one] = [0, 1].map(|value| b.int(Scalar::I32, value));
        let collatz = b.while_loop(
            &[v[0], zero],
            |b, state| b.gt_int(state[0], 1),
            |b, state| {
                let low_bit = b.and_int(state[0], 1);
                let odd = b.eq_int(low_bit, 1);
                let rise = |b: &mut Builder| {
                    let tripled = b.mul_int(state[0], 3);
                    vec![b.add_int(tripled, 1)]
                };
                let next = b.if_else(odd, rise, |b| vec![b.shr_int(state[0], 1)]);
                vec![next[0], b.add_int(state[1], 1)]
            },
        );
        let pair =
            b.for_loop(zero, v[0], one, &[zero, one], |b, _, f| vec![f[1], b.add(f[0], f[1])]);
        b.add(collatz[1], pair[0])
    };
    for actual in
        map::<i32, i32>((Scalar::I32, Scalar::I32), 1, &[&inputs], collatz_steps_plus_fibonacci)
    {
        assert_eq!(actual, [0, 1, 8 + 8, 111 + 196_418]);
    }
}

#[test]
fn lanes_are_joined_and_picked() {
    let inputs = (0..6).collect_vec();
    let rearrange = |b: &mut Builder, v: &[Reg]| {
        let pairs = [4, 0, 2].map(|start| b.slice(v[0], start, 2));
        let pairs = pairs.map(|pair| b.mul(pair, pair));
        let joined = b.concat(&pairs);
        let lane_index = b.lane_index(Scalar::I32.lanes(6));
        b.shuffle(joined, lane_index, [0, 1, 3, 5, 11, 8])
    };
    for actual in map::<i32, i32>((Scalar::I32, Scalar::I32), 6, &[&inputs], rearrange) {
        assert_eq!(actual, [16, 25, 1, 9, 5, 2]);
    }
}
