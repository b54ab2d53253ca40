//! Triangular solves in cuBLAS. Its matrices are column-major, so it solves the transposed system,
//! in which the sides and the triangles change places.

use millstream_graph::{MatrixOp, Op, TensorType};

use super::classic::{Argument, Calls};
use super::stored::{flag, number, operation};

/// Generated code takes a step for each row, but does the whole batch in each. A call takes about as
/// long as this many steps.
pub const ROWS_OF_A_CALL: usize = 24;

pub fn calls(op: &Op, inputs: &[&TensorType]) -> Option<Calls> {
    let (&Op::Matrix(op), [matrix, sides]) = (op, inputs) else { return None };
    let MatrixOp::TriangularSolve { left, lower, unit_diagonal, transpose, conjugate } = op else {
        return None;
    };
    let &[ref batch @ .., rows, columns] = &sides.shape[..] else { return None };
    let (batch, size) = (batch.iter().product::<usize>(), if left { rows } else { columns });
    // A real batch is faster in blocks, each of which is one launch for all its matrices.
    let suits = size > batch * ROWS_OF_A_CALL && (batch == 1 || matrix.dtype.is_complex());
    (sides.elements() > 0 && suits).then_some(())?;
    let conjugate = conjugate && matrix.dtype.is_complex();
    // The routine for a vector is several times as fast, and has no sides.
    let is_vector = size == rows * columns && !conjugate;
    let operation = operation(transpose != (is_vector && left), conjugate)?;
    let list = |item: usize| {
        let at =
            |operand, each: usize| Argument::Address { operand, element: (item * each) as i64 };
        let flags = [flag(left), flag(lower), operation, flag(unit_diagonal)];
        let operands = [at(0, size * size), number(size), at(2, rows * columns)];
        if is_vector {
            return [&flags[1..], &[number(size)], &operands, &[number(1)]].concat();
        }
        let sizes = [number(columns), number(rows), Argument::One];
        [&flags[..], &sizes, &operands, &[number(columns)]].concat()
    };
    let (name, lists) = (if is_vector { "trsv" } else { "trsm" }, (0..batch).map(list).collect());
    Some(Calls { name: name.into(), dtype: matrix.dtype, lists, copied: sides.elements() })
}
