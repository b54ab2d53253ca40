//! Where a view's elements are in its array.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use itertools::Itertools;
use millstream_graph::Dims;
pub(crate) use millstream_graph::Structure;
use smallvec::SmallVec;

use crate::array::Slot;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Axis {
    pub size: usize,
    pub stride: i64,
}

#[derive(Clone, Debug, Hash)]
pub(crate) struct Layout {
    /// Where the element at the origin is, or would be if it were stored.
    pub offset: i64,
    pub axes: SmallVec<[Axis; 4]>,
    /// For a matrix, whose axes are a batch, the rows and the columns.
    pub storage: Option<Storage>,
}

/// Every way in which the BLAS stores a matrix. Element `(i, j)` is stored if `j - i` is in
/// `-below..=above`, at the place that its strides give plus `packed` times `i(i+1)/2` and `j(j+1)/2`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Storage {
    pub below: usize,
    pub above: usize,
    pub packed: [i64; 2],
    pub structure: Structure,
    pub conjugate: bool,
    /// Which of the rows and the columns are a vector's one.
    pub thin: [bool; 2],
    /// Whether its leading dimension is less than a column needs.
    pub cramped: bool,
}

/// In few words, since every call hashes it.
impl Hash for Storage {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Self { below, above, packed, structure, conjugate, thin, cramped } = *self;
        let bytes = [
            packed[0] as u8,
            packed[1] as u8,
            conjugate.into(),
            thin[0].into(),
            thin[1].into(),
            cramped.into(),
            0,
            0,
        ];
        (below, above, structure, u64::from_le_bytes(bytes)).hash(state);
    }
}

/// A view, as a call's argument.
pub(crate) struct Operand<'a> {
    pub name: &'static str,
    pub slot: &'a Arc<Slot>,
    pub layout: Layout,
    pub written: bool,
}

impl Operand<'_> {
    pub fn written(self) -> Self {
        Self { written: true, ..self }
    }
}

impl Layout {
    pub fn row_major(shape: &[usize]) -> Self {
        let mut stride = 1i64;
        let axes = shape.iter().rev().map(|&size| {
            let axis = Axis { size, stride };
            stride = stride.saturating_mul(size.try_into().unwrap_or(i64::MAX));
            axis
        });
        let mut axes: SmallVec<_> = axes.collect();
        axes.reverse();
        Self { offset: 0, axes, storage: None }
    }

    pub fn shape(&self) -> Dims {
        self.axes.iter().map(|axis| axis.size).collect()
    }

    pub fn elements(&self) -> usize {
        self.axes.iter().fold(1, |elements, axis| elements.saturating_mul(axis.size))
    }

    pub fn is_column_major(&self) -> bool {
        self.storage.is_some_and(|Storage { packed, .. }| {
            packed[1] != 0 || packed[0] == 0 && self.axes[1].stride < self.axes[2].stride
        })
    }

    /// Whether some element is not stored.
    pub fn is_partial(&self) -> bool {
        self.storage.is_some_and(|storage| {
            storage.below < self.axes[1].size.saturating_sub(1)
                || storage.above < self.axes[2].size.saturating_sub(1)
        })
    }

    /// The lowest and the highest place of any stored element.
    pub fn reach(&self) -> (i128, i128) {
        let spans = |axes: &[Axis]| {
            let spans =
                axes.iter().map(|axis| (axis.size as i128 - 1).saturating_mul(axis.stride.into()));
            spans.fold((i128::from(self.offset), i128::from(self.offset)), |(low, high), span| {
                (low.saturating_add(span.min(0)), high.saturating_add(span.max(0)))
            })
        };
        let Some(storage) = self.storage.filter(|_| self.is_partial()) else {
            return spans(&self.axes);
        };
        // Places rise along each row and each column of what is stored.
        let [rows, columns] = [1, 2].map(|axis| self.axes[axis].size - 1);
        let last = [
            rows.min(columns.saturating_add(storage.below)),
            columns.min(rows.saturating_add(storage.above)),
        ];
        let places = (0..2).map(|axis| {
            let at = last[axis] as i128;
            at.saturating_mul(self.axes[axis + 1].stride.into())
                .saturating_add(at * (at + 1) / 2 * i128::from(storage.packed[axis]))
        });
        let (low, high) = spans(&self.axes[..1]);
        (low, places.fold(high, i128::saturating_add))
    }

    /// The positions of the axes that are longer than one, from the longest stride to the shortest.
    pub fn by_stride(&self) -> Vec<usize> {
        let long = (0..self.axes.len()).filter(|&axis| self.axes[axis].size > 1);
        long.sorted_by_key(|&axis| std::cmp::Reverse(self.axes[axis].stride.unsigned_abs()))
            .collect()
    }

    /// Whether each axis steps over all that the faster ones span, so that no two elements meet.
    pub fn is_nested(&self) -> bool {
        let mut axes: SmallVec<[Axis; 4]> =
            self.axes.iter().copied().filter(|axis| axis.size > 1).collect();
        axes.sort_unstable_by_key(|axis| axis.stride.unsigned_abs());
        let span = axes.iter().try_fold(1, |span, axis| {
            let stride = u128::from(axis.stride.unsigned_abs());
            (stride >= span)
                .then(|| span.saturating_add(stride.saturating_mul(axis.size as u128 - 1)))
        });
        span.is_some() && self.storage.is_none_or(|storage| storage.packed == [0, 0])
    }

    /// Whether two of its stored elements may be at one place.
    pub fn overlaps_itself(&self) -> bool {
        if self.storage.is_none()
            || !self.is_partial() && self.axes[1..].iter().any(|axis| axis.size > 1)
        {
            return !self.is_nested();
        }
        // Within one matrix, the check of its leading dimension has kept them apart.
        let mut first = self.clone();
        let batch = std::mem::replace(&mut first.axes[0], Axis { size: 1, stride: 0 });
        let (low, high) = first.reach();
        batch.size > 1 && i128::from(batch.stride.unsigned_abs()) <= high - low
    }
}
