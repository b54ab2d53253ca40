//! The kernel for a product. A group finds its tile of the result, goes along the summed axis through
//! a ring of stages, and hands its sums to the epilogue.

use itertools::izip;
use millstream_kernel::index::Var;
use millstream_kernel::{Builder, Reg, Scalar};

use super::epilogue::{Epilogue, ResultTile};
use super::problem::Problem;
use super::tiling::{Feed, Stage, Tiling};
use crate::nest::Nest;
use crate::schedule::Point;
use crate::schedule::cascade::{self, Totals};
use crate::schedule::gpu::part::{Group, Part, Size};
use crate::schedule::gpu::tile::{
    ALIGNMENT_WORDS, Copies, Fetched, Format, Ring, SHARED, Source, Tile, advance, divide, mma,
};
use crate::target::TensorCores;

pub struct Product {
    pub problem: Problem,
    pub tiling: Tiling,
    /// Numbers the partial results that the nest stores, if it stores any: those of the parts of the
    /// summed axis if the tiling has several, and otherwise those of the tiles down a column.
    pub part: Option<Var>,
}

impl Part for Product {
    fn nest(&self) -> &Nest {
        &self.problem.nest
    }

    fn size(&self) -> Size {
        let Self { problem, tiling, .. } = self;
        let staging = tiling.stages * tiling.stage_words(problem);
        let results = tiling.multiply().result_words(&Epilogue::new(problem));
        let words = match tiling.layouts(problem)[0].format {
            Format::Swizzled => staging.max(results).next_multiple_of(ALIGNMENT_WORDS),
            Format::Padded => staging.max(results),
            Format::Widened(_) => results,
        };
        Size {
            groups: tiling.groups(problem) as i64,
            threads: tiling.multiply().threads() as i64,
            scratch_words: words as i64,
            resident: tiling.resident as i64,
        }
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let Self { problem, tiling, .. } = self;
        let ((place, first_summed), rings) = (self.locate(b, group), self.rings(b));
        let epilogue = Epilogue::new(problem);
        let sum = Sum { problem, tiling, place: &place, first_summed, rings };
        let sums = match tiling.multiply().feed(problem, tiling) {
            Feed::Copies { copies, overlap } => {
                epilogue.prefetch(b, &place, tiling.tile());
                sum.by_copies(b, copies, overlap)
            }
            Feed::Registers { peels_last, longest_run } => {
                sum.through_registers(b, peels_last || tiling.rounds == 1, longest_run)
            }
        };
        tiling.multiply().finish(b, &epilogue, &place, &sums);
    }
}

impl Product {
    /// A group's tile, and where its part of the summed axis begins.
    fn locate<'a>(&self, b: &mut Builder, group: &Group<'a>) -> (ResultTile<'a>, Reg) {
        let Self { problem, tiling, part } = self;
        // Groups that run together share tiles of the larger operand, which is then read once.
        let fast = usize::from(problem.n.extent() <= problem.m.extent());
        let (mut rest, mut tile) = (group.number, [group.number; 2]);
        for axis in [fast, 1 - fast] {
            (rest, tile[axis]) = divide(b, rest, tiling.tiles(problem)[axis]);
        }
        let (batch, split) = divide(b, rest, tiling.splits);
        let part = part.map(|var| (var, if tiling.splits > 1 { split } else { tile[0] }));
        let point = problem.batch.at(b, &Point::default(), batch).with_all(part);
        let first = [0, 1].map(|axis| b.mul_int(tile[axis], tiling.tile()[axis] as i64));
        let first_summed = b.mul_int(split, (tiling.rounds * tiling.depth) as i64);
        (ResultTile { evaluator: group.evaluator, point, first }, first_summed)
    }

    fn rings(&self, b: &mut Builder) -> [Ring; 2] {
        let (layouts, stages) = (self.tiling.layouts(&self.problem), self.tiling.stages);
        [0, 1].map(|side| {
            let [own, other] = [side, 1 - side].map(|side| layouts[side].words());
            if let Format::Widened(_) = layouts[side].format {
                let memory = b.local(layouts[side].element, stages * own);
                return Ring { memory, first: 0, stride: own, stages };
            }
            Ring { memory: SHARED, first: side * other, stride: own + other, stages }
        })
    }
}

