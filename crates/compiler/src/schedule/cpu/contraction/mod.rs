//! One generator for matrix products and convolutions of every kind.
//!
//! `product` lays a contraction on vectors, `plan` weighs the ways to run it, `staging` and `pack`
//! prepare its operands, and `emit` writes the loop over register tiles. `inner` and `winograd`
//! take over where they are estimated to be faster.

mod axis;
mod cost;
mod emit;
mod inner;
mod pack;
mod plan;
mod prefetch;
mod product;
mod staging;
mod tile;
mod winograd;

use millstream_graph::DType;

use self::inner::InnerPlan;
use self::plan::{Planner, Right};
use self::product::Product;
use self::staging::in_shares;
use crate::nest::{Contraction, Nest};
use crate::schedule::{Context, Job};
use crate::target::Cpu;

/// The ways to lay a nest on vectors: none, unless it is a contraction that register tiles suit.
fn products<'a>(nest: &'a Nest, cpu: &Cpu) -> Vec<Product<'a>> {
    let suits = |it: &Contraction| !it.k.is_empty() && nest.exprs.dtype(it.reduce) != DType::Bool;
    nest.contraction().filter(suits).map_or_else(Vec::new, |it| Product::candidates(nest, &it, cpu))
}

/// What the direct sums take on one core.
pub fn cycles(nest: &Nest, cpu: &Cpu, context: &Context) -> Option<f64> {
    let products = products(nest, cpu);
    let tiled = products.iter().map(|product| Planner::new(product, cpu, context).plan().cycles);
    let inner = products.iter().filter_map(|product| Some(InnerPlan::new(product, cpu)?.cycles));
    tiled.chain(inner).min_by(f64::total_cmp)
}

pub fn schedule(nest: &Nest, cpu: &Cpu, context: &mut Context) -> Option<Vec<Job>> {
    let products = products(nest, cpu);
    let planned = products.iter().map(|product| {
        let planner = Planner::new(product, cpu, context);
        (product, planner.plan(), planner)
    });
    let (product, plan, planner) = planned.min_by(|x, y| x.1.cycles.total_cmp(&y.1.cycles))?;
    let inner_plans = products
        .iter()
        .filter(|_| !context.generic)
        .filter_map(|product| Some((product, InnerPlan::new(product, cpu)?)));
    let inner = inner_plans
        .min_by(|x, y| x.1.cycles.total_cmp(&y.1.cycles))
        .filter(|inner| inner.1.cycles < plan.cycles);
    let direct_cycles = inner.as_ref().map_or(plan.cycles, |inner| inner.1.cycles);
    if let Some(jobs) = winograd::schedule(nest, direct_cycles, cpu, context) {
        return Some(jobs);
    }

    if let Some((product, plan)) = inner {
        if let Some(staged) = &plan.staged {
            return Some(staged.schedule(product, cpu, context));
        }
        let shares = Some(plan.shares()).filter(|&shares| shares > 1);
        return in_shares(product, shares, (cpu, context), |product, share, _| {
            vec![plan.job(product, share)]
        });
    }
    if let Some(staged) = plan.left.staged(product) {
        return Some(staged.schedule(product, cpu, context));
    }
    let plan = planner.share_out(&plan);
    in_shares(
        product,
        plan.detached.then(|| plan.shares()),
        (cpu, context),
        |product, share, context| {
            let packed = (plan.right == Right::PackedAhead).then(|| {
                context.temporary(plan.packed_elements(product) as usize * product.scalar().bytes())
            });
            let packing =
                packed.map(|buffer| pack::pack_ahead(product, &plan, buffer, cpu.threads));
            packing
                .into_iter()
                .chain([emit::tile_loop(product, &plan, cpu, packed, share)])
                .collect()
        },
    )
}
