//! Checks the GPU scheduler and this back end against the interpreter, on whatever adapter there
//! is, and checks that the shaders translate for Metal and Direct3D.

use std::io::Write;

use millstream_compiler::{Options, compile};
use millstream_graph::{DType, Literal, Program};
use millstream_runtime::{Device, Error, Executable, Settings};
use millstream_testing::{Case, Profile, fuzz, generate, run_on_device, tolerance_of};
use millstream_wgpu::{Capabilities, listings, open_hardware, open_with};
use naga::back::{hlsl, msl};
use naga::valid::{ValidationFlags, Validator};

/// `None`, and a note that the test harness does not hide, if there is no adapter.
fn open(restrict: impl FnOnce(&mut Capabilities)) -> Option<Device> {
    let checked = |capabilities: &mut Capabilities| {
        capabilities.checked = true;
        restrict(capabilities);
    };
    match open_with(&Settings::default(), None, checked) {
        Err(Error::Unavailable(why)) => {
            writeln!(std::io::stderr(), "skipped a test of the GPU scheduler: {why}").unwrap();
            None
        }
        opened => Some(opened.unwrap()),
    }
}

/// Makes small programs large for the device, so that they get the schedules of large ones.
fn tiny(capabilities: &mut Capabilities) {
    capabilities.gpu.max_threads = 32;
    capabilities.gpu.multiprocessors = 2;
}

/// Takes away what some adapters lack, and lowers the limits of dispatches and bindings.
fn bare(capabilities: &mut Capabilities) {
    tiny(capabilities);
    capabilities.gpu.subgroup = None;
    capabilities.gpu.max_buffers = 6;
    capabilities.gpu.shared_bytes = 16 << 10;
    capabilities.groups = 7;
    capabilities.dialect.piece_bytes = 64 << 10;
    capabilities.dialect.float64 = false;
}

fn schedules() -> Vec<Case> {
    let folder =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/schedules")).unwrap();
    let read = |path| std::fs::read_to_string(path).unwrap().parse().unwrap();
    folder.map(|entry| read(entry.unwrap().path())).collect()
}

fn check(device: &Device, cases: &[Case]) {
    let subject =
        |program: &Program, arguments: &[Literal]| run_on_device(device, program, arguments);
    let failures = cases.iter().filter_map(|case| {
        let fault = case.check(tolerance_of(device), subject).err()?;
        Some(format!("{}: {fault}\n", case.program.name))
    });
    let failures: String = failures.collect();
    assert!(failures.is_empty(), "{failures}");
}

fn check_random(device: &Device, seeds: std::ops::Range<u64>) {
    let subject =
        |program: &Program, arguments: &[Literal]| run_on_device(device, program, arguments);
    let profile = Profile { composites: false, elements: 1 << 13, ..Profile::default() };
    let failures: String = fuzz(seeds, &profile, tolerance_of(device), subject).collect();
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn every_schedule_is_right() {
    let Some(device) = open(tiny) else { return };
    check(&device, &schedules());
}

#[test]
fn every_schedule_is_right_within_small_limits() {
    let Some(device) = open(bare) else { return };
    let uses_f64 = |case: &Case| case.arguments.iter().any(|it| it.ty().dtype == DType::F64);
    let cases: Vec<Case> = schedules().into_iter().filter(|case| !uses_f64(case)).collect();
    check(&device, &cases);
}

#[test]
fn random_programs_are_right() {
    let Some(whole) = open(|_| {}) else { return };
    check_random(&whole, 0..30);
    check_random(&open(tiny).unwrap(), 30..60);
}

#[test]
fn a_missing_type_is_refused_by_name() {
    let Some(device) = open(bare) else { return };
    let text = r#"mill 1 program "p" { %x = parameter f64[4] %y = multiply(%x, %x) return(%y) }"#;
    let refusal = Executable::compile(&device, &text.parse().unwrap()).err();
    assert!(
        matches!(&refusal, Some(Error::Unsupported(what)) if what.contains("f64")),
        "{refusal:?}"
    );
}

#[test]
fn an_impossible_allocation_is_refused_and_the_device_goes_on() {
    let Some(device) = open(|_| {}) else { return };
    assert!(device.backend().allocate(1 << 40).unwrap().is_none());
    let mut middle = [0; 3];
    device.upload(&[1, 2, 3, 4, 5, 6, 7]).unwrap().read(3, &mut middle).unwrap();
    assert_eq!(middle, [4, 5, 6]);
}

#[test]
fn a_software_adapter_is_not_hardware() {
    match open_hardware(&Settings::default()) {
        Ok(device) => assert!(!device.info().description.contains("llvmpipe")),
        Err(error) => assert!(matches!(error, Error::Unavailable(_)), "{error}"),
    }
}

#[test]
fn shaders_translate_for_metal_and_direct3d() {
    let mut capabilities = Capabilities::portable();
    capabilities.gpu.subgroup = Some(32);
    let profile = Profile { composites: false, elements: 1 << 10, ..Profile::default() };
    let mut translated = 0;
    for case in schedules().into_iter().chain((0..30).map(|seed| generate(seed, &profile))) {
        let plan = compile(&case.program, &capabilities.target(), &Options::default()).unwrap();
        for kernel in
            plan.kernels.iter().filter(|it| capabilities.dialect.missing_type(it).is_none())
        {
            translate(&listings(kernel, capabilities.dialect)[0].text);
            translated += 1;
        }
    }
    assert!(translated > 30);
}

fn translate(source: &str) {
    let module = naga::front::wgsl::parse_str(source)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    let mut validator = Validator::new(ValidationFlags::all(), naga::valid::Capabilities::all());
    let info = validator.validate(&module).unwrap();

    let options = msl::Options { lang_version: (2, 4), ..Default::default() };
    let (_, metal) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
    assert!(metal.entry_point_names[0].is_ok());

    let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() };
    let (mut text, pipeline) = (String::new(), hlsl::PipelineOptions::default());
    let direct3d =
        hlsl::Writer::new(&mut text, &options, &pipeline).write(&module, &info, None).unwrap();
    assert!(direct3d.entry_point_names[0].is_ok());
}
