//! Result types of the ops of programs for several devices.

use itertools::Itertools;

use super::{Checked, distinct_axes, exactly, one_per_axis, require};
use crate::{DType, Exchange, Groups, MeshAxis, MeshOp, Split, TensorType};

/// Returns the size of a group.
fn check_groups(groups: &Groups) -> Checked<usize> {
    let size = groups.iter().map(|group| group.len()).all_equal_value().unwrap_or(0);
    require!(size > 0, "the groups must be of one size, and not empty");
    distinct_axes("the ranks", groups.iter().flatten(), size * groups.len())?;
    Ok(size)
}

pub fn exchange(exchange: &Exchange, [input]: [&TensorType; 1]) -> Checked<TensorType> {
    let mut result = input.clone();
    match exchange {
        Exchange::AllGather { groups } => result.shape.insert(0, check_groups(groups)?),
        Exchange::AllToAll { groups } => {
            let size = check_groups(groups)?;
            require!(input.shape.first() == Some(&size), "expected {size} rows");
        }
        Exchange::Permute { sources } => {
            require!(sources.iter().all(|&rank| rank < sources.len()), "a source is not a rank");
        }
    }
    Ok(result)
}

/// The input, and the number of blocks along each of its axes.
fn blocks(split: &Split, inputs: &[&TensorType]) -> Checked<(TensorType, Vec<usize>)> {
    let [input] = exactly(inputs)?;
    one_per_axis("lists of mesh axes", split.len(), input.rank())?;
    let is_axis = |axis: &MeshAxis| (1..1 << 31).contains(&axis.size.saturating_mul(axis.stride));
    require!(split.iter().flatten().all(is_axis), "a mesh axis is empty or too long");
    let axes = split.iter().flatten().collect_vec();
    let overlap = axes.iter().tuple_combinations().any(|(a, b)| a.overlaps(**b));
    require!(!overlap, "a mesh axis is used twice");
    Ok((input.clone(), split.iter().map(|axes| MeshAxis::places(axes)).collect()))
}

pub fn mesh(op: &MeshOp, inputs: &[&TensorType]) -> Checked<TensorType> {
    match op {
        MeshOp::Rank => exactly::<0>(inputs).map(|_| TensorType::scalar(DType::U32)),
        MeshOp::AllReduce { groups, .. } => {
            check_groups(groups)?;
            Ok(exactly::<1>(inputs)?[0].clone())
        }
        MeshOp::Constrain { split, .. } => Ok(blocks(split, inputs)?.0),
        MeshOp::Enter { split, .. } => {
            let (mut ty, counts) = blocks(split, inputs)?;
            for (size, count) in ty.shape.iter_mut().zip(counts) {
                require!(size.is_multiple_of(count), "{size} does not make {count} blocks");
                *size /= count;
            }
            Ok(ty)
        }
        MeshOp::Leave { split, .. } => {
            let (mut ty, counts) = blocks(split, inputs)?;
            ty.shape.iter_mut().zip(counts).for_each(|(size, n)| *size = size.saturating_mul(n));
            Ok(ty)
        }
    }
}
