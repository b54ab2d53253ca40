//! Factorisations and solves of batches of matrices, with LAPACK's conventions.

mod lu;
mod number;
mod qr;
mod spectral;

use std::sync::OnceLock;

use bytemuck::{cast_slice, cast_slice_mut};
use faer::dyn_stack::{MemBuffer, MemStack, StackReq};
use faer::linalg::cholesky::llt::factor as llt;
use faer::linalg::triangular_solve as solve;
use faer::reborrow::ReborrowMut;
use faer::{Conj, Mat, MatMut, MatRef, Par};
use num_complex::{Complex32, Complex64};

use self::number::{Number, elements, elements_mut};
use crate::{OutOfMemory, Result, Threads, items_per_task, share};

/// The multiplications from which one matrix is shared between threads.
const PARALLEL_COST: usize = 1 << 27;
/// The rows that a transposition takes at a time.
const TILE: usize = 16;

/// Operands and results are those of the graph's op of the same name. A failure gives NaNs.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    Cholesky {
        lower: bool,
    },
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
    let pool =
        if batch < threads.count() && cost >= PARALLEL_COST { pool(threads.count()) } else { None };
    let items = if pool.is_some() { batch } else { items_per_task(threads, batch, 100 + cost / 4) };

    let mut tasks: Vec<_> = (0..batch).step_by(items).map(|first| (first, Vec::new())).collect();
    for output in outputs {
        let item = output.len() / batch;
        tasks
            .iter_mut()
            .zip(output.chunks_mut(items * item))
            .for_each(|(task, part)| task.1.push(part.chunks_mut(item)));
    }
    let work = |par, (first, mut parts): (usize, Vec<std::slice::ChunksMut<u8>>)| {
        let mut work = Workspace::<T>::new(problem, par)?;
        let mut outputs = Vec::new();
        for item in first..batch.min(first + items) {
            let input = |input: &[u8]| input.len() / batch * item..input.len() / batch * (item + 1);
            let operands =
                [inputs[0], inputs[inputs.len() - 1]].map(|all| cast_slice(&all[input(all)]));
            outputs.clear();
            outputs.extend(parts.iter_mut().filter_map(Iterator::next));
            if work.run(op, operands, &mut outputs).is_none() {
                let nan = <T::Part>::of(f64::NAN);
                outputs.iter_mut().for_each(|output| cast_slice_mut(output).fill(nan));
            }
        }
        Ok(())
    };
    match pool {
        Some(pool) => pool.install(|| work(Par::rayon(threads.count()), tasks.remove(0))),
        None => share(threads, tasks.into_iter(), |task| work(Par::Seq, task)),
    }
}

/// The only kind of threads that faer can use. They sleep unless a large matrix is being worked on.
fn pool(threads: usize) -> Option<&'static rayon::ThreadPool> {
    static POOL: OnceLock<(u32, Option<rayon::ThreadPool>)> = OnceLock::new();
    let (owner, pool) = POOL.get_or_init(|| {
        let builder = rayon::ThreadPoolBuilder::new().thread_name(|at| format!("mill-matrix-{at}"));
        (std::process::id(), builder.num_threads(threads).build().ok())
    });
    // A forked process has the pool without its threads.
    pool.as_ref()
        .filter(|pool| *owner == std::process::id() && pool.current_num_threads() >= threads)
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
    par: Par,
}

