//! The three kernels, which read the control buffer and the container. Their checks are those of
//! `container`, in arithmetic that cannot wrap.

use millstream_kernel::script::{Array, Script, Value};
use millstream_kernel::{Binary, Scalar};

use super::bits::Bits;
use super::blocks;
use super::lanes::{LANES, Lanes};
use super::window::Window;
use crate::batch::REQUEST_WORDS;
use crate::container::{
    self, Fault, LAST_TILE_BITS, MAGIC, MAX_PACKED_TILE_BYTES, TILE_SIZE_INDEX,
};

const TILE_BYTES: i64 = container::TILE_BYTES as i64;
const HEADER_BYTES: i64 = container::HEADER_BYTES as i64;

/// The fields of a stream's `Request`.
fn request<'a>(control: Array<'a>, stream: Value<'a>) -> [Value<'a>; REQUEST_WORDS] {
    std::array::from_fn(|field| control.get(stream * REQUEST_WORDS as i64 + (1 + field as i64)))
}

fn fits<'a>(offset: Value<'a>, bytes: Value<'a>, within: Value<'a>) -> Value<'a> {
    offset.le(within) & bytes.le(within - offset)
}

/// A thread for each stream sets its status, and puts its number of tiles in the scratch memory.
pub fn check_headers<'a>(s: &'a Script<'a>) {
    let [input, control, status, scratch] =
        [false, false, true, true].map(|written| s.buffer(Scalar::U32, written));
    let [capacity, input_bytes, output_bytes] = [(); 3].map(|()| s.argument());
    let (stream, count) = (s.group() * LANES + s.thread(), control.get(s.word(0)));
    s.when(stream.lt(capacity), || {
        let [from, packed, to, bytes] = request(control, stream);
        let is_wanted = stream.lt(count);
        let fault = s.variable(s.word(0).unless(count.gt(capacity), Fault::BadRequest as i64));
        let is_good = || is_wanted & fault.get().eq(0);
        let require = |holds: Value<'a>, or: Fault| {
            fault.set(fault.get().unless(is_good() & !holds, or as i64))
        };
        let word = |index: Value<'a>| input.get_if(is_good(), from / 4 + index);

        let is_inside = fits(from, packed, input_bytes) & fits(to, bytes, output_bytes);
        require(is_inside & !(from | to).has(3), Fault::BadRequest);
        require(packed.ge(HEADER_BYTES), Fault::Truncated);
        let [first, second] = [0, 1].map(|index| word(s.word(index)));
        let (tiles, last) = (first >> 16, (second >> 2).low_bits(i64::from(LAST_TILE_BITS)));
        let is_known = first.low_bits(16).eq(i64::from(MAGIC))
            & second.low_bits(2).eq(i64::from(TILE_SIZE_INDEX));
        require(is_known & last.le(tiles.min(1) * TILE_BYTES), Fault::BadHeader);
        require(
            bytes.eq(tiles * TILE_BYTES - (s.word(TILE_BYTES) - last) % TILE_BYTES),
            Fault::WrongSize,
        );
        let front = tiles * 4 + HEADER_BYTES;
        require(front.le(packed), Fault::Truncated);
        s.when(tiles.ne(0), || {
            let last_start = word(tiles + 1).unless(tiles.eq(1), 0);
            require(fits(last_start, word(s.word(2)), packed - front), Fault::Truncated);
        });
        status.set_if(is_wanted, stream, fault.get());
        scratch.set(stream + 1, tiles.unless(!is_good(), 0));
    });
}

/// One group turns those numbers into the number of each stream's first tile.
pub fn number_tiles<'a>(s: &'a Script<'a>, is_one_subgroup: bool) {
    let [status, scratch] = [(); 2].map(|()| s.buffer(Scalar::U32, true));
    let [capacity, most_tiles] = [(); 2].map(|()| s.argument());
    let lanes = Lanes::new(s, is_one_subgroup);
    let total = s.variable(s.word(0));
    scratch.set_if(lanes.own.eq(0), s.word(0), s.word(0));
    s.for_each(s.word(0), capacity, LANES, |first| {
        let stream = first + lanes.own;
        let tiles = scratch.get_if(stream.lt(capacity), stream + 1);
        let end = total.get() + lanes.running_sum(tiles);
        // Only outputs that overlap can have so many.
        status.set_if(tiles.ne(0) & end.gt(most_tiles), stream, s.word(Fault::BadRequest as i64));
        scratch.set_if(stream.lt(capacity), stream + 1, end.min(most_tiles));
        total.set(lanes.last(end).min(most_tiles));
    });
}

/// A group for each tile.
pub fn decode_tiles<'a>(s: &'a Script<'a>, is_one_subgroup: bool) {
    let [input, control, firsts, output, status] =
        [false, false, false, true, true].map(|written| s.buffer(Scalar::U32, written));
    let (capacity, lanes) = (s.argument(), Lanes::new(s, is_one_subgroup));
    s.when(s.group().lt(firsts.get(capacity)), || {
        let [low, high] = [s.word(0), capacity].map(|bound| s.variable(bound));
        s.repeat_while(
            || (high.get() - low.get()).gt(1),
            || {
                let middle = (low.get() + high.get()) / 2;
                let is_past = firsts.get(middle).gt(s.group());
                low.set(low.get().unless(!is_past, middle));
                high.set(high.get().unless(is_past, middle));
            },
        );
        let stream = low.get();
        let [from, packed, to, bytes] = request(control, stream);
        let (tile, tiles) = (s.group() - firsts.get(stream), input.get(from / 4) >> 16);
        let entry = |tile: Value<'a>| input.get(from / 4 + tile + HEADER_BYTES / 4);
        let (is_last, front) = ((tile + 1).eq(tiles), tiles * 4 + HEADER_BYTES);
        let start = entry(tile).unless(tile.eq(0), 0);
        let next = entry((tile + 1).unless(is_last, 0));
        let size = (next - start).unless(is_last, next);

        let fault = s.variable(s.word(Fault::CorruptTable as i64));
        let is_valid = fits(start, size, packed - front) & size.le(MAX_PACKED_TILE_BYTES as i64);
        s.when(is_valid & !start.has(3), || {
            let bits = Bits::new(lanes, input, (from + front + start) / 4, size / 4);
            let offset = tile * TILE_BYTES;
            let window =
                Window::new(lanes, output, (to + offset) / 4, (bytes - offset).min(TILE_BYTES));
            fault.set(
                s.word(0).unless(blocks::decode(lanes, bits, window), Fault::CorruptTile as i64),
            );
        });
        status.atomic_if(fault.get().ne(0) & lanes.own.eq(0), Binary::Maximum, stream, fault.get());
    });
}
