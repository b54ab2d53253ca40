//! Complex functions against the interpreter's, and at their special values.

use itertools::{Itertools, iproduct};
use millstream_graph::{DType, Graph, Literal, Scalar, TensorType, interpret};

use super::optimized;

const INF: f64 = f64::INFINITY;

/// The results before and after the passes, as pairs of parts.
fn apply(function: &str, operands: &[Vec<[f64; 2]>]) -> [Vec<[f64; 2]>; 2] {
    let count = operands[0].len();
    let parameters =
        (0..operands.len()).map(|at| format!("%{at} = parameter c64[{count}]")).join(" ");
    let inputs = (0..operands.len()).map(|at| format!("%{at}")).join(", ");
    let graph: Graph =
        format!("{{ {parameters} %r = {function}({inputs}) return(%r) }}").parse().unwrap();
    let bits = |part: f64| Scalar::from(part).to_bits(DType::F32);
    let ty = TensorType::new(DType::C64, &[count]);
    let literal = |it: &Vec<[f64; 2]>| {
        Literal::from_bits(ty.clone(), |at| bits(it[at][0]) | bits(it[at][1]) << 32)
    };
    let arguments = operands.iter().map(literal).collect_vec();
    [graph.clone(), optimized(&graph)].map(|graph| {
        let results = interpret(&graph, &arguments).unwrap();
        results[0].iter().map(Scalar::to_complex).map(|z| [z.re, z.im]).collect()
    })
}

#[test]
fn a_reshape_does_not_take_the_parts_apart() {
    let text = "{ %x = parameter c64[6,4] %y = reshape(%x) shape=[3,8] return(%y) }";
    assert!(super::named(&optimized(&text.parse().unwrap()), "concatenate").is_empty());
}

#[test]
fn functions_are_accurate() {
    let parts = [-7.5, -1.1, -0.6, -1e-3, 2e-5, 0.3, 0.9, 2.0, 25.0];
    let grid = iproduct!(parts, parts).map(<[f64; 2]>::from).collect_vec();
    let others =
        (0..grid.len()).map(|at| grid[at * 7 % grid.len()].map(|it| it / 8.0)).collect_vec();
    let unary = "abs sign sqrt rsqrt cbrt exp exp2 expm1 log log2 log1p logistic tanh tan sin cos"
        .split(' ');
    let binary = "multiply divide power maximum minimum".split(' ');
    for (function, arity) in unary.map(|it| (it, 1)).chain(binary.map(|it| (it, 2))) {
        let [expected, actual] = apply(function, &[grid.clone(), others.clone()][..arity]);
        for (z, expected, actual) in itertools::izip!(&grid, expected, actual) {
            let error = (expected[0] - actual[0]).hypot(expected[1] - actual[1]);
            assert!(
                error <= 2e-6 * expected[0].hypot(expected[1]),
                "{function}({z:?}) = {actual:?}, not {expected:?}"
            );
        }
    }
}

#[test]
fn functions_have_the_standard_limits() {
    let huge = 2f64.powi(126);
    for (function, operands, expected) in [
        ("abs", vec![[INF, f64::NAN]], [INF, 0.0]),
        ("abs", vec![[huge * 0.75, huge]], [huge * 1.25, 0.0]),
        ("sqrt", vec![[-4.0, -0.0]], [0.0, -2.0]),
        ("sqrt", vec![[-0.0, 0.0]], [0.0, 0.0]),
        ("sqrt", vec![[f64::NAN, -INF]], [INF, -INF]),
        ("sqrt", vec![[-INF, 1.0]], [0.0, INF]),
        ("exp", vec![[INF, 0.0]], [INF, 0.0]),
        ("exp", vec![[-INF, INF]], [0.0, 0.0]),
        ("log", vec![[0.0, 0.0]], [-INF, 0.0]),
        ("log", vec![[1.0, -0.0]], [0.0, -0.0]),
        ("tanh", vec![[-200.0, 0.0]], [-1.0, 0.0]),
        ("sin", vec![[0.0, 200.0]], [0.0, INF]),
        ("divide", vec![[1.0, -1.0], [0.0, 0.0]], [INF, -INF]),
        ("divide", vec![[1.0, 1.0], [INF, INF]], [0.0, 0.0]),
        ("divide", vec![[huge, huge], [huge, huge]], [1.0, 0.0]),
        ("power", vec![[0.0, 0.0], [0.0, 0.0]], [1.0, 0.0]),
        ("power", vec![[0.0, 0.0], [2.0, 0.0]], [0.0, 0.0]),
    ] {
        let [_, actual] = apply(function, &operands.iter().map(|&z| vec![z]).collect_vec());
        assert_eq!(
            actual[0].map(f64::to_bits),
            expected.map(f64::to_bits),
            "{function}{operands:?} = {actual:?}"
        );
    }
}
