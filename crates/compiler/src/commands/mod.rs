//! Turns a graph into commands: fuses each region, orders its steps, and schedules its nests.

mod awaits;
mod control;
mod launches;
mod on_chip;
mod parts;
mod reasons;
mod summary;

use std::sync::Arc;

use itertools::Itertools;
use millstream_graph::{Graph, Result};

pub use self::awaits::await_exchanges;
pub use self::launches::Kernels;
use self::launches::Surroundings;
use self::reasons::Reasons;
use crate::fuse::{Compounds, Fused, fuse};
use crate::memory::{Homes, order};
use crate::nest::{Blocks, BufferId, Nest};
use crate::plan::{Command, LibraryCall, Notes, Summary};
use crate::schedule::gpu;
use crate::step::{Buffers, Step, Tensors, Work};
use crate::target::{Gpu, Machine};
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
    launched: on_chip::Launched,
}

impl Compounds for Gpu {
    fn takes_attention(&self, nest: &Nest) -> bool {
        gpu::takes_attention(nest, self)
    }

    fn reduction_blocks(&self, nest: &Nest) -> Option<Blocks> {
        gpu::reduction_blocks(nest, self)
    }
}

impl Compiler<'_> {
    pub fn region(&mut self, graph: &Graph, parameters: &Parameters) -> Result<Compiled> {
        let first_own = self.buffers.next();
        let compounds = match &self.target.machine {
            Machine::Gpu(gpu) if gpu.tensor_cores.is_some() => Some(gpu as &dyn Compounds),
            _ => None,
        };
        let Fused { steps, outputs } = self.options.timed("fuse", || {
            fuse(graph, parameters.buffers, &mut self.buffers, self.target, compounds)
        })?;
        let wanted = parameters.given_up.iter().map(|&(parameter, output)| {
            (parameters.buffers[parameter], output.map(|output| outputs[output]))
        });
        let wanted = wanted.collect_vec();
        let steps =
            self.options.timed("order", || self.batched(order(steps, &wanted, &self.buffers)));
        let mut homes = Homes::new(&steps, &outputs, &wanted, first_own);
        // A loop whose body is flat swaps its buffers instead.
        let has_regions = |step: &Step| matches!(step.work, Work::Loop { .. } | Work::Case { .. });
        if !wanted.is_empty()
            && (parameters.invariant.is_none() || steps.iter().flatten().any(has_regions))
        {
            homes.extend_destinations(&steps, &self.buffers);
        }

        let reasons = self.options.observer.map(|_| Reasons::new(&steps, &outputs, self.target));
        let mut compiled = Compiled::default();
        for (time, batch) in steps.iter().enumerate() {
            for update in homes.settle(batch, time, &self.buffers) {
                self.copy(homes.of(update.old), homes.of(update.new), &mut compiled.commands);
            }
            let notes = reasons.as_ref().map_or_else(Notes::default, |reasons| reasons.of(batch));
            let surroundings = Surroundings {
                homes: &homes,
                invariant: parameters.invariant,
                nodes: graph.nodes().len(),
            };
            match batch[0].work {
                Work::Nest(_) | Work::Compound(_) => {
                    self.launch(batch, &surroundings, notes, &mut compiled)?
                }
                _ => self.opaque(&batch[0], &homes, notes, &mut compiled.commands)?,
            }
        }
        compiled.outputs = outputs.iter().map(|&output| homes.of(output)).collect();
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
                if let Some(gpu) = self.target.radix_sorter(op, &types) {
                    let buffers = inputs.iter().chain(outputs).map(|(id, _)| homes.of(*id));
                    return self.launch_sort(types[0], gpu, buffers.collect(), &summary, commands);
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
