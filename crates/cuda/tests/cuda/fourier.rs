//! Generated Fourier transforms against the interpreter: simulated, and on a card.

use millstream_graph::interpret;
use millstream_testing::run_on_device;

use crate::assembly::assemble_kernels;
use crate::tensor_cores::{arguments_for, assert_close};
use crate::{compile, open_card, parse, simulator};

#[test]
fn transforms_are_accurate_and_take_few_passes() {
    let card = open_card(false);
    for (dtype, shape, kind, lengths, passes) in [
        ("f32", "3,4096", "forward", "4096", 1),
        ("f32", "2,2030", "inverse", "2030", 1),
        ("f32", "1,9000", "forward", "9000", 2),
        ("f32", "2,1152,3", "inverse", "1152,3", 3),
        ("f32", "31,1,45", "forward", "31,1,45", 2),
        ("f64", "70,143", "forward", "143", 1),
        ("f64", "4,19,54", "inverse", "4,19,54", 3),
    ] {
        let (complex, fraction) = if dtype == "f32" { ("c64", 4e-7) } else { ("c128", 4e-14) };
        let body = format!(
            "%x = parameter {dtype}[{shape},2]  %z = bitcast(%x) dtype={complex}
             %y = fft(%z) kind={kind} lengths=[{lengths}]  %parts = bitcast(%y) dtype={dtype}
             return(%parts)"
        );
        let program = parse(&body);
        let (plan, arguments) = (compile(&program, 90, 2), arguments_for(&program));
        assert_eq!(plan.commands.len(), passes, "{body}");
        let actual = match &card {
            Some(card) => run_on_device(card, &program, &arguments).unwrap(),
            None => simulator::run(&plan, &arguments),
        };
        assert_close(&actual, &interpret(&program.graph, &arguments).unwrap(), fraction, &body);
        assemble_kernels(plan.kernels.into_iter(), 90);
    }
}
