//! Emits indices, bounds, loads and stores, in the widest form that their strides allow.

use std::ops::RangeInclusive;

use itertools::Itertools;
use millstream_kernel::index::{Atom, Bound, Index};
use millstream_kernel::{Builder, Memory, Reg, Scalar};

use super::{Evaluator, MOST_INTERLEAVED};
use crate::nest::{Expr, ExprId, Load};
use crate::schedule::{Lanes, Point};

/// So many elements in a row make a branch easy to predict.
const LONG_STRETCH: i64 = 512;

/// The strides at which whole vectors and shuffles beat a CPU's gather of so many lanes.
pub fn shuffled_strides(lanes: i64) -> RangeInclusive<i64> {
    2..=(lanes / 2).clamp(4, 8)
}

impl Evaluator<'_> {
    /// An index at the point's first lane, as a scalar.
    pub fn index(&self, b: &mut Builder, point: &mut Point, index: &Index) -> Reg {
        self.sum(b, point, index, None, self.signature.index)
    }

    /// An index in each lane, or a scalar if all lanes agree. A vector is 32 bits wide if that will do.
    pub fn index_across(&self, b: &mut Builder, point: &mut Point, index: &Index) -> Reg {
        let Some(lanes) = point.lanes.filter(|lanes| index.vars().contains(lanes.var)) else {
            return self.index(b, point, index);
        };
        let mut fits = true;
        index.visit(None, &mut |index, _| {
            let (low, high) = index.range();
            fits &= low.abs().max(high.abs()) < 1 << 30;
        });
        let scalar = if fits { Scalar::I32 } else { self.signature.index };
        self.sum(b, point, index, Some(lanes), scalar)
    }

    /// Adds the outermost terms first, so that the builder can move partial sums out of loops.
    fn sum(
        &self,
        b: &mut Builder,
        point: &mut Point,
        index: &Index,
        lanes: Option<Lanes>,
        scalar: Scalar,
    ) -> Reg {
        let wide = self.signature.index;
        let (mut uniform, mut varying) = (b.zero(wide), b.zero(scalar));
        for (atom, scale) in
            index.terms().iter().sorted_by_key(|term| point.depth_of(term.0.vars()))
        {
            let lanes = lanes.filter(|lanes| atom.vars().contains(lanes.var));
            let own = if lanes.is_some() { scalar } else { wide };
            let factor =
                if scale.abs() == 1 { b.int(wide, *scale) } else { self.signature.size(b, *scale) };
            let value = match atom {
                Atom::Var(var) => {
                    let first = b.mul(point.get(*var), factor);
                    uniform = b.add(uniform, first);
                    let Some(lanes) = lanes else { continue };
                    b.lane_index(scalar.lanes(lanes.count))
                }
                Atom::Data(data) => {
                    let value = self.value(b, point, ExprId(data.id));
                    let value = if lanes.is_some() { value } else { b.extract(value, 0) };
                    b.convert(value, own)
                }
                Atom::Div(inner, by) | Atom::Mod(inner, by) => {
                    // Neither side is negative, and unsigned division is the cheaper.
                    let inner = self.sum(b, point, inner, lanes, own);
                    let by = self.signature.size(b, *by);
                    let [inner, by] = [inner, by].map(|x| b.convert(x, own.unsigned()));
                    let is_div = matches!(atom, Atom::Div(..));
                    let result = if is_div { b.div(inner, by) } else { b.rem(inner, by) };
                    b.convert(result, own)
                }
            };
            let factor = b.convert(factor, own);
            let term = b.mul(value, factor);
            let total = if lanes.is_some() { &mut varying } else { &mut uniform };
            *total = b.add(*total, term);
        }
        if index.offset() != 0 {
            let offset = self.signature.size(b, index.offset());
            uniform = b.add(uniform, offset);
        }
        let uniform = b.convert(uniform, scalar);
        b.add(uniform, varying)
    }

    pub fn within(&self, b: &mut Builder, point: &mut Point, bound: &Bound) -> Reg {
        let index = self.index_across(b, point, &bound.index);
        let limit = self.signature.size(b, bound.limit);
        let (low, high) = bound.index.range();
        if high < bound.limit {
            return b.ge_int(index, 0);
        }
        let limit = b.convert(limit, b.scalar_of(index));
        if low >= 0 {
            return b.lt(index, limit);
        }
        // The builder folds each side by its ranges, but one unsigned comparison tests both.
        let (above, below) = (b.ge_int(index, 0), b.lt(index, limit));
        if b.constant_of(above).or(b.constant_of(below)).is_some() {
            return b.and(above, below);
        }
        let [index, limit] = [index, limit].map(|x| b.convert(x, b.scalar_of(x).unsigned()));
        b.lt(index, limit)
    }

    /// Where all the bounds hold.
    pub fn guard(&self, b: &mut Builder, point: &mut Point, bounds: &[Bound]) -> Option<Reg> {
        let ordered = bounds.iter().sorted_by_key(|bound| point.depth_of(bound.index.vars()));
        ordered.fold(None, |mask, bound| {
            let holds = self.within(b, point, bound);
            b.and_masks(mask, Some(holds))
        })
    }

    /// A load's elements as memory holds them.
    pub fn load(&self, b: &mut Builder, point: &mut Point, load: &Load) -> Reg {
        if let Some(picked) = self.load_pattern(b, point, load) {
            return picked;
        }
        let memory = self.memory(b, load.buffer, load.dtype);
        if let Some(picked) = self.load_with_siblings(b, point, memory, load) {
            return picked;
        }
        let guard = self.guard(b, point, &load.guard);
        let Some(is_near) = self.is_near_its_guard(b, point, load) else {
            return self.read(b, point, memory, &load.index, guard);
        };
        let ty = b.element_of(memory).lanes(point.lanes.map_or(1, |lanes| lanes.count));
        let read = |b: &mut Builder| {
            let value = self.read(b, &mut point.clone(), memory, &load.index, guard);
            vec![b.splat(value, ty.lanes)]
        };
        b.if_else(is_near, read, |b| vec![b.zero(ty)])[0]
    }

    /// On a CPU, a strided load whose gaps hold what other loads want. All then pick from the same vectors.
    fn load_with_siblings(
        &self,
        b: &mut Builder,
        point: &mut Point,
        memory: Memory,
        load: &Load,
    ) -> Option<Reg> {
        let is_unmasked = b.threads() == 1 && point.mask.is_none() && load.guard.is_empty();
        let lanes = point.lanes.filter(|lanes| is_unmasked && lanes.mask.is_none())?;
        let stride = self.run_stride(b, &load.index, lanes)?;
        shuffled_strides(lanes.count.into()).contains(&stride).then_some(())?;
        let own = load.index.offset();
        let siblings = self.exprs.iter().filter_map(|(_, expr)| match expr {
            Expr::Load(other)
                if (other.buffer, other.dtype) == (load.buffer, load.dtype)
                    && other.guard.is_empty()
                    && other.index.terms() == load.index.terms()
                    && other.index.offset().div_euclid(stride) == own.div_euclid(stride) =>
            {
                Some(other.index.offset())
            }
            _ => None,
        });
        let (low, high) = siblings.minmax().into_option()?;
        let first = self.index(b, point, &(load.index.clone() + (low - own)));
        let offsets = [own - low, high - low].map(|it| it as u16);
        Some(load_strided(b, memory, first, offsets, stride as u16, lanes.count))
    }

    /// On a CPU, whether any lane is inside a guard that fails for long stretches. A masked load is
    /// slow even with every lane off, and very slow if its address is in no mapped page.
    fn is_near_its_guard(&self, b: &mut Builder, point: &mut Point, load: &Load) -> Option<Reg> {
        let lanes = point.lanes.filter(|_| b.threads() == 1)?;
        let bound = load.guard.iter().find(|bound| {
            let (low, high) = bound.index.range();
            bound.index.stride(lanes.var) == Some(1)
                && (-low).max(high - bound.limit).min(lanes.var.extent) >= LONG_STRETCH
        })?;
        let (first, limit) =
            (self.index(b, point, &bound.index), self.signature.size(b, bound.limit));
        let (has_begun, has_not_ended) =
            (b.gt_int(first, -i64::from(lanes.count)), b.lt(first, limit));
        Some(b.and(has_begun, has_not_ended))
    }

    /// Loads from any memory, under `mask` and the point's own masks.
    pub fn read(
        &self,
        b: &mut Builder,
        point: &mut Point,
        memory: Memory,
        index: &Index,
        mask: Option<Reg>,
    ) -> Reg {
        let mask = b.and_masks(point.mask, mask);
        let Some(lanes) = varying_lanes(b, point, index, mask) else {
            let index = self.index(b, point, index);
            return b.load(memory, index, 1, mask);
        };
        let (mask, count) = (b.and_masks(mask, lanes.mask), lanes.count);
        if let Some(covered) = self.read_covering(b, point, memory, index, lanes, mask) {
            return covered;
        }
        match (self.run_stride(b, index, lanes), mask) {
            (Some(1), _) => {
                let first = self.index(b, point, index);
                b.load(memory, first, count, mask)
            }
            (Some(-1), _) => {
                let (last, mask) = self.reversed_run(b, point, index, count, mask);
                let loaded = b.load(memory, last, count, mask);
                b.permute(loaded, (0..count).rev())
            }
            (Some(stride), None) if shuffled_strides(count.into()).contains(&stride) => {
                let first = self.index(b, point, index);
                load_strided(b, memory, first, [0, 0], stride as u16, count)
            }
            _ => {
                let each = self.index_across(b, point, index);
                let each = b.splat(each, count);
                b.load(memory, each, count, mask)
            }
        }
    }

    /// On a GPU, picks lanes out of the aligned vectors that hold them, where they are shifted,
    /// strided, reversed or masked one by one. A vector with one valid element is safe to read.
    fn read_covering(
        &self,
        b: &mut Builder,
        point: &mut Point,
        memory: Memory,
        index: &Index,
        lanes: Lanes,
        mask: Option<Reg>,
    ) -> Option<Reg> {
        let (count, offset) = (i64::from(lanes.count), index.offset());
        let stride = index.stride(lanes.var).filter(|stride| (1..count).contains(&stride.abs()))?;
        let fits = b.element_of(memory).bytes() as i64 * count <= 16;
        if b.threads() == 1 || !fits || !(index.clone() + -offset).is_aligned(lanes.var, count) {
            return None;
        }
        let first = self.index(b, point, index);
        let position = |lane: u16| offset + stride * i64::from(lane);
        let mut picked = Vec::new();
        for (vector, own) in &(0..lanes.count).chunk_by(|&lane| position(lane).div_euclid(count)) {
            let own = own.collect_vec();
            let any = mask.and_then(|mask| {
                let each = own.iter().map(|&lane| b.extract(mask, lane)).collect_vec();
                each.into_iter().reduce(|x, y| b.or(x, y))
            });
            let (start, width) = if let [lane] = own[..] {
                (position(lane), 1)
            } else {
                (vector * count, lanes.count)
            };
            let element = b.add_int(first, start - offset);
            let loaded = b.load(memory, element, width, any);
            picked.extend(own.iter().map(|&lane| (loaded, (position(lane) - start) as u16)));
        }
        let value = if picked.iter().all(|pick| pick.0 == picked[0].0) {
            b.permute(picked[0].0, picked.iter().map(|pick| pick.1))
        } else {
            let each = picked.iter().map(|&(loaded, lane)| b.extract(loaded, lane)).collect_vec();
            b.concat(&each)
        };
        let zero = b.zero(b.type_of(value));
        Some(
            mask.filter(|&mask| !b.is_uniform(mask))
                .map_or(value, |mask| b.select(mask, value, zero)),
        )
    }

    /// Stores to any memory, under `mask` and the point's own masks.
    pub fn write(
        &self,
        b: &mut Builder,
        point: &mut Point,
        memory: Memory,
        index: &Index,
        value: Reg,
        mask: Option<Reg>,
    ) {
        let mask = b.and_masks(point.mask, mask);
        let Some(lanes) = varying_lanes(b, point, index, mask) else {
            let (index, value) = (self.index(b, point, index), b.extract(value, 0));
            return b.store(memory, index, value, mask);
        };
        let (mask, value) = (b.and_masks(mask, lanes.mask), b.splat(value, lanes.count));
        let (index, value, mask) = match self.run_stride(b, index, lanes) {
            Some(1) => (self.index(b, point, index), value, mask),
            Some(-1) => {
                let (last, mask) = self.reversed_run(b, point, index, lanes.count, mask);
                (last, b.permute(value, (0..lanes.count).rev()), mask)
            }
            _ => {
                let each = self.index_across(b, point, index);
                (b.splat(each, lanes.count), value, mask)
            }
        };
        b.store(memory, index, value, mask);
    }

    /// The stride between lanes, if the target may reach them by consecutive accesses.
    fn run_stride(&self, b: &Builder, index: &Index, lanes: Lanes) -> Option<i64> {
        let stride = index.stride(lanes.var)?;
        if b.threads() > 1 {
            return (stride == 1 && index.is_aligned(lanes.var, lanes.count.into())).then_some(1);
        }
        // So small a stride is seldom a size, but the parts of a complex number or of a point.
        let is_fixed = (-1..=MOST_INTERLEAVED).contains(&stride) || !self.signature.is_generic();
        is_fixed.then_some(stride)
    }

    /// The lowest index of lanes that run backward, and their mask in the order of memory.
    fn reversed_run(
        &self,
        b: &mut Builder,
        point: &mut Point,
        index: &Index,
        count: u16,
        mask: Option<Reg>,
    ) -> (Reg, Option<Reg>) {
        let first = self.index(b, point, index);
        let mask =
            mask.map(|mask| b.uniform(mask).unwrap_or_else(|| b.permute(mask, (0..count).rev())));
        (b.sub_int(first, i64::from(count) - 1), mask)
    }
}

/// The point's lanes, unless an access is the same in all of them.
fn varying_lanes(b: &Builder, point: &Point, index: &Index, mask: Option<Reg>) -> Option<Lanes> {
    point.lanes.filter(|lanes| {
        index.vars().contains(lanes.var) || mask.is_some_and(|mask| b.lanes_of(mask) > 1)
    })
}

/// Loads whole vectors and picks every `stride`th element from the `own`. The last vector ends at the last
/// lane of the `furthest` such load.
fn load_strided(
    b: &mut Builder,
    memory: Memory,
    first: Reg,
    [own, furthest]: [u16; 2],
    stride: u16,
    count: u16,
) -> Reg {
    let span = (count - 1) * stride + furthest + 1;
    let mut picked = None;
    for start in (0..span).step_by(count.into()).map(|start| start.min(span - count)) {
        let index = b.add_int(first, start.into());
        let loaded = b.load(memory, index, count, None);
        let picks = (0..count).map(|lane| match (lane * stride + own).checked_sub(start) {
            Some(offset) if offset < count => count + offset,
            _ => lane,
        });
        picked = Some(b.shuffle(picked.unwrap_or(loaded), loaded, picks));
    }
    picked.expect("there is at least one vector")
}
