//! Scatters, in ways that give the same bits on every run.
//!
//! A few updates apply one after another. With few places to land, each place reduces over the
//! updates. Updates that replace compete for their places. Integers, extremes and narrow sums use
//! integer atomics. Otherwise the updates are sorted by place, and each place takes its own in order.

mod atomic;
mod dense;
mod fixed_point;
mod overwrite;
mod places;
mod private;
mod runs;
mod segments;
mod sort;
mod update;
mod window;

use itertools::Itertools;
use millstream_graph::{DType, Monoid};
use millstream_kernel::index::Index;
use millstream_kernel::{Builder, Reg, scalar};

use self::places::Places;
use super::part::{Group, Launch, Part, Size, locate, power_below};
use super::survey::Survey;
use crate::composites::MAX_AXIS;
use crate::nest::{Combiner, Nest, Scatter, points};
use crate::schedule::destinations::Destinations;
use crate::schedule::{Context, Evaluator, Point, idle_update};
use crate::target::Gpu;

/// Up to this many updates, waiting for each costs less than another launch.
const FEW_UPDATES: i64 = 16;
/// A sum of floats that took in more than this, one after another, would lose digits.
const LONGEST_TURN: i64 = 1024;

pub fn plan(nest: &Nest, gpu: &Gpu, context: &mut Context) -> Vec<Launch> {
    let (scatter, threads) = (scatter_of(nest), gpu.group_threads());
    let updates = points(&scatter.ordered);
    let is_narrow = |wide| wide != nest.exprs.dtype(nest.stores[0].value);
    let drifts = float_sum(nest).is_some_and(|wide| updates > LONGEST_TURN || is_narrow(wide));
    let in_turn = || -> Vec<Launch> {
        vec![vec![Box::new(InTurn {
            nest: nest.clone(),
            threads,
            lanes: lanes(nest, nest.rows(), gpu),
        })]]
    };
    if updates <= FEW_UPDATES || nest.rows() >= gpu.busy_threads() && !drifts {
        return in_turn();
    }
    let destinations = Destinations::of(nest, scatter);
    if let Some(launches) = dense::plan(nest, &destinations, gpu, context) {
        return launches;
    }
    let places = Places::new(nest, &destinations).filter(|_| updates <= MAX_AXIS as i64);
    // A sort that can leave its loop costs next to nothing.
    let is_sort_free = places.as_ref().is_some_and(|places| places.are_invariant(nest, context));
    let unsorted = places.as_ref().and_then(|places| overwrite::plan(nest, places, gpu, context));
    if let Some(launches) = unsorted.or_else(|| atomic::plan(nest, is_sort_free, gpu, context)) {
        return launches;
    }
    let Some(places) = &places else { return in_turn() };
    let (mut launches, sorted) = sort::plan(nest, places, gpu, context);
    launches.extend(match monoid_of(nest) {
        Some(_) => segments::plan(nest, sorted, gpu, context),
        None => runs::plan(nest, sorted, gpu),
    });
    launches
}

fn scatter_of(nest: &Nest) -> &Scatter {
    nest.scatter.as_ref().expect("the nest is a scatter")
}

/// The lanes along the last outer variable, where there are `points` for threads to share.
fn lanes(nest: &Nest, points: i64, gpu: &Gpu) -> i64 {
    let contiguous = nest.outer.last().filter(|&&var| nest.stores[0].index.stride(var) == Some(1));
    let lanes = contiguous.map_or(1, |&var| Survey::of_only_stage(nest).dividing_lanes(var));
    lanes.min(power_below(points / (gpu.busy_threads() / 4)))
}

/// How many of so many updates a thread takes. It loads them all first, to keep memory busy.
fn updates_each(updates: i64, gpu: &Gpu) -> i64 {
    power_below(updates / (2 * gpu.busy_threads())).min(4)
}

/// The monoid that combines the one store, the type it accumulates in, and the bits of a value
/// of that type that changes nothing.
fn monoid_of(nest: &Nest) -> Option<(Monoid, DType, u64)> {
    let (&Combiner::Monoid(monoid), [store]) = (&scatter_of(nest).combiner, &nest.stores[..])
    else {
        return None;
    };
    let dtype = nest.exprs.dtype(store.value).accumulator();
    Some((monoid, dtype, idle_update(monoid, dtype)))
}

/// The type that the nest adds floats in, if it does.
fn float_sum(nest: &Nest) -> Option<DType> {
    let (monoid, dtype, _) = monoid_of(nest)?;
    (monoid == Monoid::Add && dtype.is_float()).then_some(dtype)
}

/// The most terms that a total of the nest's may take in, one after another.
fn longest_run(nest: &Nest, longest: i64) -> i64 {
    float_sum(nest).map_or(i64::MAX, |_| longest)
}

fn new_values(b: &mut Builder, evaluator: Evaluator, nest: &Nest, point: &mut Point) -> Vec<Reg> {
    evaluator.values(b, point, &nest.stores.iter().map(|store| store.value).collect_vec())
}

/// The stores' index, or one that equals it, and a point that has its variables.
type Element<'a> = (&'a mut Point, &'a Index);

/// What the stores' buffers hold.
fn read(
    b: &mut Builder,
    evaluator: Evaluator,
    nest: &Nest,
    (point, index): Element,
    mask: Option<Reg>,
) -> Vec<Reg> {
    let old = nest.stores.iter().map(|store| {
        let dtype = nest.exprs.dtype(store.value);
        let memory = evaluator.memory(b, store.buffer, dtype);
        let stored = evaluator.read(b, point, memory, index, mask);
        scalar::decode(b, dtype, stored)
    });
    old.collect()
}

fn write(
    b: &mut Builder,
    evaluator: Evaluator,
    nest: &Nest,
    (point, index): Element,
    values: &[Reg],
    mask: Option<Reg>,
) {
    for (store, &value) in nest.stores.iter().zip(values) {
        let dtype = nest.exprs.dtype(store.value);
        let (memory, stored) =
            (evaluator.memory(b, store.buffer, dtype), scalar::encode(b, dtype, value));
        evaluator.write(b, point, memory, index, stored, mask);
    }
}

/// A thread for each row applies its updates one after another.
struct InTurn {
    nest: Nest,
    threads: i64,
    lanes: i64,
}

impl Part for InTurn {
    fn nest(&self) -> &Nest {
        &self.nest
    }

    fn size(&self) -> Size {
        Size::covering(self.nest.rows() / self.lanes, self.threads)
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let (nest, scatter, evaluator) = (&self.nest, scatter_of(&self.nest), group.evaluator);
        let (index, dtype) = (&nest.stores[0].index, nest.exprs.dtype(nest.stores[0].value));
        group.for_item(b, nest.rows() / self.lanes, |b, item| {
            let row = locate(b, &Point::default(), &nest.outer, self.lanes as u16, item);
            b.repeat(evaluator.signature.index, points(&scatter.ordered), &[], |b, update, _| {
                let mut point = locate(b, &row, &scatter.ordered, 1, update);
                let valid = evaluator.value(b, &mut point, scatter.valid);
                let new = new_values(b, evaluator, nest, &mut point);
                let old = read(b, evaluator, nest, (&mut point, index), None);
                let combined = evaluator.combine(b, &scatter.combiner, dtype, &old, &new);
                write(b, evaluator, nest, (&mut point, index), &combined, Some(valid));
                Vec::new()
            });
        });
    }
}
