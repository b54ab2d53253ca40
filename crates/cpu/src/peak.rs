//! Measures how many multiply-adds the processor can do, for profiles to compare with.

use std::time::Instant;

use millstream_kernel::{Builder, Kernel, Scalar};
use parking_lot::Mutex;

use crate::Isa;
use crate::code::Code;
use crate::threads::ThreadPool;

const ITERATIONS: i64 = 20_000;
const TASKS_PER_THREAD: usize = 200;

/// The lanes of a vector, and enough independent sums to hide a multiply-add's latency.
fn shape(isa: Isa) -> (usize, usize) {
    let machine = isa.typical();
    (machine.vector_bytes / 4, machine.vector_registers * 3 / 4)
}

pub(crate) fn kernel(isa: Isa) -> Kernel {
    let (lanes, sums) = shape(isa);
    let mut b = Builder::new(1);
    let data = b.buffer(Scalar::F32, true);
    let places: Vec<_> = (0..sums).map(|sum| b.int(Scalar::I64, (sum * lanes) as i64)).collect();
    let initial: Vec<_> = places.iter().map(|&at| b.load(data, at, lanes as u16, None)).collect();
    let totals = b.repeat(Scalar::I64, ITERATIONS, &initial, |b, _, sums| {
        sums.iter().map(|&sum| b.fma(initial[0], initial[0], sum)).collect()
    });
    for (at, total) in places.into_iter().zip(totals) {
        b.store(data, at, total, None);
    }
    b.finish()
}

/// Operations a second, given the code of `kernel`. The median task speaks for all, so threads
/// that share a core are counted rightly and other processes hardly matter.
pub(crate) fn measure(isa: Isa, code: &Code, threads: &ThreadPool) -> f64 {
    let (lanes, sums) = shape(isa);
    let times = Mutex::new(Vec::new());
    threads.for_each((threads.threads() * TASKS_PER_THREAD) as u64, &|_, _| {
        let mut data = vec![0f32; lanes * sums];
        let start = Instant::now();
        // SAFETY: the kernel takes this one buffer, and has no use for a scratch area.
        unsafe { (code.entry)(&(data.as_mut_ptr() as u64), std::ptr::null_mut(), 0) };
        let time = start.elapsed();
        times.lock().push(time);
    });
    let mut times = times.into_inner();
    times.sort_unstable();
    let median = times[times.len() / 2].as_secs_f64();
    (2 * lanes * sums * threads.threads()) as f64 * ITERATIONS as f64 / median
}
