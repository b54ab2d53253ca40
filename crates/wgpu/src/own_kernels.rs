//! The kernels that the driver needs beside a plan's.

use std::sync::LazyLock;

use millstream_kernel::{Builder, Kernel, Memory, Reg, Scalar};

pub const THREADS: usize = 64;

/// wgpu cannot copy within one allocation, so a kernel does all copies. It takes their vectors.
pub static COPY: LazyLock<Kernel> = LazyLock::new(|| {
    for_each_item(Scalar::U32, |b, [from, to], vector| {
        let word = b.mul_int(vector, 4);
        let word = b.convert(word, Scalar::I32);
        let value = b.load(from, word, 4, None);
        b.store(to, word, value, None);
    })
});

/// Empties a table of dispatches if a flag is false. It takes their number.
pub static GATE: LazyLock<Kernel> = LazyLock::new(|| {
    for_each_item(Scalar::U8, |b, [flag, table], dispatch| {
        let (first, none) = (b.zero(Scalar::I32), b.zero(Scalar::U32));
        let (flag, word) = (b.load(flag, first, 1, None), b.mul_int(dispatch, 3));
        let (is_false, word) = (b.eq_int(flag, 0), b.convert(word, Scalar::I32));
        b.store(table, word, none, Some(is_false));
    })
});

/// A kernel that reads `input`s and writes words, with a thread for each item of its argument.
fn for_each_item(input: Scalar, body: impl FnOnce(&mut Builder, [Memory; 2], Reg)) -> Kernel {
    let mut b = Builder::new(THREADS as u32);
    let buffers = [b.buffer(input, false), b.buffer(Scalar::U32, true)];
    let (group, thread) = (b.group(Scalar::U32, 1 << 24), b.thread(Scalar::U32));
    let first = b.mul_int(group, THREADS as i64);
    let (item, items) = (b.add(first, thread), b.argument(Scalar::U32));
    let exists = b.lt(item, items);
    b.if_then(exists, |b| body(b, buffers, item));
    b.finish()
}
