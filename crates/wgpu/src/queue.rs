//! Runs plans. All of a device's streams feed its one queue, in submissions of bounded length.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;
use millstream_compiler::plan::Span;
use millstream_graph::TensorType;
use millstream_runtime::backend::{Fence, LoadedPlan, Memory, Queue, Run, Timing};
use millstream_runtime::{HostCall, Result};
use wgpu::{CommandEncoder, ComputePass, SubmissionIndex};

use crate::connection::Connection;
use crate::memory::Allocation;
use crate::program::{Dispatches, Program, Step};
use crate::timer::Timer;

/// A run submits this many dispatches at first and twice as many each time after, up to the
/// second number, so that the GPU starts soon and works while the rest are recorded.
const BATCH: (usize, usize) = (32, 256);
/// The unfinished submissions of one run, so that a long loop cannot queue without bound.
const MOST_UNFINISHED: usize = 8;
/// A step's results usually take turns among a few allocations, and each has its bind group.
const KEPT_BIND_GROUPS: usize = 4;

pub struct WgpuQueue {
    connection: Arc<Connection>,
    last: Option<SubmissionIndex>,
}

impl WgpuQueue {
    pub fn new(connection: Arc<Connection>) -> Self {
        Self { connection, last: None }
    }
}

impl Queue for WgpuQueue {
    fn copy(&mut self, from: &dyn Memory, to: &dyn Memory, bytes: usize) -> Result<()> {
        self.connection.checked(|| {
            let mut encoder = self.connection.encoder();
            from.downcast::<Allocation>().copy_to(&mut encoder, to.downcast(), bytes);
            self.last = self.connection.queue.submit([encoder.finish()]);
            Ok(())
        })
    }

    fn run(&mut self, plan: &dyn LoadedPlan, run: Run<'_>) -> Result<()> {
        let (connection, program) = (&*self.connection, plan.downcast::<Program>());
        connection.checked(|| {
            let mut recorder = Recorder {
                connection,
                program,
                timer: run.timings.as_ref().and_then(|_| Timer::new(&connection.device)),
                run,
                batch: Batch::default(),
                batch_length: BATCH.0,
                unfinished: VecDeque::new(),
            };
            let outcome = recorder.steps(&program.steps).and_then(|()| recorder.finish());
            self.last = recorder.unfinished.pop_back().or(self.last.take());
            outcome
        })
    }

    fn fence(&mut self) -> Result<Option<Arc<dyn Fence>>> {
        let fence = |submission| Arc::new(Submitted(self.connection.clone(), submission)) as _;
        Ok(self.last.clone().map(fence))
    }
}

struct Submitted(Arc<Connection>, SubmissionIndex);

impl Fence for Submitted {
    fn wait(&self) -> Result<()> {
        self.0.wait(Some(self.1.clone()))
    }
}

/// Dispatches that are not submitted yet.
#[derive(Default)]
struct Batch {
    /// It must end before its encoder is used again.
    pass: Option<ComputePass<'static>>,
    encoder: Option<CommandEncoder>,
    dispatches: usize,
    work: u64,
}

struct Recorder<'a, 'r> {
    connection: &'a Connection,
    program: &'a Program,
    run: Run<'r>,
    timer: Option<Timer>,
    batch: Batch,
    batch_length: usize,
    unfinished: VecDeque<SubmissionIndex>,
}

