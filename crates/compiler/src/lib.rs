//! Turns a graph into kernels and the commands that run them.

pub mod passes;
pub mod plan;
pub mod target;

pub use plan::Plan;
pub use target::Target;
