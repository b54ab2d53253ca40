//! Raises loops of `Enter`, `Merge`, `Switch`, `NextIteration` and `Exit` nodes to `While` nodes,
//! which can be compiled whole. TensorFlow lowers its loops to the first form before Grappler runs.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::flow::{Edge, Flow};
use super::{Interface, is_on_device, task};
use crate::tensorflow::api::Result;
use crate::tensorflow::body::Body;
use crate::tensorflow::generator;
use crate::tensorflow::node::DataType;
use crate::tensorflow::obstacles::is_compilable;
use crate::tensorflow::proto::{AttrValue, NodeDef};

/// What stands behind each `While` node that was made here, by the node's name.
#[derive(Default)]
pub struct Raised(FxHashMap<String, RaisedLoop>);

struct RaisedLoop {
    frame: String,
    /// Those of the loops inside it, then its own condition and body.
    bodies: Vec<Body>,
}

/// The nodes of one loop, not counting those of the loops inside it.
#[derive(Default)]
struct Frame {
    name: String,
    enters: Vec<usize>,
    inside: Vec<usize>,
}

/// The parts of a frame, by what they do.
struct Loop {
    /// The `Enter` of each carried value, then those of the values that stay the same.
    enters: Vec<usize>,
    /// The `NextIteration` of each carried value.
    next: Vec<usize>,
    predicate: usize,
    /// The position in `enters` of the value that each structural node passes on.
    state: FxHashMap<usize, usize>,
    exits: Vec<(usize, usize)>,
    work: Vec<usize>,
}

impl Raised {
    /// Raises, from the inside out, each loop that holds only compilable nodes and is not `kept`.
    pub fn all(
        mut nodes: Vec<NodeDef>,
        interface: &Interface,
        kept: &FxHashSet<String>,
    ) -> Result<(Vec<NodeDef>, Self)> {
        let mut raised = Self::default();
        while nodes.iter().any(|node| node.op == "LoopCond") {
            let flow = Flow::new(nodes)?;
            let (mut added, mut removed) = (Vec::new(), FxHashSet::default());
            for frame in frames(&flow).into_iter().filter(|frame| !kept.contains(&frame.name)) {
                if let Some(found) = Loop::find(&flow, &frame, interface, &raised) {
                    added.extend(raised.add(&flow, &found, frame.name));
                    removed.extend(frame.enters.into_iter().chain(frame.inside));
                }
            }
            let others = flow.nodes.into_iter().enumerate().filter(|(at, _)| !removed.contains(at));
            nodes = others.map(|(_, node)| node).chain(added).collect();
            if removed.is_empty() {
                break;
            }
        }
        Ok((nodes, raised))
    }

    pub fn frame_of(&self, node: &NodeDef) -> Option<&str> {
        self.0.get(&node.name).map(|raised| &*raised.frame)
    }

    /// The bodies that a node needs.
    pub fn bodies_of(&self, node: &NodeDef) -> &[Body] {
        self.0.get(&node.name).map_or(&[], |raised| &raised.bodies)
    }

    pub fn is_compilable(&self, node: &NodeDef) -> bool {
        // These have no kernel for lists here, so they were placed on the CPU in any case.
        let is_list_sum =
            ["AddN", "ZerosLike"].contains(&&*node.op) && node.data_type("T") == DataType::VARIANT;
        (is_on_device(node) || is_list_sum)
            // Its generator lives in its kernel.
            && !generator::is_needed(node)
            && (self.0.contains_key(&node.name) || is_compilable(node))
    }

