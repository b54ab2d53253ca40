//! Registers that know their builder, so that formulas can be written with operators.

use std::cell::RefCell;
use std::ops;

use crate::{Binary, Builder, Direction, Reg, Scalar, Unary};

#[derive(Clone, Copy)]
pub struct Value<'a> {
    pub(crate) builder: &'a RefCell<&'a mut Builder>,
    pub(crate) reg: Reg,
}

/// Emits `formula` of the operands, which are first given equal lanes.
pub(super) fn formula<const N: usize>(
    builder: &mut Builder,
    operands: [Reg; N],
    formula: impl for<'a> FnOnce([Value<'a>; N]) -> Value<'a>,
) -> Reg {
    let lanes = operands.iter().map(|&x| builder.lanes_of(x)).max().unwrap_or(1);
    let are_uniform = operands.iter().all(|&x| builder.is_uniform(x));
    let operands =
        operands.map(|x| if are_uniform { builder.extract(x, 0) } else { builder.splat(x, lanes) });
    let shared = RefCell::new(&mut *builder);
    let result = formula(operands.map(|reg| Value { builder: &shared, reg })).reg;
    builder.splat(result, lanes)
}

/// A value, or a number that takes the type of the value beside it.
pub trait Operand<'a>: Copy {
    fn like(self, other: Value<'a>) -> Value<'a>;
}

impl<'a> Operand<'a> for Value<'a> {
    fn like(self, _: Value<'a>) -> Value<'a> {
        self
    }
}

impl<'a> Operand<'a> for f64 {
    fn like(self, other: Value<'a>) -> Value<'a> {
        other.emit(|b| b.float_like(other.reg, self))
    }
}

impl<'a> Operand<'a> for i64 {
    fn like(self, other: Value<'a>) -> Value<'a> {
        other.emit(|b| b.int_like(other.reg, self))
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<'a, T: Operand<'a>> ops::$trait<T> for Value<'a> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$op, other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Subtract, Mul mul Multiply, Div div Divide, Rem rem Remainder,
    BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl ShiftLeft, Shr shr ShiftRight);

impl ops::Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Negate)
    }
}

impl ops::Not for Value<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}

macro_rules! comparisons {
    ($($method:ident $direction:ident),*) => {$(
        pub fn $method(self, other: impl Operand<'a>) -> Self {
            self.compare(Direction::$direction, other)
        }
    )*};
}

impl<'a> Value<'a> {
    fn emit(self, build: impl FnOnce(&mut Builder) -> Reg) -> Self {
        Self { reg: build(&mut self.builder.borrow_mut()), ..self }
    }

    pub fn scalar(self) -> Scalar {
        self.builder.borrow().scalar_of(self.reg)
    }

    pub fn is_constant(self, integer: i64) -> bool {
        self.builder.borrow().constant_of(self.reg) == Some(integer)
    }

    pub fn is_one(self) -> bool {
        self.builder.borrow().float_of(self.reg) == Some(1.0)
    }

    pub fn has_fast_functions(self) -> bool {
        self.builder.borrow().has_fast_functions() && self.scalar() == Scalar::F32
    }

    /// A number of this value's type.
    pub fn number(self, number: impl Operand<'a>) -> Self {
        number.like(self)
    }

    pub fn unary(self, op: Unary) -> Self {
        self.emit(|b| b.unary(op, self.reg))
    }

    pub fn binary(self, op: Binary, other: impl Operand<'a>) -> Self {
        let other = other.like(self);
        self.emit(|b| b.binary(op, self.reg, other.reg))
    }

    /// `self * factor + term`, rounded once.
    pub fn fma(self, factor: impl Operand<'a>, term: impl Operand<'a>) -> Self {
        let (factor, term) = (factor.like(self), term.like(self));
        self.emit(|b| b.fma(self.reg, factor.reg, term.reg))
    }

    pub fn compare(self, direction: Direction, other: impl Operand<'a>) -> Self {
        let other = other.like(self);
        self.emit(|b| b.compare(direction, self.reg, other.reg))
    }

    comparisons!(eq Eq, ne Ne, lt Lt, le Le, gt Gt, ge Ge);

    /// `replacement` in the lanes where `condition` holds, and this value in the others.
    pub fn unless(self, condition: Self, replacement: impl Operand<'a>) -> Self {
        let replacement = replacement.like(self);
        self.emit(|b| b.select(condition.reg, replacement.reg, self.reg))
    }

    pub fn convert(self, to: Scalar) -> Self {
        self.emit(|b| b.convert(self.reg, to))
    }

