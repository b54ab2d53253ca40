//! Level 2. Banded and packed routines differ from the full ones only in a [`Shape`].

use millstream::blas::{Diagonal, Matrix, Triangle};
use millstream::{Complex32 as C, Complex64 as Z, Number};

use crate::arguments::{
    Host, Outcome, Shape, Transform, diagonal, leading, size, stream, stride, triangle,
};

/// A vector's address and stride.
type Strided<T> = (Host<T>, i32);

fn half_band(side: usize, width: usize, triangle: Triangle, leading: usize) -> Shape {
    Shape::Banded(
        [side; 2],
        if triangle == Triangle::Upper { [0, width] } else { [width, 0] },
        leading,
    )
}

fn multiply<T: Number>(
    alpha: &T,
    a: Matrix<T>,
    (x, incx): Strided<T>,
    beta: &T,
    (y, incy): Strided<T>,
) -> Outcome {
    // Unlike `gemm`, the reference does not scale `y` after a sum of nothing.
    if a.columns() == 0 {
        return Ok(());
    }
    let (x, y) = (x.vector(a.columns(), incx)?, y.vector(a.rows(), incy)?);
    stream()?.gemv(*alpha, a, x.vector(), *beta, y.vector())?;
    y.finish()
}

fn gemv<T: Number>(
    _: &str,
    trans: &u8,
    m: &i32,
    n: &i32,
    alpha: &T,
    a: Host<T>,
    lda: &i32,
    x: Host<T>,
    incx: &i32,
    beta: &T,
    y: Host<T>,
    incy: &i32,
) -> Outcome {
    let (trans, m, n) = (Transform::of(1, trans)?, size(2, m)?, size(3, n)?);
    let (shape, x, y) =
        (Shape::Full([m, n], leading(6, lda, m)?), (x, stride(8, incx)?), (y, stride(11, incy)?));
    multiply(alpha, trans.apply(a.stage(shape)?.matrix()), x, beta, y)
}

fn gbmv<T: Number>(
    _: &str,
    trans: &u8,
    m: &i32,
    n: &i32,
    kl: &i32,
    ku: &i32,
    alpha: &T,
    a: Host<T>,
    lda: &i32,
    x: Host<T>,
    incx: &i32,
    beta: &T,
    y: Host<T>,
    incy: &i32,
) -> Outcome {
    let (trans, sizes, band) =
        (Transform::of(1, trans)?, [size(2, m)?, size(3, n)?], [size(4, kl)?, size(5, ku)?]);
    let (shape, x, y) = (
        Shape::Banded(sizes, band, leading(8, lda, band[0] + band[1] + 1)?),
        (x, stride(10, incx)?),
        (y, stride(13, incy)?),
    );
    multiply(alpha, trans.apply(a.stage(shape)?.matrix()), x, beta, y)
}

fn hemv<T: Number>(
    _: &str,
    uplo: &u8,
    n: &i32,
    alpha: &T,
    a: Host<T>,
    lda: &i32,
    x: Host<T>,
    incx: &i32,
    beta: &T,
    y: Host<T>,
    incy: &i32,
) -> Outcome {
    let (uplo, n) = (triangle(1, uplo)?, size(2, n)?);
    let (shape, x, y) =
        (Shape::Full([n; 2], leading(5, lda, n)?), (x, stride(7, incx)?), (y, stride(10, incy)?));
    multiply(alpha, a.stage(shape)?.matrix().hermitian(uplo), x, beta, y)
}

fn hbmv<T: Number>(
    _: &str,
    uplo: &u8,
    n: &i32,
    k: &i32,
    alpha: &T,
    a: Host<T>,
    lda: &i32,
    x: Host<T>,
    incx: &i32,
    beta: &T,
    y: Host<T>,
    incy: &i32,
) -> Outcome {
    let (uplo, n, k) = (triangle(1, uplo)?, size(2, n)?, size(3, k)?);
    let (shape, x, y) = (
        half_band(n, k, uplo, leading(6, lda, k + 1)?),
        (x, stride(8, incx)?),
        (y, stride(11, incy)?),
    );
    multiply(alpha, a.stage(shape)?.matrix().hermitian(uplo), x, beta, y)
}

fn hpmv<T: Number>(
    _: &str,
    uplo: &u8,
    n: &i32,
    alpha: &T,
    a: Host<T>,
    x: Host<T>,
    incx: &i32,
    beta: &T,
    y: Host<T>,
    incy: &i32,
) -> Outcome {
    let (uplo, n, x, y) =
        (triangle(1, uplo)?, size(2, n)?, (x, stride(6, incx)?), (y, stride(9, incy)?));
    multiply(alpha, a.stage(Shape::Packed(n, uplo))?.matrix().hermitian(uplo), x, beta, y)
}

/// The first four arguments of the triangular routines.
struct Triangular(Triangle, Transform, Diagonal, usize);

