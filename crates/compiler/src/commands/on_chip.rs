//! Turns a loop into launches that each make many trips, in one of the ways of `schedule/loops`.

use std::sync::Arc;

use itertools::Itertools;
use millstream_graph::Graph;

use super::trip::{Body, Trip, launches};
use super::{Commands, Compiler, Parameters, parts};
use crate::nest::{BufferId, Nest};
use crate::plan::{Command, Launch, Summary};
use crate::schedule::Job;
use crate::schedule::loops::{End, Linker, Recurrence, ResidentLoop, ShardedLoop, Trips};
use crate::step::Buffers;
use crate::target::Machine;

/// Fewer would not earn back loading the weights, and more would not fit in a 32-bit counter.
const RECURRENT_TRIPS: std::ops::Range<u64> = 4..1 << 30;

/// Beside more operations than this, the cost of a call is lost.
const SMALL_FLOPS: u64 = 2048;

/// Under a watchdog, the most operations in one launch of a loop.
const STRETCH_FLOPS: u64 = 1 << 34;

impl Compiler<'_> {
    /// The commands for `count` trips of `body`, if it is independent along an axis, or is so but
    /// for products with fixed matrices.
    pub(super) fn resident_loop(
        &mut self,
        body: &Body,
        count: u64,
        state: &[BufferId],
    ) -> Option<Commands> {
        let (machine, nests) = (&self.target.machine, &body.nests[..]);
        if let Some(resident) = ResidentLoop::of(nests, machine) {
            let common = resident.slots.common_buffers().filter(|_| resident.places() > 1);
            let snapshots = Snapshots::new(common, (nests, state), &mut self.buffers);
            let jobs =
                |trips| vec![resident.job(End::After(trips), machine, &|id| snapshots.start(id))];
            return self.after_snapshots(&body.trip, count, &snapshots, jobs);
        }
        let Machine::Gpu(gpu) = machine else { return None };
        let recurrence = Recurrence::of(nests, gpu).filter(|_| RECURRENT_TRIPS.contains(&count))?;
        let snapshots =
            Snapshots::new(recurrence.slots().common_buffers(), (nests, state), &mut self.buffers);
        let mail = self.buffers.add(recurrence.mail_bytes());
        let jobs = |trips| recurrence.jobs(trips, mail, &|id| snapshots.start(id)).into();
        self.after_snapshots(&body.trip, count, &snapshots, jobs)
    }

    /// On a CPU, the whole of a loop that has a condition, if both are independent along an axis.
    pub(super) fn resident_while(
        &mut self,
        Body { mut nests, trip, .. }: Body,
        (condition, parameters): (&Graph, &Parameters),
        state: &[BufferId],
    ) -> Option<Command<BufferId>> {
        let machine = &self.target.machine;
        let is_pointwise = nests.iter().all(Nest::is_pointwise);
        if !is_pointwise || !matches!(machine, Machine::Cpu(_)) {
            return None;
        }
        // A fault in the condition is reported when it is compiled for a plain loop.
        let tested = self.arrange(condition, parameters).ok()?;
        let (flag, body_nests) = (tested.outputs[0], nests.len());
        nests.extend(self.trip_of_steps(&tested, &[])?.nests);
        // A group that starts late must not find a carried flag as an earlier one left it.
        let resident = ResidentLoop::of(&nests, machine)
            .filter(|it| it.places() == 1 || !state.contains(&flag))?;
        let end = End::Unless { flag_slot: resident.flag_slot(flag)?, body_nests };
        let common = resident.slots.common_buffers().filter(|_| resident.places() > 1);
        let snapshots = Snapshots::new(common, (&nests, state), &mut self.buffers);
        let job =
            resident.job(end, machine, &|id| snapshots.start(id).or((id == flag).then_some(id)));
        // The launch leaves the flag false. The loop around it tells the runtime that it may never end.
        let condition = snapshots.copies().chain([self.loop_launch(job, &trip, 1)]).collect();
        Some(Command::While { condition, flag, body: Vec::new() })
    }

    /// `jobs` makes some trips. The last of them does the work, and the others prepare for it.
    fn after_snapshots(
        &mut self,
        trip: &Trip,
        count: u64,
        snapshots: &Snapshots,
        jobs: impl Fn(i64) -> Vec<Job>,
    ) -> Option<Commands> {
        self.in_stretches(count, trip, |compiler, trips| {
            let (mut jobs, most) =
                (jobs(trips.try_into().ok()?), compiler.target.machine.max_buffers());
            let job = jobs.pop().filter(|job| job.buffers.len() <= most)?;
            let mut commands = snapshots.copies().collect_vec();
            let nothing = compiler.trip_of_commands(&Vec::new());
            commands.extend(jobs.into_iter().map(|job| compiler.loop_launch(job, &nothing, 0)));
            commands.push(compiler.loop_launch(job, trip, trips));
            Some(commands)
        })
    }

    /// The commands for `count` trips of `body`, if cores or groups should each take a shard of it.
    pub(super) fn sharded_loop(
        &mut self,
        body: &Body,
        count: u64,
        state: &[BufferId],
    ) -> Option<Commands> {
        let (machine, nests) = (&self.target.machine, &body.nests[..]);
        let mut ways = ShardedLoop::ways(nests, &self.buffers, machine);
        let sharded = match self.options.always_shard {
            true => ways.pop()?,
            false => ShardedLoop::best(ways, (nests, body.launches), count, machine)?,
        };
        let snapshots = Snapshots::new(sharded.common_buffers(), (nests, state), &mut self.buffers);
        let jobs = |trips| sharded.job(trips, |id| snapshots.start(id)).into_iter().collect();
        self.after_snapshots(&body.trip, count, &snapshots, jobs)
    }

    /// The commands for `count` trips of `body`, if one group should do it all. A CPU's launch is
    /// only a call, so there it takes a branch among small steps to gain by it.
    pub(super) fn linked_repeat(&mut self, body: &Commands, count: u64) -> Option<Commands> {
        if matches!(self.target.machine, Machine::Cpu(_)) {
            let is_small = |it: &Launch<_>| it.groups == 1 && it.summary.flops <= SMALL_FLOPS;
            let branches = body.iter().any(|command| matches!(command, Command::Case { .. }));
            (branches && launches(body).all(is_small)).then_some(())?;
        }
        let trip = &self.trip_of_commands(body);
        self.in_stretches(count, trip, |compiler, trips| {
            let job = compiler.linker().link(Trips::Count(trips), body)?;
            Some(vec![compiler.loop_launch(job, trip, trips)])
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
        let trip = &self.trip_of_commands(body);
        let launch = self.loop_launch(job, trip, 1);
        Some(match self.longest_stretch(trip) {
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

    fn longest_stretch(&self, trip: &Trip) -> Option<u64> {
        let trips = self.target.machine.watchdog_trips()?;
        Some(trips.min(STRETCH_FLOPS / trip.summary.flops.saturating_add(1)).max(1))
    }

    /// Under a watchdog the result is always a `Repeat`, so that no outer loop takes it in.
    fn in_stretches(
        &mut self,
        count: u64,
        trip: &Trip,
        mut stretch: impl FnMut(&mut Self, u64) -> Option<Commands>,
    ) -> Option<Commands> {
        let Some(longest) = self.longest_stretch(trip) else { return stretch(self, count) };
        let trips = count.div_ceil(count.div_ceil(longest));
        let mut commands =
            vec![Command::Repeat { count: count / trips, body: stretch(self, trips)? }];
        if !count.is_multiple_of(trips) {
            commands.extend(stretch(self, count % trips)?);
        }
        Some(commands)
    }

    fn loop_launch(&mut self, job: Job, trip: &Trip, trips: u64) -> Command<BufferId> {
        let mut summary = Summary {
            flops: trip.summary.flops.saturating_mul(trips),
            bytes: job.buffers.iter().map(|&id| self.buffers.bytes(id) as u64).sum(),
            ..trip.summary.clone()
        };
        if self.options.observer.is_some() {
            summary.notes.updated =
                parts::updated(&job.buffers, &job.kernel, &mut trip.filled.clone());
        }
        let Job { kernel, buffers, arguments, groups } = job;
        let kernel = self.kernels.number(kernel);
        Command::Launch(Launch { kernel, buffers, arguments, groups, summary: Arc::new(summary) })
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
