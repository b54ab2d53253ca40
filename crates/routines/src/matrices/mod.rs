//! Factorisations and solves of batches of matrices, with LAPACK's conventions.

mod eig;
mod lu;
mod number;
mod qr;
mod spectral;
pub mod stored;
mod strips;
mod triangular;
mod tridiagonal;

use bytemuck::{cast_slice, cast_slice_mut};
use faer::dyn_stack::{MemBuffer, MemStack, StackReq};
use faer::reborrow::ReborrowMut;
use faer::{Mat, MatMut, MatRef};
use num_complex::{Complex32, Complex64};

use self::number::{Number, elements, elements_mut};
use crate::{OutOfMemory, Result, Threads, items_per_task, share};

/// The rows that a transposition takes at a time.
const TILE: usize = 16;

/// Operands and results are those of the graph's op of the same name. A failure gives NaNs.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    /// Of the upper triangle, which is the lower one in the order that faer is quick with.
    Cholesky,
    TriangularSolve {
        left: bool,
        lower: bool,
        unit_diagonal: bool,
        transpose: bool,
        conjugate: bool,
    },
    Lu,
    Qr,
    HouseholderProduct,
    Eigh {
        lower: bool,
        vectors: bool,
    },
    Svd {
        vectors: bool,
        full: bool,
    },
    Eig {
        left: bool,
        right: bool,
    },
}

/// An op, and the sizes of its first operand, none of which is zero.
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    pub op: Op,
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub complex: bool,
    pub double_precision: bool,
}

pub fn run(
    problem: Problem,
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
    threads: &dyn Threads,
) -> Result {
    let run = match (problem.complex, problem.double_precision) {
        (false, false) => run_batch::<f32>,
        (false, true) => run_batch::<f64>,
        (true, false) => run_batch::<Complex32>,
        (true, true) => run_batch::<Complex64>,
    };
    run(problem, inputs, outputs, threads)
}

fn run_batch<T: Number>(
    problem: Problem,
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
    threads: &dyn Threads,
) -> Result {
    let Problem { op, batch, rows, columns, .. } = problem;
    let written =
        outputs.iter().map(|output| output.len()).max().unwrap_or(0) / batch / size_of::<T>();
    let sweeps =
        if matches!(op, Op::Eigh { .. } | Op::Svd { .. } | Op::Eig { .. }) { 8 } else { 1 };
    let cost = written.max(rows * columns).saturating_mul(rows.min(columns) * sweeps);
    let items = items_per_task(threads, batch, 100 + cost / 4);

    let mut tasks: Vec<_> = (0..batch).step_by(items).map(|first| (first, Vec::new())).collect();
    for output in outputs {
        let item = output.len() / batch;
        tasks
            .iter_mut()
            .zip(output.chunks_mut(items * item))
            .for_each(|(task, part)| task.1.push(part.chunks_mut(item)));
    }
    share(threads, tasks.into_iter(), |(first, mut parts)| {
        let mut work = Workspace::<T>::new(problem)?;
        let mut outputs = Vec::new();
        for item in first..batch.min(first + items) {
            let input = |input: &[u8]| input.len() / batch * item..input.len() / batch * (item + 1);
            let operands =
                [inputs[0], inputs[inputs.len() - 1]].map(|all| cast_slice(&all[input(all)]));
            outputs.clear();
            outputs.extend(parts.iter_mut().filter_map(Iterator::next));
            if work.run(op, operands, &mut outputs, threads).is_none() {
                let nan = <T::Part>::of(f64::NAN);
                outputs.iter_mut().for_each(|output| cast_slice_mut(output).fill(nan));
            }
        }
        Ok(())
    })
}

/// What one thread reuses for each matrix of its share.
struct Workspace<T> {
    /// The operand, in column-major order.
    a: Mat<T>,
    /// The left and right factors or vectors.
    u: Mat<T>,
    v: Mat<T>,
    /// Two columns, for the values on a diagonal.
    values: Mat<T>,
    scratch: MemBuffer,
}

