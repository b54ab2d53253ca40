//! A compiled program, and how a run of it gets its memory.

mod in_place;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use millstream_compiler::plan::{Command, Launch, LibraryCall, PlannedResult};
use millstream_compiler::{Options, Plan, compile};
use millstream_graph::{Program, TensorType};
use parking_lot::Mutex;

use crate::backend::{Queue, Run, Timing};
use crate::code::Code;
use crate::exchange::Communicator;
use crate::inspect::{Dump, Fallback, Profile, Track};
use crate::pool::Block;
use crate::stream::Job;
use crate::tuner::{Lookup, Tuning, Turn};
use crate::{
    Buffer, Device, DeviceKernels, Error, Event, HostCallback, Result, Scratch, Stream, stand_in,
};

/// A program that is ready to run on one device. Clones share it, and any thread may run it.
#[derive(Clone)]
pub struct Executable(Arc<Shared>);

struct Shared {
    device: Device,
    name: String,
    /// No other in the process has it.
    number: u64,
    parameters: Vec<TensorType>,
    parameter_bytes: Vec<usize>,
    results: Vec<PlannedResult>,
    /// For each parameter.
    donated: Vec<bool>,
    code: Code,
    /// It may come to have other code, which gives the same results.
    tuning: OnceLock<Arc<Tuning>>,
    calls_host: bool,
    /// Whether it has a loop of unknown length.
    may_not_end: bool,
    cost: Cost,
    /// What runs in its place, on another device.
    stand_in: OnceLock<Executable>,
    /// Present while runs are profiled.
    recorder: Mutex<Option<Recorder>>,
}

#[derive(Default)]
struct Recorder {
    profile: Profile,
    dump: Option<Dump>,
    /// Whether the first run has been left out.
    is_warm: bool,
}

/// A program's work, with each loop's body and each branch counted once.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub flops: u64,
    pub bytes: u64,
}

/// A run that has been started.
pub struct Execution {
    pub results: Vec<Buffer>,
    /// Also the event of each result.
    pub done: Event,
}

/// Is told the times of a run's first commands, on the stream's thread.
pub type RunObserver = Box<dyn Fn(&[Timing]) + Send + Sync>;

/// What a run may be given besides its arguments.
#[derive(Default)]
pub struct RunOptions<'a> {
    pub host: Option<HostCallback>,
    /// Whether `host` only computes, and so may run on the caller's thread as a small kernel does.
    pub host_only_computes: bool,
    /// On CUDA, these are asked before `host`.
    pub kernels: Option<Arc<dyn DeviceKernels>>,
    /// For a program that exchanges tensors with its copies on other devices.
    pub communicator: Option<Box<dyn Communicator>>,
    /// At least [`Executable::arena_bytes`].
    pub scratch: Option<&'a Scratch>,
    /// Whether an argument may be shorter than its parameter, the rest of which is then arbitrary.
    pub padded: bool,
    /// Whether the caller will wait at once, and so may as well run the program itself.
    pub is_awaited: bool,
    /// Whether a CPU computes with subnormal numbers, which it otherwise takes for zero.
    pub keeps_subnormals: bool,
    pub observer: Option<RunObserver>,
}

/// An argument that is too short, or is donated but cannot be overwritten, and so is copied first.
struct Spared {
    original: Arc<Block>,
    parameter: usize,
    bytes: usize,
}

impl Executable {
    pub fn compile(device: &Device, program: &Program) -> Result<Self> {
        Self::compile_with(device, program, Options::default())
    }

