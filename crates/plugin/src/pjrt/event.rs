//! The functions on events.

use std::ffi::c_void;

use millstream::{Error, Event, Result};

use super::abi::Shared;
use super::status::Status;

#[repr(C)]
pub struct OnReady<'a> {
    event: &'a Event,
    callback: unsafe extern "C" fn(*mut Status, *mut c_void),
    context: *mut c_void,
}

pub fn on_ready(arguments: &mut OnReady) -> Result<()> {
    let (callback, context) = (arguments.callback, Shared(arguments.context));
    // SAFETY: the callback may be called once, on any thread, and takes over the status.
    let report = move |outcome| unsafe { callback(Status::of(outcome), context.get()) };
    arguments.event.on_ready(report);
    Ok(())
}

pub fn failed(error: Error) -> Event {
    let (event, promise) = Event::pending();
    promise.complete(Err(error));
    event
}
