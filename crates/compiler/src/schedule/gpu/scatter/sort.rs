//! Lists a scatter's updates by place, with those for one place in their own order.

use millstream_kernel::index::Index;
use millstream_kernel::{Builder, Memory, Reg, Scalar};

use super::places::Places;
use crate::nest::{BufferId, Nest};
use crate::schedule::gpu::part::{Group, Launch, Part, Size};
use crate::schedule::gpu::sort::{Lists, Sort, bits_below};
use crate::schedule::{Context, Point};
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
    let sort = Sort::new([lists, length], sorted.key_type(), bits_below(places.count() + 1));
    let keys = context.temporary((lists * length) as usize * sort.key.bytes());
    let unsorted = Sorted { keys, ..sorted.clone() };
    [sorted.keys, sorted.numbers] = sort.temporaries(context);
    let mut launches: Vec<Launch> =
        vec![vec![Box::new(Keys { nest: nest.clone(), threads: gpu.group_threads(), unsorted })]];
    let (from, to) = (Lists { keys, values: None }, [sorted.keys, sorted.numbers]);
    launches.extend(sort.plan(from, to, gpu, context));
    (launches, sorted)
}

/// Writes each update's key.
struct Keys {
    nest: Nest,
    threads: i64,
    unsorted: Sorted,
}

impl Part for Keys {
    fn nest(&self) -> &Nest {
        &self.nest
    }

    fn size(&self) -> Size {
        Size::covering(self.unsorted.places.entries(), self.threads)
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let (places, keys) = (&self.unsorted.places, self.unsorted.keys(b, group, true));
        group.for_item(b, places.entries(), |b, entry| {
            let (mut point, _) = places.entry(b, entry);
            let (place, valid) = places.of(b, group, &mut point);
            let (key, nowhere) = (b.convert(place, b.element_of(keys)), self.unsorted.nowhere(b));
            let key = b.select(valid, key, nowhere);
            b.store(keys, entry, key, None);
        });
    }
}
