//! Checks the GPU scheduler and this back end against the interpreter, on whatever adapter there
//! is, and checks that the shaders translate for Metal and Direct3D.

mod platforms;

use millstream_compiler::target::Matrices;
use millstream_compiler::{Options, compile};
use millstream_graph::{DType, Literal, Op, Program};
use millstream_runtime::{Device, Error, Executable, Scratch, Settings};
use millstream_testing::{
    Case, Profile, check_tunable_bits, fuzz, generate, run_on_device, run_with, skip, take_rank,
    tolerance_of,
};
use millstream_wgpu::{Capabilities, listings, open_hardware, open_with};

/// `None` if there is no adapter. The CPU stands in for it where it must.
fn open(restrict: impl FnOnce(&mut Capabilities)) -> Option<Device> {
    let checked = |capabilities: &mut Capabilities| {
        capabilities.checked = true;
        restrict(capabilities);
    };
    match open_with(&Settings::default(), None, checked) {
        Err(Error::Unavailable(why)) => {
            skip(why);
            None
        }
        opened => {
            Some(opened.unwrap().with_stand_in(millstream_cpu::open(&Settings::default()).unwrap()))
        }
    }
}

/// Makes small programs large for the device, so that they get the schedules of large ones.
fn tiny(capabilities: &mut Capabilities) {
    capabilities.gpu.max_threads = 32;
    capabilities.gpu.multiprocessors = 2;
}

/// Has wgpu translate the shaders, as it does for Metal and Direct3D.
fn translated(capabilities: &mut Capabilities) {
    capabilities.dialect.spirv = None;
    capabilities.dialect.float64 = false;
    capabilities.gpu.matrices = None;
}

/// Apple's limits and types, failures that go unreported, and subgroups that are larger than the
/// compiler was told.
fn like_metal(capabilities: &mut Capabilities) {
    translated(capabilities);
    let Capabilities { gpu, bindings, .. } = Capabilities::portable();
    capabilities.reports_failures = false;
    capabilities.bindings = bindings.min(capabilities.bindings);
    capabilities.gpu.max_buffers = gpu.max_buffers.min(capabilities.gpu.max_buffers);
    capabilities.gpu.shared_bytes = gpu.shared_bytes.min(capabilities.gpu.shared_bytes);
    capabilities.gpu.subgroup = capabilities.gpu.subgroup.map(|size| size / 2);
    capabilities.dialect.least_subgroup = capabilities.gpu.subgroup.map(|size| size as u32);
}

/// Direct3D's oldest shader model, with low limits on dispatches, bindings and allocations.
fn bare(capabilities: &mut Capabilities) {
    tiny(capabilities);
    translated(capabilities);
    capabilities.gpu.subgroup = None;
    capabilities.gpu.data_dependent_barriers = false;
    capabilities.dialect.fused_fma = [false; 2];
    capabilities.gpu.max_buffers = 6;
    capabilities.gpu.shared_bytes = 16 << 10;
    capabilities.gpu.allocation_bytes = Some(128 << 10);
    capabilities.groups = 7;
    capabilities.work_limit = 1 << 20;
    capabilities.dialect.piece_bytes = 64 << 10;
    capabilities.dialect.int64 = false;
}

fn schedules() -> Vec<Case> {
    let folder =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/schedules")).unwrap();
    let read = |path| std::fs::read_to_string(path).unwrap().parse().unwrap();
    folder.map(|entry| read(entry.unwrap().path())).collect()
}

fn products() -> Case {
    include_str!("schedules/products.mill").parse().unwrap()
}

fn quantised() -> Case {
    include_str!("schedules/quantised.mill").parse().unwrap()
}

fn half_products() -> Case {
    include_str!("schedules/half_products.mill").parse().unwrap()
}

fn product([m, n, k]: [usize; 3]) -> Program {
    let text = format!(
        "mill 1 program \"product\" {{ %a = parameter f32[{m},{k}]  %b = parameter f32[{k},{n}]
         %c = dot(%a, %b) with={{ lhs_contract=[1] rhs_contract=[0] dtype=f32 }}  return(%c) }}"
    );
    text.parse().unwrap()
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
fn the_runners_up_are_right_too() {
    let Some(device) = open(tiny) else { return };
    for rank in [1, 2, 5, 40, usize::MAX] {
        let subject = |program: &Program, arguments: &[Literal]| {
            let options = Options { choose: Some(&take_rank(rank)), ..Options::default() };
            run_with(&device, options, program, arguments)
        };
        for case in [half_products(), products()] {
            case.check(tolerance_of(&device), subject).unwrap();
        }
    }
}

