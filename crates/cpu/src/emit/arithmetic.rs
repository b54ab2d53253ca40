//! Arithmetic, comparisons and conversions.

use millstream_kernel::{Binary, Direction, Reg, Scalar, Type, Unary};
use millstream_runtime::Result;

use super::value::{Element, Name, Ty, Value};
use super::{Function, only_on_gpus};
use crate::Isa;

/// Picks between the forms of an instruction.
fn by_kind<T>(scalar: Scalar, float: T, signed: T, unsigned: T) -> T {
    match scalar {
        _ if scalar.is_float() => float,
        _ if scalar.is_signed() => signed,
        _ => unsigned,
    }
}

impl Function<'_> {
    pub(super) fn unary(&mut self, op: Unary, operand: Reg) -> Result<Value> {
        let (x, is_float) = (self.get(operand), self.type_of(operand).scalar.is_float());
        let out = &mut *self.out;
        Ok(match op {
            Unary::Negate if is_float => out.define(x.ty, format_args!("fneg {x}")),
            Unary::Negate => out.binary("sub", x.ty.constant(0), x),
            Unary::Not => out.with_constant("xor", x, u64::MAX),
            Unary::LeadingZeros => out.intrinsic("ctlz", &[x, Ty::BOOL.constant(0)]),
            Unary::PopCount => out.intrinsic("ctpop", &[x]),
            Unary::Abs => out.intrinsic("fabs", &[x]),
            Unary::Sqrt => out.intrinsic("sqrt", &[x]),
            Unary::Floor => out.intrinsic("floor", &[x]),
            Unary::Ceil => out.intrinsic("ceil", &[x]),
            Unary::Truncate => out.intrinsic("trunc", &[x]),
            Unary::RoundEven => out.intrinsic("roundeven", &[x]),
            _ => return Err(only_on_gpus(op)),
        })
    }

    pub(super) fn binary(&mut self, op: Binary, a: Reg, b: Reg) -> Value {
        let scalar = self.type_of(a).scalar;
        let (a, b) = (self.get(a), self.get(b));
        let divides_vectors = matches!(op, Binary::Divide | Binary::Remainder)
            && a.ty.lanes >= 4
            && !matches!(b.name, Name::Constant(_));
        if divides_vectors && scalar.is_integer() && scalar.bits() <= 32 {
            return self.divide_as_floats(op, scalar, a, b);
        }
        let instruction = match op {
            Binary::Add => by_kind(scalar, "fadd", "add", "add"),
            Binary::Subtract => by_kind(scalar, "fsub", "sub", "sub"),
            Binary::Multiply => by_kind(scalar, "fmul", "mul", "mul"),
            Binary::Divide => by_kind(scalar, "fdiv", "sdiv", "udiv"),
            Binary::Remainder => by_kind(scalar, "frem", "srem", "urem"),
            Binary::And => "and",
            Binary::Or => "or",
            Binary::Xor => "xor",
            Binary::ShiftLeft => "shl",
            Binary::ShiftRight => by_kind(scalar, "lshr", "ashr", "lshr"),
            Binary::Maximum | Binary::Minimum | Binary::FastMaximum | Binary::FastMinimum => {
                return self.extremum(op, scalar, a, b);
            }
        };
        self.out.binary(instruction, a, b)
    }

    /// No processor divides vectors of integers. In floats with digits to spare, a quotient that is
    /// not whole never rounds to one that is, so truncating it is exact.
    fn divide_as_floats(&mut self, op: Binary, scalar: Scalar, a: Value, b: Value) -> Value {
        let out = &mut *self.out;
        let float = a.ty.of(if scalar.bits() == 32 { Element::Double } else { Element::Float });
        let [to, back] =
            if scalar.is_signed() { ["sitofp", "fptosi"] } else { ["uitofp", "fptoui"] };
        let [x, y] = [a, b].map(|value| out.cast(to, value, float));
        let quotient = out.binary("fdiv", x, y);
        let quotient = out.cast(back, quotient, a.ty);
        if op == Binary::Divide {
            return quotient;
        }
        let whole = out.binary("mul", quotient, b);
        out.binary("sub", a, whole)
    }

    fn extremum(&mut self, op: Binary, scalar: Scalar, a: Value, b: Value) -> Value {
        let greatest = matches!(op, Binary::Maximum | Binary::FastMaximum);
        let on_x86 = scalar.is_float() && self.isa != Isa::Neon;
        if on_x86 && matches!(op, Binary::FastMaximum | Binary::FastMinimum) {
            return self.first_if_beyond(greatest, a, b);
        }
        if on_x86 && let Some(value) = self.exact_extremum_on_x86(greatest, scalar, a, b) {
            return value;
        }
        let name = match greatest {
            true => by_kind(scalar, "maximum", "smax", "umax"),
            false => by_kind(scalar, "minimum", "smin", "umin"),
        };
        self.out.intrinsic(name, &[a, b])
    }

    /// x86's own maximum and minimum, which give `b` if the two are equal or either is NaN.
    fn first_if_beyond(&mut self, greatest: bool, a: Value, b: Value) -> Value {
        let beyond = self.out.compare(if greatest { "fcmp ogt" } else { "fcmp olt" }, a, b);
        self.out.select(beyond, a, b)
    }

    /// Shorter forms than LLVM's, which takes six instructions.
    fn exact_extremum_on_x86(
        &mut self,
        greatest: bool,
        scalar: Scalar,
        a: Value,
        b: Value,
    ) -> Option<Value> {
        let sign = 1 << (scalar.bits() - 1);
        let (a, b) = if matches!(a.name, Name::Constant(_)) { (b, a) } else { (a, b) };
        if let Name::Constant(bits) = b.name
            && !scalar.float_from_bits(bits).is_nan()
        {
            let winning_zero = if greatest { 0 } else { sign };
            if bits != winning_zero {
                return Some(self.first_if_beyond(greatest, b, a));
            }
            let keep = self.out.compare(if greatest { "fcmp ugt" } else { "fcmp ult" }, a, b);
            return Some(self.out.select(keep, a, b));
        }
        if a.ty.lanes == 1 {
            // In a vector, the bits are combined without leaving its register.
            let [a, b] = [a, b].map(|value| self.out.splat(value, 128 / scalar.bits() as u16));
            let vector = self.exact_extremum_on_x86(greatest, scalar, a, b)?;
            let vector = self.out.intrinsic("arithmetic.fence", &[vector]);
            return Some(self.out.shuffle(vector, vector, &[0]));
        }
        // The two orders differ only for zeros and NaNs. A NaN survives an OR, as does a minus sign.
        let [one, other] = [(a, b), (b, a)].map(|(a, b)| {
            let picked = self.first_if_beyond(greatest, a, b);
            self.out.bitcast(picked, a.ty.as_bits())
        });
        let mut bits = self.out.binary("or", one, other);
        if greatest {
            let differing = self.out.binary("xor", one, other);
            let differing_sign = self.out.with_constant("and", differing, sign);
            bits = self.out.binary("xor", bits, differing_sign);
        }
        Some(self.out.bitcast(bits, a.ty))
    }

    pub(super) fn compare(&mut self, direction: Direction, a: Reg, b: Reg) -> Value {
        let (float, signed, unsigned) = match direction {
            Direction::Eq => ("fcmp oeq", "icmp eq", "icmp eq"),
            Direction::Ne => ("fcmp une", "icmp ne", "icmp ne"),
            Direction::Lt => ("fcmp olt", "icmp slt", "icmp ult"),
            Direction::Le => ("fcmp ole", "icmp sle", "icmp ule"),
            Direction::Gt => ("fcmp ogt", "icmp sgt", "icmp ugt"),
            Direction::Ge => ("fcmp oge", "icmp sge", "icmp uge"),
        };
        let test = by_kind(self.type_of(a).scalar, float, signed, unsigned);
        self.out.compare(test, self.get(a), self.get(b))
    }

    pub(super) fn convert(&mut self, operand: Reg, to: Type) -> Value {
        let (x, from, ty) = (self.get(operand), self.type_of(operand).scalar, Ty::from(to));
        let out = &mut *self.out;
        let widens = to.scalar.bits() > from.bits();
        match (from, to.scalar) {
            _ if from == to.scalar => x,
            (Scalar::F16, _) => {
                let half = out.bitcast(x, x.ty.of(Element::Half));
                out.cast("fpext", half, ty)
            }
            (_, Scalar::F16) => {
                let half = out.cast("fptrunc", x, ty.of(Element::Half));
                out.bitcast(half, ty)
            }
            (Scalar::Bf16, _) => {
                let wide = out.cast("zext", x, ty.as_bits());
                let bits = out.with_constant("shl", wide, 16);
                out.bitcast(bits, ty)
            }
            (_, Scalar::Bf16) => self.round_to_bf16(x),
            (_, to) if from.is_float() && to.is_float() => {
                out.cast(if widens { "fpext" } else { "fptrunc" }, x, ty)
            }
            (_, to) if from.is_float() => {
                // Out of range, LLVM's result would be poison, which is worse than any value.
                let integer = out.cast(if to.is_signed() { "fptosi" } else { "fptoui" }, x, ty);
                out.define(ty, format_args!("freeze {integer}"))
            }
            (_, to) if to.is_float() => {
                out.cast(if from.is_signed() { "sitofp" } else { "uitofp" }, x, ty)
            }
            _ if widens => out.cast(if from.is_signed() { "sext" } else { "zext" }, x, ty),
            _ => out.cast("trunc", x, ty),
        }
    }

    /// To nearest even, by adding to the bits. A NaN is made quiet instead, or it could overflow.
    fn round_to_bf16(&mut self, x: Value) -> Value {
        let out = &mut *self.out;
        let bits = out.bitcast(x, x.ty.as_bits());
        let high = out.with_constant("lshr", bits, 16);
        let odd = out.with_constant("and", high, 1);
        let half_way = out.with_constant("add", bits, 0x7fff);
        let rounded = out.binary("add", half_way, odd);
        let quiet = out.with_constant("or", bits, 0x40_0000);
        let is_nan = out.compare("fcmp uno", x, x);
        let chosen = out.select(is_nan, quiet, rounded);
        let high = out.with_constant("lshr", chosen, 16);
        out.cast("trunc", high, x.ty.of(Element::Int(16)))
    }
}
