//! Runs plans. All of a device's streams feed its one queue, in submissions of bounded length.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;
use millstream_compiler::plan::Span;
use millstream_graph::TensorType;
use millstream_runtime::backend::{Fence, LoadedPlan, Memory, Queue, Run, Timing};
use millstream_runtime::{HostCall, Result};

use crate::device::{Connection, buffer_of};
use crate::program::{Dispatches, Program, Step, WORK_LIMIT};

pub struct WgpuQueue(pub Arc<Connection>);

impl Queue for WgpuQueue {
    fn copy(&mut self, from: &dyn Memory, to: &dyn Memory, bytes: usize) -> Result<()> {
        self.0.checked(|| {
            let mut encoder = self.0.device.create_command_encoder(&Default::default());
            let size = (bytes as u64).next_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT);
            encoder.copy_buffer_to_buffer(buffer_of(from), 0, buffer_of(to), 0, size);
            self.0.queue.submit([encoder.finish()]);
            Ok(())
        })
    }

    fn run(&mut self, plan: &dyn LoadedPlan, run: Run<'_>) -> Result<()> {
        let (connection, program) = (&*self.0, plan.downcast::<Program>());
        let mut recorder =
            Recorder { connection, program, run, open: None, work: 0, submitted: None };
        connection.checked(|| {
            recorder.steps(&program.steps)?;
            recorder.submit()
        })
    }

    fn fence(&mut self) -> Result<Option<Arc<dyn Fence>>> {
        let submission = self.0.checked(|| Ok(self.0.queue.submit([])))?;
        Ok(Some(Arc::new(Submitted(self.0.clone(), submission))))
    }
}

struct Submitted(Arc<Connection>, Option<wgpu::SubmissionIndex>);

impl Fence for Submitted {
    fn wait(&self) -> Result<()> {
        self.0.wait(self.1.clone())
    }
}

struct Recorder<'a, 'r> {
    connection: &'a Connection,
    program: &'a Program,
    run: Run<'r>,
    /// The dispatches that are not submitted yet, and their work.
    open: Option<(wgpu::ComputePass<'static>, wgpu::CommandEncoder)>,
    work: u64,
    submitted: Option<wgpu::SubmissionIndex>,
}

impl Recorder<'_, '_> {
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
        }
    }

    /// Waits for the submission before, so that a long loop cannot queue without bound.
    fn submit(&mut self) -> Result<()> {
        let Some((pass, encoder)) = self.open.take() else { return Ok(()) };
        drop(pass);
        self.work = 0;
        let submission = self.connection.queue.submit([encoder.finish()]);
        match std::mem::replace(&mut self.submitted, submission) {
            None => Ok(()),
            before => self.connection.wait(before),
        }
    }

    fn launch(&mut self, launch: &Dispatches) -> Result<()> {
        let bindings = self.bind(launch);
        for &(uniforms, groups) in &launch.each {
            let (pass, _) = self.open.get_or_insert_with(|| {
                let mut encoder =
                    self.connection.device.create_command_encoder(&Default::default());
                (encoder.begin_compute_pass(&Default::default()).forget_lifetime(), encoder)
            });
            pass.set_pipeline(&self.program.pipelines[launch.pipeline].pipeline);
            pass.set_bind_group(0, &bindings, &[uniforms]);
            pass.dispatch_workgroups(groups, 1, 1);
            self.work += launch.work;
            if self.work >= WORK_LIMIT {
                self.submit()?;
            }
        }
        Ok(())
    }

    fn timed(&mut self, launch: &Dispatches) -> Result<()> {
        let drain = |this: &mut Self| {
            this.submit()?;
            this.connection.wait(None)
        };
        drain(self)?;
        let start = Instant::now();
        self.launch(launch)?;
        drain(self)?;
        if let Some(timings) = &mut self.run.timings {
            timings.push(Timing {
                summary: launch.summary.clone(),
                start,
                duration: start.elapsed(),
            });
        }
        Ok(())
    }

    fn bind(&self, launch: &Dispatches) -> wgpu::BindGroup {
        let buffers = || launch.bindings.iter().map(|span| buffer_of(self.run.memory(span.base)));
        let mut bound = launch.bound.lock();
        if let Some((_, group)) = bound.as_ref().filter(|(before, _)| buffers().eq(before)) {
            return group.clone();
        }
        let ranges =
            buffers().zip(&launch.bindings).map(|(buffer, span)| (buffer, span.offset, span.bytes));
        let ranges = [(&self.program.uniforms, 0, launch.uniform_bytes)].into_iter().chain(ranges);
        let entries = (0..).zip(ranges).map(|(binding, (buffer, offset, bytes))| {
            let range = wgpu::BufferBinding {
                buffer,
                offset: offset as u64,
                size: NonZeroU64::new(bytes as u64),
            };
            wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
        });
        let group = self.connection.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.program.pipelines[launch.pipeline].layout,
            entries: &entries.collect_vec(),
        });
        *bound = Some((buffers().cloned().collect(), group.clone()));
        group
    }

    fn read(&mut self, span: Span, bytes: usize) -> Result<Vec<u8>> {
        self.submit()?;
        let mut contents = vec![0; bytes];
        self.connection.read(buffer_of(self.run.memory(span.base)), span.offset, &mut contents)?;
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
            self.connection.write(buffer_of(self.run.memory(span.base)), span.offset, bytes)
        })
    }
}
