//! Matrix products and convolutions on tensor cores.
//!
//! Both are one kernel. An operand is any load over the nest's variables, so a convolution is a
//! product whose rows and summed axis each span several variables, with a guard for its padding.

mod attention;
mod axis;
mod cooperative;
mod cores;
mod epilogue;
mod problem;
mod product;
mod recurrence;
mod rounded;
mod tile;
mod tiling;

use std::fmt::{self, Display, Formatter};

use millstream_kernel::index::{Var, Vars};

pub use self::recurrence::Recurrence;

use self::epilogue::Epilogue;
use self::problem::Problem;
use self::tiling::Tiling;
use crate::nest::{Blocks, Nest, by_stride};
use crate::schedule::split_k::SplitK;
use crate::schedule::{Candidate, Context, Job};
use crate::target::Gpu;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Schedule {
    Attention(attention::Tiling),
    Product(Tiling),
    Cooperative(cooperative::Tiling),
}

impl Display for Schedule {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Attention(tiling) => tiling.fmt(f),
            Self::Product(tiling) => tiling.fmt(f),
            Self::Cooperative(tiling) => tiling.fmt(f),
        }
    }
}

/// None, if the nest is not for this GPU's tensor cores.
pub fn candidates(nest: &Nest, gpu: &Gpu, most: usize) -> Vec<Candidate<Schedule>> {
    if gpu.matrices.is_some() {
        let all = cooperative::candidates(nest, gpu, most).into_iter().flatten();
        return all.map(|it| it.map(Schedule::Cooperative)).collect();
    }
    if let all @ [_, ..] = &attention::tilings(nest, gpu)[..] {
        return all
            .iter()
            .take(most)
            .map(|&it| Candidate::by_rule(Schedule::Attention(it)))
            .collect();
    }
    let is_product = nest.has_epilogue_reduction() || nest.contraction().is_some();
    let problem = Problem::of(nest).filter(|_| is_product);
    let Some(problem) = problem else { return Vec::new() };
    let block = block_var(nest);
    let is_allowed = |tiling: &Tiling| {
        block.is_none_or(|block| {
            tiling.splits == 1 && tiling.tiles(&problem)[0] as i64 == block.extent
        })
    };
    let all = Tiling::candidates(&problem, &Epilogue::new(nest, &problem), gpu, is_allowed, most);
    all.into_iter().map(|it| it.map(Schedule::Product)).collect()
}

/// The variable under which an epilogue reduction stores each block of rows.
fn block_var(nest: &Nest) -> Option<Var> {
    let outer = Vars::of(&nest.outer);
    nest.stores.iter().flat_map(|it| by_stride(&it.index)).find(|&it| !outer.contains(it))
}

/// `None` if the nest has no variable to spare for the parts of a sum.
pub fn emit(
    nest: &Nest,
    gpu: &Gpu,
    schedule: &Schedule,
    context: &mut Context,
) -> Option<Vec<Job>> {
    match schedule {
        Schedule::Attention(tiling) => Some(vec![attention::job(nest, *tiling, gpu)]),
        Schedule::Cooperative(tiling) => {
            let problem = Problem::of(nest)?;
            let job = |nest: &Nest, part| cooperative::job(nest, &problem, *tiling, gpu, part);
            in_parts(nest, tiling.splits, (gpu, context), job)
        }
        Schedule::Product(tiling) => {
            let (mut problem, mut nest, mut jobs) = (Problem::of(nest)?, nest.clone(), Vec::new());
            if tiling.shape.rounds_ahead(&problem) {
                let copy = rounded::copy_right(&mut nest, &mut problem, context);
                jobs = super::schedule(copy, gpu, context);
            }
            let job = |nest: &Nest, part: Option<Var>| {
                product::job(nest, &problem, tiling, part.or_else(|| block_var(nest)))
            };
            jobs.extend(in_parts(&nest, tiling.splits, (gpu, context), job)?);
            Some(jobs)
        }
    }
}

/// The product's job, and with several parts the launches that add those up.
fn in_parts(
    nest: &Nest,
    parts: usize,
    (gpu, context): (&Gpu, &mut Context),
    job: impl FnOnce(&Nest, Option<Var>) -> Job,
) -> Option<Vec<Job>> {
    if parts == 1 {
        return Some(vec![job(nest, None)]);
    }
    let SplitK { partial, part, mut total } =
        SplitK::new(nest, parts as i64, &nest.outer, context)?;
    total.normalize();
    Some(
        [job(&partial, Some(part))]
            .into_iter()
            .chain(super::schedule(total, gpu, context))
            .collect(),
    )
}

pub fn takes_attention(nest: &Nest, gpu: &Gpu) -> bool {
    !attention::tilings(nest, gpu).is_empty()
}

/// `None` unless the nest is a product that would gain from reducing its columns in its epilogue.
pub fn reduction_blocks(nest: &Nest, gpu: &Gpu) -> Option<Blocks> {
    /// Reading less than this again takes no longer than reading the partial sums would.
    const LEAST_ELEMENTS: i64 = 1 << 16;
    /// Shorter blocks would leave too much to be added up.
    const LEAST_ROWS: usize = 128;
    let problem =
        nest.contraction().and(Problem::of(nest)).filter(|_| nest.rows() >= LEAST_ELEMENTS)?;
    let epilogue = Epilogue::new(nest, &problem);
    let best = |is_allowed: &dyn Fn(&Tiling) -> bool| {
        Some(Tiling::candidates(&problem, &epilogue, gpu, is_allowed, 1).pop()?.schedule)
    };
    let is_split = best(&|_| true)?.splits > 1;
    let is_tall = |tiling: &Tiling| tiling.splits == 1 && tiling.shape.rows >= LEAST_ROWS;
    let tiling = best(&is_tall).filter(|_| !is_split)?;
    let count = tiling.tiles(&problem)[0] as i64;
    let block = Vars::of(&nest.vars()).fresh(count).filter(|_| count > 1 && nest.fits_32_bits())?;
    Some(Blocks { rows: problem.m.0, block, size: tiling.shape.rows as i64 })
}
