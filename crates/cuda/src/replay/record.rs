//! Builds the graph for some steps, with loops and branches as conditional nodes.

use std::sync::Arc;

use millstream_compiler::plan::Span;
use millstream_runtime::backend::Run;
use millstream_runtime::{Error, Result};
use rustc_hash::FxHashMap;

use super::graph::{Body, Node};
use super::order::Order;
use super::{Placed, capture};
use crate::device::Shared;
use crate::driver::Handle;
use crate::functions::Function;
use crate::memory::Allocation;
use crate::steps::{Code, Step, Task, Use};

/// A counted loop is written out if that takes no more nodes than this.
const MOST_UNROLLED: u64 = 512;
/// A longer one goes round with about this many nodes, since each round costs a few kernels' time.
const ROUND: u64 = 128;

pub struct Recorder<'a> {
    device: &'a Shared,
    run: &'a Run<'a>,
    tasks: Vec<Placed>,
    positions: FxHashMap<*const Task, usize>,
    counters: Vec<Allocation>,
}

/// A body that is being filled.
struct Sequence<'a> {
    body: Body<'a>,
    order: Order,
    /// Each step's last node, and whether that is a kernel that can overlap with its neighbours.
    nodes: Vec<(Node, bool)>,
}

impl<'a> Sequence<'a> {
    fn new(body: Body<'a>) -> Self {
        Self { body, order: Order::default(), nodes: Vec::new() }
    }

    /// Adds a step that begins with one node and ends with another.
    fn push(&mut self, first: &Node, last: Node, overlaps: bool, uses: &[Use]) -> Result<()> {
        let waits = self.order.add(uses);
        let is_only = waits.len() == 1;
        for earlier in waits {
            let (node, overlaps_too) = &self.nodes[earlier];
            self.body.connect(node, first, is_only && overlaps && *overlaps_too)?;
        }
        self.nodes.push((last, overlaps));
        Ok(())
    }

    fn push_conditional(&mut self, decision: &Node, node: Node, uses: &[Use]) -> Result<()> {
        self.body.connect(decision, &node, false)?;
        self.push(decision, node, false, uses)
    }

    fn end_with(self, last: &Node) -> Result<()> {
        let mut ends = self.order.ends().into_iter();
        ends.try_for_each(|step| self.body.connect(&self.nodes[step].0, last, false))
    }
}

impl<'a> Recorder<'a> {
    /// Returns where each task went, and the counters that the graph's loops use.
    pub(super) fn record(
        device: &'a Shared,
        run: &'a Run<'a>,
        body: Body<'_>,
        steps: &[Step],
    ) -> Result<(Vec<Placed>, Vec<Allocation>)> {
        let (tasks, positions, counters) = Default::default();
        let mut recorder = Self { device, run, tasks, positions, counters };
        recorder.steps(&mut Sequence::new(body), steps)?;
        Ok((recorder.tasks, recorder.counters))
    }

    fn steps(&mut self, sequence: &mut Sequence<'_>, steps: &[Step]) -> Result<()> {
        steps.iter().try_for_each(|step| self.step(sequence, step))
    }

