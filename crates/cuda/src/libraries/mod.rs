//! NVIDIA's libraries, for the ops where they beat generated code. Each is loaded when an op first
//! wants it, and an op that it is missing for, or declines, is generated.

mod blas;
mod classic;
pub mod find;
mod fourier;
mod matrices;
pub mod solver;
mod stored;
mod triangular;

use std::fmt;
use std::sync::{Arc, OnceLock};

use millstream_compiler::target::Libraries;
use millstream_graph::{FftKind, Op, TensorType};
use millstream_runtime::Result;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use self::blas::Blas;
pub use self::blas::has_cublas;
use self::classic::{Calls, Classic};
pub use self::find::packages;
use self::fourier::Transform;
use self::matrices::Product;
use self::solver::Solver;
use self::solver::recipe::Recipe;
use crate::driver::{Context, Handle, Stream};
use crate::functions::Compiler;
use crate::memory::Address;
use crate::ptx::Architecture;

/// Libraries want their workspace aligned more strictly than the arena is.
const WORKSPACE_ALIGNMENT: usize = 256;
/// What NVIDIA recommends for cuBLAS on Hopper and later.
const MOST_WORKSPACE: usize = 32 << 20;
/// How many chosen routines are remembered, besides those that plans hold.
const MOST_ROUTINES: usize = 512;
const SMALL_TABLES: usize = 1 << 20;

/// One op on operands of known types, with its algorithm chosen.
pub trait Routine: Send + Sync {
    fn scratch_bytes(&self) -> usize;

    /// Whether a call may wait for the card, and so cannot be part of a graph.
    fn may_synchronize(&self) -> bool {
        false
    }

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
    architecture: Architecture,
    blas: OnceLock<Option<Arc<Blas>>>,
    classic: OnceLock<Option<Arc<Classic>>>,
    solver: OnceLock<Option<Arc<Solver>>>,
    routines: Mutex<FxHashMap<Signature, Option<Arc<dyn Routine>>>>,
    compiler: Arc<Compiler>,
    context: Arc<Context>,
}

impl Installed {
    pub fn new(context: &Arc<Context>, compiler: &Arc<Compiler>) -> Self {
        Self {
            context: context.clone(),
            compiler: compiler.clone(),
            architecture: compiler.architecture,
            blas: OnceLock::new(),
            classic: OnceLock::new(),
            solver: OnceLock::new(),
            routines: Mutex::default(),
        }
    }

    pub fn routine(&self, op: &Op, inputs: &[&TensorType]) -> Option<Arc<dyn Routine>> {
        let request = Request::of(op, inputs, self.architecture)?;
        let signature = (op.clone(), inputs.iter().map(|&ty| ty.clone()).collect());
        let mut routines = self.routines.lock();
        if routines.len() >= MOST_ROUTINES {
            routines.clear();
        }
        // Only the tables of loaded plans count against the limit, so no others may pile up.
        if self.table_bytes(op, inputs) > SMALL_TABLES && !routines.contains_key(&signature) {
            routines.retain(|(op, inputs), routine| {
                routine.as_ref().is_none_or(|routine| Arc::strong_count(routine) > 1)
                    || self.table_bytes(op, &inputs.iter().collect::<Vec<_>>()) <= SMALL_TABLES
            });
        }
        routines.entry(signature).or_insert_with(|| self.choose(request)).clone()
    }

    fn choose(&self, request: Request) -> Option<Arc<dyn Routine>> {
        let _current = self.context.enter_to_block().ok()?;
        Some(match request {
            Request::Product(product) => {
                Arc::new(self.blas.get_or_init(Blas::load).as_ref()?.plan(&product).ok()?)
            }
            Request::Transform(transform) => Arc::new(transform.plan(&self.context)?),
            Request::Classic(calls) => {
                Arc::new(self.classic.get_or_init(Classic::load).as_ref()?.plan(calls)?)
            }
            Request::Factorisation(recipe) => Arc::new(
                self.solver.get_or_init(Solver::load).as_ref()?.plan(recipe, &self.compiler)?,
            ),
        })
    }
}

/// An op that a library would run faster than generated code does.
enum Request {
    Product(Product),
    Transform(Transform),
    Classic(Calls),
    Factorisation(Recipe),
}

impl Request {
    fn of(op: &Op, inputs: &[&TensorType], architecture: Architecture) -> Option<Self> {
        if let Op::Blas(blas) = op {
            return stored::calls(&blas.call, inputs.last()?.dtype).map(Self::Classic);
        }
        let product = Product::of(op, inputs).filter(|it| it.suits_a_library(architecture));
        (product.map(Self::Product))
            .or_else(|| Transform::of(op, inputs).map(Self::Transform))
            .or_else(|| triangular::calls(op, inputs).map(Self::Classic))
            .or_else(|| Recipe::of(op, inputs).map(Self::Factorisation))
    }
}

impl Libraries for Installed {
    fn scratch_bytes(&self, op: &Op, inputs: &[&TensorType]) -> Option<usize> {
        self.routine(op, inputs).map(|routine| routine.scratch_bytes())
    }

    fn table_bytes(&self, op: &Op, inputs: &[&TensorType]) -> usize {
        Transform::of(op, inputs).map_or(0, |transform| transform.table_bytes())
    }

    fn is_preferred(&self, op: &Op, inputs: &[&TensorType]) -> bool {
        let Op::Fft { lengths, .. } = op else { return false };
        self.routine(&Op::Fft { kind: FftKind::Forward, lengths: lengths.clone() }, inputs)
            .is_some()
    }

    fn loses_to_fusion(&self, op: &Op, inputs: &[&TensorType]) -> bool {
        Product::of(op, inputs).is_some_and(|product| product.is_worth_fusing(self.architecture))
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        // A library's handle must end in the context that it began in.
        let Self { context, routines, blas, classic, solver, .. } = self;
        context.release(|| {
            drop((std::mem::take(routines), blas.take(), classic.take(), solver.take()))
        });
    }
}

impl fmt::Debug for Installed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("NVIDIA's libraries")
    }
}
