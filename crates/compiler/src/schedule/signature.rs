//! Ties a kernel's buffers and arguments to what its launch passes.

use std::cell::RefCell;

use millstream_kernel::{Builder, Memory, Reg, Scalar};

use super::Job;
use crate::nest::BufferId;

/// One for each kernel. It is shared by reference, so that the builder's closures can all use it.
pub struct Signature {
    /// The type of every index and loop counter: `I32` or `I64`.
    pub index: Scalar,
    generic: bool,
    buffers: RefCell<Vec<(BufferId, Scalar)>>,
    arguments: RefCell<Vec<i64>>,
}

impl Signature {
    pub fn new(index: Scalar, generic: bool) -> Self {
        Self { index, generic, buffers: RefCell::default(), arguments: RefCell::default() }
    }

    pub fn is_generic(&self) -> bool {
        self.generic
    }

    /// Declares a buffer on first use. `written` must be true then if the kernel ever writes it.
    pub fn memory(&self, b: &mut Builder, id: BufferId, scalar: Scalar, written: bool) -> Memory {
        let mut buffers = self.buffers.borrow_mut();
        match buffers.iter().position(|&known| known == (id, scalar)) {
            Some(position) => Memory::Buffer(position as u32),
            None => {
                buffers.push((id, scalar));
                b.buffer(scalar, written)
            }
        }
    }

    /// An integer that the launch passes.
    pub fn argument(&self, b: &mut Builder, value: i64) -> Reg {
        self.arguments.borrow_mut().push(value);
        b.argument(self.index)
    }

    /// A number that follows from the shapes: a constant, or in a generic kernel an argument.
    pub fn size(&self, b: &mut Builder, value: i64) -> Reg {
        if self.generic { self.argument(b, value) } else { b.int(self.index, value) }
    }

    pub fn finish(self, b: Builder, groups: u64) -> Job {
        let buffers = self.buffers.into_inner().into_iter().map(|(id, _)| id).collect();
        Job { kernel: b.finish(), buffers, arguments: self.arguments.into_inner(), groups }
    }
}
