//! Level 3.

use millstream::blas::Side;
use millstream::{Complex32 as C, Complex64 as Z, Number};

use crate::arguments::{
    self, Failure, Host, Outcome, Shape, Transform, diagonal, leading, size, stream, triangle,
};

/// A matrix whose leading dimension is the argument at `position`.
fn full(position: i32, value: &i32, size: [usize; 2]) -> Outcome<Shape> {
    Ok(Shape::Full(size, leading(position, value, size[0])?))
}

fn is_hermitian(name: &str) -> bool {
    name[1..].starts_with("he")
}

fn gemm<T: Number>(
    _: &str,
    transa: &u8,
    transb: &u8,
    m: &i32,
    n: &i32,
    k: &i32,
    alpha: &T,
    a: Host<T>,
    lda: &i32,
    b: Host<T>,
    ldb: &i32,
    beta: &T,
    c: Host<T>,
    ldc: &i32,
) -> Outcome {
    let (transa, transb, m, n, k) = (
        Transform::of(1, transa)?,
        Transform::of(2, transb)?,
        size(3, m)?,
        size(4, n)?,
        size(5, k)?,
    );
    let shapes = [
        full(8, lda, transa.shape([m, k]))?,
        full(10, ldb, transb.shape([k, n]))?,
        full(13, ldc, [m, n])?,
    ];
    let (a, b, c) = (a.stage(shapes[0])?, b.stage(shapes[1])?, c.stage(shapes[2])?);
    stream()?.gemm(
        *alpha,
        transa.apply(a.matrix()),
        transb.apply(b.matrix()),
        *beta,
        c.matrix(),
    )?;
    c.finish()
}

fn symm<T: Number>(
    name: &str,
    side: &u8,
    uplo: &u8,
    m: &i32,
    n: &i32,
    alpha: &T,
    a: Host<T>,
    lda: &i32,
    b: Host<T>,
    ldb: &i32,
    beta: &T,
    c: Host<T>,
    ldc: &i32,
) -> Outcome {
    let (side, uplo, m, n) =
        (arguments::side(1, side)?, triangle(2, uplo)?, size(3, m)?, size(4, n)?);
    let shapes = [
        full(7, lda, [if side == Side::Left { m } else { n }; 2])?,
        full(9, ldb, [m, n])?,
        full(12, ldc, [m, n])?,
    ];
    let (a, b, c) = (a.stage(shapes[0])?, b.stage(shapes[1])?, c.stage(shapes[2])?);
    let (a, b) = (a.mirrored(is_hermitian(name), uplo), b.matrix());
    let (left, right) = if side == Side::Left { (a, b) } else { (b, a) };
    stream()?.gemm(*alpha, left, right, *beta, c.matrix())?;
    c.finish()
}

/// A complex update takes only the transform that matches its symmetry.
fn mirror<T: Number>(name: &str, trans: &u8) -> Outcome<Transform> {
    let (trans, other) = (
        Transform::of(2, trans)?,
        if is_hermitian(name) { Transform::Transpose } else { Transform::Adjoint },
    );
    if T::DTYPE.is_complex() && trans == other { Err(Failure::Argument(2)) } else { Ok(trans) }
}

fn syrk<T: Number>(
    name: &str,
    uplo: &u8,
    trans: &u8,
    n: &i32,
    k: &i32,
    alpha: &(impl Into<T> + Copy),
    a: Host<T>,
    lda: &i32,
    beta: &(impl Into<T> + Copy),
    c: Host<T>,
    ldc: &i32,
) -> Outcome {
    let (uplo, trans, n, k) =
        (triangle(1, uplo)?, mirror::<T>(name, trans)?, size(3, n)?, size(4, k)?);
    let shapes = [full(7, lda, trans.shape([n, k]))?, full(10, ldc, [n; 2])?];
    let (a, c) = (a.stage(shapes[0])?, c.stage(shapes[1])?);
    stream()?.syrk(
        (*alpha).into(),
        trans.apply(a.matrix()),
        (*beta).into(),
        c.mirrored(is_hermitian(name), uplo),
    )?;
    c.finish()
}

