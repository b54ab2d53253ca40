//! Factorisations in cuSOLVER. Without a card, each recipe's kernels are simulated around a stand-in
//! that reads its arguments as `cusolverDn.h` declares them.

use itertools::{Itertools, iproduct};
use millstream_cuda::solver::{Argument, Recipe};
use millstream_graph::MatrixOp::{self, *};
use millstream_graph::{DType, Graph, Literal, Op, Program, TensorType, interpret};
use millstream_testing::run_on_device;

use crate::assembly::assemble_kernels;
use crate::{open_card, simulator};

fn graph_of(op: MatrixOp, inputs: &[Literal]) -> Graph {
    let mut graph = Graph::default();
    let parameters = inputs.iter().map(|it| graph.parameter(it.ty().clone())).collect_vec();
    let results = graph.add_all(Op::Matrix(op), &parameters).unwrap();
    graph.outputs = results;
    graph
}

fn reference(op: MatrixOp, inputs: &[Literal]) -> Vec<Literal> {
    interpret(&graph_of(op, inputs), inputs).unwrap()
}

fn transposed(a: &Literal, conjugated: bool) -> Literal {
    let (rows, columns) = (a.ty().shape[0], a.ty().shape[1]);
    Literal::from_fn(TensorType::new(a.ty().dtype, &[columns, rows]), |at| {
        let z = a.get(at % rows * columns + at / rows).to_complex();
        if conjugated { z.conj() } else { z }
    })
}

/// Does what the recipe's routine does.
fn stand_in(recipe: &Recipe, memory: &mut [Vec<u8>]) {
    let declared = match recipe.call.name {
        "potrf" => "uplo n A lda work lwork info",
        "getrf" => "m n A lda work ipiv info",
        "geqrf" => "m n A lda tau work lwork info",
        "orgqr" | "ungqr" => "m n k A lda tau work lwork info",
        "syevd" | "heevd" => "jobz uplo n A lda W work lwork info",
        "gesvdj" => "jobz econ m n A lda S U ldu V ldv work lwork info params",
        _ => "jobu jobvt m n A lda S U ldu V ldv work lwork rwork info",
    };
    let named = declared.split(' ').zip_eq(recipe.call.arguments.clone()).collect_vec();
    let find = |name: &str| named.iter().find(|it| it.0 == name).map(|it| it.1);
    let value = |name: &str| match find(name)? {
        Argument::Number(value) | Argument::Buffer(value) => Some(value),
        other => panic!("{name} is {other:?}"),
    };
    let (n, dtype) = (value("n").unwrap(), recipe.dtype);
    let m = value("m").unwrap_or(n);
    assert_eq!((find("work"), value("info")), (Some(Argument::Workspace), Some(recipe.status)));
    assert!(find("lwork").is_none_or(|it| it == Argument::WorkspaceSize));
    for (name, expected) in [("lda", m), ("ldu", m), ("ldv", n), ("uplo", 0)] {
        assert!(value(name).is_none_or(|it| it == expected), "{name}");
    }
    let read = |name, shape: &[usize]| {
        Literal::new(TensorType::new(dtype, shape), &memory[value(name).unwrap()][..]).unwrap()
    };
    let (a, columns) = ([transposed(&read("A", &[n, m]), false)], |a| transposed(a, false));
    let results;
    let written = match recipe.call.name {
        "potrf" => {
            results = reference(Cholesky { lower: true }, &a);
            let failed = results[0].get(0).to_complex().is_nan();
            let info = Literal::scalar(DType::I32, i64::from(failed));
            vec![("A", columns(if failed { &a[0] } else { &results[0] })), ("info", info)]
        }
        "getrf" => {
            results = reference(Lu, &a);
            let pivots =
                Literal::from_fn(results[1].ty().clone(), |at| results[1].get(at).to_f64() + 1.0);
            vec![("A", columns(&results[0])), ("ipiv", pivots)]
        }
        "geqrf" => {
            results = reference(Qr, &a);
            vec![("A", columns(&results[0])), ("tau", results[1].clone())]
        }
        "orgqr" | "ungqr" => {
            results =
                reference(HouseholderProduct, &[a[0].clone(), read("tau", &[value("k").unwrap()])]);
            vec![("A", columns(&results[0]))]
        }
        "syevd" | "heevd" => {
            results = reference(Eigh { lower: true }, &a);
            let vectors = if value("jobz") == Some(1) { &results[0] } else { &a[0] };
            vec![("A", columns(vectors)), ("W", results[1].clone())]
        }
        name => {
            assert!(m >= n && value("jobu") == value("jobvt"));
            let full = value("econ") == Some(0) || value("jobu") == Some(b'A'.into());
            results = reference(Svd { vectors: true, full }, &a);
            let v = match name {
                "gesvdj" => transposed(&transposed(&results[2], true), false),
                _ => columns(&results[2]),
            };
            vec![("S", results[0].clone()), ("U", columns(&results[1])), ("V", v)]
        }
    };
    for (name, literal) in written {
        memory[value(name).unwrap()][..literal.ty().bytes()]
            .copy_from_slice(&literal.dense_bytes());
    }
}

