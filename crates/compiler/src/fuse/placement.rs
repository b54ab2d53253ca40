//! Decides which nodes are computed inside their users, and which are stored in buffers.
//!
//! It walks the graph once, from the results back, and notes for each node how its users ask for its
//! elements. A node goes inside them if it is only a view, or if that computes each of its elements once.
//! So placement never adds arithmetic, and what one stored node takes in stays bounded.
//!
//! It weighs no costs and joins no stored nodes. `merge` and `recompute` do that later, on nests.

use millstream_graph::{Graph, Node, NodeId, Op, Value};

use super::tangles::Tangles;
use super::updates::{CHEAP_COPY, passed_through};
use crate::Target;
use crate::passes::patterns::gathers_matrices;
use crate::target::Machine;

/// A reduction over this many elements is always written out.
const SHORT_REDUCTION: usize = 4;
/// So is one over this many, if its operand is larger than all that it is made from.
const SHORT_REDUCTION_OF_BROADCASTS: usize = 32;
const SHORT_WINDOW: usize = 25;
/// A concatenation inside its user evaluates a choice for each piece.
const FEW_PIECES: usize = 8;
/// With up to this many rows or columns, a GPU's product stages its other operand about once.
const THIN_PRODUCT: usize = 64;
/// Copying an operand that is used more often than this costs less than a library's product gains.
const COPY_REUSE: usize = 512;
/// The most ops from stored bytes to an operand that is computed as it is staged.
const DECODING_OPS: usize = 6;
/// The nodes that one stored node takes in. It also bounds the depth of `lower`'s recursion.
const NODES_IN_A_ROOT: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A parameter, or a constant with distinct elements.
    Given,
    /// The same bytes as its input under another type, so a view if that is not in memory.
    Alias,
    /// Costs nothing to evaluate many times.
    View,
    /// Each element has an expression of its own.
    Pointwise,
    /// Needs loops of its own.
    Loops,
    /// Not generated from a nest, so all its inputs and results are in memory.
    Opaque { scratch_bytes: Option<usize> },
}

#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub kind: Kind,
    /// Whether its results have buffers.
    pub stored: bool,
    /// Whether users compute it, even if it is stored as well.
    pub inline: bool,
    /// The stored node that it went into first.
    pub root: NodeId,
}

/// A set of uses that ask for the same element at the same time.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Site {
    user: NodeId,
    input: usize,
    root: NodeId,
    /// How many times the root's expression spells it out.
    copies: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Uses {
    None,
    Once(Site),
    /// Elements are asked for more than once, by this root among others.
    Repeated(NodeId),
}

