//! Takes a region as far as it can go with no schedule: fused, ordered, and with a home for each buffer.

use itertools::Itertools;
use millstream_graph::{Graph, Result};
use rustc_hash::FxHashSet;

use super::reasons::Reasons;
use super::{Compiler, Parameters};
use crate::fuse::{Compounds, Fused, fuse};
use crate::memory::{Homes, order};
use crate::nest::{Blocks, BufferId, Nest};
use crate::plan::Notes;
use crate::schedule::gpu;
use crate::step::{Step, Work};
use crate::target::{Gpu, Machine};

pub struct Arranged {
    pub tasks: Vec<Task>,
    /// Where the steps' buffers are. Those of copies and the outputs are homes already.
    pub homes: Homes,
    pub outputs: Vec<BufferId>,
}

pub enum Task {
    Copy {
        from: BufferId,
        to: BufferId,
    },
    /// One step, or several nests that share a launch.
    Batch(Vec<Step>, Notes),
}

impl Task {
    pub fn steps(&self) -> &[Step] {
        if let Self::Batch(steps, _) = self { steps } else { &[] }
    }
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
    pub(super) fn arrange(&mut self, graph: &Graph, parameters: &Parameters) -> Result<Arranged> {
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
        let mut tasks = Vec::new();
        let notes = steps
            .iter()
            .map(|batch| reasons.as_ref().map_or_else(Notes::default, |it| it.of(batch)));
        let notes = notes.collect_vec();
        for (time, (batch, notes)) in steps.into_iter().zip(notes).enumerate() {
            for update in homes.settle(&batch, time, &self.buffers) {
                tasks.extend(self.copy_task(homes.of(update.old), homes.of(update.new)));
            }
            tasks.push(Task::Batch(batch, notes));
        }
        let outputs = outputs.iter().map(|&output| homes.of(output)).collect();
        Ok(Arranged { tasks, homes, outputs })
    }

    fn copy_task(&self, from: BufferId, to: BufferId) -> Option<Task> {
        (from != to && self.buffers.bytes(from) > 0).then_some(Task::Copy { from, to })
    }

    /// Pairs each of `places` with its output, where that is not there already. Those outputs are
    /// then distinct buffers of the region's own, which were made from `first_own` on.
    pub(super) fn separate(
        &mut self,
        region: &mut Arranged,
        places: &[BufferId],
        first_own: BufferId,
    ) -> Vec<(BufferId, BufferId)> {
        let (mut moved, mut seen) = (Vec::new(), FxHashSet::default());
        for (&place, &output) in places.iter().zip(&region.outputs) {
            if place == output || self.buffers.bytes(place) == 0 {
                continue;
            }
            if output >= first_own && self.buffers.constant(output).is_none() && seen.insert(output)
            {
                moved.push((place, output));
            } else {
                let copy = self.buffers.add(self.buffers.bytes(output));
                region.tasks.extend(self.copy_task(output, copy));
                moved.push((place, copy));
            }
        }
        moved
    }
}
