//! Users' own kernels.

use millstream::graph::DType::{F32, U32};
use millstream::kernel::{Kernel, Module, Parameter, Source};
use millstream::{DeviceKind, Error, Result, Stream};

use super::{array, assert_refused, streams};

/// Each computes `y[i] += exp(a * x[i])`, where `i` is a group's position in a grid `width` across.
const LLVM: &str = "
declare float @llvm.exp.f32(float)
define internal float @term(float %a, float %x) noinline {
  %product = fmul float %a, %x
  %term = call float @llvm.exp.f32(float %product)
  ret float %term
}
define void @add(ptr readonly captures(none) %x, ptr %y, float %a,
                 i32 %width, i32 %column, i32 %row, i32 %plane) {
  %start = mul i32 %row, %width
  %i = add i32 %start, %column
  %from = getelementptr float, ptr %x, i32 %i
  %to = getelementptr float, ptr %y, i32 %i
  %given = load float, ptr %from
  %old = load float, ptr %to
  %term = call float @term(float %a, float %given)
  %new = fadd float %old, %term
  store float %new, ptr %to
  ret void
}";

const CUDA: &str = r#"
extern "C" __global__ void add(const float *x, float *y, float a, unsigned width) {
    unsigned i = blockIdx.y * width + blockIdx.x;
    y[i] += expf(a * x[i]);
}"#;

const WGSL: &str = "
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<uniform> a: f32;
@group(0) @binding(3) var<uniform> width: u32;
@compute @workgroup_size(1) fn add(@builtin(workgroup_id) at: vec3u) {
    let i = at.y * width + at.x;
    y[i] += exp(a * x[i]);
}";

const PARAMETERS: [Parameter; 4] =
    [Parameter::Read(F32), Parameter::Write(F32), Parameter::Scalar(F32), Parameter::Scalar(U32)];

fn compile(stream: &Stream, source: Source) -> Result<Module> {
    // SAFETY: the tests' grids have one group for each element.
    unsafe { Module::compile(stream.device(), source) }
}

fn own_language(stream: &Stream, edit: impl Fn(&str) -> String) -> Result<Module> {
    match stream.device().info().kind {
        DeviceKind::Cpu => compile(stream, Source::LlvmIr(&edit(LLVM))),
        DeviceKind::Cuda => compile(stream, Source::CudaC(&edit(CUDA))),
        DeviceKind::Wgpu => compile(stream, Source::Wgsl(&edit(WGSL))),
    }
}

fn check_between_calls(stream: &Stream, add: &Kernel) {
    let (x, y) = (array(stream, &[0f32, 1.0, 2.0, 3.0, 4.0, 5.0]), array(stream, &[1f32; 6]));
    let arguments = [(&x).into(), (&y).into(), 2f32.ln().into(), 3u32.into()];
    let before = stream.download(&y, [0f32; 6]).unwrap();
    stream.dispatch(add, [3, 2, 1], &arguments).unwrap();
    let commands = stream
        .record_commands(|s| {
            s.scal(2.0, &y)?.dispatch(add, [3, 2, 1], &arguments)?.axpy(1.0, &x, &y)
        })
        .unwrap();
    stream
        .submit(&commands, None)
        .unwrap()
        .scal(-1.0, &y)
        .unwrap()
        .dispatch(add, [3, 1, 1], &arguments)
        .unwrap()
        .scal(-1.0, &y)
        .unwrap();
    let got: Vec<f32> = y.to_vec().unwrap().into_iter().map(f32::round).collect();
    assert_eq!((got, before.wait().unwrap()), (vec![4.0, 7.0, 12.0, 29.0, 54.0, 103.0], [1.0; 6]));
}

#[test]
fn a_kernel_runs_between_library_calls() {
    for stream in streams() {
        check_between_calls(
            &stream,
            &own_language(&stream, str::to_owned)
                .unwrap()
                .kernel("add", &PARAMETERS, [1; 3])
                .unwrap(),
        );
    }
}

