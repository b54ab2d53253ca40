//! The parts of a kernel that works on tiles, which products, attention and recurrences share.
//!
//! An `Operand` is any expression of a nest, seen as a matrix over two `Axis`es. A group stages a
//! tile of it in shared memory, in the `Layout` that the multiply reads, and a `Ring` of stages lets
//! the next tiles arrive meanwhile. An operand that is more than a load is computed on its way in.
//!
//! What hangs over the end of the summed axis is staged as zero, so no multiply needs a mask. Nothing
//! here chooses sizes.

mod axis;
mod layout;
pub mod mma;
mod operand;
mod ring;
mod staging;

pub use self::axis::{Axis, advance, divide};
pub use self::layout::{ALIGNMENT_WORDS, Format, LOCAL, Layout, SHARED, Tile};
pub use self::operand::{Operand, summing_order};
pub use self::ring::{Copies, Ring};
pub use self::staging::{Fetched, Source, copy};
