//! A card as the runtime sees it.

use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use millstream_compiler::plan::LibraryCall;
use millstream_compiler::target::{Figures, Gpu, Machine, TensorCores};
use millstream_compiler::{Plan, Target};
use millstream_kernel::Kernel;
use millstream_runtime::backend::{Backend, Listing, LoadedPlan, Memory, Queue};
use millstream_runtime::custom::{LoadedModule, Source};
use millstream_runtime::{
    Device, DeviceDetails, DeviceInfo, DeviceKind, Error, Feature, Result, Settings,
};
use parking_lot::Mutex;

use crate::control::Control;
use crate::driver::{self, Card, Check, Context, Stream};
use crate::functions::{self, Compiler};
use crate::libraries::{Installed, Routine};
use crate::memory::{Allocation, Pinned, address_of};
use crate::ptx::Architecture;
use crate::queue::{CudaPlan, CudaQueue};
use crate::transfer::Transfers;

/// A card that drives a display ends kernels that run for seconds. A trip takes some microseconds.
const WATCHDOG_TRIPS: u64 = 1 << 14;

/// The cards that are recent enough to use.
pub fn list() -> Result<Vec<DeviceInfo>> {
    let cards = Card::all()?.into_iter().enumerate();
    let usable = cards.filter(|&(_, card)| architecture(card).is_ok());
    usable.map(|(index, card)| describe(card, index)).collect()
}

/// Why none of the machine's cards can be used, if it has some and none can.
pub fn refusal() -> Option<String> {
    let error = match Card::all() {
        Ok(cards) if cards.iter().any(|&card| architecture(card).is_ok()) => return None,
        Ok(cards) => architecture(*cards.first()?).err()?,
        Err(_) if !driver::is_installed() || driver::sees_no_card() => return None,
        Err(error) => error,
    };
    Some(error.to_string())
}

/// What libraries choose their kernels by.
pub struct Properties {
    /// Such as 13000, for CUDA 13.0.
    pub driver: i32,
    pub architecture: Architecture,
    pub multiprocessors: usize,
    /// The most that a group can be given.
    pub shared_bytes: usize,
}

pub fn properties(index: usize) -> Result<Properties> {
    let card = find_card(index)?;
    Ok(Properties {
        driver: driver::start()?,
        architecture: architecture(card)?,
        multiprocessors: card.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes: card
            .attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
    })
}

fn find_card(index: usize) -> Result<Card> {
    let cards = Card::all()?;
    let missing = || format!("there is no cuda:{index}: the driver lists {} devices", cards.len());
    cards.get(index).copied().ok_or_else(|| Error::Unavailable(missing()))
}

pub fn open(settings: &Settings, index: usize) -> Result<Device> {
    open_card(settings, index, false)
}

/// Like [`open`], but it keeps to what the Multi-Process Service allows, even if that is not in use.
pub fn open_as_under_mps(settings: &Settings, index: usize) -> Result<Device> {
    open_card(settings, index, true)
}

fn open_card(settings: &Settings, index: usize, assume_mps: bool) -> Result<Device> {
    let card = find_card(index)?;
    let Properties { architecture, multiprocessors, shared_bytes, .. } = properties(index)?;
    let mut machine = machine(architecture, multiprocessors, shared_bytes);
    if let Machine::Gpu(gpu) = &mut machine
        && card.attribute(Attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0
    {
        gpu.watchdog_trips = Some(WATCHDOG_TRIPS);
    }
    let context = Context::new(card)?;
    let compiler = Arc::new(Compiler::new(&context, architecture, settings)?);
    let libraries = settings.libraries.then(|| Arc::new(Installed::new(&context, &compiler)));
    let target = Target { machine, libraries: libraries.clone().map(|it| it as _) };
    let shared = Arc::new(Shared {
        compiler,
        transfers: Transfers::new(&context)?,
        capturing: Mutex::new(Stream::new(&context)?),
        uses_mps: assume_mps || card.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED)? != 0,
        control: OnceLock::new(),
        libraries,
        context,
    });
    Device::new(Cuda { info: describe(card, index)?, target, shared }, settings)
}

/// What the compiler knows about a card.
pub fn machine(architecture: Architecture, multiprocessors: usize, shared_bytes: usize) -> Machine {
    let tensor_cores = match architecture {
        Architecture::HOPPER => Some(TensorCores::Asynchronous),
        _ => (architecture >= Architecture::AMPERE).then_some(TensorCores::Synchronous),
    };
    Machine::Gpu(Gpu {
        multiprocessors,
        subgroup: Some(32),
        max_threads: 1024,
        shared_bytes,
        // A launch has 4 KiB for addresses and arguments.
        max_buffers: 400,
        watchdog_trips: None,
        data_dependent_barriers: true,
        wide_atomics: true,
        matrices: None,
        fast_functions: tensor_cores.is_some(),
        allocation_bytes: None,
        figures: Figures::CUDA,
        tensor_cores,
    })
}

/// An H100 with no libraries, for showing code where there is no card.
pub fn example_target() -> Target {
    Target { machine: machine(Architecture::HOPPER, 132, 227 << 10), libraries: None }
}

/// A kernel's code for [`example_target`].
pub fn listings(kernel: &Kernel) -> Vec<Listing> {
    listings_for(Architecture::HOPPER, kernel)
}

fn listings_for(architecture: Architecture, kernel: &Kernel) -> Vec<Listing> {
    let text = functions::source(architecture, kernel);
    let sass = crate::sass::disassemble(&text).map(|text| Listing { extension: "sass", text });
    [Listing { extension: "ptx", text }].into_iter().chain(sass).collect()
}

