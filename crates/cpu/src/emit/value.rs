//! LLVM's types and operands, and how they are spelt.

use std::fmt::{self, Display, Formatter};

use itertools::Itertools;
use millstream_kernel::{Scalar, Type};

/// Half types are held as their bits, so that LLVM never calls a library to handle them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Element {
    Int(u32),
    Half,
    Float,
    Double,
    Pointer,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ty {
    pub element: Element,
    pub lanes: u16,
}

impl Ty {
    pub const BOOL: Self = Self::int(1);
    pub const I32: Self = Self::int(32);
    pub const I64: Self = Self::int(64);
    pub const POINTER: Self = Self { element: Element::Pointer, lanes: 1 };

    pub const fn int(bits: u32) -> Self {
        Self { element: Element::Int(bits), lanes: 1 }
    }

    pub fn of(self, element: Element) -> Self {
        Self { element, ..self }
    }

    pub fn times(self, lanes: u16) -> Self {
        Self { lanes, ..self }
    }

    pub fn element_bits(self) -> u32 {
        match self.element {
            Element::Int(bits) => bits,
            Element::Half => 16,
            Element::Float => 32,
            Element::Double | Element::Pointer => 64,
        }
    }

    /// Integers of the same size.
    pub fn as_bits(self) -> Self {
        self.of(Element::Int(self.element_bits()))
    }

    pub fn constant(self, bits: u64) -> Value {
        Value { ty: self, name: Name::Constant(bits & u64::MAX >> (64 - self.element_bits())) }
    }

    pub fn poison(self) -> Value {
        Value { ty: self, name: Name::Poison }
    }

    /// Its part in the name of an overloaded intrinsic.
    pub fn suffix(self) -> String {
        let vector = if self.lanes > 1 { format!("v{}", self.lanes) } else { String::new() };
        match self.element {
            Element::Int(bits) => format!(".{vector}i{bits}"),
            Element::Pointer => format!(".{vector}p0"),
            _ => format!(".{vector}f{}", self.element_bits()),
        }
    }
}

impl From<Type> for Ty {
    fn from(ty: Type) -> Self {
        let element = match ty.scalar {
            Scalar::F32 => Element::Float,
            Scalar::F64 => Element::Double,
            other => Element::Int(other.bits()),
        };
        Self { element, lanes: ty.lanes }
    }
}

impl Display for Element {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(bits) => write!(f, "i{bits}"),
            Self::Half => f.write_str("half"),
            Self::Float => f.write_str("float"),
            Self::Double => f.write_str("double"),
            Self::Pointer => f.write_str("ptr"),
        }
    }
}

impl Display for Ty {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.lanes {
            1 => self.element.fmt(f),
            lanes => write!(f, "<{lanes} x {}>", self.element),
        }
    }
}

/// An operand. It prints with its type, and its `bare` form without.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Value {
    pub ty: Ty,
    pub name: Name,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Name {
    Numbered(u32),
    Parameter(&'static str),
    /// The same bits in every lane.
    Constant(u64),
    LaneIndex,
    Poison,
}

pub(super) struct Bare(Value);

impl Value {
    pub fn bare(self) -> Bare {
        Bare(self)
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.ty, self.bare())
    }
}

impl Display for Bare {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Value { ty, name } = self.0;
        let lane = ty.times(1);
        match name {
            Name::Numbered(number) => write!(f, "%v{number}"),
            Name::Parameter(name) => write!(f, "%{name}"),
            Name::Poison => f.write_str("poison"),
            Name::LaneIndex => {
                write!(
                    f,
                    "<{}>",
                    (0..ty.lanes).map(|index| lane.constant(index.into())).format(", ")
                )
            }
            Name::Constant(bits) if ty.lanes > 1 => write!(f, "splat ({})", lane.constant(bits)),
            Name::Constant(bits) => match ty.element {
                Element::Int(_) => bits.fmt(f),
                _ => write!(f, "bitcast ({} {bits} to {ty})", ty.as_bits()),
            },
        }
    }
}