#[test]
fn native_code_is_passed_through() {
    const PTX: &str = ".version 7.0\n.target sm_75\n.address_size 64
        .visible .entry set(.param .u64 to, .param .u32 value) {
            .reg .u64 %to; .reg .u32 %value;
            ld.param.u64 %to, [to]; ld.param.u32 %value, [value]; st.u32 [%to], %value; ret;
        }";
    for stream in streams() {
        let info = stream.device().info();
        if info.kind == DeviceKind::Cuda {
            let set = compile(&stream, Source::Ptx(PTX)).unwrap().kernel(
                "set",
                &[Parameter::Write(U32), Parameter::Scalar(U32)],
                [1; 3],
            );
            let x = array(&stream, &[1u32, 2]);
            stream.dispatch(&set.unwrap(), [1; 3], &[(&x).into(), 7u32.into()]).unwrap();
            assert_eq!(x.to_vec().unwrap(), [7, 2]);
        } else {
            assert!(matches!(compile(&stream, Source::Ptx(PTX)), Err(Error::Unsupported(_))));
        }
        if info.details.api.starts_with("vulkan") {
            let module = naga::front::wgsl::parse_str(WGSL).unwrap();
            let checked = naga::valid::Validator::new(Default::default(), Default::default())
                .validate(&module)
                .unwrap();
            let options =
                naga::back::spv::Options { fake_missing_bindings: true, ..Default::default() };
            let words = naga::back::spv::write_vec(&module, &checked, &options, None).unwrap();
            check_between_calls(
                &stream,
                &compile(&stream, Source::SpirV(&words))
                    .unwrap()
                    .kernel("add", &PARAMETERS, [1; 3])
                    .unwrap(),
            );
        }
    }
}

#[test]
fn mistakes_are_reported_with_their_place() {
    for stream in streams() {
        let line = if stream.device().info().kind == DeviceKind::Cuda { "(3)" } else { ":3:" };
        assert_refused(own_language(&stream, |source| format!("\n\nnonsense here{source}")), line);
        let module = own_language(&stream, str::to_owned).unwrap();
        assert_refused(module.kernel("absent", &PARAMETERS, [1; 3]), "absent");
        assert_refused(module.kernel("add", &PARAMETERS[..3], [1; 3]), "add");

        let (add, x, words) = (
            module.kernel("add", &PARAMETERS, [1; 3]).unwrap(),
            array(&stream, &[1f32]),
            array(&stream, &[1u32]),
        );
        assert_refused(stream.dispatch(&add, [1; 3], &[(&x).into()]), "takes 4 arguments");
        assert_refused(
            stream.dispatch(
                &add,
                [1; 3],
                &[(&words).into(), (&x).into(), 1f32.into(), 1u32.into()],
            ),
            "argument 0",
        );
        assert_refused(
            stream.dispatch(&add, [1; 3], &[(&x).into(), (&x).into(), 1f32.into(), 1u32.into()]),
            "argument 1",
        );
        assert_refused(stream.dispatch(&add, [u32::MAX; 3], &[]), "groups");
    }
    let unsound = "define void @f() {\n%a = add i32 %b, 1\n%b = add i32 1, 1\nret void\n}";
    assert_refused(compile(&super::cpu(), Source::LlvmIr(unsound)), "dominate");
}

#[test]
fn another_processors_intrinsic_is_refused() {
    let calling = |name: &str| {
        let source = format!(
            "define void @f() {{\ncall void @llvm.{name}()\nret void\n}}\ndeclare void @llvm.{name}()"
        );
        compile(&super::cpu(), Source::LlvmIr(&source))
    };
    for name in ["nvvm.barrier0", "amdgcn.s.barrier", "x86.tilerelease"] {
        assert_refused(calling(name), &format!("line 2: @llvm.{name} is not"));
    }
    assert!(calling("donothing").is_ok());
    assert_eq!(calling("x86.sse2.mfence").is_ok(), cfg!(target_arch = "x86_64"));
}

#[test]
fn assembly_in_llvm_ir_is_refused() {
    let source = "define void @f() {\ncall void asm sideeffect \"nop\", \"\"()\nret void\n}";
    let error = compile(&super::cpu(), Source::LlvmIr(source)).err().unwrap().to_string();
    assert!(error.contains("line 2: inline assembly"), "{error}");
    let source = "define void @asm(ptr %asm) { ; no asm here\nret void\n}";
    assert!(compile(&super::cpu(), Source::LlvmIr(source)).is_ok());
}
