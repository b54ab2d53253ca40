//! The reference interpreter: what each op means, written to be read rather than to be fast.
//!
//! Every node's results are rounded to their type. Within a node, floats are computed as f64.

mod contraction;
mod element;
mod fft;
mod matrix;
mod movement;
mod random;
mod regions;
mod spectral;

use itertools::Itertools;
use smallvec::SmallVec;

use crate::{Dims, Error, Exchange, Graph, Literal, Node, Op, Result, TensorType, infer};

/// The largest tensor that the interpreter will store.
const MAX_BYTES: usize = 1 << 32;

/// What a running graph can reach outside itself.
pub trait Environment {
    /// Answers an `Op::HostCall`.
    fn host_call(&mut self, channel: i64, _inputs: &[&Literal]) -> Result<Vec<Literal>> {
        Err(Error::Invalid(format!("host_call: nothing answers channel {channel}")))
    }

    /// Hands an `Op::Exchange`'s input to the other devices. Returns this device's rank, and the
    /// input of each rank.
    fn share(&mut self, _input: &Literal) -> Result<(usize, Vec<Literal>)> {
        Err(Error::Invalid("a program for several devices was run on one".into()))
    }

    /// Sees each node that has run, in loops and branches too. It may change the results'
    /// elements, or end the run.
    fn observe(
        &mut self,
        _node: &Node,
        _inputs: &[&Literal],
        _results: &mut [Literal],
    ) -> Result<()> {
        Ok(())
    }
}

impl Environment for () {}

/// Runs a graph that makes no host calls.
pub fn interpret(graph: &Graph, arguments: &[Literal]) -> Result<Vec<Literal>> {
    interpret_in(&mut (), graph, arguments)
}

pub fn interpret_in(
    environment: &mut dyn Environment,
    graph: &Graph,
    arguments: &[Literal],
) -> Result<Vec<Literal>> {
    let expected = graph.parameters().iter().map(|&parameter| graph.ty(parameter));
    check_types("the arguments", arguments, expected)?;
    let mut uses = vec![0usize; graph.nodes().len()];
    for value in graph.nodes().iter().flat_map(|node| &node.inputs).chain(&graph.outputs) {
        uses[value.node.index()] += 1;
    }
    let mut values: Vec<Vec<Literal>> = Vec::with_capacity(uses.len());
    for node in graph.nodes() {
        let inputs =
            node.inputs.iter().map(|input| &values[input.node.index()][input.result as usize]);
        let inputs = inputs.collect_vec();
        let mut results = match node.op {
            Op::Parameter(position) => vec![arguments[position].clone()],
            _ => run(environment, &node.op, &inputs, &node.types)?,
        };
        environment.observe(node, &inputs, &mut results)?;
        values.push(results);
        for input in node.inputs.iter().map(|input| input.node.index()) {
            uses[input] -= 1;
            if uses[input] == 0 {
                values[input].clear();
            }
        }
    }
    let outputs = graph.outputs.iter();
    Ok(outputs.map(|output| values[output.node.index()][output.result as usize].clone()).collect())
}

/// Runs one op. Elementwise ops and views keep splats as splats.
pub fn evaluate(op: &Op, inputs: &[&Literal]) -> Result<Vec<Literal>> {
    let types = infer(op, &inputs.iter().map(|input| input.ty()).collect_vec())?;
    run(&mut (), op, inputs, &types)
}

