//! Parameter blocks: bytes that a caller fills in by the catalogue's offsets, and the Rust types
//! that they are read as. Each type describes itself.

use std::sync::Arc;

use millstream_graph::DType;
use serde::Serialize;

use crate::array::Slot;
use crate::dnn::{Activation, PoolingKind};
use crate::{Array, Error, Result, Scratch, require};

/// A block is a row of little-endian words of this size, with no gaps.
pub const WORD_BYTES: usize = 8;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Parameter {
    pub name: &'static str,
    #[serde(rename = "type")]
    pub ty: Type,
    pub direction: Direction,
    /// In bytes, from the start of the block or the record.
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Input,
    Output,
    InputOutput,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Type {
    /// An `i64`.
    Integer,
    /// An `f64`.
    Float,
    /// Zero or one.
    Flag,
    /// A position among the choices. New ones are only ever added at the end.
    Choice {
        choices: Vec<&'static str>,
    },
    /// A position in the list of resources that comes with the block, counted from one. Zero is none.
    Resource,
    List {
        count: usize,
        of: Box<Type>,
    },
    Record {
        name: &'static str,
        fields: Vec<Parameter>,
    },
    /// It is absent if all its bytes are zero.
    Optional {
        of: Box<Type>,
    },
}

impl Type {
    pub fn bytes(&self) -> usize {
        match self {
            Self::List { count, of } => count * of.bytes(),
            Self::Record { fields, .. } => block_bytes(fields),
            Self::Optional { of } => of.bytes(),
            _ => WORD_BYTES,
        }
    }
}

pub(super) fn block_bytes(parameters: &[Parameter]) -> usize {
    parameters.last().map_or(0, |last| last.offset + last.ty.bytes())
}

/// Puts parameters one after another.
pub(super) fn lay_out(
    fields: impl IntoIterator<Item = (&'static str, Type, Direction)>,
) -> Vec<Parameter> {
    let mut parameters = Vec::new();
    for (name, ty, direction) in fields {
        parameters.push(Parameter { name, ty, direction, offset: block_bytes(&parameters) });
    }
    parameters
}

/// What a stage is given: an [`Array`], a [`Scratch`] or, by default, nothing.
#[derive(Clone, Copy, Default)]
pub struct Resource<'a> {
    pub(super) array: Option<&'a Arc<Slot>>,
    pub(super) scratch: Option<&'a Scratch>,
}

impl<'a, T> From<&'a Array<T>> for Resource<'a> {
    fn from(array: &'a Array<T>) -> Self {
        Self { array: Some(&array.slot), scratch: None }
    }
}

impl<'a> From<&'a Scratch> for Resource<'a> {
    fn from(scratch: &'a Scratch) -> Self {
        Self { array: None, scratch: Some(scratch) }
    }
}

/// The unread part of a block whose size has been checked.
pub(super) struct Words<'a>(&'a [[u8; WORD_BYTES]]);

impl<'a> Words<'a> {
    pub fn new(name: &str, block: &'a [u8], bytes: usize) -> Result<Self> {
        require!(
            block.len() == bytes,
            "{name}: the block has {} bytes, and needs {bytes}",
            block.len()
        );
        Ok(Self(block.as_chunks().0))
    }

    pub fn next(&mut self) -> i64 {
        i64::from_le_bytes(*self.0.split_off_first().expect("the block has been checked"))
    }

    /// Reads a field, and names it in any error.
    pub fn field<T: Field>(&mut self, name: &str) -> Result<T> {
        T::read(self).map_err(|error| Error::Invalid(format!("{name}: {error}")))
    }

    fn choose<T: Copy>(&mut self, choices: &[(&str, T)]) -> Result<T> {
        let (word, count) = (self.next(), choices.len());
        let choice = usize::try_from(word).ok().and_then(|position| choices.get(position));
        choice
            .map(|choice| choice.1)
            .ok_or_else(|| Error::Invalid(format!("{word} is not one of the {count} choices")))
    }
}

pub(super) trait Field: Sized {
    fn ty() -> Type;
    fn read(words: &mut Words) -> Result<Self>;
}

