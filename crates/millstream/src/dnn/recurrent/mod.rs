//! Recurrent networks: their description, and the checks of a call.

mod cells;
mod layers;

pub use self::cells::Cell;
use self::layers::{KEPT, Network, kept_widths};
use super::has_shape;
use crate::layout::Operand;
use crate::number::Numbers;
use crate::stream::Call;
use crate::{Element, Float, Result, Stream, Tensor, require};

/// The parameters of one direction of one layer. `gates` is the hidden size times the [`Cell`]'s gates.
#[derive(Clone)]
pub struct RnnWeights<'a, T> {
    /// `[inputs, gates]`. Without it, the inputs have the hidden size and are added to every gate.
    pub input: Option<Tensor<'a, T>>,
    /// `[hidden, gates]`
    pub recurrent: Tensor<'a, T>,
    /// `[2, gates]`: the input's bias, and the recurrent one.
    pub biases: Tensor<'a, T>,
}

/// A stack of recurrent layers. Sequences have the axes `[time, batch, features]`.
#[derive(Clone)]
pub struct Rnn<'a, T> {
    pub cell: Cell,
    /// Whether each layer also runs backwards. Its outputs then follow the forward ones.
    pub bidirectional: bool,
    /// For each layer, for each direction.
    pub weights: &'a [RnnWeights<'a, T>],
    /// The steps of each sequence. Past them, inputs are ignored and outputs are zero.
    pub lengths: Option<Tensor<'a, i32>>,
}

impl<T: Element> Rnn<'_, T> {
    /// The length of the vector that [`Stream::rnn_keeping`] writes.
    pub fn kept_length(&self, steps: usize, batch: usize) -> usize {
        let width = kept_widths(self.cell).iter().sum();
        [self.weights.len(), steps, batch, self.hidden()]
            .into_iter()
            .fold(width, usize::saturating_mul)
    }

    fn hidden(&self) -> usize {
        self.weights.first().and_then(|first| first.recurrent.shape().first().copied()).unwrap_or(0)
    }
}

/// What is carried from step to step, as `[weights, batch, hidden]`. A missing input counts as
/// zeros, and a missing output is not written.
#[derive(Clone)]
pub struct RnnState<'a, T> {
    pub hidden: Option<Tensor<'a, T>>,
    /// Only an LSTM has it.
    pub cell: Option<Tensor<'a, T>>,
}

impl<T> Default for RnnState<'_, T> {
    fn default() -> Self {
        Self { hidden: None, cell: None }
    }
}

/// Where [`Stream::rnn_backward`] writes.
#[derive(Clone)]
pub struct RnnGradients<'a, T> {
    pub x: Tensor<'a, T>,
    pub initial: RnnState<'a, T>,
    pub weights: &'a [RnnWeights<'a, T>],
}

/// The operands of a call, checked as they are added.
struct Operands<'a> {
    call: &'static str,
    all: Vec<Operand<'a>>,
    network: Network,
    /// The steps, the batch, the inputs and the hidden size.
    sizes: [usize; 4],
}

impl<'a> Operands<'a> {
    fn new<T: Element>(
        call: &'static str,
        rnn: &Rnn<'a, T>,
        x: &Tensor<'a, T>,
        initial: &RnnState<'a, T>,
    ) -> Result<Self> {
        let directions = 1 + usize::from(rnn.bidirectional);
        let count = rnn.weights.len();
        require!(
            count > 0 && count.is_multiple_of(directions),
            "{call}: there are {count} weights for layers of {directions} directions"
        );
        let shape = x.shape();
        require!(
            shape.len() == 3 && (1..1 << 30).contains(&shape[0]),
            "{call}: x has the shape {shape:?}, and needs 3 axes, with 1 to 2^30 steps"
        );

        let network = Network {
            cell: rnn.cell,
            directions,
            projected: rnn.weights.iter().map(|weights| weights.input.is_some()).collect(),
        };
        let mut this = Self {
            call,
            all: vec![x.named("x")],
            network,
            sizes: [shape[0], shape[1], shape[2], rnn.hidden()],
        };
        this.weights(rnn.weights, ["input weights", "recurrent weights", "biases"], false)?;
        this.state(initial, ["the initial hidden state", "the initial cell state"], false)?;
        this.add(rnn.lengths.as_ref(), "lengths", &shape[1..2], false)?;
        Ok(this)
    }

    fn add<T: Element>(
        &mut self,
        tensor: Option<&Tensor<'a, T>>,
        name: &'static str,
        shape: &[usize],
        written: bool,
    ) -> Result<()> {
        let Some(tensor) = tensor else { return Ok(()) };
        let operand = Operand { written, ..tensor.named(name) };
        has_shape(self.call, &operand, shape)?;
        self.all.push(operand);
        Ok(())
    }

    fn outputs<T: Element>(
        &mut self,
        tensor: &Tensor<'a, T>,
        name: &'static str,
        written: bool,
    ) -> Result<()> {
        let [steps, batch, _, hidden] = self.sizes;
        self.add(
            Some(tensor),
            name,
            &[steps, batch, hidden.saturating_mul(self.network.directions)],
            written,
        )
    }