fn run(
    environment: &mut dyn Environment,
    op: &Op,
    inputs: &[&Literal],
    types: &[TensorType],
) -> Result<Vec<Literal>> {
    let owned = |inputs: &[&Literal]| inputs.iter().copied().cloned().collect_vec();
    match op {
        Op::Constant(literal) => Ok(vec![literal.clone()]),
        Op::Barrier => Ok(owned(inputs)),
        Op::While { condition, body } => {
            let mut state = owned(inputs);
            while interpret_in(environment, condition, &state)?[0].bits(0) != 0 {
                let next = interpret_in(environment, body, &state)?;
                state.splice(..next.len(), next);
            }
            state.truncate(types.len());
            Ok(state)
        }
        Op::Blas(blas) => interpret_in(environment, &blas.body, &owned(inputs)),
        Op::Case { branches } => {
            let branch = (inputs[0].bits(0) as usize).min(branches.len() - 1);
            interpret_in(environment, &branches[branch], &owned(&inputs[1..]))
        }
        Op::HostCall { channel, .. } => {
            let results = environment.host_call(*channel, inputs)?;
            check_types("a host call's results", &results, types.iter())?;
            Ok(results)
        }
        Op::Exchange { exchange, .. } => {
            let (rank, inputs) = environment.share(inputs[0])?;
            Ok(vec![exchanged(exchange, rank, &inputs, &types[0])])
        }
        Op::Mesh(_) => {
            Err(Error::Invalid(format!("{}: the program is not partitioned", op.name())))
        }
        _ => match splat_result(op, inputs, &types[0]) {
            Some(splat) => Ok(vec![splat]),
            None => compute(op, inputs, types),
        },
    }
}

fn exchanged(exchange: &Exchange, rank: usize, inputs: &[Literal], ty: &TensorType) -> Literal {
    let groups = match exchange {
        Exchange::Permute { sources } => return inputs[sources[rank]].clone(),
        Exchange::AllGather { groups } | Exchange::AllToAll { groups } => groups,
    };
    let found =
        groups.iter().find_map(|it| Some((it, it.iter().position(|&member| member == rank)?)));
    let (group, place) = found.expect("each rank is in a group");
    let row = ty.elements() / group.len();
    let start = if matches!(exchange, Exchange::AllToAll { .. }) { place * row } else { 0 };
    Literal::from_bits(ty.clone(), |at| inputs[group[at / row]].bits(start + at % row))
}

fn splat_result(op: &Op, inputs: &[&Literal], ty: &TensorType) -> Option<Literal> {
    let bits = match op {
        Op::Broadcast { .. }
        | Op::Reshape(_)
        | Op::Transpose(_)
        | Op::Reverse(_)
        | Op::Slice(_) => inputs[0].is_splat().then(|| inputs[0].bits(0))?,
        _ if op.is_elementwise() && inputs.iter().all(|input| input.is_splat()) => {
            element_at(op, inputs, ty, 0)
        }
        _ => return None,
    };
    Some(Literal::splat_bits(ty.clone(), bits))
}

fn element_at(op: &Op, inputs: &[&Literal], ty: &TensorType, position: usize) -> u128 {
    let bits: SmallVec<[u128; 3]> = inputs.iter().map(|input| input.bits(position)).collect();
    element::apply(op, inputs[0].ty().dtype, ty.dtype, &bits)
}

