//! Programs run on every device that this machine has, and are checked against the interpreter.

mod composites;
mod differential;
mod limits;
mod operators;
mod spectral;
mod stream;

use std::sync::LazyLock;

use millstream::{Device, DeviceChoice, Error, Settings, open_device};
use millstream_testing::{Case, run_on_device, tolerance_of};

static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(open_devices);

/// The CPU with and without its libraries, then each GPU that can be opened.
fn open_devices() -> Vec<Device> {
    let llvm = Settings::from_env().unwrap().llvm;
    let open = |device, libraries| {
        open_device(&Settings {
            device,
            libraries,
            threads: 3,
            llvm: llvm.clone(),
            ..Settings::default()
        })
    };
    let mut devices =
        Vec::from([true, false].map(|libraries| open(DeviceChoice::Cpu, libraries).unwrap()));
    for gpu in [DeviceChoice::Cuda(0), DeviceChoice::Wgpu(None)] {
        match open(gpu, true) {
            Err(Error::Unavailable(why) | Error::Unsupported(why)) => println!("no {gpu:?}: {why}"),
            opened => devices.push(opened.unwrap()),
        }
    }
    devices
}

fn describe(device: &Device) -> String {
    format!("{}, libraries {}", device.info().name, device.settings().libraries)
}

fn check_on(devices: &[Device], name: &str, case: &Case) {
    for device in devices {
        let checked = case.check(tolerance_of(device), |program, arguments| {
            run_on_device(device, program, arguments)
        });
        checked.unwrap_or_else(|fault| panic!("{name} on {}: {fault}", describe(device)));
    }
}
