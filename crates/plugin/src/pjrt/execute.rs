//! Runs an executable. This is on the path of every call that a user makes.

use std::collections::HashSet;
use std::sync::Arc;

use millstream::{Error, Event, Result};
use millstream_runtime::exchange::Communicator;
use millstream_runtime::{Execution, RunOptions, Stream, in_callback};

use super::abi::{List, Versioned, hand_over};
use super::buffer::Buffer;
use super::client::CPU_PLATFORM;
use super::device::LogicalDevice;
use super::executable::{Executable, Handle, Loaded};
use super::ffi::context::UserData;
use super::ffi::{Card, Invocation, Kernel, Service};
use super::host::Callbacks;
use super::interrupts::{await_run, wait_unless_interrupted};
use super::profiler;

#[repr(C)]
pub struct Options<'a> {
    callbacks: Callbacks,
    launch: i32,
    not_donated: List<i64>,
    user_data: Option<&'a UserData>,
}

/// The lists of lists have an entry for each device, and so has `done` unless it is null.
#[repr(C)]
pub struct Execute<'a> {
    executable: &'a Handle,
    options: *mut Versioned<Options<'a>>,
    arguments: List<*const &'a Buffer>,
    argument_count: usize,
    results: *const *mut *mut Buffer,
    done: *mut *mut Event,
    only_on: Option<&'static LogicalDevice>,
}

