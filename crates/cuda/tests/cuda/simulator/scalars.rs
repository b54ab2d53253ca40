//! What the kernel IR's arithmetic does to the bits of one lane.

use millstream_kernel::{Binary, Direction, Scalar, Unary};

fn wrap(scalar: Scalar, value: i128) -> u64 {
    value as u64 & scalar.all_ones()
}

pub fn unary(op: Unary, scalar: Scalar, bits: u64) -> u64 {
    let x = scalar.float_from_bits(bits);
    let result = match op {
        Unary::Not => return !bits & scalar.all_ones(),
        Unary::PopCount => return bits.count_ones().into(),
        Unary::LeadingZeros => return (bits.leading_zeros() + scalar.bits() - 64).into(),
        Unary::Negate if !scalar.is_float() => return wrap(scalar, -i128::from(bits)),
        Unary::Negate => -x,
        Unary::Abs => x.abs(),
        Unary::Sqrt => x.sqrt(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Truncate => x.trunc(),
        Unary::RoundEven => x.round_ties_even(),
        Unary::FastExp2 => x.exp2(),
        Unary::FastLog2 => x.log2(),
        Unary::FastReciprocal => x.recip(),
        Unary::FastRsqrt => x.sqrt().recip(),
    };
    scalar.float_to_bits(result)
}

pub fn binary(op: Binary, scalar: Scalar, a: u64, b: u64) -> u64 {
    use Binary::*;
    if scalar.is_float() {
        let (x, y) = (scalar.float_from_bits(a), scalar.float_from_bits(b));
        return scalar.float_to_bits(match op {
            Add => x + y,
            Subtract => x - y,
            Multiply => x * y,
            Divide => x / y,
            Maximum | Minimum if x.is_nan() || y.is_nan() => f64::NAN,
            Maximum | FastMaximum => x.max(y),
            _ => x.min(y),
        });
    }
    let (x, y) = (scalar.integer_from_bits(a), scalar.integer_from_bits(b));
    let result = match op {
        Add => x + y,
        Subtract => x - y,
        Multiply => x.wrapping_mul(y),
        Divide => x.checked_div(y).unwrap_or(0),
        Remainder => x.checked_rem(y).unwrap_or(0),
        Maximum | FastMaximum => x.max(y),
        Minimum | FastMinimum => x.min(y),
        And => x & y,
        Or => x | y,
        Xor => x ^ y,
        ShiftLeft => x << (y & 63),
        ShiftRight => x >> (y & 63),
    };
    wrap(scalar, result)
}

pub fn fma(scalar: Scalar, operands: [u64; 3]) -> u64 {
    let [x, y, z] = operands.map(|bits| scalar.float_from_bits(bits));
    scalar.float_to_bits(x.mul_add(y, z))
}

pub fn compare(direction: Direction, scalar: Scalar, a: u64, b: u64) -> u64 {
    let order = match scalar.is_float() {
        true => scalar.float_from_bits(a).partial_cmp(&scalar.float_from_bits(b)),
        false => scalar.integer_from_bits(a).partial_cmp(&scalar.integer_from_bits(b)),
    };
    let holds = order.map_or(direction == Direction::Ne, |order| match direction {
        Direction::Eq => order.is_eq(),
        Direction::Ne => order.is_ne(),
        Direction::Lt => order.is_lt(),
        Direction::Le => order.is_le(),
        Direction::Gt => order.is_gt(),
        Direction::Ge => order.is_ge(),
    });
    holds.into()
}

pub fn convert(from: Scalar, to: Scalar, bits: u64) -> u64 {
    match (from.is_float(), to.is_float()) {
        (true, true) => to.float_to_bits(from.float_from_bits(bits)),
        (true, false) => wrap(to, from.float_from_bits(bits) as i128),
        (false, true) => to.float_to_bits(from.integer_from_bits(bits) as f64),
        (false, false) => wrap(to, from.integer_from_bits(bits)),
    }
}

pub fn to_bytes(scalar: Scalar, lanes: &[u64]) -> Vec<u8> {
    lanes.iter().flat_map(|lane| lane.to_le_bytes().into_iter().take(scalar.bytes())).collect()
}

pub fn from_bytes(scalar: Scalar, bytes: &[u8]) -> Vec<u64> {
    let lane = |bytes: &[u8]| bytes.iter().rev().fold(0, |lane, &byte| lane << 8 | u64::from(byte));
    bytes.chunks(scalar.bytes()).map(lane).collect()
}
