//! Makes one program of several calls, and runs it on their arrays.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use itertools::Itertools;
use millstream_compiler::{Options, Plan, Target, compile};
use millstream_graph::{DType, Graph, Program, TensorType, Value};
use millstream_runtime::RunOptions;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Shared;
use super::cache::{Fingerprint, fingerprint};
use super::trace::Routine;
use crate::array::{Slot, lock_all};
use crate::number::Numbers;
use crate::{Buffer, Device, Error, Event, Executable, Result, Scratch};

/// A call that has not started.
#[derive(Clone)]
pub(super) struct Held {
    pub routine: Arc<Routine>,
    pub slots: SmallVec<[Arc<Slot>; 4]>,
    pub numbers: Numbers,
}

pub(super) struct Sequence<'a> {
    calls: &'a [Held],
    /// The arrays, in the order of their first use.
    slots: SmallVec<[&'a Arc<Slot>; 8]>,
    /// The position there of each array of each call.
    uses: SmallVec<[usize; 8]>,
    /// The arrays whose last values nobody can see.
    dropped: SmallVec<[usize; 8]>,
    pub key: u128,
}

/// Its parameters are the arrays that it `takes`, then the lists of numbers that are not empty.
pub(super) struct Compiled {
    pub executable: Executable,
    takes: Vec<(usize, Use)>,
    writes: Vec<usize>,
    /// The last run's numbers, which are often this run's too.
    uploaded: Mutex<[Option<Uploaded>; 2]>,
}

/// Some bytes, and their copy on the device.
type Uploaded = (Vec<u8>, Buffer);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Read,
    Updated,
    /// Only its memory is wanted.
    Overwritten,
}

impl Compiled {
    pub fn new(executable: Executable, takes: Vec<(usize, Use)>, writes: Vec<usize>) -> Self {
        Self { executable, takes, writes, uploaded: Mutex::default() }
    }

    /// Runs on distinct arrays. If this fails, they are as they were.
    pub fn start(
        &self,
        slots: &[&Arc<Slot>],
        mut numbers: SmallVec<[Buffer; 2]>,
        stream: &Shared,
        options: RunOptions,
    ) -> Result<()> {
        let mut buffers = lock_all(slots);
        if options.scratch.is_none()
            && self.try_in_place(&mut buffers, &mut numbers, stream, options.keeps_subnormals)?
        {
            return Ok(());
        }
        let mut arguments = Vec::with_capacity(self.takes.len() + numbers.len());
        arguments.extend(self.takes.iter().filter_map(|&(array, how)| match how {
            Use::Read => buffers[array].clone(),
            Use::Updated => buffers[array].take(),
            // An earlier failure does not matter to what is overwritten.
            Use::Overwritten => buffers[array].take().map(|old| {
                if old.ready().is_ready() {
                    // SAFETY: its own event has completed.
                    unsafe { old.ready_after(Event::default()) }
                } else {
                    old
                }
            }),
        }));
        arguments.extend(numbers);
        match self.executable.run_taking(&stream.queue, &mut arguments, options) {
            Ok(execution) => {
                for (&array, result) in self.writes.iter().zip(execution.results) {
                    *buffers[array] = Some(result.truncated(slots[array].bytes()));
                }
                Ok(())
            }
            Err(error) => {
                self.takes
                    .iter()
                    .zip(arguments)
                    .for_each(|(&(array, _), old)| *buffers[array] = Some(old));
                Err(error)
            }
        }
    }

