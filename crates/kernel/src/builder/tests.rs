use super::Builder;
use crate::{Binary, Direction, Inst, Kernel, Reg, Scalar, Statement};

fn finished(b: Builder) -> Kernel {
    let kernel = b.finish();
    kernel.verify().unwrap();
    kernel
}

#[test]
fn invariants_leave_loops_and_constants_become_displacements() {
    let mut b = Builder::new(1);
    let (input, output) = (b.buffer(Scalar::F32, false), b.buffer(Scalar::F32, true));
    let row = b.group(Scalar::I64, 10);
    let zero = b.zero(Scalar::F32.lanes(4));
    let totals = b.repeat(Scalar::I64, 8, &[zero, zero], |b, column, totals| {
        let next_row = b.add_int(row, 1);
        let start = b.mul_int(next_row, 32);
        let offset = b.mul_int(column, 4);
        let index = b.add(start, offset);
        let inside = b.lt_int(index, 352);
        let values = b.load(input, index, 4, Some(inside));
        let scale = b.load(input, row, 1, None);
        vec![b.fma(values, scale, totals[0]), b.add(values, totals[1])]
    });
    b.store(output, row, totals[0], None);
    let expected = "\
kernel(buffer0: f32, buffer1: mut f32) {
  %0: i64 = group
  %5: i64 = multiply %0, 32
  %8: f32 = load buffer0[%0]
  %9: f32x4 = splat %8
  %12: f32x4 = for %10 in 0..8 by 1 with %11 = 0.0 {
    %13: i64 = multiply %10, 4
    %14: i64 = add %13, %5
    %15: i64 = add %14, 32
    %16: f32x4 = load buffer0[%15]
    %17: f32x4 = fma %16, %9, %11
    yield %17
  }
  store %12 to buffer1[%0]
}
";
    let unnumbered = |text: &str| text.replace(|it: char| it.is_ascii_digit(), "");
    assert_eq!(unnumbered(&finished(b).to_string()), unnumbered(expected));
}

#[test]
fn what_could_trap_stays_in_a_loop_that_may_not_run() {
    let mut b = Builder::new(1);
    let (input, output) = (b.buffer(Scalar::I32, false), b.buffer(Scalar::I32, true));
    let [count, divisor] = [(); 2].map(|()| b.argument(Scalar::I32));
    let [zero, one] = [0, 1].map(|value| b.int(Scalar::I32, value));
    b.for_each(zero, count, one, |b, position| {
        let quotient = b.div(count, divisor);
        let loaded = b.load(input, zero, 1, None);
        let sum = b.add(quotient, loaded);
        b.store(output, position, sum, None);
    });
    let kernel = finished(b);
    let Some(Statement::For { body, .. }) = kernel.body.statements.last() else { panic!() };
    assert_eq!(body.statements.len(), 4, "{kernel}");
}

#[test]
fn dead_code_and_single_trips_leave_no_trace() {
    let build = |with_noise: bool| {
        let mut b = Builder::new(1);
        let data = b.buffer(Scalar::I32, true);
        let index = b.argument(Scalar::I32);
        if with_noise {
            b.while_loop(&[index], |b, it| b.lt_int(it[0], 9), |b, it| vec![b.add_int(it[0], 1)]);
        }
        let end = b.add_int(index, 1);
        let one = b.int(Scalar::I32, 1);
        let start = b.zero(Scalar::I32);
        if with_noise {
            b.for_each(start, one, one, |b, _| b.store(data, index, end, None));
            b.for_each(one, one, one, |b, _| b.store(data, index, one, None));
        } else {
            b.store(data, index, end, None);
        }
        finished(b)
    };
    let shape = |kernel: Kernel| (kernel.types, kernel.body.statements.len());
    assert_eq!(shape(build(true)), shape(build(false)));
}

#[test]
fn a_constant_just_over_a_tie_rounds_up() {
    let mut b = Builder::new(1);
    let cases = [(0x3f80_8001, Scalar::Bf16, 0x3f81), (0x3f80_1001, Scalar::F16, 0x3c01)];
    for (bits, half, expected) in cases {
        let wide = b.constant(Scalar::F32, bits);
        let narrow = b.convert(wide, half);
        assert_eq!(b.bits_of(narrow), Some(expected), "{half}");
    }
}

/// What an instruction means, on values that are already in range.
fn apply(op: Binary, scalar: Scalar, x: i128, y: i128) -> i128 {
    let exact = match op {
        Binary::Add => x + y,
        Binary::Subtract => x - y,
        Binary::Multiply => x * y,
        Binary::Divide => x / y,
        Binary::Remainder => x % y,
        Binary::Maximum => x.max(y),
        Binary::Minimum => x.min(y),
        Binary::And => x & y,
        Binary::Or => x | y,
        Binary::Xor => x ^ y,
        Binary::ShiftLeft => x << y,
        _ => x >> y,
    };
    scalar.integer_from_bits(exact as u64)
}

fn evaluate(b: &Builder, reg: Reg, argument: i128) -> i128 {
    let scalar = b.scalar_of(reg);
    let value = |reg| evaluate(b, reg, argument);
    match *b.inst_of(reg).unwrap() {
        Inst::Constant(bits) => scalar.integer_from_bits(bits),
        Inst::Binary(op, x, y) => apply(op, scalar, value(x), value(y)),
        Inst::Convert(x) => scalar.integer_from_bits(value(x) as u64),
        Inst::Compare(Direction::Lt, x, y) => (value(x) < value(y)).into(),
        _ => argument,
    }
}

#[test]
fn folding_keeps_the_values_of_random_integer_expressions() {
    use Binary::*;
    let mut state = 1_u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % limit
    };
    for _ in 0..3000 {
        let mut b = Builder::new(1);
        let scalar = [Scalar::I8, Scalar::U8, Scalar::I16][below(3)];
        let input = b.argument(scalar);
        let argument = below(100) as i64;
        b.assume_range(input, argument - below(40) as i64, argument + 1 + below(20) as i64);
        let mut values = vec![(input, i128::from(argument))];
        for _ in 0..12 {
            let ops = [Add, Add, Subtract, Multiply, Maximum, Minimum, And, Or, Xor];
            let op = *[Divide, Remainder, ShiftLeft, ShiftRight]
                .iter()
                .chain(&ops)
                .nth(below(13))
                .unwrap();
            let constant =
                if ops.contains(&op) { below(200) as i64 - 100 } else { 1 + below(7) as i64 };
            let constant = (b.int(scalar, constant), scalar.integer_from_bits(constant as u64));
            let x = values[below(values.len())];
            let y = if ops.contains(&op) && below(2) == 0 {
                values[below(values.len())]
            } else {
                constant
            };
            let (x, y) = if ops.contains(&op) && below(2) == 0 { (y, x) } else { (x, y) };
            let (reg, expected) = (b.binary(op, x.0, y.0), apply(op, scalar, x.1, y.1));
            let (wide, less) = (b.convert(reg, Scalar::I64), b.lt(reg, x.0));
            assert_eq!(evaluate(&b, wide, argument.into()), expected);
            assert_eq!(evaluate(&b, less, argument.into()), (expected < x.1).into());
            values.push((reg, expected));
        }
    }
}
