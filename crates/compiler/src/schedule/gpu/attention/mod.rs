//! The kernel for an attention nest (`nest/attention.rs`), as in FlashAttention. A group keeps its rows'
//! operands in shared memory and streams the others past them, once for each pass.
//!
//! A tile of scores is made in registers and used there as weights, so scores never reach memory. There
//! is no online softmax: a row's maximum takes a pass of its own. It needs NVIDIA's tensor cores.

mod masks;
mod pass;
mod route;
mod staging;

use std::fmt::{self, Display, Formatter};

use itertools::{Itertools, iproduct};
use millstream_kernel::{Builder, Reg, Scalar};

use self::staging::{Slot, Staging};
use super::part::{Group, Launch, Part, Size};
use super::tile::mma::{self, BLOCK_ROWS, Factor, SUBGROUP, WARPGROUP};
use super::tile::{Axis, SHARED, Source, Tile, advance, divide};
use crate::nest::{ExprId, Nest};
use crate::schedule::{Evaluator, Point};
use crate::target::Gpu;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    warpgroups: usize,
    /// How many tiles of the streamed operands are held at once.
    stages: usize,
}

impl Display for Tiling {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let rows = self.warpgroups * WARPGROUP * BLOCK_ROWS;
        write!(f, "attention, {rows} rows in a group, {} stages", self.stages)
    }
}

/// The best first. None, if the nest is not attention or does not suit this GPU.
pub fn tilings(nest: &Nest, gpu: &Gpu) -> Vec<Tiling> {
    /// Many small groups hide each other's waits. Larger ones stream less, which pays from this length.
    const LONG_STREAM: usize = 1024;
    /// An attention nest that leaves most of the card idle may be no longer than this.
    const LONGEST_LONELY_STREAM: usize = 2048;
    let fit = |tiling| Some((tiling, Staging::fit(nest, gpu, tiling)?));
    let [large, small] =
        [Tiling { warpgroups: 2, stages: 3 }, Tiling { warpgroups: 1, stages: 2 }].map(fit);
    let large_is_better = large
        .as_ref()
        .is_some_and(|(_, it)| it.resident > 1 && it.streamed.extent() >= LONG_STREAM);
    let ranked = if large_is_better { [large, small] } else { [small, large] };
    let is_worthwhile = ranked[0].as_ref().is_some_and(|(_, best)| {
        4 * best.groups() >= gpu.multiprocessors || best.streamed.extent() <= LONGEST_LONELY_STREAM
    });
    ranked.into_iter().flatten().filter(|_| is_worthwhile).map(|(tiling, _)| tiling).collect()
}

pub fn plan(nest: &Nest, tiling: Tiling, gpu: &Gpu) -> Launch {
    let staging = Staging::fit(nest, gpu, tiling).expect("the tiling fits");
    vec![Box::new(Attention { nest: nest.clone(), staging })]
}

struct Attention {
    nest: Nest,
    staging: Staging,
}

impl Part for Attention {
    fn nest(&self) -> &Nest {
        &self.nest
    }

    fn size(&self) -> Size {
        let staging = &self.staging;
        Size {
            groups: staging.groups() as i64,
            threads: staging.threads() as i64,
            scratch_words: staging.words() as i64,
            resident: staging.resident as i64,
        }
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let Self { nest, staging } = self;
        let mut emitter = Emitter::locate(b, nest, group.evaluator, staging, group.number);
        for slot in &staging.near.slots {
            let start = b.zero(Scalar::I32);
            emitter.fetch(b, slot, emitter.first_row, start);
        }
        for pass in &staging.passes {
            emitter.pass(b, pass);
        }
        emitter.store(b);
    }
}

/// One of the two rows that a thread has a part of.
struct Row {
    /// Past the edge it is the last row, so that nothing but stores needs a mask.
    point: Point,
    is_inside: Option<Reg>,
}

struct Emitter<'a> {
    nest: &'a Nest,
    evaluator: Evaluator<'a>,
    staging: &'a Staging,
    batch: Point,
    first_row: Reg,
    /// This subgroup's first row in the group.
    own_rows: Reg,
    rows: [Row; 2],
    /// The weighted sums of finished passes.
    blocks: Vec<(ExprId, Reg)>,
}

/// Lanes of a block that one point covers.
struct Run {
    row: usize,
    column: usize,
    count: usize,
}

impl Run {
    /// All of a block's, in the order of its lanes.
    fn all(axis: &Axis, columns: usize) -> impl Iterator<Item = Self> {
        let count = axis.run(2);
        iproduct!((0..columns).step_by(8), 0..2, (0..2).step_by(count))
            .map(move |(eighth, row, odd)| Self { row, column: eighth + odd, count })
    }

