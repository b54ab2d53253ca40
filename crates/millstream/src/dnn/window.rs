//! What convolution and pooling share: a window that slides over the spatial axes of images.

use millstream_graph::{Dims, WindowAxis};

use crate::layout::Operand;
use crate::{Result, require};

/// Sizes, strides and padding up to this cannot overflow when they are multiplied together.
const LARGEST: usize = 1 << 24;

/// Each spatial axis's size, stride, padding and dilation.
#[derive(Clone, Copy)]
pub(super) struct Window<'a> {
    pub size: &'a [usize],
    pub stride: [usize; 3],
    pub padding: [[usize; 2]; 3],
    pub dilation: [usize; 3],
}

/// The number of spatial axes of images.
pub(super) fn spatial_axes(call: &str, Operand { name, layout, .. }: &Operand) -> Result<usize> {
    let rank = layout.axes.len();
    require!((3..=5).contains(&rank), "{call}: {name} has {rank} axes, and needs 3 to 5");
    Ok(rank - 2)
}

/// The distance from a window's first tap to its last.
pub(super) fn span(axis: &WindowAxis) -> i64 {
    ((axis.size - 1) * axis.window_dilation) as i64
}

/// The window that takes the gradient of each output, spread out by the stride, back to the inputs.
pub(super) fn reversed(axis: &WindowAxis, inputs: usize, outputs: usize) -> WindowAxis {
    let pad_high = inputs as i64 + axis.pad_low - ((outputs - 1) * axis.stride + 1) as i64;
    WindowAxis {
        stride: 1,
        base_dilation: axis.stride,
        pad_low: span(axis) - axis.pad_low,
        pad_high,
        ..*axis
    }
}

impl Window<'_> {
    pub fn axes(self) -> Vec<WindowAxis> {
        let axis = |at: usize| {
            let [pad_low, pad_high] = self.padding[at].map(|amount| amount as i64);
            let (size, stride, window_dilation) =
                (self.size[at], self.stride[at], self.dilation[at]);
            WindowAxis { size, stride, pad_low, pad_high, window_dilation, ..WindowAxis::default() }
        };
        (0..self.size.len()).map(axis).collect()
    }

    /// The shape of the result for images of this shape, with their channels.
    pub fn output(self, call: &str, images: &[usize]) -> Result<Dims> {
        let mut shape = Dims::from_slice(images);
        for (at, &size) in self.size.iter().enumerate() {
            let (stride, dilation, [low, high]) =
                (self.stride[at], self.dilation[at], self.padding[at]);
            for (what, value, least) in [
                ("window's size", size, 1),
                ("stride", stride, 1),
                ("dilation", dilation, 1),
                ("padding", low.max(high), 0),
            ] {
                require!(
                    (least..=LARGEST).contains(&value),
                    "{call}: the {what} is {value}, and must be from {least} to 2^24"
                );
            }
            let (extent, padded) =
                ((size - 1) * dilation + 1, images[at + 1].saturating_add(low + high));
            require!(
                extent <= padded,
                "{call}: a window of {extent} does not fit in spatial axis {at} of x, which has {padded} with its padding"
            );
            shape[at + 1] = (padded - extent) / stride + 1;
        }
        Ok(shape)
    }
}
