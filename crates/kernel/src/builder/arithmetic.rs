//! Lane-wise instructions, and the identities that simplify them. Float arithmetic is never
//! rewritten.

use std::cmp::Reverse;

use super::Builder;
use crate::{Binary, Direction, Inst, Reg, Scalar, Type, Unary};

macro_rules! shorthands {
    ($method:ident($kind:ident) x: $($name:ident $op:ident),*) => {
        $(pub fn $name(&mut self, x: Reg) -> Reg {
            self.$method($kind::$op, x)
        })*
    };
    ($method:ident($kind:ident) x y: $($name:ident $op:ident $($with_int:ident)?),*) => {
        $(pub fn $name(&mut self, x: Reg, y: Reg) -> Reg {
            self.$method($kind::$op, x, y)
        }
        $(pub fn $with_int(&mut self, x: Reg, y: i64) -> Reg {
            let y = self.int_like(x, y);
            self.$name(x, y)
        })?)*
    };
}

impl Builder {
    shorthands!(unary(Unary) x: neg Negate, abs Abs, not Not, sqrt Sqrt, floor Floor, ceil Ceil,
        truncate Truncate, round_even RoundEven);
    shorthands!(binary(Binary) x y: add Add add_int, sub Subtract sub_int, mul Multiply mul_int,
        div Divide div_int, rem Remainder rem_int, max Maximum max_int, min Minimum min_int,
        fast_max FastMaximum, fast_min FastMinimum, and And and_int, or Or or_int,
        xor Xor xor_int, shl ShiftLeft shl_int, shr ShiftRight shr_int);
    shorthands!(compare(Direction) x y: eq Eq eq_int, ne Ne ne_int, lt Lt lt_int, le Le le_int,
        gt Gt gt_int, ge Ge ge_int);

    pub fn unary(&mut self, op: Unary, x: Reg) -> Reg {
        let ty = self.type_of(x);
        let sign = 1 << (ty.scalar.bits() - 1);
        match (op, self.inst_of(x)) {
            (Unary::Negate, Some(&Inst::Constant(bits))) if ty.scalar.is_float() => {
                self.constant(ty, bits ^ sign)
            }
            (Unary::Negate, Some(&Inst::Constant(bits))) => self.constant(ty, bits.wrapping_neg()),
            (Unary::Abs, Some(&Inst::Constant(bits))) => self.constant(ty, bits & !sign),
            (Unary::Not, Some(&Inst::Constant(bits))) => self.constant(ty, !bits),
            (Unary::Negate | Unary::Not, Some(&Inst::Unary(inner, y))) if inner == op => y,
            _ => self.lanewise([x], |b, [x]| b.emit(b.type_of(x), Inst::Unary(op, x))),
        }
    }

    pub fn binary(&mut self, op: Binary, x: Reg, y: Reg) -> Reg {
        assert_eq!(self.scalar_of(x), self.scalar_of(y), "the operands of {op}");
        self.lanewise([x, y], |b, [mut x, mut y]| {
            let ty = b.type_of(x);
            if is_commutative(op) && b.operand_order(y) < b.operand_order(x) {
                (x, y) = (y, x);
            }
            let simpler = if ty.scalar.is_float() { None } else { b.simplify_integers(op, x, y) };
            simpler.unwrap_or_else(|| b.emit(ty, Inst::Binary(op, x, y)))
        })
    }

    /// `x * y + z`: rounded once for floats, and wrapping for integers.
    pub fn fma(&mut self, x: Reg, y: Reg, z: Reg) -> Reg {
        if !self.scalar_of(x).is_float() {
            let product = self.mul(x, y);
            return self.add(product, z);
        }
        self.three_floats(Inst::Fma, [x, y, z])
    }

    /// `x * y + z` of floats, rounded once or twice.
    pub fn loose_fma(&mut self, x: Reg, y: Reg, z: Reg) -> Reg {
        self.three_floats(Inst::LooseFma, [x, y, z])
    }

