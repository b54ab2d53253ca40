//! The scheduler for CPUs of every vector width.

use super::{Context, Job};
use crate::nest::Nest;
use crate::target::Cpu;

pub fn schedule(_nest: &Nest, _cpu: &Cpu, _context: &mut Context) -> Vec<Job> {
    todo!()
}
