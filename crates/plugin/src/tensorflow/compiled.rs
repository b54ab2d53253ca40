//! A function compiled for one signature.

use std::sync::atomic::{AtomicBool, Ordering};

use itertools::Itertools;
use millstream::{Buffer, Executable};
use millstream_compiler::passes::{remove_dead_code, simplify};
use millstream_graph::{Graph, Program, TensorType};

use super::api::Result;
use super::device::client;
use super::guard;
use super::lowering::Lowered;
use super::value::{Argument, Outcome, Value, is_borrowed, on_device};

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
        /// A guard that uses no parameter has only to pass once.
        is_constant: bool,
        has_passed: AtomicBool,
    },
    /// From one more output. Nothing is donated.
    Within,
}

impl Compiled {
    pub fn new(lowered: Lowered) -> Result<Self> {
        let Lowered { mut program, results, parameters, .. } = lowered;
        let by_output = program.donated.iter().sorted_by_key(|(_, output)| output);
        let updated = by_output.map(|&(parameter, _)| parameters[parameter]).collect();
        let guard = Guard::new(&mut program)?;
        let executable = Executable::compile(&client().device, &program)?;
        Ok(Self { executable, guard, parameters, results, updated })
    }

    pub fn result_types(&self) -> impl Iterator<Item = &TensorType> {
        self.executable.results()[..self.results].iter().map(|result| &result.ty)
    }

    /// Gives nothing, and changes nothing, if there is a fault.
    pub fn run(&self, arguments: &[Argument]) -> Result<Option<Outcome>> {
        let passed = || self.parameters.iter().map(|&position| &arguments[position]);
        let buffers: Vec<_> =
            passed().map(|argument| on_device(argument.tensor())).try_collect()?;
        if self.guard.fails_before(&buffers)? {
            return Ok(None);
        }
        for (parameter, argument) in passed().enumerate() {
            if let Argument::Variable { value, is_unshared: true, .. } = argument
                && self.executable.donates(parameter)
                && let Some(buffer) = value.device_buffer()
            {
                // This leaves the run with the only handle, which lets it overwrite the memory.
                buffer.delete()?;
            }
        }
        let mut execution = self.executable.run(buffers)?;
        if matches!(self.guard, Guard::Within) && is_true(execution.results.pop())? {
            return Ok(None);
        }
        // The memory may be a NumPy array's, which its owner is free to change after this call.
        if passed().any(|argument| is_borrowed(argument.tensor())) {
            execution.done.wait()?;
        }
        let outputs = execution.results.into_iter().zip(self.executable.results());
        let mut values = outputs.map(|(buffer, of)| Value::Computed(of.ty.clone(), buffer));
        let results = Ok(values.by_ref().take(self.results).collect());
        Ok(Some(Outcome { results, updates: self.updated.iter().copied().zip(values).collect() }))
    }
}

impl Guard {
    fn new(program: &mut Program) -> Result<Self> {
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
        let is_constant = !uses_parameters(&graph);
        let program =
            Program { name: format!("{}_guard", program.name), graph, donated: Vec::new() };
        let executable = Executable::compile(&client().device, &program)?;
        Ok(Self::Before { executable, is_constant, has_passed: AtomicBool::new(false) })
    }

    fn fails_before(&self, buffers: &[Buffer]) -> Result<bool> {
        let Self::Before { executable, is_constant, has_passed } = self else { return Ok(false) };
        if *is_constant && has_passed.load(Ordering::Relaxed) {
            return Ok(false);
        }
        let fails = is_true(executable.run(buffers.to_vec())?.results.pop())?;
        has_passed.store(!fails, Ordering::Relaxed);
        Ok(fails)
    }
}

fn uses_parameters(graph: &Graph) -> bool {
    let mut used = graph.nodes().iter().flat_map(|node| &node.inputs).chain(&graph.outputs);
    used.any(|value| matches!(graph.node(value.node).op, millstream_graph::Op::Parameter(_)))
}

fn is_true(flag: Option<Buffer>) -> Result<bool> {
    Ok(flag.map(|flag| flag.to_vec()).transpose()?.is_some_and(|bytes| bytes != [0]))
}
