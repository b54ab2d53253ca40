//! Runs plans on a stream: as graphs where it can, and step by step around calls to the host.

use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;
use millstream_compiler::plan::{Span, Summary, Transfer};
use millstream_graph::TensorType;
use millstream_runtime::backend::{ALIGNMENT, Fence, LoadedPlan, Memory, Queue, Run, Timing};
use millstream_runtime::{HostCall, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::device::Shared;
use crate::driver::{Event, Stream};
use crate::memory::{Pinned, address_of};
use crate::replay::Replay;
use crate::steps::{Step, locate};
use crate::transfer::read;

/// Up to this many tasks are cheaper to launch one by one than as a graph.
const MOST_DIRECT_TASKS: usize = 2;

/// A queue keeps no more than this of the host's memory pinned.
const MOST_STAGED_BYTES: usize = 256 << 20;

/// A profile holds the card back now and then, so that it never times a wait for the host.
const TASKS_PER_PAUSE: usize = 32;
const PAUSE_NANOSECONDS: u64 = 800_000;

pub struct CudaPlan {
    steps: Vec<Step>,
    /// For each stretch of steps that has run as a graph, by the address of its first step.
    replays: Mutex<FxHashMap<usize, Replay>>,
    needs_host: bool,
    /// Last, since the libraries' handles in the steps must not outlive its context.
    _device: Arc<Shared>,
}

impl CudaPlan {
    pub fn new(device: &Arc<Shared>, steps: Vec<Step>) -> Self {
        let needs_host = steps.iter().any(|step| step.needs_host(device.uses_mps));
        Self { steps, replays: Mutex::default(), needs_host, _device: device.clone() }
    }
}

impl LoadedPlan for CudaPlan {
    fn returns_quickly(&self) -> bool {
        !self.needs_host
    }
}

pub struct CudaQueue {
    device: Arc<Shared>,
    stream: Stream,
    awaited_upload: Option<Arc<Event>>,
    /// Where host calls find their tensors.
    staging: Option<Pinned>,
}

impl CudaQueue {
    pub fn new(device: &Arc<Shared>) -> Result<Self> {
        let stream = Stream::new(&device.context)?;
        Ok(Self { device: device.clone(), stream, awaited_upload: None, staging: None })
    }

    /// The stream, once it is ordered after all uploads so far.
    pub fn after_uploads(&mut self) -> Result<&Stream> {
        self.await_uploads().map(|()| &self.stream)
    }

    fn await_uploads(&mut self) -> Result<()> {
        let Some(latest) = self.device.transfers.latest_upload() else { return Ok(()) };
        if !self.awaited_upload.as_ref().is_some_and(|awaited| Arc::ptr_eq(awaited, &latest)) {
            self.stream.wait_for(&latest)?;
            self.awaited_upload = Some(latest);
        }
        Ok(())
    }
}

impl Queue for CudaQueue {
    fn copy(&mut self, from: &dyn Memory, to: &dyn Memory, bytes: usize) -> Result<()> {
        let _current = self.device.context.enter()?;
        self.await_uploads()?;
        self.stream.copy(address_of(from), address_of(to), bytes)
    }

    fn run(&mut self, plan: &dyn LoadedPlan, mut run: Run<'_>) -> Result<()> {
        let _current = self.device.context.enter()?;
        self.await_uploads()?;
        let (plan, timings) = (plan.downcast::<CudaPlan>(), run.timings.take());
        let profile = timings.is_some().then(|| Profile::start(&self.stream)).transpose()?;
        let mut runner = Runner { queue: self, plan, run: &run, profile };
        runner.steps(&plan.steps)?;
        if let (Some(profile), Some(timings)) = (runner.profile, timings) {
            self.stream.synchronize()?;
            timings.extend(profile.timings()?);
        }
        Ok(())
    }

    fn fence(&mut self) -> Result<Option<Arc<dyn Fence>>> {
        Ok(Some(Arc::new(self.stream.mark()?)))
    }
}

impl Fence for Event {
    fn wait(&self) -> Result<()> {
        self.synchronize()
    }
}

struct Runner<'a> {
    queue: &'a mut CudaQueue,
    plan: &'a CudaPlan,
    run: &'a Run<'a>,
    profile: Option<Profile>,
}

