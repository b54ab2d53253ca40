//! Applies a monoid's sorted updates, in a time that does not depend on how many each place has.
//!
//! A thread takes one block of a list, and applies each run of equal places that is inside it. The
//! totals of its first and last runs go into a shorter list, which the next launch takes likewise.

use itertools::{Itertools, izip};
use millstream_graph::DType;
use millstream_kernel::{Builder, Memory, Reg, scalar};

use super::sort::Sorted;
use super::{lanes, monoid_of, new_values, read, scatter_of, write};
use crate::nest::{BufferId, Nest};
use crate::schedule::gpu::part::{Group, Launch, Part, Size, div_rem, locate, power_below};
use crate::schedule::{Context, Point, div_ceil};
use crate::target::Gpu;

const SHORTEST_BLOCK: i64 = 16;
const LONGEST_BLOCK: i64 = 64;
/// How many entries a thread loads before it takes in the first.
const IN_FLIGHT: i64 = 4;

#[derive(Clone)]
struct List {
    sorted: Sorted,
    /// An element for each entry and row. The first list has the updates themselves instead.
    totals: Option<BufferId>,
}

struct Segments {
    nest: Nest,
    threads: i64,
    lanes: i64,
    block: i64,
    from: List,
    /// Unless one block holds all.
    to: Option<List>,
    /// The type of the totals, and the bits of one that has taken in nothing.
    nothing: (DType, u64),
}

pub fn plan(nest: &Nest, sorted: Sorted, gpu: &Gpu, context: &mut Context) -> Vec<Launch> {
    let (_, wide, identity) = monoid_of(nest).expect("the combiner is a monoid");
    let (mut launches, mut next) = (Vec::<Launch>::new(), Some(List { sorted, totals: None }));
    while let Some(from) = next.take() {
        let (length, lists) = (from.sorted.length, from.sorted.places.lists());
        let lanes = lanes(nest, nest.rows() * length / SHORTEST_BLOCK, gpu);
        let share = length * (nest.rows() / lanes) / gpu.busy_threads();
        let mut block = power_below(share).clamp(SHORTEST_BLOCK, LONGEST_BLOCK);
        if length < 2 * SHORTEST_BLOCK {
            // The step past the end finishes the last run.
            block = div_ceil(length + 1, IN_FLIGHT) * IN_FLIGHT;
        } else {
            let length = 2 * div_ceil(length, block);
            let keys =
                context.temporary((lists * length) as usize * from.sorted.key_type().bytes());
            let totals = Some(context.temporary((nest.rows() * length) as usize * wide.bytes()));
            next = Some(List { sorted: Sorted { length, keys, ..from.sorted.clone() }, totals });
        }
        let (nest, threads, to) = (nest.clone(), gpu.group_threads(), next.clone());
        launches.push(vec![Box::new(Segments {
            nest,
            threads,
            lanes,
            block,
            from,
            to,
            nothing: (wide, identity),
        })]);
    }
    launches
}

/// A thread's place among the rows and the blocks.
struct Seat {
    row: Point,
    /// The first of its rows.
    offset: Reg,
    keys: Memory,
    start: Reg,
}

impl Segments {
    fn items(&self) -> i64 {
        div_ceil(self.from.sorted.length, self.block) * (self.nest.rows() / self.lanes)
    }

    /// A list's totals, and the thread's element for a position.
    fn total(
        &self,
        b: &mut Builder,
        group: &Group,
        seat: &Seat,
        id: BufferId,
        position: Reg,
    ) -> (Memory, Reg) {
        let (stored, is_written) = (scalar::storage(self.nothing.0), Some(id) != self.from.totals);
        let first = b.mul_int(position, self.nest.rows());
        (group.evaluator.signature.memory(b, id, stored, is_written), b.add(first, seat.offset))
    }

    /// The key and the value at a position, which past the end lands nowhere.
    fn load(&self, b: &mut Builder, group: &Group, seat: &Seat, position: Reg) -> [Reg; 2] {
        let sorted = &self.from.sorted;
        let (exists, position) =
            (b.lt_int(position, sorted.length), b.min_int(position, sorted.length - 1));
        let entry = b.add(seat.start, position);
        let (key, nowhere) = (b.load(seat.keys, entry, 1, None), sorted.nowhere(b));
        let value = if let Some(totals) = self.from.totals {
            let (memory, element) = self.total(b, group, seat, totals, position);
            let stored = b.load(memory, element, self.lanes as u16, None);
            scalar::decode(b, self.nothing.0, stored)
        } else {
            let mut point = sorted.update(b, group, &seat.row, entry);
            new_values(b, group.evaluator, &self.nest, &mut point)[0]
        };
        [b.select(exists, key, nowhere), value]
    }

