//! A device's kinds of memory. All are the device's own, but for a card's pinned memory.

use millstream::{Buffer, Error, Result};
use millstream_import::Storage;
use parking_lot::Mutex;

use super::abi::{Counted, List, Text, text};
use super::device::LogicalDevice;

/// Those of JAX's own CPU device. The first is the default.
pub const KINDS: [&str; 3] = ["device", "pinned_host", "unpinned_host"];

/// The kind of memory of each of a program's parameters, or results.
pub struct Kinds {
    /// In `KINDS`.
    pub positions: Vec<usize>,
    names: Vec<&'static u8>,
    lengths: Vec<usize>,
}

#[repr(C)]
pub struct KindList(Counted<&'static u8>, *const usize);

impl Kinds {
    pub fn new(asked: &[Storage], count: usize) -> Result<Self> {
        let position = |index: usize| {
            let name = asked.get(index).and_then(|it| it.memory.as_deref()).unwrap_or(KINDS[0]);
            let position = KINDS.iter().position(|&kind| kind == name);
            position.ok_or_else(|| Error::Unsupported(format!("the memory kind {name}")))
        };
        let positions = (0..count).map(position).collect::<Result<Vec<_>>>()?;
        let names = positions.iter().map(|&at| (&KINDS[at].as_bytes()[0], KINDS[at].len()));
        let (names, lengths) = names.unzip();
        Ok(Self { positions, names, lengths })
    }

    pub fn list(&self) -> KindList {
        KindList(Counted::of(&self.names), self.lengths.as_ptr())
    }
}

#[repr(C)]
pub struct Memory {
    /// A memory must begin with these.
    methods: &'static MemoryMethods,
    pub place: &'static LogicalDevice,
    pub kind: usize,
    attached: Mutex<Vec<Attachment>>,
}

impl Memory {
    pub fn new(place: &'static LogicalDevice, kind: usize) -> &'static Self {
        Box::leak(Box::new(Self {
            methods: &MEMORY_METHODS,
            place,
            kind,
            attached: Mutex::default(),
        }))
    }

    pub fn id(&self) -> Result<i32> {
        Ok((self.place.id * KINDS.len() + self.kind) as i32)
    }

    pub fn name(&self) -> Result<Text> {
        Ok(text(KINDS[self.kind]))
    }

    pub fn is_pinned(&self) -> bool {
        KINDS[self.kind] == "pinned_host" && self.place.passes_for_cuda()
    }

    pub fn is_on_host(&self) -> bool {
        self.place.uses_host_memory() || self.is_pinned()
    }

    /// Moves what is in the device's own memory to this one.
    pub fn keep(&self, contents: Buffer) -> Result<Buffer> {
        if self.is_pinned() { self.place.device()?.copy_to_pinned(&contents) } else { Ok(contents) }
    }

    pub fn devices(&self) -> Result<List<&'static LogicalDevice>> {
        Ok(List::of(std::slice::from_ref(&self.place)))
    }

    pub fn close(&self) {
        self.attached.lock().clear();
    }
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
    get: extern "C" fn(&Memory, usize) -> usize,
    set: extern "C" fn(&Memory, usize, usize, Option<unsafe extern "C" fn(usize)>),
}

static MEMORY_METHODS: MemoryMethods = {
    extern "C" fn get(memory: &Memory, key: usize) -> usize {
        memory.attached.lock().iter().find(|known| known.key == key).map_or(0, |known| known.data)
    }
    extern "C" fn set(
        memory: &Memory,
        key: usize,
        data: usize,
        destroy: Option<unsafe extern "C" fn(usize)>,
    ) {
        let mut attached = memory.attached.lock();
        attached.retain(|known| known.key != key);
        attached.push(Attachment { key, data, destroy });
    }
    let (size, instance_size) = (size_of::<MemoryMethods>(), size_of::<&MemoryMethods>());
    MemoryMethods { size, extensions: 0, instance_size, get, set }
};
