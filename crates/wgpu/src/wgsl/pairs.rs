//! 64-bit integers as pairs of words, for the devices that lack them.

use millstream_kernel::{Binary, Direction, Scalar, Unary};

use super::arithmetic::wrap;
use super::{Printer, holder};

pub(super) const PAIR: &str = "vec2u";

impl Printer<'_> {
    pub(super) fn is_pair(&self, scalar: Scalar) -> bool {
        matches!(scalar, Scalar::I64 | Scalar::U64) && !self.dialect.int64
    }

    /// Calls a helper that has a form for each signedness.
    fn call_for(&mut self, scalar: Scalar, helper: &str, arguments: &[&str]) -> String {
        let suffix = if scalar.is_signed() { "_signed" } else { "" };
        self.call(&format!("{helper}{suffix}"), arguments)
    }

    pub(super) fn pair_unary(&mut self, op: Unary, a: &str) -> String {
        match op {
            Unary::Negate => self.call("pair_subtract", &["vec2u()", a]),
            Unary::Not => format!("~{a}"),
            Unary::PopCount => format!("vec2u(countOneBits({a}.x) + countOneBits({a}.y), 0u)"),
            Unary::LeadingZeros => format!("vec2u({}, 0u)", self.call("pair_leading_zeros", &[a])),
            other => unreachable!("{other} is for floats"),
        }
    }

    pub(super) fn pair_binary(&mut self, op: Binary, scalar: Scalar, a: &str, b: &str) -> String {
        use Binary::*;
        match op {
            Add | Subtract | Multiply | ShiftLeft => self.call(&format!("pair_{op}"), &[a, b]),
            Divide | ShiftRight => self.call_for(scalar, &format!("pair_{op}"), &[a, b]),
            Remainder => {
                let quotient = self.pair_binary(Divide, scalar, a, b);
                let whole = self.pair_binary(Multiply, scalar, &quotient, b);
                self.pair_binary(Subtract, scalar, a, &whole)
            }
            Maximum | FastMaximum => {
                format!("select({a}, {b}, {})", self.pair_compare(Direction::Lt, scalar, a, b))
            }
            Minimum | FastMinimum => {
                format!("select({b}, {a}, {})", self.pair_compare(Direction::Lt, scalar, a, b))
            }
            And => format!("{a} & {b}"),
            Or => format!("{a} | {b}"),
            Xor => format!("{a} ^ {b}"),
        }
    }

    pub(super) fn pair_compare(
        &mut self,
        direction: Direction,
        scalar: Scalar,
        a: &str,
        b: &str,
    ) -> String {
        match direction {
            Direction::Eq => format!("all({a} == {b})"),
            Direction::Ne => format!("any({a} != {b})"),
            Direction::Lt => self.call_for(scalar, "pair_below", &[a, b]),
            Direction::Gt => self.call_for(scalar, "pair_below", &[b, a]),
            Direction::Le => format!("!{}", self.call_for(scalar, "pair_below", &[b, a])),
            Direction::Ge => format!("!{}", self.call_for(scalar, "pair_below", &[a, b])),
        }
    }

    /// One of the types is a pair. A device without 64-bit integers has no f64 either.
    pub(super) fn pair_convert(&mut self, from: Scalar, to: Scalar, a: &str) -> String {
        match (from, to) {
            _ if from.bits() == to.bits() => a.to_owned(),
            (Scalar::F32, _) => self.call("pair_from_float", &[a]),
            (_, Scalar::F32) => self.call_for(from, "pair_to_float", &[a]),
            _ if from.bits() == 64 => wrap(to, &format!("{}({a}.x)", holder(to))),
            _ if from.is_signed() => format!("vec2u(u32({a}), u32({a} >> 31u))"),
            _ => format!("vec2u(u32({a}), 0u)"),
        }
    }
}
