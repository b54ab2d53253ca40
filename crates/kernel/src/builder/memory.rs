//! Declares memory, and reads and writes it.

use super::Builder;
use crate::{Access, Binary, Buffer, Inst, Local, Memory, Reg, Scalar, Statement};

impl Builder {
    /// Declares the next buffer that a launch passes.
    pub fn buffer(&mut self, scalar: Scalar, written: bool) -> Memory {
        self.kernel.buffers.push(Buffer { scalar, written });
        Memory::Buffer(self.kernel.buffers.len() as u32 - 1)
    }

    pub fn local(&mut self, scalar: Scalar, elements: usize) -> Memory {
        self.kernel.locals.push(Local { scalar, elements });
        Memory::Local(self.kernel.locals.len() as u32 - 1)
    }

    pub fn element_of(&self, memory: Memory) -> Scalar {
        match memory {
            Memory::Buffer(buffer) => self.kernel.buffers[buffer as usize].scalar,
            Memory::Local(local) => self.kernel.locals[local as usize].scalar,
        }
    }

    /// Loads consecutive elements from a scalar `index`, or one for each lane of a vector `index`.
    pub fn load(&mut self, memory: Memory, index: Reg, lanes: u16, mask: Option<Reg>) -> Reg {
        let ty = self.element_of(memory).lanes(lanes);
        let Some(access) = self.access(memory, index, lanes, mask) else { return self.zero(ty) };
        let has_lane_masks = access.mask.is_some_and(|mask| self.lanes_of(mask) > 1);
        if self.lanes_of(index) > 1 && !has_lane_masks && self.is_uniform(index) {
            let index = self.extract(index, 0);
            let element = self.load(memory, index, 1, access.mask);
            return self.splat(element, lanes);
        }
        self.emit(ty, Inst::Load(access))
    }

    /// Stores the lanes of `value`, which is splatted if `index` or `mask` has more.
    pub fn store(&mut self, memory: Memory, index: Reg, value: Reg, mask: Option<Reg>) {
        assert_eq!(self.scalar_of(value), self.element_of(memory), "a store to {memory:?}");
        let operands = [index, value].into_iter().chain(mask);
        let lanes = operands.map(|x| self.lanes_of(x)).max().unwrap_or(1);
        let value = self.splat(value, lanes);
        if let Some(access) = self.access(memory, index, lanes, mask) {
            self.push(Statement::Store(access, value));
        }
    }

    /// See `Statement::Atomic`.
    pub fn atomic(
        &mut self,
        op: Binary,
        memory: Memory,
        index: Reg,
        value: Reg,
        mask: Option<Reg>,
    ) {
        assert_eq!(
            self.type_of(value),
            self.element_of(memory).into(),
            "an atomic {op} on {memory:?}"
        );
        if let Some(access) = self.access(memory, index, 1, mask) {
            self.push(Statement::Atomic(op, access, value));
        }
    }

    pub fn prefetch(&mut self, memory: Memory, index: Reg) {
        self.push(Statement::Prefetch(memory, index));
    }

    pub fn barrier(&mut self) {
        self.push(Statement::Barrier);
    }

    /// The mask that is on where both are.
    pub fn and_masks(&mut self, x: Option<Reg>, y: Option<Reg>) -> Option<Reg> {
        let both = x.into_iter().chain(y).reduce(|x, y| self.and(x, y));
        both.filter(|&mask| self.constant_of(mask) != Some(1))
    }

    /// The access with its simplest mask, or `None` if no lane is on.
    fn access(
        &mut self,
        memory: Memory,
        index: Reg,
        lanes: u16,
        mask: Option<Reg>,
    ) -> Option<Access> {
        let mask = mask.map(|mask| self.uniform(mask).unwrap_or(mask));
        let access = Access { memory, index, mask };
        let fits = |x| self.lanes_of(x) == 1 || self.lanes_of(x) == lanes;
        assert!(access.operands().all(fits), "an access to {lanes} lanes of {memory:?}");
        match mask.and_then(|mask| self.constant_of(mask)) {
            Some(0) => None,
            Some(_) => Some(Access { mask: None, ..access }),
            None => Some(access),
        }
    }

    pub(super) fn is_read_only(&self, memory: Memory) -> bool {
        matches!(memory, Memory::Buffer(buffer) if !self.kernel.buffers[buffer as usize].written)
    }

    /// Whether `value` is a load that is already zero wherever `mask` is off.
    pub(super) fn is_loaded_under(&self, value: Reg, mask: Reg) -> bool {
        matches!(self.inst_of(value), Some(Inst::Load(access)) if access.mask == Some(mask))
    }
}
