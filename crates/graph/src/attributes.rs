//! What follows from ops' attributes.

use crate::{Dims, Dot, FftKind, IndexingAxes, Op, Region, WindowAxis};

impl Op {
    /// This op with each region replaced, in the order of `regions`.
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

fn axes_outside(rank: usize, these: &[usize], those: &[usize]) -> Dims {
    (0..rank).filter(|axis| !these.contains(axis) && !those.contains(axis)).collect()
}