/// # Safety
/// The arguments must be as `PJRT_LoadedExecutable_Execute` requires.
pub unsafe fn execute(call: &mut Execute) -> Result<()> {
    let executable = call.executable;
    // SAFETY: the caller's promise.
    let (options, lists) = unsafe { (&*Versioned::open(call.options)?, call.arguments.get()) };
    // SAFETY: the caller's promise.
    let arguments =
        |device: usize| unsafe { List { start: lists[device], length: call.argument_count }.get() };
    // SAFETY: the caller's promise.
    let not_donated = unsafe { options.not_donated.get() };
    // On JAX's own CPU device, a callback's error is raised by the call, and never again.
    let is_awaited = executable.client.platform == CPU_PLATFORM && !options.callbacks.is_empty();
    let is_alone = executable.assignment.ids.len() == 1 && lists.len() == 1;
    let start = |device: usize,
                 loaded: &Loaded,
                 stream: &Stream,
                 mut contents: Vec<millstream::Buffer>,
                 communicator| {
        // This leaves the runtime with the only handles, which lets it overwrite the memory.
        let arguments = arguments(device);
        let donated = executable.donated_now(arguments.len(), not_donated);
        donated.iter().try_for_each(|&parameter| arguments[parameter].delete())?;
        // SAFETY: the caller keeps its callbacks alive until the run is done.
        let serve = || unsafe { options.callbacks.serve(device, loaded.compiled.device().clone()) };
        let mut host = executable.calls_host.then(serve);
        let mut kernels = None;
        if !executable.kernels.is_empty() {
            let device = loaded.compiled.device();
            let invocation = Invocation {
                user_data: options.user_data.cloned().unwrap_or_default(),
                run: options.launch.into(),
                device: loaded.place.hardware_id() as i32,
                threads: device.settings().threads,
                card: loaded.place.card().map(|_| Card::new(device.clone())),
            };
            let service = Arc::new(Service { kernels: executable.kernels.clone(), invocation });
            host = host.map(|others| service.clone().on_host(others));
            kernels = Some(service as _);
        }
        let observer = profiler::observer(loaded.place);
        let is_awaited = is_awaited && is_alone;
        let host_only_computes = is_alone
            && options.callbacks.is_empty()
            && !executable.kernels.iter().any(Kernel::calls_python);
        let options = RunOptions {
            host,
            host_only_computes,
            kernels,
            communicator,
            observer,
            is_awaited,
            ..RunOptions::default()
        };
        let started = loaded.compiled.run_taking(stream, &mut contents, options);
        started.inspect_err(|_| {
            donated
                .iter()
                .for_each(|&parameter| arguments[parameter].restore(contents[parameter].clone()));
        })
    };
    let deliver = |device: usize, place: &LogicalDevice, execution: Execution| {
        let results = execution.results.into_iter().zip(&executable.outputs);
        // SAFETY: the caller has room for each device's outputs, and for its event if it wants one.
        unsafe {
            for (position, (result, shape)) in results.enumerate() {
                let memory = place.memories()[executable.output_memories.positions[position]];
                let result = Buffer::new(memory, shape.clone(), result);
                call.results.add(device).read().add(position).write(result);
            }
            if !call.done.is_null() {
                call.done.add(device).write(hand_over(execution.done));
            }
        }
    };

    if is_alone {
        let loaded = &executable.on(call.only_on)?;
        let contents = loaded.contents(arguments(0))?;
        let run = if is_awaited {
            // With its arguments ready it runs on this thread, where calling Python is cheapest.
            contents.iter().try_for_each(|argument| wait_unless_interrupted(argument.ready()))?;
            // Its callbacks may wait for other threads' programs.
            let stream = loaded.place.device()?.spare_stream()?;
            let run = start(0, loaded, &stream, contents, None)?;
            await_run(&run.done).map(|()| run)?
        } else {
            start(0, loaded, &loaded.place.stream_of_this_thread()?, contents, None)?
        };
        deliver(0, loaded.place, run);
        return Ok(());
    }
    let all = executable.loaded()?;
    if call.only_on.is_some() || lists.len() != all.len() {
        return Err(Error::Invalid(format!(
            "the program must start on all its {} devices",
            all.len()
        )));
    }
    // A deleted argument is noticed before anything is donated or started.
    let contents =
        all.iter().enumerate().map(|(device, loaded)| loaded.contents(arguments(device)));
    let contents = contents.collect::<Result<Vec<_>>>()?;
    // A callback has streams of its own, and the lock's holder may be waiting for it.
    let turn = (!in_callback()).then(|| executable.client.launching.lock());
    let mut communicators = executable.connect()?.into_iter();
    let mut runs: Vec<Execution> = Vec::with_capacity(all.len());
    let mut devices = all.iter().zip(contents).enumerate();
    let started = devices.try_for_each(|(device, (loaded, contents))| {
        let stream = loaded.place.stream()?;
        start(device, loaded, &stream, contents, communicators.next()).map(|run| runs.push(run))
    });
    // This tells the runs that started not to wait for those that did not.
    drop(communicators);
    drop(turn);
    let outcome = started
        .and_then(|()| runs.iter().filter(|_| is_awaited).try_for_each(|run| await_run(&run.done)));
    if outcome.is_err() && executable.calls_host {
        // The caller frees its callbacks as soon as it sees an error.
        runs.iter().for_each(|run| drop(run.done.wait()));
    }
    outcome?;
    runs.into_iter().enumerate().for_each(|(device, run)| deliver(device, all[device].place, run));
    Ok(())
}

impl Loaded {
    fn contents(&self, arguments: &[&Buffer]) -> Result<Vec<millstream::Buffer>> {
        let mut contents = Vec::with_capacity(arguments.len() + 1);
        for argument in arguments {
            contents.push(argument.contents()?);
        }
        contents.extend(self.rank.clone());
        Ok(contents)
    }
}

impl Executable {
    fn connect(&self) -> Result<Vec<Box<dyn Communicator>>> {
        if self.exchanges {
            self.client.cluster.connect(&self.assignment.ids)
        } else {
            Ok(Vec::new())
        }
    }

    /// The parameters that this call gives up.
    fn donated_now(&self, arguments: usize, not_donated: &[i64]) -> Vec<usize> {
        let kept: HashSet<i64> = not_donated.iter().copied().collect();
        let is_given =
            |&parameter: &usize| parameter < arguments && !kept.contains(&(parameter as i64));
        self.donated.iter().copied().filter(is_given).collect()
    }
}
