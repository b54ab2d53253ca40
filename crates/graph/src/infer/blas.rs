//! Checks the description of a BLAS call, so that a library which follows it stays inside its tensors.
//! An origin is only known when it runs, and the library must clamp that.

use super::regions::{call, returns};
use super::{Checked, require};
use crate::{Blas, BlasRoutine, DType, StoredMatrix, Structure, TensorType};

pub fn blas(Blas { call: described, body }: &Blas, inputs: &[&TensorType]) -> Checked<TensorType> {
    let &[result, scales, words, ref factors @ ..] = inputs else {
        return Err("expected a result, scales and words".into());
    };
    returns(
        "the body",
        &call("the body", body, inputs.iter().copied())?,
        std::slice::from_ref(result),
    )?;
    require!(!body.nodes().iter().any(|node| node.op.has_effects()), "the body has effects");
    let dtype = result.dtype;
    require!(matches!(dtype.real(), DType::F32 | DType::F64), "it is not defined for {dtype}");
    require!(inputs.iter().all(|input| input.rank() == 1), "each input must have one axis");
    require!(words.dtype == DType::U32, "the words must be u32");
    let enough = scales.dtype == dtype.real() && scales.bytes() >= 2 * dtype.bytes();
    require!(enough, "the scales must hold the parts of two {dtype}");
    require!(factors.len() == described.factors.len(), "each factor needs one tensor");

    let c = &described.result;
    for (matrix, ty) in described.factors.iter().zip(factors).chain([(c, &result)]) {
        require!(ty.dtype == dtype, "the factors must be {dtype}");
        require!(matrix.origin.is_none_or(|at| at < words.elements()), "an origin has no word");
        check_storage(matrix, ty.elements())?;
    }
    require!(!c.transposed && !c.conjugate, "the result cannot be transposed or conjugated");
    let are_apart = |stride| stride >= c.rows.min(c.below + c.above);
    require!(c.column_stride.is_none_or(are_apart), "the result's columns overlap");
    let is_plain = c.structure == Structure::General && c.is_whole();
    let fits = match (described.routine, &described.factors[..]) {
        (BlasRoutine::Product, [a, b]) => {
            is_plain && a.shape()[1] == b.shape()[0] && [a.shape()[0], b.shape()[1]] == c.shape()
        }
        (BlasRoutine::Update, [a @ b] | [a, b]) => {
            c.structure.is_mirrored() && a.shape() == b.shape() && a.shape()[0] == c.rows
        }
        (BlasRoutine::Multiply | BlasRoutine::Solve, [a]) => {
            let side = c.shape()[usize::from(described.right)];
            is_plain && a.structure.is_triangular() && a.rows == side
        }
        _ => false,
    };
    require!(fits, "the factors do not suit the routine and its result");
    Ok(result.clone())
}

fn check_storage(matrix: &StoredMatrix, elements: usize) -> Checked<()> {
    let &StoredMatrix { rows, columns, below, above, .. } = matrix;
    require!(rows.max(columns) < 1 << 31, "a matrix has over 2^31 rows or columns");
    require!(below < rows && above < columns, "a band is wider than its matrix");
    require!(matrix.row_stride == 1 || matrix.is_vector(), "only a vector's rows have a stride");
    let is_half = rows == columns && below.min(above) == 0;
    require!(matrix.structure == Structure::General || is_half, "it must store one triangle");
    require!(matrix.column_stride.is_some() || matrix.is_triangle(), "only a triangle is packed");
    let [low, high] = matrix.reach();
    require!(low >= 0 && high < elements as i128, "a matrix reaches outside its tensor");
    Ok(())
}
