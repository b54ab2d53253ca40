//! Whether a CPU's cores should each take shards of a loop, and how many.

use itertools::Itertools;

use super::ShardedLoop;
use super::sharding::{Sharding, touched_bytes};
use crate::nest::Nest;
use crate::schedule::cpu::cycles;
use crate::schedule::loops::ownership::accesses;
use crate::target::Cpu;

/// A loop of fewer cycles than this is done sooner by one core.
const FEWEST_CYCLES: f64 = 30_000.0;
const MOST_SHARDS: i64 = 64;
/// The share of its work that a launch on several cores loses to moving lines.
const MOVING_SHARE: f64 = 0.15;

pub fn for_a_task(cpu: &Cpu) -> Cpu {
    Cpu { threads: 1, ..cpu.clone() }
}

/// A few divisors, about one for each doubling, and even where there is a choice.
pub fn shard_counts(extent: i64) -> impl Iterator<Item = i64> {
    (1..=MOST_SHARDS.ilog2()).filter_map(move |doublings| {
        let divisors = (1 << doublings..2 << doublings).filter(|count| extent % count == 0);
        divisors.min_by_key(|count| count % 2)
    })
}

/// Launches would divide between the cores' caches what each shard here reads in full.
pub fn fits(way: &ShardedLoop, cpu: &Cpu) -> bool {
    let Sharding { shard, nests, .. } = &way.sharding;
    let whole = nests.iter().flat_map(accesses).filter(|it| !it.index.vars().contains(*shard));
    touched_bytes(whole, *shard) <= cpu.l2_bytes * 2 / 3
        && way.all_private_bytes() <= 2 * cpu.l2_bytes
}

/// Shards affect the order of sums, so the choice does not depend on the threads that there are.
pub fn best(ways: Vec<ShardedLoop>, body: &[Nest], trips: u64, cpu: &Cpu) -> Option<ShardedLoop> {
    let cycles_of_each = |way: &ShardedLoop, nests: &[Nest]| -> Vec<f64> {
        let numbered = nests.iter().map(|nest| way.numbered(nest));
        numbered.map(|(nest, _, context)| cycles(&nest, &for_a_task(cpu), &context)).collect()
    };
    let whole = cycles_of_each(ways.first()?, body);
    if whole.iter().sum::<f64>() * (trips as f64) < FEWEST_CYCLES {
        return None;
    }
    let launched = |threads: i64| -> f64 {
        let shared = |all: f64| all / threads as f64 + cpu.figures.launch_cycles;
        whole.iter().map(|&all| all.min(shared(all)) + MOVING_SHARE * all).sum()
    };
    let timed = ways.into_iter().map(|way| {
        let nests = way.sharding.nests.iter().map(|nest| way.for_a_task(nest)).collect_vec();
        let each: f64 = cycles_of_each(&way, &nests).iter().sum();
        let rounds = |threads: i64| (way.sharding.shard.extent + threads - 1) / threads;
        ([2, 16].map(|threads| rounds(threads) as f64 * each / launched(threads)), way)
    });
    let gaining = timed.filter(|&([few, many], _)| few < 0.95 && many < 1.5);
    let score = |[few, many]: [f64; 2]| 3.0 * few.ln() + many.ln();
    gaining.min_by(|x, y| score(x.0).total_cmp(&score(y.0))).map(|(_, way)| way)
}
