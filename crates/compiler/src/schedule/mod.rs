//! Turns nests into kernels: one scheduler for CPUs, and one for all GPUs.

pub mod cpu;
mod evaluate;
pub mod gpu;
mod point;
mod resident;
mod signature;

pub use evaluate::{Evaluator, multiply_add};
pub use point::{Lanes, Point};
pub use resident::ResidentLoop;
pub use signature::Signature;

use millstream_kernel::Kernel;

use crate::nest::BufferId;

/// One launch. A schedule is a list of them, which run in order.
#[derive(Clone, Debug)]
pub struct Job {
    pub kernel: Kernel,
    pub buffers: Vec<BufferId>,
    pub arguments: Vec<i64>,
    pub groups: u64,
}

/// What a scheduler may know and ask for, beyond its nests and its machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Context {
    /// Asks for code that does not depend on sizes, so that other shapes find it in the cache.
    /// Such a schedule takes every size from `Signature::size`.
    pub generic: bool,
    /// For each of the nests' buffers, whether it stays the same while a loop around them runs.
    /// A job that reads only those, and is the only writer of temporaries and of nothing else,
    /// runs once, before the loop.
    invariant: Vec<bool>,
    temporaries: Vec<usize>,
}

impl Context {
    /// For nests whose buffers are numbered from zero, one for each of `invariant`.
    pub fn new(invariant: Vec<bool>, generic: bool) -> Self {
        Self { generic, invariant, temporaries: Vec::new() }
    }

    pub fn is_invariant(&self, buffer: BufferId) -> bool {
        self.invariant.get(buffer.index()) == Some(&true)
    }

    pub fn is_temporary(&self, buffer: BufferId) -> bool {
        buffer.index() >= self.invariant.len()
    }

    /// Uninitialised memory that lasts for this schedule's jobs.
    pub fn temporary(&mut self, bytes: usize) -> BufferId {
        self.temporaries.push(bytes);
        BufferId((self.invariant.len() + self.temporaries.len() - 1) as u32)
    }

    /// The sizes of the temporaries, in the order of their numbers.
    pub fn temporaries(&self) -> &[usize] {
        &self.temporaries
    }
}
