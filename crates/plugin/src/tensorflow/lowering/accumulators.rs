//! Outside `jit_compile`, a loop saves what its gradient needs in lists that XLA cannot take: they
//! may have no capacity, and may hold shapes, which XLA must know when it compiles.

use itertools::Itertools;
use millstream_graph::DType;
use rustc_hash::FxHashMap;

use super::meaning::{cast, helper, int32};
use crate::tensorflow::body::{Bodies, Body, argument_name, argument_position};
use crate::tensorflow::node::split_input;
use crate::tensorflow::proto::NodeDef;

/// How many ops deep the computation of a loop's limit may be.
const MAX_LIMIT_DEPTH: usize = 6;

/// A body whose nodes can be looked up by name.
struct Indexed {
    body: Body,
    positions: FxHashMap<String, usize>,
}

pub fn made_static(bodies: Bodies) -> Bodies {
    let index = |body: Body| {
        let positions = body.nodes.iter().map(|node| node.name.clone()).zip(0..).collect();
        (body.name.clone(), Indexed { body, positions })
    };
    let mut loops: FxHashMap<_, _> = bodies.loops.into_iter().map(index).collect();
    let (_, mut main) = index(bodies.main);
    let whiles = main.body.nodes.iter().positions(|node| node.op == "While").collect_vec();
    for &position in &whiles {
        give_capacity(&mut main, position, &loops);
    }
    for &position in &whiles {
        for input in 0..main.body.nodes[position].input_ports().len() {
            pass_shape(&mut main, position, input, &mut loops);
        }
    }
    Bodies {
        loops: loops.into_values().map(|each| each.body).collect(),
        main: main.body,
        label: bodies.label,
    }
}

impl Indexed {
    /// The name and the output of the node or the argument that a tensor is a copy of.
    fn origin<'a>(&'a self, mut tensor: &'a str) -> (&'a str, Option<usize>) {
        loop {
            match self.positions.get(split_input(tensor).0).map(|&at| &self.body.nodes[at]) {
                Some(copy) if copy.op == "Identity" => tensor = &copy.inputs[0],
                _ => return split_input(tensor),
            }
        }
    }

    fn producer(&self, tensor: &str) -> Option<(usize, &NodeDef)> {
        self.positions.get(self.origin(tensor).0).map(|&at| (at, &self.body.nodes[at]))
    }

    /// The comparison of a counter with its limit, among those that must all hold for `predicate`.
    fn comparison(&self, predicate: &str) -> Option<&NodeDef> {
        let (_, node) = self.producer(predicate)?;
        match &*node.op {
            "Less" | "LessEqual" => Some(node),
            "LogicalAnd" => node.inputs[..2].iter().find_map(|each| self.comparison(each)),
            _ => None,
        }
    }

    /// Computes here the value that a tensor of a loop's condition has before the first iteration.
    fn first_value(
        &mut self,
        owner: &NodeDef,
        condition: &Self,
        tensor: &str,
        depth: usize,
    ) -> Option<String> {
        let (name, output) = condition.origin(tensor);
        if let Some(argument) = argument_position(name) {
            return Some(owner.inputs[argument].clone());
        }
        let (_, node) = condition.producer(tensor).filter(|(_, node)| !node.uses_variables())?;
        let depth = depth.checked_sub(1)?;
        let inputs = node.inputs.iter().filter(|input| !input.starts_with('^'));
        let inputs = inputs.map(|input| self.first_value(owner, condition, input, depth));
        let inputs = inputs.collect::<Option<_>>()?;
        let name = format!("first_{}", self.body.nodes.len());
        Some(format!("{}:{}", self.add(owner, NodeDef { name, inputs, ..node.clone() }), output?))
    }

    /// Adds a node, and returns its name.
    fn add(&mut self, owner: &NodeDef, node: NodeDef) -> String {
        let name = helper(&mut self.body.nodes, owner, node);
        self.positions.insert(name.clone(), self.body.nodes.len() - 1);
        name
    }

    /// Gives a loop a list of its own, as the list that it has but with one other input.
    fn replace_list(
        &mut self,
        position: usize,
        input: usize,
        changed: usize,
        value: &str,
    ) -> Option<()> {
        let owner = self.body.nodes[position].clone();
        let mut list = self.producer(&owner.inputs[input])?.1.clone();
        list.name = format!("list_{input}_{changed}");
        list.inputs[changed] = value.into();
        self.body.nodes[position].inputs[input] = self.add(&owner, list);
        Some(())
    }
}

fn function_of(node: &NodeDef, attr: &str) -> String {
    node.attr(attr).function.unwrap_or_default().name
}

