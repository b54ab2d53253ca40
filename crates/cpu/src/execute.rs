//! Runs a program's steps, on the calling thread and the pool's.

use std::slice;
use std::sync::Arc;
use std::time::Instant;

use millstream_compiler::plan::Summary;
use millstream_runtime::backend::{Fence, LoadedPlan, Memory, Queue, Run, Timing};
use millstream_runtime::{Error, HostCall, Result};

use crate::code::Entry;
use crate::denormals::Denormals;
use crate::library::Operands;
use crate::memory::{HostMemory, address_of};
use crate::program::{HostStep, LibraryStep, Program, Step};
use crate::threads::ThreadPool;

/// Copies are shared between threads in pieces of this size.
const COPY_PIECE: usize = 128 << 10;

type Line = [u8; 64];

pub(crate) struct CpuQueue {
    threads: Arc<ThreadPool>,
    /// An area of `scratch_stride` bytes for each thread.
    scratch: Option<HostMemory>,
    scratch_stride: usize,
    /// Kept between runs only to save allocating them.
    bases: Vec<u64>,
    table: Vec<u64>,
}

impl CpuQueue {
    pub fn new(threads: Arc<ThreadPool>) -> Self {
        Self { threads, scratch: None, scratch_stride: 0, bases: Vec::new(), table: Vec::new() }
    }

    fn reserve_scratch(&mut self, bytes: usize) -> Result<*mut u8> {
        if bytes > self.scratch_stride {
            // Whole pages, so that no thread's prefetches reach into another's area.
            let stride = bytes.next_multiple_of(4096);
            let total = stride.saturating_mul(self.threads.threads());
            let out_of_memory = || Error::OutOfMemory {
                device: "cpu".into(),
                requested: total,
                in_use: 0,
                limit: crate::host::memory_bytes(),
            };
            self.scratch = Some(HostMemory::new(total).ok_or_else(out_of_memory)?);
            self.scratch_stride = stride;
        }
        Ok(self.scratch.as_ref().map_or(std::ptr::null_mut(), HostMemory::address))
    }
}

impl Queue for CpuQueue {
    fn copy(&mut self, from: &dyn Memory, to: &dyn Memory, bytes: usize) -> Result<()> {
        // SAFETY: the runtime passes two allocations of this size, and nothing else uses the second.
        unsafe { copy(&self.threads, address_of(from), address_of(to), bytes) };
        Ok(())
    }

    fn run(&mut self, plan: &dyn LoadedPlan, run: Run<'_>) -> Result<()> {
        let program: &Program = plan.downcast();
        let scratch = self.reserve_scratch(program.scratch_bytes)?;
        let Self { bases, table, .. } = self;
        bases.clear();
        bases.extend(program.bases.iter().map(|&base| address_of(run.memory(base)) as u64));
        table.clone_from(&program.slots);
        program.addresses.iter().for_each(|address| table[address.slot] += bases[address.base]);

        let _denormals = Denormals::new(run.keeps_subnormals);
        let profiled = run.timings.is_some();
        let (threads, scratch_stride) = (&*self.threads, self.scratch_stride);
        let mut executor = Executor { table, scratch, scratch_stride, threads, run };
        if profiled {
            executor.steps::<true>(&program.steps)
        } else {
            executor.steps::<false>(&program.steps)
        }
    }

    fn fence(&mut self) -> Result<Option<Arc<dyn Fence>>> {
        Ok(None)
    }
}

/// Its unsafe code rests on the plan's rules: each span lies in its allocation, which the runtime
/// keeps alive, and what a command writes overlaps nothing else that it names.
struct Executor<'a, 'run> {
    table: &'a [u64],
    scratch: *mut u8,
    scratch_stride: usize,
    threads: &'a ThreadPool,
    run: Run<'run>,
}

