//! The graphs of a recurrent network: a loop over time for each direction of each layer.

use itertools::{Itertools, izip};
use millstream_graph::DType;

use super::cells::{Cell, Step};
use crate::dnn::channel_sums;
use crate::dnn::dense::matmul;
use crate::stream::{Trace, Value};

/// All that the graph depends on, apart from the operands.
#[derive(Clone, Hash)]
pub(super) struct Network {
    pub cell: Cell,
    pub directions: usize,
    /// Whether each pass has input weights.
    pub projected: Vec<bool>,
}

pub(super) const KEPT: &str = "kept";

/// The widths of a pass's kept sequences, in hidden sizes: the input's sums, the recurrent sums, the
/// hidden state, the cell state and the output. Only a GRU needs the two sums apart.
pub(super) fn kept_widths(cell: Cell) -> [usize; 5] {
    let apart = if cell == Cell::Gru { cell.gates() } else { 0 };
    [cell.gates(), apart, 1, usize::from(cell == Cell::Lstm), 1]
}

/// One direction of one layer, once it has run. Its sequences are in the order of its own steps.
struct Pass<'a> {
    cell: Cell,
    is_reversed: bool,
    weights: Option<Value<'a>>,
    recurrent: Value<'a>,
    x: Value<'a>,
    /// Whether each step of each sequence counts, unless all do.
    live: Option<Value<'a>>,
    /// What each step started from.
    steps: Step<'a>,
    y: Value<'a>,
    last: [Value<'a>; 2],
}

fn row<'a>(sequence: Value<'a>, time: Value<'a>) -> Value<'a> {
    sequence.at(0, time).reshape(&sequence.shape()[1..])
}

fn with_row<'a>(sequence: Value<'a>, time: Value<'a>, row: Value<'a>) -> Value<'a> {
    let zero = time.scope().full(DType::I32, &[], 0);
    time.scope().add(&[sequence, row.with_new_axis(0), time, zero, zero], |graph, x| {
        graph.dynamic_update_slice(x[0], x[1], &x[2..])
    })
}

fn zeros(like: Value) -> Value {
    like.scope().full(like.dtype(), &like.shape(), 0)
}

fn in_order(sequence: Value, is_reversed: bool) -> Value {
    if is_reversed { sequence.reverse(&[0]) } else { sequence }
}

/// A product in the type of `weights`, which may be narrow.
fn times<'a>(trace: &Trace<'a>, x: Value<'a>, weights: Value<'a>) -> Value<'a> {
    matmul(x.convert(weights.dtype()), weights, trace.precision())
}

/// The part of a state that belongs to one pass, or zeros.
fn state<'a>(trace: &Trace<'a>, name: &str, pass: usize) -> Value<'a> {
    let shape = [trace.shape(0)[1], trace.shape(trace.all("recurrent weights")[0])[0]];
    match trace.optional(name) {
        Some(all) => all.slice(0, pass..pass + 1).reshape(&shape),
        None => trace.scope().full(trace.dtype(0).accumulator(), &shape, 0),
    }
}

