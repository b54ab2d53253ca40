//! A schedule as a value, and the three things that are done with one: listing, choosing and emitting.
//!
//! `candidates` recognises what kind of work some nests are and ranks the ways to run them, without
//! generating code. `emit` turns any one of those into kernels, without weighing anything again. So
//! a caller may print the runners-up, or take one of them, and gets kernels that mean the same.
//!
//! A schedule describes the main launch. The copies before it and the sums after it are nests of
//! their own, which take their first candidate.
//!
//! Candidates may sum in different orders. A nest's `alternatives` are the few that give its results
//! the same bits as the first does, so a tuner may change between them while a program runs.

use std::fmt::{self, Display, Formatter};
use std::hash::BuildHasher;

use itertools::Itertools;
use rustc_hash::FxBuildHasher;

use super::{Context, Job, cpu, gpu};
use crate::nest::Nest;
use crate::target::Machine;

/// Each costs a kernel's compile to time, and the estimates seldom rank the fastest lower than this.
const MOST_ALTERNATIVES: usize = 8;

/// One way to run a nest. Two candidates for one nest never print alike.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Schedule(Kind);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Cpu(cpu::Schedule),
    Gpu(gpu::Schedule),
}

impl Schedule {
    pub(crate) fn is_product(&self) -> bool {
        matches!(
            self.0,
            Kind::Cpu(cpu::Schedule::Product(_)) | Kind::Gpu(gpu::Schedule::Product(_))
        )
    }
}

#[derive(Clone, Debug)]
pub struct Candidate<S = Schedule> {
    pub schedule: S,
    /// On one core of a CPU, or on a whole GPU. A schedule that a rule gives has no estimate.
    pub cycles: Option<f64>,
}

impl<S> Candidate<S> {
    pub(super) fn by_rule(schedule: S) -> Self {
        Self { schedule, cycles: None }
    }

    pub(super) fn map<T>(self, wrap: impl FnOnce(S) -> T) -> Candidate<T> {
        Candidate { schedule: wrap(self.schedule), cycles: self.cycles }
    }
}

/// The `most` with the lowest estimates, in order. Of two equal ones, the earlier comes first.
pub(super) fn fastest<S>(all: impl Iterator<Item = (S, f64)>, most: usize) -> Vec<Candidate<S>> {
    let order =
        |a: &(usize, (S, f64)), b: &(usize, (S, f64))| a.1.1.total_cmp(&b.1.1).then(a.0.cmp(&b.0));
    let best = all.enumerate().k_smallest_by(most, order);
    best.map(|(_, (schedule, cycles))| Candidate { schedule, cycles: Some(cycles) }).collect()
}

/// From one to `most` ways to run the nests, the best first. A GPU may take several small nests at once.
pub fn candidates(
    nests: &[Nest],
    machine: &Machine,
    context: &Context,
    most: usize,
) -> Vec<Candidate> {
    let all: Vec<_> = match machine {
        Machine::Cpu(cpu) => {
            let own = cpu::candidates(&nests[0], cpu, context, most);
            own.into_iter().map(|it| it.map(Kind::Cpu)).collect()
        }
        Machine::Gpu(gpu) => {
            gpu::candidates(nests, gpu, most).into_iter().map(|it| it.map(Kind::Gpu)).collect()
        }
    };
    all.into_iter().map(|it| it.map(Schedule)).collect()
}

/// `schedule` must be one of the nests' candidates on this machine.
pub fn emit(
    nests: &[Nest],
    machine: &Machine,
    schedule: &Schedule,
    context: &mut Context,
) -> Vec<Job> {
    match (&schedule.0, machine) {
        (Kind::Cpu(schedule), Machine::Cpu(cpu)) => cpu::emit(&nests[0], cpu, schedule, context),
        (Kind::Gpu(schedule), Machine::Gpu(gpu)) => gpu::emit(nests, gpu, schedule, context),
        _ => unreachable!("the schedule is another machine's"),
    }
}

/// A product, with all that it takes to schedule it again.
#[derive(Clone, Debug)]
pub struct Tunable {
    pub(crate) nest: Nest,
    pub(crate) context: Context,
    pub(crate) first: Schedule,
    /// For each of the nest's buffers.
    pub(crate) buffer_bytes: Vec<usize>,
}

impl Tunable {
    /// The same for equal nests, in every process of one build.
    pub fn id(&self) -> u64 {
        FxBuildHasher.hash_one((&self.nest, &self.context, &self.first))
    }

    /// Other schedules that give the same bits as the first, the likeliest to be faster first.
    pub(crate) fn alternatives(&self, machine: &Machine) -> Vec<Candidate> {
        let Self { nest, context, first, .. } = self;
        match (&first.0, machine) {
            (Kind::Cpu(first), Machine::Cpu(cpu)) => {
                let all = cpu::alternatives(nest, cpu, context, first, MOST_ALTERNATIVES);
                all.into_iter().map(|it| it.map(Kind::Cpu).map(Schedule)).collect()
            }
            (Kind::Gpu(first), Machine::Gpu(gpu)) => {
                let all = gpu::candidates(std::slice::from_ref(nest), gpu, usize::MAX).into_iter();
                all.filter(|it| it.schedule != *first && it.schedule.has_bits_of(first, nest))
                    .take(MOST_ALTERNATIVES)
                    .map(|it| it.map(Kind::Gpu).map(Schedule))
                    .collect()
            }
            _ => unreachable!("the schedule is another machine's"),
        }
    }
}

impl Display for Schedule {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match &self.0 {
            Kind::Cpu(schedule) => schedule.fmt(f),
            Kind::Gpu(schedule) => schedule.fmt(f),
        }
    }
}

impl Display for Candidate {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.schedule.fmt(f)?;
        self.cycles.map_or(Ok(()), |cycles| write!(f, " (about {cycles:.2e} cycles)"))
    }
}

/// The end of a schedule's text, if its sums are cut into parts that a later launch adds up.
pub(super) fn split_k(parts: usize) -> String {
    Some(parts)
        .filter(|&parts| parts > 1)
        .map_or_else(String::new, |it| format!(", split-K by {it}"))
}
