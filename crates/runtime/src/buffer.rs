//! Bytes on a device.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;

use crate::backend::Memory;
use crate::pool::Block;
use crate::{Device, Error, Event, Result};

/// A handle to bytes that never change, though they may not have been computed yet. Clones share
/// the memory, and any of them may be dropped while work still uses it.
pub struct Buffer {
    block: Arc<Block>,
    bytes: usize,
    ready: Event,
}

impl Buffer {
    pub(crate) fn new(block: Arc<Block>, bytes: usize, ready: Event) -> Self {
        block.handles.fetch_add(1, Ordering::Relaxed);
        Self { block, bytes, ready }
    }

    pub(crate) fn block(&self) -> &Arc<Block> {
        &self.block
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether it uses the memory that [`Device::borrow`](crate::Device::borrow) was given.
    pub fn is_borrowed(&self) -> bool {
        self.block.lent
    }

    /// Completes when the contents are there, or with the error that kept them from being computed.
    pub fn ready(&self) -> &Event {
        &self.ready
    }

    /// The same bytes, which count as computed once `event` has succeeded.
    ///
    /// # Safety
    /// It must not succeed before the buffer's own event has completed.
    #[must_use]
    pub unsafe fn ready_after(mut self, event: Event) -> Self {
        self.ready = event;
        self
    }

    /// The first `bytes`, or all if there are fewer.
    #[must_use]
    pub fn truncated(mut self, bytes: usize) -> Self {
        self.bytes = self.bytes.min(bytes);
        self
    }

    /// Where the contents are, on a device that uses host memory. They may be read once the buffer
    /// is ready, and for as long as this handle lives.
    pub fn host_address(&self) -> Option<NonNull<u8>> {
        self.block.memory().host_address()
    }

    /// Like [`host_address`](Self::host_address), for CUDA.
    pub fn device_address(&self) -> Option<u64> {
        self.block.memory().device_address()
    }

    /// Waits for all the work that uses the memory, and lends it out, if the host can reach it and
    /// this is its only handle.
    pub fn host_bytes_mut(&mut self) -> Result<Option<&mut [u8]>> {
        self.ready.wait()?;
        let is_own = |block: &Block| block.handles.load(Ordering::Acquire) == 1;
        let Some(address) = self.host_address().filter(|_| is_own(&self.block)) else {
            return Ok(None);
        };
        // Work that only reads it has left no event here.
        while Arc::get_mut(&mut self.block).is_none() {
            std::thread::sleep(std::time::Duration::from_micros(20));
        }
        // SAFETY: the block is this large, and nothing else has it.
        Ok(self
            .block
            .may_overwrite_on(0)
            .then(|| unsafe { std::slice::from_raw_parts_mut(address.as_ptr(), self.bytes) }))
    }

    /// Waits for the contents, and copies those from `offset` on into `to`.
    pub fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        if offset.checked_add(to.len()).is_none_or(|end| end > self.bytes) {
            return Err(Error::Invalid(format!(
                "cannot read {} bytes at {offset} from a buffer of {}",
                to.len(),
                self.bytes
            )));
        }
        self.ready.wait()?;
        if to.is_empty() {
            return Ok(());
        }
        let (pool, memory) = (self.block.pool(), self.block.memory());
        pool.transfer("download", to.len(), |backend| backend.read(memory, offset, to))
    }

    /// Waits for the contents, and copies them to the host.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut contents = vec![0; self.bytes];
        self.read(0, &mut contents)?;
        Ok(contents)
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        Self::new(self.block.clone(), self.bytes, self.ready.clone())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.block.handles.fetch_sub(1, Ordering::Release);
    }
}

/// Working memory that a caller supplies, in place of a stream's own. Runs that share it take turns.
pub struct Scratch {
    pub(crate) block: Arc<Block>,
    bytes: usize,
    pub(crate) last_run: Mutex<Event>,
}

impl Scratch {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        Ok(Self { block: device.allocate(bytes)?, bytes, last_run: Mutex::default() })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Where a CUDA kernel finds it.
    pub fn device_address(&self) -> Option<u64> {
        self.block.memory().device_address()
    }
}

/// Host memory that stays valid until its owner is dropped.
pub(crate) struct Lent {
    pub address: NonNull<u8>,
    pub _owner: Box<dyn Send + Sync>,
}

// SAFETY: its lender leaves the memory to the device, and its owner may be used from any thread.
unsafe impl Send for Lent {}
// SAFETY: as above.
unsafe impl Sync for Lent {}

impl Memory for Lent {
    fn host_address(&self) -> Option<NonNull<u8>> {
        Some(self.address)
    }
}
