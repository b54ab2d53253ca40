//! Sorts, transforms, random bits and matrix ops.

use millstream_graph::{
    BinaryOp, Comparison, DType, Direction, FftKind, Literal, MatrixOp, Op, RandomAlgorithm,
    Result, TensorType, Value,
};

use super::operands::is_wide_float;
use super::{Generator, require};

fn is_key(dtype: DType) -> bool {
    dtype == DType::Bool || dtype.is_integer() || is_wide_float(dtype)
}

fn is_full_precision(dtype: DType) -> bool {
    matches!(dtype.real(), DType::F32 | DType::F64)
}

pub fn sort(g: &mut Generator) -> Result<Vec<Value>> {
    let mut inputs = vec![g.pick_exact(1, is_key)?];
    let ty = g.ty(inputs[0]);
    let axis = g.rng.usize(..ty.rank());
    if g.rng.bool() {
        let second = ty.with_dtype(g.dtype(is_key)?);
        inputs.push(g.exact_like(&second)?);
    }
    let two_keys = inputs.len() == 2 && g.rng.bool();
    if g.one_in(3) {
        inputs.push(g.graph.iota(ty.with_dtype(DType::I32), axis)?);
    }
    let direction = g.choose(&[Direction::Lt, Direction::Lt, Direction::Gt]);
    let total_order = ty.dtype.is_float() && g.rng.bool();
    let scalars =
        inputs.iter().flat_map(|&input| [g.graph.dtype(input); 2]).map(TensorType::scalar);
    let comparator = g.graph.region(scalars, |region, values| {
        let first = |direction| Op::Compare(Comparison { direction, total_order });
        let before = region.add(first(direction), &values[..2])?;
        if !two_keys {
            return Ok(vec![before]);
        }
        let tied = region.add(first(Direction::Eq), &values[..2])?;
        let second = region.compare(Direction::Lt, values[2], values[3])?;
        let wins_tie = region.binary(BinaryOp::And, tied, second)?;
        Ok(vec![region.binary(BinaryOp::Or, before, wins_tie)?])
    })?;
    g.graph.add_all(Op::Sort { axis, comparator }, &inputs)
}

pub fn top_k(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick_exact(1, is_key)?;
    let length = g.ty(x).shape.last().copied().unwrap_or(0);
    let k = g.size(length);
    g.graph.add_all(Op::TopK { k }, &[x])
}

pub fn fft(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick_exact(1, is_full_precision)?;
    let ty = g.ty(x);
    require(g.profile.dtypes.contains(&ty.dtype.complex()))?;
    let mut lengths = ty.shape[g.rng.usize(ty.rank().saturating_sub(3)..ty.rank())..].to_vec();
    require(lengths.iter().sum::<usize>() * ty.elements() < 1 << 22)?;
    let kind = match ty.dtype.is_complex() {
        true => g.choose(&[FftKind::Forward, FftKind::Inverse, FftKind::RealInverse]),
        false => FftKind::RealForward,
    };
    if let (FftKind::RealInverse, Some(last)) = (kind, lengths.last_mut()) {
        *last = (2 * *last).saturating_sub(g.rng.usize(1..=2));
    }
    Ok(vec![g.graph.add(Op::Fft { kind, lengths: lengths.into() }, &[x])?])
}

pub fn random_bits(g: &mut Generator) -> Result<Vec<Value>> {
    require(g.profile.dtypes.contains(&DType::U64))?;
    let (words, rank) = (g.rng.usize(2..=3), g.rng.usize(..4));
    let state = g.like(&TensorType::new(DType::U64, &[words]))?;
    let ty = TensorType { dtype: g.dtype(DType::is_unsigned)?, shape: g.shape(rank) };
    let algorithm = g.choose(&[RandomAlgorithm::ThreeFry, RandomAlgorithm::Philox]);
    g.graph.add_all(Op::RandomBits { algorithm, ty }, &[state])
}

/// Only results that are unique, of matrices that are well conditioned.
pub fn matrix(g: &mut Generator) -> Result<Vec<Value>> {
    let dtype = g.dtype(is_full_precision)?;
    let (rows, columns) = (g.size(40), g.size(40));
    let batch = (0..g.rng.usize(..3)).map(|_| g.size(5)).collect::<Vec<_>>();
    let ty = |rows, columns| TensorType::new(dtype, &[&batch[..], &[rows, columns]].concat());
    let dominant = |g: &mut Generator, columns: usize| {
        let diagonal = Literal::from_fn(ty(rows, columns), |position| {
            let on_diagonal = position / columns % rows == position % columns;
            if on_diagonal { 4 * rows.max(columns) } else { 0 }
        });
        let (random, diagonal) = (g.fresh(ty(rows, columns)), g.graph.constant(diagonal));
        g.graph.binary(BinaryOp::Add, random, diagonal)
    };
    let [left, lower, unit_diagonal, transpose, conjugate] = [(); 5].map(|()| g.rng.bool());
    let (square, oblong) = (dominant(g, rows)?, dominant(g, columns)?);
    let add = |g: &mut Generator, op, inputs: &[Value]| g.graph.add_all(Op::Matrix(op), inputs);
    match g.rng.u8(..6) {
        0 => add(g, MatrixOp::Cholesky { lower }, &[square]),
        1 => {
            let a = g.graph.binary_with(BinaryOp::Divide, square, 4 * rows)?;
            let b = g.fresh(if left { ty(rows, columns) } else { ty(columns, rows) });
            add(
                g,
                MatrixOp::TriangularSolve { left, lower, unit_diagonal, transpose, conjugate },
                &[a, b],
            )
        }
        2 => {
            let needs_pivots = g.graph.reverse(oblong, &[batch.len()])?;
            add(g, MatrixOp::Lu, &[needs_pivots])
        }
        3 => {
            let mut results = add(g, MatrixOp::Qr, &[oblong])?;
            if rows >= columns {
                results.extend(add(g, MatrixOp::HouseholderProduct, &results)?);
            }
            Ok(results)
        }
        4 => Ok(add(g, MatrixOp::Eigh { lower }, &[square])?.split_off(1)),
        _ => add(g, MatrixOp::Svd { vectors: false, full: false }, &[oblong]),
    }
}
