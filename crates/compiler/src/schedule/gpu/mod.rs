//! The scheduler for all GPUs. Estimates rank the tilings of a product on tensor cores, and rules
//! give every other nest its one schedule.
//!
//! A result depends only on the program, its inputs and the `Gpu` table: never on which thread is first.

mod attention;
mod fourier;
pub(super) mod matmul;
mod matrices;
mod part;
mod pointwise;
mod reuse;
mod routines;
mod rows;
mod scan;
mod scatter;
mod sort;
mod stages;
mod survey;
mod team;
pub(super) mod tile;
mod transpose;

use std::fmt::{self, Display, Formatter};

use millstream_kernel::Builder;

pub use self::matmul::reduction_blocks;

use self::part::{Launch, assemble, power_below};
pub use self::routines::Routine;
use self::transpose::Transpose;
use super::{Candidate, Context, Job};
use crate::nest::{Nest, points};
use crate::target::Gpu;

/// Whether a nest is small enough to share its launch with others.
pub fn is_batchable(nest: &Nest, gpu: &Gpu) -> bool {
    let longest = nest.stages().iter().map(|stage| points(&stage.inner)).max().unwrap_or(1);
    if nest.rows().saturating_mul(longest) > 8 * gpu.busy_threads() {
        return false;
    }
    if nest.is_pointwise() {
        return Transpose::choose(nest, gpu).is_none();
    }
    let is_rows = nest.scatter.is_none() && !nest.is_scan() && nest.contraction().is_none();
    is_rows && nest.reductions().next().is_some() && rows::is_simple(nest, gpu)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Schedule {
    Attention(attention::Tiling),
    Product(matmul::Tiling),
    Rule(Rule),
    /// So many small nests in one launch, each by its rule.
    Batch(usize),
}

/// The schedules whose sizes follow from the nest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Rule {
    Scatter,
    Scan,
    #[strum(serialize = "transpose through shared memory")]
    Transpose,
    Pointwise,
    #[strum(serialize = "a launch for each stage")]
    Stages,
    #[strum(serialize = "row reduction")]
    Rows,
}

impl Display for Schedule {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Attention(tiling) => tiling.fmt(f),
            Self::Product(tiling) => tiling.fmt(f),
            Self::Rule(rule) => rule.fmt(f),
            Self::Batch(count) => write!(f, "{count} nests in one launch"),
        }
    }
}

impl Rule {
    fn of(nest: &Nest, gpu: &Gpu) -> Self {
        if nest.scatter.is_some() {
            Self::Scatter
        } else if nest.is_scan() {
            Self::Scan
        } else if nest.is_pointwise() {
            Transpose::choose(nest, gpu).map_or(Self::Pointwise, |_| Self::Transpose)
        } else if nest.reductions().next().is_none() {
            Self::Stages
        } else {
            Self::Rows
        }
    }

    fn plan(self, nest: &Nest, gpu: &Gpu, context: &mut Context) -> Vec<Launch> {
        match self {
            Self::Scatter => scatter::plan(nest, gpu, context),
            Self::Scan => scan::plan(nest, gpu, context),
            Self::Transpose => {
                vec![vec![Box::new(Transpose::choose(nest, gpu).expect("the rule found one"))]]
            }
            Self::Pointwise => vec![pointwise::plan(nest, gpu)],
            Self::Stages => stages::separate(nest, context)
                .iter()
                .flat_map(|nest| plan(nest, gpu, context))
                .collect(),
            Self::Rows => rows::plan(nest, gpu, context),
        }
    }
}

pub fn takes_attention(nest: &Nest, gpu: &Gpu) -> bool {
    !attention::tilings(nest, gpu).is_empty()
}

/// Takes one nest, or several batchable ones that are independent of each other and together have no
/// more than `max_buffers` buffers.
pub fn candidates(nests: &[Nest], gpu: &Gpu, most: usize) -> Vec<Candidate<Schedule>> {
    let [nest] = nests else { return vec![Candidate::by_rule(Schedule::Batch(nests.len()))] };
    let attentions = attention::tilings(nest, gpu).into_iter().map(Schedule::Attention);
    let mut all: Vec<_> = attentions.map(Candidate::by_rule).collect();
    all.extend(matmul::candidates(nest, gpu, most).into_iter().map(|it| it.map(Schedule::Product)));
    // Only tensor cores run reductions inside reductions.
    if all.is_empty() || nest.contraction().is_some() {
        all.push(Candidate::by_rule(Schedule::Rule(Rule::of(nest, gpu))));
    }
    all.truncate(most);
    all
}

pub fn emit(nests: &[Nest], gpu: &Gpu, schedule: &Schedule, context: &mut Context) -> Vec<Job> {
    schedule.plan(nests, gpu, context).iter().map(|parts| assemble(parts, gpu)).collect()
}

impl Schedule {
    /// Whether the two are known to give every result of this nest the same bits.
    pub fn has_bits_of(&self, other: &Self, nest: &Nest) -> bool {
        matches!((self, other), (Self::Product(a), Self::Product(b)) if a.has_bits_of(b, nest))
    }

    fn plan(&self, nests: &[Nest], gpu: &Gpu, context: &mut Context) -> Vec<Launch> {
        match *self {
            Self::Attention(tiling) => vec![attention::plan(&nests[0], tiling, gpu)],
            Self::Product(tiling) => matmul::plan(&nests[0], tiling, gpu, context),
            Self::Rule(rule) => rule.plan(&nests[0], gpu, context),
            Self::Batch(_) => {
                let each = nests.iter().flat_map(|it| Rule::of(it, gpu).plan(it, gpu, context));
                vec![each.flatten().collect()]
            }
        }
    }
}

/// Emits the first candidate.
pub(super) fn schedule(nest: &Nest, gpu: &Gpu, context: &mut Context) -> Vec<Job> {
    plan(nest, gpu, context).iter().map(|parts| assemble(parts, gpu)).collect()
}

/// The parts of the first candidate.
fn plan(nest: &Nest, gpu: &Gpu, context: &mut Context) -> Vec<Launch> {
    let nests = std::slice::from_ref(nest);
    candidates(nests, gpu, 1)[0].schedule.plan(nests, gpu, context)
}

impl Gpu {
    pub(super) fn builder(&self, threads: i64) -> Builder {
        let mut b = Builder::new(threads as u32);
        if self.fast_functions {
            b.use_fast_functions();
        }
        b
    }

    /// The threads of an ordinary group: a power of two.
    pub(super) fn group_threads(&self) -> i64 {
        power_below(self.max_threads.min(256) as i64)
    }

    /// How many threads can exchange values without shared memory.
    fn subgroup_size(&self) -> i64 {
        self.subgroup
            .map(|size| size as i64)
            .filter(|&size| size <= self.group_threads())
            .unwrap_or(1)
    }

    /// About how many threads it takes to keep the device busy.
    fn busy_threads(&self) -> i64 {
        4 * self.group_threads() * self.multiprocessors as i64
    }
}
