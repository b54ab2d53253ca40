//! Sees a dot as a batch of products of strided matrices.

use itertools::Itertools;
use millstream_graph::{DType, Op, Precision, TensorType};

use crate::ptx::Architecture;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Product {
    pub batch: usize,
    pub depth: usize,
    pub left: Factor,
    pub right: Factor,
    pub input: DType,
    pub output: DType,
    pub precision: Precision,
}

/// An operand, with distances in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Factor {
    /// The extent of its free axes.
    pub width: usize,
    /// Whether neighbours in memory are neighbours along the summed axes, not the free ones.
    pub along_depth: bool,
    /// The distance between neighbours along the other of the two.
    pub leading: usize,
    pub batch_stride: usize,
}

/// The extent and stride of some axes taken as one, if their elements are evenly spaced.
fn merged(ty: &TensorType, axes: impl IntoIterator<Item = usize>) -> Option<(usize, usize)> {
    let strides = ty.strides();
    let mut axes = axes.into_iter().map(|axis| (ty.shape[axis], strides[axis]));
    axes.try_fold((1, 1), |(outer, outer_stride), (extent, stride)| match extent {
        1 => Some((outer, outer_stride)),
        _ => (outer == 1 || outer_stride == extent * stride).then_some((outer * extent, stride)),
    })
}

impl Factor {
    fn of(ty: &TensorType, batch: &[usize], summed: &[usize]) -> Option<Self> {
        let free = (0..ty.rank()).filter(|axis| !batch.contains(axis) && !summed.contains(axis));
        let (width, free_stride) = merged(ty, free)?;
        let (depth, depth_stride) = merged(ty, summed.iter().copied())?;
        let (_, batch_stride) = merged(ty, batch.iter().copied())?;
        let along_depth = depth_stride == 1;
        let leading = if along_depth { free_stride } else { depth_stride };
        let is_matrix = width > 1 && depth > 1 && (along_depth || free_stride == 1);
        is_matrix.then_some(Self { width, along_depth, leading, batch_stride })
    }
}

impl Product {
    pub fn of(op: &Op, inputs: &[&TensorType]) -> Option<Self> {
        let (Op::Dot(dot), &[left, right]) = (op, inputs) else { return None };
        let pairs = dot.lhs_contract.iter().copied().zip(dot.rhs_contract.iter().copied());
        let (left_summed, right_summed): (Vec<_>, Vec<_>) = pairs.sorted().unzip();
        let extent = |axes: &[usize]| axes.iter().map(|&axis| left.shape[axis]).product();
        Some(Self {
            batch: extent(&dot.lhs_batch),
            depth: extent(&left_summed),
            left: Factor::of(left, &dot.lhs_batch, &left_summed)?,
            right: Factor::of(right, &dot.rhs_batch, &right_summed)?,
            input: left.dtype,
            output: dot.dtype,
            precision: dot.precision,
        })
    }

    /// With a sum this short, another pass over the result costs more than the library's lead.
    pub fn is_worth_fusing(&self, architecture: Architecture) -> bool {
        architecture >= Architecture::AMPERE && self.input.bits() == 16 && self.depth <= 1536
    }

    pub fn suits_a_library(&self, architecture: Architecture) -> bool {
        if self.input.bits() == 8 {
            let is_aligned =
                |it: Factor| it.along_depth && (it.leading | it.width).is_multiple_of(16);
            let sizes = [self.left.width, self.right.width, self.depth];
            return is_aligned(self.left)
                && is_aligned(self.right)
                && is_worth_a_call(self.batch, sizes, false);
        }
        let generated_on_tensor_cores = architecture >= Architecture::AMPERE
            && match self.input {
                DType::F32 => self.precision == Precision::Default,
                other => matches!(other, DType::F16 | DType::Bf16),
            };
        let sizes = [self.left.width, self.right.width, self.depth];
        is_worth_a_call(self.batch, sizes, generated_on_tensor_cores)
    }
}

/// A library cannot fuse, so it wins only where arithmetic takes far longer than memory does.
pub fn is_worth_a_call(batch: usize, sizes: [usize; 3], generated_on_tensor_cores: bool) -> bool {
    let [m, n, k] = sizes.map(|size| size as f64);
    let (products, elements) = (m * n * k, m * n + (m + n) * k);
    let (least_products, least_reuse) =
        if generated_on_tensor_cores { (1e9, 200.0) } else { (4e6, 8.0) };
    batch as f64 * products >= least_products && products >= least_reuse * elements
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_between_the_other_axes_is_a_stride() {
        let ty = TensorType::new(DType::F32, &[5, 1, 3, 7]);
        let factor = Factor { width: 5, along_depth: true, leading: 21, batch_stride: 7 };
        assert_eq!(Factor::of(&ty, &[2], &[3]), Some(factor));
        let factor = Factor { width: 7, along_depth: false, leading: 7, batch_stride: 1 };
        assert_eq!(Factor::of(&ty, &[], &[0, 2]), Some(factor));
    }

    #[test]
    fn axes_that_are_not_evenly_spaced_are_no_matrix() {
        let ty = TensorType::new(DType::F32, &[5, 3, 7]);
        assert_eq!(Factor::of(&ty, &[], &[1]), None);
        assert_eq!(Factor::of(&ty, &[], &[2, 1]), None);
        assert_eq!(Factor::of(&ty, &[2], &[1]), None);
    }
}
