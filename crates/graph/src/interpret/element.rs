//! The elementwise ops, on the bits of one element.

use std::cmp::Ordering;
use std::f64::consts::LN_2;

use num_complex::Complex64;

use crate::{BinaryOp, Comparison, DType, Direction, Op, Scalar, UnaryOp};

/// Applies an elementwise op whose first input is a `dtype`.
pub fn apply(op: &Op, dtype: DType, result: DType, inputs: &[u128]) -> u128 {
    let input = |position: usize| Scalar::from_bits(dtype, inputs[position]);
    let value = match op {
        Op::Select => return if inputs[0] != 0 { inputs[1] } else { inputs[2] },
        Op::Convert(_) => match input(0) {
            Scalar::Int(x) if result.is_float() && result.bits() < 32 => f64::from(x as f32).into(),
            other => other,
        },
        Op::Unary(op) => match input(0) {
            Scalar::Int(x) => integer_unary(*op, x, dtype).into(),
            Scalar::Float(x) => float_unary(*op, x).into(),
            Scalar::Complex(z) => complex_unary(*op, z).into(),
        },
        Op::Binary(op) => match (input(0), input(1)) {
            (Scalar::Int(x), Scalar::Int(y)) => integer_binary(*op, x, y, dtype).into(),
            (Scalar::Float(x), Scalar::Float(y)) => float_binary(*op, x, y),
            (x, y) => complex_binary(*op, x.to_complex(), y.to_complex()).into(),
        },
        Op::Fma => {
            let [a, b, c] = [0, 1, 2].map(|position| input(position).to_f64());
            match dtype {
                DType::F32 => (a as f32).mul_add(b as f32, c as f32).into(),
                _ => a.mul_add(b, c).into(),
            }
        }
        Op::Compare(comparison) => compare(*comparison, input(0), input(1)).into(),
        Op::ReducePrecision { exponent_bits, mantissa_bits } => {
            reduce_precision(input(0).to_f64(), dtype, *exponent_bits, *mantissa_bits).into()
        }
        other => unreachable!("{} is not elementwise", other.name()),
    };
    value.to_bits(result)
}

/// Orders two elements of one type. Complex numbers go by their real part first.
pub fn order(x: Scalar, y: Scalar, total: bool) -> Option<Ordering> {
    let floats = |x: f64, y: f64| if total { Some(x.total_cmp(&y)) } else { x.partial_cmp(&y) };
    if let (Scalar::Int(x), Scalar::Int(y)) = (x, y) {
        return Some(x.cmp(&y));
    }
    let (x, y) = (x.to_complex(), y.to_complex());
    match floats(x.re, y.re)? {
        Ordering::Equal => floats(x.im, y.im),
        unequal => Some(unequal),
    }
}

fn compare(comparison: Comparison, x: Scalar, y: Scalar) -> bool {
    let order = order(x, y, comparison.total_order);
    match comparison.direction {
        Direction::Eq => order.is_some_and(Ordering::is_eq),
        Direction::Ne => !order.is_some_and(Ordering::is_eq),
        Direction::Lt => order.is_some_and(Ordering::is_lt),
        Direction::Le => order.is_some_and(Ordering::is_le),
        Direction::Gt => order.is_some_and(Ordering::is_gt),
        Direction::Ge => order.is_some_and(Ordering::is_ge),
    }
}

/// The bits of `x` as an unsigned number.
fn unsigned(x: i128, dtype: DType) -> i128 {
    x & ((1 << dtype.bits()) - 1)
}

fn integer_unary(op: UnaryOp, x: i128, dtype: DType) -> i128 {
    match op {
        UnaryOp::Abs => x.abs(),
        UnaryOp::Negate => -x,
        UnaryOp::Sign => x.signum(),
        UnaryOp::Not => unsigned(!x, dtype),
        UnaryOp::PopCount => unsigned(x, dtype).count_ones().into(),
        UnaryOp::LeadingZeros => {
            i128::from(unsigned(x, dtype).leading_zeros()) - (128 - dtype.bits() as i128)
        }
        _ => unreachable!("{op:?} is not defined for integers"),
    }
}

