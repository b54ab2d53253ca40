//! Products, convolutions and attention against the interpreter: simulated, and on a card.

use millstream_compiler::Options;
use millstream_compiler::plan::Command;
use millstream_graph::{DType, Literal, Program, interpret};
use millstream_kernel::{Kernel, Statement};
use millstream_testing::{check_tunable_bits, run_on_device, run_with};

use crate::loops::has_shards;
use crate::{compile, compile_rank, open_card, parse, programs, simulator, target};

/// Architectures and multiprocessors. With few of those the tiles are large, and with many, small.
const MACHINES: [(u32, usize); 3] = [(90, 1), (90, 132), (86, 2)];

pub fn arguments_for(program: &Program) -> Vec<Literal> {
    let mut rng = fastrand::Rng::with_seed(1);
    let types = program.graph.parameters().iter().map(|&value| program.graph.ty(value).clone());
    let arguments = types.map(|ty| {
        let largest = if ty.dtype == DType::I8 { 127.0 } else { 1.0 };
        Literal::from_fn(ty, |_| largest * (2.0 * rng.f64() - 1.0))
    });
    arguments.collect()
}

/// No element may be further off than a fraction of the largest.
pub fn assert_close(actual: &[Literal], expected: &[Literal], fraction: f64, what: &str) {
    assert_eq!(actual.len(), expected.len());
    for (position, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let largest = expected.iter().map(|it| it.to_f64().abs()).fold(0.0, f64::max);
        for (i, (x, y)) in actual.iter().zip(expected.iter()).enumerate() {
            let (x, y) = (x.to_f64(), y.to_f64());
            assert!(
                (x - y).abs() <= fraction * largest,
                "result {position}[{i}]: {x}, not {y}, {what}"
            );
        }
    }
}

pub fn uses_tensor_cores(kernel: &Kernel) -> bool {
    let is_tensor = |statement: &Statement| matches!(statement, Statement::Tensor(_));
    kernel.body.statements.iter().any(is_tensor) || kernel.is_cooperative()
}

fn check(bodies: Vec<String>, fraction: f64) {
    check_with_shards(bodies, fraction, None);
}

/// On the machine `sharded`, a loop may be cut into shards in place of using tensor cores.
fn check_with_shards(bodies: Vec<String>, fraction: f64, sharded: Option<(u32, usize)>) {
    let card = open_card(false);
    for body in bodies {
        let program = parse(&body);
        let arguments = arguments_for(&program);
        let expected = interpret(&program.graph, &arguments).unwrap();
        if let Some(card) = &card {
            let actual = run_on_device(card, &program, &arguments).unwrap();
            assert_close(&actual, &expected, fraction, &format!("on the card, in\n{body}"));
            continue;
        }
        for (architecture, multiprocessors) in MACHINES {
            let what = format!("for sm_{architecture} x {multiprocessors}, in\n{body}");
            let plan = compile(&program, architecture, multiprocessors);
            let is_sharded = sharded == Some((architecture, multiprocessors)) && has_shards(&plan);
            assert!(
                is_sharded || plan.kernels.iter().any(uses_tensor_cores),
                "no tensor cores {what}"
            );
            assert_close(&simulator::run(&plan, &arguments), &expected, fraction, &what);
        }
    }
}

#[test]
fn products_match() {
    check(programs::products(), 1e-2);
}

#[test]
fn the_runners_up_match_too() {
    let bodies = [
        programs::product("bf16", [72, 40, 520], [1, 0]),
        programs::attention("bf16", [130, 96, 32]),
    ];
    for body in bodies {
        let program = parse(&body);
        let arguments = arguments_for(&program);
        let expected = interpret(&program.graph, &arguments).unwrap();
        for rank in [1, 2, 7, 19, 45] {
            let actual = simulator::run(&compile_rank(&program, 90, 2, Some(rank)), &arguments);
            assert_close(&actual, &expected, 2e-2, &format!("at rank {rank}, in\n{body}"));
        }
    }
}

#[test]
fn bits_do_not_depend_on_what_a_tuner_takes() {
    let large = [("bf16", [2048, 1024, 512]), ("f32", [1000, 520, 300]), ("f16", [96, 200, 8000])];
    let mut bodies = vec![
        programs::product("bf16", [130, 72, 100], [1, 0]),
        programs::product("f32", [72, 40, 328], [0, 1]),
        programs::product("f16", [16, 24, 3000], [0, 0]),
        programs::product("f64", [72, 80, 50], [1, 0]),
        programs::normalised_product(),
    ];
    let (card, mut others) = (open_card(false), 0);
    if card.is_some() {
        bodies.extend(large.map(|(dtype, sizes)| programs::product(dtype, sizes, [1, 0])));
        bodies.extend(programs::convolutions());
    }
    for body in bodies {
        let program = parse(&body);
        let arguments = arguments_for(&program);
        if let Some(card) = &card {
            let run = |options: Options| run_with(card, options, &program, &arguments).unwrap();
            others += check_tunable_bits(card.target(), &body, run);
            continue;
        }
        for target in MACHINES.map(|(architecture, count)| target(architecture, count)) {
            others += check_tunable_bits(&target, &body, |options| {
                let plan = millstream_compiler::compile(&program, &target, &options).unwrap();
                simulator::run(&plan, &arguments)
            });
        }
    }
    assert!(others >= 20, "only {others} schedules were tried");
}

