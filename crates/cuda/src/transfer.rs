//! Copies between the host and the card, beside whatever the card is computing.
//!
//! An upload passes through a ring of pinned chunks: the host fills one while the card reads
//! another, and the caller returns without waiting for the last.

use std::collections::VecDeque;
use std::sync::Arc;

use cudarc::driver::sys;
use millstream_runtime::Result;
use parking_lot::Mutex;

use crate::driver::{Check, Context, Event, Stream};
use crate::memory::{Address, Pinned};

const CHUNK_BYTES: usize = 2 << 20;
const CHUNKS: usize = 4;

pub struct Transfers {
    context: Arc<Context>,
    uploads: Stream,
    downloads: Stream,
    /// The chunk being filled is at the back.
    ring: Mutex<VecDeque<Chunk>>,
    latest_upload: Mutex<Option<Arc<Event>>>,
}

struct Chunk {
    memory: Pinned,
    used: usize,
    /// The end of the last copy out of it.
    drained: Option<Arc<Event>>,
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // The memory must outlive the copy. Waiting fails only if the context is lost, with it.
        _ = self.drained.as_ref().map(|event| event.synchronize());
    }
}

impl Transfers {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self {
            context: context.clone(),
            uploads: Stream::new(context)?,
            downloads: Stream::new(context)?,
            ring: Mutex::default(),
            latest_upload: Mutex::default(),
        })
    }

    /// What a stream must wait for, to see all uploads so far.
    pub fn latest_upload(&self) -> Option<Arc<Event>> {
        self.latest_upload.lock().clone()
    }

    pub fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        let _current = self.context.enter()?;
        if from.len() > CHUNK_BYTES && Pinned::holds(from) {
            // SAFETY: `from` is borrowed until the copy has finished, and the destination has room.
            unsafe {
                sys::cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.uploads.raw())
            }
            .check("copy to the device")?;
            return self.uploads.synchronize();
        }
        for (piece, to) in from.chunks(CHUNK_BYTES).zip((to..).step_by(CHUNK_BYTES)) {
            let mut ring = self.ring.lock();
            let chunk = self.chunk_with_room(&mut ring, piece.len())?;
            // SAFETY: the chunk has room, and no copy in flight reads past `used`. The runtime
            // gave a destination that is large enough.
            unsafe {
                let staged = chunk.memory.start.0.byte_add(chunk.used);
                staged.cast::<u8>().copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                sys::cuMemcpyHtoDAsync_v2(to, staged, piece.len(), self.uploads.raw())
            }
            .check("copy to the device")?;
            chunk.used += piece.len().next_multiple_of(64);
            chunk.drained = Some(Arc::new(self.uploads.mark()?));
            *self.latest_upload.lock() = chunk.drained.clone();
        }
        Ok(())
    }

    fn chunk_with_room<'a>(
        &self,
        ring: &'a mut VecDeque<Chunk>,
        bytes: usize,
    ) -> Result<&'a mut Chunk> {
        if ring.back().is_none_or(|chunk| chunk.used + bytes > CHUNK_BYTES) {
            if ring.len() < CHUNKS {
                ring.push_back(Chunk {
                    memory: Pinned::new(&self.context, CHUNK_BYTES)?,
                    used: 0,
                    drained: None,
                });
            } else {
                ring[0].drained.take().map_or(Ok(()), |event| event.synchronize())?;
                ring[0].used = 0;
                ring.rotate_left(1);
            }
        }
        Ok(ring.back_mut().expect("the ring has a chunk"))
    }

    pub fn download(&self, from: Address, to: &mut [u8]) -> Result<()> {
        let _current = self.context.enter()?;
        self.latest_upload().map_or(Ok(()), |event| self.downloads.wait_for(&event))?;
        read(&self.downloads, from, to)
    }
}

/// Copies to the host after a stream's work so far, and waits.
pub fn read(stream: &Stream, from: Address, to: &mut [u8]) -> Result<()> {
    // SAFETY: `to` is borrowed until the copy has finished.
    unsafe { sys::cuMemcpyAsync(to.as_mut_ptr() as Address, from, to.len(), stream.raw()) }
        .check("copy from the device")?;
    stream.synchronize()
}
