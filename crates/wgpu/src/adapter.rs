//! Finds adapters, and opens them.

use std::path::Path;

use millstream_runtime::{
    Device, DeviceDetails, DeviceInfo, DeviceKind, Error, Feature, Result, Settings,
};
use wgpu::{Adapter, DeviceType, Features};

use crate::capabilities::Capabilities;
use crate::connection::Connection;
use crate::device::WgpuDevice;

/// The percentage of the memory that the system grants, past which an allocation is refused.
/// Windows would otherwise page to the host, and then lose the device.
const MEMORY_BUDGET: u8 = 97;

/// Linux reaches any GPU through one of these.
const DEVICE_FILES: [&str; 4] = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg", "/dev/mali0"];

/// The best first.
pub(crate) fn adapters() -> Vec<Adapter> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.flags = wgpu::InstanceFlags::empty();
    descriptor.memory_budget_thresholds.for_resource_creation = Some(MEMORY_BUDGET);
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

fn describe(adapter: &Adapter, index: usize, capabilities: &Capabilities) -> DeviceInfo {
    let info = adapter.get_info();
    DeviceInfo {
        kind: DeviceKind::Wgpu,
        name: format!("wgpu:{index}"),
        description: format!("{} ({})", info.name, info.backend),
        memory_bytes: capabilities.memory_bytes,
        peak_flops: None,
        details: details(adapter, capabilities),
    }
}

fn details(adapter: &Adapter, capabilities: &Capabilities) -> DeviceDetails {
    let (info, limits) = (adapter.get_info(), adapter.limits());
    let features = [
        (Features::SHADER_F64 | Features::SHADER_INT64, Feature::F64),
        (Features::SHADER_INT64, Feature::Int64),
        (Features::SUBGROUP, Feature::Subgroups),
        (Features::PASSTHROUGH_SHADERS, Feature::NativeShaders),
    ];
    let features = features.into_iter().filter(|&(needed, _)| adapter.features().contains(needed));
    DeviceDetails {
        api: format!("{}, {} {}", info.backend, info.driver, info.driver_info)
            .trim_end_matches([',', ' '])
            .into(),
        largest_buffer_bytes: capabilities.chunk_bytes(),
        max_threads: limits.max_compute_invocations_per_workgroup as usize,
        integrated: matches!(info.device_type, DeviceType::IntegratedGpu | DeviceType::Cpu),
        features: features.map(|(_, feature)| feature).collect(),
        ..DeviceDetails::default()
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
    let described = |(index, adapter): (_, &Adapter)| {
        let capabilities = Capabilities::of(adapter);
        let mut info = describe(adapter, index, &capabilities);
        if adapter.get_info().device_type == DeviceType::Cpu {
            info.description += ", software";
        }
        info.description += &format!(", {}", capabilities.highlights());
        info
    };
    Ok(adapters.iter().enumerate().map(described).collect())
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
    Device::new(connect(settings, adapter, index, restrict)?, settings)
}

/// Opens the best discrete or integrated GPU.
pub fn open_hardware(settings: &Settings) -> Result<Device> {
    // Loading every installed driver takes time, and some of them print complaints.
    if cfg!(target_os = "linux") && !DEVICE_FILES.iter().any(|path| Path::new(path).exists()) {
        return Err(no_adapter());
    }
    let is_hardware = |adapter: &Adapter| {
        matches!(
            adapter.get_info().device_type,
            DeviceType::DiscreteGpu | DeviceType::IntegratedGpu
        )
    };
    let best = adapters().into_iter().find(is_hardware).ok_or_else(no_adapter)?;
    Device::new(connect(settings, &best, 0, |_| {})?, settings)
}

pub(crate) fn connect(
    settings: &Settings,
    adapter: &Adapter,
    index: usize,
    restrict: impl FnOnce(&mut Capabilities),
) -> Result<WgpuDevice> {
    let mut capabilities = Capabilities::of(adapter);
    restrict(&mut capabilities);
    let info = describe(adapter, index, &capabilities);
    let handles = request(adapter, &capabilities)
        .map_err(|error| Error::Unavailable(format!("{}: {error}", info.description)))?;
    Ok(WgpuDevice::new(info, Connection::new(handles, capabilities, settings.threads)))
}

fn request(
    adapter: &Adapter,
    capabilities: &Capabilities,
) -> Result<(wgpu::Device, wgpu::Queue), Box<dyn std::error::Error>> {
    let mut wanted = Features::SUBGROUP
        | Features::SHADER_F16
        | Features::SHADER_I16
        | Features::SHADER_F64
        | Features::TIMESTAMP_QUERY
        | Features::PASSTHROUGH_SHADERS
        | Features::SHADER_INT64;
    wanted.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, capabilities.gpu.matrices.is_some());
    let descriptor = wgpu::DeviceDescriptor {
        required_features: adapter.features() & wanted,
        required_limits: adapter.limits(),
        // SAFETY: the only one is cooperative matrices, for which wgpu just enables the extension.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        ..Default::default()
    };
    #[cfg(not(target_vendor = "apple"))]
    if capabilities.gpu.matrices.is_some_and(|matrices| matrices.bfloat16) {
        return crate::vulkan::open_with_bfloat16(adapter, &descriptor);
    }
    Ok(pollster::block_on(adapter.request_device(&descriptor))?)
}
