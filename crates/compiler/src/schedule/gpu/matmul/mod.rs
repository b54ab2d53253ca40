//! Matrix products and convolutions, with any multiply instruction.
//!
//! Both are one kernel (`kernel.rs`). An operand is any expression over the nest's variables, so a
//! convolution is a product whose rows and summed axis each span several variables, with a guard for
//! its padding. Each instruction has a file that lists its tilings and implements `Multiply`.
//!
//! The order of a sum follows from the tiling alone. A product with a very short side is left to the
//! row reductions.

mod cooperative;
mod epilogue;
mod fma;
mod kernel;
mod mma;
mod problem;
mod rounded;
mod tiling;

use millstream_kernel::index::{Var, Vars};

pub use self::problem::{Problem, core_element};
pub use self::tiling::Tiling;

use self::kernel::Product;
use super::part::Launch;
use crate::nest::{Blocks, Nest, by_stride};
use crate::schedule::split_k::SplitK;
use crate::schedule::{Candidate, Context};
use crate::target::Gpu;

/// The best first. None, if the nest is not a product that tiles would help.
pub fn candidates(nest: &Nest, gpu: &Gpu, most: usize) -> Vec<Candidate<Tiling>> {
    let is_plain = nest.contraction().is_some();
    let problem = Problem::of(nest).filter(|_| is_plain || nest.has_epilogue_reduction());
    let Some(problem) = &problem else { return Vec::new() };
    let block = block_var(nest);
    let has_its_blocks = |tiling: &Tiling| {
        block.is_none_or(|it| tiling.splits == 1 && tiling.tiles(problem)[0] as i64 == it.extent)
    };
    let mut all = mma::tilings(problem, gpu, has_its_blocks, most);
    if is_plain {
        all.extend(cooperative::tilings(problem, gpu, most));
        all.extend(fma::tilings(problem, gpu));
    }
    all.truncate(most);
    all
}

/// The variable under which an epilogue reduction stores each block of rows.
fn block_var(nest: &Nest) -> Option<Var> {
    let outer = Vars::of(&nest.outer);
    nest.stores.iter().flat_map(|it| by_stride(&it.index)).find(|&it| !outer.contains(it))
}

/// The product, after any copy that it reads and before the launches that add up its parts.
pub fn plan(nest: &Nest, tiling: Tiling, gpu: &Gpu, context: &mut Context) -> Vec<Launch> {
    let (mut problem, mut launches) = (Problem::of(nest).expect("it has a tiling"), Vec::new());
    if tiling.multiply().reads_rounded_copy(&problem) {
        launches = super::plan(&rounded::copy_right(&mut problem, context), gpu, context);
    }
    if tiling.splits == 1 {
        launches.push(vec![Box::new(Product { problem, tiling, part: block_var(nest) })]);
        return launches;
    }
    let SplitK { partial, part, mut total } =
        SplitK::new(&problem.nest, tiling.splits as i64, &nest.outer, context)
            .expect("only a nest with a variable to spare is split");
    problem.nest = partial;
    launches.push(vec![Box::new(Product { problem, tiling, part: Some(part) })]);
    total.normalize();
    launches.extend(super::plan(&total, gpu, context));
    launches
}

/// `None` unless the nest is a product that would gain from reducing its columns in its epilogue.
pub fn reduction_blocks(nest: &Nest, gpu: &Gpu) -> Option<Blocks> {
    /// Reading less than this again takes no longer than reading the partial sums would.
    const LEAST_ELEMENTS: i64 = 1 << 16;
    /// Shorter blocks would leave too much to be added up.
    const LEAST_ROWS: usize = 128;
    nest.contraction().filter(|_| nest.rows() >= LEAST_ELEMENTS)?;
    let problem = Problem::of(nest)?;
    let best = |is_allowed: &dyn Fn(&Tiling) -> bool| {
        Some(mma::tilings(&problem, gpu, is_allowed, 1).pop()?.schedule)
    };
    let is_split = best(&|_| true)?.splits > 1;
    let is_tall = |tiling: &Tiling| tiling.splits == 1 && tiling.tile()[0] >= LEAST_ROWS;
    let tiling = best(&is_tall).filter(|_| !is_split)?;
    let count = tiling.tiles(&problem)[0] as i64;
    let block = Vars::of(&nest.vars()).fresh(count).filter(|_| count > 1 && nest.fits_32_bits())?;
    Some(Blocks { rows: problem.m.0, block, size: tiling.tile()[0] as i64 })
}
