//! Orders a region's steps, and lets each write over what it was the last to read.
//!
//! A buffer's home is the memory that it lives in. A home passes to a new buffer only when its occupant
//! has no reader left, or when the last one can overwrite it element by element. An update that cannot
//! take its source's home starts with a copy. Only buffers of equal size share here: `arena` does the rest.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::dag::{Dag, users};
use crate::nest::{BufferId, by_stride, points};
use crate::step::{Buffers, Step, Update, Work};

/// Holding this much memory for longer does no harm.
const SMALL_BYTES: usize = 1 << 20;

/// The parameters that a region may overwrite, each with the output that should end up there.
type Wanted<'a> = &'a [(BufferId, Option<BufferId>)];

/// Keeps to the graph's order, but runs the readers of a buffer before the step that would like to
/// write over it.
pub fn order(steps: Vec<Step>, wanted: Wanted, buffers: &Buffers) -> Vec<Step> {
    if steps.len() < 2 {
        return steps;
    }
    let (mut dag, readers, writers) =
        (Dag::of(&steps), users(&steps, Step::reads), users(&steps, Step::writes));
    // Running a reader early is no gain if it needs a copy too, or holds more than a copy would,
    // as a checkpoint's recomputed history does.
    let gains = |reader: &Step, old: BufferId| {
        let is_fresh = |new: &BufferId| reader.updates.iter().all(|update| update.new != *new);
        let fresh = reader.writes().into_iter().filter(is_fresh).map(|new| buffers.bytes(new));
        reader.updates.iter().all(|update| update.old != old)
            && fresh.fold(0, usize::saturating_add) <= buffers.bytes(old).max(SMALL_BYTES)
    };
    let updates = steps.iter().flat_map(|step| step.updates.iter().map(|&update| (update, false)));
    let handovers = wanted.iter().filter_map(|&(old, new)| Some((Update { old, new: new? }, true)));
    for (Update { old, new }, is_handover) in updates.chain(handovers) {
        let (Some(readers), Some(writers)) = (readers.get(&old), writers.get(&new)) else {
            continue;
        };
        for (&reader, &writer) in readers.iter().cartesian_product(writers) {
            let is_earlier = steps[reader].position < steps[writer].position;
            if is_handover || is_earlier || gains(&steps[reader], old) {
                dag.try_to_order(reader, writer);
            }
        }
    }
    let by_position = (0..steps.len()).sorted_by_key(|&id| steps[id].position).collect_vec();
    let mut steps = steps.into_iter().map(Some).collect_vec();
    dag.sorted(&by_position).into_iter().filter_map(|id| steps[id].take()).collect()
}

/// Where each buffer of a region lives: in its own memory, or in that of an earlier buffer.
pub struct Homes {
    homes: FxHashMap<BufferId, BufferId>,
    /// For each home that may be written, the buffer that is in it now.
    occupants: FxHashMap<BufferId, BufferId>,
    last_reads: FxHashMap<BufferId, usize>,
    /// For an output, the parameter whose memory it should take.
    destinations: FxHashMap<BufferId, BufferId>,
    /// Buffers from here on belong to the region, and those before are its parameters.
    first_own: BufferId,
    /// What more than one step of the current batch reads.
    shared: Vec<BufferId>,
}

impl Homes {
    pub fn new(
        batches: &[Vec<Step>],
        outputs: &[BufferId],
        wanted: Wanted,
        first_own: BufferId,
    ) -> Self {
        let reads = batches.iter().enumerate().flat_map(|(time, batch)| {
            batch.iter().flat_map(Step::reads).map(move |read| (read, time))
        });
        Self {
            homes: FxHashMap::default(),
            occupants: wanted.iter().map(|&(parameter, _)| (parameter, parameter)).collect(),
            last_reads: reads.chain(outputs.iter().map(|&output| (output, usize::MAX))).collect(),
            destinations: wanted
                .iter()
                .filter_map(|&(parameter, output)| Some((output?, parameter)))
                .collect(),
            first_own,
            shared: Vec::new(),
        }
    }

