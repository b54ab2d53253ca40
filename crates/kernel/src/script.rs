//! Writes a kernel as ordinary imperative code: values with operators, variables, and loops.
//!
//! It is for kernels that are written by hand, where threading every changing value through
//! [`Builder`]'s closures would hide the algorithm.

use std::cell::RefCell;

pub use crate::scalar::value::{Operand, Value};
use crate::{Binary, Builder, Inst, Kernel, Memory, Reg, Scalar};

pub struct Script<'a> {
    builder: &'a RefCell<&'a mut Builder>,
    /// What each variable in scope holds now.
    variables: &'a RefCell<Vec<Reg>>,
}

/// A value that can be assigned to. It lasts until the end of the block that declared it.
#[derive(Clone, Copy)]
pub struct Variable<'a> {
    script: &'a Script<'a>,
    position: usize,
}

/// A buffer or a local, indexed by 32-bit integers.
#[derive(Clone, Copy)]
pub struct Array<'a> {
    script: &'a Script<'a>,
    memory: Memory,
}

/// The kernel that `body` writes, for groups of this many threads.
pub fn write(threads: u32, body: impl for<'a> FnOnce(&'a Script<'a>)) -> Kernel {
    let mut builder = Builder::new(threads);
    body(&Script { builder: &RefCell::new(&mut builder), variables: &RefCell::default() });
    builder.finish()
}