    /// Adds to `sum` the products of the `parts` that are packed in `x` and `y`. All three are `I32`s.
    pub fn packed_fma(&mut self, parts: [Scalar; 2], x: Reg, y: Reg, sum: Reg) -> Reg {
        self.lanewise([x, y, sum], |b, [x, y, sum]| {
            let (x, y) = (b.bitcast(x, parts[0]), b.bitcast(y, parts[1]));
            b.emit(b.type_of(sum), Inst::Fma(x, y, sum))
        })
    }

    fn three_floats(&mut self, inst: fn(Reg, Reg, Reg) -> Inst, [x, y, z]: [Reg; 3]) -> Reg {
        self.lanewise([x, y, z], |b, [x, y, z]| {
            let ty = b.type_of(x);
            assert_eq!([b.type_of(y), b.type_of(z)], [ty, ty], "the operands of fma");
            b.emit(ty, inst(x, y, z))
        })
    }

    pub fn compare(&mut self, direction: Direction, x: Reg, y: Reg) -> Reg {
        assert_eq!(self.scalar_of(x), self.scalar_of(y), "the operands of {direction:?}");
        self.lanewise([x, y], |b, [x, y]| {
            let ty = b.type_of(x).with_scalar(Scalar::Bool);
            if x == y && !b.scalar_of(x).is_float() {
                let holds = matches!(direction, Direction::Eq | Direction::Le | Direction::Ge);
                return b.constant(ty, holds.into());
            }
            b.emit(ty, Inst::Compare(direction, x, y))
        })
    }

    pub fn select(&mut self, condition: Reg, then: Reg, otherwise: Reg) -> Reg {
        assert_eq!(self.scalar_of(condition), Scalar::Bool, "the condition of select");
        assert_eq!(self.scalar_of(then), self.scalar_of(otherwise), "the operands of select");
        self.lanewise([condition, then, otherwise], |b, [condition, then, otherwise]| {
            let ty = b.type_of(then);
            match b.constant_of(condition) {
                Some(0) => otherwise,
                Some(_) => then,
                None if then == otherwise => then,
                None if ty.scalar == Scalar::Bool && b.bits_of(otherwise) == Some(0) => {
                    b.and(condition, then)
                }
                None if ty.scalar == Scalar::Bool && b.bits_of(then) == Some(1) => {
                    b.or(condition, otherwise)
                }
                None => {
                    let condition = b.uniform(condition).unwrap_or(condition);
                    if b.bits_of(otherwise) == Some(0) && b.is_loaded_under(then, condition) {
                        return then;
                    }
                    b.emit(ty, Inst::Select(condition, then, otherwise))
                }
            }
        })
    }

    /// Converts each lane. A number becomes a `Bool` by comparison with zero.
    pub fn convert(&mut self, x: Reg, to: Scalar) -> Reg {
        let from = self.scalar_of(x);
        if from == to {
            return x;
        }
        if to == Scalar::Bool {
            return self.ne_int(x, 0);
        }
        self.lanewise([x], |b, [x]| {
            let ty = b.type_of(x).with_scalar(to);
            b.simplify_conversion(x, ty).unwrap_or_else(|| b.emit(ty, Inst::Convert(x)))
        })
    }

    /// Reads the same bits as lanes of another scalar. The number of lanes follows from the sizes.
    pub fn bitcast(&mut self, x: Reg, to: Scalar) -> Reg {
        let from = self.type_of(x);
        let bits = from.scalar.bits() * u32::from(from.lanes);
        assert!(bits.is_multiple_of(to.bits()), "a bitcast from {from} to {to}");
        let ty = to.lanes((bits / to.bits()) as u16);
        match self.inst_of(x) {
            _ if ty == from => x,
            Some(&Inst::Bitcast(original)) => self.bitcast(original, to),
            Some(&Inst::Constant(bits)) if bits == 0 || ty.lanes == from.lanes => {
                self.constant(ty, bits)
            }
            _ if ty.lanes == from.lanes => {
                self.lanewise([x], |b, [x]| b.emit(b.type_of(x).with_scalar(to), Inst::Bitcast(x)))
            }
            _ => self.emit(ty, Inst::Bitcast(x)),
        }
    }

