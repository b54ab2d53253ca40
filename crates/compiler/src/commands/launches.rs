//! Schedules nests, each distinct one once, and makes launches of the jobs.

use std::rc::Rc;
use std::sync::Arc;

use itertools::Itertools;
use millstream_graph::{Error, Result};
use millstream_kernel::Kernel;
use rustc_hash::FxHashMap;

use super::{Commands, Compiled, Compiler, parts, summary};
use crate::Options;
use crate::memory::Homes;
use crate::nest::{BufferId, Nest, points};
use crate::plan::{Command, Launch, Notes, Summary};
use crate::schedule::{self, Candidate, Context, Job, Tunable, gpu};
use crate::step::Step;
use crate::target::Machine;

/// How many schedules a report shows beside the one that was taken.
const RUNNERS_UP: usize = 2;

/// How many open batches a small nest tries to join.
const OPEN_BATCHES: usize = 8;

/// A graph of up to this many nodes is likely one op, or a few, that will come again in other shapes.
const SMALL_GRAPH: usize = 48;
/// Up to this many points, a kernel that is made for its sizes never earns back its compile time:
/// in any graph, and in a small one.
const GENERIC_POINTS: [i64; 2] = [1 << 12, 1 << 16];

/// It would take hours, and leaves the schedulers room to multiply by the size of an element.
pub const MAX_POINTS: i64 = 1 << 56;

/// A product of fewer operations takes little longer than its launch, whatever its schedule.
const TUNABLE_FLOPS: u64 = 1 << 19;

const FEW_OPERATIONS: i64 = 40;

/// The region that a launch is in.
pub struct Surroundings<'a> {
    pub homes: &'a Homes,
    /// In a loop's body, the buffers that stay the same in every iteration.
    pub invariant: Option<&'a [BufferId]>,
    pub nodes: usize,
}

impl Surroundings<'_> {
    /// Whether to use a kernel whose sizes are arguments, which other shapes then find in the cache.
    fn is_generic(&self, nest: &Nest) -> bool {
        let is_small = self.nodes <= SMALL_GRAPH;
        // One flat loop of a few operations is as fast with any length.
        let is_flat = nest.is_pointwise()
            && nest.exprs.iter().map(|(_, expr)| expr.cost()).sum::<i64>() <= FEW_OPERATIONS
            && nest.indices().all(|index| index.terms().iter().all(|term| term.1 == 1));
        self.invariant.is_none()
            && (is_flat || all_points(nest) <= GENERIC_POINTS[usize::from(is_small)])
    }
}

/// The points of a nest's longest pass.
pub fn all_points(nest: &Nest) -> i64 {
    let row = nest.stages().iter().map(|stage| points(&stage.inner)).max().unwrap_or(1);
    nest.rows().saturating_mul(row)
}

/// A program's kernels, with no two equal.
#[derive(Default)]
pub struct Kernels {
    list: Vec<Rc<Kernel>>,
    numbers: FxHashMap<Rc<Kernel>, usize>,
    emitted: FxHashMap<(Vec<Nest>, Context), Rc<Emitted>>,
}

/// Launches over buffers that are numbered from zero, with the temporaries last.
struct Emitted {
    /// Each with whether it may run before the loop that it is in.
    launches: Vec<(Launch<BufferId>, bool)>,
    temporaries: Vec<usize>,
    /// For each launch, whether it does the op's arithmetic.
    computes: Vec<bool>,
    /// The schedule that was taken, and then the runners-up.
    candidates: Vec<Candidate>,
    tunable: Option<u64>,
    /// Whether a tuner chose another schedule than the estimates would.
    is_tuned: bool,
}

impl Emitted {
    fn describe_schedules(&self) -> Vec<String> {
        let mut lines = self.candidates.iter().map(Candidate::to_string).collect_vec();
        if self.is_tuned {
            lines[0] += ", tuned";
        }
        lines
    }
}

impl Kernels {
    pub fn list(&self) -> &[Rc<Kernel>] {
        &self.list
    }

    pub fn number(&mut self, kernel: Kernel) -> usize {
        *self.numbers.entry(Rc::new(kernel)).or_insert_with_key(|kernel| {
            self.list.push(kernel.clone());
            self.list.len() - 1
        })
    }

