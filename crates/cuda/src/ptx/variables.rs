//! PTX variables, and how lanes are packed into words and taken out again.

use std::fmt;

use itertools::Itertools;
use millstream_kernel::{Scalar, Type};
use smallvec::SmallVec;

use super::{Emitter, define, emit};

/// The type of a variable. Integers narrower than a word are held in one, extended by their sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum Class {
    #[strum(to_string = "pred")]
    Predicate,
    #[strum(to_string = "b16")]
    Half,
    #[strum(to_string = "b32")]
    Word,
    #[strum(to_string = "b64")]
    Long,
}

impl Class {
    pub const ALL: [Self; 4] = [Self::Predicate, Self::Half, Self::Word, Self::Long];

    pub fn of(scalar: Scalar) -> Self {
        match scalar {
            Scalar::Bool => Self::Predicate,
            Scalar::F16 | Scalar::Bf16 => Self::Half,
            Scalar::I64 | Scalar::U64 | Scalar::F64 => Self::Long,
            _ => Self::Word,
        }
    }

    pub fn prefix(self) -> char {
        ['p', 'h', 'r', 'd'][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Var {
    pub class: Class,
    number: u32,
}

impl fmt::Display for Var {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}{}", self.class.prefix(), self.number)
    }
}

pub type Lanes = SmallVec<[Var; 4]>;

/// A vector operand.
pub fn braced(variables: &[Var]) -> String {
    format!("{{{}}}", variables.iter().format(", "))
}

/// The suffix of instructions that compute on a scalar, in the variable that holds it.
pub fn suffix(scalar: Scalar) -> &'static str {
    match scalar {
        Scalar::Bool => "pred",
        Scalar::I8 | Scalar::I16 | Scalar::I32 => "s32",
        Scalar::U8 | Scalar::U16 | Scalar::U32 => "u32",
        Scalar::I64 => "s64",
        Scalar::U64 => "u64",
        Scalar::F16 | Scalar::Bf16 => "b16",
        Scalar::F32 => "f32",
        Scalar::F64 => "f64",
    }
}

impl Emitter<'_> {
    pub(super) fn variable(&mut self, class: Class) -> Var {
        self.counts[class as usize] += 1;
        Var { class, number: self.counts[class as usize] }
    }

    pub(super) fn variables(&mut self, class: Class, count: usize) -> Lanes {
        (0..count).map(|_| self.variable(class)).collect()
    }

    pub(super) fn copy(&mut self, from: Var) -> Var {
        let class = from.class;
        define!(self, class, "mov.{class}", "{from}")
    }

    pub(super) fn constant(&mut self, scalar: Scalar, bits: u64) -> Var {
        let class = Class::of(scalar);
        let unused = 64 - 8 * scalar.bytes();
        let value = match scalar {
            Scalar::Bool => u64::from(bits != 0),
            _ if scalar.is_signed() => ((bits << unused) as i64 >> unused) as u64,
            _ => bits << unused >> unused,
        };
        let held = if class == Class::Long { value } else { value & 0xffff_ffff };
        let result = define!(self, class, "mov.{class}", "{held:#x}");
        self.constants.insert(result, value);
        result
    }

    /// Brings an integer that is narrower than its word back into its range.
    pub(super) fn wrap(&mut self, scalar: Scalar, word: Var) -> Var {
        if Class::of(scalar) == Class::Word && scalar.bytes() < 4 {
            self.field(scalar, word, 0)
        } else {
            word
        }
    }

    fn field(&mut self, scalar: Scalar, word: Var, start: usize) -> Var {
        let (suffix, bits) = (suffix(scalar), 8 * scalar.bytes());
        define!(self, Class::Word, "bfe.{suffix}", "{word}, {start}, {bits}")
    }

    /// The bytes of some lanes, in words. What the lanes leave of the last word is undefined.
    pub(super) fn pack(&mut self, scalar: Scalar, lanes: &[Var]) -> Lanes {
        match Class::of(scalar) {
            Class::Long => lanes.iter().flat_map(|&long| self.split(long, Class::Word)).collect(),
            Class::Half => {
                let pairs = lanes.chunks(2);
                pairs.map(|pair| self.join_halves(pair[0], pair[pair.len() - 1])).collect()
            }
            _ => {
                let groups = lanes.chunks(4 / scalar.bytes());
                groups.map(|fields| self.join_fields(fields, 8 * scalar.bytes())).collect()
            }
        }
    }

    pub(super) fn unpack(&mut self, ty: Type, words: &[Var]) -> Lanes {
        let (count, size) = (usize::from(ty.lanes), ty.scalar.bytes());
        match Class::of(ty.scalar) {
            Class::Long => {
                let pairs = words.chunks(2).map(braced);
                pairs.map(|pair| define!(self, Class::Long, "mov.b64", "{pair}")).collect()
            }
            Class::Half => {
                words.iter().flat_map(|&word| self.split_halves(word)).take(count).collect()
            }
            _ if size == 4 => words.into(),
            _ => (0..count)
                .map(|lane| self.field(ty.scalar, words[lane * size / 4], lane * size % 4 * 8))
                .collect(),
        }
    }

    fn split(&mut self, whole: Var, class: Class) -> Lanes {
        let parts = self.variables(class, 2);
        emit!(self, "mov.{} {}, {whole}", whole.class, braced(&parts));
        parts
    }

    pub(super) fn split_halves(&mut self, word: Var) -> Lanes {
        let halves = self.split(word, Class::Half);
        self.halves.extend([(halves[0], (word, 0)), (halves[1], (word, 1))]);
        halves
    }

    pub(super) fn join_halves(&mut self, low: Var, high: Var) -> Var {
        match (self.halves.get(&low), self.halves.get(&high)) {
            (Some(&(word, 0)), Some(&other)) if other == (word, 1) => word,
            _ => define!(self, Class::Word, "mov.b32", "{{{low}, {high}}}"),
        }
    }

    fn join_fields(&mut self, fields: &[Var], bits: usize) -> Var {
        fields.iter().enumerate().skip(1).fold(fields[0], |word, (position, field)| {
            let start = position * bits;
            define!(self, Class::Word, "bfi.b32", "{field}, {word}, {start}, {bits}")
        })
    }
}
