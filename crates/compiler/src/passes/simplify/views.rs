//! Composes and cancels broadcasts, reshapes, transposes and reversals.

use millstream_graph::{Dims, Graph, Op, TensorType, Value};

use super::Simpler;
use crate::passes::axes::{pick, positions_in, proper_axes, sorted, sorting, squeeze};
use crate::passes::patterns::Patterns;

pub fn iota(graph: &mut Graph, ty: &TensorType, axis: usize) -> Simpler {
    if ty.shape[axis] == 1 {
        return Ok(Some(graph.splat(ty.clone(), 0)));
    }
    if ty.rank() == 1 {
        return Ok(None);
    }
    let line = graph.iota(TensorType::new(ty.dtype, &[ty.shape[axis]]), 0)?;
    graph.broadcast(line, &ty.shape, &[axis]).map(Some)
}

pub fn broadcast(graph: &mut Graph, input: Value, shape: &[usize], axes: &[usize]) -> Simpler {
    let proper = proper_axes(graph.shape(input));
    let (source, axes) = if proper.len() < axes.len() {
        (squeeze(graph, input)?, pick(axes, &proper))
    } else if let Some((source, inner)) = graph.as_broadcast(input) {
        (source, pick(axes, &inner))
    } else if !axes.is_sorted() {
        (graph.transpose(input, &sorting(axes))?, sorted(axes))
    } else if graph.ty(input).elements() == shape.iter().product::<usize>() {
        return graph.reshape(input, shape).map(Some);
    } else {
        return Ok(None);
    };
    graph.broadcast(source, shape, &axes).map(Some)
}

pub fn reshape(graph: &mut Graph, input: Value, shape: &[usize]) -> Simpler {
    if graph.shape(input)[..] == *shape {
        return Ok(Some(input));
    }
    if let Op::Reshape(_) = graph.op(input) {
        return graph.reshape(graph.source(input), shape).map(Some);
    }
    let Some((source, axes)) = graph.as_broadcast(input).filter(|(_, axes)| axes.is_sorted())
    else {
        return Ok(None);
    };
    let Some(axes) = axes_after_reshape(graph.shape(input), &axes, shape) else { return Ok(None) };
    if pick(shape, &axes).iter().product::<usize>() != graph.ty(source).elements() {
        return Ok(None);
    }
    let source = graph.reshape(source, &pick(shape, &axes))?;
    graph.broadcast(source, shape, &axes).map(Some)
}

/// The axes of `to` that the `chosen` axes of `from` turn into, unless the reshape mixes a chosen
/// axis with another.
fn axes_after_reshape(from: &[usize], chosen: &[usize], to: &[usize]) -> Option<Dims> {
    // Runs of neighbouring axes that are all chosen or all not, each with its count of elements.
    let mut runs: Vec<(bool, usize)> = Vec::new();
    for axis in proper_axes(from) {
        match runs.last_mut() {
            Some((kind, size)) if *kind == chosen.contains(&axis) => *size *= from[axis],
            _ => runs.push((chosen.contains(&axis), from[axis])),
        }
    }
    let mut axes = Dims::new();
    for axis in proper_axes(to).into_iter().rev() {
        let (is_chosen, size) = runs.last_mut()?;
        if size.checked_rem(to[axis])? != 0 {
            return None;
        }
        *size /= to[axis];
        if *is_chosen {
            axes.insert(0, axis);
        }
        runs.pop_if(|(_, size)| *size == 1);
    }
    Some(axes)
}

pub fn transpose(graph: &mut Graph, input: Value, permutation: &[usize]) -> Simpler {
    if permutation.is_sorted() {
        return Ok(Some(input));
    }
    let shape = pick(graph.shape(input), permutation);
    if shape.contains(&1) {
        let permutation = positions_in(&proper_axes(graph.shape(input)), permutation);
        let squeezed = squeeze(graph, input)?;
        let transposed = graph.transpose(squeezed, &permutation)?;
        return graph.reshape(transposed, &shape).map(Some);
    }
    if let Some((source, inner)) = graph.as_transpose(input) {
        return graph.transpose(source, &pick(&inner, permutation)).map(Some);
    }
    let Some((source, axes)) = graph.as_broadcast(input) else { return Ok(None) };
    graph.broadcast(source, &shape, &positions_in(permutation, &axes)).map(Some)
}

pub fn reverse(graph: &mut Graph, input: Value, axes: &[usize]) -> Simpler {
    let shape = graph.shape(input).clone();
    let proper: Dims = proper_axes(&shape).into_iter().filter(|it| axes.contains(it)).collect();
    if proper.is_empty() || proper[..] != *axes {
        return graph.reverse(input, &proper).map(Some);
    }
    if let Op::Reverse(inner) = graph.op(input) {
        let once = |axis: &usize| inner.contains(axis) != axes.contains(axis);
        let axes: Dims = (0..shape.len()).filter(once).collect();
        return graph.reverse(graph.source(input), &axes).map(Some);
    }
    let Some((source, kept)) = graph.as_broadcast(input) else { return Ok(None) };
    let reversed = graph.reverse(source, &positions_in(&kept, axes))?;
    graph.broadcast(reversed, &shape, &kept).map(Some)
}
