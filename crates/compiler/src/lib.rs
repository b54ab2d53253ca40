//! Turns a graph into kernels and the commands that run them. `pipeline.rs` lists the stages.
//!
//! A module uses only those in the groups above its own.

#![forbid(unsafe_code)]

pub mod arrays;
mod nest;
pub mod plan;
pub mod target;

pub mod passes;
mod step;

pub mod composites;
mod dag;

mod fuse;
mod memory;
mod schedule;

mod options;

mod commands;

mod assemble;

mod pipeline;

mod prepare;
mod trials;

pub use options::{Chooser, Observer, Options, Timer, Tuner};
pub use pipeline::compile;
pub use plan::Plan;
pub use prepare::{PreparedPlans, compile_prepared};
pub use schedule::{Candidate, Schedule, Tunable};
pub use target::Target;