fn simulate(op: MatrixOp, inputs: &[Literal], like: &[Literal]) -> Vec<Literal> {
    let recipe = Recipe::new(op, &inputs.iter().map(Literal::ty).collect_vec()).unwrap();
    let mut memory = recipe.buffers.iter().map(|&bytes| vec![0x7b; bytes]).collect_vec();
    memory[recipe.status].fill(0);
    memory.iter_mut().zip(inputs).for_each(|(to, from)| to.copy_from_slice(&from.dense_bytes()));
    for (launches, then_call) in [(&recipe.before, true), (&recipe.after, false)] {
        for (launch, buffers) in launches {
            let given = buffers.iter().map(|&it| memory[it].clone()).collect();
            let left =
                simulator::launch(&launch.kernel, launch.groups as u64, &launch.arguments, given);
            buffers.iter().zip(left).for_each(|(&it, bytes)| memory[it] = bytes);
        }
        if then_call {
            stand_in(&recipe, &mut memory);
        }
    }
    let results = like.iter().zip(&memory[inputs.len()..]);
    results.map(|(like, bytes)| Literal::new(like.ty().clone(), &bytes[..]).unwrap()).collect()
}

/// Vectors are fixed only up to their phases, which cancel in the sum of their outer products.
fn without_phases(op: MatrixOp, results: &[Literal]) -> Vec<Literal> {
    let (values, left, right) = match (op, results) {
        (Eigh { .. }, [vectors, values]) => (values, vectors, transposed(vectors, true)),
        (Svd { .. }, [values, u, v]) => (values, u, v.clone()),
        _ => return results.to_vec(),
    };
    let (width, columns) = (left.ty().shape[1], right.ty().shape[1]);
    let ty = TensorType::new(left.ty().dtype, &[left.ty().shape[0], columns]);
    let product = Literal::from_fn(ty, |at| {
        let term = |k| {
            let [x, y] =
                [left.get(at / columns * width + k), right.get(k * columns + at % columns)];
            x.to_complex() * y.to_complex() * values.get(k).to_f64()
        };
        (0..values.ty().elements()).map(term).reduce(|x, y| x + y).unwrap()
    });
    vec![values.clone(), product]
}

/// Every op on matrices whose shorter side is `n`, with `spoiled` in a corner that some must not read.
fn check_all(n: usize, run: impl Fn(MatrixOp, &[Literal], &[Literal]) -> Vec<Literal>) {
    let svds =
        [(false, false), (true, false), (true, true)].map(|(vectors, full)| Svd { vectors, full });
    let symmetric =
        [true, false].map(|lower| [Cholesky { lower }, Eigh { lower }, Eigvalsh { lower }]);
    let mut cases = iproduct!(symmetric.concat(), [[n, n]], [0.5, f64::NAN, 1e3]).collect_vec();
    cases.extend(iproduct!([&svds[..], &[Lu, Qr]].concat(), [[n + 37, n], [n, n + 37]], [0.5]));
    cases.extend(iproduct!([svds[1]], [[1030, n], [n, 1030]], [0.5]));
    cases.extend([(svds[1], [n, n], f64::INFINITY), (HouseholderProduct, [n + 37, n], 0.5)]);
    let mut rng = fastrand::Rng::with_seed(5);
    for ((op, shape, spoiled), dtype) in iproduct!(cases, [DType::F32, DType::C128]) {
        let mut random = |shape: &[usize], shift: &dyn Fn(usize) -> f64| {
            Literal::from_fn(TensorType::new(dtype, shape), |at| {
                let mut z =
                    millstream_graph::Scalar::from(rng.f64() - 0.5 + shift(at)).to_complex();
                z.im = if dtype.is_complex() { rng.f64() - 0.5 } else { 0.0 };
                z
            })
        };
        let raised = if matches!(op, Cholesky { .. }) { n as f64 } else { 0.0 };
        let shift = |at: usize| {
            if at == 1 { spoiled } else { raised * f64::from(at.is_multiple_of(n + 1)) }
        };
        let mut inputs = vec![random(&shape, &shift)];
        if op == HouseholderProduct {
            inputs = reference(Qr, &inputs);
        }
        let expected = reference(op, &inputs);
        let [actual, expected] =
            [&run(op, &inputs, &expected), &expected].map(|it| without_phases(op, it));
        let tolerance = if dtype == DType::F32 { 2e-3 } else { 1e-10 };
        for (actual, expected) in actual.iter().zip_eq(&expected) {
            let largest = expected.iter().map(|it| it.to_complex().norm()).fold(0.0, f64::max);
            for (x, y) in actual.iter().zip_eq(expected.iter()) {
                let (x, y) = (x.to_complex(), y.to_complex());
                let is_close = (x - y).norm() <= tolerance * largest || x.is_nan() && y.is_nan();
                assert!(is_close, "{x} for {y} in {op:?} of {dtype}{shape:?} with {spoiled}");
            }
        }
    }
}

#[test]
fn recipes_agree_with_the_interpreter() {
    check_all(5, simulate);
}

#[test]
fn recipes_assemble() {
    let ops = [Cholesky { lower: true }, Eigh { lower: false }, Lu];
    let recipes = iproduct!(ops, [DType::F32, DType::C128])
        .map(|(op, dtype)| Recipe::new(op, &[&TensorType::new(dtype, &[9, 9])]).unwrap());
    let launches = recipes.flat_map(|recipe| recipe.before.into_iter().chain(recipe.after));
    let kernels = launches.map(|(launch, _)| launch.kernel);
    assemble_kernels(kernels.inspect(|kernel| kernel.verify().unwrap()), 90);
}

#[test]
fn large_factorisations_agree_with_the_interpreter() {
    let Some(card) = open_card(true) else { return };
    check_all(130, |op, inputs, _| {
        let program =
            Program { name: "test".into(), graph: graph_of(op, inputs), donated: Vec::new() };
        run_on_device(&card, &program, inputs).unwrap()
    });
}