pub fn place(graph: &Graph, target: &Target) -> Vec<Placement> {
    let kinds = kinds(graph, target);
    let count = kinds.len();
    let (mut uses, mut needs_buffer) = (vec![Uses::None; count], vec![false; count]);
    let (mut taken, mut leaves, mut depth) = (vec![0; count], vec![0; count], vec![0; count]);
    let (updated, mut feeds_product) = (updated_nodes(graph), vec![false; count]);
    let mut tangles = vec![Tangles::default(); count];
    graph.outputs.iter().for_each(|output| needs_buffer[output.node.index()] = true);

    let mut placements = Vec::with_capacity(count);
    for id in graph.ids().rev() {
        let (node, kind, at) = (graph.node(id), kinds[id.index()], id.index());
        let sources = node.inputs.iter().filter(|input| !is_splat(graph, **input)).count();
        let fits = |site: &Site| {
            taken[site.root.index()] + site.copies <= NODES_IN_A_ROOT
                && leaves[site.root.index()] + sources < target.machine.max_buffers()
        };
        let reads_updated = node.inputs.first().is_some_and(|&input| {
            let is_part = || 2 * node.types[0].elements() <= graph.ty(input).elements();
            let slices = matches!(node.op, Op::Slice(_) | Op::DynamicSlice(_) | Op::Gather { .. });
            slices && is_part() && updated[through_aliases(graph, input).node.index()]
        });
        let inline = match (kind, uses[at]) {
            // Were it read later, the tensor that it is a part of could not be updated in place.
            _ if reads_updated => false,
            _ if tangles[at].refuses(node) => false,
            (Kind::Alias | Kind::View, _) => depth[at] < NODES_IN_A_ROOT || node.inputs.is_empty(),
            // Its input is the cheaper one to store.
            (Kind::Pointwise, _)
                if widens(graph, node) && !needs_buffer[at] && !feeds_product[at] =>
            {
                depth[at] < NODES_IN_A_ROOT
            }
            (Kind::Pointwise, Uses::Once(site)) => !needs_buffer[at] && fits(&site),
            _ => false,
        };
        let stored = needs_buffer[at] || !inline;
        let root = match uses[at] {
            Uses::Once(Site { root, .. }) | Uses::Repeated(root) if inline => root,
            _ => id,
        };
        placements.push(Placement { kind, stored, inline, root });

        let own = Uses::Once(Site { user: id, input: 0, root: id, copies: 1 });
        let asked = match uses[at] {
            Uses::None => own,
            _ if !inline => own,
            _ if stored => Uses::Repeated(root),
            asked => asked,
        };
        if let Uses::Once(site) = asked {
            taken[site.root.index()] += site.copies;
            leaves[site.root.index()] += sources.saturating_sub(usize::from(inline));
        }
        for (position, input) in node.inputs.iter().enumerate() {
            let from = input.node.index();
            needs_buffer[from] |= match kind {
                Kind::Opaque { .. } => true,
                Kind::Alias => stored || matches!(node.op, Op::Bitcast(_)),
                Kind::Loops => position < updated_inputs(node),
                _ => false,
            };
            feeds_product[from] |= match node.op {
                _ if is_cpu_prologue(graph, node, *input, target) => false,
                Op::Dot(_) | Op::Convolution(_) => kind == Kind::Loops,
                _ => inline && feeds_product[at],
            };
            depth[from] = depth[from].max(if inline { depth[at] + 1 } else { 0 });
            let seen = if inline { tangles[at] } else { Tangles::default() };
            tangles[from] = seen.pass_on(graph, node, position, tangles[from]);
            let is_staged = kind == Kind::Loops
                && (is_read_in_place(graph, node, position, target)
                    || is_scattered_once(graph, node, position, target));
            let demand =
                if is_staged { Demand::Once(1) } else { demand(graph, node, kind, position) };
            let new = match (asked, demand) {
                (Uses::Once(_), Demand::Same) => asked,
                (Uses::Once(site), Demand::Once(copies)) => {
                    let copies = site.copies * copies;
                    Uses::Once(Site { user: id, input: position, copies, ..site })
                }
                _ => Uses::Repeated(root),
            };
            uses[from] =
                if [Uses::None, new].contains(&uses[from]) { new } else { Uses::Repeated(root) };
        }
    }
    placements.reverse();
    placements
}

/// How a node asks for the elements of an input.
enum Demand {
    /// At its own position.
    Same,
    /// Each at most once, in an expression that is written out this many times.
    Once(usize),
    Repeated,
}

fn demand(graph: &Graph, node: &Node, kind: Kind, position: usize) -> Demand {
    let input = graph.ty(node.inputs[position]);
    let elements = node.types.first().map_or(0, |ty| ty.elements());
    let once_if = |once: bool, copies: usize| match kind {
        _ if !once => Demand::Repeated,
        Kind::Pointwise => Demand::Once(copies.max(1)),
        _ => Demand::Once(1),
    };
    match &node.op {
        op if op.is_elementwise() => Demand::Same,
        Op::Bitcast(dtype) if dtype.bits() == input.dtype.bits() => Demand::Same,
        Op::Bitcast(dtype) => once_if(dtype.bits() > input.dtype.bits(), 16),
        Op::Broadcast { .. } => once_if(input.elements() == elements, 1),
        Op::DynamicSlice(_) => once_if(position == 0, 1),
        Op::DynamicUpdateSlice => once_if(position < 2, 1),
        Op::Pad(axes) => once_if(position == 0 && axes.iter().all(|axis| axis.interior == 0), 1),
        Op::Gather { slice_sizes, .. } => {
            let components = input.elements() / elements.max(1);
            once_if(position == 1 && slice_sizes.iter().all(|&size| size == 1), components)
        }
        Op::Scatter { axes, .. } => {
            // A lone element may be asked for twice, and is not computed in vectors.
            let window = || axes.window.iter().map(|&axis| input.shape[axis]).product::<usize>();
            once_if(position > node.types.len() && window() > SHORT_REDUCTION, 1)
        }
        Op::Reduce { .. } | Op::Scan { .. } => {
            once_if(position < node.types.len(), input.elements() / elements.max(1))
        }
        Op::ReduceWindow { .. } | Op::Dot(_) | Op::Convolution(_) => {
            let terms = terms(graph, node);
            let is_operand = input.rank() > 0 || terms * elements == 1;
            // The schedules of products count on operands that are plain loads.
            let is_plain = kind == Kind::Loops && matches!(node.op, Op::Convolution(_));
            once_if(is_operand && !is_plain && terms * elements <= input.elements(), terms)
        }
        _ => Demand::Once(1),
    }
}

