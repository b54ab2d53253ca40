use itertools::Itertools;

use crate::{Graph, interpret};

/// Applies `op`, which is written without its inputs, and prints the results.
fn run(op: &str, inputs: &[&str]) -> String {
    let (name, attributes) = op.split_once(' ').unwrap_or((op, ""));
    let constants = inputs.iter().enumerate().map(|(at, text)| format!("%{at} = constant {text}"));
    let names = (0..inputs.len()).map(|at| format!("%{at}")).join(", ");
    let parse = |results: &str| {
        let constants = constants.clone().join("\n");
        format!("{{ {constants} {results} = {name}({names}) {attributes} return({results}) }}")
            .parse()
    };
    let graph: Graph =
        parse("%a").or_else(|_| parse("%a, %b")).or_else(|_| parse("%a, %b, %c")).unwrap();
    interpret(&graph, &[]).unwrap().iter().join(" ")
}

#[test]
fn elementwise_edge_cases() {
    for (op, inputs, expected) in [
        ("divide", &["i8[3]{7, -128, -7}", "i8[3]{0, -1, 2}"][..], "i8[3]{-1, -128, -3}"),
        ("remainder", &["i8[3]{7, -128, -7}", "i8[3]{0, -1, 2}"], "i8[3]{7, 0, -1}"),
        (
            "power",
            &["i32[4]{3, -1, 2, 0}", "i32[4]{21, -3, -1, 0}"],
            "i32[4]{1870418611, -1, 0, 1}",
        ),
        ("shift_left", &["i4[3]{3}", "i4[3]{2, 4, -1}"], "i4[3]{-4, 0, 0}"),
        ("shift_right_arithmetic", &["u8[2]{128}", "u8[2]{1, 200}"], "u8[2]{192, 255}"),
        ("leading_zeros", &["i16[3]{0, 1, -1}"], "i16[3]{16, 15, 0}"),
        ("maximum", &["f32[2]{-0.0, NaN}", "f32[2]{0.0, 1}"], "f32[2]{0.0, NaN}"),
        ("add", &["bf16[2]{256}", "bf16[2]{1, 3}"], "bf16[2]{256.0, 260.0}"),
        (
            "compare direction=lt total_order=true",
            &["f32[2]{-0.0, inf}", "f32[2]{0, NaN}"],
            "bool[2]{1, 1}",
        ),
        ("bitcast dtype=u4", &["u8[1]{0x2f}"], "u4[1,2]{15, 2}"),
        ("bitcast dtype=f32", &["u16[2]{0, 0x3f80}"], "f32[]{1.0}"),
        ("sqrt", &["c64[2]{(-4, 0), (-4, -0.0)}"], "c64[2]{(0.0, 2.0), (0.0, -2.0)}"),
        (
            "reduce_precision exponent_bits=5 mantissa_bits=10",
            &["f32[4]{65519, 65520, 2049, -1e-5}"],
            "f32[4]{65504.0, inf, 2048.0, -0.0}",
        ),
    ] {
        assert_eq!(run(op, inputs), expected, "{op}");
    }
}

#[test]
fn movement_and_windows() {
    let table = "i32[3,2]{1, 2, 3, 4, 5, 6}";
    for (op, inputs, expected) in [
        ("pad padding=[-1:2:1]", &["i32[3]{1, 2, 3}", "i32[]{9}"][..], "i32[6]{9, 2, 9, 3, 9, 9}"),
        ("dynamic_slice shape=[2,1]", &[table, "i32[]{5}", "i32[]{-1}"], "i32[2,1]{3, 5}"),
        (
            "gather axes={ window=[1] collapsed=[0] index_map=[0] index_vector=1 } slice_sizes=[1,2]",
            &[table, "i32[2]{7, 0}"],
            "i32[2,2]{5, 6, 1, 2}",
        ),
        (
            "scatter axes={ window=[1] index_map=[0] index_vector=1 } combiner=add:i32",
            &["i32[4]{0}", "i32[3]{0, 3, 1}", table],
            "i32[4]{1, 7, 6, 0}",
        ),
        (
            "reduce_window window=[{ size=2 stride=2 pad_high=1 },{}] combiner=add:i32",
            &[table, "i32[]{0}"],
            "i32[2,2]{4, 6, 5, 6}",
        ),
        (
            "scan axis=0 reverse=true combiner=add:i32",
            &[table, "i32[]{0}"],
            "i32[3,2]{9, 12, 8, 10, 5, 6}",
        ),
        ("reduce axes=[0] combiner=add:bf16", &["bf16[1000]{1}", "bf16[]{0}"], "bf16[]{1000.0}"),
        ("top_k k=3", &["f32[4]{1, NaN, 1, 2}"], "f32[3]{NaN, 2.0, 1.0} i32[3]{1, 3, 0}"),
        (
            "convolution with={ window=[{ size=2 pad_low=1 base_dilation=2 reversed=true }]
                input={ batch=0 feature=2 spatial=[1] } filter={ batch=2 feature=1 spatial=[0] }
                output={ batch=0 feature=2 spatial=[1] } feature_groups=2 dtype=i32 }",
            &["i32[1,2,2]{1, 2, 3, 4}", "i32[2,1,2]{1, 10, 100, 1000}"],
            "i32[1,3,2]{1, 20, 100, 2000, 3, 40}",
        ),
    ] {
        assert_eq!(run(op, inputs), expected, "{op}");
    }
}

#[test]
fn factorisations_follow_lapack() {
    for (op, input, expected) in [
        ("cholesky lower=false", "f32[2,2]{4, 2, NaN, 10}", "f32[2,2]{2.0, 1.0, 0.0, 3.0}"),
        ("cholesky lower=true", "f32[2,1,1]{-1, 4}", "f32[2,1,1]{NaN, 2.0}"),
        ("lu", "f32[2,2]{1, 3, 2, 4}", "f32[2,2]{2.0, 4.0, 0.5, 1.0} i32[2]{1, 1} i32[2]{1, 0}"),
        ("qr", "f32[2,1]{3, 4}", "f32[2,1]{-5.0, 0.5} f32[1]{1.6}"),
        ("svd vectors=false", "f32[2,3]{3, 2, 2, 2, 3, -2}", "f32[2]{5.0, 3.0}"),
    ] {
        assert_eq!(run(op, &[input]), expected, "{op}");
    }
}
