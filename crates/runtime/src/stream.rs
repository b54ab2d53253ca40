//! Ordered, asynchronous work on one device.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::backend::{Fence, Queue};
use crate::fork::Process;
use crate::pool::{Block, LARGE_BYTES, Pool};
use crate::worker::Worker;
use crate::{DeviceKind, Error, Event, Promise, Result};

/// How far a caller may run ahead of the device, in small jobs.
const MAX_UNFINISHED: usize = 32;
/// A waiting job holds its results' memory, so it counts once more for each this many bytes, up to
/// a weight that still lets three be under way.
const BYTES_PER_WEIGHT: usize = 4 << 20;
/// Waiting jobs' results take turns in memory, and on a CPU all of them should fit the cache.
const CPU_BYTES_PER_WEIGHT: usize = 128 << 10;
const MAX_WEIGHT: usize = MAX_UNFINISHED / 2 - 1;

/// Runs work in the order given. Work that fails passes its error on to all that uses its results.
#[derive(Clone)]
pub struct Stream(Arc<Shared>);

pub(crate) struct WeakStream(Weak<Shared>);

struct Shared {
    id: u64,
    process: Process,
    pool: Arc<Pool>,
    /// Whether an error also skips unrelated work, until `synchronize` reports it.
    sticky: bool,
    state: Mutex<State>,
    has_room: Condvar,
    queue: Mutex<Box<dyn Queue>>,
    error: Mutex<Option<Error>>,
    arena: Mutex<Option<Arc<Block>>>,
    /// The pool's clock when a program last needed most of the arena.
    arena_used: AtomicU64,
    /// Hands jobs to the queue when the caller cannot.
    submitter: Worker,
    /// Waits for fences, then lets go of what their jobs held.
    retirer: Worker,
}

#[derive(Default)]
struct State {
    /// Jobs that the submitter has been sent, and has not handed to the queue yet.
    deferred: usize,
    /// The sum of the unfinished jobs' weights.
    unfinished: usize,
    last: Event,
}

/// What a stream needs to know about a job.
#[derive(Default)]
pub(crate) struct Job {
    /// Whether the caller's thread should hand it to the queue, if nothing is in its way.
    pub quick: bool,
    /// It runs once these have succeeded.
    pub after: Vec<Event>,
    /// The job before it in memory that they share, whose outcome does not matter.
    pub turn: Event,
    /// What was allocated for it.
    pub bytes: usize,
}

/// A job's claim on its stream, until it finishes.
struct Ticket {
    promise: Promise,
    weight: usize,
    deferred: bool,
}

/// Gives a queue its commands. What it captures lives until the device has run them.
pub(crate) trait Work: FnMut(&mut dyn Queue) -> Result<()> + Send + 'static {}
impl<F: FnMut(&mut dyn Queue) -> Result<()> + Send + 'static> Work for F {}