/// Whether a product should take this operand from what it is made of, with no stored copy.
fn is_read_in_place(graph: &Graph, node: &Node, position: usize, target: &Target) -> bool {
    is_prologue(graph, node, node.inputs[position], target)
        || is_cpu_prologue(graph, node, node.inputs[position], target)
        || is_chosen_matrix(graph, node, position)
}

/// Whether each product of a batch takes a whole matrix that data chooses, as an expert's weights are.
fn is_chosen_matrix(graph: &Graph, node: &Node, position: usize) -> bool {
    let (Op::Dot(dot), operand) = (&node.op, node.inputs[position]) else { return false };
    let op @ Op::Gather { axes, .. } = &graph.node(operand.node).op else { return false };
    let batch = [&dot.lhs_batch, &dot.rhs_batch][position];
    (0..graph.ty(operand).rank()).all(|axis| axes.window.contains(&axis) || batch.contains(&axis))
        && gathers_matrices(op)
}

/// How many of a product's terms each element of an operand is in.
fn reuse(graph: &Graph, node: &Node, operand: Value) -> usize {
    terms(graph, node).saturating_mul(node.types[0].elements())
        / graph.ty(operand).elements().max(1)
}

/// Whether a thin product on a GPU should decode this operand from bytes, in place of reading a wider copy.
fn is_prologue(graph: &Graph, node: &Node, operand: Value, target: &Target) -> bool {
    matches!((&node.op, &target.machine), (Op::Dot(_), Machine::Gpu(_)))
        && (2..=THIN_PRODUCT).contains(&reuse(graph, node, operand))
        && is_decoded(graph, operand, DECODING_OPS)
}

/// The same for the larger operand of a CPU's product. One of any size can decode as it packs.
fn is_cpu_prologue(graph: &Graph, node: &Node, operand: Value, target: &Target) -> bool {
    matches!((&node.op, &target.machine), (Op::Dot(_), Machine::Cpu(_)))
        && graph.dtype(operand).is_float()
        && terms(graph, node) > SHORT_REDUCTION
        && node.inputs.iter().all(|&it| graph.ty(it).elements() <= graph.ty(operand).elements())
        && is_widened(graph, operand, DECODING_OPS)
}

/// Whether a GPU's scatter of single elements should compute this input itself. Without wide atomics it
/// sorts the updates of a sum, and would then gather all that they are computed from.
fn is_scattered_once(graph: &Graph, node: &Node, position: usize, target: &Target) -> bool {
    let (Op::Scatter { axes, .. }, Machine::Gpu(gpu)) = (&node.op, &target.machine) else {
        return false;
    };
    let updates = graph.ty(node.inputs[node.inputs.len() - 1]);
    let is_update = position > node.types.len() && gpu.wide_atomics && updates.dtype.bits() <= 32;
    axes.window.iter().all(|&axis| updates.shape[axis] == 1)
        && (position == node.types.len() || is_update)
}

fn is_decoded(graph: &Graph, value: Value, ops: usize) -> bool {
    let node = graph.node(value.node);
    if widens(graph, node) && graph.dtype(node.inputs[0]).bytes() == 1 {
        return true;
    }
    ops > 1 && keeps_elements(node) && node.inputs.iter().any(|&it| is_decoded(graph, it, ops - 1))
}

