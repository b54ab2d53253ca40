//! Products by multiply-adds, for every type and every GPU. Each thread sums a block of results in
//! registers, from vectors of operands that were widened when they were staged.
//!
//! A rule gives the first tiling, and its neighbours follow it with no estimate.

use std::fmt::{self, Display, Formatter};

use itertools::{Itertools, iproduct};
use millstream_graph::DType;
use millstream_kernel::{Builder, Reg, Scalar, scalar};

use super::epilogue::{Epilogue, ResultTile};
use super::problem::Problem;
use super::tiling::{Feed, Instruction, Multiply, Stage, Tiling};
use crate::nest::Nest;
use crate::schedule::gpu::tile::{Format, Layout, divide};
use crate::schedule::{Candidate, multiply_add};
use crate::target::Gpu;

/// With a shorter side than this, or a shorter sum, a tile saves little over a plain reduction.
const SHORTEST_SIDE: usize = 8;
const SHORTEST_SUM: usize = 4;
/// A thread with up to this many results has registers to spare.
const SMALL_BLOCK: usize = 16;
/// The most products that a sum takes in, one after another: in a small block, and in one whose
/// second set of sums spills, which costs a sixth of its speed.
const LONGEST_RUNS: [i64; 2] = [1 << 12, 1 << 14];
/// Groups that hide each other's barriers on a multiprocessor, and the shared memory that allows so many.
const RESIDENT_GROUPS: usize = 2;
const MOST_SHARED_BYTES: usize = 48 << 10;
/// The depth of a large block's stage. A small one takes twice as much.
const DEPTH: usize = 8;
/// The shortest part that split-K leaves: in rounds, and in elements while the depth is not known.
const LEAST_SPLIT_ROUNDS: usize = 8;
const LEAST_SPLIT: usize = 256;

/// Each pair is for the result's rows and its columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fma {
    threads: [usize; 2],
    /// The results that a thread has.
    block: [usize; 2],
}

pub fn tilings(problem: &Problem, gpu: &Gpu) -> Vec<Candidate<Tiling>> {
    let [m, n, k] = [&problem.m, &problem.n, &problem.k].map(|axis| axis.extent());
    if m.min(n) < SHORTEST_SIDE || k < SHORTEST_SUM || problem.dtype() == DType::Bool {
        return Vec::new();
    }
    let best = Fma::choose(problem, gpu);
    let deepest = if best.is_small() { 2 * DEPTH } else { DEPTH };
    let depths = [deepest, DEPTH, DEPTH / 2, DEPTH / 4];
    let Some(depth) = depths.into_iter().find(|&depth| best.fits(problem, gpu, depth)) else {
        return Vec::new();
    };
    let depth = depth.min(k.next_power_of_two());
    let wanted =
        RESIDENT_GROUPS * gpu.multiprocessors / best.tiling(problem, depth, 1).groups(problem);
    let splits = wanted.min(k.div_ceil(depth) / LEAST_SPLIT_ROUNDS);
    let splits = if splits > 2 && problem.can_split() { splits } else { 1 };

    // Those that keep the depth and the splits come first, as they also keep the order of the sums.
    let near = |size: usize| [size, size / 2, 2 * size];
    let other_depth = (3 * DEPTH - deepest).min(k.next_power_of_two());
    let all = iproduct!([depth, other_depth], near(best.block[0]), near(best.block[1]));
    let all = all.map(|(depth, down, across)| (Fma { block: [down, across], ..best }, depth));
    let suits = |&(fma, depth): &(Fma, usize)| {
        fma.block.iter().all(|side| (1..=longest_block(problem)).contains(side))
            && fma.block[0].max(fma.block[1]) <= 2 * fma.block[0].min(fma.block[1])
            && fma.fits(problem, gpu, depth)
    };
    let all = [(best, depth)].into_iter().chain(all.filter(suits)).unique();
    all.map(|(fma, depth)| Candidate::by_rule(fma.tiling(problem, depth, splits))).collect()
}

/// The most results that a thread has registers for, along one side.
fn longest_block(problem: &Problem) -> usize {
    if scalar::carrier(problem.dtype()).bytes() > 4 { 4 } else { 8 }
}

impl Fma {
    /// Threads, and then results, go in turn to whichever side has the more left to cover.
    fn choose(problem: &Problem, gpu: &Gpu) -> Self {
        let lengths = [&problem.m, &problem.n].map(|axis| axis.extent().next_power_of_two());
        let roomier =
            |[rows, columns]: [usize; 2]| usize::from(lengths[1] / columns >= lengths[0] / rows);
        let mut fma = Self { threads: [1; 2], block: [1; 2] };
        for _ in 0..gpu.group_threads().ilog2() {
            let side = usize::from(fma.threads[1] <= fma.threads[0]);
            let side =
                if fma.threads[side] * 4 < lengths[side] { side } else { roomier(fma.tile()) };
            fma.threads[side] *= 2;
        }
        loop {
            let (tile, most) = (fma.tile(), longest_block(problem));
            let side = usize::from(tile[1] <= tile[0]);
            let side = if tile[side] < lengths[side] { side } else { roomier(tile) };
            let side = if fma.block[side] < most { side } else { 1 - side };
            let mut larger = fma;
            larger.block[side] *= 2;
            let splits = if larger.block[side] <= 4 { problem.k.extent() / LEAST_SPLIT } else { 1 };
            let groups = larger.tiling(problem, DEPTH, 1).groups(problem) * splits.max(1);
            if fma.block[side] == most
                || tile[side] >= lengths[side]
                || groups < gpu.multiprocessors
                || !larger.fits(problem, gpu, DEPTH)
            {
                return fma;
            }
            fma = larger;
        }
    }

