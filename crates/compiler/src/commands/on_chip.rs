//! Turns a loop's commands into launches that each make many trips.

use std::sync::Arc;

use itertools::Itertools;
use millstream_kernel::index::{Index, Var};
use rustc_hash::FxHashMap;

use super::{Commands, Compiled, Compiler, parts};
use crate::nest::{BufferId, Expr, Load, Nest, Store};
use crate::plan::{Command, Launch, Summary};
use crate::schedule::Job;
use crate::schedule::loops::{End, Linker, Recurrence, ResidentLoop, ShardedLoop, Trips};
use crate::step::Buffers;
use crate::target::Machine;

/// Fewer would not earn back loading the weights, and more would not fit in a 32-bit counter.
const RECURRENT_TRIPS: std::ops::Range<u64> = 4..1 << 30;

/// Beside more operations than this, the cost of a call is lost.
const SMALL_FLOPS: u64 = 2048;

/// The nests that each launch computes, by its position among a loop body's commands. Launches
/// that share a nest list it with the first.
pub type Launched = FxHashMap<usize, Vec<Nest>>;

impl Compiler<'_> {
    /// The commands for `count` trips of `body`, if it is independent along an axis, or is so but
    /// for products with fixed matrices.
    pub(super) fn resident_loop(
        &mut self,
        body: &Commands,
        launched: &Launched,
        count: u64,
        state: &[BufferId],
    ) -> Option<Commands> {
        let (machine, nests) = (&self.target.machine, self.as_nests(body, launched)?);
        if let Some(resident) = ResidentLoop::of(&nests, machine) {
            let common = resident.slots.common_buffers().filter(|_| resident.places() > 1);
            let snapshots = Snapshots::new(common, (&nests, state), &mut self.buffers);
            let jobs =
                |trips| vec![resident.job(End::After(trips), machine, &|id| snapshots.start(id))];
            return self.after_snapshots(body, count, &snapshots, jobs);
        }
        let Machine::Gpu(gpu) = machine else { return None };
        let recurrence =
            Recurrence::of(&nests, gpu).filter(|_| RECURRENT_TRIPS.contains(&count))?;
        let snapshots =
            Snapshots::new(recurrence.slots().common_buffers(), (&nests, state), &mut self.buffers);
        let mail = self.buffers.add(recurrence.mail_bytes());
        let jobs = |trips| recurrence.jobs(trips, mail, &|id| snapshots.start(id)).into();
        self.after_snapshots(body, count, &snapshots, jobs)
    }

    /// On a CPU, the whole of a loop that has a condition, if both are independent along an axis.
    /// `test` compiles the condition, as it would a loop's body.
    pub(super) fn resident_while(
        &mut self,
        (body, launched): (&Commands, &Launched),
        test: impl FnOnce(&mut Self) -> Option<Compiled>,
        state: &[BufferId],
    ) -> Option<Command<BufferId>> {
        let machine = &self.target.machine;
        let mut nests =
            self.as_nests(body, launched).filter(|_| matches!(machine, Machine::Cpu(_)))?;
        let tested = nests.iter().all(Nest::is_pointwise).then(|| test(self))??;
        let (flag, body_nests) = (tested.outputs[0], nests.len());
        if !tested.commands.is_empty() {
            nests.extend(self.as_nests(&tested.commands, &tested.launched)?);
        }
        // A group that starts late must not find a carried flag as an earlier one left it.
        let resident = ResidentLoop::of(&nests, machine)
            .filter(|it| it.places() == 1 || !state.contains(&flag))?;
        let end = End::Unless { flag_slot: resident.flag_slot(flag)?, body_nests };
        let common = resident.slots.common_buffers().filter(|_| resident.places() > 1);
        let snapshots = Snapshots::new(common, (&nests, state), &mut self.buffers);
        let job =
            resident.job(end, machine, &|id| snapshots.start(id).or((id == flag).then_some(id)));
        // The launch leaves the flag false. The loop around it tells the runtime that it may never end.
        let condition = snapshots.copies().chain([self.loop_launch(job, body, 1)]).collect();
        Some(Command::While { condition, flag, body: Vec::new() })
    }

    /// `jobs` makes some trips. The last of them does the work, and the others prepare for it.
    fn after_snapshots(
        &mut self,
        body: &Commands,
        count: u64,
        snapshots: &Snapshots,
        jobs: impl Fn(i64) -> Vec<Job>,
    ) -> Option<Commands> {
        self.in_stretches(count, body, |compiler, trips| {
            let (mut jobs, most) =
                (jobs(trips.try_into().ok()?), compiler.target.machine.max_buffers());
            let job = jobs.pop().filter(|job| job.buffers.len() <= most)?;
            let mut commands = snapshots.copies().collect_vec();
            commands.extend(jobs.into_iter().map(|job| compiler.loop_launch(job, &Vec::new(), 0)));
            commands.push(compiler.loop_launch(job, body, trips));
            Some(commands)
        })
    }

    /// The commands for `count` trips of `body`, if cores or groups should each take a shard of it.
    pub(super) fn sharded_loop(
        &mut self,
        body: &Commands,
        launched: &Launched,
        count: u64,
        state: &[BufferId],
    ) -> Option<Commands> {
        let (machine, nests) = (&self.target.machine, self.as_nests(body, launched)?);
        let mut ways = ShardedLoop::ways(&nests, &self.buffers, machine);
        let sharded = match self.options.always_shard {
            true => ways.pop()?,
            false => ShardedLoop::best(ways, (&nests, body.len()), count, machine)?,
        };
        let snapshots =
            Snapshots::new(sharded.common_buffers(), (&nests, state), &mut self.buffers);
        let jobs = |trips| sharded.job(trips, |id| snapshots.start(id)).into_iter().collect();
        self.after_snapshots(body, count, &snapshots, jobs)
    }

    /// The commands for `count` trips of `body`, if one group should do it all. A CPU's launch is
    /// only a call, so there it takes a branch among small steps to gain by it.
    pub(super) fn linked_repeat(&mut self, body: &Commands, count: u64) -> Option<Commands> {
        if matches!(self.target.machine, Machine::Cpu(_)) {
            let is_small = |it: &&Launch<_>| it.groups == 1 && it.summary.flops <= SMALL_FLOPS;
            let branches = body.iter().any(|command| matches!(command, Command::Case { .. }));
            (branches && launches(body).iter().all(is_small)).then_some(())?;
        }
        self.in_stretches(count, body, |compiler, trips| {
            let job = compiler.linker().link(Trips::Count(trips), body)?;
            Some(vec![compiler.loop_launch(job, body, trips)])
        })
    }

    /// Like `linked_repeat`, for a loop that has a condition.
    pub(super) fn linked_while(
        &mut self,
        condition: &Commands,
        flag: BufferId,
        body: &Commands,
    ) -> Option<Command<BufferId>> {
        // On a CPU, the runtime must see that the loop may never end.
        matches!(self.target.machine, Machine::Gpu(_)).then_some(())?;
        let job = self.linker().link(Trips::While { condition, flag }, body)?;
        let launch = self.loop_launch(job, body, 1);
        Some(match self.longest_stretch(body) {
            None => launch,
            Some(_) => Command::While { condition: vec![launch], flag, body: Vec::new() },
        })
    }

    fn linker(&self) -> Linker<'_> {
        Linker {
            machine: &self.target.machine,
            kernels: self.kernels.list(),
            buffers: &self.buffers,
        }
    }

    fn longest_stretch(&self, body: &Commands) -> Option<u64> {
        let trips = self.target.machine.watchdog_trips()?;
        let flops =
            launches(body).iter().fold(1u64, |all, it| all.saturating_add(it.summary.flops));
        Some(trips.min(STRETCH_FLOPS / flops).max(1))
    }

    /// Under a watchdog the result is always a `Repeat`, so that no outer loop takes it in.
    fn in_stretches(
        &mut self,
        count: u64,
        body: &Commands,
        mut stretch: impl FnMut(&mut Self, u64) -> Option<Commands>,
    ) -> Option<Commands> {
        let Some(longest) = self.longest_stretch(body) else { return stretch(self, count) };
        let trips = count.div_ceil(count.div_ceil(longest));
        let mut commands =
            vec![Command::Repeat { count: count / trips, body: stretch(self, trips)? }];
        if !count.is_multiple_of(trips) {
            commands.extend(stretch(self, count % trips)?);
        }
        Some(commands)
    }

    fn loop_launch(&mut self, job: Job, body: &Commands, trips: u64) -> Command<BufferId> {
        let parts = launches(body).into_iter().map(|launch| &*launch.summary).collect_vec();
        let total = |of: fn(&Summary) -> u64| {
            parts.iter().map(|part| of(part)).fold(0, u64::saturating_add)
        };
        let largest = parts.iter().max_by_key(|part| part.flops).map_or("copy", |part| &part.label);
        let mut summary = Summary {
            label: format!("loop of {largest}"),
            origins: parts.iter().flat_map(|part| part.origins.clone()).collect(),
            nests: parts.iter().map(|part| &part.nests).filter(|text| !text.is_empty()).join("\n"),
            flops: total(|part| part.flops).saturating_mul(trips),
            bytes: job.buffers.iter().map(|&id| self.buffers.bytes(id) as u64).sum(),
            ..Summary::default()
        };
        if self.options.observer.is_some() {
            let mut filled = parts::filled_before_loop(body, self.kernels.list());
            summary.notes.updated = parts::updated(&job.buffers, &job.kernel, &mut filled);
        }
        let Job { kernel, buffers, arguments, groups } = job;
        let kernel = self.kernels.number(kernel);
        Command::Launch(Launch { kernel, buffers, arguments, groups, summary: Arc::new(summary) })
    }

    fn as_nests(&self, body: &Commands, launched: &Launched) -> Option<Vec<Nest>> {
        let mut dtypes = FxHashMap::default();
        for nest in
            launched.iter().sorted_by_key(|(position, _)| **position).flat_map(|(_, nests)| nests)
        {
            dtypes.extend(nest.loads().map(|load| (load.buffer, load.dtype)));
            dtypes.extend(
                nest.stores.iter().map(|store| (store.buffer, nest.exprs.dtype(store.value))),
            );
        }
        let mut nests = Vec::new();
        for (position, command) in body.iter().enumerate() {
            let &Command::Copy { from, to } = command else {
                nests.extend_from_slice(launched.get(&position)?);
                continue;
            };
            let dtype = *dtypes.get(&from).or(dtypes.get(&to))?;
            let element = Var { id: 0, extent: (self.buffers.bytes(from) / dtype.bytes()) as i64 };
            let (mut nest, index) = (Nest::default(), Index::from(element));
            let load = Load { buffer: from, dtype, index: index.clone(), guard: Vec::new() };
            let value = nest.exprs.add(Expr::Load(load.into()));
            nest.outer.extend((element.extent > 1).then_some(element));
            nest.stores.push(Store { buffer: to, index, value });
            nests.push(nest);
        }
        (!nests.is_empty()).then_some(nests)
    }
}