impl<T: Number> Workspace<T> {
    fn new(Problem { op, rows, columns, .. }: Problem) -> Result<Self> {
        let (shape, none, least) = ([rows, columns], [0, 0], rows.min(columns));
        let wanted = |wanted: bool, shape| if wanted { shape } else { none };
        let (a, u, v, scratch) = match op {
            Op::Cholesky => (none, none, none, triangular::cholesky_scratch::<T>(rows)),
            Op::TriangularSolve { .. } => (none, none, none, StackReq::EMPTY),
            Op::Lu => (shape, none, none, StackReq::EMPTY),
            Op::Qr => (shape, none, none, qr::scratch::<T>(rows, columns)),
            Op::HouseholderProduct => (shape, shape, none, qr::scratch::<T>(rows, columns)),
            Op::Eigh { vectors, .. } => {
                let padded = [rows.next_multiple_of(tridiagonal::BLOCK); 2];
                (shape, wanted(vectors, shape), padded, spectral::eigh_scratch::<T>(rows, vectors))
            }
            Op::Svd { vectors, full } => {
                let [u, v] =
                    shape.map(|size| wanted(vectors, [size, if full { size } else { least }]));
                (shape, u, v, spectral::svd_scratch::<T>(shape, vectors, full))
            }
            Op::Eig { left, right } => {
                let scratch = eig::scratch::<T>(rows, [left, right]);
                (shape, wanted(left, shape), wanted(right, shape), scratch)
            }
        };
        let matrix = |[rows, columns]: [usize; 2]| {
            let mut matrix = Mat::new();
            let bytes = rows * columns * size_of::<T>();
            matrix.try_reserve(rows, columns).map_err(|_| OutOfMemory { bytes })?;
            matrix.resize_with(rows, columns, |_, _| T::zeroed());
            Ok(matrix)
        };
        let scratch =
            MemBuffer::try_new(scratch).map_err(|_| OutOfMemory { bytes: scratch.size_bytes() })?;
        Ok(Self {
            a: matrix(a)?,
            u: matrix(u)?,
            v: matrix(v)?,
            values: matrix([least, 2])?,
            scratch,
        })
    }

    fn run(
        &mut self,
        op: Op,
        [a, second]: [&[T]; 2],
        outputs: &mut [&mut [u8]],
        threads: &dyn Threads,
    ) -> Option<()> {
        let size = self.values.nrows();
        load(self.a.as_mut(), a);
        // faer leaves some of its results' elements as they are, on the assumption that they are zero.
        [&mut self.u, &mut self.v, &mut self.values]
            .into_iter()
            .for_each(|it| it.fill(T::zeroed()));
        match op {
            Op::Cholesky => {
                let factor = cast_slice_mut(outputs[0]);
                factor.copy_from_slice(a);
                let factor = MatMut::from_column_major_slice_mut(factor, size, size);
                triangular::cholesky(factor, threads, MemStack::new(&mut self.scratch))?;
            }
            Op::TriangularSolve { left, lower, unit_diagonal, transpose, conjugate } => {
                let (a, x) =
                    (MatRef::from_row_major_slice(a, size, size), cast_slice_mut(outputs[0]));
                x.copy_from_slice(second);
                // X A = B is the transpose of A' X' = B'.
                let (a, lower) =
                    if transpose == left { (a.transpose(), !lower) } else { (a, lower) };
                let x = match left {
                    true => MatMut::from_row_major_slice_mut(x, size, second.len() / size),
                    false => MatMut::from_column_major_slice_mut(x, size, second.len() / size),
                };
                triangular::solve(a, x, [lower, unit_diagonal, conjugate], threads);
            }
            Op::Lu => {
                let [factors, pivots, permutation] = outputs else { return None };
                lu::factor(self.a.as_mut(), cast_slice_mut(pivots), threads);
                lu::permutation(cast_slice(pivots), cast_slice_mut(permutation));
                store(self.a.as_ref(), cast_slice_mut(factors));
            }
            Op::Qr => {
                let stack = MemStack::new(&mut self.scratch);
                qr::factor(self.a.as_mut(), cast_slice_mut(outputs[1]), threads, stack);
                store(self.a.as_ref(), cast_slice_mut(outputs[0]));
            }
            Op::HouseholderProduct => {
                let stack = MemStack::new(&mut self.scratch);
                qr::product(self.a.as_ref(), second, self.u.as_mut(), threads, stack);
                store(self.u.as_ref(), cast_slice_mut(outputs[0]));
            }
            Op::Eigh { lower, vectors } => {
                spectral::eigh(self, [lower, vectors], outputs, threads)?
            }
            Op::Svd { vectors, .. } => spectral::svd(self, vectors, outputs)?,
            Op::Eig { left, right } => T::eig(self, [left, right], outputs)?,
        }
        Some(())
    }
}

fn load<T: Number>(mut to: MatMut<'_, T>, from: &[T]) {
    let width = to.ncols();
    for first in (0..to.nrows()).step_by(TILE) {
        for at in 0..width {
            let column = elements_mut(to.rb_mut().col_mut(at))[first..].iter_mut().take(TILE);
            column
                .zip(from[first * width..].chunks_exact(width))
                .for_each(|(to, row)| *to = row[at]);
        }
    }
}

fn store<T: Number>(from: MatRef<'_, T>, to: &mut [T]) {
    let width = from.ncols();
    for first in (0..width).step_by(TILE) {
        let columns: [&[T]; TILE] =
            std::array::from_fn(|at| elements(from.col((first + at).min(width - 1))));
        for (at, row) in to.chunks_exact_mut(width).enumerate() {
            row[first..].iter_mut().zip(columns).for_each(|(to, column)| *to = column[at]);
        }
    }
}

fn store_adjoint<T: Number>(from: MatRef<'_, T>, to: &mut [T]) {
    for (row, column) in to.chunks_exact_mut(from.nrows()).zip(from.col_iter()) {
        row.iter_mut().zip(elements(column)).for_each(|(to, from)| *to = from.conjugate());
    }
}
