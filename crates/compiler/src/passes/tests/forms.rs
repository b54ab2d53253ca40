//! The forms that particular programs come out in.

use fastrand::Rng;
use itertools::Itertools;
use millstream_graph::{DType, Direction, Graph, Literal, Op, TensorType};

use super::{SPECIAL, WHOLE, checked, named};

/// Checks a program, and that it becomes these ops, parameters and constants aside.
fn becomes(numbers: &[f64], text: &str, expected: &str) {
    let graph: Graph = format!("{{ {text} }}").parse().unwrap_or_else(|error| panic!("{error}"));
    let graph = checked(&graph, &mut Rng::with_seed(0), numbers);
    let ops = graph.nodes().iter().map(|node| &node.op);
    let ops = ops.filter(|op| !matches!(op, Op::Parameter(_) | Op::Constant(_)));
    assert_eq!(ops.map(Op::name).join(" "), expected, "{graph}");
}

#[test]
fn equal_work_is_done_once_and_before_its_broadcast() {
    becomes(
        SPECIAL,
        "%x = parameter f32[1,3]
         %a = broadcast(%x) shape=[4,3] axes=[0,1]
         %b = broadcast(%x) shape=[4,3] axes=[0,1]
         %c = exp(%a) %d = exp(%b) %e = maximum(%c, %d) return(%e)",
        "reshape exp broadcast",
    );
}

#[test]
fn a_barrier_keeps_equal_work_apart() {
    becomes(
        SPECIAL,
        "%x = parameter f32[3] %y = barrier(%x) %a = exp(%x) %b = exp(%y) return(%a, %b)",
        "exp exp",
    );
}

#[test]
fn adding_zero_stays_and_subtracting_it_goes() {
    let program = |op| {
        format!("%x = parameter f32[40] %z = constant f32[40]{{0}} %y = {op}(%x, %z) return(%y)")
    };
    becomes(SPECIAL, &program("add"), "add");
    becomes(SPECIAL, &program("subtract"), "");
}

#[test]
fn constant_powers_keep_their_special_values() {
    for (exponent, ops) in [
        ("0.5", "abs compare add select sqrt"),
        ("-1.5", "abs compare add select rsqrt multiply abs multiply"),
        ("-2", "divide multiply"),
        ("3", "multiply multiply"),
    ] {
        let program = format!(
            "%x = parameter f32[60] %e = constant f32[60]{{{exponent}}} %y = power(%x, %e) return(%y)"
        );
        becomes(SPECIAL, &program, ops);
    }
}

#[test]
fn only_a_product_with_one_use_is_fused() {
    let start =
        "%x = parameter f32[9] %y = parameter f32[9] %p = multiply(%x, %y) %s = add(%p, %y)";
    becomes(SPECIAL, &format!("{start} return(%s)"), "fma");
    becomes(SPECIAL, &format!("{start} return(%s, %p)"), "multiply add");
}

#[test]
fn positions_are_counted_in_32_bits_when_they_fit() {
    let program = |stride: u64| {
        format!(
            "%i = iota() ty=u64[300] axis=0 %s = constant u64[300]{{{stride}}} %p = multiply(%i, %s)
             %n = constant u64[300]{{32}} %h = shift_right_logical(%p, %n)
             %low = convert(%p) dtype=u32 %high = convert(%h) dtype=u32 return(%low, %high)"
        )
    };
    becomes(WHOLE, &program(1000), "iota multiply");
    becomes(WHOLE, &program(1 << 30), "iota multiply shift_right_logical iota multiply convert");
}

#[test]
fn a_factor_leaves_a_sum_of_deviations_only() {
    let program = |centre: &str| {
        format!(
            "%x = parameter f32[8,40] %k = parameter f32[40] %z = constant f32[]{{0}}
             %s = reduce(%x, %z) axes=[0] combiner=add:f32 %n = constant f32[40]{{8}} %m = divide(%s, %n)
             %c = broadcast({centre}) shape=[8,40] axes=[1] %d = subtract(%x, %c)
             %f = broadcast(%k) shape=[8,40] axes=[1] %p = multiply(%f, %d)
             %r = reduce(%p, %z) axes=[0] combiner=add:f32 return(%r)"
        )
    };
    becomes(SPECIAL, &program("%m"), "reduce multiply broadcast subtract reduce subtract fma");
    becomes(SPECIAL, &program("%k"), "broadcast subtract multiply reduce");
}

#[test]
fn small_branches_become_a_choice() {
    let branch = |op| format!("{{ %x = parameter f32[4] %y = {op}(%x) return(%y) }}");
    let (first, second) = (branch("abs"), branch("negate"));
    becomes(
        WHOLE,
        &format!(
            "%i = parameter i32[] %x = parameter f32[4] %y = case(%i, %x) branches=[{first},{second}] return(%y)"
        ),
        "negate compare abs broadcast select",
    );
}

