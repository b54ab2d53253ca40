//! Closes the gaps between XLA's meaning of some ops and that of their CPU kernels.

use itertools::Itertools;
use millstream_graph::{DType, Literal, TensorType};

use super::draws;
use crate::tensorflow::body::Body;
use crate::tensorflow::node::DataType;
use crate::tensorflow::proto::{AttrValue, NodeDef};

pub fn adapted(body: &Body) -> Body {
    let rename = |name: &str| format!("{name}_xla");
    let mut nodes = Vec::new();
    for node in body.nodes.iter().cloned() {
        let node = match &*node.op {
            "While" => ["cond", "body"].into_iter().fold(node, |node, attr| {
                let name = rename(&node.attr(attr).function.unwrap_or_default().name);
                node.with(attr, AttrValue::function(&name))
            }),
            "Cast" => wrapping_cast(node, &mut nodes),
            "LeftShift" | "RightShift" => bounded_shift(node, &mut nodes),
            // XLA makes a real tensor complex.
            "ConjugateTranspose" if !node.data_type("T").dtype().is_some_and(DType::is_complex) => {
                NodeDef { op: "Transpose".into(), ..node }
            }
            "StatelessRandomGetKeyCounter" => draws::same_key(node, &mut nodes),
            "ReciprocalGrad" | "RsqrtGrad" | "SqrtGrad" => zero_for_zero(node, &mut nodes),
            "ArgMax" | "ArgMin" => skipping_nan(node, &mut nodes),
            "SeluGrad" => steep_at_zero(node, &mut nodes),
            "TensorListSetItem" => checked_item(node, &mut nodes),
            "SparseSoftmaxCrossEntropyWithLogits" => checked_labels(node, &mut nodes),
            "StatelessRandomUniformV2" => draws::uniform(node, &mut nodes),
            "StatelessRandomNormalV2" => draws::normal(node, &mut nodes),
            "Assert" | "CheckNumerics" => guarded(node, &mut nodes),
            _ => node,
        };
        nodes.push(node);
    }
    // XLA drops what no result depends on.
    let mut results = body.results.clone();
    let checks = body.nodes.iter().filter(|node| node.is_check());
    let checks = checks.map(|check| format!("^{}", check.name)).collect_vec();
    if let (Some(first), false) = (results.first_mut(), checks.is_empty()) {
        let mut checked = NodeDef::new("millstream_checked", "Identity", &[first]);
        checked.inputs.extend(checks);
        first.clone_from(&checked.name);
        nodes.push(checked.with("T", DataType(body.result_types[0])));
    }
    Body { name: rename(&body.name), nodes, results, ..body.clone() }
}

/// Adds a node that helps `owner`, and returns its name.
pub fn helper(nodes: &mut Vec<NodeDef>, owner: &NodeDef, node: NodeDef) -> String {
    let name = format!("{}/millstream_{}", owner.name, node.name);
    nodes.push(NodeDef { name: name.clone(), ..node });
    name
}

pub fn cast(name: &str, input: &str, from: DType, to: DType) -> NodeDef {
    NodeDef::new(name, "Cast", &[input]).with("SrcT", from).with("DstT", to).with("Truncate", false)
}

pub fn int32(name: &str, value: i32) -> NodeDef {
    NodeDef::scalar(name, DType::I32, value)
}

pub fn vector(name: &str, dtype: DType, elements: &[i64]) -> NodeDef {
    let ty = TensorType::new(dtype, &[elements.len()]);
    NodeDef::constant(name, &Literal::from_fn(ty, |at| elements[at]))
}

/// XLA ignores a check. A gather that is out of range where it fails has `guard` see to it.
fn guarded(node: NodeDef, nodes: &mut Vec<NodeDef>) -> NodeDef {
    let mut add = |helping| helper(nodes, &node, helping);
    let is_assert = node.op == "Assert";
    let mut holds = node.inputs[0].clone();
    if !is_assert {
        holds = add(NodeDef::new("holds", "IsFinite", &[&holds]).with("T", node.data_type("T")));
    }
    let (flat, zero) = (add(vector("flat", DType::I32, &[-1])), add(int32("zero", 0)));
    let each = add(NodeDef::new("each", "Reshape", &[&holds, &flat]).with("T", DType::Bool));
    let all = add(NodeDef::new("all", "All", &[&each, &zero]));
    let fails = add(NodeDef::new("fails", "LogicalNot", &[&all]));
    let index = add(cast("index", &fails, DType::Bool, DType::I32));
    let gather = NodeDef::new("check", "GatherV2", &[&flat, &index, &zero]);
    let gather =
        ["Tparams", "Tindices", "Taxis"].iter().fold(gather, |it, attr| it.with(attr, DType::I32));
    let after = format!("^{}", add(gather));
    let data_type = if is_assert { DataType::of(DType::Bool) } else { node.data_type("T") };
    let mut passed = NodeDef::new(&node.name, "Identity", &[&node.inputs[0], &after]);
    passed.inputs.extend(node.inputs.iter().filter(|input| input.starts_with('^')).cloned());
    passed.with("T", data_type)
}

