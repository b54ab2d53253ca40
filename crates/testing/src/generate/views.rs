//! Steps that move elements by a fixed rule.

use itertools::Itertools;
use millstream_graph::{Op, PadAxis, Result, SliceAxis, TensorType, Value};

use super::{Generator, require};

pub fn broadcast(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick(0, |_| true)?;
    let ty = g.ty(x);
    let rank = ty.rank() + g.rng.usize(1..3);
    require(rank <= 5)?;
    let mut axes = g.shuffled(rank)[..ty.rank()].to_vec();
    if !g.one_in(4) {
        axes.sort();
    }
    let room = g.elements / ty.elements().max(1);
    let mut shape = (0..rank).map(|_| g.size(room)).collect_vec();
    for (&axis, &size) in axes.iter().zip(&ty.shape).filter(|(_, size)| **size != 1) {
        shape[axis] = size;
    }
    Ok(vec![g.graph.broadcast(x, &shape, &axes)?])
}

pub fn reshape(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick(0, |_| true)?;
    let mut shape = g.ty(x).shape;
    // Merging and then splitting gives reshapes that cut across the old axes.
    if shape.len() > 1 && !g.one_in(3) {
        let axis = g.rng.usize(1..shape.len());
        shape[axis - 1] *= shape.remove(axis);
    }
    if !shape.is_empty() && shape.len() < 5 && !g.one_in(3) {
        let axis = g.rng.usize(..shape.len());
        let factors = (1..=shape[axis].max(1)).filter(|&factor| shape[axis].is_multiple_of(factor));
        let factor = g.choose(&factors.collect_vec());
        shape[axis] /= factor;
        shape.insert(axis, factor);
    }
    Ok(vec![g.graph.add(Op::Reshape(shape), &[x])?])
}

pub fn transpose(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick(2, |_| true)?;
    let permutation = g.shuffled(g.ty(x).rank());
    Ok(vec![g.graph.add(Op::Transpose(permutation.into()), &[x])?])
}

pub fn reverse(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick(1, |_| true)?;
    let axes = g.subset(g.ty(x).rank());
    Ok(vec![g.graph.add(Op::Reverse(axes.into()), &[x])?])
}

pub fn slice(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick(1, |_| true)?;
    let axes = g.ty(x).shape.into_iter().map(|size| {
        if g.one_in(3) {
            return SliceAxis { start: 0, limit: size, stride: 1 };
        }
        let start = g.rng.usize(..=size / 2);
        let limit = g.rng.usize((start + 1).min(size)..=size);
        SliceAxis { start, limit, stride: g.choose(&[1, 1, 1, 2, 3]) }
    });
    let op = Op::Slice(axes.collect());
    Ok(vec![g.graph.add(op, &[x])?])
}

pub fn pad(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick(1, |_| true)?;
    let ty = g.ty(x);
    let axes = (0..ty.rank()).map(|_| {
        let [low, high] = [(); 2].map(|()| g.choose(&[0, 0, 0, 1, 1, 2, 5, -1, -2]));
        PadAxis { low, high, interior: g.choose(&[0, 0, 0, 0, 1, 2]) }
    });
    let op = Op::Pad(axes.collect());
    let padding = g.like(&TensorType::scalar(ty.dtype))?;
    Ok(vec![g.graph.add(op, &[x, padding])?])
}

pub fn concatenate(g: &mut Generator) -> Result<Vec<Value>> {
    let mut parts = vec![g.pick(1, |_| true)?];
    let mut ty = g.ty(parts[0]);
    let axis = g.rng.usize(..ty.rank());
    for _ in 0..g.choose(&[1, 1, 1, 2, 3, 9]) {
        if g.rng.bool() {
            ty.shape[axis] = g.size(ty.shape[axis] + 3);
        }
        parts.push(g.like(&ty)?);
    }
    g.rng.shuffle(&mut parts);
    Ok(vec![g.graph.concatenate(&parts, axis)?])
}
