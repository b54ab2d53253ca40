//! Adds expressions in their simplest form, given what the ranges of indices decide.

use millstream_graph::{BinaryOp, DType, Scalar};
use millstream_kernel::index::{Bound, Index};

use super::{Expr, ExprId, Exprs};

/// No index that arithmetic is folded into goes past this, so folding more cannot overflow.
const LARGEST: i64 = 1 << 30;

impl Exprs {
    pub fn boolean(&mut self, value: bool) -> ExprId {
        self.add(Expr::Constant(DType::Bool, value.into()))
    }

    /// Whether all the bounds hold.
    pub fn all_within(&mut self, bounds: Vec<Bound>) -> ExprId {
        bounds.into_iter().fold(self.boolean(true), |all, bound| {
            let holds = self.add(Expr::Within(bound.into()));
            self.add(Expr::Binary(BinaryOp::And, all, holds))
        })
    }

    /// Adds an expression, deciding whatever its indices' ranges decide.
    pub fn add(&mut self, expr: Expr) -> ExprId {
        let truth = |id: ExprId| match self[id] {
            Expr::Constant(DType::Bool, bits) => Some(bits != 0),
            _ => None,
        };
        match expr {
            Expr::Within(ref bound) => match bound.decided() {
                Some(value) => self.boolean(value),
                None => self.intern(expr),
            },
            Expr::Load(mut load) => {
                if load.guard.iter().any(|bound| bound.decided() == Some(false)) {
                    return self.intern(Expr::Constant(load.dtype, 0));
                }
                load.guard.retain(|bound| bound.decided().is_none());
                load.guard.sort();
                load.guard.dedup();
                self.intern(Expr::Load(load))
            }
            Expr::Select(condition, a, b) if a == b || truth(condition).is_some() => {
                if truth(condition) == Some(false) { b } else { a }
            }
            Expr::Binary(BinaryOp::And, a, b) if truth(a) == Some(true) => b,
            Expr::Binary(BinaryOp::And, a, b) if truth(b) == Some(true) => a,
            Expr::Binary(BinaryOp::And, a, b) if truth(a).or(truth(b)).is_some() => {
                self.boolean(false)
            }
            Expr::Convert(dtype, value) | Expr::Bitcast(dtype, value)
                if self.dtype(value) == dtype =>
            {
                value
            }
            Expr::Index(dtype, ref index) => match index.as_constant() {
                Some(value) => self
                    .intern(Expr::Constant(dtype, Scalar::Int(value.into()).to_bits(dtype) as u64)),
                None => self.intern(expr),
            },
            _ => match self.counting(&expr) {
                Some((dtype, index)) => self.add(Expr::Index(dtype, index.into())),
                None => self.intern(expr),
            },
        }
    }

    /// An integer that follows from the loop variables alone.
    pub fn as_index(&self, id: ExprId) -> Option<Index> {
        let index = match self[id] {
            Expr::Index(_, ref index) => Index::clone(index),
            Expr::Constant(dtype, bits) if dtype.is_integer() => {
                match Scalar::from_bits(dtype, bits.into()) {
                    Scalar::Int(value) => i64::try_from(value).ok()?.into(),
                    _ => return None,
                }
            }
            _ => return None,
        };
        let (low, high) = index.range();
        (-LARGEST < low && high < LARGEST).then_some(index)
    }

    /// Arithmetic on counters as one index, where it cannot wrap. Positions that random bits are
    /// drawn for are counted in 64 bits, and this finds that they need only 32.
    fn counting(&self, expr: &Expr) -> Option<(DType, Index)> {
        let (dtype, index) = match *expr {
            Expr::Convert(dtype, value) => (dtype, self.as_index(value)?),
            Expr::Binary(op, left, right) => {
                let (x, y) = (self.as_index(left)?, self.as_index(right)?);
                let index = match (op, y.as_constant()) {
                    (BinaryOp::Add, _) => x + &y,
                    (BinaryOp::Subtract, _) => x - &y,
                    (BinaryOp::Multiply, Some(factor)) => x * factor,
                    (BinaryOp::ShiftRightLogical, Some(30..)) if x.range().0 >= 0 => 0.into(),
                    _ => return None,
                };
                (self.dtype(left), index)
            }
            _ => return None,
        };
        let ((low, high), (least, greatest)) = (index.range(), dtype.integer_range());
        let fits = least.max((-LARGEST).into()) <= low.into()
            && i128::from(high) <= greatest.min(LARGEST.into());
        (dtype.is_integer() && dtype.bits() >= 32 && fits).then_some((dtype, index))
    }
}
