//! PJRT, the C interface through which JAX and TensorFlow drive a device.
//!
//! Structs here mirror those of XLA's `pjrt_c_api.h`, version 0.115, without the two fields that
//! they all begin with and without trailing fields that are not used.

mod abi;
mod assignment;
mod buffer;
mod client;
mod device;
mod event;
mod executable;
mod execute;
mod ffi;
mod host;
mod interrupts;
mod layouts;
mod memory;
mod named;
mod profiler;
mod shape;
mod shardings;
mod status;
mod store;
mod streams;
mod strided;
mod table;
mod thread_state;

pub use client::leave_job;
pub use executable::read_to_explain;
pub use ffi::find_kernels_with;
pub use interrupts::watch_for_interrupts;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub use {buffer::Buffer, client::Client, host::seeds, shape::Shape};

#[unsafe(export_name = "GetPjrtApi")]
pub extern "C" fn api() -> *const table::Api {
    &table::API
}
