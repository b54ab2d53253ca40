//! Has TensorFlow lower a function to a graph, once it is in a form that XLA takes as meant.

mod accumulators;
mod draws;
mod formula;
mod meaning;

use itertools::Itertools;
use millstream_graph::{Graph, Program, TensorType};

use super::api::{Failure, Result};
use super::body::{Bodies, Body, Registered, argument_name};
use super::host::Staged;
use super::node::DataType;
use super::proto::NodeDef;
use super::value::Argument;

pub use formula::Formula;

/// A function in the form that XLA is given.
pub struct Lowering {
    registered: Registered,
    label: String,
    result_types: Vec<i32>,
}

pub struct Lowered {
    /// Its outputs are the function's results, then the new values of the donated parameters.
    pub program: Program,
    pub results: usize,
    /// The position of the argument for each parameter.
    pub parameters: Vec<usize>,
    /// The arguments that the program holds as constants, because shapes depend on their values.
    pub baked: Vec<usize>,
}

impl Lowering {
    pub fn new(bodies: &Bodies, types: &[TensorType]) -> Result<Self> {
        let Bodies { loops, mut main, label } = accumulators::made_static(bodies.clone());
        let result_types = main.result_types.clone();
        add_probes(&mut main, types);
        if main.results.is_empty() {
            return Err(Failure::internal("it has no arguments and no results"));
        }
        let mut main = meaning::adapted(&main);
        // XLA leaves constant results out of a module, unless they pass through an op of its own.
        for (position, (result, &data_type)) in
            main.results.iter_mut().zip(&main.result_types).enumerate()
        {
            let name = format!("millstream_result_{position}");
            let opaque = NodeDef::new(&name, "XlaSharding", &[result]);
            main.nodes.push(opaque.with("T", DataType(data_type)));
            *result = name;
        }
        let bodies = Bodies { loops: loops.iter().map(meaning::adapted).collect(), main, label };
        Ok(Self { registered: Registered::new(&bodies)?, result_types, label: bodies.label })
    }

    pub fn lower(&self, arguments: &[Argument]) -> Result<Lowered> {
        let staged = Staged::new(arguments)?;
        let module = self.registered.context.lower(self.registered.name(), &staged.handles())?;
        let mut program = millstream_import::read_hlo(&module)?;
        program.name.clone_from(&self.label);

        let results = self.result_types.len();
        let probes = results..results + arguments.len();
        let unexpected = || Failure::internal("TensorFlow lowered a function in an unknown way");
        if program.graph.outputs.len() != probes.end + program.donated.len() {
            return Err(unexpected());
        }
        let probes = program.graph.outputs.drain(probes).collect_vec();
        for (_, output) in &mut program.donated {
            *output = output.and_then(|output| output.checked_sub(arguments.len()));
        }
        let is_baked = |&position: &usize| !is_parameter(&program.graph, probes[position]);
        let is_variable =
            |&position: &usize| matches!(arguments[position], Argument::Variable { .. });
        let positions = || 0..arguments.len();
        let parameters =
            positions().filter(|each| is_variable(each) || !is_baked(each)).collect_vec();
        let types =
            program.graph.parameters().iter().map(|&each| Some(program.graph.ty(each).clone()));
        let given = program.graph.outputs[..results].iter();
        let given = given.map(|&result| DataType::of(program.graph.dtype(result)).0);
        if !types.eq(parameters.iter().map(|&position| arguments[position].tensor().ty()))
            || !given.eq(self.result_types.iter().copied())
        {
            return Err(unexpected());
        }
        let baked = positions().filter(is_baked).collect();
        Ok(Lowered { program, results, parameters, baked })
    }
}

fn is_parameter(graph: &Graph, value: millstream_graph::Value) -> bool {
    matches!(graph.node(value.node).op, millstream_graph::Op::Parameter(_))
}

/// Also returns each argument, which shows whether XLA took it as a parameter or as a constant.
fn add_probes(body: &mut Body, types: &[TensorType]) {
    let probe_name = |argument: &str| format!("{argument}_probe");
    let mut variables = rustc_hash::FxHashSet::default();
    let mut reads = Vec::new();
    for (position, ty) in types.iter().enumerate() {
        let mut result = argument_name(position);
        if body.argument_types[position] == DataType::RESOURCE.0 {
            let read = NodeDef::new(probe_name(&result), "ReadVariableOp", &[&result]);
            variables.insert(std::mem::replace(&mut result, read.name.clone()));
            reads.push(read.with("dtype", ty.dtype));
        }
        body.add_result(result, DataType::of(ty.dtype));
    }
    for node in &mut body.nodes {
        let used = node.inputs.iter().filter(|&input| variables.contains(input));
        let after_reads = used.map(|variable| format!("^{}", probe_name(variable))).collect_vec();
        node.inputs.extend(after_reads);
    }
    body.nodes.extend(reads);
}