#[test]
fn a_group_norm_works_on_whole_rows() {
    for (axes, statistics) in [("1,3", "0,2"), ("1,2", "0,3")] {
        becomes(
            SPECIAL,
            &format!(
                "%x = parameter f32[2,9,30] %z = constant f32[]{{0}} %g = reshape(%x) shape=[2,9,6,5]
                 %s = reduce(%g, %z) axes=[{axes}] combiner=add:f32
                 %b = broadcast(%s) shape=[2,9,6,5] axes=[{statistics}] %d = subtract(%g, %b)
                 %y = reshape(%d) shape=[2,9,30] return(%y)"
            ),
            &format!(
                "reduce reshape reduce iota {} gather broadcast subtract",
                if axes == "1,3" { "divide" } else { "remainder" }
            ),
        );
    }
}

#[test]
fn alternating_pads_are_interleaved() {
    for (odd, ends, ops) in [
        (5, [1, 0], "add add reshape reshape concatenate reshape"),
        (4, [0, 1], "add add pad reshape reshape concatenate reshape slice"),
    ] {
        let program = format!(
            "%a = parameter f32[5,3] %b = parameter f32[{odd},3] %z = constant f32[]{{0}}
             %c = pad(%a, %z) padding=[0:{}:1,0:0:0] %d = pad(%b, %z) padding=[1:{}:1,0:0:0]
             %y = add(%d, %c) return(%y)",
            ends[0], ends[1]
        );
        becomes(SPECIAL, &program, ops);
    }
}

#[test]
fn a_running_window_keeps_the_order_of_its_terms() {
    for padding in ["pad_low", "pad_high"] {
        let program = format!(
            "%x = parameter f32[20] %z = constant f32[]{{0}}
             %y = reduce_window(%x, %z) window=[{{ size=20 {padding}=19 }}] combiner={{
               %a = parameter f32[] %b = parameter f32[] %z = constant f32[]{{0}}
               %none = compare(%b, %z) direction=eq %last = select(%none, %a, %b) return(%last)
             }}
             return(%y)"
        );
        becomes(WHOLE, &program, "scan compare select");
    }
}

#[test]
fn a_gather_at_the_greatest_index_stays_one() {
    becomes(
        WHOLE,
        "%x = parameter f32[6] %i = constant u64[2,1]{0, 18446744073709551615}
         %y = gather(%x, %i) axes={ collapsed=[0] index_map=[0] index_vector=1 } slice_sizes=[1]
         return(%y)",
        "gather",
    );
}

#[test]
fn a_transposed_dot_swaps_its_operands() {
    becomes(
        WHOLE,
        "%a = parameter f32[6,7] %b = parameter f32[6,8]
         %c = dot(%a, %b) with={ lhs_contract=[0] rhs_contract=[0] dtype=f32 }
         %d = transpose(%c) permutation=[1,0] return(%d)",
        "dot",
    );
}

#[test]
fn a_network_with_channels_first_is_transposed_only_at_its_ends() {
    let axes = "{ batch=0 feature=1 spatial=[2,3] }";
    let with = format!(
        "with={{ window=[{{ size=2 }},{{ size=2 }}] input={axes} filter={axes} output={axes} dtype=f32 }}"
    );
    for batch in [1, 2] {
        let program = format!(
            "%x = parameter f32[{batch},3,6,6] %w = parameter f32[3,3,2,2]
             %a = convolution(%x, %w) {with} %b = abs(%a) %c = convolution(%b, %w) {with} return(%c)"
        );
        let graph =
            checked(&format!("{{ {program} }}").parse().unwrap(), &mut Rng::with_seed(0), WHOLE);
        assert_eq!(super::named(&graph, "transpose").len(), 2, "{graph}");
    }
}

#[test]
fn unused_loop_state_goes_but_host_calls_stay() {
    let parameters = "%i = parameter i32[] %x = parameter f32[4] %y = parameter f32[4]";
    let text = format!(
        "{{ {parameters} %r, %r.1, %r.2 = while(%i, %x, %y)
           condition={{ {parameters} %n = constant i32[]{{3}} %t = compare(%i, %n) direction=lt return(%t) }}
           body={{ {parameters} %n = constant i32[]{{1}} %j = add(%i, %n) %u = exp(%x) %v = exp(%y)
                   host_call(%u) channel=1 return(%j, %u, %v) }}
         return() }}"
    );
    let graph = super::optimized(&text.parse().unwrap());
    let body = super::named(&graph, "while")[0].regions()[1];
    assert_eq!((body.outputs.len(), super::named(body, "host_call").len()), (2, 1), "{graph}");
}

#[test]
fn a_table_of_indices_is_tested_only_for_what_it_may_hold() {
    let mut graph = Graph::new();
    let table = graph.constant(Literal::from_fn(TensorType::new(DType::I32, &[900]), |at| at % 7));
    let tests = [0, 6, 7].map(|bound| graph.compare_with(Direction::Lt, table, bound).unwrap());
    graph.outputs = tests.into();
    assert_eq!(named(&checked(&graph, &mut Rng::with_seed(0), WHOLE), "compare").len(), 1);
}

#[test]
fn a_sum_that_is_narrowed_again_is_never_widened() {
    let text = "%x = parameter i8[3,400]  %wide = convert(%x) dtype=i32  %zero = constant i32[]{0}
        %sum = reduce(%wide, %zero) axes=[1] combiner=add:i32
        %narrow = convert(%sum) dtype=i8  return(%narrow)";
    becomes(&[100.0, 127.0, -3.0], text, "reduce");
}
