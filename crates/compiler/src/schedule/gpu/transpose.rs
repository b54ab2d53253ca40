//! Pointwise nests that read along one variable and write along another. A group reads a tile in
//! the one order, and takes it from shared memory in the other, so that both are coalesced.
//!
//! Only the loads that cross the stores' order are staged, and only for one such variable.

use itertools::Itertools;
use millstream_kernel::index::Var;
use millstream_kernel::{Builder, Reg, scalar};

use super::part::{Group, Part, Size, div_rem, locate, power_above};
use super::survey::Survey;
use crate::nest::{Expr, ExprId, Nest, points};
use crate::schedule::{Lanes, Point, div_ceil};
use crate::target::Gpu;

/// With a shorter side than this, the cache does as well as a tile.
const SHORTEST_SIDE: i64 = 8;

pub struct Transpose {
    nest: Nest,
    threads: i64,
    /// The loads that go through shared memory.
    staged: Vec<ExprId>,
    read: Side,
    written: Side,
}

#[derive(Clone, Copy)]
struct Side {
    var: Var,
    length: i64,
    lanes: i64,
}

impl Transpose {
    pub fn choose(nest: &Nest, gpu: &Gpu) -> Option<Self> {
        let (&written, slower) = nest.outer.split_last()?;
        let survey = Survey::of_only_stage(nest);
        let across = |read: Var| {
            let crosses = move |id: &ExprId| {
                let Expr::Load(load) = &nest.exprs[*id] else { return false };
                load.index.stride(read).is_some_and(|stride| stride.abs() == 1)
                    && load
                        .index
                        .stride(written)
                        .is_some_and(|stride| stride.abs() >= SHORTEST_SIDE)
            };
            survey.loads().filter(crosses).collect_vec()
        };
        let long = slower.iter().copied().filter(|var| var.extent >= SHORTEST_SIDE);
        let read = long.max_by_key(|&var| across(var).len())?;
        let staged = across(read);
        let threads = gpu.group_threads();
        if staged.is_empty() || written.extent < SHORTEST_SIDE || nest.rows() < 16 * threads {
            return None;
        }

        let bytes: i64 = staged.iter().map(|&id| nest.exprs.dtype(id).bytes() as i64).sum();
        let is_large = nest.rows() >= 8 * gpu.busy_threads();
        let fits = |area: &i64| 2 * area * bytes <= (gpu.shared_bytes as i64).min(48 << 10);
        let area =
            [16 * threads, 4 * threads].into_iter().skip(usize::from(!is_large)).find(fits)?;
        let square = 1 << (area.ilog2() / 2);
        let length = square.max(area / power_above(written.extent)).min(power_above(read.extent));
        let side = |var, length: i64| Side {
            var,
            length,
            lanes: survey.dividing_lanes(var).min(area / threads).min(length),
        };
        let (read, written) = (side(read, length), side(written, area / length));
        Some(Self { nest: nest.clone(), threads, staged, read, written })
    }

    /// The outer variables, with the two sides counted in tiles.
    fn tiles(&self) -> Vec<Var> {
        let tiled = |var: &Var| match [self.read, self.written].iter().find(|side| side.var == *var)
        {
            Some(side) => Var { extent: div_ceil(var.extent, side.length), ..*var },
            None => *var,
        };
        self.nest.outer.iter().map(tiled).collect()
    }

    /// Visits the thread's vectors of the tile, which run along `fast`. `visit` also gets their
    /// coordinates in the tile.
    fn for_each_vector(
        &self,
        b: &mut Builder,
        group: &Group,
        tile: &Point,
        [fast, slow]: [Side; 2],
        mut visit: impl FnMut(&mut Builder, Point, Reg, Reg),
    ) {
        let vectors = fast.length / fast.lanes;
        for pass in 0..vectors * slow.length / self.threads {
            let item = b.add_int(group.thread, pass * self.threads);
            let (row, vector) = div_rem(b, item, vectors);
            let column = b.mul_int(vector, fast.lanes);
            let mut mask = None;
            let [first, other] = [(fast, column), (slow, row)].map(|(side, offset)| {
                let start = b.mul_int(tile.get(side.var), side.length);
                let value = b.add(start, offset);
                let inside = b.lt_int(value, side.var.extent);
                mask = b.and_masks(mask, Some(inside));
                value
            });
            let lanes = Lanes { var: fast.var, count: fast.lanes as u16, mask: None };
            visit(b, tile.with(slow.var, other).across(first, lanes).masked(mask), column, row);
        }
    }
}

impl Part for Transpose {
    fn nest(&self) -> &Nest {
        &self.nest
    }

    fn size(&self) -> Size {
        Size::new(points(&self.tiles()), self.threads)
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let (evaluator, exprs) = (group.evaluator, &self.nest.exprs);
        let tile = locate(b, &Point::default(), &self.tiles(), 1, group.number);
        let staged = self.staged.iter().map(|&id| {
            // Padding each row by a word spreads a column over the banks.
            let storage = scalar::storage(exprs.dtype(id));
            let pitch = self.read.length + (4 / storage.bytes() as i64).max(1);
            (id, b.local(storage, (self.written.length * pitch) as usize), pitch)
        });
        let staged = staged.collect_vec();
        // The element of each lane, where lanes are `step` apart.
        let places = |b: &mut Builder, row: Reg, column: Reg, pitch: i64, lanes: i64, step: i64| {
            let start = b.mul_int(row, pitch);
            let first = b.add(start, column);
            let each = (0..lanes).map(|lane| b.add_int(first, lane * step)).collect_vec();
            b.concat(&each)
        };

        let mut pending = Vec::new();
        self.for_each_vector(
            b,
            group,
            &tile,
            [self.read, self.written],
            |b, mut point, column, row| {
                for &(id, memory, pitch) in &staged {
                    let each = places(b, row, column, pitch, self.read.lanes, 1);
                    pending.push((memory, each, evaluator.stored(b, &mut point, id)));
                }
            },
        );
        pending.into_iter().for_each(|(memory, each, bits)| b.store(memory, each, bits, None));
        b.barrier();

        let stores = (0..self.nest.stores.len()).collect_vec();
        self.for_each_vector(
            b,
            group,
            &tile,
            [self.written, self.read],
            |b, mut point, row, column| {
                for &(id, memory, pitch) in &staged {
                    let each = places(b, row, column, pitch, self.written.lanes, pitch);
                    let bits = b.load(memory, each, self.written.lanes as u16, None);
                    evaluator.assume_stored(b, &mut point, id, bits);
                }
                evaluator.store_all(b, &mut point, &stores);
            },
        );
    }
}