    /// The kernels that the commands launch, which are renumbered to match.
    pub fn into_used(self, commands: &mut Commands) -> Vec<Kernel> {
        let mut used = Vec::new();
        let mut numbers = vec![None; self.list.len()];
        let mut pending = commands.iter_mut().rev().collect_vec();
        while let Some(command) = pending.pop() {
            if let Command::Launch(launch) = command {
                launch.kernel = *numbers[launch.kernel].get_or_insert_with(|| {
                    used.push(launch.kernel);
                    used.len() - 1
                });
            } else {
                pending.extend(command.blocks_mut().into_iter().flatten().rev());
            }
        }
        drop(self.numbers);
        let mut list = self.list.into_iter().map(Some).collect_vec();
        used.into_iter().filter_map(|number| list[number].take()).map(Rc::unwrap_or_clone).collect()
    }
}

impl Compiler<'_> {
    /// Groups the steps that can share a launch. On a GPU, a small nest moves up to join the latest
    /// batch that comes after everything it has to wait for.
    pub(super) fn batched(&self, steps: Vec<Step>) -> Vec<Vec<Step>> {
        let Machine::Gpu(gpu) = &self.target.machine else {
            return steps.into_iter().map(|step| vec![step]).collect();
        };
        let mut batches: Vec<Vec<Step>> = Vec::new();
        let mut open: Vec<(usize, usize)> = Vec::new();
        let (mut written, mut read) =
            (FxHashMap::default(), FxHashMap::<BufferId, usize>::default());
        for step in steps {
            let (reads, writes) = (step.reads(), step.writes());
            let count = reads.len() + writes.len();
            // Steps that write one buffer, and update none, each write their own piece of it.
            let after_writers = reads
                .iter()
                .chain(writes.iter().filter(|_| !step.updates.is_empty()))
                .filter_map(|id| written.get(id))
                .map(|&batch: &usize| batch + 1);
            // It stays behind the other readers of what it may come to write over.
            let same_size = |id: &&BufferId| {
                writes.iter().any(|&new| self.buffers.bytes(new) == self.buffers.bytes(**id))
            };
            let after_readers =
                reads.iter().filter(same_size).filter_map(|id| read.get(id)).copied();
            let earliest = after_writers.chain(after_readers).max().unwrap_or(0);
            let is_small = step.nest().is_some_and(|nest| gpu::is_batchable(nest, gpu));
            let mut recent = open.iter_mut().rev().take(if is_small { OPEN_BATCHES } else { 0 });
            let batch = match recent
                .find(|(batch, used)| *batch >= earliest && used + count <= gpu.max_buffers)
            {
                Some((batch, used)) => {
                    *used += count;
                    *batch
                }
                None => {
                    open.extend(is_small.then_some((batches.len(), count)));
                    batches.push(Vec::new());
                    batches.len() - 1
                }
            };
            for (ids, users) in [(writes, &mut written), (reads, &mut read)] {
                for id in ids {
                    users
                        .entry(id)
                        .and_modify(|latest| *latest = batch.max(*latest))
                        .or_insert(batch);
                }
            }
            batches[batch].push(step);
        }
        batches
    }

    pub(super) fn launch(
        &mut self,
        batch: &[Step],
        surroundings: &Surroundings,
        notes: Notes,
        compiled: &mut Compiled,
    ) -> Result<()> {
        let Surroundings { homes, invariant, .. } = surroundings;
        let mut actual: Vec<BufferId> = Vec::new();
        let mut number = |id: BufferId| {
            let home = homes.of(id);
            let known = actual.iter().position(|&own| own == home);
            BufferId(known.unwrap_or_else(|| {
                actual.push(home);
                actual.len() - 1
            }) as u32)
        };
        let generated = || batch.iter().filter_map(Step::generated);
        let nests = generated().map(|nest| nest.with_buffers(&mut number)).collect_vec();
        let stays = |id: &BufferId| {
            invariant.is_some_and(|ids| ids.contains(id) || self.buffers.constant(*id).is_some())
        };
        let generic = matches!(self.target.machine, Machine::Cpu(_))
            && self.options.generic.unwrap_or_else(|| surroundings.is_generic(&nests[0]));
        let mut context = Context::new(actual.iter().map(stays).collect(), generic);
        let invariant_bytes =
            invariant.unwrap_or_default().iter().map(|&id| self.buffers.bytes(id));
        if let Machine::Cpu(cpu) = &self.target.machine {
            context.invariants_are_large =
                invariant_bytes.fold(0, usize::saturating_add) > cpu.figures.cached_bytes;
        }

        let summary = summary::of_nests(
            &nests,
            batch,
            &actual,
            &self.buffers,
            self.options.observer.is_some(),
        );
        let emitted = self.emit(nests, context, &actual, summary.flops)?;
        let summary = Summary { notes, tunable: emitted.tunable, ..summary };
        let operands = actual.len();
        actual.extend(emitted.temporaries.iter().map(|&bytes| self.buffers.add(bytes)));
        let launches = || emitted.launches.iter().map(|(launch, _)| launch);
        let size = |id: BufferId| self.buffers.bytes(actual[id.index()]) as u64;
        let own_work = parts::own_work(&summary, launches(), &emitted.computes, operands, size);
        let mut filled = self.options.observer.map(|_| parts::filled_before(batch, homes));
        for (position, (launch, is_invariant)) in emitted.launches.iter().enumerate() {
            let buffers = launch.buffers.iter().map(|id| actual[id.index()]).collect_vec();
            let mut summary = summary.part(position, emitted.launches.len());
            summary.own_work = own_work.get(position).copied();
            if let Some(filled) = &mut filled {
                let kernel = &self.kernels.list[launch.kernel];
                summary.notes.updated = parts::updated(&buffers, kernel, filled);
                summary.notes.schedules = emitted.describe_schedules();
            }
            let summary = Arc::new(summary);
            let commands =
                if *is_invariant { &mut compiled.before } else { &mut compiled.commands };
            commands.push(Command::Launch(Launch { buffers, summary, ..launch.clone() }));
        }
        Ok(())
    }

    pub(crate) fn numbered(
        &mut self,
        Job { kernel, buffers, arguments, groups }: Job,
    ) -> Result<Launch<BufferId>> {
        if self.options.verify {
            let wrong = |fault| Error::Invalid(format!("a kernel is wrong: {fault}\n{kernel}"));
            kernel.verify().map_err(wrong)?;
        }
        let kernel = self.kernels.number(kernel);
        Ok(Launch { kernel, buffers, arguments, groups, summary: Arc::default() })
    }

    /// `actual` has the program's buffer for each of the nests' own.
    fn emit(
        &mut self,
        nests: Vec<Nest>,
        context: Context,
        actual: &[BufferId],
        flops: u64,
    ) -> Result<Rc<Emitted>> {
        let key = (nests, context);
        if let Some(known) = self.kernels.emitted.get(&key) {
            return Ok(known.clone());
        }
        let (nests, mut context) = (&key.0, key.1.clone());
        if nests.iter().any(|nest| all_points(nest) > MAX_POINTS) {
            return Err(Error::Unsupported("an op that combines over 2^56 elements".into()));
        }
        let (Options { choose, tune, observer, .. }, machine) =
            (self.options, &self.target.machine);
        let most =
            if choose.is_some() { usize::MAX } else { 1 + observer.map_or(0, |_| RUNNERS_UP) };
        let mut candidates = self
            .options
            .timed("list schedules", || schedule::candidates(nests, machine, &context, most));
        let chosen = choose.map_or(0, |choose| choose(&summary::label(&nests[0]), &candidates));
        if chosen >= candidates.len() {
            return Err(Error::Invalid(format!(
                "{} has no schedule {chosen}",
                summary::label(&nests[0])
            )));
        }
        candidates[..=chosen].rotate_right(1);
        let (mut id, mut is_tuned) = (None, false);
        if let Some(tune) = tune
            && candidates[0].schedule.is_product()
            && flops >= TUNABLE_FLOPS
            && !context.generic
        {
            let tunable = Tunable {
                nest: nests[0].clone(),
                context: context.clone(),
                first: candidates[0].schedule.clone(),
                buffer_bytes: actual.iter().map(|&id| self.buffers.bytes(id)).collect(),
            };
            id = Some(tunable.id());
            let position = tune(tunable.clone()).checked_sub(1);
            let winner = position.and_then(|at| tunable.alternatives(machine).into_iter().nth(at));
            if let Some(winner) = winner {
                candidates.retain(|it| it.schedule != winner.schedule);
                candidates.insert(0, winner);
                is_tuned = true;
            }
        }
        candidates.truncate(1 + RUNNERS_UP);
        let jobs = self.options.timed("emit", || {
            schedule::emit(nests, machine, &candidates[0].schedule, &mut context)
        });
        let invariant = context.invariant_jobs(&jobs);
        let computes = parts::which_compute(&jobs);
        let launches =
            jobs.into_iter().map(|job| self.numbered(job)).collect::<Result<Vec<_>>>()?;
        let emitted = Rc::new(Emitted {
            launches: launches.into_iter().zip(invariant).collect(),
            temporaries: context.temporaries().to_vec(),
            computes,
            candidates,
            tunable: id,
            is_tuned,
        });
        self.kernels.emitted.insert(key, emitted.clone());
        Ok(emitted)
    }
}
