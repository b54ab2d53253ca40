//! Keeps a scatter's sums accurate where many updates land on one place.
//!
//! Each place counts its updates. After so many, its total leaves for a queue and the place starts
//! again from nothing. The queue's entries are applied last, as updates that count too, so a
//! crowded place is summed as a tree. A place with few updates is summed in their order.

use itertools::Itertools;
use millstream_graph::{BinaryOp, DType, Monoid};
use millstream_kernel::index::{Index, Var, Vars};
use millstream_kernel::{Builder, Memory, Reg, Scalar, scalar};

use super::walk::{Span, each, walk};
use crate::nest::{BufferId, Combiner, Nest, Store, points};
use crate::schedule::cascade::LONGEST_RUN;
use crate::schedule::destinations::Destinations;
use crate::schedule::{Context, Evaluator, Point, div_ceil, idle_update};

/// The updates that a place takes in at a time if it has only a 16-bit float's digits.
const NARROW_RUN: i64 = 4;
/// The counters that one store clears.
const LINE: i64 = 64;
/// The updates that are looked at to tell whether they come in runs.
const SAMPLE: i64 = 64;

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

    /// Does one batch. `update` applies the update at a point, of each site that `is_wanted`.
    pub fn emit(
        &self,
        b: &mut Builder,
        (evaluator, batch): (Evaluator, &Point),
        (task, [counts, sites, totals]): (Reg, [BufferId; 3]),
        [updates, window]: [&[Span]; 2],
        (is_wanted, update): (
            impl Fn(&mut Builder, &mut Point) -> Reg,
            impl Fn(&mut Builder, Point),
        ),
    ) {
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
        self.clear(b, &task, batch, updates);
        let zero = b.zero(Scalar::I64);
        let in_memory = |b: &mut Builder| {
            walk(b, signature, batch.clone(), updates, &[zero], &mut |b, mut site, end| {
                let is_wanted = is_wanted(b, &mut site);
                let apply = |b: &mut Builder| {
                    each(b, signature, site.clone(), window, &update);
                    vec![self.count(b, &task, site, end[0])]
                };
                b.if_else(is_wanted, apply, |_| end.to_vec())
            })
        };
        // The two ways give the same bits, so the data may choose.
        let end = if window.is_empty() && self.dtype == self.dtype.accumulator() {
            let has_runs = self.starts_with_runs(b, evaluator, batch, updates);
            b.if_else(
                has_runs,
                |b| vec![self.add_in_registers(b, &task, batch, updates, &is_wanted)],
                in_memory,
            )[0]
        } else {
            in_memory(b)[0]
        };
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

    /// Whether most of the first few updates go where the one before them went.
    fn starts_with_runs(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        batch: &Point,
        updates: &[Span],
    ) -> Reg {
        let (first, fastest) = (first_site(batch, updates), updates[updates.len() - 1]);
        let end = b.add_int(fastest.start, SAMPLE);
        let (end, one) = (b.min(end, fastest.end), b.int(Scalar::I64, 1));
        let initial = [b.int(Scalar::I64, -1), b.zero(Scalar::I64)];
        let last = b.for_loop(fastest.start, end, one, &initial, |b, at, before| {
            let place =
                evaluator.index(b, &mut first.with(fastest.over.var, at), &self.store.index);
            let stays = b.eq(place, before[0]);
            let stays = b.convert(stays, Scalar::I64);
            vec![place, b.add(before[1], stays)]
        });
        b.gt_int(last[1], SAMPLE / 2)
    }

    /// Applies updates of one element each, and gives the queue's end. The latest place's total and
    /// count stay in registers, so that a run of sorted updates does not wait on memory at each.
    fn add_in_registers(
        &self,
        b: &mut Builder,
        task: &Task,
        batch: &Point,
        updates: &[Span],
        is_wanted: impl Fn(&mut Builder, &mut Point) -> Reg,
    ) -> Reg {
        let (evaluator, table, counts) = (task.evaluator, self.table(b, task), task.counts.0);
        let fetch = |b: &mut Builder, site: &Point| {
            let place = evaluator.index(b, &mut site.clone(), &self.store.index);
            let counter = self.counter(b, task, site.clone());
            vec![place, counter, b.load(table, place, 1, None), b.load(counts, counter, 1, None)]
        };
        let put_back = |b: &mut Builder, held: &[Reg]| {
            b.store(table, held[0], held[2], None);
            b.store(counts, held[1], held[3], None);
        };
        let initial = [fetch(b, &first_site(batch, updates)), vec![b.zero(Scalar::I64)]].concat();
        let last = walk(
            b,
            evaluator.signature,
            batch.clone(),
            updates,
            &initial,
            &mut |b, mut site, state| {
                let (held, end, is_wanted) = (&state[..4], state[4], is_wanted(b, &mut site));
                let apply = |b: &mut Builder| {
                    let place = evaluator.index(b, &mut site, &self.store.index);
                    let moves = b.ne(place, held[0]);
                    let exchange = |b: &mut Builder| {
                        put_back(b, held);
                        fetch(b, &site)
                    };
                    let held = b.if_else(moves, exchange, |_| held.to_vec());
                    let value = evaluator.value(b, &mut site, self.store.value);
                    let (total, (count, is_full)) =
                        (b.add(held[2], value), self.counted(b, held[3]));
                    let enqueue = |b: &mut Builder| {
                        b.store(table, place, total, None);
                        let end = self.enqueue(b, task, &site, end);
                        vec![b.load(table, place, 1, None), end]
                    };
                    let after = b.if_else(is_full, enqueue, |_| vec![total, end]);
                    vec![place, held[1], after[0], count, after[1]]
                };
                b.if_else(is_wanted, apply, |_| state.to_vec())
            },
        );
        put_back(b, &last);
        last[4]
    }

    /// A count after one more update, and whether that ends a run. The byte then wraps to zero.
    fn counted(&self, b: &mut Builder, count: Reg) -> (Reg, Reg) {
        let count = b.add_int(count, 256 / self.run);
        (count, b.eq_int(count, 0))
    }

    /// Counts an update, and gives the queue's new end.
    fn count(&self, b: &mut Builder, task: &Task, site: Point, end: Reg) -> Reg {
        let counter = self.counter(b, task, site.clone());
        let count = b.load(task.counts.0, counter, 1, None);
        let (count, is_full) = self.counted(b, count);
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

fn first_site(batch: &Point, updates: &[Span]) -> Point {
    batch.with_all(updates.iter().map(|span| (span.over.var, span.start)))
}
