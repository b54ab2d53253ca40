//! Estimates the cycles of one tiling of a product.
//!
//! A step in depth costs what its slowest resource does: multiply-adds, loads, or lines from the caches.
//! Packing, the epilogue and other launches add to that. What the core is like comes from `CpuFigures`,
//! and the constants here count the generated code's own instructions.
//!
//! The estimates are rough, and only have to rank one product's tilings.

use millstream_kernel::index::gcd;

use super::axis::{Axis, round_up};
use super::pack::Packing;
use super::prefetch::LINE_BYTES;
use super::product::{Epilogue, Product};
use super::staging::Staged;
use super::tile::Tile;
use super::tiling::{Left, Right, Tiling};
use crate::nest::points;
use crate::schedule::{Context, div_ceil};
use crate::target::{Cpu, CpuFigures};

/// A step that only just hides a multiply-add's latency stalls all the same, so it counts for more.
const LATENCY_SLACK: f64 = 1.2;
/// The share of a step's loads that is added to it, to prefer tiles that leave the load ports slack.
const LOAD_PRESSURE: f64 = 0.1;
/// Beside the sums' own, the cycles to enter and leave a tile's loop, and a run of a copied row.
const TILE_CYCLES: i64 = 20;
const RUN_CYCLES: f64 = 4.0;
/// What a step pays for each row that has a pointer of its own, beyond the first few.
const POINTER_CYCLES: f64 = 0.2;
const FREE_POINTERS: f64 = 5.0;
/// What a vector pays for a mask where those are not cheap, and for straddling lines.
const MASK_CYCLES: f64 = 1.0;
const STRADDLE_CYCLES: f64 = 0.3;
/// The most instructions of an epilogue that run in a cycle.
const EPILOGUE_OVERLAP: i64 = 3;
/// A transposed copy costs as much as this many passes over its elements.
const TRANSPOSING_PASSES: i64 = 5;
/// How many trips a loop is taken to have, which share the packing of an operand that stays the same.
const TYPICAL_TRIPS: f64 = 32.0;
/// Threads do not keep in step, so the last ends about this much of a task late.
const STRAGGLING: f64 = 0.25;

/// Steps in depth that are further apart than this use too little of each line to stay in the cache.
const FAR_STEP_BYTES: i64 = 256;
/// A right operand streams if it meets no more rows than one strip has, and its steps are this far apart.
const STRIP_ROWS: i64 = 6;
const STREAMED_STEP_BYTES: i64 = 1024;

/// Cycles for one step in depth.
pub fn step_cycles(tile: Tile, right_in_l1: bool, figures: &CpuFigures) -> f64 {
    let loads = (tile.rows + tile.vectors) as f64 / figures.issue;
    let streaming =
        if right_in_l1 { 0.0 } else { tile.vectors as f64 / figures.l2_vectors_per_cycle };
    let waiting = figures.latency_cycles * LATENCY_SLACK;
    (tile.sums() as f64 / figures.issue).max(loads).max(waiting).max(streaming)
        + LOAD_PRESSURE * loads
}

/// The facts about a product that estimates use.
pub struct Costs<'a> {
    product: &'a Product<'a>,
    cpu: &'a Cpu,
    figures: &'a CpuFigures,
    pub generic: bool,
    /// Whether packing the right operand ahead would serve all the trips of a loop.
    right_is_packed_once: bool,
    pub batches: i64,
    pub rows: i64,
    pub depth: i64,
    pub vectors: i64,
    pub element_bytes: i64,
    pub epilogue_work: i64,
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

