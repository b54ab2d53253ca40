//! Whether a GPU's groups should each take a shard of a loop, and how many.
//!
//! The estimates were fitted on an H200.

use itertools::Itertools;
use millstream_kernel::index::Var;

use super::ShardedLoop;
use super::sharding::touched_bytes;
use crate::nest::{Expr, Nest, points};
use crate::schedule::Job;
use crate::schedule::loops::ownership::accesses;
use crate::target::Gpu;

const MOST_SHARDS: i64 = 1 << 16;
/// A shard's part of a larger buffer stays in the device's memory.
pub const LARGEST_PRIVATE: usize = 16 << 10;
/// With more shared memory for a group, too few would run at once to hide their barriers.
const MOST_SHARED_BYTES: usize = 48 << 10;
/// The groups that a multiprocessor has registers for.
const RESIDENT_GROUPS: usize = 4;
const OPERATIONS_A_CYCLE: f64 = 64.0;
/// A load counts as so many operations, with its index.
const LOAD_OPERATIONS: f64 = 4.0;
/// From a thread's operation to the next, which needs it.
const OPERATION_CYCLES: f64 = 6.0;
/// What a nest takes a group in any case: a chain of loads, and a barrier.
const NEST_CYCLES: f64 = 400.0;
/// How much faster a product is when a launch of its own has whole tiles.
const TILING_GAIN: f64 = 8.0;
/// A loop's launches are queued ahead, and so cost only this share of what one alone does.
const LAUNCH_SHARE: f64 = 0.5;
/// The estimates are rough, so shards must promise this share of the launches' time.
const MARGIN: f64 = 0.65;

pub fn for_a_task(gpu: &Gpu) -> Gpu {
    Gpu { multiprocessors: 1, tensor_cores: None, matrices: None, ..gpu.clone() }
}

/// The least even and the least odd divisor of each doubling.
pub fn shard_counts(extent: i64) -> impl Iterator<Item = i64> {
    let divisors = (2..=MOST_SHARDS.min(extent)).filter(move |count| extent % count == 0);
    divisors.unique_by(|count| (count.ilog2(), count % 2))
}

pub fn fits(way: &ShardedLoop, gpu: &Gpu) -> bool {
    way.all_private_bytes() <= gpu.shared_bytes.min(MOST_SHARED_BYTES) * 3 / 4
}

pub fn can_launch(job: &Job, gpu: &Gpu) -> bool {
    let locals = job.kernel.locals.iter().map(|it| it.elements * it.scalar.bytes());
    locals.map(|bytes| bytes.next_multiple_of(64)).sum::<usize>() <= gpu.shared_bytes
}

pub fn best(
    ways: Vec<ShardedLoop>,
    body: &[Nest],
    launches: usize,
    gpu: &Gpu,
) -> Option<ShardedLoop> {
    let shard = ways.first()?.sharding.shard;
    let launched = body.iter().map(|nest| {
        let gain = if nest.contraction().is_some() { TILING_GAIN } else { 1.0 };
        let moving = touched_bytes(accesses(nest), shard) / gpu.figures.cache_bytes_per_cycle;
        (operations(nest, shard) / OPERATIONS_A_CYCLE / gain).max(moving as f64)
    });
    let launched = launched.sum::<f64>() / gpu.multiprocessors as f64
        + LAUNCH_SHARE * (launches * gpu.figures.launch_cycles) as f64;
    let timed = ways.into_iter().map(|way| (cycles_of_a_trip(&way, gpu), way));
    let gaining = timed.filter(|(cycles, _)| *cycles < MARGIN * launched);
    gaining.min_by(|x, y| x.0.total_cmp(&y.0)).map(|(_, way)| way)
}

/// A multiprocessor is either busy, or waits for the groups that it holds.
fn cycles_of_a_trip(way: &ShardedLoop, gpu: &Gpu) -> f64 {
    let (nests, threads) = (&way.sharding.nests, gpu.group_threads() as f64);
    let shard = way.sharding.shard;
    let operations = nests.iter().map(|nest| operations(nest, shard)).sum::<f64>();
    // Even a nest of one point has a chain of operations, and takes a whole subgroup.
    let chains = nests.iter().map(|nest| nest.exprs.len() as f64).sum::<f64>();
    let outside = nests.iter().flat_map(accesses).filter(|it| !way.is_private(it.buffer));
    let fetching = (touched_bytes(outside, shard) / gpu.figures.cache_bytes_per_cycle) as f64;
    let busy = (operations + 32.0 * chains) / OPERATIONS_A_CYCLE + fetching;
    let waiting =
        nests.len() as f64 * NEST_CYCLES + (operations / threads + chains) * OPERATION_CYCLES;
    let shards = (shard.extent as usize).div_ceil(gpu.multiprocessors);
    let resident = (gpu.shared_bytes / way.all_private_bytes().max(1)).clamp(1, RESIDENT_GROUPS);
    shards as f64 * busy + shards.div_ceil(resident) as f64 * waiting
}

/// Those of one shard.
fn operations(nest: &Nest, shard: Var) -> f64 {
    let vars = nest.vars();
    let each = nest.exprs.iter().map(|(id, expr)| {
        let own = vars.iter().filter(|&&var| var != shard && nest.exprs.vars(id).contains(var));
        let weight = if matches!(expr, Expr::Load(_)) { LOAD_OPERATIONS } else { 1.0 };
        weight * points(&own.copied().collect_vec()) as f64
    });
    each.sum()
}
