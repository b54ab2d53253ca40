//! PJRT's stream extension, which orders a card's arrays with the work of other libraries.

use millstream::{Error, Result};

use super::abi::Entry;
use super::buffer::Buffer;
use super::device::LogicalDevice;
use super::layouts;
use super::status::Status;

/// CUDA's legacy default stream, as both the driver and DLPack number it.
pub const DEFAULT_STREAM: usize = 1;

/// These arguments, alone in PJRT, have no list of extensions.
#[repr(C)]
struct Find {
    size: usize,
    device: &'static LogicalDevice,
    stream: usize,
}

#[repr(C)]
struct Wait<'a> {
    size: usize,
    stream: usize,
    buffer: &'a Buffer,
}

/// The stream that a library should have wait for an array, before it hands that over.
fn find(arguments: &mut Find) -> Result<()> {
    arguments.device.card().ok_or_else(|| Error::Unsupported("streams, but on CUDA".into()))?;
    arguments.stream = DEFAULT_STREAM;
    Ok(())
}

fn wait(arguments: &mut Wait) -> Result<()> {
    arguments.buffer.contents()?.ready().wait()
}

macro_rules! bare_entry {
    ($function:ident) => {{
        unsafe extern "C" fn entry(arguments: *mut std::ffi::c_void) -> *mut Status {
            // SAFETY: the caller passes the struct that the header has for this function.
            Status::of(Error::catch(|| $function(unsafe { &mut *arguments.cast() })))
        }
        entry
    }};
}

#[repr(C)]
pub struct Extension {
    size: usize,
    kind: i32,
    next: &'static layouts::Extension,
    entries: [Entry; 2],
}

pub static EXTENSION: Extension = Extension {
    size: size_of::<Extension>(),
    kind: 3,
    next: &layouts::EXTENSION,
    entries: [bare_entry!(find), bare_entry!(wait)],
};
