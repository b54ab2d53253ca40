//! Replaces gathers and scatters with whole vectors and shuffles, where the pattern is regular.

use itertools::Itertools;
use millstream_kernel::index::Var;
use millstream_kernel::{Builder, Reg, Scalar, scalar};

use super::vectors::Vectors;
use super::walk::{Loop, Span, each};
use crate::nest::{Expr, ExprId, Nest};
use crate::schedule::cpu::lanes_below;
use crate::schedule::{Evaluator, Lanes, MOST_INTERLEAVED, Point};

/// Each takes a square of shuffles, which is a lot of code.
const MOST_TRANSPOSED: usize = 4;
/// The sides of a block of squares: several lines of each row that it reads, and one of each that
/// it writes.
const BLOCK: [i64; 2] = [128, 16];

/// In a pointwise nest: another variable, and the loads that run along it and not along `vector`.
pub fn transposed_along(nest: &Nest, vector: Var, lanes: u16) -> Option<(Var, Vec<ExprId>)> {
    if nest.outer.len() < 2 || lanes < 4 || !nest.is_pointwise() {
        return None;
    }
    let mut others =
        nest.outer.iter().filter(|&&var| var != vector && 2 * var.extent >= lanes.into());
    others.find_map(|&var| {
        let loads = nest.exprs.iter().filter(|(_, expr)| {
            matches!(expr, Expr::Load(load) if load.index.stride(var).map(i64::abs) == Some(1)
                && load.index.stride(vector).is_some_and(|stride| stride.abs() > MOST_INTERLEAVED))
        });
        let loads = loads.map(|(id, _)| id).take(MOST_TRANSPOSED).collect_vec();
        (!loads.is_empty()).then_some((var, loads))
    })
}

/// Loads squares along one variable, turns them in registers, and uses them along another.
pub struct Transposition {
    vector: Loop,
    other: Var,
    loads: Vec<ExprId>,
}

pub fn transposition(nest: &Nest, vectors: &Vectors) -> Option<Transposition> {
    let vector = vectors.outer?;
    let (other, loads) = transposed_along(nest, vector.var, vector.lanes)?;
    Some(Transposition { vector, other, loads })
}

/// The loops over rows. Those of a transposition come last, and are cut only between its squares.
pub fn outer_loops(nest: &Nest, vectors: &Vectors) -> Vec<Loop> {
    let own =
        |&var: &Var| vectors.outer.filter(|vector| vector.var == var).unwrap_or(Loop::scalar(var));
    let mut loops = nest.outer.iter().map(own).collect_vec();
    if let Some(Transposition { vector, other, .. }) = transposition(nest, vectors) {
        loops.retain(|own| own.var != vector.var && own.var != other);
        let granule = BLOCK[0].min(1 << (other.extent / 8).max(1).ilog2());
        loops.extend([
            Loop { granule: granule.max(vector.granule), ..Loop::scalar(other) },
            Loop { peeled: false, ..vector },
        ]);
    }
    loops
}

impl Transposition {
    pub fn emit(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        nest: &Nest,
        spans: &[Span],
        mut row: impl FnMut(&mut Builder, Point),
    ) {
        let [outside @ .., other, vector] = spans else {
            unreachable!("a transposition has two loops")
        };
        let (signature, lanes) = (evaluator.signature, self.vector.lanes);
        let side = i64::from(lanes);
        let storage = |id: &ExprId| scalar::storage(nest.exprs.dtype(*id));
        let squares =
            self.loads.iter().map(|id| b.local(storage(id), (side * side) as usize)).collect_vec();
        let is_ragged = |var: Var| signature.is_generic() || var.extent % side != 0;
        let mut in_block = |b: &mut Builder, point: &Point, other: &Span, vector: &Span| {
            let (step, point) = (b.int(Scalar::I64, side), point.clone());
            b.for_each(other.start, other.end, step, |b, start| {
                let left = b.sub(other.end, start);
                let mask = is_ragged(self.other).then(|| lanes_below(b, left, lanes));
                let along = point.across(start, Lanes { var: self.other, count: lanes, mask });
                each(b, signature, point, &[*vector], |b, point| {
                    let (first, last) = (point.get(self.vector.var), b.sub_int(vector.end, 1));
                    for (&id, &square) in self.loads.iter().zip(&squares) {
                        let lines = (0..side).map(|line| {
                            let at = b.add_int(first, line);
                            let at = if is_ragged(self.vector.var) { b.min(at, last) } else { at };
                            let line =
                                evaluator.stored(b, &mut along.with(self.vector.var, at), id);
                            b.splat(line, lanes)
                        });
                        let lines: Vec<Reg> = lines.collect();
                        for (line, transposed) in (0..).zip(b.transpose(&lines)) {
                            let slot = b.int(Scalar::I64, line * side);
                            b.store(square, slot, transposed, None);
                        }
                    }
                    let end = b.add(start, step);
                    let end = if is_ragged(self.other) { b.min(end, other.end) } else { end };
                    each(b, signature, point, &[Span { start, end, ..*other }], |b, mut point| {
                        let line = b.sub(point.get(self.other), start);
                        let slot = b.mul_int(line, side);
                        for (&id, &square) in self.loads.iter().zip(&squares) {
                            let stored = b.load(square, slot, lanes, None);
                            evaluator.assume_stored(b, &mut point, id, stored);
                        }
                        row(b, point);
                    });
                });
            });
        };
        let [tall, wide] = BLOCK.map(|size| size.max(side));
        each(b, signature, Point::default(), outside, |b, point| {
            other.in_blocks(b, tall, |b, other| {
                vector.in_blocks(b, wide, |b, vector| in_block(b, &point, &other, &vector));
            });
        });
    }
}
