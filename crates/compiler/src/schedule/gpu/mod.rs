//! The scheduler for all GPUs.

pub mod contraction;

use super::{Context, Job};
use crate::nest::Nest;
use crate::target::Gpu;

/// Whether a nest is small enough to share its launch with others.
pub fn is_batchable(_nest: &Nest, _gpu: &Gpu) -> bool {
    false
}

/// Schedules one nest, or several batchable ones that are independent of each other and together
/// have no more than `max_buffers` buffers.
pub fn schedule(_nests: &[Nest], _gpu: &Gpu, _context: &mut Context) -> Vec<Job> {
    todo!()
}