/// The CPU passes a zero gradient on even where the slope is infinite, and XLA makes it NaN.
fn zero_for_zero(node: NodeDef, nodes: &mut Vec<NodeDef>) -> NodeDef {
    let (data_type, gradient) = (node.data_type("T"), &node.inputs[1]);
    let mut add = |helping: NodeDef| helper(nodes, &node, helping.with("T", data_type));
    let product = add(NodeDef { name: "product".into(), ..node.clone() });
    let zeros = add(NodeDef::new("zeros", "ZerosLike", &[gradient]));
    let is_zero = add(NodeDef::new("is_zero", "Equal", &[gradient, &zeros]));
    NodeDef::new(&node.name, "SelectV2", &[&is_zero, &zeros, &product]).with("T", data_type)
}

/// On the CPU, NaN is never the largest or the least.
fn skipping_nan(mut node: NodeDef, nodes: &mut Vec<NodeDef>) -> NodeDef {
    let Some(dtype) = node.data_type("T").dtype().filter(|dtype| dtype.is_float()) else {
        return node;
    };
    let worst = if node.op == "ArgMax" { f64::NEG_INFINITY } else { f64::INFINITY };
    let mut add = |helping| helper(nodes, &node, helping);
    let worst = add(NodeDef::scalar("worst", dtype, worst));
    let is_nan = add(NodeDef::new("is_nan", "IsNan", &[&node.inputs[0]]).with("T", dtype));
    let numbers = NodeDef::new("numbers", "SelectV2", &[&is_nan, &worst, &node.inputs[0]]);
    node.inputs[0] = add(numbers.with("T", dtype));
    node
}

/// At zero the CPU takes the slope of the positive side, and XLA that of the negative.
fn steep_at_zero(mut node: NodeDef, nodes: &mut Vec<NodeDef>) -> NodeDef {
    let outputs = &node.inputs[1];
    let mut add = |op, inputs: &[&str]| {
        helper(nodes, &node, NodeDef::new(op, op, inputs).with("T", node.data_type("T")))
    };
    let (zeros, ones) = (add("ZerosLike", &[outputs]), add("OnesLike", &[outputs]));
    let is_zero = add("Equal", &[outputs, &zeros]);
    node.inputs[1] = add("SelectV2", &[&is_zero, &ones, outputs]);
    node
}

/// The CPU shifts by no less than zero, and by less than the type's width.
fn bounded_shift(mut node: NodeDef, nodes: &mut Vec<NodeDef>) -> NodeDef {
    let dtype = node.data_type("T").dtype().unwrap_or(DType::I32);
    for (op, bound) in [("Maximum", 0), ("Minimum", dtype.bits() - 1)] {
        let bound = NodeDef::scalar(format!("{op}_bound"), dtype, bound);
        let bound = helper(nodes, &node, bound);
        let bounded = NodeDef::new(op, op, &[&node.inputs[1], &bound]).with("T", dtype);
        node.inputs[1] = helper(nodes, &node, bounded);
    }
    node
}

/// XLA pads an item that is smaller than a list's others. Stacking it with its copy in the list
/// keeps such a function from compiling.
fn checked_item(node: NodeDef, nodes: &mut Vec<NodeDef>) -> NodeDef {
    let data_type = node.data_type("element_dtype");
    let mut add = |helping| helper(nodes, &node, helping);
    let stored = add(NodeDef { name: "stored".into(), ..node.clone() });
    let shape = add(int32("shape", -1));
    let copy = NodeDef::new("copy", "TensorListGetItem", &[&stored, &node.inputs[1], &shape]);
    let copy = add(copy.with("element_dtype", data_type));
    let both = NodeDef::new("both", "Pack", &[&copy, &node.inputs[2]]);
    let both = add(both.with("T", data_type).with("N", 2));
    NodeDef::new(&node.name, "Identity", &[&stored, &format!("^{both}")])
        .with("T", DataType::VARIANT)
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
    let axis = helper(nodes, &node, int32("axis", 1));
    let gather = NodeDef::new("check", "GatherV2", &[&node.inputs[0], &node.inputs[1], &axis])
        .with("Tparams", node.data_type("T"))
        .with("Tindices", node.data_type("Tlabels"))
        .with("Taxis", DType::I32)
        .with("batch_dims", 1);
    let gather = helper(nodes, &node, gather);
    node.inputs.push(format!("^{gather}"));
    node
}
