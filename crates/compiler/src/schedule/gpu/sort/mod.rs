//! A stable radix sort of unsigned keys, which take a word each with them.
//!
//! Rows that fit in a tile are sorted there. Longer ones go through memory once for each byte of
//! the key. No group waits for another, so it runs on any GPU, and in a time that the keys do not change.

mod passes;
mod tile;

use millstream_kernel::{Builder, Memory, Reg, Scalar};

use self::tile::{FIELD_BITS, POSITION_MASK, Tile};
use super::part::{Group, Launch, Part, Size, div_rem};
use crate::nest::{BufferId, Nest};
use crate::schedule::{Context, div_ceil};
use crate::target::Gpu;

#[derive(Clone)]
pub struct Sort {
    pub rows: i64,
    /// No more than `MAX_AXIS`.
    pub length: i64,
    /// `U32` or `U64`.
    pub key: Scalar,
    /// How many of a key's bits may be set.
    pub bits: i64,
    /// A word that, if it is zero, has the passes over long rows do nothing.
    pub disorder: Option<BufferId>,
    /// Its kernels evaluate nothing.
    nothing: Nest,
}

#[derive(Clone, Copy)]
pub struct Lists {
    pub keys: BufferId,
    /// Without any, each key's value is its position in its row.
    pub values: Option<BufferId>,
}

impl Sort {
    pub fn new([rows, length]: [i64; 2], key: Scalar, bits: i64) -> Self {
        Self { rows, length, key, bits, disorder: None, nothing: Nest::default() }
    }

    /// Whether it reads all the keys before it writes any, and so may put them where they were.
    pub fn has_several_passes(&self, gpu: &Gpu) -> bool {
        let tile = Tile::largest(gpu);
        self.length > tile.size() && self.bits > passes::digit_bits(tile)
    }

    /// Room for the keys and the values.
    pub fn temporaries(&self, context: &mut Context) -> [BufferId; 2] {
        [self.key.bytes(), 4].map(|bytes| context.temporary(self.entries() as usize * bytes))
    }

    pub fn plan(
        &self,
        from: Lists,
        to: [BufferId; 2],
        gpu: &Gpu,
        context: &mut Context,
    ) -> Vec<Launch> {
        let largest = Tile::largest(gpu);
        if self.length > largest.size() {
            return passes::plan(self, largest, from, to, context);
        }
        let wanted =
            div_ceil(self.rows, 2 * gpu.multiprocessors as i64).max(largest.threads / self.length);
        let rows = wanted.min(largest.size() / self.length).min(self.rows);
        let tile = largest.holding(rows * self.length);
        vec![vec![Box::new(ShortRows { sort: self.clone(), tile, rows, from, to })]]
    }

    fn entries(&self) -> i64 {
        self.rows * self.length
    }

    fn index(&self) -> Scalar {
        if self.entries() < 1 << 30 { Scalar::I32 } else { Scalar::I64 }
    }

    /// The keys, and the values as words.
    fn memories(&self, b: &mut Builder, group: &Group, to: [BufferId; 2]) -> [Memory; 2] {
        let signature = group.evaluator.signature;
        [(to[0], self.key), (to[1], Scalar::U32)].map(|(id, it)| signature.memory(b, id, it, true))
    }
}

/// The entries that a tile holds, in the lists that are read.
struct Window {
    keys: Memory,
    values: Option<Memory>,
    start: Reg,
    /// As an `I32`.
    count: Reg,
}

impl Window {
    fn new(
        b: &mut Builder,
        group: &Group,
        sort: &Sort,
        from: Lists,
        [start, count]: [Reg; 2],
    ) -> Self {
        let mut memory = |id, scalar| group.evaluator.signature.memory(b, id, scalar, false);
        let (keys, values) =
            (memory(from.keys, sort.key), from.values.map(|id| memory(id, Scalar::U32)));
        Self { keys, values, start, count: b.convert(count, Scalar::I32) }
    }

