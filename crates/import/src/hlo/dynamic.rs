//! Axes whose sizes are known only at run time. A tensor is kept at its largest shape, with its
//! real sizes beside it, and what lies beyond them is masked wherever it would reach a result.

use itertools::Itertools;
use millstream_graph::{
    BinaryOp, DType, Direction, Error, Graph, Op, Region, Result, SliceAxis, Value,
};
use rustc_hash::FxHashMap;

use super::proto::Instruction;
use super::{ops, types};

/// For each axis, an i32 scalar if it is dynamic.
type Sizes = Vec<Option<Value>>;

/// The dynamic tensors of one graph.
#[derive(Default)]
pub struct Dynamic(FxHashMap<Value, Sizes>);

fn unsupported<T>() -> Result<T> {
    Err(Error::Unsupported("this use of a shape that depends on data".into()))
}

impl Dynamic {
    /// Fails if any of the values is dynamic.
    pub fn refuse(&self, values: &[Value]) -> Result<()> {
        if values.iter().any(|value| self.0.contains_key(value)) { unsupported() } else { Ok(()) }
    }

    /// Adds an instruction, as `ops::add` does.
    pub fn add(
        &mut self,
        graph: &mut Graph,
        instruction: &Instruction,
        inputs: &[Value],
        regions: &[Region],
    ) -> Result<Vec<Value>> {
        let axis = instruction.dimensions.first().map(|&axis| axis as usize);
        match (instruction.opcode.as_str(), inputs, axis) {
            ("set-dimension-size", &[input, size], Some(axis)) if axis < graph.ty(input).rank() => {
                let bound = graph.shape(input)[axis] as i128;
                let is_bound = graph.literal(size).is_some_and(|it| it.get(0).to_i128() == bound);
                let mut sizes = self.sizes(graph, input);
                sizes[axis] = (!is_bound).then_some(size);
                return self.with_sizes(graph, input, sizes).map(|value| vec![value]);
            }
            ("get-dimension-size", &[input], Some(axis)) => {
                if let Some(&Some(size)) = self.sizes(graph, input).get(axis) {
                    return Ok(vec![size]);
                }
                return ops::add(graph, instruction, inputs, regions);
            }
            ("dynamic-reshape", &[input, ref given @ ..], _) => {
                let is_dynamic = instruction.shape.is_dynamic.iter();
                let sizes: Sizes =
                    given.iter().zip(is_dynamic).map(|(&size, is)| is.then_some(size)).collect();
                let shape = types::tensor(&instruction.shape)?.shape;
                let is_outermost = |shape: &[usize], sizes: &Sizes| {
                    sizes.iter().positions(Option::is_some).all(|axis| before(shape, axis) == 1)
                };
                if !is_outermost(&shape, &sizes)
                    || !is_outermost(graph.shape(input), &self.sizes(graph, input))
                {
                    return unsupported();
                }
                let reshaped = graph.reshape(input, &shape)?;
                return self.with_sizes(graph, reshaped, sizes).map(|value| vec![value]);
            }
            _ if self.refuse(inputs).is_ok() => {
                return ops::add(graph, instruction, inputs, regions);
            }
            _ => {}
        }
        // Adding it once shows its op and checks its operands; then it is added with masks.
        let first = ops::add(graph, instruction, inputs, regions)?;
        let Some(&result) = first.first().filter(|&result| !inputs.contains(result)) else {
            return Ok(first);
        };
        let op = graph.node(result.node).op.clone();
        let sizes = self.result_sizes(graph, instruction, &op, inputs, result)?;
        let masked = self.masked(graph, &op, inputs)?;
        let results = ops::add(graph, instruction, &masked, regions)?;
        results.into_iter().map(|result| self.with_sizes(graph, result, sizes.clone())).collect()
    }

    fn sizes(&self, graph: &Graph, value: Value) -> Sizes {
        self.0.get(&value).cloned().unwrap_or_else(|| vec![None; graph.ty(value).rank()])
    }

    /// A value of its own, since the same contents may also stand for other sizes.
    fn with_sizes(&mut self, graph: &mut Graph, value: Value, sizes: Sizes) -> Result<Value> {
        let shape = graph.shape(value).clone();
        if sizes.len() != shape.len() {
            return unsupported();
        }
        let copy = graph.add(Op::Reshape(shape), &[value])?;
        if sizes.iter().any(Option::is_some) {
            self.0.insert(copy, sizes);
        }
        Ok(copy)
    }

