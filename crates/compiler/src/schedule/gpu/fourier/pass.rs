//! One pass over memory. Each group transforms a few lines, which are in shared memory between stages.
//!
//! The first stage reads memory and the last writes it. Neighbouring threads take neighbouring points
//! where a line is dense, and neighbouring lines where it is not.

use itertools::Itertools;
use millstream_kernel::{Builder, Memory, Reg, Scalar};

use super::butterfly::{self, Complex};
use super::factors;
use crate::nest::{BufferId, Nest};
use crate::schedule::div_ceil;
use crate::schedule::gpu::part::{Group, Part, Size, div_rem, power_below};
use crate::target::Gpu;

/// The points that a thread holds, and so the largest radix that is not a prime.
const POINTS: i64 = 16;
/// More threads would each have too few registers.
const MOST_THREADS: i64 = 512;
/// What a group should hold for several to share a multiprocessor, and the most that it may.
const USUAL_BYTES: i64 = 32 << 10;
const MOST_BYTES: i64 = 64 << 10;
/// The shortest run of memory that is read at nearly full speed.
const RUN_BYTES: i64 = 64;

pub struct Pass {
    pub element: Scalar,
    /// From and to.
    pub buffers: [BufferId; 2],
    pub is_inverse: bool,
    pub scale: Option<f64>,
    pub lines: i64,
    pub length: i64,
    /// The length of the transforms that earlier passes have finished along this axis.
    pub finished: i64,
    /// The elements in the axes after this one.
    pub inner: i64,
    /// Between the points of a line that it reads.
    pub stride: i64,
    /// The lines of a group.
    pub width: i64,
    pub threads: i64,
    /// Its kernel evaluates nothing.
    pub nothing: Nest,
}

/// Where a line's points are.
#[derive(Clone, Copy)]
enum Place {
    Global { memory: Memory, stride: i64 },
    Shared(Memory),
}

/// A butterfly's line in its group, that line among all, and its number in the line.
#[derive(Clone, Copy)]
struct Seat {
    slot: Reg,
    line: Reg,
    number: Reg,
}

fn point_bytes(element: Scalar) -> i64 {
    2 * element.bytes() as i64
}

/// The points that a group can hold, with room left for padding.
fn capacity(element: Scalar, gpu: &Gpu) -> i64 {
    let bytes = MOST_BYTES.min(gpu.shared_bytes as i64 * 7 / 8);
    (bytes / point_bytes(element)).min(POINTS * MOST_THREADS.min(gpu.max_threads as i64))
}

impl Pass {
    /// The longest line of a pass, if it is dense and if it is not.
    pub fn longest(element: Scalar, gpu: &Gpu) -> [i64; 2] {
        [1, RUN_BYTES / point_bytes(element)].map(|lines| capacity(element, gpu) / lines)
    }

    /// With as many lines in a group as suit the device.
    pub fn widened(self, gpu: &Gpu) -> Self {
        let is_dense = self.stride == 1 && self.finished == 1;
        let least = if is_dense { 1 } else { RUN_BYTES / point_bytes(self.element) };
        let usual = (USUAL_BYTES / point_bytes(self.element)).min(capacity(self.element, gpu));
        let wanted = (usual / self.length).min(self.lines / gpu.multiprocessors as i64);
        let mut widened = Self { width: power_below(wanted).max(least), ..self };
        widened.threads = widened.wanted_threads().min(MOST_THREADS).min(gpu.max_threads as i64);
        widened
    }

    fn radices(&self) -> Vec<i64> {
        factors(self.length, POINTS).expect("the whole length has only small factors")
    }

    fn wanted_threads(&self) -> i64 {
        let points_of_a_thread = |radix: i64| (POINTS / radix).max(1) * radix;
        let fewest = self.radices().into_iter().map(points_of_a_thread).min().unwrap_or(1);
        div_ceil(self.width * self.length, 32 * fewest) * 32
    }

    /// A gap after every few points, and an odd pitch, spread strided accesses over the banks.
    fn pitch(&self) -> i64 {
        (self.length + (self.length - 1) / POINTS) | 1
    }

    fn index_of(&self, b: &mut Builder, place: Place, seat: Seat, point: Reg) -> (Memory, Reg) {
        let (memory, start, offset) = match place {
            Place::Global { memory, stride } => {
                let (block, within) = div_rem(b, seat.line, stride);
                let start = b.mul_int(block, stride * self.length);
                (memory, b.add(start, within), b.mul_int(point, stride))
            }
            Place::Shared(memory) => {
                let gaps = div_rem(b, point, POINTS).0;
                (memory, b.mul_int(seat.slot, self.pitch()), b.add(point, gaps))
            }
        };
        let index = b.add(start, offset);
        (memory, b.mul_int(index, 2))
    }

