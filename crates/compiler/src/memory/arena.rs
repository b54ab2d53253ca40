//! Packs the buffers that live only inside a run into one arena.
//!
//! A buffer lives from the first command that names it to the last, and through all of a loop that it
//! enters or leaves. Two buffers share bytes only if their lives do not meet. The packing is greedy, in
//! order of time or of size, and never moves a command to shorten a life.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::nest::BufferId;
use crate::plan::Command;
use crate::step::Buffers;
use crate::target::{Gpu, Machine};

/// A cache line is enough on a CPU; NVIDIA's libraries like this much.
const ALIGNMENT: usize = 256;
/// With more buffers than this, the tighter packing would take too long.
const TIGHT_LIMIT: usize = 3000;
/// On a GPU, commands that share no memory run side by side. So a buffer of up to this size keeps
/// its memory for this many commands after its last use.
const LINGERING: (usize, usize) = (1 << 20, 48);

pub struct Layout {
    pub offsets: FxHashMap<BufferId, usize>,
    pub bytes: usize,
}

/// The first and the last command that need a buffer, in the order of the text.
#[derive(Clone, Copy)]
struct Life {
    first: usize,
    last: usize,
}

pub fn lay_out(
    commands: &[Command<BufferId>],
    buffers: &Buffers,
    machine: &Machine,
    in_arena: impl Fn(BufferId) -> bool,
) -> Layout {
    let mut timeline = Timeline::default();
    timeline.trace(commands);
    let lives = timeline.lives();
    let sized = lives.into_iter().filter(|&(id, _)| in_arena(id)).map(|(id, mut life)| {
        let bytes = buffers.bytes(id).next_multiple_of(ALIGNMENT);
        if matches!(machine, Machine::Gpu(_)) && bytes <= LINGERING.0 {
            life.last += LINGERING.1;
        }
        (id, life, bytes)
    });
    let sized =
        sized.sorted_by_key(|&(id, life, bytes)| (life.first, Reverse(bytes), id)).collect_vec();
    // Taking what was just freed keeps the caches warm, so that is preferred unless it wastes much.
    let warm = in_order_of_time(&sized);
    if let &Machine::Gpu(Gpu { allocation_bytes: Some(allocation), .. }) = machine
        && warm.bytes > allocation
    {
        return in_order_of_size(&sized, allocation);
    }
    let is_worth_packing = sized.len() <= TIGHT_LIMIT && warm.bytes > 1 << 24;
    match is_worth_packing.then(|| in_order_of_size(&sized, usize::MAX)) {
        Some(tight) if tight.bytes + tight.bytes / 10 < warm.bytes => tight,
        _ => warm,
    }
}

#[derive(Default)]
struct Timeline {
    time: usize,
    lives: FxHashMap<BufferId, Life>,
    /// Each loop, inner ones first, with the buffers that it uses.
    loops: Vec<(Life, Vec<BufferId>)>,
}

impl Timeline {
    /// Returns the buffers that the commands use.
    fn trace(&mut self, commands: &[Command<BufferId>]) -> Vec<BufferId> {
        let mut used = Vec::new();
        for command in commands {
            let (first, from) = (self.time + 1, used.len());
            // A loop reads its flag after its condition.
            let blocks = command.blocks();
            let (before, after) =
                blocks.split_at(usize::from(matches!(command, Command::While { .. })));
            before.iter().for_each(|block| used.extend(self.trace(block)));
            self.time += 1;
            for &id in command.buffers() {
                self.lives.entry(id).or_insert(Life { first: self.time, last: 0 }).last = self.time;
                used.push(id);
            }
            after.iter().for_each(|block| used.extend(self.trace(block)));
            if matches!(command, Command::While { .. } | Command::Repeat { .. }) {
                self.loops.push((Life { first, last: self.time }, used[from..].to_vec()));
            }
        }
        used.into_iter().unique().collect()
    }

    /// A buffer that is used both in a loop and outside it lives through all of the loop.
    fn lives(mut self) -> FxHashMap<BufferId, Life> {
        for (span, used) in self.loops {
            for id in used {
                let life = self.lives.get_mut(&id).expect("the buffer was traced");
                if life.first < span.first || span.last < life.last {
                    *life =
                        Life { first: life.first.min(span.first), last: life.last.max(span.last) };
                }
            }
        }
        self.lives
    }
}

/// Runs a best-fit allocator through the commands.
fn in_order_of_time(sized: &[(BufferId, Life, usize)]) -> Layout {
    let mut layout = Layout { offsets: FxHashMap::default(), bytes: 0 };
    let (mut gaps, mut live) = (Gaps::default(), BinaryHeap::new());
    for &(id, life, bytes) in sized {
        while let Some(&Reverse((last, offset, bytes))) = live.peek()
            && last < life.first
        {
            live.pop();
            gaps.release(offset, bytes);
        }
        let offset = gaps.take(bytes, &mut layout.bytes);
        live.push(Reverse((life.last, offset, bytes)));
        layout.offsets.insert(id, offset);
    }
    layout
}

#[derive(Default)]
struct Gaps {
    by_offset: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl Gaps {
    fn remove(&mut self, offset: usize) -> Option<usize> {
        let bytes = self.by_offset.remove(&offset)?;
        self.by_size.remove(&(bytes, offset));
        Some(bytes)
    }

    fn ending_at(&self, end: usize) -> Option<usize> {
        let (&offset, &bytes) = self.by_offset.range(..end).next_back()?;
        (offset + bytes == end).then_some(offset)
    }

    fn release(&mut self, offset: usize, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let end = offset + bytes + self.remove(offset + bytes).unwrap_or(0);
        let start = self.ending_at(offset).unwrap_or(offset);
        self.remove(start);
        self.by_offset.insert(start, end - start);
        self.by_size.insert((end - start, start));
    }

    /// The smallest gap that fits, or else the top of the arena, which then grows.
    fn take(&mut self, bytes: usize, top: &mut usize) -> usize {
        if bytes == 0 {
            return 0;
        }
        let fitting = self.by_size.range((bytes, 0)..).next().map(|&(_, offset)| offset);
        let offset = fitting.or_else(|| self.ending_at(*top)).unwrap_or(*top);
        let spare = self.remove(offset).unwrap_or(0).saturating_sub(bytes);
        self.release(offset + bytes, spare);
        *top = (*top).max(offset + bytes);
        offset
    }
}

/// Gives the largest buffers their places first, each the lowest that is free for its whole life.
/// One that would cross a multiple of `allocation` starts there instead.
fn in_order_of_size(sized: &[(BufferId, Life, usize)], allocation: usize) -> Layout {
    let mut layout = Layout { offsets: FxHashMap::default(), bytes: 0 };
    let mut placed: Vec<(usize, usize, Life)> = Vec::with_capacity(sized.len());
    for &(id, life, bytes) in sized.iter().sorted_by_key(|(.., bytes)| Reverse(*bytes)) {
        let mut offset = 0;
        for &(start, end, _) in
            placed.iter().filter(|(.., other)| other.first <= life.last && life.first <= other.last)
        {
            if offset + bytes <= start {
                break;
            }
            offset = offset.max(end);
            if offset % allocation + bytes > allocation {
                offset = offset.next_multiple_of(allocation);
            }
        }
        placed.insert(
            placed.partition_point(|&(start, ..)| start < offset),
            (offset, offset + bytes, life),
        );
        layout.offsets.insert(id, offset);
        layout.bytes = layout.bytes.max(offset + bytes);
    }
    layout
}
