//! The rules that give rows their teams.

use millstream_kernel::index::{Var, Vars};

use super::Rows;
use crate::nest::{Combiner, Expr, ExprId, Nest, Stage, points};
use crate::schedule::div_ceil;
use crate::schedule::gpu::part::{power_above, power_below};
use crate::schedule::gpu::reuse::{jam, jam_inner};
use crate::schedule::gpu::survey::Survey;
use crate::schedule::gpu::team::{Teams, accumulator_words};
use crate::target::Gpu;

/// How many values of a row a thread keeps in registers from one stage to the next.
pub const RESIDENT_VALUES: i64 = 32;

const MOST_ACCUMULATORS: i64 = 40;
/// Accumulators, and what is loaded once for a whole row.
const MOST_HELD_VALUES: i64 = 80;
const MOST_INSTRUCTIONS: i64 = 1600;

/// A step longer than this needs the registers of two ordinary threads.
const HEAVY_INSTRUCTIONS: i64 = 160;

/// A second launch takes about as long as a thread's chain of this many instructions, in which
/// a step that waits for memory counts as at least so many.
const LAUNCH_INSTRUCTIONS: i64 = 800;
const STEP_INSTRUCTIONS: i64 = 40;

/// The least that neighbouring threads should read together.
const SEGMENT_BYTES: i64 = 64;

/// How many times a nest goes along its rows.
pub fn passes(nest: &Nest) -> usize {
    nest.stages().iter().filter(|stage| !stage.inner.is_empty()).count()
}

/// The lanes along a stage's last inner variable, for teams of adjacent threads.
pub fn inner_lanes(nest: &Nest, stage: &Stage, team: i64) -> i64 {
    let Some(&fast) = stage.inner.last() else { return 1 };
    let survey = Survey::new(nest, stage);
    let is_general = |&id| matches!(nest.exprs.reduction(id).combiner, Combiner::General(_));
    let may_overhang = stage.inner.len() == 1 && !stage.reductions.iter().any(is_general);
    let lanes = if may_overhang { survey.lanes(fast) } else { survey.dividing_lanes(fast) };
    lanes.min(power_above(div_ceil(points(&stage.inner), team)))
}

fn longest_stage(nest: &Nest) -> Stage {
    let stages = nest.stages().into_iter().rev();
    stages.max_by_key(|stage| points(&stage.inner)).expect("a nest stores something")
}

impl Rows {
    /// The layout, and how many groups should share each row.
    pub(super) fn choose(nest: &Nest, gpu: &Gpu) -> (Self, i64) {
        let mut nest = nest.clone();
        let stages = nest.stages();
        let surveys: Vec<Survey> = stages.iter().map(|stage| Survey::new(&nest, stage)).collect();
        let coalesced = |var: Var| {
            surveys.iter().map(|survey| survey.coalesced_bytes(var)).fold(0, i64::saturating_add)
        };
        let longest = longest_stage(&nest);
        let along_rows = longest.inner.last().map_or(0, |&var| coalesced(var));
        let across = nest.outer.iter().copied().max_by_key(|&var| coalesced(var));
        let across = across.filter(|&var| coalesced(var) > along_rows);
        let mut lanes = across.map_or(1, |var| Survey::new(&nest, &longest).dividing_lanes(var));

        let work = nest.rows().saturating_mul(points(&longest.inner));
        lanes = lanes.min(power_below(work / (4 * gpu.busy_threads())));
        if let Some(var) = across {
            nest.outer.retain(|&own| own != var);
            nest.outer.push(var);
        }
        // A long row that stays in registers between passes leaves no room for another.
        if work >= 16 * gpu.busy_threads() && (across.is_some() || passes(&nest) == 1) {
            (nest, lanes) = share_loads(nest, across, lanes, gpu);
        }
        while lanes > 1 && accumulator_words(&nest).sum::<i64>() * lanes > MOST_ACCUMULATORS {
            lanes /= 2;
        }

        let longest = longest_stage(&nest);
        let (mut teams, steps) = match across {
            Some(_) => across_rows(&nest, &longest, lanes, gpu),
            None => along_a_row(&nest, &longest, gpu),
        };
        let subgroup = gpu.subgroup_size();
        if teams.scratch_words(&nest, lanes, subgroup) * 4 > gpu.shared_bytes as i64 {
            teams = Teams { size: 1, width: gpu.group_threads(), ..teams };
        }
        let along = across.or(longest.inner.last().copied());
        let width = if teams.adjacent { inner_lanes(&nest, &longest, teams.size) } else { lanes };
        let instructions = Survey::new(&nest, &longest).instructions(along, width);
        let accumulators = accumulator_words(&nest).sum::<i64>() * width;
        let resident = if instructions > HEAVY_INSTRUCTIONS || accumulators >= 16 { 2 } else { 4 };
        let rows = Self { nest, teams, lanes, share: None, subgroup, resident };
        let shares = rows.shares(div_ceil(steps, teams.size), instructions, gpu);
        (rows, shares)
    }

