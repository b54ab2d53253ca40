//! Keeps work that nobody asked for out of the way of a fork and of the process's exit.
//!
//! A child must not inherit a compiler's locks while they are held, and neither a compiler nor a driver
//! may be called while its exit handlers run. So both events wait until no thread is [`Working`].

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, TryLockError};
use std::thread;
use std::time::{Duration, Instant};

/// The longest that an exit waits. Only the passes over a huge graph take longer, and they call nothing.
const EXIT_PATIENCE: Duration = Duration::from_secs(3);

/// The standard library's, for the reason that `fork::GATE` is.
static WORK: RwLock<()> = RwLock::new(());
static IS_EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_WORKING: Cell<bool> = const { Cell::new(false) };
}

/// Its holder must not wait for a stream, or for anything else that the user's code can hold up.
pub(crate) struct Working {
    _share: RwLockReadGuard<'static, ()>,
}

impl Working {
    /// `None` once the process is exiting.
    pub fn try_begin() -> Option<Self> {
        let share = WORK.read().unwrap_or_else(PoisonError::into_inner);
        IS_WORKING.set(true);
        Some(Self { _share: share }).filter(|_| !IS_EXITING.load(SeqCst))
    }

    /// Never returns once the process is exiting, so that nothing of the thread's is dropped then.
    pub fn begin() -> Self {
        Self::try_begin().unwrap_or_else(|| {
            loop {
                thread::park();
            }
        })
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        IS_WORKING.set(false);
    }
}

/// No work runs while the result lives. A driver that forks in the course of such work waits for none.
#[cfg(unix)]
pub(crate) fn hold_back() -> Option<std::sync::RwLockWriteGuard<'static, ()>> {
    (!IS_WORKING.get()).then(|| WORK.write().unwrap_or_else(PoisonError::into_inner))
}

/// Handlers run in reverse, so this comes before only those of the libraries that are loaded by now.
pub(crate) fn stop_at_exit() {
    extern "C" fn stop() {
        IS_EXITING.store(true, SeqCst);
        let start = Instant::now();
        while matches!(WORK.try_write(), Err(TryLockError::WouldBlock))
            && start.elapsed() < EXIT_PATIENCE
        {
            thread::sleep(Duration::from_millis(1));
        }
    }
    // SAFETY: the handler is this library's, and handlers run before a library is unloaded.
    unsafe { libc::atexit(stop) };
}
