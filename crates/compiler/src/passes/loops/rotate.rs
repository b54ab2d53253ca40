//! Moves a condition that looks at whole tensors to the end of the body, where it fuses with what
//! makes them. What the body computed again, such as a batched loop's mask, is carried instead.

use itertools::Itertools;
use millstream_graph::{Graph, Node, Op, Value};
use rustc_hash::FxHashMap;

use super::edit::extend_loop;
use super::invariants::is_view;
use crate::passes::rewrite::{PerValue, Replacement};

pub fn rotate(graph: &mut Graph, node: &Node) -> Replacement {
    let Op::While { condition, body } = &node.op else { return Ok(None) };
    let ops = || condition.nodes().iter().map(|node| &node.op);
    let is_simple = |op: &Op| !op.has_effects() && !super::is_control(op);
    if !ops().any(|op| matches!(op, Op::Reduce { .. })) || !ops().all(is_simple) {
        return Ok(None);
    }
    let (shared, twins): (Vec<_>, Vec<_>) =
        common_values(condition, body, node.types.len()).into_iter().unzip();
    let mut test = Graph::clone(condition);
    test.outputs.extend(twins);
    let first = graph.inline(&test, &node.inputs)?;
    let (results, _) = extend_loop(graph, node, &first, &[], |new| {
        new.condition = Some(0);
        shared.iter().zip(&new.carried[1..]).for_each(|(&old, &it)| new.rewriter.set(old, it));
        new.copy(|_, _| Ok(()))?;
        let next = body.outputs.iter().chain(&body.parameters()[body.outputs.len()..]);
        let next = next.map(|&value| new.rewriter.get(value)).collect_vec();
        new.rewriter.new.inline(&test, &next)
    })?;
    Ok(Some(results.into()))
}

/// The values that the body computes from the state just as the condition does, each with its twin.
fn common_values(condition: &Graph, body: &Graph, carried: usize) -> Vec<(Value, Value)> {
    let singles = condition.ids().filter(|&id| condition.node(id).types.len() == 1);
    let key = |id| (&condition.node(id).op, condition.node(id).inputs.to_vec());
    let known: FxHashMap<_, _> = singles.map(|id| (key(id), id.result(0))).collect();
    let (mut twins, mut changes) = (PerValue::new(body, None), PerValue::new(body, false));
    let mut common = Vec::new();
    for id in body.ids().filter(|&id| body.node(id).op != Op::Barrier) {
        let (node, value) = (body.node(id), id.result(0));
        let inputs: Option<Vec<Value>> = node.inputs.iter().map(|&input| twins[input]).collect();
        let Some(&twin) = inputs.and_then(|inputs| known.get(&(&node.op, inputs))) else {
            continue;
        };
        let follows_state = node.inputs.iter().any(|&input| changes[input]);
        twins[value] = Some(twin);
        changes[value] = follows_state || matches!(node.op, Op::Parameter(at) if at < carried);
        common.extend((follows_state && !is_view(&node.op)).then_some((value, twin)));
    }
    common
}
