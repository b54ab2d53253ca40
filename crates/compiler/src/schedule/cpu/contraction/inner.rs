//! Products with too few columns to fill a vector. Lanes run along the depth instead, a tile holds
//! a vector of partial sums for each of its results, and those are added up at the end.

use itertools::Itertools;
use millstream_graph::BinaryOp;
use millstream_kernel::index::Var;
use millstream_kernel::{Builder, Reg, Scalar, scalar};

use super::axis::{Axis, Span, repeat, round_up, unflatten};
use super::cost::step_cycles;
use super::product::{Epilogue, Operand, Product};
use super::staging::Staged;
use super::tile::Tile;
use crate::nest::points;
use crate::schedule::{Evaluator, Job, Point, Signature, div_ceil};
use crate::target::Cpu;

/// Rows and columns together, since each may need a register for its address.
const MAX_SIDES: i64 = 9;
/// The cycles to enter and leave a tile's loop, and what a step pays for a mask where those are not cheap.
const TILE_CYCLES: f64 = 10.0;
const MASK_CYCLES: f64 = 4.0;
/// A sum is cut into at most so many shares, when there are few sums.
const MAX_SHARES: i64 = 64;
/// A lane that took in more products than this would lose digits, so further ones go to other shares.
const MAX_STEPS: i64 = 1024;

pub struct InnerPlan {
    /// Its `vectors` count columns.
    pub tile: Tile,
    depth: Axis,
    share_depth: i64,
    task_strips: i64,
    /// The copy of the right operand that must be made first, if its depth is not consecutive.
    pub staged: Option<Staged>,
    /// The estimate, for one thread.
    pub cycles: f64,
}

impl InnerPlan {
    /// With the given tile, or else the best.
    pub fn new(product: &Product, cpu: &Cpu, tile: Option<Tile>) -> Option<Self> {
        let (Product { left, right, .. }, figures) = (product, &cpu.figures);
        let [batches, rows, columns] =
            [&product.batch, &product.rows, &product.columns].map(|vars| points(vars));
        let bytes = product.scalar().bytes() as i64;
        let lanes = cpu.vector_bytes as i64 / bytes.max(4);
        let inner = product.depth[product.depth.len() - 1];
        if columns > rows || columns >= lanes || !left.runs_along(inner) {
            return None;
        }
        let staged = (!right.runs_along(inner))
            .then(|| Staged::by_depth(product, &product.right, &product.columns));
        let right_indices = if staged.is_some() { Vec::new() } else { right.indices() };
        let depth = Axis::new(&product.depth, [left.indices(), right_indices].concat());
        let steps = (depth.extent() / depth.run() * div_ceil(depth.run(), lanes)) as f64;

        let strip_cycles = |tile: Tile| {
            let work = (tile.rows * left.extra_work() + tile.vectors * right.extra_work()) as f64;
            let masking =
                if depth.run() % lanes == 0 || cpu.cheap_masks { 0.0 } else { MASK_CYCLES };
            let each_tile = steps
                * (step_cycles(tile, true, figures) + work / figures.issue + masking)
                + TILE_CYCLES;
            let fetching =
                figures.far_cycles(tile.rows * depth.extent() * bytes) * figures.exposed_share;
            div_ceil(columns, tile.vectors) as f64 * each_tile
                + (tile.rows * columns) as f64 * figures.lane_sum_cycles
                + fetching
        };
        let cycles = |tile: Tile| (batches * div_ceil(rows, tile.rows)) as f64 * strip_cycles(tile);
        let tiles = Tile::all(cpu, rows, columns, lanes as u16)
            .filter(|tile| tile.rows + tile.vectors <= MAX_SIDES);
        let tile = tile.or_else(|| tiles.min_by(|&x, &y| cycles(x).total_cmp(&cycles(y))))?;

        let strips = batches * div_ceil(rows, tile.rows);
        let shares =
            ((strip_cycles(tile) / figures.ample_task_cycles) as i64).min(MAX_SHARES / strips);
        let shares = if shares < 4 { 1 } else { shares }.max(div_ceil(steps as i64, MAX_STEPS));
        let share_depth = round_up(div_ceil(depth.extent(), shares), lanes);
        let staging =
            staged.as_ref().map_or(0.0, |staged| staged.elements() as f64 + figures.launch_cycles);
        let task_strips = (figures.ample_task_cycles / strip_cycles(tile)).ceil() as i64;
        let cycles = cycles(tile) + staging;
        Some(Self { tile, depth, share_depth, task_strips, staged, cycles })
    }