/// Bounds the lists of a loop that counts up to a limit. A bound that is too low trips the guard.
fn give_capacity(
    main: &mut Indexed,
    position: usize,
    loops: &FxHashMap<String, Indexed>,
) -> Option<()> {
    let node = main.body.nodes[position].clone();
    let is_unbounded = |input: &String| {
        let (_, list) = main.producer(input).filter(|(_, list)| list.op == "EmptyTensorList")?;
        let capacity = main.producer(&list.inputs[1])?.1.attr("value").tensor?;
        Some(capacity.int32s == [-1] || capacity.contents == (-1i32).to_ne_bytes())
    };
    let inputs = node.inputs.iter().take(node.input_ports().len());
    let unbounded = inputs.positions(|input| is_unbounded(input) == Some(true)).collect_vec();
    let condition = loops.get(&function_of(&node, "cond")).filter(|_| !unbounded.is_empty())?;
    let less = condition.comparison(&condition.body.results[0])?;
    let dtype = less.data_type("T").dtype().filter(|dtype| dtype.is_integer())?;
    let start = &main.first_value(&node, condition, &less.inputs[0], MAX_LIMIT_DEPTH)?;
    let limit = main.first_value(&node, condition, &less.inputs[1], MAX_LIMIT_DEPTH)?;
    let mut add = |helping| main.add(&node, helping);
    let span = add(NodeDef::new("span", "Sub", &[&limit, start]).with("T", dtype));
    let (mut trips, one) = (add(cast("trips", &span, dtype, DType::I32)), add(int32("one", 1)));
    if less.op == "LessEqual" {
        trips = add(NodeDef::new("inclusive", "AddV2", &[&trips, &one]).with("T", DType::I32));
    }
    let capacity = add(NodeDef::new("capacity", "Maximum", &[&trips, &one]).with("T", DType::I32));
    unbounded.into_iter().try_for_each(|input| main.replace_list(position, input, 1, &capacity))
}

/// Where this loop pops shapes or sizes that an earlier one pushed, has the earlier push tensors of
/// those shapes, and this one measure them. Nothing reads the tensors, so they are never made.
fn pass_shape(
    main: &mut Indexed,
    position: usize,
    input: usize,
    loops: &mut FxHashMap<String, Indexed>,
) -> Option<()> {
    let list = &main.body.nodes[position].inputs[input];
    let (earlier, forward) = main.producer(list).filter(|(_, node)| node.op == "While")?;
    let slot = main.origin(list).1?;
    main.producer(&forward.inputs[slot]).filter(|(_, list)| list.op == "EmptyTensorList")?;
    let names = [forward, &main.body.nodes[position]].map(|node| function_of(node, "body"));
    let [Some(pusher), Some(popper)] = loops.get_disjoint_mut([&names[0], &names[1]]) else {
        return None;
    };
    let (push_at, push) = pusher.producer(&pusher.body.results[slot])?;
    let (pop_at, pop) = popper.producer(&popper.body.results[input])?;
    let is_pair = (&*push.op, &*pop.op) == ("TensorListPushBack", "TensorListPopBack")
        && pusher.origin(&push.inputs[0]).0 == argument_name(slot)
        && popper.origin(&pop.inputs[0]).0 == argument_name(input)
        && push.data_type("element_dtype").dtype() == Some(DType::I32);
    let measure = match &*pusher.producer(push.inputs.get(1).filter(|_| is_pair)?)?.1.op {
        "Shape" | "ShapeN" | "TensorListElementShape" => "Shape",
        "Rank" | "Size" | "TensorListLength" => "Size",
        _ => return None,
    };
    let (push, mut pop, forward) = (push.clone(), pop.clone(), forward.clone());

    let mut shape = push.inputs[1].clone();
    if measure == "Size" {
        let vector = NodeDef::new("shape", "Pack", &[&shape]).with("T", DType::I32).with("N", 1);
        shape = pusher.add(&push, vector);
    }
    let zero = pusher.add(&push, int32("zero", 0));
    let filled = NodeDef::new("filled", "Fill", &[&shape, &zero]).with("T", DType::I32);
    pusher.body.nodes[push_at].inputs[1] = pusher.add(&push, filled);

    pop.inputs[1] = popper.add(&pop, int32("any_shape", -1));
    let popped = popper.add(&pop, NodeDef { name: "popped".into(), ..pop.clone() });
    let measured = NodeDef::new("measured", measure, &[&format!("{popped}:1")]);
    let measured = popper.add(&pop, measured.with("T", DType::I32));
    let renamed = [(format!("{}:0", pop.name), popped), (format!("{}:1", pop.name), measured)];
    popper.body.nodes[pop_at] = NodeDef::new(&pop.name, "NoOp", &[]);
    let Body { nodes, results, .. } = &mut popper.body;
    for tensor in nodes.iter_mut().flat_map(|node| &mut node.inputs).chain(results) {
        if let Some((_, new)) = renamed.iter().find(|(old, _)| old == tensor) {
            tensor.clone_from(new);
        }
    }

    let any_shape = main.add(&forward, int32(&format!("any_shape_{slot}"), -1));
    main.replace_list(earlier, slot, 0, &any_shape)
}
