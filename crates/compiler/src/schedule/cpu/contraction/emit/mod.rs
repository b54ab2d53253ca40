//! The kernel of a planned product.
//!
//! ```text
//! for each batch and block of depth in the task:
//!     pack the task's panels of the right operand     # they stay in the second-level cache
//!     for each strip:
//!         copy its rows of the left operand           # they stay in the first-level cache
//!         for each panel: sum one tile in registers, and after the last block do the epilogue
//! ```
//!
//! There is one copy of the tile loop. A strip that would overhang its operand moves back to end at
//! the last row, a panel that would repeats its last vector, and the epilogue skips the excess.

mod operands;
mod results;

use itertools::Itertools;
use millstream_kernel::index::{Var, gcd};
use millstream_kernel::{Builder, Memory, Reg};

use super::axis::{Axis, Span, VectorAxis, offset, unflatten};
use super::pack::{Packer, task_number};
use super::product::{Epilogue, Product};
use super::tiling::{Left, Right, Tiling};
use crate::nest::{BufferId, points};
use crate::schedule::{Evaluator, Job, Point, Signature, div_ceil};
use crate::target::Cpu;

/// `packed` holds the right operand if it was packed ahead, and the stores may depend on `share`.
pub fn tile_loop(
    product: &Product,
    tiling: &Tiling,
    cpu: &Cpu,
    packed: Option<BufferId>,
    share: Option<Var>,
) -> Job {
    let (mut builder, signature) = (Builder::new(1), tiling.signature());
    let (b, task) = (&mut builder, tiling.task);
    let totals = [points(&product.batch), tiling.depth_blocks, tiling.strips, tiling.panels];
    let sizes = [task.batches, tiling.share_blocks, task.strips, task.panels];
    let counts = totals.iter().zip(sizes).map(|(&total, size)| div_ceil(total, size)).collect_vec();
    let groups = counts.iter().product::<i64>() as u64;
    let group = task_number(b, &signature, groups);
    let numbers = unflatten(b, &signature, group, &counts);
    let [batches, blocks, strips, panels] =
        std::array::from_fn(|at| Span::piece(b, &signature, numbers[at], sizes[at], totals[at]));
    // A thread takes tasks in order, so the next is probably its own.
    let next_group = b.add_int(group, 1);
    let next = unflatten(b, &signature, next_group, &counts);
    let in_next_task =
        [b.mul_int(next[0], task.batches), b.mul_int(next[1], tiling.share_blocks), next[3]];

    let emitter = Emitter::new(b, product, tiling, cpu, &signature, packed);
    let point = Point::default().with_all(share.map(|share| (share, numbers[1])));
    batches.for_each(b, |b, batch| {
        let point = product.batch_axis().bind(b, &signature, &point, batch);
        blocks.for_each(b, |b, block| {
            let depth =
                Span::piece(b, &signature, block, tiling.block_depth, points(&product.depth));
            let right_start = match tiling.right {
                Right::PackedAhead => {
                    tiling.packed_start(b, &signature, batch, block, panels.start)
                }
                _ => b.zero(signature.index),
            };
            let (next_batch, next_block) = (b.add_int(batch, 1), b.add_int(block, 1));
            let [is_first, is_last] = match tiling.share_blocks {
                1 => [b.bool(true); 2],
                _ => [b.eq(block, blocks.start), b.eq(next_block, blocks.end)],
            };
            let is_last_batch = b.eq(next_batch, batches.end);
            let in_next_batch = [next_batch, blocks.start, numbers[3]];
            let in_next_block = [batch, next_block, numbers[3]];
            let next = std::array::from_fn(|at| {
                let later = b.select(is_last_batch, in_next_task[at], in_next_batch[at]);
                b.select(is_last, later, in_next_block[at])
            });
            emitter.block(
                b,
                &Block { point, depth, strips, panels, right_start, is_first, is_last, next },
            );
        });
    });
    signature.finish(builder, groups)
}

