//! The kernels of a Winograd convolution.
//!
//! ```text
//! for each block of depth in the task:
//!     transform the image and the taps, unless that was done ahead
//!     for each point, panel and strip: sum one tile in registers
//! for each row: transform the sums back, repair any that are not finite, and do the epilogue
//! ```

use millstream_kernel::index::Var;
use millstream_kernel::{Builder, Memory, Reg, Scalar};

use super::super::axis::{Span, repeat, unflatten};
use super::super::prefetch::fetch_along;
use super::super::product::Epilogue;
use super::matrices::Map;
use super::plan::{Layout, Plan};
use super::tiling::Tiling;
use super::transform::{Patch, Transformer};
use crate::nest::{BufferId, points};
use crate::schedule::{Context, Evaluator, Job, Point, Signature, div_ceil};
use crate::target::Cpu;

/// The elements that one task of a launch that only transforms should write.
const TASK_ELEMENTS: i64 = 1 << 15;

/// The launches, in order. The stores may depend on `share`.
pub fn jobs(
    tiling: &Tiling,
    plan: &Plan,
    share: Option<Var>,
    cpu: &Cpu,
    context: &mut Context,
) -> Vec<Job> {
    let batches = points(&tiling.product.batch);
    let blocks = plan.shares(tiling) * plan.share_blocks();
    let mut temporary = |copies: i64, layout: Layout| {
        let elements = copies * tiling.points() * layout.point_pitch;
        context.temporary(elements as usize * tiling.product.scalar().bytes())
    };
    let image = plan.image_ahead.then(|| temporary(batches, plan.image_layout(tiling)));
    let taps = plan.taps_ahead.then(|| temporary(batches * blocks, plan.taps_layout(tiling)));
    let kernels = Kernels { tiling, plan, cpu, image, taps };
    let ahead = [
        taps.map(|buffer| kernels.taps_ahead(buffer)),
        image.map(|buffer| kernels.image_ahead(buffer)),
    ];
    ahead.into_iter().flatten().chain([kernels.products(share)]).collect()
}

struct Kernels<'a> {
    tiling: &'a Tiling<'a>,
    plan: &'a Plan,
    cpu: &'a Cpu,
    image: Option<BufferId>,
    taps: Option<BufferId>,
}

/// What every part of one kernel uses.
struct Task<'a> {
    transformer: Transformer<'a>,
    signature: &'a Signature,
    batch: Reg,
    point: Point,
}