    /// Returns the nodes that replace the loop's.
    fn add(&mut self, flow: &Flow, found: &Loop, frame: String) -> Vec<NodeDef> {
        let types = found.enters.iter().map(|&enter| flow.input_types[enter][0]).collect_vec();
        let is_open = |node| !found.state.contains_key(&node);
        let decides = flow.ancestors(vec![found.predicate], is_open);
        let mut condition = found.body(flow, "condition", &types, |node| decides[node]);
        let predicate = found.name(flow, flow.inputs[found.predicate][0]);
        condition.add_result(predicate, flow.input_types[found.predicate][0]);

        let mut body = found.body(flow, "loop", &types, |_| true);
        for (position, &data_type) in types.iter().enumerate() {
            let unchanged = Edge { source: found.enters[position], output: Some(0) };
            let next = found.next.get(position).map_or(unchanged, |&next| flow.inputs[next][0]);
            body.add_result(found.name(flow, next), data_type);
        }

        let name = format!("{}/millstream_while", flow.nodes[found.predicate].name);
        let edges = found.enters.iter().flat_map(|&enter| &flow.inputs[enter]);
        let (values, controls): (Vec<Edge>, Vec<Edge>) =
            edges.partition(|edge| edge.output.is_some());
        let inputs = values.into_iter().chain(controls.into_iter().unique());
        let device = flow.nodes[found.predicate].device.clone();
        let node = NodeDef {
            inputs: inputs.map(|edge| flow.name(edge)).collect(),
            ..NodeDef::new(&name, "While", &[])
        }
        .with("T", AttrValue::types(types.iter().copied()))
        .with("cond", AttrValue::function(&condition.name))
        .with("body", AttrValue::function(&body.name))
        .with("output_shapes", AttrValue::types([]))
        .with("parallel_iterations", flow.nodes[found.enters[0]].attr("parallel_iterations"));
        let exits = found.exits.iter().map(|&(exit, position)| {
            let result = format!("{name}:{position}");
            NodeDef::new(&flow.nodes[exit].name, "Identity", &[&result]).with("T", types[position])
        });
        let nodes = [node].into_iter().chain(exits);
        let nodes = nodes.map(|node| NodeDef { device: device.clone(), ..node }).collect();

        let inner = found.work.iter().flat_map(|&node| self.bodies_of(&flow.nodes[node]));
        let bodies = inner.cloned().chain([condition, body]).collect();
        self.0.insert(name, RaisedLoop { frame, bodies });
        nodes
    }
}

fn frames(flow: &Flow) -> Vec<Frame> {
    let (mut frames, mut parents) = (Vec::<Frame>::new(), Vec::new());
    let mut numbers = FxHashMap::default();
    // The frame of each node's results.
    let mut result_frames: Vec<Option<usize>> = Vec::new();
    for node in flow.positions() {
        let own = flow.earlier_inputs(node).find_map(|edge| result_frames[edge.source]);
        if let Some(own) = own {
            frames[own].inside.push(node);
        }
        result_frames.push(match flow.op(node) {
            "Enter" => {
                let name = flow.nodes[node].attr("frame_name").string.unwrap_or_default();
                let name = String::from_utf8_lossy(&name).into_owned();
                let entered = *numbers.entry((own, name.clone())).or_insert_with(|| {
                    frames.push(Frame { name, ..Frame::default() });
                    parents.push(own);
                    frames.len() - 1
                });
                frames[entered].enters.push(node);
                Some(entered)
            }
            "Exit" => own.and_then(|own| parents[own]),
            _ => own,
        });
    }
    frames
}

