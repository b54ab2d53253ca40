//! The bit layout of every floating-point type, and rounding to it.

use crate::DType;

/// Which bit patterns of a format are not finite numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Specials {
    /// The largest exponent holds the infinities and the NaNs.
    Ieee,
    /// All ones, with either sign, is NaN, and so is what overflows.
    AllOnesNan,
    /// The pattern of negative zero is the only NaN, and so is what overflows.
    NegativeZeroNan,
    /// Every pattern is finite. Overflow saturates, and NaN becomes a zero of the other sign.
    None,
}

/// A sign bit, an exponent and a mantissa, from the highest bit down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FloatFormat {
    /// A format without a sign also has no zero and no subnormals: it holds powers of two.
    pub signed: bool,
    pub exponent_bits: u32,
    pub mantissa_bits: u32,
    pub bias: i32,
    pub specials: Specials,
}

impl DType {
    /// The layout of a floating-point type.
    pub const fn float_format(self) -> Option<FloatFormat> {
        let (exponent_bits, mantissa_bits, bias, specials) = match self {
            DType::F4E2M1Fn => (2, 1, 1, Specials::None),
            DType::F8E3M4 => (3, 4, 3, Specials::Ieee),
            DType::F8E4M3 => (4, 3, 7, Specials::Ieee),
            DType::F8E4M3Fn => (4, 3, 7, Specials::AllOnesNan),
            DType::F8E4M3Fnuz => (4, 3, 8, Specials::NegativeZeroNan),
            DType::F8E4M3B11Fnuz => (4, 3, 11, Specials::NegativeZeroNan),
            DType::F8E5M2 => (5, 2, 15, Specials::Ieee),
            DType::F8E5M2Fnuz => (5, 2, 16, Specials::NegativeZeroNan),
            DType::F8E8M0Fnu => (8, 0, 127, Specials::AllOnesNan),
            DType::F16 => (5, 10, 15, Specials::Ieee),
            DType::Bf16 => (8, 7, 127, Specials::Ieee),
            DType::F32 => (8, 23, 127, Specials::Ieee),
            DType::F64 => (11, 52, 1023, Specials::Ieee),
            _ => return None,
        };
        let signed = !matches!(self, DType::F8E8M0Fnu);
        Some(FloatFormat { signed, exponent_bits, mantissa_bits, bias, specials })
    }
}

impl FloatFormat {
    /// The exponent's and the mantissa's bits.
    pub fn magnitude_mask(self) -> u64 {
        (1 << (self.exponent_bits + self.mantissa_bits)) - 1
    }

    /// The sign's bit, or zero if there is none.
    pub fn sign_mask(self) -> u64 {
        if self.signed { self.magnitude_mask() + 1 } else { 0 }
    }

    /// The bits of the largest finite number.
    pub fn max_bits(self) -> u64 {
        match self.specials {
            Specials::Ieee => self.magnitude_mask() - (1 << self.mantissa_bits),
            Specials::AllOnesNan => self.magnitude_mask() - 1,
            Specials::NegativeZeroNan | Specials::None => self.magnitude_mask(),
        }
    }

    /// The bits that a positive quiet NaN becomes.
    pub fn nan_bits(self) -> u64 {
        match self.specials {
            Specials::Ieee => (self.max_bits() + 1) | 1 << (self.mantissa_bits - 1),
            Specials::AllOnesNan => self.magnitude_mask(),
            Specials::NegativeZeroNan | Specials::None => self.sign_mask(),
        }
    }

    /// The power of two of the smallest normal number.
    pub fn min_exponent(self) -> i32 {
        i32::from(self.signed) - self.bias
    }

    /// The largest finite number.
    pub fn max(self) -> f64 {
        self.decode(self.max_bits())
    }

    /// The gap between one and the next number.
    pub fn epsilon(self) -> f64 {
        libm::scalbn(1.0, -(self.mantissa_bits as i32))
    }

