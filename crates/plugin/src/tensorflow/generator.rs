//! A stateful random op as a stateless one, and a generator that steps as TensorFlow's CPU kernel does.

use millstream_graph::{DType, Literal};
use parking_lot::Mutex;

use super::api::{Result, Tensor};
use super::proto::NodeDef;
use super::value::on_host;

/// The op that takes a shape, and gives the other inputs of the stateless op.
pub const GENERATOR_OP: &str = "MillstreamGenerator";

/// The CPU kernel skips this many of Philox's blocks for each number that it draws.
const BLOCKS_PER_DRAW: u128 = 256;
pub const PHILOX: i32 = 1;

pub struct Generator {
    key: u64,
    counter: Mutex<u128>,
}

impl Generator {
    pub fn new(node: &NodeDef) -> Self {
        let (key, stream) = match ["seed", "seed2"].map(|attr| node.attr(attr).int.unwrap_or(0)) {
            [0, 0] => (super::body::entropy(), super::body::entropy()),
            [first, second] => (first as u64, second as u64),
        };
        Self { key, counter: Mutex::new(u128::from(stream) << 64) }
    }

    /// The key, the counter and the algorithm for one draw.
    pub fn advance(&self, shape: &Tensor) -> Result<[Tensor; 3]> {
        let shape = on_host(shape)?;
        let width = shape.ty().map_or(size_of::<i64>(), |ty| ty.dtype.bytes());
        let size = |bytes: &[u8]| match *bytes {
            [a, b, c, d] => i32::from_ne_bytes([a, b, c, d]).into(),
            _ => bytes.try_into().map_or(0, i64::from_ne_bytes),
        };
        // A shape that the stateless op refuses draws nothing.
        let mut sizes = shape.host_bytes().unwrap_or_default().chunks(width).map(size);
        let draws = sizes.try_fold(1u64, |count, size| count.checked_mul(size.try_into().ok()?));
        let mut counter = self.counter.lock();
        let next = counter.wrapping_add(u128::from(draws.unwrap_or(0)) * BLOCKS_PER_DRAW);
        let first = std::mem::replace(&mut *counter, next);
        Ok([
            Tensor::of(&Literal::from_slice(&[1], &[self.key])?)?,
            Tensor::of(&Literal::from_slice(&[2], &[first as u64, (first >> 64) as u64])?)?,
            Tensor::of(&Literal::scalar(DType::I32, PHILOX))?,
        ])
    }
}

/// Whether a node is one of the random ops that this stands in for.
pub fn is_needed(node: &NodeDef) -> bool {
    matches!(&*node.op, "RandomUniform" | "RandomStandardNormal")
}

/// The stateless op that such a node becomes, with its shape as its only input so far.
pub fn stateless(node: &NodeDef) -> NodeDef {
    let is_uniform = node.op == "RandomUniform";
    NodeDef {
        op: if is_uniform { "StatelessRandomUniformV2" } else { "StatelessRandomNormalV2" }.into(),
        attrs: Default::default(),
        full_type: None,
        ..node.clone()
    }
    .with("dtype", node.data_type("dtype"))
    .with("Tshape", node.data_type("T"))
}

/// The generator and the stateless op that together do what a node of a graph does.
pub fn split(node: &NodeDef) -> [NodeDef; 2] {
    let name = format!("{}/millstream_generator", node.name);
    let generator =
        NodeDef { inputs: node.inputs.clone(), ..NodeDef::new(&name, GENERATOR_OP, &[]) }
            .with("T", node.data_type("T"))
            .with("seed", node.attr("seed").int.unwrap_or(0))
            .with("seed2", node.attr("seed2").int.unwrap_or(0));
    let state = (0..3).map(|output| format!("{name}:{output}"));
    let inputs = node.inputs.iter().take(1).cloned().chain(state).collect();
    [NodeDef { device: node.device.clone(), ..generator }, NodeDef { inputs, ..stateless(node) }]
}
