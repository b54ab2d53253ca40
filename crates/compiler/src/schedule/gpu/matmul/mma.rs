//! Products on NVIDIA's tensor cores, by `mma` or by `wgmma`, from tiles that are copied ahead.
//!
//! Each tile shape of a fixed list is tried with each count of split-K parts. One that does not fit shared
//! memory or the registers is dropped. The rest get an estimate: the longer of a multiprocessor's whole share
//! of the work and of one group's wait for memory, with the launches before and after.
//!
//! Nothing is timed. The estimate's constants come from one H100, and other cards only change the limits.

use std::fmt::{self, Display, Formatter};

use itertools::{Itertools, iproduct};
use millstream_kernel::{Builder, Reg, Scalar, scalar};

use super::epilogue::{BYTES_IN_FLIGHT, Epilogue, ResultTile, Spill};
use super::problem::Problem;
use super::tiling::{Feed, Instruction, Multiply, Stage, Tiling};
use crate::nest::Nest;
use crate::schedule::Candidate;
use crate::schedule::choice::fastest;
use crate::schedule::gpu::tile::mma::{self, BLOCK_ROWS, Factor, Rows, SUBGROUP, step_depth};
use crate::schedule::gpu::tile::{Copies, Format, Layout, SHARED, advance, divide};
use crate::target::Gpu;
use crate::target::TensorCores::{self, Asynchronous, Synchronous};

/// What a group computes, and how its subgroups share that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mma {
    cores: TensorCores,
    rows: usize,
    columns: usize,
    /// The subgroups along the rows, the columns and the summed axis.
    subgroups: [usize; 3],
    /// How many tiles of each operand are held, if there is room.
    stages: usize,
}

const fn shape(
    cores: TensorCores,
    [rows, columns]: [usize; 2],
    subgroups: [usize; 3],
    stages: usize,
) -> Mma {
    Mma { cores, rows, columns, subgroups, stages }
}

const SHAPES: [Mma; 21] = [
    shape(Asynchronous, [128, 256], [8, 1, 1], 4),
    shape(Asynchronous, [256, 128], [8, 1, 1], 4),
    shape(Asynchronous, [128, 128], [8, 1, 1], 3),
    shape(Asynchronous, [128, 128], [8, 1, 1], 6),
    shape(Asynchronous, [128, 64], [4, 1, 1], 3),
    shape(Asynchronous, [128, 64], [8, 1, 1], 4),
    shape(Asynchronous, [128, 32], [8, 1, 1], 3),
    shape(Asynchronous, [128, 16], [8, 1, 1], 3),
    shape(Asynchronous, [64, 128], [4, 1, 1], 4),
    shape(Asynchronous, [64, 64], [4, 1, 1], 4),
    shape(Asynchronous, [64, 32], [4, 1, 1], 6),
    shape(Synchronous, [128, 128], [2, 4, 1], 3),
    shape(Synchronous, [128, 64], [4, 2, 1], 4),
    shape(Synchronous, [128, 32], [4, 1, 1], 3),
    shape(Synchronous, [128, 16], [4, 1, 1], 3),
    shape(Synchronous, [64, 64], [2, 2, 1], 4),
    shape(Synchronous, [64, 32], [2, 1, 4], 4),
    shape(Synchronous, [32, 32], [1, 1, 8], 3),
    shape(Synchronous, [32, 16], [1, 1, 8], 4),
    shape(Synchronous, [16, 128], [1, 4, 1], 4),
    shape(Synchronous, [16, 16], [1, 1, 8], 4),
];

/// The most steps that a subgroup takes through one stage.
const STAGE_STEPS: usize = 4;
/// The shortest part that a sum is split into.
const LEAST_SPLIT: usize = 128;
/// What a thread needs beside its sums.
const SPARE_REGISTERS: usize = 50;
/// What a block's rounded rows add to that.
const FRAGMENT_REGISTERS: usize = 14;

pub fn tilings(
    problem: &Problem,
    gpu: &Gpu,
    is_allowed: impl Fn(&Tiling) -> bool,
    most: usize,
) -> Vec<Candidate<Tiling>> {
    let Some(cores) = gpu.tensor_cores.filter(|_| problem.suits_tensor_cores()) else {
        return Vec::new();
    };
    let shapes = SHAPES.into_iter().filter(|shape| cores == Asynchronous || cores == shape.cores);
    let epilogue = &Epilogue::new(problem);
    let all = iproduct!(shapes, problem.splits(gpu, LEAST_SPLIT, 12));
    let estimates = all.filter_map(|(shape, splits)| {
        let (shape, tiling) = shape.fit(problem, epilogue, gpu, splits)?;
        is_allowed(&tiling).then(|| (tiling, shape.cycles(&tiling, problem, epilogue, gpu) as f64))
    });
    // Near counts of splits round to the same one, and few rounds leave stages unused.
    fastest(estimates.unique_by(|(it, _)| (it.instruction, it.splits)), most)
}

