//! Products with too few columns to fill a vector. Lanes run along the depth instead, a tile holds
//! a vector of partial sums for each of its results, and those are added up at the end.

use itertools::Itertools;
use millstream_graph::{BinaryOp, DType};
use millstream_kernel::index::{Index, Var};
use millstream_kernel::{Builder, Memory, Reg, Scalar, scalar};

use super::axis::{Axis, Span, repeat, round_up, unflatten};
use super::cost::step_cycles;
use super::prefetch::is_worth_fetching;
use super::product::{Epilogue, Operand, Product};
use super::staging::Staged;
use super::tile::Tile;
use crate::nest::{Load, points};
use crate::schedule::{Evaluator, Job, Lanes, Point, Signature, div_ceil};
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
/// A row of at most this many bytes is asked for this many rows before it is read.
const SHORT_ROW_BYTES: i64 = 1024;
const ROWS_AHEAD: i64 = 16;

pub struct InnerPlan {
    /// Its `vectors` count columns.
    pub tile: Tile,
    depth: Axis,
    share_depth: i64,
    task_strips: i64,
    /// Loads of the left operand, each with the index that is asked for meanwhile.
    fetched: Vec<(Load, Index)>,
    /// The copy of the right operand that must be made first, if its depth is not consecutive.
    pub staged: Option<Staged>,
    /// The estimate, for one thread.
    pub cycles: f64,
}

/// Hardware does not fetch ahead along short rows that have gaps between them, as one head's keys do.
fn later_rows(product: &Product, cpu: &Cpu) -> Vec<(Load, Index)> {
    let (row, depth) = (product.rows[product.rows.len() - 1], points(&product.depth));
    let later = |load: &Load| {
        let stride = load.index.stride(row)?;
        let is_short = depth * load.dtype.bytes() as i64 <= SHORT_ROW_BYTES;
        (is_short && stride > depth && is_worth_fetching(load, cpu))
            .then(|| (load.clone(), load.index.clone() + stride * ROWS_AHEAD))
    };
    product.left.loads().filter_map(later).collect()
}

/// Whether each column of a tile is a short vector of results, as a query's scores are in attention.
fn finishes_in_vectors(product: &Product, tile: Tile) -> bool {
    let epilogue = Epilogue::of(product.nest);
    let rows = Axis::new(&product.rows, epilogue.indices());
    tile.rows > 1
        && (tile.rows as u64).is_power_of_two()
        && tile.rows <= tile.lanes.into()
        && rows.run() % tile.rows == 0
        && epilogue.scattered_accesses(rows.fastest()) == 0
}

/// A vector of the sum of each vector's lanes. Each round adds the halves of two vectors at once.
fn sum_each(b: &mut Builder, dtype: DType, mut vectors: Vec<Reg>) -> Reg {
    let mut half = b.lanes_of(vectors[0]) / 2;
    while half > 0 {
        let fold = |pair: &[Reg]| {
            let lanes = b.lanes_of(pair[0]) * pair.len() as u16 / 2;
            let [low, high] = [0, half].map(|start| {
                let picks = (0..lanes).map(|lane| lane / half * 2 * half + lane % half + start);
                b.shuffle(pair[0], pair[pair.len() - 1], picks)
            });
            scalar::binary(b, BinaryOp::Add, dtype, low, high)
        };
        vectors = vectors.chunks(2).map(fold).collect();
        half /= 2;
    }
    vectors[0]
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
        if !right.runs_along(inner) && !right.can_be_stored() {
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
            let lane_sums =
                if finishes_in_vectors(product, tile) { tile.rows / 2 } else { tile.rows };
            div_ceil(columns, tile.vectors) as f64 * each_tile
                + (lane_sums * columns) as f64 * figures.lane_sum_cycles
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
        Some(Self {
            tile,
            depth,
            share_depth,
            task_strips,
            fetched: later_rows(product, cpu),
            staged,
            cycles,
        })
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
        let batches = product.left.in_memory_order(&product.batch);
        let batches = Axis::new(&batches, product.nest.indices().collect_vec());
        let held = b.local(product.scalar(), tile.elements() as usize);
        Span::piece(b, &signature, numbers[1], self.task_strips, all_strips).for_each(
            b,
            |b, strip| {
                let place = unflatten(b, &signature, strip, &[points(&product.batch), strips]);
                let point = batches.bind(b, &signature, &point, place[0]);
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
                    if finishes_in_vectors(product, tile) {
                        let corner = [first_row, first_column];
                        return self.finish_columns(
                            b,
                            (product, evaluator),
                            &point,
                            (corner, own_columns),
                            held,
                            &sums,
                        );
                    }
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
                            let sum = sum_each(b, product.dtype(), vec![partial]);
                            epilogue.emit(b, evaluator, &mut point, product.reduce, sum);
                        });
                    });
                });
            },
        );
        signature.finish(builder, groups)
    }

    /// The epilogue, with lanes down each of the tile's columns.
    fn finish_columns(
        &self,
        b: &mut Builder,
        (product, evaluator): (&Product, Evaluator),
        point: &Point,
        ([first_row, first_column], own_columns): ([Reg; 2], Span),
        held: Memory,
        sums: &[Reg],
    ) {
        let (tile, signature, epilogue) =
            (self.tile, evaluator.signature, Epilogue::of(product.nest));
        for column in 0..tile.vectors {
            let partials = sums[column as usize..].iter().step_by(tile.vectors as usize);
            let totals = sum_each(b, product.dtype(), partials.copied().collect());
            let index = b.int(signature.index, column * tile.rows);
            b.store(held, index, totals, None);
        }
        let rows = Axis::new(&product.rows, epilogue.indices());
        let point = rows.bind(b, signature, point, first_row);
        let lanes = Lanes { var: rows.fastest(), count: tile.rows as u16, mask: None };
        own_columns.for_each(b, |b, column| {
            let (flat, index) = (b.add(first_column, column), b.mul_int(column, tile.rows));
            let point = product.column_axis.axis.bind(b, signature, &point, flat);
            let totals = b.load(held, index, lanes.count, None);
            let mut point = point.across(point.get(lanes.var), lanes);
            epilogue.emit(b, evaluator, &mut point, product.reduce, totals);
        });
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
                for (load, ahead) in &self.fetched {
                    let at = product.rows.iter().map(|&var| (var, rows[row].get(var)));
                    let index = evaluator.index(b, &mut here.with_all(at), ahead);
                    let memory = evaluator.memory(b, load.buffer, load.dtype);
                    b.prefetch(memory, index);
                }
                read(b, &product.left, &product.rows, &rows[row])
            });
            sums
        })
    }
}
