//! Serves a program's host calls with the caller's send and receive callbacks.

use std::any::Any;
use std::ffi::c_void;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, mpsc};

use millstream::{Device, Error, Event, HostCall, HostCallback, Result};
use millstream_import::SEED_CHANNEL;
use parking_lot::Mutex;

use super::abi::{List, Shared, free, hand_over};
use super::event::failed;
use super::status::{CreateStatus, Status};
use super::thread_state::keep_python_state;

/// Bytes that their receiver frees.
#[repr(C)]
pub struct Chunk {
    data: List<u8>,
    free: Option<unsafe extern "C" fn(*const u8, *mut c_void)>,
    owner: *mut c_void,
}

type Send =
    unsafe extern "C" fn(&mut Chunk, &CreateStatus, usize, bool, *mut c_void) -> *mut Status;
type Receive = unsafe extern "C" fn(*mut Receiver, *mut c_void);

#[repr(C)]
struct Channel<Callback> {
    id: i64,
    context: Shared<c_void>,
    callback: Callback,
}

/// Each pointer is to a list for each device.
#[repr(C)]
pub struct Callbacks {
    sends: *const *const Channel<Send>,
    receives: *const *const Channel<Receive>,
    send_count: usize,
    receive_count: usize,
}

impl Callbacks {
    pub fn is_empty(&self) -> bool {
        self.send_count + self.receive_count == 0
    }

    /// # Safety
    /// The lists must be valid now, and the callbacks in them for as long as the result is called.
    pub unsafe fn serve(&self, position: usize, device: Device) -> HostCallback {
        // SAFETY: the caller's promise.
        let (sends, receives) = unsafe {
            (
                copied(self.sends, position, self.send_count),
                copied(self.receives, position, self.receive_count),
            )
        };
        Arc::new(move |call: HostCall| {
            for (_, bytes) in call.inputs {
                find(&sends, call.channel)?.send(bytes, &device)?;
            }
            for (_, room) in call.outputs {
                match call.channel {
                    SEED_CHANNEL => fill_randomly(room),
                    channel => find(&receives, channel)?.receive(room)?,
                }
            }
            Ok(())
        })
    }
}

/// # Safety
/// Unless `length` is zero, `lists` must have a list of that many channels for the device.
unsafe fn copied<C>(
    lists: *const *const Channel<C>,
    device: usize,
    length: usize,
) -> Vec<Channel<C>> {
    // SAFETY: the caller's promise. A channel is plain data.
    (0..length).map(|index| unsafe { (*lists.add(device)).add(index).read() }).collect()
}

fn find<C>(channels: &[Channel<C>], id: i64) -> Result<&Channel<C>> {
    let channel = channels.iter().find(|channel| channel.id == id);
    channel.ok_or_else(|| Error::Callback(format!("nothing listens on channel {id}")))
}

/// Serves a program whose only host calls are for seeds.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub fn seeds() -> HostCallback {
    Arc::new(|call: HostCall| {
        call.outputs.into_iter().for_each(|(_, room)| fill_randomly(room));
        Ok(())
    })
}

fn fill_randomly(room: &mut [u8]) {
    for word in room.chunks_mut(8) {
        word.copy_from_slice(&RandomState::new().hash_one(()).to_le_bytes()[..word.len()]);
    }
}

impl Channel<Send> {
    fn send(&self, bytes: &[u8], device: &Device) -> Result<()> {
        unsafe extern "C" fn free_copy(_: *const u8, owner: *mut c_void) {
            // SAFETY: `owner` is the box that is handed over below.
            unsafe { free(owner.cast::<Box<dyn Any>>()) }
        }
        keep_python_state();
        // The callback may keep its chunk, and the program goes on to reuse its memory.
        let (start, copy): (*const u8, Box<dyn Any>) = if device.uses_host_memory() {
            // The pool's pages are mapped already.
            let copy = device.upload(bytes)?;
            (copy.host_address().expect("it is in the host's memory").as_ptr(), Box::new(copy))
        } else {
            let copy = bytes.to_vec();
            (copy.as_ptr(), Box::new(copy))
        };
        let data = List { start, length: bytes.len() };
        let mut chunk = Chunk { data, free: Some(free_copy), owner: hand_over(copy).cast() };
        let context = self.context.get();
        // SAFETY: the callback is alive, and returns null or a status that `CREATE` made.
        unsafe {
            Status::take((self.callback)(&mut chunk, &Status::CREATE, bytes.len(), true, context))
        }
        .map_err(Error::Callback)
    }
}

impl Channel<Receive> {
    fn receive(&self, room: &mut [u8]) -> Result<()> {
        keep_python_state();
        let (filled, is_full) = mpsc::channel();
        let (total, start) = (room.len(), Shared(room.as_mut_ptr()));
        let receiver = hand_over(Receiver { start, total, received: Mutex::new(0), filled });
        // SAFETY: the callback is alive, and takes over the receiver.
        unsafe { (self.callback)(receiver, self.context.get()) };
        if total > 0 {
            is_full.recv().map_err(|_| Error::Callback("it gave too few bytes".into()))?;
        }
        Ok(())
    }
}

/// What PJRT calls a copy-to-device stream. Any thread may add to it, even after the callback.
pub struct Receiver {
    /// The run waits, and leaves this memory alone, until it is full or the receiver is gone.
    start: Shared<u8>,
    pub total: usize,
    pub received: Mutex<usize>,
    filled: mpsc::Sender<()>,
}

#[repr(C)]
pub struct AddChunk<'a> {
    receiver: &'a Receiver,
    chunk: &'a Chunk,
    done: *mut Event,
}

/// # Safety
/// The chunk must be valid, and is not used again.
pub unsafe fn add_chunk(arguments: &mut AddChunk) -> Result<()> {
    let AddChunk { receiver, chunk, .. } = *arguments;
    let (bytes, mut received) = (chunk.data.length, receiver.received.lock());
    let fits = bytes <= receiver.total - *received;
    // SAFETY: the caller's promise. There is room only for as long as the run waits.
    unsafe {
        if fits && bytes > 0 {
            receiver.start.get().add(*received).copy_from_nonoverlapping(chunk.data.start, bytes);
            *received += bytes;
        }
        chunk.free.inspect(|free| free(chunk.data.start, chunk.owner));
    }
    if *received == receiver.total {
        // The run stops listening once it has all the bytes, which an empty chunk may follow.
        let _ = receiver.filled.send(());
    }
    let excess = || failed(Error::Invalid(format!("over {} bytes were received", receiver.total)));
    arguments.done = hand_over(if fits { Event::default() } else { excess() });
    Ok(())
}
