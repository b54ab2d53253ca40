//! Links a loop of small launches into one kernel, so that a trip costs no launch.
//!
//! Its one group runs each launch's groups in turn, with a barrier where there was the end of a launch. The
//! kernels are inlined as they are and still pass values through memory, so the results keep their bits.
//!
//! It gives up the rest of the machine, and so refuses a body with much work. A loop that is independent
//! along an axis does better in `resident` or `sharded`, which are tried first.

use std::rc::Rc;

use itertools::Itertools;
use millstream_kernel::{Builder, Kernel, Memory, Reg, Scalar};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::nest::BufferId;
use crate::plan::{Command, Launch};
use crate::schedule::{Job, Signature};
use crate::step::Buffers;
use crate::target::Machine;

/// Starting a launch takes about as long as this many groups, one after another.
const GROUPS_OF_A_LAUNCH: i64 = 3;

/// Beyond this many registers in all, compiling takes longer than linking saves.
const MOST_REGISTERS: usize = 20_000;

type Block = [Command<BufferId>];

pub enum Trips<'a> {
    Count(u64),
    While { condition: &'a Block, flag: BufferId },
}

pub struct Linker<'a> {
    pub machine: &'a Machine,
    pub kernels: &'a [Rc<Kernel>],
    pub buffers: &'a Buffers,
}

/// What the linked kernel would need.
#[derive(Default)]
struct Needs {
    scalars: FxHashMap<BufferId, Scalar>,
    written: FxHashSet<BufferId>,
    copies: Vec<[BufferId; 2]>,
    /// Launches share their locals: the elements of the first of each type, the second, and so on.
    locals: Vec<((Scalar, usize), usize)>,
    registers: usize,
    /// What linking saves, in groups.
    saved: i64,
}

impl Needs {
    /// Fails if the buffer is also used as another type.
    fn buffer(&mut self, id: BufferId, scalar: Scalar, written: bool) -> Option<()> {
        self.written.extend(written.then_some(id));
        (*self.scalars.entry(id).or_insert(scalar) == scalar).then_some(())
    }

    fn local(&mut self, key: (Scalar, usize)) -> usize {
        self.locals.iter().position(|(own, _)| *own == key).unwrap_or_else(|| {
            self.locals.push((key, 0));
            self.locals.len() - 1
        })
    }
}

fn local_keys(kernel: &Kernel) -> impl Iterator<Item = (Scalar, usize)> {
    kernel.locals.iter().enumerate().map(|(position, local)| {
        let earlier = kernel.locals[..position].iter().filter(|it| it.scalar == local.scalar);
        (local.scalar, earlier.count())
    })
}

impl Linker<'_> {
    /// `None` if it cannot be done, or would be slower.
    pub fn link(&self, trips: Trips, body: &Block) -> Option<Job> {
        let mut needs = Needs::default();
        self.survey(body, &mut needs)?;
        if let Trips::While { condition, flag } = trips {
            self.may_follow_data().then_some(())?;
            self.survey(condition, &mut needs)?;
            needs.buffer(flag, Scalar::U8, false)?;
            needs.saved += 2 * GROUPS_OF_A_LAUNCH;
        }
        for [from, to] in std::mem::take(&mut needs.copies) {
            let known = needs.scalars.get(&from).or(needs.scalars.get(&to));
            let scalar = known.copied().unwrap_or(Scalar::U32);
            needs.buffer(from, scalar, false)?;
            needs.buffer(to, scalar, true)?;
        }
        let padded = |((scalar, _), elements): &((Scalar, usize), usize)| {
            (elements * scalar.bytes()).next_multiple_of(64)
        };
        let fits = needs.scalars.len() <= self.machine.max_buffers()
            && needs.locals.iter().map(padded).sum::<usize>() <= self.local_bytes()
            && needs.registers <= MOST_REGISTERS;
        if !fits || needs.saved < 0 {
            return None;
        }

        let mut b = match self.machine {
            Machine::Cpu(_) => Builder::new(1),
            Machine::Gpu(gpu) => gpu.builder(self.threads()),
        };
        let signature = Signature::new(Scalar::I32, false);
        for &((scalar, _), elements) in &needs.locals {
            b.local(scalar, elements);
        }
        let emitter = Emitter { linker: self, needs: &needs, signature: &signature };
        match trips {
            Trips::Count(count) => emitter.repeat(&mut b, count, body),
            Trips::While { condition, flag } => emitter.until_false(&mut b, condition, flag, body),
        }
        Some(signature.finish(b, 1))
    }

    fn threads(&self) -> i64 {
        match self.machine {
            Machine::Cpu(_) => 1,
            Machine::Gpu(gpu) => gpu.group_threads(),
        }
    }

    /// Whether the kernel may have a loop or a branch that data decides, with barriers inside.
    fn may_follow_data(&self) -> bool {
        match self.machine {
            Machine::Cpu(_) => true,
            Machine::Gpu(gpu) => gpu.data_dependent_barriers,
        }
    }

    fn local_bytes(&self) -> usize {
        match self.machine {
            Machine::Cpu(cpu) => cpu.l1_bytes,
            Machine::Gpu(gpu) => gpu.shared_bytes,
        }
    }

    fn survey(&self, commands: &Block, needs: &mut Needs) -> Option<()> {
        for command in commands {
            needs.saved += GROUPS_OF_A_LAUNCH;
            match command {
                Command::Launch(launch) => self.survey_launch(launch, needs)?,
                Command::Copy { from, to } => {
                    needs.copies.push([*from, *to]);
                    needs.saved -= (self.buffers.bytes(*from) / 4) as i64 / self.threads();
                }
                Command::Case { index, branches } if self.may_follow_data() => {
                    needs.buffer(*index, Scalar::I32, false)?;
                    branches.iter().try_for_each(|branch| self.survey(branch, needs))?;
                }
                // An inner loop that is not a launch by now is one that does not gain by it.
                _ => return None,
            }
        }
        Some(())
    }

    fn survey_launch(&self, launch: &Launch<BufferId>, needs: &mut Needs) -> Option<()> {
        let kernel = &self.kernels[launch.kernel];
        kernel.can_be_inlined(self.threads() as u32).then_some(())?;
        for (&id, buffer) in launch.buffers.iter().zip(&kernel.buffers) {
            needs.buffer(id, buffer.scalar, buffer.written)?;
        }
        for (key, local) in local_keys(kernel).zip(&kernel.locals) {
            let position = needs.local(key);
            needs.locals[position].1 = local.elements.max(needs.locals[position].1);
        }
        // A group that works for long would rather run beside the others.
        let weight =
            1 + (launch.summary.flops / launch.groups / (64 * u64::from(kernel.threads))) as i64;
        needs.saved -= 1 + weight.saturating_mul(launch.groups as i64 - 1).min(i32::MAX.into());
        needs.registers += kernel.types.len();
        Some(())
    }
}

