//! Replaces a sort of long rows by a selection, where only a few ranks of each row are read, as for
//! a median or a quantile.
//!
//! A reader is a slice or a gather that plainly runs through all the rows. Which ranks it reads is
//! found by applying it to the positions. A count of what the rows hold is given them unsorted. Any
//! other use keeps the sort, and so does a sort of several operands or by several keys.

use itertools::Itertools;
use millstream_graph::{DType, Dims, Graph, IndexingAxes, Monoid, Node, NodeId, Op, Result, Value};
use rustc_hash::{FxHashMap, FxHashSet};

use super::axes::{other_axes, pick, proper_axes, sorting};
use super::rewrite::{Rewriter, for_each_graph};
use crate::arrays::{Array, Scope};
use crate::composites::{MAX_AXIS, has_one_key, select};
use crate::target::{Machine, Target};

/// Where selection is faster than the device's sort.
pub(super) struct Limits {
    /// A selection takes more launches, and longer to compile.
    pub least_elements: usize,
    /// For one rank of each row, for two, and so on: its time grows with their number.
    pub least_lengths: &'static [usize],
}

const CPU: Limits =
    Limits { least_elements: 1 << 17, least_lengths: &[256, 1024, 1 << 20, 1 << 20] };
/// Shorter rows are sorted in shared memory.
const GPU: Limits = Limits { least_elements: 1 << 23, least_lengths: &[1 << 12; 2] };

struct Selection {
    sort: NodeId,
    readers: Vec<Reader>,
    /// What the later readers' positions need, and the first reader comes before.
    hoisted: Vec<NodeId>,
}

struct Reader {
    id: NodeId,
    /// Its result's axes, with those that run through the rows first.
    order: Dims,
}

pub fn select_ranks(graph: Graph, target: &Target) -> Result<Graph> {
    select_within(graph, if matches!(target.machine, Machine::Gpu(_)) { &GPU } else { &CPU })
}

pub(super) fn select_within(graph: Graph, limits: &Limits) -> Result<Graph> {
    for_each_graph(graph, &|op| matches!(op, Op::Sort { .. }), &mut |graph| {
        let edges =
            graph.ids().flat_map(|id| graph.node(id).inputs.iter().map(move |it| (it.node, id)));
        let users: FxHashMap<_, _> = edges.unique().into_group_map().into_iter().collect();
        let selections =
            graph.ids().filter_map(|id| Selection::of(graph, &users, id, limits)).collect_vec();
        let sorts: FxHashSet<_> = selections.iter().map(|it| it.sort).collect();
        let starts: FxHashMap<_, _> = selections.iter().map(|it| (it.readers[0].id, it)).collect();
        let mut rewriter = Rewriter::new(graph);
        for id in graph.ids() {
            if sorts.contains(&id) {
                rewriter.set(id.result(0), rewriter.get(graph.node(id).inputs[0]));
            } else if let Some(selection) = starts.get(&id) {
                selection.emit(&mut rewriter)?;
            } else {
                copy_once(&mut rewriter, id);
            }
        }
        Ok(rewriter.finish())
    })
}

fn copy_once(rewriter: &mut Rewriter, id: NodeId) {
    if rewriter.old.results(id).next().is_none_or(|result| rewriter.lookup(result).is_none()) {
        rewriter.copy(id);
    }
}

impl Selection {
    fn of(
        graph: &Graph,
        users: &FxHashMap<NodeId, Vec<NodeId>>,
        sort: NodeId,
        limits: &Limits,
    ) -> Option<Self> {
        let node = graph.node(sort);
        let (&Op::Sort { axis, ref comparator }, [ty]) = (&node.op, &node.types[..]) else {
            return None;
        };
        let length = ty.shape[axis];
        (ty.elements() >= limits.least_elements && length <= MAX_AXIS && has_one_key(comparator))
            .then_some(())?;

        // These hold the rows' elements, or functions of them, in an order that nothing may notice.
        let (mut unordered, mut readers, mut next) = (vec![sort], Vec::new(), 0);
        while let Some(&source) = unordered.get(next) {
            (!graph.outputs.contains(&source.result(0))).then_some(())?;
            for &id in users.get(&source)? {
                let user = graph.node(id);
                let is_uniform = |input: &Value| {
                    input.node == source || graph.literal(*input).is_some_and(|it| it.is_splat())
                };
                if user.op.is_elementwise() && user.inputs.iter().all(is_uniform) {
                    unordered.push(id);
                } else if !is_count(graph, user, axis) {
                    let is_read = source == sort
                        && user.inputs.iter().positions(|it| it.node == sort).eq([0]);
                    readers.push(Reader {
                        id,
                        order: is_read.then(|| rows_first(graph, user, axis))??,
                    });
                }
            }
            next += 1;
        }
        let read: usize = readers.iter().map(|it| graph.node(it.id).types[0].elements()).sum();
        let ranks = read / (ty.elements() / length);
        (length >= *limits.least_lengths.get(ranks.checked_sub(1)?)?).then_some(())?;

        let positions = readers.iter().flat_map(|it| &graph.node(it.id).inputs[1..]);
        let (mut wanted, mut hoisted) =
            (positions.map(|it| it.node).collect_vec(), FxHashSet::default());
        while let Some(id) = wanted.pop() {
            if id >= readers[0].id && hoisted.insert(id) {
                use Op::*;
                let Node { op, inputs, .. } = graph.node(id);
                let is_plain = matches!(
                    op,
                    Constant(_) | Iota { .. } | Reshape(_) | Broadcast { .. } | Concatenate { .. }
                );
                (is_plain || op.is_elementwise()).then_some(())?;
                wanted.extend(inputs.iter().map(|it| it.node));
            }
        }
        Some(Self { sort, readers, hoisted: hoisted.into_iter().sorted().collect() })
    }