fn integer_binary(op: BinaryOp, x: i128, y: i128, dtype: DType) -> i128 {
    let shift = unsigned(y, dtype).min(dtype.bits() as i128);
    let unused = 128 - dtype.bits();
    match op {
        BinaryOp::Add => x + y,
        BinaryOp::Subtract => x - y,
        BinaryOp::Multiply => x.wrapping_mul(y),
        BinaryOp::Divide => x.checked_div(y).unwrap_or(-1),
        BinaryOp::Remainder => x.checked_rem(y).unwrap_or(x),
        BinaryOp::Power if y < 0 && x.abs() != 1 => 0,
        BinaryOp::Power => (0..64).rev().fold(1i128, |power, bit| {
            power.wrapping_mul(power).wrapping_mul(if y.abs() >> bit & 1 == 1 { x } else { 1 })
        }),
        BinaryOp::Maximum => x.max(y),
        BinaryOp::Minimum => x.min(y),
        BinaryOp::And => x & y,
        BinaryOp::Or => x | y,
        BinaryOp::Xor => x ^ y,
        BinaryOp::ShiftLeft => x << shift,
        BinaryOp::ShiftRightLogical => unsigned(x, dtype) >> shift,
        BinaryOp::ShiftRightArithmetic => (x << unused >> unused) >> shift,
        BinaryOp::Atan2 | BinaryOp::Complex => unreachable!("{op:?} is not defined for integers"),
    }
}

fn float_unary(op: UnaryOp, x: f64) -> f64 {
    use UnaryOp::*;
    match op {
        Abs => x.abs(),
        Negate => -x,
        Sign if x == 0.0 || x.is_nan() => x,
        Sign => x.signum(),
        Floor => x.floor(),
        Ceil => x.ceil(),
        RoundAway => x.round(),
        RoundEven => x.round_ties_even(),
        IsFinite => x.is_finite().into(),
        Sqrt => x.sqrt(),
        Rsqrt => 1.0 / x.sqrt(),
        Cbrt => libm::cbrt(x),
        Exp => libm::exp(x),
        Exp2 => libm::exp2(x),
        Expm1 => libm::expm1(x),
        Log => libm::log(x),
        Log2 => libm::log2(x),
        Log1p => libm::log1p(x),
        Logistic if x < 0.0 => libm::exp(x) / (1.0 + libm::exp(x)),
        Logistic => 1.0 / (1.0 + libm::exp(-x)),
        Tanh => libm::tanh(x),
        Sin => libm::sin(x),
        Cos => libm::cos(x),
        Tan => libm::tan(x),
        Erf => libm::erf(x),
        Erfc => libm::erfc(x),
        Real => x,
        Imag => 0.0,
        Not | PopCount | LeadingZeros => unreachable!("{op:?} is not defined for floats"),
    }
}

fn float_binary(op: BinaryOp, x: f64, y: f64) -> Scalar {
    Scalar::Float(match op {
        BinaryOp::Add => x + y,
        BinaryOp::Subtract => x - y,
        BinaryOp::Multiply => x * y,
        BinaryOp::Divide => x / y,
        BinaryOp::Remainder => x % y,
        BinaryOp::Power => libm::pow(x, y),
        BinaryOp::Atan2 => libm::atan2(x, y),
        BinaryOp::Maximum | BinaryOp::Minimum if x.is_nan() || y.is_nan() => x + y,
        BinaryOp::Maximum => std::cmp::max_by(x, y, f64::total_cmp),
        BinaryOp::Minimum => std::cmp::min_by(x, y, f64::total_cmp),
        BinaryOp::Complex => return Complex64::new(x, y).into(),
        _ => unreachable!("{op:?} is not defined for floats"),
    })
}

/// Where the result is real, it is in the real part.
fn complex_unary(op: UnaryOp, z: Complex64) -> Complex64 {
    use UnaryOp::*;
    let one = Complex64::ONE;
    match op {
        Abs => z.norm().into(),
        Real => z.re.into(),
        Imag => z.im.into(),
        Negate => -z,
        Sign if z == Complex64::ZERO => z,
        Sign => z / z.norm(),
        Sqrt => square_root(z),
        Rsqrt => divide(one, square_root(z)),
        Cbrt => z.cbrt(),
        Exp => z.exp(),
        Exp2 => (z * LN_2).exp(),
        Expm1 => {
            let real = z.re.exp_m1() * z.im.cos() - 2.0 * (z.im / 2.0).sin().powi(2);
            Complex64::new(real, z.exp().im)
        }
        Log => z.ln(),
        Log2 => z.ln() / LN_2,
        Log1p if z.norm() < 0.5 => {
            Complex64::new((z.re * 2.0 + z.norm_sqr()).ln_1p() / 2.0, z.im.atan2(1.0 + z.re))
        }
        Log1p => (z + 1.0).ln(),
        Logistic => divide(one, (-z).exp() + 1.0),
        Tanh => hyperbolic_tangent(z),
        Sin => z.sin(),
        Cos => z.cos(),
        Tan => {
            let turned = hyperbolic_tangent(Complex64::new(-z.im, z.re));
            Complex64::new(turned.im, -turned.re)
        }
        _ => unreachable!("{op:?} is not defined for complex numbers"),
    }
}

