//! Closes the gaps between XLA's meaning of some ops and that of their CPU kernels.

use millstream_graph::DType;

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
            "SeluGrad" => steep_at_zero(node, &mut nodes),
            "TensorListSetItem" => checked_item(node, &mut nodes),
            "SparseSoftmaxCrossEntropyWithLogits" => checked_labels(node, &mut nodes),
            "StatelessRandomUniformV2" => same_draws(node, &mut nodes),
            _ => node,
        };
        nodes.push(node);
    }
    Body { name: rename(&body.name), nodes, ..body.clone() }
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
    NodeDef::scalar(name, DType::I32, &value.to_ne_bytes())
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
