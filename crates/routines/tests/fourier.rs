//! Transforms against their definition, at sizes that take each way through the code.

use std::f64::consts::TAU;

use bytemuck::{cast_slice, cast_slice_mut};
use millstream_routines::{Threads, fourier};
use num_complex::Complex64;

/// Cuts work as for so many threads, and does it on one.
struct AsIf(usize);

impl Threads for AsIf {
    fn count(&self) -> usize {
        self.0
    }

    fn run(&self, times: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..times).for_each(task);
    }
}

fn by_definition(mut data: Vec<Complex64>, lengths: &[usize]) -> Vec<Complex64> {
    let mut stride = 1;
    for &length in lengths.iter().rev() {
        let root = |steps: usize| Complex64::cis(-TAU * steps as f64 / length as f64);
        let roots: Vec<_> = (0..length).map(root).collect();
        let sum = |at: usize| {
            let frequency = at / stride % length;
            let first = at - frequency * stride;
            (0..length).map(|k| data[first + k * stride] * roots[k * frequency % length]).sum()
        };
        data = (0..data.len()).map(sum).collect();
        stride *= length;
    }
    data
}

/// Gives `count` parts, which must not depend on the number of threads.
fn transform(kind: fourier::Kind, shape: &[usize], input: &[f64], count: usize) -> Vec<f64> {
    let plan = fourier::plan(kind, shape[0], &shape[1..]).unwrap();
    let [one, many] = [1, 7].map(|threads| {
        if kind.double_precision {
            let mut output = vec![0.0; count];
            plan.run(cast_slice(input), cast_slice_mut(&mut output), &AsIf(threads)).unwrap();
            return output;
        }
        let input: Vec<_> = input.iter().map(|&part| part as f32).collect();
        let mut output = vec![0f32; count];
        plan.run(cast_slice(&input), cast_slice_mut(&mut output), &AsIf(threads)).unwrap();
        output.into_iter().map(f64::from).collect()
    });
    assert!(one == many, "{kind:?} of {shape:?} depends on the threads");
    one
}

#[test]
fn batches_of_any_length_match_the_definition() {
    let shapes: [&[usize]; 11] = [
        &[3, 100],
        &[37, 1],
        &[37, 2],
        &[37, 94],
        &[211, 105],
        &[19, 2 * 13 * 17],
        &[17, 71],
        &[1, 64, 20],
        &[23, 30, 3],
        &[2, 22, 1, 35],
        &[1, 10, 67, 18],
    ];
    for (shape, bits) in shapes.into_iter().flat_map(|it| (0..4).map(move |bits| (it, bits))) {
        let (real, double_precision, last) = (bits & 1 != 0, bits & 2 != 0, shape[shape.len() - 1]);
        // Some neighbouring rows differ too much in size to be paired.
        let part = |at: usize, phase: f64| {
            ((at * at % 1009) as f64 + phase).sin()
                * if (at / last).is_multiple_of(5) { 9.0 } else { 1.0 }
        };
        let element = |at| Complex64::new(part(at, 0.0), if real { 0.0 } else { part(at, 1.0) });
        let signal: Vec<_> = (0..shape.iter().product()).map(element).collect();
        let whole = by_definition(signal.clone(), &shape[1..]);
        let kept =
            whole.chunks(last).flat_map(|row| &row[..if real { last / 2 + 1 } else { last }]);
        let spectrum: Vec<_> = kept.flat_map(|it| [it.re, it.im]).collect();
        let parts = signal.iter().flat_map(|it| [it.re, it.im].into_iter().take(2 - bits % 2));
        let signal: Vec<_> = parts.collect();

        for (inverse, from, expected) in [(false, &signal, &spectrum), (true, &spectrum, &signal)] {
            let kind = fourier::Kind { inverse, real, double_precision };
            let actual = transform(kind, shape, from, expected.len());
            let error: f64 = actual.iter().zip(expected).map(|(x, y)| (x - y).powi(2)).sum();
            let share = (error / expected.iter().map(|x| x * x).sum::<f64>()).sqrt();
            let most = if double_precision { 3e-15 } else { 5e-7 };
            assert!(share < most, "{kind:?} of {shape:?} is off by {share}");
        }
    }
}
