//! Loads and stores, in the widest pieces that an access allows.

use itertools::Itertools;
use millstream_kernel::{Access, Binary, Memory, Reg, Scalar, Type};

use super::variables::{Class, Lanes, Var, braced};
use super::{Emitter, define, emit};

/// Sums with constants up to this size are folded into addresses.
const MAX_DISPLACEMENT: i64 = 1 << 20;

/// Consecutive lanes that one instruction moves.
struct Piece {
    first: usize,
    ty: Type,
    address: String,
    mask: Option<Var>,
}

impl Piece {
    fn bytes(&self) -> usize {
        usize::from(self.ty.lanes) * self.ty.scalar.bytes()
    }

    fn guard(&self) -> String {
        self.mask.map(|mask| format!("@{mask} ")).unwrap_or_default()
    }

    /// The instruction's type, and its operand for these words.
    fn operand(&self, words: &[Var]) -> (String, String) {
        match words {
            [word] => (format!("u{}", 8 * self.bytes()), word.to_string()),
            _ => (format!("v{}.u32", words.len()), braced(words)),
        }
    }
}

fn space_of(memory: Memory) -> &'static str {
    if matches!(memory, Memory::Local(_)) { "shared" } else { "global" }
}

impl Emitter<'_> {
    pub(super) fn load(&mut self, ty: Type, access: &Access) -> Lanes {
        let space = match access.memory {
            Memory::Local(_) => "shared",
            Memory::Buffer(i) if self.kernel.buffers[i as usize].written => "global",
            Memory::Buffer(_) => "global.nc",
        };
        let mut lanes = Lanes::new();
        for piece in self.pieces(ty, access) {
            let words = self.variables(Class::Word, piece.bytes().div_ceil(4));
            if piece.mask.is_some() {
                words.iter().for_each(|word| emit!(self, "mov.b32 {word}, 0"));
            }
            let (suffix, operand) = piece.operand(&words);
            emit!(self, "{}ld.{space}.{suffix} {operand}, {}", piece.guard(), piece.address);
            lanes.extend(self.unpack(piece.ty, &words));
        }
        lanes
    }

    pub(super) fn store(&mut self, access: &Access, value: Reg) {
        let space = space_of(access.memory);
        let (ty, lanes) = (self.ty(value), self.lanes(value));
        for piece in self.pieces(ty, access) {
            let words = self.pack(ty.scalar, &lanes[piece.first..][..piece.ty.lanes.into()]);
            let (suffix, operand) = piece.operand(&words);
            emit!(self, "{}st.{space}.{suffix} {}, {operand}", piece.guard(), piece.address);
        }
    }

    pub(super) fn atomic(&mut self, op: Binary, access: &Access, value: Reg) {
        let (ty, value) = (self.ty(value), self.lane(value, 0));
        let space = space_of(access.memory);
        let sign = if ty.scalar.is_signed() { 's' } else { 'u' };
        let (name, kind) = match op {
            Binary::Add => ("add", 'u'),
            Binary::Maximum => ("max", sign),
            Binary::Minimum => ("min", sign),
            Binary::And => ("and", 'b'),
            Binary::Or => ("or", 'b'),
            Binary::Xor => ("xor", 'b'),
            other => unreachable!("there is no atomic {other}"),
        };
        for piece in self.pieces(ty, access) {
            let (guard, bits) = (piece.guard(), ty.scalar.bits());
            emit!(self, "{guard}red.{space}.{name}.{kind}{bits} {}, {value}", piece.address);
        }
    }

    pub(super) fn prefetch(&mut self, memory: Memory, index: Reg) {
        if let Memory::Buffer(_) = memory {
            let address = self.address(memory, self.lane(index, 0), 0);
            emit!(self, "prefetch.global.L2 {address}");
        }
    }

    fn pieces(&mut self, ty: Type, access: &Access) -> Vec<Piece> {
        let (count, size) = (usize::from(ty.lanes), ty.scalar.bytes());
        let consecutive = self.ty(access.index).lanes == 1;
        let one_mask = access.mask.is_none_or(|mask| self.lanes(mask).iter().all_equal());
        let together = match consecutive && one_mask {
            true => (1 << count.trailing_zeros()).min(16 / size),
            false => 1,
        };
        let pieces = (0..count).step_by(together).map(|first| {
            let further = if consecutive { first } else { 0 };
            Piece {
                first,
                ty: Type { lanes: together as u16, ..ty },
                address: self.address(access.memory, self.lane(access.index, first), further),
                mask: access.mask.map(|mask| self.lane(mask, first)),
            }
        });
        pieces.collect()
    }

    /// The operand for the element that is `further` past `index`.
    pub(super) fn address(&mut self, memory: Memory, index: Var, further: usize) -> String {
        let (base, displacement) = self.locate(memory, index);
        let displacement = displacement + (further * self.element_bytes(memory)) as i64;
        format!("[{base}+{displacement}]")
    }

    /// A variable and a constant whose sum is an element's address.
    pub(super) fn locate(&mut self, memory: Memory, index: Var) -> (Var, i64) {
        let size = self.element_bytes(memory);
        let (index, offset) = self.sums.get(&index).copied().unwrap_or((index, 0));
        let base = match memory {
            Memory::Buffer(i) => {
                let start = self.buffers[i as usize];
                let form = if index.class == Class::Long { "lo.s64" } else { "wide.s32" };
                define!(self, Class::Long, "mad.{form}", "{index}, {size}, {start}")
            }
            Memory::Local(i) => {
                let start = self.locals[i as usize];
                let held = if index.class == Class::Long { Scalar::I64 } else { Scalar::I32 };
                let index = self.convert_lane(held, Scalar::I32, index);
                define!(self, Class::Word, "mad.lo.s32", "{index}, {size}, {start}")
            }
        };
        (base, offset * size as i64)
    }

    fn element_bytes(&self, memory: Memory) -> usize {
        let scalar = match memory {
            Memory::Buffer(i) => self.kernel.buffers[i as usize].scalar,
            Memory::Local(i) => self.kernel.locals[i as usize].scalar,
        };
        scalar.bytes()
    }

    /// The assembler cannot move a constant out of a 32-bit index itself: the sum might wrap.
    pub(super) fn note_sum(&mut self, sum: Var, a: Var, b: Var) {
        for (variable, constant) in [(a, b), (b, a)] {
            let Some(&constant) = self.constants.get(&constant) else { continue };
            let (root, offset) = self.sums.get(&variable).copied().unwrap_or((variable, 0));
            let offset = offset.saturating_add(constant as i64);
            if (-MAX_DISPLACEMENT..=MAX_DISPLACEMENT).contains(&offset) {
                self.sums.insert(sum, (root, offset));
            }
        }
    }
}
