//! The CPU as a device.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use millstream_compiler::target::{Cpu, Machine};
use millstream_compiler::{Plan, Target};
use millstream_kernel::Kernel;
use millstream_runtime::backend::{Backend, Listing, LoadedPlan, Memory, Queue};
use millstream_runtime::cache::KernelCache;
use millstream_runtime::custom::{LoadedModule, Source};
use millstream_runtime::{
    Device, DeviceDetails, DeviceInfo, DeviceKind, Feature, Result, Settings,
};

use crate::code::{self, Code};
use crate::execute::{self, CpuQueue};
use crate::llvm::{self, Llvm};
use crate::memory::{HostMemory, address_of};
use crate::program::Program;
use crate::threads::ThreadPool;
use crate::{Isa, compile, custom, host, library, peak};

struct CpuBackend {
    info: DeviceInfo,
    target: Target,
    isa: Isa,
    settings: Settings,
    llvm: Option<PathBuf>,
    cache: KernelCache<Code>,
    threads: Arc<ThreadPool>,
    peak_flops: OnceLock<Option<f64>>,
}

/// Opens this machine's processor.
pub fn open(settings: &Settings) -> Result<Device> {
    let isa = Isa::host()?;
    open_with(settings, isa, host::machine(isa, settings.threads))
}

/// Opens this machine's processor, to run `isa` and be scheduled for as if it were `machine`.
/// Any `machine` gives right results on any instruction set.
pub fn open_with(settings: &Settings, isa: Isa, machine: Cpu) -> Result<Device> {
    if !isa.runs_here() {
        let why = format!("this processor does not run {}", isa.name());
        return Err(millstream_runtime::Error::Unavailable(why));
    }
    let llvm = llvm::path(settings);
    let llvm_size = llvm.as_ref().and_then(|path| path.metadata().ok()).map(|file| file.len());
    let mut target = target(machine);
    target.libraries.take_if(|_| !settings.libraries);
    let backend = CpuBackend {
        info: info(settings, isa),
        target,
        isa,
        settings: settings.clone(),
        cache: KernelCache::new(settings, (isa, &llvm, llvm_size)),
        llvm,
        threads: Arc::new(ThreadPool::new(settings.threads)),
        peak_flops: OnceLock::new(),
    };
    Device::new(backend, settings)
}

pub fn list(settings: &Settings) -> Result<Vec<DeviceInfo>> {
    Ok(vec![info(settings, Isa::host()?)])
}

fn info(settings: &Settings, isa: Isa) -> DeviceInfo {
    let memory_bytes = host::memory_bytes();
    DeviceInfo {
        kind: DeviceKind::Cpu,
        name: "cpu".into(),
        description: host::description(isa, settings.threads),
        memory_bytes: Some(memory_bytes),
        peak_flops: None,
        details: DeviceDetails {
            api: isa.name().into(),
            largest_buffer_bytes: memory_bytes,
            max_threads: 1,
            integrated: true,
            headless: Some(true),
            features: vec![Feature::F64, Feature::Int64, Feature::UnifiedMemory],
            ..DeviceDetails::default()
        },
    }
}

pub fn target(machine: Cpu) -> Target {
    Target { machine: Machine::Cpu(machine), libraries: Some(Arc::new(library::Routines)) }
}

impl CpuBackend {
    fn code(&self, kernels: &[Kernel]) -> Result<Vec<Arc<Code>>> {
        let compile = |kernels: &[&Kernel]| {
            let llvm = Llvm::get(self.llvm.as_deref())?;
            compile::images(llvm, self.isa, kernels, self.settings.threads)
        };
        self.cache.get_or_compile(kernels, compile, code::load)
    }
}

// SAFETY: allocations are whole, and all work is done by the time that its call returns.
unsafe impl Backend for CpuBackend {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Box<dyn Memory>>> {
        Ok(HostMemory::new(bytes).map(|memory| Box::new(memory) as _))
    }

    fn write(&self, to: &dyn Memory, from: &[u8]) -> Result<()> {
        // SAFETY: the runtime passes idle memory that is large enough.
        unsafe { execute::copy(&self.threads, from.as_ptr(), address_of(to), from.len()) };
        Ok(())
    }

    fn read(&self, from: &dyn Memory, offset: usize, to: &mut [u8]) -> Result<()> {
        // SAFETY: the runtime has checked the range, and waited for its writers.
        unsafe {
            execute::copy(&self.threads, address_of(from).add(offset), to.as_mut_ptr(), to.len());
        }
        Ok(())
    }

    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    fn return_freed_memory(&self) {
        // SAFETY: it has no preconditions.
        unsafe { libc::malloc_trim(0) };
    }

    fn load(&self, plan: &Plan) -> Result<Box<dyn LoadedPlan>> {
        Ok(Box::new(Program::new(plan, self.code(&plan.kernels)?, &self.threads)?))
    }

    /// LLVM sets up some of its state only when it first compiles.
    fn load_compiler(&self) {
        if let Ok(llvm) = Llvm::get(self.llvm.as_deref()) {
            _ = compile::images(llvm, self.isa, &[&peak::kernel(self.isa)], 1);
        }
    }

    fn peak_flops(&self) -> Option<f64> {
        *self.peak_flops.get_or_init(|| {
            let code = self.code(&[peak::kernel(self.isa)]).ok()?;
            Some(peak::measure(self.isa, &code[0], &self.threads))
        })
    }

    fn compile_source(&self, source: Source<'_>) -> Result<Box<dyn LoadedModule>> {
        let Source::LlvmIr(text) = source else { return Err(source.refused("cpu")) };
        let llvm = Llvm::get(self.llvm.as_deref())?;
        Ok(Box::new(custom::Module::compile(llvm, self.isa, text, self.threads.clone())?))
    }

    fn new_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CpuQueue::new(self.threads.clone())))
    }

    fn listings(&self, kernel: &Kernel) -> Result<Vec<Listing>> {
        compile::listings(&self.settings, self.isa, kernel)
    }
}
