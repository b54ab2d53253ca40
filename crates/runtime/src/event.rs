//! The outcome of work that may not have finished.

use std::sync::{Arc, OnceLock};

use parking_lot::{Condvar, Mutex};

use crate::backend::Fence;
use crate::fork::Process;
use crate::{Error, Result};

type Callback = Box<dyn FnOnce(Result<()>) + Send>;

/// Completes once, with success or an error. The default has already succeeded.
#[derive(Clone, Default)]
pub struct Event(Option<Arc<Shared>>);

#[derive(Default)]
struct Shared {
    /// The stream whose work this is, if any.
    stream: Option<u64>,
    process: Process,
    outcome: OnceLock<Result<()>>,
    pending: Mutex<Pending>,
    changed: Condvar,
}

#[derive(Default)]
struct Pending {
    fence: Option<Arc<dyn Fence>>,
    callbacks: Vec<Callback>,
}

/// The right to complete an event. Dropping it unused makes the event fail.
pub struct Promise(Arc<Shared>);

impl Event {
    /// An event that the caller completes.
    pub fn pending() -> (Self, Promise) {
        Self::pending_on(None)
    }

    pub(crate) fn pending_on(stream: Option<u64>) -> (Self, Promise) {
        let shared = Arc::new(Shared { stream, ..Shared::default() });
        (Self(Some(shared.clone())), Promise(shared))
    }

    /// The outcome, if there is one yet.
    pub fn poll(&self) -> Option<Result<()>> {
        self.0.as_ref().map_or(Some(Ok(())), |shared| shared.outcome().cloned())
    }

    pub fn is_ready(&self) -> bool {
        self.0.as_ref().is_none_or(|shared| shared.outcome().is_some())
    }

    /// Blocks until the event completes.
    pub fn wait(&self) -> Result<()> {
        let Some(shared) = &self.0 else { return Ok(()) };
        if let Some(outcome) = shared.outcome() {
            return outcome.clone();
        }
        let mut pending = shared.pending.lock();
        loop {
            if let Some(outcome) = shared.outcome.get() {
                return outcome.clone();
            }
            // Asking the device saves waiting for a second thread to wake.
            if let Some(fence) = pending.fence.clone() {
                drop(pending);
                let outcome = fence.wait();
                return shared.outcome.get_or_init(|| outcome).clone();
            }
            shared.changed.wait(&mut pending);
        }
    }

    /// Calls `callback` now if the event has completed, and otherwise on the thread that completes
    /// it, where it must not block.
    pub fn on_ready(&self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        let Some(shared) = &self.0 else { return callback(Ok(())) };
        // After a fork the lock may belong to a thread that is gone.
        if let Some(outcome) = shared.outcome() {
            return callback(outcome.clone());
        }
        let mut pending = shared.pending.lock();
        match shared.outcome() {
            Some(outcome) => {
                drop(pending);
                callback(outcome.clone());
            }
            None => pending.callbacks.push(Box::new(callback)),
        }
    }

    pub(crate) fn is_on(&self, stream: u64) -> bool {
        self.0.as_ref().is_some_and(|shared| shared.stream == Some(stream))
    }

    /// Whether it has not succeeded yet, and so matters to work that depends on it.
    pub(crate) fn may_fail(&self) -> bool {
        self.0.as_ref().is_some_and(|shared| !matches!(shared.outcome.get(), Some(Ok(()))))
    }
}

impl Shared {
    /// Work that was unfinished at a fork never finishes in the child.
    fn outcome(&self) -> Option<&Result<()>> {
        match self.process.check() {
            Ok(()) => self.outcome.get(),
            forked => Some(self.outcome.get_or_init(|| forked)),
        }
    }
}

impl Promise {
    pub fn complete(self, outcome: Result<()>) {
        self.decide(outcome);
    }

    /// Makes the outcome visible. Waiters and callbacks hear of it when the promise is dropped.
    pub(crate) fn decide(&self, outcome: Result<()>) {
        self.0.outcome.get_or_init(|| outcome);
    }

    /// Says that only the device is left to wait for.
    pub(crate) fn submitted(&self, fence: Arc<dyn Fence>) {
        self.0.pending.lock().fence = Some(fence);
        self.0.changed.notify_all();
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        let abandoned = || Err(Error::Internal("work was dropped before it ran".into()));
        let outcome = self.0.outcome.get_or_init(abandoned);
        let pending = std::mem::take(&mut *self.0.pending.lock());
        self.0.changed.notify_all();
        for callback in pending.callbacks {
            callback(outcome.clone());
        }
    }
}