#[test]
fn bits_do_not_depend_on_what_a_tuner_takes() {
    let Some(device) = open(|it| it.gpu.multiprocessors = 2) else { return };
    let (mut cases, mut others) = (schedules(), 0);
    cases.retain(|case| case.program.name.contains("products"));
    cases.extend([[200, 136, 50], [24, 40, 9000]].map(|sizes| Case::new(product(sizes))));
    for Case { program, arguments, .. } in &cases {
        let run = |options: Options| run_with(&device, options, program, arguments).unwrap();
        others += check_tunable_bits(device.target(), &program.name, run);
    }
    assert!(others >= 4, "only {others} schedules were tried");
}

#[test]
fn schedules_are_right_within_small_limits() {
    let Some(device) = open(bare) else { return };
    let names = [
        "loops",
        "open_loop",
        "products",
        "scatters",
        "softmax",
        "stencil",
        "transforms",
        "wide_integers",
    ];
    let mut cases = schedules();
    cases.retain(|case| names.contains(&case.program.name.as_str()));
    check(&device, &cases);
    assert_eq!(device.stats().fallbacks, 0);
}

#[test]
fn random_programs_are_right() {
    let Some(whole) = open(|_| {}) else { return };
    check_random(&whole, 0..10);
    check_random(&open(like_metal).unwrap(), 20..26);
    check_random(&open(bare).unwrap(), 35..41);
}

#[test]
fn sharded_loops_are_right() {
    let count = std::env::var("SEEDS").map_or(12, |count| count.parse().unwrap());
    let profile = Profile { composites: false, elements: 1 << 13, ..Profile::default() };
    let options = || Options { verify: true, always_shard: true, ..Options::default() };
    for (restrict, first) in [(tiny as fn(&mut _), 0), (like_metal, 1 << 20), (bare, 2 << 20)] {
        let Some(device) = open(restrict) else { return };
        let differs = |&seed: &u64| {
            let program = generate(seed, &profile).program;
            let kernels =
                |options| Some(compile(&program, device.target(), &options).ok()?.kernels);
            program.graph.nodes().iter().any(|node| matches!(node.op, Op::While { .. }))
                && kernels(options()) != kernels(Options::default())
        };
        let subject = |program: &Program, arguments: &[Literal]| {
            run_with(&device, options(), program, arguments)
        };
        let seeds = (first..).filter(differs).take(count / 3);
        let failures: String = fuzz(seeds, &profile, tolerance_of(&device), subject).collect();
        assert!(failures.is_empty(), "{failures}");
    }
}

#[test]
fn cooperative_matrices_are_right() {
    let mut matrices = None;
    let Some(device) = open(|capabilities| matrices = capabilities.gpu.matrices) else { return };
    match matrices {
        Some(_) => {
            let bytes = include_str!("schedules/bytes.mill").parse().unwrap();
            check(&device, &[half_products(), quantised(), bytes]);
        }
        None => skip("the adapter has no cooperative matrices"),
    }
}

#[test]
fn quantised_weights_have_no_stored_copy() {
    for matrices in [None, Some(Matrices { size: 16, threads: 32, bfloat16: true })] {
        let mut capabilities = Capabilities::portable();
        capabilities.gpu.matrices = matrices;
        let plan = compile(&quantised().program, &capabilities.target(), &Options::default());
        assert_eq!(plan.unwrap().arena_bytes, 0);
    }
}

