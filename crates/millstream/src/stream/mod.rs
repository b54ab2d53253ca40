//! Streams: the order of calls, events, timers and host callbacks.

mod batch;
mod cache;
mod commands;
mod copies;
mod described;
mod function;
mod matrices;
mod padding;
mod programs;
mod sequence;
mod stage;
mod trace;
mod views;

use std::cell::Cell;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use millstream_runtime::Stream as Queue;
use parking_lot::Mutex;

pub use self::commands::{Algorithm, CommandBuffer};
pub use self::copies::Transfer;
pub(crate) use self::described::Purpose;
pub use self::function::Function;
pub(crate) use self::matrices::Block;
pub(crate) use self::programs::Call;
use self::programs::Programs;
pub(crate) use self::sequence::Use;
pub(crate) use self::stage::{Stage, trace_alone};
pub(crate) use self::trace::{Trace, Value};
pub(crate) use self::views::gather_runs;
use crate::{Device, Error, Event, Result, require};

/// Runs calls in order, without making the caller wait. Each call returns the stream, for chaining.
///
/// A call with a wrong argument returns an error and changes nothing. An error that comes later
/// sticks to the stream and skips its work until [`synchronize`](Self::synchronize) reports it;
/// reading an array that skipped work would have written reports it too.
#[derive(Clone)]
pub struct Stream {
    shared: Arc<Shared>,
    algorithm: Algorithm,
    /// Where calls go instead, while a command buffer is recorded.
    recording: Option<Arc<Mutex<Vec<commands::Recorded>>>>,
    _open: Arc<Open>,
}

/// Starts the last calls when the last handle goes, while their arrays can still find the stream.
struct Open(Arc<Shared>);

pub(crate) struct Shared {
    device: Device,
    queue: Queue,
    programs: Arc<Programs>,
    batch: Mutex<batch::Batch>,
    substreams: Mutex<Vec<Stream>>,
    /// The events that it has given out, and that may not have heard from the device yet.
    events: Mutex<Vec<Event>>,
    /// For downloads and for uploads.
    aside: [OnceLock<Result<Queue>>; 2],
}

impl Shared {
    fn aside(&self, which: usize) -> Result<Queue> {
        self.aside[which].get_or_init(|| self.device.new_stream()).clone()
    }
}

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Refuses what might wait for the stream that is waiting for this thread.
pub(crate) fn outside_callbacks() -> Result<()> {
    require!(
        !IN_CALLBACK.get(),
        "a callback of `then` cannot use arrays or streams: pass it a `Transfer`, or use `then_in_background`"
    );
    Ok(())
}

/// Measures the time that a stream takes over some calls.
pub struct Timer {
    stream: Stream,
    start: Arc<OnceLock<Instant>>,
}

impl Stream {
    pub fn new(device: &Device) -> Result<Self> {
        let (queue, programs) = (device.new_stream()?, Programs::of(device));
        let (batch, substreams, events, aside) = Default::default();
        let shared = Arc::new(Shared {
            device: device.clone(),
            queue,
            programs,
            batch,
            substreams,
            events,
            aside,
        });
        shared.programs.add_stream(&shared);
        Ok(Self {
            _open: Arc::new(Open(shared.clone())),
            shared,
            algorithm: Algorithm::Auto,
            recording: None,
        })
    }

    pub fn device(&self) -> &Device {
        &self.shared.device
    }

    /// Starts the calls that the stream is holding back in the hope of fusing them.
    pub fn flush(&self) -> &Self {
        drop(self.shared.flush());
        self
    }

    /// Blocks until all calls so far have finished, and reports an error that stuck to the stream.
    pub fn synchronize(&self) -> Result<()> {
        outside_callbacks()?;
        let earlier = self.shared.events.lock().clone();
        let outcome = self.flush().shared.queue.synchronize();
        // This returns at once, and makes them ready. Their errors have stuck to the stream.
        earlier.iter().for_each(|event| _ = event.wait());
        outcome
    }

    /// Blocks until the calls of every stream on this device have finished.
    pub fn synchronize_device(&self) -> Result<()> {
        outside_callbacks()?;
        let streams = self.shared.programs.streams();
        streams.iter().for_each(|stream| drop(stream.flush()));
        let earlier: Vec<Event> =
            streams.iter().flat_map(|stream| stream.events.lock().clone()).collect();
        let outcome = self.device().synchronize();
        earlier.iter().for_each(|event| _ = event.wait());
        outcome
    }

    /// An event that completes when all calls so far have.
    pub fn record(&self) -> Event {
        let event = self.flush().shared.queue.record();
        let mut events = self.shared.events.lock();
        events.retain(|event| !event.is_ready());
        events.push(event.clone());
        event
    }

    /// Holds later calls back until `event` completes.
    pub fn wait_for(&self, event: &Event) -> &Self {
        self.flush().shared.queue.wait_for(event);
        self
    }

    /// Holds later calls back until the calls that `other` has so far have finished.
    pub fn wait_for_stream(&self, other: &Stream) -> &Self {
        self.wait_for(&other.record())
    }

    /// Calls `callback` on the stream's thread, after the calls so far and before later ones. An
    /// error from it sticks to the stream. It may not use arrays or streams, which could be waiting for it.
    pub fn then(&self, callback: impl FnOnce() -> Result<()> + Send + 'static) -> &Self {
        self.flush().shared.queue.then(|| {
            IN_CALLBACK.set(true);
            let outcome = Error::catch(callback);
            IN_CALLBACK.set(false);
            outcome
        });
        self
    }

    /// Calls `callback` on another thread after the calls so far, while later ones go on.
    pub fn then_in_background(
        &self,
        callback: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Event> {
        let aside = self.device().new_stream()?;
        aside.wait_for(&self.record());
        Ok(aside.then(callback))
    }

    /// Runs `work` on a stream from this one's pool, which starts after this one's calls so far.
    /// The event completes when the calls that `work` made have.
    pub fn fork(&self, work: impl FnOnce(&Stream) -> Result<&Stream>) -> Result<Event> {
        let mut pool = self.shared.substreams.lock();
        let idle = pool.iter().position(|stream| stream.record().is_ready());
        let substream =
            idle.map_or_else(|| Self::new(self.device()), |idle| Ok(pool.swap_remove(idle)))?;
        drop(pool);
        // An error that stuck to it was reported by the event of its last use.
        let _ = substream.synchronize();
        let outcome = work(substream.wait_for_stream(self)).map(|_| substream.record());
        self.shared.substreams.lock().push(substream);
        outcome
    }

    /// Starts timing once the calls so far have finished.
    pub fn start_timer(&self) -> Timer {
        Timer { stream: self.clone(), start: self.stamp() }
    }

    fn stamp(&self) -> Arc<OnceLock<Instant>> {
        let time = Arc::new(OnceLock::new());
        let set = time.clone();
        self.then(move || {
            set.get_or_init(Instant::now);
            Ok(())
        });
        time
    }
}

impl Timer {
    /// Waits for the calls so far, and returns how long those since the start took.
    pub fn stop(self) -> Result<Duration> {
        let end = self.stream.stamp();
        self.stream.synchronize()?;
        let times = self.start.get().zip(end.get());
        times
            .map(|(start, end)| *end - *start)
            .ok_or_else(|| Error::Invalid("the timer's start was skipped".into()))
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        drop(self.0.flush());
    }
}