    /// The number that `bits` stand for, exactly.
    pub fn decode(self, bits: u64) -> f64 {
        let magnitude = bits & self.magnitude_mask();
        let negative = bits & self.sign_mask() != 0;
        let value = match self.specials {
            Specials::Ieee if magnitude == self.max_bits() + 1 => f64::INFINITY,
            Specials::NegativeZeroNan if negative && magnitude == 0 => f64::NAN,
            _ if magnitude > self.max_bits() => f64::NAN,
            _ => {
                let exponent = (magnitude >> self.mantissa_bits) as i32 - self.bias;
                let leading = u64::from(exponent >= self.min_exponent()) << self.mantissa_bits;
                let significand = leading | magnitude & ((1 << self.mantissa_bits) - 1);
                let scale = exponent.max(self.min_exponent()) - self.mantissa_bits as i32;
                libm::scalbn(significand as f64, scale)
            }
        };
        value.copysign(if negative { -1.0 } else { 1.0 })
    }

    /// The bits of the number nearest to `value`, with ties going to an even significand.
    pub fn encode(self, value: f64) -> u64 {
        let sign = if value.is_sign_negative() { self.sign_mask() } else { 0 };
        if value.is_nan() || (!self.signed && value <= 0.0) {
            return match self.specials {
                Specials::None => self.nan_bits() ^ sign,
                _ => self.nan_bits() | sign,
            };
        }
        let magnitude = self.round(value.abs());
        match self.specials {
            Specials::NegativeZeroNan if magnitude == 0 => 0,
            _ if magnitude <= self.max_bits() => sign | magnitude,
            Specials::None => sign | self.max_bits(),
            // The pattern after the largest number is this format's infinity or its NaN.
            _ => sign | (self.max_bits() + 1),
        }
    }

    /// The bits of a magnitude, as if the exponent had no upper limit.
    fn round(self, magnitude: f64) -> u64 {
        if magnitude.is_infinite() {
            return u64::MAX;
        }
        let exponent = libm::ilogb(magnitude).max(self.min_exponent());
        let significand = libm::scalbn(magnitude, self.mantissa_bits as i32 - exponent);
        let field = ((exponent + self.bias) as u64) << self.mantissa_bits;
        // Adding lets a significand that rounded up carry into the exponent.
        (field + significand.round_ties_even() as u64).saturating_sub(1 << self.mantissa_bits)
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    fn format(dtype: DType) -> FloatFormat {
        dtype.float_format().unwrap()
    }

    #[test]
    fn every_narrow_number_survives_a_round_trip() {
        for dtype in DType::iter().filter(|dtype| dtype.is_float() && dtype.bits() <= 16) {
            for bits in 0..1 << dtype.bits() {
                let value = format(dtype).decode(bits);
                let again = format(dtype).encode(value);
                assert!(again == bits || value.is_nan() && format(dtype).decode(again).is_nan());
            }
        }
    }

    #[test]
    fn rounding_agrees_with_the_hardware() {
        for step in 0..200_000u64 {
            let value = f64::from_bits(0x3680_0000_0000_0000 + step * 0x0000_0570_1000_0000);
            assert_eq!(format(DType::F32).encode(value), u64::from((value as f32).to_bits()));
            assert_eq!(format(DType::F64).encode(-value), (-value).to_bits());
        }
    }

    #[test]
    fn limits_and_overflow() {
        for (dtype, max, beyond) in [
            (DType::F4E2M1Fn, 6.0, 6.0),
            (DType::F8E3M4, 15.5, f64::INFINITY),
            (DType::F8E4M3, 240.0, f64::INFINITY),
            (DType::F8E4M3Fn, 448.0, f64::NAN),
            (DType::F8E4M3Fnuz, 240.0, f64::NAN),
            (DType::F8E4M3B11Fnuz, 30.0, f64::NAN),
            (DType::F8E5M2, 57344.0, f64::INFINITY),
            (DType::F8E5M2Fnuz, 57344.0, f64::NAN),
            (DType::F8E8M0Fnu, 2f64.powi(127), f64::NAN),
            (DType::F16, 65504.0, f64::INFINITY),
        ] {
            let format = format(dtype);
            assert_eq!(format.max(), max, "{dtype}");
            assert_eq!(format.decode(format.encode(max * 2.0)).abs().to_bits(), beyond.to_bits());
        }
    }
}
