//! The blocks of one tile. They are Deflate64's, with their symbols dealt to the lanes in turn.

use millstream_kernel::script::{Value, Variable};
use millstream_kernel::{Scalar, Unary};

use super::bits::Bits;
use super::codes::{ALL_SYMBOLS, Alphabet, COPIES, Codes, ENDS, MAIN_SYMBOLS};
use super::lanes::{LANES, Lanes};
use super::window::{FOUR_ROWS, Token, Window};

/// Compressors make a handful. Without a limit, empty blocks could keep a device busy for seconds.
const MAX_BLOCKS: i64 = 256;
const STORED: i64 = 0;
const FIXED: i64 = 1;
const DYNAMIC: i64 = 2;
const CODE_LENGTH_SYMBOLS: i64 = 19;
const LONGEST_REPEAT: i64 = 6;

struct Tile<'a> {
    lanes: Lanes<'a>,
    bits: Bits<'a>,
    codes: Codes<'a>,
    window: Window<'a>,
    /// The same in every lane.
    failed: Variable<'a>,
}

/// Returns whether the tile is corrupt.
pub fn decode<'a>(lanes: Lanes<'a>, bits: Bits<'a>, window: Window<'a>) -> Value<'a> {
    let s = lanes.script;
    let [failed, is_done] = [false; 2].map(|no| s.variable(s.bool(no)));
    let tile = Tile { lanes, bits, codes: Codes::new(lanes), window, failed };
    let blocks = s.variable(s.word(0));
    s.repeat_while(
        || !(is_done.get() | failed.get()),
        || {
            let header = tile.bits.take_from_first(3);
            let kind = header >> 1;
            is_done.set(header.has(1));
            blocks.add(1);
            s.either(kind.eq(STORED), || tile.stored_block(), || tile.coded_block(kind));
            tile.fail_if(tile.bits.has_overrun() | blocks.get().gt(MAX_BLOCKS));
        },
    );
    tile.window.finish();
    failed.get() | tile.window.room().ne(0)
}

impl<'a> Tile<'a> {
    fn fail_if(&self, condition: Value<'a>) {
        self.failed.set(self.failed.get() | condition);
    }

    fn stored_block(&self) {
        let (own, s) = (self.lanes.own, self.lanes.script);
        let length = self.bits.take_from_first(16);
        self.fail_if(length.gt(self.window.room()));
        let length = length.unless(self.failed.get(), 0);
        let bulk = length & -FOUR_ROWS;
        s.for_each(s.word(0), bulk, FOUR_ROWS, |_| {
            let bytes = self.bits.peek();
            self.window.push_four_rows(|row| bytes >> (8 * row));
            self.bits.skip_four_bytes();
        });
        s.for_each(bulk, length, LANES, |done| {
            let count = (length - done).min(LANES);
            self.window.push(own.lt(count), own, self.bits.peek(), count);
            self.bits.skip(own.lt(count), s.word(8));
        });
    }

    fn coded_block(&self, kind: Value<'a>) {
        let s = self.lanes.script;
        let [main, all] = [MAIN_SYMBOLS, ALL_SYMBOLS].map(|count| s.variable(s.word(count)));
        let dynamic = || {
            let counts = self.bits.take_from_first(14);
            main.set(counts.low_bits(5) + 257);
            all.set(main.get() + (counts >> 5).low_bits(5) + 1);
            self.read_code_length_code((counts >> 10) + 4);
            self.read_lengths(all.get());
        };
        let fixed = || {
            self.fail_if(kind.ne(FIXED));
            self.set_lengths(|symbol| {
                let ranges = [(144, 9), (256, 7), (280, 8), (MAIN_SYMBOLS, 5)];
                ranges
                    .into_iter()
                    .fold(s.word(8), |below, (from, length)| below.unless(symbol.ge(from), length))
            });
        };
        s.either(kind.eq(DYNAMIC), dynamic, fixed);
        self.fail_if(!self.codes.build(Alphabet::LiteralsAndLengths, s.word(0), main.get()));
        self.fail_if(!self.codes.build(Alphabet::Distances, main.get(), all.get() - main.get()));
        self.read_tokens();
    }

