//! How a product is cut up, and what the kernel asks of a multiply instruction.

use std::fmt::{self, Display, Formatter};

use millstream_kernel::{Builder, Reg};

use super::cooperative::Cooperative;
use super::epilogue::{Epilogue, ResultTile};
use super::fma::Fma;
use super::mma::Mma;
use super::problem::Problem;
use crate::nest::Nest;
use crate::schedule::choice::split_k;
use crate::schedule::gpu::tile::{Copies, Layout, Tile};

/// An instruction, and how a group's threads share a tile of the result with it. It prints the latter.
pub trait Multiply: Display {
    fn name(&self) -> &'static str;

    fn threads(&self) -> usize;

    /// The rows and the columns of a group's results.
    fn tile(&self) -> [usize; 2];

    /// How it wants this depth of the left operand (side 0) or of the right one (side 1).
    fn layout(&self, problem: &Problem, side: usize, depth: usize) -> Layout;

    /// Whether the right operand must first be copied, as `rounded.rs` does.
    fn reads_rounded_copy(&self, _: &Problem) -> bool {
        false
    }

    fn feed(&self, problem: &Problem, tiling: &Tiling) -> Feed;

    /// The sizes that decide the order of its sums, beside the parts of split-K.
    fn sum_order(&self, _: &Nest, _: &Tiling) -> Vec<usize> {
        Vec::new()
    }

    /// The shared memory that `finish` needs. It is the stages' own, as those are done by then.
    fn result_words(&self, epilogue: &Epilogue) -> usize;

    /// A thread's sums at the start.
    fn zeros(&self, b: &mut Builder, problem: &Problem) -> Vec<Reg>;

    /// Adds the product of a stage's tiles to them.
    fn add_product(&self, b: &mut Builder, stage: &Stage, sums: &[Reg]) -> Vec<Reg>;

    /// Hands them to the epilogue.
    fn finish(&self, b: &mut Builder, epilogue: &Epilogue, place: &ResultTile, sums: &[Reg]);
}

/// Every `Multiply`, as a value that compares and hashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Instruction {
    Fma(Fma),
    Cooperative(Cooperative),
    Mma(Mma),
}

/// How tiles reach the stages.
pub enum Feed {
    /// `overlap` batches of products are left running while the next is started.
    Copies { copies: Copies, overlap: usize },
    /// Through registers, a round ahead. The last round is either written out, or fetches its own
    /// tiles again, which is cheaper than a branch. A sum takes in at most `longest_run` products
    /// before it joins a second one.
    Registers { peels_last: bool, longest_run: i64 },
}

/// One round's operands.
pub struct Stage<'a> {
    pub problem: &'a Problem,
    pub tiles: [Tile; 2],
    pub depth: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    pub(super) instruction: Instruction,
    /// How much of the summed axis a stage holds.
    pub(super) depth: usize,
    pub(super) stages: usize,
    /// Groups that share one tile of the result, each with a part of the summed axis.
    pub(super) splits: usize,
    /// The stages' worth that each of those goes through.
    pub(super) rounds: usize,
    /// The groups that a multiprocessor should hold at once, or zero.
    pub(super) resident: usize,
}

impl Tiling {
    /// With two stages, and without the splits that would have nothing to sum.
    pub(super) fn new(
        problem: &Problem,
        instruction: Instruction,
        depth: usize,
        splits: usize,
    ) -> Self {
        let rounds = problem.k.extent().div_ceil(depth * splits);
        let splits = problem.k.extent().div_ceil(depth * rounds);
        Self { instruction, depth, stages: rounds.min(2), splits, rounds, resident: 0 }
    }

    /// Whether each sum takes the same steps of the same instruction, and is joined from the same parts.
    pub fn has_bits_of(&self, other: &Self, nest: &Nest) -> bool {
        let [own, other] = [self, other].map(|it| {
            let multiply = it.multiply();
            (multiply.name(), it.splits, it.rounds * it.depth, multiply.sum_order(nest, it))
        });
        own == other
    }

    pub(super) fn multiply(&self) -> &dyn Multiply {
        match &self.instruction {
            Instruction::Fma(it) => it,
            Instruction::Cooperative(it) => it,
            Instruction::Mma(it) => it,
        }
    }

    pub(super) fn tile(&self) -> [usize; 2] {
        self.multiply().tile()
    }

    pub(super) fn layouts(&self, problem: &Problem) -> [Layout; 2] {
        [0, 1].map(|side| self.multiply().layout(problem, side, self.depth))
    }

    pub(super) fn stage_words(&self, problem: &Problem) -> usize {
        self.layouts(problem).iter().map(|layout| layout.words()).sum()
    }

    /// The tiles of the result, down and across.
    pub(super) fn tiles(&self, problem: &Problem) -> [usize; 2] {
        let [rows, columns] = self.tile();
        [problem.m.extent().div_ceil(rows), problem.n.extent().div_ceil(columns)]
    }

    pub(super) fn groups(&self, problem: &Problem) -> usize {
        self.tiles(problem).iter().product::<usize>() * problem.batch.extent() * self.splits
    }

    /// The bytes that a group fetches in a round.
    pub(super) fn fetched_bytes(&self, problem: &Problem) -> usize {
        let [rows, columns] = self.tile();
        let width = rows.min(problem.m.extent()) + columns.min(problem.n.extent());
        width * self.depth * problem.element().bytes()
    }
}

impl Display for Tiling {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let (Self { depth, stages, .. }, multiply) = (self, self.multiply());
        let (name, [rows, columns], split) = (multiply.name(), self.tile(), split_k(self.splits));
        write!(f, "{name} tile {rows}x{columns}x{depth}{split}, {multiply}, {stages} stages")
    }
}
