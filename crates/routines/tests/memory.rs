//! Each routine allocates no more than it says. This is one test, as the count is the process's.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::{cast_slice, cast_slice_mut};
use millstream_routines::matrices::{self, Op, Problem};
use millstream_routines::{Threads, fourier, order};

/// Lists of tasks and the like are not counted.
const SLACK: usize = 64 << 10;

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
/// A block of this size is `try_memory`'s, which is never used.
static TRIED: AtomicUsize = AtomicUsize::new(usize::MAX);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let now = IN_USE.fetch_add(layout.size(), Relaxed) + layout.size();
        if layout.size() < TRIED.load(Relaxed) {
            PEAK.fetch_max(now, Relaxed);
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        IN_USE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

struct Alone;

impl Threads for Alone {
    fn count(&self) -> usize {
        1
    }

    fn run(&self, times: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..times).for_each(task);
    }
}

fn peak_of<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let before = IN_USE.load(Relaxed);
    PEAK.store(before, Relaxed);
    (work(), PEAK.load(Relaxed) - before)
}

#[derive(Default)]
struct Faults(Vec<String>);

impl Faults {
    fn check(&mut self, what: impl std::fmt::Debug, taken: usize, stated: usize) {
        if taken > stated + SLACK || stated > 8 * taken + 4 * SLACK {
            self.0.push(format!("{what:?} took {taken} bytes, and stated {stated}"));
        }
    }

    fn of_transform(&mut self, kind: fourier::Kind, lengths: &[usize]) {
        let tables = fourier::table_bytes(kind, lengths);
        TRIED.store(tables + (1 << 20), Relaxed);
        let (transform, taken) = peak_of(|| fourier::plan(kind, 1, lengths).unwrap());
        TRIED.store(usize::MAX, Relaxed);
        self.check((kind, lengths, "tables"), taken, tables);

        let (points, last) = (lengths.iter().product::<usize>(), lengths[lengths.len() - 1]);
        let mut parts =
            if kind.real { [points, points / last * (last / 2 + 1) * 2] } else { [2 * points; 2] };
        parts.rotate_left(usize::from(kind.inverse));
        let [from, to] = parts.map(|parts| parts * if kind.double_precision { 8 } else { 4 });
        let (input, mut output) = (vec![0u64; parts[0]], vec![0u64; parts[1]]);
        let (input, output) = (&cast_slice(&input)[..from], &mut cast_slice_mut(&mut output)[..to]);
        let ((), taken) = peak_of(|| transform.run(input, output, &Alone).unwrap());
        self.check((kind, lengths), taken, transform.working_bytes(from, &Alone));
    }

    /// The results have these many f32s.
    fn of_matrix(&mut self, op: Op, [rows, columns]: [usize; 2], results: &[usize]) {
        // Its eigenvectors need refining, which takes the most memory.
        let element =
            |at: usize| ((at * at) as f32).sin() * 0.8f32.powi((at / columns % 100) as i32);
        let input: Vec<_> = (0..rows * columns).map(element).collect();
        let mut results: Vec<_> = results.iter().map(|&count| vec![0f32; count]).collect();
        let mut outputs: Vec<_> = results.iter_mut().map(|it| cast_slice_mut(it)).collect();
        let problem =
            Problem { op, batch: 1, rows, columns, complex: false, double_precision: false };
        let mut run =
            || matrices::run(problem, &[cast_slice(&input)], &mut outputs, &Alone).unwrap();
        // faer keeps a thread's blocks for packing from its first product on.
        run();
        self.check(problem, peak_of(run).1, matrices::working_bytes(problem, &Alone));
    }
}

#[test]
fn routines_keep_to_the_memory_that_they_state() {
    let mut faults = Faults::default();
    let smooth = [&[1 << 17][..], &[100_000], &[59_049], &[300, 500], &[40_000, 2], &[30, 40, 50]];
    let rough = [65_537, 65_539, 49_157, 100_003, 2 * 32_771, 13 * 17 * 19 * 23, 257 * 263];
    for lengths in smooth.into_iter().chain(rough.chunks(1)) {
        for bits in 0..8 {
            let [inverse, real, double_precision] = [1, 2, 4].map(|bit| bits & bit != 0);
            faults.of_transform(fourier::Kind { inverse, real, double_precision }, lengths);
        }
    }

    let (n, long) = (300, 1000);
    let svd = |vectors, full| Op::Svd { vectors, full };
    faults.of_matrix(Op::Lu, [n, n], &[n * n, n, n]);
    faults.of_matrix(Op::Qr, [long, n], &[long * n, n]);
    faults.of_matrix(Op::Eigh { lower: true, vectors: true }, [n, n], &[n * n, n]);
    faults.of_matrix(svd(true, true), [n, n], &[n, n * n, n * n]);
    faults.of_matrix(svd(true, true), [long, n], &[n, long * long, n * n]);
    faults.of_matrix(svd(true, false), [n, long], &[n, n * n, n * long]);
    faults.of_matrix(svd(false, false), [long, n], &[n]);
    faults.of_matrix(Op::Eig { left: false, right: false }, [n, n], &[2 * n]);
    faults.of_matrix(Op::Eig { left: true, right: true }, [n, n], &[2 * n, 2 * n * n, 2 * n * n]);

    let rows = order::Rows { length: 100_000, wide: false };
    let keys: Vec<u32> = (0..100_000).rev().collect();
    let (mut sorted, mut values, keys) = (keys.clone(), keys.clone(), cast_slice(&keys));
    let mut outputs = [cast_slice_mut(&mut sorted), cast_slice_mut(&mut values)];
    let ((), taken) = peak_of(|| order::sort(rows, &[keys, keys], &mut outputs, &Alone).unwrap());
    faults.check("sort", taken, rows.working_bytes(1, rows.length, &Alone));
    let ((), taken) = peak_of(|| order::top_k(rows, 50_000, keys, &mut outputs, &Alone).unwrap());
    faults.check("top_k", taken, rows.working_bytes(1, 50_000, &Alone));
    assert!(faults.0.is_empty(), "{}", faults.0.join("\n"));
}
