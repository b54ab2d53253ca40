//! Sine, cosine and tangent, from `|x| = n π/2 + r` with `|r| <= π/4`, and the arc tangent.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, PI};

use super::{Table, Value, integer_bits};

/// `(sin(r) - r) / r³` in `r²`, for `|r| <= π/4`.
const SIN_TAIL: Table = Table {
    single: &[-0.16666655, 0.008332155, -0.00019514088],
    double: &[
        -0.1666666666666663,
        0.008333333333321868,
        -0.00019841269829353454,
        2.755731352836094e-6,
        -2.5050731650401796e-8,
        1.5895215675611653e-10,
    ],
};

/// `cos(r)` in `r²`, for `|r| <= π/4`.
const COS: Table = Table {
    single: &[1.0, -0.5, 0.041666646, -0.0013887336, 2.4434808e-5],
    double: &[
        1.0,
        -0.5,
        0.041666666666666595,
        -0.0013888888888873385,
        2.4801587289001527e-5,
        -2.7557314208144787e-7,
        2.0875702996799086e-9,
        -1.135856520685526e-11,
    ],
};

/// `(atan(t) - t) / t³` in `t²`, for `|t| <= 1`.
const ATAN_TAIL: Table = Table {
    single: &[
        -0.33333167,
        0.19994116,
        -0.14214024,
        0.106781855,
        -0.07578932,
        0.043533765,
        -0.016568864,
        0.0029714797,
    ],
    double: &[
        -0.33333333333333093,
        0.1999999999995525,
        -0.1428571428279201,
        0.11111111013358638,
        -0.09090907114183194,
        0.07692281128321281,
        -0.06666414524570037,
        0.05880589761087996,
        -0.052537931825207336,
        0.04723251518361082,
        -0.04221608400046999,
        0.036691300418351426,
        -0.02998203969331875,
        0.022080810109251607,
        -0.013990895703248078,
        0.00726045951394061,
        -0.0029178494628421267,
        0.0008429573520596348,
        -0.00015468280646817556,
        1.3477833340362274e-5,
    ],
};

/// Parts that add up to π/2, precisely enough for arguments below `2^HUGE_EXPONENT`.
const HALF_PI: Table = Table {
    single: &[1.5703125, 0.0004838267923332751, 2.5633440682570896e-12, 8.333743212599745e-20],
    double: &[1.5707963276654482, -8.705515695504166e-10, 1.6446256936324258e-26],
};
const HUGE_EXPONENT: i64 = 15;

/// The bits of 2/π, starting 64 places before the binary point.
const TWO_OVER_PI: [u64; 21] = [
    0,
    0xa2f9836e4e441529,
    0xfc2757d1f534ddc0,
    0xdb6295993c439041,
    0xfe5163abdebbc561,
    0xb7246e3a424dd2e0,
    0x06492eea09d1921c,
    0xfe1deb1cb129a73e,
    0xe88235f52ebb4484,
    0xe99c7026b45f7e41,
    0x3991d639835339f4,
    0x9c845f8bbdf9283b,
    0x1ff897ffde05980f,
    0xef2f118b5a0a6d1f,
    0x6d367ecf27cb09b7,
    0x4f463f669e5fea2d,
    0x7527bac7ebe5f17b,
    0x3d0739f78a5292ea,
    0x6bfb5fb11f8d5d08,
    0x56033046fc7b6bab,
    0xf0cfbc209af4361d,
];

/// The angle `|x|` as a number of quarter turns, and the sine and cosine of what is left.
struct Angle<'a> {
    quarters: Value<'a>,
    sin: Value<'a>,
    cos: Value<'a>,
}

impl<'a> Angle<'a> {
    fn new(x: Value<'a>) -> Self {
        let x = x.abs();
        let n = (x * FRAC_2_PI).round();
        let r = HALF_PI.of(x).iter().fold(x, |r, part| n.fma(-part, r));
        let is_huge = x.ge((1 << HUGE_EXPONENT) as f64);
        let [quarters, r] = x.if_any(is_huge, [integer_bits(n, 0), r], reduce_huge);
        let square = r * r;
        Self { quarters, sin: (r * square).fma(SIN_TAIL.at(square), r), cos: COS.at(square) }
    }

