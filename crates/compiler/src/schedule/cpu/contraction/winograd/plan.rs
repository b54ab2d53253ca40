//! Chooses blocks for a Winograd convolution, and which transforms get a launch of their own.

use itertools::{Itertools, iproduct};

use super::super::axis::round_up;
use super::super::cost::{LAUNCH_CYCLES, far_cycles, parallel_cycles, piece_sizes};
use super::super::tile::Tile;
use super::matrices::Map;
use super::tiling::Tiling;
use crate::nest::points;
use crate::schedule::div_ceil;
use crate::target::Cpu;

/// Cycles for each vector that a transform stores, with its loads and arithmetic.
const TRANSFORM_CYCLES: f64 = 2.0;
/// About how many second-level caches the last level can hold for one launch.
const LAST_CACHE_RATIO: f64 = 16.0;
/// The most shares that a filter gradient's sum is cut into, and the fewest tiles in one.
const MAX_SHARES: i64 = 16;
const MIN_SHARE_DEPTH: i64 = 128;

/// An operand is transformed either by each task that needs it, into its own cache, or ahead.
#[derive(Clone, Debug)]
pub struct Plan {
    pub tile: Tile,
    pub image_ahead: bool,
    pub taps_ahead: bool,
    pub strips: i64,
    pub panels: i64,
    pub task_strips: i64,
    pub task_panels: i64,
    pub block_depth: i64,
    /// The depth that one task sums. If that is not all, a later launch adds up.
    pub share_depth: i64,
    /// The estimate, for the threads that it was planned for.
    pub cycles: f64,
}

/// Distances in transformed memory, in elements. A line is a tile of the image, a panel of the
/// taps, or a row of the sums.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub line_pitch: i64,
    pub point_pitch: i64,
}

impl Layout {
    /// Points are an odd number of cache lines apart, so that they do not share cache sets.
    fn new(lines: i64, line_pitch: i64) -> Self {
        Self { line_pitch, point_pitch: round_up(lines * line_pitch, 32) + 16 }
    }
}

impl Plan {
    /// The best plan. Only `share_depth` affects the order of a sum, and `threads` never that.
    pub fn new(tiling: &Tiling, cpu: &Cpu, threads: i64, taps_are_invariant: bool) -> Self {
        let product = tiling.product;
        let (rows, depth) = (tiling.row_count(), tiling.depth_count());
        let vectors = product.column_axis.vectors();
        let shares =
            if tiling.tiles_are_rows { 1 } else { (depth / MIN_SHARE_DEPTH).clamp(1, MAX_SHARES) };
        let share_depth = div_ceil(depth, shares);
        let granule = if tiling.tiles_are_rows { product.lanes.into() } else { 1 };
        let block_depths = [16, 32, 64, 128, 256].map(|most| {
            round_up(div_ceil(share_depth, div_ceil(share_depth, most)), granule).min(share_depth)
        });
        let work = |tile: &Tile| {
            (div_ceil(rows, tile.rows) * div_ceil(vectors, tile.vectors)) as f64
                * tile.step_cycles(true)
        };
        let tiles = Tile::all(cpu, rows, vectors, product.lanes)
            .sorted_by(|x, y| work(x).total_cmp(&work(y)));
        let plans = tiles.unique_by(|tile| tile.vectors).take(3).flat_map(|tile| {
            let (strips, panels) = (div_ceil(rows, tile.rows), div_ceil(vectors, tile.vectors));
            let tasks = iproduct!(piece_sizes(strips, 32), piece_sizes(panels, 8));
            let ways = iproduct!(
                block_depths.into_iter().dedup().collect_vec(),
                [false, true],
                [false, true]
            );
            tasks.cartesian_product(ways).map(
                move |((task_strips, task_panels), (block_depth, image_ahead, taps_ahead))| Self {
                    tile,
                    image_ahead,
                    taps_ahead,
                    strips,
                    panels,
                    task_strips,
                    task_panels,
                    block_depth,
                    share_depth,
                    cycles: 0.0,
                },
            )
        });
        let estimator = Estimator::new(tiling, cpu, threads, taps_are_invariant);
        let timed = plans.map(|plan| Self { cycles: estimator.cycles(&plan), ..plan });
        timed.min_by(|x, y| x.cycles.total_cmp(&y.cycles)).expect("there is a tile")
    }

    pub fn shares(&self, tiling: &Tiling) -> i64 {
        div_ceil(tiling.depth_count(), self.share_depth)
    }

    pub fn share_blocks(&self) -> i64 {
        div_ceil(self.share_depth, self.block_depth)
    }

    pub fn task_rows(&self) -> i64 {
        self.task_strips * self.tile.rows
    }

    /// A line has room for a vector that overhangs it.
    pub fn image_layout(&self, tiling: &Tiling) -> Layout {
        let (rows, depth) = match self.image_ahead {
            true => (self.strips * self.tile.rows, tiling.depth_count()),
            false => (self.task_rows(), self.block_depth),
        };
        let (tiles, channels) = if tiling.tiles_are_rows { (rows, depth) } else { (depth, rows) };
        let lanes = i64::from(self.tile.lanes);
        let is_tight = channels <= 4 * lanes && tiling.channel().extent % lanes == 0;
        Layout::new(tiles, round_up(channels, lanes) + if is_tight { 0 } else { lanes })
    }

