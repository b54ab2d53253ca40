//! An open device: its memory, its streams and its statistics.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use crate::backend::{ALIGNMENT, Backend};
use crate::buffer::Lent;
use crate::fork::Lock;
use crate::host::in_callback;
use crate::inspect::Trace;
use crate::pool::{Block, Pool, Reservation};
use crate::sharing::SparePinned;
use crate::stream::WeakStream;
use crate::tables::Tables;
use crate::tuner::Tuner;
use crate::{Buffer, Error, Event, Result, Settings, Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    Cpu,
    Cuda,
    Wgpu,
}

impl DeviceKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Wgpu => "wgpu",
        }
    }
}

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub kind: DeviceKind,
    /// What `MILLSTREAM_DEVICE` calls it, such as `cpu` or `cuda:0`.
    pub name: String,
    /// Such as `NVIDIA H100 80GB HBM3`.
    pub description: String,
    /// Where it is not known, only the driver limits allocations.
    pub memory_bytes: Option<usize>,
    /// The most f32 operations that it can do in a second, where known.
    pub peak_flops: Option<f64>,
    pub details: DeviceDetails,
}

/// The rest of what is known about a device. `None` means that its interface does not tell.
#[derive(Clone, Debug, Default)]
pub struct DeviceDetails {
    /// The interface or the instruction set, with its version, such as `CUDA 13.0, compute capability 9.0`.
    pub api: String,
    pub largest_buffer_bytes: usize,
    /// The most threads of a group.
    pub max_threads: usize,
    /// Whether it shares the host's memory.
    pub integrated: bool,
    /// Whether it drives no display, whose watchdog would end long kernels.
    pub headless: Option<bool>,
    pub features: Vec<Feature>,
    pub numa_node: Option<usize>,
    /// The peak of its memory, in bytes a second.
    pub bandwidth: Option<f64>,
}

/// What only some devices have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    F64,
    Int64,
    Subgroups,
    TensorCores,
    UnifiedMemory,
    PinnedMemory,
    /// SPIR-V, MSL or HLSL, whichever is its interface's own.
    NativeShaders,
}

/// What a device has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub compiles: u64,
    pub executions: u64,
    /// The executions that ran on the CPU instead, for want of a type.
    pub fallbacks: u64,
    /// The live programs that will be tuned if they run for long enough, or are being tuned.
    pub tuning: u64,
    /// The programs that got a tuned plan, by timing or from the cache.
    pub tuned: u64,
    pub allocations: u64,
    pub bytes_in_use: usize,
    pub peak_bytes: usize,
    /// Free memory that is kept for later allocations.
    pub bytes_pooled: usize,
    pub bytes_limit: usize,
}

/// A handle to an open device. Clones share it.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub pool: Arc<Pool>,
    settings: Settings,
    /// The default stream, and those of further logical devices.
    lanes: Lock<Vec<Stream>>,
    spare_streams: Lock<Vec<Stream>>,
    streams: Lock<Vec<WeakStream>>,
    pub tables: Lock<Vec<Weak<Tables>>>,
    pub spare_pinned: SparePinned,
    pub compiles: AtomicU64,
    pub executions: AtomicU64,
    pub fallbacks: AtomicU64,
    pub tuner: Arc<Tuner>,
    pub stand_in: OnceLock<Device>,
    /// In bytes a second, by the size of the copy that was timed.
    pub copying_speeds: Lock<BTreeMap<usize, Option<f64>>>,
}

/// Goes back to its device when it is dropped.
pub struct SpareStream {
    device: Device,
    stream: Stream,
}

impl SpareStream {
    /// It is not, in the child of a fork.
    pub fn is_usable(&self) -> bool {
        !self.stream.is_inherited()
    }
}