impl Triangular {
    fn of(uplo: &u8, trans: &u8, diag: &u8, n: &i32) -> Outcome<Self> {
        Ok(Self(triangle(1, uplo)?, Transform::of(2, trans)?, diagonal(3, diag)?, size(4, n)?))
    }

    /// Multiplies or solves, as the routine's name says.
    fn apply<T: Number>(
        &self,
        name: &str,
        a: Host<T>,
        shape: Shape,
        (x, incx): Strided<T>,
    ) -> Outcome {
        let (a, x) = (a.stage(shape)?, x.vector(self.3, incx)?);
        let a = self.1.apply(a.matrix().triangular(self.0, self.2));
        if name.ends_with("sv") {
            stream()?.trsv(a, x.vector())
        } else {
            stream()?.trmv(a, x.vector())
        }?;
        x.finish()
    }
}

fn trmv<T: Number>(
    name: &str,
    uplo: &u8,
    trans: &u8,
    diag: &u8,
    n: &i32,
    a: Host<T>,
    lda: &i32,
    x: Host<T>,
    incx: &i32,
) -> Outcome {
    let kind @ Triangular(.., n) = Triangular::of(uplo, trans, diag, n)?;
    kind.apply(name, a, Shape::Full([n; 2], leading(6, lda, n)?), (x, stride(8, incx)?))
}

fn tbmv<T: Number>(
    name: &str,
    uplo: &u8,
    trans: &u8,
    diag: &u8,
    n: &i32,
    k: &i32,
    a: Host<T>,
    lda: &i32,
    x: Host<T>,
    incx: &i32,
) -> Outcome {
    let (kind, k) = (Triangular::of(uplo, trans, diag, n)?, size(5, k)?);
    kind.apply(
        name,
        a,
        half_band(kind.3, k, kind.0, leading(7, lda, k + 1)?),
        (x, stride(9, incx)?),
    )
}

fn tpmv<T: Number>(
    name: &str,
    uplo: &u8,
    trans: &u8,
    diag: &u8,
    n: &i32,
    a: Host<T>,
    x: Host<T>,
    incx: &i32,
) -> Outcome {
    let kind = Triangular::of(uplo, trans, diag, n)?;
    kind.apply(name, a, Shape::Packed(kind.3, kind.0), (x, stride(7, incx)?))
}

fn ger<T: Number>(
    name: &str,
    m: &i32,
    n: &i32,
    alpha: &T,
    x: Host<T>,
    incx: &i32,
    y: Host<T>,
    incy: &i32,
    a: Host<T>,
    lda: &i32,
) -> Outcome {
    let (m, n, incx, incy) = (size(1, m)?, size(2, n)?, stride(5, incx)?, stride(7, incy)?);
    let (a, x, y) = (
        a.stage(Shape::Full([m, n], leading(9, lda, m)?))?,
        x.vector(m, incx)?,
        y.vector(n, incy)?,
    );
    stream()?.ger(
        *alpha,
        x.vector(),
        if name.ends_with('c') { y.vector().conjugate() } else { y.vector() },
        a.matrix(),
    )?;
    a.finish()
}

/// An update of rank one or two. `lda` is the leading dimension and its position, unless `a` is packed.
fn update<T: Number>(
    uplo: &u8,
    n: &i32,
    alpha: T,
    (x, incx): (Host<T>, &i32),
    y: Option<(Host<T>, &i32)>,
    a: Host<T>,
    lda: Option<(i32, &i32)>,
) -> Outcome {
    let (uplo, n, incx) = (triangle(1, uplo)?, size(2, n)?, stride(5, incx)?);
    let y = y.map(|(y, incy)| stride(7, incy).map(|incy| (y, incy))).transpose()?;
    let lda = lda.map(|(position, lda)| leading(position, lda, n)).transpose()?;
    let (a, x) = (
        a.stage(lda.map_or(Shape::Packed(n, uplo), |lda| Shape::Full([n; 2], lda)))?,
        x.vector(n, incx)?,
    );
    match y {
        Some((y, incy)) => stream()?.syr2(
            alpha,
            x.vector(),
            y.vector(n, incy)?.vector(),
            a.matrix().hermitian(uplo),
        ),
        None => stream()?.syr(alpha, x.vector(), a.matrix().hermitian(uplo)),
    }?;
    a.finish()
}

fn her<T: Number>(
    _: &str,
    uplo: &u8,
    n: &i32,
    alpha: &T::Real,
    x: Host<T>,
    incx: &i32,
    a: Host<T>,
    lda: &i32,
) -> Outcome {
    update(uplo, n, T::from(*alpha), (x, incx), None, a, Some((7, lda)))
}

fn hpr<T: Number>(
    _: &str,
    uplo: &u8,
    n: &i32,
    alpha: &T::Real,
    x: Host<T>,
    incx: &i32,
    a: Host<T>,
) -> Outcome {
    update(uplo, n, T::from(*alpha), (x, incx), None, a, None)
}

