//! Runs a program on another device, when it needs a type that its own lacks.

use millstream_compiler::Plan;
use millstream_compiler::plan::{Base, PlannedResult};

use crate::backend::{Backend, Queue, Run};
use crate::{Executable, Result};

/// A plan with the same parameters and results, and nothing to do.
pub(crate) fn shell_of(plan: Plan) -> Plan {
    let fresh = |result| PlannedResult { reuses: None, ..result };
    Plan {
        results: plan.results.into_iter().map(fresh).collect(),
        donated: Vec::new(),
        constants: Vec::new(),
        arena_bytes: 0,
        kernels: Vec::new(),
        commands: Vec::new(),
        ..plan
    }
}

/// Carries a shell's arguments from `backend` to the stand-in, and its results back.
pub(crate) fn run(
    stand_in: &Executable,
    backend: &dyn Backend,
    queue: &mut dyn Queue,
    run: &Run<'_>,
) -> Result<()> {
    queue.fence()?.map_or(Ok(()), |fence| fence.wait())?;
    let (device, mut arguments) = (stand_in.device(), Vec::new());
    for (index, ty) in stand_in.parameters().iter().enumerate() {
        let (from, mut outcome) = (run.memory(Base::Parameter(index)), Ok(()));
        arguments.push(device.upload_with(ty.bytes(), |to| outcome = backend.read(from, 0, to))?);
        outcome?;
    }
    let execution = stand_in.run_on(&device.default_stream()?, arguments, run.host.cloned())?;
    execution.done.wait()?;
    execution.results.iter().enumerate().try_for_each(|(index, result)| {
        backend.write(run.memory(Base::Result(index)), &result.to_vec()?)
    })
}