impl Loop {
    /// Nothing, if the frame holds anything but a plain loop of compilable nodes.
    fn find(flow: &Flow, frame: &Frame, interface: &Interface, raised: &Raised) -> Option<Self> {
        let with_op =
            |op| frame.inside.iter().copied().filter(move |&node| flow.nodes[node].op == op);
        let predicate = with_op("LoopCond").exactly_one().ok()?;
        let (mut enters, mut next, mut state) = (Vec::new(), Vec::new(), FxHashMap::default());
        let is_constant = |enter: usize| flow.nodes[enter].attr("is_constant").bool == Some(true);
        for merge in with_op("Merge") {
            let sources = flow.inputs[merge].iter().map(|edge| edge.source);
            let (enter, back) =
                sources.sorted_by_key(|&node| flow.op(node) != "Enter").collect_tuple()?;
            let is_carried = flow.op(enter) == "Enter" && flow.op(back) == "NextIteration";
            if !is_carried
                || is_constant(enter)
                || flow.output_types[merge][0] == DataType::RESOURCE
            {
                return None;
            }
            state.extend([(merge, enters.len()), (back, enters.len())]);
            enters.push(enter);
            next.push(back);
        }
        for &enter in frame.enters.iter().filter(|&&enter| is_constant(enter)) {
            state.insert(enter, enters.len());
            enters.push(enter);
        }
        for switch in with_op("Switch") {
            let [value, by, ..] = flow.inputs[switch][..] else { return None };
            let position = *state.get(&value.source).filter(|_| by.source == predicate)?;
            state.insert(switch, position);
        }
        let exit = |exit: usize| {
            let from = flow.inputs[exit].first().filter(|edge| flow.op(edge.source) == "Switch")?;
            Some((exit, *state.get(&from.source)?))
        };
        let exits: Vec<_> = with_op("Exit").map(exit).collect::<Option<_>>()?;

        let is_structure =
            |node| node == predicate || state.contains_key(&node) || flow.op(node) == "Exit";
        let work = frame.inside.iter().copied().filter(|&node| !is_structure(node)).collect_vec();
        let is_plain_use = |edge: &Edge| match flow.op(edge.source) {
            "Switch" => edge.output != Some(0),
            "Merge" => edge.output != Some(1),
            "Enter" => state.contains_key(&edge.source),
            _ => edge.source != predicate || edge.output.is_none(),
        };
        let is_plain = |&node: &usize| flow.inputs[node].iter().all(is_plain_use);
        let is_usable = |&enter: &usize| {
            let data_type = flow.input_types[enter][0];
            flow.nodes[enter].op == "Enter"
                && (data_type.dtype().is_some()
                    || [DataType::RESOURCE, DataType::VARIANT].contains(&data_type))
        };
        let is_named =
            |&node: &usize| flow.op(node) != "Exit" && interface.names(&flow.nodes[node]);
        let decides = flow.ancestors(vec![predicate], |node| !state.contains_key(&node));
        let writes_to_decide = |&node: &usize| {
            decides[node] && flow.nodes[node].uses_variables() && flow.op(node) != "ReadVariableOp"
        };
        let can_raise = enters.len() == frame.enters.len()
            && is_on_device(&flow.nodes[predicate])
            && enters.iter().all(is_usable)
            && work.iter().all(|&node| raised.is_compilable(&flow.nodes[node]))
            && work.iter().all(|&node| task(&flow.nodes[node]) == task(&flow.nodes[predicate]))
            && work.iter().chain(&next).all(is_plain)
            && !work.iter().any(writes_to_decide)
            && !frame.inside.iter().chain(&enters).any(is_named);
        can_raise.then_some(Self { enters, next, predicate, state, exits, work })
    }

    /// How a node of the condition or the body refers to a value.
    fn name(&self, flow: &Flow, edge: Edge) -> String {
        let argument = self.state.get(&edge.source).copied();
        argument.map_or_else(|| flow.name(edge), crate::tensorflow::body::argument_name)
    }

    fn body(
        &self,
        flow: &Flow,
        label: &str,
        types: &[DataType],
        has: impl Fn(usize) -> bool,
    ) -> Body {
        let mut body = Body::new(label);
        types.iter().for_each(|&data_type| drop(body.add_argument(data_type)));
        let is_work = |node| node != self.predicate && !self.state.contains_key(&node);
        for &node in self.work.iter().filter(|&&node| has(node)) {
            let edges = flow.inputs[node]
                .iter()
                .filter(|edge| edge.output.is_some() || is_work(edge.source));
            let inputs = edges.map(|&edge| self.name(flow, edge)).collect();
            body.add_node(NodeDef { inputs, ..flow.nodes[node].clone() });
        }
        body
    }
}