    fn of(&self, b: &mut Builder, block: Reg) -> Reg {
        let lane = self.column / 8 * 4 + 2 * self.row + self.column % 2;
        b.slice(block, lane as u16, self.count as u16)
    }

    /// Its position on an axis along which the block starts at `first`.
    fn position(&self, b: &mut Builder, first: Reg) -> Reg {
        let (_, column) = mma::seat(b);
        let own = advance(b, first, column, 1);
        b.add_int(own, self.column as i64)
    }
}

impl<'a> Emitter<'a> {
    fn locate(
        b: &mut Builder,
        nest: &'a Nest,
        evaluator: Evaluator<'a>,
        staging: &'a Staging,
        group: Reg,
    ) -> Self {
        let (batch, tile) = share_of(b, staging, group);
        let batch = staging.batch.at(b, &Point::default(), batch);
        let first_row = b.mul_int(tile, staging.group_rows as i64);
        let thread = b.thread(Scalar::I32);
        let (subgroup, _) = divide(b, thread, SUBGROUP);
        let (own_rows, (seat, _)) = (b.mul_int(subgroup, BLOCK_ROWS as i64), mma::seat(b));
        let upper = b.add(own_rows, seat);
        let upper = advance(b, first_row, upper, 1);
        let rows = [0, 8].map(|lower| {
            let row = b.add_int(upper, lower);
            let nearest = b.min_int(row, staging.rows.extent() as i64 - 1);
            Row {
                point: staging.rows.at(b, &batch, nearest),
                is_inside: staging.rows.contains(b, row),
            }
        });
        Self { nest, evaluator, staging, batch, first_row, own_rows, rows, blocks: Vec::new() }
    }

    /// Starts to fill a slot in the stage at `start`, from position `first` of its first axis.
    fn fetch(&self, b: &mut Builder, slot: &Slot, first: Reg, start: Reg) {
        let (zero, tile) = (b.zero(self.evaluator.signature.index), tile_of(b, slot, start));
        let Self { evaluator, ref batch, .. } = *self;
        Source { operand: &slot.operand, evaluator, batch, first: [first, zero] }.copy_to(b, tile);
    }

    fn store(&self, b: &mut Builder) {
        let features = &self.staging.features;
        let has_features = |&position: &usize| {
            features.0.iter().any(|&var| self.nest.stores[position].index.vars().contains(var))
        };
        let (wide, narrow): (Vec<_>, Vec<_>) = (0..self.nest.stores.len()).partition(has_features);
        let (_, column) = mma::seat(b);
        let is_first = b.eq_int(column, 0);
        for row in &self.rows {
            let mut point = row.point.masked(b.and_masks(row.is_inside, Some(is_first)));
            self.evaluator.store_all(b, &mut point, &narrow);
        }
        let blocks = self.blocks.iter().map(|&(id, block)| (id, b.hold(block))).collect_vec();
        let zero = b.zero(self.evaluator.signature.index);
        for run in Run::all(features, features.extent()).filter(|_| !wide.is_empty()) {
            let (row, position) = (&self.rows[run.row], run.position(b, zero));
            let is_inside = features.contains(b, position);
            let point = features.across(b, &row.point, position, run.count);
            let mut point = point.masked(b.and_masks(row.is_inside, is_inside));
            blocks.iter().for_each(|&(id, block)| point.set_results(id, &[run.of(b, block)]));
            self.evaluator.store_all(b, &mut point, &wide);
        }
    }
}

/// A group's position in the batch, and its tile of rows. Under a mask the tiles that see the most
/// start first, for a few positions at a time, so that the last groups to start are short ones.
fn share_of(b: &mut Builder, staging: &Staging, group: Reg) -> (Reg, Reg) {
    /// Their far operands stay in cache together.
    const MOST_TOGETHER: usize = 48;
    let (tiles, extent) = (staging.row_tiles(), staging.batch.extent());
    let Some(edge) = staging.edges.first() else { return divide(b, group, tiles) };
    let together = (1..=MOST_TOGETHER).rfind(|&count| extent.is_multiple_of(count)).unwrap_or(1);
    let (rest, within) = divide(b, group, together);
    let (bunch, turn) = divide(b, rest, tiles);
    let last = b.int_like(turn, tiles as i64 - 1);
    let tile = if edge.widens() { b.sub(last, turn) } else { turn };
    (advance(b, within, bunch, together), tile)
}

fn tile_of(b: &mut Builder, slot: &Slot, start: Reg) -> Tile {
    Tile { layout: slot.layout, memory: SHARED, start: b.add_int(start, slot.offset as i64) }
}

fn factor_of(b: &mut Builder, slot: &Slot, start: Reg) -> Factor {
    let tile = tile_of(b, slot, start);
    Factor::new(b, tile)
}