    fn result_sizes(
        &self,
        graph: &mut Graph,
        instruction: &Instruction,
        op: &Op,
        inputs: &[Value],
        result: Value,
    ) -> Result<Sizes> {
        let all = inputs.iter().map(|&input| self.sizes(graph, input)).collect_vec();
        let (from, shape) = (graph.shape(inputs[0]).clone(), graph.shape(result).clone());
        let of_any = |axis| all.iter().find_map(|sizes| *sizes.get(axis)?);
        let without = |sizes: &Sizes, axes: &[&[usize]]| {
            let kept = (0..sizes.len()).filter(|axis| axes.iter().all(|list| !list.contains(axis)));
            kept.map(|axis| sizes[axis]).collect_vec()
        };
        let dynamic_axes = || all[0].iter().positions(Option::is_some);
        let is_whole = |axis, slices: &[SliceAxis]| {
            slices[axis] == SliceAxis { start: 0, limit: from[axis], stride: 1 }
        };
        Ok(match op {
            _ if op.is_elementwise() => (0..shape.len()).map(of_any).collect(),
            Op::Concatenate { axis } if of_any(*axis).is_none() => {
                (0..shape.len()).map(of_any).collect()
            }
            Op::Slice(slices) if dynamic_axes().all(|axis| is_whole(axis, slices)) => {
                all[0].clone()
            }
            Op::Transpose(permutation) => permutation.iter().map(|&axis| all[0][axis]).collect(),
            Op::Broadcast { axes, .. } => (0..shape.len())
                .map(|to| all[0][axes.iter().position(|&axis| axis == to)?])
                .collect(),
            Op::Reduce { axes, .. } => without(&(0..from.len()).map(of_any).collect(), &[axes]),
            Op::Dot(dot) => {
                let batch = dot.lhs_batch.iter().zip(&dot.rhs_batch);
                let batch = batch.map(|(&lhs, &rhs)| all[0][lhs].or(all[1][rhs]));
                let lhs = without(&all[0], &[&dot.lhs_batch, &dot.lhs_contract]);
                let rhs = without(&all[1], &[&dot.rhs_batch, &dot.rhs_contract]);
                batch.chain(lhs).chain(rhs).collect()
            }
            Op::Gather { axes, .. }
                if dynamic_axes().all(|axis| axes.collapsed.contains(&axis)) =>
            {
                let mut batch = without(&all[1], &[&[axes.index_vector]]).into_iter();
                let size = |axis| if axes.window.contains(&axis) { None } else { batch.next()? };
                (0..shape.len()).map(size).collect()
            }
            Op::Scatter { axes, .. }
                if inputs.len() == 3 && axes.window.iter().all(|&axis| all[2][axis].is_none()) =>
            {
                all[0].clone()
            }
            Op::Reshape(_) => {
                let mut sizes = vec![None; shape.len()];
                for (axis, size) in
                    all[0].iter().enumerate().filter_map(|(at, it)| Some((at, (*it)?)))
                {
                    // Only as the outermost of the axes that merge or split are its elements in a row.
                    let is_target = |&to: &usize| {
                        instruction.shape.is_dynamic.get(to) == Some(&true)
                            && before(&shape, to) == before(&from, axis)
                    };
                    let Some(to) = (0..shape.len()).find(is_target) else { return unsupported() };
                    let common = gcd(shape[to], from[axis]).max(1);
                    let size = graph.binary_with(BinaryOp::Multiply, size, shape[to] / common)?;
                    sizes[to] =
                        Some(graph.binary_with(BinaryOp::Divide, size, from[axis] / common)?);
                }
                sizes
            }
            _ => return unsupported(),
        })
    }

    fn masked(&self, graph: &mut Graph, op: &Op, inputs: &[Value]) -> Result<Vec<Value>> {
        let mut masked = inputs.to_vec();
        let all = inputs.iter().map(|&input| self.sizes(graph, input)).collect_vec();
        match op {
            Op::Reduce { axes, .. } => {
                let count = inputs.len() / 2;
                for &axis in axes {
                    let size = all[..count].iter().find_map(|sizes| sizes[axis]);
                    for tensor in 0..count {
                        masked[tensor] =
                            mask(graph, masked[tensor], axis, size, inputs[count + tensor])?;
                    }
                }
            }
            Op::Dot(dot) => {
                for (&lhs, &rhs) in dot.lhs_contract.iter().zip(&dot.rhs_contract) {
                    for (side, axis) in [lhs, rhs].into_iter().enumerate() {
                        let zero = graph.scalar(graph.dtype(inputs[side]), 0);
                        masked[side] =
                            mask(graph, masked[side], axis, all[0][lhs].or(all[1][rhs]), zero)?;
                    }
                }
            }
            // An index of -1 is out of range, so its update is dropped.
            Op::Scatter { axes, .. } => {
                let dropped = graph.scalar(graph.dtype(inputs[1]), -1);
                let batch = (0..all[1].len()).filter(|&axis| axis != axes.index_vector);
                let updates = (0..all[2].len()).filter(|axis| !axes.window.contains(axis));
                for (axis, of_updates) in batch.zip(updates) {
                    masked[1] =
                        mask(graph, masked[1], axis, all[1][axis].or(all[2][of_updates]), dropped)?;
                }
            }
            _ => {}
        }
        Ok(masked)
    }
}

/// The number of elements in the axes before this one.
fn before(shape: &[usize], axis: usize) -> usize {
    shape.iter().take(axis).product()
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Puts a scalar in the place of what lies beyond `size`.
fn mask(
    graph: &mut Graph,
    tensor: Value,
    axis: usize,
    size: Option<Value>,
    fill: Value,
) -> Result<Value> {
    let Some(size) = size else { return Ok(tensor) };
    let positions = graph.iota(graph.ty(tensor).with_dtype(DType::I32), axis)?;
    let is_inside = graph.compare(Direction::Lt, positions, size)?;
    graph.select(is_inside, tensor, fill)
}
