//! The ops that only move elements.

use itertools::izip;
use smallvec::{SmallVec, smallvec};

use super::{index_at, position_of};
use crate::{Dims, IndexingAxes, Literal, PadAxis, SliceAxis, TensorType};

fn generate(ty: &TensorType, mut bits: impl FnMut(Dims) -> u128) -> Literal {
    Literal::from_bits(ty.clone(), |position| bits(index_at(&ty.shape, position)))
}

fn read(input: &Literal, index: impl IntoIterator<Item = usize>) -> u128 {
    input.bits(position_of(&input.ty().shape, index))
}

/// The first of the narrower elements is in the lowest bits of the wider one.
pub fn bitcast(input: &Literal, ty: &TensorType) -> Literal {
    let (from, to) = (input.ty().dtype.bits(), ty.dtype.bits());
    Literal::from_bits(ty.clone(), |position| {
        let first = position * to;
        let parts =
            (0..to.div_ceil(from)).map(|part| input.bits(first / from + part) << (part * from));
        (parts.fold(0, |all, part| all | part) >> (first % from)) & (u128::MAX >> (128 - to))
    })
}

pub fn broadcast(input: &Literal, axes: &[usize], ty: &TensorType) -> Literal {
    let sizes = &input.ty().shape;
    generate(ty, |index| {
        read(input, axes.iter().zip(sizes).map(|(&axis, size)| index[axis] % size))
    })
}

pub fn transpose(input: &Literal, permutation: &[usize], ty: &TensorType) -> Literal {
    let strides = input.ty().strides();
    generate(ty, |index| {
        input.bits(index.iter().zip(permutation).map(|(entry, &axis)| entry * strides[axis]).sum())
    })
}

pub fn reverse(input: &Literal, axes: &[usize]) -> Literal {
    generate(input.ty(), |mut index| {
        for &axis in axes {
            index[axis] = input.ty().shape[axis] - 1 - index[axis];
        }
        read(input, index)
    })
}

pub fn slice(input: &Literal, axes: &[SliceAxis], ty: &TensorType) -> Literal {
    generate(ty, |index| {
        read(input, index.iter().zip(axes).map(|(entry, axis)| axis.start + entry * axis.stride))
    })
}

/// The element that is at `place` once `size` elements are set `step` apart, if there is one.
pub fn undilate(place: i64, step: usize, size: usize) -> Option<usize> {
    let place = usize::try_from(place).ok()?;
    (place % step == 0 && place / step < size).then_some(place / step)
}

pub fn pad(input: &Literal, padding: &Literal, axes: &[PadAxis], ty: &TensorType) -> Literal {
    generate(ty, |index| {
        let source = izip!(index, axes, &input.ty().shape)
            .map(|(entry, axis, &size)| undilate(entry as i64 - axis.low, axis.interior + 1, size));
        source.collect::<Option<Dims>>().map_or(padding.bits(0), |index| read(input, index))
    })
}

pub fn concatenate(inputs: &[&Literal], axis: usize, ty: &TensorType) -> Literal {
    let steps = |&input| std::iter::repeat(input).zip(0..Literal::ty(input).shape[axis]);
    let sources: Vec<(&Literal, usize)> = inputs.iter().flat_map(steps).collect();
    generate(ty, |mut index| {
        let (input, step) = sources[index[axis]];
        index[axis] = step;
        read(input, index)
    })
}

/// Moves a window's start to where the window fits.
fn clamp(starts: impl Iterator<Item = i128>, shape: &[usize], window: &[usize]) -> Dims {
    izip!(starts, shape, window)
        .map(|(start, size, extent)| start.clamp(0, (size - extent) as i128) as usize)
        .collect()
}

fn scalars<'a>(starts: &'a [&Literal]) -> impl Iterator<Item = i128> + 'a {
    starts.iter().map(|start| start.get(0).to_i128())
}

pub fn dynamic_slice(input: &Literal, starts: &[&Literal], ty: &TensorType) -> Literal {
    let starts = clamp(scalars(starts), &input.ty().shape, &ty.shape);
    generate(ty, |index| read(input, index.iter().zip(&starts).map(|(entry, start)| entry + start)))
}

pub fn dynamic_update_slice(input: &Literal, update: &Literal, starts: &[&Literal]) -> Literal {
    let window = &update.ty().shape;
    let starts = clamp(scalars(starts), &input.ty().shape, window);
    generate(input.ty(), |index| {
        let inside = izip!(&index, &starts, window)
            .map(|(entry, &start, extent)| entry.checked_sub(start).filter(|entry| entry < extent));
        inside.collect::<Option<Dims>>().map_or_else(|| read(input, index), |at| read(update, at))
    })
}

/// For an index of a gather's result or a scatter's updates: where its window starts in a tensor
/// of this rank, and its place in the window.
pub fn locate(
    axes: &IndexingAxes,
    indices: &Literal,
    rank: usize,
    index: &[usize],
) -> (SmallVec<[i128; 4]>, Dims) {
    let batch = (0..index.len()).filter(|axis| !axes.window.contains(axis));
    let mut vector: Dims = batch.map(|axis| index[axis]).collect();
    vector.insert(axes.index_vector, 0);

    let mut start = smallvec![0; rank];
    for (component, &axis) in axes.index_map.iter().enumerate() {
        vector[axes.index_vector] = component;
        start[axis] = indices.get(position_of(&indices.ty().shape, vector.clone())).to_i128();
    }
    for (&axis, &source) in axes.operand_batch.iter().zip(&axes.indices_batch) {
        start[axis] = vector[source] as i128;
    }
    let mut place: Dims = smallvec![0; rank];
    for (axis, &source) in axes.operand_window(rank).into_iter().zip(&axes.window) {
        place[axis] = index[source];
    }
    (start, place)
}

pub fn gather(
    input: &Literal,
    indices: &Literal,
    axes: &IndexingAxes,
    slice_sizes: &[usize],
    ty: &TensorType,
) -> Literal {
    if input.ty().elements() == 0 {
        return Literal::splat_bits(ty.clone(), 0);
    }
    let window: Dims = slice_sizes.iter().map(|&size| size.max(1)).collect();
    generate(ty, |index| {
        let (start, place) = locate(axes, indices, window.len(), &index);
        let start = clamp(start.into_iter(), &input.ty().shape, &window);
        read(input, start.iter().zip(place).map(|(start, place)| start + place))
    })
}