    fn set_lengths(&self, length: impl FnOnce(Value<'a>) -> Value<'a>) {
        let s = self.lanes.script;
        s.for_each(self.lanes.own, ALL_SYMBOLS, LANES, |symbol| {
            self.codes.lengths.set(symbol, length(symbol))
        });
        s.barrier();
    }

    fn read_code_length_code(&self, given: Value<'a>) {
        let (own, s) = (self.lanes.own, self.lanes.script);
        // Their order is 16, 17, 18, 0, and then outward from 8: 8, 7, 9, 6, ...
        let outward = (own / 2 + 6).unless(own.has(1), (s.word(19) - own) / 2);
        let symbol = outward.unless(own.eq(3), 0).unless(own.lt(3), own + 16);
        let length = self.bits.peek().low_bits(3).unless(own.ge(given), 0);
        self.bits.skip(own.lt(given), s.word(3));
        self.codes.lengths.set_if(own.lt(CODE_LENGTH_SYMBOLS), symbol, length);
        self.fail_if(!self.codes.build(
            Alphabet::CodeLengths,
            s.word(0),
            s.word(CODE_LENGTH_SYMBOLS),
        ));
    }

    fn read_lengths(&self, count: Value<'a>) {
        let (lanes, s) = (self.lanes, self.lanes.script);
        self.set_lengths(|_| s.word(0));
        let [known, last_length] = [0, 0].map(|zero| s.variable(s.word(zero)));
        s.repeat_while(
            || known.get().lt(count),
            || {
                let symbol = self.codes.decode(s.bool(true), self.bits.peek());
                let (repeats, is_run) = (symbol.flags.has(COPIES), symbol.flags.has(COPIES | ENDS));
                let run = symbol.value.unless(!is_run, 1);
                let end = known.get() + lanes.running_sum(run);
                let start = end - run;
                self.bits.skip(start.lt(count), symbol.bits);
                self.fail_if(lanes.any(repeats & start.eq(0)));

                let stated = symbol.value.unless(is_run, 0);
                let sources = lanes.before(lanes.ballot(!repeats));
                let nearest = lanes.read(stated, sources.unary(Unary::LeadingZeros) ^ 31);
                let length =
                    stated.unless(repeats, nearest.unless(sources.eq(0), last_length.get()));
                // A longer run is of zeros, which are there already.
                for step in 0..LONGEST_REPEAT {
                    self.codes.lengths.set_if(
                        (start + step).lt(end.min(count)),
                        start + step,
                        length,
                    );
                }
                last_length.set(lanes.last(length));
                known.set(lanes.last(end));
            },
        );
    }

    /// In each round every lane reads one symbol. A lane that has read a length reads its distance
    /// in the next round, so a round's tokens are written one round late.
    fn read_tokens(&self) {
        let (lanes, s) = (self.lanes, self.lanes.script);
        let [value, rounds_since_end] = [0, 0].map(|zero| s.variable(s.word(zero)));
        let [is_copy, is_literal] = [false; 2].map(|no| s.variable(s.bool(no)));
        s.repeat_while(
            || rounds_since_end.get().lt(2) & !self.failed.get(),
            || {
                let symbol = self.codes.decode(is_copy.get(), self.bits.peek());
                let has_ended = rounds_since_end.get().ne(0);
                let ends = lanes.ballot(symbol.flags.has(ENDS) | has_ended);
                let is_new = !is_copy.get() & !has_ended & lanes.before(ends).eq(0);
                self.bits.skip(is_new | is_copy.get(), symbol.bits);
                rounds_since_end.add(ends.min(1));

                let token = Token {
                    length: is_literal
                        .get()
                        .convert(Scalar::U32)
                        .unless(is_copy.get(), value.get()),
                    distance: s.word(0).unless(is_copy.get(), symbol.value),
                    literal: value.get(),
                };
                value.set(symbol.value);
                is_copy.set(is_new & symbol.flags.has(COPIES));
                is_literal.set(is_new & !symbol.flags.has(COPIES | ENDS));
                self.window.push_tokens(token, self.failed);
            },
        );
    }
}