    pub fn compile_with(device: &Device, program: &Program, options: Options<'_>) -> Result<Self> {
        let traced = |name: &str, work: &mut dyn FnMut() -> Result<Self>| match &device.0.pool.trace
        {
            Some(trace) => trace.span(Track::Compiler, name, 0, work),
            None => work(),
        };
        let timer =
            device.0.pool.trace.as_ref().map(|trace| |name: &str, start| trace.stage(name, start));
        let options =
            Options { timer: options.timer.or(timer.as_ref().map(|it| it as _)), ..options };
        traced(&format!("compile {}", program.name), &mut || {
            let (backend, lookup) = (device.backend(), Lookup::new(device, program, options));
            let choose = lookup.as_ref().map(|lookup| |tunable| lookup.choose(tunable));
            let tune = options.tune.or(choose.as_ref().map(|it| it as _));
            let (tuned, began) = (Options { tune, ..options }, Instant::now());
            let (plan, mut dump) = Error::catch(|| match &device.settings().dump {
                Some(folder) => {
                    let (plan, dump) = Dump::compile(folder, program, backend, tuned)?;
                    Ok((plan, Some(dump)))
                }
                None => Ok((compile(program, backend.target(), &tuned)?, None)),
            })?;
            if let Some(other) = device.0.stand_in.get().filter(|_| backend.lacks_a_type_of(&plan))
            {
                device.note_fallback(Fallback {
                    function: program.name.clone(),
                    op: None,
                    left_to: other.info().description.clone(),
                    reason: format!("it has a type that {} lacks", device.info().description),
                });
                dump.as_mut().map_or(Ok(()), Dump::update_page)?;
                let real = Self::compile_with(other, program, options)?;
                // SAFETY: it has no commands.
                let shell = unsafe { Self::load(device, &stand_in::shell_of(plan)) }?;
                shell.0.stand_in.get_or_init(|| real);
                return Ok(shell);
            }
            let start = Instant::now();
            // SAFETY: the compiler has just made it for this device.
            let executable = traced("generate code", &mut || unsafe { Self::load(device, &plan) })?;
            dump.as_mut().map_or(Ok(()), |dump| dump.show_loading(start.elapsed(), device))?;
            let Shared { code, tuning, .. } = &*executable.0;
            if let Some(own) = lookup.as_ref().and_then(|it| it.finish(&plan, code, start - began))
            {
                tuning.get_or_init(|| own);
            }
            if let Some(recorder) = &mut *executable.0.recorder.lock() {
                recorder.dump = dump;
            }
            Ok(executable)
        })
    }

    /// Loads a plan without checking it.
    ///
    /// # Safety
    /// The plan must keep to the rules of [`Plan`] and of the kernel IR, as those do that the
    /// compiler makes for the device's target.
    pub unsafe fn load(device: &Device, plan: &Plan) -> Result<Self> {
        static LOADED: AtomicU64 = AtomicU64::new(0);
        let code = Code::load(device, plan, |bytes| Ok(device.upload(bytes)?.block().clone()))?;
        let mut donated = vec![false; plan.parameters.len()];
        for &parameter in &plan.donated {
            donated[parameter] = true;
        }
        device.0.compiles.fetch_add(1, Ordering::Relaxed);
        Ok(Self(Arc::new(Shared {
            device: device.clone(),
            name: plan.name.clone(),
            number: LOADED.fetch_add(1, Ordering::Relaxed),
            parameters: plan.parameters.clone(),
            parameter_bytes: plan.parameters.iter().map(TensorType::bytes).collect(),
            results: plan.results.clone(),
            donated,
            code,
            tuning: OnceLock::new(),
            calls_host: has_command(&plan.commands, |command| {
                matches!(command, Command::Host { .. } | Command::Exchange(_))
            }),
            may_not_end: has_command(&plan.commands, |it| matches!(it, Command::While { .. })),
            cost: add_cost(Cost::default(), &plan.commands),
            stand_in: OnceLock::new(),
            recorder: Mutex::new(device.0.pool.trace.is_some().then(Recorder::default)),
        })))
    }

    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn parameters(&self) -> &[TensorType] {
        &self.0.parameters
    }

    pub fn results(&self) -> &[PlannedResult] {
        &self.0.results
    }

    /// Whether the program overwrites this parameter's memory, or else a copy of it.
    pub fn donates(&self, parameter: usize) -> bool {
        self.0.donated[parameter]
    }

    /// The working memory that a run needs.
    pub fn arena_bytes(&self) -> usize {
        self.0.code.arena_bytes
    }

    pub fn cost(&self) -> Cost {
        self.0.stand_in.get().map_or(self.0.cost, Self::cost)
    }

    /// Times each command of the runs from now on, which slows them a little.
    pub fn start_profile(&self) {
        *self.0.recorder.lock() = Some(Recorder::default());
    }

    /// The times of the runs that have finished since `start_profile`.
    pub fn finish_profile(&self) -> Profile {
        self.0.recorder.lock().take().unwrap_or_default().profile
    }

    /// Starts a run on the device's default stream, with no host callback.
    pub fn run(&self, arguments: Vec<Buffer>) -> Result<Execution> {
        self.run_on(&self.0.device.default_stream()?, arguments, None)
    }

