//! Chooses the Fourier transforms and matrix ops that go to a routine.

use std::sync::Arc;

use millstream_graph::{DType, FftKind, MatrixOp, TensorType};
use millstream_routines::matrices::{self, Op, Problem};
use millstream_routines::{Threads, fourier};
use parking_lot::Mutex;

use super::{Planner, Routine, ready};
use crate::denormals::Denormals;

/// Generated code beats a routine on this many matrices of up to this size, a vector of them at a time.
const MANY: usize = 32;
const SMALL: usize = 6;
/// So it does on as many real signals of up to this length, which are one product.
const SHORT: usize = 64;
/// A solve of more rows than this, with at least so many right-hand sides, is cut in halves.
const MOST_SOLVED: usize = 128;
const LEAST_SIDES: usize = 128;

pub(super) fn fourier(kind: FftKind, lengths: &[usize], input: &TensorType) -> Option<Planner> {
    if let (FftKind::RealForward, &[length @ ..=SHORT]) = (kind, lengths)
        && input.elements() >= MANY * length
    {
        return None;
    }
    let kind = fourier::Kind {
        inverse: matches!(kind, FftKind::Inverse | FftKind::RealInverse),
        real: matches!(kind, FftKind::RealForward | FftKind::RealInverse),
        double_precision: input.dtype.real() == DType::F64,
    };
    let table_bytes = fourier::table_bytes(kind, lengths);
    let batch = input.shape[..input.rank() - lengths.len()].iter().product();
    let (lengths, bytes) = (lengths.to_vec(), input.bytes());
    let make = move |threads: &dyn Threads| {
        let plan =
            move || fourier::plan(kind, batch, &lengths).map(Arc::<dyn fourier::Transform>::from);
        let first = plan()?;
        let working_bytes = first.working_bytes(bytes, threads);
        let kept = Arc::new(Mutex::new(Some(first)));
        let dropped = kept.clone();
        let routine = Routine::new(working_bytes, move |inputs, outputs, threads| {
            let mut kept = kept.lock();
            let transform = kept.take().map_or_else(&plan, Ok)?;
            *kept = Some(transform.clone());
            drop(kept);
            transform.run(inputs[0], outputs[0], threads)
        });
        Ok(Routine { drop_tables: Some(Arc::new(move || *dropped.lock() = None)), ..routine })
    };
    Some(Planner { table_bytes, make: Box::new(make) })
}

pub(super) fn matrix(op: MatrixOp, inputs: &[&TensorType]) -> Option<Planner> {
    let (dtype, [batch @ .., rows, columns]) = (inputs[0].dtype, &inputs[0].shape[..]) else {
        return None;
    };
    let (batch, largest) = (
        batch.iter().product(),
        inputs.iter().flat_map(|input| &input.shape[batch.len()..]).max()?,
    );
    let generated = batch >= MANY && *largest <= SMALL && !matches!(op, MatrixOp::Eig { .. });
    // Halving it leaves most of the work to generated products, which are faster than the routine's.
    let is_halved = matches!(op, MatrixOp::TriangularSolve { .. })
        && *rows > MOST_SOLVED
        && inputs[1].elements() >= batch * rows * LEAST_SIDES;
    if generated || is_halved || dtype.bits() < 32 || u32::try_from(*rows).is_err() {
        return None;
    }
    let problem = Problem {
        op: match op {
            MatrixOp::Cholesky { lower: true } => return None,
            MatrixOp::Cholesky { lower: false } => Op::Cholesky,
            MatrixOp::TriangularSolve { left, lower, unit_diagonal, transpose, conjugate } => {
                Op::TriangularSolve { left, lower, unit_diagonal, transpose, conjugate }
            }
            MatrixOp::Lu => Op::Lu,
            MatrixOp::Qr => Op::Qr,
            MatrixOp::HouseholderProduct => Op::HouseholderProduct,
            MatrixOp::Eigh { lower } => Op::Eigh { lower, vectors: true },
            MatrixOp::Eigvalsh { lower } => Op::Eigh { lower, vectors: false },
            MatrixOp::Svd { vectors, full } => Op::Svd { vectors, full },
            MatrixOp::Eig { left, right } => Op::Eig { left, right },
        },
        batch,
        rows: *rows,
        columns: *columns,
        complex: dtype.is_complex(),
        double_precision: dtype.real() == DType::F64,
    };
    let working_bytes = move |threads: &dyn Threads| matrices::working_bytes(problem, threads);
    ready(working_bytes, move |inputs, outputs, threads| {
        // faer scales numbers so that they pass through subnormals, as in a complex reciprocal.
        let _denormals = Denormals::keep();
        matrices::run(problem, inputs, outputs, threads)
    })
}
