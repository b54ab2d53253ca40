//! Estimates the cycles of each tiling of a product, as in Goto's method: a tile of sums in registers, a block
//! of the right operand in the second-level cache, and operands that are packed where that pays.
//!
//! All that decides the order of a sum is chosen first, from the shapes alone. The number of threads only
//! decides how whole tiles are dealt to tasks, so it never changes a result's bits.
//!
//! Nothing is timed. The estimates are rough, and only have to rank one product's tilings.

use itertools::{Itertools, iproduct};
use millstream_kernel::index::gcd;

use super::axis::{Axis, round_up};
use super::cost::{LAUNCH_CYCLES, far_cycles, parallel_cycles, piece_sizes};
use super::pack::Packing;
use super::prefetch::LINE_BYTES;
use super::product::{Epilogue, Product};
use super::staging::Staged;
use super::tile::{ISSUE, Tile};
use super::tiling::{Left, Right, Task, Tiling};
use crate::nest::points;
use crate::schedule::{Context, div_ceil};
use crate::target::Cpu;

/// Rows whose addresses can each have a register.
const ROW_POINTERS: i64 = 8;
/// Addresses this far apart share a set of the first-level cache.
const PAGE_BYTES: i64 = 4096;
/// An epilogue of this many instructions needs many registers, and waits on its own results.
const LONG_EPILOGUE: i64 = 16;
/// Deeper blocks gain nothing, and leave the cache fewer columns.
const MAX_BLOCK_DEPTH: i64 = 800;
/// A total that took in more blocks than this would lose digits, so further ones go to other shares.
const MAX_SHARE_BLOCKS: i64 = 256;
/// The rows of a streamed operand that are read side by side, and the cycles to start on each.
const STREAMED_DEPTH: i64 = 16;
const RUN_CYCLES: f64 = 150.0;
/// The most rows of the left operand that are packed together.
const MAX_BAND: i64 = 80;
/// Sums are cut into shares until there is work for this many tasks.
const WANTED_TASKS: i64 = 32;

/// From this many bytes between accesses on, the core's prefetcher no longer follows them. Each pair
/// below is for strides under it, and for the rest.
const UNPREFETCHED_STRIDE: i64 = 2048;
/// The cycles between the arrivals of two lines from the second-level cache.
const LINE_ARRIVAL_CYCLES: [f64; 2] = [5.7, 7.3];
/// What a step in depth loses for a line of which it uses nothing.
const UNUSED_LINE_CYCLES: [f64; 2] = [0.8, 5.0];
/// What a vector of the right operand costs for being read at a stride.
const STRIDED_VECTOR_CYCLES: [f64; 2] = [0.25, 0.8];

/// The facts about a product that estimates use.
pub struct Planner<'a> {
    pub product: &'a Product<'a>,
    cpu: &'a Cpu,
    generic: bool,
    right_is_invariant: bool,
    batches: i64,
    rows: i64,
    depth: i64,
    vectors: i64,
    element_bytes: i64,
    epilogue_work: i64,
    row_axis: Axis,
    /// Cycles for each row of the left operand, in each way that it can be had.
    left_ways: Vec<(Left, f64)>,
    /// Bytes between the left operand's rows, and between its steps in depth.
    left_strides: [i64; 2],
    /// Cycles to pack a vector of the right operand.
    packing_cycles: f64,
    /// Cycles that reading it in place adds for each vector, if that is possible.
    direct_cycles: Option<f64>,
}

impl<'a> Planner<'a> {
    pub fn new(product: &'a Product<'a>, cpu: &'a Cpu, context: &Context) -> Self {
        let element_bytes = product.scalar().bytes() as i64;
        let mut planner = Self {
            product,
            cpu,
            generic: context.generic,
            right_is_invariant: product.right.is_invariant(context),
            batches: points(&product.batch),
            rows: points(&product.rows),
            depth: points(&product.depth),
            vectors: product.column_axis.vectors(),
            element_bytes,
            epilogue_work: Epilogue::of(product.nest).work(),
            row_axis: Axis::new(&product.rows, product.left.indices()),
            left_ways: Vec::new(),
            left_strides: [&product.rows, &product.depth]
                .map(|vars| product.left.stride(vars[vars.len() - 1]) * element_bytes),
            packing_cycles: 0.0,
            direct_cycles: None,
        };
        planner.left_ways = planner.left_ways();

        planner.packing_cycles = planner.packing_cycles();
        planner.direct_cycles = planner.direct_cycles();
        planner
    }

