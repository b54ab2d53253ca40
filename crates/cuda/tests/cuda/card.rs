//! The driver: graphs, loops, branches, libraries and transfers.

use itertools::{Itertools, iproduct};
use millstream_graph::{DType, Literal, interpret};
use millstream_runtime::{Device, Error, Executable, Settings};

use crate::tensor_cores::{arguments_for, assert_close};
use crate::{open_card, parse, programs};

/// Runs one executable on each list of arguments, with all their memory alive and so at new addresses.
fn check(card: &Device, body: &str, lists: &[Vec<Literal>], fraction: f64) {
    let program = parse(body);
    let executable = Executable::compile(card, &program).unwrap();
    let upload = |literal: &Literal| card.upload(&literal.dense_bytes()).unwrap();
    let buffers = lists.iter().map(|list| list.iter().map(upload).collect_vec()).collect_vec();
    let runs = buffers.iter().map(|list| executable.run(list.clone()).unwrap()).collect_vec();
    for (run, arguments) in runs.iter().zip(lists) {
        let expected = interpret(&program.graph, arguments).unwrap();
        let actual = run.results.iter().zip(&expected).map(|(buffer, like)| {
            Literal::new(like.ty().clone(), buffer.to_vec().unwrap()).unwrap()
        });
        assert_close(&actual.collect_vec(), &expected, fraction, body);
    }
}

#[test]
fn a_missing_card_is_an_error() {
    let opened = millstream_cuda::open(&Settings::default(), usize::MAX);
    assert!(matches!(opened, Err(Error::Unavailable(_))));
}

#[test]
fn loops_and_branches_follow_their_memory() {
    let Some(card) = open_card(true) else { return };
    let looped = |limit: &str| {
        format!(
            "%x = parameter f32[256,256]  %w = parameter f32[256,256]  %n = parameter i32[]
             %zero = constant i32[]{{0}}
             %0, %0.1 = while(%zero, %x, %w, %n) condition={{
               %i = parameter i32[]  %x = parameter f32[256,256]  %w = parameter f32[256,256]
               %n = parameter i32[]  %many = constant i32[]{{301}}
               %more = compare(%i, {limit}) direction=lt  return(%more)
             }} body={{
               %i = parameter i32[]  %x = parameter f32[256,256]  %w = parameter f32[256,256]
               %n = parameter i32[]  %one = constant i32[]{{1}}  %next = add(%i, %one)
               %y = case(%i, %x, %w) branches=[{{
                 %x = parameter f32[256,256]  %w = parameter f32[256,256]  return(%x)
               }}, {{
                 %x = parameter f32[256,256]  %w = parameter f32[256,256]
                 %y = dot(%x, %w) with={{ lhs_contract=[1] rhs_contract=[0] dtype=f32 precision=highest }}
                 return(%y)
               }}, {{
                 %x = parameter f32[256,256]  %w = parameter f32[256,256]
                 %t = transpose(%x) permutation=[1,0]  %y = add(%t, %w)  return(%y)
               }}]
               return(%next, %y)
             }}
             return(%0.1)"
        )
    };
    for body in ["%n", "%many"].map(looped) {
        let mut matrices = arguments_for(&parse(&body))[..2].to_vec();
        let lists = [5, 0, 2].map(|count| {
            matrices.reverse();
            [&matrices[..], &[Literal::scalar(DType::I32, count as i64)]].concat()
        });
        check(&card, &body, &lists, 1e-4);
    }
}

#[test]
fn libraries_agree_with_the_interpreter() {
    let Some(card) = open_card(true) else { return };
    for ((dtype, fraction), left, right) in iproduct!([("f32", 1e-5), ("f64", 1e-13)], 0..2, 0..2) {
        let body = programs::product(dtype, [200, 170, 130], [left, right]);
        let body = body.replace(" }", " precision=highest }");
        check(&card, &body, &[arguments_for(&parse(&body))], fraction);
    }
}

#[test]
fn a_large_product_with_odd_rows_is_padded_for_its_library() {
    let Some(card) = open_card(true) else { return };
    let [m, n, k] = [701, 803, 2001];
    for (left, right) in iproduct!(0..2, 0..2) {
        let program = parse(&programs::product("bf16", [m, n, k], [left, right]));
        let arguments = arguments_for(&program);
        let [actual, generated] = [&card, &open_card(false).unwrap()]
            .map(|card| millstream_testing::run_on_device(card, &program, &arguments).unwrap());
        assert_close(&actual, &generated, 1e-2, "with odd rows");
    }
}

#[test]
fn transforms_agree_with_the_interpreter() {
    let Some(card) = open_card(true) else { return };
    let body = "%x = parameter f32[9,62,70]
        %a = fft(%x) kind=real_forward lengths=[62,70]  %b = fft(%a) kind=real_inverse lengths=[62,70]
        %z = complex(%x, %b)  %c = fft(%z) kind=forward lengths=[70]
        %d = fft(%c) kind=inverse lengths=[9,62,70]  %parts = bitcast(%d) dtype=f32
        %e = fft(%z) kind=real_inverse lengths=[9,62,138]
        return(%b, %parts, %e)";
    check(&card, body, &[arguments_for(&parse(body))], 1e-5);
}

#[test]
fn triangular_solves_agree_with_the_interpreter() {
    let Some(card) = open_card(true) else { return };
    for (left, lower, transpose) in iproduct!([true, false], [true, false], [true, false]) {
        let sides = if left { [2, 60, 7] } else { [2, 7, 60] };
        let body = format!(
            "%a = parameter f64[2,60,60]  %b = parameter f64{sides:?}
             %x = triangular_solve(%a, %b) left={left} lower={lower} unit_diagonal=true
                  transpose={transpose} conjugate=false
             return(%x)"
        );
        check(&card, &body, &[arguments_for(&parse(&body))], 1e-9);
    }
}

#[test]
fn under_mps_a_recurrent_layer_in_a_branch_runs_outside_the_graph() {
    let card = millstream_cuda::open_as_under_mps(&Settings::default(), 0);
    let Ok(card) = card.inspect_err(|why| millstream_testing::skip(why)) else { return };
    let layer = programs::recurrence("f32", [40, 60]);
    let parameters = layer.split_once("%zero").unwrap().0;
    let body = format!(
        "{parameters}  %which = parameter i32[]
         %r, %r.1 = case(%which, %h, %ys, %xs, %w, %v) branches=[{{ {parameters} return(%h, %xs) }}, {{ {layer} }}]
         return(%r, %r.1)"
    );
    let program = parse(&body);
    assert!(crate::compile(&program, 90, 132).kernels.iter().any(|it| it.is_cooperative()));
    let taking = |branch: i32| {
        let mut arguments = arguments_for(&program);
        arguments[5] = Literal::from_slice(&[], &[branch]).unwrap();
        arguments
    };
    check(&card, &body, &[taking(1), taking(0), taking(1)], 3e-2);
}

#[test]
fn uploads_arrive_whole() {
    let Some(card) = open_card(false) else { return };
    let mut rng = fastrand::Rng::with_seed(1);
    let sizes = [0, 1, 63, 3 << 20, 100, (21 << 20) + 5, 7];
    let sent = sizes.map(|size| (0..size).map(|_| rng.u8(..)).collect_vec());
    let buffers = sent.each_ref().map(|bytes| card.upload(bytes).unwrap());
    assert!(buffers.iter().zip(&sent).all(|(buffer, bytes)| buffer.to_vec().unwrap() == *bytes));
}