impl<'a> Script<'a> {
    fn value(&self, build: impl FnOnce(&mut Builder) -> Reg) -> Value<'a> {
        Value { builder: self.builder, reg: build(&mut self.builder.borrow_mut()) }
    }

    /// A `U32`.
    pub fn word(&self, value: i64) -> Value<'a> {
        self.value(|b| b.int(Scalar::U32, value))
    }

    pub fn bool(&self, value: bool) -> Value<'a> {
        self.value(|b| b.bool(value))
    }

    /// The launch's next argument, as a `U32`.
    pub fn argument(&self) -> Value<'a> {
        self.value(|b| b.argument(Scalar::U32))
    }

    pub fn group(&self) -> Value<'a> {
        self.value(|b| b.group(Scalar::U32, 1 << 31))
    }

    pub fn thread(&self) -> Value<'a> {
        self.value(|b| b.thread(Scalar::U32))
    }

    pub fn subgroup_read(&self, value: Value<'a>, lane: Value<'a>) -> Value<'a> {
        self.value(|b| b.subgroup_read(value.reg, lane.reg))
    }

    pub fn subgroup_ballot(&self, vote: Value<'a>) -> Value<'a> {
        self.value(|b| b.emit(Scalar::U32.into(), Inst::SubgroupBallot(vote.reg)))
    }

    pub fn barrier(&self) {
        self.builder.borrow_mut().barrier();
    }

    /// The launch's next buffer.
    pub fn buffer(&'a self, scalar: Scalar, written: bool) -> Array<'a> {
        Array { script: self, memory: self.builder.borrow_mut().buffer(scalar, written) }
    }

    pub fn local(&'a self, scalar: Scalar, elements: i64) -> Array<'a> {
        Array { script: self, memory: self.builder.borrow_mut().local(scalar, elements as usize) }
    }

    pub fn variable(&'a self, initial: Value<'a>) -> Variable<'a> {
        let mut variables = self.variables.borrow_mut();
        variables.push(initial.reg);
        Variable { script: self, position: variables.len() - 1 }
    }

    pub fn when(&self, condition: Value<'a>, then: impl FnOnce()) {
        self.either(condition, then, || {});
    }

    pub fn either(&self, condition: Value<'a>, then: impl FnOnce(), otherwise: impl FnOnce()) {
        self.statement(|b, before| {
            b.if_else(
                condition.reg,
                |b| self.block(b, before, then).1,
                |b| self.block(b, before, otherwise).1,
            )
        });
    }

    /// `condition` must assign to no variable.
    pub fn repeat_while(&self, condition: impl FnOnce() -> Value<'a>, body: impl FnOnce()) {
        self.statement(|b, before| {
            b.while_loop(
                before,
                |b, current| self.block(b, current, condition).0.reg,
                |b, current| self.block(b, current, body).1,
            )
        });
    }

    /// Runs `body` on `start`, `start + step` and so on, while that is below `end`.
    pub fn for_each(
        &self,
        start: Value<'a>,
        end: impl Operand<'a>,
        step: i64,
        body: impl FnOnce(Value<'a>),
    ) {
        let (end, step) = (end.like(start), start.number(step));
        self.statement(|b, before| {
            b.for_loop(start.reg, end.reg, step.reg, before, |b, reg, current| {
                self.block(b, current, || body(Value { reg, ..start })).1
            })
        });
    }

    /// Lends the builder to control flow, which carries every variable through its blocks.
    fn statement(&self, build: impl FnOnce(&mut Builder, &[Reg]) -> Vec<Reg>) {
        let mut builder = std::mem::take(*self.builder.borrow_mut());
        let after = build(&mut builder, &self.variables.take());
        self.variables.replace(after);
        **self.builder.borrow_mut() = builder;
    }

    /// Takes the builder back for one block. Also returns what the variables hold at its end.
    fn block<T>(
        &self,
        lent: &mut Builder,
        held: &[Reg],
        body: impl FnOnce() -> T,
    ) -> (T, Vec<Reg>) {
        std::mem::swap(lent, *self.builder.borrow_mut());
        self.variables.replace(held.to_vec());
        let result = body();
        std::mem::swap(lent, *self.builder.borrow_mut());
        (result, self.variables.take()[..held.len()].to_vec())
    }
}

impl<'a> Variable<'a> {
    pub fn get(self) -> Value<'a> {
        self.script.value(|_| self.script.variables.borrow()[self.position])
    }

    pub fn set(self, value: impl Operand<'a>) {
        let reg = value.like(self.get()).reg;
        self.script.variables.borrow_mut()[self.position] = reg;
    }

    pub fn add(self, amount: impl Operand<'a>) {
        self.set(self.get() + amount);
    }
}

impl<'a> Array<'a> {
    /// An element, widened to a `U32`.
    pub fn get(self, index: Value<'a>) -> Value<'a> {
        self.get_if(self.script.bool(true), index)
    }

    /// Zero unless `condition` holds.
    pub fn get_if(self, condition: Value<'a>, index: Value<'a>) -> Value<'a> {
        let index = index.convert(Scalar::I32).reg;
        let element = self.script.value(|b| b.load(self.memory, index, 1, Some(condition.reg)));
        element.convert(Scalar::U32)
    }

    /// The vector of this many elements from `index`, which is a multiple of their number.
    pub fn get_vector(self, index: Value<'a>, lanes: u16) -> Value<'a> {
        let index = index.convert(Scalar::I32).reg;
        self.script.value(|b| b.load(self.memory, index, lanes, None))
    }

    /// Combines the first `count` elements.
    pub fn reduce(self, op: Binary, count: u16) -> Value<'a> {
        let elements = self.get_vector(self.script.word(0), count).reg;
        self.script.value(|b| b.reduce_lanes(elements, |b, x, y| b.binary(op, x, y)))
    }

    pub fn set(self, index: Value<'a>, value: Value<'a>) {
        self.set_if(self.script.bool(true), index, value);
    }

    pub fn set_if(self, condition: Value<'a>, index: Value<'a>, value: Value<'a>) {
        let index = index.convert(Scalar::I32).reg;
        let b = &mut **self.script.builder.borrow_mut();
        let value = b.convert(value.reg, b.element_of(self.memory));
        b.store(self.memory, index, value, Some(condition.reg));
    }

    pub fn atomic_if(self, condition: Value<'a>, op: Binary, index: Value<'a>, value: Value<'a>) {
        let index = index.convert(Scalar::I32).reg;
        let b = &mut **self.script.builder.borrow_mut();
        b.atomic(op, self.memory, index, value.reg, Some(condition.reg));
    }

    pub fn prefetch(self, index: Value<'a>) {
        let index = index.convert(Scalar::I32).reg;
        self.script.builder.borrow_mut().prefetch(self.memory, index);
    }
}

/// What only integers can do.
impl<'a> Value<'a> {
    pub fn min(self, other: impl Operand<'a>) -> Self {
        self.binary(Binary::Minimum, other)
    }

    pub fn max(self, other: impl Operand<'a>) -> Self {
        self.binary(Binary::Maximum, other)
    }

    pub fn count_ones(self) -> Self {
        self.unary(crate::Unary::PopCount)
    }

    /// The lowest `count` bits. `count` is below the width.
    pub fn low_bits(self, count: impl Operand<'a>) -> Self {
        self & ((self.number(1) << count) - 1)
    }

    pub fn has(self, mask: impl Operand<'a>) -> Self {
        (self & mask).ne(0)
    }
}
