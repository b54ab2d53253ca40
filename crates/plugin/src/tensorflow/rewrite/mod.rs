//! The Grappler pass, which replaces the device's nodes by as few clusters as their order allows.

mod clusters;
mod flow;
mod liveness;
mod loops;
mod partition;

use std::ffi::c_char;

use prost::Message;
use rustc_hash::FxHashSet;

use self::flow::Flow;
use self::loops::Raised;
use super::api::{self, Failure, Opaque, RawBuffer, Result};
use super::device::DEVICE_TYPE_C;
use super::node::DataType;
use super::proto::{GraphDef, NodeDef};

/// `TP_OptimizerRegistrationParams`.
#[repr(C)]
pub struct Parameters<'a> {
    header: [usize; 2],
    version: [i32; 3],
    device_type: *const c_char,
    configuration: Opaque,
    optimizer: &'a mut Optimizer,
}

/// `TP_Optimizer`.
#[repr(C)]
pub struct Optimizer {
    header: [usize; 2],
    create: usize,
    optimize: Option<unsafe extern "C" fn(Opaque, &RawBuffer, Opaque, &mut RawBuffer, Opaque)>,
}

#[unsafe(export_name = "TF_InitGraph")]
pub extern "C" fn describe(parameters: &mut Parameters, _status: Opaque) {
    parameters.device_type = DEVICE_TYPE_C.as_ptr();
    parameters.optimizer.optimize = Some(optimize);
}

/// If this fails, TensorFlow keeps the graph as it was, and that runs op by op.
unsafe extern "C" fn optimize(
    _: Opaque,
    given: &RawBuffer,
    item: Opaque,
    optimized: &mut RawBuffer,
    status: Opaque,
) {
    let graph = Failure::catch(|| {
        let mut graph = GraphDef::decode(given.bytes())?;
        if graph.nodes.iter().any(is_on_device) {
            // SAFETY: TensorFlow passes an item.
            let (fetched, preserved) =
                unsafe { (api::fetched_nodes(item)?, api::preserved_nodes(item)?) };
            graph.nodes = rewrite(graph.nodes, fetched, preserved)?;
        }
        Ok(graph)
    });
    match graph {
        Ok(graph) => optimized.set(graph.encode_to_vec().into()),
        // SAFETY: TensorFlow passes a status.
        Err(failure) => unsafe { api::report(status, &failure) },
    }
}

/// The nodes that the graph's caller refers to by name.
struct Interface {
    /// Nodes that must run. Their names must remain, but may come to stand for a whole cluster.
    wanted: FxHashSet<String>,
    /// Nodes whose results a session fetches or replaces, and which must remain as they are.
    fixed: FxHashSet<String>,
    /// Those that it replaces, so that what they depend on need not run.
    fed: FxHashSet<String>,
}

impl Interface {
    fn new(nodes: &[NodeDef], fetched: FxHashSet<String>, preserved: FxHashSet<String>) -> Self {
        let is_function = nodes.iter().any(|node| matches!(&*node.op, "_Arg" | "_Retval"));
        if is_function || fetched.is_empty() {
            return Self {
                wanted: preserved,
                fixed: FxHashSet::default(),
                fed: FxHashSet::default(),
            };
        }
        let has_results = nodes.iter().filter(|node| !node.output_ports().is_empty());
        let fixed = has_results.map(|node| &node.name).filter(|&name| preserved.contains(name));
        Self { fixed: fixed.cloned().collect(), fed: &preserved - &fetched, wanted: fetched }
    }

    fn names(&self, node: &NodeDef) -> bool {
        self.wanted.contains(&node.name) || self.fed.contains(&node.name)
    }
}

fn rewrite(
    nodes: Vec<NodeDef>,
    fetched: FxHashSet<String>,
    preserved: FxHashSet<String>,
) -> Result<Vec<NodeDef>> {
    let interface = Interface::new(&nodes, fetched, preserved);
    let nodes = flow::bypass_handle_copies(nodes, &interface)?;
    // A loop is worth raising only if it ends up in a cluster, which is known only afterwards.
    let mut kept_frames = FxHashSet::default();
    loop {
        let (nodes, raised) = Raised::all(nodes.clone(), &interface, &kept_frames)?;
        let flow = Flow::new(nodes)?;
        let clusters = partition::partition(&flow, &interface, &raised);
        let known = kept_frames.len();
        for (node, _) in flow.nodes.iter().zip(&clusters).filter(|(_, of)| of.is_none()) {
            kept_frames.extend(raised.frame_of(node).map(str::to_owned));
        }
        if kept_frames.len() == known {
            let mut nodes = clusters::replace(flow, &clusters, &interface, &raised);
            nodes.iter_mut().filter(|node| belongs_on_cpu(node)).for_each(move_to_cpu);
            return Ok(nodes);
        }
    }
}

const DEVICE: &str = "/device:MILL:0";
const CPU: &str = "/device:CPU:0";

/// Whether TensorFlow has placed a node here. The bodies of its functions have not been placed yet.
fn is_on_device(node: &NodeDef) -> bool {
    node.device.starts_with("/job:localhost/") && node.device.ends_with(DEVICE)
}

/// Lists outside clusters would otherwise be copied whole between the host and the device.
fn belongs_on_cpu(node: &NodeDef) -> bool {
    let mut ports = node.input_ports().into_iter().chain(node.output_ports());
    let is_call = || node.attrs.keys().any(|attr| node.attr(attr).function.is_some());
    is_on_device(node)
        && ports.any(|port| port.data_type == DataType::VARIANT)
        && !(node.op == "_Arg" || is_call() || node.uses_variables())
}

fn move_to_cpu(node: &mut NodeDef) {
    node.device = node.device.replace(DEVICE, CPU);
}
