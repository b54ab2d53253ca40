//! Finds the sliding windows of a product, and cuts them into the tiles of a Winograd algorithm.

use itertools::Itertools;
use millstream_kernel::index::Var;
use millstream_kernel::{Builder, Reg};

use super::super::axis::Axis;
use super::super::product::{Operand, Product};
use super::super::staging::Window;
use super::matrices::{Algorithm, Map};
use crate::nest::{Nest, points};
use crate::schedule::{Point, div_ceil};

/// The most windows that are transformed. Each one multiplies the rounding error.
const MAX_WINDOWS: usize = 2;
/// Fewer channels than this never repay the transforms.
const MIN_CHANNELS: i64 = 8;

/// One window: `result[output] = sum over tap of image[output + tap] * right[tap]`.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub output: Var,
    pub tap: Var,
    /// Whether the image is read at `output - tap`. Taps are then counted from their far end.
    pub reversed: bool,
    pub algorithm: Algorithm,
}

/// A product as one smaller product for each point of the algorithms.
///
/// A convolution or its input gradient has tiles for rows and channels for depth. A filter
/// gradient has it the other way around, and its "taps" are the gradient of the result.
#[derive(Clone)]
pub struct Tiling<'a> {
    pub product: &'a Product<'a>,
    pub cuts: Vec<Cut>,
    pub tiles_are_rows: bool,
    /// As in the product, except that the variables of `cuts` count tiles.
    pub rows: Vec<Var>,
    pub depth: Vec<Var>,
}

impl<'a> Tiling<'a> {
    pub fn candidates(product: &'a Product<'a>) -> Vec<Self> {
        let is_channel = |var: &&Var| product.left.runs_along(**var) && var.extent >= MIN_CHANNELS;
        let tiles_are_rows = product.depth.last().filter(is_channel).is_some();
        let channel = if tiles_are_rows {
            product.depth.last()
        } else {
            product.rows.last().filter(is_channel)
        };
        let Some(&channel) = channel else { return Vec::new() };
        if !tiles_are_rows && !product.right.runs_along(product.lane_var()) {
            return Vec::new();
        }
        let mut choices: Vec<Vec<Cut>> = Vec::new();
        for (&output, &tap) in
            product.rows.iter().rev().cartesian_product(product.depth.iter().rev())
        {
            let is_taken = |cuts: &Vec<Cut>| cuts[0].output == output || cuts[0].tap == tap;
            if [output, tap].contains(&channel) || choices.iter().any(is_taken) {
                continue;
            }
            let cuts = Cut::choices(&product.left, output, tap, tiles_are_rows);
            if !cuts.is_empty() && choices.len() < MAX_WINDOWS {
                choices.insert(0, cuts);
            }
        }
        if choices.is_empty() {
            return Vec::new();
        }
        let tiling = |cuts: Vec<Cut>| {
            let in_tiles = |&var: &Var| {
                let sizes = cuts.iter().flat_map(|cut| {
                    [(cut.output, cut.algorithm.outputs), (cut.tap, cut.algorithm.taps)]
                });
                let size = sizes.filter(|size| size.0 == var).map(|size| size.1).product();
                Var { extent: div_ceil(var.extent, size), ..var }
            };
            let [rows, depth] =
                [&product.rows, &product.depth].map(|vars| vars.iter().map(in_tiles).collect());
            Self { product, cuts, tiles_are_rows, rows, depth }
        };
        choices.into_iter().multi_cartesian_product().map(tiling).collect()
    }

    /// The number of smaller products.
    pub fn points(&self) -> i64 {
        self.cuts.iter().map(|cut| cut.algorithm.points()).product()
    }

    pub fn row_count(&self) -> i64 {
        points(&self.rows)
    }

    pub fn depth_count(&self) -> i64 {
        points(&self.depth)
    }

    /// The variable that the image is consecutive along.
    pub fn channel(&self) -> Var {
        let channels = if self.tiles_are_rows { &self.depth } else { &self.rows };
        channels[channels.len() - 1]
    }

    pub fn row_axis(&self) -> Axis {
        Axis::separate(&self.rows)
    }

    pub fn depth_axis(&self) -> Axis {
        Axis::separate(&self.depth)
    }

    /// The extents of a patch once a map has been applied along the first `done` cuts.
    pub fn extents(&self, map: Map, done: usize) -> Vec<i64> {
        let arities = self.cuts.iter().map(|cut| cut.algorithm.arity(map));
        arities
            .enumerate()
            .map(|(cut, (before, after))| if cut < done { after } else { before })
            .collect()
    }

    /// Points from one neighbour along a cut to the next.
    pub fn stride(&self, cut: usize) -> i64 {
        self.cuts[cut + 1..].iter().map(|cut| cut.algorithm.points()).product()
    }