/// Defines a struct that is also a record in a block.
macro_rules! record {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $ty:ty,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct $name {
            $($(#[$doc])* pub $field: $ty,)*
        }

        impl Field for $name {
            fn ty() -> Type {
                let fields = lay_out([$((stringify!($field), <$ty>::ty(), Direction::Input)),*]);
                Type::Record { name: stringify!($name), fields }
            }

            fn read(words: &mut Words) -> Result<Self> {
                Ok(Self { $($field: words.field(stringify!($field))?),* })
            }
        }
    };
}
pub(super) use record;

macro_rules! words {
    ($($rust:ty: $ty:expr, $read:expr;)*) => {$(
        impl Field for $rust {
            fn ty() -> Type {
                $ty
            }

            fn read(words: &mut Words) -> Result<Self> {
                let read: fn(&mut Words) -> Result<Self> = $read;
                read(words)
            }
        }
    )*};
}

words! {
    isize: Type::Integer, |words| Ok(words.next() as isize);
    usize: Type::Integer, |words| {
        let word = words.next();
        word.try_into().map_err(|_| Error::Invalid(format!("{word} is negative")))
    };
    f64: Type::Float, |words| Ok(f64::from_bits(words.next() as u64));
    bool: Type::Flag, |words| words.choose(&[("no", false), ("yes", true)]);
    DType: choice(DTYPES), |words| words.choose(DTYPES);
    Activation: choice_with("Activation", ACTIVATIONS, "parameter", Type::Float), |words| {
        Ok(words.choose(ACTIVATIONS)?(f64::read(words)?))
    };
    PoolingKind: choice_with("PoolingKind", POOLINGS, "power", Type::Integer), |words| {
        let (kind, power) = (words.choose(POOLINGS)?, words.next());
        power.try_into().map(kind).map_err(|_| Error::Invalid(format!("{power} is not a power")))
    };
}

type Choices<T> = &'static [(&'static str, T)];

const DTYPES: Choices<DType> = {
    use DType::*;
    &[
        ("f32", F32),
        ("f16", F16),
        ("bf16", Bf16),
        ("f64", F64),
        ("i8", I8),
        ("u8", U8),
        ("i16", I16),
        ("u16", U16),
        ("i32", I32),
        ("u32", U32),
        ("i64", I64),
        ("u64", U64),
    ]
};

const ACTIVATIONS: Choices<fn(f64) -> Activation> = &[
    ("identity", |_| Activation::Identity),
    ("relu", |_| Activation::Relu),
    ("clipped_relu", Activation::ClippedRelu),
    ("leaky_relu", Activation::LeakyRelu),
    ("elu", Activation::Elu),
    ("band_pass", Activation::BandPass),
    ("sigmoid", |_| Activation::Sigmoid),
    ("tanh", |_| Activation::Tanh),
    ("gelu", |_| Activation::Gelu),
    ("silu", |_| Activation::Silu),
];

const POOLINGS: Choices<fn(u32) -> PoolingKind> = &[
    ("max", |_| PoolingKind::Max),
    ("average", |_| PoolingKind::Average),
    ("padded_average", |_| PoolingKind::PaddedAverage),
    ("lp", PoolingKind::Norm),
];

fn choice<T>(choices: Choices<T>) -> Type {
    Type::Choice { choices: choices.iter().map(|choice| choice.0).collect() }
}

/// A choice, and a number that some of the choices take.
fn choice_with<T>(name: &'static str, choices: Choices<T>, number: &'static str, ty: Type) -> Type {
    let fields = [("kind", choice(choices)), (number, ty)];
    Type::Record { name, fields: lay_out(fields.map(|(name, ty)| (name, ty, Direction::Input))) }
}

impl<T: Field + Copy + Default, const N: usize> Field for [T; N]
where
    Self: Default,
{
    fn ty() -> Type {
        Type::List { count: N, of: T::ty().into() }
    }

    fn read(words: &mut Words) -> Result<Self> {
        let mut list = Self::default();
        for element in &mut list {
            *element = T::read(words)?;
        }
        Ok(list)
    }
}

impl<T: Field> Field for Option<T> {
    fn ty() -> Type {
        Type::Optional { of: T::ty().into() }
    }

    fn read(words: &mut Words) -> Result<Self> {
        let (own, rest) = words.0.split_at(T::ty().bytes() / WORD_BYTES);
        words.0 = rest;
        own.as_flattened()
            .iter()
            .any(|&byte| byte != 0)
            .then(|| T::read(&mut Words(own)))
            .transpose()
    }
}
