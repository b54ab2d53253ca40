//! What follows from ops' attributes.

use crate::{
    Dims, Dot, FftKind, IndexingAxes, Op, RandomAlgorithm, Region, TensorType, WindowAxis,
};

impl Op {
    /// This op with each of `regions_mut` replaced, in their order.
    pub fn map_regions<E>(
        &self,
        mut map: impl FnMut(&Region) -> Result<Region, E>,
    ) -> Result<Op, E> {
        let mut op = self.clone();
        for region in op.regions_mut() {
            *region = map(region)?;
        }
        Ok(op)
    }
}

impl Default for WindowAxis {
    /// A window of one element that visits every element.
    fn default() -> Self {
        Self {
            size: 1,
            stride: 1,
            pad_low: 0,
            pad_high: 0,
            base_dilation: 1,
            window_dilation: 1,
            reversed: false,
        }
    }
}

impl IndexingAxes {
    /// The tensor's axis for each of `window`.
    pub fn operand_window(&self, rank: usize) -> Dims {
        axes_outside(rank, &self.collapsed, &self.operand_batch)
    }
}

impl Dot {
    pub fn lhs_free(&self, rank: usize) -> Dims {
        axes_outside(rank, &self.lhs_batch, &self.lhs_contract)
    }

    pub fn rhs_free(&self, rank: usize) -> Dims {
        axes_outside(rank, &self.rhs_batch, &self.rhs_contract)
    }
}

impl FftKind {
    /// How many frequencies describe a real signal of this length.
    pub fn half_spectrum(length: usize) -> usize {
        if length == 0 { 0 } else { length / 2 + 1 }
    }
}

impl RandomAlgorithm {
    pub const THREEFRY_PARITY: u32 = 0x1bd1_1bda;
    /// Groups of four rounds take these in turn.
    pub const THREEFRY_ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    pub const PHILOX_MULTIPLIERS: [u32; 2] = [0xd251_1f53, 0xcd9e_8d57];
    pub const PHILOX_KEY_STEPS: [u32; 2] = [0x9e37_79b9, 0xbb67_ae85];

    /// How Threefry's blocks of two words fill a tensor: the axis along which neighbours share a
    /// block, if any do, and the shape of the blocks. It is the first even axis, else the longest.
    pub fn threefry_blocks(ty: &TensorType) -> (Option<usize>, Dims) {
        let mut shape = ty.shape.clone();
        let even = shape.iter().position(|size| size % 2 == 0);
        let longest = (0..ty.rank()).rev().max_by_key(|&axis| shape[axis]);
        let axis = even.or(longest).filter(|_| ty.dtype.bits() <= 32);
        if let Some(axis) = axis {
            shape[axis] = shape[axis].div_ceil(2);
        }
        (axis, shape)
    }
}

fn axes_outside(rank: usize, these: &[usize], those: &[usize]) -> Dims {
    (0..rank).filter(|axis| !these.contains(axis) && !those.contains(axis)).collect()
}
