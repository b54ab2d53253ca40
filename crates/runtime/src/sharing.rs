//! Shares an NVIDIA card's memory and streams with other libraries in the process.

use std::ptr::NonNull;
use std::sync::Arc;

use crate::backend::{ALIGNMENT, Memory};
use crate::fork::Lock;
use crate::pool::{Block, size_class};
use crate::stream::Job;
use crate::{Buffer, Device, Error, Event, Result};

/// Other libraries' kernels, which serve some of a run's channels without leaving the card.
pub trait DeviceKernels: Send + Sync {
    /// For each result, the operand that the kernel expects to find there. `None` means that the
    /// host serves this channel.
    fn aliases(&self, channel: i64) -> Option<&[Option<usize>]>;

    /// Adds a kernel's work to a `CUstream`, whose context is current.
    fn launch(&self, channel: i64, stream: usize, inputs: &[u64], outputs: &[u64]) -> Result<()>;
}

/// Memory that stays valid until its owner is dropped.
struct Foreign {
    address: u64,
    _owner: Box<dyn Send + Sync>,
}

impl Memory for Foreign {
    fn device_address(&self) -> Option<u64> {
        Some(self.address)
    }
}

/// Pinned memory that no buffer holds, with the size of each piece. Pinning takes longer than filling.
pub(crate) type SparePinned = Arc<Lock<Vec<(usize, Arc<dyn Memory>)>>>;

struct Pinned {
    capacity: usize,
    memory: Arc<dyn Memory>,
    spare: SparePinned,
}

impl Memory for Pinned {
    fn host_address(&self) -> Option<NonNull<u8>> {
        self.memory.host_address()
    }

    fn device_address(&self) -> Option<u64> {
        self.memory.device_address()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.spare.lock().push((self.capacity, self.memory.clone()));
    }
}

impl Device {
    /// Waits for a `CUstream` of another library's, and makes a buffer of what that left in memory
    /// which the card reaches. It is a copy only if the address is not aligned. The memory is never
    /// written, and `owner` is dropped, on any thread, once it is not needed.
    ///
    /// # Safety
    /// The stream must be the card's, and the bytes must stay valid and unchanged until `owner` is dropped.
    pub unsafe fn borrow_foreign(
        &self,
        address: u64,
        bytes: usize,
        stream: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Buffer> {
        // SAFETY: the caller's promise.
        unsafe { self.backend().finish_foreign_stream(stream) }?;
        let memory = Box::new(Foreign { address, _owner: Box::new(owner) });
        let lent = Buffer::new(self.0.pool.adopt_lent(memory, bytes), bytes, Event::default());
        if bytes > 0 && address.is_multiple_of(ALIGNMENT as u64) {
            return Ok(lent);
        }
        let copy = self.copy(&lent)?;
        copy.ready().wait().map(|()| copy)
    }

    /// Copies one of this device's buffers, on the default stream.
    pub fn copy(&self, original: &Buffer) -> Result<Buffer> {
        self.copy_to(original, self.allocate(original.bytes())?)
    }

    /// Like [`copy`](Self::copy), but into the host's memory. Programs can still read it, slowly.
    pub fn copy_to_pinned(&self, original: &Buffer) -> Result<Buffer> {
        let lacking = || Error::Unsupported(format!("pinned memory on {}", self.info().name));
        let capacity = size_class(original.bytes()).ok_or_else(lacking)?;
        let spare = self.0.spare_pinned.clone();
        let found = spare.lock().extract_if(.., |(size, _)| *size == capacity).next();
        let memory = match found {
            Some((_, memory)) => memory,
            None => self.allocate_pinned(capacity)?.ok_or_else(lacking)?.into(),
        };
        let block = self.0.pool.adopt(Box::new(Pinned { capacity, memory, spare }), capacity);
        self.copy_to(original, block)
    }

    fn copy_to(&self, original: &Buffer, block: Arc<Block>) -> Result<Buffer> {
        let (stream, bytes) = (self.default_stream()?, original.bytes());
        let (from, to) = (original.block().clone(), block.clone());
        [&from, &to].into_iter().for_each(|block| block.note_use_on(stream.id()));
        let after = vec![original.ready().clone()];
        let done =
            stream.submit(Job { quick: true, after, bytes, ..Job::default() }, move |queue| {
                if bytes == 0 { Ok(()) } else { queue.copy(from.memory(), to.memory(), bytes) }
            });
        Ok(Buffer::new(block, bytes, done))
    }
}
