//! Where steps get their inputs.

use itertools::Itertools;
use millstream_graph::{BinaryOp, DType, Dims, Result, TensorType, UnaryOp, Value};

use super::{Generator, require};
use crate::noise::{exact_nodes, is_inexact};
use crate::random_literal;

/// Sizes on both sides of vector widths and tile sizes.
const SIZES: [usize; 24] =
    [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 31, 32, 33, 64, 65, 128, 200];

/// Floats that do arithmetic without overflowing at once.
pub fn is_wide_float(dtype: DType) -> bool {
    dtype.is_float() && dtype.bits() >= 16
}

pub fn is_arithmetic(dtype: DType) -> bool {
    is_wide_float(dtype) || dtype.is_integer() || dtype.is_complex()
}

impl Generator<'_> {
    pub fn size(&mut self, limit: usize) -> usize {
        match self.choose(&SIZES) {
            _ if self.one_in(150) => 0,
            size if size > limit || self.one_in(8) => self.rng.usize(1..=limit.clamp(1, 3000)),
            size => size,
        }
    }

    pub fn shape(&mut self, rank: usize) -> Dims {
        let mut room = self.elements;
        let mut shape = Dims::new();
        for _ in 0..rank {
            shape.push(self.size(room));
            room /= shape[shape.len() - 1].max(1);
        }
        self.rng.shuffle(&mut shape);
        shape
    }

    pub fn dtype(&mut self, fits: impl Fn(DType) -> bool) -> Result<DType> {
        let dtypes = self.profile.dtypes.iter().copied().filter(|&dtype| fits(dtype)).collect_vec();
        require(!dtypes.is_empty())?;
        Ok(self.choose(&dtypes))
    }

    pub fn ty(&self, value: Value) -> TensorType {
        self.graph.ty(value).clone()
    }

    /// Whether every right implementation gives this value the same bits.
    pub fn is_exact(&self, value: Value) -> bool {
        !is_inexact(self.graph.dtype(value))
            || self.graph.literal(value).is_some()
            || self.depth == 0 && exact_nodes(&self.graph)[value.node.index()]
    }

    /// A new parameter, or in a region a constant.
    pub fn fresh(&mut self, ty: TensorType) -> Value {
        if self.depth > 0 || self.one_in(12) {
            return self.graph.constant(random_literal(&mut self.rng, ty));
        }
        let parameter = self.graph.parameter(ty);
        self.pool.push(parameter);
        parameter
    }

    /// A value from the pool, most likely a recent one.
    fn recent(&mut self, fits: impl Fn(&Self, Value) -> bool) -> Option<Value> {
        let fitting =
            self.pool.iter().rev().copied().filter(|&value| fits(self, value)).collect_vec();
        fitting.into_iter().find(|_| !self.one_in(3))
    }

    fn pick_where(
        &mut self,
        rank: usize,
        exact: bool,
        fits: impl Fn(DType) -> bool,
    ) -> Result<Value> {
        let recent = self.recent(|this, value| {
            let ty = this.graph.ty(value);
            ty.rank() >= rank && fits(ty.dtype) && (!exact || this.is_exact(value))
        });
        if let Some(value) = recent {
            return Ok(value);
        }
        let rank = self.choose(&[0, 1, 1, 2, 2, 2, 2, 3, 3, 4]).max(rank);
        let ty = TensorType { dtype: self.dtype(fits)?, shape: self.shape(rank) };
        Ok(self.fresh(ty))
    }

    /// A value of at least this rank.
    pub fn pick(&mut self, rank: usize, fits: impl Fn(DType) -> bool) -> Result<Value> {
        self.pick_where(rank, false, fits)
    }

    pub fn pick_exact(&mut self, rank: usize, fits: impl Fn(DType) -> bool) -> Result<Value> {
        self.pick_where(rank, true, fits)
    }

    /// A value of this very type.
    pub fn like(&mut self, ty: &TensorType) -> Result<Value> {
        require(ty.elements() <= 4 * self.elements)?;
        if let Some(value) = self.recent(|this, value| this.graph.ty(value) == ty) {
            return Ok(value);
        }
        match self.rng.u8(..10) {
            0 | 1 if is_arithmetic(ty.dtype) => {
                let source = self.pick(0, |dtype| dtype == ty.dtype)?;
                self.reshape_to(source, &ty.shape)
            }
            2..5 => {
                let axes = self.subset(ty.rank());
                let shape = axes.iter().map(|&axis| ty.shape[axis]).collect();
                let source = self.fresh(TensorType { dtype: ty.dtype, shape });
                self.graph.broadcast(source, &ty.shape, &axes)
            }
            5 => Ok(self.graph.splat(ty.clone(), self.rng.i32(-1..3))),
            6 if ty.rank() > 0 && ty.dtype.bits() >= 32 => {
                self.graph.iota(ty.clone(), self.rng.usize(..ty.rank()))
            }
            _ => Ok(self.fresh(ty.clone())),
        }
    }

    pub fn exact_like(&mut self, ty: &TensorType) -> Result<Value> {
        let value = self.like(ty)?;
        Ok(if self.is_exact(value) { value } else { self.fresh(ty.clone()) })
    }

    /// Cuts or pads a value's elements to fill `shape`.
    pub fn reshape_to(&mut self, value: Value, shape: &[usize]) -> Result<Value> {
        let (have, want) = (self.graph.ty(value).elements(), shape.iter().product::<usize>());
        if self.graph.shape(value)[..] == *shape {
            return Ok(value);
        }
        let flat = self.graph.reshape(value, &[have])?;
        let cut = self.graph.slice_axis(flat, 0, 0..have.min(want))?;
        let padded = self.graph.pad_axis(cut, 0, [0, want.saturating_sub(have)], 1)?;
        self.graph.reshape(padded, shape)
    }

    /// Maps a float to one of at least a half, far from where functions are singular.
    pub fn positive(&mut self, value: Value) -> Result<Value> {
        let magnitude = self.graph.unary(UnaryOp::Abs, value)?;
        self.graph.binary_with(BinaryOp::Add, magnitude, 0.5)
    }

    /// Clamps a float.
    pub fn bounded(&mut self, value: Value, limit: f64) -> Result<Value> {
        let above = self.graph.binary_with(BinaryOp::Maximum, value, -limit)?;
        self.graph.binary_with(BinaryOp::Minimum, above, limit)
    }
}
