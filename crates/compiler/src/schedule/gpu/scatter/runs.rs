//! Applies sorted updates whose combiner is no monoid: one thread takes each run of equal places, in order.

use millstream_kernel::{Builder, Reg};

use super::overwrite::is_overwrite;
use super::sort::Sorted;
use super::{lanes, new_values, read, scatter_of, write};
use crate::nest::Nest;
use crate::schedule::Point;
use crate::schedule::gpu::part::{Group, Launch, Part, Size, div_rem, locate};
use crate::target::Gpu;

struct Runs {
    nest: Nest,
    sorted: Sorted,
    threads: i64,
    lanes: i64,
}

pub fn plan(nest: &Nest, sorted: Sorted, gpu: &Gpu) -> Vec<Launch> {
    let lanes = lanes(nest, nest.rows() * sorted.length, gpu);
    vec![vec![Box::new(Runs { nest: nest.clone(), sorted, threads: gpu.group_threads(), lanes })]]
}

impl Runs {
    fn items(&self) -> i64 {
        self.sorted.length * (self.nest.rows() / self.lanes)
    }
}

impl Part for Runs {
    fn nest(&self) -> &Nest {
        &self.nest
    }

    fn size(&self) -> Size {
        Size::covering(self.items(), self.threads)
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let (nest, sorted, evaluator) = (&self.nest, &self.sorted, group.evaluator);
        let (keys, dtype) = (sorted.keys(b, group, false), nest.exprs.dtype(nest.stores[0].value));
        group.for_item(b, self.items(), |b, item| {
            let (first, item) = div_rem(b, item, nest.rows() / self.lanes);
            let mut row = locate(b, &Point::default(), &nest.outer, self.lanes as u16, item);
            let start = sorted.start(b, group, &mut row);
            let entry = b.add(start, first);
            let key = b.load(keys, entry, 1, None);
            let is_in_run = |b: &mut Builder, position: Reg| {
                let (from_start, to_end) =
                    (b.ge_int(position, 0), b.lt_int(position, sorted.length));
                let (exists, entry) = (b.and(from_start, to_end), b.add(start, position));
                let other = b.load(keys, entry, 1, Some(exists));
                let same = b.eq(other, key);
                b.and(exists, same)
            };
            // Where each update replaces those before it, a run can begin at its last.
            let outside = b.add_int(first, if is_overwrite(nest) { 1 } else { -1 });
            let (is_inside, nowhere) = (is_in_run(b, outside), sorted.nowhere(b));
            let (begins, lands) = (b.not(is_inside), b.ne(key, nowhere));
            let takes_run = b.and(begins, lands);
            b.if_then(takes_run, |b| {
                let (mut place, index) =
                    (sorted.places.at(b, group, &row, key), &sorted.places.index);
                let old = read(b, evaluator, nest, (&mut place, index), None);
                let state = b.while_loop(
                    &[&[first], &old[..]].concat(),
                    |b, state| is_in_run(b, state[0]),
                    |b, state| {
                        let entry = b.add(start, state[0]);
                        let mut point = sorted.update(b, group, &row, entry);
                        let new = new_values(b, evaluator, nest, &mut point);
                        let combined = evaluator.combine(
                            b,
                            &scatter_of(nest).combiner,
                            dtype,
                            &state[1..],
                            &new,
                        );
                        [vec![b.add_int(state[0], 1)], combined].concat()
                    },
                );
                write(b, evaluator, nest, (&mut place, index), &state[1..], None);
            });
        });
    }
}
