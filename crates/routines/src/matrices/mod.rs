//! Factorisations and solves of batches of matrices, with LAPACK's conventions.

mod eig;
mod eigh;
mod lu;
mod number;
mod qr;
mod small;
pub mod stored;
mod strips;
mod svd;
mod transposing;
mod triangular;
mod tridiagonal;

use bytemuck::{cast_slice, cast_slice_mut};
use faer::dyn_stack::{MemBuffer, MemStack, StackReq};
use faer::{Mat, MatMut, MatRef};
use num_complex::{Complex32, Complex64};

use self::number::Number;
use self::transposing::{load, store, store_adjoint};
use crate::{OutOfMemory, Result, Threads, items_per_task, share};

/// What all the vectors that an op keeps at once take, for each element of the diagonal.
const VECTOR_BYTES: usize = 512;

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

enum Failure {
    NoAnswer,
    Memory(OutOfMemory),
}

impl From<OutOfMemory> for Failure {
    fn from(error: OutOfMemory) -> Self {
        Self::Memory(error)
    }
}

type Outcome<T = ()> = std::result::Result<T, Failure>;

/// The most memory that [`run`] allocates.
pub fn working_bytes(problem: Problem, threads: &dyn Threads) -> usize {
    let threads = threads.count();
    let of_one = match (problem.complex, problem.double_precision) {
        (false, false) => Workspace::<f32>::most_bytes,
        (false, true) => Workspace::<f64>::most_bytes,
        (true, false) => Workspace::<Complex32>::most_bytes,
        (true, true) => Workspace::<Complex64>::most_bytes,
    };
    of_one(problem, threads).saturating_mul(threads.min(problem.batch))
}

