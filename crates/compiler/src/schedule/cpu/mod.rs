//! The scheduler for CPUs of every vector width.

mod contraction;
mod loops;
mod sharded;

pub use self::sharded::ShardedLoop;
use millstream_kernel::{Builder, Reg, Scalar};

use super::{Context, Job};
use crate::nest::Nest;
use crate::target::Cpu;

pub fn schedule(nest: &Nest, cpu: &Cpu, context: &mut Context) -> Vec<Job> {
    contraction::schedule(nest, cpu, context).unwrap_or_else(|| loops::schedule(nest, cpu, context))
}

/// An estimate of a nest's time on one core.
fn cycles(nest: &Nest, cpu: &Cpu, context: &Context) -> f64 {
    contraction::cycles(nest, cpu, context).unwrap_or_else(|| loops::cycles(nest, cpu))
}

/// A mask of the first `left` lanes, or of all if there are fewer.
fn lanes_below(b: &mut Builder, left: Reg, lanes: u16) -> Reg {
    let left = b.min_int(left, lanes.into());
    let (left, lane) = (b.convert(left, Scalar::I32), b.lane_index(Scalar::I32.lanes(lanes)));
    b.lt(lane, left)
}