    /// Starts a run. To donate an argument, pass its only handle: memory that another handle can
    /// see is never overwritten. Wrong arguments and a lack of memory are reported at once, and
    /// later errors by the events.
    pub fn run_on(
        &self,
        stream: &Stream,
        mut arguments: Vec<Buffer>,
        host: Option<HostCallback>,
    ) -> Result<Execution> {
        self.run_taking(stream, &mut arguments, RunOptions { host, ..RunOptions::default() })
    }

    /// [`run_on`](Self::run_on), which takes the arguments only if the run starts.
    pub fn run_taking(
        &self,
        stream: &Stream,
        arguments: &mut Vec<Buffer>,
        options: RunOptions<'_>,
    ) -> Result<Execution> {
        self.check(stream, arguments, &options)?;
        let RunOptions {
            host,
            host_only_computes,
            kernels,
            scratch,
            mut communicator,
            is_awaited,
            keeps_subnormals,
            observer,
            ..
        } = options;
        let this = self.0.clone();
        let device = &self.0.device;
        // The streams of peers may be waiting for this run, so it must not wait for their memory.
        let only = communicator.as_ref().map(|_| stream);
        let allocate = |bytes| device.allocate_after(bytes, only);
        // Scratch has the size that the first code needs.
        let mut tuning = match this.tuning.get().filter(|_| scratch.is_none()) {
            Some(it) => it.turn(device, stream, || observer.is_some() || this.is_profiled()),
            None => Turn::default(),
        };
        let code = tuning.code.as_deref().unwrap_or(&this.code);
        let arena = match scratch {
            Some(scratch) => scratch.block.clone(),
            None => stream.arena(code.arena_bytes, || allocate(code.arena_bytes))?,
        };

        let mut parameters = Vec::with_capacity(arguments.len());
        let mut spared = Vec::new();
        let mut allocated = 0;
        let mut allocate = |bytes: usize| allocate(bytes).inspect(|_| allocated += bytes);
        for (parameter, argument) in arguments.iter().enumerate() {
            let block = argument.block();
            block.note_use_on(stream.id());
            let (bytes, wanted) = (argument.bytes(), this.parameter_bytes[parameter]);
            if block.capacity() < wanted
                || this.donated[parameter] && !block.may_overwrite_on(stream.id())
            {
                spared.push(Spared { original: block.clone(), parameter, bytes });
                parameters.push(allocate(wanted)?);
            } else {
                parameters.push(block.clone());
            }
        }
        let mut results = Vec::with_capacity(this.results.len());
        for result in &this.results {
            let block = match result.reuses {
                Some(parameter) => parameters[parameter].clone(),
                None => allocate(result.ty.bytes())?,
            };
            block.note_use_on(stream.id());
            results.push(block);
        }

        let tables = code.tables.as_ref().map(|it| it.hold(device, only)).transpose()?;
        let mut working = Some((tables, device.reserve(code.loaded.working_bytes(), only)?));
        allocated += code.loaded.working_bytes();

        let after = arguments.iter().map(Buffer::ready).filter(|event| event.may_fail());
        let mut turn = scratch.map(|scratch| scratch.last_run.lock());
        let last_run = turn.as_deref().cloned().unwrap_or_default();
        let quick = this.stand_in.get().is_none()
            && (!tuning.is_timed || device.uses_host_memory())
            && if this.calls_host && !host_only_computes {
                // A caller that runs a program itself cannot stop waiting for it.
                is_awaited && !this.may_not_end
            } else {
                is_awaited || code.loaded.returns_quickly()
            };
        let job = Job { quick, after: after.cloned().collect(), turn: last_run, bytes: allocated };
        let blocks = results.clone();
        let done = stream.submit(job, move |queue: &mut dyn Queue| {
            for &Spared { ref original, parameter, bytes } in &spared {
                if bytes > 0 {
                    queue.copy(original.memory(), parameters[parameter].memory(), bytes)?;
                }
            }
            let _working = working.take();
            let communicator = communicator.take().map(Mutex::new);
            tuning.run(queue, |queue, tuned| {
                let code = tuned.unwrap_or(&this.code);
                let run = Run {
                    parameters: &parameters,
                    results: &results,
                    in_place: None,
                    constants: &code.constants,
                    arena: &arena,
                    host: host.as_ref(),
                    kernels: kernels.as_deref(),
                    communicator: communicator.as_ref(),
                    keeps_subnormals,
                    timings: None,
                };
                this.run(queue, code, run, observer.as_ref())
            })?;
            communicator.into_iter().for_each(|communicator| communicator.into_inner().close());
            Ok(())
        });
        device.0.executions.fetch_add(1, Ordering::Relaxed);
        arguments.clear();
        if let Some(last_run) = &mut turn {
            **last_run = done.clone();
        }

        let results = blocks.into_iter().zip(&self.0.results);
        let results = results.map(|(block, of)| Buffer::new(block, of.ty.bytes(), done.clone()));
        Ok(Execution { results: results.collect(), done })
    }

