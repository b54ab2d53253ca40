//! A TensorFlow graph with its edges resolved and its nodes in order.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{Interface, is_on_device};
use crate::tensorflow::api::{Failure, Result};
use crate::tensorflow::node::{DataType, split_input};
use crate::tensorflow::proto::NodeDef;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Edge {
    pub source: usize,
    /// Absent for a control edge.
    pub output: Option<usize>,
}

/// Each node comes after its inputs, except that a loop's `Merge` comes before its `NextIteration`.
pub struct Flow {
    pub nodes: Vec<NodeDef>,
    pub inputs: Vec<Vec<Edge>>,
    pub input_types: Vec<Vec<DataType>>,
    pub output_types: Vec<Vec<DataType>>,
}

impl Flow {
    pub fn new(nodes: Vec<NodeDef>) -> Result<Self> {
        let order = order(&nodes, &edges(&nodes)?)?;
        let mut nodes = nodes.into_iter().map(Some).collect_vec();
        let nodes = order.into_iter().filter_map(|position| nodes[position].take()).collect_vec();
        let types = |ports: fn(&NodeDef) -> Vec<crate::tensorflow::node::Port>| {
            let of_node = |node| ports(node).iter().map(|port| port.data_type).collect();
            nodes.iter().map(of_node).collect()
        };
        Ok(Self {
            inputs: edges(&nodes)?,
            input_types: types(NodeDef::input_ports),
            output_types: types(NodeDef::output_ports),
            nodes,
        })
    }

    pub fn positions(&self) -> std::ops::Range<usize> {
        0..self.nodes.len()
    }

    /// The op, where those for reference variables count as the plain ones.
    pub fn op(&self, node: usize) -> &str {
        control_flow_op(&self.nodes[node])
    }

    /// A node's inputs, without the edge that closes a loop.
    pub fn earlier_inputs(&self, node: usize) -> impl Iterator<Item = Edge> + Clone {
        self.inputs[node].iter().copied().filter(move |edge| edge.source < node)
    }

    /// How a node's input refers to an edge's source.
    pub fn name(&self, edge: Edge) -> String {
        let name = &self.nodes[edge.source].name;
        edge.output.map_or_else(|| format!("^{name}"), |output| format!("{name}:{output}"))
    }

    /// Marks the nodes that `roots` depend on, looking behind only those that `is_open` accepts.
    pub fn ancestors(&self, mut roots: Vec<usize>, is_open: impl Fn(usize) -> bool) -> Vec<bool> {
        let mut is_reached = vec![false; self.nodes.len()];
        while let Some(node) = roots.pop() {
            if !std::mem::replace(&mut is_reached[node], true) && is_open(node) {
                roots.extend(self.inputs[node].iter().map(|edge| edge.source));
            }
        }
        is_reached
    }
}

fn control_flow_op(node: &NodeDef) -> &str {
    node.op.strip_prefix("Ref").unwrap_or(&node.op)
}

fn edges(nodes: &[NodeDef]) -> Result<Vec<Vec<Edge>>> {
    let positions: FxHashMap<&str, usize> = nodes.iter().map(|node| &*node.name).zip(0..).collect();
    let edge = |input: &String| {
        let (name, output) = split_input(input);
        let source =
            positions.get(name).ok_or_else(|| Failure::internal(format!("no node {name}")));
        Ok(Edge { source: *source?, output })
    };
    nodes.iter().map(|node| node.inputs.iter().map(edge).collect()).collect()
}

fn order(nodes: &[NodeDef], inputs: &[Vec<Edge>]) -> Result<Vec<usize>> {
    let mut waiting = vec![0; nodes.len()];
    let mut users = vec![Vec::new(); nodes.len()];
    for (node, edges) in inputs.iter().enumerate() {
        for edge in
            edges.iter().filter(|edge| control_flow_op(&nodes[edge.source]) != "NextIteration")
        {
            waiting[node] += 1;
            users[edge.source].push(node);
        }
    }
    let mut order = waiting.iter().positions(|&count| count == 0).collect_vec();
    let mut done = 0;
    while let Some(&node) = order.get(done) {
        for &user in &users[node] {
            waiting[user] -= 1;
            if waiting[user] == 0 {
                order.push(user);
            }
        }
        done += 1;
    }
    (order.len() == nodes.len()).then_some(order).ok_or_else(|| Failure::internal("a cyclic graph"))
}

/// Lets nodes use a variable's handle itself instead of a copy, so that one variable is one argument
/// of a cluster. The copy remains as a `NoOp`, for the order that it imposes.
pub fn bypass_handle_copies(nodes: Vec<NodeDef>, interface: &Interface) -> Result<Vec<NodeDef>> {
    let flow = Flow::new(nodes)?;
    let mut originals: Vec<Option<Edge>> = vec![None; flow.nodes.len()];
    let mut nodes = Vec::new();
    for (position, node) in flow.nodes.iter().enumerate() {
        let mut node = node.clone();
        for (input, edge) in flow.inputs[position].iter().enumerate() {
            if let Some(original) = originals[edge.source].filter(|_| edge.output.is_some()) {
                node.inputs[input] = flow.name(original);
                node.inputs.push(flow.name(Edge { output: None, ..*edge }));
            }
        }
        // A control edge cannot tell the outputs of a `Switch` apart.
        if let ("Identity", [DataType::RESOURCE], [copied, ..]) =
            (&*node.op, &flow.input_types[position][..], &flow.inputs[position][..])
            && !flow.op(copied.source).contains("Switch")
            && is_on_device(&node)
            && !interface.names(&node)
        {
            let original = originals[copied.source].unwrap_or(*copied);
            originals[position] = Some(original);
            node.inputs[0] = flow.name(Edge { output: None, ..original });
            node =
                NodeDef { op: "NoOp".into(), attrs: Default::default(), full_type: None, ..node };
        }
        nodes.push(node);
    }
    Ok(nodes)
}
