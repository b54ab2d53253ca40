//! What a back end implements.
//!
//! The runtime pools memory, orders work, handles donation, and keeps everything that a piece of
//! work uses alive until its [`Fence`] has passed. So memory from the pool is always idle.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millstream_compiler::plan::{Base, PlannedResult, Summary};
use millstream_compiler::{Plan, Target};
use millstream_kernel::Kernel;
use parking_lot::Mutex;

use crate::custom::{LoadedModule, Source};
use crate::exchange::Communicator;
use crate::inspect::Profile;
use crate::pool::Block;
use crate::{Buffer, Device, DeviceInfo, DeviceKernels, Error, HostCall, HostCallback, Result};

/// Every allocation's address and size is a multiple of this.
pub const ALIGNMENT: usize = 64;

/// One device. Any thread may call any method, at any time.
///
/// Its methods trust their arguments, so only the runtime ever holds one that is in use.
///
/// # Safety
/// Its memory must be as large as was asked for, and its work must touch only the memory that it is
/// given, until its fence.
pub unsafe trait Backend: Send + Sync + 'static {
    fn info(&self) -> &DeviceInfo;

    fn target(&self) -> &Target;

    /// Uninitialised memory, or `None` if the device has no room. `bytes` is never zero.
    fn allocate(&self, bytes: usize) -> Result<Option<Box<dyn Memory>>>;

    /// Like [`allocate`](Self::allocate), with a [`Memory::host_address`] as well.
    fn allocate_unified(&self, _bytes: usize) -> Result<Box<dyn Memory>> {
        Err(Error::Unsupported(format!("unified memory on {}", self.info().name)))
    }

    /// Page-locked host memory, if that would make this device's transfers faster.
    fn allocate_pinned(&self, _bytes: usize) -> Result<Option<Box<dyn Memory>>> {
        Ok(None)
    }

    /// Waits for the work so far on a `CUstream` of another library's.
    ///
    /// # Safety
    /// The stream must be this device's.
    unsafe fn finish_foreign_stream(&self, _stream: usize) -> Result<()> {
        Err(Error::Unsupported(format!("other libraries' streams on {}", self.info().name)))
    }

    /// Compiles a user's kernels.
    fn compile_source(&self, source: Source<'_>) -> Result<Box<dyn LoadedModule>> {
        Err(source.refused(&self.info().name))
    }

    /// Fills the start of idle memory. Work that any queue is given afterwards sees the bytes.
    fn write(&self, to: &dyn Memory, from: &[u8]) -> Result<()>;

    /// Reads memory whose writers have all finished. It should not wait for other work.
    fn read(&self, from: &dyn Memory, offset: usize, to: &mut [u8]) -> Result<()>;

    /// Is called after idle memory was freed, for an allocator that would otherwise keep it.
    fn return_freed_memory(&self) {}

    /// Turns a plan into code. The runtime uploads its constants and provides its arena.
    fn load(&self, plan: &Plan) -> Result<Box<dyn LoadedPlan>>;

    /// Loads the libraries that [`load`](Self::load) would if its cache lacked a kernel.
    fn load_compiler(&self) {}

    /// Is called on a thread of the runtime's before it works at a time that the user did not choose.
    fn enter_background_thread(&self) {}

    /// Whether the plan needs a type that the device lacks.
    fn lacks_a_type_of(&self, _plan: &Plan) -> bool {
        false
    }

    fn new_queue(&self) -> Result<Box<dyn Queue>>;

    /// A kernel's target code in each form that a person may want to read, source first.
    fn listings(&self, kernel: &Kernel) -> Result<Vec<Listing>>;

    /// The most f32 operations that the device does in a second. Finding out may take a moment.
    fn peak_flops(&self) -> Option<f64> {
        self.info().peak_flops
    }
}

/// The parts of its [`Backend`] that others may use.
impl Device {
    pub fn target(&self) -> &Target {
        self.backend().target()
    }

    pub fn listings(&self, kernel: &Kernel) -> Result<Vec<Listing>> {
        self.backend().listings(kernel)
    }

    /// The most f32 operations that it does in a second. Finding out may take a moment.
    pub fn peak_flops(&self) -> Option<f64> {
        self.backend().peak_flops()
    }

    /// Page-locked host memory, if that would make this device's transfers faster.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<Option<Box<dyn Memory>>> {
        self.backend().allocate_pinned(bytes.max(1))
    }

    /// # Safety
    /// The source must be well formed, and its kernels may be run only by [`Device::dispatch`].
    pub unsafe fn compile_source(&self, source: Source<'_>) -> Result<Box<dyn LoadedModule>> {
        self.backend().compile_source(source)
    }
}

/// Target code as text.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Listing {
    /// Such as `ll`, `s`, `ptx` or `wgsl`.
    pub extension: &'static str,
    pub text: String,
}

/// An allocation, which is freed when dropped.
pub trait Memory: Any + Send + Sync {
    /// Where the host finds it, if it is ordinary host memory.
    fn host_address(&self) -> Option<NonNull<u8>> {
        None
    }

