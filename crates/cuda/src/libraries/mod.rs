//! NVIDIA's libraries, for the ops where they beat generated code. Each is loaded when an op first
//! wants it, and an op that it is missing for, or declines, is generated.

mod blas;
pub mod find;
mod matrices;

use std::fmt;
use std::sync::{Arc, OnceLock};

use millstream_compiler::target::Libraries;
use millstream_graph::{Op, TensorType};
use millstream_runtime::Result;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use self::blas::Blas;
pub use self::find::packages;
use self::matrices::Product;
use crate::driver::{Context, Handle, Stream};
use crate::memory::Address;
use crate::ptx::Architecture;

/// Libraries want their workspace aligned more strictly than the arena is.
const WORKSPACE_ALIGNMENT: usize = 256;

/// One op on operands of known types, with its algorithm chosen.
pub trait Routine: Send + Sync {
    fn scratch_bytes(&self) -> usize;

    /// `addresses` are those of the inputs, the outputs, and the scratch memory if there is any.
    /// The context is current.
    fn enqueue(&self, stream: &Stream, addresses: &[Address]) -> Result<()>;
}

/// The scratch memory that holds a workspace of this size.
fn scratch_for(workspace_bytes: usize) -> usize {
    if workspace_bytes == 0 { 0 } else { workspace_bytes + WORKSPACE_ALIGNMENT }
}

fn workspace_in(scratch: Option<&Address>) -> Address {
    scratch.map_or(0, |address| address.next_multiple_of(WORKSPACE_ALIGNMENT as u64))
}

/// One of a library's descriptors, with the function that destroys it.
struct Owned<T, S> {
    handle: Handle<T>,
    destroy: unsafe fn(*mut T) -> S,
}

impl<T, S> Owned<T, S> {
    fn new(raw: *mut T, destroy: unsafe fn(*mut T) -> S) -> Self {
        Self { handle: Handle(raw), destroy }
    }

    fn raw(&self) -> *mut T {
        self.handle.0
    }
}

impl<T, S> Drop for Owned<T, S> {
    fn drop(&mut self) {
        // SAFETY: the function belongs to the descriptor, which is not used again.
        unsafe { (self.destroy)(self.raw()) };
    }
}

type Signature = (Op, Vec<TensorType>);

pub struct Installed {
    context: Arc<Context>,
    architecture: Architecture,
    blas: OnceLock<Option<Arc<Blas>>>,
    routines: Mutex<FxHashMap<Signature, Option<Arc<dyn Routine>>>>,
}

impl Installed {
    pub fn new(context: &Arc<Context>, architecture: Architecture) -> Self {
        let context = context.clone();
        Self { context, architecture, blas: OnceLock::new(), routines: Mutex::default() }
    }

    pub fn routine(&self, op: &Op, inputs: &[&TensorType]) -> Option<Arc<dyn Routine>> {
        let choose = || self.choose(op, inputs);
        let signature = || (op.clone(), inputs.iter().map(|&ty| ty.clone()).collect());
        self.wants(op, inputs)
            .then(|| self.routines.lock().entry(signature()).or_insert_with(choose).clone())?
    }

    fn wants(&self, op: &Op, inputs: &[&TensorType]) -> bool {
        Product::of(op, inputs).is_some_and(|product| product.suits_a_library(self.architecture))
    }

    fn choose(&self, op: &Op, inputs: &[&TensorType]) -> Option<Arc<dyn Routine>> {
        let _current = self.context.enter().ok()?;
        let blas = self.blas.get_or_init(Blas::load).as_ref()?;
        Some(Arc::new(blas.plan(&Product::of(op, inputs)?).ok()?))
    }
}

impl Libraries for Installed {
    fn scratch_bytes(&self, op: &Op, inputs: &[&TensorType]) -> Option<usize> {
        self.routine(op, inputs).map(|routine| routine.scratch_bytes())
    }

    fn loses_to_fusion(&self, op: &Op, inputs: &[&TensorType]) -> bool {
        Product::of(op, inputs).is_some_and(|product| product.is_worth_fusing(self.architecture))
    }
}

impl fmt::Debug for Installed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("NVIDIA's libraries")
    }
}
