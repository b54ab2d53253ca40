//! Steps that move elements to or from computed places, which may be out of range.

use itertools::Itertools;
use millstream_graph::{DType, Dims, IndexingAxes, Monoid, Op, Result, TensorType, Value, infer};

use super::Generator;
use super::operands::is_arithmetic;

fn index_dtype(g: &mut Generator) -> DType {
    g.dtype(|dtype| dtype.is_integer() && dtype.bits() >= 8).unwrap_or(DType::I32)
}

/// A window in `x`, and a start for it along each axis.
fn window(g: &mut Generator, x: Value) -> Result<(Dims, Vec<Value>)> {
    let extents = g.ty(x).shape.into_iter();
    let shape: Dims =
        extents.map(|size| if g.rng.bool() { size } else { g.size(size).min(size) }).collect();
    let start = TensorType::scalar(index_dtype(g));
    let starts = shape.iter().map(|_| g.like(&start)).try_collect()?;
    Ok((shape, starts))
}

pub fn dynamic_slice(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick(1, |_| true)?;
    let (shape, starts) = window(g, x)?;
    Ok(vec![g.graph.dynamic_slice(x, &starts, &shape)?])
}

pub fn dynamic_update_slice(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick(1, |_| true)?;
    let (shape, starts) = window(g, x)?;
    // An update that is read from the tensor itself must not see its own writes.
    let update = if g.one_in(3) {
        let from = window(g, x)?.1;
        g.graph.dynamic_slice(x, &from, &shape)?
    } else {
        g.like(&TensorType { dtype: g.graph.dtype(x), shape })?
    };
    Ok(vec![g.graph.dynamic_update_slice(x, update, &starts)?])
}

/// Dimension numbers, a window's sizes and indices for a tensor.
fn indexing(g: &mut Generator, ty: &TensorType) -> Result<(Box<IndexingAxes>, Dims, Value)> {
    let mut axes = IndexingAxes::default();
    let mut sizes = ty.shape.clone();
    for (axis, size) in sizes.iter_mut().enumerate() {
        let role = g.rng.u8(..8);
        *size = if role < 5 {
            1
        } else if role < 6 {
            g.size(*size)
        } else {
            *size
        }
        .min(*size);
        match role {
            0 => axes.operand_batch.push(axis),
            1..5 if *size == 1 => axes.collapsed.push(axis),
            _ => {}
        }
        if role > 0 && role < 7 && !g.one_in(6) {
            axes.index_map.push(axis);
        }
    }
    g.rng.shuffle(&mut axes.index_map);

    // Each of the indices' axes: its size, and the tensor's batch axis that it goes with.
    let mut layout =
        axes.operand_batch.iter().map(|&axis| (ty.shape[axis], Some(axis))).collect_vec();
    for _ in 0..g.choose(&[0, 1, 1, 1, 2]) {
        let taken = sizes.iter().chain(layout.iter().map(|axis| &axis.0)).product::<usize>();
        layout.push((g.size(g.elements / taken.max(1)), None));
    }
    g.rng.shuffle(&mut layout);
    let window_rank = axes.operand_window(ty.rank()).len();
    let mut window = g.shuffled(layout.len() + window_rank)[..window_rank].to_vec();
    window.sort();
    axes.window =
        if g.rng.bool() { window.into() } else { (layout.len()..).take(window_rank).collect() };
    axes.index_vector = layout.len();
    if axes.index_map.len() != 1 || g.rng.bool() {
        axes.index_vector = g.rng.usize(..=layout.len());
        layout.insert(axes.index_vector, (axes.index_map.len(), None));
    }
    let paired = |&axis: &usize| layout.iter().position(|entry| entry.1 == Some(axis));
    axes.indices_batch = axes.operand_batch.iter().filter_map(paired).collect();
    let shape = layout.iter().map(|axis| axis.0).collect();
    let dtype = index_dtype(g);
    Ok((Box::new(axes), sizes, g.like(&TensorType { dtype, shape })?))
}

pub fn gather(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick(1, |_| true)?;
    let (axes, slice_sizes, indices) = indexing(g, &g.ty(x))?;
    Ok(vec![g.graph.add(Op::Gather { axes, slice_sizes }, &[x, indices])?])
}

pub fn scatter(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick(1, |_| true)?;
    let ty = g.ty(x);
    let (axes, slice_sizes, indices) = indexing(g, &ty)?;
    let gather = Op::Gather { axes: axes.clone(), slice_sizes };
    let gathered = infer(&gather, &[&ty, &g.ty(indices)])?.remove(0);
    let updates = g.like(&gathered)?;
    let combiner = match g.rng.u8(..4) {
        0 | 1 if is_arithmetic(ty.dtype) => Monoid::Add.region(ty.dtype)?,
        2 if !ty.dtype.is_complex() => g.choose(&[Monoid::Max, Monoid::Min]).region(ty.dtype)?,
        _ => g.graph.region(vec![TensorType::scalar(ty.dtype); 2], |_, pair| Ok(vec![pair[1]]))?,
    };
    Ok(vec![g.graph.add(Op::Scatter { axes, unique: false, combiner }, &[x, indices, updates])?])
}
