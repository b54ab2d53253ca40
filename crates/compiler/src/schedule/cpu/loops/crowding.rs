//! Keeps a scatter's sums accurate where many updates land on one place.
//!
//! Each place counts its updates. After so many, its total leaves for a queue and the place starts
//! again from nothing. The queue's entries are applied last, as updates that count too, so a
//! crowded place is summed as a tree. A place with few updates is summed in their order.

use itertools::Itertools;
use millstream_graph::{BinaryOp, DType, Monoid};
use millstream_kernel::index::{Index, Var, Vars};
use millstream_kernel::{Builder, Memory, Reg, Scalar, scalar};

use super::updates::Updates;
use super::walk::{Span, each};
use crate::nest::{BufferId, Combiner, Nest, Store, points};
use crate::schedule::cascade::LONGEST_RUN;
use crate::schedule::destinations::Destinations;
use crate::schedule::{Context, Evaluator, Point, div_ceil, idle_update};

/// The updates that a place takes in at a time if it has only a 16-bit float's digits.
const NARROW_RUN: i64 = 4;
/// The counters that one store clears.
const LINE: i64 = 64;

pub struct Crowding<'a> {
    store: &'a Store,
    dtype: DType,
    run: i64,
    /// The variables that tell updates apart. An update may be a whole window.
    sites: Vec<Var>,
    /// The one among the ordered variables, if any, that runs along such a window.
    along: Option<Var>,
    places: Destinations,
    /// Runs over the queue.
    entry: Var,
    /// Where the queue holds an element of an entry's total.
    queued: Index,
}

/// A task's counters and queue.
struct Task<'a> {
    evaluator: Evaluator<'a>,
    /// Each with the task's first element.
    counts: (Memory, Reg),
    sites: (Memory, Reg),
    totals: Memory,
    window: &'a [Span],
}

impl<'a> Crowding<'a> {
    /// `None` unless the nest adds floats, and has enough updates to crowd a place.
    pub fn of(nest: &'a Nest, along: Option<Var>) -> Option<Self> {
        let scatter = nest.scatter.as_ref()?;
        let (Combiner::Monoid(Monoid::Add), [store]) = (&scatter.combiner, &nest.stores[..]) else {
            return None;
        };
        let dtype = nest.exprs.dtype(store.value);
        let run = if dtype == dtype.accumulator() { LONGEST_RUN } else { NARROW_RUN };
        let sites = scatter.ordered.iter().copied().filter(|&var| Some(var) != along).collect_vec();
        if !dtype.is_float() || dtype.bits() < 16 || points(&sites) <= run {
            return None;
        }
        // An entry takes the place of a run of updates, and is one itself.
        let entry = Vars::of(&nest.vars()).fresh(points(&sites) / (run - 1) + 1)?;
        let layout = [entry].into_iter().chain(nest.outer.iter().copied()).chain(along);
        let (places, queued) =
            (Destinations::of(nest, scatter), Index::row_major(&layout.collect_vec()));
        Some(Self { store, dtype, run, sites, along, places, entry, queued })
    }

    /// Whether the place of an update depends on this variable.
    pub fn varies_with(&self, var: Var) -> bool {
        self.places.key.vars().contains(var)
    }

    /// The bytes of a task's counters.
    pub fn counters(&self) -> i64 {
        div_ceil(self.places.count(), LINE) * LINE
    }

    /// The counters, the queue's sites and the queue's totals, for so many tasks.
    pub fn temporaries(&self, tasks: i64, context: &mut Context) -> [BufferId; 3] {
        let totals = (self.queued.range().1 + 1) * self.dtype.bytes() as i64;
        [tasks * self.counters(), tasks * self.site_words() * 8, totals]
            .map(|bytes| context.temporary(bytes as usize))
    }

    fn site_words(&self) -> i64 {
        self.entry.extent * self.sites.len() as i64
    }

    /// Does one batch.
    pub fn emit(
        &self,
        b: &mut Builder,
        updates: &Updates,
        batch: &Point,
        (task, [counts, sites, totals]): (Reg, [BufferId; 3]),
    ) {
        let (evaluator, window) = (updates.evaluator, &updates.window[..]);
        let signature = evaluator.signature;
        let mut own = |buffer, scalar, elements| {
            let elements = signature.size(b, elements);
            (signature.memory(b, buffer, scalar, true), b.mul(task, elements))
        };
        let task = Task {
            evaluator,
            counts: own(counts, Scalar::U8, self.counters()),
            sites: own(sites, Scalar::I64, self.site_words()),
            totals: signature.memory(b, totals, scalar::storage(self.dtype), true),
            window,
        };
        self.clear(b, &task, batch, &updates.sites);
        let zero = b.zero(Scalar::I64);
        let end = updates.walk(b, batch, &[zero], &|b, site, total, end| {
            updates.apply(b, site.clone(), total);
            vec![self.count(b, &task, site, end[0])]
        })[0];
        b.while_loop(
            &[zero, end],
            |b, queue| b.lt(queue[0], queue[1]),
            |b, queue| {
                let site = self.apply_entry(b, &task, batch, queue[0]);
                vec![b.add_int(queue[0], 1), self.count(b, &task, site, queue[1])]
            },
        );
    }

