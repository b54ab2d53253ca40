//! Removes dead code, and numbers registers in order of appearance so that equal kernels compare
//! equal.

use super::Builder;
use crate::{Block, Carried, Kernel, Reg, Statement, Type};

impl Builder {
    pub fn finish(mut self) -> Kernel {
        let mut body = self.close_block(Vec::new());
        let mut liveness = Liveness { live: vec![false; self.definitions.len()], changed: true };
        while std::mem::take(&mut liveness.changed) {
            liveness.mark_block(&body, []);
        }
        let mut sweep = Sweep {
            liveness,
            old_types: &self.kernel.types,
            names: vec![None; self.definitions.len()],
            types: Vec::new(),
        };
        sweep.block(&mut body, &[]);
        let types = sweep.types;
        Kernel { types, body, ..self.kernel }
    }
}

struct Liveness {
    live: Vec<bool>,
    /// Whether a loop must be looked at again, because more of what it carries is live.
    changed: bool,
}

impl Liveness {
    fn is_live(&self, reg: Reg) -> bool {
        self.live[reg.0 as usize]
    }

    fn is_carried(&self, carried: &Carried) -> bool {
        self.is_live(carried.current) || self.is_live(carried.result)
    }

    fn mark(&mut self, regs: impl IntoIterator<Item = Reg>) {
        for reg in regs {
            self.live[reg.0 as usize] = true;
        }
    }

    /// Returns whether the block has anything to do.
    fn mark_block(&mut self, block: &Block, wanted: impl IntoIterator<Item = bool>) -> bool {
        let mut needed = false;
        for (&value, _) in block.yields.iter().zip(wanted).filter(|(_, wanted)| *wanted) {
            self.mark([value]);
            needed = true;
        }
        for statement in block.statements.iter().rev() {
            needed |= self.mark_statement(statement);
        }
        needed
    }

    fn mark_statement(&mut self, statement: &Statement) -> bool {
        match statement {
            Statement::Let(reg, _) if !self.is_live(*reg) => return false,
            Statement::Let(_, inst) => self.mark(inst.operands()),
            Statement::Store(access, value) | Statement::Atomic(_, access, value) => {
                self.mark(access.operands().chain([*value]))
            }
            Statement::Prefetch(_, index) => self.mark([*index]),
            Statement::Tensor(op) => self.mark(op.operands()),
            Statement::Barrier => {}
            Statement::For { start, end, step, carried, body, .. } => {
                if !self.mark_loop(carried, None, body) {
                    return false;
                }
                self.mark([*start, *end, *step]);
            }
            Statement::While { carried, condition, body } => {
                return self.mark_loop(carried, Some(condition), body);
            }
            Statement::If { condition, then, otherwise, results } => {
                let wanted: Vec<bool> = results.iter().map(|&reg| self.is_live(reg)).collect();
                if !(self.mark_block(then, wanted.clone()) | self.mark_block(otherwise, wanted)) {
                    return false;
                }
                self.mark([*condition]);
            }
        }
        true
    }

    fn mark_loop(&mut self, carried: &[Carried], condition: Option<&Block>, body: &Block) -> bool {
        let wanted: Vec<bool> = carried.iter().map(|carried| self.is_carried(carried)).collect();
        let mut needed = self.mark_block(body, wanted.iter().copied());
        if let Some(condition) = condition {
            needed = needed || self.mark_block(condition, []);
            if needed {
                self.mark_block(condition, [true]);
            }
        }
        for (carried, wanted) in carried.iter().zip(wanted) {
            if self.is_carried(carried) {
                self.mark([carried.initial]);
                self.changed |= !wanted;
            }
        }
        needed
    }
}

struct Sweep<'a> {
    liveness: Liveness,
    old_types: &'a [Type],
    names: Vec<Option<Reg>>,
    types: Vec<Type>,
}

impl Sweep<'_> {
    fn rename<'a>(&mut self, regs: impl IntoIterator<Item = &'a mut Reg>) {
        for reg in regs {
            let old = reg.0 as usize;
            *reg = *self.names[old].get_or_insert_with(|| {
                self.types.push(self.old_types[old]);
                Reg(self.types.len() as u32 - 1)
            });
        }
    }

    fn block(&mut self, block: &mut Block, wanted: &[bool]) {
        block.statements.retain_mut(|statement| self.statement(statement));
        retain_wanted(&mut block.yields, wanted);
        self.rename(&mut block.yields);
    }

    /// Returns whether the statement stays.
    fn statement(&mut self, statement: &mut Statement) -> bool {
        if !self.is_needed(statement) {
            return false;
        }
        match statement {
            Statement::Let(reg, inst) => self.rename(inst.operands_mut().into_iter().chain([reg])),
            Statement::Store(access, value) | Statement::Atomic(_, access, value) => {
                self.rename(access.operands_mut().chain([value]))
            }
            Statement::Prefetch(_, index) => self.rename([index]),
            Statement::Tensor(op) => {
                self.rename(op.operands_mut());
                self.rename(op.result_mut());
            }
            Statement::Barrier => {}
            Statement::For { counter, start, end, step, carried, body } => {
                self.rename([start, end, step, counter]);
                let wanted = self.carried(carried);
                self.block(body, &wanted);
            }
            Statement::While { carried, condition, body } => {
                let wanted = self.carried(carried);
                self.block(condition, &[true]);
                self.block(body, &wanted);
            }
            Statement::If { condition, then, otherwise, results } => {
                let wanted: Vec<_> =
                    results.iter().map(|&reg| self.liveness.is_live(reg)).collect();
                retain_wanted(results, &wanted);
                self.rename(results.iter_mut().chain([condition]));
                self.block(then, &wanted);
                self.block(otherwise, &wanted);
            }
        }
        true
    }

    fn is_needed(&self, statement: &Statement) -> bool {
        let has_work = |block: &Block| block.statements.iter().any(|it| self.is_needed(it));
        let carries = |carried: &[Carried]| carried.iter().any(|it| self.liveness.is_carried(it));
        match statement {
            Statement::Let(reg, _) => self.liveness.is_live(*reg),
            Statement::For { carried, body, .. } => carries(carried) || has_work(body),
            Statement::While { carried, condition, body } => {
                carries(carried) || has_work(condition) || has_work(body)
            }
            Statement::If { then, otherwise, results, .. } => {
                results.iter().any(|&reg| self.liveness.is_live(reg))
                    || has_work(then)
                    || has_work(otherwise)
            }
            _ => true,
        }
    }

    fn carried(&mut self, carried: &mut Vec<Carried>) -> Vec<bool> {
        let wanted: Vec<bool> = carried.iter().map(|it| self.liveness.is_carried(it)).collect();
        retain_wanted(carried, &wanted);
        for Carried { initial, current, result } in carried {
            self.rename([initial, current, result]);
        }
        wanted
    }
}

fn retain_wanted<T>(items: &mut Vec<T>, wanted: &[bool]) {
    let mut wanted = wanted.iter();
    items.retain(|_| wanted.next() == Some(&true));
}
