//! Cuts long reductions into chunks, so that few rows still fill every core. The chunks depend on
//! sizes alone, so a sum has the same bits with any number of threads.

use itertools::Itertools;
use millstream_kernel::{Builder, Reg, scalar};

use super::vectors::Vectors;
use super::walk::Tiling;
use crate::nest::{Nest, Stage, Store, points};
use crate::schedule::split_k::{SplitK, results_of};
use crate::schedule::{Context, Evaluator, Point};

/// With this many tasks from the rows alone, no row is cut.
const ENOUGH_TASKS: i64 = 32;
/// A longer chunk would leave a large machine with too few tasks.
const LONGEST_CHUNK: i64 = 1 << 18;
/// A shorter chunk would spend too much on its partial results.
const SHORTEST_CHUNK: i64 = 32;

pub struct Chunked {
    pub chunks: Tiling,
    pub split: SplitK,
    /// Where each accumulator's value goes, for each chunk and row.
    partials: Vec<Store>,
}

impl Chunked {
    /// `pieces` is how many tasks the work is worth, and `natural` how many the rows give.
    pub fn choose(
        nest: &Nest,
        stages: &[Stage],
        vectors: &Vectors,
        pieces: i64,
        natural: i64,
        context: &mut Context,
    ) -> Option<Self> {
        let pass = stages.iter().positions(|stage| !stage.inner.is_empty()).exactly_one().ok()?;
        let stage = &stages[pass];
        let terms = points(&stage.inner);
        let for_speed = (pieces.min(2 * ENOUGH_TASKS) / natural).min(terms / SHORTEST_CHUNK);
        let wanted = if natural >= ENOUGH_TASKS || for_speed < 4 { 1 } else { for_speed };
        let chunks =
            Tiling::new(vectors.inner_loops(pass, stage), wanted.max(terms / LONGEST_CHUNK));
        if chunks.count() < 2 || stage.reductions.is_empty() || nest.is_scan() {
            return None;
        }
        let mut split = SplitK::new(nest, chunks.count(), &nest.outer, context)?;
        let Nest { exprs, stores, .. } = &mut split.partial;
        // The partial results come after the nest's own stores.
        let kept = |result| stores.iter().rfind(|store| store.value == result).cloned();
        let partials =
            results_of(exprs, &stage.reductions).into_iter().map(kept).collect::<Option<_>>()?;
        Some(Self { chunks, split, partials })
    }

    pub fn store(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        row: &Point,
        chunk: Reg,
        totals: &[Reg],
    ) {
        let mut point = row.with(self.split.part, chunk);
        for (Store { buffer, index, value }, &total) in self.partials.iter().zip(totals) {
            let dtype = self.split.partial.exprs.dtype(*value);
            let memory = evaluator.signature.memory(b, *buffer, scalar::storage(dtype), true);
            let stored = scalar::encode(b, dtype, total);
            evaluator.write(b, &mut point, memory, index, stored, None);
        }
    }
}
