//! A kernel with many sines calls one copy of their rare path, and gets the same bits from it.

use itertools::Itertools;
use millstream_compiler::{Options, compile};
use millstream_cpu::Isa;
use millstream_graph::{BinaryOp, DType, Graph, Literal, Program, TensorType, UnaryOp};
use millstream_runtime::Settings;
use millstream_testing::run_on_device;

const SCALES: [i32; 8] = [2, 3, 5, 7, 11, 13, 17, 19];

/// The sine of each multiple of a parameter.
fn sines(ty: &TensorType, scales: &[i32]) -> Program {
    let mut graph = Graph::new();
    let x = graph.parameter(ty.clone());
    let sine = |&scale| {
        let angle = graph.binary_with(BinaryOp::Multiply, x, scale).unwrap();
        graph.unary(UnaryOp::Sin, angle).unwrap()
    };
    graph.outputs = scales.iter().map(sine).collect();
    Program { name: "sines".into(), graph, donated: Vec::new() }
}

#[test]
fn many_sines_share_their_reduction_of_huge_angles() {
    let (settings, mut rng) = (Settings::default(), fastrand::Rng::with_seed(0));
    let types = [(DType::F32, 1), (DType::F32, 1000), (DType::F64, 70)];
    for (isa, (dtype, length)) in Isa::ALL.into_iter().cartesian_product(types) {
        let ty = TensorType::new(dtype, &[length]);
        let (program, target) = (sines(&ty, &SCALES), millstream_cpu::target(isa.typical()));
        let plan = compile(&program, &target, &Options::default()).unwrap();
        let listing =
            |kernel| millstream_cpu::listings(&settings, isa, kernel).unwrap().remove(0).text;
        assert!(plan.kernels.iter().any(|it| listing(it).contains("call fastcc")), "{ty}");
        if !isa.runs_here() {
            continue;
        }
        let device = millstream_cpu::open_with(&settings, isa, isa.typical()).unwrap();
        let is_huge = |rng: &mut fastrand::Rng| length == 1 || rng.u8(..8) == 0;
        let angle = |_| if is_huge(&mut rng) { 1e5 * 1e20f64.powf(rng.f64()) } else { rng.f64() };
        let arguments = [Literal::from_fn(ty.clone(), angle)];
        let run = |program: &Program| run_on_device(&device, program, &arguments).unwrap();
        let alone = SCALES.into_iter().flat_map(|scale| run(&sines(&ty, &[scale]))).collect_vec();
        assert!(run(&program) == alone, "{ty} with {}", isa.name());
    }
}
