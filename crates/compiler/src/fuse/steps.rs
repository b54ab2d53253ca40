//! Gives each stored node its buffers, and the steps that write them.

use millstream_graph::{Graph, NodeId, Op, Origin, Result, Value};
use rustc_hash::FxHashMap;

use super::Fused;
use super::lower::{InMemory, Lowerer};
use super::placement::{Kind, Placement, place};
use crate::Target;
use crate::nest::BufferId;
use crate::passes::trip_count;
use crate::step::{Buffers, Step, Tensors, Update, Work};

pub fn of_graph(
    graph: &Graph,
    parameters: &[BufferId],
    buffers: &mut Buffers,
    target: &Target,
) -> Result<Fused> {
    let placements = place(graph, target);
    let mut origins: FxHashMap<NodeId, Vec<Origin>> = FxHashMap::default();
    let mut memory = InMemory::default();
    let (mut steps, mut last_effect) = (Vec::new(), None);
    for (id, &Placement { kind, stored, inline, root }) in graph.ids().zip(&placements) {
        let node = graph.node(id);
        if !matches!(kind, Kind::Given | Kind::Alias | Kind::View) || stored {
            origins.entry(root).or_default().push(node.origin.clone());
        }
        if kind == Kind::Alias {
            let is_bitcast = matches!(node.op, Op::Bitcast(_));
            if let Some(&(buffer, loaded)) = memory.get(&node.inputs[0]) {
                memory.insert(id.result(0), (buffer, loaded || !inline || is_bitcast));
            }
            continue;
        }
        if !stored {
            continue;
        }
        let results = node.types.iter().map(|ty| match &node.op {
            Op::Parameter(position) => parameters[*position],
            Op::Constant(literal) if kind == Kind::Given => {
                buffers.add_constant(literal.dense_bytes())
            }
            _ => buffers.add(ty.bytes()),
        });
        let results: Vec<BufferId> = results.collect();
        let effects = node.op.has_effects().then(|| {
            let new = buffers.add(0);
            Update { old: last_effect.replace(new).unwrap_or_else(|| buffers.add(0)), new }
        });
        let updates = |count: usize| -> Vec<Update> {
            let pairs = node.inputs[..count].iter().zip(&results);
            pairs.map(|(input, &new)| Update { old: memory[input].0, new }).collect()
        };
        let origins = origins.remove(&id).unwrap_or_default();
        let mut push = |work: Work, updates: Vec<Update>| {
            steps.push(Step {
                work,
                updates,
                effects,
                position: id.index(),
                origins: origins.clone(),
            });
        };
        match kind {
            Kind::Given => {}
            Kind::Opaque { scratch_bytes } => {
                let carried = if matches!(node.op, Op::While { .. }) { results.len() } else { 0 };
                push(opaque(graph, id, &memory, &results, scratch_bytes), updates(carried));
            }
            _ => {
                let updates_input = matches!(node.op, Op::DynamicUpdateSlice | Op::Scatter { .. });
                let count = if updates_input && kind == Kind::Loops { results.len() } else { 0 };
                let nests = Lowerer::nests(graph, &placements, &memory, id, &results)?;
                if nests.is_empty() {
                    // It updates nothing, so its results are its inputs.
                    let unchanged = updates(count).into_iter().map(|update| (update.old, true));
                    memory.extend(graph.results(id).zip(unchanged));
                    continue;
                }
                nests.into_iter().for_each(|nest| push(Work::Nest(nest), updates(count)));
            }
        }
        memory.extend(graph.results(id).zip(results.iter().map(|&buffer| (buffer, !inline))));
    }
    Ok(Fused { steps, outputs: graph.outputs.iter().map(|output| memory[output].0).collect() })
}

fn opaque(
    graph: &Graph,
    id: NodeId,
    memory: &InMemory,
    results: &[BufferId],
    scratch_bytes: Option<usize>,
) -> Work {
    let node = graph.node(id);
    let ids = |values: &[Value]| values.iter().map(|value| memory[value].0).collect();
    let inputs: Tensors =
        node.inputs.iter().map(|input| (memory[input].0, graph.ty(*input).clone())).collect();
    let outputs: Tensors = results.iter().copied().zip(node.types.iter().cloned()).collect();
    match node.op.clone() {
        Op::While { condition, body } => {
            let invariants = ids(&node.inputs[results.len()..]);
            Work::Loop { condition, body, count: trip_count(graph, id), invariants }
        }
        Op::Case { branches } => {
            let (index, outputs) = (inputs[0].0, results.to_vec());
            Work::Case { index, branches, inputs: ids(&node.inputs[1..]), outputs }
        }
        Op::HostCall { channel, .. } => Work::Host { channel, inputs, outputs },
        op => Work::Library { op, inputs, outputs, scratch_bytes: scratch_bytes.unwrap_or(0) },
    }
}