    pub fn shares(&self) -> i64 {
        div_ceil(self.depth.extent(), self.share_depth)
    }

    /// The launch. The stores may depend on `share`.
    pub fn job(&self, product: &Product, share: Option<Var>) -> Job {
        let (mut builder, signature) = (Builder::new(1), Signature::new(Scalar::I64, false));
        let (b, tile) = (&mut builder, self.tile);
        let (rows, columns) = (points(&product.rows), points(&product.columns));
        let strips = div_ceil(rows, tile.rows);
        let all_strips = points(&product.batch) * strips;
        let counts = [self.shares(), div_ceil(all_strips, self.task_strips)];
        let groups = (counts[0] * counts[1]) as u64;
        let group = b.group(signature.index, groups);
        let numbers = unflatten(b, &signature, group, &counts);
        let depth = Span::piece(b, &signature, numbers[0], self.share_depth, self.depth.extent());
        let point = Point::default().with_all(share.map(|share| (share, numbers[0])));

        let (evaluator, epilogue) =
            (Evaluator::new(product.nest, &signature), Epilogue::of(product.nest));
        let held = b.local(product.scalar(), tile.elements() as usize);
        Span::piece(b, &signature, numbers[1], self.task_strips, all_strips).for_each(
            b,
            |b, strip| {
                let place = unflatten(b, &signature, strip, &[points(&product.batch), strips]);
                let point = product.batch_axis().bind(b, &signature, &point, place[0]);
                let (first_row, own_rows) =
                    Span::moved_back(b, &signature, place[1], tile.rows, rows);
                repeat(b, div_ceil(columns, tile.vectors), |b, panel| {
                    let (first_column, own_columns) =
                        Span::moved_back(b, &signature, panel, tile.vectors, columns);
                    let sums = self.multiply(
                        b,
                        (product, evaluator),
                        &point,
                        [first_row, first_column],
                        depth,
                    );
                    let zero = b.zero(signature.index);
                    tile.store(b, held, zero, tile.columns(), &sums);
                    own_rows.for_each(b, |b, row| {
                        let flat = b.add(first_row, row);
                        let point = Axis::new(&product.rows, epilogue.indices())
                            .bind(b, &signature, &point, flat);
                        own_columns.for_each(b, |b, column| {
                            let flat = b.add(first_column, column);
                            let mut point =
                                product.column_axis.axis.bind(b, &signature, &point, flat);
                            let before = b.mul_int(row, tile.vectors);
                            let number = b.add(before, column);
                            let index = b.mul_int(number, tile.lanes.into());
                            let partial = b.load(held, index, tile.lanes, None);
                            let sum = b.reduce_lanes(partial, |b, x, y| {
                                scalar::binary(b, BinaryOp::Add, product.dtype(), x, y)
                            });
                            epilogue.emit(b, evaluator, &mut point, product.reduce, sum);
                        });
                    });
                });
            },
        );
        signature.finish(builder, groups)
    }

    fn multiply(
        &self,
        b: &mut Builder,
        (product, evaluator): (&Product, Evaluator),
        point: &Point,
        [first_row, first_column]: [Reg; 2],
        depth: Span,
    ) -> Vec<Reg> {
        let (tile, signature) = (self.tile, evaluator.signature);
        let rows = Axis::new(&product.rows, product.left.indices());
        let rows = rows.bind_several(b, signature, point, first_row, tile.rows);
        let columns =
            product.column_axis.axis.bind_several(b, signature, point, first_column, tile.vectors);
        let zeros = vec![b.zero(product.scalar().lanes(tile.lanes)); tile.sums() as usize];
        self.depth.walk(b, (signature, point), depth, tile.lanes.into(), &zeros, |b, step, sums| {
            let is_ragged = self.depth.run() % i64::from(tile.lanes) != 0;
            let here = step.across(b, self.depth.fastest(), tile.lanes, is_ragged);
            let read = |b: &mut Builder, operand: &Operand, side: &[Var], at: &Point| {
                let mut point = here.with_all(side.iter().map(|&var| (var, at.get(var))));
                let value = product.factor(b, evaluator, &mut point, operand);
                operand.zero_outside(b, value, here.lanes().and_then(|lanes| lanes.mask))
            };
            let right = columns
                .iter()
                .map(|at| read(b, &product.right, &product.columns, at))
                .collect_vec();
            let mut sums = sums.to_vec();
            tile.update(b, (product, evaluator), &mut sums, &right, |b, row| {
                read(b, &product.left, &product.rows, &rows[row])
            });
            sums
        })
    }
}
