//! Carries the operands to the points, and the sums back, one cut at a time and in place.

use millstream_kernel::{Builder, Memory, Reg};

use super::super::axis::{Span, repeat, unflatten};
use super::super::pack::Packer;
use super::super::prefetch::fetch_along;
use super::super::product::{Operand, Product};
use super::matrices::Map;
use super::plan::{Layout, Plan};
use super::tiling::Tiling;
use crate::schedule::{Evaluator, Point};
use crate::target::Cpu;

/// How many channels ahead a filter is fetched: its rows are short, and far apart.
const FETCH_DISTANCE: i64 = 8;

/// Where the values of the first point are. Those of each further one are `pitch` elements on.
#[derive(Clone, Copy)]
pub struct Patch {
    pub memory: Memory,
    pub start: Reg,
    pub pitch: i64,
}

impl Patch {
    /// The patch `count * stride` elements on.
    pub fn moved(self, b: &mut Builder, count: Reg, stride: i64) -> Self {
        let distance = b.mul_int(count, stride);
        Self { start: b.add(self.start, distance), ..self }
    }

    /// The patch that starts at the point with these coordinates.
    pub fn at(self, b: &mut Builder, tiling: &Tiling, place: &[Reg]) -> Self {
        let cuts = place.iter().enumerate();
        cuts.fold(self, |patch, (cut, &offset)| {
            patch.moved(b, offset, tiling.stride(cut) * self.pitch)
        })
    }
}

#[derive(Clone, Copy)]
pub struct Transformer<'a> {
    pub tiling: &'a Tiling<'a>,
    pub plan: &'a Plan,
    pub evaluator: Evaluator<'a>,
    pub cpu: &'a Cpu,
}