    /// The point at a place in the image patch of `tile`, masked if it is past the image's end.
    pub fn in_image(&self, b: &mut Builder, tile: &Point, place: &[Reg]) -> (Point, Option<Reg>) {
        self.locate(b, tile, place, |b, cut, offset| {
            let [output, tap] = cut.origin(b, tile);
            let start = b.add(output, tap);
            let (position, first_tap) = (b.add(start, offset), b.int_like(tap, 0));
            let is_ragged = cut.output.extent % cut.algorithm.outputs != 0
                || cut.tap.extent % cut.algorithm.taps != 0;
            let inside =
                is_ragged.then(|| b.lt_int(position, cut.output.extent + cut.tap.extent - 1));
            (vec![(cut.output, position), (cut.tap, cut.tap_value(b, first_tap))], inside)
        })
    }

    /// The point at a place among the taps of `tile`.
    pub fn in_taps(&self, b: &mut Builder, tile: &Point, place: &[Reg]) -> (Point, Option<Reg>) {
        self.locate(b, tile, place, |b, cut, offset| {
            let start = b.mul_int(tile.get(cut.tap), cut.algorithm.taps);
            let tap = b.add(start, offset);
            let inside =
                (cut.tap.extent % cut.algorithm.taps != 0).then(|| b.lt_int(tap, cut.tap.extent));
            (vec![(cut.tap, cut.tap_value(b, tap))], inside)
        })
    }

    /// The point at a place among the results of `tile`.
    pub fn in_results(&self, b: &mut Builder, tile: &Point, place: &[Reg]) -> (Point, Option<Reg>) {
        self.locate(b, tile, place, |b, cut, offset| {
            let start = b.mul_int(tile.get(cut.output), cut.algorithm.outputs);
            let output = b.add(start, offset);
            let is_ragged = cut.output.extent % cut.algorithm.outputs != 0;
            (vec![(cut.output, output)], is_ragged.then(|| b.lt_int(output, cut.output.extent)))
        })
    }

    fn locate(
        &self,
        b: &mut Builder,
        tile: &Point,
        place: &[Reg],
        along: impl Fn(&mut Builder, &Cut, Reg) -> (Vec<(Var, Reg)>, Option<Reg>),
    ) -> (Point, Option<Reg>) {
        self.cuts.iter().zip(place).fold((tile.clone(), None), |(point, mask), (cut, &offset)| {
            let (bindings, inside) = along(b, cut, offset);
            (point.with_all(bindings), b.and_masks(mask, inside))
        })
    }
}

impl Cut {
    /// The algorithms that are accurate enough for a window, if these variables make one.
    fn choices(image: &Operand, output: Var, tap: Var, tiles_are_rows: bool) -> Vec<Self> {
        let Some(Window { terms: [(_, 1), (_, sign @ (1 | -1))] }) =
            Window::between(image, output, tap)
        else {
            return Vec::new();
        };
        let filter = if tiles_are_rows { tap.extent } else { output.extent };
        let most_points = if filter >= 5 { 8 } else { 6 };
        let tiles = (4..=most_points)
            .step_by(2)
            .map(|points| points + 1 - filter)
            .filter(|&tile| tile >= 2);
        let cut = |tile| {
            let (outputs, taps) = if tiles_are_rows { (tile, filter) } else { (filter, tile) };
            Self { output, tap, reversed: sign < 0, algorithm: Algorithm { outputs, taps } }
        };
        tiles.map(cut).collect()
    }

    /// The first output and the first tap of a tile.
    fn origin(&self, b: &mut Builder, tile: &Point) -> [Reg; 2] {
        [(self.output, self.algorithm.outputs), (self.tap, self.algorithm.taps)]
            .map(|(var, size)| b.mul_int(tile.get(var), size))
    }

    fn tap_value(&self, b: &mut Builder, counted: Reg) -> Reg {
        let last = b.int_like(counted, self.tap.extent - 1);
        if self.reversed { b.sub(last, counted) } else { counted }
    }
}

/// Without padding, a window's last axis and the channels are one variable. This parts them.
pub fn with_channels_apart(product: &Product) -> Option<Nest> {
    let mut pairs = product.rows.iter().cartesian_product(&product.depth);
    let (merged, channels) = pairs.find_map(|(&row, &depth)| {
        let ([(merged, 1), (_, channels)] | [(_, channels), (merged, 1)]) =
            Window::between(&product.left, row, depth)?.terms
        else {
            return None;
        };
        let is_merged =
            channels >= MIN_CHANNELS && merged.extent > channels && merged.extent % channels == 0;
        is_merged.then_some((merged, channels))
    })?;
    let mut nest = product.nest.clone();
    nest.split(merged, channels).then_some(nest)
}