/// Copies of the state that all groups read, since one that starts late must not find a counter as
/// an earlier one left it.
struct Snapshots<'a> {
    state: &'a [BufferId],
    pairs: Vec<(BufferId, BufferId)>,
}

impl<'a> Snapshots<'a> {
    fn new(
        common: impl Iterator<Item = BufferId>,
        (nests, state): (&[Nest], &'a [BufferId]),
        buffers: &mut Buffers,
    ) -> Self {
        // What no trip loads matters only to the group that writes it back, and may start empty.
        let is_loaded = |id| nests.iter().flat_map(Nest::loads).any(|load| load.buffer == id);
        let carried = common.filter(|&id| state.contains(&id) && is_loaded(id));
        Self { state, pairs: carried.map(|id| (id, buffers.add(buffers.bytes(id)))).collect() }
    }

    /// Where a buffer's first value is, if it is carried.
    fn start(&self, id: BufferId) -> Option<BufferId> {
        let snapshot = self.pairs.iter().find(|(from, _)| *from == id);
        snapshot.map(|(_, to)| *to).or(self.state.contains(&id).then_some(id))
    }

    fn copies(&self) -> impl Iterator<Item = Command<BufferId>> {
        self.pairs.iter().map(|&(from, to)| Command::Copy { from, to })
    }
}

/// Under a watchdog, the most operations in one launch of a loop.
const STRETCH_FLOPS: u64 = 1 << 34;

fn launches(commands: &[Command<BufferId>]) -> Vec<&Launch<BufferId>> {
    let each = commands.iter().flat_map(|command| match command {
        Command::Launch(launch) => vec![launch],
        other => other.blocks().into_iter().flat_map(launches).collect(),
    });
    each.collect()
}
