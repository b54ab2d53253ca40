//! A plan's commands with their code loaded.

use std::sync::Arc;

use millstream_compiler::Plan;
use millstream_compiler::plan::{Command, Span, Summary, Transfer};
use millstream_graph::TensorType;
use millstream_kernel::{Builder, Kernel, Scalar};
use millstream_runtime::backend::Run;
use millstream_runtime::{Error, Result};

use crate::device::Shared;
use crate::driver::Stream;
use crate::functions::Function;
use crate::libraries::Routine;
use crate::memory::{Address, address_of};

const COPY_THREADS: u32 = 256;

pub enum Step {
    Task(Arc<Task>),
    Repeat { count: u64, body: Vec<Step> },
    While { condition: Vec<Step>, flag: Span, body: Vec<Step> },
    Case { index: Span, branches: Vec<Vec<Step>> },
    Host { channel: i64, inputs: Vec<(Span, TensorType)>, outputs: Vec<(Span, TensorType)> },
    Exchange(Transfer),
    Await,
}

/// Work that the card does without asking anything.
pub struct Task {
    pub code: Code,
    /// Its memory, in the order in which the code takes it.
    pub uses: Vec<Use>,
    pub summary: Arc<Summary>,
}

pub enum Code {
    Kernel { function: Arc<Function>, groups: u32, arguments: Vec<u64> },
    Library(Arc<dyn Routine>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Use {
    pub span: Span,
    pub written: bool,
}

impl Use {
    pub fn read(span: Span) -> Self {
        Self { span, written: false }
    }

    pub fn written(span: Span) -> Self {
        Self { span, written: true }
    }
}

pub fn locate(run: &Run<'_>, span: Span) -> Address {
    address_of(run.memory(span.base)) + span.offset as u64
}

impl Task {
    /// The addresses of its memory in this run, and then a kernel's arguments.
    pub fn values(&self, run: &Run<'_>) -> Vec<u64> {
        let mut values: Vec<u64> = self.uses.iter().map(|it| locate(run, it.span)).collect();
        if let Code::Kernel { arguments, .. } = &self.code {
            values.extend(arguments);
        }
        values
    }

    fn may_synchronize(&self) -> bool {
        matches!(&self.code, Code::Library(routine) if routine.may_synchronize())
    }

    pub fn launch(&self, stream: &Stream, run: &Run<'_>) -> Result<()> {
        match &self.code {
            Code::Kernel { function, groups, .. } => {
                function.launch(stream, *groups, &self.values(run))
            }
            Code::Library(routine) => routine.enqueue(stream, &self.values(run)),
        }
    }
}

impl Step {
    /// The lists of steps directly inside this one.
    pub fn parts(&self) -> Vec<&[Step]> {
        match self {
            Self::Task(_) | Self::Host { .. } | Self::Exchange(_) | Self::Await => Vec::new(),
            Self::Repeat { body, .. } => vec![body],
            Self::While { condition, body, .. } => vec![condition, body],
            Self::Case { branches, .. } => branches.iter().map(Vec::as_slice).collect(),
        }
    }

    /// Whether it cannot be part of a graph. Under MPS, a graph's loops and branches may hold no
    /// cooperative launch.
    pub fn needs_host(&self, uses_mps: bool) -> bool {
        let is_cooperative = |step: &Self| {
            let Self::Task(task) = step else { return false };
            matches!(&task.code, Code::Kernel { function, .. } if function.is_cooperative)
        };
        let mut inside = self.parts().into_iter().flatten();
        matches!(self, Self::Host { .. } | Self::Exchange(_) | Self::Await)
            || matches!(self, Self::Task(task) if task.may_synchronize())
            || inside.any(|step| uses_mps && is_cooperative(step) || step.needs_host(uses_mps))
    }

    /// All the memory that it may touch.
    pub fn uses(&self) -> Vec<Use> {
        let mut uses = match self {
            Self::Task(task) => task.uses.clone(),
            // Exchanges run between graphs, and so are ordered with all else.
            Self::Repeat { .. } | Self::Exchange(_) | Self::Await => Vec::new(),
            Self::While { flag: span, .. } | Self::Case { index: span, .. } => {
                vec![Use::read(*span)]
            }
            Self::Host { inputs, outputs, .. } => operand_uses(inputs, outputs).collect(),
        };
        uses.extend(self.parts().into_iter().flatten().flat_map(Self::uses));
        uses
    }
}

fn operand_uses(
    inputs: &[(Span, TensorType)],
    outputs: &[(Span, TensorType)],
) -> impl Iterator<Item = Use> {
    let inputs = inputs.iter().map(|(span, _)| Use::read(*span));
    inputs.chain(outputs.iter().map(|(span, _)| Use::written(*span)))
}

pub fn load(device: &Shared, plan: &Plan) -> Result<Vec<Step>> {
    let functions = device.compiler.functions(&plan.kernels)?;
    Loader { device, kernels: &plan.kernels, functions }.steps(&plan.commands)
}

struct Loader<'a> {
    device: &'a Shared,
    kernels: &'a [Kernel],
    functions: Vec<Arc<Function>>,
}

impl Loader<'_> {
    fn steps(&self, commands: &[Command]) -> Result<Vec<Step>> {
        commands.iter().map(|command| self.step(command)).collect()
    }