    /// Each tiling that can work, with its estimate for one thread. A tile of one row always can.
    pub fn tilings(&self) -> impl Iterator<Item = (Tiling, f64)> {
        let (block_depth, share_blocks) = self.cut_depth();
        let epilogue = Epilogue::of(self.product.nest);
        let scattered = epilogue.scattered_accesses(self.product.lane_var()) as f64;
        let in_place = scattered * 2.0 * self.product.results() as f64;
        let depth_blocks = div_ceil(self.depth, block_depth);
        let shares = div_ceil(depth_blocks, share_blocks);
        // A later launch has no arithmetic to hide the epilogue's memory behind.
        let passes = 2 * shares + epilogue.accesses().len() as i64 + 2 * i64::from(scattered > 0.0);
        let passing = self.far_cycles(passes * self.product.results()) + LAUNCH_CYCLES;
        let detached = shares > 1 || passing < in_place;
        let computing =
            (self.product.results() * self.epilogue_work / self.full_lanes()) as f64 / 3.0;
        // Shares that lie across the stores are gathered one element at a time.
        let gathered =
            if shares > 1 && scattered > 0.0 { shares * self.product.results() } else { 0 };
        let passing = passing + 2.0 * gathered as f64;
        let finishing = if detached { passing + computing } else { in_place };

        // Generic kernels come in few kinds, so that most shapes find theirs in the cache.
        let is_common = |tile: &Tile| {
            let widest =
                (self.vectors as usize).next_power_of_two().min(self.cpu.vector_registers / 8);
            let tallest = [6, 4, 2].into_iter().find(|&rows| rows <= self.rows);
            tile.vectors == widest as i64 && Some(tile.rows) == tallest
        };
        let vectors = if self.generic { i64::MAX } else { self.vectors };
        let tiles = Tile::all(self.cpu, self.rows, vectors, self.product.lanes);
        let tiles = tiles.filter(|tile| !self.generic || is_common(tile));
        let rights = [Right::Direct, Right::Packed, Right::PackedAhead];
        iproduct!(tiles.collect_vec(), &self.left_ways, rights).filter_map(
            move |(tile, &(left, _), right)| {
                let (strips, panels) =
                    (div_ceil(self.rows, tile.rows), div_ceil(self.vectors, tile.vectors));
                let mut tiling = Tiling {
                    tile,
                    left,
                    right,
                    copy_lanes: self.full_lanes() as u16,
                    result_vectors: self.result_vectors(tile),
                    strips,
                    panels,
                    block_depth,
                    depth_blocks,
                    share_blocks,
                    detached,
                    task: Task { batches: self.batches, strips, panels },
                    generic: self.generic,
                };
                tiling.task.panels = panels.min(self.most_panels(&tiling));
                let tasks = (shares * panels) as f64 / tiling.task.panels as f64;
                let cycles =
                    self.task_cycles(&tiling)? * tasks + self.ahead_cycles(&tiling) + finishing;
                Some((tiling, cycles))
            },
        )
    }

    /// Deals a tiling's tiles to tasks, for the threads that there are.
    pub fn share_out(&self, tiling: &Tiling) -> Tiling {
        let threads = self.cpu.threads as i64;
        let whole = piece_sizes(self.batches, self.batches)
            .into_iter()
            .map(|batches| (batches, tiling.strips));
        let parts = piece_sizes(tiling.strips, tiling.strips).into_iter().map(|strips| (1, strips));
        let rights = match tiling.right {
            Right::Packed => vec![Right::Packed, Right::PackedAhead],
            right => vec![right],
        };
        let options = iproduct!(
            whole.chain(parts).collect_vec(),
            piece_sizes(tiling.panels, self.most_panels(tiling)),
            rights
        );
        let timed = options.filter_map(|((batches, strips), panels, right)| {
            let tiling = Tiling { task: Task { batches, strips, panels }, right, ..tiling.clone() };
            let held = strips * panels * tiling.tile.elements() * self.element_bytes;
            if tiling.share_blocks > 1 && strips > 1 && held > 2 * self.cpu.l2_bytes as i64 {
                return None;
            }
            let tasks = div_ceil(self.batches, batches)
                * div_ceil(tiling.strips, strips)
                * div_ceil(tiling.panels, panels)
                * tiling.shares();
            let cycles = parallel_cycles(self.task_cycles(&tiling)?, tasks, threads);
            Some((cycles + self.ahead_cycles(&tiling) / threads as f64, tiling))
        });
        timed.min_by(|x, y| x.0.total_cmp(&y.0)).expect("a task of one tile always fits").1
    }

