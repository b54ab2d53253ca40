//! Turns nests into kernels: one scheduler for CPUs, and one for all GPUs.

mod cascade;
mod choice;
pub mod cpu;
mod destinations;
mod evaluate;
pub mod gpu;
pub mod loops;
mod point;
mod signature;
mod split_k;

pub use choice::{Candidate, Schedule, Tunable, candidates, emit};
pub use evaluate::{
    Evaluator, LanePattern, MOST_INTERLEAVED, interleaved_with, multiply_add, shuffled_strides,
};
pub use point::{Lanes, Point};
pub use signature::Signature;

use itertools::Itertools;
use millstream_graph::{DType, Monoid};
use millstream_kernel::Kernel;
use rustc_hash::FxHashSet;

use crate::nest::BufferId;

/// The bits of the update that leaves any element of a scatter as it is.
fn idle_update(monoid: Monoid, dtype: DType) -> u64 {
    match monoid {
        // Adding +0 would change a -0.
        Monoid::Add if dtype.is_float() => 1 << (dtype.bits() - 1),
        _ => monoid.identity(dtype).bits(0) as u64,
    }
}

fn div_ceil(total: i64, by: i64) -> i64 {
    (total + by - 1) / by
}

/// One launch. A schedule is emitted as a list of them, which run in order.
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
    /// Whether what stays the same around the nests is, all together, too large to stay in a cache.
    pub invariants_are_large: bool,
    /// For each of the nests' buffers, whether it stays the same while a loop around them runs.
    /// A job that reads only those, and is the only writer of temporaries and of nothing else,
    /// runs once, before the loop.
    invariant: Vec<bool>,
    temporaries: Vec<usize>,
}

impl Context {
    /// For nests whose buffers are numbered from zero, one for each of `invariant`.
    pub fn new(invariant: Vec<bool>, generic: bool) -> Self {
        Self { generic, invariant, ..Self::default() }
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

    /// Which jobs only fill temporaries, from what stays the same in a loop.
    pub fn invariant_jobs(&self, jobs: &[Job]) -> Vec<bool> {
        let used = |job: &Job, written: bool| -> Vec<BufferId> {
            let pairs = job.buffers.iter().zip(&job.kernel.buffers);
            pairs.filter(|(_, buffer)| buffer.written == written).map(|(&id, _)| id).collect()
        };
        let writers = jobs.iter().flat_map(|job| used(job, true)).counts();
        let mut fixed: FxHashSet<BufferId> = FxHashSet::default();
        let invariant = jobs.iter().map(|job| {
            let (reads, writes) = (used(job, false), used(job, true));
            let is_invariant = !reads.is_empty()
                && reads.iter().all(|id| self.is_invariant(*id) || fixed.contains(id))
                && writes.iter().all(|id| self.is_temporary(*id) && writers[id] == 1);
            fixed.extend(writes.into_iter().filter(|_| is_invariant));
            is_invariant
        });
        invariant.collect()
    }

    /// The sizes of the temporaries, in the order of their numbers.
    pub fn temporaries(&self) -> &[usize] {
        &self.temporaries
    }
}