impl Mma {
    /// The shape with the stages that it can have, and its tiling.
    fn fit(
        mut self,
        problem: &Problem,
        epilogue: &Epilogue,
        gpu: &Gpu,
        splits: usize,
    ) -> Option<(Self, Tiling)> {
        let least = step_depth(problem.element()) * self.subgroups[2];
        let depth = problem.k.extent().next_power_of_two().clamp(least, least * STAGE_STEPS);
        let tiling = Tiling::new(problem, Instruction::Mma(self), depth, splits);
        let stage_bytes = 4 * tiling.stage_words(problem);
        // A thread waits for what its prologue loads, so further stages would only take room.
        let useful = if problem.has_prologue() { tiling.stages } else { tiling.rounds };
        self.stages = self.stages.min(useful).min(gpu.shared_bytes / stage_bytes);
        let bytes = (self.stages * stage_bytes).max(4 * self.result_words(epilogue));
        let held = if self.reads_rounded_copy(problem) { self.blocks() } else { 0 };
        let registers = self.sums_per_thread() + FRAGMENT_REGISTERS * held + SPARE_REGISTERS;
        let resident = mma::resident_groups(gpu, self.threads(), registers, bytes);
        let fits = resident > 0 && self.stages >= tiling.stages;
        let (instruction, stages) = (Instruction::Mma(self), self.stages);
        fits.then_some((self, Tiling { instruction, stages, resident, ..tiling }))
    }

    /// The blocks that a subgroup sums.
    fn blocks(&self) -> usize {
        self.rows / (self.subgroups[0] * BLOCK_ROWS)
    }

    fn block_columns(&self) -> usize {
        self.columns / self.subgroups[1]
    }

    fn sums_per_thread(&self) -> usize {
        self.blocks() * self.block_columns() / 2
    }

    /// The batches of products that are left running while the next is started.
    fn overlap(&self, problem: &Problem) -> usize {
        let holds_registers = self.reads_rounded_copy(problem);
        usize::from(self.cores == Asynchronous && self.stages > 3 && !holds_registers)
    }

    /// How many stages are fetched before they are needed.
    fn lead(&self, problem: &Problem, rounds: usize) -> usize {
        if rounds <= self.stages { rounds } else { self.stages - 1 - self.overlap(problem) }
    }

    fn cycles(&self, tiling: &Tiling, problem: &Problem, epilogue: &Epilogue, gpu: &Gpu) -> usize {
        /// Before a group's first product, and for a round's barrier or its wait for the cores.
        const START_CYCLES: usize = 2000;
        const WAIT_CYCLES: usize = 100;
        /// What a multiprocessor does in a cycle of an epilogue.
        const INSTRUCTIONS_PER_CYCLE: usize = 100;
        const SPILLED_PER_CYCLE: usize = 16;
        let (Tiling { depth, rounds, splits, resident, .. }, figures) = (*tiling, gpu.figures);
        let (area, size) = (self.rows * self.columns, problem.element().bytes());
        let products_per_cycle = match self.cores {
            Asynchronous => 2 * 1900.min(24 * self.columns) / size,
            // An f32 takes twice the instructions, and as many again to round.
            Synchronous => 4400.min(1400 + 60 * self.sums_per_thread()) / (size * size),
        };
        let round = (area * depth / products_per_cycle)
            .max(tiling.fetched_bytes(problem) / figures.cache_bytes_per_cycle);

        let arithmetic = |elements: usize| elements * epilogue.cost / INSTRUCTIONS_PER_CYCLE;
        let traffic = |elements: usize| {
            elements * (epilogue.loaded + epilogue.stored) / figures.memory_bytes_per_cycle
        };
        let (mut ending, mut waiting, mut launches) =
            (area * self.subgroups[2] / SPILLED_PER_CYCLE, 0, 0);
        if splits == 1 {
            let turns_of_loads =
                (area * epilogue.loaded).div_ceil(self.threads() * BYTES_IN_FLIGHT);
            ending += arithmetic(area);
            waiting = turns_of_loads * figures.fetch_cycles + traffic(area) / 2;
        } else {
            let share = problem.results() / gpu.multiprocessors;
            launches +=
                figures.launch_cycles + share * splits / 2 + arithmetic(share).max(traffic(share));
        }
        if self.reads_rounded_copy(problem) {
            let right = problem.batch.extent() * problem.n.extent() * problem.k.extent();
            let share = 2 * size * right / gpu.multiprocessors;
            launches += figures.launch_cycles + share / figures.memory_bytes_per_cycle;
        }

        let turns = tiling.groups(problem).div_ceil(gpu.multiprocessors);
        let busy = START_CYCLES + turns * (rounds * round + ending);
        let paced = (round + WAIT_CYCLES * (2 - self.overlap(problem)))
            .max(figures.fetch_cycles / self.lead(problem, rounds));
        let alone = START_CYCLES + rounds * paced + ending + waiting;
        launches + busy.max(turns.div_ceil(resident) * alone)
    }

    /// This subgroup's position along the rows, the columns and the summed axis.
    fn position(&self, b: &mut Builder) -> [Reg; 3] {
        let thread = b.thread(Scalar::I32);
        let (mut rest, _) = divide(b, thread, SUBGROUP);
        self.subgroups.map(|count| {
            let position;
            (rest, position) = divide(b, rest, count);
            position
        })
    }

