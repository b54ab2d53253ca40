//! Loops and branches. Those that ranges decide are dissolved, so a closure may run never, or
//! with no block around it.

use itertools::{Itertools, izip};

use super::range::Range;
use super::{BlockKind, Builder};
use crate::{Block, Carried, Reg, Scalar, Statement};

impl Builder {
    /// Runs `body` on the counter and the carried values while `counter < end`, and returns what
    /// it last yielded. `step` is positive, and adding it must not overflow the counter.
    pub fn for_loop(
        &mut self,
        start: Reg,
        end: Reg,
        step: Reg,
        initial: &[Reg],
        body: impl FnOnce(&mut Self, Reg, &[Reg]) -> Vec<Reg>,
    ) -> Vec<Reg> {
        let ty = self.type_of(start);
        assert_eq!([self.type_of(end), self.type_of(step)], [ty, ty], "the bounds of a loop");
        let (first, limit, stride) = (self.range(start), self.range(end), self.range(step));
        let mut span = Range { low: limit.low - first.high, high: limit.high - first.low };
        if span.fits(ty.scalar) {
            // The difference may simplify, and then its range is narrower.
            let difference = self.sub(end, start);
            let simplified = self.range(difference);
            span =
                Range { low: span.low.max(simplified.low), high: span.high.min(simplified.high) };
        }
        if span.high <= stride.low.max(0) {
            let runs = match span {
                Range { low: 1.., .. } => self.bool(true),
                Range { high: ..=0, .. } => self.bool(false),
                _ => self.lt(start, end),
            };
            let once = |b: &mut Self| {
                let yields = body(b, start, initial);
                b.fit_yields(initial, yields)
            };
            return self.if_else(runs, once, |_| initial.to_vec());
        }
        let highest = match (first.single(), stride.single()) {
            (Some(first), Some(stride @ 1..)) => first + (limit.high - 1 - first) / stride * stride,
            _ => limit.high - 1,
        };
        self.open_block(if span.low > 0 { BlockKind::CertainLoop } else { BlockKind::Loop });
        let counter = self.define(ty, self.depth(), None, Range { low: first.low, high: highest });
        let current = self.define_like(initial);
        let yields = body(self, counter, &current);
        let (carried, body) = self.close_loop(initial, &current, yields);
        let results = carried.iter().map(|carried| carried.result).collect();
        self.push(Statement::For { counter, start, end, step, carried, body });
        results
    }

    /// A `for_loop` that carries nothing.
    pub fn for_each(&mut self, start: Reg, end: Reg, step: Reg, body: impl FnOnce(&mut Self, Reg)) {
        self.for_loop(start, end, step, &[], |b, counter, _| {
            body(b, counter);
            Vec::new()
        });
    }

    /// A `for_loop` over `0..count`, with a counter of type `scalar`.
    pub fn repeat(
        &mut self,
        scalar: Scalar,
        count: i64,
        initial: &[Reg],
        body: impl FnOnce(&mut Self, Reg, &[Reg]) -> Vec<Reg>,
    ) -> Vec<Reg> {
        let [start, end, step] = [0, count, 1].map(|value| self.int(scalar, value));
        self.for_loop(start, end, step, initial, body)
    }

    pub fn while_loop(
        &mut self,
        initial: &[Reg],
        condition: impl FnOnce(&mut Self, &[Reg]) -> Reg,
        body: impl FnOnce(&mut Self, &[Reg]) -> Vec<Reg>,
    ) -> Vec<Reg> {
        self.open_block(BlockKind::CertainLoop);
        let current = self.define_like(initial);
        let holds = condition(self, &current);
        assert_eq!(self.type_of(holds), Scalar::Bool.into(), "the condition of a loop");
        let condition = self.close_block(vec![holds]);
        self.open_block(BlockKind::Loop);
        for reg in &current {
            self.definitions[reg.0 as usize].block = self.open[self.depth()].id;
        }
        let yields = body(self, &current);
        let (carried, body) = self.close_loop(initial, &current, yields);
        let results = carried.iter().map(|carried| carried.result).collect();
        self.push(Statement::While { carried, condition, body });
        results
    }

    pub fn if_else(
        &mut self,
        condition: Reg,
        then: impl FnOnce(&mut Self) -> Vec<Reg>,
        otherwise: impl FnOnce(&mut Self) -> Vec<Reg>,
    ) -> Vec<Reg> {
        assert_eq!(self.type_of(condition), Scalar::Bool.into(), "the condition of a branch");
        match self.constant_of(condition) {
            Some(0) => return otherwise(self),
            Some(_) => return then(self),
            None => {}
        }
        self.open_block(BlockKind::Branch);
        let then_yields = then(self);
        let then_block = self.open.pop().expect("the branch is open");

        // Each side splats what the other yields as a vector.
        self.open_block(BlockKind::Branch);
        let yields = otherwise(self);
        let yields = self.widen_yields(&then_yields, yields);
        let otherwise = self.close_block(yields);
        self.open.push(then_block);
        let yields = self.widen_yields(&otherwise.yields, then_yields);
        let then = self.close_block(yields);

        let results = self.define_like(&then.yields);
        self.push(Statement::If { condition, then, otherwise, results: results.clone() });
        results
    }

    /// An `if_else` whose sides are one closure, so that both can borrow the same things. It is
    /// told whether the condition holds.
    pub fn branch(
        &mut self,
        condition: Reg,
        side: impl FnMut(&mut Self, bool) -> Vec<Reg>,
    ) -> Vec<Reg> {
        let side = std::cell::RefCell::new(side);
        self.if_else(condition, |b| side.borrow_mut()(b, true), |b| side.borrow_mut()(b, false))
    }

    pub fn if_then(&mut self, condition: Reg, then: impl FnOnce(&mut Self)) {
        let then = |b: &mut Self| {
            then(b);
            Vec::new()
        };
        self.if_else(condition, then, |_| Vec::new());
    }

    fn define_like(&mut self, values: &[Reg]) -> Vec<Reg> {
        values.iter().map(|&value| self.define_here(self.type_of(value))).collect()
    }

    fn close_loop(
        &mut self,
        initial: &[Reg],
        current: &[Reg],
        yields: Vec<Reg>,
    ) -> (Vec<Carried>, Block) {
        let yields = self.fit_yields(initial, yields);
        let body = self.close_block(yields);
        let carried = izip!(initial, current, self.define_like(initial))
            .map(|(&initial, &current, result)| Carried { initial, current, result });
        (carried.collect(), body)
    }

    /// Gives each yield the type of its counterpart in `like`.
    fn fit_yields(&mut self, like: &[Reg], yields: Vec<Reg>) -> Vec<Reg> {
        let yields = self.widen_yields(like, yields);
        for (&like, &value) in like.iter().zip(&yields) {
            assert_eq!(self.type_of(like), self.type_of(value), "what a loop carries");
        }
        yields
    }

    fn widen_yields(&mut self, like: &[Reg], yields: Vec<Reg>) -> Vec<Reg> {
        let widen = |(&like, value)| {
            assert!(self.is_visible(value), "{value:?} is yielded outside its block");
            assert_eq!(self.scalar_of(like), self.scalar_of(value), "what a block yields");
            self.splat(value, self.lanes_of(like).max(self.lanes_of(value)))
        };
        like.iter().zip_eq(yields).map(widen).collect()
    }
}