    fn combine(&self, b: &mut Builder, group: &Group, total: Reg, value: Reg) -> Reg {
        let combiner = &scatter_of(&self.nest).combiner;
        group.evaluator.combine(b, combiner, self.nothing.0, &[total], &[value])[0]
    }

    /// Takes in some entries. `state` has the key and the total of the current run, and the total
    /// of the block's first run, whose key is `head`, once that has ended.
    fn step(
        &self,
        b: &mut Builder,
        group: &Group,
        seat: &Seat,
        [first, head]: [Reg; 2],
        state: &[Reg],
    ) -> Vec<Reg> {
        let (nest, places, evaluator) = (&self.nest, &self.from.sorted.places, group.evaluator);
        let loaded = (0..IN_FLIGHT).map(|ahead| {
            let position = b.add_int(first, ahead);
            self.load(b, group, seat, position)
        });
        let (keys, values): (Vec<_>, Vec<_>) = loaded.map(<(Reg, Reg)>::from).unzip();
        // For the run before each entry: whether it ends there, whether it is applied, and to what.
        let ends = [state[0]].into_iter().chain(keys.clone()).tuple_windows().map(|(run, next)| {
            let (ends, is_inner) = (b.ne(run, next), b.ne(run, head));
            let is_applied = b.and(ends, is_inner);
            let mut point = places.at(b, group, &seat.row, run);
            let old = read(b, evaluator, nest, (&mut point, &places.index), Some(is_applied))[0];
            (ends, is_inner, is_applied, point, old)
        });
        let (mut total, mut of_head) = (state[1], state[2]);
        for ((ends, is_inner, is_applied, mut point, old), value) in
            izip!(ends.collect_vec(), values)
        {
            let new = self.combine(b, group, old, total);
            let new =
                scalar::convert(b, self.nothing.0, nest.exprs.dtype(nest.stores[0].value), new);
            write(b, evaluator, nest, (&mut point, &places.index), &[new], Some(is_applied));
            let ended = b.select(is_inner, of_head, total);
            let longer = self.combine(b, group, total, value);
            (total, of_head) = (b.select(ends, value, longer), b.select(ends, ended, of_head));
        }
        vec![keys[keys.len() - 1], total, of_head]
    }
}

impl Part for Segments {
    fn nest(&self) -> &Nest {
        &self.nest
    }

    fn size(&self) -> Size {
        Size::covering(self.items(), self.threads)
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let (sorted, (wide, identity)) = (&self.from.sorted, self.nothing);
        let keys = sorted.keys(b, group, false);
        group.for_item(b, self.items(), |b, item| {
            let (block, item) = div_rem(b, item, self.nest.rows() / self.lanes);
            let mut row = locate(b, &Point::default(), &self.nest.outer, self.lanes as u16, item);
            let (start, offset) = (sorted.start(b, group, &mut row), b.mul_int(item, self.lanes));
            let mut seat = Seat { row, offset, keys, start };
            let first = b.mul_int(block, self.block);
            let entry = b.add(start, first);
            let key = b.load(keys, entry, 1, None);
            let head = if self.to.is_some() { key } else { sorted.nowhere(b) };
            let nothing = scalar::constant(b, wide, identity);
            let nothing = b.splat(nothing, self.lanes as u16);
            let (end, step) = (b.add_int(first, self.block), group.int(b, IN_FLIGHT));
            let state =
                b.for_loop(first, end, step, &[key, nothing, nothing], |b, first, state| {
                    self.step(b, group, &seat, [first, head], state)
                });

            let Some(List { sorted: to, totals: Some(totals) }) = &self.to else { return };
            let (keys, start) = (to.keys(b, group, true), to.start(b, group, &mut seat.row));
            for (slot, (key, total)) in (0..).zip([(head, state[2]), (state[0], state[1])]) {
                let first = b.mul_int(block, 2);
                let position = b.add_int(first, slot);
                // Each row of a list stores the same key.
                let entry = b.add(start, position);
                b.store(keys, entry, key, None);
                let (memory, element) = self.total(b, group, &seat, *totals, position);
                let stored = scalar::encode(b, wide, total);
                b.store(memory, element, stored, None);
            }
        });
    }
}
