//! The scheduler for CPUs of every vector width.

mod contraction;
mod loops;
mod sharded;

pub use self::sharded::ShardedLoop;
use super::{Context, Job};
use crate::nest::Nest;
use crate::target::Cpu;

pub fn schedule(nest: &Nest, cpu: &Cpu, context: &mut Context) -> Vec<Job> {
    contraction::schedule(nest, cpu, context).unwrap_or_else(|| loops::schedule(nest, cpu, context))
}

/// An estimate of a nest's time on one core.
fn cycles(nest: &Nest, cpu: &Cpu, context: &Context) -> f64 {
    contraction::cycles(nest, cpu, context).unwrap_or_else(|| loops::cycles(nest, cpu))
}
