//! Turns kernels into machine code, in batches and on several threads.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering};

use millstream_kernel::Kernel;
use millstream_runtime::backend::Listing;
use millstream_runtime::{Error, Result, Settings};

use crate::llvm::{self, Llvm, Output};
use crate::{Isa, emit, link};

/// Each module has a fixed cost, so a batch is filled to at least about this many values.
const MIN_BATCH: usize = 200;
/// More batches than threads even out wrong guesses at their cost.
const BATCHES_PER_THREAD: usize = 6;
/// LLVM recurses over long chains of instructions.
const STACK_BYTES: usize = 64 << 20;

/// An image for each kernel, in order.
pub(crate) fn images(
    llvm: &Llvm,
    isa: Isa,
    kernels: &[&Kernel],
    threads: usize,
) -> Result<Vec<Vec<u8>>> {
    let batches = batches(kernels, threads);
    let next = AtomicUsize::new(0);
    let compile_batches = || {
        let mut images = Vec::new();
        while let Some(batch) = batches.get(next.fetch_add(1, Ordering::Relaxed)) {
            let module = emit::module(isa, batch.iter().map(|&index| kernels[index]))?;
            let object = llvm.compile(isa, module, Output::Object)?;
            images.extend(batch.iter().copied().zip(link::split(&object, batch.len())?));
        }
        Ok(images)
    };
    let small = kernels.iter().map(|kernel| cost(kernel)).sum::<usize>() <= 2 * MIN_BATCH;
    let mut images = match small {
        true => compile_batches()?,
        false => on_threads(threads.min(batches.len()), compile_batches)?,
    };
    images.sort_unstable_by_key(|&(index, _)| index);
    Ok(images.into_iter().map(|(_, image)| image).collect())
}

fn on_threads<T: Send>(count: usize, work: impl Fn() -> Result<Vec<T>> + Sync) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let start = |_| {
            let builder = std::thread::Builder::new().name("mill-compile".into());
            builder.stack_size(STACK_BYTES).spawn_scoped(scope, || Error::catch(&work))
        };
        let threads: std::io::Result<Vec<_>> = (0..count).map(start).collect();
        let threads = threads.map_err(|why| Error::Device(format!("cannot start a thread: {why}")));
        let mut all = Vec::new();
        for thread in threads? {
            all.extend(thread.join().expect("it catches its panics")?);
        }
        Ok(all)
    })
}

fn cost(kernel: &Kernel) -> usize {
    kernel.types.len() + 20
}

/// Positions in `kernels`. The largest come first, so that no thread is left with one at the end.
fn batches(kernels: &[&Kernel], threads: usize) -> Vec<Vec<usize>> {
    let total: usize = kernels.iter().map(|kernel| cost(kernel)).sum();
    let wanted = (total / (threads * BATCHES_PER_THREAD)).clamp(MIN_BATCH, 50 * MIN_BATCH);
    let mut order: Vec<usize> = (0..kernels.len()).collect();
    order.sort_by_key(|&index| Reverse(cost(kernels[index])));

    let mut batches = Vec::new();
    let mut filled = wanted;
    for index in order {
        if filled >= wanted {
            batches.push(Vec::new());
            filled = 0;
        }
        filled += cost(kernels[index]);
        batches.last_mut().expect("one was pushed").push(index);
    }
    batches
}

/// A kernel's LLVM IR, which goes to the code generator as it is, and its assembly.
pub fn listings(settings: &Settings, isa: Isa, kernel: &Kernel) -> Result<Vec<Listing>> {
    let module = emit::module(isa, [kernel])?;
    let llvm = Llvm::get(llvm::path(settings).as_deref())?;
    let assembly = on_threads(1, || llvm.compile(isa, module.clone(), Output::Assembly))?;
    Ok(vec![
        Listing { extension: "ll", text: module },
        Listing { extension: "s", text: String::from_utf8_lossy(&assembly).into_owned() },
    ])
}
