//! Users' kernels, in CUDA C or PTX.

use std::any::Any;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use cudarc::nvrtc::{self, CompileError, CompileOptions};
use itertools::Itertools;
use millstream_runtime::backend::Queue;
use millstream_runtime::custom::{Bound, LoadedKernel, LoadedModule, Parameter, Signature, Source};
use millstream_runtime::{Error, Result};

use crate::device::Shared;
use crate::driver::Check;
use crate::functions::{Function, Module};
use crate::memory::address_of;
use crate::queue::CudaQueue;

struct UserModule(Arc<Shared>, Arc<Module>);

struct UserKernel {
    device: Arc<Shared>,
    function: Function,
    threads: [u32; 3],
}

pub fn compile(device: &Arc<Shared>, source: Source) -> Result<Box<dyn LoadedModule>> {
    let ptx = match source {
        Source::CudaC(text) | Source::Ptx(text) if text.contains('\0') => {
            return Err(Error::Invalid("the source holds a zero byte".into()));
        }
        Source::CudaC(text) => to_ptx(text, device.compiler.architecture.0)?,
        Source::Ptx(text) => text.into(),
        other => return Err(other.refused("cuda")),
    };
    let cubin = device.compiler.assemble(ptx).map_err(|error| Error::Invalid(error.to_string()))?;
    Ok(Box::new(UserModule(device.clone(), Module::load(&device.context, &cubin)?)))
}

fn to_ptx(source: &str, architecture: u32) -> Result<String> {
    crate::libraries::find::preload(&["cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12"]);
    // SAFETY: loading the library runs only its own initialisers.
    if !unsafe { nvrtc::sys::is_culib_present() } {
        return Err(Error::Unavailable("CUDA C needs NVRTC, which is not installed".into()));
    }
    let options = vec![format!("--gpu-architecture=compute_{architecture}")];
    match nvrtc::compile_ptx_with_opts(
        source,
        CompileOptions { options, name: Some("source".into()), ..CompileOptions::default() },
    ) {
        Ok(ptx) => Ok(ptx.to_src()),
        Err(CompileError::CompileError { log, .. }) => {
            Err(Error::Invalid(log.to_string_lossy().into()))
        }
        Err(other) => Err(Error::Device(format!("NVRTC failed: {other}"))),
    }
}

impl LoadedModule for UserModule {
    fn kernel(
        &self,
        &Signature { name, parameters, threads, shared_bytes }: &Signature,
    ) -> Result<Arc<dyn LoadedKernel>> {
        let _current = self.0.context.enter()?;
        let total = threads.iter().fold(1u32, |total, &size| total.saturating_mul(size));
        if !(1..=1024).contains(&total) || threads[2] > 64 || shared_bytes > i32::MAX as usize {
            return Err(Error::Invalid(format!(
                "{name} cannot have {threads:?} threads and {shared_bytes} shared bytes"
            )));
        }
        let function = self
            .1
            .function(name, total, shared_bytes)
            .map_err(|error| Error::Invalid(format!("{name}: {error}")))?;
        let handle = function.describe(1, &[], |launch| launch.func);
        let defined = (0..).map_while(|index| {
            let (mut offset, mut bytes) = (0, 0);
            // SAFETY: the function is loaded. Asking past its last parameter is an ordinary error.
            let status = unsafe { sys::cuFuncGetParamInfo(handle, index, &mut offset, &mut bytes) };
            (status == CUresult::CUDA_SUCCESS).then_some(bytes)
        });
        let size = |parameter: &Parameter| {
            if let Parameter::Scalar(dtype) = parameter { dtype.bytes() } else { 8 }
        };
        let (defined, declared) =
            (defined.collect_vec(), parameters.iter().map(size).collect_vec());
        if defined != declared {
            return Err(Error::Invalid(format!(
                "{name} takes parameters of {defined:?} bytes, and its signature needs {declared:?}"
            )));
        }
        Ok(Arc::new(UserKernel { device: self.0.clone(), function, threads }))
    }
}

impl LoadedKernel for UserKernel {
    fn most_groups(&self) -> [u32; 3] {
        [i32::MAX as u32, 65_535, 65_535]
    }

    fn returns_quickly(&self) -> bool {
        true
    }

    fn dispatch(
        &self,
        queue: &mut dyn Queue,
        [x, y, z]: [u32; 3],
        arguments: &[Bound],
    ) -> Result<()> {
        let _current = self.device.context.enter()?;
        let queue: &mut CudaQueue =
            (queue as &mut dyn Any).downcast_mut().expect("the queue belongs to this back end");
        let (stream, [across, down, deep]) = (queue.after_uploads()?.raw(), self.threads);
        let values = arguments.iter().map(|argument| match *argument {
            Bound::Array { memory, .. } => address_of(memory),
            Bound::Scalar(bits) => bits,
        });
        // SAFETY: there is a value for each parameter, whose low bytes the driver reads, and the
        // user has vouched for the kernel.
        let status = self.function.describe(1, &values.collect_vec(), |launch| unsafe {
            sys::cuLaunchKernel(
                launch.func,
                x,
                y,
                z,
                across,
                down,
                deep,
                launch.sharedMemBytes,
                stream,
                launch.kernelParams,
                null_mut(),
            )
        });
        status.check("launch a kernel")
    }
}
