//! The interval that each integer is known to lie in. It holds for every lane, wherever the
//! register is visible, and decides masks, trip counts and divisions.

use super::Builder;
use crate::{Binary, Direction, Inst, Reg, Scalar, Type};

/// Both ends are included. A float's range is that of its bits, and is never narrowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Range {
    pub low: i128,
    pub high: i128,
}

impl Range {
    pub fn of(scalar: Scalar) -> Self {
        let ones = i128::from(scalar.all_ones());
        if scalar.is_signed() {
            Self { low: -(ones >> 1) - 1, high: ones >> 1 }
        } else {
            Self { low: 0, high: ones }
        }
    }

    fn point(value: i128) -> Self {
        Self { low: value, high: value }
    }

    pub fn single(self) -> Option<i128> {
        (self.low == self.high).then_some(self.low)
    }

    pub fn fits(self, scalar: Scalar) -> bool {
        let all = Self::of(scalar);
        all.low <= self.low && self.high <= all.high
    }

    pub fn plus(self, other: Self) -> Self {
        Self { low: self.low + other.low, high: self.high + other.high }
    }

    fn union(self, other: Self) -> Self {
        Self { low: self.low.min(other.low), high: self.high.max(other.high) }
    }

    /// The range of a function that is monotonic in each argument.
    fn corners(self, other: Self, function: impl Fn(i128, i128) -> i128) -> Self {
        let at = |x, y| Self::point(function(x, y));
        let ends = |x| at(x, other.low).union(at(x, other.high));
        ends(self.low).union(ends(self.high))
    }

    /// The range of the exact result, before it wraps.
    fn binary(op: Binary, x: Self, y: Self) -> Option<Self> {
        let from_zero = |high| Self { low: 0, high };
        let is_shift = y.low >= 0 && y.high < 64;
        Some(match op {
            Binary::Add => x.plus(y),
            Binary::Subtract => x.corners(y, |x, y| x - y),
            Binary::Multiply => x.corners(y, i128::saturating_mul),
            Binary::Divide if y.low > 0 => x.corners(y, |x, y| x / y),
            Binary::Remainder if y.low > 0 => {
                Self { low: x.low.clamp(1 - y.high, 0), high: x.high.clamp(0, y.high - 1) }
            }
            Binary::Maximum => x.corners(y, i128::max),
            Binary::Minimum => x.corners(y, i128::min),
            Binary::And if x.low >= 0 && y.low >= 0 => from_zero(x.high.min(y.high)),
            Binary::And if y.low >= 0 => from_zero(y.high),
            Binary::And if x.low >= 0 => from_zero(x.high),
            Binary::Or | Binary::Xor if x.low >= 0 && y.low >= 0 => {
                from_zero((1 << (128 - x.high.max(y.high).leading_zeros())) - 1)
            }
            Binary::ShiftLeft if is_shift => x.corners(y, |x, y| x.saturating_mul(1 << y)),
            Binary::ShiftRight if is_shift => x.corners(y, |x, y| x >> y),
            _ => return None,
        })
    }

    fn compare(direction: Direction, x: Self, y: Self) -> Option<bool> {
        match direction {
            Direction::Lt if x.high < y.low => Some(true),
            Direction::Lt => (x.low >= y.high).then_some(false),
            Direction::Eq if x == y && x.single().is_some() => Some(true),
            Direction::Eq => (x.high < y.low || y.high < x.low).then_some(false),
            Direction::Gt => Self::compare(Direction::Lt, y, x),
            Direction::Ge => Self::compare(Direction::Lt, x, y).map(|holds| !holds),
            Direction::Le => Self::compare(Direction::Lt, y, x).map(|holds| !holds),
            Direction::Ne => Self::compare(Direction::Eq, x, y).map(|holds| !holds),
        }
    }
}

impl Builder {
    /// Promises that an integer is in `low..=high` wherever it is computed, and not only in the
    /// branch that is open.
    pub fn assume_range(&mut self, reg: Reg, low: i64, high: i64) {
        let range = &mut self.definitions[reg.0 as usize].range;
        *range = Range { low: range.low.max(low.into()), high: range.high.min(high.into()) };
    }

    pub(super) fn range(&self, reg: Reg) -> Range {
        self.definition(reg).range
    }

    pub(super) fn range_of_inst(&self, ty: Type, inst: &Inst) -> Range {
        let exact = match *inst {
            _ if ty.scalar.is_float() => None,
            Inst::Constant(bits) => Some(Range::point(ty.scalar.integer_from_bits(bits))),
            Inst::LaneIndex => Some(Range { low: 0, high: i128::from(ty.lanes) - 1 }),
            Inst::Binary(op, x, y) => Range::binary(op, self.range(x), self.range(y)),
            Inst::Compare(direction, x, y) if !self.scalar_of(x).is_float() => {
                Range::compare(direction, self.range(x), self.range(y))
                    .map(|holds| Range::point(holds.into()))
            }
            Inst::Convert(x) if !self.scalar_of(x).is_float() => Some(self.range(x)),
            Inst::Splat(x) => Some(self.range(x)),
            Inst::Select(_, x, y) | Inst::Shuffle(x, y, _) => {
                Some(self.range(x).union(self.range(y)))
            }
            Inst::Concat(ref parts) => parts.iter().map(|&x| self.range(x)).reduce(Range::union),
            _ => None,
        };
        exact.filter(|range| range.fits(ty.scalar)).unwrap_or(Range::of(ty.scalar))
    }
}
