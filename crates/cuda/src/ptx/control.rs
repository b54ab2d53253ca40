//! Statements: loops and branches become labels, and the values they carry become moves.

use std::fmt::Write;

use millstream_kernel::{Block, Carried, Reg, Statement};

use super::variables::{Class, Lanes, Var, suffix};
use super::{Emitter, define, emit};

impl Emitter<'_> {
    fn block(&mut self, block: &Block) {
        for statement in &block.statements {
            self.statement(statement);
        }
    }

    pub(super) fn statement(&mut self, statement: &Statement) {
        match statement {
            Statement::Let(reg, inst) => {
                let lanes = self.instruction(self.ty(*reg), inst);
                self.bind(*reg, lanes);
            }
            Statement::Store(access, value) => self.store(access, *value),
            Statement::For { counter, start, end, step, carried, body } => {
                self.counted_loop(*counter, [*start, *end, *step], carried, body);
            }
            Statement::While { carried, condition, body } => {
                self.conditional_loop(carried, condition, body);
            }
            Statement::If { condition, then, otherwise, results } => {
                self.branch(*condition, [then, otherwise], results);
            }
            Statement::Barrier => emit!(self, "bar.sync 0"),
            Statement::Atomic(op, access, value) => self.atomic(*op, access, *value),
            Statement::Prefetch(memory, index) => self.prefetch(*memory, *index),
            Statement::Tensor(op) => self.tensor(op),
        }
    }

    fn counted_loop(&mut self, counter: Reg, range: [Reg; 3], carried: &[Carried], body: &Block) {
        let [start, end, step] = range.map(|reg| self.lane(reg, 0));
        let suffix = suffix(self.ty(counter).scalar);
        let position = self.copy(start);
        self.bind(counter, [position].into_iter().collect());
        let state = self.enter(carried);
        let [again, done] = self.labels();
        let empty = define!(self, Class::Predicate, "setp.ge.{suffix}", "{position}, {end}");
        emit!(self, "@{empty} bra L{done}");
        self.place(again);
        // Schedules have unrolled all that they want unrolled.
        emit!(self, ".pragma \"nounroll\"");
        self.block(body);
        self.assign(&state, &body.yields);
        emit!(self, "add.{suffix} {position}, {position}, {step}");
        let more = define!(self, Class::Predicate, "setp.lt.{suffix}", "{position}, {end}");
        emit!(self, "@{more} bra L{again}");
        self.place(done);
    }

    fn conditional_loop(&mut self, carried: &[Carried], condition: &Block, body: &Block) {
        let state = self.enter(carried);
        let [again, done] = self.labels();
        self.place(again);
        self.block(condition);
        let holds = self.lane(condition.yields[0], 0);
        emit!(self, "@!{holds} bra L{done}");
        self.block(body);
        self.assign(&state, &body.yields);
        emit!(self, "bra L{again}");
        self.place(done);
    }

    fn branch(&mut self, condition: Reg, [then, otherwise]: [&Block; 2], results: &[Reg]) {
        let mut state = Vec::new();
        for &result in results {
            let ty = self.ty(result);
            let lanes = self.variables(Class::of(ty.scalar), ty.lanes.into());
            state.extend(&lanes);
            self.bind(result, lanes);
        }
        let [second, done] = self.labels();
        let holds = self.lane(condition, 0);
        emit!(self, "@!{holds} bra L{second}");
        self.block(then);
        self.assign(&state, &then.yields);
        emit!(self, "bra L{done}");
        self.place(second);
        self.block(otherwise);
        self.assign(&state, &otherwise.yields);
        self.place(done);
    }

    /// Gives a loop's values variables of their own, and returns all of these.
    fn enter(&mut self, carried: &[Carried]) -> Vec<Var> {
        let mut state = Vec::new();
        for value in carried {
            let lanes: Lanes = self.lanes(value.initial).iter().map(|&v| self.copy(v)).collect();
            state.extend(&lanes);
            self.bind(value.current, lanes.clone());
            self.bind(value.result, lanes);
        }
        state
    }

    /// Moves through temporaries, since one value may take the place of another.
    fn assign(&mut self, state: &[Var], yields: &[Reg]) {
        let sources: Vec<Var> = yields.iter().flat_map(|&reg| self.lanes(reg)).collect();
        let changed = state.iter().zip(sources).filter(|(to, from)| *to != from);
        let moves: Vec<_> = changed.map(|(to, from)| (to, self.copy(from))).collect();
        for (to, from) in moves {
            emit!(self, "mov.{} {to}, {from}", to.class);
        }
    }

    fn labels(&mut self) -> [u32; 2] {
        self.labels += 2;
        [self.labels - 2, self.labels - 1]
    }

    fn place(&mut self, label: u32) {
        writeln!(self.text, "L{label}:").expect("a string takes any text");
    }
}