impl Kernels<'_> {
    /// A launch with a task for each batch and each combination of `counts`.
    fn job<const N: usize>(
        &self,
        counts: [i64; N],
        body: impl FnOnce(&mut Builder, &Task, [Reg; N]),
    ) -> Job {
        let (mut builder, signature) = (Builder::new(1), Signature::new(Scalar::I64, false));
        let (b, product) = (&mut builder, self.tiling.product);
        let counts = [&[points(&product.batch)][..], &counts].concat();
        let groups = counts.iter().product::<i64>() as u64;
        let group = b.group(signature.index, groups);
        let numbers = unflatten(b, &signature, group, &counts);
        let evaluator = Evaluator::new(product.nest, &signature);
        let task = Task {
            transformer: Transformer {
                tiling: self.tiling,
                plan: self.plan,
                evaluator,
                cpu: self.cpu,
            },
            signature: &signature,
            batch: numbers[0],
            point: product.batch_axis().bind(b, &signature, &Point::default(), numbers[0]),
        };
        body(b, &task, std::array::from_fn(|position| numbers[position + 1]));
        signature.finish(builder, groups)
    }

    fn image_ahead(&self, buffer: BufferId) -> Job {
        let (tiling, layout) = (self.tiling, self.plan.image_layout(self.tiling));
        let tiles = if tiling.tiles_are_rows { tiling.row_count() } else { tiling.depth_count() };
        let each = div_ceil(TASK_ELEMENTS, tiling.points() * layout.line_pitch);
        self.job([div_ceil(tiles, each)], |b, task, [piece]| {
            let mut spans = [tiling.row_count(), tiling.depth_count()]
                .map(|total| Span::piece(b, task.signature, piece, total, total));
            spans[usize::from(!tiling.tiles_are_rows)] =
                Span::piece(b, task.signature, piece, each, tiles);
            let memory = task.signature.memory(b, buffer, tiling.product.scalar(), true);
            let patch = self.image_patch(b, task, memory, spans);
            task.transformer.image(b, &task.point, spans, patch, layout);
        })
    }

    fn taps_ahead(&self, buffer: BufferId) -> Job {
        let (tiling, plan, layout) = (self.tiling, self.plan, self.plan.taps_layout(self.tiling));
        let each = div_ceil(TASK_ELEMENTS, tiling.points() * layout.line_pitch);
        let counts = [plan.shares(tiling), plan.share_blocks(), div_ceil(plan.panels, each)];
        self.job(counts, |b, task, [share, block, piece]| {
            let depth = self.block_span(b, task, share, block);
            let panels = Span::piece(b, task.signature, piece, each, plan.panels);
            let memory = task.signature.memory(b, buffer, tiling.product.scalar(), true);
            let patch = self.taps_patch(b, task, memory, [share, block, panels.start]);
            task.transformer.taps(b, &task.point, [depth, panels], patch, layout);
        })
    }

    fn products(&self, share_var: Option<Var>) -> Job {
        let (tiling, plan, scalar) = (self.tiling, self.plan, self.tiling.product.scalar());
        let counts = [
            plan.shares(tiling),
            div_ceil(plan.strips, plan.task_strips),
            div_ceil(plan.panels, plan.task_panels),
        ];
        let layouts = [plan.image_layout(tiling), plan.taps_layout(tiling), plan.sums_layout()];
        self.job(counts, |b, task, [share, row_piece, column_piece]| {
            let signature = task.signature;
            let rows = Span::piece(b, signature, row_piece, plan.task_rows(), tiling.row_count());
            let panels = Span::piece(b, signature, column_piece, plan.task_panels, plan.panels);
            let [image, taps, sums] = std::array::from_fn(|which| {
                let pitch = layouts[which].point_pitch;
                let memory = match [self.image, self.taps, None][which] {
                    Some(buffer) => signature.memory(b, buffer, scalar, false),
                    None => b.local(scalar, (tiling.points() * pitch) as usize),
                };
                Patch { memory, start: b.zero(signature.index), pitch }
            });
            repeat(b, plan.share_blocks(), |b, block| {
                let depth = self.block_span(b, task, share, block);
                let image = if plan.image_ahead {
                    self.image_patch(b, task, image.memory, [rows, depth])
                } else {
                    task.transformer.image(b, &task.point, [rows, depth], image, layouts[0]);
                    image
                };
                let taps = if plan.taps_ahead {
                    self.taps_patch(b, task, taps.memory, [share, block, panels.start])
                } else {
                    task.transformer.taps(b, &task.point, [depth, panels], taps, layouts[1]);
                    taps
                };
                let is_first = b.eq_int(block, 0);
                repeat(b, tiling.points(), |b, point| {
                    let patches =
                        [image, taps, sums].map(|patch| patch.moved(b, point, patch.pitch));
                    self.multiply(b, patches, [rows, depth, panels], is_first);
                });
            });
            let depth = Span::piece(b, signature, share, plan.share_depth, tiling.depth_count());
            let point = task.point.with_all(share_var.map(|var| (var, share)));
            rows.for_each(b, |b, row| {
                let number = b.sub(row, rows.start);
                let sums = sums.moved(b, number, layouts[2].line_pitch);
                let tile = tiling.row_axis().bind(b, signature, &point, row);
                self.finish_row(b, task, &tile, [depth, panels], sums);
            });
        })
    }

    /// The last blocks of the last share may be empty.
    fn block_span(&self, b: &mut Builder, task: &Task, share: Reg, block: Reg) -> Span {
        let plan = self.plan;
        let share =
            Span::piece(b, task.signature, share, plan.share_depth, self.tiling.depth_count());
        let block = Span::piece(b, task.signature, block, plan.block_depth, plan.share_depth);
        let (start, end) = (b.add(share.start, block.start), b.add(share.start, block.end));
        Span { start, end: b.min(end, share.end), granule: block.granule }
    }

    /// Where a block of the image is, once transformed ahead.
    fn image_patch(&self, b: &mut Builder, task: &Task, memory: Memory, spans: [Span; 2]) -> Patch {
        let pitch = self.plan.image_layout(self.tiling).point_pitch;
        let whole =
            Patch { memory, start: b.mul_int(task.batch, self.tiling.points() * pitch), pitch };
        let strides = spans.iter().zip(self.image_strides());
        strides.fold(whole, |patch, (span, stride)| patch.moved(b, span.start, stride))
    }

    fn taps_patch(
        &self,
        b: &mut Builder,
        task: &Task,
        memory: Memory,
        [share, block, panel]: [Reg; 3],
    ) -> Patch {
        let (plan, layout) = (self.plan, self.plan.taps_layout(self.tiling));
        let each_block = self.tiling.points() * layout.point_pitch;
        let each_share = each_block * plan.share_blocks();
        let start = b.mul_int(task.batch, each_share * plan.shares(self.tiling));
        let patch = Patch { memory, start, pitch: layout.point_pitch };
        patch.moved(b, share, each_share).moved(b, block, each_block).moved(
            b,
            panel,
            layout.line_pitch,
        )
    }

    /// Of a row, and of a step in depth.
    fn image_strides(&self) -> [i64; 2] {
        let pitch = self.plan.image_layout(self.tiling).line_pitch;
        if self.tiling.tiles_are_rows { [pitch, 1] } else { [1, pitch] }
    }

    /// One point's product. Rows past the end are computed from whatever is there, and not used.
    fn multiply(
        &self,
        b: &mut Builder,
        [image, taps, sums]: [Patch; 3],
        spans: [Span; 3],
        is_first: Reg,
    ) {
        let (product, tile) = (self.tiling.product, self.plan.tile);
        let [row_stride, depth_stride] = self.image_strides();
        let sums_pitch = self.plan.sums_layout().line_pitch;
        let [rows, depth, panels] = spans.map(|span| b.sub(span.end, span.start));
        let [zero, one, strip] = [0, 1, tile.rows].map(|value| b.int_like(rows, value));
        b.for_each(zero, panels, one, |b, panel| {
            let taps = taps.moved(b, panel, self.plan.taps_layout(self.tiling).line_pitch);
            b.for_each(zero, rows, strip, |b, row| {
                let image = image.moved(b, row, row_stride);
                let sums = sums.moved(b, panel, tile.columns()).moved(b, row, sums_pitch);
                let initial = b.if_else(
                    is_first,
                    |b| vec![b.zero(product.scalar().lanes(tile.lanes)); tile.sums() as usize],
                    |b| tile.load(b, sums.memory, sums.start, sums_pitch),
                );
                let totals = b.for_loop(zero, depth, one, &initial, |b, step, totals| {
                    let (image, taps) =
                        (image.moved(b, step, depth_stride), taps.moved(b, step, tile.columns()));
                    let (mut totals, right) =
                        (totals.to_vec(), tile.load_row(b, taps.memory, taps.start));
                    tile.update(b, product.dtype(), &mut totals, &right, |b, row| {
                        let index = b.add_int(image.start, row as i64 * row_stride);
                        b.load(image.memory, index, 1, None)
                    });
                    totals
                });
                tile.store(b, sums.memory, sums.start, sums_pitch, &totals);
            });
        });
    }

    fn finish_row(
        &self,
        b: &mut Builder,
        task: &Task,
        tile: &Point,
        [depth, panels]: [Span; 2],
        sums: Patch,
    ) {
        let (tiling, signature, width) = (self.tiling, task.signature, self.plan.tile.vectors);
        let (product, evaluator) = (tiling.product, task.transformer.evaluator);
        let (columns, epilogue) = (&product.column_axis, Epilogue::of(product.nest));
        let (start, end) = (b.mul_int(panels.start, width), b.mul_int(panels.end, width));
        let vectors = Span { start, end: b.min_int(end, columns.vectors()), granule: 1 };
        let count = b.sub(vectors.end, start);
        let elements = b.mul_int(count, columns.lanes.into());
        let total = task.transformer.in_place(b, Map::Results, 0, sums, elements);

        let each_result = |b: &mut Builder, body: &dyn Fn(&mut Builder, &mut Point, Reg, Reg)| {
            let extents = tiling.extents(Map::Results, tiling.cuts.len());
            repeat(b, extents.iter().product(), |b, result| {
                let place = unflatten(b, signature, result, &extents);
                let (point, inside) = tiling.in_results(b, tile, &place);
                let (inside, sums) =
                    (inside.unwrap_or_else(|| b.bool(true)), sums.at(b, tiling, &place));
                b.if_then(inside, |b| {
                    vectors.for_each(b, |b, vector| {
                        let number = b.sub(vector, start);
                        let index = sums.moved(b, number, columns.lanes.into()).start;
                        let sum = b.load(sums.memory, index, columns.lanes, None);
                        let mut point = columns.bind(b, signature, &point, vector);
                        body(b, &mut point, index, sum);
                    });
                });
            });
        };
        // The transforms spread a NaN over its tile, and turn infinities into NaNs.
        let total = b.reduce_lanes(total, Builder::add);
        let is_damaged = is_not_finite(b, total);
        b.if_then(is_damaged, |b| {
            each_result(b, &|b, point, index, sum| {
                let (exact, is_damaged) =
                    (self.direct_sum(b, task, point, depth), is_not_finite(b, sum));
                let repaired = b.select(is_damaged, exact, sum);
                b.store(sums.memory, index, repaired, None);
            });
        });
        each_result(b, &|b, point, _, sum| {
            for access in epilogue.accesses().iter().filter(|_| !tiling.tiles_are_rows) {
                fetch_along(b, (evaluator, self.cpu), point, access, (tiling.channel(), 2));
            }
            epilogue.emit(b, evaluator, point, product.reduce, sum);
        });
    }

    /// One vector of sums by their definition. It stops once all are NaN, as they are throughout a
    /// model that has diverged.
    fn direct_sum(&self, b: &mut Builder, task: &Task, point: &Point, depth: Span) -> Reg {
        let (tiling, signature, lanes) = (self.tiling, task.signature, self.plan.tile.lanes);
        let (product, extents) = (tiling.product, tiling.extents(Map::Taps, 0));
        let initial = [depth.start, b.zero(product.scalar().lanes(lanes))];
        let goes_on = |b: &mut Builder, state: &[Reg]| {
            let is_number = b.eq(state[1], state[1]);
            let is_number = b.convert(is_number, Scalar::I32);
            let numbers = b.reduce_lanes(is_number, Builder::or);
            let (has_number, has_more) = (b.ne_int(numbers, 0), b.lt(state[0], depth.end));
            b.and(has_number, has_more)
        };
        b.while_loop(&initial, goes_on, |b, state| {
            let tile = tiling.depth_axis().bind(b, signature, point, state[0]);
            let sum =
                b.repeat(signature.index, extents.iter().product(), &state[1..], |b, tap, sum| {
                    let place = unflatten(b, signature, tap, &extents);
                    let (mut point, inside) = tiling.in_taps(b, &tile, &place);
                    let inside = inside.unwrap_or_else(|| b.bool(true));
                    let add = |b: &mut Builder| {
                        task.transformer.evaluator.accumulate(b, &mut point, product.reduce, sum)
                    };
                    b.if_else(inside, add, |_| sum.to_vec())
                });
            vec![b.add_int(state[0], 1), sum[0]]
        })[1]
    }
}

fn is_not_finite(b: &mut Builder, x: Reg) -> Reg {
    let difference = b.sub(x, x);
    b.ne(difference, difference)
}
