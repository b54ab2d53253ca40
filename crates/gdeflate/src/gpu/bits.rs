//! The 32 interleaved bit streams of a tile. A lane that is left with fewer than 32 bits takes the
//! tile's next word, and lanes take theirs in order.

use millstream_kernel::script::{Array, Value, Variable};

use super::lanes::{LANES, Lanes};

pub struct Bits<'a> {
    lanes: Lanes<'a>,
    input: Array<'a>,
    /// Where the tile is, in words.
    start: Value<'a>,
    words: Value<'a>,
    /// The lane's last two words, less the lowest bit of the older, of which `spent` are used up.
    older: Variable<'a>,
    newer: Variable<'a>,
    spent: Variable<'a>,
    /// How many words the lanes have taken.
    taken: Variable<'a>,
    /// The row of 32 words that the next one is in, and the two after it. Loading the last so
    /// early hides its latency.
    rows: [Variable<'a>; 3],
}

impl<'a> Bits<'a> {
    pub fn new(lanes: Lanes<'a>, input: Array<'a>, start: Value<'a>, words: Value<'a>) -> Self {
        let s = lanes.script;
        let row = |row: i64| s.variable(word(input, start, words, lanes.own + row * LANES));
        let [older, spent, taken] = [0, 31, LANES].map(|initial| s.variable(s.word(initial)));
        Self {
            lanes,
            input,
            start,
            words,
            older,
            newer: row(0),
            spent,
            taken,
            rows: [1, 2, 3].map(row),
        }
    }

    /// The lane's next 32 bits.
    pub fn peek(&self) -> Value<'a> {
        let spent = self.spent.get();
        self.older.get() >> spent | self.newer.get() << (spent ^ 31)
    }

    /// Drops up to 31 bits from each lane for which `active` holds.
    pub fn skip(&self, active: Value<'a>, count: Value<'a>) {
        let used = self.spent.get().unless(active, self.spent.get() + count);
        let hungry = self.lanes.ballot(used.ge(32));
        self.spent.set(used % 32);
        self.feed(used.ge(32), self.lanes.before(hungry).count_ones(), hungry.count_ones());
    }

    /// The same as four skips of a byte, in one of which each lane takes a word.
    pub fn skip_four_bytes(&self) {
        let (lanes, s) = (self.lanes, self.lanes.script);
        let own_turn = (self.spent.get() ^ 31) / 8;
        let ahead = (0..4).fold(s.word(0), |ahead, turn| {
            let hungry = lanes.ballot(own_turn.eq(turn));
            ahead
                | hungry
                    .unless(own_turn.eq(turn), lanes.before(hungry))
                    .unless(own_turn.lt(turn), 0)
        });
        self.feed(s.bool(true), ahead.count_ones(), s.word(LANES));
    }

    /// Deals the next `count` words to the hungry lanes, each by its place among them.
    fn feed(&self, is_hungry: Value<'a>, place: Value<'a>, count: Value<'a>) {
        let Self { lanes, older, newer, taken, rows: [current, next, ahead], .. } = *self;
        let column = taken.get() % LANES;
        let offered = current.get().unless(lanes.own.lt(column), next.get());
        let fresh = lanes.read(offered, column + place);
        older.set(older.get().unless(is_hungry, newer.get() >> 1));
        newer.set(newer.get().unless(is_hungry, fresh));
        taken.add(count);
        lanes.script.when((column + count).ge(LANES), || {
            current.set(next.get());
            next.set(ahead.get());
            let index = (taken.get() & -LANES) + lanes.own + 2 * LANES;
            ahead.set(word(self.input, self.start, self.words, index));
        });
    }

    /// Takes bits from the first lane, for all lanes.
    pub fn take_from_first(&self, count: i64) -> Value<'a> {
        let value = self.lanes.first(self.peek()).low_bits(count);
        self.skip(self.lanes.own.eq(0), value.number(count));
        value
    }

    pub fn has_overrun(&self) -> Value<'a> {
        self.taken.get().gt(self.words)
    }
}

/// Words past the tile's end are zero.
fn word<'a>(input: Array<'a>, start: Value<'a>, words: Value<'a>, index: Value<'a>) -> Value<'a> {
    input.get_if(index.lt(words), start + index)
}
