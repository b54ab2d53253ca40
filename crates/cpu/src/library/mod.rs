//! Ops that the CPU back end runs with routines of its own, in place of generated code.

use millstream_compiler::plan::LibraryCall;
use millstream_compiler::target::Libraries;
use millstream_graph::{Op, TensorType};
use millstream_runtime::{Error, Result};

use crate::threads::ThreadPool;

/// The memory of one call. Each slice is aligned for its element type.
pub(crate) struct Operands<'a> {
    pub inputs: Vec<&'a [u8]>,
    pub outputs: Vec<&'a mut [u8]>,
    pub scratch: &'a mut [u8],
}

/// A call that was prepared when its plan was loaded.
pub(crate) type Routine = Box<dyn Fn(Operands<'_>, &ThreadPool) -> Result<()> + Send + Sync>;

#[derive(Debug)]
pub(crate) struct Routines;

impl Libraries for Routines {
    fn scratch_bytes(&self, _op: &Op, _inputs: &[&TensorType]) -> Option<usize> {
        None
    }
}

pub(crate) fn prepare(call: &LibraryCall) -> Result<Routine> {
    Err(Error::Internal(format!("no routine runs {}", call.summary.label)))
}