impl<'a> Executor<'a, '_> {
    fn steps<const PROFILE: bool>(&mut self, steps: &[Step]) -> Result<()> {
        self.repeat::<PROFILE>(steps, 1)
    }

    fn repeat<const PROFILE: bool>(&mut self, steps: &[Step], count: u64) -> Result<()> {
        for _ in 0..count {
            for step in steps {
                let start = PROFILE.then(Instant::now);
                match step {
                    &Step::Launch { entry, first_slot, groups, ref summary } => {
                        self.launch(entry, first_slot, groups);
                        self.record(start, summary);
                    }
                    &Step::Copy { from, to, bytes, ref summary } => {
                        // SAFETY: the plan's rules.
                        unsafe { copy(self.threads, self.address(from), self.address(to), bytes) };
                        self.record(start, summary);
                    }
                    Step::Repeat { count, body } => self.repeat::<PROFILE>(body, *count)?,
                    Step::While { condition, flag, body } => loop {
                        self.steps::<PROFILE>(condition)?;
                        // SAFETY: the plan's rules.
                        if unsafe { self.address(*flag).read() } == 0 {
                            break;
                        }
                        self.steps::<PROFILE>(body)?;
                    },
                    Step::Case { index, branches } => {
                        // SAFETY: the plan's rules.
                        let index = unsafe { self.address(*index).cast::<u32>().read_unaligned() };
                        self.steps::<PROFILE>(&branches[(index as usize).min(branches.len() - 1)])?;
                    }
                    Step::Library(call) => {
                        self.call_library(call)?;
                        self.record(start, &call.summary);
                    }
                    Step::Host(call) => self.call_host(call)?,
                    Step::Exchange { transfer, from, to } => {
                        let addresses = [from, to].map(|&slot| self.table[slot] as usize);
                        // SAFETY: the plan's rules, which leave this memory alone until its await.
                        unsafe { self.run.start_exchange(transfer, addresses, None) }?;
                    }
                    Step::Await(summary) => {
                        self.run.finish_exchange()?;
                        self.record(start, summary);
                    }
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn launch(&self, entry: Entry, first_slot: usize, groups: u64) {
        let arguments = &self.table[first_slot..];
        if groups == 1 {
            // SAFETY: the plan's rules. The scratch area is large enough for every kernel.
            return unsafe { entry(arguments.as_ptr(), self.scratch, 0) };
        }
        let (scratch, stride) = (self.scratch as usize, self.scratch_stride);
        self.threads.for_each(groups, &move |group, thread| {
            // SAFETY: as above, and no two threads have the same area at once.
            unsafe { entry(arguments.as_ptr(), (scratch + thread * stride) as *mut u8, group) }
        });
    }

    #[inline(never)]
    fn call_library(&self, call: &LibraryStep) -> Result<()> {
        // SAFETY: the plan's rules.
        let operands = unsafe {
            Operands {
                inputs: call
                    .inputs
                    .iter()
                    .map(|(slot, ty)| self.bytes(*slot, ty.bytes()))
                    .collect(),
                outputs: call
                    .outputs
                    .iter()
                    .map(|(at, ty)| self.bytes_mut(*at, ty.bytes()))
                    .collect(),
            }
        };
        call.routine.run(operands, self.threads)
    }

    #[inline(never)]
    fn call_host(&self, call: &HostStep) -> Result<()> {
        let HostStep { channel, inputs, outputs } = call;
        // SAFETY: the plan's rules.
        let call = unsafe {
            HostCall {
                channel: *channel,
                inputs: inputs.iter().map(|(at, ty)| (ty, self.bytes(*at, ty.bytes()))).collect(),
                outputs: outputs
                    .iter()
                    .map(|(at, ty)| (ty, self.bytes_mut(*at, ty.bytes())))
                    .collect(),
            }
        };
        let _denormals = Denormals::keep();
        self.run.call_host(call)
    }

    fn address(&self, slot: usize) -> *mut u8 {
        self.table[slot] as *mut u8
    }

    /// # Safety
    /// Nothing may write the span while the slice lives.
    unsafe fn bytes(&self, slot: usize, bytes: usize) -> &'a [u8] {
        // SAFETY: the span lies in its allocation.
        unsafe { slice::from_raw_parts(self.address(slot), bytes) }
    }

    /// # Safety
    /// Nothing else may use the span while the slice lives.
    unsafe fn bytes_mut(&self, slot: usize, bytes: usize) -> &'a mut [u8] {
        // SAFETY: the span lies in its allocation.
        unsafe { slice::from_raw_parts_mut(self.address(slot), bytes) }
    }

    #[inline(always)]
    fn record(&mut self, start: Option<Instant>, summary: &Arc<Summary>) {
        if let (Some(start), Some(timings)) = (start, &mut self.run.timings) {
            timings.push(Timing { duration: start.elapsed(), start, summary: summary.clone() });
        }
    }
}

/// Copies bytes, on several threads if they are many.
///
/// # Safety
/// As for `std::ptr::copy`.
#[inline]
pub(crate) unsafe fn copy(threads: &ThreadPool, from: *const u8, to: *mut u8, bytes: usize) {
    if bytes < 4 * COPY_PIECE || from.addr().abs_diff(to.addr()) < bytes {
        // SAFETY: the caller's promise.
        return unsafe { std::ptr::copy(from, to, bytes) };
    }
    let (from, to) = (from as usize, to as usize);
    threads.for_each(bytes.div_ceil(COPY_PIECE) as u64, &|piece, _| {
        let start = piece as usize * COPY_PIECE;
        let (from, to) = ((from + start) as *const Line, (to + start) as *mut Line);
        let length = COPY_PIECE.min(bytes - start);
        let (lines, rest) = (length / size_of::<Line>(), length % size_of::<Line>());
        // SAFETY: the caller's promise, and the pieces are disjoint.
        unsafe {
            // On AMD's cores, the C library's copy of this much takes twice as long as a loop.
            (0..lines).for_each(|line| to.add(line).write(from.add(line).read()));
            std::ptr::copy(from.add(lines).cast::<u8>(), to.add(lines).cast(), rest);
        }
    });
}
