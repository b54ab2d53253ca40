//! What the compiler produces: kernels, and a list of commands over planned memory.

use std::hash::BuildHasher;
use std::sync::Arc;

use millstream_graph::{Exchange, Op, Origin, TensorType};
use millstream_kernel::Kernel;
use rustc_hash::FxBuildHasher;

/// Everything a device needs to run a program.
#[derive(Clone, Debug)]
pub struct Plan {
    pub name: String,
    pub parameters: Vec<TensorType>,
    pub results: Vec<PlannedResult>,
    /// Parameters whose memory the commands may overwrite. A caller who cannot give one up after
    /// all passes a copy.
    pub donated: Vec<usize>,
    /// Uploaded once, when the plan is loaded, and never written.
    pub constants: Vec<Arc<[u8]>>,
    /// Working memory for one run. It need not be initialised or kept between runs.
    pub arena_bytes: usize,
    /// No two are equal.
    pub kernels: Vec<Kernel>,
    pub commands: Vec<Command>,
}

#[derive(Clone, Debug)]
pub struct PlannedResult {
    pub ty: TensorType,
    /// The donated parameter whose memory holds this result. Commands then name that memory as
    /// `Base::Parameter`. Without one, each run allocates the result.
    pub reuses: Option<usize>,
}

/// An allocation that exists while a plan runs. Each starts at a multiple of 64 bytes, and no
/// allocation that is written overlaps another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Base {
    Parameter(usize),
    Result(usize),
    Constant(usize),
    Arena,
}

/// A range of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    pub base: Base,
    pub offset: usize,
    pub bytes: usize,
}

/// Commands take effect in order. `B` names memory: a `Span` in a finished plan, and a buffer
/// without a place before memory is planned.
#[derive(Clone, Debug)]
pub enum Command<B = Span> {
    Launch(Launch<B>),
    Library(LibraryCall<B>),
    Copy {
        from: B,
        to: B,
    },
    /// Runs `body` a number of times that is known at compile time.
    Repeat {
        count: u64,
        body: Vec<Command<B>>,
    },
    /// Runs `condition`, stops if the byte at `flag` is then zero, runs `body`, and starts again.
    While {
        condition: Vec<Command<B>>,
        flag: B,
        body: Vec<Command<B>>,
    },
    /// Runs the branch that the i32 at `index` picks, or the last if that is out of range.
    Case {
        index: B,
        branches: Vec<Vec<Command<B>>>,
    },
    /// Calls the function that the caller registered for `channel`.
    Host {
        channel: i64,
        inputs: Vec<(B, TensorType)>,
        outputs: Vec<(B, TensorType)>,
    },
    /// Starts an exchange with other devices, which goes on beside the commands up to its `Await`.
    Exchange(Transfer<B>),
    /// Waits for the oldest exchange that is under way, whose memory this is.
    Await {
        from: B,
        to: B,
    },
}

#[derive(Clone, Debug)]
pub struct Transfer<B = Span> {
    pub exchange: Arc<Exchange>,
    /// The same on every device that is in the same exchange.
    pub signature: u64,
    pub from: B,
    pub to: B,
}

impl<B: Copy> Transfer<B> {
    pub fn new(exchange: Exchange, purpose: usize, (from, ty): &(B, TensorType), to: B) -> Self {
        let signature = FxBuildHasher.hash_one((&exchange, purpose, ty));
        Self { exchange: exchange.into(), signature, from: *from, to }
    }
}

impl<B> Transfer<B> {
    /// The same exchange over other memory.
    pub fn map<C>(&self, map: &mut dyn FnMut(&B) -> C) -> Transfer<C> {
        let Self { exchange, signature, from, to } = self;
        Transfer { exchange: exchange.clone(), signature: *signature, from: map(from), to: map(to) }
    }
}

#[derive(Clone, Debug)]
pub struct Launch<B = Span> {
    /// A position in `Plan::kernels`.
    pub kernel: usize,
    /// One for each of the kernel's buffers, which say whether it is written.
    pub buffers: Vec<B>,
    pub arguments: Vec<i64>,
    /// At least one. A CPU runs a single group on the calling thread.
    pub groups: u64,
    pub summary: Arc<Summary>,
}

/// An op that the back end runs itself, having accepted it in `Libraries::scratch_bytes`. A BLAS
/// call's first input is left out, and is what its output holds at the start.
#[derive(Clone, Debug)]
pub struct LibraryCall<B = Span> {
    pub op: Op,
    pub inputs: Vec<(B, TensorType)>,
    pub outputs: Vec<(B, TensorType)>,
    pub scratch: Option<B>,
    pub summary: Arc<Summary>,
}

