//! Ops that a GPU runs whole, with kernels that are not made from nests. The passes take those
//! kernels for one more library.

use std::sync::Arc;

use itertools::Itertools;
use millstream_graph::{Op, Result, TensorType};

use super::{Commands, Compiler};
use crate::Target;
use crate::nest::BufferId;
use crate::plan::{Command, Launch, Summary};
use crate::schedule::Context;
use crate::schedule::gpu::Routine;
use crate::target::{Gpu, Libraries, Machine};

#[derive(Debug)]
struct WithRoutines {
    gpu: Gpu,
    others: Option<Arc<dyn Libraries>>,
}

impl Libraries for WithRoutines {
    fn scratch_bytes(&self, op: &Op, inputs: &[&TensorType]) -> Option<usize> {
        let own = Routine::of(op, inputs, &self.gpu)
            .filter(|_| !self.is_preferred(op, inputs))
            .map(|_| 0);
        own.or_else(|| self.others.as_ref()?.scratch_bytes(op, inputs))
    }

    fn table_bytes(&self, op: &Op, inputs: &[&TensorType]) -> usize {
        self.others.as_ref().map_or(0, |others| others.table_bytes(op, inputs))
    }

    fn is_preferred(&self, op: &Op, inputs: &[&TensorType]) -> bool {
        self.others.as_ref().is_some_and(|others| others.is_preferred(op, inputs))
    }

    fn loses_to_fusion(&self, op: &Op, inputs: &[&TensorType]) -> bool {
        self.others.as_ref().is_some_and(|others| others.loses_to_fusion(op, inputs))
    }
}

/// The target as the passes should see it.
pub fn with_routines(target: &Target) -> Target {
    let Machine::Gpu(gpu) = &target.machine else { return target.clone() };
    let libraries = WithRoutines { gpu: gpu.clone(), others: target.libraries.clone() };
    Target { libraries: Some(Arc::new(libraries)), ..target.clone() }
}

impl Compiler<'_> {
    /// `buffers` are the op's inputs and then its results.
    pub(super) fn launch_routine(
        &mut self,
        routine: Routine,
        gpu: &Gpu,
        mut buffers: Vec<BufferId>,
        summary: &Summary,
        commands: &mut Commands,
    ) -> Result<()> {
        let mut context = Context::new(vec![false; buffers.len()], false);
        let jobs = routine.emit(gpu, &mut context);
        buffers.extend(context.temporaries().iter().map(|&bytes| self.buffers.add(bytes)));
        let count = jobs.len();
        for (position, job) in jobs.into_iter().enumerate() {
            let buffers = job.buffers.iter().map(|id| buffers[id.index()]).collect_vec();
            let bytes = buffers.iter().map(|&id| self.buffers.bytes(id) as u64).sum();
            let summary = Summary { own_work: Some((0, bytes)), ..summary.part(position, count) };
            let launch = Launch { buffers, summary: Arc::new(summary), ..self.numbered(job)? };
            commands.push(Command::Launch(launch));
        }
        Ok(())
    }
}