#[test]
fn cooperative_matrices_get_their_types_in_spirv() {
    let mut capabilities = Capabilities::portable();
    capabilities.gpu.matrices = Some(Matrices { size: 16, threads: 32, bfloat16: true });
    capabilities.dialect.spirv = Some(millstream_wgpu::Spirv {
        minor_version: 6,
        keeps_special_values: true,
        float16: true,
    });
    let options = Options { verify: true, ..Options::default() };
    let plan = compile(&half_products().program, &capabilities.target(), &options).unwrap();
    let assembly = |kernel| listings(kernel, capabilities.dialect).unwrap().pop().unwrap().text;
    let mut products: Vec<String> = plan.kernels.iter().map(assembly).collect();
    products.retain(|text| text.contains("OpCooperativeMatrixMulAddKHR"));
    assert_eq!(products.len(), 5);
    assert_eq!(products.iter().filter(|it| it.contains("OpTypeFloat 16 BFloat16KHR")).count(), 1);
    assert!(products.iter().all(|text| text.matches("OpTypeFloat 16").count() == 1));
}

#[test]
fn f64_runs_on_the_cpu_where_it_is_missing() {
    let Some(device) = open(like_metal) else { return };
    let text =
        r#"mill 1 program "p" { %x = parameter f64[40] %y = multiply(%x, %x) return(%y, %x) }"#;
    let case: Case = text.parse().unwrap();
    assert_eq!(case.arguments[0].ty().dtype, DType::F64);
    check(&device, std::slice::from_ref(&case));
    assert_eq!(device.stats().fallbacks, 1);

    let alone = open_with(&Settings::default(), None, like_metal).unwrap();
    let refusal = Executable::compile(&alone, &case.program).err();
    assert!(
        matches!(&refusal, Some(Error::Unsupported(what)) if what.contains("f64")),
        "{refusal:?}"
    );

    let folder = tempfile::tempdir().unwrap();
    let dumping = Settings { dump: Some(folder.path().into()), ..Settings::default() };
    let cpu = millstream_cpu::open(&Settings::default()).unwrap();
    let device = open_with(&dumping, None, like_metal).unwrap().with_stand_in(cpu);
    Executable::compile(&device, &case.program).unwrap();
    let page = std::fs::read_to_string(folder.path().join("0000-p/index.html")).unwrap();
    assert!(page.contains("it has a type that"));
}

#[test]
fn copies_cross_the_buffers_of_an_allocation() {
    let Some(device) = open(bare) else { return };
    let bytes: Vec<u8> = (0..300_001u32).map(|index| (index % 251) as u8).collect();
    let buffer = device.upload(&bytes).unwrap();
    let mut middle = vec![0; 200_000];
    buffer.read(99_999, &mut middle).unwrap();
    assert!(middle == bytes[99_999..299_999] && buffer.to_vec().unwrap() == bytes);
}

#[test]
fn each_launch_is_timed() {
    let Some(device) = open(bare) else { return };
    let text =
        r#"mill 1 program "p" { %x = parameter f32[9000] %y = multiply(%x, %x) return(%y) }"#;
    let executable = Executable::compile(&device, &text.parse().unwrap()).unwrap();
    executable.start_profile();
    executable.run(vec![device.upload(&[0; 36_000]).unwrap()]).unwrap().done.wait().unwrap();
    let table = executable.finish_profile().table("p");
    assert!(matches!(&table.rows[..], [row] if row.seconds > 0.0 && row.seconds < 60.0));
}

#[test]
fn an_impossible_allocation_is_refused_and_the_device_goes_on() {
    if open(|_| {}).is_none() {
        return;
    }
    let unlimited = Settings { memory: Some(1 << 50), ..Settings::default() };
    let device = open_with(&unlimited, None, |_| {}).unwrap();
    assert!(matches!(Scratch::new(&device, 1 << 40), Err(Error::OutOfMemory { .. })));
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
    let capabilities = Capabilities::portable();
    let profile = Profile { composites: false, elements: 1 << 10, ..Profile::default() };
    let mut translated = 0;
    for case in schedules().into_iter().chain((0..20).map(|seed| generate(seed, &profile))) {
        let plan = compile(&case.program, &capabilities.target(), &Options::default()).unwrap();
        for kernel in plan.kernels.iter().filter(|it| !capabilities.dialect.lacks_a_type_of(it)) {
            let forms = listings(kernel, capabilities.dialect).unwrap();
            let marks = ["@compute", "kernel void", "[numthreads(", "OpEntryPoint GLCompute"];
            assert_eq!(forms.len(), marks.len());
            assert!(forms.iter().zip(marks).all(|(form, mark)| form.text.contains(mark)));
            translated += 1;
        }
    }
    assert!(translated > 30);
}
