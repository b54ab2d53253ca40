//! Sorts a tile of words in shared memory, four bits at a time. Each word has a field to sort by in
//! its upper half, and in its lower half the position that it came from.

use itertools::{Itertools, izip};
use millstream_kernel::{Builder, Memory, Reg, Scalar};

use super::Window;
use crate::schedule::div_ceil;
use crate::schedule::gpu::part::{Group, Size};
use crate::schedule::gpu::team::prefix_sum;
use crate::target::Gpu;

pub const FIELD_BITS: i64 = 16;
pub const POSITION_MASK: i64 = (1 << FIELD_BITS) - 1;
const STEP_BITS: i64 = 4;
/// A thread's counts of the 16 digits take this many words, with digits `d` and `d + 8` in one.
const COUNT_WORDS: i64 = 8;
/// In a register, a count has four bits.
const MOST_ITEMS: i64 = 15;
/// They hide each other's barriers.
const RESIDENT_GROUPS: i64 = 3;

#[derive(Clone, Copy)]
pub struct Tile {
    pub threads: i64,
    /// For each thread. It is odd, so that threads which read their own words meet at no bank.
    items: i64,
}

impl Tile {
    pub fn largest(gpu: &Gpu) -> Self {
        let threads = gpu.group_threads();
        // Beside the counts, a group has a word for each thread twice over.
        let room = gpu.shared_bytes as i64 / 4 / threads - COUNT_WORDS - 2;
        Self { threads, items: (room.clamp(1, MOST_ITEMS) - 1) | 1 }
    }

    pub fn holding(self, entries: i64) -> Self {
        Self { items: div_ceil(entries, self.threads) | 1, ..self }
    }

    pub fn size(self) -> i64 {
        self.items * self.threads
    }

    pub fn size_of_launch(self, groups: i64) -> Size {
        Size {
            scratch_words: self.threads,
            resident: RESIDENT_GROUPS,
            ..Size::new(groups, self.threads)
        }
    }

    /// The positions that a thread takes, where neighbouring threads have neighbouring ones.
    pub fn striped(self, b: &mut Builder, group: &Group) -> Vec<Reg> {
        let thread = b.convert(group.thread, Scalar::I32);
        (0..self.items).map(|item| b.add_int(thread, item * self.threads)).collect()
    }

    pub fn open(self, b: &mut Builder, group: &Group) -> Words {
        let [words, counts] = [self.items, COUNT_WORDS]
            .map(|each| b.local(Scalar::U32, (each * self.threads) as usize));
        Words { positions: self.striped(b, group), words, counts }
    }
}

/// A tile in a kernel.
pub struct Words {
    /// This thread's, striped.
    pub positions: Vec<Reg>,
    pub words: Memory,
    counts: Memory,
}

impl Words {
    /// Only the low bits of `field` are kept.
    pub fn put(&self, b: &mut Builder, position: Reg, field: Reg, source: Reg) {
        let (upper, lower) = (b.shl_int(field, FIELD_BITS), b.convert(source, Scalar::U32));
        let word = b.or(upper, lower);
        b.store(self.words, position, word, None);
    }

    /// Orders the words by so many of their field's low bits, rounded up to whole steps.
    pub fn sort(&self, b: &mut Builder, group: &Group, bits: Reg) {
        let [first, step] = [FIELD_BITS, STEP_BITS].map(|it| b.int(Scalar::I32, it));
        let end = b.add(first, bits);
        b.for_each(first, end, step, |b, shift| {
            let shift = b.convert(shift, Scalar::U32);
            self.step(b, group, shift);
        });
    }

    fn step(&self, b: &mut Builder, group: &Group, shift: Reg) {
        let (thread, items) = (self.positions[0], self.positions.len() as i64);
        let (first, zero) = (b.mul_int(thread, items), b.zero(Scalar::U32));
        let (threads, mut low, mut high) = (i64::from(b.threads()), zero, zero);
        b.barrier();
        // Each word, the word and the half of its count, and how many of this thread's come before it.
        let ranked = (0..items).map(|item| {
            let position = b.add_int(first, item);
            let word = b.load(self.words, position, 1, None);
            let digit = b.shr(word, shift);
            let (slot, upper) = (b.and_int(digit, COUNT_WORDS - 1), b.and_int(digit, COUNT_WORDS));
            let (nibble, is_low) = (b.shl_int(slot, 2), b.eq_int(upper, 0));
            let (counts, one) = (b.select(is_low, low, high), b.int(Scalar::U32, 1));
            let (earlier, one) = (b.shr(counts, nibble), b.shl(one, nibble));
            let raised = b.add(counts, one);
            (low, high) = (b.select(is_low, raised, low), b.select(is_low, high, raised));
            (word, slot, b.shl_int(upper, 1), b.and_int(earlier, 15))
        });
        let ranked = ranked.collect_vec();
        for slot in 0..COUNT_WORDS {
            let [low, high] = [low, high].map(|counts| {
                let shifted = b.shr_int(counts, 4 * slot);
                b.and_int(shifted, 15)
            });
            let high = b.shl_int(high, FIELD_BITS);
            let (position, both) = (b.add_int(thread, slot * threads), b.or(low, high));
            b.store(self.counts, position, both, None);
        }
        self.turn_counts_into_starts(b, group);
        for (word, slot, half, earlier) in ranked {
            let slot = b.convert(slot, Scalar::I32);
            let row = b.mul_int(slot, threads);
            let own = b.add(row, thread);
            let both = b.load(self.counts, own, 1, None);
            let start = b.shr(both, half);
            let start = b.and_int(start, POSITION_MASK);
            let position = b.add(start, earlier);
            let position = b.convert(position, Scalar::I32);
            b.store(self.words, position, word, None);
        }
    }

