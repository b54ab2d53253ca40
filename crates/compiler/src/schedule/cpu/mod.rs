//! The scheduler for CPUs of every vector width.

mod contraction;
mod loops;

use super::{Context, Job};
use crate::nest::Nest;
use crate::target::Cpu;

pub fn schedule(nest: &Nest, cpu: &Cpu, context: &mut Context) -> Vec<Job> {
    contraction::schedule(nest, cpu, context).unwrap_or_else(|| loops::schedule(nest, cpu, context))
}