/// One batch and one block of depth, in one task.
struct Block {
    point: Point,
    depth: Span,
    strips: Span,
    panels: Span,
    /// Where the first of `panels` is packed.
    right_start: Reg,
    is_first: Reg,
    is_last: Reg,
    /// The batch, the block and the piece of the columns that are likely to follow.
    next: [Reg; 3],
}

/// Where one tile is.
#[derive(Clone, Copy)]
struct TilePosition {
    first_row: Reg,
    /// The rows of the tile that are results, and not those of another strip.
    own_rows: Span,
    strip: Reg,
    panel: Reg,
    first_vector: Reg,
}

struct Emitter<'a> {
    product: &'a Product<'a>,
    tiling: &'a Tiling,
    cpu: &'a Cpu,
    signature: &'a Signature,
    evaluator: Evaluator<'a>,
    epilogue: Epilogue<'a>,
    columns: &'a VectorAxis,
    left: Option<Memory>,
    right: Option<Memory>,
    /// One tile's sums, and then those of all the task's tiles if it takes several blocks.
    sums: Memory,
}

impl<'a> Emitter<'a> {
    fn new(
        b: &mut Builder,
        product: &'a Product<'a>,
        tiling: &'a Tiling,
        cpu: &'a Cpu,
        signature: &'a Signature,
        packed: Option<BufferId>,
    ) -> Self {
        let (scalar, tile, task) = (product.scalar(), tiling.tile, tiling.task);
        let mut local = |elements: i64| b.local(scalar, elements as usize);
        let held =
            if tiling.share_blocks > 1 { tiling.reserve(task.strips * task.panels, 64) } else { 0 };
        let sums = local((1 + held) * tile.elements());
        let left = match tiling.left {
            Left::Copied => Some(local(tile.rows * tiling.row_pitch())),
            Left::Banded => Some(local(tiling.reserved_depth() * tiling.band().columns())),
            Left::Direct | Left::Staged | Left::Transposed => None,
        };
        let own = (tiling.right == Right::Packed)
            .then(|| local(tiling.reserve(task.panels, 8) * tiling.panel_pitch()));
        let right = own.or(packed.map(|buffer| signature.memory(b, buffer, scalar, false)));
        let (evaluator, epilogue) =
            (Evaluator::new(product.nest, signature), Epilogue::of(product.nest));
        let columns = &product.column_axis;
        Self { product, tiling, cpu, signature, evaluator, epilogue, columns, left, right, sums }
    }

    fn block(&self, b: &mut Builder, block: &Block) {
        let (product, tiling, tile) = (self.product, self.tiling, self.tiling.tile);
        let packer =
            Packer { product, tile, pitch: tiling.panel_pitch(), evaluator: self.evaluator };
        if let (Right::Packed, Some(memory)) = (tiling.right, self.right) {
            packer.pack_right(
                b,
                &block.point,
                [block.depth, block.panels],
                memory,
                block.right_start,
            );
        }
        block.strips.for_each(b, |b, strip| {
            let (first_row, own_rows) = self.rows_of(b, strip);
            match (tiling.left, self.left) {
                (Left::Banded, Some(memory)) => self.pack_band(b, block, strip, memory),
                (_, Some(memory)) => self.copy_left(b, block, first_row, memory),
                (_, None) => {}
            }
            block.panels.for_each(b, |b, panel| {
                let place = TilePosition {
                    first_row,
                    own_rows,
                    strip,
                    panel,
                    first_vector: b.mul_int(panel, tile.vectors),
                };
                let (strip, panel) =
                    (b.sub(strip, block.strips.start), b.sub(panel, block.panels.start));
                let slot = match tiling.share_blocks {
                    1 => b.zero(self.signature.index),
                    _ => {
                        let number = offset(b, self.signature, panel, strip, tiling.task.panels);
                        b.add_int(number, 1)
                    }
                };
                let slot = b.mul_int(slot, tile.elements());
                b.if_then(block.is_last, |b| self.prefetch_epilogue(b, &block.point, place));
                let packed =
                    offset(b, self.signature, block.right_start, panel, tiling.panel_pitch());
                let sums = self.multiply(b, block, place, packed);
                self.complete(b, block, place, slot, sums);
            });
        });
    }