    /// As many groups as run at once, so that none is left to run alone at the end.
    fn shares(&self, steps: i64, instructions: i64, gpu: &Gpu) -> i64 {
        let at_once = self.resident * gpu.multiprocessors as i64 * gpu.group_threads();
        let (threads, step) =
            (self.groups() * self.teams.threads(), instructions.max(STEP_INSTRUCTIONS));
        // Sharing makes each pass a launch of its own, which reads the row again.
        let is_enough = self.passes() > 1 && threads >= gpu.busy_threads() / 8;
        if is_enough || steps.saturating_mul(step) <= LAUNCH_INSTRUCTIONS {
            return 1;
        }
        (at_once / threads)
            .min(steps.saturating_mul(step) / (4 * STEP_INSTRUCTIONS))
            .clamp(1, steps)
    }
}

/// Gives each thread several rows, for as long as that saves work.
fn share_loads(mut nest: Nest, across: Option<Var>, mut lanes: i64, gpu: &Gpu) -> (Nest, i64) {
    // Accumulators for more rows are worth narrower vectors.
    // What a thread loads once, such as a window's weights, stays in registers too.
    let stage = longest_stage(&nest);
    let is_held = |&id: &ExprId| {
        matches!(nest.exprs[id], Expr::Load(_))
            && !nest.exprs.vars(id).meets(Vars::of(&stage.inner))
    };
    let held = nest.stage_exprs(&stage).into_iter().filter(is_held).count() as i64
        + accumulator_words(&nest).sum::<i64>();
    let narrow = lanes.min(if 4 * held > MOST_HELD_VALUES { 2 } else { 4 });
    if across.is_some() && held * lanes > MOST_HELD_VALUES {
        lanes = narrow;
    }
    let cost = |nest: &Nest| {
        let stage = longest_stage(nest);
        let instructions = Survey::new(nest, &stage).instructions(across, narrow);
        let work = nest.rows().saturating_mul(points(&stage.inner)) / narrow;
        let fits = accumulator_words(nest).sum::<i64>() * narrow <= MOST_ACCUMULATORS
            && instructions <= MOST_INSTRUCTIONS
            && work >= 2 * gpu.busy_threads();
        fits.then_some(instructions)
    };
    for _ in 0..3 {
        let slower = &nest.outer[..nest.outer.len() - usize::from(across.is_some())];
        let Some(jammed) = jam(&nest, slower, false, cost) else { break };
        (nest, lanes) = (jammed.nest, narrow);
    }
    if across.is_some()
        && let Some(jammed) = jam_inner(&nest, cost)
    {
        (nest, lanes) = (jammed, narrow);
    }
    (nest, lanes)
}

/// Teams of adjacent threads, and the vectors in a row.
fn along_a_row(nest: &Nest, stage: &Stage, gpu: &Gpu) -> (Teams, i64) {
    let lanes = inner_lanes(nest, stage, 1);
    let vectors = div_ceil(points(&stage.inner), lanes);
    let (threads, subgroup) = (gpu.group_threads(), gpu.subgroup_size());
    let steps = (RESIDENT_VALUES / lanes).min(8);
    let passes = passes(nest);

    let mut size = if reads_its_own(nest, stage) {
        let segment = power_below(vectors).min(if lanes > 1 { 4 } else { 16 });
        // Within a subgroup, more members cost little and each needs fewer registers.
        let coalescing = segment.max(power_below(vectors / 3).min(subgroup));
        power_above(div_ceil(vectors, steps)).max(if vectors > 4 { coalescing } else { 1 })
    } else {
        1
    };
    if passes == 1 && nest.rows() * subgroup >= gpu.busy_threads() && subgroup > 1 {
        size = size.min(subgroup);
    }
    while nest.rows() * size < gpu.busy_threads() && size < vectors && size < threads {
        size *= 2;
    }
    let most =
        if passes > 1 { power_below(gpu.max_threads as i64).min(2 * threads) } else { threads };
    let size = size.min(most);
    (Teams { size, width: (threads / size).max(1), adjacent: true }, vectors)
}

/// Whether each row walks through memory of its own. If all read the same, one load serves a
/// subgroup of rows.
fn reads_its_own(nest: &Nest, stage: &Stage) -> bool {
    let outer = Vars::of(&nest.outer);
    let accesses = Survey::new(nest, stage).accesses;
    outer.is_empty() || accesses.iter().any(|access| access.index.vars().meets(outer))
}

/// Teams whose neighbouring threads have neighbouring rows, and the points in a row.
fn across_rows(nest: &Nest, stage: &Stage, lanes: i64, gpu: &Gpu) -> (Teams, i64) {
    let (items, length, threads) = (nest.rows() / lanes, points(&stage.inner), gpu.group_threads());
    let bytes = Survey::new(nest, stage).major().map(|access| access.bytes).min().unwrap_or(4);
    let is_small = items * length < 2 * gpu.busy_threads();
    let segment = if is_small { SEGMENT_BYTES / 4 } else { SEGMENT_BYTES };
    let narrowest = (segment / (lanes * bytes)).clamp(1, threads).min(power_above(items));

    let mut size = 1;
    while size * narrowest < threads && items * size < gpu.busy_threads() && size * 4 <= length {
        size *= 2;
    }
    // Where groups will share rows anyway, longer segments are better, as long as none is wasted.
    if div_ceil(length, size) > LAUNCH_INSTRUCTIONS / STEP_INSTRUCTIONS {
        while size > 1 && threads / size < 16 && items % (2 * threads / size) == 0 {
            size /= 2;
        }
    }
    (Teams { size, width: threads / size, adjacent: false }, length)
}
