//! Schedules a shard's nests, and finds memory for them in the loop's one kernel.

use millstream_kernel::{Builder, Memory, Scalar};
use rustc_hash::FxHashMap;

use super::ShardedLoop;
use crate::nest::{BufferId, Nest};
use crate::schedule::{Job, Signature, cpu, gpu};
use crate::target::Machine;

/// Ids with this bit name a task's own memory.
const PRIVATE: u32 = 1 << 31;
/// Holds the task's number.
pub const SHARD: BufferId = BufferId(u32::MAX);

pub fn private(id: BufferId) -> BufferId {
    BufferId(id.0 | PRIVATE)
}

pub fn public(id: BufferId) -> BufferId {
    BufferId(id.0 & !PRIVATE)
}

/// A launch, as a part of the loop's kernel.
pub struct Piece {
    job: Job,
    buffers: Vec<Memory>,
    locals: Vec<Memory>,
    pub is_invariant: bool,
}

impl Piece {
    pub fn emit(&self, b: &mut Builder, index: Scalar) {
        let Job { kernel, arguments, groups, .. } = &self.job;
        b.inline_launch(kernel, (index, *groups), &self.buffers, &self.locals, arguments);
    }
}

pub struct Memories<'a> {
    of: &'a ShardedLoop,
    signature: &'a Signature,
    locals: Vec<(BufferId, Memory)>,
}

impl<'a> Memories<'a> {
    pub fn new(of: &'a ShardedLoop, signature: &'a Signature) -> Self {
        Self { of, signature, locals: Vec::new() }
    }

    /// `None` if private memory would be needed as two types.
    pub fn of_buffer(&mut self, b: &mut Builder, id: BufferId, scalar: Scalar) -> Option<Memory> {
        if id == public(id) {
            let is_written = self.of.sharding.owners.contains_key(&id);
            return Some(self.signature.memory(b, id, scalar, is_written));
        }
        let known = self.locals.iter().find(|(own, _)| *own == id).map(|(_, memory)| *memory);
        let memory = known.unwrap_or_else(|| {
            let bytes = if id == SHARD { 4 } else { self.of.private_bytes(public(id)) };
            self.locals.push((id, b.local(scalar, bytes / scalar.bytes())));
            self.locals[self.locals.len() - 1].1
        });
        (b.element_of(memory) == scalar).then_some(memory)
    }

    pub fn pieces(&mut self, b: &mut Builder, nest: &Nest) -> Option<Vec<Piece>> {
        let (nest, ids, mut context) = self.of.numbered(nest);
        let jobs = match &self.of.machine {
            Machine::Cpu(cpu) => cpu::schedule(&nest, cpu, &mut context),
            Machine::Gpu(gpu) => gpu::schedule(&nest, gpu, &mut context),
        };
        jobs.iter().all(|job| job.kernel.can_be_inlined(b.threads())).then_some(())?;
        let (invariant, mut temporaries) = (context.invariant_jobs(&jobs), FxHashMap::default());
        let pieces = jobs.into_iter().zip(invariant).map(|(job, is_invariant)| {
            let buffers = job.buffers.iter().zip(&job.kernel.buffers).map(|(id, buffer)| {
                let Some(position) = id.index().checked_sub(ids.len()) else {
                    return self.of_buffer(b, ids[id.index()], buffer.scalar);
                };
                let elements = context.temporaries()[position] / buffer.scalar.bytes();
                let memory = *temporaries
                    .entry(position)
                    .or_insert_with(|| b.local(buffer.scalar, elements));
                (b.element_of(memory) == buffer.scalar).then_some(memory)
            });
            let buffers = buffers.collect::<Option<_>>()?;
            let locals =
                job.kernel.locals.iter().map(|it| b.local(it.scalar, it.elements)).collect();
            Some(Piece { job, buffers, locals, is_invariant })
        });
        pieces.collect()
    }
}
