//! Typed device memory that calls change in place.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use itertools::Itertools;
use millstream_graph::DType;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::stream::{Shared, outside_callbacks};
use crate::{Buffer, Device, Element, Error, Result, require};

/// Elements in a device's memory.
///
/// Calls on an array take effect in the order in which they were made, whichever streams they were
/// made on. It may be dropped while calls still use it, and its memory is freed when they end.
pub struct Array<T> {
    pub(crate) slot: Arc<Slot>,
    element: PhantomData<T>,
}

pub(crate) struct Slot {
    pub device: Device,
    pub dtype: DType,
    pub len: usize,
    /// Missing only while a run that it was given to starts.
    pub buffer: Mutex<Option<Buffer>>,
    /// The one stream that may be holding back calls on it. That changes only while the stream's
    /// list of calls is locked and empty.
    holder: Mutex<Option<Weak<Shared>>>,
    /// The holder's address, which can be read without a lock.
    holder_address: AtomicUsize,
}

impl Slot {
    /// Without a buffer, it only stands for an array while a graph is built.
    pub fn new(device: &Device, dtype: DType, len: usize, buffer: Option<Buffer>) -> Arc<Self> {
        let (holder, holder_address) = Default::default();
        let (device, buffer) = (device.clone(), Mutex::new(buffer));
        Arc::new(Self { device, dtype, len, buffer, holder, holder_address })
    }

    pub fn bytes(&self) -> usize {
        self.len * self.dtype.bytes()
    }

    pub fn is_held_by(&self, stream: &Arc<Shared>) -> bool {
        self.holder_address.load(Ordering::Acquire) == Arc::as_ptr(stream).addr()
    }

    /// Starts the calls on it that are being held back, and lets only `next` hold any.
    pub fn hand_to(&self, next: Option<&Arc<Shared>>) {
        let mut holder = self.holder.lock();
        let stream = holder.as_ref().and_then(Weak::upgrade);
        let _flushed = stream.as_ref().map(|stream| stream.flush());
        *holder = next.map(Arc::downgrade);
        self.holder_address
            .store(next.map_or(0, |next| Arc::as_ptr(next).addr()), Ordering::Release);
    }

    /// What it holds after all the calls so far.
    pub fn snapshot(&self) -> Result<Buffer> {
        outside_callbacks()?;
        self.hand_to(None);
        Ok(self.buffer.lock().clone().expect("the buffer is back once its run has started"))
    }

    pub fn replace(&self, buffer: Buffer) -> Result<()> {
        outside_callbacks()?;
        self.hand_to(None);
        *self.buffer.lock() = Some(buffer);
        Ok(())
    }
}

/// Locks arrays in the order of their addresses, so that two streams cannot wait for each other.
pub(crate) fn lock_all<'a>(
    slots: &[&'a Arc<Slot>],
) -> SmallVec<[MutexGuard<'a, Option<Buffer>>; 8]> {
    let mut all = SmallVec::with_capacity(slots.len());
    all.extend(slots.iter().map_while(|slot| slot.buffer.try_lock()));
    if all.len() == slots.len() {
        return all;
    }
    drop(all);
    let order = (0..slots.len()).sorted_by_key(|&array| Arc::as_ptr(slots[array]));
    let locked =
        order.map(|array| (array, slots[array].buffer.lock())).sorted_by_key(|(array, _)| *array);
    locked.map(|(_, guard)| guard).collect()
}

pub(crate) fn bytes_of<T>(len: usize) -> Result<usize> {
    len.checked_mul(size_of::<T>())
        .ok_or_else(|| Error::Invalid(format!("{len} elements are too many")))
}

impl<T: Element> Array<T> {
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        Ok(Self::of(device, device.upload_with(bytes_of::<T>(len)?, |memory| memory.fill(0))?))
    }

    pub fn from_slice(device: &Device, elements: &[T]) -> Result<Self> {
        Ok(Self::of(device, device.upload(bytemuck::cast_slice(elements))?))
    }

    /// Zeros in memory that the host reaches too, where the device has
    /// [`Feature::UnifiedMemory`](crate::Feature::UnifiedMemory). See [`map`](Self::map).
    pub fn unified(device: &Device, len: usize) -> Result<Self> {
        Ok(Self::of(device, device.unified_with(bytes_of::<T>(len)?, |_| Ok(()))?))
    }

    /// Waits for the calls that use the array, and lends its elements to the host where they lie.
    /// An array that is not in unified memory moves there first.
    pub fn map<R>(&mut self, access: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        drop(self.slot.snapshot()?);
        let mut guard = self.slot.buffer.lock();
        let buffer = guard.as_mut().expect("the buffer is back once its run has started");
        if buffer.host_bytes_mut()?.is_none() {
            *buffer = self.device().unified_with(buffer.bytes(), |to| buffer.read(0, to))?;
        }
        Ok(access(bytemuck::cast_slice_mut(
            buffer.host_bytes_mut()?.expect("only this array has the memory"),
        )))
    }

    /// The buffer is on `device`, and has whole elements.
    pub(crate) fn of(device: &Device, buffer: Buffer) -> Self {
        let slot = Slot::new(device, T::DTYPE, buffer.bytes() / size_of::<T>(), Some(buffer));
        Self { slot, element: PhantomData }
    }

    pub fn len(&self) -> usize {
        self.slot.len
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn device(&self) -> &Device {
        &self.slot.device
    }

    /// Replaces all the elements. It waits for no earlier call, and those still see the old ones.
    pub fn write(&self, elements: &[T]) -> Result<()> {
        require!(
            elements.len() == self.len(),
            "write: there are {} elements for an array of {}",
            elements.len(),
            self.len()
        );
        self.slot.replace(self.device().upload(bytemuck::cast_slice(elements))?)
    }

    /// Waits for the calls that write the array, and copies the elements from `offset` on to `to`.
    pub fn read(&self, offset: usize, to: &mut [T]) -> Result<()> {
        let fits = offset.checked_add(to.len()).is_some_and(|end| end <= self.len());
        require!(
            fits,
            "read: {} elements at offset {offset} pass the end of an array of {}",
            to.len(),
            self.len()
        );
        self.slot.snapshot()?.read(offset * size_of::<T>(), bytemuck::cast_slice_mut(to))
    }

    /// Waits for the calls that write the array, and copies it to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = vec![T::zeroed(); self.len()];
        self.read(0, &mut elements)?;
        Ok(elements)
    }
}