    /// Calls `build` with operands of equal lanes: scalars if all are uniform, or else vectors.
    fn lanewise<const N: usize>(
        &mut self,
        operands: [Reg; N],
        build: impl FnOnce(&mut Self, [Reg; N]) -> Reg,
    ) -> Reg {
        let lanes = operands.iter().map(|&x| self.lanes_of(x)).max().unwrap_or(1);
        if operands.iter().all(|&x| self.is_uniform(x)) {
            let scalars = operands.map(|x| self.extract(x, 0));
            let result = build(self, scalars);
            return self.splat(result, lanes);
        }
        let vectors = operands.map(|x| self.splat(x, lanes));
        build(self, vectors)
    }

    /// Puts what varies fastest first, and constants last.
    fn operand_order(&self, x: Reg) -> impl Ord + use<> {
        (self.bits_of(x).is_some(), Reverse(self.definition(x).depth), x)
    }

    fn simplify_integers(&mut self, op: Binary, x: Reg, y: Reg) -> Option<Reg> {
        let ty = self.type_of(x);
        let (left, right) = (self.range(x), self.range(y));
        let constant = self.integer_of(y);
        if let (Some(x), Some(y)) = (self.integer_of(x), constant) {
            return fold(op, x, y).map(|value| self.constant(ty, value as u64));
        }
        let is_all_ones = self.bits_of(y) == Some(ty.scalar.all_ones());
        let power = constant.filter(|&y| y > 0 && y.count_ones() == 1 && left.low >= 0);
        Some(match (op, constant) {
            (Binary::Add | Binary::Subtract | Binary::Or | Binary::Xor, Some(0))
            | (Binary::ShiftLeft | Binary::ShiftRight, Some(0))
            | (Binary::Multiply | Binary::Divide, Some(1)) => x,
            (Binary::Multiply | Binary::And, Some(0)) => y,
            (Binary::And, _) if is_all_ones => x,
            (Binary::Or, _) if is_all_ones => y,
            (Binary::And | Binary::Or | Binary::Maximum | Binary::Minimum, _) if x == y => x,
            (Binary::Subtract | Binary::Xor, _) if x == y => self.zero(ty),
            (Binary::Maximum, _) if left.low >= right.high => x,
            (Binary::Maximum, _) if right.low >= left.high => y,
            (Binary::Minimum, _) if left.high <= right.low => x,
            (Binary::Minimum, _) if right.high <= left.low => y,
            (Binary::Remainder, _) if left.low >= 0 && left.high < right.low => x,
            (Binary::Remainder, _) if power.is_some() => self.and_int(x, (power? - 1) as i64),
            (Binary::Divide, _) if power.is_some() => self.shr_int(x, power?.ilog2().into()),
            (Binary::Add | Binary::Subtract, _) => self.reassociate_sum(op, x, y)?,
            (Binary::Multiply, Some(_)) => match *self.inst_of(x)? {
                Inst::Binary(inner @ (Binary::Add | Binary::Multiply), variable, constant)
                    if self.bits_of(constant).is_some() =>
                {
                    let scaled =
                        if inner == Binary::Add { self.mul(variable, y) } else { variable };
                    let constant = self.mul(constant, y);
                    self.binary(inner, scaled, constant)
                }
                _ => return None,
            },
            _ => return None,
        })
    }

