//! Arithmetic on two 16-bit floats at once.
//!
//! Widening, computing in f32 and rounding gives the same bits as the 16-bit instruction does, so
//! that takes their place. The assembler drops the f32 instructions that are then unused.

use millstream_kernel::{Binary, Scalar, Unary};

use super::variables::{Class, Var};
use super::{Architecture, Emitter, define};

/// How many exact ops are looked through, for an operand that fits in 16 bits.
const DEPTH: usize = 3;

/// How an f32 was computed.
#[derive(Clone, Copy)]
pub enum Derivation {
    Unary(Unary, Var),
    Binary(Binary, Var, Var),
}

impl Emitter<'_> {
    /// The word that holds both floats rounded to `to`, if 16-bit instructions can compute it.
    pub(super) fn rounded_pair(&mut self, to: Scalar, pair: [Var; 2]) -> Option<Var> {
        let oldest = if to == Scalar::F16 { Architecture::AMPERE } else { Architecture::HOPPER };
        (self.architecture >= oldest).then_some(())?;
        let (opcode, a, b) = match self.binary_pair(pair) {
            Some((Binary::Add, a, b)) => ("add", a, b),
            Some((Binary::Subtract, a, b)) => ("sub", a, b),
            Some((Binary::Multiply, a, b)) => ("mul", a, b),
            _ => return self.exact_pair(to, pair, DEPTH),
        };
        let (a, b) = (self.exact_pair(to, a, DEPTH)?, self.exact_pair(to, b, DEPTH)?);
        Some(define!(self, Class::Word, "{opcode}.rn.{to}x2", "{a}, {b}"))
    }

    /// Like [`Self::rounded_pair`], for floats that rounding would not change.
    fn exact_pair(&mut self, to: Scalar, pair: [Var; 2], depth: usize) -> Option<Var> {
        if let [Some(low), Some(high)] = pair.map(|lane| self.as_half(to, lane)) {
            return Some(self.join_halves(low, high));
        }
        let depth = depth.checked_sub(1)?;
        if let Some((op @ (Binary::Maximum | Binary::Minimum), a, b)) = self.binary_pair(pair) {
            let (a, b) = (self.exact_pair(to, a, depth)?, self.exact_pair(to, b, depth)?);
            let opcode = if op == Binary::Maximum { "max" } else { "min" };
            return Some(define!(self, Class::Word, "{opcode}.NaN.{to}x2", "{a}, {b}"));
        }
        match pair.map(|lane| self.derivations.get(&lane).copied()) {
            [
                Some(Derivation::Unary(Unary::Negate, a)),
                Some(Derivation::Unary(Unary::Negate, b)),
            ] => {
                let both = self.exact_pair(to, [a, b], depth)?;
                Some(define!(self, Class::Word, "xor.b32", "{both}, 0x80008000"))
            }
            _ => None,
        }
    }

    fn as_half(&mut self, to: Scalar, float: Var) -> Option<Var> {
        if let Some(&(from, half)) = self.widened.get(&float) {
            return (from == to).then_some(half);
        }
        let value = Scalar::F32.float_from_bits(*self.constants.get(&float)?);
        let bits = to.float_to_bits(value);
        (to.float_from_bits(bits) == value).then(|| self.constant(to, bits))
    }

    /// The op that computed both, and the pair of each operand.
    fn binary_pair(&self, pair: [Var; 2]) -> Option<(Binary, [Var; 2], [Var; 2])> {
        match pair.map(|lane| self.derivations.get(&lane).copied()) {
            [Some(Derivation::Binary(op, a, b)), Some(Derivation::Binary(other, c, d))] => {
                (op == other).then_some((op, [a, c], [b, d]))
            }
            _ => None,
        }
    }
}
