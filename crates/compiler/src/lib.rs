//! Turns a graph into kernels and the commands that run them.

mod assemble;
mod commands;
pub mod composites;
mod dag;
mod fuse;
mod memory;
pub mod nest;
pub mod passes;
mod pipeline;
pub mod plan;
mod prepare;
pub mod schedule;
mod step;
pub mod target;

pub use pipeline::{Observer, Options, compile};
pub use plan::Plan;
pub use prepare::{PreparedPlans, compile_prepared};
pub use target::Target;