impl<T: Number> Workspace<T> {
    fn new(Problem { op, rows, columns, .. }: Problem, par: Par) -> Result<Self> {
        let (shape, none, least) = ([rows, columns], [0, 0], rows.min(columns));
        let wanted = |wanted: bool, shape| if wanted { shape } else { none };
        let (a, u, v, scratch) = match op {
            Op::Cholesky { .. } => (
                shape,
                none,
                none,
                llt::cholesky_in_place_scratch::<T>(rows, par, Default::default()),
            ),
            Op::TriangularSolve { .. } => (none, none, none, StackReq::EMPTY),
            Op::Lu => (shape, none, none, StackReq::EMPTY),
            Op::Qr => (shape, none, none, qr::scratch::<T>(rows, columns)),
            Op::HouseholderProduct => (shape, shape, none, qr::scratch::<T>(rows, columns)),
            Op::Eigh { .. } => (shape, shape, none, spectral::eigh_scratch::<T>(rows, par)),
            Op::Svd { vectors, full } => {
                let [u, v] =
                    shape.map(|size| wanted(vectors, [size, if full { size } else { least }]));
                (shape, u, v, spectral::svd_scratch::<T>(shape, vectors, full, par))
            }
            Op::Eig { left, right } => {
                let scratch = spectral::eig_scratch::<T>(rows, [left, right], par);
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
            par,
        })
    }

    fn run(&mut self, op: Op, [a, second]: [&[T]; 2], outputs: &mut [&mut [u8]]) -> Option<()> {
        load(self.a.as_mut(), a);
        match op {
            Op::Cholesky { lower } => self.cholesky(lower, cast_slice_mut(outputs[0]))?,
            Op::TriangularSolve { left, lower, unit_diagonal, transpose, conjugate } => {
                let size = self.values.nrows();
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
                let solve = match (lower, unit_diagonal) {
                    (true, false) => solve::solve_lower_triangular_in_place_with_conj,
                    (true, true) => solve::solve_unit_lower_triangular_in_place_with_conj,
                    (false, false) => solve::solve_upper_triangular_in_place_with_conj,
                    (false, true) => solve::solve_unit_upper_triangular_in_place_with_conj,
                };
                solve(a, if conjugate { Conj::Yes } else { Conj::No }, x, self.par);
            }
            Op::Lu => {
                let [factors, pivots, permutation] = outputs else { return None };
                lu::factor(self.a.as_mut(), cast_slice_mut(pivots), self.par);
                lu::permutation(cast_slice(pivots), cast_slice_mut(permutation));
                store(self.a.as_ref(), cast_slice_mut(factors));
            }
            Op::Qr => {
                let stack = MemStack::new(&mut self.scratch);
                qr::factor(self.a.as_mut(), cast_slice_mut(outputs[1]), self.par, stack);
                store(self.a.as_ref(), cast_slice_mut(outputs[0]));
            }
            Op::HouseholderProduct => {
                let stack = MemStack::new(&mut self.scratch);
                qr::product(self.a.as_ref(), second, self.u.as_mut(), self.par, stack);
                store(self.u.as_ref(), cast_slice_mut(outputs[0]));
            }
            Op::Eigh { lower } => spectral::eigh(self, lower, outputs)?,
            Op::Svd { vectors, .. } => spectral::svd(self, vectors, outputs)?,
            Op::Eig { left, right } => T::eig(self, [left, right], outputs)?,
        }
        Some(())
    }

    fn cholesky(&mut self, lower: bool, output: &mut [T]) -> Option<()> {
        self.keep_triangle(lower);
        let stack = MemStack::new(&mut self.scratch);
        llt::cholesky_in_place(
            self.a.as_mut(),
            Default::default(),
            self.par,
            stack,
            Default::default(),
        )
        .ok()?;
        self.keep_triangle(true);
        if lower {
            store(self.a.as_ref(), output)
        } else {
            store_adjoint(self.a.as_ref(), output)
        }
        Some(())
    }

    /// Leaves the lower triangle of the Hermitian matrix that one triangle stands for, with zeros above.
    fn keep_triangle(&mut self, lower: bool) {
        for column in 0..self.a.ncols() {
            for row in (0..column).filter(|_| !lower) {
                self.a[(column, row)] = self.a[(row, column)].conjugate();
            }
            let elements = self.a.col_as_slice_mut(column);
            elements[..column].fill(T::zeroed());
            elements[column] = T::of(elements[column].widen().re);
        }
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