impl Stream {
    pub(crate) fn new(pool: Arc<Pool>, sticky: bool) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Ok(Self(Arc::new(Shared {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            process: Process::default(),
            queue: Mutex::new(pool.backend().new_queue()?),
            pool,
            sticky,
            state: Mutex::default(),
            has_room: Condvar::new(),
            error: Mutex::default(),
            arena: Mutex::default(),
            arena_used: AtomicU64::new(0),
            submitter: Worker::new("mill-stream"),
            retirer: Worker::new("mill-fences"),
        })))
    }

    /// An event that completes when all work so far has.
    pub fn record(&self) -> Event {
        self.submit(Job { quick: true, ..Job::default() }, |_| Ok(()))
    }

    /// Holds later work back until `event` completes.
    pub fn wait_for(&self, event: &Event) {
        self.submit(Job { quick: true, after: vec![event.clone()], ..Job::default() }, |_| Ok(()));
    }

    /// Calls `callback` on the stream's thread, after all work so far and before any later work.
    pub fn then(&self, callback: impl FnOnce() -> Result<()> + Send + 'static) -> Event {
        let mut callback = Some(callback);
        self.submit(Job::default(), move |queue| {
            queue.fence()?.map_or(Ok(()), |fence| fence.wait())?;
            callback.take().map_or(Ok(()), crate::host::as_callback)
        })
    }

    /// Blocks until all work so far has finished. If an error has stuck to the stream, this
    /// reports it, and later work runs again.
    pub fn synchronize(&self) -> Result<()> {
        let outcome = self.record().wait();
        self.0.error.lock().take().map_or(outcome, Err)
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.0.process.check().is_err()
    }

    pub(crate) fn pool(&self) -> &Arc<Pool> {
        &self.0.pool
    }

    pub(crate) fn downgrade(&self) -> WeakStream {
        WeakStream(Arc::downgrade(&self.0))
    }

    /// Working memory, which all of a stream's programs share because they run one at a time.
    pub(crate) fn arena(
        &self,
        bytes: usize,
        allocate: impl FnOnce() -> Result<Arc<Block>>,
    ) -> Result<Arc<Block>> {
        let mut arena = self.0.arena.lock();
        arena.take_if(|block| block.capacity() < bytes);
        if arena.as_ref().is_none_or(|block| block.capacity() / 2 < bytes) {
            self.0.arena_used.store(self.0.pool.clock.load(Ordering::Relaxed), Ordering::Relaxed);
        }
        if let Some(block) = &*arena {
            return Ok(block.clone());
        }
        drop(arena);
        let block = allocate()?;
        *self.0.arena.lock() = Some(block.clone());
        Ok(block)
    }

    /// The arena, if it has this many bytes already.
    pub(crate) fn arena_of(&self, bytes: usize) -> Option<Arc<Block>> {
        self.0.arena.lock().clone().filter(|block| block.capacity() >= bytes)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.0.state.lock().unfinished == 0
    }

    /// Gives up a large arena that was not needed since `tick`, and says whether one is left to give
    /// up later. A stream that a caller made keeps its own, so that running on it allocates nothing.
    pub(crate) fn keeps_arena_used_since(&self, tick: u64) -> bool {
        // Work that is under way would keep it alive beside a new one.
        let is_unused = self.is_idle() && self.0.arena_used.load(Ordering::Relaxed) < tick;
        let mut arena = self.0.arena.lock();
        let may_go =
            !self.0.sticky && arena.as_ref().is_some_and(|it| it.capacity() >= LARGE_BYTES);
        may_go && arena.take_if(|_| is_unused).is_none()
    }

    /// Waits until the work so far has let go of its memory, and gives up the arena.
    pub(crate) fn release_memory(&self) {
        self.0.arena.lock().take();
        let mut state = self.0.state.lock();
        let last = state.last.clone();
        // Another thread may keep the stream busy for ever.
        while state.unfinished > 0 && !(last.is_ready() && state.last.may_fail()) {
            self.0.has_room.wait(&mut state);
        }
    }

    /// Does `work` now, unless the stream has unfinished work or an error. The queue must have
    /// finished it when it returns.
    pub(crate) fn run_if_idle(
        &self,
        work: impl FnOnce(&mut dyn Queue) -> Result<()>,
    ) -> Option<Result<()>> {
        let shared = &self.0;
        shared.process.check().ok()?;
        let state = shared.state.lock();
        if state.unfinished > 0 || shared.error.lock().is_some() {
            return None;
        }
        let mut queue = shared.queue.lock();
        drop(state);
        Some(Error::catch(|| work(&mut **queue)))
    }

    pub(crate) fn submit(&self, job: Job, mut work: impl Work) -> Event {
        let Job { quick, after, turn, bytes } = job;
        let shared = &self.0;
        let (event, promise) = Event::pending_on(Some(shared.id));
        if let forked @ Err(_) = shared.process.check() {
            promise.complete(forked);
            return event;
        }
        let is_settled = |event: &Event| event.is_ready() || event.is_on(shared.id);
        let unblocked = after.iter().all(is_settled) && is_settled(&turn);

        let mut state = shared.state.lock();
        while state.unfinished >= MAX_UNFINISHED {
            shared.has_room.wait(&mut state);
        }
        let weight = weight(bytes, shared.pool.backend().info().kind);
        state.unfinished += weight;
        state.last = event.clone();
        if quick && unblocked && state.deferred == 0 {
            // Taking the queue before letting go of the state keeps this job's place in the order.
            let queue = shared.queue.lock();
            drop(state);
            let submitted = shared.hand_over(queue, &after, &mut work);
            shared.follow(submitted, work, Ticket { promise, weight, deferred: false });
        } else {
            state.deferred += 1;
            let stream = shared.clone();
            shared.submitter.send(move || {
                // Even a job that will fail waits, since the next turn follows it.
                if !turn.is_on(stream.id) {
                    let _ = turn.wait();
                }
                let submitted = stream.hand_over(stream.queue.lock(), &after, &mut work);
                stream.follow(submitted, work, Ticket { promise, weight, deferred: true });
            });
        }
        event
    }
}

fn weight(bytes: usize, device: DeviceKind) -> usize {
    let each = if device == DeviceKind::Cpu { CPU_BYTES_PER_WEIGHT } else { BYTES_PER_WEIGHT };
    (1 + bytes / each).min(MAX_WEIGHT)
}

type Submitted = Result<Option<Arc<dyn Fence>>>;

impl Shared {
    fn hand_over(
        &self,
        mut queue: MutexGuard<'_, Box<dyn Queue>>,
        after: &[Event],
        work: &mut impl Work,
    ) -> Submitted {
        let outcome = Error::catch(|| {
            self.error.lock().clone().map_or(Ok(()), Err)?;
            for event in after {
                // The queue itself orders this stream's work.
                if event.is_on(self.id) { event.poll().unwrap_or(Ok(())) } else { event.wait() }?;
            }
            work(&mut **queue)
        });
        let fence = Error::catch(|| queue.fence());
        if let (Err(_), Ok(Some(fence))) = (&outcome, &fence) {
            // Part of the work may be running, so its memory is not free yet. The first error is
            // the one to report.
            let _ = fence.wait();
        }
        outcome.and(fence).inspect_err(|error| self.stick(error))
    }

    fn stick(&self, error: &Error) {
        if self.sticky {
            self.error.lock().get_or_insert_with(|| error.clone());
        }
    }

    /// Sees a job through from its submission to its end.
    fn follow(self: &Arc<Self>, submitted: Submitted, work: impl Work, mut ticket: Ticket) {
        let Ok(Some(fence)) = submitted else {
            drop(work);
            return self.finish(ticket, submitted.map(drop));
        };
        if std::mem::take(&mut ticket.deferred) {
            self.state.lock().deferred -= 1;
        }
        ticket.promise.submitted(fence.clone());
        let stream = self.clone();
        self.retirer.send(move || {
            let outcome = Error::catch(|| fence.wait()).inspect_err(|error| stream.stick(error));
            drop(work);
            stream.finish(ticket, outcome);
        });
    }

    fn finish(&self, ticket: Ticket, outcome: Result<()>) {
        let mut state = self.state.lock();
        // Under the lock, so that whoever sees the outcome also finds the stream idle.
        ticket.promise.decide(outcome);
        state.unfinished -= ticket.weight;
        state.deferred -= usize::from(ticket.deferred);
        drop(state);
        self.has_room.notify_all();
    }
}

impl WeakStream {
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub fn upgrade(&self) -> Option<Stream> {
        self.0.upgrade().map(Stream)
    }
}
