//! An open adapter: its memory, and how its errors come back.

use std::sync::{Arc, OnceLock, mpsc};

use millstream_compiler::{Plan, Target};
use millstream_kernel::Kernel;
use millstream_runtime::backend::{Backend, Listing, LoadedPlan, Memory, Queue};
use millstream_runtime::{DeviceInfo, Error, Result};
use wgpu::{BufferUsages, COPY_BUFFER_ALIGNMENT, ErrorFilter};

use crate::adapter::Capabilities;
use crate::pipelines::Pipelines;
use crate::program::Program;
use crate::queue::WgpuQueue;
use crate::wgsl::{self, Dialect};

/// Shaders count elements in 32 bits.
const LARGEST_ALLOCATION: u64 = 1 << 32;

/// The most that one transfer stages at a time.
const STAGING_BYTES: usize = 64 << 20;

pub struct WgpuDevice {
    info: DeviceInfo,
    target: Target,
    connection: Arc<Connection>,
}

/// What the device's plans and queues share.
pub struct Connection {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub capabilities: Capabilities,
    pub pipelines: Pipelines,
    /// Why the device can no longer be used.
    lost: Arc<OnceLock<String>>,
}

pub struct Allocation(pub wgpu::Buffer);

impl Memory for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // Bind groups that are kept for another run must not keep the memory.
        self.0.destroy();
    }
}

pub fn buffer_of(memory: &dyn Memory) -> &wgpu::Buffer {
    &memory.downcast::<Allocation>().0
}

pub fn listings(kernel: &Kernel, dialect: Dialect) -> Vec<Listing> {
    let text = wgsl::emit(kernel, &vec![1; kernel.buffers.len()], dialect);
    vec![Listing { extension: "wgsl", text }]
}

impl WgpuDevice {
    pub fn new(
        info: DeviceInfo,
        device: wgpu::Device,
        queue: wgpu::Queue,
        capabilities: Capabilities,
        threads: usize,
    ) -> Self {
        let lost = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (lost.clone(), lost.clone());
        device.set_device_lost_callback(move |_, why| drop(on_loss.set(why)));
        device.on_uncaptured_error(Arc::new(move |error| drop(on_error.set(error.to_string()))));
        let (target, pipelines) = (capabilities.target(), Pipelines::new(threads));
        let connection = Arc::new(Connection { device, queue, capabilities, pipelines, lost });
        Self { info, target, connection }
    }
}

impl Connection {
    /// Runs `work`, and also gives an error that wgpu reports meanwhile.
    fn capture<T>(&self, work: impl FnOnce() -> T) -> (T, Option<wgpu::Error>) {
        let filters = [ErrorFilter::Internal, ErrorFilter::Validation, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let value = work();
        let errors = scopes.into_iter().rev().map(|scope| pollster::block_on(scope.pop()));
        (value, errors.fold(None, Option::or))
    }

    /// Runs `work`, and fails if it does, if wgpu reports an error, or if the device is lost.
    pub fn checked<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (outcome, error) = self.capture(work);
        if let Some(why) = self.lost.get() {
            return Err(Error::Device(format!("the GPU was lost: {why}")));
        }
        let value = outcome?;
        error.map_or(Ok(value), |error| Err(failure(error)))
    }

    /// Waits for a submission, or without one for all.
    pub fn wait(&self, submission: Option<wgpu::SubmissionIndex>) -> Result<()> {
        let wait = wgpu::PollType::Wait { submission_index: submission, timeout: None };
        self.checked(|| self.device.poll(wait).map(drop).map_err(failure))
    }

    fn create_buffer(&self, size: u64, usage: BufferUsages) -> wgpu::Buffer {
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.device.create_buffer(&descriptor)
    }

    /// A uniform buffer with these contents.
    pub fn uniforms(&self, contents: &[u8]) -> Result<wgpu::Buffer> {
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
        let buffer = self.checked(|| Ok(self.create_buffer(contents.len() as u64, usage)))?;
        self.write(&buffer, 0, contents)?;
        Ok(buffer)
    }

    /// Writes after all work submitted so far. It may overwrite the rest of the last word.
    pub fn write(&self, to: &wgpu::Buffer, offset: usize, from: &[u8]) -> Result<()> {
        for (offset, from) in
            (offset as u64..).step_by(STAGING_BYTES).zip(from.chunks(STAGING_BYTES))
        {
            self.checked(|| {
                let (words, rest) = from.as_chunks::<{ COPY_BUFFER_ALIGNMENT as usize }>();
                self.queue.write_buffer(to, offset, words.as_flattened());
                if !rest.is_empty() {
                    let mut last = [0; COPY_BUFFER_ALIGNMENT as usize];
                    last[..rest.len()].copy_from_slice(rest);
                    self.queue.write_buffer(to, offset + (from.len() - rest.len()) as u64, &last);
                }
                self.queue.submit([]);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Reads after all work submitted so far.
    pub fn read(&self, from: &wgpu::Buffer, offset: usize, to: &mut [u8]) -> Result<()> {
        for (offset, to) in
            (offset as u64..).step_by(STAGING_BYTES).zip(to.chunks_mut(STAGING_BYTES))
        {
            self.checked(|| {
                let skipped = offset % COPY_BUFFER_ALIGNMENT;
                let size = (skipped + to.len() as u64).next_multiple_of(COPY_BUFFER_ALIGNMENT);
                let staging =
                    self.create_buffer(size, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
                let mut encoder = self.device.create_command_encoder(&Default::default());
                encoder.copy_buffer_to_buffer(from, offset - skipped, &staging, 0, size);
                let (sender, mapped) = mpsc::channel();
                encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Read, .., move |outcome| {
                    drop(sender.send(outcome));
                });
                self.wait(self.queue.submit([encoder.finish()]))?;
                mapped.recv().map_err(failure)?.map_err(failure)?;
                let view = staging.get_mapped_range(..).map_err(failure)?;
                to.copy_from_slice(&view[skipped as usize..][..to.len()]);
                Ok(())
            })?;
        }
        Ok(())
    }
}

fn failure(error: impl std::fmt::Display) -> Error {
    Error::Device(format!("wgpu: {error}"))
}

impl Backend for WgpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Box<dyn Memory>>> {
        let connection = &self.connection;
        if bytes as u64 > connection.device.limits().max_buffer_size.min(LARGEST_ALLOCATION) {
            return Ok(None);
        }
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        match connection.capture(|| connection.create_buffer(bytes as u64, usage)) {
            (buffer, None) => Ok(Some(Box::new(Allocation(buffer)))),
            (_, Some(wgpu::Error::OutOfMemory { .. })) => Ok(None),
            (_, Some(error)) => Err(failure(error)),
        }
    }

    fn write(&self, to: &dyn Memory, from: &[u8]) -> Result<()> {
        self.connection.write(buffer_of(to), 0, from)
    }

    fn read(&self, from: &dyn Memory, offset: usize, to: &mut [u8]) -> Result<()> {
        self.connection.read(buffer_of(from), offset, to)
    }

    fn load(&self, plan: &Plan) -> Result<Box<dyn LoadedPlan>> {
        Ok(Box::new(Program::load(&self.connection, plan)?))
    }

    fn new_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(WgpuQueue(self.connection.clone())))
    }

    fn listings(&self, kernel: &Kernel) -> Result<Vec<Listing>> {
        Ok(listings(kernel, self.connection.capabilities.dialect))
    }
}