    /// Moves constants to the outside of a sum, where they become address displacements, and
    /// brings together the terms that a loop does not change.
    fn reassociate_sum(&mut self, op: Binary, x: Reg, y: Reg) -> Option<Reg> {
        let ((x_rest, x_offset), (y_rest, y_offset)) = (self.split_offset(x), self.split_offset(y));
        let is_normal = op == Binary::Add && x_offset == 0 && y_rest.is_none();
        if is_normal {
            return None;
        }
        if x_offset != 0 && x_rest.is_some() || y_offset != 0 {
            let zero = self.zero(self.type_of(x));
            let rest = self.binary(op, x_rest.unwrap_or(zero), y_rest.unwrap_or(zero));
            let y_offset = if op == Binary::Add { y_offset } else { y_offset.wrapping_neg() };
            return Some(self.add_int(rest, x_offset.wrapping_add(y_offset)));
        }
        let depth = |reg| self.definition(reg).depth;
        match *self.inst_of(x)? {
            Inst::Binary(Binary::Add, fast, slow)
                if op == Binary::Add && depth(fast) > depth(slow).max(depth(y)) =>
            {
                let invariant = self.add(slow, y);
                Some(self.add(fast, invariant))
            }
            Inst::Binary(Binary::Add, first, second) if op == Binary::Subtract => {
                (first == y).then_some(second).or((second == y).then_some(first))
            }
            _ => None,
        }
    }

    /// An integer as a part that varies, if any does, plus a constant.
    fn split_offset(&self, x: Reg) -> (Option<Reg>, i64) {
        if let Some(constant) = self.constant_of(x) {
            return (None, constant);
        }
        if let Some(&Inst::Binary(Binary::Add, rest, offset)) = self.inst_of(x)
            && let Some(offset) = self.constant_of(offset)
        {
            return (Some(rest), offset);
        }
        (Some(x), 0)
    }

    fn simplify_conversion(&mut self, x: Reg, ty: Type) -> Option<Reg> {
        let from = self.scalar_of(x);
        if let Some(value) = self.float_of(x) {
            return (ty.scalar.is_float() && !value.is_nan()).then(|| self.float(ty, value));
        }
        if let Some(value) = self.integer_of(x) {
            // A larger integer would be rounded twice on its way through `f64`.
            let is_exact = !ty.scalar.is_float() || value.abs() < 1 << 53;
            return is_exact.then(|| self.int(ty, value as i64));
        }
        if !from.is_integer() || !ty.scalar.is_integer() {
            return None;
        }
        match *self.inst_of(x)? {
            Inst::LaneIndex => Some(self.lane_index(ty)),
            Inst::Convert(original)
                if !self.scalar_of(original).is_float() && self.range(original).fits(from) =>
            {
                Some(self.convert(original, ty.scalar))
            }
            Inst::Binary(Binary::Add, rest, offset)
                if self.bits_of(offset).is_some()
                    && self.range(rest).plus(self.range(offset)).fits(from) =>
            {
                let [rest, offset] = [rest, offset].map(|part| self.convert(part, ty.scalar));
                Some(self.add(rest, offset))
            }
            _ => None,
        }
    }
}

fn is_commutative(op: Binary) -> bool {
    use Binary::{Add, And, Maximum, Minimum, Multiply, Or, Xor};
    matches!(op, Add | Multiply | Maximum | Minimum | And | Or | Xor)
}

/// The low bits of an integer result, if it is defined.
fn fold(op: Binary, x: i128, y: i128) -> Option<i128> {
    match op {
        Binary::Add => Some(x + y),
        Binary::Subtract => Some(x - y),
        Binary::Multiply => Some(x.wrapping_mul(y)),
        Binary::Divide => x.checked_div(y),
        Binary::Remainder => x.checked_rem(y),
        Binary::Maximum | Binary::FastMaximum => Some(x.max(y)),
        Binary::Minimum | Binary::FastMinimum => Some(x.min(y)),
        Binary::And => Some(x & y),
        Binary::Or => Some(x | y),
        Binary::Xor => Some(x ^ y),
        Binary::ShiftLeft => x.checked_shl(y.try_into().ok()?),
        Binary::ShiftRight => x.checked_shr(y.try_into().ok()?),
    }
}
