//! Rearranges a loop's running sums.
//!
//! The terms of one trip are added up before they join the sum, so that they can leave the loop
//! together. Terms that are themselves small reductions are summed unreduced, and reduced once after
//! the loop, so that they do not cut an elementwise body into several kernels.

use itertools::Itertools;
use millstream_graph::{BinaryOp, DType, Dims, Graph, Monoid, Node, Op, Result, Value};

use super::counter::Loop;
use super::edit::extend_loop;
use super::invariants::is_view;
use crate::passes::patterns::Patterns;
use crate::passes::rewrite::{PerValue, Replacement, use_counts};

/// A sum of at most this many bytes stays in the cache between trips.
const MAX_UNREDUCED_BYTES: usize = 64 << 10;

struct Sum {
    position: usize,
    /// What each trip adds or subtracts.
    terms: Vec<(BinaryOp, Value)>,
    /// The axes that are left to reduce after the loop, if the terms are unreduced.
    unreduced: Option<Dims>,
}

pub fn regroup_sums(graph: &mut Graph, node: &Node) -> Replacement {
    let Op::While { condition, body } = &node.op else { return Ok(None) };
    if Loop::of(graph, node).and_then(|it| it.trips()).is_none_or(|trips| trips == 0) {
        return Ok(None);
    }
    let (uses, tests) = (use_counts(body), use_counts(condition));
    let is_plain = !body.nodes().iter().any(|it| matches!(it.op, Op::Dot(_) | Op::Convolution(_)));
    let unread = (0..node.types.len()).filter(|&at| tests[condition.parameters()[at]] == 0);
    let sums =
        unread.filter_map(|position| find_sum(body, &uses, position, is_plain)).collect_vec();
    if sums.is_empty() {
        return Ok(None);
    }
    let start = |sum: &Sum| match sum.unreduced {
        Some(_) => graph.splat(body.ty(sum.terms[0].1).clone(), 0),
        None => node.inputs[sum.position],
    };
    let starts = sums.iter().map(start).collect_vec();
    let (mut results, totals) = extend_loop(graph, node, &starts, &[], |new| {
        new.copy(|_, _| Ok(()))?;
        let next = sums.iter().zip(&new.carried).map(|(sum, &so_far)| -> Result<Value> {
            let first = new.rewriter.get(sum.terms[0].1);
            let mut total = new.rewriter.new.full_like(first, -0.0);
            for &(op, term) in &sum.terms {
                total = new.rewriter.new.binary(op, total, new.rewriter.get(term))?;
            }
            new.rewriter.new.binary(BinaryOp::Add, so_far, total)
        });
        next.collect()
    })?;
    for (sum, total) in sums.iter().zip(totals) {
        results[sum.position] = match &sum.unreduced {
            Some(axes) => {
                let reduced = graph.reduce(Monoid::Add, total, axes)?;
                graph.binary(BinaryOp::Add, node.inputs[sum.position], reduced)?
            }
            None => total,
        };
    }
    Ok(Some(results.into()))
}

fn find_sum(body: &Graph, uses: &PerValue<u32>, position: usize, is_plain: bool) -> Option<Sum> {
    use BinaryOp::{Add, Subtract};
    let (state, next) = (body.parameters()[position], body.outputs[position]);
    let (mut pending, mut terms) = (vec![(Add, next)], Vec::new());
    while let Some((sign, value)) = pending.pop() {
        let node = body.producer(value);
        match node.op {
            Op::Binary(op @ (Add | Subtract)) if uses[value] == 1 => {
                pending.push((if op == sign { Add } else { Subtract }, node.inputs[1]));
                pending.push((sign, node.inputs[0]));
            }
            _ => terms.push((sign, value)),
        }
    }
    terms.remove(terms.iter().position(|&term| term == (Add, state))?);
    if uses[state] != 1 || !matches!(body.dtype(state), DType::F32 | DType::F64) {
        return None;
    }
    let kind = |&(sign, term): &(_, Value)| {
        let axes = body.summed_axes(body.producer(term)).filter(|_| sign == Add)?;
        Some((axes, body.ty(body.source(term))))
    };
    if let Ok(Some((axes, ty))) = terms.iter().map(kind).all_equal_value()
        && is_plain
        && ty.bytes() <= MAX_UNREDUCED_BYTES
    {
        let terms = terms.iter().map(|&(sign, term)| (sign, body.source(term))).collect();
        return Some(Sum { position, terms, unreduced: Some(axes.clone()) });
    }
    let is_product = |&(_, term): &(_, Value)| {
        let source = if is_view(body.op(term)) { body.source(term) } else { term };
        matches!(body.op(source), Op::Dot(_))
    };
    let is_grouped = body.as_binary(next, Add).is_some_and(|operands| operands.contains(&state));
    (!is_grouped && terms.iter().any(is_product)).then_some(Sum {
        position,
        terms,
        unreduced: None,
    })
}
