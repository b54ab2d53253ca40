//! A program's way to a tuned plan: its heaviest nests are timed one by one, and it is compiled again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use millstream_compiler::plan::{Command, Launch, LibraryCall};
use millstream_compiler::{Options, Plan, Tunable, compile};
use millstream_graph::Program;

use super::bench::Bench;
use super::record::Record;
use super::trial;
use crate::cache::Key;
use crate::code::Code;
use crate::pool::Block;
use crate::{Error, Result};

/// The least share of a program's operations that makes a nest worth timing, and the most nests.
const LEAST_SHARE: f64 = 0.005;
const MOST_NESTS: usize = 32;
/// The program is kept until it is compiled again, and with it a copy of its constants on the host.
const MOST_CONSTANT_BYTES: usize = 32 << 20;
/// About what compiling one nest's trials costs.
const COMPILING_TRIALS: Duration = Duration::from_millis(100);

pub struct Search {
    program: Program,
    generic: Option<bool>,
    always_shard: bool,
    pub key: Key,
    pub record: Record,
    /// The heaviest last, each with one launch's share of the program's operations.
    untimed: Vec<(Tunable, f64)>,
    /// The rest is of the plan that the program has now.
    outline: Key,
    constants: Vec<(Arc<[u8]>, Arc<Block>)>,
    arena_bytes: usize,
    pub compile_time: Duration,
}

impl Search {
    /// `None` if the plan has too little that could be tuned.
    pub fn new(
        (program, options): (&Program, &Options),
        (plan, code): (&Plan, &Code),
        (key, record): (Key, Record),
        tunables: Vec<Tunable>,
    ) -> Option<Self> {
        let census = Census::of(plan);
        let constant_bytes: usize = plan.constants.iter().map(|it| it.len()).sum();
        let weighed =
            tunables.into_iter().filter_map(|it| Some((*census.nests.get(&it.id())?, it)));
        let heaviest = weighed
            .filter(|(work, _)| work.flops >= LEAST_SHARE * census.flops)
            .sorted_by(|a, b| b.0.flops.total_cmp(&a.0.flops))
            .take(MOST_NESTS);
        // A device's runs would be timed together with its waits for the others.
        if heaviest.len() == 0 || census.exchanges || constant_bytes > MOST_CONSTANT_BYTES {
            return None;
        }
        let untimed = heaviest.rev().filter(|(_, it)| record.winner(it.id()).is_none());
        Some(Self {
            untimed: untimed.map(|(work, it)| (it, work.flops_once / census.flops)).collect(),
            program: program.clone(),
            generic: options.generic,
            always_shard: options.always_shard,
            key,
            record,
            outline: census.outline(plan),
            constants: plan.constants.iter().cloned().zip(code.constants.clone()).collect(),
            arena_bytes: plan.arena_bytes,
            compile_time: Duration::ZERO,
        })
    }

    /// A guess at what the next step will cost, for a program whose runs take this long.
    pub fn next_cost(&self, run: Duration) -> Duration {
        let timing =
            |it: &(Tunable, f64)| COMPILING_TRIALS + run.mul_f64(it.1 * trial::TYPICAL_RUNS);
        self.untimed.last().map_or(self.compile_time, timing)
    }

    /// Times one more nest, and says whether there was one.
    pub fn time_next(&mut self, bench: &mut Bench) -> Result<bool> {
        let Some((tunable, _)) = self.untimed.pop() else { return Ok(false) };
        self.record.winners.push((tunable.id(), trial::fastest(&tunable, bench)?));
        Ok(true)
    }

    /// The program with the winners, if there are any and they change nothing else.
    pub fn compile(&self, bench: &Bench) -> Result<Option<Code>> {
        if self.record.winners.iter().all(|&(_, position)| position == 0) {
            return Ok(None);
        }
        let (device, &Self { generic, always_shard, .. }) = (&bench.device, self);
        let tune = |it: Tunable| self.record.winner(it.id()).unwrap_or(0);
        let options = Options { generic, always_shard, tune: Some(&tune), ..Options::default() };
        let plan = compile(&self.program, device.target(), &options)?;
        let growth =
            plan.arena_bytes.saturating_sub(self.arena_bytes) + Code::table_bytes(device, &plan);
        if Census::of(&plan).outline(&plan) != self.outline || !bench.has_room_for(growth) {
            return Ok(None);
        }
        let constant = |bytes: &Arc<[u8]>| {
            let known = self.constants.iter().find(|(own, _)| own == bytes);
            known.map(|it| it.1.clone()).ok_or_else(|| Error::Internal("a new constant".into()))
        };
        Code::load(device, &plan, constant).map(Some)
    }
}

#[derive(Clone, Copy, Default)]
struct Work {
    flops: f64,
    /// In one pass over the nest.
    flops_once: f64,
}

/// What a plan does in one run, with each loop of unknown length and each branch counted once.
#[derive(Default)]
struct Census<'a> {
    flops: f64,
    /// The tunable nests that are launches of their own, by their ids.
    nests: BTreeMap<u64, Work>,
    /// The labels of the other launches and calls.
    others: Vec<&'a str>,
    exchanges: bool,
}

impl<'a> Census<'a> {
    fn of(plan: &'a Plan) -> Self {
        let mut census = Self::default();
        census.add(&plan.commands, 1.0);
        census
    }

    fn add(&mut self, commands: &'a [Command], trips: f64) {
        for command in commands {
            match command {
                Command::Launch(Launch { summary, .. })
                | Command::Library(LibraryCall { summary, .. }) => {
                    let flops = summary.work().0 as f64;
                    self.flops += trips * flops;
                    match summary.tunable.map(|id| self.nests.entry(id).or_default()) {
                        Some(work) => {
                            work.flops += trips * flops;
                            work.flops_once = work.flops_once.max(flops);
                        }
                        None => self.others.push(&summary.label),
                    }
                }
                Command::Repeat { count, body } => self.add(body, trips * *count as f64),
                Command::Exchange(_) => self.exchanges = true,
                _ => command.blocks().into_iter().for_each(|block| self.add(block, trips)),
            }
        }
    }

    /// What tuning must leave alone: the other commands, and where the results are.
    fn outline(&self, plan: &Plan) -> Key {
        let reuses = plan.results.iter().map(|it| it.reuses).collect_vec();
        Key::of((self.nests.keys().collect_vec(), &self.others, reuses))
    }
}
