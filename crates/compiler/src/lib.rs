//! Turns a graph into kernels and the commands that run them.

pub mod nest;
pub mod passes;
mod pipeline;
pub mod plan;
pub mod schedule;
pub mod target;

pub use pipeline::{Observer, Options, compile};
pub use plan::Plan;
pub use target::Target;
