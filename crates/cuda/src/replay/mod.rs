//! Replays steps as one CUDA graph. When a run's memory is not where the last run's was, only the
//! nodes that use what moved are changed.

mod graph;
mod order;
mod record;

use std::sync::Arc;

use itertools::Itertools;
use millstream_compiler::plan::Base;
use millstream_runtime::Result;
use millstream_runtime::backend::Run;
use rustc_hash::FxHashMap;

use self::graph::{Graph, Instance, Node};
use self::record::Recorder;
use crate::device::Shared;
use crate::driver::Stream;
use crate::memory::{Address, Allocation, address_of};
use crate::steps::{Code, Step, Task};

pub struct Replay {
    device: Arc<Shared>,
    instance: Instance,
    tasks: Vec<Placed>,
    bases: Vec<Binding>,
    _counters: Vec<Allocation>,
}

/// A task and its nodes: a loop that is unrolled gives it several.
struct Placed {
    task: Arc<Task>,
    nodes: Vec<Node>,
}

/// Where the graph believes an allocation to be, and the tasks that care.
struct Binding {
    base: Base,
    address: Address,
    tasks: Vec<usize>,
}

impl Replay {
    pub fn record(device: &Arc<Shared>, steps: &[Step], run: &Run<'_>) -> Result<Self> {
        let graph = Graph::new(&device.context)?;
        let (tasks, counters) = Recorder::record(device, run, graph.body(), steps)?;
        let mut users: FxHashMap<Base, Vec<usize>> = FxHashMap::default();
        for (position, placed) in tasks.iter().enumerate() {
            for access in &placed.task.uses {
                users.entry(access.span.base).or_default().push(position);
            }
        }
        let bind = |(base, tasks)| Binding { base, address: address_of(run.memory(base)), tasks };
        Ok(Self {
            device: device.clone(),
            instance: graph.instantiate()?,
            tasks,
            bases: users.into_iter().map(bind).collect(),
            _counters: counters,
        })
    }

    pub fn launch(&mut self, stream: &Stream, run: &Run<'_>) -> Result<()> {
        let mut stale = Vec::new();
        for binding in &mut self.bases {
            let address = address_of(run.memory(binding.base));
            if std::mem::replace(&mut binding.address, address) != address {
                stale.extend_from_slice(&binding.tasks);
            }
        }
        for position in stale.into_iter().sorted_unstable().dedup() {
            let Placed { task, nodes } = &self.tasks[position];
            if let Code::Kernel { function, groups, .. } = &task.code {
                let values = task.values(run);
                for node in nodes {
                    self.instance.set_kernel(node, function, *groups, &values)?;
                }
            } else {
                let call = capture(&self.device, task, run)?;
                nodes.iter().try_for_each(|node| self.instance.set_child(node, &call))?;
            }
        }
        self.instance.launch(stream)
    }
}

/// The kernels that a library launches for a task.
fn capture(device: &Shared, task: &Task, run: &Run<'_>) -> Result<Graph> {
    let stream = device.capturing.lock();
    Graph::capture(&device.context, &stream, || task.launch(&stream, run))
}
