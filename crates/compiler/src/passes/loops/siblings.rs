//! Joins the thin products of one operand with several fixed matrices, such as a recurrent cell's
//! gates, into one product. The matrices are joined once, before the loop.

use itertools::Itertools;
use millstream_graph::{Dot, Graph, Node, NodeId, Op, Value};
use rustc_hash::FxHashMap;

use super::batch::Trips;
use super::edit::extend_loop;
use super::invariants::{copy_outside, streams_invariants};
use crate::passes::rewrite::Replacement;
use crate::target::Machine;

pub fn join_siblings(graph: &mut Graph, node: &Node, machine: &Machine) -> Replacement {
    let Some(trips) = Trips::of(graph, node) else { return Ok(None) };
    let body = trips.body;
    let mut families: FxHashMap<(Value, &Dot), Vec<NodeId>> = FxHashMap::default();
    for id in body.ids() {
        let inner = body.node(id);
        if let (Op::Dot(dot), &[rows, weights]) = (&inner.op, &inner.inputs[..])
            && !trips.is_invariant(rows)
            && trips.is_invariant(weights)
            && trips.is_thin_product(inner)
            && dot.rhs_free(body.ty(weights).rank()).len() == 1
        {
            families.entry((rows, dot)).or_default().push(id);
        }
    }
    let families = families.into_iter().filter(|(_, members)| members.len() > 1);
    let families = families.sorted_by_key(|(_, members)| members[0]).collect_vec();
    if families.is_empty() || streams_invariants(body, node.types.len(), machine) {
        return Ok(None);
    }
    let outside = copy_outside(graph, node, &trips.invariant);
    let joined = families.iter().map(|((_, dot), members)| {
        let weights =
            members.iter().filter_map(|&id| outside[body.node(id).inputs[1]]).collect_vec();
        graph.concatenate(&weights, dot.rhs_free(graph.ty(weights[0]).rank())[0])
    });
    let joined: Vec<_> = joined.try_collect()?;
    let eldest: FxHashMap<_, _> =
        families.iter().enumerate().map(|(at, it)| (it.1[0], at)).collect();
    let (results, _) = extend_loop(graph, node, &[], &joined, |new| {
        new.copy(|new, id| {
            let Some(&at) = eldest.get(&id) else { return Ok(()) };
            let ((rows, _), members) = &families[at];
            let operands = [new.rewriter.get(*rows), new.fixed[at]];
            let product = new.rewriter.new.add(body.node(id).op.clone(), &operands)?;
            let (last, mut start) = (body.ty(id.result(0)).rank() - 1, 0);
            for member in members.iter().map(|member| member.result(0)) {
                let end = start + body.shape(member)[last];
                let part = new.rewriter.new.slice_axis(product, last, start..end)?;
                new.rewriter.set(member, part);
                start = end;
            }
            Ok(())
        })?;
        Ok(Vec::new())
    })?;
    Ok(Some(results.into()))
}