pub fn run(
    problem: Problem,
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
    threads: &dyn Threads,
) -> Result {
    if let Some(outcome) = small::run(problem, inputs, outputs, threads) {
        return outcome;
    }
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
            match work.run(problem, operands, &mut outputs, threads) {
                Ok(()) => {}
                Err(Failure::Memory(error)) => return Err(error),
                Err(Failure::NoAnswer) => {
                    let nan = <T::Part>::of(f64::NAN);
                    outputs.iter_mut().for_each(|output| cast_slice_mut(output).fill(nan));
                }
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
    /// The shapes of `a`, `u` and `v`, and the scratch memory.
    fn needs(Problem { op, rows, columns, .. }: Problem) -> ([[usize; 2]; 3], StackReq) {
        let (shape, none, least) = ([rows, columns], [0, 0], rows.min(columns));
        let wanted = |wanted: bool, shape| if wanted { shape } else { none };
        match op {
            Op::Cholesky => ([none; 3], triangular::cholesky_scratch::<T>(rows)),
            Op::TriangularSolve { .. } => ([none; 3], StackReq::EMPTY),
            Op::Lu => ([shape, none, none], StackReq::EMPTY),
            Op::Qr => ([shape, none, none], qr::scratch::<T>(rows, columns)),
            Op::HouseholderProduct => ([shape, shape, none], qr::scratch::<T>(rows, columns)),
            Op::Eigh { vectors, .. } => {
                let padded = [rows.next_multiple_of(tridiagonal::BLOCK); 2];
                ([shape, wanted(vectors, shape), padded], eigh::scratch::<T>(rows, vectors))
            }
            Op::Svd { vectors, full } => {
                let most = rows.max(columns);
                let u = wanted(vectors, [most, if full { most } else { least }]);
                ([[most, least], u, wanted(vectors, [least; 2])], qr::scratch::<T>(most, least))
            }
            Op::Eig { left, right } => {
                let scratch = eig::scratch::<T>(rows, [left, right]);
                ([shape, wanted(left, shape), wanted(right, shape)], scratch)
            }
        }
    }

    /// Its own memory, and what the op allocates on the way.
    fn most_bytes(problem: Problem, threads: usize) -> usize {
        let ((shapes, scratch), Problem { op, rows, columns, .. }) =
            (Self::needs(problem), problem);
        let (least, most) = (rows.min(columns), rows.max(columns));
        let (squares, reflected) = match op {
            Op::Eigh { vectors: true, .. } => (0, rows),
            Op::Svd { vectors, .. } => {
                let own = usize::from(svd::is_tall(most, least));
                (own + if vectors { 5 } else { 0 }, shapes[1][1])
            }
            Op::Eig { left, right } if left || right => (7, rows),
            Op::Eig { .. } => (1, 0),
            _ => (0, 0),
        };
        let strips = reflected.div_ceil(strips::LEAST_WIDTH).min(threads);
        let reflecting = qr::scratch::<T>(most, least.max(reflected)).size_bytes() * strips;
        // faer rounds the length of a column up to whole cache lines.
        let bytes = |[rows, columns]: [usize; 2]| {
            (rows * size_of::<T>()).next_multiple_of(64).saturating_mul(columns)
        };
        let columns = if matches!(op, Op::Svd { .. }) { 4 } else { 2 };
        let vectors = bytes([most, columns]) + least * VECTOR_BYTES;
        let others = [squares * bytes([least; 2]), scratch.size_bytes(), reflecting, vectors];
        shapes.map(bytes).into_iter().chain(others).fold(0, usize::saturating_add)
    }

    fn new(problem: Problem) -> Result<Self> {
        let ([a, u, v], scratch) = Self::needs(problem);
        let scratch =
            MemBuffer::try_new(scratch).map_err(|_| OutOfMemory { bytes: scratch.size_bytes() })?;
        Ok(Self {
            a: matrix(a)?,
            u: matrix(u)?,
            v: matrix(v)?,
            values: matrix([problem.rows.min(problem.columns), 2])?,
            scratch,
        })
    }

    fn run(
        &mut self,
        Problem { op, rows, columns, .. }: Problem,
        [a, second]: [&[T]; 2],
        outputs: &mut [&mut [u8]],
        threads: &dyn Threads,
    ) -> Outcome {
        let size = self.values.nrows();
        let is_adjoint = matches!(op, Op::Svd { .. }) && rows < columns;
        if is_adjoint {
            self.a.copy_from(MatRef::from_row_major_slice(a, rows, columns).adjoint());
        } else {
            load(self.a.as_mut(), a);
        }
        // faer leaves some of its results' elements as they are, on the assumption that they are zero.
        [&mut self.u, &mut self.v, &mut self.values]
            .into_iter()
            .for_each(|it| it.fill(T::zeroed()));
        match op {
            Op::Cholesky => {
                let factor = cast_slice_mut(outputs[0]);
                factor.copy_from_slice(a);
                let factor = MatMut::from_column_major_slice_mut(factor, size, size);
                triangular::cholesky(factor, threads, MemStack::new(&mut self.scratch))
                    .ok_or(Failure::NoAnswer)?;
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
                let [factors, pivots, permutation] = outputs else { return Err(Failure::NoAnswer) };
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
            Op::Eigh { lower, vectors } => eigh::eigh(self, [lower, vectors], outputs, threads)?,
            Op::Svd { .. } => svd::svd(self, is_adjoint, outputs, threads)?,
            Op::Eig { .. } => eig::eig(self, outputs, threads)?,
        }
        Ok(())
    }
}

/// A matrix of zeros.
fn matrix<T: Number>([rows, columns]: [usize; 2]) -> Result<Mat<T>> {
    let mut matrix = Mat::new();
    let bytes = rows * columns * size_of::<T>();
    matrix.try_reserve(rows, columns).map_err(|_| OutOfMemory { bytes })?;
    matrix.resize_with(rows, columns, |_, _| T::zeroed());
    Ok(matrix)
}

fn if_wanted<T>(matrix: &mut Mat<T>, wanted: bool) -> Option<MatMut<'_, T>> {
    wanted.then(|| matrix.as_mut())
}

/// Brings the elements near one by a power of two, which it returns, if they are all finite.
fn normalise<T: Number>(a: &mut Mat<T>) -> Outcome<f64> {
    let mut largest = f64::MIN_POSITIVE;
    for element in
        (0..a.ncols()).flat_map(|column| a.col_as_slice(column)).map(|element| element.widen())
    {
        element.is_finite().then_some(()).ok_or(Failure::NoAnswer)?;
        largest = largest.max(element.re.abs()).max(element.im.abs());
    }
    let scale =
        f64::from_bits(largest.to_bits() & f64::INFINITY.to_bits()).min(1.0 / f64::MIN_POSITIVE);
    let reciprocal = scale.recip();
    for column in 0..a.ncols() {
        a.col_as_slice_mut(column)
            .iter_mut()
            .for_each(|element| *element = T::narrow(element.widen() * reciprocal));
    }
    Ok(scale)
}
