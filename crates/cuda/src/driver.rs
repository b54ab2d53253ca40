//! Loads the driver, and owns its contexts, streams and events.

use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use millstream_runtime::{Error, Result};

use crate::gate::Pass;
use crate::memory::Address;

/// CUDA 12.8, the first whose graphs can switch between branches.
const OLDEST_DRIVER: i32 = 12080;

/// Turns a call's status into a result.
pub trait Check {
    /// `action` completes "CUDA could not ...".
    fn check(self, action: &str) -> Result<()>;
}

impl Check for CUresult {
    fn check(self, action: &str) -> Result<()> {
        match self {
            CUresult::CUDA_SUCCESS => Ok(()),
            status => Err(Error::Device(format!("CUDA could not {action}: {status:?}"))),
        }
    }
}

/// What a call writes through its pointer. `T` is a number or a handle.
pub fn output<T: Default, S: Check>(action: &str, call: impl FnOnce(*mut T) -> S) -> Result<T> {
    let mut value = T::default();
    call(&mut value).check(action)?;
    Ok(value)
}

pub fn is_installed() -> bool {
    // SAFETY: loading NVIDIA's driver runs only its own initialisers.
    unsafe { sys::is_culib_present() }
}

/// Whether the driver, which is installed, finds no card that this process may see.
pub fn sees_no_card() -> bool {
    // SAFETY: every driver has this function.
    unsafe { sys::cuInit(0) == CUresult::CUDA_ERROR_NO_DEVICE }
}

/// Starts the driver, and gives its version. Nothing else may be called until this has succeeded.
pub fn start() -> Result<i32> {
    static VERSION: OnceLock<Result<i32>> = OnceLock::new();
    let start = || {
        if !is_installed() {
            return Err(Error::Unavailable("no NVIDIA driver is installed".into()));
        }
        // SAFETY: every driver has this function, and it works before `cuInit`.
        let version = output("tell its version", |out| unsafe { sys::cuDriverGetVersion(out) })?;
        if version < OLDEST_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(Error::Unavailable(format!(
                "the NVIDIA driver supports CUDA {major}.{minor}, and 12.8 or later is needed"
            )));
        }
        // SAFETY: the driver is loaded.
        let started = unsafe { sys::cuInit(0) }.check("start");
        started.map(|()| version).map_err(|error| Error::Unavailable(error.to_string()))
    };
    VERSION.get_or_init(start).clone()
}

/// A handle that NVIDIA documents as usable from any thread.
#[derive(Debug)]
pub struct Handle<T>(pub *mut T);

// SAFETY: the pointer is never followed here, only handed back to the library that made it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`. Those that one thread at a time may use are kept behind locks.
unsafe impl<T> Sync for Handle<T> {}

/// One of the machine's GPUs.
#[derive(Clone, Copy, Debug)]
pub struct Card(sys::CUdevice);

impl Card {
    pub fn all() -> Result<Vec<Self>> {
        start()?;
        // SAFETY: the driver has started.
        let count = output("count its devices", |out| unsafe { sys::cuDeviceGetCount(out) })?;
        // SAFETY: the ordinal is below the count.
        let find = |i| output("find a device", |out| unsafe { sys::cuDeviceGet(out, i) });
        (0..count).map(|ordinal| find(ordinal).map(Self)).collect()
    }

    pub fn attribute(self, which: CUdevice_attribute) -> Result<usize> {
        // SAFETY: the device came from the driver.
        let read = |out| unsafe { sys::cuDeviceGetAttribute(out, which, self.0) };
        output("describe a device", read).map(|value| value as usize)
    }

    pub fn memory_bytes(self) -> Result<usize> {
        // SAFETY: the device came from the driver.
        output("describe a device", |out| unsafe { sys::cuDeviceTotalMem_v2(out, self.0) })
    }

    pub fn name(self) -> Result<String> {
        let name = cudarc::driver::result::device::get_name(self.0);
        name.map_err(|error| Error::Device(format!("CUDA could not name a device: {:?}", error.0)))
    }
}

/// A card's primary context, which other libraries in the process share.
#[derive(Debug)]
pub struct Context {
    card: Card,
    handle: Handle<sys::CUctx_st>,
}

/// While it lives, this thread's calls go to a context. It then restores the one before.
pub struct Current(std::marker::PhantomData<*mut ()>);

