//! Why something could not be compiled or run.

use std::panic::{AssertUnwindSafe, catch_unwind};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The caller's program, arguments or settings are wrong.
    #[error("{0}")]
    Invalid(String),
    #[error("millstream does not support {0}")]
    Unsupported(String),
    /// A device or a library is missing.
    #[error("{0}")]
    Unavailable(String),
    #[error(
        "out of memory on {device}: {requested} bytes were asked for, with {in_use} of {limit} in use"
    )]
    OutOfMemory { device: String, requested: usize, in_use: usize, limit: usize },
    /// A driver, a library or the operating system refused.
    #[error("{0}")]
    Device(String),
    #[error("a host callback failed: {0}")]
    Callback(String),
    /// Another device, or the way to it.
    #[error("a collective failed: {0}")]
    Peer(String),
    #[error("internal error in millstream: {0}")]
    Internal(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Runs `work`, and turns a panic in it into an error.
    pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
            Err(Self::Internal(text.unwrap_or("a panic").into()))
        })
    }
}

impl From<millstream_graph::Error> for Error {
    fn from(error: millstream_graph::Error) -> Self {
        match error {
            millstream_graph::Error::Unsupported(what) => Self::Unsupported(what),
            other => Self::Invalid(other.to_string()),
        }
    }
}
