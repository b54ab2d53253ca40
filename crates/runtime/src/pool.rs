//! The pooling allocator: freed memory is kept by size class, so a repeated step allocates nothing.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use rustc_hash::FxHashMap;

use crate::backend::{ALIGNMENT, Backend, Memory};
use crate::fork::{Lock, Process};
use crate::inspect::{Trace, Track};
use crate::{Error, Result, device, idle};

/// The pool may hold this much even if that is more than its peak use warrants.
const ALWAYS_ALLOWED: usize = 256 << 20;
/// Less idle memory than this is worth no special effort to give back.
pub(crate) const LARGE_BYTES: usize = 16 << 20;

pub(crate) struct Pool {
    backend: Box<dyn Backend>,
    limit: usize,
    pub trace: Option<Arc<Trace>>,
    pub device: OnceLock<Weak<device::Shared>>,
    /// The ticks that the device has been idle for, in all.
    pub clock: AtomicU64,
    state: Lock<State>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub in_use: usize,
    pub peak: usize,
    pub pooled: usize,
    pub allocations: u64,
}

#[derive(Default)]
struct State {
    usage: Usage,
    classes: FxHashMap<usize, Class>,
    /// Where a thread is watching for idle memory, if one is.
    watched_in: Option<Process>,
}

#[derive(Default)]
struct Class {
    /// Each with `Pool::clock` when it was freed, and so the oldest first.
    free: Vec<(Box<dyn Memory>, u64)>,
    /// `Usage::allocations` when the class was last asked for.
    last_used: u64,
}

/// An allocation, shared by the buffers that name it and the work that uses it.
pub(crate) struct Block {
    memory: ManuallyDrop<Box<dyn Memory>>,
    capacity: usize,
    /// Memory that the caller lent is neither written nor pooled.
    pub lent: bool,
    /// Whether it goes back to the pool.
    pooled: bool,
    pool: Arc<Pool>,
    /// How many `Buffer`s name it.
    pub handles: AtomicUsize,
    /// The one stream that has used it, or `NO_STREAM` or `MANY_STREAMS`.
    stream: AtomicU64,
}

pub(crate) struct Reservation {
    pool: Arc<Pool>,
    bytes: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.pool.state.lock().usage.in_use -= self.bytes;
    }
}

const NO_STREAM: u64 = 0;
const MANY_STREAMS: u64 = u64::MAX;

/// Rounds up to one of eight sizes between successive powers of two, or of 64 for a large block.
pub(crate) fn size_class(bytes: usize) -> Option<usize> {
    let classes = if bytes > ALWAYS_ALLOWED { 64 } else { 8 };
    let step = (bytes.checked_next_power_of_two()? / 2 / classes).max(ALIGNMENT);
    bytes.max(1).checked_next_multiple_of(step)
}

