//! A plan with its kernels compiled, and its launches cut into dispatches.

use std::sync::{Arc, LazyLock};

use itertools::Itertools;
use millstream_compiler::Plan;
use millstream_compiler::plan::{Command, Launch, Span, Summary, Transfer};
use millstream_graph::TensorType;
use millstream_kernel::{Builder, Kernel, Scalar};
use millstream_runtime::backend::LoadedPlan;
use millstream_runtime::{Error, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use wgpu::BufferUsages;

use crate::connection::Connection;
use crate::pipelines::{Pipeline, Shader};
use crate::wgsl::uniform_block;

/// The operations that moving a byte counts as.
const BYTE_WORK: u64 = 16;

/// Every device accepts a binding that starts at a multiple of this.
const BINDING_ALIGNMENT: usize = 256;

/// Kernels read whole vectors, for which every allocation has room.
const VECTOR_BYTES: usize = 16;

/// Shaders count elements and words in 32 bits.
const MOST_ELEMENTS: u64 = 1 << 32;

const COPY_THREADS: usize = 64;

/// wgpu cannot copy within one allocation, so a kernel does all copies. It takes their vectors.
static COPY: LazyLock<Kernel> = LazyLock::new(|| {
    let mut b = Builder::new(COPY_THREADS as u32);
    let [from, to] = [false, true].map(|written| b.buffer(Scalar::U32, written));
    let (group, thread) = (b.group(Scalar::U32, 1 << 24), b.thread(Scalar::U32));
    let first = b.mul_int(group, COPY_THREADS as i64);
    let vector = b.add(first, thread);
    let (word, vectors) = (b.mul_int(vector, 4), b.argument(Scalar::U32));
    let (word, wanted) = (b.convert(word, Scalar::I32), Some(b.lt(vector, vectors)));
    let value = b.load(from, word, 4, wanted);
    b.store(to, word, value, wanted);
    b.finish()
});

pub struct Program {
    pub steps: Vec<Step>,
    pub pipelines: Vec<Pipeline>,
    /// The block of every dispatch.
    pub uniforms: wgpu::Buffer,
}

/// A `Command`, ready to run.
pub enum Step {
    Launch(Dispatches),
    Repeat { count: u64, body: Vec<Step> },
    While { condition: Vec<Step>, flag: Span, body: Vec<Step> },
    Case { index: Span, branches: Vec<Vec<Step>> },
    Host { channel: i64, inputs: Vec<(Span, TensorType)>, outputs: Vec<(Span, TensorType)> },
    Exchange(Transfer),
    Await,
}

pub struct Dispatches {
    pub pipeline: usize,
    pub bindings: Vec<Span>,
    pub uniform_bytes: usize,
    /// Where each dispatch has its uniform block, and its groups.
    pub each: Vec<(u32, u32)>,
    /// Of one dispatch.
    pub work: u64,
    pub summary: Arc<Summary>,
    /// The latest runs' bind groups, each with the buffers in it.
    pub bound: Mutex<Vec<(Vec<wgpu::Buffer>, wgpu::BindGroup)>>,
}

impl LoadedPlan for Program {
    fn returns_quickly(&self) -> bool {
        self.steps.len() <= 8 && self.steps.iter().all(|step| matches!(step, Step::Launch(_)))
    }
}

impl Program {
    pub fn load(connection: &Connection, plan: &Plan) -> Result<Self> {
        let uniforms = vec![0; BINDING_ALIGNMENT];
        let mut loader = Loader { connection, plan, shaders: FxHashMap::default(), uniforms };
        let steps = loader.steps(&plan.commands)?;
        let shaders = loader.shaders.into_iter().sorted_by_key(|(_, position)| *position);
        let shaders = shaders.map(|(shader, _)| shader).collect_vec();
        let pipelines = connection.pipelines.get_all(connection, &shaders)?;
        let (size, usage) =
            (loader.uniforms.len() as u64, BufferUsages::UNIFORM | BufferUsages::COPY_DST);
        let uniforms = connection.checked(|| Ok(connection.create_buffer(size, usage)))?;
        connection.write(&uniforms, 0, &loader.uniforms)?;
        Ok(Self { steps, pipelines, uniforms })
    }
}

struct Loader<'a> {
    connection: &'a Connection,
    plan: &'a Plan,
    /// With their positions in `Program::pipelines`.
    shaders: FxHashMap<Shader<'a>, usize>,
    uniforms: Vec<u8>,
}

