//! How cuSOLVER factorises one matrix, as plain data.
//!
//! cuSOLVER overwrites column-major matrices, so each input is copied to a temporary and each result
//! from one. Those copies also transpose, clear the other triangle, and turn failures into NaNs.
//! A batch is done one matrix at a time.

use millstream_graph::{DType, MatrixOp, Op, TensorType, infer};

use super::kernels::{self, Copying, Guard, Launch, STATUS_BYTES};

/// Generated code takes steps for each row, but does the whole batch in each. A call takes about as
/// long as the steps for this many rows.
const ROWS_OF_AN_ELIMINATION: usize = 128;
const ROWS_OF_A_SPECTRUM: usize = 64;
/// Up to this side Jacobi's method is faster than the QR iteration.
const MOST_JACOBI_SIDE: usize = 1024;
/// Positions, and the sizes of workspaces, must fit in an i32.
const MOST_ELEMENTS: usize = 1 << 28;

/// `CUBLAS_FILL_MODE_LOWER`, for which the routines are faster.
const LOWER: Argument = Argument::Number(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    /// A size, a letter, or a member of an enumeration.
    Number(usize),
    /// The address of one of the recipe's buffers.
    Buffer(usize),
    Workspace,
    /// The workspace's number of elements. A query takes the address of that.
    WorkspaceSize,
    JacobiSettings,
}

pub struct Recipe {
    pub dtype: DType,
    pub batch: usize,
    /// The bytes of each buffer: one matrix's inputs and results, its status, and temporaries.
    pub buffers: Vec<usize>,
    /// The buffer that follows the results. It must start as zeros.
    pub status: usize,
    /// Kernels and their buffers.
    pub before: Vec<(Launch, [usize; 3])>,
    pub call: Call,
    pub after: Vec<(Launch, [usize; 3])>,
}

#[derive(Default)]
pub struct Call {
    /// Such as `getrf`, without the letter for its type.
    pub name: &'static str,
    /// What follows the handle, for the routine and for its `_bufferSize`.
    pub arguments: Vec<Argument>,
    pub query: Vec<Argument>,
}

use Argument::{Buffer, JacobiSettings, Number, Workspace, WorkspaceSize};

impl Recipe {
    /// `None` if generated code is faster.
    pub fn of(op: &Op, inputs: &[&TensorType]) -> Option<Self> {
        let &Op::Matrix(op) = op else { return None };
        let &[ref batch @ .., rows, columns] = &inputs[0].shape[..] else { return None };
        let rows_of_a_call = match op {
            MatrixOp::Eigh { .. } | MatrixOp::Eigvalsh { .. } | MatrixOp::Svd { .. } => {
                ROWS_OF_A_SPECTRUM
            }
            _ => ROWS_OF_AN_ELIMINATION,
        };
        let suits = rows.min(columns) > batch.iter().product::<usize>() * rows_of_a_call;
        suits.then(|| Self::new(op, inputs))?
    }

    /// `None` if cuSOLVER cannot do it.
    pub fn new(op: MatrixOp, inputs: &[&TensorType]) -> Option<Self> {
        let (dtype, results) = (inputs[0].dtype, infer(&Op::Matrix(op), inputs).ok()?);
        let &[ref batch @ .., rows, columns] = &inputs[0].shape[..] else { return None };
        let batch: usize = batch.iter().product();
        let operands = || inputs.iter().copied().chain(&results);
        let fits = |ty: &TensorType| (1..=batch * MOST_ELEMENTS).contains(&ty.elements());
        (matches!(dtype.real(), DType::F32 | DType::F64) && operands().all(fits)).then_some(())?;
        let mut recipe = Self {
            dtype,
            batch,
            buffers: operands().map(|ty| ty.bytes() / batch).chain([STATUS_BYTES]).collect(),
            status: operands().count(),
            before: Vec::new(),
            call: Call::default(),
            after: Vec::new(),
        };
        recipe.call = match op {
            MatrixOp::Cholesky { lower } => recipe.cholesky(rows, lower),
            MatrixOp::Lu => recipe.lu(rows, columns),
            MatrixOp::Qr => recipe.qr(rows, columns),
            MatrixOp::HouseholderProduct => {
                recipe.householder_product(rows, columns, inputs[1].elements() / batch)
            }
            MatrixOp::Eigh { lower } => recipe.eigh(rows, lower, true),
            MatrixOp::Eigvalsh { lower } => recipe.eigh(rows, lower, false),
            MatrixOp::Svd { vectors, full } => recipe.svd(rows, columns, vectors, vectors && full),
            MatrixOp::TriangularSolve { .. } | MatrixOp::Eig { .. } => return None,
        };
        Some(recipe)
    }

    /// A row-major upper triangle is already the column-major lower one of the transpose.
    fn cholesky(&mut self, n: usize, lower: bool) -> Call {
        let copying = |kept, guard| Copying {
            transposed: lower,
            conjugated: false,
            lower: Some(kept),
            guard,
        };
        let a = self.read(0, [n, n], copying(lower, Guard::RefuseNonFiniteButPivots));
        self.write(a, 1, self.dtype, [n, n], copying(false, Guard::PoisonFailure));
        self.plain_call("potrf", &[LOWER, Number(n), Buffer(a), Number(n)])
    }

    fn lu(&mut self, m: usize, n: usize) -> Call {
        let (a, pivots) = (self.in_columns(m, n, 1), self.temporary(DType::I32, m.min(n)));
        self.after.push((kernels::permutation(m.min(n), m), [pivots, 2, 3]));
        let matrix = [Number(m), Number(n), Buffer(a), Number(m)];
        let arguments = [&matrix[..], &[Workspace, Buffer(pivots), Buffer(self.status)]].concat();
        Call { arguments, ..self.plain_call("getrf", &matrix) }
    }

