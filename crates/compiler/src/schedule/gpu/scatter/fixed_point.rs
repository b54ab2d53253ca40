//! Sums of floats as sums of integers, each scaled to the largest of its own terms.

use millstream_kernel::{Builder, Memory, Reg, Scalar};

use crate::nest::BufferId;
use crate::schedule::Context;
use crate::schedule::gpu::part::Group;

pub const FRACTION_BITS: i64 = 23;
pub const INFINITY_BITS: i64 = 0x7f80_0000;
/// As a 32-bit fraction. Its multiples spread evenly between zero and one.
const GOLDEN_RATIO: i64 = 0x9e37_79b9;

/// Where an element's largest update is infinite, its sum counts the infinities instead: the
/// positive ones from bit 0, and the negative ones from this bit.
const NEGATIVE_COUNT: i64 = 31;

#[derive(Clone, Copy)]
pub struct Sums {
    /// The bits of the largest magnitude, or 1 for a positive zero. Where it is 0, nothing changes.
    largest: BufferId,
    fixed: BufferId,
    /// How far the largest update's significand moves left, leaving room for all the carries.
    shift: i64,
}

impl Sums {
    pub fn new([scales, elements]: [usize; 2], updates: i64, context: &mut Context) -> Self {
        let [largest, fixed] = [4 * scales, 8 * elements].map(|bytes| context.temporary(bytes));
        let carries = i64::from((updates - 1).ilog2()) + 1;
        Self { largest, fixed, shift: 62 - (FRACTION_BITS + 1) - carries }
    }

    pub fn largest(self, b: &mut Builder, group: &Group, written: bool) -> Memory {
        group.evaluator.signature.memory(b, self.largest, Scalar::I32, written)
    }

    pub fn fixed(self, b: &mut Builder, group: &Group, written: bool) -> Memory {
        group.evaluator.signature.memory(b, self.fixed, Scalar::I64, written)
    }

    /// Whether a magnitude keeps all its bits, beside that largest one.
    pub fn is_exact(self, b: &mut Builder, size: Reg, largest: Reg) -> Reg {
        let (own, top) = (exponent(b, size), exponent(b, largest));
        let gap = b.sub(top, own);
        b.le_int(gap, self.shift)
    }

    /// An update in fixed point, from its bits and those of the largest. Its `number` decides which
    /// way it is rounded, so that the errors of many small updates cancel.
    pub fn encode(self, b: &mut Builder, [bits, largest, number]: [Reg; 3]) -> Reg {
        let (size, is_negative) = (b.and_int(bits, i32::MAX.into()), b.lt_int(bits, 0));
        let (own, top) = (exponent(b, size), exponent(b, largest));
        // This leaves the leading one of a normal number, and a subnormal one as it is.
        let below = b.sub_int(own, 1);
        let below = b.shl_int(below, FRACTION_BITS);
        let significand = b.sub(size, below);
        let gap = b.sub(top, own);
        let gap = b.min_int(gap, 62);
        let [significand, gap] = [significand, gap].map(|value| b.convert(value, Scalar::I64));
        let scaled = b.shl_int(significand, self.shift);
        let number = b.convert(number, Scalar::U32);
        let fraction = b.mul_int(number, GOLDEN_RATIO);
        let fraction = b.convert(fraction, Scalar::I64);
        let (fraction, widest) = (b.shl_int(fraction, 30), b.int(Scalar::I64, 62));
        let unused = b.sub(widest, gap);
        let dither = b.shr(fraction, unused);
        let scaled = b.add(scaled, dither);
        let scaled = b.shr(scaled, gap);
        let negated = b.neg(scaled);
        let finite = b.select(is_negative, negated, scaled);

        let is_infinite = b.eq_int(size, INFINITY_BITS);
        let one = b.convert(is_infinite, Scalar::I64);
        let high = b.shl_int(one, NEGATIVE_COUNT);
        let (count, all_finite) =
            (b.select(is_negative, high, one), b.lt_int(largest, INFINITY_BITS));
        b.select(all_finite, finite, count)
    }

    pub fn decode(self, b: &mut Builder, fixed: Reg, largest: Reg) -> Reg {
        // The scale is too far from one for a single factor.
        let top = exponent(b, largest);
        let power = b.sub_int(top, 127 + FRACTION_BITS + self.shift);
        let half = b.shr_int(power, 1);
        let halves = [half, b.sub(power, half)];
        let finite = halves.into_iter().fold(b.convert(fixed, Scalar::F32), |sum, power| {
            let biased = b.add_int(power, 127);
            let bits = b.shl_int(biased, FRACTION_BITS);
            let factor = b.bitcast(bits, Scalar::F32);
            b.mul(sum, factor)
        });

        let counts =
            [b.and_int(fixed, (1 << NEGATIVE_COUNT) - 1), b.shr_int(fixed, NEGATIVE_COUNT)];
        let [no_positive, no_negative] = counts.map(|count| b.eq_int(count, 0));
        let [nan, above, below] =
            [f64::NAN, f64::INFINITY, f64::NEG_INFINITY].map(|value| b.float(Scalar::F32, value));
        let infinite = b.select(no_positive, below, nan);
        let infinite = b.select(no_negative, above, infinite);
        let cases =
            [(b.eq_int(largest, INFINITY_BITS), infinite), (b.gt_int(largest, INFINITY_BITS), nan)];
        cases.into_iter().fold(finite, |sum, (holds, special)| b.select(holds, special, sum))
    }
}

/// The biased exponent of a magnitude's bits. Subnormal numbers have the scale of the least normal one.
fn exponent(b: &mut Builder, size: Reg) -> Reg {
    let field = b.shr_int(size, FRACTION_BITS);
    b.max_int(field, 1)
}

/// The bits of a float's magnitude.
pub fn magnitude(b: &mut Builder, value: Reg) -> Reg {
    let bits = b.bitcast(value, Scalar::I32);
    b.and_int(bits, i32::MAX.into())
}