    /// The depth of a block, and the blocks in a share.
    fn cut_depth(&self) -> (i64, i64) {
        let results_tasks = div_ceil(self.product.results(), 128 * 128);
        // However few the sums are, a step takes as long as a multiply-add.
        let lanes = self.full_lanes();
        let work_tasks = (self.batches * (self.rows * self.vectors).max(8) * lanes)
            .saturating_mul(self.depth)
            >> 20;
        let shares = (WANTED_TASKS.min(work_tasks) / results_tasks).min(self.depth / 512);
        let shares = if shares < 4 { 1 } else { shares };

        let depth = Axis::new(&self.product.depth, self.product.left.indices());
        let most =
            ((self.cpu.l2_bytes / self.cpu.vector_bytes / 20) as i64).clamp(16, MAX_BLOCK_DEPTH);
        let most = if self.right_streams() { STREAMED_DEPTH } else { most };
        let unit = if depth.run() <= most / 2 { depth.run() } else { 16 };
        let shares = shares.max(div_ceil(self.depth, most * MAX_SHARE_BLOCKS));
        let share_blocks = div_ceil(div_ceil(self.depth, shares), most);
        let block_depth = round_up(div_ceil(self.depth, shares * share_blocks), unit);
        (block_depth.min(self.depth), share_blocks)
    }

    /// Whether one strip meets a large right operand, so that the time goes to fetching that. It is
    /// then read in long runs: a deep block would take a few lines from each row, all in the same sets.
    fn right_streams(&self) -> bool {
        let bytes = self.depth * self.vectors * i64::from(self.product.lanes) * self.element_bytes;
        // Each of several loads brings rows of its own, as when a word is put together from bytes.
        self.rows <= 6 * self.product.right.loads().count() as i64
            && bytes >= 2 * self.cpu.l2_bytes as i64
            && self.right_step() >= 1024
            && self.direct_cycles.is_some()
            && !self.right_is_invariant
    }

    /// Bytes between the right operand's steps in depth.
    fn right_step(&self) -> i64 {
        let inner = self.product.depth[self.product.depth.len() - 1];
        self.product.right.stride(inner) * self.element_bytes
    }

    fn result_vectors(&self, tile: Tile) -> i64 {
        let columns = &self.product.column_axis;
        let is_in_one_run = columns.axis.keeps_together(tile.columns());
        let most =
            if self.epilogue_work < LONG_EPILOGUE { 4 } else { self.cpu.vector_registers / 8 };
        let fits = tile.vectors <= most as i64;
        if is_in_one_run && fits && !self.generic { tile.vectors } else { 1 }
    }

