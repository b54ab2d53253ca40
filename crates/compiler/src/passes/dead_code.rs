//! Removes what no output depends on: nodes, loop state, branch results and their inputs.

use std::sync::Arc;

use millstream_graph::{Graph, Node, NodeId, Op, Region, Result, Value};

use super::rewrite::{PerValue, Rewriter};

pub fn remove_dead_code(graph: Graph) -> Result<Graph> {
    let mut liveness = Liveness::of_effects(&graph);
    graph.outputs.iter().for_each(|&output| liveness.mark(output));
    if liveness.is_total() {
        return Ok(graph);
    }
    liveness.prune(|_| true, |_| true)
}

/// The values of one graph that are needed. It only ever grows, so each value is visited once
/// however many times a loop has to be reconsidered.
struct Liveness<'a> {
    graph: &'a Graph,
    values: PerValue<bool>,
    nodes: Vec<bool>,
    /// For loops and branches: the liveness of each region.
    regions: Vec<Vec<Liveness<'a>>>,
    /// Parameters that have become live since the enclosing graph last looked.
    new_parameters: Vec<usize>,
}

impl<'a> Liveness<'a> {
    fn of_effects(graph: &'a Graph) -> Self {
        let regions = graph.nodes().iter().map(|node| match &node.op {
            Op::While { condition, body } => {
                let mut test = Self::of_effects(condition);
                test.mark(condition.outputs[0]);
                vec![test, Self::of_effects(body)]
            }
            Op::Case { branches } => branches.iter().map(|it| Self::of_effects(it)).collect(),
            _ => Vec::new(),
        });
        let mut liveness = Self {
            graph,
            values: PerValue::new(graph, false),
            nodes: vec![false; graph.nodes().len()],
            regions: regions.collect(),
            new_parameters: Vec::new(),
        };
        for id in graph.ids().filter(|&id| graph.node(id).op.has_effects()) {
            let mut pending = Vec::new();
            liveness.visit(id, None, &mut pending);
            pending.into_iter().for_each(|value| liveness.mark(value));
        }
        liveness
    }

    fn mark(&mut self, value: Value) {
        let mut pending = vec![value];
        while let Some(value) = pending.pop() {
            if !std::mem::replace(&mut self.values[value], true) {
                self.visit(value.node, Some(value.result as usize), &mut pending);
            }
        }
    }

    /// Notes that a node runs, for `result` if given, and lists the values that this calls for.
    fn visit(&mut self, id: NodeId, result: Option<usize>, pending: &mut Vec<Value>) {
        let node = self.graph.node(id);
        let first_visit = !std::mem::replace(&mut self.nodes[id.index()], true);
        let regions = &mut self.regions[id.index()];
        match &node.op {
            Op::Parameter(position) => self.new_parameters.push(*position),
            Op::Barrier => pending.extend(result.map(|result| node.inputs[result])),
            Op::While { body, .. } => {
                if let Some(result) = result {
                    pending.push(node.inputs[result]);
                    regions[1].mark(body.outputs[result]);
                }
                for position in regions.iter_mut().flat_map(|it| it.new_parameters.drain(..)) {
                    let carried = position < node.types.len();
                    pending.push(if carried { id.result(position) } else { node.inputs[position] });
                }
            }
            Op::Case { .. } => {
                pending.push(node.inputs[0]);
                for branch in regions {
                    if let Some(result) = result {
                        branch.mark(branch.graph.outputs[result]);
                    }
                    pending.extend(branch.new_parameters.drain(..).map(|at| node.inputs[at + 1]));
                }
            }
            _ if first_visit => pending.extend(&node.inputs),
            _ => {}
        }
    }

    /// Whether there is nothing to remove from a graph that keeps its parameters.
    fn is_total(&self) -> bool {
        self.graph.ids().all(|id| match self.graph.node(id).op {
            Op::Parameter(_) => true,
            Op::While { .. } | Op::Case { .. } | Op::Barrier => false,
            _ => self.nodes[id.index()],
        })
    }

    fn uses_parameter(&self, position: usize) -> bool {
        self.values[self.graph.parameters()[position]]
    }

    /// The live part of the graph, with the chosen parameters and outputs.
    fn prune(
        &self,
        keep_parameter: impl Fn(usize) -> bool,
        keep_output: impl Fn(usize) -> bool,
    ) -> Result<Graph> {
        let mut rewriter = Rewriter::new(self.graph);
        for id in self.graph.ids() {
            match self.graph.node(id).op {
                Op::Parameter(position) if keep_parameter(position) => rewriter.copy(id),
                _ if !self.nodes[id.index()] => {}
                Op::While { .. } | Op::Case { .. } | Op::Barrier => {
                    self.narrow(&mut rewriter, id)?
                }
                _ => rewriter.copy(id),
            }
        }
        let outputs = self.graph.outputs.iter().enumerate().filter(|&(at, _)| keep_output(at));
        rewriter.new.outputs = outputs.map(|(_, &output)| rewriter.get(output)).collect();
        Ok(rewriter.new)
    }

    /// Copies a loop, branch or barrier with only its live inputs and results.
    fn narrow(&self, rewriter: &mut Rewriter, id: NodeId) -> Result<()> {
        let Node { op, inputs, types, origin } = self.graph.node(id);
        let regions = &self.regions[id.index()];
        let live_result = |at: usize| self.values[id.result(at)];
        let used_inside = |at: usize| regions.iter().any(|region| region.uses_parameter(at));
        let live_input = |at: usize| match op {
            Op::Case { .. } => at == 0 || used_inside(at - 1),
            _ if at < types.len() => live_result(at),
            _ => used_inside(at),
        };
        let op = match op {
            Op::While { .. } => Op::While {
                condition: Arc::new(regions[0].prune(live_input, |_| true)?),
                body: Arc::new(regions[1].prune(live_input, live_result)?),
            },
            Op::Case { .. } => {
                let prune = |it: &Self| it.prune(used_inside, live_result).map(Region::new);
                Op::Case { branches: regions.iter().map(prune).collect::<Result<_>>()? }
            }
            other => other.clone(),
        };
        let kept = (0..inputs.len()).filter(|&at| live_input(at));
        let inputs: Vec<_> = kept.map(|at| rewriter.get(inputs[at])).collect();
        rewriter.new.origin = origin.clone();
        let narrowed = rewriter.new.add_node(op, &inputs)?;
        for (new, old) in (0..types.len()).filter(|&at| live_result(at)).enumerate() {
            rewriter.set(id.result(old), narrowed.result(new));
        }
        Ok(())
    }
}
