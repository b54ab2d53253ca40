//! Decides which nodes form each cluster.
//!
//! Each node gets a stage, which rises along every edge that leaves a cluster. Nodes of one stage
//! that run under the same conditions form a cluster, so no path can leave one and come back.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::clusters::is_copied;
use super::flow::Flow;
use super::loops::Raised;
use super::{Interface, liveness, task};
use crate::tensorflow::node::DataType;
use crate::tensorflow::ops::{Support, is_heavy, support};

/// For each node, the number of its cluster, if it is in one.
pub type Clusters = Vec<Option<usize>>;

pub fn partition(flow: &Flow, interface: &Interface, raised: &Raised) -> Clusters {
    let classes =
        liveness::classes(flow).into_iter().zip(flow.nodes.iter().map(task)).collect_vec();
    let mut is_candidate = candidates(flow, interface, raised);
    loop {
        let clusters = by_stage(flow, &classes, &is_candidate);
        let strays = strays(flow, &clusters);
        if strays.is_empty() {
            return worthwhile(flow, clusters);
        }
        strays.into_iter().for_each(|node| is_candidate[node] = false);
    }
}

fn candidates(flow: &Flow, interface: &Interface, raised: &Raised) -> Vec<bool> {
    let name = |node: usize| &flow.nodes[node].name;
    let wanted = flow.positions().filter(|&node| interface.wanted.contains(name(node))).collect();
    let runs = flow.ancestors(wanted, |node| !interface.fed.contains(name(node)));
    let mut used_variables = FxHashSet::default();
    let is_candidate = |node: usize| {
        let inputs = flow.inputs[node].iter().zip(&flow.input_types[node]);
        let mut variables =
            inputs.filter(|(_, ty)| **ty == DataType::RESOURCE).map(|(edge, _)| *edge);
        let is_compilable = runs[node] && raised.is_compilable(&flow.nodes[node]);
        let suits = match flow.op(node) {
            // Unless the variable has been used already, this may be what creates it.
            "AssignVariableOp" => variables.all(|variable| used_variables.contains(&variable)),
            // Text can enter a cluster only as a constant that is copied into it.
            "Assert" => flow.inputs[node].iter().zip(&flow.input_types[node]).all(|(edge, ty)| {
                ty.dtype().is_some() || is_copied(&flow.nodes[edge.source], interface)
            }),
            // Each cluster gets a copy of these.
            "Const" => !flow.inputs[node].is_empty(),
            op => {
                used_variables.extend(variables.filter(|_| is_compilable));
                op == "While" || !flow.output_types[node].contains(&DataType::RESOURCE)
            }
        };
        is_compilable && suits && !interface.fixed.contains(name(node))
    };
    flow.positions().map(is_candidate).collect()
}

fn by_stage(flow: &Flow, classes: &[(usize, &str)], is_candidate: &[bool]) -> Clusters {
    let rise = |from: usize, to: usize| {
        usize::from(is_candidate[from] && !(is_candidate[to] && classes[from] == classes[to]))
    };
    let mut stages = vec![0; flow.nodes.len()];
    for node in flow.positions() {
        let earliest =
            flow.earlier_inputs(node).map(|edge| stages[edge.source] + rise(edge.source, node));
        stages[node] = earliest.max().unwrap_or(0);
    }
    // All that can joins the last heavy op, so that a forward pass stays with its gradient although
    // the host needs something early, such as a shape, or takes something late, such as a metric.
    let candidates = || flow.positions().filter(|&node| is_candidate[node]);
    let last = candidates().map(|node| stages[node]).max().unwrap_or(0);
    let heavy = candidates().filter(|&node| is_heavy(flow.op(node)));
    let main = heavy.map(|node| stages[node]).max().unwrap_or(last);
    let latest = |node: usize| match is_candidate[node] {
        true if stages[node] <= main => main,
        is_candidate => last + usize::from(!is_candidate),
    };
    let mut stages = flow.positions().map(latest).collect_vec();
    for node in flow.positions().rev() {
        for edge in flow.earlier_inputs(node) {
            stages[edge.source] = stages[edge.source].min(stages[node] - rise(edge.source, node));
        }
    }
    let mut numbers = FxHashMap::default();
    let number = |node: usize| {
        let next = numbers.len();
        is_candidate[node].then(|| *numbers.entry((stages[node], classes[node])).or_insert(next))
    };
    flow.positions().map(number).collect()
}

/// The members that handle a list which is also used outside their cluster. A compiled list has no
/// form that could cross the boundary.
fn strays(flow: &Flow, clusters: &Clusters) -> Vec<usize> {
    let mut neighbours = vec![Vec::new(); flow.nodes.len()];
    let mut pending = Vec::new();
    for node in flow.positions() {
        for (input, edge) in flow.inputs[node].iter().enumerate() {
            let given = edge.output.and_then(|output| flow.output_types[edge.source].get(output));
            if given.or(flow.input_types[node].get(input)) == Some(&DataType::VARIANT) {
                neighbours[node].push(edge.source);
                neighbours[edge.source].push(node);
                if clusters[node] != clusters[edge.source] {
                    pending.extend([node, edge.source]);
                }
            }
        }
    }
    let mut strays = Vec::new();
    while let Some(node) = pending.pop() {
        pending.append(&mut neighbours[node]);
        strays.extend(clusters[node].map(|_| node));
    }
    strays
}

/// Dissolves the clusters that hold one op or none, apart from plumbing.
fn worthwhile(flow: &Flow, clusters: Clusters) -> Clusters {
    let mut work = FxHashMap::<Option<usize>, usize>::default();
    for node in flow.positions() {
        *work.entry(clusters[node]).or_default() += match support(flow.op(node)) {
            Some(Support::Plumbing) => 0,
            _ if flow.op(node) == "While" => 2,
            _ => 1,
        };
    }
    clusters.into_iter().map(|cluster| cluster.filter(|_| work[&cluster] > 1)).collect()
}
