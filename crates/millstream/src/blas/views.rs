//! Vectors and matrices in arrays.

use smallvec::SmallVec;

use crate::layout::{Axis, Layout, Operand, Storage, Structure};
use crate::{Array, Element};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Triangle {
    Upper,
    Lower,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Diagonal {
    Stored,
    /// All ones, and never read.
    Unit,
}

/// A matrix in an array, or a batch of them. A call checks that it lies inside the array.
pub struct Matrix<'a, T> {
    array: &'a Array<T>,
    offset: i64,
    axes: [Axis; 3],
    storage: Storage,
}

/// Evenly spaced elements of an array. `&array` converts to all of them.
pub struct Vector<'a, T>(Matrix<'a, T>);

fn signed(size: usize) -> i64 {
    size.try_into().unwrap_or(i64::MAX)
}

impl<'a, T: Element> Matrix<'a, T> {
    /// Each column starts `leading` elements after the one before.
    pub fn with_leading(array: &'a Array<T>, rows: usize, columns: usize, leading: usize) -> Self {
        let axes = [(1, 0), (rows, 1), (columns, signed(leading))]
            .map(|(size, stride)| Axis { size, stride });
        let (structure, thin) = (Structure::General, [false; 2]);
        let storage = Storage {
            below: usize::MAX,
            above: usize::MAX,
            packed: [0; 2],
            structure,
            conjugate: false,
            thin,
            cramped: leading < rows,
        };
        Self { array, offset: 0, axes, storage }
    }

    pub fn column_major(array: &'a Array<T>, rows: usize, columns: usize) -> Self {
        Self::with_leading(array, rows, columns, rows)
    }

    pub fn row_major(array: &'a Array<T>, rows: usize, columns: usize) -> Self {
        Self::column_major(array, columns, rows).transpose()
    }

    /// The BLAS's band storage: each column holds its elements from `above` the diagonal to `below`
    /// it, and starts `leading` elements after the one before.
    pub fn banded(
        array: &'a Array<T>,
        [rows, columns]: [usize; 2],
        [below, above]: [usize; 2],
        leading: usize,
    ) -> Self {
        let mut matrix = Self::with_leading(array, rows, columns, leading).offset(above);
        matrix.axes[2].stride -= 1;
        (matrix.storage.below, matrix.storage.above) = (below, above);
        matrix.storage.cramped = leading <= below.saturating_add(above);
        matrix
    }

    /// The BLAS's packed storage: the columns of one triangle, with no gaps. The rest is zero.
    pub fn packed(array: &'a Array<T>, side: usize, triangle: Triangle) -> Self {
        let (leading, sign) = if triangle == Triangle::Upper { (0, 1) } else { (side, -1) };
        let mut matrix =
            Self::with_leading(array, side, side, leading).only(triangle, Structure::General);
        (matrix.storage.packed, matrix.storage.cramped) = ([0, sign], false);
        matrix
    }

    /// Moves the matrix on by this many elements.
    #[must_use]
    pub fn offset(self, elements: usize) -> Self {
        Self { offset: self.offset.saturating_add(signed(elements)), ..self }
    }

    /// `count` matrices, each `stride` elements after the one before.
    #[must_use]
    pub fn batch(mut self, count: usize, stride: usize) -> Self {
        self.axes[0] = Axis { size: count, stride: signed(stride) };
        self
    }

    #[must_use]
    pub fn transpose(mut self) -> Self {
        let storage = &mut self.storage;
        self.axes.swap(1, 2);
        storage.packed.reverse();
        storage.thin.reverse();
        (storage.below, storage.above) = (storage.above, storage.below);
        self
    }

    #[must_use]
    pub fn conjugate(mut self) -> Self {
        self.storage.conjugate ^= T::DTYPE.is_complex();
        self
    }

    /// The conjugate transpose.
    #[must_use]
    pub fn adjoint(self) -> Self {
        self.transpose().conjugate()
    }

    /// Only this triangle is stored, and the other mirrors it.
    #[must_use]
    pub fn symmetric(self, triangle: Triangle) -> Self {
        self.only(triangle, Structure::Symmetric)
    }

    /// Only this triangle is stored, the other is its conjugate, and the diagonal is real.
    #[must_use]
    pub fn hermitian(self, triangle: Triangle) -> Self {
        self.only(
            triangle,
            if T::DTYPE.is_complex() { Structure::Hermitian } else { Structure::Symmetric },
        )
    }

    /// Only this triangle is stored, and the other is zero.
    #[must_use]
    pub fn triangular(self, triangle: Triangle, diagonal: Diagonal) -> Self {
        let is_unit = diagonal == Diagonal::Unit;
        self.only(triangle, if is_unit { Structure::UnitTriangular } else { Structure::Triangular })
    }

    fn only(mut self, triangle: Triangle, structure: Structure) -> Self {
        *if triangle == Triangle::Upper {
            &mut self.storage.below
        } else {
            &mut self.storage.above
        } = 0;
        self.storage.structure = structure;
        self
    }

    pub fn rows(&self) -> usize {
        self.axes[1].size
    }

    pub fn columns(&self) -> usize {
        self.axes[2].size
    }

    pub(super) fn named(&self, name: &'static str) -> Operand<'a> {
        let axes = SmallVec::from_slice(&self.axes);
        let layout = Layout { offset: self.offset, axes, storage: Some(self.storage) };
        Operand { name, slot: &self.array.slot, layout, written: false }
    }

    pub(super) fn structure(&self) -> Structure {
        self.storage.structure
    }
}

impl<'a, T: Element> Vector<'a, T> {
    /// `len` elements, `stride` apart. As in the BLAS, a negative stride takes them from the last
    /// to the first, which is at the array's start.
    pub fn new(array: &'a Array<T>, len: usize, stride: isize) -> Self {
        let mut column = Matrix::column_major(array, len, 1);
        column.axes[1].stride = stride as i64;
        column.storage.thin = [false, true];
        Self(column.offset(len.saturating_sub(1).saturating_mul(stride.min(0).unsigned_abs())))
    }

    /// Moves the vector on by this many elements.
    #[must_use]
    pub fn offset(self, elements: usize) -> Self {
        Self(self.0.offset(elements))
    }

    #[must_use]
    pub fn conjugate(self) -> Self {
        Self(self.0.conjugate())
    }

    /// The matrix with this one column.
    pub fn column(self) -> Matrix<'a, T> {
        self.0
    }

    /// A vector of one element, as a matrix that is never padded.
    pub(super) fn single(mut self) -> Matrix<'a, T> {
        self.0.storage.thin = [true, true];
        self.0
    }
}

impl<'a, T: Element> From<&'a Array<T>> for Vector<'a, T> {
    fn from(array: &'a Array<T>) -> Self {
        Self::new(array, array.len(), 1)
    }
}

impl<T> Clone for Matrix<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Matrix<'_, T> {}

impl<T> Clone for Vector<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Vector<'_, T> {}