    /// Sends what an output is written over to that output's destination too, and so on back, so
    /// that a value can stay in a parameter's memory all the way.
    pub fn extend_destinations(&mut self, batches: &[Vec<Step>], buffers: &Buffers) {
        for (time, batch) in batches.iter().enumerate().rev() {
            self.shared = batch.iter().flat_map(Step::reads).duplicates().collect();
            for (step, new) in
                batch.iter().flat_map(|it| it.writes().into_iter().map(move |new| (it, new)))
            {
                let Some(&destination) = self.destinations.get(&new) else { continue };
                let olds = match step.updates.iter().find(|update| update.new == new) {
                    Some(update) => vec![update.old],
                    None if writes_all_of(step, new, buffers) => step.inputs(),
                    None => continue,
                };
                let suits = |&old: &BufferId| {
                    old >= self.first_own
                        && buffers.bytes(old) == buffers.bytes(new)
                        && self.can_take_over(old, step, time, new)
                };
                if let Some(old) = olds.into_iter().filter(suits).max() {
                    self.destinations.entry(old).or_insert(destination);
                }
            }
        }
    }

    pub fn of(&self, buffer: BufferId) -> BufferId {
        self.homes.get(&buffer).copied().unwrap_or(buffer)
    }

    /// Finds homes for what the steps at `time` write, and returns the updates that need a copy.
    pub fn settle(&mut self, batch: &[Step], time: usize, buffers: &Buffers) -> Vec<Update> {
        // The steps of a batch run side by side, so none may write over what another reads.
        self.shared = batch.iter().flat_map(Step::reads).duplicates().collect();
        batch.iter().flat_map(|step| self.settle_step(step, time, buffers)).collect()
    }

    fn settle_step(&mut self, step: &Step, time: usize, buffers: &Buffers) -> Vec<Update> {
        let mut copies = Vec::new();
        for &Update { old, new } in &step.updates {
            let is_once = step.updates.iter().filter(|other| other.old == old).count() == 1;
            let home = self.of(old);
            if is_once && self.is_free(home, step, time, new) {
                self.move_in(new, home);
            } else {
                let destination = self.destinations.get(&new).copied();
                self.move_in(
                    new,
                    destination.filter(|&home| self.is_free_before(home, time)).unwrap_or(new),
                );
                copies.extend(
                    (!matches!(step.work, Work::Case { .. })).then_some(Update { old, new }),
                );
            }
        }
        let inputs = step.inputs();
        for new in step.writes() {
            if self.homes.contains_key(&new) {
                continue;
            }
            // A parameter's memory is kept for the output that is meant for it.
            let dying =
                inputs.iter().map(|&input| self.of(input)).filter(|&home| home >= self.first_own);
            let mut candidates = self.destinations.get(&new).copied().into_iter().chain(dying);
            let fits = |&home: &BufferId| {
                let in_place =
                    || writes_all_of(step, new, buffers) && self.is_free(home, step, time, new);
                buffers.bytes(home) == buffers.bytes(new)
                    && (self.is_free_before(home, time) || in_place())
            };
            let home = candidates.find(fits).unwrap_or(new);
            self.move_in(new, home);
        }
        copies
    }

    fn is_free_before(&self, home: BufferId, time: usize) -> bool {
        self.occupants
            .get(&home)
            .is_some_and(|occupant| self.last_reads.get(occupant).is_none_or(|&last| last < time))
    }

    fn is_free(&self, home: BufferId, step: &Step, time: usize, new: BufferId) -> bool {
        self.occupants.get(&home).is_some_and(|&old| self.can_take_over(old, step, time, new))
    }

    /// Whether the step is the last to read `old`, and can write `new` over it.
    fn can_take_over(&self, old: BufferId, step: &Step, time: usize, new: BufferId) -> bool {
        self.last_reads.get(&old) == Some(&time)
            && !self.shared.contains(&old)
            && step.reads().contains(&old)
            && step.can_overwrite(old, new)
    }

    fn move_in(&mut self, buffer: BufferId, home: BufferId) {
        self.homes.insert(buffer, home);
        self.occupants.insert(home, buffer);
        // One that nobody reads is still written, so it holds its home from then on.
        self.last_reads.entry(buffer).or_insert(usize::MAX);
    }
}

/// Whether this one nest stores every element of the buffer.
fn writes_all_of(step: &Step, buffer: BufferId, buffers: &Buffers) -> bool {
    step.nest().is_some_and(|nest| {
        let stores = nest.stores.iter().filter(|store| store.buffer == buffer);
        let bytes = stores.map(|store| {
            points(&by_stride(&store.index)) as usize * nest.exprs.dtype(store.value).bytes()
        });
        bytes.sum::<usize>() == buffers.bytes(buffer)
    })
}
