//! Sorts, Fourier transforms and factorisations on host memory.
//!
//! Tensors are row-major bytes, aligned for their elements. Nothing public is generic and nothing
//! else of millstream is used, so this crate is compiled once, however often the others change.

#[cfg(feature = "libraries")]
pub mod fourier;
#[cfg(feature = "libraries")]
pub mod matrices;
pub mod order;

use std::sync::{Mutex, PoisonError};

/// About as many simple operations as make it worth waking another thread.
const TASK_COST: usize = 20_000;
const TASKS_PER_THREAD: usize = 4;

pub trait Threads: Sync {
    fn count(&self) -> usize;

    /// Calls `task` this many times, on any of the threads.
    fn run(&self, times: usize, task: &(dyn Fn() + Sync));
}

/// A routine's working memory could not be allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfMemory {
    pub bytes: usize,
}

pub type Result<T = ()> = std::result::Result<T, OutOfMemory>;

fn allocate<T: Clone>(count: usize, value: T) -> Result<Vec<T>> {
    let mut memory = Vec::new();
    let bytes = count.saturating_mul(size_of::<T>());
    memory.try_reserve_exact(count).map_err(|_| OutOfMemory { bytes })?;
    memory.resize(count, value);
    Ok(memory)
}

/// How many items of this cost to put in each task.
fn items_per_task(threads: &dyn Threads, items: usize, cost: usize) -> usize {
    items.div_ceil(threads.count() * TASKS_PER_THREAD).max(TASK_COST.div_ceil(cost.max(1)))
}

/// Shares `tasks` between the threads.
fn share<T>(
    threads: &dyn Threads,
    mut tasks: impl ExactSizeIterator<Item = T> + Send,
    work: impl Fn(T) -> Result + Sync,
) -> Result {
    let count = tasks.len();
    if count <= 1 {
        return tasks.try_for_each(work);
    }
    let state = Mutex::new((tasks, Ok(())));
    let lock = || state.lock().unwrap_or_else(PoisonError::into_inner);
    threads.run(count, &|| {
        let task = lock().0.next();
        if let Some(Err(error)) = task.map(&work) {
            lock().1 = Err(error);
        }
    });
    lock().1
}
