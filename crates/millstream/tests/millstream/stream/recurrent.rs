//! Recurrent networks and their gradients.

use itertools::Itertools;
use millstream::dnn::{Cell, Rnn, RnnGradients, RnnState, RnnWeights};
use millstream::{DeviceKind, Tensor};

use super::{Bench, Host, Layer, Tested, array, streams};

const STEPS: usize = 3;
const HIDDEN: usize = 2;

#[derive(Clone, Copy, Debug)]
struct Case {
    cell: Cell,
    layers: usize,
    directions: usize,
    projects: bool,
    lengths: Option<[i32; 2]>,
    keeps: bool,
}

/// One step, for one sequence. `sums` gives a gate's two sums for a unit.
fn step(
    cell: Cell,
    sums: impl Fn(usize, usize) -> [f64; 2],
    [hidden, carried]: [Vec<f64>; 2],
) -> [Vec<f64>; 2] {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let unit = |unit: usize| {
        let gate = |gate: usize| sums(gate, unit).iter().sum::<f64>();
        match cell {
            Cell::Relu => (gate(0).max(0.0), 0.0),
            Cell::Tanh => (gate(0).tanh(), 0.0),
            Cell::Lstm => {
                let next = sigmoid(gate(1)) * carried[unit] + sigmoid(gate(0)) * gate(2).tanh();
                (sigmoid(gate(3)) * next.tanh(), next)
            }
            Cell::Gru => {
                let ([input, state], update) = (sums(2, unit), sigmoid(gate(1)));
                (
                    (1.0 - update) * (input + sigmoid(gate(0)) * state).tanh()
                        + update * hidden[unit],
                    0.0,
                )
            }
        }
    };
    <(Vec<f64>, Vec<f64>)>::into((0..HIDDEN).map(unit).unzip())
}

impl Case {
    fn states(self) -> usize {
        1 + usize::from(self.cell == Cell::Lstm)
    }

    /// The parts of each pass's weights, which follow `x` and the states.
    fn weights<T>(self, inputs: &[T]) -> impl Iterator<Item = (Option<&T>, &T, &T)> {
        let passes = inputs[1 + self.states()..].chunks(2 + usize::from(self.projects));
        passes.map(|pass| (pass.get(2), &pass[0], &pass[1]))
    }

    fn reference(self, inputs: &[Host]) -> Vec<Host> {
        let (mut x, mut last) = (inputs[0].clone(), inputs[1..=self.states()].to_vec());
        for layer in &self.weights(inputs).enumerate().chunks(self.directions) {
            let width = self.directions * HIDDEN;
            let mut y = Host::from_fn(&[STEPS, 2, width], |_| 0.0);
            for ((pass, (input, recurrent, biases)), sequence) in layer.cartesian_product(0..2) {
                let own = (pass * 2 + sequence) * HIDDEN..(pass * 2 + sequence + 1) * HIDDEN;
                let mut state =
                    [0, self.states() - 1].map(|part| last[part].data[own.clone()].to_vec());
                let (length, direction) = (
                    self.lengths.map_or(STEPS, |lengths| lengths[sequence] as usize),
                    pass % self.directions,
                );
                for time in
                    (0..length).map(|done| if direction == 1 { length - 1 - done } else { done })
                {
                    let sums = |gate: usize, unit: usize| {
                        let column = gate * HIDDEN + unit;
                        let projected = |weights: &Host| {
                            (0..x.shape[2])
                                .map(|row| x[[time, sequence, row]] * weights[[row, column]])
                                .sum()
                        };
                        let carried: f64 =
                            (0..HIDDEN).map(|row| state[0][row] * recurrent[[row, column]]).sum();
                        [
                            input.map_or_else(|| x[[time, sequence, unit]], projected)
                                + biases[[0, column]],
                            carried + biases[[1, column]],
                        ]
                    };
                    state = step(self.cell, sums, state.clone());
                    y.data[(time * 2 + sequence) * width + direction * HIDDEN..][..HIDDEN]
                        .copy_from_slice(&state[0]);
                }
                last.iter_mut()
                    .zip(state)
                    .for_each(|(all, part)| all.data[own.clone()].copy_from_slice(&part));
            }
            x = y;
        }
        [vec![x], last].concat()
    }

