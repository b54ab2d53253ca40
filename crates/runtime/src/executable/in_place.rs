//! Runs a short program at once, on its caller's thread, over buffers that it only borrows.
//!
//! A queued run takes a handle to each buffer and gives new ones for the results, and those counts cost a tiny
//! program more than its arithmetic. This run is over when the call returns, so it needs none, and no event.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Executable;
use crate::backend::Run;
use crate::{Buffer, Result, Stream};

/// A program of more operations than this gains more from being tuned, which takes queued runs.
const MOST_FLOPS: u64 = 1 << 22;

impl Executable {
    /// Runs a program whose results replace its donated arguments, in order, and says whether it has.
    /// It does not if anything would have to wait, be copied or be allocated, or on a device that has a
    /// queue of its own. [`run_taking`](Self::run_taking) then does the work, or says what is wrong.
    pub fn try_run_in_place(
        &self,
        stream: &Stream,
        arguments: &mut [&mut Buffer],
        keeps_subnormals: bool,
    ) -> Result<bool> {
        let (this, code, pool) = (&*self.0, &self.0.code, &self.0.device.0.pool);
        let is_plain = this.cost.flops <= MOST_FLOPS
            && this.device.uses_host_memory()
            && code.loaded.returns_quickly()
            && !this.calls_host
            && code.tables.is_none()
            && code.loaded.working_bytes() == 0
            && Arc::ptr_eq(stream.pool(), pool)
            && arguments.len() == this.parameters.len();
        let donated = (0..this.donated.len()).filter(|&at| this.donated[at]).map(Some);
        let is_usable = |(at, argument): (usize, &&mut Buffer)| {
            let block = argument.block();
            argument.bytes() == this.parameter_bytes[at]
                && Arc::ptr_eq(block.pool(), pool)
                && !argument.ready().may_fail()
                && (!this.donated[at] || block.may_overwrite_on(stream.id()))
        };
        let suits = is_plain
            && this.results.iter().map(|result| result.reuses).eq(donated)
            && arguments.iter().enumerate().all(is_usable);
        let Some(arena) = suits.then(|| stream.arena_of(code.arena_bytes)).flatten() else {
            return Ok(false);
        };
        let run = Run {
            in_place: Some((arguments, &this.results)),
            constants: &code.constants,
            keeps_subnormals,
            ..Run::in_arena(&arena)
        };
        let outcome = stream.run_if_idle(|queue| {
            this.device.0.executions.fetch_add(1, Ordering::Relaxed);
            this.run(queue, code, run, None)
        });
        Ok(outcome.transpose()?.is_some())
    }
}
