//! The two operations that all of Levels 2 and 3 come down to: a sum of products, and a solve.

use half::{bf16, f16};
use itertools::Itertools;
use millstream_graph::{DType, Dot, MatrixOp, Op, Precision};
use num_complex::Complex64;

use crate::layout::{Operand, Structure};
use crate::number::{Numbers, widen};
use crate::stream::{Call, Trace, Value};
use crate::{Algorithm, Element, Number, Result, Stream, require};

/// How many parts [`Algorithm::Split`] cuts a sum into.
const PARTS: usize = 8;

/// Which side of the other operand a matrix is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Left,
    Right,
}

/// Says that matrices of this type multiply into a matrix of `C`, scaled by a `Scale`.
pub trait Factor<C: Element>: Element {
    type Scale;

    #[doc(hidden)]
    fn widen(scale: Self::Scale) -> Complex64;
}

impl<T: Number> Factor<T> for T {
    type Scale = T;

    fn widen(scale: T) -> Complex64 {
        widen(scale)
    }
}

macro_rules! narrow_factors {
    ($($factor:ty => $result:ty, $scale:ty);*) => {$(
        impl Factor<$result> for $factor {
            type Scale = $scale;

            fn widen(scale: $scale) -> Complex64 {
                f64::from(scale).into()
            }
        }
    )*};
}

narrow_factors!(f16 => f16, f32; f16 => f32, f32; bf16 => bf16, f32; bf16 => f32, f32; i8 => i32, i32);

fn check_structure(call: &str, Operand { name, layout, .. }: &Operand) -> Result<[usize; 3]> {
    let [batch, rows, columns] = [0, 1, 2].map(|axis| layout.axes[axis].size);
    let is_general = layout.storage.is_some_and(|storage| storage.structure == Structure::General);
    require!(
        is_general || rows == columns,
        "{call}: {name} is {rows} by {columns}, and must be square"
    );
    Ok([batch, rows, columns])
}

impl Stream {
    /// `c = beta * c` plus each pair of `factors` multiplied together and by its `alpha`. The last
    /// operand is `c`.
    pub(super) fn sum_products(
        &self,
        name: &'static str,
        operands: &[Operand],
        alphas: &[Complex64],
        beta: Complex64,
    ) -> Result<&Self> {
        let (c, factors) = operands.split_last().expect("there is a result");
        let (shape, mut depth) = (check_structure(name, c)?, 0);
        for (a, b) in factors.iter().tuples() {
            let (left, right) = (check_structure(name, a)?, check_structure(name, b)?);
            require!(
                left[2] == right[1] && [left[1], right[2]] == shape[1..],
                "{name}: {} is {} by {} and {} is {} by {}, which do not multiply into {}, which is {} by {}",
                a.name,
                left[1],
                left[2],
                b.name,
                right[1],
                right[2],
                c.name,
                shape[1],
                shape[2]
            );
            require!(
                left[0] == shape[0] && right[0] == shape[0],
                "{name}: {}, {} and {} differ in their batches",
                a.name,
                b.name,
                c.name
            );
            depth = left[2];
        }
        let multiplies = depth > 0 && alphas[0] != Complex64::ZERO;
        let dtype = c.slot.dtype.accumulator();
        // A real factor scales the two parts of a complex number alone.
        let scales = if alphas.iter().chain([&beta]).all(|scale| scale.im == 0.0) {
            dtype.real()
        } else {
            dtype
        };
        self.call(Call {
            name,
            options: (
                multiplies,
                beta != Complex64::ZERO,
                !multiplies && beta == Complex64::ONE,
                scales,
            ),
            operands,
            numbers: Numbers::of(scales, [beta].into_iter().chain(alphas.iter().copied())),
            work: c.layout.elements().saturating_mul(depth),
            build: |trace, &(multiplies, keeps, is_idle, scales)| {
                let c = trace.operands() - 1;
                let (dtype, beta) = (trace.dtype(c).accumulator(), trace.number(scales));
                let products = (0..c)
                    .step_by(2)
                    .filter(|_| multiplies)
                    .map(|a| product(trace, a, dtype) * trace.number(scales));
                let total = products
                    .chain(keeps.then(|| trace.read(c).convert(dtype) * beta))
                    .reduce(|x, y| x + y);
                if !is_idle {
                    trace.write(c, total.unwrap_or_else(|| trace.scope().full(dtype, &[], 0)));
                }
            },
        })
    }

