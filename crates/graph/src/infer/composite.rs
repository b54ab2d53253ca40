//! Result types of selection, Fourier transforms, random bits and matrix ops.

use smallvec::smallvec;

use super::{Checked, Types, exactly, require};
use crate::{DType, FftKind, MatrixOp, TensorType};

pub fn top_k(k: usize, [input]: [&TensorType; 1]) -> Checked<Types> {
    require!(!input.dtype.is_complex(), "it is not defined for {}", input.dtype);
    let mut values = input.clone();
    let length = values.shape.last_mut().ok_or("the input needs an axis")?;
    require!(k <= *length, "there are fewer than {k} elements to choose from");
    require!(i32::try_from(*length).is_ok(), "positions do not fit in an i32");
    *length = k;
    Ok(smallvec![values.clone(), values.with_dtype(DType::I32)])
}

pub fn fft(kind: FftKind, lengths: &[usize], [input]: [&TensorType; 1]) -> Checked<TensorType> {
    require!((1..=input.rank()).contains(&lengths.len()), "it cannot take {} axes", lengths.len());
    let dtype = input.dtype;
    let real = matches!(dtype, DType::F32 | DType::F64);
    let defined = if kind == FftKind::RealForward { real } else { dtype.is_complex() };
    require!(defined, "it is not defined for {dtype}");

    let full = [&input.shape[..input.rank() - lengths.len()], lengths].concat();
    let mut half = full.clone();
    half[input.rank() - 1] = FftKind::half_spectrum(lengths[lengths.len() - 1]);
    let (expected, result) = match kind {
        FftKind::Forward | FftKind::Inverse => (&full, TensorType::new(dtype, &full)),
        FftKind::RealForward => (&full, TensorType::new(dtype.complex(), &half)),
        FftKind::RealInverse => (&half, TensorType::new(dtype.real(), &full)),
    };
    require!(input.shape[..] == expected[..], "these lengths need the shape {expected:?}");
    Ok(result)
}

pub fn random_bits(ty: &TensorType, [state]: [&TensorType; 1]) -> Checked<Types> {
    let words = state.dtype == DType::U64 && matches!(state.shape[..], [2 | 3]);
    require!(words, "the state must be a u64[2] or a u64[3]");
    require!(ty.dtype.is_integer() && ty.dtype.bits() >= 8, "it cannot produce {}", ty.dtype);
    Ok(smallvec![state.clone(), ty.clone()])
}

pub fn matrix(op: MatrixOp, inputs: &[&TensorType]) -> Checked<Types> {
    use MatrixOp::*;
    let (matrix, second) = match op {
        TriangularSolve { .. } | HouseholderProduct => exactly(inputs).map(|[a, b]| (a, b))?,
        _ => exactly(inputs).map(|[a]| (a, a))?,
    };
    let dtype = matrix.dtype;
    require!(dtype.is_float() || dtype.is_complex(), "it is not defined for {dtype}");
    let &[ref batch @ .., rows, columns] = &matrix.shape[..] else {
        return Err("a matrix needs two axes".into());
    };
    if !matches!(op, Lu | Qr | HouseholderProduct | Svd { .. }) {
        require!(rows == columns, "the matrix must be square");
    }
    let batched = |dtype, shape: &[usize]| TensorType::new(dtype, &[batch, shape].concat());
    let diagonal = rows.min(columns);
    let second_size = |back: usize| second.shape.iter().rev().nth(back).copied().unwrap_or(0);
    Ok(match op {
        Cholesky { .. } => smallvec![matrix.clone()],
        TriangularSolve { left, .. } => {
            let shape = if left { [rows, second_size(0)] } else { [second_size(1), rows] };
            let expected = batched(dtype, &shape);
            require!(*second == expected, "the right-hand sides must be a {expected}");
            smallvec![expected]
        }
        Lu => {
            let positions = |count| batched(DType::I32, &[count]);
            smallvec![matrix.clone(), positions(diagonal), positions(rows)]
        }
        Qr => smallvec![matrix.clone(), batched(dtype, &[diagonal])],
        HouseholderProduct => {
            require!(rows >= columns, "the matrix must not be wider than it is tall");
            let expected = batched(dtype, &[second_size(0).min(columns)]);
            require!(*second == expected, "the scales must be a {expected}");
            smallvec![matrix.clone()]
        }
        Eigh { .. } => smallvec![matrix.clone(), batched(dtype.real(), &[rows])],
        Eigvalsh { .. } => smallvec![batched(dtype.real(), &[rows])],
        Svd { vectors, full } => {
            let mut results: Types = smallvec![batched(dtype.real(), &[diagonal])];
            if vectors {
                results.push(batched(dtype, &[rows, if full { rows } else { diagonal }]));
                results.push(batched(dtype, &[if full { columns } else { diagonal }, columns]));
            }
            results
        }
        Eig { left, right } => {
            let mut results: Types = smallvec![batched(dtype.complex(), &[rows])];
            let vectors = matrix.with_dtype(dtype.complex());
            results.extend(std::iter::repeat_n(vectors, usize::from(left) + usize::from(right)));
            results
        }
    })
}
