//! The nodes that one kernel stands for, and their form as TensorFlow's functions.

use std::hash::{BuildHasher, RandomState};

use itertools::Itertools;
use prost::Message;
use rustc_hash::FxHashMap;

use super::api::{EagerContext, Result};
use super::node::{DataType, Port, split_input};
use super::proto::{ArgDef, FunctionDef, NodeDef, OpDef};

/// A function's body, and the conditions and bodies of the loops in it.
#[derive(Clone, PartialEq, Message)]
pub struct Bodies {
    #[prost(message, repeated, tag = 1)]
    pub loops: Vec<Body>,
    #[prost(message, required, tag = 2)]
    pub main: Body,
    /// What the user knows it as: the name of their function, or of the op.
    #[prost(string, tag = 3)]
    pub label: String,
}

/// Nodes name their inputs as in a graph, and arguments as `argument_name` does.
#[derive(Clone, PartialEq, Message)]
pub struct Body {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(int32, repeated, tag = 2)]
    pub argument_types: Vec<i32>,
    #[prost(message, repeated, tag = 3)]
    pub nodes: Vec<NodeDef>,
    #[prost(string, repeated, tag = 4)]
    pub results: Vec<String>,
    #[prost(int32, repeated, tag = 5)]
    pub result_types: Vec<i32>,
}

const ARGUMENT: &str = "millstream_argument_";

pub fn argument_name(position: usize) -> String {
    format!("{ARGUMENT}{position}")
}

pub fn argument_position(name: &str) -> Option<usize> {
    name.strip_prefix(ARGUMENT)?.parse().ok()
}

/// Unique among processes too, since a graph may be sent to a worker that makes names of its own.
pub fn unique_name(label: &str) -> String {
    format!("millstream_{label}_{:016x}", entropy())
}

/// Other bits on each call and in each process.
pub fn entropy() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

impl Body {
    pub fn new(label: &str) -> Self {
        Self { name: unique_name(label), ..Self::default() }
    }

    pub fn of_op(node: NodeDef) -> Self {
        let mut body = Self::new(&node.op);
        let inputs =
            node.input_ports().iter().map(|port| body.add_argument(port.data_type)).collect();
        for (output, port) in node.output_ports().iter().enumerate() {
            body.add_result(format!("{}:{output}", node.op), port.data_type);
        }
        body.add_node(NodeDef { name: node.op.clone(), inputs, ..node });
        body
    }

    /// Returns its name.
    pub fn add_argument(&mut self, data_type: DataType) -> String {
        self.argument_types.push(data_type.0);
        argument_name(self.argument_types.len() - 1)
    }

    /// Takes a node from a graph, and drops what tied it to that graph's devices.
    pub fn add_node(&mut self, mut node: NodeDef) {
        node.attrs.retain(|name, _| !name.starts_with('_'));
        self.nodes.push(NodeDef {
            device: String::new(),
            debug_info: None,
            full_type: None,
            ..node
        });
    }

    pub fn add_result(&mut self, tensor: String, data_type: DataType) {
        self.results.push(tensor);
        self.result_types.push(data_type.0);
    }

    fn definition(&self) -> FunctionDef {
        let outputs: FxHashMap<&str, Vec<Port>> =
            self.nodes.iter().map(|node| (&*node.name, node.output_ports())).collect();
        let rename = |input: &String| {
            let (node, output) = split_input(input);
            match output.and_then(|output| outputs.get(node)?.get(output)) {
                Some(Port { argument: (name, place), .. }) => format!("{node}:{name}:{place}"),
                None => input.clone(),
            }
        };
        let renamed = |node: &NodeDef| NodeDef {
            inputs: node.inputs.iter().map(rename).collect(),
            ..node.clone()
        };
        let arguments = |types: &[i32], name: fn(usize) -> String| {
            let define = |(position, &data_type)| ArgDef {
                name: name(position),
                data_type,
                ..ArgDef::default()
            };
            types.iter().enumerate().map(define).collect_vec()
        };
        let result_name = |position| format!("result_{position}");
        // These run even if no result depends on them.
        let has_effect = |node: &&NodeDef| node.uses_variables() || node.is_check();
        let effects = self.nodes.iter().filter(has_effect).map(|node| &node.name);
        let effects = effects.cloned().enumerate();
        let control_results: Vec<_> =
            effects.map(|(i, node)| (format!("effect_{i}"), node)).collect();
        FunctionDef {
            signature: OpDef {
                name: self.name.clone(),
                inputs: arguments(&self.argument_types, argument_name),
                outputs: arguments(&self.result_types, result_name),
                attrs: Vec::new(),
                is_stateful: true,
                control_outputs: control_results.iter().map(|(name, _)| name.clone()).collect(),
            },
            nodes: self.nodes.iter().map(renamed).collect(),
            results: (0..).map(result_name).zip(self.results.iter().map(rename)).collect(),
            control_results: control_results.into_iter().collect(),
        }
    }
}

/// Functions that the eager context has for as long as this lives.
pub struct Registered {
    pub context: &'static EagerContext,
    /// The last is the main one.
    names: Vec<String>,
}

impl Registered {
    pub fn new(bodies: &Bodies) -> Result<Self> {
        let mut registered = Self { context: EagerContext::get()?, names: Vec::new() };
        for body in bodies.loops.iter().chain([&bodies.main]) {
            registered.context.add_function(&body.definition().encode_to_vec())?;
            registered.names.push(body.name.clone());
        }
        Ok(registered)
    }

    pub fn name(&self) -> &str {
        self.names.last().map_or("", String::as_str)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        for name in &self.names {
            // A function that cannot be removed only takes up memory.
            let _ = self.context.remove_function(name);
        }
    }
}
