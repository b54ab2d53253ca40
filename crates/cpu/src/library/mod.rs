//! Ops that the CPU back end runs with routines of its own, in place of generated code.

#[cfg(feature = "libraries")]
mod blas;
#[cfg(feature = "libraries")]
mod numerics;

use std::sync::Arc;

use millstream_compiler::composites::is_key_sort;
use millstream_compiler::plan::LibraryCall;
use millstream_compiler::target::Libraries;
use millstream_graph::{DType, Op, TensorType};
use millstream_routines::{OutOfMemory, Threads, order, try_memory};
use millstream_runtime::{Error, Result};
use smallvec::SmallVec;

use crate::threads::ThreadPool;

/// The memory of one call. Each slice is aligned for its element type.
pub(crate) struct Operands<'a> {
    pub inputs: SmallVec<[&'a [u8]; 4]>,
    pub outputs: SmallVec<[&'a mut [u8]; 4]>,
}

/// A call that was prepared when its plan was loaded.
pub(crate) struct Routine {
    call: Box<dyn Call>,
    /// The most that it allocates while it runs.
    pub working_bytes: usize,
    pub drop_tables: Option<DropTables>,
}

pub(crate) type DropTables = Arc<dyn Fn() + Send + Sync>;

impl Routine {
    fn new(working_bytes: usize, call: impl Call) -> Self {
        Self { call: Box::new(call), working_bytes, drop_tables: None }
    }

    pub fn run(&self, mut operands: Operands<'_>, threads: &ThreadPool) -> Result<()> {
        try_memory(self.working_bytes).map_err(refused)?;
        (self.call)(&operands.inputs, &mut operands.outputs, threads).map_err(refused)
    }
}

fn refused(OutOfMemory { bytes }: OutOfMemory) -> Error {
    Error::Device(format!("out of memory: a routine could not get {bytes} bytes to work in"))
}

#[derive(Debug)]
pub(crate) struct Routines;

impl Libraries for Routines {
    fn scratch_bytes(&self, op: &Op, inputs: &[&TensorType]) -> Option<usize> {
        planner(op, inputs).map(|_| 0)
    }

    fn table_bytes(&self, op: &Op, inputs: &[&TensorType]) -> usize {
        planner(op, inputs).map_or(0, |planner| planner.table_bytes)
    }
}

pub(crate) fn prepare(call: &LibraryCall, threads: &ThreadPool) -> Result<Routine> {
    let inputs: Vec<_> = call.inputs.iter().map(|input| &input.1).collect();
    let missing = || Error::Internal(format!("no routine runs {}", call.summary.label));
    (planner(&call.op, &inputs).ok_or_else(missing)?.make)(threads).map_err(refused)
}

/// What makes a routine. That may take time, so it is put off until a plan is loaded.
struct Planner {
    table_bytes: usize,
    make: Box<Make>,
}

type Make = dyn FnOnce(&dyn Threads) -> Result<Routine, OutOfMemory>;

fn planner(op: &Op, inputs: &[&TensorType]) -> Option<Planner> {
    #[cfg(feature = "libraries")]
    if let Op::Blas(blas) = op {
        return blas::planner(&blas.call, inputs.last()?.dtype);
    }
    let first = inputs.first().filter(|_| inputs.iter().all(|input| input.elements() > 0))?;
    let length = *first.shape.last().filter(|&&length| u32::try_from(length).is_ok())?;
    let rows = order::Rows { length, wide: first.dtype == DType::U64 };
    let count = first.elements() / length;
    let keeping = |kept| move |threads: &dyn Threads| rows.working_bytes(count, kept, threads);
    match *op {
        Op::Sort { .. } if is_key_sort(op, inputs) => {
            ready(keeping(length), move |inputs, outputs, threads| {
                order::sort(rows, inputs, outputs, threads)
            })
        }
        Op::TopK { k } if k > 0 && matches!(first.dtype, DType::U32 | DType::U64) => {
            ready(keeping(k), move |inputs, outputs, threads| {
                order::top_k(rows, k, inputs[0], outputs, threads)
            })
        }
        #[cfg(feature = "libraries")]
        Op::Fft { kind, ref lengths } => numerics::fourier(kind, lengths, first),
        #[cfg(feature = "libraries")]
        Op::Matrix(op) => numerics::matrix(op, inputs),
        _ => None,
    }
}

trait Call:
    Fn(&[&[u8]], &mut [&mut [u8]], &dyn Threads) -> Result<(), OutOfMemory> + Send + Sync + 'static
{
}
impl<F> Call for F where
    F: Fn(&[&[u8]], &mut [&mut [u8]], &dyn Threads) -> Result<(), OutOfMemory>
        + Send
        + Sync
        + 'static
{
}

/// For a routine that has no tables.
fn ready(
    working_bytes: impl FnOnce(&dyn Threads) -> usize + 'static,
    call: impl Call,
) -> Option<Planner> {
    let make = |threads: &dyn Threads| Ok(Routine::new(working_bytes(threads), call));
    Some(Planner { table_bytes: 0, make: Box::new(make) })
}

impl Threads for ThreadPool {
    fn count(&self) -> usize {
        self.threads()
    }

    fn run(&self, times: usize, task: &(dyn Fn(usize) + Sync)) {
        self.for_each(times as u64, &|index, _| task(index as usize));
    }
}