    fn step(&mut self, sequence: &mut Sequence<'_>, step: &Step) -> Result<()> {
        let outer = sequence.body;
        match step {
            Step::Task(task) => {
                let is_plain =
                    matches!(&task.code, Code::Kernel { function, .. } if !function.is_cooperative);
                let overlaps = is_plain && self.device.compiler.architecture.starts_early();
                let node = self.place(outer, task)?;
                sequence.push(&Handle(node.0), node, overlaps, &task.uses)
            }
            Step::Repeat { count, body } => {
                let (rounds, unrolled) = shape_of_loop(*count, body);
                if rounds > 0 {
                    let (decision, node) = self.counted_loop(outer, rounds, unrolled, body)?;
                    sequence.push_conditional(&decision, node, &step.uses())?;
                }
                (rounds * unrolled..*count).try_for_each(|_| self.steps(sequence, body))
            }
            Step::While { condition, flag, body } => {
                self.steps(sequence, condition)?;
                let handle = outer.condition()?;
                let test = decision(&self.device.control()?.test_flag, *flag, vec![handle]);
                let (node, inner) = outer.add_loop(handle)?;
                let mut round = Sequence::new(inner);
                self.steps(&mut round, body)?;
                self.steps(&mut round, condition)?;
                round.end_with(&self.place(inner, &test)?)?;
                sequence.push_conditional(&self.place(outer, &test)?, node, &step.uses())
            }
            Step::Case { index, branches } => {
                let handle = outer.condition()?;
                let arguments = vec![handle, branches.len() as u64 - 1];
                let pick = decision(&self.device.control()?.pick_branch, *index, arguments);
                let (node, bodies) = outer.add_switch(handle, branches.len())?;
                for (branch, inner) in branches.iter().zip(bodies) {
                    let mut taken = Sequence::new(inner);
                    self.steps(&mut taken, branch)?;
                    if taken.nodes.is_empty() {
                        inner.add_nothing()?;
                    }
                }
                sequence.push_conditional(&self.place(outer, &pick)?, node, &step.uses())
            }
            Step::Host { .. } | Step::Exchange(_) | Step::Await => {
                unreachable!("the queue runs calls to the host itself")
            }
        }
    }

    /// Returns the node that starts the count, and the loop's.
    fn counted_loop(
        &mut self,
        outer: Body<'_>,
        rounds: u64,
        unrolled: u64,
        body: &[Step],
    ) -> Result<(Node, Node)> {
        let counter = Allocation::new(&self.device.context, size_of::<u64>())?
            .ok_or_else(|| Error::Device("CUDA has no memory left for a loop".into()))?;
        let (count_down, handle) = (&self.device.control()?.count_down, outer.condition()?);
        let (node, inner) = outer.add_loop(handle)?;
        let mut round = Sequence::new(inner);
        (0..unrolled).try_for_each(|_| self.steps(&mut round, body))?;
        round.end_with(&inner.add_kernel(count_down, 1, &[counter.address, handle, 0])?)?;
        let start = outer.add_kernel(count_down, 1, &[counter.address, handle, rounds])?;
        self.counters.push(counter);
        Ok((start, node))
    }

    /// Adds a node for a task, and remembers it for when the task's memory moves.
    fn place(&mut self, body: Body<'_>, task: &Arc<Task>) -> Result<Node> {
        let node = match &task.code {
            Code::Kernel { function, groups, .. } => {
                body.add_kernel(function, *groups, &task.values(self.run))?
            }
            Code::Library(_) => body.add_copy_of(&capture(self.device, task, self.run)?)?,
        };
        let position = *self.positions.entry(Arc::as_ptr(task)).or_insert_with(|| {
            self.tasks.push(Placed { task: task.clone(), nodes: Vec::new() });
            self.tasks.len() - 1
        });
        self.tasks[position].nodes.push(Handle(node.0));
        Ok(node)
    }
}

fn decision(function: &Arc<Function>, input: Span, arguments: Vec<u64>) -> Arc<Task> {
    let code = Code::Kernel { function: function.clone(), groups: 1, arguments };
    Arc::new(Task { code, uses: vec![Use::read(input)], summary: Arc::default() })
}

/// The rounds of a loop's conditional node, and the iterations in each. The rest are written out.
fn shape_of_loop(count: u64, body: &[Step]) -> (u64, u64) {
    let size = nodes(body).max(1);
    if count.saturating_mul(size) <= MOST_UNROLLED {
        return (0, 0);
    }
    let unrolled = (ROUND / size).max(1);
    (count / unrolled, unrolled)
}

/// About how many nodes some steps become.
fn nodes(steps: &[Step]) -> u64 {
    let of_step = |step: &Step| match step {
        Step::Repeat { count, body } => count.saturating_mul(nodes(body)).min(MOST_UNROLLED),
        _ => 1 + step.parts().into_iter().map(nodes).sum::<u64>(),
    };
    steps.iter().map(of_step).sum()
}