    /// `b = alpha * inverse(a) * b`, for a triangular `a`.
    pub(super) fn solve(
        &self,
        name: &'static str,
        alpha: Complex64,
        a: Operand,
        b: Operand,
    ) -> Result<&Self> {
        let (left, right) = (check_structure(name, &a)?, check_structure(name, &b)?);
        require!(
            left[..2] == right[..2],
            "{name}: {} has {} rows, and {} has {}",
            a.name,
            left[1],
            b.name,
            right[1]
        );
        let lower = a.layout.storage.is_some_and(|storage| storage.above == 0);
        self.call(Call {
            name,
            options: (lower, alpha == Complex64::ZERO),
            numbers: Numbers::of(a.slot.dtype, [alpha]),
            work: b.layout.elements().saturating_mul(left[1]),
            operands: &[a, b.written()],
            build: |trace, &(lower, is_zero)| {
                let b = trace.read(1) * trace.number(trace.dtype(1));
                let op = MatrixOp::TriangularSolve {
                    left: true,
                    lower,
                    unit_diagonal: false,
                    transpose: false,
                    conjugate: false,
                };
                let solution = match trace.narrow_band(0) {
                    _ if is_zero => trace.scope().full(b.dtype(), &[], 0),
                    Some(band) => substitute(diagonals(trace, 0, band), b, lower),
                    None => trace
                        .scope()
                        .add(&[trace.read(0), b], |graph, x| graph.add(Op::Matrix(op), x)),
                };
                trace.write(1, solution);
            },
        })
    }
}

/// Operand `a` times the next.
fn product<'a>(trace: &Trace<'a>, a: usize, dtype: DType) -> Value<'a> {
    let b = trace.read(a + 1);
    if let Some(band @ [below, above]) = trace.narrow_band(a).filter(|_| b.size(2) == 1) {
        let (rows, width) = (trace.shape(a)[1], below + above + 1);
        let padded = b.pad(1, [below, (rows + above).saturating_sub(b.size(1))]);
        let at = trace.scope().iota(DType::I32, 2, 0, rows)
            + trace.scope().iota(DType::I32, 2, 1, width);
        let windows =
            padded.take(1, at.reshape(&[1, rows * width, 1])).reshape(&[b.size(0), rows, width]);
        return (diagonals(trace, a, band).convert(dtype) * windows.convert(dtype)).sum(2);
    }
    let a = trace.read(a);
    match trace.algorithm {
        Algorithm::Direct if b.size(2) == 1 => {
            (a.convert(dtype) * b.swap_axes(1, 2).convert(dtype)).sum(2)
        }
        Algorithm::Split if a.size(2) >= 2 * PARTS => {
            let (batch, part) = (a.size(0), a.size(2).div_ceil(PARTS));
            let [a, b] = [a.swap_axes(1, 2), b].map(|x| {
                x.pad(1, [0, part * PARTS - x.size(1)]).reshape(&[batch * PARTS, part, x.size(2)])
            });
            let parts = multiply(a.swap_axes(1, 2), b, dtype);
            parts.reshape(&[batch, PARTS, a.size(2), b.size(2)]).sum(1).reshape(&[
                batch,
                a.size(2),
                b.size(2),
            ])
        }
        _ => multiply(a, b, dtype),
    }
}

fn multiply<'a>(a: Value<'a>, b: Value<'a>, dtype: DType) -> Value<'a> {
    let [lhs_batch, rhs_batch, lhs_contract, rhs_contract] =
        [0, 0, 2, 1].map(|axis| [axis][..].into());
    let dot = Dot {
        lhs_batch,
        rhs_batch,
        lhs_contract,
        rhs_contract,
        dtype,
        precision: Precision::Highest,
    };
    a.scope().add(&[a, b], |graph, x| graph.add(Op::Dot(dot.into()), x))
}

/// Each row's elements from `below` the diagonal to `above` it.
fn diagonals<'a>(trace: &Trace<'a>, operand: usize, [below, above]: [usize; 2]) -> Value<'a> {
    let i = trace.positions(operand, 1);
    trace.entries(operand, i, i + trace.scope().iota(i.dtype(), 3, 2, below + above + 1) - below)
}

/// Solves a banded triangular system one row after another.
fn substitute<'a>(diagonals: Value<'a>, b: Value<'a>, lower: bool) -> Value<'a> {
    if !lower {
        return substitute(diagonals.reverse(&[1, 2]), b.reverse(&[1]), true).reverse(&[1]);
    }
    let (scope, width) = (b.scope(), diagonals.size(2) - 1);
    let [earlier, diagonal] = diagonals.split(2, width);
    let [x] = scope.repeat(b.size(1), [b.pad(1, [width, 0])], |row, [x]| {
        let (zero, sizes) = (scope.full(DType::I32, &[], 0), [b.size(0), width, b.size(2)]);
        let known =
            scope.add(&[x, zero, row, zero], |graph, x| graph.dynamic_slice(x[0], &x[1..], &sizes));
        let next = (b.at(1, row) - (earlier.at(1, row).swap_axes(1, 2) * known).sum(1))
            / diagonal.at(1, row);
        [scope.add(&[x, next, zero, row + width, zero], |graph, x| {
            graph.dynamic_update_slice(x[0], x[1], &x[2..])
        })]
    });
    x.split(1, width)[1]
}
