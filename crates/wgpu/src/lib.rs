//! The back end for any GPU that has Vulkan, Metal or Direct3D 12.

mod adapter;
mod device;
mod pipelines;
mod program;
mod queue;
mod wgsl;

pub use adapter::{Capabilities, list, open, open_hardware, open_with};
pub use device::listings;
pub use wgsl::Dialect;