impl std::ops::Deref for SpareStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl Drop for SpareStream {
    fn drop(&mut self) {
        self.device.0.spare_streams.lock().push(self.stream.clone());
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Device {
    pub fn new(backend: impl Backend, settings: &Settings) -> Result<Self> {
        let limit = settings.memory.or(backend.info().memory_bytes).unwrap_or(isize::MAX as usize);
        let trace = settings.profile.as_deref().map(Trace::open).transpose()?;
        let tuner = Tuner::new(&backend, settings);
        let pool = Pool::new(Box::new(backend), limit, trace);
        let default_stream = Stream::new(pool.clone(), false)?;
        let device = Self(Arc::new(Shared {
            pool,
            settings: settings.clone(),
            streams: Lock::new(vec![default_stream.downgrade()]),
            lanes: Lock::new(vec![default_stream]),
            spare_streams: Lock::new(Vec::new()),
            tables: Lock::default(),
            spare_pinned: SparePinned::default(),
            compiles: AtomicU64::new(0),
            executions: AtomicU64::new(0),
            fallbacks: AtomicU64::new(0),
            tuner,
            stand_in: OnceLock::new(),
            copying_speeds: Lock::default(),
        }));
        device.0.pool.device.get_or_init(|| Arc::downgrade(&device.0));
        Ok(device)
    }

    /// Has `other` run the programs that need a type which this device lacks.
    pub fn with_stand_in(self, other: Device) -> Self {
        self.0.stand_in.get_or_init(|| other);
        self
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        self.0.pool.backend()
    }

    pub fn info(&self) -> &DeviceInfo {
        self.backend().info()
    }

    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Whether buffers are ordinary host memory, and so have a [`Buffer::host_address`].
    pub fn uses_host_memory(&self) -> bool {
        self.info().kind == DeviceKind::Cpu
    }

    pub fn stats(&self) -> Stats {
        let usage = self.0.pool.usage();
        Stats {
            compiles: self.0.compiles.load(Ordering::Relaxed),
            executions: self.0.executions.load(Ordering::Relaxed),
            fallbacks: self.0.fallbacks.load(Ordering::Relaxed),
            tuning: self.0.tuner.undecided.load(Ordering::SeqCst),
            tuned: self.0.tuner.tuned.load(Ordering::SeqCst),
            allocations: usage.allocations,
            bytes_in_use: usage.in_use,
            peak_bytes: usage.peak,
            bytes_pooled: usage.pooled,
            bytes_limit: self.0.pool.limit(),
        }
    }

    /// Makes `Stats::peak_bytes` count from what is in use now.
    pub fn reset_peak(&self) {
        self.0.pool.reset_peak();
    }

    /// The stream that unrelated callers share, on which an error reaches only the work that
    /// depends on it. A host callback gets another, since the shared one may be waiting for it.
    pub fn default_stream(&self) -> Result<Stream> {
        self.lane(0)
    }

    /// The default stream of one of the logical devices that this one appears as.
    pub fn lane(&self, index: usize) -> Result<Stream> {
        if in_callback() {
            return self.add_stream(false);
        }
        // A GPU's driver does not survive a fork, so there the stream stays, and reports that.
        let is_usable = |stream: &Stream| !stream.is_inherited() || !self.uses_host_memory();
        loop {
            if let Some(stream) = self.0.lanes.lock().get(index).filter(|it| is_usable(it)) {
                return Ok(stream.clone());
            }
            let new = self.add_stream(false)?;
            let mut lanes = self.0.lanes.lock();
            match lanes.get_mut(index) {
                None => lanes.push(new),
                // The old one's locks and threads are the parent's, so it cannot even be dropped.
                Some(old) if !is_usable(old) => std::mem::forget(std::mem::replace(old, new)),
                Some(_) => {}
            }
        }
    }

    /// Lends an idle stream, that nothing else uses meanwhile.
    pub fn spare_stream(&self) -> Result<SpareStream> {
        // An inherited stream's locks and threads are the parent's, so it cannot even be dropped.
        let is_free = |stream: &mut Stream| !stream.is_inherited() && stream.is_idle();
        let spare = self.0.spare_streams.lock().extract_if(.., is_free).next();
        let stream = spare.map_or_else(|| self.add_stream(false), Ok)?;
        Ok(SpareStream { device: self.clone(), stream })
    }

    /// A stream on which an error skips all later work, until [`Stream::synchronize`] reports it.
    pub fn new_stream(&self) -> Result<Stream> {
        self.add_stream(true)
    }

    fn add_stream(&self, sticky: bool) -> Result<Stream> {
        let stream = Stream::new(self.0.pool.clone(), sticky)?;
        let mut streams = self.0.streams.lock();
        streams.retain(|stream| stream.is_alive());
        streams.push(stream.downgrade());
        Ok(stream)
    }

    pub(crate) fn streams(&self) -> Vec<Stream> {
        let streams: Vec<_> =
            self.0.streams.lock().iter().filter_map(WeakStream::upgrade).collect();
        streams.into_iter().filter(|it| !it.is_inherited()).collect()
    }

    /// Blocks until the work of every stream has finished.
    pub fn synchronize(&self) -> Result<()> {
        self.streams().iter().map(Stream::synchronize).fold(Ok(()), Result::and)
    }

    /// Waits for running work, then gives back all memory that no buffer or executable holds.
    pub fn trim(&self) {
        if !in_callback() {
            self.streams().iter().for_each(Stream::release_memory);
        }
        self.free_idle_memory();
        self.0.spare_pinned.lock().clear();
    }

    fn free_idle_memory(&self) {
        self.tables().iter().for_each(|tables| tables.give_up());
        self.0.pool.trim();
    }

    pub(crate) fn tables(&self) -> Vec<Arc<Tables>> {
        self.0.tables.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Result<Arc<Block>> {
        self.allocate_after(bytes, None)
    }

    /// If memory is short, this waits for what `only` holds, or else for what any stream does.
    pub(crate) fn allocate_after(&self, bytes: usize, only: Option<&Stream>) -> Result<Arc<Block>> {
        self.take_after(bytes, only, Pool::allocate)
    }

    /// Like `allocate_after`, for memory that a library allocates.
    pub(crate) fn reserve(
        &self,
        bytes: usize,
        only: Option<&Stream>,
    ) -> Result<Option<Reservation>> {
        (bytes > 0).then(|| self.take_after(bytes, only, Pool::reserve)).transpose()
    }

    fn take_after<T>(
        &self,
        bytes: usize,
        only: Option<&Stream>,
        take: fn(&Arc<Pool>, usize) -> Result<T>,
    ) -> Result<T> {
        match take(&self.0.pool, bytes) {
            Err(Error::OutOfMemory { limit, .. }) if bytes <= limit => {
                match only {
                    Some(stream) => {
                        stream.release_memory();
                        self.free_idle_memory();
                    }
                    None => self.trim(),
                }
                take(&self.0.pool, bytes)
            }
            outcome => outcome,
        }
    }

    fn write(&self, to: &Block, contents: &[u8]) -> Result<()> {
        self.0
            .pool
            .transfer("upload", contents.len(), |backend| backend.write(to.memory(), contents))
    }

    /// Copies bytes to the device, without waiting for any stream.
    pub fn upload(&self, contents: &[u8]) -> Result<Buffer> {
        let block = self.allocate(contents.len())?;
        if !contents.is_empty() {
            self.write(&block, contents)?;
        }
        Ok(Buffer::new(block, contents.len(), Event::default()))
    }

    /// Makes a buffer that `stream`'s thread fills. `contents` passes its `bytes` bytes to its argument.
    pub fn upload_on(
        &self,
        stream: &Stream,
        bytes: usize,
        contents: impl FnOnce(&dyn Fn(&[u8]) -> Result<()>) -> Result<()> + Send + 'static,
    ) -> Result<Buffer> {
        let block = self.allocate(bytes)?;
        let (device, to) = (self.clone(), block.clone());
        let done = stream.then(move || {
            contents(&|from| match from.len() {
                given if given != bytes => {
                    Err(Error::Invalid(format!("{given} bytes were given for {bytes}")))
                }
                0 => Ok(()),
                _ => device.write(&to, from),
            })
        });
        Ok(Buffer::new(block, bytes, done))
    }

    /// Makes a buffer of what `fill` writes over zeros, in memory that the host and the device both reach.
    pub fn unified_with(
        &self,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Buffer> {
        let block = match bytes.max(1).checked_next_multiple_of(ALIGNMENT) {
            Some(capacity) if !self.uses_host_memory() => {
                self.0.pool.adopt(self.backend().allocate_unified(capacity)?, capacity)
            }
            _ => self.allocate(bytes)?,
        };
        let address = block.memory().host_address().expect("unified memory has a host address");
        // SAFETY: the block is this large, and nothing else has it yet.
        fill(unsafe {
            address.write_bytes(0, bytes);
            std::slice::from_raw_parts_mut(address.as_ptr(), bytes)
        })?;
        Ok(Buffer::new(block, bytes, Event::default()))
    }

    /// Makes a buffer of what `fill` writes, which must be all of its slice. Where the device uses
    /// host memory, that slice is the buffer itself.
    pub fn upload_with(&self, bytes: usize, fill: impl FnOnce(&mut [u8])) -> Result<Buffer> {
        let block = self.allocate(bytes)?;
        if let Some(address) = block.memory().host_address() {
            // SAFETY: the block is this large, and nothing else has it yet.
            fill(unsafe { std::slice::from_raw_parts_mut(address.as_ptr(), bytes) });
        } else if bytes > 0 {
            let mut contents = vec![0; bytes];
            fill(&mut contents);
            self.write(&block, &contents)?;
        }
        Ok(Buffer::new(block, bytes, Event::default()))
    }

    /// Makes a buffer that uses `contents` where they lie if the device can, and otherwise a copy.
    /// They are never written. `owner` is dropped, on any thread, once they are not needed.
    ///
    /// # Safety
    /// `contents` must stay valid and unchanged until `owner` is dropped.
    pub unsafe fn borrow(
        &self,
        contents: &[u8],
        owner: impl Send + Sync + 'static,
    ) -> Result<Buffer> {
        let address = NonNull::from(contents).cast::<u8>();
        if !self.can_use(address) {
            return self.upload(contents);
        }
        let memory = Box::new(Lent { address, _owner: Box::new(owner) });
        let block = self.0.pool.adopt_lent(memory, contents.len());
        Ok(Buffer::new(block, contents.len(), Event::default()))
    }

    /// Makes a buffer of the caller's memory, which a program that it is donated to overwrites where
    /// it lies. Where the device cannot use the memory, the buffer is a copy.
    ///
    /// # Safety
    /// Nothing else may use the `bytes` at `address` while a run does, and they must stay valid until
    /// `owner` is dropped.
    pub unsafe fn borrow_mut(
        &self,
        address: NonNull<u8>,
        bytes: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Buffer> {
        if !self.can_use(address) {
            // SAFETY: the caller's promise.
            return self.upload(unsafe { std::slice::from_raw_parts(address.as_ptr(), bytes) });
        }
        let block = self.0.pool.adopt(Box::new(Lent { address, _owner: Box::new(owner) }), bytes);
        Ok(Buffer::new(block, bytes, Event::default()))
    }

    /// Counts a run that was left to another device.
    pub fn count_fallback(&self) {
        self.0.fallbacks.fetch_add(1, Ordering::Relaxed);
    }

    fn can_use(&self, address: NonNull<u8>) -> bool {
        self.uses_host_memory() && address.addr().get().is_multiple_of(ALIGNMENT)
    }
}
