//! Makes a plan of one nest alone for each of its schedules that a tuner may time.

use std::slice;

use itertools::Itertools;
use millstream_graph::Result;

use crate::assemble::{empty_plan, place};
use crate::commands::{Compiler, Kernels};
use crate::nest::BufferId;
use crate::plan::{Command, Launch};
use crate::schedule::{self, Schedule, Tunable};
use crate::step::Buffers;
use crate::{Options, Plan, Target};

impl Tunable {
    /// A plan for the nest's own schedule, and then one for each other that gives the same bits.
    ///
    /// Each is a single `Repeat` of one trip, with all its operands in the arena, where they may hold
    /// anything. They all have the same list of kernels.
    pub fn trials(&self, target: &Target) -> Result<Vec<Plan>> {
        // Nothing writes the operands, which a check of the memory plan would refuse.
        let options = &Options { verify: false, ..Options::default() };
        let mut compiler =
            Compiler { target, options, buffers: Buffers::default(), kernels: Kernels::default() };
        let operands = self.buffer_bytes.iter().map(|&it| compiler.buffers.add(it)).collect_vec();
        let others = self.alternatives(&target.machine).into_iter().map(|it| it.schedule);
        let schedules = [self.first.clone()].into_iter().chain(others);
        let bodies = schedules.map(|it| self.launches(&it, &operands, &mut compiler));
        let bodies: Vec<_> = bodies.try_collect()?;

        let kernels = compiler.kernels.list().iter().map(|it| (**it).clone()).collect_vec();
        // These are only there to keep the operands in places of their own throughout.
        let uses = operands.iter().map(|&id| Command::Copy { from: id, to: id }).collect_vec();
        let plans = bodies.into_iter().map(|body| {
            let commands = [&uses[..], &[Command::Repeat { count: 1, body }], &uses].concat();
            let plan = empty_plan("trial", Vec::new(), kernels.clone());
            let mut plan = place(plan, &commands, &compiler.buffers, |_| None, target, options)?;
            plan.commands.retain(|command| matches!(command, Command::Repeat { .. }));
            Ok(plan)
        });
        plans.collect()
    }

    /// Leaves out what would run once, before a loop around the nest.
    fn launches(
        &self,
        schedule: &Schedule,
        operands: &[BufferId],
        compiler: &mut Compiler,
    ) -> Result<Vec<Command<BufferId>>> {
        let (mut context, machine) = (self.context.clone(), &compiler.target.machine);
        let jobs = schedule::emit(slice::from_ref(&self.nest), machine, schedule, &mut context);
        let temporaries = context.temporaries().iter().map(|&bytes| compiler.buffers.add(bytes));
        let actual = operands.iter().copied().chain(temporaries).collect_vec();
        let repeated = context.invariant_jobs(&jobs).into_iter().zip(jobs).filter(|it| !it.0);
        let launches = repeated.map(|(_, job)| {
            let launch = compiler.numbered(job)?;
            let buffers = launch.buffers.iter().map(|id| actual[id.index()]).collect();
            Ok(Command::Launch(Launch { buffers, ..launch }))
        });
        launches.collect()
    }
}
