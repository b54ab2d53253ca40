//! Finds the fastest schedule of one nest, by timing the nest alone.
//!
//! A few rounds over all the schedules find the best challenger. The best of many noisy times flatters
//! it, so it then has to beat the nest's own schedule in a duel, on times that are taken afresh.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use millstream_compiler::plan::Command;
use millstream_compiler::{Plan, Tunable};

use super::bench::Bench;
use super::duel::Duel;
use crate::Result;
use crate::backend::LoadedPlan;

/// A short nest is repeated for about this long, so that starting it and waiting for it count for little.
const SAMPLE: Duration = Duration::from_micros(600);
const MOST_REPEATS: f64 = 100.0;
/// For each round, how much slower than the best a schedule may be and stay in. A first run may have
/// to set itself up, so it counts against none.
const CUTS: [f64; 4] = [f64::INFINITY, 1.15, 1.05, 1.0];
const MARGIN: f64 = 0.02;
const MOST_PAIRS: u32 = 24;
/// About how many times all this runs a long nest.
pub const TYPICAL_RUNS: f64 = 50.0;

struct Contender {
    position: usize,
    plan: Arc<dyn LoadedPlan>,
    best: Duration,
}

/// The position of the winner among the nest's trials.
pub fn fastest(tunable: &Tunable, bench: &mut Bench) -> Result<usize> {
    let plans = tunable.trials(bench.device.target())?;
    let own_bytes = plans[0].arena_bytes;
    let fits =
        |bytes: usize| bench.has_room_for(bytes.saturating_sub(own_bytes)) && bench.can_time(bytes);
    let plans = plans.into_iter().enumerate().filter(|(_, it)| fits(it.arena_bytes)).collect_vec();
    if !matches!(plans[..], [(0, _), _, ..]) {
        return Ok(0);
    }
    let bytes = plans.iter().map(|(_, it)| it.arena_bytes).fold(0, usize::max);
    let mut field = load(plans, bytes, bench)?;
    let holder = field[0].plan.clone();

    for cut in CUTS {
        let times = bench.time(&field.iter().map(|it| &it.plan).collect_vec(), bytes)?;
        field.iter_mut().zip(times).for_each(|(it, time)| it.best = it.best.min(time));
        let best = field.iter().map(|it| it.best).fold(Duration::MAX, Duration::min);
        field.retain(|it| it.best == best || it.best.div_duration_f64(best) <= cut);
        if field.len() == 1 {
            break;
        }
        field.reverse();
    }
    let Contender { position, plan, .. } = &field[0];
    if *position == 0 {
        return Ok(0);
    }
    let mut duel = Duel::new(MARGIN, MOST_PAIRS);
    loop {
        let times = bench.time(&[&holder, plan, plan, &holder], bytes)?;
        if let Some(has_won) = duel.add(times[0], times[1]).or_else(|| duel.add(times[3], times[2]))
        {
            return Ok(if has_won { *position } else { 0 });
        }
    }
}

/// Each plan, repeated as often as the first needs to be.
fn load(plans: Vec<(usize, Plan)>, bytes: usize, bench: &mut Bench) -> Result<Vec<Contender>> {
    let (device, first) = (bench.device.clone(), &plans[0].1);
    // A back end compiles one plan's kernels side by side, and then has them in its cache.
    let commands = plans.iter().flat_map(|(_, it)| it.commands.clone()).collect();
    device.backend().load(&Plan { commands, arena_bytes: bytes, ..first.clone() })?;

    let once = bench.time(&[&device.backend().load(first)?.into()], bytes)?[0];
    let repeats = SAMPLE.div_duration_f64(once).clamp(1.0, MOST_REPEATS) as u64;
    let contenders = plans.into_iter().map(|(position, mut plan)| {
        if let [Command::Repeat { count, .. }] = &mut plan.commands[..] {
            *count = repeats;
        }
        Ok(Contender { position, plan: device.backend().load(&plan)?.into(), best: Duration::MAX })
    });
    contenders.collect()
}