/// One group's way along the summed axis.
struct Sum<'a> {
    problem: &'a Problem,
    tiling: &'a Tiling,
    place: &'a ResultTile<'a>,
    first_summed: Reg,
    rings: [Ring; 2],
}

impl Sum<'_> {
    fn by_copies(&self, b: &mut Builder, copies: Copies, overlap: usize) -> Vec<Reg> {
        let fetch = |b: &mut Builder, round| {
            let round = b.min_int(round, self.tiling.rounds as i64 - 1);
            for (source, tile) in izip!(self.sources(b, round), self.tiles(b, round)) {
                source.copy_to(b, tile);
            }
        };
        copies.fill(b, fetch);
        let (zeros, rounds) =
            (self.tiling.multiply().zeros(b, self.problem), self.tiling.rounds as i64);
        let sums = b.repeat(Scalar::I32, rounds, &zeros, |b, round, sums| {
            let progress = [round, b.int_like(round, rounds)];
            copies.receive(b);
            // Asynchronous products run while the copies are issued.
            let is_early = copies.cores == TensorCores::Synchronous;
            if is_early {
                copies.refill(b, progress, fetch);
            }
            let sums = self.add_product(b, round, sums);
            if !is_early {
                copies.refill(b, progress, fetch);
            }
            mma::finish(b, copies.cores, overlap);
            sums
        });
        mma::finish(b, copies.cores, 0);
        sums.into_iter().map(|block| b.hold(block)).collect()
    }

    /// With two stages, a round needs one barrier.
    fn through_registers(&self, b: &mut Builder, peels_last: bool, longest_run: i64) -> Vec<Reg> {
        let (layouts, last) = (self.tiling.layouts(self.problem), self.tiling.rounds as i64 - 1);
        let fetch = |b: &mut Builder, round| {
            let round = b.min_int(round, last);
            let sources = self.sources(b, round);
            [0, 1].map(|side| sources[side].fetch(b, layouts[side]))
        };
        let stage = |b: &mut Builder, round, fetched: [Vec<Fetched>; 2]| {
            for (all, tile) in izip!(fetched, self.tiles(b, round)) {
                all.iter().for_each(|fetched| fetched.store(b, tile));
            }
            b.barrier();
        };
        let (first, evaluator) = (b.zero(Scalar::I32), self.place.evaluator);
        let fetched = fetch(b, first);
        stage(b, first, fetched);

        let zeros = self.tiling.multiply().zeros(b, self.problem);
        let apart = &cascade::adding(&zeros, Builder::add);
        let longest =
            Totals { evaluator, reductions: &[self.problem.reduce] }.longest_run(longest_run);
        let counts = [last + i64::from(!peels_last), self.tiling.depth as i64, longest];
        let sums = cascade::repeat(b, (evaluator, apart), counts, &zeros, |b, round, sums| {
            let next = b.add_int(round, 1);
            let fetched = fetch(b, next);
            let sums = self.add_product(b, round, sums);
            stage(b, next, fetched);
            sums
        });
        let last = b.int(evaluator.signature.index, last);
        if peels_last { self.add_product(b, last, &sums) } else { sums }
    }

    fn sources(&self, b: &mut Builder, round: Reg) -> [Source<'_>; 2] {
        let ResultTile { evaluator, point: batch, first } = self.place;
        let summed = advance(b, self.first_summed, round, self.tiling.depth);
        [0, 1].map(|side| {
            let operand = &self.problem.operands[side];
            Source { operand, evaluator: *evaluator, batch, first: [first[side], summed] }
        })
    }

    fn tiles(&self, b: &mut Builder, round: Reg) -> [Tile; 2] {
        let layouts = self.tiling.layouts(self.problem);
        [0, 1].map(|side| self.rings[side].tile(b, round, layouts[side]))
    }

    fn add_product(&self, b: &mut Builder, round: Reg, sums: &[Reg]) -> Vec<Reg> {
        let (tiles, depth) = (self.tiles(b, round), self.tiling.depth);
        self.tiling.multiply().add_product(b, &Stage { problem: self.problem, tiles, depth }, sums)
    }
}
