//! A tensor, described before there is an array for it.

use millstream_graph::DType;

use super::block::{Direction, Field, Type, Words, lay_out, record};
use crate::layout::{self, Axis};
use crate::{Result, require};

pub(super) const MAX_RANK: usize = 5;

record! {
    /// A tensor's type, and where its elements lie in an array. Axes are in the order that
    /// [`dnn`](crate::dnn) uses, whatever their order in memory.
    Layout {
        dtype: DType,
        /// Up to five. Later sizes and strides are ignored.
        rank: usize,
        sizes: [usize; MAX_RANK],
        /// In elements. They may be negative, or zero in an input.
        strides: [isize; MAX_RANK],
        /// Where the element at the origin is.
        offset: usize,
        /// The elements that its array has. Zero means as few as hold the tensor.
        array_len: usize,
        /// Whether its array is given at initialisation, and not at each execution.
        is_fixed: bool,
    }
}

impl Layout {
    /// Row-major, and filling its array. More than five axes are refused at creation.
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        let axes = layout::Layout::row_major(shape).axes;
        Self::strided(
            dtype,
            &axes.iter().map(|axis| (axis.size, axis.stride as isize)).collect::<Vec<_>>(),
        )
    }

    /// Each axis as its size and its stride.
    pub fn strided(dtype: DType, axes: &[(usize, isize)]) -> Self {
        let axis = |at: usize| axes.get(at).copied().unwrap_or_default();
        let (sizes, strides) =
            (std::array::from_fn(|at| axis(at).0), std::array::from_fn(|at| axis(at).1));
        Self { dtype, rank: axes.len(), sizes, strides, offset: 0, array_len: 0, is_fixed: false }
    }

    /// Axis `i` of the result is axis `order[i]` of this. `[0, 2, 3, 1]` views NCHW as images.
    ///
    /// # Panics
    /// If there is no such axis.
    #[must_use]
    pub fn permute(mut self, order: &[usize]) -> Self {
        let (sizes, strides) = (self.sizes, self.strides);
        for (to, &from) in order.iter().enumerate() {
            (self.sizes[to], self.strides[to]) = (sizes[..self.rank][from], strides[from]);
        }
        self
    }

    #[must_use]
    pub fn fixed(self) -> Self {
        Self { is_fixed: true, ..self }
    }

    /// The view, and the length of its array.
    pub(super) fn view(&self, call: &str, name: &str) -> Result<(layout::Layout, usize)> {
        require!(
            self.rank <= MAX_RANK,
            "{call}: {name} has {} axes, and may have {MAX_RANK}",
            self.rank
        );
        let axes =
            (0..self.rank).map(|at| Axis { size: self.sizes[at], stride: self.strides[at] as i64 });
        let offset = self.offset.try_into().unwrap_or(i64::MAX);
        let view = layout::Layout { offset, axes: axes.collect(), storage: None };
        let len = match self.array_len {
            0 if view.elements() > 0 => view.reach().1.clamp(0, i64::MAX.into()) as usize + 1,
            len => len,
        };
        Ok((view, len))
    }
}
