//! One step of each kind of recurrent layer, and its gradient.

use crate::dnn::Activation::{Relu, Sigmoid, Tanh};
use crate::stream::Value;

/// What a recurrent layer computes at each step. The equations are those of cuDNN and PyTorch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    Relu,
    Tanh,
    /// Its gates are the input, the forget gate, the candidate and the output.
    Lstm,
    /// Its gates are the reset, the update and the candidate. The reset follows the recurrent product.
    Gru,
}

/// What a step starts from. Each has the axes `[batch, features]`.
#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    /// The gates' sums over the input, with their bias.
    pub input: Value<'a>,
    /// The gates' sums over the hidden state, with their bias.
    pub recurrent: Value<'a>,
    pub hidden: Value<'a>,
    pub cell: Value<'a>,
}

fn split<const N: usize>(sums: Value) -> [Value; N] {
    let size = sums.size(1) / N;
    std::array::from_fn(|gate| sums.slice(1, gate * size..(gate + 1) * size))
}

impl Cell {
    pub fn gates(self) -> usize {
        match self {
            Self::Relu | Self::Tanh => 1,
            Self::Lstm => 4,
            Self::Gru => 3,
        }
    }

    /// The next hidden state and cell state.
    pub(super) fn forward(self, Step { input, recurrent, hidden, cell }: Step) -> [Value; 2] {
        match self {
            Self::Relu => [Relu.apply(input + recurrent), cell],
            Self::Tanh => [Tanh.apply(input + recurrent), cell],
            Self::Lstm => {
                let [i, f, g, o] = split(input + recurrent);
                let cell = Sigmoid.apply(f) * cell + Sigmoid.apply(i) * Tanh.apply(g);
                [Sigmoid.apply(o) * Tanh.apply(cell), cell]
            }
            Self::Gru => {
                let ([r, z, _], [.., from_input], [.., from_state]) =
                    (split(input + recurrent), split::<3>(input), split::<3>(recurrent));
                let candidate = Tanh.apply(from_input + Sigmoid.apply(r) * from_state);
                [candidate + Sigmoid.apply(z) * (hidden - candidate), cell]
            }
        }
    }

    /// The gradient of each part of `step`, given those of the next states. That of the hidden
    /// state leaves out its path through `recurrent`.
    pub(super) fn backward<'a>(self, step: Step<'a>, [dhidden, dcell]: [Value<'a>; 2]) -> Step<'a> {
        let (sums, zero) = (
            step.input + step.recurrent,
            dhidden.scope().full(dhidden.dtype(), &dhidden.shape(), 0),
        );
        let shared = |dsums, cell| Step { input: dsums, recurrent: dsums, hidden: zero, cell };
        match self {
            Self::Relu => shared(Relu.backward(sums, dhidden), dcell),
            Self::Tanh => shared(Tanh.backward(sums, dhidden), dcell),
            Self::Lstm => {
                let ([i, f, g, o], [_, cell]) = (split(sums), self.forward(step));
                let dcell = dcell + Tanh.backward(cell, dhidden * Sigmoid.apply(o));
                let gates = [
                    Sigmoid.backward(i, dcell * Tanh.apply(g)),
                    Sigmoid.backward(f, dcell * step.cell),
                    Tanh.backward(g, dcell * Sigmoid.apply(i)),
                    Sigmoid.backward(o, dhidden * Tanh.apply(cell)),
                ];
                shared(Value::concatenate(&gates, 1), dcell * Sigmoid.apply(f))
            }
            Self::Gru => {
                let ([r, z, _], [.., from_input], [.., from_state]) =
                    (split(sums), split::<3>(step.input), split::<3>(step.recurrent));
                let (inner, kept) =
                    (from_input + Sigmoid.apply(r) * from_state, dhidden * Sigmoid.apply(z));
                let dinner = Tanh.backward(inner, dhidden - kept);
                let (dr, dz) = (
                    Sigmoid.backward(r, dinner * from_state),
                    Sigmoid.backward(z, dhidden * (step.hidden - Tanh.apply(inner))),
                );
                let [input, recurrent] = [dinner, dinner * Sigmoid.apply(r)]
                    .map(|last| Value::concatenate(&[dr, dz, last], 1));
                Step { input, recurrent, hidden: kept, cell: dcell }
            }
        }
    }
}
