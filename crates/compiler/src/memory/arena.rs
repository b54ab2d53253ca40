//! Packs the buffers that live only inside a run into one arena.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::nest::BufferId;
use crate::plan::Command;
use crate::step::Buffers;
use crate::target::Machine;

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
    let mut lives = FxHashMap::default();
    trace(commands, &mut 0, &mut lives);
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
    match (sized.len() <= TIGHT_LIMIT && warm.bytes > 1 << 24).then(|| in_order_of_size(&sized)) {
        Some(tight) if tight.bytes + tight.bytes / 10 < warm.bytes => tight,
        _ => warm,
    }
}

/// Returns the buffers that the commands use.
fn trace(
    commands: &[Command<BufferId>],
    time: &mut usize,
    lives: &mut FxHashMap<BufferId, Life>,
) -> Vec<BufferId> {
    let touch = |lives: &mut FxHashMap<BufferId, Life>, id: BufferId, time: usize| {
        lives.entry(id).or_insert(Life { first: time, last: time }).last = time;
    };
    let mut used = Vec::new();
    for command in commands {
        *time += 1;
        let (start, from) = (*time, used.len());
        if let Command::While { condition, flag, body } = command {
            used.extend(trace(condition, time, lives));
            *time += 1;
            touch(lives, *flag, *time);
            used.push(*flag);
            used.extend(trace(body, time, lives));
        } else {
            command.buffers().into_iter().for_each(|&id| touch(lives, id, start));
            used.extend(command.buffers());
            command.blocks().into_iter().for_each(|block| used.extend(trace(block, time, lives)));
        }
        if matches!(command, Command::While { .. } | Command::Repeat { .. }) {
            // What was there before a loop is needed again in each of its iterations.
            let before =
                used[from..].iter().filter(|id| lives[id].first <= start).copied().collect_vec();
            before.into_iter().for_each(|id| touch(lives, id, *time));
        }
    }
    used.into_iter().unique().collect()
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
fn in_order_of_size(sized: &[(BufferId, Life, usize)]) -> Layout {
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