    /// Sums that are whole pass through already rounded, if they can.
    fn spill(&self, epilogue: &Epilogue) -> Spill {
        let Self { rows, columns, subgroups: [.., layers], .. } = *self;
        Spill { rows, columns, layers, rounded: epilogue.rounded.filter(|_| layers == 1) }
    }
}

impl Display for Mma {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{} warps", self.subgroups.iter().format("x"))
    }
}

impl Multiply for Mma {
    fn name(&self) -> &'static str {
        if self.cores == Asynchronous { "wgmma" } else { "mma" }
    }

    fn threads(&self) -> usize {
        self.subgroups.iter().product::<usize>() * SUBGROUP
    }

    fn tile(&self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    fn layout(&self, problem: &Problem, side: usize, depth: usize) -> Layout {
        let (operand, size) = (&problem.operands[side], [self.tile()[side], depth]);
        let layout = operand.layout(&problem.nest.exprs, Format::Swizzled, size);
        let is_copy = side == 1 && self.reads_rounded_copy(problem);
        if is_copy {
            Layout { rows: size[0], columns: depth, transposed: false, ..layout }
        } else {
            layout
        }
    }

    /// `wgmma` would neither round f32 nor take it transposed. The left operand is rounded in registers.
    fn reads_rounded_copy(&self, problem: &Problem) -> bool {
        self.cores == Asynchronous && problem.element() == Scalar::F32
    }

    fn feed(&self, problem: &Problem, tiling: &Tiling) -> Feed {
        let copies = Copies { cores: self.cores, lead: self.lead(problem, tiling.rounds) };
        Feed::Copies { copies, overlap: self.overlap(problem) }
    }

    fn sum_order(&self, nest: &Nest, tiling: &Tiling) -> Vec<usize> {
        let layers = (self.subgroups[2] > 1).then_some([self.subgroups[2], tiling.depth]);
        // Columns are summed thread by thread, in an order that the tile decides.
        let tile =
            nest.has_epilogue_reduction().then_some([self.rows, self.columns, self.threads()]);
        layers.into_iter().flatten().chain(tile.into_iter().flatten()).collect()
    }

    fn result_words(&self, epilogue: &Epilogue) -> usize {
        self.spill(epilogue).words() + epilogue.reduction_words(self.threads(), self.columns)
    }

    fn zeros(&self, b: &mut Builder, _: &Problem) -> Vec<Reg> {
        (0..self.blocks()).map(|_| mma::empty_block(b, self.block_columns())).collect()
    }

    fn add_product(&self, b: &mut Builder, stage: &Stage, blocks: &[Reg]) -> Vec<Reg> {
        let steps = stage.depth / self.subgroups[2] / step_depth(stage.problem.element());
        let position = self.position(b);
        let first_step = b.mul_int(position[2], steps as i64);
        let [left, right] = [(0, BLOCK_ROWS), (1, self.block_columns())].map(|(side, width)| {
            let free = (b.mul_int(position[side], width as i64), 0);
            Factor { free, first_step, ..Factor::new(b, stage.tiles[side]) }
        });
        let rows = (0..self.rows).step_by(self.subgroups[0] * BLOCK_ROWS);
        let rows = rows.map(|first| left.further(first)).map(|left| {
            if !self.reads_rounded_copy(stage.problem) {
                return Rows::Shared(left);
            }
            Rows::Fragments((0..steps).map(|step| left.fragments(b, step, true)).collect())
        });
        let rows = rows.collect_vec();
        mma::begin(b, self.cores);
        let blocks = mma::multiply(b, self.cores, (&rows, right), steps, blocks);
        mma::commit(b, self.cores);
        blocks
    }

    fn finish(&self, b: &mut Builder, epilogue: &Epilogue, place: &ResultTile, blocks: &[Reg]) {
        b.barrier();
        let (spill, position, (row, column)) =
            (self.spill(epilogue), self.position(b), mma::seat(b));
        let row = advance(b, row, position[0], BLOCK_ROWS);
        let column = advance(b, column, position[1], self.block_columns());
        let word = spill.offset(b, [row, column]);
        let word = advance(b, word, position[2], spill.layer_words());
        for (number, &block) in blocks.iter().enumerate() {
            for pair in 0..usize::from(b.lanes_of(block)) / 2 {
                let row = number * self.subgroups[0] * BLOCK_ROWS + pair % 2 * 8;
                let offset = row * spill.pitch() + pair / 2 * 8 / spill.per_word();
                let mut sums = b.slice(block, 2 * pair as u16, 2);
                if let Some((_, dtype)) = spill.rounded {
                    sums = b.convert(sums, scalar::storage(dtype));
                }
                let (index, words) = (b.add_int(word, offset as i64), b.bitcast(sums, Scalar::U32));
                b.store(SHARED, index, words, None);
            }
        }
        b.barrier();
        epilogue.store_spilled(b, place, spill);
    }
}
