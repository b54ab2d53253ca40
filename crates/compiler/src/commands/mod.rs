//! Turns a graph into commands: fuses each region, orders its steps, and schedules its nests.

mod arrange;
mod awaits;
mod control;
mod launches;
mod on_chip;
mod parts;
mod reasons;
mod routines;
mod summary;
mod trip;

use std::sync::Arc;

use itertools::Itertools;
use millstream_graph::{Graph, Result};

use self::arrange::{Arranged, Task};
pub use self::awaits::await_exchanges;
pub use self::launches::Kernels;
use self::launches::Surroundings;
pub use self::routines::with_routines;
use crate::memory::Homes;
use crate::nest::BufferId;
use crate::plan::{Command, LibraryCall, Notes, Summary};
use crate::schedule::gpu::Routine;
use crate::step::{Buffers, Step, Tensors, Work};
use crate::target::Machine;
use crate::{Options, Target};

pub type Commands = Vec<Command<BufferId>>;

pub struct Compiler<'a> {
    pub target: &'a Target,
    pub options: &'a Options<'a>,
    pub buffers: Buffers,
    pub kernels: Kernels,
}

/// A region's parameters, and what it may do with them.
#[derive(Default)]
pub struct Parameters<'a> {
    pub buffers: &'a [BufferId],
    /// Those that it may overwrite, each with the output that should end up there.
    pub given_up: &'a [(usize, Option<usize>)],
    /// In a loop's body, those that stay the same in every iteration.
    pub invariant: Option<&'a [BufferId]>,
}

#[derive(Default)]
pub struct Compiled {
    /// In a loop's body, what needs to run only once, before the loop.
    pub before: Commands,
    pub commands: Commands,
    pub outputs: Vec<BufferId>,
}

impl Compiler<'_> {
    pub fn region(&mut self, graph: &Graph, parameters: &Parameters) -> Result<Compiled> {
        let arranged = self.arrange(graph, parameters)?;
        self.compile(arranged, graph, parameters)
    }

    fn compile(
        &mut self,
        region: Arranged,
        graph: &Graph,
        parameters: &Parameters,
    ) -> Result<Compiled> {
        let Arranged { tasks, homes, outputs } = region;
        let (invariant, nodes) = (parameters.invariant, graph.nodes().len());
        let surroundings = Surroundings { homes: &homes, invariant, nodes };
        let mut compiled = Compiled { outputs, ..Compiled::default() };
        for task in tasks {
            match task {
                Task::Copy { from, to } => compiled.commands.push(Command::Copy { from, to }),
                Task::Batch(batch, notes) if batch[0].generated().is_some() => {
                    self.launch(&batch, &surroundings, notes, &mut compiled)?
                }
                Task::Batch(batch, notes) => {
                    self.opaque(&batch[0], &homes, notes, &mut compiled.commands)?
                }
            }
        }
        Ok(compiled)
    }

    fn opaque(
        &mut self,
        step: &Step,
        homes: &Homes,
        notes: Notes,
        commands: &mut Commands,
    ) -> Result<()> {
        let ids = |ids: &[BufferId]| ids.iter().map(|&id| homes.of(id)).collect_vec();
        let tensors = |tensors: &Tensors| {
            tensors.iter().map(|(id, ty)| (homes.of(*id), ty.clone())).collect()
        };
        match &step.work {
            Work::Nest(_) | Work::Compound(_) => unreachable!("a nest is launched"),
            Work::Library { op, inputs, outputs, scratch_bytes } => {
                let summary = Summary { notes, ..summary::of_call(op, inputs, outputs, step) };
                let types = inputs.iter().map(|(_, ty)| ty).collect_vec();
                if let Machine::Gpu(gpu) = &self.target.machine
                    && let Some(routine) = Routine::of(op, &types, gpu)
                    && !self.target.libraries.as_ref().is_some_and(|it| it.is_preferred(op, &types))
                {
                    let buffers = inputs.iter().chain(outputs).map(|(id, _)| homes.of(*id));
                    return self.launch_routine(
                        routine,
                        gpu,
                        buffers.collect(),
                        &summary,
                        commands,
                    );
                }
                commands.push(Command::Library(LibraryCall {
                    op: op.clone(),
                    summary: Arc::new(summary),
                    inputs: tensors(inputs),
                    outputs: tensors(outputs),
                    scratch: (*scratch_bytes > 0).then(|| self.buffers.add(*scratch_bytes)),
                }))
            }
            Work::Host { channel, inputs, outputs } => {
                commands.push(Command::Host {
                    channel: *channel,
                    inputs: tensors(inputs),
                    outputs: tensors(outputs),
                });
            }
            Work::Exchange(transfer) => {
                commands.push(Command::Exchange(transfer.map(&mut |&id| homes.of(id))));
            }
            Work::Loop { condition, body, count, state, invariants } => {
                self.emit_loop([condition, body], *count, &ids(state), &ids(invariants), commands)?;
            }
            Work::Case { index, branches, inputs, outputs } => {
                let (inputs, outputs) = (ids(inputs), ids(outputs));
                let branches = branches.iter().map(|branch| self.branch(branch, &inputs, &outputs));
                commands.push(Command::Case {
                    index: homes.of(*index),
                    branches: branches.try_collect()?,
                });
            }
        }
        Ok(())
    }

    pub fn copy(&self, from: BufferId, to: BufferId, commands: &mut Commands) {
        if from != to && self.buffers.bytes(from) > 0 {
            commands.push(Command::Copy { from, to });
        }
    }
}
