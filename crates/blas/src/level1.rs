//! Level 1, which checks no argument: a size below one does nothing.

use millstream::blas::{self, Givens, Vector};
use millstream::{
    Array, Complex, Complex32 as C, Complex64 as Z, Element, Number, Real, Stream, Tensor,
};

use crate::arguments::{Host, Outcome, Staged, stream};

fn vector<T: Element>(n: &i32, x: Host<T>, stride: &i32) -> Outcome<Staged<T>> {
    x.vector((*n).max(0) as usize, *stride)
}

/// Routines of one vector take a stride below one as an empty vector.
fn forward<T: Element>(n: &i32, x: Host<T>, stride: &i32) -> Outcome<Staged<T>> {
    vector(if *stride > 0 { n } else { &0 }, x, stride)
}

/// The one number that a call writes.
fn result<T: Element>(
    call: impl FnOnce(&'static Stream, &Array<T>) -> millstream::Result<&'static Stream>,
) -> Outcome<T> {
    let result = Array::zeros(stream()?.device(), 1)?;
    call(stream()?, &result)?;
    Ok(result.to_vec()?[0])
}

/// Runs a call that writes two vectors.
fn pair<T: Element>(
    n: &i32,
    (x, incx): (Host<T>, &i32),
    (y, incy): (Host<T>, &i32),
    call: impl FnOnce(&'static Stream, Vector<T>, Vector<T>) -> millstream::Result<&'static Stream>,
) -> Outcome {
    let (x, y) = (vector(n, x, incx)?, vector(n, y, incy)?);
    call(stream()?, x.vector(), y.vector())?;
    x.finish().and(y.finish())
}

fn asum<T: Number>(_: &str, n: &i32, x: Host<T>, incx: &i32) -> Outcome<T::Real> {
    let x = forward(n, x, incx)?;
    result(|stream, to| stream.asum(x.vector(), to))
}

fn nrm2<T: Number>(_: &str, n: &i32, x: Host<T>, incx: &i32) -> Outcome<T::Real> {
    let x = vector(n, x, incx)?;
    result(|stream, to| stream.nrm2(x.vector(), to))
}

fn extreme<T: Number>(name: &str, n: &i32, x: Host<T>, incx: &i32) -> Outcome<i32> {
    let x = forward(n, x, incx)?;
    let position = result(|stream, to| {
        if name.ends_with("max") {
            stream.iamax(x.vector(), to)
        } else {
            stream.iamin(x.vector(), to)
        }
    })?;
    Ok(position as i32 + i32::from(x.matrix().rows() > 0))
}

fn scal<T: Number>(
    _: &str,
    n: &i32,
    alpha: &(impl Into<T> + Copy),
    x: Host<T>,
    incx: &i32,
) -> Outcome {
    let x = forward(n, x, incx)?;
    stream()?.scal((*alpha).into(), x.vector())?;
    x.finish()
}

fn axpy<T: Number>(
    _: &str,
    n: &i32,
    alpha: &T,
    x: Host<T>,
    incx: &i32,
    y: Host<T>,
    incy: &i32,
) -> Outcome {
    let (x, y) = (vector(n, x, incx)?, vector(n, y, incy)?);
    stream()?.axpy(*alpha, x.vector(), y.vector())?;
    y.finish()
}

fn copy<T: Number>(_: &str, n: &i32, x: Host<T>, incx: &i32, y: Host<T>, incy: &i32) -> Outcome {
    // With no strides, every step copies the same element to the same place.
    let n = if (*incx, *incy) == (0, 0) { n.min(&1) } else { n };
    let (x, y) = (vector(n, x, incx)?, vector(n, y, incy)?);
    stream()?.copy(x.vector(), y.vector())?;
    y.finish()
}

fn swap<T: Number>(_: &str, n: &i32, x: Host<T>, incx: &i32, y: Host<T>, incy: &i32) -> Outcome {
    pair(n, (x, incx), (y, incy), |stream, x, y| stream.swap(x, y))
}

fn dot<T: Number>(
    name: &str,
    n: &i32,
    x: Host<T>,
    incx: &i32,
    y: Host<T>,
    incy: &i32,
) -> Outcome<T> {
    let (x, y) = (vector(n, x, incx)?, vector(n, y, incy)?);
    result(|stream, to| {
        stream.dot(
            if name.ends_with('c') { x.vector().conjugate() } else { x.vector() },
            y.vector(),
            to,
        )
    })
}

fn wide_dot<T: Real>(
    _: &str,
    n: &i32,
    x: Host<T>,
    incx: &i32,
    y: Host<T>,
    incy: &i32,
) -> Outcome<f64> {
    let widened = |host, stride: &i32| -> Outcome<Array<f64>> {
        let (stream, from) = (stream()?, vector(n, host, stride)?);
        let len = from.matrix().rows();
        let (dense, wide) =
            (Array::<T>::zeros(stream.device(), len)?, Array::zeros(stream.device(), len)?);
        stream
            .copy(from.vector(), &dense)?
            .copy_tensor(&Tensor::from(&dense), &Tensor::from(&wide))?;
        Ok(wide)
    };
    let (x, y) = (widened(x, incx)?, widened(y, incy)?);
    result(|stream, to| stream.dot(&x, &y, to))
}

fn wide_dot_plus<T: Real>(
    name: &str,
    n: &i32,
    start: &T,
    x: Host<T>,
    incx: &i32,
    y: Host<T>,
    incy: &i32,
) -> Outcome<T> {
    Ok(T::nearest(Into::<f64>::into(*start) + wide_dot(name, n, x, incx, y, incy)?))
}

fn rot<T: Number>(
    _: &str,
    n: &i32,
    x: Host<T>,
    incx: &i32,
    y: Host<T>,
    incy: &i32,
    c: &T::Real,
    s: &T::Real,
) -> Outcome {
    pair(n, (x, incx), (y, incy), |stream, x, y| stream.rot(x, y, *c, *s))
}

/// `b` gets the one number from which both `c` and `s` can be found again.
fn real_rotg<T: Real>(_: &str, a: &mut T, b: &mut T, c: &mut T, s: &mut T) -> Outcome {
    let ((cosine, sine, r), size) = (blas::rotg(*a, *b), |value: T| Into::<f64>::into(value).abs());
    let encoded = match Into::<f64>::into(cosine) {
        _ if size(*a) > size(*b) || size(*b) == 0.0 => sine.re,
        0.0 => T::nearest(1.0),
        cosine => T::nearest(cosine.recip()),
    };
    (*a, *b, *c, *s) = (r.re, encoded, cosine, sine.re);
    Ok(())
}

fn complex_rotg<T: Number + From<Complex<T::Real>>>(
    _: &str,
    a: &mut T,
    b: &T,
    c: &mut T::Real,
    s: &mut T,
) -> Outcome {
    let (cosine, sine, r) = blas::rotg(*a, *b);
    (*a, *c, *s) = (r.into(), cosine, sine.into());
    Ok(())
}

fn rotm<T: Real>(
    _: &str,
    n: &i32,
    x: Host<T>,
    incx: &i32,
    y: Host<T>,
    incy: &i32,
    &[flag, h11, h21, h12, h22]: &[T; 5],
) -> Outcome {
    let givens = match Into::<f64>::into(flag) {
        -2.0 => Givens::Identity,
        0.0 => Givens::OffDiagonal { h12, h21 },
        ..0.0 => Givens::Full([[h11, h12], [h21, h22]]),
        _ => Givens::Diagonal { h11, h22 },
    };
    pair(n, (x, incx), (y, incy), |stream, x, y| stream.rotm(x, y, givens))
}

fn rotmg<T: Real>(_: &str, d1: &mut T, d2: &mut T, x: &mut T, y: &T, to: &mut [T; 5]) -> Outcome {
    let (mut weights, flag) = ([*d1, *d2], T::nearest);
    *to = match blas::rotmg(&mut weights, x, *y) {
        Givens::Identity => [flag(-2.0), to[1], to[2], to[3], to[4]],
        Givens::OffDiagonal { h12, h21 } => [flag(0.0), to[1], h21, h12, to[4]],
        Givens::Diagonal { h11, h22 } => [flag(1.0), h11, to[2], to[3], h22],
        Givens::Full([[h11, h12], [h21, h22]]) => [flag(-1.0), h11, h21, h12, h22],
    };
    [*d1, *d2] = weights;
    Ok(())
}

export! {
    asum(n: &i32, x: Host<T>, incx: &i32; R) { "sasum": f32; "dasum": f64; "scasum": C; "dzasum": Z; }
    nrm2(n: &i32, x: Host<T>, incx: &i32; R) { "snrm2": f32; "dnrm2": f64; "scnrm2": C; "dznrm2": Z; }
    extreme(n: &i32, x: Host<T>, incx: &i32; i32) {
        "isamax": f32; "idamax": f64; "icamax": C; "izamax": Z;
        "isamin": f32; "idamin": f64; "icamin": C; "izamin": Z;
    }
    scal(n: &i32, alpha: &T, x: Host<T>, incx: &i32) { "sscal": f32; "dscal": f64; "cscal": C; "zscal": Z; }
    scal(n: &i32, alpha: &R, x: Host<T>, incx: &i32) { "csscal": C; "zdscal": Z; }
    axpy(n: &i32, alpha: &T, x: Host<T>, incx: &i32, y: Host<T>, incy: &i32) {
        "saxpy": f32; "daxpy": f64; "caxpy": C; "zaxpy": Z;
    }
    copy(n: &i32, x: Host<T>, incx: &i32, y: Host<T>, incy: &i32) {
        "scopy": f32; "dcopy": f64; "ccopy": C; "zcopy": Z;
    }
    swap(n: &i32, x: Host<T>, incx: &i32, y: Host<T>, incy: &i32) {
        "sswap": f32; "dswap": f64; "cswap": C; "zswap": Z;
    }
    dot(n: &i32, x: Host<T>, incx: &i32, y: Host<T>, incy: &i32; T) {
        "sdot": f32; "ddot": f64; "cdotu": C; "zdotu": Z; "cdotc": C; "zdotc": Z;
    }
    wide_dot(n: &i32, x: Host<T>, incx: &i32, y: Host<T>, incy: &i32; f64) { "dsdot": f32; }
    wide_dot_plus(n: &i32, start: &T, x: Host<T>, incx: &i32, y: Host<T>, incy: &i32; T) { "sdsdot": f32; }
    rot(n: &i32, x: Host<T>, incx: &i32, y: Host<T>, incy: &i32, c: &R, s: &R) {
        "srot": f32; "drot": f64; "csrot": C; "zdrot": Z;
    }
    real_rotg(a: &mut T, b: &mut T, c: &mut T, s: &mut T) { "srotg": f32; "drotg": f64; }
    complex_rotg(a: &mut T, b: &T, c: &mut R, s: &mut T) { "crotg": C; "zrotg": Z; }
    rotm(n: &i32, x: Host<T>, incx: &i32, y: Host<T>, incy: &i32, h: &[T; 5]) { "srotm": f32; "drotm": f64; }
    rotmg(d1: &mut T, d2: &mut T, x: &mut T, y: &T, h: &mut [T; 5]) { "srotmg": f32; "drotmg": f64; }
}
