//! Levels 2 and 3.

use millstream_graph::BlasRoutine::{Multiply, Product, Update};
use num_complex::Complex64;

use super::products::{Factor, Side};
use super::views::{Matrix, Vector};
use crate::layout::Structure;
use crate::number::widen;
use crate::{Element, Number, Real, Result, Stream, require};

/// The other factor of a symmetric or a Hermitian update of `c`.
fn mirrored<'a, T: Number>(
    call: &str,
    factor: Matrix<'a, T>,
    c: &Matrix<T>,
) -> Result<Matrix<'a, T>> {
    let is_hermitian = c.structure() == Structure::Hermitian;
    require!(
        is_hermitian || c.structure() == Structure::Symmetric,
        "{call}: the result must be marked symmetric or hermitian"
    );
    Ok(if is_hermitian { factor.adjoint() } else { factor.transpose() })
}

/// The same product with a result whose rows are consecutive, as the compiler's own tensors' are.
fn by_rows<'a, T: Number>(
    [a, b]: [Matrix<'a, T>; 2],
    c: Matrix<'a, T>,
) -> ([Matrix<'a, T>; 2], Matrix<'a, T>) {
    if c.named("c").layout.is_column_major() {
        ([b.transpose(), a.transpose()], c.transpose())
    } else {
        ([a, b], c)
    }
}

/// A product or a solve on the right is one on the left, of the transposes.
fn on_the_left<'a, T: Number>(
    call: &str,
    side: Side,
    a: Matrix<'a, T>,
    b: Matrix<'a, T>,
) -> Result<[Matrix<'a, T>; 2]> {
    require!(a.structure().is_triangular(), "{call}: a must be marked triangular");
    Ok(if side == Side::Left { [a, b] } else { [a.transpose(), b.transpose()] })
}

impl Stream {
    /// `c = alpha * a * b + beta * c`, for matrices that are stored in any way.
    pub fn gemm<T: Factor<C>, C: Element>(
        &self,
        alpha: T::Scale,
        a: Matrix<T>,
        b: Matrix<T>,
        beta: T::Scale,
        c: Matrix<C>,
    ) -> Result<&Self> {
        self.sum_products(
            ("gemm", Product),
            &[a.named("a"), b.named("b"), c.named("c").written()],
            &[T::widen(alpha)],
            T::widen(beta),
        )
    }

