//! Which nodes run under the same conditions. Branches and loops are `Switch` and `Merge` nodes
//! here, and a cluster must not join a node that runs with one that does not.

use std::collections::BTreeSet;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::flow::Flow;
use crate::tensorflow::ops::{has_varying_shape, may_wait};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Condition {
    /// A predicate, given as a node and its output, chose this branch.
    Chose(usize, Option<usize>, usize),
    /// Once for each iteration of the loop that has this frame.
    Inside(Vec<u8>),
    /// A node that joins branches in a way that is not understood passed something on.
    After(usize),
    /// A loop was left, whose `LoopCond` is this node.
    Left(usize),
    /// This node got what it waited for. What provides that must not be in a cluster that waits.
    Waited(usize),
    /// Not a condition, but it also sets nodes apart: their shapes depend on data, so they may be
    /// left to the host without taking the rest along.
    ShapesVary,
}

/// Numbers each distinct set of conditions. The empty one is zero.
#[derive(Default)]
struct Sets {
    sets: Vec<BTreeSet<Condition>>,
    numbers: FxHashMap<BTreeSet<Condition>, usize>,
    unions: FxHashMap<(usize, usize), usize>,
}

impl Sets {
    fn number(&mut self, set: BTreeSet<Condition>) -> usize {
        *self.numbers.entry(set).or_insert_with_key(|set| {
            self.sets.push(set.clone());
            self.sets.len() - 1
        })
    }

    fn with(&mut self, set: usize, condition: Condition) -> usize {
        let single = self.number([condition].into());
        self.union(set, single)
    }

    fn union(&mut self, first: usize, second: usize) -> usize {
        if first == second {
            return first;
        }
        if let Some(&known) = self.unions.get(&(first, second)) {
            return known;
        }
        let union = self.number(&self.sets[first] | &self.sets[second]);
        self.unions.insert((first, second), union);
        union
    }

    /// The two sides of a branch together run whenever the branch does.
    fn merged(&mut self, node: usize, inputs: &[usize]) -> usize {
        let sets = inputs.iter().map(|&input| self.sets[input].clone());
        let common = sets.reduce(|common, set| &common & &set).unwrap_or_default();
        let extra = inputs.iter().map(|&input| self.sets[input].difference(&common).collect_vec());
        let is_whole = match &extra.sorted().collect_vec()[..] {
            [_] => true,
            [first, second] => matches!(
                (&first[..], &second[..]),
                ([Condition::Chose(a, b, 0)], [Condition::Chose(c, d, 1)]) if (a, b) == (c, d)
            ),
            _ => false,
        };
        let common = self.number(common);
        if is_whole { common } else { self.with(common, Condition::After(node)) }
    }
}

/// A number for each node, which is equal only for nodes that always run together.
pub fn classes(flow: &Flow) -> Vec<usize> {
    let mut sets = Sets::default();
    let always = sets.number(BTreeSet::new());
    let mut classes: Vec<usize> = Vec::new();
    for node in flow.positions() {
        let mut data = Vec::new();
        let mut all = always;
        for edge in flow.earlier_inputs(node) {
            let mut set = classes[edge.source];
            match (flow.op(edge.source), edge.output, flow.inputs[edge.source].get(1)) {
                ("Switch", Some(branch), Some(by)) => {
                    set = sets.with(set, Condition::Chose(by.source, by.output, branch));
                }
                // Numbered from two, so that no pair of them is taken for a whole.
                ("_SwitchN", Some(branch), Some(by)) => {
                    set = sets.with(set, Condition::Chose(by.source, by.output, branch + 2));
                }
                (op, _, _) if may_wait(op) => set = sets.with(set, Condition::Waited(edge.source)),
                (op, Some(_), _) if has_varying_shape(op) => {
                    set = sets.with(set, Condition::ShapesVary)
                }
                _ => {}
            }
            data.extend(edge.output.map(|_| set));
            all = sets.union(all, set);
        }
        classes.push(match flow.op(node) {
            "Merge" => sets.merged(node, &data),
            "Enter" => {
                let frame = flow.nodes[node].attr("frame_name").string.unwrap_or_default();
                sets.with(all, Condition::Inside(frame))
            }
            "Exit" => sets.number([exit_condition(flow, node)].into()),
            _ => all,
        });
    }
    classes
}

fn exit_condition(flow: &Flow, exit: usize) -> Condition {
    let switch = flow.inputs[exit].first().filter(|edge| flow.op(edge.source) == "Switch");
    match switch.and_then(|switch| flow.inputs[switch.source].get(1)) {
        Some(predicate) if flow.op(predicate.source) == "LoopCond" => {
            Condition::Left(predicate.source)
        }
        _ => Condition::After(exit),
    }
}
