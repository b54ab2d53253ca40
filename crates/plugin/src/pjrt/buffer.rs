//! Buffers: typed handles to the runtime's bytes, which the caller may delete or donate.

use std::sync::Arc;

use millstream::{Device, Error, Event, Result};
use millstream_runtime::backend::ALIGNMENT;
use parking_lot::Mutex;

use super::abi::{List, Shared, Versioned, hand_over};
use super::client::Client;
use super::device::LogicalDevice;
use super::event::failed;
use super::interrupts::wait_unless_interrupted;
use super::layouts::Layout;
use super::memory::Memory;
use super::shape::Shape;
use super::streams::DEFAULT_STREAM;
use super::strided;

/// Below this, a copy is cheaper than keeping the caller's memory alive.
const MIN_BORROWED_BYTES: usize = 1 << 16;

pub struct Buffer {
    pub memory: &'static Memory,
    pub shape: Arc<Shape>,
    state: Mutex<State>,
}

struct State {
    contents: Option<millstream::Buffer>,
    /// A handle for each view that the caller has of the memory.
    views: Vec<millstream::Buffer>,
}

impl Buffer {
    pub fn new(
        memory: &'static Memory,
        shape: Arc<Shape>,
        contents: millstream::Buffer,
    ) -> *mut Self {
        let state = Mutex::new(State { contents: Some(contents), views: Vec::new() });
        hand_over(Self { memory, shape, state })
    }

    pub fn contents(&self) -> Result<millstream::Buffer> {
        let contents = self.state.lock().contents.clone();
        contents.ok_or_else(|| Error::Invalid("Buffer has been deleted or donated.".into()))
    }

    pub fn delete(&self) -> Result<()> {
        // Dropping may call back into the framework, so the lock is let go first.
        let contents = self.state.lock().contents.take();
        drop(contents);
        Ok(())
    }

    /// Undoes a donation to a program that could not start.
    pub fn restore(&self, contents: millstream::Buffer) {
        self.state.lock().contents = Some(contents);
    }

    pub fn is_deleted(&self) -> Result<bool> {
        Ok(self.state.lock().contents.is_none())
    }

    /// Callers abort if this fails, so even a deleted buffer has an event.
    pub fn ready_event(&self) -> Result<*mut Event> {
        Ok(hand_over(self.contents().map_or_else(failed, |contents| contents.ready().clone())))
    }

    /// Under `np.asarray`, jaxlib's next step is to wait for the contents, deaf to Ctrl-C.
    pub fn add_ready_view(&self) -> Result<()> {
        wait_unless_interrupted(self.contents()?.ready())?;
        self.add_view()
    }

    pub fn add_view(&self) -> Result<()> {
        let contents = self.contents()?;
        self.state.lock().views.push(contents);
        Ok(())
    }

    pub fn remove_view(&self) -> Result<()> {
        let view = self.state.lock().views.pop();
        view.map(drop).ok_or_else(|| Error::Invalid("the buffer has no external reference".into()))
    }

    pub fn address(&self) -> Result<*mut u8> {
        let contents = self.contents()?;
        // TensorFlow asks where an empty tensor is, on any device.
        let nowhere = (contents.bytes() == 0).then(std::ptr::null_mut);
        let address = contents.host_address().map(|address| address.as_ptr()).or(nowhere);
        let address = address.or(contents.device_address().map(|address| address as _));
        address.ok_or_else(|| Error::Unsupported("pointers to a portable GPU's memory".into()))
    }
}

#[repr(C)]
pub struct Duplicate<'a, Destination: 'static> {
    buffer: &'a Buffer,
    destination: &'static Destination,
    copy: *mut Buffer,
}

pub fn copy_to_device(arguments: &mut Duplicate<LogicalDevice>) -> Result<()> {
    arguments.copy = duplicate(arguments.buffer, arguments.destination.default_memory())?;
    Ok(())
}

pub fn copy_to_memory(arguments: &mut Duplicate<Memory>) -> Result<()> {
    arguments.copy = duplicate(arguments.buffer, arguments.destination)?;
    Ok(())
}

/// Contents never change while a second handle sees them, so a copy can share the memory, unless
/// that is the caller's own. Between GPUs it goes through the host.
fn duplicate(buffer: &Buffer, memory: &'static Memory) -> Result<*mut Buffer> {
    let (device, mut contents) = (memory.place.device()?, buffer.contents()?);
    if let Some(address) = contents.host_address().filter(|_| contents.is_borrowed()) {
        contents.ready().wait()?;
        // SAFETY: the contents are ready, and the handle keeps them alive.
        let bytes = unsafe { std::slice::from_raw_parts(address.as_ptr(), contents.bytes()) };
        contents = device.upload(bytes)?;
    } else if !memory.place.shares_device(buffer.memory.place) {
        contents = memory.keep(device.upload(&contents.to_vec()?)?)?;
    } else if contents.is_borrowed() || memory.is_pinned() != buffer.memory.is_pinned() {
        let is_borrowed = contents.is_borrowed();
        let copy = if memory.is_pinned() { Device::copy_to_pinned } else { Device::copy };
        contents = copy(device, &contents)?;
        if is_borrowed {
            contents.ready().wait()?;
        }
    }
    Ok(Buffer::new(memory, buffer.shape.clone(), contents))
}

