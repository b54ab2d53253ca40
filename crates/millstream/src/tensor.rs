//! Strided views of arrays.

use std::marker::PhantomData;
use std::sync::Arc;

use itertools::Itertools;

use crate::array::Slot;
use crate::layout::{Axis, Layout, Operand};
use crate::{Array, Element};

/// Part of an array, as a tensor with any strides. A call checks that it lies inside the array.
///
/// Neural network calls take images with the axes `[batch, spatial..., channels]` and filters with
/// `[spatial..., input channels, output channels]`, whatever their order in memory.
pub struct Tensor<'a, T> {
    view: AnyTensor<'a>,
    element: PhantomData<T>,
}

/// A [`Tensor`] of any element type.
#[derive(Clone)]
pub struct AnyTensor<'a> {
    pub(crate) slot: &'a Arc<Slot>,
    pub(crate) layout: Layout,
}

impl<'a, T: Element> Tensor<'a, T> {
    /// Row-major, from the array's start. For images that is NHWC, and for filters HWIO.
    pub fn new(array: &'a Array<T>, shape: &[usize]) -> Self {
        Self {
            view: AnyTensor { slot: &array.slot, layout: Layout::row_major(shape) },
            element: PhantomData,
        }
    }

    /// Each axis as its size and the distance between its elements, which may be negative or zero.
    pub fn strided(array: &'a Array<T>, axes: &[(usize, isize)]) -> Self {
        let axes =
            axes.iter().map(|&(size, stride)| Axis { size, stride: stride as i64 }).collect();
        Self {
            view: AnyTensor {
                slot: &array.slot,
                layout: Layout { offset: 0, axes, storage: None },
            },
            element: PhantomData,
        }
    }

    /// Images that are stored as `[batch, channels, spatial...]`, with `shape` in that order: NCHW.
    pub fn channels_first(array: &'a Array<T>, shape: &[usize]) -> Self {
        let mut tensor = Self::new(array, shape);
        if let Some(rest @ [_, ..]) = tensor.view.layout.axes.get_mut(1..) {
            rest.rotate_left(1);
        }
        tensor
    }

    /// A filter that is stored as `[output, input, spatial...]`, with `shape` in that order: OIHW.
    pub fn outputs_first(array: &'a Array<T>, shape: &[usize]) -> Self {
        let mut tensor = Self::channels_first(array, shape);
        tensor.view.layout.axes.rotate_left(shape.len().min(1));
        tensor
    }

    /// Moves the view on by this many elements.
    #[must_use]
    pub fn offset(mut self, elements: usize) -> Self {
        self.view.layout.offset = self.view.layout.offset.saturating_add_unsigned(elements as u64);
        self
    }

    /// Keeps a range along one axis.
    ///
    /// # Panics
    /// If there is no such axis, or the range is not inside it.
    #[must_use]
    pub fn slice(mut self, axis: usize, range: std::ops::Range<usize>) -> Self {
        let own = &mut self.view.layout.axes[axis];
        assert!(
            range.start <= range.end && range.end <= own.size,
            "{range:?} is not inside an axis of {}",
            own.size
        );
        own.size = range.len();
        self.view.layout.offset =
            self.view.layout.offset.saturating_add(own.stride.saturating_mul(range.start as i64));
        self
    }

    /// Axis `i` of the result is axis `order[i]` of this view.
    ///
    /// # Panics
    /// If `order` does not name each axis once.
    #[must_use]
    pub fn permute(mut self, order: &[usize]) -> Self {
        let axes = &mut self.view.layout.axes;
        assert!(
            order.iter().copied().sorted().eq(0..axes.len()),
            "{order:?} does not name each of {} axes once",
            axes.len()
        );
        *axes = order.iter().map(|&axis| axes[axis]).collect();
        self
    }

    pub fn shape(&self) -> Vec<usize> {
        self.view.layout.shape().to_vec()
    }

    pub(crate) fn named(&self, name: &'static str) -> Operand<'a> {
        self.view.named(name)
    }
}

impl<'a> AnyTensor<'a> {
    pub(crate) fn named(&self, name: &'static str) -> Operand<'a> {
        Operand { name, slot: self.slot, layout: self.layout.clone(), written: false }
    }
}

impl<T> Clone for Tensor<'_, T> {
    fn clone(&self) -> Self {
        Self { view: self.view.clone(), element: PhantomData }
    }
}

/// The whole array, with one axis.
impl<'a, T: Element> From<&'a Array<T>> for Tensor<'a, T> {
    fn from(array: &'a Array<T>) -> Self {
        Self::new(array, &[array.len()])
    }
}

impl<'a, T> From<&Tensor<'a, T>> for AnyTensor<'a> {
    fn from(tensor: &Tensor<'a, T>) -> Self {
        tensor.view.clone()
    }
}

/// The whole array, with one axis.
impl<'a, T: Element> From<&'a Array<T>> for AnyTensor<'a> {
    fn from(array: &'a Array<T>) -> Self {
        Tensor::from(array).view
    }
}
