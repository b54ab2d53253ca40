//! Moves elements without changing them. To slice, permute or change a layout or a type, use
//! [`Stream::copy_tensor`] on views.

use itertools::Itertools;
use millstream_graph::Dims;

use super::has_shape;
use super::window::spatial_axes;
use crate::layout::Operand;
use crate::stream::Value;
use crate::{Element, Result, Stream, Tensor, require};

/// The shape of images whose blocks of pixels have moved into their channels.
fn deepened(call: &str, block: usize, images: &Operand) -> Result<Dims> {
    let (axes, mut shape) = (spatial_axes(call, images)?, images.layout.shape());
    for at in 1..=axes {
        require!(
            block > 0 && shape[at] % block == 0,
            "{call}: an axis of {} has {} elements, which do not make blocks of {block}",
            images.name,
            shape[at]
        );
        (shape[at], shape[axes + 1]) = (shape[at] / block, shape[axes + 1].saturating_mul(block));
    }
    Ok(shape)
}

/// The shape of shallow images with each spatial axis cut into blocks, and the order of those axes
/// in deep images.
fn blocks(shallow: &[usize], block: usize) -> (Vec<usize>, Vec<usize>) {
    let axes = shallow.len() - 2;
    let cut = shallow[1..=axes].iter().flat_map(|size| [size / block, block]);
    let order = [0]
        .into_iter()
        .chain((1..2 * axes).step_by(2))
        .chain((2..=2 * axes).step_by(2))
        .chain([2 * axes + 1]);
    ([shallow[0]].into_iter().chain(cut).chain([shallow[axes + 1]]).collect(), order.collect())
}

impl Stream {
    /// Joins tensors along an axis: the last for depth, or a spatial one.
    pub fn concatenate<T: Element>(
        &self,
        axis: usize,
        inputs: &[&Tensor<T>],
        y: &Tensor<T>,
    ) -> Result<&Self> {
        let operands = [y.named("y").written()]
            .into_iter()
            .chain(inputs.iter().map(|x| x.named("an input")))
            .collect_vec();
        let (mut shape, mut total) = (y.shape(), 0usize);
        require!(axis < shape.len(), "concatenate: y has no axis {axis}");
        for input in &operands[1..] {
            shape[axis] = input.layout.axes.get(axis).map_or(0, |axis| axis.size);
            has_shape("concatenate", input, &shape)?;
            total = total.saturating_add(shape[axis]);
        }
        shape[axis] = total;
        has_shape("concatenate", &operands[0], &shape)?;
        self.layer("concatenate", axis, &operands, |trace, &axis| {
            trace.write(
                0,
                Value::concatenate(
                    &(1..trace.operands()).map(|operand| trace.read(operand)).collect_vec(),
                    axis,
                ),
            );
        })
    }

    /// Copies elements in the row-major order of the views' axes.
    pub fn reshape<T: Element>(&self, x: &Tensor<T>, y: &Tensor<T>) -> Result<&Self> {
        let operands = [x.named("x"), y.named("y").written()];
        let [given, wanted] = operands.each_ref().map(|operand| operand.layout.elements());
        require!(given == wanted, "reshape: x has {given} elements, and y has {wanted}");
        self.layer("reshape", (), &operands, |trace, ()| {
            trace.write(1, trace.read(0).reshape(&trace.shape(1)))
        })
    }

    /// Moves each block of pixels into the channels of one, with the old channel varying fastest.
    pub fn space_to_depth<T: Element>(
        &self,
        block: usize,
        x: &Tensor<T>,
        y: &Tensor<T>,
    ) -> Result<&Self> {
        let operands = [x.named("x"), y.named("y").written()];
        has_shape(
            "space_to_depth",
            &operands[1],
            &deepened("space_to_depth", block, &operands[0])?,
        )?;
        self.layer("space_to_depth", block, &operands, |trace, &block| {
            let (cut, order) = blocks(&trace.shape(0), block);
            trace.write(1, trace.read(0).reshape(&cut).transpose(&order).reshape(&trace.shape(1)));
        })
    }

    /// The inverse of [`space_to_depth`](Self::space_to_depth).
    pub fn depth_to_space<T: Element>(
        &self,
        block: usize,
        x: &Tensor<T>,
        y: &Tensor<T>,
    ) -> Result<&Self> {
        let operands = [x.named("x"), y.named("y").written()];
        has_shape(
            "depth_to_space",
            &operands[0],
            &deepened("depth_to_space", block, &operands[1])?,
        )?;
        self.layer("depth_to_space", block, &operands, |trace, &block| {
            let (cut, order) = blocks(&trace.shape(1), block);
            let (deep, back) = (
                order.iter().map(|&axis| cut[axis]).collect_vec(),
                (0..order.len()).sorted_by_key(|&at| order[at]).collect_vec(),
            );
            trace.write(1, trace.read(0).reshape(&deep).transpose(&back).reshape(&trace.shape(1)));
        })
    }

    /// Adds zeros before and after each spatial axis.
    pub fn pad<T: Element>(
        &self,
        padding: &[[usize; 2]],
        x: &Tensor<T>,
        y: &Tensor<T>,
    ) -> Result<&Self> {
        let (operands, mut shape) = ([x.named("x"), y.named("y").written()], x.shape());
        let axes = spatial_axes("pad", &operands[0])?;
        require!(
            padding.len() == axes,
            "pad: padding has {} entries for {axes} spatial axes",
            padding.len()
        );
        shape[1..]
            .iter_mut()
            .zip(padding)
            .for_each(|(size, &[low, high])| *size = size.saturating_add(low).saturating_add(high));
        has_shape("pad", &operands[1], &shape)?;
        self.layer("pad", padding.to_vec(), &operands, |trace, padding| {
            trace.write(
                1,
                (1..).zip(padding).fold(trace.read(0), |x, (axis, &amounts)| x.pad(axis, amounts)),
            );
        })
    }

    /// Repeats `x` along its axes of size one.
    pub fn broadcast<T: Element>(&self, x: &Tensor<T>, y: &Tensor<T>) -> Result<&Self> {
        let (from, to) = (x.shape(), y.shape());
        let fits = from.len() == to.len()
            && from.iter().zip(&to).all(|(&from, &to)| from == 1 || from == to);
        require!(
            fits,
            "broadcast: x has the shape {from:?}, which does not broadcast to y's {to:?}"
        );
        self.layer("broadcast", (), &[x.named("x"), y.named("y").written()], |trace, ()| {
            trace.write(1, trace.read(0))
        })
    }
}
