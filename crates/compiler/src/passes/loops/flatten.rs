//! Writes out the loops and branches that do too little to be worth their control.

use itertools::{Itertools, izip};
use millstream_graph::{Direction, Graph, Node, Op, Region};

use super::counter::Loop;
use super::invariants::is_view;
use crate::nest::{binary_cost, unary_cost};
use crate::passes::lift::is_pointwise;
use crate::passes::rewrite::Replacement;
use crate::target::{Cpu, Machine};

const MAX_TRIPS: u64 = 4;
/// The most nodes that a loop may turn into.
const MAX_NODES: usize = 256;
/// The most elements that all of a node's branches may compute and return.
const MAX_ELEMENTS: usize = 2048;
/// A CPU takes about as long to branch as to run this many instructions: two ways, of which one is
/// usually the rule, and more ways, which are harder to predict.
const CONDITION_INSTRUCTIONS: i64 = 24;
const SWITCH_INSTRUCTIONS: i64 = 100;

pub fn flatten(graph: &mut Graph, node: &Node, machine: &Machine) -> Replacement {
    match &node.op {
        Op::While { body, .. } => unroll(graph, node, body),
        Op::Case { branches } => match machine {
            Machine::Cpu(cpu) if wastes_much(branches, cpu) => Ok(None),
            _ => run_every_branch(graph, node, branches),
        },
        _ => Ok(None),
    }
}

fn unroll(graph: &mut Graph, node: &Node, body: &Graph) -> Replacement {
    let is_flat = !body.nodes().iter().any(|node| super::is_control(&node.op));
    let is_short =
        |&trips: &u64| trips <= MAX_TRIPS && trips as usize * body.nodes().len() <= MAX_NODES;
    let trips = Loop::of(graph, node).and_then(|it| it.trips()).filter(is_short);
    let Some(trips) = trips.filter(|_| is_flat) else { return Ok(None) };
    let mut values = node.inputs.to_vec();
    for _ in 0..trips {
        let next = graph.inline(body, &values)?;
        values[..next.len()].copy_from_slice(&next);
    }
    Ok(Some(values[..node.types.len()].into()))
}

/// Whether the branches that are not taken may cost more than branching does. A costly one is
/// often there because it is rare.
fn wastes_much(branches: &[Region], cpu: &Cpu) -> bool {
    let cost = |node: &Node| {
        let each = match node.op {
            Op::Unary(op) => unary_cost(op),
            Op::Binary(op) => binary_cost(op),
            _ => node.op.is_elementwise().into(),
        };
        let vectors = node.types.first().map_or(0, |ty| ty.bytes().div_ceil(cpu.vector_bytes));
        each.saturating_mul(vectors as i64)
    };
    let costs = branches.iter().map(|it| it.nodes().iter().map(cost).fold(0, i64::saturating_add));
    let branching = if branches.len() == 2 { CONDITION_INSTRUCTIONS } else { SWITCH_INSTRUCTIONS };
    costs.sorted().skip(1).fold(0, i64::saturating_add) > branching
}

fn run_every_branch(graph: &mut Graph, node: &Node, branches: &[Region]) -> Replacement {
    let mut elements = node.types.iter().fold(0, |sum, ty| ty.elements().saturating_add(sum));
    for (branch, inner) in
        branches.iter().flat_map(|it| it.nodes().iter().map(move |node| (it, node)))
    {
        if is_pointwise(branch, inner) {
            elements = elements.saturating_add(inner.types[0].elements());
        } else if !is_view(&inner.op) && !inner.inputs.is_empty()
            || inner.op.has_effects()
            || super::is_control(&inner.op)
        {
            return Ok(None);
        }
    }
    if elements > MAX_ELEMENTS || node.types.iter().any(|ty| ty.dtype.is_complex()) {
        return Ok(None);
    }
    let Some((last, others)) = branches.split_last() else { return Ok(None) };
    let mut results = graph.inline(last, &node.inputs[1..])?;
    for (index, branch) in others.iter().enumerate() {
        let taken = graph.compare_with(Direction::Eq, node.inputs[0], index)?;
        let own = graph.inline(branch, &node.inputs[1..])?;
        results = izip!(own, results)
            .map(|(own, other)| graph.select(taken, own, other))
            .try_collect()?;
    }
    Ok(Some(results.into()))
}