    /// `y = alpha * a * x + beta * y`, for a matrix that is stored in any way.
    pub fn gemv<'a, T: Number>(
        &self,
        alpha: T,
        a: Matrix<T>,
        x: impl Into<Vector<'a, T>>,
        beta: T,
        y: impl Into<Vector<'a, T>>,
    ) -> Result<&Self> {
        let operands =
            [a.named("a"), x.into().column().named("x"), y.into().column().named("y").written()];
        self.sum_products(("gemv", Product), &operands, &[widen(alpha)], widen(beta))
    }

    /// `a = alpha * x * transpose(y) + a`
    pub fn ger<'a, T: Number>(
        &self,
        alpha: T,
        x: impl Into<Vector<'a, T>>,
        y: impl Into<Vector<'a, T>>,
        a: Matrix<T>,
    ) -> Result<&Self> {
        let operands = [
            x.into().column().named("x"),
            y.into().column().transpose().named("y"),
            a.named("a").written(),
        ];
        self.sum_products(("ger", Product), &operands, &[widen(alpha)], Complex64::ONE)
    }

    /// [`syrk`](Self::syrk) with one column, and a `beta` of one.
    pub fn syr<'a, T: Number>(
        &self,
        alpha: T,
        x: impl Into<Vector<'a, T>>,
        a: Matrix<T>,
    ) -> Result<&Self> {
        self.syrk(alpha, x.into().column(), T::Real::nearest(1.0).into(), a)
    }

    /// [`syr2k`](Self::syr2k) with one column, and a `beta` of one.
    pub fn syr2<'a, T: Number>(
        &self,
        alpha: T,
        x: impl Into<Vector<'a, T>>,
        y: impl Into<Vector<'a, T>>,
        a: Matrix<T>,
    ) -> Result<&Self> {
        self.syr2k(alpha, x.into().column(), y.into().column(), T::Real::nearest(1.0).into(), a)
    }

    /// `c = alpha * a * transpose(a) + beta * c`, in the triangle that a symmetric `c` stores. For a
    /// Hermitian `c` it is the adjoint, and `alpha` and `beta` are real.
    pub fn syrk<T: Number>(&self, alpha: T, a: Matrix<T>, beta: T, c: Matrix<T>) -> Result<&Self> {
        let (alpha, beta, other) = (widen(alpha), widen(beta), mirrored("syrk", a, &c)?);
        require!(
            c.structure() != Structure::Hermitian || alpha.im == 0.0 && beta.im == 0.0,
            "syrk: alpha and beta must be real for a hermitian result"
        );
        let ([left, right], c) = by_rows([a, other], c);
        self.sum_products(
            ("syrk", Update),
            &[left.named("a"), right.named("a's transpose"), c.named("c").written()],
            &[alpha],
            beta,
        )
    }

    /// `c = alpha * a * transpose(b) + alpha * b * transpose(a) + beta * c`, in the triangle that a
    /// symmetric `c` stores. For a Hermitian `c` those are adjoints, the second `alpha` is the
    /// conjugate, and `beta` is real.
    pub fn syr2k<T: Number>(
        &self,
        alpha: T,
        a: Matrix<T>,
        b: Matrix<T>,
        beta: T,
        c: Matrix<T>,
    ) -> Result<&Self> {
        let (alpha, beta, is_hermitian) =
            (widen(alpha), widen(beta), c.structure() == Structure::Hermitian);
        require!(
            !is_hermitian || beta.im == 0.0,
            "syr2k: beta must be real for a hermitian result"
        );
        let (other_a, other_b) = (mirrored("syr2k", a, &c)?, mirrored("syr2k", b, &c)?);
        let (([first, second], _), ([third, fourth], c)) =
            (by_rows([a, other_b], c), by_rows([b, other_a], c));
        let operands = [
            first.named("a or b"),
            second.named("the other's transpose"),
            third.named("a or b"),
            fourth.named("the other's transpose"),
            c.named("c").written(),
        ];
        self.sum_products(
            ("syr2k", Update),
            &operands,
            &[alpha, if is_hermitian { alpha.conj() } else { alpha }],
            beta,
        )
    }

    /// `x = a * x`, for a triangular `a`.
    pub fn trmv<'a, T: Number>(
        &self,
        a: Matrix<'a, T>,
        x: impl Into<Vector<'a, T>>,
    ) -> Result<&Self> {
        self.trmm(Side::Left, T::Real::nearest(1.0).into(), a, x.into().column())
    }

    /// `x = inverse(a) * x`, for a triangular `a`.
    pub fn trsv<'a, T: Number>(
        &self,
        a: Matrix<'a, T>,
        x: impl Into<Vector<'a, T>>,
    ) -> Result<&Self> {
        self.trsm(Side::Left, T::Real::nearest(1.0).into(), a, x.into().column())
    }

    /// `b = alpha * a * b` or `b = alpha * b * a`, for a triangular `a`.
    pub fn trmm<'a, T: Number>(
        &self,
        side: Side,
        alpha: T,
        a: Matrix<'a, T>,
        b: Matrix<'a, T>,
    ) -> Result<&Self> {
        let [a, b] = on_the_left("trmm", side, a, b)?;
        self.sum_products(
            ("trmm", Multiply),
            &[a.named("a"), b.named("b"), b.named("b").written()],
            &[widen(alpha)],
            Complex64::ZERO,
        )
    }

    /// `b = alpha * inverse(a) * b` or `b = alpha * b * inverse(a)`, for a triangular `a`.
    pub fn trsm<'a, T: Number>(
        &self,
        side: Side,
        alpha: T,
        a: Matrix<'a, T>,
        b: Matrix<'a, T>,
    ) -> Result<&Self> {
        let [a, b] = on_the_left("trsm", side, a, b)?;
        self.solve("trsm", widen(alpha), a.named("a"), b.named("b"))
    }
}
