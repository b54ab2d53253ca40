//! Triangular solves in cuBLAS. Its matrices are column-major, so it solves the transposed system,
//! in which the sides and the triangles change places.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::cublas::sys::{
    self, cublasDiagType_t as Diagonal, cublasFillMode_t as Fill, cublasOperation_t as Operation,
    cublasSideMode_t as Side, cublasStatus_t as Status,
};
use millstream_graph::{DType, MatrixOp, Op, TensorType};
use millstream_runtime::{Error, Result};
use parking_lot::Mutex;

use super::{MOST_WORKSPACE, Owned, Routine, find, scratch_for, workspace_in};
use crate::driver::{Check, Stream, output};
use crate::memory::Address;

/// Generated code takes a step for each row, but does the whole batch in each. A call takes about as
/// long as this many steps.
const ROWS_OF_A_CALL: usize = 24;

impl Check for Status {
    fn check(self, action: &str) -> Result<()> {
        match self {
            Status::CUBLAS_STATUS_SUCCESS => Ok(()),
            status => Err(Error::Device(format!("cuBLAS could not {action}: {status:?}"))),
        }
    }
}

/// A call's stream and workspace are settings of the handle.
pub struct Solver(Mutex<Owned<sys::cublasContext, Status>>);

#[derive(Clone, Copy)]
pub struct System {
    dtype: DType,
    side: Side,
    fill: Fill,
    operation: Operation,
    diagonal: Diagonal,
    batch: usize,
    size: i32,
    /// Of the right-hand sides.
    rows: i32,
    columns: i32,
}

pub struct Solve(pub Arc<Solver>, pub System);

impl Solver {
    pub fn load() -> Option<Arc<Self>> {
        find::preload(&["cu13/lib/libcublas.so.13", "cublas/lib/libcublas.so.12"]);
        // SAFETY: loading the library runs only its own initialisers, and a context is current.
        let handle = unsafe {
            sys::is_culib_present().then(|| output("start", |out| sys::cublasCreate_v2(out)))?
        };
        Some(Arc::new(Self(Mutex::new(Owned::new(handle.ok()?, sys::cublasDestroy_v2)))))
    }
}

impl System {
    pub fn of(op: &Op, inputs: &[&TensorType]) -> Option<Self> {
        let (&Op::Matrix(op), [matrix, sides]) = (op, inputs) else { return None };
        let MatrixOp::TriangularSolve { left, lower, unit_diagonal, transpose, conjugate } = op
        else {
            return None;
        };
        let &[ref batch @ .., rows, columns] = &sides.shape[..] else { return None };
        let (batch, size) = (batch.iter().product::<usize>(), if left { rows } else { columns });
        let operation = match (transpose, conjugate && matrix.dtype.is_complex()) {
            (false, false) => Operation::CUBLAS_OP_N,
            (true, false) => Operation::CUBLAS_OP_T,
            (true, true) => Operation::CUBLAS_OP_C,
            (false, true) => return None,
        };
        let suits = matches!(matrix.dtype, DType::F32 | DType::F64 | DType::C64 | DType::C128)
            && sides.elements() > 0
            && size > batch * ROWS_OF_A_CALL;
        suits.then_some(Self {
            dtype: matrix.dtype,
            side: if left { Side::CUBLAS_SIDE_RIGHT } else { Side::CUBLAS_SIDE_LEFT },
            fill: if lower { Fill::CUBLAS_FILL_MODE_UPPER } else { Fill::CUBLAS_FILL_MODE_LOWER },
            operation,
            diagonal: if unit_diagonal {
                Diagonal::CUBLAS_DIAG_UNIT
            } else {
                Diagonal::CUBLAS_DIAG_NON_UNIT
            },
            batch,
            size: size.try_into().ok()?,
            rows: rows.try_into().ok()?,
            columns: columns.try_into().ok()?,
        })
    }
}

impl Routine for Solve {
    fn scratch_bytes(&self) -> usize {
        scratch_for(MOST_WORKSPACE)
    }

    fn enqueue(&self, stream: &Stream, addresses: &[Address]) -> Result<()> {
        let System { dtype, side, fill, operation, diagonal, batch, size, rows, columns } = self.1;
        let bytes = |rows: i32, columns: i32| rows as usize * columns as usize * dtype.bytes();
        stream.copy(addresses[1], addresses[2], batch * bytes(rows, columns))?;
        let locked = self.0.0.lock();
        let (handle, workspace) = (locked.raw(), workspace_in(addresses.get(3)) as *mut c_void);
        // SAFETY: the handle is alive and locked. Setting the stream resets the workspace.
        unsafe {
            sys::cublasSetStream_v2(handle, stream.raw().cast()).check("use a stream")?;
            sys::cublasSetWorkspace_v2(handle, workspace, MOST_WORKSPACE)
                .check("use its workspace")?;
        }
        (0..batch).try_for_each(|i| {
            let a = (addresses[0] as usize + i * bytes(size, size)) as *const c_void;
            let b = (addresses[2] as usize + i * bytes(rows, columns)) as *mut c_void;
            macro_rules! solve {
                ($function:ident, $one:expr) => {
                    // SAFETY: the plan gave memory of these sizes, and the scale is read at once.
                    unsafe {
                        sys::$function(
                            handle,
                            side,
                            fill,
                            operation,
                            diagonal,
                            columns,
                            rows,
                            &$one,
                            a.cast(),
                            size,
                            b.cast(),
                            columns,
                        )
                    }
                };
            }
            let status = match dtype {
                DType::F32 => solve!(cublasStrsm_v2, 1.0),
                DType::F64 => solve!(cublasDtrsm_v2, 1.0),
                DType::C64 => solve!(cublasCtrsm_v2, sys::float2 { x: 1.0, y: 0.0 }),
                _ => solve!(cublasZtrsm_v2, sys::double2 { x: 1.0, y: 0.0 }),
            };
            status.check("solve a triangular system")
        })
    }
}