fn architecture(card: Card) -> Result<Architecture> {
    let major = card.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = card.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let architecture = Architecture((10 * major + minor) as u32);
    if architecture < Architecture::TURING {
        return Err(Error::Unavailable(format!(
            "{} has compute capability {major}.{minor}, and 7.5 or later is needed",
            card.name()?
        )));
    }
    Ok(architecture)
}

fn describe(card: Card, index: usize) -> Result<DeviceInfo> {
    let units = if architecture(card)? <= Architecture::AMPERE { 64 } else { 128 };
    let units = units * card.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let kilohertz = card.attribute(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?;
    Ok(DeviceInfo {
        kind: DeviceKind::Cuda,
        name: format!("cuda:{index}"),
        description: card.name()?,
        memory_bytes: Some(card.memory_bytes()?),
        peak_flops: Some(2e3 * (units * kilohertz) as f64),
        details: details(card)?,
    })
}

fn details(card: Card) -> Result<DeviceDetails> {
    let (driver, architecture) = (driver::start()?, architecture(card)?);
    let has = |attribute| card.attribute(attribute).is_ok_and(|value| value != 0);
    let mut features =
        vec![Feature::F64, Feature::Int64, Feature::Subgroups, Feature::PinnedMemory];
    features.extend((architecture >= Architecture::AMPERE).then_some(Feature::TensorCores));
    // Without this, the host may not touch managed memory while any kernel runs.
    features.extend(
        has(Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)
            .then_some(Feature::UnifiedMemory),
    );
    let kilohertz = card.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
    let bits = card.attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?;
    Ok(DeviceDetails {
        api: format!(
            "CUDA {}.{}, compute capability {}.{}",
            driver / 1000,
            driver % 1000 / 10,
            architecture.0 / 10,
            architecture.0 % 10
        ),
        largest_buffer_bytes: card.memory_bytes()?,
        max_threads: card.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
        integrated: has(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED),
        headless: Some(!has(Attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)),
        features,
        // It is -1 on a system without NUMA.
        numa_node: card
            .attribute(Attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID)
            .ok()
            .filter(|&node| node as i32 >= 0),
        // There are two transfers in each cycle.
        bandwidth: Some(2e3 * (kilohertz * bits / 8) as f64),
    })
}

struct Cuda {
    info: DeviceInfo,
    target: Target,
    shared: Arc<Shared>,
}

/// What a card's queues and plans have in common.
pub struct Shared {
    pub context: Arc<Context>,
    pub compiler: Arc<Compiler>,
    pub transfers: Transfers,
    /// It never runs anything: library calls are recorded from it.
    pub capturing: Mutex<Stream>,
    /// Whether the card is shared through the Multi-Process Service.
    pub uses_mps: bool,
    control: OnceLock<Result<Control>>,
    libraries: Option<Arc<Installed>>,
}

impl Shared {
    pub fn control(&self) -> Result<&Control> {
        let control = self.control.get_or_init(|| Control::load(&self.context));
        control.as_ref().map_err(Error::clone)
    }

    pub fn routine(&self, call: &LibraryCall) -> Result<Arc<dyn Routine>> {
        let inputs: Vec<_> = call.inputs.iter().map(|(_, ty)| ty).collect();
        let routine = self.libraries.as_ref().and_then(|it| it.routine(&call.op, &inputs));
        routine.ok_or_else(|| Error::Internal(format!("no library has {}", call.summary.label)))
    }
}

// SAFETY: allocations are whole, and a queue's fence follows all the work on its stream.
unsafe impl Backend for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Box<dyn Memory>>> {
        Ok(Allocation::new(&self.shared.context, bytes)?.map(|memory| Box::new(memory) as _))
    }

    fn allocate_unified(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        if !self.info.details.features.contains(&Feature::UnifiedMemory) {
            return Err(Error::Unsupported(format!("unified memory on {}", self.info.description)));
        }
        Ok(Box::new(Allocation::managed(&self.shared.context, bytes)?))
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Option<Box<dyn Memory>>> {
        Ok(Some(Box::new(Pinned::new(&self.shared.context, bytes)?)))
    }

    unsafe fn finish_foreign_stream(&self, stream: usize) -> Result<()> {
        let _current = self.shared.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { sys::cuStreamSynchronize(stream as _) }.check("finish another library's work")
    }

    fn compile_source(&self, source: Source<'_>) -> Result<Box<dyn LoadedModule>> {
        crate::custom::compile(&self.shared, source)
    }

    fn write(&self, to: &dyn Memory, from: &[u8]) -> Result<()> {
        self.shared.transfers.upload(address_of(to), from)
    }

    fn read(&self, from: &dyn Memory, offset: usize, to: &mut [u8]) -> Result<()> {
        self.shared.transfers.download(address_of(from) + offset as u64, to)
    }

    fn load(&self, plan: &Plan) -> Result<Box<dyn LoadedPlan>> {
        Ok(Box::new(CudaPlan::new(&self.shared, crate::steps::load(&self.shared, plan)?)))
    }

    fn load_compiler(&self) {
        let compiler = &self.shared.compiler;
        _ = compiler.assemble(crate::ptx::module(compiler.architecture, []));
    }

    /// Otherwise allocating or loading here would break a capture that another library has begun.
    fn enter_background_thread(&self) {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it only changes a setting of this thread's.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    }

    fn new_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CudaQueue::new(&self.shared)?))
    }

    fn listings(&self, kernel: &Kernel) -> Result<Vec<Listing>> {
        Ok(listings_for(self.shared.compiler.architecture, kernel))
    }
}
