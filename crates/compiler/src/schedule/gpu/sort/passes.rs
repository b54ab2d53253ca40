//! Sorts long rows by one digit of the key after another. Each pass counts the digits in each tile,
//! adds the counts up, and moves each tile's entries to where those sums say.

use itertools::Itertools;
use millstream_kernel::{Binary, Builder, Memory, Reg, Scalar};

use super::tile::Tile;
use super::{Lists, Sort, Window};
use crate::nest::{BufferId, Nest};
use crate::schedule::gpu::part::{Group, Launch, Part, Size, div_rem};
use crate::schedule::gpu::team::prefix_sum;
use crate::schedule::{Context, div_ceil};

/// With no more tiles than this in a row, each adds up the counts for itself.
const FEW_TILES: i64 = 32;

#[derive(Clone, Copy)]
enum Stage {
    Count,
    Add,
    Move,
}

#[derive(Clone)]
struct Pass {
    sort: Sort,
    tile: Tile,
    stage: Stage,
    shift: i64,
    from: Lists,
    to: [BufferId; 2],
    /// For each row, digit and tile: the count, and the sum of those of the tiles up to this one.
    counts: BufferId,
    sums: Option<BufferId>,
}

pub fn plan(
    sort: &Sort,
    tile: Tile,
    mut from: Lists,
    last: [BufferId; 2],
    context: &mut Context,
) -> Vec<Launch> {
    let tiles = div_ceil(sort.length, tile.size());
    let mut launches: Vec<Launch> = Vec::new();
    for shift in (0..sort.bits.max(1)).step_by(digit_bits(tile) as usize) {
        // With one writer for each temporary, a sort of what a loop does not change can leave it.
        let to =
            if shift + digit_bits(tile) < sort.bits { sort.temporaries(context) } else { last };
        let mut table = || context.temporary((4 * sort.rows * tile.threads * tiles) as usize);
        let (counts, sums) = (table(), (tiles > FEW_TILES).then(table));
        let pass =
            Pass { sort: sort.clone(), tile, stage: Stage::Count, shift, from, to, counts, sums };
        for stage in
            [Some(Stage::Count), sums.map(|_| Stage::Add), Some(Stage::Move)].into_iter().flatten()
        {
            launches.push(vec![Box::new(Pass { stage, ..pass.clone() })]);
        }
        from = Lists { keys: to[0], values: Some(to[1]) };
    }
    launches
}

/// There is a thread for each digit.
pub fn digit_bits(tile: Tile) -> i64 {
    tile.threads.ilog2().into()
}

/// What a group that takes a tile starts with.
struct Share {
    window: Window,
    /// Where its row begins in the lists, and where it begins in the row.
    row_start: Reg,
    offset: Reg,
    /// Its number in the row, and where the counts of the thread's digit begin.
    number: Reg,
    first_count: Reg,
    shift: Reg,
}

impl Pass {
    fn tiles(&self) -> i64 {
        div_ceil(self.sort.length, self.tile.size())
    }

    fn table(&self, b: &mut Builder, group: &Group, id: BufferId, written: bool) -> Memory {
        group.evaluator.signature.memory(b, id, Scalar::U32, written)
    }

    fn share(&self, b: &mut Builder, group: &Group, from: Lists) -> Share {
        let (row, number) = div_rem(b, group.number, self.tiles());
        let (row_start, offset) =
            (b.mul_int(row, self.sort.length), b.mul_int(number, self.tile.size()));
        let (start, length) = (b.add(row_start, offset), group.int(b, self.sort.length));
        let left = b.sub(length, offset);
        let count = b.min_int(left, self.tile.size());
        let digits = b.mul_int(row, self.tile.threads);
        let digit = b.add(digits, group.thread);
        Share {
            window: Window::new(b, group, &self.sort, from, [start, count]),
            row_start,
            offset,
            number,
            first_count: b.mul_int(digit, self.tiles()),
            // The passes share their kernels.
            shift: group.evaluator.signature.argument(b, self.shift),
        }
    }

    fn digit(&self, b: &mut Builder, share: &Share, key: Reg, position: Reg) -> Reg {
        let field = share.window.field(b, key, share.shift, position);
        b.and_int(field, self.tile.threads - 1)
    }

    fn count(&self, b: &mut Builder, group: &Group) {
        let share = self.share(b, group, Lists { values: None, ..self.from });
        let (window, positions) = (&share.window, self.tile.striped(b, group));
        let keys = positions.iter().map(|&it| window.load(b, window.keys, it)).collect_vec();
        let [zero, one] = [0, 1].map(|value| b.int(Scalar::U32, value));
        b.store(group.scratch, group.thread, zero, None);
        b.barrier();
        for (position, key) in positions.into_iter().zip(keys) {
            let digit = self.digit(b, &share, key, position);
            let (digit, exists) = (b.convert(digit, Scalar::I32), b.lt(position, window.count));
            b.atomic(Binary::Add, group.scratch, digit, one, Some(exists));
        }
        b.barrier();
        let count = b.load(group.scratch, group.thread, 1, None);
        let (counts, own) =
            (self.table(b, group, self.counts, true), b.add(share.first_count, share.number));
        b.store(counts, own, count, None);
    }

