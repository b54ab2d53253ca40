//! PJRT, the C interface through which JAX and TensorFlow drive a device.
//!
//! Structs here mirror those of XLA's `pjrt_c_api.h`, version 0.115, without the two fields that
//! they all begin with and without trailing fields that are not used.

mod abi;
mod buffer;
mod client;
mod event;
mod executable;
mod execute;
mod host;
mod layouts;
mod shape;
mod status;
mod strided;
mod table;

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub use {buffer::Buffer, client::Client, shape::Shape};

#[unsafe(export_name = "GetPjrtApi")]
pub extern "C" fn api() -> *const table::Api {
    &table::API
}
