//! The three batch normalisation ops, as reductions and elementwise ops.

use millstream_graph::BinaryOp::{Add, Divide, Multiply, Subtract};
use millstream_graph::{BinaryOp, Graph, Monoid, Result, UnaryOp, Value};

/// Statistics are computed in at least f32, and come back in the type of the scale.
pub struct BatchNorm {
    pub epsilon: f64,
    pub feature_axis: usize,
}

impl BatchNorm {
    /// Inputs: the tensor, the scale, the offset, the mean, the variance.
    pub fn inference(&self, graph: &mut Graph, inputs: [Value; 5]) -> Result<Value> {
        let [input, scale, offset, mean, variance] = widened(graph, inputs)?;
        let centred = self.by_feature(graph, Subtract, input, mean)?;
        let output = self.normalise(graph, centred, [scale, offset, variance])?;
        graph.convert(output, graph.dtype(inputs[0]))
    }

    /// Inputs: the tensor, the scale, the offset. Results: the tensor, the mean, the variance.
    pub fn training(&self, graph: &mut Graph, inputs: [Value; 3]) -> Result<Vec<Value>> {
        let [input, scale, offset] = widened(graph, inputs)?;
        let sum = self.sum(graph, input)?;
        let mean = self.average(graph, sum, input)?;
        let centred = self.by_feature(graph, Subtract, input, mean)?;
        let squares = graph.binary(Multiply, centred, centred)?;
        let sum = self.sum(graph, squares)?;
        let variance = self.average(graph, sum, input)?;
        let output = self.normalise(graph, centred, [scale, offset, variance])?;
        narrowed(graph, [output, mean, variance], &inputs)
    }

    /// Inputs: the tensor, the scale, the mean, the variance, the output's gradient.
    /// Results: the gradients of the tensor, the scale and the offset.
    pub fn gradient(&self, graph: &mut Graph, inputs: [Value; 5]) -> Result<Vec<Value>> {
        let [input, scale, mean, variance, gradient] = widened(graph, inputs)?;
        let inverse = self.inverse_deviation(graph, variance)?;
        let centred = self.by_feature(graph, Subtract, input, mean)?;
        let normalised = self.by_feature(graph, Multiply, centred, inverse)?;
        let weighted = graph.binary(Multiply, gradient, normalised)?;
        let (of_scale, of_offset) = (self.sum(graph, weighted)?, self.sum(graph, gradient)?);

        let shift = self.average(graph, of_offset, input)?;
        let slope = self.average(graph, of_scale, input)?;
        let shifted = self.by_feature(graph, Subtract, gradient, shift)?;
        let explained = self.by_feature(graph, Multiply, normalised, slope)?;
        let residual = graph.binary(Subtract, shifted, explained)?;
        let factor = graph.binary(Multiply, scale, inverse)?;
        let of_input = self.by_feature(graph, Multiply, residual, factor)?;
        narrowed(graph, [of_input, of_scale, of_offset], &inputs)
    }

    fn normalise(&self, graph: &mut Graph, centred: Value, features: [Value; 3]) -> Result<Value> {
        let [scale, offset, variance] = features;
        let inverse = self.inverse_deviation(graph, variance)?;
        let factor = graph.binary(Multiply, scale, inverse)?;
        let scaled = self.by_feature(graph, Multiply, centred, factor)?;
        self.by_feature(graph, Add, scaled, offset)
    }

    fn inverse_deviation(&self, graph: &mut Graph, variance: Value) -> Result<Value> {
        let padded = graph.binary_with(Add, variance, self.epsilon)?;
        graph.unary(UnaryOp::Rsqrt, padded)
    }

    fn by_feature(
        &self,
        graph: &mut Graph,
        op: BinaryOp,
        all: Value,
        each: Value,
    ) -> Result<Value> {
        let spread = graph.broadcast(each, &graph.shape(all).clone(), &[self.feature_axis])?;
        graph.binary(op, all, spread)
    }

    fn sum(&self, graph: &mut Graph, input: Value) -> Result<Value> {
        graph.reduce(Monoid::Add, input, &graph.ty(input).other_axes(&[self.feature_axis]))
    }

    /// Divides sums over `input` by the number of elements in each.
    fn average(&self, graph: &mut Graph, sums: Value, input: Value) -> Result<Value> {
        let count = graph.ty(input).elements() as f64 / graph.ty(sums).elements() as f64;
        graph.binary_with(Divide, sums, count)
    }
}

fn widened<const N: usize>(graph: &mut Graph, mut inputs: [Value; N]) -> Result<[Value; N]> {
    let dtype = graph.dtype(inputs[0]).accumulator();
    for input in &mut inputs {
        *input = graph.convert(*input, dtype)?;
    }
    Ok(inputs)
}

/// Gives the first result the tensor's type, and the others the scale's.
fn narrowed(graph: &mut Graph, results: [Value; 3], inputs: &[Value]) -> Result<Vec<Value>> {
    let dtypes = [inputs[0], inputs[1], inputs[1]].map(|input| graph.dtype(input));
    results.into_iter().zip(dtypes).map(|(result, dtype)| graph.convert(result, dtype)).collect()
}