    /// The sine after this many more quarter turns.
    fn sin_after(&self, turns: i64) -> Value<'a> {
        let quarters = self.quarters + turns;
        let half_turns = quarters << (word_bits(quarters) - 2);
        self.sin.unless((quarters & 1).ne(0), self.cos).flip_sign(half_turns)
    }
}

pub fn sin(x: Value) -> Value {
    Angle::new(x).sin_after(0).flip_sign(x.bits())
}

pub fn cos(x: Value) -> Value {
    Angle::new(x).sin_after(1)
}

pub fn tan(x: Value) -> Value {
    let angle = Angle::new(x);
    (angle.sin_after(0) / angle.sin_after(1)).flip_sign(x.bits())
}

fn word_bits(x: Value) -> i64 {
    x.scalar().bits().into()
}

/// Returns `n`, modulo four, and `r`. Multiplies the significand by only those bits of 2/π that
/// give neither whole turns nor less than matters, in integers (Payne and Hanek's method).
fn reduce_huge(x: Value) -> [Value; 2] {
    let (width, mantissa_bits) = (word_bits(x), x.mantissa_bits());
    let significand = (x.bits() & ((1 << mantissa_bits) - 1)) | (1 << mantissa_bits);
    let offset = 64 - 2 - mantissa_bits;
    let start = (x.bits() >> mantissa_bits) + (offset - x.exponent_bias());
    let [first, second, third] = window(start, offset + x.exponent_bias());

    // Two words of the product. The top two bits count quarter turns.
    let carried = multiply_high(significand, third);
    let low = significand * second + carried;
    let carry = low.lt(carried).convert(low.scalar());
    let high = significand * first + multiply_high(significand, second) + carry;

    // A fraction over a half is measured back from the next quarter turn.
    let (fraction_high, fraction_low) = ((high << 2) | (low >> (width - 2)), low << 2);
    let rounds_up = fraction_high >> (width - 1);
    let word = 2f64.powi(-width as i32);
    let [upper, lower] =
        [fraction_high, fraction_low].map(|part| (part ^ -rounds_up).convert(x.scalar()));
    let r = (lower.fma(word, upper) * (FRAC_PI_2 * word)).flip_sign(fraction_high);
    [(high >> (width - 2)) + rounds_up, r.unless(!x.is_finite(), f64::NAN)]
}

/// Three words of `TWO_OVER_PI` from the bit `start`, which is at most `last_start`.
fn window(start: Value, last_start: i64) -> [Value; 3] {
    let width = word_bits(start);
    let table = |word: i64| {
        let bit = word * width;
        (TWO_OVER_PI[bit as usize / 64] >> (64 - width - bit % 64)) as i64
    };
    let (position, shift) = (start >> i64::from(width.ilog2()), start & (width - 1));
    let words = [0, 1, 2, 3].map(|later| {
        (1..=last_start / width).fold(start.number(table(later)), |word, candidate| {
            word.unless(position.eq(candidate), table(candidate + later))
        })
    });
    [0, 1, 2].map(|word| (words[word] << shift) | (words[word + 1] >> 1 >> (shift ^ (width - 1))))
}

/// The upper word of the product of two unsigned words.
fn multiply_high<'a>(x: Value<'a>, y: Value<'a>) -> Value<'a> {
    let half = word_bits(x) / 2;
    let split = |word: Value<'a>| (word >> half, word & ((1 << half) - 1));
    let ((x_high, x_low), (y_high, y_low)) = (split(x), split(y));
    let (middle_high, middle_low) = split(x_high * y_low + ((x_low * y_low) >> half));
    x_high * y_high + middle_high + ((x_low * y_high + middle_low) >> half)
}

pub fn atan2<'a>(y: Value<'a>, x: Value<'a>) -> Value<'a> {
    let (rise, run) = (y.abs(), x.abs());
    let is_steep = rise.gt(run);
    let slope = (rise.unless(is_steep, run) / run.unless(is_steep, rise))
        .unless(rise.eq(run), x.number(1.0).unless(rise.eq(0.0), 0.0));
    let square = slope * slope;
    let shallow = (slope * square).fma(ATAN_TAIL.at(square), slope);
    let acute = shallow.unless(is_steep, x.number(FRAC_PI_2) - shallow);
    acute.unless(x.has_sign_bit(), x.number(PI) - acute).with_sign_of(y)
}