fn complex_binary(op: BinaryOp, x: Complex64, y: Complex64) -> Complex64 {
    let order = order(x.into(), y.into(), false);
    match op {
        BinaryOp::Add => x + y,
        BinaryOp::Subtract => x - y,
        BinaryOp::Multiply => x * y,
        BinaryOp::Divide => divide(x, y),
        BinaryOp::Power if y == Complex64::ZERO || x == Complex64::ONE => Complex64::ONE,
        BinaryOp::Power if x == Complex64::ZERO && y.re > 0.0 => Complex64::ZERO,
        BinaryOp::Power => (y * x.ln()).exp(),
        BinaryOp::Atan2 => {
            -Complex64::I * divide(y + Complex64::I * x, square_root(x * x + y * y)).ln()
        }
        BinaryOp::Maximum if order.is_some_and(Ordering::is_ge) => x,
        BinaryOp::Minimum if order.is_some_and(Ordering::is_le) => x,
        BinaryOp::Maximum | BinaryOp::Minimum => y,
        _ => unreachable!("{op:?} is not defined for complex numbers"),
    }
}

/// Smith's method, which squares nothing and so overflows only with the result.
pub fn divide(x: Complex64, y: Complex64) -> Complex64 {
    if y == Complex64::ZERO {
        x / y.re
    } else if y.re.abs() >= y.im.abs() {
        let ratio = y.im / y.re;
        Complex64::new(x.re + x.im * ratio, x.im - x.re * ratio) / (y.re + y.im * ratio)
    } else {
        let ratio = y.re / y.im;
        Complex64::new(x.re * ratio + x.im, x.im * ratio - x.re) / (y.re * ratio + y.im)
    }
}

fn square_root(z: Complex64) -> Complex64 {
    if z.im.is_infinite() || z == Complex64::ZERO {
        return Complex64::new(z.im.abs(), z.im);
    }
    let larger = (z.re.abs() / 2.0 + (z / 2.0).norm()).sqrt();
    let smaller = z.im.abs() / (2.0 * larger);
    let (real, imaginary) = if z.re >= 0.0 { (larger, smaller) } else { (smaller, larger) };
    Complex64::new(real, imaginary.copysign(z.im))
}

fn hyperbolic_tangent(z: Complex64) -> Complex64 {
    let (sine, cosine) = z.im.sin_cos();
    let denominator = z.re.sinh().powi(2) + cosine * cosine;
    let real =
        if z.re.abs() > 20.0 { z.re.signum() } else { z.re.sinh() * z.re.cosh() / denominator };
    Complex64::new(real, sine * cosine / denominator)
}

/// Rounds the mantissa, then sends what the exponent cannot reach to infinity or to zero.
fn reduce_precision(x: f64, dtype: DType, exponent_bits: u32, mantissa_bits: u32) -> f64 {
    let Some(format) = dtype.float_format().filter(|_| x.is_finite()) else { return x };
    let mut magnitude = x.abs();
    if mantissa_bits < format.mantissa_bits {
        let dropped = format.mantissa_bits - mantissa_bits;
        let bits = format.encode(magnitude);
        let rounded =
            (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped << dropped;
        magnitude =
            if rounded > format.max_bits() { f64::INFINITY } else { format.decode(rounded) };
    }
    if exponent_bits < format.exponent_bits {
        let max_exponent = (1 << (exponent_bits - 1)) - 1;
        if magnitude >= libm::scalbn(2.0, max_exponent) {
            magnitude = f64::INFINITY;
        } else if magnitude < libm::scalbn(2.0, -max_exponent) {
            magnitude = 0.0;
        }
    }
    magnitude.copysign(x)
}
