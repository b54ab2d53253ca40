//! Eigenvectors and singular vectors are not unique, so they are checked by what defines them.

use millstream::graph::{DType, Graph, Literal, MatrixOp, Op, Program, TensorType, interpret};
use millstream_testing::{Case, run_on_device};
use num_complex::Complex64;

use crate::{DEVICES, describe};

/// Rows of elements.
type Matrix = Vec<Vec<Complex64>>;

fn matrix(literal: &Literal, item: usize) -> Matrix {
    let shape = &literal.ty().shape;
    let (rows, columns) = if shape.len() == 3 { (shape[1], shape[2]) } else { (1, shape[1]) };
    let element = |row, column| literal.get((item * rows + row) * columns + column).to_complex();
    (0..rows).map(|row| (0..columns).map(|column| element(row, column)).collect()).collect()
}

fn adjoint(a: &Matrix) -> Matrix {
    (0..a[0].len()).map(|column| a.iter().map(|row| row[column].conj()).collect()).collect()
}

/// Where the inner sizes differ, the longer is cut short.
fn product(a: &Matrix, b: &Matrix) -> Matrix {
    let element =
        |row: &Vec<Complex64>, column: usize| row.iter().zip(b).map(|(x, y)| x * y[column]).sum();
    a.iter().map(|row| (0..b[0].len()).map(|column| element(row, column)).collect()).collect()
}

fn diagonal(values: &[Complex64]) -> Matrix {
    let row =
        |(at, &value)| (0..values.len()).map(|column| value * f64::from(column == at)).collect();
    values.iter().enumerate().map(row).collect()
}

/// Matrices that are random, huge, tiny, of rank one, zero, cyclic and defective.
fn awkward(dtype: DType, rows: usize, columns: usize) -> Literal {
    let mut graph = Graph::new();
    let ty = TensorType::new(dtype, &[7, rows, columns]);
    graph.parameter(ty.clone());
    let random =
        Case::new(Program { name: String::new(), graph, donated: Vec::new() }).arguments.remove(0);
    Literal::from_fn(ty, |at| {
        let (row, column) = (at / columns % rows, at % columns);
        match at / (rows * columns) {
            item @ 0..3 => random.get(at).to_complex() * [1.0, 1e25, 1e-25][item],
            3 => 1.0.into(),
            4 => 0.0.into(),
            5 => f64::from(row == (column + 1) % rows).into(),
            _ => f64::from(row == column || row + 1 == column).into(),
        }
    })
}

/// `sides` takes a matrix and its results. It returns pairs that must be equal to within the
/// matrix's own rounding errors, and matrices whose columns must be orthonormal.
fn check(
    op: MatrixOp,
    input: &Literal,
    sides: impl Fn(&Matrix, &[Matrix]) -> (Vec<[Matrix; 2]>, Vec<Matrix>),
) {
    let mut graph = Graph::new();
    let parameter = graph.parameter(input.ty().clone());
    graph.outputs = graph.add_all(Op::Matrix(op), &[parameter]).unwrap();
    let program = Program { name: "spectral".into(), graph, donated: Vec::new() };
    let arguments = std::slice::from_ref(input);
    // A GPU has kernels of its own for these.
    let devices = if matches!(op, MatrixOp::Eigh { .. }) { &DEVICES[..] } else { &DEVICES[..2] };
    let on_devices = devices
        .iter()
        .map(|device| (describe(device), run_on_device(device, &program, arguments).unwrap()));

    let shape = &input.ty().shape;
    let tolerance = input.ty().dtype.real().float_format().unwrap().epsilon()
        * 20.0
        * (shape[1] + shape[2]) as f64;
    for (subject, results) in
        on_devices.chain([("interpreter".into(), interpret(&program.graph, arguments).unwrap())])
    {
        for item in 0..shape[0] {
            let close = |[left, right]: &[Matrix; 2], size: f64| {
                for (x, y) in left.iter().flatten().zip(right.iter().flatten()) {
                    let ty = input.ty();
                    assert!(
                        (x - y).norm() <= tolerance * size,
                        "{op:?} of {ty}[{item}] on {subject}: {x} is not {y}"
                    );
                }
            };
            let a = matrix(input, item);
            let size = a.iter().flatten().fold(0.0, |size, z| z.norm().max(size));
            let (pairs, bases) =
                sides(&a, &results.iter().map(|result| matrix(result, item)).collect::<Vec<_>>());
            pairs.iter().for_each(|pair| close(pair, size));
            for basis in bases {
                close(
                    &[
                        product(&adjoint(&basis), &basis),
                        diagonal(&vec![Complex64::ONE; basis[0].len()]),
                    ],
                    1.0,
                );
            }
        }
    }
}

#[test]
fn hermitian_eigenproblems() {
    // At this size, the rounding errors of a matrix of rank one shrink to subnormals.
    for (dtype, size) in [(DType::F32, 37), (DType::C64, 37), (DType::C128, 4)] {
        check(MatrixOp::Eigh { lower: true }, &awkward(dtype, size, size), |a, results| {
            let mirrored = |row: usize, column: usize| match row.cmp(&column) {
                std::cmp::Ordering::Less => a[column][row].conj(),
                std::cmp::Ordering::Equal => a[row][row].re.into(),
                std::cmp::Ordering::Greater => a[row][column],
            };
            let a: Vec<Vec<_>> =
                (0..size).map(|row| (0..size).map(|at| mirrored(row, at)).collect()).collect();
            let (vectors, values) = (&results[0], &results[1][0]);
            assert!(values.is_sorted_by_key(|value| value.re));
            (
                vec![[product(&a, vectors), product(vectors, &diagonal(values))]],
                vec![vectors.clone()],
            )
        });
    }
}

#[test]
fn singular_values() {
    for (dtype, rows, columns, full) in [(DType::F32, 40, 21, false), (DType::C64, 3, 5, true)] {
        check(
            MatrixOp::Svd { vectors: true, full },
            &awkward(dtype, rows, columns),
            |a, results| {
                let (values, u, v_adjoint) = (&results[0][0], &results[1], &results[2]);
                assert!(values.is_sorted_by_key(|value| -value.re));
                let rebuilt = product(&product(u, &diagonal(values)), v_adjoint);
                (vec![[a.clone(), rebuilt]], vec![u.clone(), adjoint(v_adjoint)])
            },
        );
    }
}

#[test]
fn general_eigenproblems() {
    for (dtype, size) in [(DType::F32, 12), (DType::C128, 4)] {
        check(
            MatrixOp::Eig { left: true, right: true },
            &awkward(dtype, size, size),
            |a, results| {
                let (values, left, right) =
                    (diagonal(&results[0][0]), adjoint(&results[1]), &results[2]);
                let pairs = vec![
                    [product(a, right), product(right, &values)],
                    [product(&left, a), product(&values, &left)],
                ];
                let columns = [left, adjoint(right)]
                    .concat()
                    .into_iter()
                    .map(|vector| adjoint(&vec![vector]));
                (pairs, columns.collect())
            },
        );
    }
}