    fn try_in_place(
        &self,
        buffers: &mut [MutexGuard<'_, Option<Buffer>>],
        numbers: &mut [Buffer],
        stream: &Shared,
        keeps_subnormals: bool,
    ) -> Result<bool> {
        // The arrays that it takes are in ascending order.
        let mut takes = self.takes.iter().map(|&(array, _)| array).peekable();
        let mut arguments: SmallVec<[&mut Buffer; 8]> =
            SmallVec::with_capacity(self.takes.len() + numbers.len());
        for (array, buffer) in buffers.iter_mut().enumerate() {
            arguments.extend(takes.next_if_eq(&array).and(buffer.as_mut()));
        }
        arguments.extend(numbers);
        self.executable.try_run_in_place(&stream.queue, &mut arguments, keeps_subnormals)
    }
}

impl<'a> Sequence<'a> {
    pub fn of(calls: &'a [Held]) -> Self {
        let mut this = Self {
            calls,
            slots: SmallVec::new(),
            uses: SmallVec::new(),
            dropped: SmallVec::new(),
            key: 0,
        };
        let (mut key, mut positions) = (Fingerprint::new(), FxHashMap::default());
        positions.reserve(3 * calls.len().saturating_sub(1));
        for call in calls {
            call.routine.key.hash(&mut key);
            for slot in &call.slots {
                let next = this.slots.len();
                let array = if calls.len() == 1 {
                    next
                } else {
                    *positions.entry(Arc::as_ptr(slot)).or_insert(next)
                };
                this.slots.extend((array == next).then_some(slot));
                this.uses.push(array);
                key.write_usize(array);
            }
        }
        this.key = key.wide();
        this
    }

    /// Stores nothing in an array that only these calls still have.
    pub fn without_dropped_arrays(mut self) -> Self {
        let mut others: SmallVec<[usize; 8]> =
            self.slots.iter().map(|slot| Arc::strong_count(slot)).collect();
        self.uses.iter().for_each(|&array| others[array] -= 1);
        self.dropped = others.into_iter().positions(|others| others == 0).collect();
        if !self.dropped.is_empty() {
            self.key = fingerprint((self.key, &self.dropped));
        }
        self
    }

    pub fn written(&self) -> impl Iterator<Item = &'a Arc<Slot>> {
        self.calls.iter().flat_map(|call| call.routine.writes.iter().map(|&own| &call.slots[own]))
    }

    /// Finds the program, or compiles it.
    pub fn compiled(&self, stream: &Shared) -> Result<Arc<Compiled>> {
        if let Some(compiled) = stream.programs.sequences.get(self.key) {
            return Ok(compiled);
        }
        let ((takes, writes), device) = (self.signature(), &stream.device);
        let executable = match self.allows_libraries() {
            true => Executable::compile(device, &self.program()?)?,
            // SAFETY: the compiler makes it for this device.
            false => unsafe { Executable::load(device, &self.plan(device)?) }?,
        };
        let compiled = Arc::new(Compiled::new(executable, takes, writes));
        stream.programs.sequences.insert(self.key, compiled.clone());
        Ok(compiled)
    }

    pub fn plan(&self, device: &Device) -> Result<Plan> {
        let Target { machine, libraries } = device.target().clone();
        let target = Target { machine, libraries: libraries.filter(|_| self.allows_libraries()) };
        Error::catch(|| Ok(compile(&self.program()?, &target, &Options::default())?))
    }

    fn allows_libraries(&self) -> bool {
        self.calls.iter().all(|call| call.routine.libraries)
    }

    /// Each call, with the positions of its arrays.
    fn calls(&self) -> impl Iterator<Item = (&Held, &[usize])> {
        let mut uses = &self.uses[..];
        self.calls
            .iter()
            .map(move |call| (call, uses.split_off(..call.slots.len()).unwrap_or_default()))
    }

    /// The arrays that the program takes, and those that it gives.
    fn signature(&self) -> (Vec<(usize, Use)>, Vec<usize>) {
        let (mut read, mut written) =
            (vec![false; self.slots.len()], vec![false; self.slots.len()]);
        for (call, uses) in self.calls() {
            call.routine.reads.iter().for_each(|&own| read[uses[own]] |= !written[uses[own]]);
            call.routine.writes.iter().for_each(|&own| written[uses[own]] = true);
        }
        self.dropped.iter().for_each(|&array| written[array] = false);
        let takes = (0..self.slots.len()).filter_map(|array| match (read[array], written[array]) {
            (true, false) => Some((array, Use::Read)),
            (true, true) => Some((array, Use::Updated)),
            (false, true) => Some((array, Use::Overwritten)),
            (false, false) => None,
        });
        (takes.collect(), written.iter().positions(|&written| written).collect())
    }