    fn qr(&mut self, m: usize, n: usize) -> Call {
        let (a, scales) = (self.in_columns(m, n, 1), self.temporary(self.dtype, m.min(n)));
        self.write(scales, 2, self.dtype, [1, m.min(n)], Copying::default());
        let mut call = self.plain_call("geqrf", &[Number(m), Number(n), Buffer(a), Number(m)]);
        call.arguments.insert(4, Buffer(scales));
        call
    }

    fn householder_product(&mut self, m: usize, n: usize, k: usize) -> Call {
        let (a, scales) = (self.in_columns(m, n, 2), self.read(1, [1, k], Copying::default()));
        let name = if self.dtype.is_complex() { "ungqr" } else { "orgqr" };
        self.plain_call(
            name,
            &[Number(m), Number(n), Number(k), Buffer(a), Number(m), Buffer(scales)],
        )
    }

    fn eigh(&mut self, n: usize, lower: bool, vectors: bool) -> Call {
        let guard = Guard::RefuseNonFinite;
        let copying = Copying { transposed: lower, conjugated: !lower, lower: Some(lower), guard };
        let a = self.read(0, [n, n], copying);
        if vectors {
            self.write(a, 1, self.dtype, [n, n], poisoning(true));
        }
        let values = self.spectrum(n, 1 + usize::from(vectors));
        let name = if self.dtype.is_complex() { "heevd" } else { "syevd" };
        self.plain_call(
            name,
            &[Number(vectors.into()), LOWER, Number(n), Buffer(a), Number(n), values],
        )
    }

    /// The routines want a tall matrix, which a wide row-major one is to them. Its factors are then
    /// the transposes of each other's.
    fn svd(&mut self, rows: usize, columns: usize, vectors: bool, full: bool) -> Call {
        let (is_tall, m, n) = (rows >= columns, rows.max(columns), rows.min(columns));
        let (is_jacobi, width) = (m <= MOST_JACOBI_SIDE, if full { m } else { n });
        let copying = Copying { guard: Guard::RefuseNonFinite, ..poisoning(is_tall) };
        let (a, values) = (self.read(0, [rows, columns], copying), self.spectrum(n, 1));
        let [u, v] = [m * width, n * n].map(|elements| self.temporary(self.dtype, elements));
        if vectors {
            let [long, square] = if is_tall { [2, 3] } else { [3, 2] };
            self.write(u, long, self.dtype, [width, m], poisoning(is_tall));
            // One routine gives V, and the other its adjoint.
            let copying = Copying { conjugated: is_jacobi, ..poisoning(is_tall != is_jacobi) };
            self.write(v, square, self.dtype, [n, n], copying);
        }
        let [m, n] = [m, n].map(Number);
        let matrices = [m, n, Buffer(a), m, values, Buffer(u), m, Buffer(v), n];
        if is_jacobi {
            let modes = [vectors, !full].map(|it| Number(it.into()));
            let mut call = self.plain_call("gesvdj", &[&modes[..], &matrices].concat());
            call.arguments.push(JacobiSettings);
            call.query.push(JacobiSettings);
            return call;
        }
        let job = Number(usize::from(if full {
            b'A'
        } else if vectors {
            b'S'
        } else {
            b'N'
        }));
        let unconverged = self.temporary(self.dtype.real(), 5 * rows.min(columns));
        let rest = [Workspace, WorkspaceSize, Buffer(unconverged), Buffer(self.status)];
        let arguments = [&[job, job][..], &matrices, &rest].concat();
        Call { name: "gesvd", arguments, query: vec![m, n, WorkspaceSize] }
    }

    /// Most routines end with their workspace, its size and `info`.
    fn plain_call(&self, name: &'static str, leading: &[Argument]) -> Call {
        let arguments = [leading, &[Workspace, WorkspaceSize, Buffer(self.status)]].concat();
        Call { name, arguments, query: [leading, &[WorkspaceSize]].concat() }
    }

    /// A column-major temporary that starts as the first input and ends as `result`.
    fn in_columns(&mut self, rows: usize, columns: usize, result: usize) -> usize {
        let transposing = Copying { transposed: true, ..Copying::default() };
        let matrix = self.read(0, [rows, columns], transposing);
        self.write(matrix, result, self.dtype, [columns, rows], transposing);
        matrix
    }

    /// A temporary of real values that ends as `result`.
    fn spectrum(&mut self, count: usize, result: usize) -> Argument {
        let values = self.temporary(self.dtype.real(), count);
        self.write(values, result, self.dtype.real(), [1, count], poisoning(false));
        Buffer(values)
    }

    fn temporary(&mut self, dtype: DType, elements: usize) -> usize {
        self.buffers.push(elements * dtype.bytes());
        self.buffers.len() - 1
    }

    fn read(&mut self, input: usize, shape: [usize; 2], copying: Copying) -> usize {
        let copy = self.temporary(self.dtype, shape[0] * shape[1]);
        self.before.push((copying.launch(self.dtype, shape), [input, copy, self.status]));
        copy
    }

    fn write(&mut self, from: usize, to: usize, dtype: DType, shape: [usize; 2], copying: Copying) {
        self.after.push((copying.launch(dtype, shape), [from, to, self.status]));
    }
}

fn poisoning(transposed: bool) -> Copying {
    Copying { transposed, guard: Guard::PoisonFailure, ..Copying::default() }
}
