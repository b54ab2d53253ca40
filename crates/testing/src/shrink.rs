//! Makes a failing case as small as it will go.

use std::mem::discriminant;

use itertools::Itertools;
use millstream_graph::{Graph, Literal, Op, Program, Value};

use crate::{Case, Fault, reference};

/// What takes the place of a value.
#[derive(Clone, Copy)]
enum Stand<'a> {
    Argument(&'a Literal),
    Value(Value),
}

/// Shrinks `case` for as long as `check` finds a fault of the same kind in it.
pub fn shrink(case: Case, fault: Fault, check: impl Fn(&Case) -> Option<Fault>) -> (Case, Fault) {
    let kind = discriminant(&fault);
    let mut best = (case, fault);
    loop {
        let failing = |case: Case| {
            check(&case).filter(|fault| discriminant(fault) == kind).map(|fault| (case, fault))
        };
        let current = best.0.clone();
        let known = every_value(&current);
        let smaller = candidates(&current, &known).filter(|case| size(case) < size(&current));
        match smaller.filter_map(failing).next() {
            Some(smaller) => best = smaller,
            // Arguments that are the defaults need not be written down.
            None => return failing(Case::new(current.program.clone())).unwrap_or(best),
        }
    }
}

fn size(case: &Case) -> (usize, usize, usize) {
    let graph = &case.program.graph;
    let ops = graph.nodes().len() - graph.parameters().len();
    (ops, graph.outputs.len() + graph.parameters().len(), case.program.donated.len())
}

fn every_value(case: &Case) -> Vec<(Value, Literal)> {
    let mut graph = case.program.graph.clone();
    graph.outputs = graph.ids().flat_map(|id| graph.results(id)).collect();
    let literals = reference(&graph, &case.arguments).unwrap_or_default();
    graph.outputs.into_iter().zip(literals).collect()
}

fn candidates<'a>(
    case: &'a Case,
    known: &'a [(Value, Literal)],
) -> impl Iterator<Item = Case> + 'a {
    let graph = &case.program.graph;
    let computed = known.iter().filter(|(value, _)| !graph.node(value.node).inputs.is_empty());
    let one_output = computed.clone().map(|&(value, _)| rebuild(case, &[value], None));
    let fewer_outputs = (0..graph.outputs.len()).map(|dropped| {
        let outputs = [&graph.outputs[..dropped], &graph.outputs[dropped + 1..]].concat();
        rebuild(case, &outputs, None)
    });
    let replaced = computed.rev().flat_map(move |(value, literal)| {
        let inputs = graph.node(value.node).inputs.iter().copied();
        let bypasses = inputs.filter(|&input| graph.ty(input) == literal.ty()).map(Stand::Value);
        let stands = bypasses.chain([Stand::Argument(literal)]);
        stands.map(move |stand| rebuild(case, &graph.outputs, Some((*value, stand))))
    });
    let mut undonated = case.clone();
    undonated.program.donated.clear();
    one_output.chain(fewer_outputs).chain([undonated]).chain(replaced)
}

/// The part of a case that its outputs need.
pub(crate) fn pruned(case: &Case) -> Case {
    rebuild(case, &case.program.graph.outputs, None)
}

fn rebuild(case: &Case, outputs: &[Value], change: Option<(Value, Stand)>) -> Case {
    let old = &case.program.graph;
    let stand = |value: Value| match change {
        Some((changed, stand)) if changed == value => stand,
        _ => Stand::Value(value),
    };
    let mut needed = vec![false; old.nodes().len()];
    let mut pending = outputs.to_vec();
    while let Some(value) = pending.pop() {
        if let Stand::Value(value) = stand(value)
            && !std::mem::replace(&mut needed[value.node.index()], true)
        {
            pending.extend(&old.node(value.node).inputs);
        }
    }

    let (mut graph, mut arguments, mut donated) = (Graph::new(), Vec::new(), Vec::new());
    let mut argument = None;
    if let Some((_, Stand::Argument(literal))) = change {
        argument = Some(graph.parameter(literal.ty().clone()));
        arguments.push(literal.clone());
    }
    let mut copies = vec![None; needed.len()];
    let copy_of = |copies: &[Option<_>], value| match stand(value) {
        Stand::Value(value) => copies[value.node.index()].map(|node| Value { node, ..value }),
        Stand::Argument(_) => argument,
    };
    for id in old.ids().filter(|id| needed[id.index()]) {
        let mut node = old.node(id).clone();
        node.inputs = node.inputs.iter().filter_map(|&input| copy_of(&copies, input)).collect();
        if let Op::Parameter(position) = node.op {
            let donation = case.program.donated.iter().find(|donation| donation.0 == position);
            donated.extend(donation.map(|&(_, output)| {
                let kept =
                    |output: usize| outputs.iter().position(|&kept| kept == old.outputs[output]);
                (arguments.len(), output.and_then(kept))
            }));
            arguments.push(case.arguments[position].clone());
        }
        copies[id.index()] = Some(graph.append(node));
    }
    graph.outputs = outputs.iter().filter_map(|&output| copy_of(&copies, output)).collect_vec();
    let program = Program { name: case.program.name.clone(), graph, donated };
    Case { program, arguments, results: Vec::new() }
}