fn write_states<'a>(trace: &Trace<'a>, names: [&str; 2], states: &[[Value<'a>; 2]]) {
    for (part, name) in names.into_iter().enumerate() {
        let stacked = Value::concatenate(
            &states.iter().map(|state| state[part].with_new_axis(0)).collect_vec(),
            0,
        );
        trace.all(name).into_iter().for_each(|operand| trace.write(operand, stacked));
    }
}

impl<'a> Pass<'a> {
    fn run(trace: &Trace<'a>, network: &Network, pass: usize, x: Value<'a>) -> Self {
        let (cell, is_reversed) = (network.cell, pass % network.directions == 1);
        let projections = network.projected[..pass].iter().filter(|&&projected| projected).count();
        let weights =
            network.projected[pass].then(|| trace.read(trace.all("input weights")[projections]));
        let (recurrent, biases) = (
            trace.read(trace.all("recurrent weights")[pass]),
            trace.widened(trace.all("biases")[pass]),
        );
        let live = trace.optional("lengths").map(|lengths| {
            in_order(x.positions(0).lt(lengths.reshape(&[1, x.size(1), 1])), is_reversed)
        });
        let x = in_order(x, is_reversed);
        let x = live.map_or(x, |live| x.only_if(live, 0));
        let input = weights.map_or_else(
            || Value::concatenate(&vec![x; cell.gates()], 2),
            |weights| times(trace, x, weights),
        );
        let input = input + biases.slice(0, 0..1).with_new_axis(0);

        let [hidden, carried] = ["the initial hidden state", "the initial cell state"]
            .map(|name| state(trace, name, pass));
        let empty =
            trace.scope().full(hidden.dtype(), &[x.size(0), hidden.size(0), hidden.size(1)], 0);
        // The compiler drops the sequences that only the gradient needs.
        let [hidden, carried, y, sums, hiddens, cells] = trace.scope().repeat(
            x.size(0),
            [hidden, carried, empty, zeros(input), empty, empty],
            |time, [hidden, carried, y, sums, hiddens, cells]| {
                let step = Step {
                    input: row(input, time),
                    recurrent: times(trace, hidden, recurrent) + biases.slice(0, 1..2),
                    hidden,
                    cell: carried,
                };
                let [next, next_cell] = cell.forward(step);
                let counted = |new: Value<'a>, old: Value<'a>| {
                    live.map_or(new, |live| new.only_if(row(live, time), old))
                };
                let rows = [
                    (y, counted(next, zeros(next))),
                    (sums, step.recurrent),
                    (hiddens, hidden),
                    (cells, carried),
                ];
                let [y, sums, hiddens, cells] =
                    rows.map(|(sequence, own)| with_row(sequence, time, own));
                [counted(next, hidden), counted(next_cell, carried), y, sums, hiddens, cells]
            },
        );
        let steps = Step { input, recurrent: sums, hidden: hiddens, cell: cells };
        Self { cell, is_reversed, weights, recurrent, x, live, steps, y, last: [hidden, carried] }
    }

    /// What the gradient needs of the steps, as vectors.
    fn kept(&self) -> impl Iterator<Item = Value<'a>> {
        let (Step { input, recurrent, hidden, cell }, widths) =
            (self.steps, kept_widths(self.cell));
        let input = if widths[1] == 0 { input + recurrent } else { input };
        izip!([input, recurrent, hidden, cell, self.y], widths)
            .filter(|&(_, width)| width > 0)
            .map(|(sequence, _)| sequence.reshape(&[sequence.ty().elements()]))
    }

    /// Takes the steps from the start of `kept`, which leaves the pass's own loop unused.
    fn recall(&mut self, kept: &mut Value<'a>) {
        let Step { input, recurrent, hidden, cell } = &mut self.steps;
        for (sequence, width) in
            izip!([input, recurrent, hidden, cell, &mut self.y], kept_widths(self.cell))
        {
            *sequence = if width == 0 {
                zeros(*sequence)
            } else {
                let own;
                [own, *kept] = kept.split(0, sequence.ty().elements());
                own.convert(sequence.dtype()).reshape(&sequence.shape())
            };
        }
    }

    fn backward(
        &self,
        trace: &Trace<'a>,
        dy: Value<'a>,
        [dhidden, dcell]: [Value<'a>; 2],
    ) -> Gradients<'a> {
        let (dy, all, count) = (in_order(dy, self.is_reversed), self.steps, dy.size(0));
        let start = [dhidden, dcell, zeros(all.input), zeros(all.input)];
        let [dhidden, dcell, dinput, dsums] =
            trace.scope().repeat(count, start, |done, [dhidden, dcell, dinput, dsums]| {
                let time = -done + (count - 1);
                let [input, recurrent, hidden, cell] =
                    [all.input, all.recurrent, all.hidden, all.cell]
                        .map(|sequence| row(sequence, time));
                let own = self.cell.backward(
                    Step { input, recurrent, hidden, cell },
                    [dhidden + row(dy, time), dcell],
                );
                let counted = |new: Value<'a>, old: Value<'a>| {
                    self.live.map_or(new, |live| new.only_if(row(live, time), old))
                };
                let [own_input, own_sums] =
                    [own.input, own.recurrent].map(|gradient| counted(gradient, zeros(gradient)));
                let earlier = own.hidden + times(trace, own_sums, self.recurrent.swap_axes(0, 1));
                [
                    counted(earlier, dhidden),
                    counted(own.cell, dcell),
                    with_row(dinput, time, own_input),
                    with_row(dsums, time, own_sums),
                ]
            });
        // Only a GRU's two sums have different gradients.
        let dsums = if self.cell == Cell::Gru { dsums } else { dinput };
        let flat = |sequence: Value<'a>| {
            sequence
                .reshape(&[count * sequence.size(1), sequence.size(2)])
                .convert(self.recurrent.dtype())
        };
        let of_weights = |inputs, dsums| times(trace, flat(inputs).swap_axes(0, 1), flat(dsums));
        let dx = match self.weights {
            Some(weights) => times(trace, dinput, weights.swap_axes(0, 1)),
            None => dinput
                .reshape(&[count, dy.size(1), self.cell.gates(), dy.size(2)])
                .sum(2)
                .reshape(&dy.shape()),
        };
        Gradients {
            x: in_order(dx, self.is_reversed),
            initial: [dhidden, dcell],
            weights: self.weights.map(|_| of_weights(self.x, dinput)),
            recurrent: of_weights(all.hidden, dsums),
            biases: Value::concatenate(
                &[dinput, dsums].map(|sums| channel_sums(sums).with_new_axis(0)),
                0,
            ),
        }
    }
}