/// Whether a value is made only of narrower elements, and of scales or offsets that they share.
fn is_widened(graph: &Graph, value: Value, ops: usize) -> bool {
    let node = graph.node(value.node);
    let is_shared = |it: &&Value| {
        matches!(graph.node(it.node).op, Op::Broadcast { .. }) || is_splat(graph, **it)
    };
    let mut own = node.inputs.iter().filter(|it| !is_shared(it)).peekable();
    widens(graph, node)
        || ops > 1
            && keeps_elements(node)
            && own.peek().is_some()
            && own.all(|&it| is_widened(graph, it, ops - 1))
}

fn keeps_elements(node: &Node) -> bool {
    node.op.is_elementwise() || matches!(node.op, Op::Reshape(_) | Op::Transpose(_))
}

fn kinds(graph: &Graph, target: &Target) -> Vec<Kind> {
    // The size of the largest tensor that each node is computed from without a loop.
    let mut source_sizes: Vec<usize> = Vec::with_capacity(graph.nodes().len());
    let has_epilogue = epilogues(graph);
    let kinds = graph.nodes().iter().zip(has_epilogue).map(|(node, has_epilogue)| {
        let kind = kind(graph, node, target, &source_sizes, has_epilogue);
        let own = node.types.first().map_or(0, |ty| ty.elements());
        let inputs = node.inputs.iter().map(|input| source_sizes[input.node.index()]);
        source_sizes.push(match kind {
            Kind::Alias | Kind::View | Kind::Pointwise => inputs.max().unwrap_or(1).min(own),
            _ => own,
        });
        kind
    });
    kinds.collect()
}

/// For each node, whether an elementwise op takes its result.
fn epilogues(graph: &Graph) -> Vec<bool> {
    let mut has_epilogue = vec![false; graph.nodes().len()];
    let elementwise = graph.nodes().iter().filter(|node| node.op.is_elementwise());
    for &input in elementwise.flat_map(|node| &node.inputs) {
        has_epilogue[through_aliases(graph, input).node.index()] = true;
    }
    has_epilogue
}

fn kind(
    graph: &Graph,
    node: &Node,
    target: &Target,
    source_sizes: &[usize],
    has_epilogue: bool,
) -> Kind {
    let input = |position: usize| graph.ty(node.inputs[position]);
    let pointwise_if = |condition: bool| if condition { Kind::Pointwise } else { Kind::Loops };
    let is_empty = node.types.iter().all(|ty| ty.elements() == 0);
    let library = || {
        let types: Vec<_> = node.inputs.iter().map(|&input| graph.ty(input)).collect();
        let libraries = target.libraries.as_ref().filter(|_| !is_empty)?;
        let saves_a_copy = |at: usize| {
            is_read_in_place(graph, node, at, target)
                && reuse(graph, node, node.inputs[at]) <= COPY_REUSE
        };
        let is_fused = has_epilogue && libraries.loses_to_fusion(&node.op, &types)
            || (0..node.inputs.len()).any(saves_a_copy);
        if is_fused { None } else { libraries.scratch_bytes(&node.op, &types) }
    };
    match &node.op {
        Op::Parameter(_) => Kind::Given,
        Op::While { .. } | Op::Case { .. } | Op::HostCall { .. } | Op::Exchange { .. } => {
            Kind::Opaque { scratch_bytes: None }
        }
        _ if is_empty => Kind::Given,
        Op::Constant(literal) if !literal.is_splat() || literal.ty().dtype.is_complex() => {
            Kind::Given
        }
        Op::Reshape(_) => Kind::Alias,
        Op::Bitcast(to) => {
            let from = input(0).dtype;
            let regroups = from.bits() != to.bits() || from.is_complex() || to.is_complex();
            if regroups && from.bits().min(to.bits()) >= 8 { Kind::Alias } else { Kind::Pointwise }
        }
        Op::Constant(_)
        | Op::Iota { .. }
        | Op::Broadcast { .. }
        | Op::Transpose(_)
        | Op::Reverse(_)
        | Op::Slice(_)
        | Op::DynamicSlice(_) => Kind::View,
        op if op.is_elementwise() => Kind::Pointwise,
        Op::Pad(_) | Op::Gather { .. } => Kind::Pointwise,
        Op::Concatenate { .. } => {
            let even = node.inputs.iter().all(|&piece| graph.ty(piece) == input(0));
            let of_loops = |piece: &Value| {
                let op = &graph.node(through_aliases(graph, *piece).node).op;
                matches!(op, Op::Dot(_) | Op::Convolution(_))
            };
            // As in a roll, or the padding of an edge.
            let is_view = |piece: &Value| {
                matches!(
                    graph.node(piece.node).op,
                    Op::Slice(_) | Op::Reverse(_) | Op::Broadcast { .. } | Op::Constant(_)
                )
            };
            let rearranges = node.inputs.len() <= 3
                && node.inputs.iter().filter(|piece| !is_view(piece)).count() <= 1;
            let worthwhile = (even || rearranges) && !node.inputs.iter().any(of_loops);
            pointwise_if(
                node.inputs.len() <= FEW_PIECES && (worthwhile || node.types[0].elements() <= 64),
            )
        }
        Op::DynamicUpdateSlice => {
            let is_fixed = node.inputs[2..].iter().all(|&start| is_splat(graph, start));
            pointwise_if(is_fixed && 2 * input(1).elements() >= input(0).elements())
        }
        // Any other was written out.
        Op::Sort { .. } | Op::Fft { .. } | Op::Matrix(_) => {
            Kind::Opaque { scratch_bytes: library() }
        }
        _ if library().is_some() => Kind::Opaque { scratch_bytes: library() },
        Op::Reduce { .. } => {
            let is_virtual = 4 * source_sizes[node.inputs[0].node.index()] <= input(0).elements()
                && node.types[0].elements() >= 256;
            let limit = if is_virtual { SHORT_REDUCTION_OF_BROADCASTS } else { SHORT_REDUCTION };
            pointwise_if(terms(graph, node) <= limit)
        }
        Op::Dot(_) => pointwise_if(terms(graph, node) <= SHORT_REDUCTION),
        Op::ReduceWindow { .. } => pointwise_if(terms(graph, node) <= SHORT_WINDOW),
        Op::Convolution(convolution) => {
            let groups = convolution.feature_groups * convolution.batch_groups;
            let is_depthwise = input(1).shape[convolution.filter.batch] == groups;
            let limit = if is_depthwise { SHORT_WINDOW } else { 1 };
            pointwise_if(terms(graph, node) <= limit)
        }
        _ => Kind::Loops,
    }
}

