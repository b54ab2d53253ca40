//! Sorts and scatters against the interpreter, bit for bit: simulated, and on a card.

use itertools::{Itertools, iproduct};
use millstream_graph::{Literal, interpret};

use crate::{compile, parse, run};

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
    assert!(run(&program, &arguments) == interpret(&program.graph, &arguments).unwrap(), "{body}");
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

#[test]
fn long_lists_of_places_may_be_in_order_or_not() {
    let patterns: [fn(&mut fastrand::Rng, usize) -> i64; 3] = [
        |_, position| position as i64 / 7,
        |_, position| position as i64 / 7 - i64::from(position == 4100) * 300,
        |rng, _| rng.i64(-20..720),
    ];
    for pattern in patterns {
        let body =
            "%places = parameter i32[5000]  %table = parameter f64[700]  %x = parameter f64[5000]
             %y = scatter(%table, %places, %x)
               axes={ window=[] collapsed=[0] index_map=[0] index_vector=1 } combiner=add:f64
             return(%y)";
        check(body, pattern);
    }
}

#[test]
fn each_place_keeps_the_digits_of_its_own_updates() {
    let program = parse(
        "%places = parameter i32[9000]  %table = parameter f32[3000]  %x = parameter f32[9000]
         %y = scatter(%table, %places, %x)
           axes={ window=[] collapsed=[0] index_map=[0] index_vector=1 } combiner=add:f32
         return(%y)",
    );
    // Each place has its own scale, at which its three updates add up exactly.
    let scales: [fn(usize) -> f64; 4] = [
        |_| 1.0,
        |place| 2f64.powi(place as i32 % 200 - 100),
        |place| if place == 1234 { 2f64.powi(90) } else { 2f64.powi(-(place as i32 % 30)) },
        |place| [0.0, -0.0, 1.0, f64::INFINITY][place % 4],
    ];
    for (scale, old) in iproduct!(scales, [0.0, -0.0]) {
        let (mut rng, ty) = (fastrand::Rng::with_seed(2), |at: usize| {
            program.graph.ty(program.graph.parameters()[at]).clone()
        });
        let arguments = [
            Literal::from_fn(ty(0), |at| (at % 3000) as i64),
            Literal::from_fn(ty(1), |_| old),
            Literal::from_fn(ty(2), |at| f64::from(rng.i8(-2..3)) * scale(at % 3000)),
        ];
        let [actual, expected] =
            [run(&program, &arguments), interpret(&program.graph, &arguments).unwrap()];
        for at in 0..3000 {
            let [x, y] = [&actual, &expected].map(|it| it[0].get(at).to_complex().re);
            assert!(x.to_bits() == y.to_bits() || x.is_nan() && y.is_nan(), "{x} for {y} at {at}");
        }
    }
}

#[test]
fn the_pieces_of_a_concatenation_share_a_launch() {
    let pieces = (0..12).map(|at| {
        format!("%{at} = slice(%x) ranges=[{at}:{}:1]  %p{at} = negate(%{at})", 2 * at + 30)
    });
    let names = (0..12).map(|at| format!("%p{at}")).join(", ");
    let body = format!(
        "%x = parameter i32[60]  {}  %y = concatenate({names}) axis=0  return(%y)",
        pieces.format("  ")
    );
    check(&body, |rng, _| rng.i64(-99..99));
    assert!(compile(&parse(&body), 90, 1).commands.len() <= 2);
}
