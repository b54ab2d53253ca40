//! Chooses how each dot is best computed: with its operands swapped, or as products and a sum.

use millstream_graph::{BinaryOp, DType, Dims, Dot, Graph, Monoid, Node, Op, Result, Value};

use super::axes::{pick, sorting};
use super::rewrite::{PerValue, Rewriter, for_each_graph, use_counts};

/// A dot with at most this many products for each batch element is too small to be tiled.
const MAX_TINY_PRODUCTS: usize = 128;
/// So is one whose sums have at most this many terms.
const MAX_TINY_SUM: usize = 4;

/// Takes a simplified graph, and returns one that is to be simplified.
pub fn optimize_dots(graph: Graph) -> Result<Graph> {
    for_each_graph(graph, &|op| matches!(op, Op::Dot(_)), &mut optimize)
}

fn optimize(graph: &Graph) -> Result<Graph> {
    let uses = use_counts(graph);
    // For a value with one use: the axis along which that reads it.
    let mut wanted_last = PerValue::new(graph, None);
    for node in graph.nodes() {
        let axis = match &node.op {
            Op::Transpose(permutation) => permutation.last(),
            Op::Dot(dot) => dot.lhs_contract.iter().max(),
            _ => continue,
        };
        if uses[node.inputs[0]] == 1 {
            wanted_last[node.inputs[0]] = axis.copied();
        }
    }
    let mut rewriter = Rewriter::new(graph);
    for id in graph.ids() {
        let node = rewriter.begin(id);
        let new = &mut rewriter.new;
        let better = match &node.op {
            Op::Dot(dot) => {
                Product::new(new, &node, dot).improve(new, wanted_last[id.result(0)])?
            }
            _ => None,
        };
        match better {
            Some(result) => rewriter.replace(id, &[result])?,
            None => rewriter.keep(id, node),
        }
    }
    Ok(rewriter.finish())
}

struct Product<'a> {
    dot: &'a Dot,
    operands: [Value; 2],
    free: [Dims; 2],
    shape: &'a [usize],
}

impl<'a> Product<'a> {
    fn new(graph: &Graph, node: &'a Node, dot: &'a Dot) -> Self {
        let [lhs, rhs] = [node.inputs[0], node.inputs[1]];
        let free = [dot.lhs_free(graph.ty(lhs).rank()), dot.rhs_free(graph.ty(rhs).rank())];
        Self { dot, operands: [lhs, rhs], free, shape: &node.types[0].shape }
    }

    /// Where the result's axes from the left operand start, and where those from the right do.
    fn starts(&self) -> [usize; 2] {
        [self.dot.lhs_batch.len(), self.dot.lhs_batch.len() + self.free[0].len()]
    }

    fn improve(&self, graph: &mut Graph, wanted_last: Option<usize>) -> Result<Option<Value>> {
        let [left, right] = self.starts();
        let summed = pick(graph.shape(self.operands[0]), &self.dot.lhs_contract);
        let products =
            self.shape[left..].iter().chain(&summed).fold(1usize, |a, &b| a.saturating_mul(b));
        let reuses_little = summed.iter().product::<usize>() <= MAX_TINY_SUM
            || self.free.iter().all(|free| free.is_empty());
        let (from, to) = (graph.dtype(self.operands[0]), self.dot.dtype);
        let is_plain = from == to && to != DType::Bool || from.accumulator() == to && to.is_float();
        if (reuses_little || products <= MAX_TINY_PRODUCTS) && is_plain {
            return self.as_sum(graph, &summed).map(Some);
        }
        let swaps = wanted_last.is_some_and(|axis| (left..right).contains(&axis));
        if swaps && !self.free[1].is_empty() { self.swapped(graph).map(Some) } else { Ok(None) }
    }

    /// Products and a reduction, which fuse with what is around them.
    fn as_sum(&self, graph: &mut Graph, summed: &[usize]) -> Result<Value> {
        let Dot { lhs_batch, rhs_batch, lhs_contract, rhs_contract, dtype, .. } = self.dot;
        let space = [self.shape, summed].concat();
        let summed: Dims = (self.shape.len()..space.len()).collect();
        let mut spread = |side: usize, batch: &Dims, contract: &Dims| {
            let (free, start) = (&self.free[side], self.starts()[side]);
            let own = [&batch[..], free, contract].concat();
            let places: Dims =
                (0..batch.len()).chain(start..start + free.len()).chain(summed.clone()).collect();
            let wide = graph.convert(self.operands[side], dtype.accumulator())?;
            graph.broadcast(wide, &space, &pick(&places, &sorting(&own)))
        };
        let (lhs, rhs) = (spread(0, lhs_batch, lhs_contract)?, spread(1, rhs_batch, rhs_contract)?);
        let products = graph.binary(BinaryOp::Multiply, lhs, rhs)?;
        let sum = graph.reduce(Monoid::Add, products, &summed)?;
        graph.convert(sum, *dtype)
    }

    /// The transpose of the dot with its operands swapped, which its use will absorb.
    fn swapped(&self, graph: &mut Graph) -> Result<Value> {
        let mut dot = self.dot.clone();
        std::mem::swap(&mut dot.lhs_batch, &mut dot.rhs_batch);
        std::mem::swap(&mut dot.lhs_contract, &mut dot.rhs_contract);
        let result = graph.add(Op::Dot(Box::new(dot)), &[self.operands[1], self.operands[0]])?;
        let (batch, rank) = (self.starts()[0], self.shape.len());
        let split = batch + self.free[1].len();
        graph
            .transpose(result, &(0..batch).chain(split..rank).chain(batch..split).collect::<Dims>())
    }
}
