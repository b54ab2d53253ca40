//! Turns a product of each trip's input with fixed weights into one large product before the loop.

use itertools::Itertools;
use millstream_graph::{Graph, Node, Value};

use super::batch::{Batcher, Trips};
use super::edit::extend_loop;
use crate::passes::rewrite::Replacement;

pub fn hoist_products(graph: &mut Graph, node: &Node) -> Replacement {
    let Some(trips) = Trips::of(graph, node) else { return Ok(None) };
    let mut budget = trips.budget;
    let mut products: Vec<Value> = Vec::new();
    for id in trips.body.ids() {
        let (inner, value) = (trips.body.node(id), id.result(0));
        let has_weights = inner.inputs.iter().any(|&input| trips.is_invariant(input));
        if trips.is_ahead(value) && has_weights && trips.is_thin_product(inner) {
            let Some(left) = budget.checked_sub(trips.stack_bytes(value)) else { continue };
            budget = left;
            products.push(value);
        }
    }
    if products.is_empty() {
        return Ok(None);
    }
    let mut batcher = Batcher::new(graph, &trips);
    batcher.compute(graph, products.iter().copied())?;
    let stacks: Vec<_> =
        products.iter().map(|&product| batcher.stack(graph, product)).try_collect()?;
    let (results, _) = extend_loop(graph, node, &[], &stacks, |body| {
        for (at, &product) in products.iter().enumerate() {
            let row = body.read_row(body.fixed[at], trips.backwards)?;
            body.rewriter.set(product, row);
        }
        body.copy(|_, _| Ok(())).map(|()| Vec::new())
    })?;
    Ok(Some(results.into()))
}
