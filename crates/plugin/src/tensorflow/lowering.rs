//! Has TensorFlow lower a function to a graph, after closing the gaps between XLA's meaning of some
//! ops and that of their CPU kernels.

use itertools::Itertools;
use millstream_graph::{DType, Graph, Program, TensorType};

use super::api::{Failure, Result};
use super::body::{Bodies, Body, Registered, argument_name};
use super::host::Staged;
use super::node::DataType;
use super::ops::{Support, support};
use super::proto::{AttrValue, NodeDef};
use super::value::Argument;

/// Whether the device can compute a node, in a cluster if not alone.
pub fn is_compilable(node: &NodeDef) -> bool {
    let how = support(&node.op);
    let is_known = |data_type: DataType| {
        let is_list =
            data_type == DataType::VARIANT && (how == Some(Support::List) || node.op == "Identity");
        data_type.dtype().is_some() || data_type == DataType::RESOURCE || is_list
    };
    let differs = match &*node.op {
        "StatelessRandomUniformV2" => node.data_type("dtype").dtype() == Some(DType::F64),
        _ => false,
    };
    let ports = node.input_ports().into_iter().chain(node.output_ports());
    how.is_some_and(|how| how != Support::Host)
        && !differs
        && ports.map(|port| port.data_type).all(is_known)
}

/// A function in the form that XLA is given.
pub struct Lowering {
    registered: Registered,
    results: usize,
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
        let mut main = adapted(&bodies.main);
        let results = main.results.len();
        add_probes(&mut main, types);
        // XLA leaves constant results out of a module, unless they pass through an op of its own.
        for (position, (result, &data_type)) in
            main.results.iter_mut().zip(&main.result_types).enumerate()
        {
            let name = format!("millstream_result_{position}");
            let opaque = NodeDef::new(&name, "XlaSharding", &[result]);
            main.nodes.push(opaque.with("T", DataType(data_type)));
            *result = name;
        }
        let bodies = Bodies { loops: bodies.loops.iter().map(adapted).collect(), main };
        Ok(Self { registered: Registered::new(&bodies)?, results })
    }

    pub fn lower(&self, arguments: &[Argument]) -> Result<Lowered> {
        let staged = Staged::new(arguments)?;
        let module = self.registered.context.lower(self.registered.name(), &staged.handles())?;
        let mut program = millstream_import::read_hlo(&module)?;

        let probes = self.results..self.results + arguments.len();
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
        if !types.eq(parameters.iter().map(|&position| arguments[position].tensor().ty())) {
            return Err(unexpected());
        }
        let baked = positions().filter(is_baked).collect();
        Ok(Lowered { program, results: self.results, parameters, baked })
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

fn adapted(body: &Body) -> Body {
    let rename = |name: &str| format!("{name}_xla");
    let mut nodes = Vec::new();
    for node in body.nodes.iter().cloned() {
        let node = match &*node.op {
            "While" => ["cond", "body"].into_iter().fold(node, |node, attr| {
                let name = rename(&node.attr(attr).function.unwrap_or_default().name);
                node.with(attr, AttrValue::function(&name))
            }),
            "Cast" => wrapping_cast(node, &mut nodes),
            "SparseSoftmaxCrossEntropyWithLogits" => checked_labels(node, &mut nodes),
            "StatelessRandomUniformV2" => same_draws(node, &mut nodes),
            _ => node,
        };
        nodes.push(node);
    }
    Body { name: rename(&body.name), nodes, ..body.clone() }
}

/// Adds a node that helps `owner`, and returns its name.
fn helper(nodes: &mut Vec<NodeDef>, owner: &NodeDef, node: NodeDef) -> String {
    let name = format!("{}/millstream_{}", owner.name, node.name);
    nodes.push(NodeDef { name: name.clone(), ..node });
    name
}

fn cast(name: &str, input: &str, from: DType, to: DType) -> NodeDef {
    NodeDef::new(name, "Cast", &[input]).with("SrcT", from).with("DstT", to).with("Truncate", false)
}

/// A float that is out of a small integer type's range wraps on the CPU, where XLA saturates.
fn wrapping_cast(mut node: NodeDef, nodes: &mut Vec<NodeDef>) -> NodeDef {
    let types = node.data_type("SrcT").dtype().zip(node.data_type("DstT").dtype());
    let (from, wide) = match types.filter(|(from, _)| from.real().is_float()) {
        Some((from, DType::I8 | DType::U8 | DType::I16 | DType::U16)) => (from, DType::I32),
        Some((from, DType::U32)) => (from, DType::I64),
        _ => return node,
    };
    node.inputs[0] = helper(nodes, &node, cast("wide", &node.inputs[0], from, wide));
    node.with("SrcT", wide)
}

/// XLA gives NaN for a label that is out of range. An unused gather by it has `guard` check it.
fn checked_labels(mut node: NodeDef, nodes: &mut Vec<NodeDef>) -> NodeDef {
    let axis = helper(nodes, &node, NodeDef::scalar("axis", DType::I32, &1i32.to_ne_bytes()));
    let gather = NodeDef::new("check", "GatherV2", &[&node.inputs[0], &node.inputs[1], &axis])
        .with("Tparams", node.data_type("T"))
        .with("Tindices", node.data_type("Tlabels"))
        .with("Taxis", DType::I32)
        .with("batch_dims", 1);
    let gather = helper(nodes, &node, gather);
    node.inputs.push(format!("^{gather}"));
    node
}

/// Both draw the same bits, but the CPU makes a float of the lowest ones and XLA of the highest.
fn same_draws(node: NodeDef, nodes: &mut Vec<NodeDef>) -> NodeDef {
    let dtype = node.data_type("dtype").dtype().unwrap_or(DType::F32);
    let values = 1u32 << dtype.float_format().map_or(0, |format| format.mantissa_bits);
    let mut add = |helping| helper(nodes, &node, helping);
    let bits = NodeDef {
        name: "bits".into(),
        op: "StatelessRandomUniformFullIntV2".into(),
        ..node.clone()
    };
    let bits = add(bits.with("dtype", DType::U32));
    let mask = add(NodeDef::scalar("mask", DType::U32, &(values - 1).to_ne_bytes()));
    let low = add(NodeDef::new("low", "BitwiseAnd", &[&bits, &mask]).with("T", DType::U32));
    let count = add(cast("count", &low, DType::U32, DType::F32));
    let step = add(NodeDef::scalar("step", DType::F32, &(values as f32).recip().to_ne_bytes()));
    let draws = add(NodeDef::new("draws", "Mul", &[&count, &step]).with("T", DType::F32));
    cast(&node.name, &draws, DType::F32, dtype)
}
