//! A plan in the form that is quickest to run.
//!
//! Every address and integer that a command uses is a slot of one table, which a run fills in once.
//! A launch is then a call with a pointer into that table, however often a loop repeats it.

use std::sync::Arc;

use millstream_compiler::Plan;
use millstream_compiler::plan::{Base, Command, Span, Summary, Transfer};
use millstream_graph::TensorType;
use millstream_runtime::Result;
use millstream_runtime::backend::LoadedPlan;

use crate::code::{Code, Entry};
use crate::emit::ScratchLayout;
use crate::library::{self, DropTables, Routine};
use crate::threads::ThreadPool;

/// A program that is expected to take less runs on its caller's thread: handing it to the stream's
/// thread and back would cost much of that, and results that wait in line would crowd the cache.
const QUICK_NANOSECONDS: u64 = 1_000_000;

pub(crate) struct Program {
    /// The allocations that addresses count from.
    pub bases: Vec<Base>,
    /// The table, with only its offset for each address.
    pub slots: Vec<u64>,
    pub addresses: Vec<Address>,
    pub steps: Vec<Step>,
    /// What one thread needs, for any of the kernels.
    pub scratch_bytes: usize,
    working_bytes: usize,
    tables: Vec<DropTables>,
    quick: bool,
    _code: Vec<Arc<Code>>,
}

/// A slot to which a run adds where one of `bases` is.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub slot: usize,
    pub base: usize,
}

/// A `Command`, with positions in the table for its spans.
pub(crate) enum Step {
    Launch { entry: Entry, first_slot: usize, groups: u64, summary: Arc<Summary> },
    Copy { from: usize, to: usize, bytes: usize, summary: Arc<Summary> },
    Repeat { count: u64, body: Box<[Step]> },
    While { condition: Box<[Step]>, flag: usize, body: Box<[Step]> },
    Case { index: usize, branches: Box<[Box<[Step]>]> },
    Library(Box<LibraryStep>),
    Host(Box<HostStep>),
    Exchange { transfer: Box<Transfer>, from: usize, to: usize },
    Await(Arc<Summary>),
}

pub(crate) struct LibraryStep {
    pub routine: Routine,
    pub inputs: Vec<(usize, TensorType)>,
    pub outputs: Vec<(usize, TensorType)>,
    pub summary: Arc<Summary>,
}

pub(crate) struct HostStep {
    pub channel: i64,
    pub inputs: Vec<(usize, TensorType)>,
    pub outputs: Vec<(usize, TensorType)>,
}

impl LoadedPlan for Program {
    fn returns_quickly(&self) -> bool {
        self.quick
    }

    fn working_bytes(&self) -> usize {
        self.working_bytes
    }

    fn drop_tables(&self) {
        self.tables.iter().for_each(|drop| drop());
    }
}

impl Program {
    /// `code` is that of the plan's kernels.
    pub fn new(plan: &Plan, code: Vec<Arc<Code>>, threads: &ThreadPool) -> Result<Self> {
        let (slots, addresses, tables) = Default::default();
        let mut translator =
            Translator { plan, code: &code, threads, slots, addresses, working_bytes: 0, tables };
        let steps = translator.steps(&plan.commands)?.into_vec();
        let bases = [Base::Arena].into_iter();
        let bases = bases.chain((0..plan.parameters.len()).map(Base::Parameter));
        let bases = bases.chain((0..plan.results.len()).map(Base::Result));
        let bases = bases.chain((0..plan.constants.len()).map(Base::Constant));
        let scratch = plan.kernels.iter().map(|kernel| ScratchLayout::of(kernel).bytes);
        Ok(Self {
            bases: bases.collect(),
            slots: translator.slots,
            addresses: translator.addresses,
            working_bytes: translator.working_bytes,
            tables: translator.tables,
            scratch_bytes: scratch.max().unwrap_or(0),
            quick: expected_nanoseconds(&steps) <= QUICK_NANOSECONDS,
            steps,
            _code: code,
        })
    }
}

struct Translator<'a> {
    plan: &'a Plan,
    code: &'a [Arc<Code>],
    threads: &'a ThreadPool,
    slots: Vec<u64>,
    addresses: Vec<Address>,
    working_bytes: usize,
    tables: Vec<DropTables>,
}