    /// Replaces each count by the sum of those before it, by digit and then by thread.
    fn turn_counts_into_starts(&self, b: &mut Builder, group: &Group) {
        b.barrier();
        let first = b.mul_int(self.positions[0], COUNT_WORDS);
        let halves = [first, b.add_int(first, 4)];
        let loaded = halves.map(|start| b.load(self.counts, start, 4, None));
        let (mut sum, mut own) = (b.zero(Scalar::U32), Vec::new());
        for (vector, lane) in loaded.into_iter().cartesian_product(0..4) {
            own.push(sum);
            let count = b.extract(vector, lane);
            sum = b.add(sum, count);
        }
        let (total, before) = prefix_sum(b, group, sum);
        // The digits of the upper halves follow all those of the lower ones.
        let lower_total = b.shl_int(total, FIELD_BITS);
        let before = b.add(before, lower_total);
        for (start, own) in halves.into_iter().zip(own.chunks(4)) {
            let own = b.concat(own);
            let starts = b.add(before, own);
            b.store(self.counts, start, starts, None);
        }
        b.barrier();
    }

    /// For each of the thread's positions, the field that is now there and where it came from.
    pub fn sorted(&self, b: &mut Builder) -> (Vec<Reg>, Vec<Reg>) {
        b.barrier();
        let both = self.positions.iter().map(|&position| {
            let word = b.load(self.words, position, 1, None);
            let halves = [b.shr_int(word, FIELD_BITS), b.and_int(word, POSITION_MASK)];
            halves.map(|half| b.convert(half, Scalar::I32)).into()
        });
        both.unzip()
    }

    /// Stores the keys and their values in their new order. Each target has its mask. `in_row` gives
    /// the value of a tile's position where there is no list of them.
    pub fn deliver(
        &self,
        b: &mut Builder,
        window: &Window,
        sources: &[Reg],
        in_row: &dyn Fn(&mut Builder, Reg) -> Reg,
        (to, targets): ([Memory; 2], &[(Reg, Reg)]),
    ) {
        let store = |b: &mut Builder, memory, values: Vec<Reg>| {
            for (&(target, exists), value) in targets.iter().zip(values) {
                let value = b.convert(value, b.element_of(memory));
                b.store(memory, target, value, Some(exists));
            }
        };
        let fetch = |b: &mut Builder, memory| {
            let own = self.positions.iter().map(|&position| window.load(b, memory, position));
            let own = own.collect_vec();
            self.rearrange(b, &own, sources)
        };
        let keys = fetch(b, window.keys);
        store(b, to[0], keys);
        let values = match window.values {
            Some(values) => fetch(b, values),
            None => sources.iter().map(|&source| in_row(b, source)).collect(),
        };
        store(b, to[1], values);
    }

    /// Takes what was at each of the thread's positions, and gives what was at each of `sources`.
    fn rearrange(&self, b: &mut Builder, values: &[Reg], sources: &[Reg]) -> Vec<Reg> {
        let scalar = b.scalar_of(values[0]);
        let words = values.iter().map(|&value| b.bitcast(value, Scalar::U32)).collect_vec();
        let mut taken = vec![Vec::new(); values.len()];
        for lane in 0..b.lanes_of(words[0]) {
            b.barrier();
            for (&position, &words) in self.positions.iter().zip(&words) {
                let word = b.extract(words, lane);
                b.store(self.words, position, word, None);
            }
            b.barrier();
            for (taken, &source) in izip!(&mut taken, sources) {
                taken.push(b.load(self.words, source, 1, None));
            }
        }
        let join = |words: Vec<Reg>| {
            let words = b.concat(&words);
            b.bitcast(words, scalar)
        };
        taken.into_iter().map(join).collect()
    }
}