impl Pool {
    pub fn new(backend: Box<dyn Backend>, limit: usize, trace: Option<Arc<Trace>>) -> Arc<Self> {
        let (device, clock, state) = Default::default();
        Arc::new(Self { backend, limit, trace, device, clock, state })
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// Has the back end copy to or from the host, and shows that in the trace.
    pub fn transfer(
        &self,
        name: &str,
        bytes: usize,
        copy: impl FnOnce(&dyn Backend) -> Result<()>,
    ) -> Result<()> {
        match &self.trace {
            Some(trace) => trace.span(Track::Transfers, name, bytes, || copy(self.backend())),
            None => copy(self.backend()),
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn usage(&self) -> Usage {
        self.state.lock().usage
    }

    pub fn reset_peak(&self) {
        let usage = &mut self.state.lock().usage;
        usage.peak = usage.in_use;
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Arc<Block>> {
        let mut state = self.state.lock();
        let in_use = state.usage.in_use;
        let out_of_memory = || self.out_of_memory(bytes, in_use);
        let capacity = size_class(bytes)
            .filter(|&capacity| capacity <= self.limit - in_use)
            .ok_or_else(out_of_memory)?;
        let peak = state.usage.peak.max(in_use + capacity);

        let memory = match state.reuse(capacity) {
            Some(memory) => memory,
            None => {
                state.shrink_to(self.allowed(peak) - in_use - capacity);
                let mut memory = self.backend.allocate(capacity)?;
                if memory.is_none() {
                    state.shrink_to(0);
                    memory = self.backend.allocate(capacity)?;
                }
                memory.ok_or_else(out_of_memory)?
            }
        };
        state.usage.in_use += capacity;
        state.usage.peak = peak;
        state.have_watched(self);
        drop(state);
        Ok(self.block(memory, capacity, false, true))
    }

    pub fn adopt_lent(self: &Arc<Self>, memory: Box<dyn Memory>, bytes: usize) -> Arc<Block> {
        self.block(memory, bytes, true, false)
    }

    /// Memory of another kind than the pool's, which is freed when it is no longer used.
    pub fn adopt(self: &Arc<Self>, memory: Box<dyn Memory>, bytes: usize) -> Arc<Block> {
        self.block(memory, bytes, false, false)
    }

    /// Counts memory that a library allocates for itself as in use.
    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Result<Reservation> {
        let mut state = self.state.lock();
        let in_use = state.usage.in_use;
        if bytes > self.limit - in_use {
            return Err(self.out_of_memory(bytes, in_use));
        }
        state.usage.in_use += bytes;
        state.usage.peak = state.usage.peak.max(in_use + bytes);
        let allowed = self.allowed(state.usage.peak);
        state.shrink_to(allowed - in_use - bytes);
        Ok(Reservation { pool: self.clone(), bytes })
    }

    /// The most that may be in use and pooled together.
    fn allowed(&self, peak: usize) -> usize {
        peak.saturating_add(peak / 2).max(ALWAYS_ALLOWED).min(self.limit)
    }

    fn out_of_memory(&self, requested: usize, in_use: usize) -> Error {
        let device = self.backend.info().name.clone();
        Error::OutOfMemory { device, requested, in_use, limit: self.limit }
    }

    /// Gives all free memory back to the device.
    pub fn trim(&self) {
        self.state.lock().shrink_to(0);
    }

    /// Gives back what was freed before `tick`, and says whether the pool is still to be watched.
    pub fn free_older_than(&self, tick: u64, expects_more: bool) -> bool {
        let State { usage, classes, watched_in } = &mut *self.state.lock();
        idle::unless_exiting(|| {
            let before = usage.pooled;
            for (capacity, Class { free, .. }) in classes {
                usage.pooled -=
                    capacity * free.drain(..free.partition_point(|it| it.1 < tick)).len();
            }
            if before - usage.pooled >= LARGE_BYTES {
                self.backend.return_freed_memory();
            }
        });
        watched_in.take_if(|_| usage.pooled == 0 && !expects_more).is_none()
    }

    fn block(
        self: &Arc<Self>,
        memory: Box<dyn Memory>,
        capacity: usize,
        lent: bool,
        pooled: bool,
    ) -> Arc<Block> {
        Arc::new(Block {
            memory: ManuallyDrop::new(memory),
            capacity,
            lent,
            pooled,
            pool: self.clone(),
            handles: AtomicUsize::new(0),
            stream: AtomicU64::new(NO_STREAM),
        })
    }
}

impl State {
    fn have_watched(&mut self, pool: &Arc<Pool>) {
        if self.watched_in.is_none_or(|process| process.check().is_err()) {
            self.watched_in = Some(Process::default());
            idle::watch(pool);
        }
    }

    fn reuse(&mut self, capacity: usize) -> Option<Box<dyn Memory>> {
        self.usage.allocations += 1;
        let class = self.classes.entry(capacity).or_default();
        class.last_used = self.usage.allocations;
        let (memory, _) = class.free.pop()?;
        self.usage.pooled -= capacity;
        Some(memory)
    }

    /// Frees the classes that have gone unused for longest.
    fn shrink_to(&mut self, pooled: usize) {
        if self.usage.pooled <= pooled {
            return;
        }
        let mut classes: Vec<_> = self.classes.iter_mut().collect();
        classes.sort_unstable_by_key(|(_, class)| class.last_used);
        for (capacity, class) in classes {
            while self.usage.pooled > pooled && class.free.pop().is_some() {
                self.usage.pooled -= capacity;
            }
        }
    }
}

impl Block {
    pub fn memory(&self) -> &dyn Memory {
        &**self.memory
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn note_use_on(&self, stream: u64) {
        if self.stream.load(Ordering::Relaxed) == stream {
            return;
        }
        let order = Ordering::Relaxed;
        if self.stream.compare_exchange(NO_STREAM, stream, order, order).is_err() {
            self.stream.store(MANY_STREAMS, order);
        }
    }

    /// Whether the holder of a handle may have the next work on `stream` overwrite the memory.
    pub fn may_overwrite_on(self: &Arc<Self>, stream: u64) -> bool {
        !self.lent
            && self.handles.load(Ordering::Acquire) == 1
            && (self.stream.load(Ordering::Relaxed) == stream || Arc::strong_count(self) == 1)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let memory = unsafe { ManuallyDrop::take(&mut self.memory) };
        if self.pooled {
            let mut state = self.pool.state.lock();
            state.usage.in_use -= self.capacity;
            state.usage.pooled += self.capacity;
            let now = self.pool.clock.load(Ordering::Relaxed);
            state.classes.entry(self.capacity).or_default().free.push((memory, now));
            state.have_watched(&self.pool);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn size_classes_are_aligned_and_waste_little() {
        for bytes in (0..5000).chain([1 << 20, (1 << 20) + 1, 3 << 30]) {
            let class = size_class(bytes).unwrap();
            assert!(class > 0 && class.is_multiple_of(ALIGNMENT));
            assert!((bytes..=bytes + (bytes / 8).max(ALIGNMENT)).contains(&class));
        }
        assert_eq!(size_class(usize::MAX - 3), None);
    }
}
