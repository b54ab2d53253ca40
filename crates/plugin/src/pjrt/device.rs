//! Devices as PJRT knows them. The same object also stands for a device's description.

use std::cell::RefCell;
use std::sync::OnceLock;
use std::thread::ThreadId;

use millstream::{Device, Error, Result};
use millstream_cluster::Member;
use millstream_runtime::{SpareStream, Stream, in_callback};

use super::client::PLATFORM;
use super::memory::{KINDS, Memory};
use super::named::Attributes;

/// Opens a device of this process, or finds it open.
pub type Opener = Box<dyn Fn() -> Result<Device> + Send + Sync>;

/// A logical device, perhaps of another process. Like clients, these are never freed.
pub struct LogicalDevice {
    pub id: usize,
    pub member: Member,
    /// What Python prints for it, as `str` and as `repr`.
    pub name: String,
    pub label: String,
    /// Only a card that passes for JAX's own has any.
    pub attributes: Attributes,
    /// Present if it is this process's.
    local: Option<Local>,
    memories: OnceLock<[&'static Memory; KINDS.len()]>,
}

pub struct Local {
    /// Opening a GPU takes time and memory, so it waits until the device is used.
    open: Opener,
    device: OnceLock<Result<Device>>,
    /// Logical devices on one CPU differ only in this.
    lane: usize,
    /// The first thread to run a program on it alone.
    first_user: OnceLock<ThreadId>,
    uses_host_memory: bool,
    /// The driver's number for it, if it is an NVIDIA GPU.
    pub card: Option<usize>,
}

impl Local {
    pub fn new(open: Opener, lane: usize, uses_host_memory: bool, card: Option<usize>) -> Self {
        let (device, first_user) = Default::default();
        Self { open, device, lane, first_user, uses_host_memory, card }
    }
}

impl LogicalDevice {
    pub fn new(
        id: usize,
        member: Member,
        local: Option<Local>,
        attributes: Attributes,
    ) -> &'static Self {
        let place: &Self = Box::leak(Box::new(Self {
            name: format!("{PLATFORM}:{id}"),
            label: format!("MillstreamDevice(id={id}, on={})", member.name),
            id,
            member,
            attributes,
            local,
            memories: OnceLock::new(),
        }));
        place.memories.get_or_init(|| std::array::from_fn(|kind| Memory::new(place, kind)));
        place
    }

    fn local(&self) -> Result<&Local> {
        let foreign = || Error::Invalid(format!("{} belongs to another process", self.name));
        self.local.as_ref().ok_or_else(foreign)
    }

    pub fn is_local(&self) -> bool {
        self.local.is_some()
    }

    pub fn uses_host_memory(&self) -> bool {
        self.local.as_ref().is_some_and(|local| local.uses_host_memory)
    }

    pub fn passes_for_cuda(&self) -> bool {
        self.attributes.list().length > 0
    }

    pub fn card(&self) -> Option<usize> {
        self.local.as_ref()?.card
    }

    /// What DLPack and other libraries' kernels know it by.
    pub fn hardware_id(&self) -> usize {
        self.card().unwrap_or(self.member.index)
    }

    pub fn device(&self) -> Result<&Device> {
        let local = self.local()?;
        local.device.get_or_init(&local.open).as_ref().map_err(Error::clone)
    }

    /// Whether the two are the same hardware, and so can share buffers and code.
    pub fn shares_device(&self, other: &Self) -> bool {
        (self.member.process, &self.member.name) == (other.member.process, &other.member.name)
    }

    pub fn stream(&self) -> Result<Stream> {
        self.device()?.lane(self.local()?.lane)
    }

    /// As on JAX's own CPU device, the programs of different threads run side by side.
    pub fn stream_of_this_thread(&self) -> Result<Stream> {
        thread_local! {
            static OWN: RefCell<Vec<(usize, SpareStream)>> = const { RefCell::new(Vec::new()) };
        }
        let (local, thread) = (self.local()?, std::thread::current().id());
        let is_first = *local.first_user.get_or_init(|| thread) == thread;
        if is_first || !local.uses_host_memory || in_callback() {
            return self.stream();
        }
        let key = std::ptr::from_ref(self).addr();
        OWN.with_borrow_mut(|own| {
            if let Some((_, stream)) = own.iter().find(|it| it.0 == key && it.1.is_usable()) {
                return Ok(Stream::clone(stream));
            }
            let spare = self.device()?.spare_stream()?;
            let stream = Stream::clone(&spare);
            own.push((key, spare));
            Ok(stream)
        })
    }

    /// Waits for the work that it has been given, if any.
    pub fn synchronize(&self) {
        if let Some(Ok(device)) = self.local.as_ref().and_then(|local| local.device.get()) {
            // Errors belong to the results of that work.
            let _ = device.synchronize();
        }
    }

    /// One of each kind.
    pub fn memories(&self) -> &[&'static Memory] {
        self.memories.get().map_or(&[], |memories| memories)
    }

    pub fn default_memory(&self) -> &'static Memory {
        self.memories()[0]
    }

    pub fn address(&self) -> Result<*const Self> {
        Ok(self)
    }

    pub fn memory_stats(&self) -> Result<MemoryStats> {
        let stats = self.device()?.stats();
        let known = |value: usize| Optional { value: value as i64, is_set: true };
        Ok(MemoryStats {
            bytes_in_use: stats.bytes_in_use as i64,
            peak_bytes_in_use: known(stats.peak_bytes),
            allocations: known(stats.allocations as usize),
            bytes_limit: known(stats.bytes_limit),
            pool_bytes: known(stats.bytes_in_use + stats.bytes_pooled),
            ..MemoryStats::default()
        })
    }
}

#[repr(C)]
#[derive(Default)]
struct Optional {
    value: i64,
    is_set: bool,
}

#[repr(C)]
#[derive(Default)]
pub struct MemoryStats {
    bytes_in_use: i64,
    peak_bytes_in_use: Optional,
    allocations: Optional,
    largest_allocation: Optional,
    bytes_limit: Optional,
    reservations: [Optional; 3],
    largest_free_block: Optional,
    pool_bytes: Optional,
}
