//! The graphs of products and solves, which skip what a band or a triangle does not store.

use std::ops::Range;

use itertools::Itertools;
use millstream_graph::{DType, Dot, MatrixOp, Op, Precision};

use crate::Algorithm;
use crate::layout::Structure;
use crate::stream::{Block, Trace, Value};

/// How many parts [`Algorithm::Split`] cuts a sum into.
const PARTS: usize = 8;
/// A triangle is cut into up to this many strips, each at least so wide.
const MOST_STRIPS: usize = 8;
const NARROWEST_STRIP: usize = 128;
/// Shorter sums cost less than joining the strips of their result.
const SHALLOW: usize = 32;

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

/// A product with one column as elementwise code, into which any mask on `a` fuses.
fn weighted_sums<'a>(a: Value<'a>, column: Value<'a>, dtype: DType) -> Value<'a> {
    (a.convert(dtype) * column.swap_axes(1, 2).convert(dtype)).sum(2)
}

/// Blocks that together cover an operand's triangle, if it is a large one.
fn strips(trace: &Trace, operand: usize, of_columns: bool) -> Option<Vec<Block>> {
    let (is_lower, side) = (trace.triangle(operand)?, trace.shape(operand)[1]);
    let count = Some((side / NARROWEST_STRIP).min(MOST_STRIPS)).filter(|&count| count > 1)?;
    let width = side.div_ceil(count).next_multiple_of(16);
    let strip = |start: usize| {
        let own = start..side.min(start + width);
        let other = if is_lower == of_columns { start..side } else { 0..own.end };
        if of_columns { [other, own] } else { [own, other] }
    };
    Some((0..side).step_by(width).map(strip).collect())
}

/// Puts a value at `range` of an axis of `size` zeros.
fn placed<'a>(value: Value<'a>, axis: usize, range: &Range<usize>, size: usize) -> Value<'a> {
    value.pad(axis, [range.start, size - range.end])
}

/// Operand `a` times the next. Only the elements that operand `c` stores need be right.
pub(super) fn product<'a>(trace: &Trace<'a>, a: usize, c: usize, dtype: DType) -> Value<'a> {
    let (b, is_mirrored) = (trace.read(a + 1), trace.storage(a).structure.is_mirrored());
    let (is_vector, depth) = (b.size(2) == 1, b.size(1));
    if let Some(band) = trace.narrow_band(a).filter(|_| is_vector) {
        return band_product(trace, a, band, b, dtype);
    }
    if is_vector && let Some(strips) = strips(trace, a, trace.is_column_major(a)) {
        let parts = strips.iter().flat_map(|block @ [rows, columns]| {
            let (own, [i, j]) = (trace.stored(a, block), trace.indices(a, block));
            let part = |a, from: &Range<usize>, to| {
                placed(weighted_sums(a, b.slice(1, from.clone()), dtype), 1, to, depth)
            };
            // It is read anew, since a value with two uses would be stored.
            let mirrored = trace.reflected(a, trace.raw(a, block)).map(|raw| {
                let other = if trace.storage(a).conjugate { raw.conjugate() } else { raw };
                part(
                    other
                        .only_if(if trace.triangle(a) == Some(true) { i.gt(j) } else { i.lt(j) }, 0)
                        .swap_axes(1, 2),
                    rows,
                    columns,
                )
            });
            [part(own, columns, rows)].into_iter().chain(mirrored)
        });
        return parts.reduce(|sum, part| sum + part).expect("there are strips");
    }
    if !is_mirrored && let Some(strips) = strips(trace, a, false) {
        let parts = strips
            .iter()
            .map(|block| multiply(trace.stored(a, block), b.slice(1, block[1].clone()), dtype));
        return Value::concatenate(&parts.collect_vec(), 1);
    }
    let a = trace.read(a);
    if depth > SHALLOW
        && let Some(strips) = strips(trace, c, false)
    {
        let parts = strips.iter().map(|[rows, columns]| {
            placed(
                multiply(a.slice(1, rows.clone()), b.slice(2, columns.clone()), dtype),
                2,
                columns,
                b.size(2),
            )
        });
        return Value::concatenate(&parts.collect_vec(), 1);
    }
    match trace.algorithm {
        Algorithm::Direct if is_vector => weighted_sums(a, b, dtype),
        Algorithm::Split if depth >= 2 * PARTS => {
            let (batch, part) = (a.size(0), depth.div_ceil(PARTS));
            let [a, b] = [a.swap_axes(1, 2), b].map(|x| {
                x.pad(1, [0, part * PARTS - depth]).reshape(&[batch * PARTS, part, x.size(2)])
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

fn band_product<'a>(
    trace: &Trace<'a>,
    a: usize,
    [below, above]: [usize; 2],
    b: Value<'a>,
    dtype: DType,
) -> Value<'a> {
    let (batch, rows, width) = (b.size(0), trace.shape(a)[1], below + above + 1);
    let sums = |lines: Value<'a>, before: usize| {
        let padded = b.pad(1, [before, (rows + width - 1 - before).saturating_sub(b.size(1))]);
        let iota = |axis, count| trace.scope().iota(DType::I32, 2, axis, count);
        let windows = crate::stream::gather_runs(
            padded.reshape(&[batch * padded.size(1)]),
            iota(0, batch) * padded.size(1) + iota(1, rows),
            width,
        );
        (lines.convert(dtype) * windows.convert(dtype)).sum(2)
    };
    let own = sums(trace.diagonals(a, false), below);
    match trace.reflected(a, trace.diagonals(a, true)) {
        Some(columns) => own + sums(columns.only_if(columns.positions(2).ne(above), 0), above),
        None => own,
    }
}

/// The solution for operand 0, which is triangular, and `b`, which is stored as operand 1 is.
pub(super) fn solution<'a>(trace: &Trace<'a>, b: Value<'a>, lower: bool) -> Value<'a> {
    if trace.narrow_band(0).is_some() {
        return substitute(trace.diagonals(0, false), b, lower);
    }
    // The op reads one triangle, so a whole one needs no mask, and flags spare every transposition.
    let (storage, is_whole) = (trace.storage(0), trace.triangle(0).is_some());
    let a = if is_whole { trace.raw(0, &trace.whole(0)) } else { trace.read(0) };
    let (a_turned, b_turned) =
        (trace.is_column_major(0), b.size(2) > 1 && trace.is_column_major(1));
    let turned =
        |value: Value<'a>, is_turned| if is_turned { value.swap_axes(1, 2) } else { value };
    let op = MatrixOp::TriangularSolve {
        left: !b_turned,
        lower: lower != a_turned,
        unit_diagonal: storage.structure == Structure::UnitTriangular,
        transpose: a_turned != b_turned,
        conjugate: false,
    };
    let conjugated =
        |value: Value<'a>| if is_whole && storage.conjugate { value.conjugate() } else { value };
    let inputs = [turned(a, a_turned), turned(conjugated(b), b_turned)];
    conjugated(turned(
        trace.scope().add(&inputs, |graph, x| graph.add(Op::Matrix(op), x)),
        b_turned,
    ))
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
