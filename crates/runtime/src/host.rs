//! Calls from a running program to its caller.

use std::cell::Cell;
use std::sync::Arc;

use millstream_graph::TensorType;

use crate::{Error, Result};

/// The tensors that a program sends on a channel, and room for those that it receives.
pub struct HostCall<'a> {
    pub channel: i64,
    pub inputs: Vec<(&'a TensorType, &'a [u8])>,
    pub outputs: Vec<(&'a TensorType, &'a mut [u8])>,
}

/// Serves every channel of one run, on the stream's thread. An error ends the run.
pub type HostCallback = Arc<dyn Fn(HostCall<'_>) -> Result<()> + Send + Sync>;

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Whether a stream is waiting for this thread, which therefore must not wait for that stream.
pub fn in_callback() -> bool {
    IN_CALLBACK.get()
}

pub(crate) fn as_callback(callback: impl FnOnce() -> Result<()>) -> Result<()> {
    let before = IN_CALLBACK.replace(true);
    let result = Error::catch(callback);
    IN_CALLBACK.set(before);
    result
}
