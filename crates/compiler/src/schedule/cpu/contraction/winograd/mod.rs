//! Winograd convolution, which trades most multiplications for cheap transforms.
//!
//! It serves dense windows of up to seven taps along one or two axes, in a convolution and in both
//! its gradients. Its rounding errors are a few times those of the direct sums, so it is kept for
//! `f32` sums of default precision. Results that are not finite are exactly the direct sums'.

mod emit;
mod matrices;
mod plan;
mod tiling;
mod transform;

use millstream_graph::{DType, Precision};

use self::plan::Plan;
use self::tiling::{Tiling, with_channels_apart};
use super::product::{Epilogue, Product};
use super::staging::in_shares;
use crate::nest::Nest;
use crate::schedule::{Context, Job};
use crate::target::Cpu;

/// The algorithm affects results, so it is chosen for this many threads, whatever there are.
const NOMINAL_THREADS: i64 = 4;
/// It must be estimated to take less than this share of the direct time.
const WORTHWHILE: f64 = 0.85;

/// The launches of a nest, if this beats direct sums that take `direct_cycles` on one thread.
pub fn schedule(
    nest: &Nest,
    direct_cycles: f64,
    cpu: &Cpu,
    context: &mut Context,
) -> Option<Vec<Job>> {
    let contraction = nest.contraction()?;
    let may_round = contraction.precision == Precision::Default
        && nest.exprs.dtype(contraction.reduce) == DType::F32;
    if !may_round || context.generic {
        return None;
    }
    let products = Product::candidates(nest, &contraction, cpu);
    if let Some(nest) = products.iter().find_map(with_channels_apart) {
        return schedule(&nest, direct_cycles, cpu, context);
    }
    let plan = |tiling: &Tiling, threads| {
        Plan::new(tiling, cpu, threads, tiling.product.right.is_invariant(context))
    };
    let epilogue = Epilogue::of(nest);
    let suited =
        products.iter().filter(|product| epilogue.scattered_accesses(product.lane_var()) == 0);
    let timed = suited
        .flat_map(Tiling::candidates)
        .map(|tiling| (plan(&tiling, NOMINAL_THREADS).cycles, tiling));
    let (cycles, tiling) = timed.min_by(|x, y| x.0.total_cmp(&y.0))?;
    if cycles * NOMINAL_THREADS as f64 > WORTHWHILE * direct_cycles {
        return None;
    }
    let plan = plan(&tiling, cpu.threads as i64);
    let shares = Some(plan.shares(&tiling)).filter(|&shares| shares > 1);
    in_shares(tiling.product, shares, (cpu, context), |product, share, context| {
        emit::jobs(&Tiling { product, ..tiling.clone() }, &plan, share, cpu, context)
    })
}
