//! One element's value, whatever its type, and conversion between types.

use num_complex::Complex64;

use crate::DType;

/// A number that can hold any element exactly. Booleans are the integers zero and one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Int(i128),
    Float(f64),
    Complex(Complex64),
}

impl DType {
    /// The least and the greatest value of an integer or boolean type.
    pub fn integer_range(self) -> (i128, i128) {
        let count = 1i128 << self.bits().min(64);
        if self.is_signed() { (-count / 2, count / 2 - 1) } else { (0, count - 1) }
    }
}

impl Scalar {
    /// Reads the low bits of `bits` as a `dtype`. A complex number's real part is the lower half.
    pub fn from_bits(dtype: DType, bits: u128) -> Self {
        let unused = 128 - dtype.bits();
        match dtype {
            DType::Bool => Self::Int((bits as u8 != 0).into()),
            DType::F32 => Self::Float(f32::from_bits(bits as u32).into()),
            DType::F64 => Self::Float(f64::from_bits(bits as u64)),
            DType::C64 | DType::C128 => {
                let part = |bits| Self::from_bits(dtype.real(), bits).to_f64();
                Self::Complex(Complex64::new(part(bits), part(bits >> dtype.real().bits())))
            }
            _ => match dtype.float_format() {
                Some(format) => Self::Float(format.decode(bits as u64)),
                None if dtype.is_signed() => Self::Int((bits << unused) as i128 >> unused),
                None => Self::Int((bits << unused >> unused) as i128),
            },
        }
    }

    /// The bits of this number as a `dtype`, converted as by `Op::Convert`.
    pub fn to_bits(self, dtype: DType) -> u128 {
        let low_bits = |value: i128| value as u128 & (u128::MAX >> (128 - dtype.bits()));
        match (self, dtype) {
            (_, DType::Bool) => (self.to_complex() != Complex64::ZERO).into(),
            (Self::Complex(value), DType::C64 | DType::C128) => {
                let part = |part| Self::Float(part).to_bits(dtype.real());
                part(value.re) | part(value.im) << dtype.real().bits()
            }
            (_, DType::C64 | DType::C128) => self.to_bits(dtype.real()),
            (Self::Complex(value), _) => Self::Float(value.re).to_bits(dtype),
            (_, DType::F64) => self.to_f64().to_bits().into(),
            (Self::Int(value), _) if dtype.is_integer() => low_bits(value),
            (Self::Int(value), _) => Self::Float(round_to_odd(value)).to_bits(dtype),
            (Self::Float(value), DType::F32) => (value as f32).to_bits().into(),
            (Self::Float(value), _) => match dtype.float_format() {
                Some(format) => format.encode(value).into(),
                None => {
                    let (min, max) = dtype.integer_range();
                    low_bits((value as i128).clamp(min, max))
                }
            },
        }
    }

    /// The value that this number has once it is stored as a `dtype`.
    pub fn convert(self, dtype: DType) -> Self {
        Self::from_bits(dtype, self.to_bits(dtype))
    }

    /// The nearest f64 to the real part.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
            Self::Complex(value) => value.re,
        }
    }

    /// The real part, truncated.
    pub fn to_i128(self) -> i128 {
        match self {
            Self::Int(value) => value,
            other => other.to_f64() as i128,
        }
    }

    pub fn to_complex(self) -> Complex64 {
        match self {
            Self::Complex(value) => value,
            other => other.to_f64().into(),
        }
    }
}

/// Keeps a trace of the bits that an f64 cannot hold, so that rounding it again is not rounding twice.
fn round_to_odd(value: i128) -> f64 {
    let magnitude = value.unsigned_abs();
    let dropped = (128 - magnitude.leading_zeros()).saturating_sub(f64::MANTISSA_DIGITS);
    let kept = magnitude >> dropped | u128::from(magnitude & ((1 << dropped) - 1) != 0);
    (kept << dropped) as f64 * if value < 0 { -1.0 } else { 1.0 }
}

macro_rules! scalar_from {
    ($variant:ident as $wide:ty: $($source:ty),*) => {$(
        impl From<$source> for Scalar {
            fn from(value: $source) -> Self {
                Self::$variant(value as $wide)
            }
        }
    )*};
}

scalar_from!(Int as i128: bool, i32, i64, i128, u32, u64, usize);
scalar_from!(Float as f64: f32, f64);
scalar_from!(Complex as Complex64: Complex64);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversions_follow_the_convert_op() {
        let just_over_a_tie = (1i64 << 60) + (1 << 36) + 1;
        for (from, dtype, expected) in [
            (Scalar::from(300.7), DType::U8, Scalar::from(255)),
            (Scalar::from(-9.9), DType::I4, Scalar::from(-8)),
            (Scalar::from(f64::NAN), DType::I32, Scalar::from(0)),
            (Scalar::from(f64::NAN), DType::Bool, Scalar::from(true)),
            (Scalar::from(256), DType::Bool, Scalar::from(true)),
            (Scalar::from(-1), DType::U64, Scalar::from(u64::MAX)),
            (Scalar::from(9), DType::I4, Scalar::from(-7)),
            (Scalar::from(257), DType::Bf16, Scalar::from(256.0)),
            (Scalar::from(just_over_a_tie), DType::F32, Scalar::from(just_over_a_tie as f32)),
            (Scalar::from(2), DType::C64, Scalar::from(Complex64::new(2.0, 0.0))),
        ] {
            assert_eq!(from.convert(dtype), expected, "{from:?} to {dtype}");
        }
    }
}
