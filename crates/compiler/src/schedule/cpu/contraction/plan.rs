//! Lists the tilings of a product, as in Goto's method: a tile of sums in registers, a block of the right
//! operand in the second-level cache, and operands that are packed where that pays.
//!
//! All that decides the order of a sum is chosen first, from the shapes alone. The number of threads only
//! decides how whole tiles are dealt to tasks, so it never changes a result's bits.
//!
//! It weighs nothing itself: `cost.rs` does.

use itertools::{Itertools, iproduct};

use super::axis::{Axis, round_up};
use super::cost::Costs;
use super::product::Product;
use super::tile::Tile;
use super::tiling::{Left, Right, Task, Tiling};
use crate::schedule::{Context, div_ceil};
use crate::target::Cpu;

/// An epilogue of this many instructions needs many registers, and waits on its own results. A shorter
/// one takes up to this many vectors at once.
const LONG_EPILOGUE: i64 = 16;
const SHORT_EPILOGUE_VECTORS: usize = 4;
/// The most rows of the left operand that are packed together.
const MAX_BAND: i64 = 80;
/// The rows of a generic kernel's tile.
const GENERIC_ROWS: [i64; 3] = [6, 4, 2];

/// A block is so deep that this many vectors of its columns would fill the second-level cache. Deeper
/// ones than the most gain nothing, and leave the cache fewer columns.
const CACHED_VECTORS: usize = 20;
const MAX_BLOCK_DEPTH: i64 = 800;
/// A block's depth is a multiple of this, unless it is of whole runs.
const DEPTH_UNIT: i64 = 16;
/// The rows of a streamed operand that are read side by side.
const STREAMED_DEPTH: i64 = 16;
/// The fifths of the second-level cache that a block's panels may take.
const PANEL_FIFTHS: i64 = 2;

/// A total that took in more blocks than this would lose digits, so further ones go to other shares.
const MAX_SHARE_BLOCKS: i64 = 256;
/// Sums are cut into shares until there is work for this many tasks.
const WANTED_TASKS: i64 = 32;
/// The results that make a task without that, and the products that make one at all.
const TASK_RESULTS: i64 = 128 * 128;
const TASK_PRODUCTS: i64 = 1 << 20;
/// Fewer shares, or shallower ones, do not earn back the launch that adds them.
const FEWEST_SHARES: i64 = 4;
const LEAST_SHARE_DEPTH: i64 = 512;

pub struct Planner<'a> {
    pub product: &'a Product<'a>,
    cpu: &'a Cpu,
    costs: Costs<'a>,
}

impl<'a> Planner<'a> {
    pub fn new(product: &'a Product<'a>, cpu: &'a Cpu, context: &Context) -> Self {
        Self { product, cpu, costs: Costs::new(product, cpu, context) }
    }

    /// Each tiling that can work, with its estimate for one thread. A tile of one row always can.
    pub fn tilings(&self) -> impl Iterator<Item = (Tiling, f64)> {
        let Costs { batches, rows, depth, vectors, generic, .. } = self.costs;
        let (block_depth, share_blocks) = self.cut_depth();
        let depth_blocks = div_ceil(depth, block_depth);
        let (detached, finishing) = self.costs.finishing(div_ceil(depth_blocks, share_blocks));
        let rights = [Right::Direct, Right::Packed, Right::PackedAhead];
        let can_be_stored = self.product.right.can_be_stored();
        let rights =
            rights.into_iter().filter(move |&it| can_be_stored || it != Right::PackedAhead);
        iproduct!(self.tiles(), self.costs.lefts(), rights).filter_map(
            move |(tile, left, right)| {
                let (strips, panels) = (div_ceil(rows, tile.rows), div_ceil(vectors, tile.vectors));
                let mut tiling = Tiling {
                    tile,
                    left,
                    right,
                    copy_lanes: self.costs.full_lanes() as u16,
                    result_vectors: self.result_vectors(tile),
                    strips,
                    panels,
                    block_depth,
                    depth_blocks,
                    share_blocks,
                    detached,
                    task: Task { batches, strips, panels },
                    generic,
                };
                if left == Left::Banded && tiling.band().columns() > MAX_BAND {
                    return None;
                }
                tiling.task.panels = panels.min(self.most_panels(&tiling));
                let cycles = self.costs.serial_cycles(&tiling)? + finishing;
                Some((tiling, cycles))
            },
        )
    }

