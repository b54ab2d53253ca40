//! Joins neighbouring updates of a scatter that go to one place, as those of a sorted sparse matrix do.
//!
//! A block of updates is first scanned in vectors, by segments, which leaves each run's total in its
//! last lane and a bit that marks that lane. Only the marked updates are then applied, so no update
//! waits on memory for the one before it. Whether to do this follows from the first few indices, and
//! runs are cut at fixed positions, so equal inputs give equal bits.
//!
//! It neither sorts nor relies on an order: a place may have any number of runs.

use millstream_graph::DType;
use millstream_kernel::{Builder, Memory, Reg, Scalar, Unary, scalar};

use super::walk::{Loop, Span, each, walk};
use crate::nest::{Combiner, Nest, Scatter, Store};
use crate::schedule::{Evaluator, Point, idle_update};
use crate::target::Cpu;

/// The updates that are looked at to tell whether they come in runs.
const SAMPLE: i64 = 64;
/// The updates that are scanned before any is applied, so that a mispredicted run delays no scan.
const BLOCK: i64 = 512;

pub struct Runs<'a> {
    scatter: &'a Scatter,
    store: &'a Store,
    dtype: DType,
    idle: u64,
    lanes: u16,
}

/// Applies the update of a site, or in its place a run's total, and gives the next carried values.
pub type Apply<'a> = dyn Fn(&mut Builder, Point, Option<Reg>, &[Reg]) -> Vec<Reg> + 'a;

impl<'a> Runs<'a> {
    /// `None` unless there are many updates, which may be joined in any order. Each must be of one element.
    pub fn of(nest: &'a Nest, cpu: &Cpu) -> Option<Self> {
        let scatter = nest.scatter.as_ref()?;
        let (&Combiner::Monoid(monoid), [store]) = (&scatter.combiner, &nest.stores[..]) else {
            return None;
        };
        let dtype = nest.exprs.dtype(store.value);
        let suits = scatter.ordered.last()?.extent >= 2 * SAMPLE
            && dtype == dtype.accumulator()
            && dtype.bits() >= 32;
        // Two vectors of indices share a word of marks, and so a loop whose length is hard to predict.
        let lanes = (cpu.vector_bytes / 2) as u16;
        suits.then(|| Self { scatter, store, dtype, idle: idle_update(monoid, dtype), lanes })
    }

    /// Whether most of the first few updates go where the one before them went.
    pub fn are_common(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        batch: &Point,
        updates: &[Span],
    ) -> Reg {
        let first = batch.with_all(updates.iter().map(|span| (span.over.var, span.start)));
        let fastest = updates[updates.len() - 1];
        let (end, one) = (b.add_int(fastest.start, SAMPLE), b.int(Scalar::I64, 1));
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

    /// Calls `apply` at the last site of each run that is not dropped.
    pub fn walk(
        &self,
        b: &mut Builder,
        (evaluator, batch): (Evaluator, &Point),
        updates: &[Span],
        carried: &[Reg],
        apply: &Apply,
    ) -> Vec<Reg> {
        let (fastest, slower) = updates.split_last().expect("there are updates");
        let (var, lanes, signature) =
            (fastest.over.var, i64::from(self.lanes), evaluator.signature);
        let totals = b.local(scalar::carrier(self.dtype), BLOCK as usize);
        let marks = b.local(Scalar::U32, (BLOCK / lanes) as usize);
        let [block, vector] = [BLOCK, lanes].map(|step| b.int(Scalar::I64, step));
        walk(b, signature, batch.clone(), slower, carried, &mut |b, point, carried| {
            b.for_loop(fastest.start, fastest.end, block, carried, |b, start, carried| {
                let end = b.add(start, block);
                let end = b.min(end, fastest.end);
                let over = Loop { lanes: self.lanes, granule: lanes, ..fastest.over };
                each(b, signature, point.clone(), &[Span { over, start, end }], |b, point| {
                    let slot = b.sub(point.get(var), start);
                    self.scan(b, evaluator, point, [totals, marks], slot);
                });
                b.for_loop(start, end, vector, carried, |b, first, carried| {
                    let slot = b.sub(first, start);
                    let word = b.shr_int(slot, lanes.ilog2().into());
                    let word = b.load(marks, word, 1, None);
                    for_each_bit(b, word, carried, |b, lane, carried| {
                        let (site, slot) = (b.add(first, lane), b.add(slot, lane));
                        let total = b.load(totals, slot, 1, None);
                        apply(b, point.with(var, site), Some(total), carried)
                    })
                })
            })
        })
    }

    /// Stores the running totals of one vector of updates from `slot` on, and its word of marks.
    fn scan(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        mut point: Point,
        [totals, marks]: [Memory; 2],
        slot: Reg,
    ) {
        let lanes = self.lanes;
        let valid = evaluator.value(b, &mut point, self.scatter.valid);
        let valid = b.splat(valid, lanes);
        let valid = point.lanes().and_then(|it| it.mask).map_or(valid, |mask| b.and(valid, mask));
        let place = evaluator.index_across(b, &mut point, &self.store.index);
        let (place, nowhere) = (b.splat(place, lanes), b.int(b.scalar_of(place).lanes(lanes), -1));
        let place = b.select(valid, place, nowhere);
        let next = b.shuffle(place, nowhere, 1..=lanes);
        let (differs, lane) = (b.ne(place, next), b.lane_index(Scalar::U32.lanes(lanes)));
        let (ends, one, none) = (b.and(differs, valid), b.int_like(lane, 1), b.int_like(lane, 0));
        let bit = b.shl(one, lane);
        let word = b.select(ends, bit, none);
        let word = b.reduce_lanes(word, Builder::or);

        // A dropped update has no mark, and so joins the next run, to which it adds nothing.
        let idle = scalar::constant(b, self.dtype, self.idle);
        let (idle, value) =
            (b.splat(idle, lanes), evaluator.value(b, &mut point, self.store.value));
        let mut total = b.select(valid, value, idle);
        for distance in (0..lanes.ilog2()).map(|step| 1 << step) {
            let earlier = b.shuffle(idle, total, (0..lanes).map(|lane| lanes + lane - distance));
            // The bits of the `distance` lanes before each one.
            let (below, further) = (b.sub(bit, one), b.shr_int(bit, distance.into()));
            let further = b.max(further, one);
            let further = b.sub(further, one);
            let between = b.xor(below, further);
            let cuts = b.and(between, word);
            let is_same_run = b.eq_int(cuts, 0);
            let joined =
                evaluator.combine(b, &self.scatter.combiner, self.dtype, &[earlier], &[total])[0];
            total = b.select(is_same_run, joined, total);
        }
        b.store(totals, slot, total, None);
        let at = b.shr_int(slot, lanes.ilog2().into());
        b.store(marks, at, word, None);
    }
}

/// Runs `body` with the position of each set bit, the lowest first.
fn for_each_bit(
    b: &mut Builder,
    word: Reg,
    carried: &[Reg],
    body: impl Fn(&mut Builder, Reg, &[Reg]) -> Vec<Reg>,
) -> Vec<Reg> {
    let trip = |b: &mut Builder, state: &[Reg]| {
        let less = b.sub_int(state[0], 1);
        let (rest, unset) = (b.and(state[0], less), b.not(state[0]));
        let trailing_zeros = b.and(unset, less);
        let position = b.unary(Unary::PopCount, trailing_zeros);
        let position = b.convert(position, Scalar::I64);
        [vec![rest], body(b, position, &state[1..])].concat()
    };
    let initial = [&[word], carried].concat();
    b.while_loop(&initial, |b, state| b.ne_int(state[0], 0), trip).split_off(1)
}