    fn state<T: Element>(
        &mut self,
        state: &RnnState<'a, T>,
        names: [&'static str; 2],
        written: bool,
    ) -> Result<()> {
        require!(
            state.cell.is_none() || self.network.cell == Cell::Lstm,
            "{}: {} is given, and only an LSTM has one",
            self.call,
            names[1]
        );
        let shape = [self.network.projected.len(), self.sizes[1], self.sizes[3]];
        self.add(state.hidden.as_ref(), names[0], &shape, written)?;
        self.add(state.cell.as_ref(), names[1], &shape, written)
    }

    fn weights<T: Element>(
        &mut self,
        all: &[RnnWeights<'a, T>],
        names: [&'static str; 3],
        written: bool,
    ) -> Result<()> {
        let (call, [_, _, features, hidden], directions) =
            (self.call, self.sizes, self.network.directions);
        let matches = all.iter().map(|weights| weights.input.is_some()).eq(self
            .network
            .projected
            .iter()
            .copied());
        require!(matches, "{call}: the gradients' weights do not match the network's one for one");
        let gates = hidden.saturating_mul(self.network.cell.gates());
        for (position, weights) in all.iter().enumerate() {
            let inputs =
                if position < directions { features } else { hidden.saturating_mul(directions) };
            require!(
                weights.input.is_some() || inputs == hidden,
                "{call}: weights {position} have no input weights, and {inputs} inputs for a hidden size of {hidden}"
            );
            self.add(weights.input.as_ref(), names[0], &[inputs, gates], written)?;
            self.add(Some(&weights.recurrent), names[1], &[hidden, gates], written)?;
            self.add(Some(&weights.biases), names[2], &[2, gates], written)?;
        }
        Ok(())
    }

    fn kept<T: Element, P: Element>(
        &mut self,
        rnn: &Rnn<'a, T>,
        kept: &Tensor<'a, P>,
        written: bool,
    ) -> Result<()> {
        self.add(Some(kept), KEPT, &[rnn.kept_length(self.sizes[0], self.sizes[1])], written)
    }

    fn results<T: Element>(&mut self, y: &Tensor<'a, T>, last: &RnnState<'a, T>) -> Result<()> {
        self.outputs(y, "y", true)?;
        self.state(last, ["the last hidden state", "the last cell state"], true)
    }

    fn gradients<T: Element>(
        &mut self,
        dy: &Tensor<'a, T>,
        dlast: &RnnState<'a, T>,
        RnnGradients { x, initial, weights }: &RnnGradients<'a, T>,
    ) -> Result<()> {
        let [steps, batch, inputs, _] = self.sizes;
        self.outputs(dy, "dy", false)?;
        self.state(dlast, ["dlast.hidden", "dlast.cell"], false)?;
        self.add(Some(x), "gradients.x", &[steps, batch, inputs], true)?;
        self.state(initial, ["gradients.initial.hidden", "gradients.initial.cell"], true)?;
        self.weights(
            weights,
            ["an input gradient", "a recurrent gradient", "a bias gradient"],
            true,
        )
    }

    fn call(&self, build: fn(&crate::stream::Trace<'_>, &Network)) -> Call<'_, Network> {
        let [steps, batch, _, hidden] = self.sizes;
        let work = [batch, hidden, hidden].into_iter().fold(steps, usize::saturating_mul);
        Call {
            name: self.call,
            options: self.network.clone(),
            operands: &self.all,
            numbers: Numbers::default(),
            work,
            build,
        }
    }
}

impl Stream {
    /// Runs the network over `x`. `y` gets the top layer's outputs.
    pub fn rnn<'a, T: Float>(
        &self,
        rnn: &Rnn<'a, T>,
        x: &Tensor<'a, T>,
        initial: &RnnState<'a, T>,
        y: &Tensor<'a, T>,
        last: &RnnState<'a, T>,
    ) -> Result<&Self> {
        let mut operands = Operands::new("rnn", rnn, x, initial)?;
        operands.results(y, last)?;
        self.call(operands.call(layers::forward))
    }

    /// As [`rnn`](Self::rnn), and writes what [`rnn_backward_from`](Self::rnn_backward_from) needs to
    /// `kept`, a vector of [`Rnn::kept_length`] elements.
    pub fn rnn_keeping<'a, T: Float, P: Float>(
        &self,
        rnn: &Rnn<'a, T>,
        x: &Tensor<'a, T>,
        initial: &RnnState<'a, T>,
        y: &Tensor<'a, T>,
        last: &RnnState<'a, T>,
        kept: &Tensor<'a, P>,
    ) -> Result<&Self> {
        let mut operands = Operands::new("rnn_keeping", rnn, x, initial)?;
        operands.results(y, last)?;
        operands.kept(rnn, kept, true)?;
        self.call(operands.call(layers::forward))
    }

    /// The gradients of [`rnn`](Self::rnn), given those of its outputs. It runs the network again,
    /// so nothing needs to be kept from that call.
    pub fn rnn_backward<'a, T: Float>(
        &self,
        rnn: &Rnn<'a, T>,
        x: &Tensor<'a, T>,
        initial: &RnnState<'a, T>,
        dy: &Tensor<'a, T>,
        dlast: &RnnState<'a, T>,
        gradients: &RnnGradients<'a, T>,
    ) -> Result<&Self> {
        let mut operands = Operands::new("rnn_backward", rnn, x, initial)?;
        operands.gradients(dy, dlast, gradients)?;
        self.call(operands.call(layers::backward))
    }

    /// The gradients of [`rnn_keeping`](Self::rnn_keeping), from what it kept.
    pub fn rnn_backward_from<'a, T: Float, P: Float>(
        &self,
        rnn: &Rnn<'a, T>,
        x: &Tensor<'a, T>,
        kept: &Tensor<'a, P>,
        dy: &Tensor<'a, T>,
        dlast: &RnnState<'a, T>,
        gradients: &RnnGradients<'a, T>,
    ) -> Result<&Self> {
        let mut operands = Operands::new("rnn_backward_from", rnn, x, &RnnState::default())?;
        operands.kept(rnn, kept, false)?;
        operands.gradients(dy, dlast, gradients)?;
        self.call(operands.call(layers::backward))
    }
}
