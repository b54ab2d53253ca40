//! Makes XLA draw from a seed what TensorFlow's CPU kernels do. Both have the same Philox bits.

use std::f64::consts::TAU;

use millstream_graph::DType;

use super::meaning::{cast, helper, int32, vector};
use crate::tensorflow::generator::PHILOX;
use crate::tensorflow::node::DataType;
use crate::tensorflow::proto::{AttrValue, NodeDef};

/// XLA scrambles only the low halves of a seed. The CPU draws one block with the whole seed as the
/// counter: its first word is the key, and its second is the upper half of the new counter.
pub fn same_key(node: NodeDef, nodes: &mut Vec<NodeDef>) -> NodeDef {
    const SCRAMBLING_KEY: i64 = 0x0246_1e29_3ec8_f720;
    let mut add = |helping| helper(nodes, &node, helping);
    let seed_type = node.data_type("Tseed").dtype().unwrap_or(DType::I64);
    let seed = add(cast("seed", &node.inputs[0], seed_type, DType::U64));
    let (shape, scrambler) = (
        add(vector("shape", DType::I32, &[2])),
        add(vector("scrambler", DType::U64, &[SCRAMBLING_KEY])),
    );
    let algorithm = add(int32("algorithm", PHILOX));
    let block = NodeDef::new(
        "block",
        "StatelessRandomUniformFullIntV2",
        &[&shape, &scrambler, &seed, &algorithm],
    );
    let block = add(block.with("dtype", DType::U64).with("Tshape", DType::I32));
    let (axis, upper) = (add(int32("axis", 0)), add(vector("upper", DType::U64, &[0, 1])));
    let words = NodeDef::new("words", "Split", &[&axis, &block]).with("num_split", 2);
    let words = add(words.with("T", DType::U64));
    let counter = add(NodeDef::new("counter", "Mul", &[&block, &upper]).with("T", DType::U64));
    let mut both = NodeDef { op: "IdentityN".into(), attrs: Default::default(), ..node };
    both.inputs.splice(..1, [words, counter]);
    both.with("T", AttrValue::types([DataType::of(DType::U64); 2]))
}

fn drawn_type(node: &NodeDef) -> DType {
    node.data_type("dtype").dtype().unwrap_or(DType::F32)
}

/// Draws in [0, 1) as f32, with as many digits as `dtype` has. The CPU makes them of the lowest bits,
/// and XLA of the highest.
fn fractions(node: &NodeDef, dtype: DType, nodes: &mut Vec<NodeDef>) -> String {
    let values = 1u32 << dtype.float_format().map_or(0, |format| format.mantissa_bits);
    let mut add = |helping| helper(nodes, node, helping);
    let op = "StatelessRandomUniformFullIntV2".into();
    let bits = add(NodeDef { name: "bits".into(), op, ..node.clone() }.with("dtype", DType::U32));
    let mask = add(NodeDef::scalar("mask", DType::U32, values - 1));
    let low = add(NodeDef::new("low", "BitwiseAnd", &[&bits, &mask]).with("T", DType::U32));
    let count = add(cast("count", &low, DType::U32, DType::F32));
    let step = add(NodeDef::scalar("step", DType::F32, f64::from(values).recip()));
    add(NodeDef::new("fractions", "Mul", &[&count, &step]).with("T", DType::F32))
}

pub fn uniform(node: NodeDef, nodes: &mut Vec<NodeDef>) -> NodeDef {
    let dtype = drawn_type(&node);
    cast(&node.name, &fractions(&node, dtype, nodes), DType::F32, dtype)
}

/// The CPU makes each pair of draws from a pair of fractions, by the Box-Muller transform in f32.
pub fn normal(node: NodeDef, nodes: &mut Vec<NodeDef>) -> NodeDef {
    const LEAST_FRACTION: f64 = 1e-7;
    let index = node.data_type("Tshape").dtype().unwrap_or(DType::I32);
    let shape = &node.inputs[0];
    let mut add = |helping| helper(nodes, &node, helping);
    let integer = |name: &str, op, inputs: &[&str]| NodeDef::new(name, op, inputs).with("T", index);
    let float =
        |name: &str, op, inputs: &[&str]| NodeDef::new(name, op, inputs).with("T", DType::F32);

    let (first_axis, second_axis) = (add(int32("first_axis", 0)), add(int32("second_axis", 1)));
    let [start, one, two, flat] = [("start", 0), ("one", 1), ("two", 2), ("flat", -1)]
        .map(|(name, it)| add(vector(name, index, &[it])));
    let size = add(integer("size", "Prod", &[shape, &first_axis]).with("keep_dims", true));
    let padded = add(integer("padded", "AddV2", &[&size, &one]));
    let pairs = add(integer("pairs", "FloorDiv", &[&padded, &two]));
    let mut paired = node.clone();
    paired.inputs[0] =
        add(integer("paired", "ConcatV2", &[&pairs, &two, &first_axis]).with("N", 2));
    let fractions = fractions(&paired, DType::F32, nodes);

    let mut add = |helping| helper(nodes, &node, helping);
    let [least, factor, turn] = [("least", LEAST_FRACTION), ("factor", -2.0), ("turn", TAU)]
        .map(|(name, value)| add(NodeDef::scalar(name, DType::F32, value)));
    let halves = add(float("halves", "Split", &[&second_axis, &fractions]).with("num_split", 2));
    let bounded = add(float("bounded", "Maximum", &[&halves, &least]));
    let logarithm = add(float("logarithm", "Log", &[&bounded]));
    let square = add(float("square", "Mul", &[&logarithm, &factor]));
    let radius = add(float("radius", "Sqrt", &[&square]));
    let angle = add(float("angle", "Mul", &[&format!("{halves}:1"), &turn]));
    let (sine, cosine) =
        (add(float("sine", "Sin", &[&angle])), add(float("cosine", "Cos", &[&angle])));
    let both = add(float("both", "ConcatV2", &[&sine, &cosine, &second_axis]).with("N", 2));
    let scaled = add(float("scaled", "Mul", &[&both, &radius]));
    let row = add(float("row", "Reshape", &[&scaled, &flat]).with("Tshape", index));
    let kept = add(float("kept", "Slice", &[&row, &start, &size]).with("Index", index));
    let draws = add(float("draws", "Reshape", &[&kept, shape]).with("Tshape", index));
    cast(&node.name, &draws, DType::F32, drawn_type(&node))
}
