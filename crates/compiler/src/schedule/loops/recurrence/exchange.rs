//! One product of a trip: the groups that share some rows send each other their parts of the left
//! operand, and each multiplies all of it by its own columns of the right one.
//!
//! Operands travel as TF32, which holds 16-bit floats exactly. The bits that TF32 leaves unused say
//! which trip a word is from, so a receiver needs no barrier: it reads until all its words are new.
//! Two mailboxes take turns. A group sends to one again only after it has heard from all who read
//! it, a trip later, and by then they have finished reading.

use itertools::{Itertools, iproduct};
use millstream_kernel::tensor::TensorOp;
use millstream_kernel::{Access, Builder, Memory, Reg, Scalar};

use super::body::Product;
use super::{SIDE, THREADS};
use crate::schedule::gpu::tile::mma::{SUBGROUP, round_to_tf32, seat};
use crate::schedule::gpu::tile::{SHARED, advance, divide};
use crate::schedule::{Evaluator, Point};

const SUBGROUPS: usize = THREADS / SUBGROUP;
/// The words of a left fragment, over a whole subgroup.
const STEP_WORDS: usize = 4 * SUBGROUP;
const STAMP_MASK: i64 = 0x1fff;
/// The fragments that a thread asks for at once.
const BATCH: usize = 8;

pub struct Exchange<'a> {
    pub product: &'a Product,
    pub units: usize,
}

/// A thread's fragments of the right operand: a vector for each step and each block of columns.
pub enum Weights {
    Registers(Vec<Reg>),
    /// In shared memory from this word, with the threads' vectors side by side.
    Shared(usize),
}

/// Where some rows' left operand is in one trip.
#[derive(Clone, Copy)]
pub struct Mailbox {
    pub memory: Memory,
    pub start: Reg,
    /// A `U32`.
    pub stamp: Reg,
}

/// The stamp of a trip. Those of the first two differ from cleared memory.
pub fn stamp(b: &mut Builder, trip: Reg) -> Reg {
    let next = b.add_int(trip, 1);
    let next = b.convert(next, Scalar::U32);
    b.and_int(next, STAMP_MASK)
}

/// A thread's row and unit in its group. The group's words, in order, are then two left fragments.
pub fn place_of_thread(b: &mut Builder) -> [Reg; 2] {
    let thread = b.thread(Scalar::I32);
    let (rest, lower) = divide(b, thread, 2);
    let (rest, within) = divide(b, rest, 8);
    let (step, upper) = divide(b, rest, 8);
    [advance(b, upper, lower, 8), advance(b, within, step, 8)]
}

