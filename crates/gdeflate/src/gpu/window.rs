//! A tile's output. Bytes go to a ring in shared memory, where near copies find them, and from
//! there to the buffer in whole words.

use millstream_kernel::Scalar;
use millstream_kernel::script::{Array, Value, Variable};

use super::lanes::{LANES, Lanes, rank};

const RING_BYTES: i64 = 1024;
const FLUSH_BYTES: i64 = 256;
/// How far back the ring is sure to reach, while the next row is being written.
const NEAR: i64 = RING_BYTES - LANES;
pub const FOUR_ROWS: i64 = 4 * LANES;
/// Marks a byte that is still the number of the lane to take it from.
const UNKNOWN: i64 = 1 << 8;

pub struct Window<'a> {
    lanes: Lanes<'a>,
    ring: Array<'a>,
    output: Array<'a>,
    /// Where the tile goes, in words.
    start: Value<'a>,
    bytes: Value<'a>,
    written: Variable<'a>,
    flushed: Variable<'a>,
}

/// What one lane adds to the output, which may be nothing.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub length: Value<'a>,
    /// Zero for a literal.
    pub distance: Value<'a>,
    pub literal: Value<'a>,
}

impl<'a> Window<'a> {
    pub fn new(lanes: Lanes<'a>, output: Array<'a>, start: Value<'a>, bytes: Value<'a>) -> Self {
        let s = lanes.script;
        let [written, flushed] = [0, 0].map(|zero| s.variable(s.word(zero)));
        Self {
            lanes,
            ring: s.local(Scalar::U8, RING_BYTES),
            output,
            start,
            bytes,
            written,
            flushed,
        }
    }

