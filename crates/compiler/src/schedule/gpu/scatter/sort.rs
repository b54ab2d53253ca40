//! Lists a scatter's updates by place, with those for one place in their own order.
//!
//! Places are often in order already, whether or not the program says so. A long list is checked, and
//! sorted only if it must be.

use millstream_kernel::index::Index;
use millstream_kernel::{Builder, Memory, Reg, Scalar};

use super::places::Places;
use crate::nest::{BufferId, Nest};
use crate::schedule::gpu::part::{Group, Launch, Part, Size, div_rem};
use crate::schedule::gpu::sort::{Lists, Sort, bits_below};
use crate::schedule::gpu::team::prefix_sum;
use crate::schedule::{Context, Point, div_ceil};
use crate::target::Gpu;

/// A list for each of the batch of `places`. Updates that are dropped come last, with the key `nowhere`.
#[derive(Clone)]
pub struct Sorted {
    pub places: Places,
    /// Of each list.
    pub length: i64,
    pub keys: BufferId,
    /// Each update's number in the order of the scatter.
    pub numbers: BufferId,
}

impl Sorted {
    pub fn key_type(&self) -> Scalar {
        if self.places.count() <= u32::MAX.into() { Scalar::U32 } else { Scalar::U64 }
    }

    pub fn nowhere(&self, b: &mut Builder) -> Reg {
        b.int(self.key_type(), self.places.count())
    }

    pub fn keys(&self, b: &mut Builder, group: &Group, written: bool) -> Memory {
        group.evaluator.signature.memory(b, self.keys, self.key_type(), written)
    }

    /// Where a row's list begins.
    pub fn start(&self, b: &mut Builder, group: &Group, row: &mut Point) -> Reg {
        group.evaluator.index(b, row, &(Index::row_major(&self.places.batch) * self.length))
    }

    /// The point of the update at an entry.
    pub fn update(&self, b: &mut Builder, group: &Group, row: &Point, entry: Reg) -> Point {
        let signature = group.evaluator.signature;
        let numbers = signature.memory(b, self.numbers, Scalar::U32, false);
        let number = b.load(numbers, entry, 1, None);
        let number = b.convert(number, signature.index);
        self.places.update(b, row, number)
    }
}

pub fn plan(
    nest: &Nest,
    places: &Places,
    gpu: &Gpu,
    context: &mut Context,
) -> (Vec<Launch>, Sorted) {
    let (lists, length) = (places.lists(), places.updates());
    let mut sorted =
        Sorted { places: places.clone(), length, keys: BufferId(0), numbers: BufferId(0) };
    let mut sort = Sort::new([lists, length], sorted.key_type(), bits_below(places.count() + 1));
    [sorted.keys, sorted.numbers] = sort.temporaries(context);
    // A sort can leave its loop only if each of its temporaries has one writer.
    let is_checked = sort.has_several_passes(gpu)
        && gpu.data_dependent_barriers
        && !places.are_invariant(nest, context);
    sort.disorder = is_checked.then(|| context.temporary(4));
    let bytes = (lists * length) as usize * sort.key.bytes();
    let keys = if is_checked { sorted.keys } else { context.temporary(bytes) };
    let launch = |stage| -> Launch {
        let (nest, unsorted) = (nest.clone(), Sorted { keys, ..sorted.clone() });
        vec![Box::new(Keys { nest, threads: gpu.group_threads(), unsorted, stage })]
    };
    let stages = [Some(Stage::List(sort.disorder)), sort.disorder.map(Stage::Check)];
    let mut launches: Vec<Launch> = stages.into_iter().flatten().map(launch).collect();
    let (from, to) = (Lists { keys, values: None }, [sorted.keys, sorted.numbers]);
    launches.extend(sort.plan(from, to, gpu, context));
    (launches, sorted)
}

/// Each has the sort's `disorder`.
#[derive(Clone, Copy)]
enum Stage {
    /// Writes each update's key, and clears the word.
    List(Option<BufferId>),
    /// Sets the word if a key is below the one before it. Numbers the updates, in case none is.
    Check(BufferId),
}

struct Keys {
    nest: Nest,
    threads: i64,
    unsorted: Sorted,
    stage: Stage,
}

/// The entries of a thread, whose loads overlap.
const ENTRIES: i64 = 4;

impl Keys {
    fn set(b: &mut Builder, group: &Group, disorder: BufferId, value: i64, mask: Reg) {
        let memory = group.evaluator.signature.memory(b, disorder, Scalar::U32, true);
        let (first, value) = (group.int(b, 0), b.int(Scalar::U32, value));
        b.store(memory, first, value, Some(mask));
    }

    fn list(&self, b: &mut Builder, group: &Group, entries: &[(Reg, Reg)]) {
        let (places, keys) = (&self.unsorted.places, self.unsorted.keys(b, group, true));
        let found = entries.iter().map(|&(entry, _)| {
            let (mut point, _) = places.entry(b, entry);
            let (place, valid) = places.of(b, group, &mut point);
            let (key, nowhere) = (b.convert(place, b.element_of(keys)), self.unsorted.nowhere(b));
            b.select(valid, key, nowhere)
        });
        for (&(entry, exists), key) in entries.iter().zip(found.collect::<Vec<_>>()) {
            b.store(keys, entry, key, Some(exists));
        }
    }

    /// Whether any of these entries is out of order.
    fn check(&self, b: &mut Builder, group: &Group, entries: &[(Reg, Reg)]) -> Reg {
        let keys = self.unsorted.keys(b, group, false);
        let numbers = group.evaluator.signature.memory(b, self.unsorted.numbers, Scalar::U32, true);
        entries.iter().fold(b.bool(false), |any, &(entry, exists)| {
            let number = div_rem(b, entry, self.unsorted.length).1;
            let (follows, before) = (b.gt_int(number, 0), b.sub_int(entry, 1));
            let [key, earlier] = [(entry, None), (before, Some(follows))]
                .map(|(entry, mask)| b.load(keys, entry, 1, mask));
            let (falls, number) = (b.lt(key, earlier), b.convert(number, Scalar::U32));
            b.store(numbers, entry, number, Some(exists));
            b.or(any, falls)
        })
    }
}

impl Part for Keys {
    fn nest(&self) -> &Nest {
        &self.nest
    }

    fn size(&self) -> Size {
        let threads = div_ceil(self.unsorted.places.entries(), ENTRIES);
        Size { scratch_words: self.threads, ..Size::covering(threads, self.threads) }
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let entries = group.several_items(b, self.unsorted.places.entries(), ENTRIES);
        match self.stage {
            Stage::List(disorder) => {
                self.list(b, group, &entries);
                let is_first = b.eq_int(entries[0].0, 0);
                disorder.into_iter().for_each(|it| Self::set(b, group, it, 0, is_first));
            }
            Stage::Check(disorder) => {
                // Stores to one word take their turns, so only one thread of a group makes any.
                let falls = self.check(b, group, &entries);
                let falls = b.convert(falls, Scalar::U32);
                let all = prefix_sum(b, group, falls).0;
                let (any, leads) = (b.ne_int(all, 0), b.eq_int(group.thread, 0));
                let reports = b.and(any, leads);
                Self::set(b, group, disorder, 1, reports);
            }
        }
    }
}
