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
//! There is one copy of the tile loop. A strip that would overhang moves back to end at the last
//! row, a panel that would repeats its last vector, and the epilogue skips what was repeated.

use itertools::Itertools;
use millstream_graph::BinaryOp;
use millstream_kernel::index::{Var, gcd};
use millstream_kernel::{Builder, Memory, Reg, scalar};

use super::axis::{Axis, Span, VectorAxis, ceil_div, offset, repeat, unflatten};
use super::pack::{Packer, task_number};
use super::plan::{Left, Plan, Right};
use super::product::{Epilogue, Product};
use crate::nest::{BufferId, points};
use crate::schedule::{Evaluator, Job, Point, Signature};
use crate::target::Cpu;

/// An epilogue of up to this many instructions is written out for each sum of a tile.
const UNROLLED_EPILOGUE: i64 = 8;

/// `packed` holds the right operand if it was packed ahead, and the stores may depend on `share`.
pub fn tile_loop(
    product: &Product,
    plan: &Plan,
    cpu: &Cpu,
    packed: Option<BufferId>,
    share: Option<Var>,
) -> Job {
    let (mut builder, signature) = (Builder::new(1), plan.signature());
    let (b, task) = (&mut builder, plan.task);
    let totals = [points(&product.batch), plan.depth_blocks, plan.strips, plan.panels];
    let sizes = [task.batches, plan.share_blocks, task.strips, task.panels];
    let counts = totals.iter().zip(sizes).map(|(&total, size)| ceil_div(total, size)).collect_vec();
    let groups = counts.iter().product::<i64>() as u64;
    let group = task_number(b, &signature, groups);
    let numbers = unflatten(b, &signature, group, &counts);
    let [batches, blocks, strips, panels] =
        std::array::from_fn(|at| Span::piece(b, &signature, numbers[at], sizes[at], totals[at]));

    let emitter = Emitter::new(b, product, plan, cpu, &signature, packed);
    let point = Point::default().with_all(share.map(|share| (share, numbers[1])));
    batches.for_each(b, |b, batch| {
        let point = product.batch_axis().bind(b, &signature, &point, batch);
        blocks.for_each(b, |b, block| {
            let depth = Span::piece(b, &signature, block, plan.block_depth, points(&product.depth));
            let right_start = match plan.right {
                Right::PackedAhead => plan.packed_start(b, &signature, batch, block, panels.start),
                _ => b.zero(signature.index),
            };
            let next = b.add_int(block, 1);
            let [is_first, is_last] = match plan.share_blocks {
                1 => [b.bool(true); 2],
                _ => [b.eq(block, blocks.start), b.eq(next, blocks.end)],
            };
            emitter
                .block(b, &Block { point, depth, strips, panels, right_start, is_first, is_last });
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
}

/// Where one tile is.
#[derive(Clone, Copy)]
struct Place {
    first_row: Reg,
    /// The rows that the strip before it has too.
    repeated_rows: Reg,
    panel: Reg,
    first_vector: Reg,
}

struct Emitter<'a> {
    product: &'a Product<'a>,
    plan: &'a Plan,
    cpu: &'a Cpu,
    signature: &'a Signature,
    evaluator: Evaluator<'a>,
    epilogue: Epilogue<'a>,
    columns: VectorAxis,
    left: Option<Memory>,
    right: Option<Memory>,
    /// One tile's sums, or all the task's if it takes several blocks.
    sums: Memory,
}

impl<'a> Emitter<'a> {
    fn new(
        b: &mut Builder,
        product: &'a Product<'a>,
        plan: &'a Plan,
        cpu: &'a Cpu,
        signature: &'a Signature,
        packed: Option<BufferId>,
    ) -> Self {
        let (scalar, tile, task) = (product.scalar(), plan.tile, plan.task);
        let mut local = |elements: i64| b.local(scalar, elements as usize);
        let held =
            if plan.share_blocks > 1 { plan.reserve(task.strips * task.panels, 64) } else { 1 };
        let sums = local(held * tile.elements());
        let left = (plan.left == Left::Copied).then(|| local(tile.rows * plan.row_pitch()));
        let own = (plan.right == Right::Packed)
            .then(|| local(plan.reserve(task.panels, 8) * plan.panel_pitch()));
        let right = own.or(packed.map(|buffer| signature.memory(b, buffer, scalar, false)));
        let (evaluator, epilogue) =
            (Evaluator::new(product.nest, signature), Epilogue::of(product.nest));
        let columns = product.column_axis();
        Self { product, plan, cpu, signature, evaluator, epilogue, columns, left, right, sums }
    }

    fn block(&self, b: &mut Builder, block: &Block) {
        let (product, plan, tile) = (self.product, self.plan, self.plan.tile);
        let packer = Packer { product, tile, pitch: plan.panel_pitch(), evaluator: self.evaluator };
        if let (Right::Packed, Some(memory)) = (plan.right, self.right) {
            packer.pack_right(
                b,
                &block.point,
                [block.depth, block.panels],
                memory,
                block.right_start,
            );
        }
        block.strips.for_each(b, |b, strip| {
            let own_row = b.mul_int(strip, tile.rows);
            let last_start = self.signature.size(b, points(&product.rows) - tile.rows);
            let first_row = b.min(own_row, last_start);
            let repeated_rows = b.sub(own_row, first_row);
            if let Some(memory) = self.left {
                self.copy_left(b, block, first_row, memory);
            }
            block.panels.for_each(b, |b, panel| {
                let place = Place {
                    first_row,
                    repeated_rows,
                    panel,
                    first_vector: b.mul_int(panel, tile.vectors),
                };
                let (strip, panel) =
                    (b.sub(strip, block.strips.start), b.sub(panel, block.panels.start));
                let slot = match plan.share_blocks {
                    1 => b.zero(self.signature.index),
                    _ => offset(b, self.signature, panel, strip, plan.task.panels),
                };
                let slot = b.mul_int(slot, tile.elements());
                b.if_then(block.is_last, |b| self.prefetch_epilogue(b, &block.point, place));
                let packed =
                    offset(b, self.signature, block.right_start, panel, plan.panel_pitch());
                let sums = self.multiply(b, block, place, packed);
                self.complete(b, block, place, slot, sums);
            });
        });
    }

    /// Evaluates one strip of the left operand.
    fn copy_left(&self, b: &mut Builder, block: &Block, first_row: Reg, memory: Memory) {
        let (product, signature, lanes) = (self.product, self.signature, self.plan.copy_lanes);
        let [rows, axis] =
            [&product.rows, &product.depth].map(|vars| Axis::new(vars, product.left.indices()));
        repeat(b, self.plan.tile.rows, |b, within| {
            let row = b.add(first_row, within);
            let point = rows.bind(b, signature, &block.point, row);
            let start = b.mul_int(within, self.plan.row_pitch());
            axis.walk(b, (signature, &point), block.depth, lanes.into(), &[], |b, step, _| {
                let mut point =
                    step.across(b, axis.fastest(), lanes, axis.is_ragged(block.depth, lanes));
                let value = product.factor(b, self.evaluator, &mut point, &product.left);
                let (index, value) = (b.add(start, step.position), b.splat(value, lanes));
                b.store(memory, index, value, None);
                Vec::new()
            });
        });
    }

    /// One tile's sums over one block of depth.
    fn multiply(&self, b: &mut Builder, block: &Block, place: Place, packed: Reg) -> Vec<Reg> {
        let (product, tile, signature) = (self.product, self.plan.tile, self.signature);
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
        let steps = if self.plan.generic {
            1
        } else {
            tile.unrolling(gcd(axis.run(), block.depth.granule))
        };
        let zeros = vec![b.zero(product.scalar().lanes(tile.lanes)); tile.sums() as usize];
        axis.walk(b, (signature, &block.point), block.depth, steps, &zeros, |b, step, sums| {
            let mut sums = sums.to_vec();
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
                tile.update(b, product.dtype(), &mut sums, &right, |b, row| match self.left {
                    Some(memory) => {
                        let index = b.add_int(position, row as i64 * self.plan.row_pitch());
                        b.load(memory, index, 1, None)
                    }
                    None => product.factor(b, self.evaluator, &mut deep(&rows[row]), &product.left),
                });
            }
            sums
        })
    }

    /// The points across each of a tile's vectors.
    fn vector_points(&self, b: &mut Builder, point: &Point, place: Place) -> Vec<Point> {
        let count = self.plan.tile.vectors;
        let across = |within| {
            let within = b.int(self.signature.index, within);
            let vector = self.columns.in_panel(b, self.signature, place.panel, count, within);
            self.columns.bind(b, self.signature, point, vector)
        };
        (0..count).map(across).collect()
    }

    /// Adds a block's sums to those of the blocks before it, and keeps them or does the epilogue.
    fn complete(&self, b: &mut Builder, block: &Block, place: Place, slot: Reg, sums: Vec<Reg>) {
        let (tile, dtype) = (self.plan.tile, self.product.dtype());
        let totals = b.branch(block.is_first, |b, is_first| {
            if is_first {
                return sums.clone();
            }
            let earlier = tile.load(b, self.sums, slot, tile.columns());
            earlier
                .iter()
                .zip(&sums)
                .map(|(&x, &y)| scalar::binary(b, BinaryOp::Add, dtype, x, y))
                .collect()
        });
        let from_registers = self.is_whole(b, place);
        let from_registers = b.and(from_registers, block.is_last);
        b.branch(from_registers, |b, from_registers| {
            if from_registers {
                self.finish_from_registers(b, &block.point, place, &totals);
            } else {
                tile.store(b, self.sums, slot, tile.columns(), &totals);
                b.if_then(block.is_last, |b| self.finish_from_memory(b, &block.point, place, slot));
            }
            Vec::new()
        });
    }

    /// Whether the epilogue is short, and every lane of the tile has a result of its own.
    fn is_whole(&self, b: &mut Builder, place: Place) -> Reg {
        let (axis, tile) = (&self.columns.axis, self.plan.tile);
        let is_worthwhile = self.epilogue.work() <= UNROLLED_EPILOGUE
            && self.plan.block_depth * self.plan.share_blocks <= 256
            && self.epilogue.scattered_accesses(axis.fastest()) == 0
            && (!self.columns.is_ragged() || axis.run() == axis.extent())
            && !self.plan.generic;
        if !is_worthwhile {
            return b.bool(false);
        }
        let whole_vectors = axis.extent() / i64::from(tile.lanes);
        let has_all_columns = b.le_int(place.first_vector, whole_vectors - tile.vectors);
        let has_all_rows = b.eq_int(place.repeated_rows, 0);
        b.and(has_all_columns, has_all_rows)
    }

    fn finish_from_registers(&self, b: &mut Builder, point: &Point, place: Place, sums: &[Reg]) {
        let (tile, signature) = (self.plan.tile, self.signature);
        let rows = self.result_rows().bind_several(b, signature, point, place.first_row, tile.rows);
        for (row, sums) in rows.iter().zip(sums.chunks(tile.vectors as usize)) {
            for (within, &sum) in (0..).zip(sums) {
                let vector = b.add_int(place.first_vector, within);
                let step = self.columns.locate(b, signature, row, vector);
                let mut point = step.across(b, self.product.lane_var(), tile.lanes, false);
                self.epilogue.emit(b, self.evaluator, &mut point, self.product.reduce, sum);
            }
        }
    }

    fn finish_from_memory(&self, b: &mut Builder, point: &Point, place: Place, slot: Reg) {
        let (tile, signature) = (self.plan.tile, self.signature);
        let total = signature.size(b, self.columns.vectors());
        let end = b.add_int(place.first_vector, tile.vectors);
        let vectors = Span { start: place.first_vector, end: b.min(end, total), granule: 1 };
        let rows =
            Span { start: place.repeated_rows, end: b.int(signature.index, tile.rows), granule: 1 };
        vectors.for_each(b, |b, vector| {
            let step = self.columns.locate(b, signature, point, vector);
            let within = b.sub(vector, place.first_vector);
            let column = b.mul_int(within, tile.lanes.into());
            let start = b.add(slot, column);
            let finish_rows = |b: &mut Builder, masked: bool| {
                let point = step.across(b, self.product.lane_var(), tile.lanes, masked);
                rows.for_each(b, |b, within| {
                    let (row, index) =
                        (b.add(place.first_row, within), b.mul_int(within, tile.columns()));
                    let index = b.add(index, start);
                    let sum = b.load(self.sums, index, tile.lanes, None);
                    let mut point = self.result_rows().bind(b, signature, &point, row);
                    self.epilogue.emit(b, self.evaluator, &mut point, self.product.reduce, sum);
                });
                Vec::new()
            };
            let masked = if self.columns.is_ragged() && !self.cpu.cheap_masks {
                let left = b.sub(step.end, step.value);
                b.lt_int(left, tile.lanes.into())
            } else {
                b.bool(self.columns.is_ragged())
            };
            b.branch(masked, finish_rows);
        });
    }

    /// Asks for the cache lines that a tile's epilogue will touch, while its sums are computed.
    fn prefetch_epilogue(&self, b: &mut Builder, point: &Point, place: Place) {
        let (product, tile, signature) = (self.product, self.plan.tile, self.signature);
        let mut accesses = self.epilogue.accesses();
        accesses.retain(|access| {
            let (low, high) = access.index.range();
            let bytes = (high - low) as usize * access.dtype.bytes();
            access.index.is_affine()
                && access.index.stride(product.lane_var()) == Some(1)
                && bytes > self.cpu.l2_bytes / 2
        });
        if accesses.is_empty() || self.plan.generic {
            return;
        }
        let first = self.columns.locate(b, signature, point, place.first_vector);
        let point = first.run.with(product.lane_var(), first.value);
        repeat(b, tile.rows, |b, within| {
            let row = b.add(place.first_row, within);
            let mut point = self.result_rows().bind(b, signature, &point, row);
            for access in &accesses {
                let memory = self.evaluator.memory(b, access.buffer, access.dtype);
                let start = self.evaluator.index(b, &mut point, &access.index);
                for column in (0..tile.columns()).step_by(64 / access.dtype.bytes()) {
                    let index = b.add_int(start, column);
                    b.prefetch(memory, index);
                }
            }
        });
    }

    fn result_rows(&self) -> Axis {
        Axis::new(&self.product.rows, self.epilogue.indices())
    }
}