    pub fn room(&self) -> Value<'a> {
        self.bytes - self.written.get()
    }

    /// Adds `count` bytes, at most 32, for which there is room. A lane's goes `offset` on.
    pub fn push(&self, has_byte: Value<'a>, offset: Value<'a>, byte: Value<'a>, count: Value<'a>) {
        self.put(has_byte, offset, byte, count);
        self.flush();
    }

    /// Adds four rows, for which there is room. Each may read those before it.
    pub fn push_four_rows(&self, byte: impl Fn(i64) -> Value<'a>) {
        let s = self.lanes.script;
        (0..4).for_each(|row| self.put(s.bool(true), self.lanes.own, byte(row), s.word(LANES)));
        self.flush();
    }

    fn put(&self, has_byte: Value<'a>, offset: Value<'a>, byte: Value<'a>, count: Value<'a>) {
        self.ring.set_if(has_byte, (self.written.get() + offset) % RING_BYTES, byte);
        self.written.add(count);
        self.lanes.script.barrier();
    }

    fn flush(&self) {
        let (s, written, flushed) = (self.lanes.script, self.written, self.flushed);
        s.when((written.get() - flushed.get()).ge(FLUSH_BYTES), || {
            for row in (0..FLUSH_BYTES).step_by(4 * LANES as usize) {
                let position = flushed.get() + self.lanes.own * 4 + row;
                self.output.set(self.start + position / 4, self.ring_word(position));
            }
            flushed.add(FLUSH_BYTES);
            s.barrier();
        });
    }

    /// Writes what is left in the ring. The rest of the last word keeps its value.
    pub fn finish(&self) {
        let (s, end) = (self.lanes.script, self.written.get());
        s.for_each(self.flushed.get() + self.lanes.own * 4, end, 4 * LANES, |position| {
            let (index, is_partial) = (self.start + position / 4, (end - position).lt(4));
            let (new, old) = (self.ring_word(position), self.output.get_if(is_partial, index));
            self.output.set(index, new.unless(is_partial, old ^ (old ^ new).low_bits(end % 4 * 8)));
        });
    }

    fn ring_word(&self, position: Value<'a>) -> Value<'a> {
        self.ring.get_vector(position % RING_BYTES, 4).bitcast(Scalar::U32)
    }

    /// The byte that was written this far back, which is at least one.
    fn earlier(&self, wanted: Value<'a>, back: Value<'a>) -> Value<'a> {
        let (position, is_far) = (self.written.get() - back, back.gt(NEAR));
        let far =
            self.output.get_if(wanted & is_far, self.start + position / 4) >> (position % 4 * 8);
        self.ring.get(position % RING_BYTES).unless(is_far, far & 0xff)
    }

    /// Adds the tokens of all lanes in order, unless one is not valid, which sets `failed`.
    pub fn push_tokens(&self, token: Token<'a>, failed: Variable<'a>) {
        let (lanes, s) = (self.lanes, self.lanes.script);
        let with_copies = || {
            let end = self.written.get() + lanes.running_sum(token.length);
            let start = end - token.length;
            failed.set(lanes.any(token.distance.gt(start) | end.gt(self.bytes)));
            s.when(!failed.get(), || {
                let source = self.start + (start - token.distance) / 4;
                s.when(token.distance.gt(NEAR), || self.output.prefetch(source));
                self.expand(end, token.distance << 8 | token.literal & 0xff);
            });
        };
        let only_literals = || {
            let present = lanes.ballot(token.length.ne(0));
            let (offset, count) = (lanes.before(present).count_ones(), present.count_ones());
            failed.set(count.gt(self.room()));
            let count = count.unless(failed.get(), 0);
            self.push(token.length.ne(0), offset, token.literal, count);
        };
        s.either(lanes.any(token.distance.ne(0)), with_copies, only_literals);
    }

    /// Writes rows of 32 bytes, in which each lane finds the token that its byte belongs to. A
    /// token is its distance above its literal, and has its `end` in the output.
    fn expand(&self, end: Value<'a>, token: Value<'a>) {
        let (lanes, s, written) = (self.lanes, self.lanes.script, self.written);
        let last = lanes.last(end);
        s.repeat_while(
            || written.get().lt(last),
            || {
                s.when((last - written.get()).ge(FOUR_ROWS), || {
                    let owner = lanes.ballot(end.le(written.get())).count_ones();
                    self.continue_long_copy(lanes.read(end, owner), || {
                        lanes.read(token, owner) >> 8
                    });
                });
                let count = (last - written.get()).min(LANES);
                let has_byte = lanes.own.lt(count);
                let owner = rank(written.get() + lanes.own, LANES, |lane| lanes.read(end, lane));
                let token = lanes.read(token, owner);
                let distance = (token >> 8).unless(!has_byte, 0);
                let is_before_row = distance.gt(lanes.own);
                let byte = (token & 0xff).unless(distance.ne(0), (lanes.own - distance) | UNKNOWN);
                let byte =
                    byte.unless(is_before_row, self.earlier(is_before_row, distance - lanes.own));
                self.push(has_byte, lanes.own, self.follow_within_row(byte), count);
            },
        );
    }

    /// Each step halves the chain of lanes that a byte still has to come through.
    fn follow_within_row(&self, byte: Value<'a>) -> Value<'a> {
        let (lanes, s) = (self.lanes, self.lanes.script);
        let byte = s.variable(byte);
        let is_unknown = || byte.get().ge(UNKNOWN);
        s.repeat_while(
            || lanes.any(is_unknown()),
            || byte.set(byte.get().unless(is_unknown(), lanes.read(byte.get(), byte.get()))),
        );
        byte.get()
    }

    /// Writes four rows of a copy at a time, while it has that many left.
    fn continue_long_copy(&self, end: Value<'a>, distance: impl FnOnce() -> Value<'a>) {
        let (lanes, s) = (self.lanes, self.lanes.script);
        let left = || end - self.written.get();
        s.when(left().ge(FOUR_ROWS), || {
            // The bytes repeat with the distance as their period, so each is in an earlier row too.
            let distance = distance().max(1);
            let (back, all) = (distance - lanes.own % distance, s.bool(true));
            s.repeat_while(
                || left().ge(FOUR_ROWS),
                || self.push_four_rows(|_| self.earlier(all, back)),
            );
        });
    }
}
