//! The client. It has one device with one memory, so the same object also stands for those, for
//! the device's description and for the topology.

use std::cell::Cell;
use std::ffi::c_void;
use std::io::Write;
use std::sync::{Once, OnceLock};

use millstream::{Device, Error, Result};
use millstream_import::STABLEHLO_VERSION;
use parking_lot::Mutex;

use super::abi::{List, Text, Versioned, text};

pub const PLATFORM: &str = "millstream";
pub const VERSION: &str = concat!("millstream ", env!("CARGO_PKG_VERSION"));
pub const MEMORY_KIND: &str = "device";

/// Clients are small and few, and are never freed: buffers and executables may outlive theirs.
#[repr(C)]
pub struct Client {
    /// A memory must begin with these.
    methods: &'static MemoryMethods,
    pub device: Device,
    /// What Python prints for the device.
    pub label: String,
    attached: Mutex<Vec<Attachment>>,
    itself: OnceLock<&'static Client>,
}

/// Data that the caller keeps with a memory.
struct Attachment {
    key: usize,
    data: usize,
    destroy: Option<unsafe extern "C" fn(usize)>,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy {
            // SAFETY: the caller gave this function for this data, which is not used again.
            unsafe { destroy(self.data) }
        }
    }
}

#[repr(C)]
struct MemoryMethods {
    size: usize,
    extensions: usize,
    instance_size: usize,
    get: extern "C" fn(&Client, usize) -> usize,
    set: extern "C" fn(&Client, usize, usize, Option<unsafe extern "C" fn(usize)>),
}

static MEMORY_METHODS: MemoryMethods = {
    extern "C" fn get(client: &Client, key: usize) -> usize {
        client.attached.lock().iter().find(|known| known.key == key).map_or(0, |known| known.data)
    }
    extern "C" fn set(
        client: &Client,
        key: usize,
        data: usize,
        destroy: Option<unsafe extern "C" fn(usize)>,
    ) {
        let mut attached = client.attached.lock();
        attached.retain(|known| known.key != key);
        attached.push(Attachment { key, data, destroy });
    }
    let (size, instance_size) = (size_of::<MemoryMethods>(), size_of::<&MemoryMethods>());
    MemoryMethods { size, extensions: 0, instance_size, get, set }
};

#[repr(C)]
pub struct Create {
    options: List<NamedValue>,
    key_value_store: [*const c_void; 4],
    client: *const Client,
}

pub fn create(arguments: &mut Create) -> Result<()> {
    let device = millstream::default_device()?;
    let info = device.info();
    static ANNOUNCE: Once = Once::new();
    ANNOUNCE.call_once(|| {
        // A closed stderr is no reason to fail.
        let _ =
            writeln!(std::io::stderr(), "millstream: using {} ({})", info.name, info.description);
    });
    let client: &Client = Box::leak(Box::new(Client {
        methods: &MEMORY_METHODS,
        label: format!("MillstreamDevice(id=0, on={})", info.name),
        device,
        attached: Mutex::default(),
        itself: OnceLock::new(),
    }));
    arguments.client = *client.itself.get_or_init(|| client);
    LAST_CREATED.set(Some(client));
    Ok(())
}

thread_local! {
    static LAST_CREATED: Cell<Option<&'static Client>> = const { Cell::new(None) };
}

impl Client {
    /// The newest client that this thread asked for, perhaps through a framework that keeps it.
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    pub fn last_created() -> Option<&'static Self> {
        LAST_CREATED.get()
    }

    pub fn close(&self) -> Result<()> {
        self.attached.lock().clear();
        Ok(())
    }

    /// The list of its devices, of its memories, or of its devices' descriptions.
    pub fn only(&self) -> Result<List<&'static Self>> {
        Ok(self.itself.get().map_or(List::EMPTY, |itself| List::of(std::slice::from_ref(itself))))
    }

    pub fn address(&self) -> Result<*const Self> {
        Ok(self)
    }

    pub fn memory_stats(&self) -> Result<MemoryStats> {
        let stats = self.device.stats();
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
pub struct Lookup<'a> {
    client: &'a Client,
    id: i32,
    device: *const Client,
}

pub fn lookup(arguments: &mut Lookup) -> Result<()> {
    if arguments.id != 0 {
        return Err(Error::Invalid(format!("there is no device {}", arguments.id)));
    }
    arguments.device = arguments.client;
    Ok(())
}

#[repr(C)]
pub struct DefaultAssignment<'a> {
    client: &'a Client,
    replicas: i32,
    partitions: i32,
    room: usize,
    first: Option<&'a mut i32>,
}

pub fn default_assignment(arguments: &mut DefaultAssignment) -> Result<()> {
    match arguments {
        DefaultAssignment { replicas: 1, partitions: 1, room: 1.., first: Some(first), .. } => {
            **first = 0;
            Ok(())
        }
        _ => Err(Error::Unsupported("programs for several devices".into())),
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

#[repr(C)]
pub struct NamedValueFields {
    name: Text,
    kind: i32,
    integers: List<i64>,
}

pub type NamedValue = Versioned<NamedValueFields>;

/// jaxlib writes programs in the newest version of StableHLO that both sides know.
pub fn plugin_attributes(attributes: &mut List<NamedValue>) -> Result<()> {
    const INTEGER_LIST: i32 = 2;
    const ATTRIBUTES: &[NamedValue] = &[Versioned::new(
        std::ptr::null(),
        NamedValueFields {
            name: text("stablehlo_current_version"),
            kind: INTEGER_LIST,
            integers: List::of(&STABLEHLO_VERSION),
        },
    )];
    *attributes = List::of(ATTRIBUTES);
    Ok(())
}