    /// Where a position of the tile is in the lists, and whether it is in them.
    fn entry(&self, b: &mut Builder, position: Reg) -> (Reg, Reg) {
        let offset = b.convert(position, b.scalar_of(self.start));
        (b.add(self.start, offset), b.lt(position, self.count))
    }

    fn load(&self, b: &mut Builder, memory: Memory, position: Reg) -> Reg {
        let (entry, exists) = self.entry(b, position);
        b.load(memory, entry, 1, Some(exists))
    }

    /// The bits of a key from `shift` on, as a `U32`. Padding has all ones, and so stays last.
    fn field(&self, b: &mut Builder, key: Reg, shift: Reg, position: Reg) -> Reg {
        let shift = b.convert(shift, b.scalar_of(key));
        let shifted = b.shr(key, shift);
        let field = b.convert(shifted, Scalar::U32);
        self.padded(b, field, position)
    }

    fn padded(&self, b: &mut Builder, field: Reg, position: Reg) -> Reg {
        let (exists, ones) = (b.lt(position, self.count), b.int(Scalar::U32, u32::MAX.into()));
        b.select(exists, field, ones)
    }
}

/// Each group sorts some whole rows: by each part of the key, and then by row.
struct ShortRows {
    sort: Sort,
    tile: Tile,
    rows: i64,
    from: Lists,
    to: [BufferId; 2],
}

impl Part for ShortRows {
    fn nest(&self) -> &Nest {
        &self.sort.nothing
    }

    fn index(&self) -> Scalar {
        self.sort.index()
    }

    fn size(&self) -> Size {
        self.tile.size_of_launch(div_ceil(self.sort.rows, self.rows))
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let (sort, held) = (&self.sort, self.rows * self.sort.length);
        let (start, all) = (b.mul_int(group.number, held), group.int(b, sort.entries()));
        let left = b.sub(all, start);
        let count = b.min_int(left, held);
        let window = Window::new(b, group, sort, self.from, [start, count]);
        let tile = self.tile.open(b, group);
        for &position in &tile.positions {
            let word = b.convert(position, Scalar::U32);
            b.store(tile.words, position, word, None);
        }

        let (fields, row_bits) = (div_ceil(sort.bits, FIELD_BITS), bits_below(self.rows));
        b.repeat(Scalar::I32, fields + i64::from(row_bits > 0), &[], |b, field, _| {
            let (is_key, shift) = (b.lt_int(field, fields), b.mul_int(field, FIELD_BITS));
            b.barrier();
            for &position in &tile.positions {
                let word = b.load(tile.words, position, 1, None);
                let source = b.and_int(word, POSITION_MASK);
                let source = b.convert(source, Scalar::I32);
                let field = b.branch(is_key, |b, is_key| {
                    if is_key {
                        let key = window.load(b, window.keys, source);
                        return vec![window.field(b, key, shift, source)];
                    }
                    let row = div_rem(b, source, sort.length).0;
                    let row = b.convert(row, Scalar::U32);
                    vec![window.padded(b, row, source)]
                });
                tile.put(b, position, field[0], source);
            }
            let (all, row_bits) = (b.int(Scalar::I32, sort.bits), b.int(Scalar::I32, row_bits));
            let left = b.sub(all, shift);
            let key_bits = b.min_int(left, FIELD_BITS);
            let bits = b.select(is_key, key_bits, row_bits);
            tile.sort(b, group, bits);
            Vec::new()
        });

        let (positions, (_, sources)) = (&tile.positions, tile.sorted(b));
        let targets: Vec<_> = positions.iter().map(|&it| window.entry(b, it)).collect();
        let in_row = |b: &mut Builder, source| div_rem(b, source, sort.length).1;
        let to = sort.memories(b, group, self.to);
        tile.deliver(b, &window, &sources, &in_row, (to, &targets));
    }
}

/// How many bits it takes to write any number below `count`.
pub fn bits_below(count: i64) -> i64 {
    (i64::BITS - (count - 1).leading_zeros()).into()
}
