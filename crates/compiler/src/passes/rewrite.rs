//! What passes are made of: copying a graph while replacing some of its nodes.

use std::sync::Arc;

use millstream_graph::{Error, Graph, Node, NodeId, Op, Region, Result, Value};
use smallvec::SmallVec;

/// The results of one node.
pub type Values = SmallVec<[Value; 1]>;

/// What a rule answers: the values that replace a node's results, or `None` to keep the node.
pub type Replacement = Result<Option<Values>>;

/// A rule's answer for a node with one result.
pub fn replace(value: Value) -> Replacement {
    Ok(Some([value].into()))
}

/// Offers `rule` each node whose op is `wanted`, in regions too. The rule adds to the new graph,
/// to which the node's inputs already refer. A graph with no such node is returned as it is.
pub fn rewrite(
    graph: Graph,
    wanted: impl Fn(&Op) -> bool,
    mut rule: impl FnMut(&mut Graph, &Node) -> Replacement,
) -> Result<Graph> {
    for_each_graph(graph, &wanted, &mut |graph| {
        let mut rewriter = Rewriter::new(graph);
        for id in graph.ids() {
            let node = rewriter.begin(id);
            match if wanted(&node.op) { rule(&mut rewriter.new, &node)? } else { None } {
                Some(values) => rewriter.replace(id, &values)?,
                None => rewriter.keep(id, node),
            }
        }
        Ok(rewriter.finish())
    })
}

/// Applies `pass` to the graph and to each region in it, innermost first, but only to those that
/// themselves hold a `wanted` op. The pass must keep the types of parameters and outputs.
pub fn for_each_graph(
    mut graph: Graph,
    wanted: &impl Fn(&Op) -> bool,
    pass: &mut impl FnMut(&Graph) -> Result<Graph>,
) -> Result<Graph> {
    for id in graph.ids() {
        for region in graph.regions_mut(id) {
            if contains(region, wanted) {
                let inner = std::mem::take(Arc::make_mut(region));
                *region = Arc::new(for_each_graph(inner, wanted, pass)?);
            }
        }
    }
    if graph.nodes().iter().any(|node| wanted(&node.op)) { pass(&graph) } else { Ok(graph) }
}

/// Whether the graph, or a region at any depth, holds a `wanted` op.
pub fn contains(graph: &Graph, wanted: &impl Fn(&Op) -> bool) -> bool {
    let inside = |region: &&Region| contains(region, wanted);
    graph.nodes().iter().any(|node| wanted(&node.op) || node.op.regions().iter().any(inside))
}

/// One `T` for each value of a graph.
#[derive(Clone, Debug)]
pub struct PerValue<T> {
    first: Vec<u32>,
    items: Vec<T>,
}

impl<T: Clone> PerValue<T> {
    pub fn new(graph: &Graph, initial: T) -> Self {
        let mut count = 0;
        let first = graph.nodes().iter().map(|node| {
            count += node.types.len();
            (count - node.types.len()) as u32
        });
        Self { first: first.collect(), items: vec![initial; count] }
    }
}

impl<T> std::ops::Index<Value> for PerValue<T> {
    type Output = T;

    fn index(&self, value: Value) -> &T {
        &self.items[(self.first[value.node.index()] + value.result) as usize]
    }
}

impl<T> std::ops::IndexMut<Value> for PerValue<T> {
    fn index_mut(&mut self, value: Value) -> &mut T {
        &mut self.items[(self.first[value.node.index()] + value.result) as usize]
    }
}

/// How many times each value is an input or an output.
pub fn use_counts(graph: &Graph) -> PerValue<u32> {
    let mut counts = PerValue::new(graph, 0);
    for &value in graph.nodes().iter().flat_map(|node| &node.inputs).chain(&graph.outputs) {
        counts[value] += 1;
    }
    counts
}

/// A new graph being built from an old one, for passes that need to look at both.
pub struct Rewriter<'a> {
    pub old: &'a Graph,
    pub new: Graph,
    values: PerValue<Option<Value>>,
}

impl<'a> Rewriter<'a> {
    pub fn new(old: &'a Graph) -> Self {
        Self::onto(old, Graph::with_capacity(old.nodes().len() * 9 / 8))
    }

    /// Continues a graph that already has nodes.
    pub fn onto(old: &'a Graph, new: Graph) -> Self {
        Self { old, new, values: PerValue::new(old, None) }
    }

    /// What stands for an old value, if anything does yet.
    pub fn lookup(&self, old: Value) -> Option<Value> {
        self.values[old]
    }

    /// What stands for an old value, whose node must have been kept or replaced.
    pub fn get(&self, old: Value) -> Value {
        self.values[old].expect("a value is mapped before it is used")
    }

    pub fn set(&mut self, old: Value, new: Value) {
        self.values[old] = Some(new);
    }

    /// The old node with inputs that refer to the new graph. New nodes take its origin.
    pub fn begin(&mut self, id: NodeId) -> Node {
        let mut node = self.old.node(id).clone();
        node.inputs.iter_mut().for_each(|input| *input = self.get(*input));
        self.new.origin = node.origin.clone();
        node
    }

    /// Appends what `begin` returned.
    pub fn keep(&mut self, id: NodeId, node: Node) {
        let copy = self.new.append(node);
        for old in self.old.results(id) {
            self.set(old, Value { node: copy, ..old });
        }
    }

    pub fn copy(&mut self, id: NodeId) {
        let node = self.begin(id);
        self.keep(id, node);
    }

    /// Lets `values` stand for an old node's results, whose types they must have.
    pub fn replace(&mut self, id: NodeId, values: &[Value]) -> Result<()> {
        check_replacement(&self.new, self.old.node(id), values)?;
        self.old.results(id).zip(values).for_each(|(old, &new)| self.set(old, new));
        Ok(())
    }

    pub fn finish(mut self) -> Graph {
        self.new.outputs = self.old.outputs.iter().map(|&output| self.get(output)).collect();
        self.new
    }
}

pub(super) fn check_replacement(graph: &Graph, node: &Node, values: &[Value]) -> Result<()> {
    if values.iter().map(|&value| graph.ty(value)).eq(&node.types) {
        return Ok(());
    }
    Err(Error::Invalid(format!("rewriting a {} changed its type", node.op.name())))
}
