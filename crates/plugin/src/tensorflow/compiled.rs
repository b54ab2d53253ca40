//! A function compiled for one signature.

use std::sync::atomic::{AtomicBool, Ordering};

use itertools::Itertools;
use millstream::{Buffer, Executable};
use millstream_compiler::Options;
use millstream_compiler::passes::{remove_dead_code, simplify};
use millstream_graph::{Graph, Program, TensorType};
use millstream_runtime::Stream;
use rustc_hash::FxHashSet;

use super::api::Result;
use super::device::client;
use super::guard;
use super::lowering::Lowered;
use super::value::{Argument, Outcome, Value, on_device};

pub struct Compiled {
    executable: Executable,
    guard: Guard,
    /// The position of the argument for each parameter.
    parameters: Vec<usize>,
    results: usize,
    /// The position of the variable that each output after the results is the new value of.
    updated: Vec<usize>,
}

/// How a run learns of a fault, while no variable has been overwritten yet.
enum Guard {
    Unneeded,
    /// From a small program of its own, which runs first.
    Before {
        executable: Executable,
        /// The parameters that it takes. With none, it has only to pass once.
        used: Vec<usize>,
        /// A cluster's has one of its own, so that a step need not wait for the one before it.
        stream: Option<Stream>,
        has_passed: AtomicBool,
    },
    /// From one more output. Nothing is donated.
    Within,
}

impl Compiled {
    pub fn new(lowered: Lowered, is_cluster: bool) -> Result<Self> {
        let Lowered { mut program, results, parameters, .. } = lowered;
        let by_output = program.donated.iter().sorted_by_key(|(_, output)| output);
        let updated = by_output.map(|&(parameter, _)| parameters[parameter]).collect();
        let guard = Guard::new(&mut program, is_cluster)?;
        // Generic kernels take their sizes as arguments, and so serve an op's next shape too.
        let options = Options { generic: (!is_cluster).then_some(true), ..Options::default() };
        let executable = Executable::compile_with(&client().device, &program, options)?;
        Ok(Self { executable, guard, parameters, results, updated })
    }

    pub fn result_types(&self) -> impl Iterator<Item = &TensorType> {
        self.executable.results()[..self.results].iter().map(|result| &result.ty)
    }

    /// Gives nothing, and changes nothing, if there is a fault.
    pub fn run(&self, arguments: &[Argument]) -> Result<Option<Outcome>> {
        let passed = || self.parameters.iter().map(|&position| &arguments[position]);
        let mut buffers: Vec<_> =
            passed().map(|argument| on_device(argument.tensor())).try_collect()?;
        if self.guard.fails_before(&buffers)? {
            return Ok(None);
        }
        let is_borrowed = buffers.iter().any(Buffer::is_borrowed);
        let stream = client().device.default_stream()?;
        let mut donated = Vec::new();
        for (parameter, argument) in passed().enumerate() {
            if let Argument::Variable { value, is_unshared: true, .. } = argument
                && self.executable.donates(parameter)
                && let Some(buffer) = value.device_buffer()
            {
                // This leaves the run with the only handle, which lets it overwrite the memory.
                buffer.delete()?;
                donated.push(parameter);
            }
        }
        let mut execution =
            match self.executable.run_taking(&stream, &mut buffers, Default::default()) {
                Ok(execution) => execution,
                // Variables outlive a lack of memory.
                Err(error) => {
                    let restored = |parameter: usize| {
                        let ty = self.executable.parameters()[parameter].clone();
                        (
                            self.parameters[parameter],
                            Value::Computed(ty, buffers[parameter].clone()),
                        )
                    };
                    let updates = donated.into_iter().map(restored).collect();
                    return Ok(Some(Outcome { results: Err(error.into()), updates }));
                }
            };
        if matches!(self.guard, Guard::Within) && is_true(execution.results.pop())? {
            return Ok(None);
        }
        // The memory may be a NumPy array's or a reference variable's, which may change after this call.
        if is_borrowed {
            execution.done.wait()?;
        }
        let outputs = execution.results.into_iter().zip(self.executable.results());
        let mut values = outputs.map(|(buffer, of)| Value::Computed(of.ty.clone(), buffer));
        let results = Ok(values.by_ref().take(self.results).collect());
        Ok(Some(Outcome { results, updates: self.updated.iter().copied().zip(values).collect() }))
    }
}

impl Guard {
    fn new(program: &mut Program, is_cluster: bool) -> Result<Self> {
        if !guard::is_needed(&program.graph) {
            return Ok(Self::Unneeded);
        }
        let watched = guard::with_fault(&program.graph)?;
        let mut graph = watched.clone();
        graph.outputs.drain(..graph.outputs.len() - 1);
        let graph = remove_dead_code(simplify(remove_dead_code(graph)?)?)?;
        if graph.literal(graph.outputs[0]).is_some_and(|fault| fault.bits(0) == 0) {
            return Ok(Self::Unneeded);
        }
        if guard::is_costly(&graph) {
            program.graph = watched;
            program.donated.clear();
            return Ok(Self::Within);
        }
        let (graph, used) = without_unused_parameters(&graph)?;
        let program =
            Program { name: format!("{}_guard", program.name), graph, donated: Vec::new() };
        let executable = Executable::compile(&client().device, &program)?;
        let stream = is_cluster.then(|| client().device.new_stream()).transpose()?;
        Ok(Self::Before { executable, used, stream, has_passed: AtomicBool::new(false) })
    }

    fn fails_before(&self, buffers: &[Buffer]) -> Result<bool> {
        let Self::Before { executable, used, stream, has_passed } = self else { return Ok(false) };
        if used.is_empty() && has_passed.load(Ordering::Relaxed) {
            return Ok(false);
        }
        let stream = stream.clone().map_or_else(|| client().device.default_stream(), Ok)?;
        let arguments = used.iter().map(|&parameter| buffers[parameter].clone()).collect();
        let mut execution = executable.run_on(&stream, arguments, None)?;
        // Synchronizing clears the error, which would otherwise stick to the stream.
        let fails = is_true(execution.results.pop()).inspect_err(|_| drop(stream.synchronize()))?;
        has_passed.store(!fails, Ordering::Relaxed);
        Ok(fails)
    }
}

/// Also gives the old position of each parameter that remains.
fn without_unused_parameters(graph: &Graph) -> Result<(Graph, Vec<usize>)> {
    let inputs = graph.nodes().iter().flat_map(|node| &node.inputs);
    let inputs: FxHashSet<_> = inputs.chain(&graph.outputs).collect();
    let mut pruned = Graph::new();
    let argument = |old| match graph.ty(old).clone() {
        ty if inputs.contains(&old) => pruned.parameter(ty),
        ty => pruned.splat(ty, 0),
    };
    let arguments = graph.parameters().iter().copied().map(argument).collect_vec();
    pruned.outputs = pruned.inline(graph, &arguments)?;
    let used = graph.parameters().iter().positions(|old| inputs.contains(old)).collect();
    Ok((remove_dead_code(pruned)?, used))
}

fn is_true(flag: Option<Buffer>) -> Result<bool> {
    Ok(flag.map(|flag| flag.to_vec()).transpose()?.is_some_and(|bytes| bytes != [0]))
}
