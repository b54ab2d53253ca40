//! Where a step of tuning runs: a thread of its own for compiling, and the program's stream for timing.
//!
//! On that stream nothing of the program's runs beside a trial, and the stream's arena is free for it.

use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use super::Tuning;
use crate::backend::{LoadedPlan, Queue, Run};
use crate::background::Working;
use crate::pool::Block;
use crate::stream::Job;
use crate::{Device, Error, Result, Stream};

/// How much compiling counts for on a GPU, from whose program it takes only one of the host's cores.
const HOST_WEIGHT: f64 = 0.25;
/// Tuning may take this part of the memory in use, or this part of the limit up to this size.
const PART_OF_USED: usize = 4;
const PART_OF_LIMIT: (usize, usize) = (256, 256 << 20);

pub struct Bench {
    pub device: Device,
    stream: Stream,
    /// It goes with its executable, and the step then ends early.
    pub tuning: Weak<Tuning>,
    began: Instant,
    waited: Duration,
    on_device: Duration,
    /// Last, so that it covers the dropping of the rest.
    working: Option<Working>,
}

impl Bench {
    pub fn new(device: Device, stream: Stream, tuning: Weak<Tuning>) -> Self {
        let (working, (waited, on_device)) = (Some(Working::begin()), Default::default());
        device.backend().enter_background_thread();
        Self { device, stream, tuning, began: Instant::now(), waited, on_device, working }
    }

    /// The most that it has cost the program so far.
    pub fn cost(&self) -> Duration {
        let weight = if self.device.uses_host_memory() { 1.0 } else { HOST_WEIGHT };
        self.on_device + self.began.elapsed().saturating_sub(self.waited).mul_f64(weight)
    }

    /// Whether this much more memory is little, and leaves the program well within its limit.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        let (usage, limit) = (self.device.0.pool.usage(), self.device.0.pool.limit());
        let little =
            (usage.in_use / PART_OF_USED).max((limit / PART_OF_LIMIT.0).min(PART_OF_LIMIT.1));
        bytes == 0 || bytes <= little && usage.peak + bytes <= limit / 4 * 3
    }

    pub fn can_time(&self, arena_bytes: usize) -> bool {
        self.stream.arena_of(arena_bytes).is_some() || self.has_room_for(arena_bytes)
    }

    /// The time of one run of each plan, after one of the first that warms the caches. The plans use
    /// nothing but an arena of up to `bytes`, and memory for it is held only meanwhile.
    pub fn time(&mut self, plans: &[&Arc<dyn LoadedPlan>], bytes: usize) -> Result<Vec<Duration>> {
        let stopped = || Error::Unavailable("there is nothing to tune for".into());
        if self.tuning.strong_count() == 0 {
            return Err(stopped());
        }
        let plans: Vec<_> = plans[..1].iter().chain(plans).map(|&plan| plan.clone()).collect();
        let (stream, is_first) = (self.stream.clone(), self.on_device.is_zero());
        let (sender, receiver) = mpsc::channel();
        let job = move |queue: &mut dyn Queue| {
            finish(queue)?;
            let start = Instant::now();
            // A failure is only reported to the tuner, since it could stick to the stream.
            let times = Error::catch(|| {
                let _working = Working::try_begin().ok_or_else(stopped)?;
                stream.pool().backend().enter_background_thread();
                let arena = arena(&stream, bytes, is_first)?;
                plans
                    .iter()
                    .map(|plan| time_once(queue, &**plan, &arena))
                    .collect::<Result<Vec<_>>>()
            });
            _ = sender.send((times, start.elapsed()));
            Ok(())
        };
        let start = Instant::now();
        self.working = None;
        _ = self.stream.submit(Job::default(), job).wait();
        self.working = Some(Working::begin());
        self.waited += start.elapsed();
        let (times, taken) = receiver.try_recv().map_err(|_| stopped())?;
        self.on_device += taken;
        Ok(times?.split_off(1))
    }
}

fn arena(stream: &Stream, bytes: usize, is_first: bool) -> Result<Arc<Block>> {
    if let Some(arena) = stream.arena_of(bytes) {
        return Ok(arena);
    }
    let block = stream.pool().allocate(bytes)?;
    // Pages that were never written are all one page, which would always be in the cache.
    if let Some(address) = block.memory().host_address().filter(|_| is_first) {
        // SAFETY: the block is this large, and nothing else has it.
        unsafe { address.write_bytes(0, bytes) };
    }
    Ok(block)
}

fn time_once(queue: &mut dyn Queue, plan: &dyn LoadedPlan, arena: &Block) -> Result<Duration> {
    timed(queue, |queue| queue.run(plan, Run::in_arena(arena)))
}

/// How long an idle queue takes over some work. Even if that fails, it is idle again afterwards.
pub fn timed(
    queue: &mut dyn Queue,
    work: impl FnOnce(&mut dyn Queue) -> Result<()>,
) -> Result<Duration> {
    let start = Instant::now();
    work(queue).and(finish(queue)).map(|()| start.elapsed())
}

pub fn finish(queue: &mut dyn Queue) -> Result<()> {
    queue.fence()?.map_or(Ok(()), |fence| fence.wait())
}