impl Transformer<'_> {
    /// Transforms the image for a block of rows and of depth.
    pub fn image(
        &self,
        b: &mut Builder,
        point: &Point,
        [rows, depth]: [Span; 2],
        to: Patch,
        layout: Layout,
    ) {
        let (tiling, signature, lanes) =
            (self.tiling, self.evaluator.signature, self.plan.tile.lanes);
        let mut sides = [(tiling.row_axis(), rows), (tiling.depth_axis(), depth)];
        sides.rotate_left(usize::from(!tiling.tiles_are_rows));
        let [(tile_axis, tiles), (channel_axis, channels)] = sides;
        let ragged = channel_axis.is_ragged(channels, lanes);
        tiles.for_each(b, |b, tile| {
            let point = tile_axis.bind(b, signature, point, tile);
            let number = b.sub(tile, tiles.start);
            let patch = to.moved(b, number, layout.line_pitch);
            self.each_line(b, Map::Image, 0, &[], |b, place, _| {
                channel_axis.walk(
                    b,
                    (signature, &point),
                    channels,
                    lanes.into(),
                    &[],
                    |b, step, _| {
                        let tile = step.across(b, channel_axis.fastest(), lanes, ragged);
                        let patch = patch.moved(b, step.position, 1);
                        self.first_line(b, Map::Image, place, patch, |b, place| {
                            let (point, inside) = tiling.in_image(b, &tile, place);
                            self.read(b, &point, inside, &tiling.product.left)
                        });
                        Vec::new()
                    },
                )
            });
            let elements = b.sub(channels.end, channels.start);
            self.in_place(b, Map::Image, 1, patch, elements);
        });
    }

    /// Transforms the right operand into panels, for a block of depth.
    pub fn taps(
        &self,
        b: &mut Builder,
        point: &Point,
        [depth, panels]: [Span; 2],
        to: Patch,
        layout: Layout,
    ) {
        let (tiling, signature, tile) = (self.tiling, self.evaluator.signature, self.plan.tile);
        let product = tiling.product;
        let is_packed = !product.right.runs_along(product.lane_var());
        if is_packed {
            self.pack_taps(b, point, [depth, panels], to, layout);
        }
        let columns = &product.column_axis;
        let width = b.int(signature.index, tile.columns());
        depth.for_each(b, |b, position| {
            let point = tiling.depth_axis().bind(b, signature, point, position);
            let number = b.sub(position, depth.start);
            let patch = to.moved(b, number, tile.columns());
            panels.for_each(b, |b, panel| {
                let number = b.sub(panel, panels.start);
                let patch = patch.moved(b, number, layout.line_pitch);
                if is_packed {
                    self.in_place(b, Map::Taps, 0, patch, width);
                    return;
                }
                self.each_line(b, Map::Taps, 0, &[], |b, place, _| {
                    repeat(b, tile.vectors, |b, within| {
                        let vector = columns.in_panel(b, signature, panel, tile.vectors, within);
                        let across = columns.bind(b, signature, &point, vector);
                        let patch = patch.moved(b, within, tile.lanes.into());
                        self.first_line(b, Map::Taps, place, patch, |b, place| {
                            let (mut point, inside) = tiling.in_taps(b, &across, place);
                            for load in product.right.loads().filter(|_| tiling.tiles_are_rows) {
                                fetch_along(
                                    b,
                                    (self.evaluator, self.cpu),
                                    &mut point,
                                    load,
                                    (tiling.channel(), FETCH_DISTANCE),
                                );
                            }
                            self.read(b, &point, inside, &product.right)
                        });
                    });
                    Vec::new()
                });
                self.in_place(b, Map::Taps, 1, patch, width);
            });
        });
    }

    /// Packs each tap of a filter whose columns are not consecutive, where its point will be.
    fn pack_taps(
        &self,
        b: &mut Builder,
        point: &Point,
        spans: [Span; 2],
        to: Patch,
        layout: Layout,
    ) {
        let (tiling, signature) = (self.tiling, self.evaluator.signature);
        let depth = tiling.depth.iter().copied().filter(|var| var.extent > 1).collect();
        let product = Product { depth, ..tiling.product.clone() };
        let packer = Packer {
            product: &product,
            tile: self.plan.tile,
            pitch: layout.line_pitch,
            evaluator: self.evaluator,
        };
        let zero = b.zero(signature.index);
        let tile = point.with_all(tiling.cuts.iter().map(|cut| (cut.tap, zero)));
        let extents = tiling.extents(Map::Taps, 0);
        repeat(b, extents.iter().product(), |b, tap| {
            let place = unflatten(b, signature, tap, &extents);
            let (point, _) = tiling.in_taps(b, &tile, &place);
            let patch = to.at(b, tiling, &place);
            packer.pack_right(b, &point, spans, patch.memory, patch.start);
        });
    }

    /// Applies a map along the cuts from `first_cut` on, to `elements` of each point. Returns a
    /// vector that is not finite if any result is not.
    pub fn in_place(
        &self,
        b: &mut Builder,
        map: Map,
        first_cut: usize,
        patch: Patch,
        elements: Reg,
    ) -> Reg {
        let (tiling, lanes) = (self.tiling, self.plan.tile.lanes);
        let zero = b.zero(tiling.product.scalar().lanes(lanes));
        let [start, step] = [0, lanes.into()].map(|value| b.int_like(elements, value));
        (first_cut..tiling.cuts.len()).fold(zero, |_, cut| {
            let (algorithm, stride) =
                (tiling.cuts[cut].algorithm, tiling.stride(cut) * patch.pitch);
            self.each_line(b, map, cut, &[zero], |b, place, total| {
                let line = patch.at(b, tiling, place);
                b.for_loop(start, elements, step, total, |b, element, total| {
                    let line = line.moved(b, element, 1);
                    let load = |position| {
                        let index = b.add_int(line.start, position * stride);
                        b.load(line.memory, index, lanes, None)
                    };
                    let values: Vec<Reg> = (0..algorithm.arity(map).0).map(load).collect();
                    let results = self.store_line(b, map, cut, line, &values);
                    vec![
                        results
                            .iter()
                            .chain(total)
                            .copied()
                            .reduce(|x, y| b.add(x, y))
                            .unwrap_or(zero),
                    ]
                })
            })[0]
        })
    }

    /// Loops over the lines of a patch that run along one cut, giving each one's first place.
    fn each_line(
        &self,
        b: &mut Builder,
        map: Map,
        cut: usize,
        initial: &[Reg],
        body: impl FnOnce(&mut Builder, &[Reg], &[Reg]) -> Vec<Reg>,
    ) -> Vec<Reg> {
        let signature = self.evaluator.signature;
        let mut extents = self.tiling.extents(map, cut);
        extents.remove(cut);
        b.repeat(signature.index, extents.iter().product(), initial, |b, line, carried| {
            let mut place = unflatten(b, signature, line, &extents);
            place.insert(cut, b.zero(signature.index));
            body(b, &place, carried)
        })
    }

    /// Applies a map along the first cut, to values that `read` finds by their places.
    fn first_line(
        &self,
        b: &mut Builder,
        map: Map,
        place: &[Reg],
        patch: Patch,
        read: impl Fn(&mut Builder, &[Reg]) -> Reg,
    ) {
        let value = |position| {
            let place = [&[b.int_like(place[0], position)], &place[1..]].concat();
            read(b, &place)
        };
        let values: Vec<Reg> = (0..self.tiling.extents(map, 0)[0]).map(value).collect();
        let line = patch.at(b, self.tiling, place);
        self.store_line(b, map, 0, line, &values);
    }

    fn store_line(
        &self,
        b: &mut Builder,
        map: Map,
        cut: usize,
        line: Patch,
        values: &[Reg],
    ) -> Vec<Reg> {
        let results = self.tiling.cuts[cut].algorithm.apply(b, map, values);
        for (position, &result) in (0..).zip(&results) {
            let index = b.add_int(line.start, position * self.tiling.stride(cut) * line.pitch);
            b.store(line.memory, index, result, None);
        }
        results
    }

    /// An operand's vector, or zero where `inside` is off.
    fn read(&self, b: &mut Builder, point: &Point, inside: Option<Reg>, operand: &Operand) -> Reg {
        let value =
            self.tiling.product.factor(b, self.evaluator, &mut point.masked(inside), operand);
        let value = b.splat(value, self.plan.tile.lanes);
        operand.zero_outside(b, value, inside)
    }
}
