//! GDeflate in DirectStorage's tile streams: compression on the host, and decompression on any
//! device. A [`Decompressor`] decodes many streams in one call, and [`file`] works on whole files.

mod batch;
mod codec;
mod container;
pub mod file;
mod gpu;
mod host;

pub use batch::{Batch, Capacity, Decompressor, Request, control};
pub use codec::MAX_LEVEL;
pub use container::{Fault, TILE_BYTES, decompressed_bytes};
pub use host::decode as decode_on_host;
