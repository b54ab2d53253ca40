//! A block's two Huffman codes, as tables in shared memory.

use millstream_kernel::Scalar;
use millstream_kernel::script::{Array, Value};

use super::lanes::{LANES, Lanes, rank};

/// The symbols of the code for literals and lengths, and of both codes.
pub const MAIN_SYMBOLS: i64 = 288;
pub const ALL_SYMBOLS: i64 = MAIN_SYMBOLS + 32;
const LONGEST: i64 = 15;
/// Codes of up to this many bits are found in one step.
const MAIN_BITS: i64 = 10;
const SIDE_BITS: i64 = 8;
/// An entry of the quick table is a position among the meanings, above a code's length.
const LENGTH_BITS: i64 = 4;

/// A symbol's meaning is a base, two flags, and the number of extra bits to add to the base.
const BASE_SHIFT: i64 = 16;
const EXTRA_MASK: i64 = 31;
/// It copies earlier bytes, or repeats the last code length.
pub const COPIES: i64 = 1 << 8;
/// It ends the block, or is a run of unused symbols.
pub const ENDS: i64 = 1 << 9;

#[derive(Clone, Copy)]
pub enum Alphabet {
    LiteralsAndLengths,
    Distances,
    /// The code in which the other two are described. It borrows the distances' tables.
    CodeLengths,
}

pub struct Symbol<'a> {
    pub flags: Value<'a>,
    pub value: Value<'a>,
    /// What it took, with its extra bits.
    pub bits: Value<'a>,
}

pub struct Codes<'a> {
    lanes: Lanes<'a>,
    /// The length of each symbol's code.
    pub lengths: Array<'a>,
    /// By a code's first bits. Zero if it is longer.
    quick: Array<'a>,
    /// For each length: where its codes end among all 15-bit strings, above where their meanings do.
    bounds: Array<'a>,
    /// In the order of their codes.
    meanings: Array<'a>,
}

impl Alphabet {
    fn meaning<'a>(self, symbol: Value<'a>) -> Value<'a> {
        // Symbols come in steps of `1 << step`, and each step after the first two has one more bit.
        let ladder = |symbol: Value<'a>, step: i64, least: i64| {
            let extra = (symbol >> step).max(1) - 1;
            (((symbol - (extra << step)) << extra) + least) << BASE_SHIFT | extra
        };
        let plain = symbol << BASE_SHIFT;
        match self {
            Self::LiteralsAndLengths => {
                let length =
                    ladder((symbol - 257) & 31, 2, 3).unless(symbol.ge(285), 3 << BASE_SHIFT | 16);
                plain.unless(symbol.eq(256), ENDS).unless(symbol.gt(256), length | COPIES)
            }
            Self::Distances => ladder(symbol & 31, 1, 1),
            Self::CodeLengths => plain
                .unless(symbol.eq(16), 3 << BASE_SHIFT | COPIES | 2)
                .unless(symbol.eq(17), 3 << BASE_SHIFT | ENDS | 3)
                .unless(symbol.eq(18), 11 << BASE_SHIFT | ENDS | 7),
        }
    }
}

impl<'a> Codes<'a> {
    pub fn new(lanes: Lanes<'a>) -> Self {
        let s = lanes.script;
        Self {
            lanes,
            lengths: s.local(Scalar::U8, ALL_SYMBOLS),
            quick: s.local(Scalar::U16, (1 << MAIN_BITS) + (1 << SIDE_BITS)),
            bounds: s.local(Scalar::U32, 2 * (LONGEST + 1)),
            meanings: s.local(Scalar::U32, ALL_SYMBOLS),
        }
    }