    fn left_ways(&self) -> Vec<(Left, f64)> {
        let (product, left) = (self.product, &self.product.left);
        let (work, lanes) = (left.extra_work() as f64 / ISSUE, self.full_lanes());
        let axis = Axis::new(&product.depth, left.indices());
        let mut ways = Vec::new();
        let rows = product.mirrored(lanes as u16).column_axis;
        let is_seamless = !rows.is_ragged() || rows.axis.run() == self.rows;
        if left.runs_along(rows.axis.fastest()) && is_seamless && !self.generic {
            ways.push((Left::Banded, self.depth as f64 * (6.0 + work) / lanes as f64));
        }
        if self.steps_are_far() && left.runs_along(rows.axis.fastest()) && !self.generic {
            let elements = self.batches * self.rows * self.depth;
            let transposing = self.far_cycles(5 * elements) + work * elements as f64 / lanes as f64;
            let each_row = (transposing + 2.0 * LAUNCH_CYCLES) / (self.batches * self.rows) as f64;
            ways.push((Left::Transposed, each_row));
        }
        if left.is_plain_load(&product.depth) && left.dtype() == product.dtype() {
            ways.push((Left::Direct, 0.0));
            return ways;
        }
        let reading = if left.runs_along(axis.fastest()) { 2.0 } else { 2.0 * lanes as f64 };
        let each_run = 4.0 + div_ceil(axis.run(), lanes) as f64 * (reading + work);
        let elements = Staged::left_of(product).elements();
        let staging = self.far_cycles(2 * elements) + work * elements as f64 / lanes as f64;
        ways.push((Left::Copied, each_run * (self.depth / axis.run()) as f64));
        ways.push((Left::Staged, (staging + LAUNCH_CYCLES) / (self.batches * self.rows) as f64));
        ways
    }

    /// Whether each step in depth reads the left operand from a line that is not in the cache yet.
    fn steps_are_far(&self) -> bool {
        let step = self.left_strides[1];
        step > 256 && step * self.depth > 2 * self.cpu.l1_bytes as i64
    }

    /// The least cycles in which such a step's lines arrive.
    fn arrival_cycles(&self, tile: Tile) -> f64 {
        let [row, step] = self.left_strides;
        let lines = 1.0 + ((tile.rows - 1) * row.min(LINE_BYTES as i64)) as f64 / LINE_BYTES as f64;
        lines * LINE_ARRIVAL_CYCLES[usize::from(step >= UNPREFETCHED_STRIDE)]
    }

    /// Cycles that each step loses when the left operand is read in place. Steps that are far apart
    /// each need a new line, of which a short tile uses little, and rows a page apart share a set.
    fn skipping_cycles(&self, tile: Tile) -> f64 {
        let [row, step] = self.left_strides;
        let unused =
            (1.0 - ((tile.rows + 2) * self.element_bytes) as f64 / LINE_BYTES as f64).max(0.0);
        let stepping = match step {
            _ if !self.steps_are_far() => 0.0,
            _ => UNUSED_LINE_CYCLES[usize::from(step >= UNPREFETCHED_STRIDE)] * unused,
        };
        let in_one_set = tile.rows * gcd(row, PAGE_BYTES) / PAGE_BYTES;
        stepping + if row > 0 && in_one_set > 8 { in_one_set as f64 / 2.0 } else { 0.0 }
    }

    fn packing_cycles(&self) -> f64 {
        let (product, right) = (self.product, &self.product.right);
        let lanes = f64::from(product.lanes);
        let work = right.extra_work() as f64 / ISSUE;
        match Packing::of(product) {
            Packing::Across if right.runs_along(product.lane_var()) => 3.0 + work,
            Packing::Across => 2.0 * lanes + work,
            Packing::Transposed => {
                let run = Axis::new(&product.depth, right.indices()).run();
                (6.0 + work) * round_up(run, product.lanes.into()) as f64 / run as f64
            }
        }
    }

    fn direct_cycles(&self) -> Option<f64> {
        let (product, right) = (self.product, &self.product.right);
        let is_ragged = product.column_axis.is_ragged();
        let masking = if is_ragged && !self.cpu.cheap_masks { 1.0 } else { 0.0 };
        let converting = f64::from(right.dtype() != product.dtype());
        let splitting = if is_ragged { 0.3 } else { 0.0 };
        let cycles = right.extra_work() as f64 / ISSUE + masking + converting + splitting;
        (right.runs_along(product.lane_var()) && !self.generic).then_some(cycles)
    }

    /// The panels of a block that fit the second-level cache, with room for the rest.
    fn most_panels(&self, tiling: &Tiling) -> i64 {
        let bytes = tiling.block_depth * tiling.tile.columns() * self.element_bytes;
        (self.cpu.l2_bytes as i64 * 2 / 5 / bytes).max(1)
    }