    pub fn bitcast(self, to: Scalar) -> Self {
        self.emit(|b| b.bitcast(self.reg, to))
    }

    /// The same bits as an unsigned integer.
    pub fn bits(self) -> Self {
        self.bitcast(if self.scalar().is_float() {
            self.by_width(Scalar::U32, Scalar::U64)
        } else {
            self.scalar().unsigned()
        })
    }

    /// Picks between what suits 32-bit lanes and what suits 64-bit ones.
    pub fn by_width<T>(self, single: T, double: T) -> T {
        if self.scalar().bits() == 64 { double } else { single }
    }

    /// `rare(self)` if any lane of `condition` holds, and `usual` otherwise.
    pub fn if_any<const N: usize>(
        self,
        condition: Self,
        usual: [Self; N],
        rare: impl for<'b> FnOnce(Value<'b>) -> [Value<'b>; N],
    ) -> [Self; N] {
        let b = &mut **self.builder.borrow_mut();
        let any = b.reduce_lanes(condition.reg, Builder::or);
        let results = b.if_else(
            any,
            |b| {
                let shared = RefCell::new(b);
                let values = rare(Value { builder: &shared, reg: self.reg }).map(|value| value.reg);
                let mut b = shared.borrow_mut();
                let pairs = values.into_iter().zip(usual);
                pairs.map(|(rare, usual)| b.select(condition.reg, rare, usual.reg)).collect()
            },
            |_| usual.map(|value| value.reg).to_vec(),
        );
        std::array::from_fn(|position| Self { reg: results[position], ..self })
    }

    /// Applies `step` to the state until `unfinished` holds in no lane.
    pub fn iterate<const N: usize>(
        state: [Self; N],
        unfinished: impl for<'b> FnOnce([Value<'b>; N]) -> Value<'b>,
        step: impl for<'b> FnOnce([Value<'b>; N]) -> [Value<'b>; N],
    ) -> [Self; N] {
        let builder = state[0].builder;
        let results = builder.borrow_mut().while_loop(
            &state.map(|value| value.reg),
            |b, regs| {
                let lanes = formula(b, std::array::from_fn(|position| regs[position]), unfinished);
                b.reduce_lanes(lanes, Builder::or)
            },
            |b, regs| {
                let shared = RefCell::new(b);
                let value = |position| Value { builder: &shared, reg: regs[position] };
                step(std::array::from_fn(value)).map(|value| value.reg).to_vec()
            },
        );
        std::array::from_fn(|position| Self { builder, reg: results[position] })
    }
}

/// What only `F32` and `F64` values can do.
impl<'a> Value<'a> {
    pub fn mantissa_bits(self) -> i64 {
        self.by_width(23, 52)
    }

    pub fn exponent_bias(self) -> i64 {
        self.by_width(127, 1023)
    }

    pub fn sign_mask(self) -> i64 {
        1 << (self.scalar().bits() - 1)
    }

    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    pub fn round(self) -> Self {
        self.unary(Unary::RoundEven)
    }

    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    pub fn is_finite(self) -> Self {
        self.abs().lt(f64::INFINITY)
    }

    pub fn has_sign_bit(self) -> Self {
        self.bitcast(self.bits().scalar().signed()).lt(0)
    }

    /// Flips the sign where the top bit of `bits` is set.
    pub fn flip_sign(self, bits: Self) -> Self {
        (self.bits() ^ (bits & self.sign_mask())).bitcast(self.scalar())
    }

    /// Gives a value that has no sign bit the sign of `other`.
    pub fn with_sign_of(self, other: Self) -> Self {
        self.flip_sign(other.bits())
    }

    /// Keeps NaN. The form is that of x86's `min` instruction.
    pub fn at_most(self, limit: f64) -> Self {
        self.unless(self.gt(limit), limit)
    }

    /// Keeps NaN.
    pub fn clamp(self, low: f64, high: f64) -> Self {
        self.unless(self.lt(low), low).at_most(high)
    }

    /// The greatest power of two that is at most the magnitude; zero for a subnormal.
    pub fn binade(self) -> Self {
        (self.bits() & self.number(f64::INFINITY).bits()).bitcast(self.scalar())
    }

    /// The polynomial with these coefficients, from the constant term up.
    pub fn polynomial(self, coefficients: &[f64]) -> Self {
        let terms = coefficients.iter().rev().map(|&coefficient| self.number(coefficient));
        terms.reduce(|sum, term| sum.fma(self, term)).unwrap_or_else(|| self.number(0.0))
    }
}
