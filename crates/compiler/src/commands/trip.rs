//! What one trip of a loop does, for the launches that make many.

use itertools::Itertools;
use millstream_kernel::index::Var;
use rustc_hash::{FxHashMap, FxHashSet};

use super::arrange::{Arranged, Task};
use super::launches::{MAX_POINTS, all_points};
use super::{Commands, Compiler, parts, summary};
use crate::nest::{BufferId, Nest};
use crate::plan::{Command, Launch, Summary};
use crate::step::Step;

/// What reports and watchdogs need to know of a trip.
pub struct Trip {
    pub summary: Summary,
    /// The buffers that it reads before it writes them.
    pub filled: FxHashSet<BufferId>,
}

/// A loop's body that has nothing but nests, over their buffers' homes and in the order in which they run.
pub struct Body {
    pub nests: Vec<Nest>,
    /// The commands that it would take, at the least.
    pub launches: usize,
    pub trip: Trip,
}

impl Trip {
    /// `uses` has each use of a buffer in order, with whether it needs the contents.
    fn new(mut parts: Vec<Summary>, uses: impl Iterator<Item = (BufferId, bool)>) -> Self {
        let largest = parts.iter().max_by_key(|part| part.flops).map_or("copy", |part| &part.label);
        let summary = Summary {
            label: format!("loop of {largest}"),
            nests: parts.iter().map(|part| &part.nests).filter(|text| !text.is_empty()).join("\n"),
            flops: parts.iter().map(|part| part.flops).fold(0, u64::saturating_add),
            origins: parts.drain(..).flat_map(|part| part.origins).collect(),
            ..Summary::default()
        };
        let first_uses = uses.unique_by(|&(id, _)| id);
        Self {
            summary,
            filled: first_uses.filter_map(|(id, is_read)| is_read.then_some(id)).collect(),
        }
    }
}

impl Compiler<'_> {
    /// The region, and then a copy to the first of each `moved` pair from the second. `None` if it has
    /// other work than nests.
    pub(super) fn trip_of_steps(
        &self,
        region: &Arranged,
        moved: &[(BufferId, BufferId)],
    ) -> Option<Body> {
        let restoring = moved.iter().map(|&(to, from)| Task::Copy { from, to }).collect_vec();
        let (home, mut dtypes) = (|id| region.homes.of(id), FxHashMap::default());
        for step in region.tasks.iter().flat_map(Task::steps) {
            let nest = step.generated().filter(|nest| all_points(nest) <= MAX_POINTS)?;
            dtypes.extend(nest.loads().map(|load| (home(load.buffer), load.dtype)));
            dtypes
                .extend(nest.stores.iter().map(|it| (home(it.buffer), nest.exprs.dtype(it.value))));
        }
        let (mut nests, mut summaries, mut uses) = (Vec::new(), Vec::new(), Vec::new());
        for task in region.tasks.iter().chain(&restoring) {
            if let Task::Copy { from, to } = *task {
                let dtype = *dtypes.get(&from).or(dtypes.get(&to))?;
                let element =
                    Var { id: 0, extent: (self.buffers.bytes(from) / dtype.bytes()) as i64 };
                nests.push(Nest::copy(
                    &[element],
                    dtype,
                    (from, element.into()),
                    (to, element.into()),
                ));
                uses.extend([(from, true), (to, false)]);
                continue;
            }
            let steps = task.steps();
            let own = steps
                .iter()
                .filter_map(Step::generated)
                .map(|it| it.with_buffers(home))
                .collect_vec();
            summaries.push(summary::of_work(&own, steps, self.options.observer.is_some()));
            uses.extend(
                parts::filled_before(steps, &region.homes).into_iter().map(|id| (id, true)),
            );
            uses.extend(steps.iter().flat_map(Step::writes).map(|id| (home(id), false)));
            nests.extend(own);
        }
        let (launches, trip) =
            (region.tasks.len() + moved.len(), Trip::new(summaries, uses.into_iter()));
        Some(Body { nests, launches, trip })
    }

    pub(super) fn trip_of_commands(&self, body: &Commands) -> Trip {
        let (commands, kernels) = (flattened(body), self.kernels.list());
        let uses = commands.iter().flat_map(|command| {
            command.buffers().into_iter().enumerate().map(move |(position, &id)| match command {
                Command::Launch(Launch { kernel, summary, .. }) => {
                    let is_written = kernels[*kernel].buffers[position].written;
                    (id, !is_written || summary.notes.updated.contains(&position))
                }
                _ => (id, position == 0),
            })
        });
        Trip::new(launches(body).map(|launch| Summary::clone(&launch.summary)).collect(), uses)
    }
}

/// Each command, before those inside it.
fn flattened(commands: &[Command<BufferId>]) -> Vec<&Command<BufferId>> {
    let each = commands
        .iter()
        .map(|it| [it].into_iter().chain(it.blocks().into_iter().flat_map(flattened)));
    each.flatten().collect()
}

pub fn launches(commands: &Commands) -> impl Iterator<Item = &Launch<BufferId>> {
    flattened(commands).into_iter().filter_map(|command| match command {
        Command::Launch(launch) => Some(launch),
        _ => None,
    })
}
