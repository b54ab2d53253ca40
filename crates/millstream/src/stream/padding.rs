//! Pads matrices to a few sizes, so that a known routine on a new size finds its program compiled.

use millstream_graph::TensorType;

use super::programs::Request;
use super::trace::View;
use crate::layout::{Layout, Operand};
use crate::number::Numbers;

/// Up to this, all the long axes of a call get one size.
const COMMON_SIDE: usize = 256;
/// Past these, running padded would take as long as compiling for the very sizes.
const MOST_ELEMENTS: usize = 1 << 20;
const MOST_WORK: usize = 1 << 27;

pub(super) struct Padding {
    /// The rows and the columns of each operand.
    sizes: Vec<[usize; 2]>,
    /// Sizes that come this often get a program of their own.
    pub calls: u32,
}

/// The least of 16, 64, 256 and so on that is at least `size`.
fn power_of_four(size: usize) -> usize {
    1 << size.max(16).next_power_of_two().ilog2().next_multiple_of(2)
}

impl Padding {
    pub fn of(&Request { operands, work, .. }: &Request) -> Option<Self> {
        let is_simple = |Operand { slot, layout, .. }: &Operand| {
            layout.storage.is_some()
                && layout.axes[0].size == 1
                && layout.elements() > 0
                && slot.len < 1 << 30
        };
        (work <= MOST_WORK && operands.iter().all(is_simple)).then_some(())?;
        let thin = |layout: &Layout| layout.storage.map_or([false; 2], |storage| storage.thin);
        let layouts = || operands.iter().map(|operand| &operand.layout);
        let longest = layouts().flat_map(|layout| &layout.axes).map(|axis| axis.size).max()?;
        let is_common =
            longest <= COMMON_SIDE || layouts().all(|layout| thin(layout) != [false; 2]);
        let side = |size: usize| match size {
            _ if is_common => power_of_four(longest),
            ..=COMMON_SIDE => power_of_four(size),
            _ => size.next_power_of_two(),
        };
        let sizes = layouts().map(|layout| {
            [0, 1].map(|axis| if thin(layout)[axis] { 1 } else { side(layout.axes[axis + 1].size) })
        });
        let sizes: Vec<_> = sizes.collect();
        let elements = sizes.iter().map(|[rows, columns]| rows * columns).max()?;
        (elements <= MOST_ELEMENTS)
            .then_some(Self { sizes, calls: if elements <= 1 << 16 { 16 } else { 4 } })
    }

    /// Pads the views, and the `types` of their arrays.
    pub fn apply(&self, views: &mut [View], types: &mut [TensorType], numbers: &mut Numbers) {
        for (view, &[rows, columns]) in views.iter_mut().zip(&self.sizes) {
            view.pad([rows, columns], numbers);
            let len = &mut types[view.slot].shape[0];
            // An array that is too short is copied, which a large one is not worth.
            if *len <= MOST_ELEMENTS {
                *len = power_of_four(*len).max(rows * columns);
            }
        }
    }
}
