//! Result types of dots and convolutions.

use itertools::chain;
use smallvec::smallvec;

use super::{Checked, distinct_axes, one_per_axis, pick, require, window_places};
use crate::{Convolution, Dims, Dot, TensorType};

fn check_dtypes(lhs: &TensorType, rhs: &TensorType) -> Checked<()> {
    require!(lhs.dtype == rhs.dtype, "the operands must have one element type");
    Ok(())
}

pub fn dot(dot: &Dot, [lhs, rhs]: [&TensorType; 2]) -> Checked<TensorType> {
    check_dtypes(lhs, rhs)?;
    distinct_axes("the left's axes", chain(&dot.lhs_batch, &dot.lhs_contract), lhs.rank())?;
    distinct_axes("the right's axes", chain(&dot.rhs_batch, &dot.rhs_contract), rhs.rank())?;
    for (what, left, right) in [
        ("batch", &dot.lhs_batch, &dot.rhs_batch),
        ("contracted", &dot.lhs_contract, &dot.rhs_contract),
    ] {
        let (left, right) = (pick(&lhs.shape, left), pick(&rhs.shape, right));
        require!(left == right, "the {what} sizes differ: {left:?} and {right:?}");
    }
    let mut shape = pick(&lhs.shape, &dot.lhs_batch);
    shape.extend(pick(&lhs.shape, &dot.lhs_free(lhs.rank())));
    shape.extend(pick(&rhs.shape, &dot.rhs_free(rhs.rank())));
    Ok(TensorType { dtype: dot.dtype, shape })
}

pub fn convolution(op: &Convolution, [input, filter]: [&TensorType; 2]) -> Checked<TensorType> {
    check_dtypes(input, filter)?;
    let rank = op.window.len() + 2;
    require!(input.rank() == rank && filter.rank() == rank, "the operands must have rank {rank}");
    for (what, axes) in [("input", &op.input), ("filter", &op.filter), ("output", &op.output)] {
        one_per_axis("spatial axes", axes.spatial.len(), op.window.len())?;
        distinct_axes(what, chain([&axes.batch, &axes.feature], &axes.spatial), rank)?;
    }
    let extents = pick(&filter.shape, &op.filter.spatial);
    let sized = op.window.iter().map(|axis| &axis.size).eq(&extents);
    require!(sized, "the window's sizes must be the filter's, {extents:?}");

    require!(op.feature_groups.min(op.batch_groups) == 1, "one of the group counts must be 1");
    let (batch, features) = (input.shape[op.input.batch], input.shape[op.input.feature]);
    let (outputs, depth) = (filter.shape[op.filter.batch], filter.shape[op.filter.feature]);
    let groups = op.feature_groups * op.batch_groups;
    require!(outputs % groups == 0, "{outputs} output features do not make {groups} groups");
    require!(batch % op.batch_groups == 0, "a batch of {batch} does not make {groups} groups");
    require!(
        depth.checked_mul(op.feature_groups) == Some(features),
        "{features} input features are not {} groups of {depth}",
        op.feature_groups
    );

    let mut shape: Dims = smallvec![0; rank];
    shape[op.output.batch] = batch / op.batch_groups;
    shape[op.output.feature] = outputs;
    let places = window_places(&op.window, &pick(&input.shape, &op.input.spatial))?;
    for (&axis, size) in op.output.spatial.iter().zip(places) {
        shape[axis] = size;
    }
    Ok(TensorType { dtype: op.dtype, shape })
}
