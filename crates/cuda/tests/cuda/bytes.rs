//! Products of 8-bit integers without a library are exact, and run on tensor cores.

use millstream_compiler::plan::Command;
use millstream_graph::{DType, Literal, Program, interpret};
use millstream_testing::run_on_device;

use crate::tensor_cores::uses_tensor_cores;
use crate::{compile, open_card, parse, programs, simulator};

fn product(dtype: &str, sizes: [usize; 3], summed: [usize; 2]) -> Program {
    let body = programs::product(dtype, sizes, summed);
    parse(&body.replace(&format!("dtype={dtype}"), "dtype=i32"))
}

/// Nearly the largest bytes, so that sums pass what an f32 holds exactly.
fn large_bytes(program: &Program) -> Vec<Literal> {
    let mut rng = fastrand::Rng::with_seed(2);
    let types = program.graph.parameters().iter().map(|&it| program.graph.ty(it).clone());
    let literals = types.map(|ty| {
        let range = if ty.dtype == DType::I8 { -128..-124 } else { 252..256 };
        Literal::from_fn(ty, |_| rng.i64(range.clone()))
    });
    literals.collect()
}

#[test]
fn long_sums_of_bytes_are_exact() {
    let card = open_card(false);
    for (dtype, sizes, summed) in [("i8", [48, 44, 2040], [1, 0]), ("u8", [70, 81, 750], [0, 1])] {
        let program = product(dtype, sizes, summed);
        let (plan, arguments) = (compile(&program, 90, 2), large_bytes(&program));
        assert!(plan.kernels.iter().any(uses_tensor_cores), "{dtype}");
        let actual = match &card {
            Some(card) => run_on_device(card, &program, &arguments).unwrap(),
            None => simulator::run(&plan, &arguments),
        };
        assert!(actual == interpret(&program.graph, &arguments).unwrap(), "{dtype}");
    }
}

#[test]
fn a_large_product_of_bytes_sums_its_pieces_in_place() {
    let side = 4096;
    let program = product("i8", [side; 3], [1, 0]);
    let plan = compile(&program, 90, 132);
    assert!(plan.commands.iter().any(|it| matches!(it, Command::Repeat { .. })));
    assert!(plan.kernels.iter().any(uses_tensor_cores));
    assert!(plan.arena_bytes < 4 * side * side, "{} bytes", plan.arena_bytes);
    let (Some(generated), Some(library)) = (open_card(false), open_card(true)) else { return };
    let arguments = large_bytes(&program);
    let [actual, expected] =
        [generated, library].map(|card| run_on_device(&card, &program, &arguments).unwrap());
    assert!(actual == expected);
}