    fn step(&self, command: &Command) -> Result<Step> {
        let task = |code, uses, summary| Step::Task(Arc::new(Task { code, uses, summary }));
        Ok(match command {
            Command::Launch(launch) => {
                let buffers = launch.buffers.iter().zip(&self.kernels[launch.kernel].buffers);
                let uses = buffers.map(|(&span, buffer)| Use { span, written: buffer.written });
                let code = Code::Kernel {
                    function: self.functions[launch.kernel].clone(),
                    groups: grid(launch.groups)?,
                    arguments: launch.arguments.iter().map(|&value| value as u64).collect(),
                };
                task(code, uses.collect(), launch.summary.clone())
            }
            Command::Library(call) => {
                let uses = operand_uses(&call.inputs, &call.outputs);
                let uses = uses.chain(call.scratch.map(Use::written)).collect();
                task(Code::Library(self.device.routine(call)?), uses, call.summary.clone())
            }
            &Command::Copy { from, to } => {
                let summary = Arc::new(Summary::of_copy(from.bytes.min(to.bytes)));
                task(self.copy(from, to)?, vec![Use::read(from), Use::written(to)], summary)
            }
            Command::Repeat { count, body } => {
                Step::Repeat { count: *count, body: self.steps(body)? }
            }
            Command::While { condition, flag, body } => Step::While {
                condition: self.steps(condition)?,
                flag: *flag,
                body: self.steps(body)?,
            },
            Command::Case { index, branches } => {
                let branches = branches.iter().map(|branch| self.steps(branch));
                Step::Case { index: *index, branches: branches.collect::<Result<_>>()? }
            }
            Command::Exchange(transfer) => Step::Exchange(transfer.clone()),
            Command::Await { .. } => Step::Await,
            Command::Host { channel, inputs, outputs } => {
                Step::Host { channel: *channel, inputs: inputs.clone(), outputs: outputs.clone() }
            }
        })
    }

    /// Between kernels, a kernel starts sooner than the copy engine does.
    fn copy(&self, from: Span, to: Span) -> Result<Code> {
        let unit = 1 << (from.offset | to.offset | to.bytes | 16).trailing_zeros();
        let units = to.bytes as u64 / u64::from(unit);
        Ok(Code::Kernel {
            function: self.device.compiler.functions(&[copy_kernel(unit)])?.remove(0),
            groups: grid(units.div_ceil(COPY_THREADS.into()).max(1))?,
            arguments: vec![to.bytes as u64],
        })
    }
}

fn grid(groups: u64) -> Result<u32> {
    let too_many = |_| Error::Unsupported(format!("a launch of {groups} groups on CUDA"));
    i32::try_from(groups).map(|groups| groups as u32).map_err(too_many)
}

/// Each thread copies `unit` bytes. The argument is the number of bytes in all.
fn copy_kernel(unit: u16) -> Kernel {
    let mut b = Builder::new(COPY_THREADS);
    let (from, to) = (b.buffer(Scalar::U8, false), b.buffer(Scalar::U8, true));
    let bytes = b.argument(Scalar::I64);
    let (group, thread) = (b.group(Scalar::I64, i32::MAX as u64), b.thread(Scalar::I64));
    let first = b.mul_int(group, COPY_THREADS.into());
    let position = b.add(first, thread);
    let index = b.mul_int(position, unit.into());
    let inside = Some(b.lt(index, bytes));
    let value = b.load(from, index, unit, inside);
    b.store(to, index, value, inside);
    b.finish()
}