fn her2<T: Number>(
    _: &str,
    uplo: &u8,
    n: &i32,
    alpha: &T,
    x: Host<T>,
    incx: &i32,
    y: Host<T>,
    incy: &i32,
    a: Host<T>,
    lda: &i32,
) -> Outcome {
    update(uplo, n, *alpha, (x, incx), Some((y, incy)), a, Some((9, lda)))
}

fn hpr2<T: Number>(
    _: &str,
    uplo: &u8,
    n: &i32,
    alpha: &T,
    x: Host<T>,
    incx: &i32,
    y: Host<T>,
    incy: &i32,
    a: Host<T>,
) -> Outcome {
    update(uplo, n, *alpha, (x, incx), Some((y, incy)), a, None)
}

export! {
    gemv(trans: &u8, m: &i32, n: &i32, alpha: &T, a: Host<T>, lda: &i32,
         x: Host<T>, incx: &i32, beta: &T, y: Host<T>, incy: &i32) {
        "sgemv": f32; "dgemv": f64; "cgemv": C; "zgemv": Z;
    }
    gbmv(trans: &u8, m: &i32, n: &i32, kl: &i32, ku: &i32, alpha: &T, a: Host<T>, lda: &i32,
         x: Host<T>, incx: &i32, beta: &T, y: Host<T>, incy: &i32) {
        "sgbmv": f32; "dgbmv": f64; "cgbmv": C; "zgbmv": Z;
    }
    hemv(uplo: &u8, n: &i32, alpha: &T, a: Host<T>, lda: &i32,
         x: Host<T>, incx: &i32, beta: &T, y: Host<T>, incy: &i32) {
        "ssymv": f32; "dsymv": f64; "chemv": C; "zhemv": Z;
    }
    hbmv(uplo: &u8, n: &i32, k: &i32, alpha: &T, a: Host<T>, lda: &i32,
         x: Host<T>, incx: &i32, beta: &T, y: Host<T>, incy: &i32) {
        "ssbmv": f32; "dsbmv": f64; "chbmv": C; "zhbmv": Z;
    }
    hpmv(uplo: &u8, n: &i32, alpha: &T, a: Host<T>,
         x: Host<T>, incx: &i32, beta: &T, y: Host<T>, incy: &i32) {
        "sspmv": f32; "dspmv": f64; "chpmv": C; "zhpmv": Z;
    }
    trmv(uplo: &u8, trans: &u8, diag: &u8, n: &i32, a: Host<T>, lda: &i32, x: Host<T>, incx: &i32) {
        "strmv": f32; "dtrmv": f64; "ctrmv": C; "ztrmv": Z;
        "strsv": f32; "dtrsv": f64; "ctrsv": C; "ztrsv": Z;
    }
    tbmv(uplo: &u8, trans: &u8, diag: &u8, n: &i32, k: &i32, a: Host<T>, lda: &i32,
         x: Host<T>, incx: &i32) {
        "stbmv": f32; "dtbmv": f64; "ctbmv": C; "ztbmv": Z;
        "stbsv": f32; "dtbsv": f64; "ctbsv": C; "ztbsv": Z;
    }
    tpmv(uplo: &u8, trans: &u8, diag: &u8, n: &i32, a: Host<T>, x: Host<T>, incx: &i32) {
        "stpmv": f32; "dtpmv": f64; "ctpmv": C; "ztpmv": Z;
        "stpsv": f32; "dtpsv": f64; "ctpsv": C; "ztpsv": Z;
    }
    ger(m: &i32, n: &i32, alpha: &T, x: Host<T>, incx: &i32, y: Host<T>, incy: &i32,
        a: Host<T>, lda: &i32) {
        "sger": f32; "dger": f64; "cgeru": C; "zgeru": Z; "cgerc": C; "zgerc": Z;
    }
    her(uplo: &u8, n: &i32, alpha: &R, x: Host<T>, incx: &i32, a: Host<T>, lda: &i32) {
        "ssyr": f32; "dsyr": f64; "cher": C; "zher": Z;
    }
    hpr(uplo: &u8, n: &i32, alpha: &R, x: Host<T>, incx: &i32, a: Host<T>) {
        "sspr": f32; "dspr": f64; "chpr": C; "zhpr": Z;
    }
    her2(uplo: &u8, n: &i32, alpha: &T, x: Host<T>, incx: &i32, y: Host<T>, incy: &i32,
         a: Host<T>, lda: &i32) {
        "ssyr2": f32; "dsyr2": f64; "cher2": C; "zher2": Z;
    }
    hpr2(uplo: &u8, n: &i32, alpha: &T, x: Host<T>, incx: &i32, y: Host<T>, incy: &i32, a: Host<T>) {
        "sspr2": f32; "dspr2": f64; "chpr2": C; "zhpr2": Z;
    }
}
