//! Result types of the ops that only move elements.

use itertools::chain;

use super::{Checked, distinct_axes, one_per_axis, pick, require, spread, within_limits};
use crate::{Dims, IndexingAxes, PadAxis, SliceAxis, TensorType};

pub fn broadcast(
    shape: &[usize],
    axes: &[usize],
    [input]: [&TensorType; 1],
) -> Checked<TensorType> {
    one_per_axis("axes", axes.len(), input.rank())?;
    distinct_axes("the axes", axes, shape.len())?;
    for (&size, &axis) in input.shape.iter().zip(axes) {
        require!(size == 1 || size == shape[axis], "{size} cannot become {}", shape[axis]);
    }
    Ok(TensorType::new(input.dtype, shape))
}

pub fn reshape(shape: &[usize], [input]: [&TensorType; 1]) -> Checked<TensorType> {
    let result = TensorType::new(input.dtype, shape);
    within_limits(&result)?;
    require!(result.elements() == input.elements(), "a {result} has another number of elements");
    Ok(result)
}

pub fn transpose(permutation: &[usize], [input]: [&TensorType; 1]) -> Checked<TensorType> {
    one_per_axis("axes", permutation.len(), input.rank())?;
    distinct_axes("the permutation", permutation, input.rank())?;
    Ok(TensorType::new(input.dtype, &pick(&input.shape, permutation)))
}

pub fn slice(axes: &[SliceAxis], [input]: [&TensorType; 1]) -> Checked<TensorType> {
    one_per_axis("ranges", axes.len(), input.rank())?;
    let kept = |(&SliceAxis { start, limit, stride }, &size): (&SliceAxis, &usize)| {
        require!(start <= limit && limit <= size, "{start}..{limit} is not within 0..{size}");
        require!((1..=TensorType::MAX_ELEMENTS).contains(&stride), "{stride} is not a stride");
        Ok((limit - start).div_ceil(stride))
    };
    let shape = axes.iter().zip(&input.shape).map(kept).collect::<Checked<_>>()?;
    Ok(TensorType { dtype: input.dtype, shape })
}

pub fn pad(axes: &[PadAxis], [input, padding]: [&TensorType; 2]) -> Checked<TensorType> {
    one_per_axis("paddings", axes.len(), input.rank())?;
    let expected = TensorType::scalar(input.dtype);
    require!(*padding == expected, "the padding must be a {expected}");
    let padded = |(axis, &size): (&PadAxis, &usize)| {
        let size = spread(size, axis.interior.saturating_add(1), axis.low, axis.high)?;
        usize::try_from(size).map_err(|_| format!("the padding leaves a size of {size}"))
    };
    let shape = axes.iter().zip(&input.shape).map(padded).collect::<Checked<_>>()?;
    Ok(TensorType { dtype: input.dtype, shape })
}

pub fn concatenate(axis: usize, inputs: &[&TensorType]) -> Checked<TensorType> {
    let mut result = inputs.first().copied().ok_or("expected an input")?.clone();
    distinct_axes("the axis", [&axis], result.rank())?;
    let mut total = 0usize;
    for &input in inputs {
        result.shape[axis] = input.shape.get(axis).copied().unwrap_or(0);
        require!(*input == result, "the inputs may differ only along axis {axis}");
        total = total.saturating_add(result.shape[axis]);
    }
    result.shape[axis] = total;
    Ok(result)
}

pub fn dynamic_slice(shape: &[usize], inputs: &[&TensorType]) -> Checked<TensorType> {
    let [input, starts @ ..] = inputs else { return Err("expected an input".into()) };
    fits(shape, input)?;
    check_starts(starts, input.rank())?;
    Ok(TensorType::new(input.dtype, shape))
}

pub fn dynamic_update_slice(inputs: &[&TensorType]) -> Checked<TensorType> {
    let &[input, update, ref starts @ ..] = inputs else {
        return Err("expected a tensor and an update".into());
    };
    require!(update.dtype == input.dtype, "the update must hold {}", input.dtype);
    fits(&update.shape, input)?;
    check_starts(starts, input.rank())?;
    Ok(input.clone())
}

fn fits(window: &[usize], input: &TensorType) -> Checked<()> {
    let fits = window.len() == input.rank() && window.iter().zip(&input.shape).all(|(a, b)| a <= b);
    require!(fits, "a window of {window:?} does not fit in a {input}");
    Ok(())
}

fn check_starts(starts: &[&TensorType], rank: usize) -> Checked<()> {
    one_per_axis("starts", starts.len(), rank)?;
    let integers = starts.iter().all(|start| start.rank() == 0 && start.dtype.is_integer());
    require!(integers, "each start must be an integer scalar");
    Ok(())
}

pub fn gather(
    axes: &IndexingAxes,
    slice_sizes: &[usize],
    [input, indices]: [&TensorType; 2],
) -> Checked<TensorType> {
    let batch = check_indexing(axes, input, indices)?;
    fits(slice_sizes, input)?;
    for &axis in chain(&axes.collapsed, &axes.operand_batch) {
        require!(slice_sizes[axis] <= 1, "the window must have one element along axis {axis}");
    }
    let window = pick(slice_sizes, &axes.operand_window(input.rank()));
    Ok(TensorType::new(input.dtype, &interleave(axes, batch, &window)))
}

/// Checks the shape of a scatter's updates.
pub fn scatter(
    axes: &IndexingAxes,
    input: &TensorType,
    indices: &TensorType,
    updates: &[usize],
) -> Checked<()> {
    let batch = check_indexing(axes, input, indices)?;
    one_per_axis("axes in the updates", updates.len(), batch.len() + axes.window.len())?;
    let window = pick(updates, &axes.window);
    let expected = interleave(axes, batch, &window);
    require!(updates == &expected[..], "the updates must have the shape {expected:?}");
    let room = pick(&input.shape, &axes.operand_window(input.rank()));
    fits(&window, &TensorType::new(input.dtype, &room))
}

/// Checks what gathers and scatters share, and returns the shape of the batch of index vectors.
fn check_indexing(axes: &IndexingAxes, input: &TensorType, indices: &TensorType) -> Checked<Dims> {
    require!(indices.dtype.is_integer(), "the indices must be integers");
    require!(axes.index_vector <= indices.rank(), "the index vector's axis is out of range");
    let components = indices.shape.get(axes.index_vector).copied().unwrap_or(1);
    one_per_axis("entries in the index map", axes.index_map.len(), components)?;
    let rank = input.rank();
    distinct_axes("collapsed and batch axes", chain(&axes.collapsed, &axes.operand_batch), rank)?;
    distinct_axes("indexed and batch axes", chain(&axes.index_map, &axes.operand_batch), rank)?;
    distinct_axes("the indices' batch axes", &axes.indices_batch, indices.rank())?;
    require!(!axes.indices_batch.contains(&axes.index_vector), "the index vector is a batch axis");
    require!(
        pick(&input.shape, &axes.operand_batch) == pick(&indices.shape, &axes.indices_batch),
        "the batch axes of the tensor and the indices differ in size"
    );
    one_per_axis("window axes", axes.window.len(), axes.operand_window(rank).len())?;
    let batch = pick(&indices.shape, &indices.other_axes(&[axes.index_vector]));
    distinct_axes("the window axes", &axes.window, batch.len() + axes.window.len())?;
    require!(axes.window.is_sorted(), "the window axes must be in order");
    Ok(batch)
}

fn interleave(axes: &IndexingAxes, mut batch: Dims, window: &[usize]) -> Dims {
    for (&axis, &size) in axes.window.iter().zip(window) {
        batch.insert(axis, size);
    }
    batch
}