    /// Makes the tables of the code whose lengths are the `count` from `first` on. Returns whether
    /// they are those of a code at all; if not, the tables are still safe to read.
    pub fn build(&self, alphabet: Alphabet, first: Value<'a>, count: Value<'a>) -> Value<'a> {
        let (lanes, meanings, s) = (self.lanes, self.meanings, self.lanes.script);
        let (is_side, start, bits) = match alphabet {
            Alphabet::LiteralsAndLengths => (false, 0, MAIN_BITS),
            _ => (true, MAIN_SYMBOLS, SIDE_BITS),
        };
        // Lane `n` looks after the codes of `n` bits.
        let length = lanes.own;
        let is_own = |symbol| self.lengths.get(first + symbol).eq(length) & length.ne(0);
        s.barrier();
        let own = s.variable(s.word(0));
        s.for_each(s.word(0), count, 1, |symbol| own.add(is_own(symbol).convert(Scalar::U32)));
        let used = lanes.running_sum(own.get());
        let filled = lanes.running_sum(own.get() << (!length & LONGEST));
        let (all_used, all_filled) = (lanes.last(used), lanes.last(filled));
        let bound = filled << 16 | (used + start);
        self.bounds.set_if(length.le(LONGEST), length + i64::from(is_side) * (LONGEST + 1), bound);

        meanings.set_if(all_used.eq(0) & length.eq(0), s.word(start), s.word(0));
        let place = s.variable(used - own.get() + start);
        s.for_each(s.word(0), count, 1, |symbol| {
            let is_own = is_own(symbol);
            meanings.set_if(is_own, place.get(), symbol);
            place.add(is_own.convert(Scalar::U32));
        });
        s.barrier();
        s.for_each(lanes.own + start, all_used.max(1) + start, LANES, |place| {
            meanings.set(place, alphabet.meaning(meanings.get(place)));
        });

        // As in the reference decoder, a code of one symbol or none reads either bit as its first.
        let is_complete = all_filled.eq(1 << LONGEST);
        s.for_each(lanes.own, 1 << bits, LANES, |index| {
            let entry = self.search(s.bool(is_side), index);
            let entry = entry.unless(entry.low_bits(LENGTH_BITS).gt(bits), 0);
            let entry = entry.unless(!is_complete, start << LENGTH_BITS | 1);
            self.quick.set(index + (i64::from(is_side) << MAIN_BITS), entry);
        });
        s.barrier();
        is_complete | (all_used.le(1) & all_filled.eq(all_used << (LONGEST - 1)))
    }

    /// The entry for the code that `bits` start with, from the bounds of a complete code.
    fn search(&self, is_side: Value<'a>, bits: Value<'a>) -> Value<'a> {
        let swap = |x: Value<'a>, (by, mask): (i64, i64)| (x & mask) << by | x >> by & mask;
        let swaps = [(1, 0x5555), (2, 0x3333), (4, 0x0f0f), (8, 0x00ff)];
        let code = swaps.into_iter().fold(bits, swap) >> 1;
        let table = is_side.convert(Scalar::U32) * (LONGEST + 1);
        let key = code << 16 | 0xffff;
        let shorter =
            rank(key, LONGEST + 1, |length| self.bounds.get(table + length + 1)).min(LONGEST - 1);
        let bound = self.bounds.get(table + shorter);
        let place =
            (bound & 0xffff) + ((code - (bound >> 16)) >> (code.number(LONGEST - 1) - shorter));
        place << LENGTH_BITS | (shorter + 1)
    }

    /// The symbol that `bits` start with. `is_side` picks the code for distances or code lengths.
    pub fn decode(&self, is_side: Value<'a>, bits: Value<'a>) -> Symbol<'a> {
        let s = self.lanes.script;
        let index =
            bits.low_bits(MAIN_BITS).unless(is_side, bits.low_bits(SIDE_BITS) | 1 << MAIN_BITS);
        let entry = s.variable(self.quick.get(index));
        s.when(entry.get().eq(0), || entry.set(self.search(is_side, bits)));
        let length = entry.get().low_bits(LENGTH_BITS);
        let meaning = self.meanings.get(entry.get() >> LENGTH_BITS);
        let extra = meaning & EXTRA_MASK;
        let value = (meaning >> BASE_SHIFT) + (bits >> length).low_bits(extra);
        Symbol { flags: meaning, value, bits: length + extra }
    }
}
