//! What each operator says of itself. One definition gives both that and its Rust types.

use std::sync::LazyLock;

use serde::Serialize;
use smallvec::SmallVec;

use super::block::{Field, Parameter, Resource, Type, Words, block_bytes};
use super::{
    AnyPrepared, Convolution, Decompression, Gemm, MeanVarianceNormalization, Pooling, TensorCopy,
};
use crate::{Device, Result};

pub(super) type Resources<'a> = SmallVec<[Resource<'a>; 8]>;

/// The parameters of an operator's creation.
pub trait Operator {
    type Initialization<'a>;
    type Execution<'a>;

    fn description() -> &'static Description;

    #[doc(hidden)]
    fn create(&self, device: &Device) -> Result<AnyPrepared>;
    #[doc(hidden)]
    fn initialization_resources<'a>(given: &Self::Initialization<'a>) -> Resources<'a>;
    #[doc(hidden)]
    fn execution_resources<'a>(given: &Self::Execution<'a>) -> Resources<'a>;
}

#[derive(Debug, Serialize)]
pub struct Description {
    /// It never changes, and is never given to another operator.
    pub id: u32,
    pub name: &'static str,
    pub summary: &'static str,
    pub creation: Block,
    pub initialization: Block,
    pub execution: Block,
    #[serde(skip)]
    pub(super) create: fn(&Device, &Self, &[u8]) -> Result<AnyPrepared>,
}

/// The parameters of one stage.
#[derive(Debug, Serialize)]
pub struct Block {
    pub bytes: usize,
    pub parameters: Vec<Parameter>,
}

/// Every operator, in the order of their ids. Each runs on every device.
pub fn catalogue() -> &'static [&'static Description] {
    static ALL: LazyLock<[&Description; 6]> = LazyLock::new(|| {
        [
            Convolution::description(),
            Gemm::description(),
            MeanVarianceNormalization::description(),
            Pooling::description(),
            TensorCopy::description(),
            Decompression::description(),
        ]
    });
    &*ALL
}

impl Description {
    /// Creates the operator from a block that is laid out as [`Self::creation`] says.
    pub fn create(&self, device: &Device, block: &[u8]) -> Result<AnyPrepared> {
        (self.create)(device, self, block)
    }
}

impl Block {
    pub(super) fn new(parameters: Vec<Parameter>) -> Self {
        Self { bytes: block_bytes(&parameters), parameters }
    }

    pub(super) fn of_record<T: Field>() -> Self {
        let Type::Record { fields, .. } = T::ty() else { unreachable!("an operator is a record") };
        Self::new(fields)
    }
}

pub(super) fn create_from_block<O: Operator + Field>(
    device: &Device,
    of: &Description,
    block: &[u8],
) -> Result<AnyPrepared> {
    Words::new(of.name, block, of.creation.bytes)?.field::<O>(of.name)?.create(device)
}

/// Defines an operator's three structs and its description. Its `compile` method makes it.
macro_rules! operator {
    (
        $id:literal, $text:literal,
        #[doc = $summary:literal] $(#[$meta:meta])*
        $name:ident $creation:tt
        $initialization:ident { $($early_direction:ident $early:ident),* }
        $execution:ident { $($late_direction:ident $late:ident),* }
    ) => {
        record! { #[doc = $summary] $(#[$meta])* $name $creation }
        operator!(@stage $initialization { $($early_direction $early,)* Output persistent });
        operator!(@stage $execution { $($late_direction $late,)* Input persistent });

        impl Operator for $name {
            type Initialization<'a> = $initialization<'a>;
            type Execution<'a> = $execution<'a>;

            fn description() -> &'static Description {
                static OWN: LazyLock<Description> = LazyLock::new(|| Description {
                    id: $id,
                    name: $text,
                    summary: $summary.trim(),
                    creation: Block::of_record::<$name>(),
                    initialization: $initialization::block(),
                    execution: $execution::block(),
                    create: create_from_block::<$name>,
                });
                &OWN
            }

            fn create(&self, device: &Device) -> Result<AnyPrepared> {
                self.compile(device, Self::description())
            }

            fn initialization_resources<'a>(given: &Self::Initialization<'a>) -> Resources<'a> {
                given.resources()
            }

            fn execution_resources<'a>(given: &Self::Execution<'a>) -> Resources<'a> {
                given.resources()
            }
        }
    };
    (@stage $name:ident { $($direction:ident $field:ident),* }) => {
        /// An array for each tensor that belongs to this stage. `persistent` is an `Array<u8>` of
        /// the operator's `persistent_bytes`, or else the operator keeps its own.
        #[derive(Clone, Copy, Default)]
        pub struct $name<'a> {
            $(pub $field: Resource<'a>,)*
            /// A `Scratch` of at least the operator's `temporary_bytes`, or else the stream's is used.
            pub temporary: Resource<'a>,
        }

        impl<'a> $name<'a> {
            fn block() -> Block {
                let fields = [$((stringify!($field), Direction::$direction),)* ("temporary", Direction::InputOutput)];
                Block::new(lay_out(fields.map(|(name, direction)| (name, Type::Resource, direction))))
            }

            fn resources(&self) -> Resources<'a> {
                Resources::from_slice(&[$(self.$field,)* self.temporary])
            }
        }
    };
}
pub(super) use operator;
