//! Sorts and scatters against the interpreter, bit for bit: simulated, and on a card.

use itertools::iproduct;
use millstream_graph::{Literal, interpret};
use millstream_testing::run_on_device;

use crate::{compile, open_card, parse, simulator};

/// `integer` gives the elements of the first parameter. The others hold small whole numbers, whose
/// sums are exact in any order.
fn check(body: &str, mut integer: impl FnMut(&mut fastrand::Rng, usize) -> i64) {
    let (program, mut rng) = (parse(body), fastrand::Rng::with_seed(1));
    let types = program.graph.parameters().iter().map(|&value| program.graph.ty(value).clone());
    let arguments = types.enumerate().map(|(parameter, ty)| match parameter {
        0 => Literal::from_fn(ty, |position| integer(&mut rng, position)),
        _ => Literal::from_fn(ty, |_| rng.i64(-9..9)),
    });
    let arguments: Vec<_> = arguments.collect();
    let actual = match open_card(false) {
        Some(card) => run_on_device(&card, &program, &arguments).unwrap(),
        None => simulator::run(&compile(&program, 90, 1), &arguments),
    };
    assert!(actual == interpret(&program.graph, &arguments).unwrap(), "{body}");
}

#[test]
fn sorts_are_stable() {
    for (shape, ty) in [([9, 70], "i32"), ([2, 1000], "i64"), ([2, 3900], "i32")] {
        let body = format!(
            "%keys = parameter {ty}{shape:?}  %places = iota() ty=i32{shape:?} axis=1
             %0, %0.1 = sort(%keys, %places) axis=1 comparator={{
               %a = parameter {ty}[]  %b = parameter {ty}[]  %x = parameter i32[]  %y = parameter i32[]
               %before = compare(%a, %b) direction=lt  return(%before)
             }}
             return(%0, %0.1)"
        );
        check(&body, |rng, _| rng.i64(-200..200) * 0x0051_0301);
    }
}

#[test]
fn scatters_take_any_collisions() {
    const REPLACE: &str = "{ %old = parameter TY[]  %new = parameter TY[]  return(%new) }";
    const SUBTRACT: &str =
        "{ %old = parameter TY[]  %new = parameter TY[]  %y = subtract(%new, %old)  return(%y) }";
    let kinds = [
        ("f32", "add:TY"),
        ("f64", "add:TY"),
        ("bf16", "minimum:TY"),
        ("f32", "maximum:TY"),
        ("i32", "add:TY"),
        ("f32", REPLACE),
        ("i32", SUBTRACT),
    ];
    let patterns: [fn(&mut fastrand::Rng, usize) -> i64; 3] = [
        |rng, _| rng.i64(-20..2020),
        |rng, _| if rng.u8(..5) > 0 { 1999 } else { rng.i64(-20..2020) },
        |_, position| position as i64 / 45,
    ];
    for ((ty, combiner), pattern) in iproduct!(kinds, patterns) {
        let body = format!(
            "%places = parameter i32[700]  %table = parameter TY[2000,2]  %rows = parameter TY[700,2]
             %y = scatter(%table, %places, %rows)
               axes={{ window=[1] collapsed=[0] index_map=[0] index_vector=1 }} combiner={combiner}
             return(%y)"
        );
        check(&body.replace("TY", ty), pattern);
    }
}