    /// An inverse transform is a forward one with the parts exchanged before and after.
    fn parts(&self, place: Place) -> [u16; 2] {
        if self.is_inverse && matches!(place, Place::Global { .. }) { [1, 0] } else { [0, 1] }
    }

    /// The thread's butterflies in a stage, with whether each exists. One that does not repeats another.
    fn seats(&self, b: &mut Builder, group: &Group, each: i64, across: bool) -> Vec<(Seat, Reg)> {
        let (first, items) = (b.mul_int(group.number, self.width), self.width * each);
        let seat = |round| {
            let item = b.add_int(group.thread, round * self.threads);
            let (is_item, item) = (b.lt_int(item, items), b.min_int(item, items - 1));
            let (slow, fast) = div_rem(b, item, if across { self.width } else { each });
            let (slot, number) = if across { (fast, slow) } else { (slow, fast) };
            let line = b.add(first, slot);
            let (is_line, line) = (b.lt_int(line, self.lines), b.min_int(line, self.lines - 1));
            (Seat { slot, line, number }, b.and(is_item, is_line))
        };
        (0..div_ceil(items, self.threads)).map(seat).collect()
    }

    /// Joins `radix` transforms of length `done` into each longer one.
    fn stage(&self, b: &mut Builder, group: &Group, [from, to]: [Place; 2], radix: i64, done: i64) {
        let each = self.length / radix;
        let across =
            [from, to].iter().any(|place| matches!(place, Place::Global { stride: 2.., .. }));
        let seats = self.seats(b, group, each, across);
        let load = |b: &mut Builder, seat: Seat, j: i64| -> Complex {
            let point = b.add_int(seat.number, j * each);
            let (memory, index) = self.index_of(b, from, seat, point);
            let pair = b.load(memory, index, 2, None);
            self.parts(from).map(|part| b.extract(pair, part))
        };
        let loaded =
            seats.iter().map(|&(seat, _)| (0..radix).map(|j| load(b, seat, j)).collect_vec());
        let loaded = loaded.collect_vec();
        if let [Place::Shared(_), Place::Shared(_)] = [from, to] {
            b.barrier();
        }
        for ((seat, exists), mut points) in seats.into_iter().zip(loaded) {
            b.if_then(exists, |b| {
                let (block, frequency) = div_rem(b, seat.number, done);
                if done > 1 {
                    butterfly::twiddle(b, &mut points, None, frequency, done * radix);
                } else if self.finished > 1 {
                    let along = div_rem(b, seat.line, self.inner).0;
                    let frequency = div_rem(b, along, self.finished).1;
                    let (first, step) = (b.mul(frequency, seat.number), b.mul_int(frequency, each));
                    butterfly::twiddle(
                        b,
                        &mut points,
                        Some(first),
                        step,
                        self.finished * self.length,
                    );
                }
                let first = b.mul_int(block, done * radix);
                let first = b.add(first, frequency);
                for (j, value) in (0..).zip(butterfly::transform(b, &points)) {
                    let mut pair = b.concat(&self.parts(to).map(|part| value[usize::from(part)]));
                    if let (Some(scale), Place::Global { .. }) = (self.scale, to) {
                        let scale = b.float_like(pair, scale);
                        pair = b.mul(pair, scale);
                    }
                    let point = b.add_int(first, j * done);
                    let (memory, index) = self.index_of(b, to, seat, point);
                    b.store(memory, index, pair, None);
                }
            });
        }
        if let Place::Shared(_) = to {
            b.barrier();
        }
    }
}

impl Part for Pass {
    fn nest(&self) -> &Nest {
        &self.nothing
    }

    fn size(&self) -> Size {
        Size::new(div_ceil(self.lines, self.width), self.threads)
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let strides = [self.stride, self.finished * self.inner];
        let [mut from, result] = [0, 1].map(|side| Place::Global {
            memory: group.evaluator.signature.memory(
                b,
                self.buffers[side],
                self.element,
                side == 1,
            ),
            stride: strides[side],
        });
        let shared = Place::Shared(b.local(self.element, (2 * self.width * self.pitch()) as usize));
        let mut done = 1;
        for radix in self.radices() {
            let to = if done * radix == self.length { result } else { shared };
            self.stage(b, group, [from, to], radix, done);
            (from, done) = (to, done * radix);
        }
    }
}
