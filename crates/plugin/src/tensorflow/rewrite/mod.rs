//! The Grappler pass, which replaces the device's nodes by as few clusters as their order allows.

mod clusters;
mod flow;
mod liveness;
mod loops;
mod partition;

use std::ffi::c_char;

use itertools::Itertools;
use prost::Message;
use rustc_hash::FxHashSet;

use self::flow::Flow;
use self::loops::Raised;
use super::api::{self, Failure, Opaque, RawBuffer, Result};
use super::device::DEVICE_TYPE_C;
use super::node::DataType;
use super::obstacles::{self, is_compilable};
use super::proto::{GraphDef, NodeDef};
use super::{generator, notes};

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
        if graph.nodes.iter().any(is_on_device) && is_placed(&graph.nodes) {
            // SAFETY: TensorFlow passes an item.
            let (name, fetched, preserved) = unsafe {
                (api::item_name(item), api::fetched_nodes(item)?, api::preserved_nodes(item)?)
            };
            let interface = Interface::new(&name, &graph.nodes, fetched, preserved);
            graph.nodes = rewrite(graph.nodes, &interface)?;
            note_host_ops(&graph.nodes, &interface.label);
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
    /// The user's name for the function.
    label: String,
    is_session: bool,
    /// Nodes that must run. Their names must remain, but may come to stand for a whole cluster.
    wanted: FxHashSet<String>,
    /// Nodes whose results a session fetches or replaces, and which must remain as they are.
    fixed: FxHashSet<String>,
    /// Those that it replaces, so that what they depend on need not run.
    fed: FxHashSet<String>,
}

impl Interface {
    fn new(
        name: &str,
        nodes: &[NodeDef],
        fetched: FxHashSet<String>,
        preserved: FxHashSet<String>,
    ) -> Self {
        let is_function = nodes.iter().any(|node| matches!(&*node.op, "_Arg" | "_Retval"));
        let (label, is_session) = (label(name), !is_function && !fetched.is_empty());
        if !is_session {
            let (fixed, fed) = Default::default();
            return Self { label, is_session, wanted: preserved, fixed, fed };
        }
        let has_results = nodes.iter().filter(|node| !node.output_ports().is_empty());
        let fixed = has_results.map(|node| &node.name).filter(|&name| preserved.contains(name));
        let (fixed, fed) = (fixed.cloned().collect(), &preserved - &fetched);
        Self { label, is_session, fixed, fed, wanted: fetched }
    }

    fn names(&self, node: &NodeDef) -> bool {
        self.wanted.contains(&node.name) || self.fed.contains(&node.name)
    }
}

/// TensorFlow names a trace of `step` like `__inference_step_41`.
fn label(name: &str) -> String {
    let mut name = name.strip_prefix("__inference_").unwrap_or(name);
    while let Some((start, end)) = name.rsplit_once('_')
        && end.bytes().all(|byte| byte.is_ascii_digit())
    {
        name = start;
    }
    name.into()
}

fn rewrite(nodes: Vec<NodeDef>, interface: &Interface) -> Result<Vec<NodeDef>> {
    let mut nodes = flow::bypass_handle_copies(nodes, interface)?;
    // A session's graphs share one kernel for a random op, and not all of them come this way.
    if !interface.is_session {
        let is_draw = |node: &mut NodeDef| {
            generator::is_needed(node) && is_on_device(node) && is_compilable(node)
        };
        let draws = nodes.extract_if(.., is_draw).collect_vec();
        for [mut generator, stateless] in draws.iter().map(generator::split) {
            move_to_cpu(&mut generator);
            nodes.extend([generator, stateless]);
        }
    }
    // A loop is worth raising only if it ends up in a cluster, which is known only afterwards.
    let mut kept_frames = FxHashSet::default();
    loop {
        let (nodes, raised) = Raised::all(nodes.clone(), interface, &kept_frames)?;
        let flow = Flow::new(nodes)?;
        let clusters = partition::partition(&flow, interface, &raised);
        let known = kept_frames.len();
        for (node, _) in flow.nodes.iter().zip(&clusters).filter(|(_, of)| of.is_none()) {
            kept_frames.extend(raised.frame_of(node).map(str::to_owned));
        }
        if kept_frames.len() == known {
            let mut nodes = clusters::replace(flow, &clusters, interface, &raised);
            nodes.iter_mut().filter(|node| belongs_on_cpu(node)).for_each(move_to_cpu);
            return Ok(nodes);
        }
    }
}

fn note_host_ops(nodes: &[NodeDef], label: &str) {
    for node in nodes.iter().filter(|node| obstacles::does_work(node)) {
        let reason = match obstacles::obstacle(node) {
            Some(reason) => reason,
            None if is_on_device(node) => continue,
            None if handles_lists(node) => "its list is not in one cluster",
            None => obstacles::PLACED_ON_CPU,
        };
        notes::record(label, &node.op, reason);
    }
}

const DEVICE: &str = "/device:MILL:0";
const CPU: &str = "/device:CPU:0";

/// Whether a graph is about to run. Those of the functions that it calls, which XLA may be given, and
/// those that are being exported have devices only where the program named one.
fn is_placed(nodes: &[NodeDef]) -> bool {
    let is_end = |node: &&NodeDef| matches!(&*node.op, "_Arg" | "_Retval" | "Placeholder");
    nodes.iter().filter(is_end).all(|node| !node.device.is_empty())
}

fn is_on_device(node: &NodeDef) -> bool {
    node.device.starts_with("/job:") && node.device.ends_with(DEVICE)
}

/// The process that runs a node.
fn task(node: &NodeDef) -> &str {
    node.device.split_once("/device:").map_or("", |(task, _)| task)
}

fn handles_lists(node: &NodeDef) -> bool {
    let mut ports = node.input_ports().into_iter().chain(node.output_ports());
    ports.any(|port| port.data_type == DataType::VARIANT)
}

/// Lists outside clusters would otherwise be copied whole between the host and the device, and
/// TensorFlow's collectives work only on plain memory.
fn belongs_on_cpu(node: &NodeDef) -> bool {
    is_on_device(node)
        && (handles_lists(node) || node.op.starts_with("Collective"))
        && !(node.op == "_Arg" || node.is_call() || node.uses_variables())
}

fn move_to_cpu(node: &mut NodeDef) {
    node.device = node.device.replace(DEVICE, CPU);
}
