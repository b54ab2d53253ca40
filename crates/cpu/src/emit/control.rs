//! Loops and branches, as blocks and phis.

use itertools::izip;
use millstream_kernel::{Binary, Block, Carried, Reg, Statement};
use millstream_runtime::Result;

use super::Function;
use super::value::{Name, Ty, Value};
use super::writer::Label;

/// In a loop of up to this many statements, working out addresses is much of the work.
const SHORT_BODY: usize = 14;

/// The odds against a call, which keep the saving of registers for it out of the usual path.
const RARE: u32 = 1 << 12;

/// Registers go to the values that LLVM expects to be used most. Left alone it goes by depth, and
/// spills the sums of a long loop in favour of the constants of several short ones.
fn expected_trips(carried: &[Carried], body: &Block) -> u32 {
    match (holds_loop(body), carried.is_empty()) {
        (true, _) => 4,
        (false, true) => 32,
        (false, false) => 1024,
    }
}

pub(super) fn holds_loop(block: &Block) -> bool {
    block.statements.iter().any(|statement| match statement {
        Statement::For { .. } | Statement::While { .. } => true,
        Statement::If { then, otherwise, .. } => holds_loop(then) || holds_loop(otherwise),
        _ => false,
    })
}

impl<'a> Function<'a> {
    /// The test is at the bottom, with another before the loop unless it is known to run.
    pub(super) fn for_loop(
        &mut self,
        counter: Reg,
        bounds: [Reg; 3],
        carried: &[Carried],
        body: &'a Block,
    ) -> Result<()> {
        let [start, end, step] = bounds.map(|reg| self.get(reg));
        let scalar = self.type_of(counter).scalar;
        let (below, add) =
            if scalar.is_signed() { ("icmp slt", "add nsw") } else { ("icmp ult", "add nuw") };
        let always_runs = matches!((start.name, end.name), (Name::Constant(start), Name::Constant(end))
            if scalar.integer_from_bits(start) < scalar.integer_from_bits(end));

        let (before, top, after) = (self.out.block, self.out.label(), self.out.label());
        if always_runs {
            self.out.jump(top);
        } else {
            let runs = self.out.compare(below, start, end);
            self.out.branch(runs, top, after);
        }
        let phis = self.start_loop(top, carried);
        let count = self.reserve(counter);
        if holds_loop(body) || carried.is_empty() && body.statements.len() > SHORT_BODY {
            // Strength reduction only pays in innermost loops that sum or do little.
            self.hide(counter);
        }
        let next = self.block(body)?;
        let next_count = self.out.binary(add, count, step);
        let again = self.out.compare(below, next_count, end);
        self.out.weighted_branch(again, [(top, expected_trips(carried, body) - 1), (after, 1)]);
        let bottom = self.out.block;
        self.out.insert(phis, |out| out.phi(count, [(start, before), (next_count, bottom)]));
        self.close_loop(phis, carried, &next, before);

        self.out.start(after);
        for (carried, next) in izip!(carried, next) {
            if always_runs {
                self.set(carried.result, next);
            } else {
                let result = self.reserve(carried.result);
                self.out.phi(result, [(self.get(carried.initial), before), (next, bottom)]);
            }
        }
        Ok(())
    }

    pub(super) fn while_loop(
        &mut self,
        carried: &[Carried],
        condition: &'a Block,
        body: &'a Block,
    ) -> Result<()> {
        let before = self.out.block;
        let [top, inside, after] = [(); 3].map(|()| self.out.label());
        self.out.jump(top);
        let phis = self.start_loop(top, carried);
        let again = self.block(condition)?[0];
        self.out.branch(again, inside, after);
        self.out.start(inside);
        let next = self.block(body)?;
        self.out.jump(top);
        self.close_loop(phis, carried, &next, before);

        self.out.start(after);
        for carried in carried {
            self.set(carried.result, self.get(carried.current));
        }
        Ok(())
    }

    pub(super) fn if_else(
        &mut self,
        condition: Reg,
        arms: [&'a Block; 2],
        results: &[Reg],
    ) -> Result<()> {
        let [then, otherwise, after] = [(); 3].map(|()| self.out.label());
        let (call, condition) = (self.outline(arms), self.get(condition));
        match call {
            Some(_) => self.out.weighted_branch(condition, [(then, 1), (otherwise, RARE)]),
            None => self.out.branch(condition, then, otherwise),
        }
        let mut arm = |label, block, call: Option<_>| -> Result<_> {
            self.out.start(label);
            let yields = match call {
                Some(call) => self.call(&call),
                None => self.block(block)?,
            };
            self.out.jump(after);
            Ok((yields, self.out.block))
        };
        let ((a, end_of_a), (b, end_of_b)) =
            (arm(then, arms[0], call)?, arm(otherwise, arms[1], None)?);
        self.out.start(after);
        for (&result, a, b) in izip!(results, a, b) {
            let result = self.reserve(result);
            self.out.phi(result, [(a, end_of_a), (b, end_of_b)]);
        }
        Ok(())
    }

    /// Strength reduction would try every way to regroup the terms of an address. It is left those
    /// that are constant, which become displacements.
    pub(super) fn hide_sum(&mut self, sum: Reg, op: Binary, terms: [Reg; 2]) {
        let is_constant = |&term: &Reg| matches!(self.get(term).name, Name::Constant(_));
        let is_index = self.get(sum).ty == Ty::I64;
        if is_index
            && matches!(op, Binary::Add | Binary::Subtract)
            && !terms.iter().any(is_constant)
        {
            self.hide(sum);
        }
    }

    /// Keeps how a value was made from strength reduction, which is LLVM's slowest pass.
    fn hide(&mut self, reg: Reg) {
        let value = self.get(reg);
        let hidden = self.out.intrinsic("expect", &[value, value.ty.constant(0)]);
        self.set(reg, hidden);
    }

    /// Returns the position for the phis.
    fn start_loop(&mut self, top: Label, carried: &[Carried]) -> usize {
        self.out.start(top);
        for carried in carried {
            self.reserve(carried.current);
        }
        self.out.position()
    }

    fn close_loop(&mut self, phis: usize, carried: &[Carried], next: &[Value], before: Label) {
        let (values, bottom) = (&self.values, self.out.block);
        self.out.insert(phis, |out| {
            for (carried, &next) in izip!(carried, next) {
                let [current, initial] =
                    [carried.current, carried.initial].map(|r| values[r.0 as usize]);
                out.phi(current, [(initial, before), (next, bottom)]);
            }
        });
    }

    pub(super) fn reserve(&mut self, reg: Reg) -> Value {
        let value = self.out.reserve(self.type_of(reg).into());
        self.set(reg, value);
        value
    }
}
