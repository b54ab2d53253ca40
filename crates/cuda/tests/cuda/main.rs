//! Tests of the NVIDIA back end. Those that need a card use one if the machine has one.

mod assembly;
mod bytes;
mod card;
mod fourier;
mod irregular;
mod loops;
mod matrices;
mod programs;
mod simulator;
mod solver;
mod tensor_cores;

use millstream_compiler::{Options, Plan, Target};
use millstream_cuda::ptx::Architecture;
use millstream_graph::{Literal, Program};
use millstream_runtime::{Device, Error, Settings};
use millstream_testing::{run_on_device, skip, take_rank};

fn parse(body: &str) -> Program {
    let text = format!("mill 1\nprogram \"test\" {{\n{body}\n}}");
    text.parse().unwrap_or_else(|error| panic!("{error}\n{text}"))
}

fn compile(program: &Program, architecture: u32, multiprocessors: usize) -> Plan {
    compile_rank(program, architecture, multiprocessors, None)
}

/// With the schedule of this rank for each nest.
fn compile_rank(
    program: &Program,
    architecture: u32,
    multiprocessors: usize,
    rank: Option<usize>,
) -> Plan {
    let choose = rank.map(take_rank);
    let options =
        Options { verify: true, choose: choose.as_ref().map(|it| it as _), ..Options::default() };
    millstream_compiler::compile(program, &target(architecture, multiprocessors), &options).unwrap()
}

fn target(architecture: u32, multiprocessors: usize) -> Target {
    let kibibytes = match architecture {
        75 => 64,
        80 => 163,
        90 | 100 => 227,
        _ => 99,
    };
    let machine =
        millstream_cuda::machine(Architecture(architecture), multiprocessors, kibibytes << 10);
    Target { machine, libraries: None }
}

fn open_card(libraries: bool) -> Option<Device> {
    match millstream_cuda::open(&Settings { libraries, ..Settings::default() }, 0) {
        Err(Error::Unavailable(why)) => {
            skip(format!("on a card, as {why}"));
            None
        }
        opened => Some(opened.unwrap()),
    }
}

/// On a card if there is one, and otherwise on a simulated multiprocessor.
fn run(program: &Program, arguments: &[Literal]) -> Vec<Literal> {
    match open_card(false) {
        Some(card) => run_on_device(&card, program, arguments).unwrap(),
        None => simulator::run(&compile(program, 90, 1), arguments),
    }
}