    fn emit(&self, rewriter: &mut Rewriter) -> Result<()> {
        self.hoisted.iter().for_each(|&id| copy_once(rewriter, id));
        let Op::Sort { axis, comparator } = &rewriter.old.node(self.sort).op else {
            unreachable!("a selection replaces a sort")
        };
        let nodes = self.readers.iter().map(|reader| rewriter.begin(reader.id)).collect_vec();
        let (graph, input) = (&mut rewriter.new, nodes[0].inputs[0]);
        let ty = graph.ty(input).with_dtype(DType::I32);
        let (length, positions) = (ty.shape[*axis], graph.iota(ty.clone(), *axis)?);
        let mut inputs = vec![input];
        for node in &nodes {
            inputs.push(graph.add(node.op.clone(), &[&[positions], &node.inputs[1..]].concat())?);
        }
        let results = Scope::build(graph, &inputs, |inputs| {
            let count = ty.elements() / length;
            let order = [&other_axes(ty.rank(), &[*axis])[..], &[*axis]].concat();
            let rows = inputs[0].transpose(&order).reshape(&[count, length]);
            let ranks = inputs[1..].iter().zip(&self.readers).map(|(ranks, reader)| {
                ranks.transpose(&reader.order).reshape(&[count, ranks.ty().elements() / count])
            });
            let ranks = ranks.collect_vec();
            let (found, mut end) = (select(comparator, rows, Array::concatenate(&ranks, 1)), 0);
            let results =
                self.readers.iter().zip(&nodes).zip(ranks).map(|((reader, node), ranks)| {
                    end += ranks.size(1);
                    let own = found.slice(1, end - ranks.size(1)..end);
                    own.reshape(&pick(&node.types[0].shape, &reader.order))
                        .transpose(&sorting(&reader.order))
                });
            Ok(results.collect())
        })?;
        self.readers
            .iter()
            .zip(results)
            .try_for_each(|(reader, it)| rewriter.replace(reader.id, &[it]))
    }
}

/// Whether it sums flags along the axis.
fn is_count(graph: &Graph, node: &Node, axis: usize) -> bool {
    let (Op::Reduce { axes, combiner }, [terms, _]) = (&node.op, &node.inputs[..]) else {
        return false;
    };
    let terms = graph.node(terms.node);
    axes.contains(&axis)
        && Monoid::of(combiner) == Some(Monoid::Add)
        && matches!(terms.op, Op::Convert(_))
        && graph.dtype(terms.inputs[0]) == DType::Bool
}

/// [`Reader::order`], if the node reads equally many elements of each row, and some.
fn rows_first(graph: &Graph, node: &Node, axis: usize) -> Option<Dims> {
    let (shape, result) = (graph.shape(node.inputs[0]), node.types.first()?);
    let is_reader = matches!(node.op, Op::Slice(_) | Op::DynamicSlice(_) | Op::Gather { .. });
    (is_reader && result.elements() > 0).then_some(())?;
    let rows = proper_axes(shape).into_iter().filter(|&it| it != axis).map(|along| {
        let own = match &node.op {
            Op::Gather { axes, .. } => gathered_axis(graph, node, axes, along)?,
            _ => along,
        };
        (result.shape[own] == shape[along]).then_some(own)
    });
    let rows: Dims = rows.collect::<Option<_>>()?;
    rows.iter().all_unique().then(|| [&rows[..], &other_axes(result.rank(), &rows)].concat().into())
}

/// The axis of a gather's result that counts along this axis of its tensor.
fn gathered_axis(graph: &Graph, node: &Node, axes: &IndexingAxes, along: usize) -> Option<usize> {
    let position = |list: &[usize]| list.iter().position(|&it| it == along);
    let without_window = [&axes.collapsed[..], &axes.operand_batch].concat();
    if let Some(at) = position(&other_axes(graph.ty(node.inputs[0]).rank(), &without_window)) {
        return Some(axes.window[at]);
    }
    let of_indices = match position(&axes.operand_batch) {
        Some(at) => axes.indices_batch[at],
        None => {
            let indices = graph.node(node.inputs[1].node);
            let is_stacked = indices.op == Op::Concatenate { axis: axes.index_vector }
                && indices.inputs.iter().all(|&it| graph.shape(it)[axes.index_vector] == 1);
            let component = position(&axes.index_map).filter(|_| is_stacked)?;
            counting_axis(graph, indices.inputs[component]).filter(|&it| it != axes.index_vector)?
        }
    };
    let batch = other_axes(node.types[0].rank(), &axes.window);
    Some(batch[of_indices - usize::from(of_indices > axes.index_vector)])
}

/// The axis whose position each element holds.
fn counting_axis(graph: &Graph, value: Value) -> Option<usize> {
    let node = graph.node(value.node);
    match &node.op {
        Op::Iota { axis, ty } => (ty.dtype.bits() >= 32).then_some(*axis),
        Op::Broadcast { axes, .. } => {
            let inner = counting_axis(graph, node.inputs[0])?;
            (graph.shape(node.inputs[0])[inner] == node.types[0].shape[axes[inner]])
                .then(|| axes[inner])
        }
        Op::Reshape(shape) => {
            let (inner, before) =
                (counting_axis(graph, node.inputs[0])?, graph.shape(node.inputs[0]));
            let stride = |shape: &[usize], axis: usize| shape[axis + 1..].iter().product::<usize>();
            (0..shape.len()).find(|&it| {
                shape[it] == before[inner] && stride(shape, it) == stride(before, inner)
            })
        }
        _ => None,
    }
}
