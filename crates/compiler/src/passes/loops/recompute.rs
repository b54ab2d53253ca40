//! Spares a loop an input that cheap ops make from its other inputs, by making each slice of it from
//! theirs. The gradient of a recurrent layer takes many such stacks.

use itertools::Itertools;
use millstream_graph::{Graph, Node, Op, Result, Value};
use rustc_hash::FxHashMap;

use super::after::{MAX_REPEATED, is_cheap};
use super::edit::extend_loop;
use crate::passes::patterns::Patterns;
use crate::passes::rewrite::{Replacement, Rewriter};

/// How a tensor is made from a loop's inputs.
enum Recipe {
    Input(usize),
    Node(Op, Vec<Recipe>),
}

pub fn recompute_slices(graph: &mut Graph, node: &Node) -> Replacement {
    let Op::While { body, .. } = &node.op else { return Ok(None) };
    let fixed = node.inputs.iter().copied().enumerate().skip(node.types.len());
    let positions: FxHashMap<_, _> = fixed.clone().map(|(at, input)| (input, at)).collect();
    let recipes = fixed.filter_map(|(at, input)| {
        let is_made = is_cheap(graph.op(input));
        Some((
            body.parameters()[at],
            recipe(graph, input, &positions, MAX_REPEATED)
                .filter(|it| is_made && matches!(it, Recipe::Node(..)))?,
        ))
    });
    let recipes: FxHashMap<_, _> = recipes.collect();
    if recipes.is_empty() {
        return Ok(None);
    }
    let (results, _) = extend_loop(graph, node, &[], &[], |new| {
        new.copy(|new, id| {
            let slice = body.node(id);
            if let Op::DynamicSlice(sizes) = &slice.op
                && let Some(recipe) = recipes.get(&slice.inputs[0])
            {
                let starts = slice.inputs[1..].iter().map(|&it| new.rewriter.get(it)).collect_vec();
                let value = recipe.slice(&mut new.rewriter, &starts, sizes)?;
                new.rewriter.set(id.result(0), value);
            }
            Ok(())
        })?;
        Ok(Vec::new())
    })?;
    Ok(Some(results.into()))
}

fn recipe(
    graph: &Graph,
    value: Value,
    inputs: &FxHashMap<Value, usize>,
    depth: usize,
) -> Option<Recipe> {
    let node = graph.producer(value);
    if graph.uniform(value).is_some() {
        return Some(Recipe::Node(node.op.clone(), Vec::new()));
    }
    let parts =
        node.inputs.iter().map(|&input| recipe(graph, input, inputs, depth.checked_sub(1)?));
    match is_cheap(&node.op).then(|| parts.collect::<Option<_>>()).flatten() {
        Some(parts) => Some(Recipe::Node(node.op.clone(), parts)),
        None => inputs.get(&value).map(|&position| Recipe::Input(position)),
    }
}

impl Recipe {
    fn slice(&self, body: &mut Rewriter, starts: &[Value], sizes: &[usize]) -> Result<Value> {
        match self {
            Recipe::Input(position) => {
                let input = body.get(body.old.parameters()[*position]);
                body.new.dynamic_slice(input, starts, sizes)
            }
            Recipe::Node(Op::Constant(literal), _) => {
                Ok(body.new.constant(literal.reshaped(sizes)?))
            }
            Recipe::Node(op, parts) => {
                let parts: Vec<_> =
                    parts.iter().map(|it| it.slice(body, starts, sizes)).try_collect()?;
                body.new.add(op.clone(), &parts)
            }
        }
    }
}