struct Gradients<'a> {
    x: Value<'a>,
    initial: [Value<'a>; 2],
    weights: Option<Value<'a>>,
    recurrent: Value<'a>,
    biases: Value<'a>,
}

/// Every pass, and the top layer's outputs.
fn run<'a>(
    trace: &Trace<'a>,
    network: &Network,
    mut kept: Option<Value<'a>>,
) -> (Vec<Pass<'a>>, Value<'a>) {
    let (mut passes, mut x) = (Vec::new(), trace.widened(0));
    for first in (0..network.projected.len()).step_by(network.directions) {
        for pass in first..first + network.directions {
            let mut pass = Pass::run(trace, network, pass, x);
            if let Some(kept) = &mut kept {
                pass.recall(kept);
            }
            passes.push(pass);
        }
        let outputs = passes[first..].iter().map(|pass| in_order(pass.y, pass.is_reversed));
        x = Value::concatenate(&outputs.collect_vec(), 2);
    }
    (passes, x)
}

pub(super) fn forward(trace: &Trace, network: &Network) {
    let (passes, y) = run(trace, network, None);
    for operand in trace.all(KEPT) {
        trace.write(
            operand,
            Value::concatenate(&passes.iter().flat_map(Pass::kept).collect_vec(), 0),
        );
    }
    trace.write(trace.all("y")[0], y);
    write_states(
        trace,
        ["the last hidden state", "the last cell state"],
        &passes.iter().map(|pass| pass.last).collect_vec(),
    );
}

pub(super) fn backward(trace: &Trace, network: &Network) {
    let passes = run(trace, network, trace.optional(KEPT)).0;
    let mut dy = trace.widened(trace.all("dy")[0]);
    let (mut gradients, hidden) = (Vec::new(), dy.size(2) / network.directions);
    for first in (0..passes.len()).step_by(network.directions).rev() {
        let layer = (0..network.directions).map(|direction| {
            let dlast =
                ["dlast.hidden", "dlast.cell"].map(|name| state(trace, name, first + direction));
            passes[first + direction].backward(
                trace,
                dy.slice(2, direction * hidden..(direction + 1) * hidden),
                dlast,
            )
        });
        let layer = layer.collect_vec();
        dy = layer[1..].iter().fold(layer[0].x, |sum, own| sum + own.x);
        gradients.splice(..0, layer);
    }
    trace.write(trace.all("gradients.x")[0], dy);
    write_states(
        trace,
        ["gradients.initial.hidden", "gradients.initial.cell"],
        &gradients.iter().map(|own| own.initial).collect_vec(),
    );
    izip!(trace.all("an input gradient"), gradients.iter().filter_map(|own| own.weights))
        .for_each(|(operand, value)| trace.write(operand, value));
    for (recurrent, biases, own) in
        izip!(trace.all("a recurrent gradient"), trace.all("a bias gradient"), &gradients)
    {
        trace.write(recurrent, own.recurrent);
        trace.write(biases, own.biases);
    }
}
