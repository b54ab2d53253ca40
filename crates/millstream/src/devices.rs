//! Picks and opens a device.

use std::sync::OnceLock;

use crate::{Device, DeviceChoice, DeviceInfo, DeviceKind, Error, Result, Settings};

/// The device that the environment asks for. All callers in a process share it.
pub fn default_device() -> Result<Device> {
    static DEVICE: OnceLock<Result<Device>> = OnceLock::new();
    DEVICE.get_or_init(|| Error::catch(|| open_device(&Settings::from_env()?))).clone()
}

/// Opens `settings.device`. One that was asked for by name and is missing is an error.
pub fn open_device(settings: &Settings) -> Result<Device> {
    match settings.device {
        DeviceChoice::Auto => match millstream_cuda::open(settings, 0) {
            Err(Error::Unavailable(_)) => millstream_cpu::open(settings),
            opened => opened,
        },
        DeviceChoice::Cpu => millstream_cpu::open(settings),
        DeviceChoice::Cuda(index) => millstream_cuda::open(settings, index),
        DeviceChoice::Wgpu(_) => Err(Error::Unsupported("wgpu".into())),
        DeviceChoice::Off => Err(Error::Unavailable("MILLSTREAM_DEVICE is off".into())),
    }
}

/// The devices of each kind, or why there are none.
pub fn list_devices(settings: &Settings) -> [(DeviceKind, Result<Vec<DeviceInfo>>); 2] {
    [(DeviceKind::Cpu, millstream_cpu::list(settings)), (DeviceKind::Cuda, millstream_cuda::list())]
}
