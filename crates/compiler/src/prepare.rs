//! Compiles a program as two plans: what depends only on its fixed parameters, and the rest.
//!
//! The schedulers treat those parameters as they treat a loop's invariants, so they pack and
//! transform weights in launches of their own. What the second plan needs of the first's work, and
//! of the fixed parameters themselves, lies in one block of persistent memory.

use itertools::Itertools;
use millstream_graph::{DType, Graph, Result, TensorType};
use millstream_kernel::Kernel;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::assemble::{empty_plan, place};
use crate::commands::{Commands, Compiled, Compiler, Kernels, Parameters};
use crate::nest::BufferId;
use crate::pipeline::optimize;
use crate::plan::{Base, Command, PlannedResult};
use crate::step::Buffers;
use crate::{Options, Plan, Target};

/// Every device binds memory at a multiple of this.
const ALIGNMENT: usize = 256;

/// Each plan's last parameter is the persistent memory, and each result reuses a parameter.
pub struct PreparedPlans {
    /// Takes the fixed parameters, and gives the persistent memory.
    pub initialization: Plan,
    /// Takes the other parameters, and gives the outputs.
    pub execution: Plan,
}

/// The graph's first parameters are the memory of its outputs, and its last `fixed` are fixed.
pub fn compile_prepared(
    name: &str,
    graph: Graph,
    fixed: usize,
    target: &Target,
    options: &Options,
) -> Result<PreparedPlans> {
    let graph = &optimize(graph, target, options)?;
    let mut compiler =
        Compiler { target, options, buffers: Buffers::default(), kernels: Kernels::default() };
    let types = graph.parameters().iter().map(|&value| graph.ty(value).clone()).collect_vec();
    let ids = types.iter().map(|ty| compiler.buffers.add(ty.bytes())).collect_vec();
    let (outputs, varying) = (graph.outputs.len(), ids.len() - fixed);
    let given_up = &(0..outputs).map(|output| (output, Some(output))).collect_vec();
    let invariant = (fixed > 0).then_some(&ids[varying..]);
    let Compiled { before, commands, outputs: homes, .. } =
        compiler.region(graph, &Parameters { buffers: &ids, given_up, invariant })?;
    let mut commands = [before, commands].concat();
    homes.iter().zip(&ids).for_each(|(&home, &own)| compiler.copy(home, own, &mut commands));
    let Compiler { mut buffers, kernels, .. } = compiler;
    let kernels = kernels.into_used(&mut commands);

    let (mut once, mut each_time, known) =
        split(commands, &kernels, &buffers, ids.split_at(varying));
    let (mut offsets, mut kept, mut bytes) = (FxHashMap::default(), FxHashMap::default(), 0);
    let mut keep = |&id: &BufferId| {
        if !known.contains(&id) {
            return id;
        }
        *kept.entry(id).or_insert_with(|| {
            let own = if ids.contains(&id) { buffers.add(buffers.bytes(id)) } else { id };
            once.extend(
                (own != id && buffers.bytes(id) > 0).then_some(Command::Copy { from: id, to: own }),
            );
            offsets.insert(own, bytes);
            bytes += buffers.bytes(own).next_multiple_of(ALIGNMENT);
            own
        })
    };
    each_time = each_time.iter().map(|command| command.map(&mut keep)).collect();

    let plan = |name: &str,
                commands: &Commands,
                own: std::ops::Range<usize>,
                written: Vec<usize>| {
        let parameters = [&types[own.clone()], &[TensorType::new(DType::U8, &[bytes])]].concat();
        let result = |&at: &usize| PlannedResult { ty: parameters[at].clone(), reuses: Some(at) };
        let results = written.iter().map(result).collect();
        let home = |id| match ids[own.clone()].iter().position(|&parameter| parameter == id) {
            Some(position) => Some((Base::Parameter(position), 0)),
            None => offsets.get(&id).map(|&offset| (Base::Parameter(own.len()), offset)),
        };
        let plan =
            Plan { results, donated: written, ..empty_plan(name, parameters, kernels.clone()) };
        place(plan, commands, &buffers, home, target, options)
    };
    Ok(PreparedPlans {
        initialization: plan(
            &format!("initialize {name}"),
            &once,
            varying..ids.len(),
            vec![fixed],
        )?,
        execution: plan(name, &each_time, 0..varying, (0..outputs).collect())?,
    })
}

/// The commands that run once, the others, and the buffers that are known after the first.
fn split(
    commands: Commands,
    kernels: &[Kernel],
    buffers: &Buffers,
    (varying, fixed): (&[BufferId], &[BufferId]),
) -> (Commands, Commands, FxHashSet<BufferId>) {
    let writers = commands.iter().flat_map(|command| writes(command, kernels)).counts();
    let mut known: FxHashSet<BufferId> = fixed.iter().copied().collect();
    let (once, each_time) = commands.into_iter().partition(|command| {
        let written = writes(command, kernels);
        let reads = || command.buffers().into_iter().filter(|id| !written.contains(id));
        let runs_once = matches!(command, Command::Launch(_))
            && reads().any(|id| known.contains(id))
            && reads().all(|id| known.contains(id) || buffers.constant(*id).is_some())
            && written.iter().all(|id| writers[id] == 1 && !varying.contains(id));
        known.extend(written.iter().filter(|_| runs_once));
        runs_once
    });
    (once, each_time, known)
}

/// All that a command may write.
fn writes(command: &Command<BufferId>, kernels: &[Kernel]) -> Vec<BufferId> {
    match command {
        Command::Launch(launch) => {
            let pairs = launch.buffers.iter().zip(&kernels[launch.kernel].buffers);
            pairs.filter(|(_, buffer)| buffer.written).map(|(&id, _)| id).collect()
        }
        Command::Library(call) => {
            call.outputs.iter().map(|(id, _)| *id).chain(call.scratch).collect()
        }
        _ => {
            let inner =
                command.blocks().into_iter().flatten().flat_map(|inner| writes(inner, kernels));
            inner.chain(command.buffers().into_iter().copied()).collect()
        }
    }
}