impl<'a> Costs<'a> {
    pub fn new(product: &'a Product<'a>, cpu: &'a Cpu, context: &Context) -> Self {
        let element_bytes = product.scalar().bytes() as i64;
        // Each trip would fetch the wider copy from memory.
        let streams_narrow = context.invariants_are_large
            && product.right.loads().all(|load| load.dtype.bytes() < element_bytes as usize);
        let mut costs = Self {
            product,
            cpu,
            figures: &cpu.figures,
            generic: context.generic,
            right_is_packed_once: product.right.is_invariant(context) && !streams_narrow,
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
        costs.left_ways = costs.left_ways();
        costs.left_ways.retain(|way| product.left.can_be_stored() || !way.0.is_staged());
        costs.packing_cycles = costs.packing_cycles();
        costs.direct_cycles = costs.direct_cycles();
        costs
    }

    /// The ways in which the left operand can be had.
    pub fn lefts(&self) -> impl Iterator<Item = Left> + Clone {
        self.left_ways.iter().map(|way| way.0)
    }

    pub fn full_lanes(&self) -> i64 {
        self.cpu.vector_bytes as i64 / self.element_bytes.max(4)
    }

    /// Whether one strip meets a large right operand, so that the time goes to fetching that. It is
    /// then read in long runs: a deep block would take a few lines from each row, all in the same sets.
    pub fn right_streams(&self) -> bool {
        let bytes = self.depth * self.vectors * i64::from(self.product.lanes) * self.element_bytes;
        // Each of several loads brings rows of its own, as when a word is put together from bytes.
        self.rows <= STRIP_ROWS * self.product.right.loads().count() as i64
            && bytes >= 2 * self.cpu.l2_bytes as i64
            && self.right_step() >= STREAMED_STEP_BYTES
            && self.direct_cycles.is_some()
            && !self.right_is_packed_once
    }

    /// Whether the epilogue is better left to a later launch, and the cycles that it then adds to the
    /// tasks' own.
    pub fn finishing(&self, shares: i64) -> (bool, f64) {
        let (epilogue, results) = (Epilogue::of(self.product.nest), self.product.results());
        let scattered = epilogue.scattered_accesses(self.product.lane_var()) as f64;
        let in_place = scattered * self.figures.scattered_cycles * results as f64;
        // A later launch has no arithmetic to hide the epilogue's memory behind.
        let passes = 2 * shares + epilogue.accesses().len() as i64 + 2 * i64::from(scattered > 0.0);
        let passing = self.far_cycles(passes * results) + self.figures.launch_cycles;
        if shares == 1 && passing >= in_place {
            return (false, in_place);
        }
        let computing =
            (results * self.epilogue_work / self.full_lanes()) as f64 / EPILOGUE_OVERLAP as f64;
        // Shares that lie across the stores are gathered one element at a time.
        let gathered = if shares > 1 && scattered > 0.0 { shares * results } else { 0 };
        (true, passing + self.figures.scattered_cycles * gathered as f64 + computing)
    }

    /// Cycles until the last task ends and the launches before have, unless the tiling cannot work.
    pub fn parallel_cycles(&self, tiling: &Tiling) -> Option<f64> {
        let (task, threads) = (tiling.task, self.cpu.threads as i64);
        let tasks = div_ceil(self.batches, task.batches)
            * div_ceil(tiling.strips, task.strips)
            * div_ceil(tiling.panels, task.panels)
            * tiling.shares();
        let each = self.task_cycles(tiling)? + self.figures.claim_cycles;
        let all = match tasks == 1 || threads == 1 {
            true => tasks as f64 * each,
            false => {
                (div_ceil(tasks, threads) as f64 + STRAGGLING) * each + self.figures.launch_cycles
            }
        };
        Some(all + self.ahead_cycles(tiling) / threads as f64)
    }

    /// The same for one thread, and a tiling whose tasks take every batch and every strip.
    pub fn serial_cycles(&self, tiling: &Tiling) -> Option<f64> {
        let tasks = (tiling.shares() * tiling.panels) as f64 / tiling.task.panels as f64;
        Some(self.task_cycles(tiling)? * tasks + self.ahead_cycles(tiling))
    }

    fn task_cycles(&self, tiling: &Tiling) -> Option<f64> {
        let (tile, task, figures) = (tiling.tile, tiling.task, self.figures);
        let needs_pointers = self.generic || !self.row_axis.keeps_together(tile.rows);
        let is_in_place = matches!(tiling.left, Left::Direct | Left::Staged);
        if (is_in_place && needs_pointers || tiling.left == Left::Transposed)
            && tile.rows > figures.row_pointers
        {
            return None;
        }
        let depth = self.depth as f64 / tiling.shares() as f64;
        let right_bytes = tiling.block_depth * task.panels * tile.columns() * self.element_bytes;
        let in_l1 = right_bytes <= self.cpu.l1_bytes as i64 / 2;
        let right_vectors = depth * (task.panels * tile.vectors) as f64;
        let starting = if self.right_streams() { depth * figures.row_start_cycles } else { 0.0 };
        let fetching =
            right_vectors * self.far_cycles(tile.lanes.into()) * figures.exposed_share + starting;
        let (reading, preparing) = match tiling.right {
            Right::Direct => (self.direct_cycles? + self.striding_cycles(tiling), 0.0),
            Right::Packed => (0.0, right_vectors * self.packing_cycles),
            Right::PackedAhead => (0.0, 0.0),
        };
        let pointers =
            if needs_pointers { (tile.rows as f64 - FREE_POINTERS).max(0.0) } else { 0.0 };
        let skipping =
            if is_in_place { self.skipping_cycles(tile) + pointers * POINTER_CYCLES } else { 0.0 };
        let mut step = step_cycles(tile, in_l1, figures) + reading * tile.vectors as f64 + skipping;
        if is_in_place && self.steps_are_far() {
            step = step.max(self.arrival_cycles(tile));
        }
        let overlap = tiling.result_vectors.min(EPILOGUE_OVERLAP) as f64;
        let finishing =
            if tiling.detached { 0.0 } else { (tile.sums() * self.epilogue_work) as f64 / overlap };
        let each_tile =
            depth * step + (tiling.share_blocks * (TILE_CYCLES + tile.sums())) as f64 + finishing;

        let each_row =
            self.copying_cycles(tiling)? + depth * self.far_cycles(1) * figures.exposed_share;
        let each_strip = task.panels as f64 * each_tile + tile.rows as f64 * each_row;
        Some(task.batches as f64 * (task.strips as f64 * each_strip + preparing + fetching))
    }

    /// What a task spends on copying each of its rows.
    fn copying_cycles(&self, tiling: &Tiling) -> Option<f64> {
        let row =
            self.left_ways.iter().find(|way| way.0 == tiling.left)?.1 / tiling.shares() as f64;
        Some(match tiling.left {
            Left::Copied => row,
            // Half of a task's last band is wasted, on average.
            Left::Banded => {
                row * (1.0 + tiling.band_strips() as f64 / tiling.task.strips as f64 / 2.0)
            }
            Left::Direct | Left::Staged | Left::Transposed => 0.0,
        })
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
        let packing = vectors * each + 2.0 * self.figures.launch_cycles;
        staging + if self.right_is_packed_once { packing / TYPICAL_TRIPS } else { packing }
    }

    fn left_ways(&self) -> Vec<(Left, f64)> {
        let (product, left, figures) = (self.product, &self.product.left, self.figures);
        let (work, lanes) = (left.extra_work() as f64 / figures.issue, self.full_lanes());
        let (axis, all_rows) =
            (Axis::new(&product.depth, left.indices()), self.batches * self.rows);
        let mut ways = Vec::new();
        let rows = product.mirrored(lanes as u16).column_axis;
        let is_seamless = !rows.is_ragged() || rows.axis.run() == self.rows;
        if left.runs_along(rows.axis.fastest()) && is_seamless && !self.generic {
            let banding = self.depth as f64 * (figures.transpose_cycles + work) / lanes as f64;
            ways.push((Left::Banded, banding));
        }
        if self.steps_are_far() && left.runs_along(rows.axis.fastest()) && !self.generic {
            let elements = all_rows * self.depth;
            let transposing = self.far_cycles(TRANSPOSING_PASSES * elements)
                + work * elements as f64 / lanes as f64;
            ways.push((
                Left::Transposed,
                (transposing + 2.0 * figures.launch_cycles) / all_rows as f64,
            ));
        }
        if left.is_plain_load(&product.depth) && left.dtype() == product.dtype() {
            ways.push((Left::Direct, 0.0));
            return ways;
        }
        let reading = match left.runs_along(axis.fastest()) {
            true => figures.copy_cycles,
            false => figures.scattered_cycles * lanes as f64,
        };
        let each_run = RUN_CYCLES + div_ceil(axis.run(), lanes) as f64 * (reading + work);
        let elements = Staged::left_of(product).elements();
        let staging = self.far_cycles(2 * elements) + work * elements as f64 / lanes as f64;
        ways.push((Left::Copied, each_run * (self.depth / axis.run()) as f64));
        ways.push((Left::Staged, (staging + figures.launch_cycles) / all_rows as f64));
        ways
    }

    /// Whether each step in depth reads the left operand from a line that is not in the cache yet.
    fn steps_are_far(&self) -> bool {
        let step = self.left_strides[1];
        step > FAR_STEP_BYTES && step * self.depth > 2 * self.cpu.l1_bytes as i64
    }

    /// The least cycles in which such a step's lines arrive.
    fn arrival_cycles(&self, tile: Tile) -> f64 {
        let [row, step] = self.left_strides;
        let lines = 1.0 + ((tile.rows - 1) * row.min(LINE_BYTES as i64)) as f64 / LINE_BYTES as f64;
        lines * self.figures.at_stride(self.figures.line_arrival_cycles, step)
    }

    /// Cycles that each step loses when the left operand is read in place. Steps that are far apart
    /// each need a new line, of which a short tile uses little, and rows a page apart share a set.
    fn skipping_cycles(&self, tile: Tile) -> f64 {
        let ([row, step], figures) = (self.left_strides, self.figures);
        let unused =
            (1.0 - ((tile.rows + 2) * self.element_bytes) as f64 / LINE_BYTES as f64).max(0.0);
        let stepping = match self.steps_are_far() {
            true => figures.at_stride(figures.unused_line_cycles, step) * unused,
            false => 0.0,
        };
        let in_one_set = tile.rows * gcd(row, figures.l1_way_bytes) / figures.l1_way_bytes;
        let is_crowded = row > 0 && in_one_set > figures.l1_ways;
        stepping + if is_crowded { in_one_set as f64 / figures.issue } else { 0.0 }
    }

    fn packing_cycles(&self) -> f64 {
        let (product, right, figures) = (self.product, &self.product.right, self.figures);
        let work = right.extra_work() as f64 / figures.issue;
        match Packing::of(product) {
            Packing::Across if right.runs_along(product.lane_var()) => figures.pack_cycles + work,
            Packing::Across => figures.scattered_cycles * f64::from(product.lanes) + work,
            Packing::Transposed => {
                let run = Axis::new(&product.depth, right.indices()).run();
                (figures.transpose_cycles + work) * round_up(run, product.lanes.into()) as f64
                    / run as f64
            }
        }
    }

    fn direct_cycles(&self) -> Option<f64> {
        let (product, right) = (self.product, &self.product.right);
        let is_ragged = product.column_axis.is_ragged();
        let masking = if is_ragged && !self.cpu.cheap_masks { MASK_CYCLES } else { 0.0 };
        let converting = f64::from(right.dtype() != product.dtype());
        let splitting = if is_ragged { STRADDLE_CYCLES } else { 0.0 };
        let cycles =
            right.extra_work() as f64 / self.figures.issue + masking + converting + splitting;
        (right.runs_along(product.lane_var()) && !self.generic).then_some(cycles)
    }

    /// Bytes between the right operand's steps in depth.
    fn right_step(&self) -> i64 {
        let inner = self.product.depth[self.product.depth.len() - 1];
        self.product.right.stride(inner) * self.element_bytes
    }

    /// What each vector of the right operand costs for lying apart from the one before it.
    fn striding_cycles(&self, tiling: &Tiling) -> f64 {
        let bytes = self.right_step();
        if bytes <= tiling.tile.columns() * self.element_bytes
            || bytes * tiling.block_depth <= self.cpu.l1_bytes as i64
        {
            0.0
        } else {
            self.figures.at_stride(self.figures.strided_vector_cycles, bytes)
        }
    }

    fn far_cycles(&self, elements: i64) -> f64 {
        self.figures.far_cycles(elements * self.element_bytes)
    }
}