fn syr2k<T: Number>(
    name: &str,
    uplo: &u8,
    trans: &u8,
    n: &i32,
    k: &i32,
    alpha: &T,
    a: Host<T>,
    lda: &i32,
    b: Host<T>,
    ldb: &i32,
    beta: &(impl Into<T> + Copy),
    c: Host<T>,
    ldc: &i32,
) -> Outcome {
    let (uplo, trans, n, k) =
        (triangle(1, uplo)?, mirror::<T>(name, trans)?, size(3, n)?, size(4, k)?);
    let shapes = [
        full(7, lda, trans.shape([n, k]))?,
        full(9, ldb, trans.shape([n, k]))?,
        full(12, ldc, [n; 2])?,
    ];
    let (a, b, c) = (a.stage(shapes[0])?, b.stage(shapes[1])?, c.stage(shapes[2])?);
    stream()?.syr2k(
        *alpha,
        trans.apply(a.matrix()),
        trans.apply(b.matrix()),
        (*beta).into(),
        c.mirrored(is_hermitian(name), uplo),
    )?;
    c.finish()
}

fn trmm<T: Number>(
    name: &str,
    side: &u8,
    uplo: &u8,
    trans: &u8,
    diag: &u8,
    m: &i32,
    n: &i32,
    alpha: &T,
    a: Host<T>,
    lda: &i32,
    b: Host<T>,
    ldb: &i32,
) -> Outcome {
    let (side, uplo, trans, diag) = (
        arguments::side(1, side)?,
        triangle(2, uplo)?,
        Transform::of(3, trans)?,
        diagonal(4, diag)?,
    );
    let (m, n) = (size(5, m)?, size(6, n)?);
    let shapes =
        [full(9, lda, [if side == Side::Left { m } else { n }; 2])?, full(11, ldb, [m, n])?];
    let (a, b) = (a.stage(shapes[0])?, b.stage(shapes[1])?);
    let a = trans.apply(a.matrix().triangular(uplo, diag));
    if name.ends_with("sm") {
        stream()?.trsm(side, *alpha, a, b.matrix())
    } else {
        stream()?.trmm(side, *alpha, a, b.matrix())
    }?;
    b.finish()
}

export! {
    gemm(transa: &u8, transb: &u8, m: &i32, n: &i32, k: &i32, alpha: &T, a: Host<T>, lda: &i32,
         b: Host<T>, ldb: &i32, beta: &T, c: Host<T>, ldc: &i32) {
        "sgemm": f32; "dgemm": f64; "cgemm": C; "zgemm": Z;
    }
    symm(side: &u8, uplo: &u8, m: &i32, n: &i32, alpha: &T, a: Host<T>, lda: &i32,
         b: Host<T>, ldb: &i32, beta: &T, c: Host<T>, ldc: &i32) {
        "ssymm": f32; "dsymm": f64; "csymm": C; "zsymm": Z; "chemm": C; "zhemm": Z;
    }
    syrk(uplo: &u8, trans: &u8, n: &i32, k: &i32, alpha: &T, a: Host<T>, lda: &i32,
         beta: &T, c: Host<T>, ldc: &i32) {
        "ssyrk": f32; "dsyrk": f64; "csyrk": C; "zsyrk": Z;
    }
    syrk(uplo: &u8, trans: &u8, n: &i32, k: &i32, alpha: &R, a: Host<T>, lda: &i32,
         beta: &R, c: Host<T>, ldc: &i32) {
        "cherk": C; "zherk": Z;
    }
    syr2k(uplo: &u8, trans: &u8, n: &i32, k: &i32, alpha: &T, a: Host<T>, lda: &i32,
          b: Host<T>, ldb: &i32, beta: &T, c: Host<T>, ldc: &i32) {
        "ssyr2k": f32; "dsyr2k": f64; "csyr2k": C; "zsyr2k": Z;
    }
    syr2k(uplo: &u8, trans: &u8, n: &i32, k: &i32, alpha: &T, a: Host<T>, lda: &i32,
          b: Host<T>, ldb: &i32, beta: &R, c: Host<T>, ldc: &i32) {
        "cher2k": C; "zher2k": Z;
    }
    trmm(side: &u8, uplo: &u8, trans: &u8, diag: &u8, m: &i32, n: &i32, alpha: &T,
         a: Host<T>, lda: &i32, b: Host<T>, ldb: &i32) {
        "strmm": f32; "dtrmm": f64; "ctrmm": C; "ztrmm": Z;
        "strsm": f32; "dtrsm": f64; "ctrsm": C; "ztrsm": Z;
    }
}