impl<'r> Recorder<'_, 'r> {
    fn steps(&mut self, steps: &[Step]) -> Result<()> {
        steps.iter().try_for_each(|step| self.step(step))
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        match step {
            Step::Launch(launch) if self.run.timings.is_some() => self.timed(launch),
            Step::Launch(launch) => self.launch(launch),
            Step::Repeat { count, body } => (0..*count).try_for_each(|_| self.steps(body)),
            Step::While { condition, flag, body } => loop {
                self.steps(condition)?;
                if self.read(*flag, 1)? == [0] {
                    return Ok(());
                }
                self.steps(body)?;
            },
            Step::Case { index, branches } => {
                let bytes = self.read(*index, 4)?;
                let index = u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
                self.steps(&branches[(index as usize).min(branches.len() - 1)])
            }
            Step::Host { channel, inputs, outputs } => self.call_host(*channel, inputs, outputs),
            Step::Exchange(transfer) => {
                self.submit()?;
                let input = self.read(transfer.from, transfer.from.bytes)?;
                let (result, to) = (self.run.exchange_on_host(transfer, &input)?, transfer.to);
                self.memory(&to).write(self.connection, to.offset, &result)
            }
            Step::Await => Ok(()),
        }
    }

    fn take_batch(&mut self) -> Option<CommandEncoder> {
        self.batch.pass = None;
        std::mem::take(&mut self.batch).encoder
    }

    fn submit(&mut self) -> Result<()> {
        let Some(encoder) = self.take_batch() else { return Ok(()) };
        self.batch_length = BATCH.1.min(2 * self.batch_length);
        self.unfinished.extend(self.connection.queue.submit([encoder.finish()]));
        if self.unfinished.len() > MOST_UNFINISHED {
            self.connection.wait(self.unfinished.pop_front())?;
        }
        Ok(())
    }

    /// Submits what is left, and records the times so far.
    fn finish(&mut self) -> Result<()> {
        self.submit()?;
        if let Some((timer, profile)) = self.timer.as_mut().zip(self.run.timings.as_mut()) {
            timer.read(self.connection)?.into_iter().for_each(|timing| profile.push(timing));
        }
        Ok(())
    }

    fn launch(&mut self, launch: &Dispatches) -> Result<()> {
        let bindings = self.bind(launch);
        for (position, &(uniforms, groups)) in launch.each.iter().enumerate() {
            let Batch { pass, encoder, dispatches, work } = &mut self.batch;
            let (is_first, is_last) = (position == 0, position + 1 == launch.each.len());
            // Only a whole pass can be timed.
            pass.take_if(|_| self.timer.is_some());
            let pass = pass.get_or_insert_with(|| {
                let timestamp_writes =
                    self.timer.as_ref().and_then(|it| it.stamps(is_first, is_last));
                let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
                let encoder = encoder.get_or_insert_with(|| self.connection.encoder());
                encoder.begin_compute_pass(&descriptor).forget_lifetime()
            });
            pass.set_pipeline(&self.program.pipelines[launch.pipeline].pipeline);
            pass.set_bind_group(0, &bindings, &[uniforms]);
            pass.dispatch_workgroups(groups, 1, 1);
            *dispatches += 1;
            *work += launch.work;
            if *dispatches >= self.batch_length || *work >= self.connection.capabilities.work_limit
            {
                self.submit()?;
            }
        }
        Ok(())
    }

    fn timed(&mut self, launch: &Dispatches) -> Result<()> {
        let (summary, start) = (launch.summary.clone(), Instant::now());
        self.launch(launch)?;
        if let Some(timer) = &mut self.timer {
            return if timer.note(summary) { self.finish() } else { Ok(()) };
        }
        self.submit()?;
        self.connection.wait(None)?;
        if let Some(profile) = &mut self.run.timings {
            profile.push(Timing { summary, start, duration: start.elapsed() });
        }
        Ok(())
    }

    fn memory(&self, span: &Span) -> &'r Allocation {
        self.run.memory(span.base).downcast()
    }

    fn bind(&self, launch: &Dispatches) -> wgpu::BindGroup {
        let places = || launch.bindings.iter().map(|span| self.memory(span).locate(span.offset));
        let buffers = || places().map(|(buffer, _)| buffer);
        let mut bound = launch.bound.lock();
        if let Some((_, group)) = bound.iter().find(|(before, _)| buffers().eq(before)) {
            return group.clone();
        }
        let ranges = places().zip(launch.bindings.iter().map(|span| span.bytes));
        let ranges =
            [((&self.program.uniforms, 0), launch.uniform_bytes)].into_iter().chain(ranges);
        let group = self.program.pipelines[launch.pipeline].bind(self.connection, ranges);
        bound.truncate(KEPT_BIND_GROUPS - 1);
        bound.insert(0, (buffers().cloned().collect(), group.clone()));
        group
    }

    /// `bytes` is not zero.
    fn read(&mut self, span: Span, bytes: usize) -> Result<Vec<u8>> {
        let (mut contents, pending) = (vec![0; bytes], self.take_batch());
        self.memory(&span).read(self.connection, pending, span.offset, &mut contents)?;
        Ok(contents)
    }

    fn call_host(
        &mut self,
        channel: i64,
        inputs: &[(Span, TensorType)],
        outputs: &[(Span, TensorType)],
    ) -> Result<()> {
        self.submit()?;
        let sent: Vec<_> =
            inputs.iter().map(|(span, ty)| self.read(*span, ty.bytes())).try_collect()?;
        let mut received = outputs.iter().map(|(_, ty)| vec![0; ty.bytes()]).collect_vec();
        self.run.call_host(HostCall {
            channel,
            inputs: inputs.iter().zip(&sent).map(|((_, ty), bytes)| (ty, &bytes[..])).collect(),
            outputs: outputs
                .iter()
                .zip(&mut received)
                .map(|((_, ty), bytes)| (ty, &mut bytes[..]))
                .collect(),
        })?;
        outputs.iter().zip(&received).try_for_each(|((span, _), bytes)| {
            self.memory(span).write(self.connection, span.offset, bytes)
        })
    }
}