    /// Clears all the counters, or only those that will be used if that is sooner done.
    fn clear(&self, b: &mut Builder, task: &Task, batch: &Point, updates: &[Span]) {
        let ((counts, first), signature) = (task.counts, task.evaluator.signature);
        if self.counters() > LINE * points(&self.sites) {
            return each(b, signature, batch.clone(), updates, |b, site| {
                let (counter, zero) = (self.counter(b, task, site), b.zero(Scalar::U8));
                b.store(counts, counter, zero, None);
            });
        }
        let (length, step) = (signature.size(b, self.counters()), b.int(Scalar::I64, LINE));
        let (end, zeros) = (b.add(first, length), b.zero(Scalar::U8.lanes(LINE as u16)));
        b.for_each(first, end, step, |b, line| b.store(counts, line, zeros, None));
    }

    fn counter(&self, b: &mut Builder, task: &Task, site: Point) -> Reg {
        let mut corner = site.with_all(self.along.map(|var| (var, b.zero(Scalar::I64))));
        let key = task.evaluator.index(b, &mut corner, &self.places.key);
        b.add(task.counts.1, key)
    }

    /// Counts an update, and gives the queue's new end.
    fn count(&self, b: &mut Builder, task: &Task, site: Point, end: Reg) -> Reg {
        let counter = self.counter(b, task, site.clone());
        let count = b.load(task.counts.0, counter, 1, None);
        // The byte wraps to zero at the end of a run.
        let count = b.add_int(count, 256 / self.run);
        let is_full = b.eq_int(count, 0);
        b.store(task.counts.0, counter, count, None);
        b.if_else(is_full, |b| vec![self.enqueue(b, task, &site, end)], |_| vec![end])[0]
    }

    /// Moves the total of an update's place to the queue, and gives the queue's new end.
    fn enqueue(&self, b: &mut Builder, task: &Task, site: &Point, end: Reg) -> Reg {
        for (position, &var) in (0..).zip(&self.sites) {
            let word = self.site_word(b, task, end, position);
            b.store(task.sites.0, word, site.get(var), None);
        }
        let (evaluator, table, index) = (task.evaluator, self.table(b, task), &self.store.index);
        let nothing = b.constant(scalar::storage(self.dtype), idle_update(Monoid::Add, self.dtype));
        each(b, evaluator.signature, site.with(self.entry, end), task.window, |b, mut point| {
            let total = evaluator.read(b, &mut point, table, index, None);
            evaluator.write(b, &mut point, task.totals, &self.queued, total, None);
            evaluator.write(b, &mut point, table, index, nothing, None);
        });
        b.add_int(end, 1)
    }

    /// Adds an entry's total to its place, and gives the point of an update that lands there.
    fn apply_entry(&self, b: &mut Builder, task: &Task, batch: &Point, entry: Reg) -> Point {
        let values = (0..).zip(&self.sites).map(|(position, &var)| {
            let word = self.site_word(b, task, entry, position);
            (var, b.load(task.sites.0, word, 1, None))
        });
        let (site, evaluator) = (batch.with_all(values), task.evaluator);
        let (table, index) = (self.table(b, task), &self.store.index);
        each(b, evaluator.signature, site.with(self.entry, entry), task.window, |b, mut point| {
            let [old, new] =
                [(table, index), (task.totals, &self.queued)].map(|(memory, index)| {
                    let stored = evaluator.read(b, &mut point, memory, index, None);
                    scalar::decode(b, self.dtype, stored)
                });
            let sum = scalar::binary(b, BinaryOp::Add, self.dtype, old, new);
            let stored = scalar::encode(b, self.dtype, sum);
            evaluator.write(b, &mut point, table, index, stored, None);
        });
        site
    }

    fn site_word(&self, b: &mut Builder, task: &Task, entry: Reg, position: i64) -> Reg {
        let before = b.mul_int(entry, self.sites.len() as i64);
        let first = b.add(task.sites.1, before);
        b.add_int(first, position)
    }

    fn table(&self, b: &mut Builder, task: &Task) -> Memory {
        task.evaluator.memory(b, self.store.buffer, self.dtype)
    }
}
