//! The kernels for small matrices against the interpreter: simulated, and on a card.

use itertools::iproduct;
use millstream_graph::{Literal, Program, interpret};

use crate::{compile, parse, run};

/// Runs `body` on random parameters, with `diagonal` added to the first one's diagonals, and gives
/// its results and the interpreter's. It must take so many launches.
fn results(body: &str, diagonal: f64, launches: Option<usize>) -> [Vec<Literal>; 2] {
    let (program, mut rng): (Program, _) = (parse(body), fastrand::Rng::with_seed(3));
    let arguments = program.graph.parameters().iter().enumerate().map(|(position, &value)| {
        let ty = program.graph.ty(value).clone();
        let (rows, columns) = (ty.shape[1], ty.shape[2]);
        let is_raised = |at: usize| position == 0 && at / columns % rows == at % columns;
        Literal::from_fn(ty, |at| rng.f64() - 0.5 + diagonal * f64::from(is_raised(at)))
    });
    let (arguments, plan): (Vec<_>, _) = (arguments.collect(), compile(&program, 90, 1));
    assert!(launches.is_none_or(|count| count == plan.commands.len()), "{body}");
    [run(&program, &arguments), interpret(&program.graph, &arguments).unwrap()]
}

fn check(body: &str, diagonal: f64, launches: Option<usize>) {
    let tolerance = if body.contains("f64") { 1e-11 } else { 2e-4 };
    let [actual, expected] = results(body, diagonal, launches);
    for (actual, expected) in actual.iter().zip(&expected) {
        for at in 0..expected.ty().elements() {
            let [x, y] = [actual, expected].map(|it| it.get(at).to_complex().re);
            let is_close = (x - y).abs() <= tolerance * y.abs().max(1.0);
            assert!(is_close || x.is_nan() && y.is_nan(), "{x} for {y} at {at}: {body}");
        }
    }
}

#[test]
fn lu_has_the_interpreters_pivots() {
    for (ty, launches) in [
        ("f32[9,32,32]", Some(1)),
        ("f64[3,19,19]", Some(1)),
        ("f32[2,300,6]", Some(1)),
        ("f64[17,10,23]", Some(1)),
        ("f64[2,70,45]", None),
    ] {
        let body = format!("%x = parameter {ty}  %a, %b, %c = lu(%x)  return(%a, %b, %c)");
        check(&body, 0.0, launches);
    }
}

#[test]
fn cholesky_reads_one_triangle_and_fails_with_nans() {
    let types = [("f32[9,9,9]", Some(1)), ("f32[1,101,101]", Some(1)), ("f64[1,80,80]", None)];
    for ((ty, launches), diagonal) in iproduct!(types, [20.0, 0.6]) {
        let body = format!("%x = parameter {ty}  %a = cholesky(%x) lower=false  return(%a)");
        check(&body, diagonal, launches);
    }
}

#[test]
fn every_form_of_triangular_solve_is_one_launch() {
    let sizes = [("f32", 5, 32, 1), ("f64", 2, 13, 22), ("f32", 1, 70, 8)];
    for ((ty, count, size, sides), form) in iproduct!(sizes, 0..16) {
        let [left, lower, transpose, unit] = [1, 2, 4, 8].map(|bit| form & bit != 0);
        let [rows, columns] = if left { [size, sides] } else { [sides, size] };
        let body = format!(
            "%m = parameter {ty}[{count},{size},{size}]  %x = parameter {ty}[{count},{rows},{columns}]
             %a = triangular_solve(%m, %x)
               left={left} lower={lower} unit_diagonal={unit} transpose={transpose}
             return(%a)"
        );
        check(&body, 4.0, Some(1));
    }
}

#[test]
fn eigenvectors_are_the_interpreters_but_for_their_signs() {
    for (ty, lower) in [("f32[70,2,2]", true), ("f64[5,7,7]", false), ("f64[1,34,34]", true)] {
        let program = |op: &str| format!("%x = parameter {ty}  {op}(%x) lower={lower}");
        check(&format!("{} return(%values)", program("%values = eigvalsh")), 0.0, Some(1));
        let signless = "%sizes = abs(%vectors)  return(%sizes, %values)";
        check(&format!("{} {signless}", program("%vectors, %values = eigh")), 0.0, Some(2));
    }
    check("%x = parameter f32[2,6,6]  %a = eigvalsh(%x) lower=true  return(%a)", f64::NAN, Some(1));
}