    fn program(&self) -> Result<Program> {
        let (mut graph, (takes, writes)) = (Graph::new(), self.signature());
        let mut types = vec![TensorType::token(); self.slots.len()];
        for (Held { routine, .. }, uses) in self.calls() {
            let parameters = uses.iter().zip(routine.graph.parameters());
            parameters.for_each(|(&array, &parameter)| {
                types[array] = routine.graph.ty(parameter).clone()
            });
        }
        let mut values: Vec<Value> = types.iter().map(|ty| graph.splat(ty.clone(), 0)).collect();
        takes.iter().for_each(|&(array, _)| values[array] = graph.parameter(types[array].clone()));
        let counts = |call: &Held| [call.numbers.narrow.len(), call.numbers.wide.len()];
        let lists = [(0, DType::U32), (1, DType::F64)].map(|(list, dtype)| {
            let ty =
                TensorType::new(dtype, &[self.calls.iter().map(|call| counts(call)[list]).sum()]);
            if ty.elements() > 0 { graph.parameter(ty) } else { graph.splat(ty, 0) }
        });
        let mut starts = [0, 0];
        for (call, uses) in self.calls() {
            let mut arguments = uses.iter().map(|&array| values[array]).collect_vec();
            for list in 0..2 {
                let end = starts[list] + counts(call)[list];
                arguments.push(graph.slice_axis(lists[list], 0, starts[list]..end)?);
                starts[list] = end;
            }
            let results = graph.inline(&call.routine.graph, &arguments)?;
            call.routine
                .writes
                .iter()
                .zip(results)
                .for_each(|(&own, result)| values[uses[own]] = result);
        }
        graph.outputs = writes.iter().map(|&array| values[array]).collect();

        let donated =
            takes.iter().positions(|(_, how)| *how != Use::Read).zip((0..).map(Some)).collect();
        Ok(Program {
            name: self.calls.iter().map(|call| call.routine.name).unique().join("+"),
            graph,
            donated,
        })
    }

    /// If this fails, the arrays are as they were.
    pub fn start(
        &self,
        compiled: &Compiled,
        stream: &Shared,
        scratch: Option<&Scratch>,
    ) -> Result<()> {
        let numbers = self.upload_numbers(compiled, &stream.device)?;
        compiled.start(&self.slots, numbers, stream, run_options(self.calls, scratch))
    }

    pub fn bind(&self, stream: &Shared) -> Result<Bound> {
        let compiled = self.compiled(stream)?;
        let (slots, numbers) = (
            self.slots.iter().copied().cloned().collect(),
            self.upload_numbers(&compiled, &stream.device)?,
        );
        Ok(Bound { calls: self.calls.to_vec(), compiled, slots, numbers })
    }

    fn upload_numbers(
        &self,
        compiled: &Compiled,
        device: &Device,
    ) -> Result<SmallVec<[Buffer; 2]>> {
        let mut lists: [SmallVec<[u8; 512]>; 2] = Default::default();
        for Numbers { narrow, wide } in self.calls.iter().map(|call| &call.numbers) {
            lists[0].extend_from_slice(bytemuck::cast_slice(narrow));
            lists[1].extend_from_slice(bytemuck::cast_slice(wide));
        }
        let mut uploaded = compiled.uploaded.lock();
        let wanted = lists.iter().zip(&mut *uploaded).filter(|(list, _)| !list.is_empty());
        wanted
            .map(|(list, last)| {
                last.take_if(|(bytes, _)| bytes[..] != list[..]);
                Ok(match last {
                    Some((_, buffer)) => buffer.clone(),
                    None => last.insert((list.to_vec(), device.upload(list)?)).1.clone(),
                })
            })
            .collect()
    }
}

fn run_options<'a>(calls: &[Held], scratch: Option<&'a Scratch>) -> RunOptions<'a> {
    let keeps_subnormals = calls.iter().any(|call| call.routine.is_blas);
    RunOptions {
        scratch,
        padded: calls[0].routine.is_padded,
        keeps_subnormals,
        ..RunOptions::default()
    }
}

/// A sequence with its program, its arrays and its numbers found once and for all.
pub(super) struct Bound {
    pub calls: Vec<Held>,
    pub compiled: Arc<Compiled>,
    pub slots: Vec<Arc<Slot>>,
    numbers: SmallVec<[Buffer; 2]>,
}

impl Bound {
    pub fn start(&self, stream: &Shared, scratch: Option<&Scratch>) -> Result<()> {
        let options = run_options(&self.calls, scratch);
        self.compiled.start(&self.slots.iter().collect_vec(), self.numbers.clone(), stream, options)
    }
}