    fn views<'a, T: Tested>(self, all: &[Tensor<'a, T>]) -> Vec<RnnWeights<'a, T>> {
        let view = |(input, recurrent, biases): (
            Option<&Tensor<'a, T>>,
            &Tensor<'a, T>,
            &Tensor<'a, T>,
        )| RnnWeights {
            input: input.cloned(),
            recurrent: recurrent.clone(),
            biases: biases.clone(),
        };
        self.weights(all).map(view).collect()
    }

    fn state<'a, T: Tested>(self, all: &[Tensor<'a, T>]) -> RnnState<'a, T> {
        RnnState { hidden: Some(all[1].clone()), cell: all[..=self.states()].get(2).cloned() }
    }

    fn check<T: Tested>(self, bench: &Bench) {
        let (passes, gates, features) = (
            self.layers * self.directions,
            self.cell.gates() * HIDDEN,
            if self.projects { 3 } else { HIDDEN },
        );
        let mut shapes =
            [vec![vec![STEPS, 2, features]], vec![vec![passes, 2, HIDDEN]; self.states()]].concat();
        for pass in 0..passes {
            shapes.extend([vec![HIDDEN, gates], vec![2, gates]]);
            shapes.extend(self.projects.then(|| {
                vec![
                    if pass < self.directions { features } else { self.directions * HIDDEN },
                    gates,
                ]
            }));
        }
        let lengths = self.lengths.map(|lengths| array(&bench.stream, &lengths));
        let shapes = shapes.iter().map(Vec::as_slice).collect_vec();
        bench.check::<T>(
            &format!("{self:?}"),
            &shapes,
            shapes.len(),
            &|inputs| self.reference(inputs),
            &|stream, Layer { x, y, dy, dx }| {
                let rnn = Rnn {
                    cell: self.cell,
                    bidirectional: self.directions == 2,
                    weights: &self.views(x),
                    lengths: lengths.as_ref().map(Tensor::from),
                };
                let gradients = RnnGradients {
                    x: dx[0].clone(),
                    initial: self.state(dx),
                    weights: &self.views(dx),
                };
                let [initial, last, dlast] = &[x, y, dy].map(|tensors| self.state(tensors));
                if !self.keeps {
                    stream.rnn(&rnn, &x[0], initial, &y[0], last)?;
                    return stream.rnn_backward(&rnn, &x[0], initial, &dy[0], dlast, &gradients);
                }
                let kept = array(stream, &vec![f32::NAN; rnn.kept_length(STEPS, 2)]);
                let kept = &Tensor::from(&kept);
                stream.rnn_keeping(&rnn, &x[0], initial, &y[0], last, kept)?;
                stream.rnn_backward_from(&rnn, &x[0], kept, &dy[0], dlast, &gradients)
            },
        );
    }
}

#[test]
fn recurrent_networks_and_their_gradients() {
    let plain = Case {
        cell: Cell::Lstm,
        layers: 1,
        directions: 1,
        projects: true,
        lengths: None,
        keeps: false,
    };
    let keeping = Case { keeps: true, layers: 2, directions: 2, lengths: Some([2, 3]), ..plain };
    for stream in streams() {
        let is_slow = stream.device().info().kind == DeviceKind::Wgpu;
        let bench = Bench { stream, channels_first: false };
        Case { directions: 2, lengths: Some([2, 3]), ..plain }.check::<f32>(&bench);
        if !is_slow {
            keeping.check::<f32>(&bench);
            Case { cell: Cell::Gru, directions: 1, ..keeping }.check::<f32>(&bench);
            Case { cell: Cell::Tanh, keeps: true, ..plain }.check::<millstream::f16>(&bench);
            Case { cell: Cell::Gru, layers: 2, directions: 2, lengths: Some([3, 0]), ..plain }
                .check::<f64>(&bench);
            Case { cell: Cell::Gru, projects: false, ..plain }.check::<millstream::f16>(&bench);
            Case { cell: Cell::Relu, layers: 2, projects: false, ..plain }.check::<f32>(&bench);
            Case { cell: Cell::Tanh, ..plain }.check::<millstream::bf16>(&bench);
        }
    }
}