    /// Deals a tiling's tiles to tasks, for the threads that there are.
    pub fn share_out(&self, tiling: &Tiling) -> Tiling {
        let Costs { batches, element_bytes, .. } = self.costs;
        let whole =
            piece_sizes(batches, batches).into_iter().map(|batches| (batches, tiling.strips));
        let parts = piece_sizes(tiling.strips, tiling.strips).into_iter().map(|strips| (1, strips));
        let rights = match tiling.right {
            Right::Packed if self.product.right.can_be_stored() => {
                vec![Right::Packed, Right::PackedAhead]
            }
            right => vec![right],
        };
        let options = iproduct!(
            whole.chain(parts).collect_vec(),
            piece_sizes(tiling.panels, self.most_panels(tiling)),
            rights
        );
        let timed = options.filter_map(|((batches, strips), panels, right)| {
            let tiling = Tiling { task: Task { batches, strips, panels }, right, ..tiling.clone() };
            let held = strips * panels * tiling.tile.elements() * element_bytes;
            if tiling.share_blocks > 1 && strips > 1 && held > 2 * self.cpu.l2_bytes as i64 {
                return None;
            }
            Some((self.costs.parallel_cycles(&tiling)?, tiling))
        });
        timed.min_by(|x, y| x.0.total_cmp(&y.0)).expect("a task of one tile always fits").1
    }

    fn tiles(&self) -> Vec<Tile> {
        let Costs { rows, vectors, generic, .. } = self.costs;
        if !generic {
            return Tile::all(self.cpu, rows, vectors, self.product.lanes).collect();
        }
        // Generic kernels come in few kinds, so that most shapes find theirs in the cache.
        let widest = (vectors as usize).next_power_of_two().min(self.cpu.vector_registers / 8);
        let tallest = GENERIC_ROWS.into_iter().find(|&own| own <= rows);
        let all = Tile::all(self.cpu, rows, i64::MAX, self.product.lanes);
        all.filter(|tile| tile.vectors == widest as i64 && Some(tile.rows) == tallest).collect()
    }

    /// The depth of a block, and the blocks in a share.
    fn cut_depth(&self) -> (i64, i64) {
        let Costs { batches, rows, depth, vectors, .. } = self.costs;
        let figures = &self.cpu.figures;
        // However few the sums are, a step takes as long as a multiply-add.
        let sums = (rows * vectors).max((figures.issue * figures.latency_cycles) as i64);
        let tasks =
            (batches * sums * self.costs.full_lanes()).saturating_mul(depth) / TASK_PRODUCTS;
        let shares = WANTED_TASKS.min(tasks) / div_ceil(self.product.results(), TASK_RESULTS);
        let shares = shares.min(depth / LEAST_SHARE_DEPTH);
        let shares = if shares < FEWEST_SHARES { 1 } else { shares };

        let run = Axis::new(&self.product.depth, self.product.left.indices()).run();
        let cached = (self.cpu.l2_bytes / self.cpu.vector_bytes / CACHED_VECTORS) as i64;
        let most = match self.costs.right_streams() {
            true => STREAMED_DEPTH,
            false => cached.clamp(DEPTH_UNIT, MAX_BLOCK_DEPTH),
        };
        let unit = if run <= most / 2 { run } else { DEPTH_UNIT };
        let shares = shares.max(div_ceil(depth, most * MAX_SHARE_BLOCKS));
        let share_blocks = div_ceil(div_ceil(depth, shares), most);
        let block_depth = round_up(div_ceil(depth, shares * share_blocks), unit);
        (block_depth.min(depth), share_blocks)
    }

    fn result_vectors(&self, tile: Tile) -> i64 {
        let is_in_one_run = self.product.column_axis.axis.keeps_together(tile.columns());
        let most = match self.costs.epilogue_work < LONG_EPILOGUE {
            true => SHORT_EPILOGUE_VECTORS,
            false => self.cpu.vector_registers / 8,
        };
        let fits = tile.vectors <= most as i64;
        if is_in_one_run && fits && !self.costs.generic { tile.vectors } else { 1 }
    }

    fn most_panels(&self, tiling: &Tiling) -> i64 {
        let bytes = tiling.block_depth * tiling.tile.columns() * self.costs.element_bytes;
        (self.cpu.l2_bytes as i64 * PANEL_FIFTHS / 5 / bytes).max(1)
    }
}

/// Sizes of up to `most` that cut `total` into nearly equal pieces, a few for each doubling.
fn piece_sizes(total: i64, most: i64) -> Vec<i64> {
    let counts =
        std::iter::successors(Some(div_ceil(total, most)), |count| Some(count + 1 + count / 4));
    let sizes = counts.take_while(|&count| count < total).map(|count| div_ceil(total, count));
    sizes.chain([1]).dedup().collect()
}
