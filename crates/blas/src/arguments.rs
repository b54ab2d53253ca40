//! Fortran's arguments: their checks, and their copies on the device.

use std::sync::LazyLock;

use millstream::blas::{Diagonal, Matrix, Side, Triangle, Vector};
use millstream::{Array, Element, Stream, default_device};

pub enum Failure {
    /// The position, from one, of the first argument that is wrong.
    Argument(i32),
    Device(millstream::Error),
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl From<millstream::Error> for Failure {
    fn from(error: millstream::Error) -> Self {
        Self::Device(error)
    }
}

/// Passes a wrong argument to the program's `xerbla`. The interface cannot return any other error,
/// so that ends the process, as the reference's own `xerbla` does.
pub fn report<T: Default>(routine: &str, failure: Failure) -> T {
    type Xerbla = unsafe extern "C" fn(*const u8, &i32, usize);
    // SAFETY: that is the type of any `xerbla`, with the length of its name as a hidden argument.
    let xerbla = unsafe { libloading::os::unix::Library::this().get::<Xerbla>("xerbla_") };
    match (failure, xerbla) {
        (Failure::Argument(position), Ok(xerbla)) => {
            let name = format!("{:6}", routine.to_uppercase());
            // SAFETY: the name has that length.
            unsafe { xerbla(name.as_ptr(), &position, name.len()) };
            return T::default();
        }
        (Failure::Argument(position), Err(_)) => {
            eprintln!("{routine}: argument {position} is wrong")
        }
        (Failure::Device(error), _) => eprintln!("{routine}: {error}"),
    }
    std::process::exit(1)
}

pub fn stream() -> Outcome<&'static Stream> {
    static STREAM: LazyLock<millstream::Result<Stream>> =
        LazyLock::new(|| Stream::new(&default_device()?));
    Ok(STREAM.as_ref().map_err(Clone::clone)?)
}

pub fn at_least(position: i32, value: &i32, least: usize) -> Outcome<usize> {
    usize::try_from(*value).ok().filter(|&value| value >= least).ok_or(Failure::Argument(position))
}

pub fn size(position: i32, value: &i32) -> Outcome<usize> {
    at_least(position, value, 0)
}

pub fn leading(position: i32, value: &i32, rows: usize) -> Outcome<usize> {
    at_least(position, value, rows.max(1))
}

pub fn stride(position: i32, value: &i32) -> Outcome<i32> {
    if *value == 0 { Err(Failure::Argument(position)) } else { Ok(*value) }
}

pub fn letter<T: Copy>(position: i32, letter: &u8, choices: &[(u8, T)]) -> Outcome<T> {
    let found = choices.iter().find(|(own, _)| own.eq_ignore_ascii_case(letter));
    found.map(|&(_, choice)| choice).ok_or(Failure::Argument(position))
}

pub fn triangle(position: i32, uplo: &u8) -> Outcome<Triangle> {
    letter(position, uplo, &[(b'U', Triangle::Upper), (b'L', Triangle::Lower)])
}

pub fn diagonal(position: i32, diag: &u8) -> Outcome<Diagonal> {
    letter(position, diag, &[(b'N', Diagonal::Stored), (b'U', Diagonal::Unit)])
}

pub fn side(position: i32, side: &u8) -> Outcome<Side> {
    letter(position, side, &[(b'L', Side::Left), (b'R', Side::Right)])
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transform {
    None,
    Transpose,
    Adjoint,
}

impl Transform {
    pub fn of(position: i32, trans: &u8) -> Outcome<Self> {
        letter(
            position,
            trans,
            &[(b'N', Self::None), (b'T', Self::Transpose), (b'C', Self::Adjoint)],
        )
    }

    /// The shape on the other side of the transform.
    pub fn shape(self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        if self == Self::None { [rows, columns] } else { [columns, rows] }
    }

    pub fn apply<T: Element>(self, matrix: Matrix<T>) -> Matrix<T> {
        match self {
            Self::None => matrix,
            Self::Transpose => matrix.transpose(),
            Self::Adjoint => matrix.adjoint(),
        }
    }
}

/// The address of one of the caller's arrays, which has the elements that the call's sizes imply.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Host<T>(*mut T);

#[derive(Clone, Copy)]
pub enum Shape {
    /// The length and the stride.
    Vector(usize, i32),
    /// The size and the leading dimension.
    Full([usize; 2], usize),
    /// The size, the diagonals below and above, and the leading dimension.
    Banded([usize; 2], [usize; 2], usize),
    Packed(usize, Triangle),
}

/// A copy on the device.
pub struct Staged<T> {
    host: Host<T>,
    array: Array<T>,
    shape: Shape,
}

impl<T: Element> Host<T> {
    pub fn stage(self, shape: Shape) -> Outcome<Staged<T>> {
        let span = |count: usize, pitch: usize, last: usize| {
            if count == 0 || last == 0 { 0 } else { (count - 1) * pitch + last }
        };
        let len = match shape {
            Shape::Vector(len, stride) => span(len, stride.unsigned_abs() as usize, 1),
            Shape::Full([rows, columns], leading) => span(columns, leading, rows),
            Shape::Banded([_, columns], [below, above], leading) => {
                span(columns, leading, below + above + 1)
            }
            Shape::Packed(side, _) => side * (side + 1) / 2,
        };
        let elements = match len {
            0 => &[],
            // SAFETY: the BLAS's caller promises this many elements.
            _ => unsafe { std::slice::from_raw_parts(self.0, len) },
        };
        Ok(Staged { host: self, array: Array::from_slice(stream()?.device(), elements)?, shape })
    }

    pub fn vector(self, len: usize, stride: i32) -> Outcome<Staged<T>> {
        self.stage(Shape::Vector(len, stride))
    }
}

impl<T: Element> Staged<T> {
    pub fn vector(&self) -> Vector<'_, T> {
        match self.shape {
            Shape::Vector(len, stride) => Vector::new(&self.array, len, stride as isize),
            _ => Vector::from(&self.array),
        }
    }

    pub fn matrix(&self) -> Matrix<'_, T> {
        match self.shape {
            Shape::Vector(..) => self.vector().column(),
            Shape::Full([rows, columns], leading) => {
                Matrix::with_leading(&self.array, rows, columns, leading)
            }
            Shape::Banded(size, band, leading) => Matrix::banded(&self.array, size, band, leading),
            Shape::Packed(side, triangle) => Matrix::packed(&self.array, side, triangle),
        }
    }

    /// The matrix, marked Hermitian or symmetric.
    pub fn mirrored(&self, is_hermitian: bool, triangle: Triangle) -> Matrix<'_, T> {
        if is_hermitian {
            self.matrix().hermitian(triangle)
        } else {
            self.matrix().symmetric(triangle)
        }
    }

    /// Copies the result back.
    pub fn finish(self) -> Outcome {
        if !self.array.is_empty() {
            // SAFETY: as in `stage`, and the routine is one that writes this argument.
            self.array.read(0, unsafe {
                std::slice::from_raw_parts_mut(self.host.0, self.array.len())
            })?;
        }
        Ok(())
    }
}
