//! The block of sums that stays in registers.

use millstream_kernel::{Builder, Memory, Reg};

use super::product::Product;
use crate::schedule::Evaluator;
use crate::target::Cpu;

/// More rows than this gain nothing, and lengthen the code.
const MAX_ROWS: i64 = 16;

/// Its sums are kept row by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub rows: i64,
    pub vectors: i64,
    pub lanes: u16,
}

impl Tile {
    /// Every tile that fits both the registers and a result of this size.
    pub fn all(cpu: &Cpu, rows: i64, vectors: i64, lanes: u16) -> impl Iterator<Item = Self> {
        let registers = cpu.vector_registers as i64;
        (1..=vectors.min(8)).flat_map(move |vectors| {
            // Beside the sums: a register for each vector of the right side, and one for the left.
            let most = (registers - vectors - 1) / vectors;
            (1..=most.min(rows).min(MAX_ROWS)).map(move |rows| Self { rows, vectors, lanes })
        })
    }

    pub fn sums(self) -> i64 {
        self.rows * self.vectors
    }

    pub fn columns(self) -> i64 {
        self.vectors * i64::from(self.lanes)
    }

    pub fn elements(self) -> i64 {
        self.rows * self.columns()
    }

    /// Steps to write out in a loop of a multiple of `multiple` steps, so that counting costs little.
    pub fn unrolling(self, multiple: i64) -> i64 {
        if multiple * self.sums() <= 128 {
            return multiple;
        }
        (1..=(48 / self.sums()).clamp(1, 4)).rev().find(|steps| multiple % steps == 0).unwrap_or(1)
    }

    /// Adds the outer product of the scalars that `left` gives and the vectors of `right`.
    pub fn update(
        self,
        b: &mut Builder,
        (product, evaluator): (&Product, Evaluator),
        sums: &mut [Reg],
        right: &[Reg],
        mut left: impl FnMut(&mut Builder, usize) -> Reg,
    ) {
        for (row, sums) in sums.chunks_mut(self.vectors as usize).enumerate() {
            let factor = left(b, row);
            for (sum, &vector) in sums.iter_mut().zip(right) {
                *sum = product.add_to(b, evaluator, [factor, vector], *sum);
            }
        }
    }

    /// Loads one row's worth of consecutive vectors.
    pub fn load_row(self, b: &mut Builder, memory: Memory, first: Reg) -> Vec<Reg> {
        let load = |vector| {
            let index = b.add_int(first, vector * i64::from(self.lanes));
            b.load(memory, index, self.lanes, None)
        };
        (0..self.vectors).map(load).collect()
    }

    /// Stores sums whose rows are `pitch` elements apart.
    pub fn store(self, b: &mut Builder, memory: Memory, first: Reg, pitch: i64, sums: &[Reg]) {
        for (position, &sum) in (0..).zip(sums) {
            let (row, vector) = (position / self.vectors, position % self.vectors);
            let index = b.add_int(first, row * pitch + vector * i64::from(self.lanes));
            b.store(memory, index, sum, None);
        }
    }
}