    /// Cycles for one task, unless the tiling cannot work.
    fn task_cycles(&self, tiling: &Tiling) -> Option<f64> {
        let (tile, task) = (tiling.tile, tiling.task);
        let needs_pointers = self.generic || !self.row_axis.keeps_together(tile.rows);
        let is_in_place = matches!(tiling.left, Left::Direct | Left::Staged);
        if (is_in_place && needs_pointers || tiling.left == Left::Transposed)
            && tile.rows > ROW_POINTERS
            || tiling.left == Left::Banded && tiling.band().columns() > MAX_BAND
        {
            return None;
        }
        let depth = self.depth as f64 / tiling.shares() as f64;
        let right_bytes = tiling.block_depth * task.panels * tile.columns() * self.element_bytes;
        let in_l1 = right_bytes <= self.cpu.l1_bytes as i64 / 2;
        let right_vectors = depth * (task.panels * tile.vectors) as f64;
        let starting = if self.right_streams() { depth * RUN_CYCLES } else { 0.0 };
        let fetching = right_vectors * self.far_cycles(tile.lanes.into()) / 4.0 + starting;
        let (reading, preparing) = match tiling.right {
            Right::Direct => (self.direct_cycles? + self.striding_cycles(tiling), 0.0),
            Right::Packed => (0.0, right_vectors * self.packing_cycles),
            Right::PackedAhead => (0.0, 0.0),
        };
        let addressing = if needs_pointers { (tile.rows as f64 - 5.0).max(0.0) * 0.2 } else { 0.0 };
        let skipping = if is_in_place { self.skipping_cycles(tile) + addressing } else { 0.0 };
        let mut step = tile.step_cycles(in_l1) + reading * tile.vectors as f64 + skipping;
        if is_in_place && self.steps_are_far() {
            step = step.max(self.arrival_cycles(tile));
        }
        let overlap = tiling.result_vectors.min(3) as f64;
        let finishing =
            if tiling.detached { 0.0 } else { (tile.sums() * self.epilogue_work) as f64 / overlap };
        let each_tile =
            depth * step + (tiling.share_blocks * (20 + tile.sums())) as f64 + finishing;

        let row_cycles = self.left_ways.iter().find(|way| way.0 == tiling.left)?.1;
        let copying = if is_in_place || tiling.left.is_staged() {
            0.0
        } else {
            row_cycles / tiling.shares() as f64
        };
        let copying = copying
            * if tiling.left == Left::Banded {
                1.0 + tiling.band_strips() as f64 / task.strips as f64 / 2.0
            } else {
                1.0
            };
        let each_row = copying + depth * self.far_cycles(1) / 4.0;
        let each_strip = task.panels as f64 * each_tile + tile.rows as f64 * each_row;
        Some(task.batches as f64 * (task.strips as f64 * each_strip + preparing + fetching))
    }

    /// What each vector of the right operand costs for lying apart from the one before it.
    fn striding_cycles(&self, tiling: &Tiling) -> f64 {
        let bytes = self.right_step();
        if bytes <= tiling.tile.columns() * self.element_bytes
            || bytes * tiling.block_depth <= self.cpu.l1_bytes as i64
        {
            0.0
        } else {
            STRIDED_VECTOR_CYCLES[usize::from(bytes >= UNPREFETCHED_STRIDE)]
        }
    }

    /// Cycles in launches before the tile loop's.
    fn ahead_cycles(&self, tiling: &Tiling) -> f64 {
        let staging = self.left_ways.iter().find(|way| way.0 == tiling.left && way.0.is_staged());
        let staging = staging.map_or(0.0, |way| way.1 * (self.batches * self.rows) as f64);
        if tiling.right != Right::PackedAhead {
            return staging;
        }
        let vectors = (self.batches * self.depth * self.vectors) as f64;
        let each = self.packing_cycles + 2.0 * self.far_cycles(tiling.tile.lanes.into());
        let packing = vectors * each + 2.0 * LAUNCH_CYCLES;
        staging + if self.right_is_invariant { packing / 32.0 } else { packing }
    }

    fn far_cycles(&self, elements: i64) -> f64 {
        far_cycles(elements * self.element_bytes)
    }

    fn full_lanes(&self) -> i64 {
        self.cpu.vector_bytes as i64 / self.element_bytes.max(4)
    }
}
