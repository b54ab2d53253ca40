//! The scheduler for CPUs of every vector width.

mod contraction;
mod loops;

use std::fmt::{self, Display, Formatter};

use millstream_kernel::{Builder, Reg, Scalar};

use self::contraction::Words;
use super::{Candidate, Context, Job};
use crate::nest::Nest;
use crate::target::Cpu;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Schedule {
    /// Narrow integers are packed into words, and the product of those is scheduled anew.
    Words,
    Product(contraction::Schedule),
    /// Loops in the order of memory, which suit any nest.
    Loops,
}

impl Display for Schedule {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Words => f.write_str("product of packed integers"),
            Self::Product(schedule) => schedule.fmt(f),
            Self::Loops => f.write_str("vector loops"),
        }
    }
}

pub fn candidates(
    nest: &Nest,
    cpu: &Cpu,
    context: &Context,
    most: usize,
) -> Vec<Candidate<Schedule>> {
    let products = contraction::candidates(nest, cpu, context, most).into_iter();
    let words = Words::of(nest, cpu).filter(|_| !context.generic);
    let first = words.map(|_| Candidate::by_rule(Schedule::Words)).into_iter();
    let all = first.chain(products.map(|it| it.map(Schedule::Product)));
    all.chain([Candidate::by_rule(Schedule::Loops)]).take(most).collect()
}

/// Up to `most` other schedules that give the same bits as `first`.
pub fn alternatives(
    nest: &Nest,
    cpu: &Cpu,
    context: &Context,
    first: &Schedule,
    most: usize,
) -> Vec<Candidate<Schedule>> {
    let Schedule::Product(first) = first else { return Vec::new() };
    let all = contraction::alternatives(nest, cpu, context, first, most);
    all.into_iter().map(|it| it.map(Schedule::Product)).collect()
}

pub fn emit(nest: &Nest, cpu: &Cpu, schedule: &Schedule, context: &mut Context) -> Vec<Job> {
    let jobs = match schedule {
        Schedule::Words => Words::of(nest, cpu).map(|words| words.emit(cpu, context)),
        Schedule::Product(schedule) => contraction::emit(nest, cpu, schedule, context),
        Schedule::Loops => None,
    };
    jobs.unwrap_or_else(|| loops::schedule(nest, cpu, context))
}

/// Emits the first candidate.
pub(super) fn schedule(nest: &Nest, cpu: &Cpu, context: &mut Context) -> Vec<Job> {
    emit(nest, cpu, &candidates(nest, cpu, context, 1)[0].schedule, context)
}

/// An estimate of a nest's time on one core.
pub(super) fn cycles(nest: &Nest, cpu: &Cpu, context: &Context) -> f64 {
    contraction::cycles(nest, cpu, context).unwrap_or_else(|| loops::cycles(nest, cpu))
}

/// A mask of the first `left` lanes, or of all if there are fewer.
fn lanes_below(b: &mut Builder, left: Reg, lanes: u16) -> Reg {
    let left = b.min_int(left, lanes.into());
    let (left, lane) = (b.convert(left, Scalar::I32), b.lane_index(Scalar::I32.lanes(lanes)));
    b.lt(lane, left)
}
