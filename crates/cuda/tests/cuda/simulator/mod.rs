//! Runs plans for an NVIDIA card without one, so that tensor-core schedules are tested everywhere.
//!
//! A group's threads move in step. Stray or misaligned accesses and races in shared memory panic.

mod group;
mod scalars;
mod shared;
mod tensor;

use millstream_compiler::Plan;
use millstream_compiler::plan::{Base, Command, Span};
use millstream_graph::Literal;
use millstream_kernel::Kernel;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

/// What memory holds before it is written: a NaN in every float type.
const POISON: u8 = 0xff;

struct Card(FxHashMap<Base, Vec<u8>>);

pub fn run(plan: &Plan, arguments: &[Literal]) -> Vec<Literal> {
    let mut card = Card(FxHashMap::from_iter([(Base::Arena, vec![POISON; plan.arena_bytes])]));
    for (i, argument) in arguments.iter().enumerate() {
        card.0.insert(Base::Parameter(i), argument.dense_bytes().to_vec());
    }
    for (i, constant) in plan.constants.iter().enumerate() {
        card.0.insert(Base::Constant(i), constant.to_vec());
    }
    for (i, result) in plan.results.iter().enumerate() {
        card.0.insert(Base::Result(i), vec![POISON; result.ty.bytes()]);
    }
    card.run(plan, &plan.commands);
    let results = plan.results.iter().enumerate().map(|(i, result)| {
        let bytes = &card.0[&result.reuses.map_or(Base::Result(i), Base::Parameter)];
        Literal::new(result.ty.clone(), &bytes[..result.ty.bytes()]).unwrap()
    });
    results.collect()
}

/// What the buffers hold after one launch.
pub fn launch(
    kernel: &Kernel,
    groups: u64,
    arguments: &[i64],
    buffers: Vec<Vec<u8>>,
) -> Vec<Vec<u8>> {
    let buffers = Mutex::new(buffers);
    let run = |number| group::run(kernel, number, arguments, buffers.lock());
    if kernel.is_cooperative() {
        std::thread::scope(|scope| {
            (0..groups).for_each(|number| _ = scope.spawn(move || run(number)))
        });
    } else {
        (0..groups).for_each(run);
    }
    buffers.into_inner()
}

impl Card {
    fn bytes(&mut self, span: Span) -> &mut [u8] {
        &mut self.0.get_mut(&span.base).unwrap()[span.offset..][..span.bytes]
    }

    fn run(&mut self, plan: &Plan, commands: &[Command]) {
        for command in commands {
            match command {
                Command::Launch(launch) => {
                    let kernel = &plan.kernels[launch.kernel];
                    let buffers = launch.buffers.iter().map(|&span| self.bytes(span).to_vec());
                    let buffers =
                        self::launch(kernel, launch.groups, &launch.arguments, buffers.collect());
                    for (i, _) in kernel.buffers.iter().enumerate().filter(|(_, it)| it.written) {
                        self.bytes(launch.buffers[i]).copy_from_slice(&buffers[i]);
                    }
                }
                Command::Copy { from, to } => {
                    let bytes = self.bytes(*from).to_vec();
                    self.bytes(*to).copy_from_slice(&bytes);
                }
                Command::Repeat { count, body } => (0..*count).for_each(|_| self.run(plan, body)),
                other => panic!("the simulator does not run {other:?}"),
            }
        }
    }
}