    fn tiling(self, problem: &Problem, depth: usize, splits: usize) -> Tiling {
        let tiling = Tiling::new(problem, Instruction::Fma(self), depth, splits);
        Tiling { resident: RESIDENT_GROUPS, ..tiling }
    }

    fn fits(self, problem: &Problem, gpu: &Gpu, depth: usize) -> bool {
        let words = 2 * self.tiling(problem, depth, 1).stage_words(problem);
        words * scalar::carrier(problem.dtype()).bytes() <= gpu.shared_bytes.min(MOST_SHARED_BYTES)
    }

    fn is_small(self) -> bool {
        self.block[0] * self.block[1] <= SMALL_BLOCK
    }

    /// A thread's block is runs of this length, with those of the other threads between them.
    fn run(self, side: usize) -> usize {
        self.block[side].min(4)
    }

    /// Where each of the thread's runs starts in the tile.
    fn starts(self, b: &mut Builder, side: usize) -> Vec<Reg> {
        let (run, thread) = (self.run(side), b.thread(Scalar::I32));
        let own: [Reg; 2] = divide(b, thread, self.threads[1]).into();
        let first = b.mul_int(own[side], run as i64);
        let offsets = (0..self.tile()[side]).step_by(run * self.threads[side]);
        offsets.map(|offset| b.add_int(first, offset as i64)).collect()
    }
}

impl Display for Fma {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}x{} for each thread", self.block[0], self.block[1])
    }
}

impl Multiply for Fma {
    fn name(&self) -> &'static str {
        "fma"
    }

    fn threads(&self) -> usize {
        self.threads[0] * self.threads[1]
    }

    fn tile(&self) -> [usize; 2] {
        [0, 1].map(|side| self.threads[side] * self.block[side])
    }

    fn layout(&self, problem: &Problem, side: usize, depth: usize) -> Layout {
        let format = Format::Widened(problem.dtype());
        problem.operands[side].layout(&problem.nest.exprs, format, [self.tile()[side], depth])
    }

    fn feed(&self, _: &Problem, _: &Tiling) -> Feed {
        let longest_run = LONGEST_RUNS[usize::from(!self.is_small())];
        Feed::Registers { peels_last: false, longest_run }
    }

    fn sum_order(&self, _: &Nest, tiling: &Tiling) -> Vec<usize> {
        let is_one_run = (tiling.rounds * tiling.depth) as i64 <= LONGEST_RUNS[0];
        if is_one_run { Vec::new() } else { vec![tiling.depth, self.is_small().into()] }
    }

    fn result_words(&self, _: &Epilogue) -> usize {
        0
    }

    /// The block's rows, each as a list of runs.
    fn zeros(&self, b: &mut Builder, problem: &Problem) -> Vec<Reg> {
        let zero = b.zero(scalar::carrier(problem.dtype()).lanes(self.run(1) as u16));
        vec![zero; self.block[0] * self.block[1] / self.run(1)]
    }

    fn add_product(&self, b: &mut Builder, stage: &Stage, sums: &[Reg]) -> Vec<Reg> {
        let (starts, mut sums) = ([0, 1].map(|side| self.starts(b, side)), sums.to_vec());
        for k in 0..stage.depth {
            let [left, right] = [0, 1].map(|side| {
                let tile = stage.tiles[side];
                let row = b.add_int(tile.start, (k * tile.layout.pitch()) as i64);
                let load = |&start| {
                    let index = b.add(row, start);
                    b.load(tile.memory, index, self.run(side) as u16, None)
                };
                starts[side].iter().map(load).collect_vec()
            });
            let factors = iproduct!(left, 0..self.run(0) as u16, right);
            for (sum, (left, lane, right)) in sums.iter_mut().zip(factors) {
                let left = b.extract(left, lane);
                *sum = multiply_add(b, stage.problem.dtype(), left, right, *sum);
            }
        }
        sums
    }

    fn finish(&self, b: &mut Builder, epilogue: &Epilogue, place: &ResultTile, sums: &[Reg]) {
        let [rows, columns] = [0, 1].map(|side| self.starts(b, side));
        for (&sums, (row, lower, column)) in
            sums.iter().zip(iproduct!(rows, 0..self.run(0), columns))
        {
            let row = b.add_int(row, lower as i64);
            epilogue.store_run(b, place, [row, column], sums);
        }
    }
}