#[test]
fn multiply_adds_match_with_every_tiling() {
    for (dtype, sizes, order) in [("f32", [72, 40, 520], [1, 0]), ("f64", [35, 66, 21], [0, 1])] {
        let body = programs::product(dtype, sizes, order).replace(" }", " precision=highest }");
        let program = parse(&body);
        let arguments = arguments_for(&program);
        let expected = interpret(&program.graph, &arguments).unwrap();
        for rank in 0..14 {
            let plan = compile_rank(&program, 90, 4, Some(rank));
            let what = format!("at rank {rank}, in\n{body}");
            assert_close(&simulator::run(&plan, &arguments), &expected, 1e-5, &what);
        }
    }
}

#[test]
fn quantised_weights_are_decoded_as_they_are_staged() {
    let plan = compile(&parse(&programs::quantised("bf16", [16, 4096, 4096], 0, 1)), 90, 132);
    assert!(plan.arena_bytes < 4096 * 4096, "{} bytes", plan.arena_bytes);

    let cases = [
        ("bf16", [16, 136, 520], 0, 1),
        ("f16", [64, 67, 301], 1, 0),
        ("f32", [24, 72, 328], 1, 1),
    ];
    let bodies = cases
        .map(|(dtype, sizes, summed, scaled)| programs::quantised(dtype, sizes, summed, scaled));
    for body in &bodies {
        let program = parse(body);
        let arguments = arguments_for(&program);
        let expected = interpret(&program.graph, &arguments).unwrap();
        for rank in (0..60).step_by(4) {
            let actual = simulator::run(&compile_rank(&program, 90, 2, Some(rank)), &arguments);
            assert_close(&actual, &expected, 1e-2, &format!("at rank {rank}, in\n{body}"));
        }
    }
    check(bodies.into(), 1e-2);
}

#[test]
fn matrices_that_data_chooses_are_read_in_place() {
    let body = "%x = parameter bf16[5,70,96]  %w = parameter bf16[3,96,136]
        %drawn = parameter i8[5]  %mask = constant i8[5]{3}  %chosen = and(%drawn, %mask)
        %m = gather(%w, %chosen)
          axes={ window=[1,2] collapsed=[0] index_map=[0] index_vector=1 } slice_sizes=[1,96,136]
        %y = dot(%x, %m)
          with={ lhs_batch=[0] rhs_batch=[0] lhs_contract=[2] rhs_contract=[1] dtype=bf16 }
        return(%y)";
    assert!(compile(&parse(body), 90, 1).arena_bytes < 96 * 136);
    check(vec![body.into()], 1e-2);
}

#[test]
fn convolutions_match() {
    check(programs::convolutions(), 1e-2);
}

#[test]
fn moments_are_summed_in_the_epilogue() {
    let plan = compile(&parse(&programs::normalised_product()), 90, 132);
    let reads_result = |command: &&Command| matches!(command, Command::Launch(it) if it.buffers.iter().any(|span| span.bytes == 2100 * 72 * 4));
    assert_eq!(plan.commands.iter().filter(reads_result).count(), 1);
    check(vec![programs::normalised_product()], 1e-3);
}

#[test]
fn epilogues_in_sixteen_bits_match() {
    check(["bf16", "f16"].map(programs::activation).into(), 2e-2);
}

#[test]
fn a_recurrent_layer_is_one_kernel() {
    let bodies = [programs::recurrence("f32", [40, 60]), programs::recurrence("bf16", [20, 24])];
    for (body, multiprocessors) in bodies.iter().zip([132, 2]) {
        let plan = compile(&parse(body), 90, multiprocessors);
        assert!(plan.kernels.iter().any(Kernel::is_cooperative));
        assert!(!plan.commands.iter().any(|command| matches!(command, Command::Repeat { .. })));
    }
    let [wide, narrow] = bodies;
    check(vec![wide], 3e-2);
    // One multiprocessor cannot hold this layer at once.
    check_with_shards(vec![narrow], 3e-2, Some((90, 1)));
}

#[test]
fn selection_from_long_rows_matches() {
    let program = parse(&programs::selection());
    let arguments = arguments_for(&program);
    let actual = simulator::run(&compile(&program, 90, 132), &arguments);
    assert_close(&actual, &interpret(&program.graph, &arguments).unwrap(), 0.0, "in top_k");
}

#[test]
fn attention_matches() {
    check(programs::attentions(), 2e-2);
}

#[test]
fn a_square_matrix_is_summed_along_the_axis_that_each_product_names() {
    let bodies = [(0, 0), (1, 1), (0, 1), (1, 0)].map(|(first, second)| {
        format!(
            "%x = parameter bf16[128,64]  %w = parameter bf16[64,64]
             %s = dot(%x, %w) with={{ lhs_contract=[1] rhs_contract=[{first}] dtype=bf16 }}
             %t = tanh(%s)
             %y = dot(%t, %w) with={{ lhs_contract=[1] rhs_contract=[{second}] dtype=bf16 }}
             return(%y)"
        )
    });
    check(bodies.into(), 2e-2);
}

#[test]
fn attention_never_stores_its_scores() {
    let side = 2048;
    let plan = compile(&parse(&programs::attention("bf16", [side, side, 64])), 90, 132);
    assert!(plan.arena_bytes < side * side, "{} bytes", plan.arena_bytes);
    let attentions = plan.commands.iter().filter(|command| {
        matches!(command, Command::Launch(launch) if uses_tensor_cores(&plan.kernels[launch.kernel]))
    });
    assert_eq!(attentions.count(), 3);
}

#[test]
fn the_highest_precision_keeps_off_tensor_cores() {
    let body = programs::product("f32", [128; 3], [1, 0]);
    let plan = compile(&parse(&body.replace("dtype=f32", "dtype=f32 precision=highest")), 90, 132);
    assert!(!plan.kernels.iter().any(uses_tensor_cores));
}