impl Translator<'_> {
    fn steps(&mut self, commands: &[Command]) -> Result<Box<[Step]>> {
        commands.iter().map(|command| self.step(command)).collect()
    }

    fn step(&mut self, command: &Command) -> Result<Step> {
        Ok(match command {
            Command::Launch(launch) => {
                let first_slot = self.slots.len();
                for span in &launch.buffers {
                    self.slot(span);
                }
                self.slots.extend(launch.arguments.iter().map(|&value| value as u64));
                let entry = self.code[launch.kernel].entry;
                let summary = launch.summary.clone();
                Step::Launch { entry, first_slot, groups: launch.groups, summary }
            }
            Command::Library(call) => {
                let routine = library::prepare(call, self.threads)?;
                self.working_bytes = self.working_bytes.max(routine.working_bytes);
                self.tables.extend(routine.drop_tables.clone());
                Step::Library(Box::new(LibraryStep {
                    routine,
                    inputs: self.tensors(&call.inputs),
                    outputs: self.tensors(&call.outputs),
                    summary: call.summary.clone(),
                }))
            }
            Command::Copy { from, to } => {
                let bytes = from.bytes.min(to.bytes);
                let summary = Summary::of_copy(bytes);
                Step::Copy {
                    from: self.slot(from),
                    to: self.slot(to),
                    bytes,
                    summary: summary.into(),
                }
            }
            Command::Repeat { count, body } => {
                Step::Repeat { count: *count, body: self.steps(body)? }
            }
            Command::While { condition, flag, body } => Step::While {
                condition: self.steps(condition)?,
                flag: self.slot(flag),
                body: self.steps(body)?,
            },
            Command::Case { index, branches } => Step::Case {
                index: self.slot(index),
                branches: branches
                    .iter()
                    .map(|branch| self.steps(branch))
                    .collect::<Result<_>>()?,
            },
            Command::Exchange(transfer) => Step::Exchange {
                from: self.slot(&transfer.from),
                to: self.slot(&transfer.to),
                transfer: transfer.clone().into(),
            },
            Command::Await { to, .. } => Step::Await(Summary::of_await(to.bytes).into()),
            Command::Host { channel, inputs, outputs } => Step::Host(Box::new(HostStep {
                channel: *channel,
                inputs: self.tensors(inputs),
                outputs: self.tensors(outputs),
            })),
        })
    }

    fn slot(&mut self, span: &Span) -> usize {
        let (parameters, results) = (self.plan.parameters.len(), self.plan.results.len());
        let base = match span.base {
            Base::Arena => 0,
            Base::Parameter(index) => 1 + index,
            Base::Result(index) => 1 + parameters + index,
            Base::Constant(index) => 1 + parameters + results + index,
        };
        self.addresses.push(Address { slot: self.slots.len(), base });
        self.slots.push(span.offset as u64);
        self.slots.len() - 1
    }

    fn tensors(&mut self, tensors: &[(Span, TensorType)]) -> Vec<(usize, TensorType)> {
        tensors.iter().map(|(span, ty)| (self.slot(span), ty.clone())).collect()
    }
}

/// A rough guess. A loop of unknown length might never end, and its caller must stay able to quit.
fn expected_nanoseconds(steps: &[Step]) -> u64 {
    const FLOPS_PER_NANOSECOND: u64 = 50;
    const BYTES_PER_NANOSECOND: u64 = 25;
    /// A routine that does not count its operations does more for each byte than a kernel does.
    const LIBRARY_FACTOR: u64 = 20;
    let work = |of: &Summary| 5 + of.flops / FLOPS_PER_NANOSECOND + of.bytes / BYTES_PER_NANOSECOND;
    let step = |step: &Step| match step {
        Step::Launch { summary, .. } | Step::Copy { summary, .. } => work(summary),
        Step::Library(call) if call.summary.flops > 0 => work(&call.summary),
        Step::Library(call) => work(&call.summary).saturating_mul(LIBRARY_FACTOR),
        Step::Repeat { count, body } => count.saturating_mul(expected_nanoseconds(body)),
        Step::Case { branches, .. } => {
            branches.iter().map(|branch| expected_nanoseconds(branch)).max().unwrap_or(0)
        }
        Step::Host(call) => {
            let bytes = call.inputs.iter().chain(&call.outputs).map(|(_, ty)| ty.bytes() as u64);
            bytes.fold(0, u64::saturating_add).saturating_mul(LIBRARY_FACTOR) / BYTES_PER_NANOSECOND
        }
        Step::While { .. } | Step::Exchange { .. } | Step::Await(_) => u64::MAX,
    };
    steps.iter().map(step).fold(0, u64::saturating_add)
}
