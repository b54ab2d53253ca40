//! Instructions that feed and run NVIDIA's tensor cores.
//!
//! They stay in the order in which they were written. Fragments are spread over a subgroup's 32
//! threads as PTX's `mma.m16n8k16` spreads them (`m16n8k8` for TF32), with operands packed in `U32`s.

use smallvec::{SmallVec, smallvec};

use crate::ir::{Access, Reg, Scalar};

/// The bytes in a row of a [`Tile`].
pub const TILE_ROW_BYTES: usize = 128;

/// A place in a local that holds rows of 128 bytes, where the 16-byte piece `p` of row `r` is
/// stored as piece `p ^ (r % 8)`. Such a local's size is a multiple of 1024 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub local: u32,
    /// The element where the tile would start without the swizzle, in a row that is a multiple of 8.
    pub index: Reg,
    /// `None` if rows run along the summed axis. Otherwise they run along the free axis, and this is
    /// the distance in bytes from one row's worth of that axis to the next.
    pub transposed: Option<u32>,
}

/// The left operand of an asynchronous product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Left {
    Tile(Tile),
    /// Each subgroup's own 16 rows.
    Fragment(Reg),
}

/// Work that proceeds in the background, in batches that finish in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Queue {
    Copies,
    Products,
}

/// Rows in a local of `U32`s, `pitch` words apart. Each starts at a multiple of 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    pub local: u32,
    pub pitch: u32,
}

/// What a subgroup does with cooperative matrices: squares that its threads hold in a layout that
/// only the driver knows. One passes for an `F32`, which only loops and these ops may touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MatrixOp {
    /// Sums, which are always `F32`s.
    Zero { size: u8 },
    /// Takes the index of the first word.
    Load { from: Rows, size: u8, input: Scalar, is_left: bool, transposed: bool },
    /// Takes the left operand, the right one and the sums.
    MultiplyAdd,
    /// Takes the index of the first word, and the sums.
    Store(Rows),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TensorOp {
    /// Only for a target that has cooperative matrices, and the only kind that it takes.
    Matrix { op: MatrixOp, result: Option<Reg>, operands: SmallVec<[Reg; 3]> },
    /// Starts copying 4, 8 or 16 aligned bytes from a buffer to a local: zeros if `from` is masked off.
    Copy { to: Access, from: Access, bytes: u8 },
    /// Closes the current batch.
    Commit(Queue),
    /// Waits until no more than this many of the thread's batches are unfinished.
    Wait(Queue, u8),
    /// Lets asynchronous products see what this thread has put in locals, after the next barrier.
    PublishLocals,
    /// Lets asynchronous products see the values that this thread has computed.
    PublishValues,
    /// Loads four 8x8 matrices of 16-bit elements. Thread `8 * i + r` gives row `r` of matrix `i`.
    LoadMatrices { result: Reg, local: u32, index: Reg, transposed: bool },
    /// `sum + left * right` for 16 rows and 8 columns. An `F32` input is cut to TF32.
    Multiply { result: Reg, input: Scalar, left: Reg, right: Reg, sum: Reg },
    /// Starts `sum + left * right` for 64 rows, shared by four subgroups, and twice as many columns
    /// as `sum` has lanes. It uses up `sum`. Until the batch is finished, `result` may only be
    /// carried by a loop, or be the `sum` of another product.
    MultiplyAsync { result: Reg, input: Scalar, left: Left, right: Tile, sum: Reg },
    /// Stores a `U32` that another group may be waiting for.
    Send { to: Access, value: Reg },
    /// Loads four `U32`s, each as it was before or after any `Send` to it. All the groups of a kernel
    /// that has this run at once.
    Receive { result: Reg, from: Access },
    /// A copy of `value`, made at this very point.
    Hold { result: Reg, value: Reg },
}

impl TensorOp {
    pub fn result(&self) -> Option<Reg> {
        self.clone().result_mut().copied()
    }

    pub fn result_mut(&mut self) -> Option<&mut Reg> {
        match self {
            Self::LoadMatrices { result, .. }
            | Self::Multiply { result, .. }
            | Self::Hold { result, .. }
            | Self::Receive { result, .. }
            | Self::MultiplyAsync { result, .. } => Some(result),
            Self::Matrix { result, .. } => result.as_mut(),
            _ => None,
        }
    }

    pub fn operands(&self) -> SmallVec<[Reg; 4]> {
        self.clone().operands_mut().into_iter().map(|operand| *operand).collect()
    }

    pub fn operands_mut(&mut self) -> SmallVec<[&mut Reg; 4]> {
        match self {
            Self::Matrix { operands, .. } => operands.iter_mut().collect(),
            Self::Copy { to, from, .. } => {
                [&mut to.index, &mut from.index].into_iter().chain(&mut from.mask).collect()
            }
            Self::LoadMatrices { index: operand, .. } | Self::Hold { value: operand, .. } => {
                smallvec![operand]
            }
            Self::Send { to, value } => smallvec![&mut to.index, value],
            Self::Receive { from, .. } => smallvec![&mut from.index],
            Self::Multiply { left, right, sum, .. } => smallvec![left, right, sum],
            Self::MultiplyAsync {
                left: Left::Fragment(left) | Left::Tile(Tile { index: left, .. }),
                right,
                sum,
                ..
            } => smallvec![left, &mut right.index, sum],
            Self::Commit(_) | Self::Wait(..) | Self::PublishLocals | Self::PublishValues => {
                smallvec![]
            }
        }
    }
}