impl Exchange<'_> {
    fn tiles(&self) -> usize {
        self.units.div_ceil(SIDE)
    }

    /// The words in a mailbox.
    pub fn words(&self) -> usize {
        self.product.inputs.len() * self.tiles() * THREADS
    }

    /// The steps that each subgroup takes along the summed axis.
    fn steps(&self) -> usize {
        (self.words() / STEP_WORDS).div_ceil(SUBGROUPS)
    }

    /// The words of the right operand that each thread holds.
    pub fn weight_words(&self) -> usize {
        4 * self.steps() * self.product.sums.len()
    }

    /// The shared memory, from its start, through which subgroups join their sums.
    pub fn joining_words(&self) -> usize {
        SUBGROUPS * self.product.sums.len() * THREADS
    }

    /// Loads the columns of the units in `tile`, into shared memory from `first` if that is given.
    pub fn load_weights(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        tile: Reg,
        first: Option<usize>,
    ) -> Weights {
        let blocks = 0..self.product.sums.len();
        let Some(first) = first else {
            let fragments = iproduct!(0..self.steps(), blocks).map(|(step, block)| {
                let step = b.int(Scalar::I32, step as i64);
                self.weight(b, evaluator, tile, step, block)
            });
            return Weights::Registers(fragments.collect());
        };
        b.repeat(Scalar::I32, self.steps() as i64, &[], |b, step, _| {
            let fragments = blocks.map(|block| self.weight(b, evaluator, tile, step, block));
            for (block, fragment) in fragments.collect_vec().into_iter().enumerate() {
                let index = self.weight_index(b, first, step, block);
                b.store(SHARED, index, fragment, None);
            }
            Vec::new()
        });
        Weights::Shared(first)
    }

    fn weight_index(&self, b: &mut Builder, first: usize, step: Reg, block: usize) -> Reg {
        let thread = b.thread(Scalar::I32);
        let own = b.mul_int(thread, 4);
        let own = advance(b, own, step, 4 * THREADS * self.product.sums.len());
        b.add_int(own, (first + 4 * THREADS * block) as i64)
    }

    /// Two right fragments side by side. What is past an edge is zero.
    fn weight(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        tile: Reg,
        step: Reg,
        block: usize,
    ) -> Reg {
        let (problem, thread) = (&self.product.problem, b.thread(Scalar::I32));
        let (subgroup, _) = divide(b, thread, SUBGROUP);
        let step = advance(b, subgroup, step, SUBGROUPS);
        let (input, eighth) = divide(b, step, 2 * self.tiles());
        let (column, pair) = seat(b);
        let (summed, column) = (advance(b, pair, eighth, 8), advance(b, column, tile, SIDE));
        let exists = b.lt_int(input, self.product.inputs.len() as i64);
        let words = iproduct!([0, 8], 0..2).map(|(further, odd)| {
            let [k, n] = [b.add_int(summed, odd), b.add_int(column, further)];
            let [has_k, has_n] = [k, n].map(|unit| Some(b.lt_int(unit, self.units as i64)));
            let inside = b.and_masks(has_k, has_n);
            let mask = b.and_masks(Some(exists), inside);
            let (k, n) =
                (advance(b, k, input, self.units), b.add_int(n, (block * self.units) as i64));
            let point = problem.k.at(b, &Point::default(), k);
            let mut point = problem.n.at(b, &point, n).masked(mask);
            let value = evaluator.value(b, &mut point, problem.operands[1].value);
            as_tf32(b, value, mask)
        });
        let words = words.collect_vec();
        b.concat(&words)
    }

    /// Sends a place's share of the left operand, or zeros if it is not `inside`.
    pub fn send(
        &self,
        b: &mut Builder,
        to: Mailbox,
        tile: Reg,
        slots: &[Reg],
        inside: Option<Reg>,
    ) {
        let thread = b.thread(Scalar::I32);
        let own = advance(b, thread, tile, THREADS);
        let own = b.add(to.start, own);
        for (block, &slot) in self.product.inputs.iter().enumerate() {
            let word = as_tf32(b, slots[slot], inside);
            let word = b.and_int(word, !STAMP_MASK);
            let (value, index) =
                (b.or(word, to.stamp), b.add_int(own, (block * self.tiles() * THREADS) as i64));
            b.tensor(TensorOp::Send { to: Access { memory: to.memory, index, mask: None }, value });
        }
    }

    /// Puts a place's sums in its slots.
    pub fn multiply(&self, b: &mut Builder, from: Mailbox, weights: &Weights, slots: &mut [Reg]) {
        let blocks = self.product.sums.len();
        // With few columns, even and odd steps have sums of their own, so that none waits for the last.
        let chains = if blocks == 1 { self.steps().min(2) } else { 1 };
        let mut sums = vec![b.zero(Scalar::F32.lanes(4)); 2 * blocks * chains];
        let batches = (0..self.steps()).chunks(BATCH);
        let batches = batches.into_iter().map(Vec::from_iter).collect_vec();
        if batches.len() > 1 {
            // Reading one fragment again is far cheaper than reading two batches again.
            let first = self.ask(b, from, &[0]);
            self.settle(b, from, &[0], &first);
        }
        let mut asked = self.ask(b, from, &batches[0]);
        for (position, batch) in batches.iter().enumerate() {
            let next = batches.get(position + 1).map_or(Vec::new(), |next| self.ask(b, from, next));
            let lefts = self.settle(b, from, batch, &std::mem::replace(&mut asked, next));
            for ((&step, left), block) in batch.iter().zip(lefts).cartesian_product(0..blocks) {
                let both = match *weights {
                    Weights::Registers(ref fragments) => fragments[step * blocks + block],
                    Weights::Shared(first) => {
                        let step = b.int(Scalar::I32, step as i64);
                        let index = self.weight_index(b, first, step, block);
                        b.load(SHARED, index, 4, None)
                    }
                };
                for half in 0..2 {
                    let right = b.slice(both, 2 * half as u16, 2);
                    let sum = &mut sums[2 * (step % chains * blocks + block) + half];
                    *sum = b.multiply_fragments(Scalar::F32, left, right, *sum);
                }
            }
        }
        self.join(b, &sums, slots);
    }

    /// This subgroup's left fragments for some of its steps, which may be stale.
    fn ask(&self, b: &mut Builder, from: Mailbox, steps: &[usize]) -> Vec<Reg> {
        let thread = b.thread(Scalar::I32);
        let fragments = steps.iter().map(|step| {
            let own = b.mul_int(thread, 4);
            let own = b.add_int(own, (step * SUBGROUPS * STEP_WORDS) as i64);
            let last = self.words() as i64 - 4;
            let (exists, own) = (b.le_int(own, last), b.min_int(own, last));
            let index = b.add(from.start, own);
            let words = b.receive(Access { memory: from.memory, index, mask: None });
            b.select(exists, words, from.stamp)
        });
        fragments.collect()
    }

    /// Asks again until none is stale.
    fn settle(&self, b: &mut Builder, from: Mailbox, steps: &[usize], asked: &[Reg]) -> Vec<Reg> {
        let any_stale = |b: &mut Builder, fragments: &[Reg]| {
            let mut wrong = b.zero(Scalar::U32);
            for (&fragment, lane) in iproduct!(fragments, 0..4) {
                let word = b.extract(fragment, lane);
                let difference = b.xor(word, from.stamp);
                wrong = b.or(wrong, difference);
            }
            let wrong = b.and_int(wrong, STAMP_MASK);
            b.ne_int(wrong, 0)
        };
        b.while_loop(asked, any_stale, |b, _| self.ask(b, from, steps))
    }

    fn join(&self, b: &mut Builder, sums: &[Reg], slots: &mut [Reg]) {
        let (thread, halves) = (b.thread(Scalar::I32), 2 * self.product.sums.len());
        let (subgroup, lane) = divide(b, thread, SUBGROUP);
        let own = b.mul_int(lane, 4);
        let own = advance(b, own, subgroup, halves * STEP_WORDS);
        b.barrier();
        for half in 0..halves {
            let chains = sums[half..].iter().copied().step_by(halves);
            let sum = chains.reduce(|x, y| b.add(x, y)).expect("there is a chain");
            let sum = b.permute(sum, [0, 2, 1, 3]);
            let (index, words) =
                (b.add_int(own, (half * STEP_WORDS) as i64), b.bitcast(sum, Scalar::U32));
            b.store(SHARED, index, words, None);
        }
        b.barrier();
        for (block, &slot) in self.product.sums.iter().enumerate() {
            let parts = (0..SUBGROUPS).map(|subgroup| {
                let index =
                    b.add_int(thread, (subgroup * halves * STEP_WORDS + block * THREADS) as i64);
                let word = b.load(SHARED, index, 1, None);
                b.bitcast(word, Scalar::F32)
            });
            let parts = parts.collect_vec().into_iter();
            slots[slot] = parts.tree_reduce(|x, y| b.add(x, y)).expect("there are subgroups");
        }
    }
}

/// The bits of a float for the tensor cores, or zero where `mask` is off.
fn as_tf32(b: &mut Builder, value: Reg, mask: Option<Reg>) -> Reg {
    let words = b.bitcast(value, Scalar::U32);
    let (rounded, zero) = (round_to_tf32(b, words), b.zero(Scalar::U32));
    mask.map_or(rounded, |mask| b.select(mask, rounded, zero))
}
