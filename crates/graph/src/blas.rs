//! A call of the BLAS on matrices that lie in flat tensors.

use crate::Region;

/// Its `body` is its meaning. The other fields describe that body to a library which could run it.
///
/// Inputs: the tensor that holds the result; `beta` and then each `alpha`, as their real parts or
/// pairs of parts; u32 words that hold the matrices' origins; a tensor for each factor. The result
/// is the first input, with the matrix replaced.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Blas {
    pub call: BlasCall,
    pub body: Region,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BlasCall {
    pub routine: BlasRoutine,
    /// Neither transposed nor conjugated.
    pub result: StoredMatrix,
    pub factors: Vec<StoredMatrix>,
    /// Whether a triangular factor is on the right of the result.
    pub right: bool,
    pub alpha_is_one: bool,
    pub beta_is_one: bool,
}

/// What becomes of the result `c`, with factors `a` and `b`. A zero `beta` keeps it from being read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum BlasRoutine {
    /// `alpha a b + beta c`
    Product,
    /// `alpha a a' + beta c`, or `alpha a b' + alpha' b a' + beta c`. A prime is the transpose for
    /// a symmetric `c`, and the adjoint for a Hermitian one.
    Update,
    /// `alpha a c`, for a triangular `a`.
    Multiply,
    /// `alpha inverse(a) c`, for a triangular `a`.
    Solve,
}

/// What the elements that a matrix does not store are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Structure {
    General,
    Symmetric,
    Hermitian,
    Triangular,
    /// With ones on its diagonal, whatever is stored there.
    UnitTriangular,
}

/// Column `j` holds the rows from `j - above` to `j + below`, and `transposed` applies after that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StoredMatrix {
    pub rows: usize,
    pub columns: usize,
    /// Where the first element is, counted from the origin.
    pub offset: usize,
    /// The word that holds the origin, if that is not zero.
    pub origin: Option<usize>,
    /// One, unless there is one column.
    pub row_stride: i64,
    /// `None` for a triangle whose columns have no gaps between them.
    pub column_stride: Option<usize>,
    pub below: usize,
    pub above: usize,
    pub structure: Structure,
    pub transposed: bool,
    pub conjugate: bool,
}

impl Structure {
    pub fn is_mirrored(self) -> bool {
        matches!(self, Self::Symmetric | Self::Hermitian)
    }

    pub fn is_triangular(self) -> bool {
        matches!(self, Self::Triangular | Self::UnitTriangular)
    }
}

impl StoredMatrix {
    /// Its rows and columns, after any transposition.
    pub fn shape(&self) -> [usize; 2] {
        if self.transposed { [self.columns, self.rows] } else { [self.rows, self.columns] }
    }

    /// Whether it stores every element.
    pub fn is_whole(&self) -> bool {
        [self.below + 1, self.above + 1] == [self.rows, self.columns]
    }

    /// Whether it stores just one whole triangle.
    pub fn is_triangle(&self) -> bool {
        self.rows == self.columns
            && self.below.min(self.above) == 0
            && self.below.max(self.above) + 1 == self.rows
    }

    /// Whether it is one column or one row of plain elements.
    pub fn is_vector(&self) -> bool {
        self.columns == 1 && self.is_whole() && self.structure == Structure::General
    }

    /// The lowest and the highest place of a stored element, counted from the origin.
    pub fn reach(&self) -> [i128; 2] {
        let row = (self.rows - 1).min(self.columns - 1 + self.below) as i128;
        let column = (self.columns - 1).min(self.rows - 1 + self.above) as i128;
        let start = self.column_stride.map_or(column * (column + 1) / 2, |it| column * it as i128);
        let (offset, down) = (self.offset as i128, row * i128::from(self.row_stride));
        [offset + down.min(0), offset + start + down.max(0)]
    }
}

impl BlasCall {
    /// The multiplications that it stands for, within a factor of two.
    pub fn work(&self) -> usize {
        let stored = |of: &StoredMatrix| of.columns * of.rows.min(of.below + of.above + 1);
        let (result, first) = (&self.result, &self.factors[0]);
        match self.routine {
            BlasRoutine::Update => stored(result).saturating_mul(first.shape()[1]),
            _ => stored(first).saturating_mul(result.shape()[usize::from(!self.right)]),
        }
    }
}