    /// Of one block of depth. A panel has room for a transposition that overhangs it.
    pub fn taps_layout(&self, tiling: &Tiling) -> Layout {
        let panels = if self.taps_ahead { self.panels } else { self.task_panels };
        let lanes = i64::from(self.tile.lanes);
        let is_tight = !tiling.tiles_are_rows || tiling.channel().extent % lanes == 0;
        Layout::new(
            panels,
            (self.block_depth + if is_tight { 0 } else { lanes }) * self.tile.columns(),
        )
    }

    pub fn sums_layout(&self) -> Layout {
        Layout::new(self.task_rows(), self.task_panels * self.tile.columns())
    }
}

struct Estimator {
    threads: i64,
    /// Elements that the second-level cache holds.
    cache: f64,
    /// Cycles to move an element beyond it.
    far: f64,
    batches: i64,
    points: f64,
    rows: f64,
    depth: i64,
    results: i64,
    /// Cycles to transform one element of each smaller product's operands and sums.
    image: f64,
    taps: f64,
    sums: f64,
    taps_are_invariant: bool,
}

impl Estimator {
    fn new(tiling: &Tiling, cpu: &Cpu, threads: i64, taps_are_invariant: bool) -> Self {
        let product = tiling.product;
        let (bytes, lanes) = (product.scalar().bytes(), f64::from(product.lanes));
        let far = far_cycles(bytes as i64);
        let count = |map, done| tiling.extents(map, done).iter().product::<i64>() as f64;
        let passes = |map| {
            (1..=tiling.cuts.len()).map(|done| count(map, done)).sum::<f64>() * TRANSFORM_CYCLES
                / lanes
        };
        let reading = |map, work: i64| count(map, 0) * (work as f64 / 2.0 / lanes + far / 2.0);
        let filling = round_up(tiling.channel().extent, product.lanes.into()) as f64
            / tiling.channel().extent as f64;
        // A large filter comes from memory, and nothing fetches it ahead of its transform.
        let filter = points(&product.depth) * points(&product.columns) * bytes as i64;
        let is_cold = tiling.tiles_are_rows && filter > 2 * cpu.l2_bytes as i64;
        let waiting = if is_cold { count(Map::Taps, 0) * 3.0 * far } else { 0.0 };
        Self {
            threads,
            cache: (cpu.l2_bytes / bytes) as f64,
            far,
            batches: points(&product.batch),
            points: tiling.points() as f64,
            rows: tiling.row_count() as f64,
            depth: tiling.depth_count(),
            results: product.results(),
            image: (passes(Map::Image) + reading(Map::Image, product.left.extra_work())) * filling,
            taps: passes(Map::Taps) + reading(Map::Taps, product.right.extra_work()) + waiting,
            sums: passes(Map::Results) * 2.0,
            taps_are_invariant,
        }
    }

    fn cycles(&self, plan: &Plan) -> f64 {
        let (tile, depth) = (plan.tile, plan.share_depth as f64);
        let (rows, columns) = (plan.task_rows() as f64, (plan.task_panels * tile.columns()) as f64);
        let blocks = plan.share_blocks() as f64;
        let each_tile =
            depth * tile.step_cycles(plan.task_strips > 1) + blocks * (20 + 2 * tile.sums()) as f64;
        let mut task = self.points * (plan.task_strips * plan.task_panels) as f64 * each_tile;
        task += rows * columns * self.sums;

        // Each row that is read or written in a short piece wastes part of a fetch.
        let pieces = self.points * (if plan.taps_ahead { 0.0 } else { depth } + rows) / 4.0;
        task += if plan.task_panels < plan.panels { pieces * 24.0 * self.far } else { 0.0 };

        let (mut held, mut traffic) = (rows * columns, rows * columns * blocks);
        let mut ahead = 0.0;
        let sides = [
            (plan.image_ahead, rows, self.rows, self.image, 1.0),
            (
                plan.taps_ahead,
                columns,
                (plan.panels * tile.columns()) as f64,
                self.taps,
                if self.taps_are_invariant { 1.0 / 32.0 } else { 1.0 },
            ),
        ];
        for (is_ahead, own, all, transforming, frequency) in sides {
            if is_ahead {
                let elements = all * (self.batches * self.depth) as f64;
                // What outgrows the last-level cache goes to memory and back.
                let outgrown = (elements * self.points / self.cache / LAST_CACHE_RATIO).min(1.0);
                let writing =
                    elements * (transforming + self.points * self.far * (1.5 + 2.0 * outgrown));
                ahead += frequency * (writing / self.threads as f64 + LAUNCH_CYCLES);
                task += own * depth * self.points * self.far * 0.6;
                held += own * plan.block_depth as f64 / 2.0;
            } else {
                task += own * depth * transforming;
                held += own * plan.block_depth as f64;
                traffic += own * depth;
            }
        }
        let spilled = (held * self.points / self.cache - 0.6).clamp(0.0, 3.0);
        task += spilled * 0.7 * traffic * self.points * self.far;

        let shares = div_ceil(self.depth, plan.share_depth);
        let pieces =
            div_ceil(plan.strips, plan.task_strips) * div_ceil(plan.panels, plan.task_panels);
        let adding = if shares > 1 { (2 * shares * self.results) as f64 * self.far } else { 0.0 };
        parallel_cycles(task, self.batches * shares * pieces, self.threads)
            + ahead
            + adding / self.threads as f64
    }
}
