//! What keeps a node from being compiled, in words for the user.

use millstream_graph::DType;
use prost::Message;

use super::node::{DataType, definitions};
use super::ops::{Support, has_varying_shape, support};
use super::proto::NodeDef;

/// Whether the device can compute a node, in a cluster if not alone.
pub fn is_compilable(node: &NodeDef) -> bool {
    obstacle(node).is_none()
}

pub fn obstacle(node: &NodeDef) -> Option<&'static str> {
    let how = support(&node.op);
    let is_known = |data_type: DataType| {
        let is_list = data_type == DataType::VARIANT
            && (how == Some(Support::List)
                || ["AddN", "Identity", "ZerosLike"].contains(&&*node.op));
        data_type.dtype().is_some() || data_type == DataType::RESOURCE || is_list
    };
    let ports = node.input_ports().into_iter().chain(node.output_ports());
    let holds_numbers = ports.map(|port| port.data_type).all(is_known);
    let is_named = |parts: &[&str]| parts.iter().any(|part| node.op.contains(part));
    let draws_doubles = || node.data_type("dtype").dtype() == Some(DType::F64);
    Some(match how {
        // Its other inputs only go into its message.
        _ if node.op == "Assert" => return None,
        Some(how) if how != Support::Host && holds_numbers => {
            match &*node.op {
                op if op.contains("Random") && draws_doubles() => OTHER_DRAWS,
                // XLA takes such a list to be full when it is stacked. Gradients only push and pop.
                "EmptyTensorList" if !node.name.contains("accumulator") => {
                    "the length of its list is not known"
                }
                _ => return None,
            }
        }
        _ if has_varying_shape(&node.op) => "the shape of its result depends on data",
        _ if is_named(&["Random", "Normal", "Uniform", "Multinomial", "Rng"]) => OTHER_DRAWS,
        _ if is_named(&["CheckNumerics", "Print"]) => "it checks or prints values",
        _ if is_named(&["PyFunc"]) => "it calls Python",
        _ if !holds_numbers => "it handles something other than numbers",
        _ => "millstream does not compile this op",
    })
}

pub const OTHER_DRAWS: &str = "only TensorFlow's kernel gives a seed's draws bit for bit";

/// Whether a node computes something, rather than pass tensors or control along.
pub fn does_work(node: &NodeDef) -> bool {
    const STRUCTURE: &str = "
        ControlTrigger Enter Exit LoopCond Merge NextIteration OptionalFromValue OptionalGetValue
        OptionalNone Placeholder PlaceholderWithDefault Switch VarHandleOp";
    let is_known = definitions().contains_key(&node.op) && !node.op.starts_with("Millstream");
    is_known
        && !node.op.starts_with('_')
        && !node.is_call()
        && support(&node.op) != Some(Support::Plumbing)
        && !STRUCTURE.split_whitespace().any(|op| op == node.op)
}

/// Why a serialized node of a traced function will be left to TensorFlow's CPU, if it will.
pub fn of_traced(serialized: &[u8]) -> Option<&'static str> {
    let node = NodeDef::decode(serialized).ok().filter(does_work)?;
    obstacle(&node).or(node.device.contains("device:CPU").then_some(PLACED_ON_CPU))
}

pub const PLACED_ON_CPU: &str = "the program placed it, or a variable that it uses, on the CPU";