impl<'a> Loader<'a> {
    fn steps(&mut self, commands: &[Command]) -> Result<Vec<Step>> {
        commands.iter().map(|command| self.step(command)).collect()
    }

    fn step(&mut self, command: &Command) -> Result<Step> {
        Ok(match command {
            Command::Launch(launch) => self.launch(&self.plan.kernels[launch.kernel], launch)?,
            Command::Library(call) => {
                return Err(Error::Unsupported(format!("{} on wgpu", call.op.name())));
            }
            Command::Copy { from, to } => {
                let bytes = from.bytes.min(to.bytes);
                let summary =
                    Summary { label: "copy".into(), bytes: 2 * bytes as u64, ..Summary::default() };
                let launch = Launch {
                    kernel: 0,
                    buffers: vec![*from, *to],
                    arguments: vec![bytes.div_ceil(VECTOR_BYTES) as i64],
                    groups: bytes.div_ceil(VECTOR_BYTES * COPY_THREADS) as u64,
                    summary: summary.into(),
                };
                self.launch(&COPY, &launch)?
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
                let branches = branches.iter().map(|branch| self.steps(branch)).try_collect()?;
                Step::Case { index: *index, branches }
            }
            Command::Exchange(transfer) => Step::Exchange(transfer.clone()),
            Command::Await { .. } => Step::Await,
            Command::Host { channel, inputs, outputs } => {
                Step::Host { channel: *channel, inputs: inputs.clone(), outputs: outputs.clone() }
            }
        })
    }

    fn launch(&mut self, kernel: &'a Kernel, launch: &Launch) -> Result<Step> {
        let capabilities = &self.connection.capabilities;
        let piece = capabilities.dialect.piece_bytes as usize;
        let (mut bindings, mut pieces) = (Vec::new(), Vec::new());
        for (span, buffer) in launch.buffers.iter().zip(&kernel.buffers) {
            if (span.bytes / buffer.scalar.bytes().min(4)) as u64 > MOST_ELEMENTS {
                return Err(Error::Unsupported(
                    "a tensor of more than 2^32 elements or 16 GiB on wgpu".into(),
                ));
            }
            let bytes = span.bytes.max(1).next_multiple_of(VECTOR_BYTES);
            let part = |start| Span {
                offset: span.offset + start,
                bytes: piece.min(bytes - start),
                ..*span
            };
            bindings.extend((0..bytes).step_by(piece).map(part));
            pieces.push(bytes.div_ceil(piece) as u32);
        }
        let next = self.shaders.len();
        let pipeline = *self.shaders.entry(Shader { kernel, pieces }).or_insert(next);

        let work =
            launch.summary.flops.saturating_add(launch.summary.bytes.saturating_mul(BYTE_WORK));
        let parts = work.div_ceil(capabilities.work_limit).max(1);
        let groups = launch.groups.div_ceil(parts).clamp(1, capabilities.groups);
        let dispatch = |first: u64| {
            self.uniforms.resize(self.uniforms.len().next_multiple_of(BINDING_ALIGNMENT), 0);
            let offset = self.uniforms.len() as u32;
            self.uniforms.extend(uniform_block(first as u32, &launch.arguments));
            (offset, groups.min(launch.groups - first) as u32)
        };
        let each = (0..launch.groups).step_by(groups as usize).map(dispatch).collect_vec();
        Ok(Step::Launch(Dispatches {
            pipeline,
            bindings,
            uniform_bytes: uniform_block(0, &launch.arguments).len(),
            work: work / each.len().max(1) as u64,
            each,
            summary: launch.summary.clone(),
            bound: Mutex::default(),
        }))
    }
}
