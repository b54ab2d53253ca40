//! Calls that are recorded once and run many times, and the choice of their algorithm.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::cache::fingerprint;
use super::sequence::{Compiled, Held, Sequence};
use super::{Stream, outside_callbacks};
use crate::{Device, Result, Scratch, require};

/// The most calls that a command buffer fuses into one program.
const MOST_FUSED: usize = 256;
const PROFILED_RUNS: usize = 5;

/// How products and convolutions are computed. One that does not suit a call acts as `Direct` does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// The compiler's choice, which may be cuBLASLt, or Winograd's method on a CPU.
    #[default]
    Auto,
    /// As `Auto`, but never a vendor's library.
    Generated,
    /// Plain sums: a convolution without transforms, and a `gemv` without tiles.
    Direct,
    /// A `gemm` or a `gemv` whose sum is cut into eight, for a small result of a long sum.
    Split,
    /// A convolution as the product of its windows with its filter.
    Unfolded,
    /// Lets a neural network's `f32` products round their operands to TF32. The BLAS never does.
    Tf32,
}

impl Algorithm {
    const ALL: [Self; 6] =
        [Self::Auto, Self::Direct, Self::Generated, Self::Split, Self::Unfolded, Self::Tf32];
}

/// Calls, with their arrays and their numbers, compiled together and ready to run.
///
/// ```
/// use millstream::{Array, Scratch, Stream, blas::Matrix, default_device};
///
/// let device = default_device()?;
/// let stream = Stream::new(&device)?;
/// let a = Array::from_slice(&device, &[1.0f32; 64])?;
/// let c = Array::<f32>::zeros(&device, 4)?;
/// let (wide, result) = (Matrix::row_major(&a, 2, 32), Matrix::row_major(&c, 2, 2));
///
/// let mut timed = Vec::new();
/// for commands in stream.algorithms(|s| s.gemm(1.0, wide, wide.transpose(), 0.0, result))? {
///     timed.push((stream.profile(&commands)?, commands));
/// }
/// let (_, fastest) = timed.iter().min_by_key(|(time, _)| *time).unwrap();
/// stream.submit(fastest, Some(&Scratch::new(&device, fastest.scratch_bytes())?))?;
/// assert_eq!(c.to_vec()?, [32.0; 4]);
/// # Ok::<(), millstream::Error>(())
/// ```
pub struct CommandBuffer {
    device: Device,
    algorithm: Algorithm,
    programs: Vec<(Vec<Held>, Arc<Compiled>)>,
}

impl CommandBuffer {
    /// The algorithm of the stream that it was recorded from.
    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// The working memory that it needs.
    pub fn scratch_bytes(&self) -> usize {
        self.programs
            .iter()
            .map(|(_, compiled)| compiled.executable.arena_bytes())
            .max()
            .unwrap_or(0)
    }
}

impl Stream {
    /// Another handle to this stream, whose calls use `algorithm`.
    #[must_use]
    pub fn using(&self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self.clone() }
    }

    pub(super) fn add(&self, call: Held) {
        match &self.recording {
            Some(calls) => calls.lock().push(call),
            None => self.shared.hold(call),
        }
    }

    /// Compiles the library calls that `calls` makes, and runs none. Events, callbacks and
    /// transfers are not recorded: they act on the stream at once.
    pub fn record_commands(
        &self,
        calls: impl FnOnce(&Stream) -> Result<&Stream>,
    ) -> Result<CommandBuffer> {
        let recording = Arc::new(Mutex::default());
        calls(&Self { recording: Some(recording.clone()), ..self.clone() })?;
        let calls: Vec<Held> = std::mem::take(&mut recording.lock());
        let programs = calls.chunks(MOST_FUSED).map(|calls| {
            Sequence::of(calls).compiled(&self.shared).map(|compiled| (calls.to_vec(), compiled))
        });
        Ok(CommandBuffer {
            device: self.device().clone(),
            algorithm: self.algorithm,
            programs: programs.try_collect()?,
        })
    }

    /// Records `calls` with each algorithm that makes different code of them. `Auto` comes first.
    pub fn algorithms(
        &self,
        calls: impl Fn(&Stream) -> Result<&Stream>,
    ) -> Result<Vec<CommandBuffer>> {
        let (mut seen, mut distinct) = (FxHashSet::default(), Vec::new());
        for algorithm in Algorithm::ALL {
            let commands = self.using(algorithm).record_commands(&calls)?;
            let plans =
                commands.programs.iter().map(|(calls, _)| Sequence::of(calls).plan(self.device()));
            let kernels: Vec<_> = plans.map_ok(|plan| plan.kernels).try_collect()?;
            if seen.insert(fingerprint(kernels)) {
                distinct.push(commands);
            }
        }
        Ok(distinct)
    }

    /// Runs recorded calls, in `scratch` or else in the stream's own working memory.
    pub fn submit(&self, commands: &CommandBuffer, scratch: Option<&Scratch>) -> Result<&Self> {
        outside_callbacks()?;
        require!(
            commands.device == *self.device(),
            "submit: commands is for another device than the stream"
        );
        require!(
            self.recording.is_none(),
            "submit: a command buffer cannot be recorded in another"
        );
        let (given, needed) =
            (scratch.map_or(usize::MAX, Scratch::bytes), commands.scratch_bytes());
        require!(given >= needed, "submit: scratch has {given} bytes, and needs {needed}");
        self.flush();
        for (calls, compiled) in &commands.programs {
            let sequence = Sequence::of(calls);
            sequence
                .arrays()
                .iter()
                .filter(|slot| !slot.is_held_by(&self.shared))
                .for_each(|slot| slot.hand_to(Some(&self.shared)));
            sequence.start(compiled, &self.shared, scratch)?;
        }
        Ok(self)
    }

    /// The shortest time of a few runs. The arrays end as they began.
    pub fn profile(&self, commands: &CommandBuffer) -> Result<Duration> {
        let written = commands
            .programs
            .iter()
            .flat_map(|(calls, _)| Sequence::of(calls).written().collect_vec());
        let kept: Vec<_> =
            written.map(|slot| slot.snapshot().map(|buffer| (slot, buffer))).try_collect()?;
        let mut times = (0..=PROFILED_RUNS).map(|_| {
            let timer = self.start_timer();
            self.submit(commands, None).and_then(|_| timer.stop())
        });
        let shortest =
            times.try_fold(Duration::MAX, |shortest, time| time.map(|time| time.min(shortest)));
        kept.into_iter().try_for_each(|(slot, buffer)| slot.replace(buffer))?;
        shortest
    }
}