    fn check(&self, stream: &Stream, arguments: &[Buffer], options: &RunOptions) -> Result<()> {
        let Shared { name, parameters, device, .. } = &*self.0;
        let refuse = |why: String| Err(Error::Invalid(format!("cannot run {name}: {why}")));
        if !Arc::ptr_eq(stream.pool(), &device.0.pool) {
            return refuse("the stream belongs to another device".into());
        }
        if let Some(scratch) = options.scratch {
            if !Arc::ptr_eq(scratch.block.pool(), &device.0.pool) {
                return refuse("scratch is on another device".into());
            }
            let (given, needed) = (scratch.bytes(), self.0.code.arena_bytes);
            if given < needed {
                return refuse(format!("scratch has {given} bytes, and needs {needed}"));
            }
        }
        if arguments.len() != parameters.len() {
            return refuse(format!(
                "it takes {} arguments, not {}",
                parameters.len(),
                arguments.len()
            ));
        }
        for (index, (argument, &wanted)) in
            arguments.iter().zip(&self.0.parameter_bytes).enumerate()
        {
            if !Arc::ptr_eq(argument.block().pool(), &device.0.pool) {
                return refuse(format!("argument {index} is on another device"));
            }
            let (bytes, ty) = (argument.bytes(), &parameters[index]);
            if bytes > wanted || bytes < wanted && !options.padded {
                return refuse(format!("argument {index} has {bytes} bytes for a {ty}"));
            }
        }
        Ok(())
    }
}

impl Shared {
    fn is_profiled(&self) -> bool {
        self.recorder.lock().is_some()
    }

    fn run(
        &self,
        queue: &mut dyn Queue,
        code: &Code,
        run: Run<'_>,
        observer: Option<&RunObserver>,
    ) -> Result<()> {
        if let Some(other) = self.stand_in.get() {
            self.device.count_fallback();
            return stand_in::run(other, self.device.backend(), queue, &run);
        }
        if observer.is_none() && !self.is_profiled() {
            return queue.run(&*code.loaded, run);
        }
        let (start, mut profile) = (Instant::now(), Profile::of_one_run());
        queue.run(&*code.loaded, Run { timings: Some(&mut profile), ..run })?;
        if let Some(trace) = &self.device.0.pool.trace {
            trace.run(&self.name, self.number, start, &profile);
        }
        observer.inspect(|observe| observe(profile.timings()));
        self.recorder.lock().as_mut().map_or(Ok(()), |recorder| recorder.add(profile))
    }
}

impl Recorder {
    fn add(&mut self, run: Profile) -> Result<()> {
        // A page leaves out the first of several runs, as `read_trace` does.
        if self.dump.is_some() && self.profile.runs() == 1 && !self.is_warm {
            (self.profile, self.is_warm) = (Profile::default(), true);
        }
        self.profile.merge(run);
        self.dump.as_mut().map_or(Ok(()), |dump| dump.show_times(&self.profile))
    }
}

fn has_command(commands: &[Command], is_it: fn(&Command) -> bool) -> bool {
    commands.iter().any(|command| {
        is_it(command) || command.blocks().into_iter().any(|block| has_command(block, is_it))
    })
}

fn add_cost(total: Cost, commands: &[Command]) -> Cost {
    commands.iter().fold(total, |total, command| match command {
        Command::Launch(Launch { summary, .. }) | Command::Library(LibraryCall { summary, .. }) => {
            Cost {
                flops: total.flops.saturating_add(summary.flops),
                bytes: total.bytes.saturating_add(summary.bytes),
            }
        }
        _ => command.blocks().into_iter().fold(total, add_cost),
    })
}