/// How many terms go into each element of a reduction or a product.
fn terms(graph: &Graph, node: &Node) -> usize {
    let shape = |position: usize| &graph.ty(node.inputs[position]).shape;
    match &node.op {
        Op::Reduce { axes, .. } => axes.iter().map(|&axis| shape(0)[axis]).product(),
        Op::ReduceWindow { window, .. } => window.iter().map(|axis| axis.size).product(),
        Op::Dot(dot) => dot.lhs_contract.iter().map(|&axis| shape(0)[axis]).product(),
        Op::Convolution(convolution) => {
            let taps: usize = convolution.window.iter().map(|axis| axis.size).product();
            taps * shape(1)[convolution.filter.feature]
        }
        _ => 1,
    }
}

/// How many of a node's first inputs it updates.
fn updated_inputs(node: &Node) -> usize {
    match node.op {
        Op::DynamicUpdateSlice | Op::Scatter { .. } => node.types.len(),
        _ => 0,
    }
}

fn updated_nodes(graph: &Graph) -> Vec<bool> {
    let mut updated = vec![false; graph.nodes().len()];
    for node in graph.nodes() {
        let passed = passed_through(node).into_iter().map(|(input, _)| &node.inputs[input]);
        let passed = passed.filter(|&&input| graph.ty(input).bytes() > CHEAP_COPY);
        for &input in node.inputs[..updated_inputs(node)].iter().chain(passed) {
            updated[through_aliases(graph, input).node.index()] = true;
        }
    }
    updated
}

fn widens(graph: &Graph, node: &Node) -> bool {
    matches!(node.op, Op::Convert(dtype) if dtype.bytes() > graph.dtype(node.inputs[0]).bytes())
}

fn through_aliases(graph: &Graph, value: Value) -> Value {
    let node = graph.node(value.node);
    if matches!(node.op, Op::Reshape(_)) { node.inputs[0] } else { value }
}

fn is_splat(graph: &Graph, value: Value) -> bool {
    matches!(&graph.node(value.node).op, Op::Constant(literal) if literal.is_splat())
}