    /// Where a CUDA kernel finds it.
    fn device_address(&self) -> Option<u64> {
        None
    }
}

impl dyn Memory {
    /// The back end's own type. The runtime never hands over another device's memory.
    pub fn downcast<T: Memory>(&self) -> &T {
        (self as &dyn Any).downcast_ref().expect("memory belongs to this back end")
    }
}

/// A plan that is ready to run, perhaps on several queues at once.
pub trait LoadedPlan: Any + Send + Sync {
    /// Whether [`Queue::run`] returns so soon that the caller's thread should call it when the
    /// stream is idle. Otherwise the stream's thread does, as it does if a host call may wait.
    fn returns_quickly(&self) -> bool;

    /// The most of the device's memory that a run allocates for itself, beside its arena.
    fn working_bytes(&self) -> usize {
        0
    }

    /// Frees the tables of its library calls, which the next run makes again.
    fn drop_tables(&self) {}
}

impl dyn LoadedPlan {
    /// The back end's own type. The runtime never hands over another device's plan.
    pub fn downcast<T: LoadedPlan>(&self) -> &T {
        (self as &dyn Any).downcast_ref().expect("the plan belongs to this back end")
    }
}

/// Runs work in order. Its methods may return before the device has finished, and successive
/// calls may come from different threads.
pub trait Queue: Any + Send {
    /// Copies the first `bytes` of one allocation to another.
    fn copy(&mut self, from: &dyn Memory, to: &dyn Memory, bytes: usize) -> Result<()>;

    fn run(&mut self, plan: &dyn LoadedPlan, run: Run<'_>) -> Result<()>;

    /// Submits all work so far, and marks its end. `None` means that it has finished.
    fn fence(&mut self) -> Result<Option<Arc<dyn Fence>>>;
}

/// A point in a queue.
pub trait Fence: Send + Sync {
    /// Blocks until the device has passed it. Several threads may wait at once.
    fn wait(&self) -> Result<()>;
}

/// What one run of a plan works on.
pub struct Run<'a> {
    pub(crate) parameters: &'a [Arc<Block>],
    pub(crate) results: &'a [Arc<Block>],
    /// In place of those two: the arguments, and which of them each result reuses.
    pub(crate) in_place: Option<(&'a [&'a mut Buffer], &'a [PlannedResult])>,
    pub(crate) constants: &'a [Arc<Block>],
    pub(crate) arena: &'a Block,
    pub(crate) host: Option<&'a HostCallback>,
    pub(crate) kernels: Option<&'a dyn DeviceKernels>,
    pub(crate) communicator: Option<&'a Mutex<Box<dyn Communicator>>>,
    /// See [`RunOptions`](crate::RunOptions).
    pub keeps_subnormals: bool,
    /// Present when profiling: the back end adds an entry for each launch and library call, and
    /// may wait for the device to do so.
    pub timings: Option<&'a mut Profile>,
}

impl<'a> Run<'a> {
    /// For a plan that uses nothing but its arena.
    pub(crate) fn in_arena(arena: &'a Block) -> Self {
        Self {
            parameters: &[],
            results: &[],
            in_place: None,
            constants: &[],
            arena,
            host: None,
            kernels: None,
            communicator: None,
            keeps_subnormals: false,
            timings: None,
        }
    }

    /// An allocation at least as large as the plan needs, and never empty. The arena belongs to
    /// the queue, and moves only when it has to grow.
    pub fn memory(&self, base: Base) -> &'a dyn Memory {
        let block = match (base, self.in_place) {
            (Base::Parameter(index), None) => &self.parameters[index],
            (Base::Result(index), None) => &self.results[index],
            (Base::Parameter(index), Some((arguments, _))) => arguments[index].block(),
            (Base::Result(index), Some((arguments, results))) => {
                arguments[results[index].reuses.expect("each result reuses an argument")].block()
            }
            (Base::Constant(index), _) => &self.constants[index],
            (Base::Arena, _) => self.arena,
        };
        block.memory()
    }

    /// Carries out a `Command::Host`, on the thread that called [`Queue::run`].
    pub fn call_host(&self, call: HostCall<'_>) -> Result<()> {
        let Some(callback) = self.host else {
            return Err(Error::Invalid(format!("channel {} has no host callback", call.channel)));
        };
        crate::host::as_callback(|| callback(call))
    }

    /// See [`DeviceKernels::aliases`].
    pub fn kernel_aliases(&self, channel: i64) -> Option<&'a [Option<usize>]> {
        self.kernels?.aliases(channel)
    }

    /// Carries out a `Command::Host` whose channel has [`kernel_aliases`](Self::kernel_aliases).
    pub fn launch(&self, channel: i64, stream: usize, [from, to]: [&[u64]; 2]) -> Result<()> {
        let kernels = self.kernels.expect("the channel has a kernel");
        crate::host::as_callback(|| kernels.launch(channel, stream, from, to))
    }
}

/// When one command ran.
#[derive(Clone, Debug)]
pub struct Timing {
    pub summary: Arc<Summary>,
    pub start: Instant,
    pub duration: Duration,
}