    /// A group takes one digit of one row, and each thread a stretch of its tiles.
    fn add(&self, b: &mut Builder, group: &Group) {
        let counts = self.table(b, group, self.counts, false);
        let sums = self.table(b, group, self.sums.expect("this stage has sums"), true);
        let (each, start) =
            (div_ceil(self.tiles(), self.tile.threads), b.mul_int(group.number, self.tiles()));
        let (offset, limit) = (b.mul_int(group.thread, each), b.add_int(start, self.tiles()));
        let first = b.add(start, offset);
        let walk = |b: &mut Builder, before: Reg, stores: bool| {
            b.repeat(group.evaluator.signature.index, each, &[before], |b, step, sum| {
                let tile = b.add(first, step);
                let exists = Some(b.lt(tile, limit));
                let count = b.load(counts, tile, 1, exists);
                let sum = b.add(sum[0], count);
                if stores {
                    b.store(sums, tile, sum, exists);
                }
                vec![sum]
            })[0]
        };
        let zero = b.zero(Scalar::U32);
        let own = walk(b, zero, false);
        let before = prefix_sum(b, group, own).1;
        walk(b, before, true);
    }

    /// Of the thread's digit: how many the row has, how many of them are in earlier tiles, and how many here.
    fn counts_of_digit(&self, b: &mut Builder, group: &Group, share: &Share) -> [Reg; 3] {
        let (counts, here) =
            (self.table(b, group, self.counts, false), b.add(share.first_count, share.number));
        let own = b.load(counts, here, 1, None);
        if let Some(sums) = self.sums {
            let (sums, last) =
                (self.table(b, group, sums, false), b.add_int(share.first_count, self.tiles() - 1));
            let [total, so_far] = [last, here].map(|tile| b.load(sums, tile, 1, None));
            return [total, b.sub(so_far, own), own];
        }
        let zero = b.zero(Scalar::U32);
        let sums =
            b.repeat(group.evaluator.signature.index, self.tiles(), &[zero; 2], |b, tile, sums| {
                let (entry, is_here) = (b.add(share.first_count, tile), b.eq(tile, share.number));
                let count = b.load(counts, entry, 1, None);
                vec![b.add(sums[0], count), b.select(is_here, sums[0], sums[1])]
            });
        [sums[0], sums[1], own]
    }

    fn move_entries(&self, b: &mut Builder, group: &Group) {
        let (share, tile) = (self.share(b, group, self.from), self.tile.open(b, group));
        let window = &share.window;
        let keys = tile.positions.iter().map(|&it| window.load(b, window.keys, it)).collect_vec();

        // How far the entries of each digit are from their places in the row, once the tile is sorted.
        let distances = b.local(Scalar::U32, self.tile.threads as usize);
        let [total, earlier, own] = self.counts_of_digit(b, group, &share);
        let elsewhere = b.sub(total, own);
        let lesser = prefix_sum(b, group, elsewhere).1;
        let distance = b.add(lesser, earlier);
        b.store(distances, group.thread, distance, None);

        for (&position, &key) in tile.positions.iter().zip(&keys) {
            let digit = self.digit(b, &share, key, position);
            tile.put(b, position, digit, position);
        }
        let bits = b.int(Scalar::I32, (self.sort.bits - self.shift).min(digit_bits(self.tile)));
        tile.sort(b, group, bits);
        let (digits, sources) = tile.sorted(b);
        let index = group.evaluator.signature.index;
        let targets = tile.positions.iter().zip(digits).map(|(&position, digit)| {
            let distance = b.load(distances, digit, 1, None);
            let [distance, offset] = [distance, position].map(|it| b.convert(it, index));
            let in_row = b.add(distance, offset);
            (b.add(share.row_start, in_row), b.lt(position, window.count))
        });
        let (targets, offset) = (targets.collect_vec(), b.convert(share.offset, Scalar::I32));
        let to = self.sort.memories(b, group, self.to);
        tile.deliver(b, window, &sources, &|b, source| b.add(offset, source), (to, &targets));
    }
}

impl Part for Pass {
    fn nest(&self) -> &Nest {
        &self.sort.nothing
    }

    fn index(&self) -> Scalar {
        self.sort.index()
    }

    fn size(&self) -> Size {
        let each_row =
            if matches!(self.stage, Stage::Add) { self.tile.threads } else { self.tiles() };
        self.tile.size_of_launch(self.sort.rows * each_row)
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let run = |b: &mut Builder| match self.stage {
            Stage::Count => self.count(b, group),
            Stage::Add => self.add(b, group),
            Stage::Move => self.move_entries(b, group),
        };
        let Some(disorder) = self.sort.disorder else { return run(b) };
        let (disorder, first) = (self.table(b, group, disorder, false), group.int(b, 0));
        let disorder = b.load(disorder, first, 1, None);
        let is_needed = b.ne_int(disorder, 0);
        b.if_then(is_needed, run);
    }
}
