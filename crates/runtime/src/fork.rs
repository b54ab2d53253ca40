//! Survives a fork, which leaves the child without the runtime's threads: it tells when there has
//! been one, and has a lock that no lost thread can be holding.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use parking_lot::{Mutex, MutexGuard};

use crate::{Error, Result};

static FORKS: AtomicU64 = AtomicU64::new(0);
/// Each holder of a [`Lock`] reads it, and a thread that forks writes it. It is the standard
/// library's, since parking_lot's could be handed to a waiter that the child does not have.
static GATE: RwLock<()> = RwLock::new(());

#[cfg(unix)]
fn watch() {
    use std::cell::Cell;
    use std::sync::{Once, RwLockWriteGuard};

    thread_local! {
        static CLOSED: Cell<[Option<RwLockWriteGuard<'static, ()>>; 2]> =
            const { Cell::new([None, None]) };
    }
    extern "C" fn before() {
        // Work in the background takes locks, so it has to pause first.
        let paused = crate::background::hold_back();
        CLOSED.set([paused, Some(GATE.write().unwrap_or_else(PoisonError::into_inner))]);
    }
    extern "C" fn in_parent() {
        CLOSED.take();
    }
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
        CLOSED.take();
    }
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // SAFETY: the child's handler only changes an atomic and opens a lock that it holds.
        _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) }
    });
}

#[cfg(not(unix))]
fn watch() {}

/// The process in which something was made. The default is the current one.
#[derive(Clone, Copy)]
pub(crate) struct Process(u64);

impl Default for Process {
    fn default() -> Self {
        watch();
        Self(FORKS.load(Ordering::Relaxed))
    }
}

impl Process {
    pub fn check(self) -> Result<()> {
        const WHY: &str = "this work or its stream belongs to the process that forked this one: \
            wait for results before forking, or start processes with \"spawn\"";
        if self.0 == FORKS.load(Ordering::Relaxed) {
            Ok(())
        } else {
            Err(Error::Invalid(WHY.into()))
        }
    }
}

/// A mutex for what a child goes on using. A fork waits until no thread holds one, so a thread
/// must never hold two.
#[derive(Default)]
pub(crate) struct Lock<T>(Mutex<T>);

pub(crate) struct Guard<'a, T> {
    value: MutexGuard<'a, T>,
    _gate: RwLockReadGuard<'static, ()>,
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> Guard<'_, T> {
        let gate = GATE.read().unwrap_or_else(PoisonError::into_inner);
        Guard { value: self.0.lock(), _gate: gate }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::sync::Barrier;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_child_finds_a_lock_free_that_another_thread_held() {
        let (parent, lock, is_held) = (Process::default(), Lock::new(0), Barrier::new(2));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut value = lock.lock();
                is_held.wait();
                std::thread::sleep(Duration::from_millis(50));
                *value = 7;
            });
            is_held.wait();
            let mut status = 0;
            // SAFETY: the child only tries a lock, which cannot block, and then exits.
            unsafe {
                match libc::fork() {
                    0 => libc::_exit(lock.0.try_lock().map_or(1, |value| *value)),
                    child => libc::waitpid(child, &mut status, 0),
                };
            }
            assert_eq!((libc::WEXITSTATUS(status), parent.check()), (7, Ok(())));
        });
    }
}