#[repr(C)]
pub struct GivenLayout {
    /// The axes from the fastest to the slowest, or else a stride in bytes for each.
    order_or_strides: Versioned<List<i64>>,
    tiles: [usize; 2],
    tile_count: usize,
    kind: i32,
}

impl GivenLayout {
    /// Without one, it is the shape's own.
    ///
    /// # Safety
    /// The layout's list must be valid.
    unsafe fn read(given: Option<&Versioned<Self>>, shape: &Shape) -> Result<Layout> {
        const TILED: i32 = 0;
        let Some(Versioned { fields: given, .. }) = given else {
            return Ok(shape.layout.clone());
        };
        if given.kind != TILED || given.tile_count != 0 {
            return Err(Error::Unsupported("layouts with tiles or strides".into()));
        }
        // SAFETY: the caller's promise.
        let order = unsafe { given.order_or_strides.fields.get() };
        // TensorFlow reshapes a tensor without telling its buffer, so the rank may differ.
        if order.iter().rev().copied().eq(0..order.len() as i64) {
            return Ok(Layout::row_major(shape.dims.len()));
        }
        Layout::from_fastest(order, shape.dims.len())
    }
}

#[repr(C)]
pub struct Upload<'a> {
    client: &'static Client,
    data: *const u8,
    code: i32,
    dims: List<i64>,
    byte_strides: List<i64>,
    semantics: i32,
    device: Option<&'static LogicalDevice>,
    memory: Option<&'static Memory>,
    device_layout: Option<&'a Versioned<GivenLayout>>,
    done_with_data: *mut Event,
    buffer: *mut Buffer,
}

/// Completes an event when the runtime lets go of the caller's memory.
struct Loan(Option<millstream::Promise>);

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(promise) = self.0.take() {
            promise.complete(Ok(()));
        }
    }
}

/// # Safety
/// The arguments must be as `PJRT_Client_BufferFromHostBuffer` requires.
pub unsafe fn upload(arguments: &mut Upload) -> Result<()> {
    const IMMUTABLE_ZERO_COPY: i32 = 2;
    let Upload { client, data, .. } = *arguments;
    let memory =
        arguments.memory.unwrap_or(arguments.device.unwrap_or(client.place()).default_memory());
    let device = memory.place.device()?;
    // SAFETY: the caller's promise.
    let (dims, strides) = unsafe { (arguments.dims.get(), arguments.byte_strides.get()) };
    let mut shape = Shape::new(arguments.code, dims)?;
    let (bytes, width, bits) = (shape.ty.bytes(), shape.ty.dtype.bytes(), shape.ty.dtype.bits());
    // SAFETY: the caller's promise.
    let layout = unsafe { GivenLayout::read(arguments.device_layout, &shape) }?;
    let axes = match strides.len() {
        0 if layout.is_row_major() => vec![(shape.ty.elements(), width as isize)],
        0 => shape.axes(&layout),
        count if count == dims.len() => {
            let axes = layout.arrange(dims).zip(layout.arrange(strides));
            axes.map(|(size, stride)| (size as usize, stride as isize)).collect()
        }
        count => return Err(Error::Invalid(format!("{count} strides for a {}", shape.ty))),
    };
    shape.layout = layout;

    let mut done = Event::default();
    let contents = if strided::is_dense(&axes, width) && !(2..8).contains(&bits) {
        // SAFETY: the data is dense, and so has this many bytes.
        let data = unsafe { List { start: data, length: bytes }.get() };
        if arguments.semantics == IMMUTABLE_ZERO_COPY && bytes >= MIN_BORROWED_BYTES {
            let promise;
            (done, promise) = Event::pending();
            // SAFETY: under these semantics the data stays as it is until `done` completes.
            unsafe { device.borrow(data, Loan(Some(promise))) }?
        } else {
            device.upload(data)?
        }
    } else {
        device.upload_with(bytes, |to| {
            // SAFETY: the strides are the caller's own description of its data.
            unsafe { strided::gather(data, &axes, width, to) };
            if (2..8).contains(&bits) {
                to.iter_mut().for_each(|byte| *byte &= !(!0 << bits));
            }
        })?
    };
    arguments.buffer = Buffer::new(memory, Arc::new(shape), memory.keep(contents)?);
    arguments.done_with_data = hand_over(done);
    Ok(())
}

