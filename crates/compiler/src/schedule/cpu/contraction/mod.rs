//! One generator for matrix products and convolutions of every kind.
//!
//! `product` lays a contraction on vectors, `plan` weighs the ways to run it, `staging` and `pack`
//! prepare its operands, and `emit` writes the loop over register tiles.

mod axis;
mod cost;
mod emit;
mod pack;
mod plan;
mod product;
mod staging;
mod tile;
mod winograd;

use millstream_graph::DType;

use self::plan::{Left, Planner, Right};
use self::product::Product;
use self::staging::{Detached, Staged};
use crate::nest::Nest;
use crate::schedule::{Context, Job};
use crate::target::Cpu;

/// The launches of a nest, unless it is not a contraction that register tiles suit.
pub fn schedule(nest: &Nest, cpu: &Cpu, context: &mut Context) -> Option<Vec<Job>> {
    let contraction = nest.contraction()?;
    if contraction.k.is_empty() || nest.exprs.dtype(contraction.reduce) == DType::Bool {
        return None;
    }
    let products = Product::candidates(nest, &contraction, cpu);
    let planned = products.iter().map(|product| {
        let planner = Planner::new(product, cpu, context);
        (product, planner.plan(), planner)
    });
    let (product, plan, planner) = planned.min_by(|x, y| x.1.cycles.total_cmp(&y.1.cycles))?;
    if let Some(jobs) = winograd::schedule(nest, plan.cycles, cpu, context) {
        return Some(jobs);
    }
    if plan.left == Left::Staged {
        let nests = Staged::left_of(product).rewrite(product, context);
        return Some(nests.iter().flat_map(|nest| super::schedule(nest, cpu, context)).collect());
    }
    let plan = planner.share_out(&plan);

    let detached =
        if plan.detached { Some(Detached::new(product, plan.shares(), context)?) } else { None };
    let mut jobs = Vec::new();
    let packed = (plan.right == Right::PackedAhead).then(|| {
        let buffer =
            context.temporary(plan.packed_elements(product) as usize * product.scalar().bytes());
        jobs.push(pack::pack_ahead(product, &plan, buffer, cpu.threads));
        buffer
    });
    match detached {
        None => jobs.push(emit::tile_loop(product, &plan, cpu, packed, None)),
        Some(Detached { sums, share, finish }) => {
            let product = Product { nest: &sums, ..product.clone() };
            jobs.push(emit::tile_loop(&product, &plan, cpu, packed, Some(share)));
            jobs.extend(super::schedule(&finish, cpu, context));
        }
    }
    Some(jobs)
}
