//! Matrix products and convolutions on tensor cores.
//!
//! Both are one kernel. An operand is any load over the nest's variables, so a convolution is a
//! product whose rows and summed axis each span several variables, with a guard for its padding.

mod axis;
mod cores;
mod epilogue;
mod problem;
mod product;
mod split;
mod sweep;
mod tile;
mod tiling;

pub use self::sweep::takes_sweep;

use self::epilogue::Epilogue;
use self::problem::Problem;
use self::split::Split;
use self::tiling::Tiling;
use crate::nest::Nest;
use crate::schedule::{Context, Job};
use crate::target::Gpu;

/// `None` if the nest is not for this GPU's tensor cores.
pub fn schedule(nest: &Nest, gpu: &Gpu, context: &mut Context) -> Option<Vec<Job>> {
    if let Some(job) = sweep::job(nest, gpu) {
        return Some(vec![job]);
    }
    let problem = Problem::of(nest).filter(|_| knob("TENSOR", 1) == 1)?;
    let tiling = Tiling::choose(&problem, &Epilogue::new(nest, &problem), gpu)?;
    if knob("SHOW", 0) == 1 {
        let size = [&problem.batch, &problem.m, &problem.n, &problem.k].map(axis::Axis::extent);
        eprintln!(
            "TILING {size:?} {} {} {:?} splits {} stages {}",
            problem.left.transposed,
            problem.right.transposed,
            tiling.shape,
            tiling.splits,
            tiling.stages
        );
    }
    if tiling.splits == 1 {
        return Some(vec![product::job(nest, &problem, &tiling, None)]);
    }
    let Split { partial, part, total } = split::split(nest, &problem, tiling.splits, context)?;
    let mut jobs = vec![product::job(&partial, &problem, &tiling, Some(part))];
    jobs.extend(super::schedule(&[total], gpu, context));
    Some(jobs)
}

fn knob(name: &str, default: usize) -> usize {
    std::env::var(format!("KNOB_{name}")).map_or(default, |text| text.parse().unwrap())
}