impl Runner<'_> {
    fn steps(&mut self, steps: &[Step]) -> Result<()> {
        if !self.plan.needs_host {
            return self.stretch(steps);
        }
        let uses_mps = self.queue.device.uses_mps;
        for stretch in steps.chunk_by(|a, b| !a.needs_host(uses_mps) && !b.needs_host(uses_mps)) {
            match stretch {
                [step] if step.needs_host(uses_mps) => self.step(step)?,
                _ => self.stretch(stretch)?,
            }
        }
        Ok(())
    }

    /// Runs steps that do not need the host.
    fn stretch(&mut self, steps: &[Step]) -> Result<()> {
        let is_short =
            steps.len() <= MOST_DIRECT_TASKS && steps.iter().all(|it| matches!(it, Step::Task(_)));
        if is_short || self.profile.is_some() {
            return steps.iter().try_for_each(|step| self.step(step));
        }
        let mut replays = self.plan.replays.lock();
        // One that fails may be half updated, so it is not put back.
        let mut replay = match replays.remove(&steps.as_ptr().addr()) {
            Some(replay) => replay,
            None => Replay::record(&self.queue.device, steps, self.run)?,
        };
        replay.launch(&self.queue.stream, self.run)?;
        replays.insert(steps.as_ptr().addr(), replay);
        Ok(())
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        let stream = &self.queue.stream;
        match step {
            Step::Task(task) => {
                let Some(profile) = &mut self.profile else { return task.launch(stream, self.run) };
                if profile.tasks.len().is_multiple_of(TASKS_PER_PAUSE) {
                    self.queue.device.control()?.pause.launch(stream, 1, &[PAUSE_NANOSECONDS])?;
                }
                let start = stream.mark_time()?;
                task.launch(stream, self.run)?;
                profile.tasks.push((task.summary.clone(), start, stream.mark_time()?));
                Ok(())
            }
            Step::Repeat { count, body } => (0..*count).try_for_each(|_| self.steps(body)),
            Step::While { condition, flag, body } => loop {
                self.steps(condition)?;
                if self.read(*flag)? == [0] {
                    return Ok(());
                }
                self.steps(body)?;
            },
            Step::Case { index, branches } => {
                let index = u32::from_le_bytes(self.read(*index)?) as usize;
                self.steps(&branches[index.min(branches.len() - 1)])
            }
            Step::Host { channel, inputs, outputs } => match self.run.kernel_aliases(*channel) {
                Some(aliases) => self.launch_foreign(*channel, [inputs, outputs], aliases),
                None => self.call_host(*channel, inputs, outputs),
            },
            Step::Exchange(transfer) => self.exchange(transfer),
            Step::Await if self.run.exchanges_gpu_memory() => self.run.finish_exchange(),
            Step::Await => Ok(()),
        }
    }

    fn read<const N: usize>(&self, span: Span) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        read(&self.queue.stream, locate(self.run, span), &mut bytes)?;
        Ok(bytes)
    }

    fn exchange(&mut self, transfer: &Transfer) -> Result<()> {
        let [from, to] = [transfer.from, transfer.to].map(|span| locate(self.run, span));
        if self.run.exchanges_gpu_memory() {
            let after = Arc::new(self.queue.stream.mark()?);
            // SAFETY: the plan leaves this memory alone until the exchange's await.
            return unsafe { self.run.start_exchange(transfer, [from as _, to as _], Some(after)) };
        }
        let mut input = vec![0; transfer.from.bytes];
        read(&self.queue.stream, from, &mut input)?;
        self.queue.device.transfers.upload(to, &self.run.exchange_on_host(transfer, &input)?)?;
        self.queue.await_uploads()
    }

    fn launch_foreign(
        &self,
        channel: i64,
        tensors: [&[(Span, TensorType)]; 2],
        aliases: &[Option<usize>],
    ) -> Result<()> {
        let stream = &self.queue.stream;
        let [mut inputs, outputs] =
            tensors.map(|all| all.iter().map(|&(span, _)| locate(self.run, span)).collect_vec());
        for ((&output, (_, ty)), &alias) in outputs.iter().zip(tensors[1]).zip(aliases) {
            if let Some(operand) = alias {
                stream.copy(std::mem::replace(&mut inputs[operand], output), output, ty.bytes())?;
            }
        }
        self.run.launch(channel, stream.raw().expose_provenance(), [&inputs, &outputs])
    }

    fn call_host(
        &mut self,
        channel: i64,
        inputs: &[(Span, TensorType)],
        outputs: &[(Span, TensorType)],
    ) -> Result<()> {
        let room = |ty: &TensorType| ty.bytes().next_multiple_of(ALIGNMENT);
        let needed = inputs.iter().chain(outputs).map(|(_, ty)| room(ty)).sum();
        let CudaQueue { device, stream, staging, .. } = &mut *self.queue;
        let mut pageable = Vec::new();
        let mut free = if needed > MOST_STAGED_BYTES {
            pageable.resize(needed, 0);
            &mut pageable
        } else {
            let fitting = staging.take().filter(|staging| staging.bytes >= needed);
            let make = || Pinned::new(&device.context, needed.next_power_of_two());
            staging.insert(fitting.map_or_else(make, Ok)?).contents()
        };
        let [mut sent, mut received] = [inputs, outputs].map(|tensors| {
            let mut cut =
                |ty| &mut free.split_off_mut(..room(ty)).expect("it has room")[..ty.bytes()];
            tensors.iter().map(|(_, ty)| (ty, cut(ty))).collect_vec()
        });
        stream.synchronize()?;
        for ((span, _), (_, bytes)) in inputs.iter().zip(&mut sent) {
            read(stream, locate(self.run, *span), bytes)?;
        }
        self.run.call_host(HostCall {
            channel,
            inputs: sent.into_iter().map(|(ty, bytes)| (ty, &*bytes)).collect(),
            outputs: received.iter_mut().map(|(ty, bytes)| (*ty, &mut **bytes)).collect(),
        })?;
        for ((span, _), (_, bytes)) in outputs.iter().zip(&received) {
            device.transfers.upload(locate(self.run, *span), bytes)?;
        }
        self.queue.await_uploads()
    }
}

/// The events on each side of each task.
struct Profile {
    origin: (Event, Instant),
    tasks: Vec<(Arc<Summary>, Event, Event)>,
}

impl Profile {
    fn start(stream: &Stream) -> Result<Self> {
        let event = stream.mark_time()?;
        event.synchronize()?;
        Ok(Self { origin: (event, Instant::now()), tasks: Vec::new() })
    }

    fn timings(self) -> Result<Vec<Timing>> {
        let (origin, instant) = self.origin;
        let timings = self.tasks.into_iter().map(|(summary, start, end)| {
            Ok(Timing {
                summary,
                start: instant + start.since(&origin)?,
                duration: end.since(&start)?,
            })
        });
        timings.collect()
    }
}
