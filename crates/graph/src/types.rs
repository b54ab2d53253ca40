//! Element types and tensor types.

use std::fmt;

use itertools::Itertools;
use smallvec::SmallVec;

use crate::{Error, Result};

/// A shape, or a list of axes.
pub type Dims = SmallVec<[usize; 4]>;

/// An element type. Types narrower than a byte take a byte each, with the value in the low bits
/// and the other bits zero.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumString,
    strum::EnumIter,
)]
#[strum(serialize_all = "lowercase")]
pub enum DType {
    Bool,
    I2,
    I4,
    I8,
    I16,
    I32,
    I64,
    U2,
    U4,
    U8,
    U16,
    U32,
    U64,
    F4E2M1Fn,
    F8E3M4,
    F8E4M3,
    F8E4M3Fn,
    F8E4M3Fnuz,
    F8E4M3B11Fnuz,
    F8E5M2,
    F8E5M2Fnuz,
    F8E8M0Fnu,
    F16,
    Bf16,
    F32,
    F64,
    C64,
    C128,
}

impl DType {
    /// The bits that carry the value.
    pub fn bits(self) -> usize {
        use DType::*;
        match self {
            Bool => 1,
            I2 | U2 => 2,
            I4 | U4 | F4E2M1Fn => 4,
            I16 | U16 | F16 | Bf16 => 16,
            I32 | U32 | F32 => 32,
            I64 | U64 | F64 | C64 => 64,
            C128 => 128,
            _ => 8,
        }
    }

    /// The bytes that one element takes in memory.
    pub fn bytes(self) -> usize {
        self.bits().div_ceil(8)
    }

    pub fn is_signed(self) -> bool {
        (Self::I2..=Self::I64).contains(&self)
    }

    pub fn is_unsigned(self) -> bool {
        (Self::U2..=Self::U64).contains(&self)
    }

    pub fn is_integer(self) -> bool {
        self.is_signed() || self.is_unsigned()
    }

    pub fn is_float(self) -> bool {
        (Self::F4E2M1Fn..=Self::F64).contains(&self)
    }

    pub fn is_complex(self) -> bool {
        matches!(self, Self::C64 | Self::C128)
    }

    /// The type of a complex number's parts; any other type itself.
    pub fn real(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            other => other,
        }
    }

    /// The narrowest complex type that holds this floating-point or complex type.
    pub fn complex(self) -> Self {
        if self.real() == Self::F64 { Self::C128 } else { Self::C64 }
    }

    /// The type in which sums and products of this type accumulate.
    pub fn accumulator(self) -> Self {
        if self.is_float() && self.bits() < 32 { Self::F32 } else { self }
    }
}

/// A dense row-major tensor's element type and shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    pub dtype: DType,
    pub shape: Dims,
}

impl TensorType {
    pub const MAX_RANK: usize = 64;
    /// The limit on the product of a tensor's non-zero sizes. Counts of bytes then fit in an i64.
    pub const MAX_ELEMENTS: usize = 1 << 56;

    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into() }
    }

    pub fn scalar(dtype: DType) -> Self {
        Self::new(dtype, &[])
    }

    /// What stands for a StableHLO token. Effects keep the order of their nodes, so it is empty.
    pub fn token() -> Self {
        Self::new(DType::Bool, &[0])
    }

    /// Refuses a type beyond the limits. The sizes of any other can be multiplied safely.
    pub fn check(&self) -> Result<()> {
        if self.rank() > Self::MAX_RANK {
            let (rank, limit) = (self.rank(), Self::MAX_RANK);
            return Err(Error::Invalid(format!("rank {rank} is over the limit of {limit}")));
        }
        let size = self.shape.iter().fold(1usize, |all, &size| all.saturating_mul(size.max(1)));
        if size > Self::MAX_ELEMENTS {
            return Err(Error::Invalid(format!("a {self} is over the limit of 2^56 elements")));
        }
        Ok(())
    }

    /// The axes that are not among `axes`, in order.
    pub fn other_axes(&self, axes: &[usize]) -> Dims {
        (0..self.rank()).filter(|axis| !axes.contains(axis)).collect()
    }

    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self::new(dtype, &self.shape)
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.bytes()
    }

    /// The distance in elements between neighbours along each axis.
    pub fn strides(&self) -> Dims {
        (0..self.rank()).map(|axis| self.shape[axis + 1..].iter().product()).collect()
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype, self.shape.iter().format(","))
    }
}