impl Context {
    pub fn new(card: Card) -> Result<Arc<Self>> {
        let _pass = Pass::for_blocking_call();
        // SAFETY: the device came from the driver.
        let retain = |out| unsafe { sys::cuDevicePrimaryCtxRetain(out, card.0) };
        Ok(Arc::new(Self { card, handle: Handle(output("open the device", retain)?) }))
    }

    pub fn raw(&self) -> sys::CUcontext {
        self.handle.0
    }

    pub fn enter(&self) -> Result<Current> {
        // SAFETY: the context is retained.
        unsafe { sys::cuCtxPushCurrent_v2(self.raw()) }.check("use the device")?;
        Ok(Current(std::marker::PhantomData))
    }

    /// For calls that may wait for every card: those that allocate, free, load or unload.
    pub fn enter_to_block(&self) -> Result<(Current, Pass)> {
        Ok((self.enter()?, Pass::for_blocking_call()))
    }

    /// Runs a destructor. It fails only when the context is lost, which frees everything anyway.
    pub fn release<S>(&self, destroy: impl FnOnce() -> S) {
        if let Ok(_current) = self.enter_to_block() {
            destroy();
        }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this thread pushed a context, and may discard the popped one.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _pass = Pass::for_blocking_call();
        // SAFETY: this matches the retain in `new`, and all that used the context held an `Arc`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.card.0) };
    }
}

/// A stream that does not synchronise with the process's default one.
pub struct Stream {
    context: Arc<Context>,
    handle: Handle<sys::CUstream_st>,
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let _current = context.enter_to_block()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: a context is current.
        let stream = output("create a stream", |out| unsafe { sys::cuStreamCreate(out, flags) })?;
        Ok(Self { context: context.clone(), handle: Handle(stream) })
    }

    pub fn raw(&self) -> sys::CUstream {
        self.handle.0
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { sys::cuStreamSynchronize(self.raw()) }.check("finish its work")
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        match unsafe { sys::cuStreamQuery(self.raw()) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.check("finish its work").map(|()| true),
        }
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { sys::cuStreamWaitEvent(self.raw(), event.handle.0, 0) }.check("order its work")
    }

    /// Both ranges stay allocated until the stream has passed the copy.
    pub fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the stream is alive, and the driver checks that the card reaches the addresses.
        unsafe { sys::cuMemcpyAsync(to, from, bytes, self.raw()) }.check("copy memory")
    }

    /// The range stays allocated until the stream has passed this.
    pub fn clear(&self, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: the stream is alive, and the driver checks that the card reaches the address.
        unsafe { sys::cuMemsetD8Async(address, 0, bytes, self.raw()) }.check("clear memory")
    }

    /// Marks the end of the work so far.
    pub fn mark(&self) -> Result<Event> {
        self.record(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// Like [`Self::mark`], and notes the time too.
    pub fn mark_time(&self) -> Result<Event> {
        self.record(sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn record(&self, flags: sys::CUevent_flags) -> Result<Event> {
        let _current = self.context.enter()?;
        // SAFETY: a context is current.
        let event = output("make an event", |out| unsafe { sys::cuEventCreate(out, flags as _) })?;
        let event = Event { context: self.context.clone(), handle: Handle(event) };
        // SAFETY: both are alive, and belong to one context.
        unsafe { sys::cuEventRecord(event.handle.0, self.raw()) }.check("record an event")?;
        Ok(event)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. The driver lets pending work finish.
        self.context.release(|| unsafe { sys::cuStreamDestroy_v2(self.raw()) });
    }
}

/// A point in a stream.
pub struct Event {
    context: Arc<Context>,
    handle: Handle<sys::CUevent_st>,
}

impl Event {
    pub fn synchronize(&self) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the event is alive.
        unsafe { sys::cuEventSynchronize(self.handle.0) }.check("finish its work")
    }

    /// Both come from [`Stream::mark_time`], and have passed.
    pub fn since(&self, earlier: &Self) -> Result<std::time::Duration> {
        let (start, end) = (earlier.handle.0, self.handle.0);
        // SAFETY: both events are alive.
        let measure = |out| unsafe { sys::cuEventElapsedTime_v2(out, start, end) };
        let milliseconds: f32 = output("time its work", measure)?;
        Ok(std::time::Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. The driver keeps what waiting streams need.
        self.context.release(|| unsafe { sys::cuEventDestroy_v2(self.handle.0) });
    }
}
