//! Writes a finished kernel out again inside another.

use std::cell::RefCell;

use super::Builder;
use crate::tensor::TensorOp;
use crate::{Access, Block, Carried, Inst, Kernel, Memory, Reg, Scalar, Statement};

impl Kernel {
    pub fn has_barrier(&self) -> bool {
        holds(&self.body, &|statement| matches!(statement, Statement::Barrier))
    }

    /// Whether its groups wait for each other, and so must all run at once.
    pub fn is_cooperative(&self) -> bool {
        holds(&self.body, &|it| matches!(it, Statement::Tensor(TensorOp::Receive { .. })))
    }

    /// Whether a builder for so many threads can inline it.
    pub fn can_be_inlined(&self, threads: u32) -> bool {
        let is_special =
            |it: &Statement| matches!(it, Statement::Tensor(_) | Statement::Atomic(..));
        (self.threads == threads || self.threads < threads && !self.has_barrier())
            && !holds(&self.body, &is_special)
    }
}

fn holds(block: &Block, test: &dyn Fn(&Statement) -> bool) -> bool {
    block.statements.iter().any(|statement| match statement {
        Statement::For { body, .. } => holds(body, test),
        Statement::While { condition: first, body: second, .. }
        | Statement::If { then: first, otherwise: second, .. } => {
            holds(first, test) || holds(second, test)
        }
        other => test(other),
    })
}

impl Builder {
    /// Does what all the groups of a launch do, in turn, and waits for that. They count in `counter`.
    pub fn inline_launch(
        &mut self,
        kernel: &Kernel,
        (counter, groups): (Scalar, u64),
        buffers: &[Memory],
        locals: &[Memory],
        arguments: &[i64],
    ) {
        let thread = self.thread(counter);
        let takes_part = self.lt_int(thread, kernel.threads.into());
        self.repeat(counter, groups as i64, &[], |b, group, _| {
            b.if_then(takes_part, |b| b.inline(kernel, group, buffers, locals, arguments));
            // The next group uses the same locals.
            if groups > 1 && kernel.has_barrier() {
                b.barrier();
            }
            Vec::new()
        });
        self.barrier();
    }

    /// Does what the group numbered `group` of `kernel` does, on these memories and arguments.
    fn inline(
        &mut self,
        kernel: &Kernel,
        group: Reg,
        buffers: &[Memory],
        locals: &[Memory],
        arguments: &[i64],
    ) {
        let names = RefCell::new(vec![group; kernel.types.len()]);
        Inliner { kernel, group, buffers, locals, arguments, names }.block(self, &kernel.body);
    }
}

struct Inliner<'a> {
    kernel: &'a Kernel,
    group: Reg,
    buffers: &'a [Memory],
    locals: &'a [Memory],
    arguments: &'a [i64],
    /// What each of the kernel's registers has become, once it is defined.
    names: RefCell<Vec<Reg>>,
}

impl Inliner<'_> {
    fn get(&self, reg: Reg) -> Reg {
        self.names.borrow()[reg.0 as usize]
    }

    fn set(&self, regs: impl IntoIterator<Item = Reg>, values: &[Reg]) {
        for (reg, &value) in regs.into_iter().zip(values) {
            self.names.borrow_mut()[reg.0 as usize] = value;
        }
    }

    fn memory(&self, memory: Memory) -> Memory {
        match memory {
            Memory::Buffer(position) => self.buffers[position as usize],
            Memory::Local(position) => self.locals[position as usize],
        }
    }

    fn block(&self, b: &mut Builder, block: &Block) -> Vec<Reg> {
        block.statements.iter().for_each(|statement| self.statement(b, statement));
        block.yields.iter().map(|&reg| self.get(reg)).collect()
    }

    fn statement(&self, b: &mut Builder, statement: &Statement) {
        let initial = |carried: &[Carried]| -> Vec<Reg> {
            carried.iter().map(|it| self.get(it.initial)).collect()
        };
        let trip = |b: &mut Builder, carried: &[Carried], current: &[Reg], block: &Block| {
            self.set(carried.iter().map(|it| it.current), current);
            self.block(b, block)
        };
        match statement {
            Statement::Let(reg, inst) => self.set([*reg], &[self.instruction(b, *reg, inst)]),
            Statement::Store(Access { memory, index, mask }, value) => {
                b.store(
                    self.memory(*memory),
                    self.get(*index),
                    self.get(*value),
                    mask.map(|it| self.get(it)),
                );
            }
            Statement::For { counter, start, end, step, carried, body } => {
                let [start, end, step] = [start, end, step].map(|reg| self.get(*reg));
                let results =
                    b.for_loop(start, end, step, &initial(carried), |b, value, current| {
                        self.set([*counter], &[value]);
                        trip(b, carried, current, body)
                    });
                self.set(carried.iter().map(|it| it.result), &results);
            }
            Statement::While { carried, condition, body } => {
                let results = b.while_loop(
                    &initial(carried),
                    |b, current| trip(b, carried, current, condition)[0],
                    |b, current| trip(b, carried, current, body),
                );
                self.set(carried.iter().map(|it| it.result), &results);
            }
            Statement::If { condition, then, otherwise, results } => {
                let side =
                    |b: &mut Builder, holds| self.block(b, if holds { then } else { otherwise });
                self.set(results.iter().copied(), &b.branch(self.get(*condition), side));
            }
            Statement::Barrier => b.barrier(),
            Statement::Prefetch(memory, index) => {
                b.prefetch(self.memory(*memory), self.get(*index))
            }
            Statement::Tensor(_) | Statement::Atomic(..) => {
                panic!("{statement:?} cannot be inlined")
            }
        }
    }

    fn instruction(&self, b: &mut Builder, reg: Reg, inst: &Inst) -> Reg {
        let (ty, mut inst) = (self.kernel.types[reg.0 as usize], inst.clone());
        inst.operands_mut().into_iter().for_each(|operand| *operand = self.get(*operand));
        match inst {
            Inst::Group => b.convert(self.group, ty.scalar),
            Inst::Thread => b.thread(ty.scalar),
            Inst::Argument(position) => b.int(ty, self.arguments[position as usize]),
            Inst::Load(access) => {
                b.load(self.memory(access.memory), access.index, ty.lanes, access.mask)
            }
            other => b.emit(ty, other),
        }
    }
}