#[repr(C)]
pub struct View<'a> {
    client: &'static Client,
    data: *const u8,
    dims: List<i64>,
    code: i32,
    layout: Option<&'a Versioned<GivenLayout>>,
    device: Option<&'static LogicalDevice>,
    release: Option<Release>,
    context: usize,
    stream: usize,
    buffer: *mut Buffer,
    memory: Option<&'static Memory>,
}

type Release = unsafe extern "C" fn(usize, usize);

/// Gives viewed memory back to the caller: the function, the address and its context.
struct Viewed(Option<Release>, usize, usize);

impl Drop for Viewed {
    fn drop(&mut self) {
        // SAFETY: the caller gave this function for this memory, which is not used again.
        self.0.inspect(|release| unsafe { release(self.1, self.2) });
    }
}

/// Where this is refused as invalid, the caller makes a copy instead, if it may.
///
/// # Safety
/// The arguments must be as `PJRT_Client_CreateViewOfDeviceBuffer` requires.
pub unsafe fn view(arguments: &mut View) -> Result<()> {
    let View { client, data, device, memory, release, context, stream, .. } = *arguments;
    let memory = memory.unwrap_or(device.unwrap_or(client.place()).default_memory());
    // SAFETY: the caller's promise.
    let mut shape = Shape::new(arguments.code, unsafe { arguments.dims.get() })?;
    // SAFETY: the caller's promise.
    let layout = unsafe { GivenLayout::read(arguments.layout, &shape) }?;
    let (device, bytes) = (memory.place.device()?, shape.ty.bytes());
    let owner = || Viewed(release, data.addr(), context);
    let is_aligned = data.addr().is_multiple_of(ALIGNMENT);
    let is_in_rows = strided::is_dense(&shape.axes(&layout), shape.ty.dtype.bytes());
    let contents = if memory.place.passes_for_cuda() && (is_aligned || !memory.is_pinned()) {
        shape.layout = layout;
        // SAFETY: the data is dense, and stays until it is released.
        unsafe { device.borrow_foreign(data as u64, bytes, stream.max(DEFAULT_STREAM), owner()) }?
    } else if memory.place.uses_host_memory() && is_aligned && is_in_rows {
        // SAFETY: as above.
        unsafe { device.borrow(List { start: data, length: bytes }.get(), owner()) }?
    } else {
        return Err(Error::Invalid(format!(
            "the data is not aligned to {ALIGNMENT} bytes, in rows, in the device's memory."
        )));
    };
    arguments.buffer = Buffer::new(memory, Arc::new(shape), contents);
    Ok(())
}

#[repr(C)]
pub struct Download<'a> {
    buffer: &'a Buffer,
    layout: Option<&'a Versioned<GivenLayout>>,
    to: *mut u8,
    room: usize,
    done: *mut Event,
}

/// Never waits: the caller may hold a lock that a host callback of the running program needs.
///
/// # Safety
/// The arguments must be as `PJRT_Buffer_ToHostBuffer` requires.
pub unsafe fn download(arguments: &mut Download) -> Result<()> {
    let shape = &arguments.buffer.shape;
    let (bytes, width) = (shape.ty.bytes(), shape.ty.dtype.bytes());
    if arguments.to.is_null() || bytes == 0 {
        arguments.room = bytes;
        // A caller who only asks for the size frees no event.
        arguments.done =
            if bytes == 0 { arguments.buffer.ready_event()? } else { std::ptr::null_mut() };
        return Ok(());
    }
    if arguments.room < bytes {
        return Err(Error::Invalid(format!("{} bytes cannot hold a {}", arguments.room, shape.ty)));
    }
    // SAFETY: the caller's promise.
    let axes = shape.axes(&unsafe { GivenLayout::read(arguments.layout, shape) }?);
    let (contents, to) = (arguments.buffer.contents()?, Shared(arguments.to));
    let (done, promise) = Event::pending();
    contents.ready().clone().on_ready(move |_| {
        // SAFETY: the caller leaves this memory alone until `done` completes.
        let to = unsafe { std::slice::from_raw_parts_mut(to.get(), bytes) };
        promise.complete(Error::catch(|| {
            if strided::is_dense(&axes, width) {
                return contents.read(0, to);
            }
            let stored = contents.to_vec()?;
            // SAFETY: the axes are the buffer's own, in another order.
            unsafe { strided::gather(stored.as_ptr(), &axes, width, to) };
            Ok(())
        }));
    });
    arguments.done = hand_over(done);
    Ok(())
}
