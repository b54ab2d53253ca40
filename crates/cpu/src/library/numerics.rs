//! Chooses the Fourier transforms and matrix ops that go to a routine.

use millstream_graph::{DType, FftKind, MatrixOp, TensorType};
use millstream_routines::fourier;
use millstream_routines::matrices::{self, Op, Problem};

use super::{Planner, ready, routine};
use crate::denormals::Denormals;
use millstream_routines::Threads;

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
    let lengths = lengths.to_vec();
    Some(Box::new(move || {
        let transform = fourier::plan(kind, &lengths);
        routine(move |inputs, outputs, threads| transform(inputs[0], outputs[0], threads))
    }))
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
    ready(move |inputs, outputs, threads| {
        let _denormals = Denormals::keep();
        matrices::run(problem, inputs, outputs, &KeepingSubnormals(threads))
    })
}

/// faer scales numbers so that they pass through subnormals, as in a complex reciprocal.
struct KeepingSubnormals<'a>(&'a dyn Threads);

impl Threads for KeepingSubnormals<'_> {
    fn count(&self) -> usize {
        self.0.count()
    }

    fn run(&self, times: usize, task: &(dyn Fn(usize) + Sync)) {
        self.0.run(times, &|index| {
            let _denormals = Denormals::keep();
            task(index);
        });
    }
}
