//! Products of 16-bit floats on cooperative matrices, which are all that portable interfaces show
//! of tensor cores. Their elements can only be reached through shared memory, so the sums come back
//! through it, a slab of rows at a time.
//!
//! Every tiling that fits is given an estimate. Nothing is timed.

use std::fmt::{self, Display, Formatter};

use itertools::{Itertools, iproduct};
use millstream_kernel::tensor::{MatrixOp, Rows};
use millstream_kernel::{Builder, Reg, Scalar};

use super::epilogue::{Epilogue, ResultTile, Spill};
use super::problem::Problem;
use super::tiling::{Feed, Instruction, Multiply, Stage, Tiling};
use crate::schedule::Candidate;
use crate::schedule::choice::fastest;
use crate::schedule::gpu::tile::{Format, LOCAL, Layout, advance, divide};
use crate::target::{Gpu, Matrices};

/// The most that a thread holds of the sums, and of the operands that it fetches ahead.
const MOST_SUMS: usize = 64;
const MOST_FETCHED: usize = 48;
/// The shortest part that a sum is split into.
const LEAST_SPLIT: usize = 256;
const SUBGROUPS: [[usize; 2]; 8] = [[2, 4], [4, 2], [8, 1], [1, 8], [2, 2], [4, 1], [1, 4], [2, 1]];

/// Each pair is for the result's rows and its columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cooperative {
    matrices: Matrices,
    subgroups: [usize; 2],
    /// The matrices that a subgroup sums.
    blocks: [usize; 2],
    /// The rows of those that it puts in one slab.
    slab: usize,
}

pub fn tilings(problem: &Problem, gpu: &Gpu, most: usize) -> Vec<Candidate<Tiling>> {
    let has_type = |it: &Matrices| {
        problem.element() == Scalar::F16 || problem.element() == Scalar::Bf16 && it.bfloat16
    };
    let Some(matrices) = gpu.matrices.filter(|it| has_type(it) && problem.suits_tensor_cores())
    else {
        return Vec::new();
    };
    let shapes =
        iproduct!(SUBGROUPS, [4, 2, 1], [4, 2, 1]).filter_map(|(subgroups, down, across)| {
            let with_slab =
                |slab| Cooperative { matrices, subgroups, blocks: [down, across], slab };
            let fits =
                |it: &Cooperative| it.slab <= down && 4 * it.spill().words() <= gpu.shared_bytes;
            [4, 2, 1].map(with_slab).into_iter().find(fits)
        });
    let all = iproduct!(shapes, [1, 2, 4, 8], problem.splits(gpu, LEAST_SPLIT, 4));
    let estimates = all.filter_map(|(shape, steps, splits)| {
        let tiling =
            Tiling::new(problem, Instruction::Cooperative(shape), steps * matrices.size, splits);
        shape
            .fits(problem, &tiling, gpu)
            .then(|| (tiling, shape.cycles(problem, &tiling, gpu) as f64))
    });
    fastest(estimates.dedup(), most)
}

impl Cooperative {
    fn fits(&self, problem: &Problem, tiling: &Tiling, gpu: &Gpu) -> bool {
        let ([rows, columns], threads) = (self.tile(), self.threads());
        threads as i64 <= gpu.group_threads()
            && threads >= columns.max(rows / 2).max(tiling.depth / 2)
            && rows * columns <= MOST_SUMS * threads
            && (rows + columns) * tiling.depth <= MOST_FETCHED * threads
            && 4 * tiling.stages * tiling.stage_words(problem) <= gpu.shared_bytes
    }

    fn cycles(&self, problem: &Problem, tiling: &Tiling, gpu: &Gpu) -> usize {
        const PRODUCTS_PER_CYCLE: usize = 1200;
        const SHARED_BYTES_PER_CYCLE: usize = 100;
        const RESULTS_PER_CYCLE: usize = 8;
        /// What a round's barrier takes, and what the epilogue takes for the smallest tile.
        const ROUND_CYCLES: usize = 40;
        const ENDING_CYCLES: usize = 200;
        /// What a thread needs beside its sums.
        const SPARE_REGISTERS: usize = 64;
        let (Tiling { depth, rounds, splits, .. }, figures) = (*tiling, gpu.figures);
        let [rows, columns] = self.tile();
        let shared =
            2 * depth * (rows * (1 + self.subgroups[1]) + columns * (1 + self.subgroups[0]));
        let round = ROUND_CYCLES
            + (rows * columns * depth / PRODUCTS_PER_CYCLE)
                .max(shared / SHARED_BYTES_PER_CYCLE)
                .max(tiling.fetched_bytes(problem) / figures.cache_bytes_per_cycle);
        let ending = ENDING_CYCLES + rows * columns / RESULTS_PER_CYCLE;

        let turns = tiling.groups(problem).div_ceil(gpu.multiprocessors);
        let resident = figures.registers / (rows * columns + SPARE_REGISTERS * self.threads());
        let alone = (rounds + 1) * (round / 2 + figures.fetch_cycles).max(round) + ending;
        let partial = 4 * problem.results() * splits;
        let joining =
            figures.launch_cycles + partial / figures.memory_bytes_per_cycle / gpu.multiprocessors;
        (turns * (rounds * round + ending)).max(turns.div_ceil(resident.clamp(1, 4)) * alone)
            + if splits > 1 { joining } else { 0 }
    }

