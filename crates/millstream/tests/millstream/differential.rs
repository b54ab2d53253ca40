//! Random programs, and the files of those that once went wrong.

use millstream::DeviceKind;
use millstream_testing::{Profile, fuzz, run_on_device, tolerance_of};

use crate::{DEVICES, check_on, describe};

#[test]
fn random_programs() {
    for (device, first) in DEVICES.iter().zip((0..).step_by(1000)) {
        let count = if device.info().kind == DeviceKind::Cpu { 100 } else { 40 };
        let profile = Profile::default();
        let mut failures =
            fuzz(first..first + count, &profile, tolerance_of(device), |program, arguments| {
                run_on_device(device, program, arguments)
            });
        if let Some(case) = failures.next() {
            panic!("on {}:\n{case}", describe(device));
        }
    }
}

#[test]
fn program_files() {
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs")).unwrap()
    {
        let path = entry.unwrap().path();
        let case = std::fs::read_to_string(&path).unwrap().parse();
        let name = path.display().to_string();
        check_on(&DEVICES, &name, &case.unwrap_or_else(|error| panic!("{name}: {error}")));
    }
}
