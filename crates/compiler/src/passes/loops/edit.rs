//! Builds a loop from another, with more inputs and a changed body.

use std::sync::Arc;

use itertools::Itertools;
use millstream_graph::{BinaryOp, DType, Dims, Graph, Node, NodeId, Op, Result, Value};

use crate::passes::rewrite::Rewriter;

/// The body of the new loop, while it is being built.
pub struct Body<'a> {
    pub rewriter: Rewriter<'a>,
    /// The parameters for the added inputs.
    pub carried: Vec<Value>,
    pub fixed: Vec<Value>,
    /// An i32 that counts trips from zero.
    pub trip: Value,
    /// One of the added carried values, if that is to replace the old condition.
    pub condition: Option<usize>,
}

impl Body<'_> {
    /// Copies the old body, except for the nodes to which `substitute` has given other values.
    pub fn copy(
        &mut self,
        mut substitute: impl FnMut(&mut Self, NodeId) -> Result<()>,
    ) -> Result<()> {
        let old = self.rewriter.old;
        for id in old.ids().filter(|&id| !matches!(old.node(id).op, Op::Parameter(_))) {
            self.rewriter.new.origin = old.node(id).origin.clone();
            substitute(self, id)?;
            if old.results(id).next().is_none_or(|first| self.rewriter.lookup(first).is_none()) {
                self.rewriter.copy(id);
            }
        }
        Ok(())
    }

    /// Where this trip's row of a stack starts.
    fn row_start(&mut self, stack: Value, backwards: bool) -> Result<Vec<Value>> {
        let graph = &mut self.rewriter.new;
        let mut starts = vec![graph.scalar(DType::I32, 0); graph.ty(stack).rank()];
        let last = graph.scalar(DType::I32, graph.shape(stack)[0] - 1);
        starts[0] =
            if backwards { graph.binary(BinaryOp::Subtract, last, self.trip)? } else { self.trip };
        Ok(starts)
    }

    pub fn read_row(&mut self, stack: Value, backwards: bool) -> Result<Value> {
        let starts = self.row_start(stack, backwards)?;
        let graph = &mut self.rewriter.new;
        let shape = Dims::from(&graph.shape(stack)[1..]);
        let row = graph.dynamic_slice(stack, &starts, &[&[1], &shape[..]].concat())?;
        graph.reshape(row, &shape)
    }

    pub fn write_row(&mut self, stack: Value, row: Value, backwards: bool) -> Result<Value> {
        let starts = self.row_start(stack, backwards)?;
        let graph = &mut self.rewriter.new;
        let row = graph.reshape(row, &[&[1], &graph.shape(row)[..]].concat())?;
        graph.dynamic_update_slice(stack, row, &starts)
    }
}

/// Adds a loop like `node` that also takes `carried` and `fixed`. `build` makes its body, and returns
/// the next of each added carried value. Returns the old loop's results and the added ones.
///
/// What turns out to be unused or repeated, the trip counter included, is left for later passes.
pub fn extend_loop(
    graph: &mut Graph,
    node: &Node,
    carried: &[Value],
    fixed: &[Value],
    build: impl FnOnce(&mut Body) -> Result<Vec<Value>>,
) -> Result<(Vec<Value>, Vec<Value>)> {
    let regions = node.op.regions();
    graph.origin = node.origin.clone();
    let (old_carried, old_fixed) = node.inputs.split_at(node.types.len());
    let inputs = [old_carried, carried, &[graph.scalar(DType::I32, 0)], old_fixed, fixed].concat();
    let types = || inputs.iter().map(|&input| graph.ty(input).clone());
    let trip_at = old_carried.len() + carried.len();
    let old_parameters = |all: &[Value]| {
        [&all[..old_carried.len()], &all[trip_at + 1..][..old_fixed.len()]].concat()
    };

    let mut new = Graph::new();
    new.origin = node.origin.clone();
    let all = types().map(|ty| new.parameter(ty)).collect_vec();
    let mut body = Body {
        rewriter: Rewriter::onto(regions[1], new),
        carried: all[old_carried.len()..trip_at].into(),
        fixed: all[all.len() - fixed.len()..].into(),
        trip: all[trip_at],
        condition: None,
    };
    for (&old, new) in regions[1].parameters().iter().zip(old_parameters(&all)) {
        body.rewriter.set(old, new);
    }
    let mut added = build(&mut body)?;
    added.push(body.rewriter.new.binary_with(BinaryOp::Add, body.trip, 1)?);
    let condition = graph.region(types(), |region, all| match body.condition {
        Some(at) => Ok(vec![all[old_carried.len() + at]]),
        None => region.inline(regions[0], &old_parameters(all)),
    })?;
    let mut body = body.rewriter.finish();
    body.outputs.extend(added);

    let mut results = graph.add_all(Op::While { condition, body: Arc::new(body) }, &inputs)?;
    results.truncate(trip_at);
    let added = results.split_off(old_carried.len());
    Ok((results, added))
}