    fn spill(&self) -> Spill {
        let rows = self.slab * self.subgroups[0] * self.matrices.size;
        Spill { rows, columns: self.tile()[1], layers: 1, rounded: None }
    }

    /// Where one of this subgroup's matrices starts in the tile. Those of the others come before its next.
    fn start(&self, b: &mut Builder, side: usize, block: usize) -> Reg {
        let (Matrices { size, threads, .. }, thread) = (self.matrices, b.thread(Scalar::I32));
        let (subgroup, _) = divide(b, thread, threads);
        let own: [Reg; 2] = divide(b, subgroup, self.subgroups[1]).into();
        let first = b.mul_int(own[side], size as i64);
        b.add_int(first, (block * self.subgroups[side] * size) as i64)
    }

    fn load(&self, b: &mut Builder, stage: &Stage, side: usize, block: usize, k: usize) -> Reg {
        let tile = stage.tiles[side];
        let corner = [self.start(b, side, block), b.int(Scalar::I32, k as i64)];
        let within = tile.layout.offset(b, stage.problem.operands[side].arrange(corner));
        let op = MatrixOp::Load {
            from: Rows { local: LOCAL, pitch: tile.layout.pitch() as u32 },
            size: self.matrices.size as u8,
            input: tile.layout.element,
            is_left: side == 0,
            transposed: tile.layout.transposed == (side == 0),
        };
        let index = b.add(tile.start, within);
        b.matrix(op, &[index])
    }
}

impl Display for Cooperative {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{} subgroups", self.subgroups.iter().format("x"))
    }
}

impl Multiply for Cooperative {
    fn name(&self) -> &'static str {
        "cooperative matrix"
    }

    fn threads(&self) -> usize {
        self.subgroups[0] * self.subgroups[1] * self.matrices.threads
    }

    fn tile(&self) -> [usize; 2] {
        [0, 1].map(|side| self.subgroups[side] * self.blocks[side] * self.matrices.size)
    }

    fn layout(&self, problem: &Problem, side: usize, depth: usize) -> Layout {
        let size = [self.tile()[side], depth];
        problem.operands[side].layout(&problem.nest.exprs, Format::Padded, size)
    }

    fn feed(&self, _: &Problem, _: &Tiling) -> Feed {
        Feed::Registers { peels_last: true, longest_run: i64::MAX }
    }

    fn result_words(&self, _: &Epilogue) -> usize {
        self.spill().words()
    }

    /// The subgroup's matrices, row by row.
    fn zeros(&self, b: &mut Builder, _: &Problem) -> Vec<Reg> {
        let zero = MatrixOp::Zero { size: self.matrices.size as u8 };
        (0..self.blocks[0] * self.blocks[1]).map(|_| b.matrix(zero, &[])).collect()
    }

    fn add_product(&self, b: &mut Builder, stage: &Stage, sums: &[Reg]) -> Vec<Reg> {
        let mut sums = sums.to_vec();
        for k in (0..stage.depth).step_by(self.matrices.size) {
            let [left, right] = [0, 1].map(|side| {
                let load = |block| self.load(b, stage, side, block, k);
                (0..self.blocks[side]).map(load).collect_vec()
            });
            for (sum, (left, right)) in sums.iter_mut().zip(iproduct!(left, right)) {
                *sum = b.matrix(MatrixOp::MultiplyAdd, &[left, right, *sum]);
            }
        }
        sums
    }

    fn finish(&self, b: &mut Builder, epilogue: &Epilogue, place: &ResultTile, sums: &[Reg]) {
        let (spill, mut place) = (self.spill(), place.clone());
        let to = Rows { local: LOCAL, pitch: spill.pitch() as u32 };
        for slab in sums.chunks(self.slab * self.blocks[1]) {
            b.barrier();
            for (&sum, (down, across)) in
                slab.iter().zip(iproduct!(0..self.slab, 0..self.blocks[1]))
            {
                let (row, column) = (self.start(b, 0, down), self.start(b, 1, across));
                let index = advance(b, column, row, spill.pitch());
                b.store_matrix(to, index, sum);
            }
            b.barrier();
            epilogue.store_spilled(b, &place, spill);
            place.first[0] = b.add_int(place.first[0], spill.rows as i64);
        }
    }
}
