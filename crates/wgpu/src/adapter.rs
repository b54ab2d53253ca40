//! Finds adapters, and says what each can do.

use std::path::Path;

use millstream_compiler::target::{Gpu, Machine, Target};
use millstream_runtime::{Device, DeviceInfo, DeviceKind, Error, Result, Settings};
use wgpu::{Adapter, DeviceType, Features};

use crate::device::WgpuDevice;
use crate::wgsl::Dialect;

/// The bindings that the compiler leaves free, for a schedule's temporaries and for the further
/// pieces of large buffers.
const SPARE_BINDINGS: usize = 4;

const WIDE_ATOMICS: Features = Features::SHADER_INT64_ATOMIC_ALL_OPS;

const WATCHDOG_TRIPS: u64 = 256;

/// Linux reaches any GPU through one of these.
const DEVICE_FILES: [&str; 4] = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg", "/dev/mali0"];

/// What the compiler and the driver may rely on.
#[derive(Clone, Debug)]
pub struct Capabilities {
    pub gpu: Gpu,
    pub dialect: Dialect,
    /// The most storage bindings of a shader.
    pub bindings: usize,
    /// The most groups of a dispatch.
    pub groups: u64,
    /// Whether shaders check their indices.
    pub checked: bool,
}

impl Capabilities {
    /// What Apple's GPUs have, which is less than most others do.
    pub fn portable() -> Self {
        let gpu = Gpu {
            multiprocessors: 32,
            subgroup: None,
            max_threads: 1024,
            shared_bytes: 32 << 10,
            max_buffers: 29 - SPARE_BINDINGS,
            tensor_cores: None,
            watchdog_trips: Some(WATCHDOG_TRIPS),
            wide_atomics: false,
        };
        let dialect =
            Dialect { int64: true, float64: false, fused_fma: true, piece_bytes: 1 << 31 };
        Self { gpu, dialect, bindings: 29, groups: 65_535, checked: false }
    }

    pub fn target(&self) -> Target {
        Target { machine: Machine::Gpu(self.gpu.clone()), libraries: None }
    }

    fn of(adapter: &Adapter) -> Self {
        let (info, features, limits) = (adapter.get_info(), adapter.features(), adapter.limits());
        let has_fixed_subgroups = features.contains(Features::SUBGROUP)
            && info.subgroup_min_size == info.subgroup_max_size;
        let bindings = limits
            .max_storage_buffers_per_shader_stage
            .min(limits.max_buffers_and_acceleration_structures_per_shader_stage - 1)
            .min(256) as usize;
        let gpu = Gpu {
            // No interface tells.
            multiprocessors: match info.device_type {
                DeviceType::DiscreteGpu => 80,
                DeviceType::Cpu => 2,
                _ => 16,
            },
            subgroup: has_fixed_subgroups.then_some(info.subgroup_min_size as usize),
            max_threads: limits
                .max_compute_invocations_per_workgroup
                .min(limits.max_compute_workgroup_size_x) as usize,
            shared_bytes: limits.max_compute_workgroup_storage_size as usize,
            max_buffers: bindings.saturating_sub(SPARE_BINDINGS),
            tensor_cores: None,
            watchdog_trips: Some(WATCHDOG_TRIPS),
            wide_atomics: features.contains(Features::SHADER_INT64 | WIDE_ATOMICS),
        };
        let dialect = Dialect {
            int64: features.contains(Features::SHADER_INT64),
            float64: features.contains(Features::SHADER_F64 | Features::SHADER_INT64),
            fused_fma: info.device_type != DeviceType::Cpu,
            piece_bytes: 1 << limits.max_storage_buffer_binding_size.ilog2().min(31),
        };
        let groups = limits.max_compute_workgroups_per_dimension.into();
        Self { gpu, dialect, bindings, groups, checked: false }
    }
}

/// The best first.
fn adapters() -> Vec<Adapter> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.flags = wgpu::InstanceFlags::empty();
    let instance = wgpu::Instance::new(descriptor);
    let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu => 2,
        DeviceType::Other => 3,
        DeviceType::Cpu => 4,
    });
    adapters
}

fn describe(adapter: &Adapter, index: usize) -> DeviceInfo {
    let info = adapter.get_info();
    DeviceInfo {
        kind: DeviceKind::Wgpu,
        name: format!("wgpu:{index}"),
        description: format!("{} ({})", info.name, info.backend),
        memory_bytes: None,
        peak_flops: None,
    }
}

fn no_adapter() -> Error {
    Error::Unavailable("no Vulkan, Metal or Direct3D 12 adapter was found".into())
}

pub fn list() -> Result<Vec<DeviceInfo>> {
    let adapters = adapters();
    if adapters.is_empty() {
        return Err(no_adapter());
    }
    Ok(adapters.iter().enumerate().map(|(index, adapter)| describe(adapter, index)).collect())
}

/// Opens an adapter by its place in [`list`], or else the best, which may be software.
pub fn open(settings: &Settings, index: Option<usize>) -> Result<Device> {
    open_with(settings, index, |_| {})
}

/// Like [`open`], but `restrict` may take capabilities away.
pub fn open_with(
    settings: &Settings,
    index: Option<usize>,
    restrict: impl FnOnce(&mut Capabilities),
) -> Result<Device> {
    let (adapters, index) = (adapters(), index.unwrap_or(0));
    let adapter = adapters.get(index).ok_or_else(|| match adapters.len() {
        0 => no_adapter(),
        count => Error::Unavailable(format!("there is no wgpu:{index} among {count} adapters")),
    })?;
    connect(settings, adapter, index, restrict)
}

/// Opens the best discrete or integrated GPU.
pub fn open_hardware(settings: &Settings) -> Result<Device> {
    // Loading every installed driver takes time, and some of them print complaints.
    if cfg!(target_os = "linux") && !DEVICE_FILES.iter().any(|path| Path::new(path).exists()) {
        return Err(no_adapter());
    }
    let is_hardware = |adapter: &&Adapter| {
        matches!(
            adapter.get_info().device_type,
            DeviceType::DiscreteGpu | DeviceType::IntegratedGpu
        )
    };
    connect(settings, adapters().first().filter(is_hardware).ok_or_else(no_adapter)?, 0, |_| {})
}

fn connect(
    settings: &Settings,
    adapter: &Adapter,
    index: usize,
    restrict: impl FnOnce(&mut Capabilities),
) -> Result<Device> {
    let mut capabilities = Capabilities::of(adapter);
    restrict(&mut capabilities);
    let wanted = Features::SUBGROUP | Features::SHADER_INT64 | Features::SHADER_F64 | WIDE_ATOMICS;
    let descriptor = wgpu::DeviceDescriptor {
        required_features: adapter.features() & wanted,
        required_limits: adapter.limits(),
        ..Default::default()
    };
    let info = describe(adapter, index);
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))
        .map_err(|error| Error::Unavailable(format!("{}: {error}", info.description)))?;
    Device::new(WgpuDevice::new(info, device, queue, capabilities, settings.threads), settings)
}
