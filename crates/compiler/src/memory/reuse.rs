//! Orders a region's steps, and lets each write over what it was the last to read.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::dag::{Dag, users};
use crate::nest::{BufferId, by_stride, points};
use crate::step::{Buffers, Step, Update};

/// The parameters that a region may overwrite, each with the output that should end up there.
type Wanted<'a> = &'a [(BufferId, Option<BufferId>)];

/// Keeps to the graph's order, but runs the readers of a buffer before the step that would like to
/// write over it.
pub fn order(steps: Vec<Step>, wanted: Wanted) -> Vec<Step> {
    if steps.len() < 2 {
        return steps;
    }
    let (mut dag, readers, writers) =
        (Dag::of(&steps), users(&steps, Step::reads), users(&steps, Step::writes));
    let updates = steps.iter().flat_map(|step| step.updates.iter().copied());
    let handovers = wanted.iter().filter_map(|&(old, new)| Some(Update { old, new: new? }));
    for Update { old, new } in updates.chain(handovers) {
        let (Some(readers), Some(writers)) = (readers.get(&old), writers.get(&new)) else {
            continue;
        };
        readers
            .iter()
            .cartesian_product(writers)
            .for_each(|(&reader, &writer)| dag.try_to_order(reader, writer));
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
                copies.push(Update { old, new });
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

    /// Whether the step is the last to read what is in `home`, and can write `new` over it.
    fn is_free(&self, home: BufferId, step: &Step, time: usize, new: BufferId) -> bool {
        self.occupants.get(&home).is_some_and(|occupant| {
            self.last_reads.get(occupant) == Some(&time)
                && !self.shared.contains(occupant)
                && step.reads().contains(occupant)
                && step.can_overwrite(*occupant, new)
        })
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