struct Emitter<'a> {
    linker: &'a Linker<'a>,
    needs: &'a Needs,
    signature: &'a Signature,
}

impl Emitter<'_> {
    fn memory(&self, b: &mut Builder, id: BufferId) -> Memory {
        self.signature.memory(b, id, self.needs.scalars[&id], self.needs.written.contains(&id))
    }

    /// A buffer's first element, which all threads have read before any goes on.
    fn first_of(&self, b: &mut Builder, id: BufferId) -> Reg {
        let (memory, zero) = (self.memory(b, id), b.zero(Scalar::I32));
        let value = b.load(memory, zero, 1, None);
        b.barrier();
        value
    }

    fn repeat(&self, b: &mut Builder, count: u64, body: &Block) {
        let scalar = if count < 1 << 30 { Scalar::I32 } else { Scalar::I64 };
        b.repeat(scalar, count as i64, &[], |b, _, _| {
            self.block(b, body);
            Vec::new()
        });
    }

    /// Under a watchdog it may also stop with the flag still set.
    fn until_false(&self, b: &mut Builder, condition: &Block, flag: BufferId, body: &Block) {
        let zero = b.zero(Scalar::I32);
        let continues = |b: &mut Builder, trip: &[Reg]| {
            self.block(b, condition);
            let flag = self.first_of(b, flag);
            let holds = b.ne_int(flag, 0);
            let has_time =
                self.linker.machine.watchdog_trips().map(|most| b.lt_int(trip[0], most as i64));
            has_time.map_or(holds, |has_time| b.and(holds, has_time))
        };
        b.while_loop(&[zero], continues, |b, trip| {
            self.block(b, body);
            vec![b.add_int(trip[0], 1)]
        });
    }

    fn block(&self, b: &mut Builder, commands: &Block) {
        for command in commands {
            match command {
                Command::Launch(launch) => self.launch(b, launch),
                Command::Copy { from, to } => self.copy(b, *from, *to),
                Command::Case { index, branches } => {
                    let (index, last) = (self.first_of(b, *index), branches.len() as i64 - 1);
                    let index = b.convert(index, Scalar::U32);
                    let index = b.min_int(index, last);
                    for (position, branch) in (0..).zip(branches) {
                        let is_taken = b.eq_int(index, position);
                        b.if_then(is_taken, |b| self.block(b, branch));
                    }
                }
                _ => unreachable!("the survey refused it"),
            }
        }
    }

    fn launch(&self, b: &mut Builder, launch: &Launch<BufferId>) {
        let kernel = &self.linker.kernels[launch.kernel];
        let buffers = launch.buffers.iter().map(|&id| self.memory(b, id)).collect_vec();
        let local = |key| self.needs.locals.iter().position(|(own, _)| *own == key);
        let locals =
            local_keys(kernel).filter_map(local).map(|it| Memory::Local(it as u32)).collect_vec();
        b.inline_launch(kernel, (Scalar::I32, launch.groups), &buffers, &locals, &launch.arguments);
    }

    fn copy(&self, b: &mut Builder, from: BufferId, to: BufferId) {
        let elements = self.linker.buffers.bytes(from).div_ceil(self.needs.scalars[&from].bytes());
        let [from, to] = [from, to].map(|id| self.memory(b, id));
        let thread = b.thread(Scalar::I32);
        let [end, step] =
            [elements as i64, b.threads().into()].map(|value| b.int(Scalar::I32, value));
        b.for_each(thread, end, step, |b, element| {
            let value = b.load(from, element, 1, None);
            b.store(to, element, value, None);
        });
        b.barrier();
    }
}