    /// A strip's first row, and which of its rows are its own results.
    fn rows_of(&self, b: &mut Builder, strip: Reg) -> (Reg, Span) {
        let (height, total) = (self.tiling.tile.rows, points(&self.product.rows));
        let (first, own) = Span::moved_back(b, self.signature, strip, height, total);
        if self.tiling.left != Left::Banded {
            return (first, own);
        }
        // A band has room for a strip that overhangs.
        let (start, end) = (b.int_like(first, 0), b.sub(own.end, own.start));
        (b.mul_int(strip, height), Span { start, end, ..own })
    }

    /// One tile's sums over one block of depth.
    fn multiply(
        &self,
        b: &mut Builder,
        block: &Block,
        place: TilePosition,
        packed: Reg,
    ) -> Vec<Reg> {
        let (product, tile, signature) = (self.product, self.tiling.tile, self.signature);
        let mut indices = Vec::new();
        let (mut rows, mut vectors) = (Vec::new(), Vec::new());
        if self.left.is_none() {
            indices.extend(product.left.indices());
            let axis = Axis::new(&product.rows, product.left.indices());
            rows = axis.bind_several(b, signature, &block.point, place.first_row, tile.rows);
        }
        if self.right.is_none() {
            indices.extend(product.right.indices());
            vectors = self.vector_points(b, &block.point, place);
        }
        let axis = Axis::new(&product.depth, indices);
        let steps = if self.tiling.generic {
            1
        } else {
            tile.unrolling(gcd(axis.run(), block.depth.granule))
        };
        let streams = if self.tiling.generic { Vec::new() } else { self.streams(b, block, place) };
        let [left_start, row_stride, step_stride] = match self.tiling.left {
            Left::Banded => [tile.rows, 1, self.tiling.band().columns()],
            _ => [0, self.tiling.row_pitch(), 1],
        };
        let (_, within) = self.band_of(b, place.strip);
        let left_start = b.mul_int(within, left_start);
        let zeros = vec![b.zero(product.scalar().lanes(tile.lanes)); tile.sums() as usize];
        axis.walk(b, (signature, &block.point), block.depth, steps, &zeros, |b, step, sums| {
            let mut sums = sums.to_vec();
            streams.iter().for_each(|stream| stream.advance(b, step.position, steps));
            for ahead in 0..steps {
                let here = step.run.with(axis.fastest(), b.add_int(step.value, ahead));
                let deep = |point: &Point| {
                    point.with_all(product.depth.iter().map(|&var| (var, here.get(var))))
                };
                let position = b.add_int(step.position, ahead);
                let right = match self.right {
                    Some(memory) => {
                        let row = b.mul_int(position, tile.columns());
                        let first = b.add(row, packed);
                        tile.load_row(b, memory, first)
                    }
                    None => (vectors.iter())
                        .map(|point| {
                            product.factor(b, self.evaluator, &mut deep(point), &product.right)
                        })
                        .collect(),
                };
                tile.update(b, (product, self.evaluator), &mut sums, &right, |b, row| {
                    match self.left {
                        Some(memory) => {
                            let first = offset(b, signature, left_start, position, step_stride);
                            let index = b.add_int(first, row as i64 * row_stride);
                            b.load(memory, index, 1, None)
                        }
                        None => {
                            product.factor(b, self.evaluator, &mut deep(&rows[row]), &product.left)
                        }
                    }
                });
            }
            sums
        })
    }

    /// The points across each of a tile's vectors.
    fn vector_points(&self, b: &mut Builder, point: &Point, place: TilePosition) -> Vec<Point> {
        let count = self.tiling.tile.vectors;
        let across = |within| {
            let within = b.int(self.signature.index, within);
            let vector = self.columns.in_panel(b, self.signature, place.panel, count, within);
            self.columns.bind(b, self.signature, point, vector)
        };
        (0..count).map(across).collect()
    }
}