/// Runs an op that neither controls other nodes nor leaves the graph.
fn compute(op: &Op, inputs: &[&Literal], types: &[TensorType]) -> Result<Vec<Literal>> {
    let mut all = types.iter().chain(inputs.iter().map(|input| input.ty()));
    if let Some(ty) = all.find(|ty| ty.bytes() > MAX_BYTES) {
        return Err(Error::Unsupported(format!("interpreting a {ty}, which is over 4 GiB")));
    }
    if types.iter().all(|ty| ty.elements() == 0) {
        return Ok(types.iter().map(|ty| Literal::from_bits(ty.clone(), |_| 0)).collect());
    }
    let ty = &types[0];
    Ok(vec![match op {
        Op::Iota { axis, .. } => {
            let stride = ty.strides()[*axis];
            Literal::from_fn(ty.clone(), |position| position / stride % ty.shape[*axis])
        }
        Op::Bitcast(_) => movement::bitcast(inputs[0], ty),
        Op::Broadcast { axes, .. } => movement::broadcast(inputs[0], axes, ty),
        Op::Reshape(shape) => inputs[0].reshaped(shape)?,
        Op::Transpose(permutation) => movement::transpose(inputs[0], permutation, ty),
        Op::Reverse(axes) => movement::reverse(inputs[0], axes),
        Op::Slice(axes) => movement::slice(inputs[0], axes, ty),
        Op::Pad(axes) => movement::pad(inputs[0], inputs[1], axes, ty),
        Op::Concatenate { axis } => movement::concatenate(inputs, *axis, ty),
        Op::DynamicSlice(_) => movement::dynamic_slice(inputs[0], &inputs[1..], ty),
        Op::DynamicUpdateSlice => {
            movement::dynamic_update_slice(inputs[0], inputs[1], &inputs[2..])
        }
        Op::Gather { axes, slice_sizes } => {
            movement::gather(inputs[0], inputs[1], axes, slice_sizes, ty)
        }
        Op::Scatter { axes, combiner, .. } => return regions::scatter(axes, combiner, inputs),
        Op::Reduce { axes, combiner } => return regions::reduce(axes, combiner, inputs, types),
        Op::ReduceWindow { window, combiner } => {
            return regions::reduce_window(window, combiner, inputs, types);
        }
        Op::SelectAndScatter { window, select, scatter } => {
            regions::select_and_scatter(window, select, scatter, inputs)?
        }
        Op::Scan { axis, reverse, combiner } => {
            return regions::scan(*axis, *reverse, combiner, inputs, types);
        }
        Op::Dot(dot) => contraction::dot(dot, inputs[0], inputs[1], ty),
        Op::Convolution(op) => contraction::convolution(op, inputs[0], inputs[1], ty),
        Op::Sort { axis, comparator } => return regions::sort(*axis, comparator, inputs),
        Op::TopK { k } => return Ok(regions::top_k(*k, inputs[0], types)),
        Op::Fft { kind, lengths } => fft::transform(*kind, lengths, inputs[0], ty),
        Op::RandomBits { algorithm, ty } => return Ok(random::bits(*algorithm, inputs[0], ty)),
        Op::Matrix(op) => return Ok(matrix::run(*op, inputs, types)),
        _ => Literal::from_bits(ty.clone(), |position| element_at(op, inputs, ty, position)),
    }])
}

fn check_types<'a>(
    what: &str,
    given: &'a [Literal],
    mut expected: impl Iterator<Item = &'a TensorType> + Clone,
) -> Result<()> {
    if given.iter().map(Literal::ty).eq(expected.clone()) {
        return Ok(());
    }
    let (expected, given) = (expected.join(", "), given.iter().map(Literal::ty).join(", "));
    Err(Error::Invalid(format!("{what} must be ({expected}), not ({given})")))
}

/// The index at a row-major position.
fn index_at(shape: &[usize], mut position: usize) -> Dims {
    let mut index = Dims::from(shape);
    for entry in index.iter_mut().rev() {
        (*entry, position) = (position % *entry, position / *entry);
    }
    index
}

/// Every index of a shape, in row-major order.
fn indices(shape: &[usize]) -> impl Iterator<Item = Dims> {
    (0..shape.iter().product()).map(|position| index_at(shape, position))
}

/// The row-major position of an index.
fn position_of(shape: &[usize], index: impl IntoIterator<Item = usize>) -> usize {
    shape.iter().zip(index).fold(0, |position, (size, entry)| position * size + entry)
}

/// The positions that are reached by moving along `axes` alone, with the last one fastest.
fn offsets(ty: &TensorType, axes: &[usize]) -> Vec<usize> {
    let strides = ty.strides();
    axes.iter().fold(vec![0], |outer, &axis| {
        let steps = (0..ty.shape[axis]).map(|step| step * strides[axis]);
        outer.iter().cartesian_product(steps).map(|(outer, step)| outer + step).collect()
    })
}

/// The positions of each line of elements along `axis`.
fn lines(ty: &TensorType, axis: usize) -> impl Iterator<Item = Vec<usize>> + use<> {
    let along = offsets(ty, &[axis]);
    let starts = offsets(ty, &ty.other_axes(&[axis])).into_iter();
    starts.map(move |start| along.iter().map(|offset| start + offset).collect())
}

#[cfg(test)]
mod tests;