/// What a command does, for people and for profiles.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// Such as `dot+add+maximum f32[128,512]`.
    pub label: String,
    pub origins: Vec<Origin>,
    /// The nests that it computes, as text. Empty unless the compiler had an observer.
    pub nests: String,
    /// Empty unless the compiler had an observer.
    pub notes: Notes,
    /// The launches of one op have equal shares of its operations and its bytes.
    pub flops: u64,
    pub bytes: u64,
    /// For such a launch, the operations and the bytes that are really its own.
    pub own_work: Option<(u64, u64)>,
    /// The `Tunable::id` of its nest, if that was shown to a tuner.
    pub tunable: Option<u64>,
}

/// What only a report needs to know of a command.
#[derive(Clone, Debug, Default)]
pub struct Notes {
    /// A number for each of the steps that it computes.
    pub steps: Vec<u32>,
    /// Why it is generated or a library's, and why its results are stored.
    pub reasons: Vec<String>,
    pub unfused: Vec<Unfused>,
    /// The schedule of a launch, and then the runners-up.
    pub schedules: Vec<String>,
    /// The positions of a launch's written buffers whose earlier contents it reads or keeps.
    pub updated: Vec<usize>,
}

/// A step that reads a command's result, and is not part of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Unfused {
    /// Its number in `Notes::steps`.
    pub step: Option<u32>,
    pub label: String,
    pub why: &'static str,
}

impl<B> Command<B> {
    /// The memory that it names itself, outside its blocks.
    pub fn buffers(&self) -> Vec<&B> {
        match self {
            Command::Launch(launch) => launch.buffers.iter().collect(),
            Command::Library(LibraryCall { inputs, outputs, scratch, .. }) => {
                inputs.iter().chain(outputs).map(|(buffer, _)| buffer).chain(scratch).collect()
            }
            Command::Host { inputs, outputs, .. } => {
                inputs.iter().chain(outputs).map(|(buffer, _)| buffer).collect()
            }
            Command::Copy { from, to }
            | Command::Exchange(Transfer { from, to, .. })
            | Command::Await { from, to } => vec![from, to],
            Command::Repeat { .. } => Vec::new(),
            Command::While { flag: buffer, .. } | Command::Case { index: buffer, .. } => {
                vec![buffer]
            }
        }
    }

    /// The lists of commands inside it.
    pub fn blocks(&self) -> Vec<&[Command<B>]> {
        match self {
            Command::Repeat { body, .. } => vec![body],
            Command::While { condition, body, .. } => vec![condition, body],
            Command::Case { branches, .. } => branches.iter().map(Vec::as_slice).collect(),
            _ => Vec::new(),
        }
    }

    pub fn blocks_mut(&mut self) -> Vec<&mut [Command<B>]> {
        match self {
            Command::Repeat { body, .. } => vec![body],
            Command::While { condition, body, .. } => vec![condition, body],
            Command::Case { branches, .. } => branches.iter_mut().map(Vec::as_mut_slice).collect(),
            _ => Vec::new(),
        }
    }

    /// The same command over other memory.
    pub fn map<C>(&self, to: &mut dyn FnMut(&B) -> C) -> Command<C> {
        let block = |block: &[Self], to: &mut dyn FnMut(&B) -> C| {
            block.iter().map(|own| own.map(to)).collect()
        };
        let tensors = |tensors: &[(B, TensorType)], to: &mut dyn FnMut(&B) -> C| {
            tensors.iter().map(|(buffer, ty)| (to(buffer), ty.clone())).collect()
        };
        match self {
            Command::Launch(launch) => Command::Launch(Launch {
                kernel: launch.kernel,
                buffers: launch.buffers.iter().map(to).collect(),
                arguments: launch.arguments.clone(),
                groups: launch.groups,
                summary: launch.summary.clone(),
            }),
            Command::Library(call) => Command::Library(LibraryCall {
                op: call.op.clone(),
                inputs: tensors(&call.inputs, to),
                outputs: tensors(&call.outputs, to),
                scratch: call.scratch.as_ref().map(to),
                summary: call.summary.clone(),
            }),
            Command::Copy { from, to: target } => Command::Copy { from: to(from), to: to(target) },
            Command::Exchange(transfer) => Command::Exchange(transfer.map(to)),
            Command::Await { from, to: target } => {
                Command::Await { from: to(from), to: to(target) }
            }
            Command::Repeat { count, body } => {
                Command::Repeat { count: *count, body: block(body, to) }
            }
            Command::While { condition, flag, body } => Command::While {
                condition: block(condition, to),
                flag: to(flag),
                body: block(body, to),
            },
            Command::Case { index, branches } => Command::Case {
                index: to(index),
                branches: branches.iter().map(|own| block(own, to)).collect(),
            },
            Command::Host { channel, inputs, outputs } => Command::Host {
                channel: *channel,
                inputs: tensors(inputs, to),
                outputs: tensors(outputs, to),
            },
        }
    }
}
