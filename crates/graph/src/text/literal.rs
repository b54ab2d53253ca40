//! Literals as text, such as `f32[2,2]{1.0, 2.5, -inf, NaN}`. One element stands for all.

use std::fmt::{self, Display, Formatter};

use itertools::Itertools;
use num_complex::Complex64;

use super::attributes::Attribute;
use super::parse::{Parsed, Parser};
use super::print::Printer;
use crate::{DType, Literal, Scalar, TensorType};

/// Reads a number of a real type, or its bits in hexadecimal.
fn read_real(word: &str, dtype: DType) -> Option<u128> {
    if let Some(digits) = word.strip_prefix("0x") {
        return u128::from_str_radix(digits, 16)
            .ok()
            .filter(|bits| bits >> (8 * dtype.bytes()) == 0);
    }
    if dtype.is_float() {
        return word.parse::<f64>().ok().map(|value| Scalar::Float(value).to_bits(dtype));
    }
    let (min, max) = dtype.integer_range();
    let value = word.parse().ok().filter(|value| (min..=max).contains(value))?;
    Some(Scalar::Int(value).to_bits(dtype))
}

/// A short decimal, unless that would be read as other bits, as most NaNs would.
fn write_real(bits: u128, dtype: DType) -> String {
    let decimal = match Scalar::from_bits(dtype, bits) {
        Scalar::Int(value) => value.to_string(),
        value if dtype == DType::F64 => format!("{:?}", value.to_f64()),
        value => format!("{:?}", value.to_f64() as f32),
    };
    if read_real(&decimal, dtype) == Some(bits) { decimal } else { format!("{bits:#x}") }
}

impl Display for Literal {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (dtype, part) = (self.ty().dtype, self.ty().dtype.real());
        let stored = (0..self.bytes().len() / dtype.bytes()).map(|position| self.bits(position));
        let elements = stored.map(|bits| {
            if !dtype.is_complex() {
                return write_real(bits, dtype);
            }
            let (real, imaginary) = (bits % (1 << part.bits()), bits >> part.bits());
            format!("({}, {})", write_real(real, part), write_real(imaginary, part))
        });
        write!(f, "{}{{{}}}", self.ty(), elements.format(", "))
    }
}

impl Display for Scalar {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Scalar::Int(value) => write!(f, "{value}"),
            Scalar::Float(value) => write!(f, "{value:?}"),
            Scalar::Complex(Complex64 { re, im }) => write!(f, "({re:?}, {im:?})"),
        }
    }
}

impl Attribute for Literal {
    fn print(&self, printer: &mut Printer) -> fmt::Result {
        write!(printer, "{self}")
    }

    fn parse(parser: &mut Parser) -> Parsed<Self> {
        let start = *parser;
        let ty = TensorType::parse(parser)?;
        let part = ty.dtype.real();
        let what = format!("a number that fits {part}");
        let real = |parser: &mut Parser| parser.word_as(&what, |word| read_real(word, part));
        let elements = parser.list(["{", "}"], |parser| {
            if !ty.dtype.is_complex() {
                return real(parser);
            }
            let start = *parser;
            match parser.list(["(", ")"], real)?[..] {
                [real, imaginary] => Ok(real | imaginary << part.bits()),
                _ => Err(start.expected("two parts")),
            }
        })?;
        match elements[..] {
            [only] => Ok(Literal::splat_bits(ty, only)),
            _ if elements.len() == ty.elements() => Ok(Literal::from_bits(ty, |at| elements[at])),
            _ => Err(start.error(format!("{} elements do not make a {ty}", elements.len()))),
        }
    }
}
