//! Kernels that a user writes in a device's own language.

use std::sync::Arc;

use millstream_graph::DType;

use crate::backend::{Memory, Queue};
use crate::stream::Job;
use crate::{Buffer, Device, Error, Result, Stream};

/// The code of one or more kernels.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// For the CPU. A kernel is called once for each group, with its parameters and then the
    /// group's position as three `i32`s. It is compiled as it is, without optimising passes.
    LlvmIr(&'a str),
    /// For CUDA, where NVRTC is installed. A kernel is `extern "C" __global__`.
    CudaC(&'a str),
    Ptx(&'a str),
    /// For wgpu. Parameter `i` is `@group(0) @binding(i)`: a storage buffer, or a uniform scalar.
    Wgsl(&'a str),
    /// Passed through to Vulkan, with parameters bound as for WGSL.
    SpirV(&'a [u32]),
    /// Passed through to Metal. Parameter `i` is `[[buffer(i)]]`.
    Msl(&'a str),
    /// Passed through to Direct3D 12, with the registers that wgpu gives the bindings.
    Hlsl(&'a str),
}

impl Source<'_> {
    /// The error of a device that does not run this language.
    pub fn refused(self, device: &str) -> Error {
        let language = match self {
            Self::LlvmIr(_) => "LLVM IR",
            Self::CudaC(_) => "CUDA C",
            Self::Ptx(_) => "PTX",
            Self::Wgsl(_) => "WGSL",
            Self::SpirV(_) => "SPIR-V",
            Self::Msl(_) => "MSL",
            Self::Hlsl(_) => "HLSL",
        };
        Error::Unsupported(format!("{language} on {device}"))
    }
}

/// What a kernel takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameter {
    /// An array that it only reads.
    Read(DType),
    /// An array that it may read and write.
    Write(DType),
    /// An integer or a real number.
    Scalar(DType),
}

/// How a kernel is called.
#[derive(Clone, Copy, Debug)]
pub struct Signature<'a> {
    pub name: &'a str,
    pub parameters: &'a [Parameter],
    /// The threads of a group, for CUDA and for MSL. The other languages state their own.
    pub threads: [u32; 3],
    /// CUDA's dynamic shared memory.
    pub shared_bytes: usize,
}

/// Source that a back end has accepted.
pub trait LoadedModule: Send + Sync {
    fn kernel(&self, signature: &Signature) -> Result<Arc<dyn LoadedKernel>>;
}

pub trait LoadedKernel: Send + Sync {
    /// The largest grid.
    fn most_groups(&self) -> [u32; 3];

    /// Whether the caller's thread may call [`dispatch`](Self::dispatch).
    fn returns_quickly(&self) -> bool;

    /// The queue is the back end's own, the arguments fit the signature, and the grid is not empty.
    fn dispatch(&self, queue: &mut dyn Queue, groups: [u32; 3], arguments: &[Bound]) -> Result<()>;
}

/// An argument, as a back end gets it.
pub enum Bound<'a> {
    Array {
        memory: &'a dyn Memory,
        bytes: usize,
    },
    /// Its bits, from the lowest on.
    Scalar(u64),
}

/// An argument, as a caller gives it.
pub enum Argument<'a> {
    Read(&'a Buffer),
    /// It is replaced by the kernel's result.
    Write(&'a mut Buffer),
    Scalar(u64),
}

impl Device {
    /// Starts a user's kernel on one of this device's streams. If that fails, nothing has changed.
    ///
    /// # Safety
    /// The kernel and the buffers are this device's, the arguments fit the kernel's signature, and
    /// it keeps to their bounds.
    pub unsafe fn dispatch(
        &self,
        stream: &Stream,
        kernel: &Arc<dyn LoadedKernel>,
        groups: [u32; 3],
        arguments: &mut [Argument],
    ) -> Result<()> {
        let (mut after, mut copies, mut blocks) = (Vec::new(), Vec::new(), Vec::new());
        for argument in arguments.iter() {
            let (buffer, is_written) = match argument {
                Argument::Read(buffer) => (*buffer, false),
                Argument::Write(buffer) => (&**buffer, true),
                &Argument::Scalar(bits) => {
                    blocks.push((None, bits));
                    continue;
                }
            };
            after.push(buffer.ready().clone());
            buffer.block().note_use_on(stream.id());
            let mut block = None;
            if is_written && !buffer.block().may_overwrite_on(stream.id()) {
                let copy = block.insert(self.allocate(buffer.bytes())?);
                copy.note_use_on(stream.id());
                copies.push((buffer.block().clone(), copy.clone(), buffer.bytes()));
            }
            blocks.push((block.or_else(|| Some(buffer.block().clone())), buffer.bytes() as u64));
        }
        let (kernel, bound) = (kernel.clone(), blocks.clone());
        let done = stream.submit(
            Job { quick: kernel.returns_quickly(), after, ..Job::default() },
            move |queue: &mut dyn Queue| {
                for (from, to, bytes) in copies.iter().filter(|(_, _, bytes)| *bytes > 0) {
                    queue.copy(from.memory(), to.memory(), *bytes)?;
                }
                let arguments = bound.iter().map(|(block, number)| match block {
                    Some(block) => Bound::Array { memory: block.memory(), bytes: *number as usize },
                    None => Bound::Scalar(*number),
                });
                kernel.dispatch(queue, groups, &arguments.collect::<Vec<_>>())
            },
        );
        for (argument, (block, _)) in arguments.iter_mut().zip(blocks) {
            if let (Argument::Write(buffer), Some(block)) = (argument, block) {
                **buffer = Buffer::new(block, buffer.bytes(), done.clone());
            }
        }
        Ok(())
    }
}
