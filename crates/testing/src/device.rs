//! Runs a program on a device.

use std::cell::Cell;
use std::io::Write;
use std::sync::Arc;

use itertools::Itertools;
use millstream_compiler::{Candidate, Options, Target, Tunable};
use millstream_graph::{Literal, Program};
use millstream_runtime::{Device, DeviceKind, Executable, HostCall, Result};

use crate::Tolerance;

pub fn tolerance_of(device: &Device) -> Tolerance {
    Tolerance { tf32: device.info().kind == DeviceKind::Cuda }
}

/// Says that a test lacks its device, in a way that the test harness does not hide.
#[expect(clippy::explicit_write)]
pub fn skip(why: impl std::fmt::Display) {
    let test = std::thread::current();
    writeln!(std::io::stderr(), "skipped {}: {why}", test.name().unwrap_or_default()).unwrap();
}

/// Chooses the schedule of this rank for each nest, or else its last.
pub fn take_rank(rank: usize) -> impl Fn(&str, &[Candidate]) -> usize {
    move |_, candidates| rank.min(candidates.len() - 1)
}

/// Checks that `run` gives the same bits with each schedule that a tuner may take. Returns how many
/// others there are, for the nest that has the most.
pub fn check_tunable_bits(
    target: &Target,
    what: &str,
    run: impl Fn(Options) -> Vec<Literal>,
) -> usize {
    let with = |tune: &dyn Fn(Tunable) -> usize| {
        run(Options { verify: true, tune: Some(tune), ..Options::default() })
    };
    let others = Cell::new(0);
    let first = with(&|tunable| {
        others.set(others.get().max(tunable.trials(target).unwrap().len() - 1));
        0
    });
    for position in 1..=others.get() {
        assert!(with(&|_| position) == first, "trial {position} changes the bits of {what}");
    }
    others.get()
}

/// Compiles and runs a program whose host calls return their inputs.
pub fn run_on_device(
    device: &Device,
    program: &Program,
    arguments: &[Literal],
) -> Result<Vec<Literal>> {
    run_with(device, Options { verify: true, ..Options::default() }, program, arguments)
}

/// `run_on_device` with these options.
pub fn run_with(
    device: &Device,
    options: Options,
    program: &Program,
    arguments: &[Literal],
) -> Result<Vec<Literal>> {
    let executable = Executable::compile_with(device, program, options)?;
    let buffers = arguments.iter().map(|argument| device.upload(&argument.dense_bytes()));
    let echo = Arc::new(|call: HostCall<'_>| {
        for ((_, input), (_, output)) in call.inputs.into_iter().zip(call.outputs) {
            output.copy_from_slice(input);
        }
        Ok(())
    });
    let run = executable.run_on(&device.default_stream()?, buffers.try_collect()?, Some(echo))?;
    let results = run.results.iter().zip(executable.results());
    results.map(|(buffer, result)| Ok(Literal::new(result.ty.clone(), buffer.to_vec()?)?)).collect()
}
