//! Finds a loop's counters, and from them how many times it runs.

use millstream_graph::{BinaryOp, Direction, Graph, Node, NodeId, Op, UnaryOp, Value};

use crate::passes::patterns::Patterns;

/// How deep an expression is searched.
const MAX_DEPTH: usize = 8;

/// How many times a `While` node's body runs, if that is known and its condition has no effects.
pub fn trip_count(graph: &Graph, node: NodeId) -> Option<u64> {
    Loop::of(graph, graph.node(node))?.trips()
}

/// An integer that is `start + step * n` in the loop's trip number `n`, wrapping aside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progression {
    pub start: i128,
    pub step: i128,
}

impl Progression {
    pub fn at(self, trip: u64) -> i128 {
        self.start.saturating_add(self.step.saturating_mul(trip.into()))
    }
}

/// A `While` node, with the graph that its inputs are in.
#[derive(Clone, Copy)]
pub struct Loop<'a> {
    pub outer: &'a Graph,
    pub inputs: &'a [Value],
    pub condition: &'a Graph,
    pub body: &'a Graph,
}

impl<'a> Loop<'a> {
    pub fn of(outer: &'a Graph, node: &'a Node) -> Option<Self> {
        let Op::While { condition, body } = &node.op else { return None };
        Some(Self { outer, inputs: &node.inputs, condition, body })
    }

    pub fn carried(&self) -> usize {
        self.body.outputs.len()
    }

    /// The course of the input at `position`, if it is a constant or counts from one.
    pub fn counter(&self, position: usize) -> Option<Progression> {
        let parameter = self.body.parameters()[position];
        let ty = self.body.ty(parameter);
        let start = self.outer.as_integer(self.inputs[position])?;
        let step = match self.body.outputs.get(position) {
            Some(&next) if next != parameter => {
                let [previous, step] = self.body.as_binary(next, BinaryOp::Add)?;
                self.body.as_integer(step).filter(|_| previous == parameter)?
            }
            _ => 0,
        };
        (ty.rank() == 0 && ty.dtype.is_integer()).then_some(Progression { start, step })
    }

    pub fn trips(&self) -> Option<u64> {
        if self.condition.nodes().iter().any(|node| node.op.has_effects()) {
            return None;
        }
        self.first_failure(self.condition.outputs[0], MAX_DEPTH)
    }

    /// The first trip in which a value of the condition is false.
    fn first_failure(&self, test: Value, depth: usize) -> Option<u64> {
        let node = self.condition.producer(test);
        match &node.op {
            Op::Constant(_) => self.condition.is_all(test, 0.0).then_some(0),
            Op::Binary(BinaryOp::And) => {
                let [a, b] =
                    [0, 1].map(|at| self.first_failure(node.inputs[at], depth.checked_sub(1)?));
                Some(a?.min(b?))
            }
            Op::Compare(comparison) => {
                let side =
                    |at: usize, trips| self.course(self.condition, node.inputs[at], trips, depth);
                let (lhs, rhs) = (side(0, 0)?, side(1, 0)?);
                let (gap, closing) = (rhs.start - lhs.start, lhs.step - rhs.step);
                let (gap, closing) = match comparison.direction {
                    Direction::Lt => (gap, closing),
                    Direction::Le => (gap + 1, closing),
                    Direction::Gt => (-gap, -closing),
                    Direction::Ge => (1 - gap, -closing),
                    Direction::Ne if closing.abs() == 1 && gap * closing >= 0 => (gap.abs(), 1),
                    _ => return None,
                };
                let trips = match gap {
                    ..=0 => 0,
                    _ if closing > 0 => u64::try_from((gap + closing - 1) / closing).ok()?,
                    _ => return None,
                };
                side(0, trips).and(side(1, trips)).and(Some(trips))
            }
            _ => None,
        }
    }

    /// The course of a scalar in the body over the first `trips` trips.
    pub fn progression(&self, value: Value, trips: u64) -> Option<Progression> {
        self.course(self.body, value, trips.saturating_sub(1), MAX_DEPTH)
    }

    /// The course of a scalar in either region, if nothing wraps up to and including trip `last`.
    fn course(&self, region: &Graph, value: Value, last: u64, depth: usize) -> Option<Progression> {
        let node = region.producer(value);
        let input = |at: usize| self.course(region, node.inputs[at], last, depth.checked_sub(1)?);
        let (start, step) = match &node.op {
            Op::Parameter(position) => self.counter(*position).map(|it| (it.start, it.step))?,
            Op::Constant(_) => (region.as_integer(value)?, 0),
            Op::Convert(_) => input(0).map(|it| (it.start, it.step))?,
            Op::Unary(UnaryOp::Negate) => input(0).map(|it| (-it.start, -it.step))?,
            Op::Binary(op) => match (op, input(0)?, input(1)?) {
                (BinaryOp::Add, a, b) => (a.start + b.start, a.step + b.step),
                (BinaryOp::Subtract, a, b) => (a.start - b.start, a.step - b.step),
                (BinaryOp::Multiply, a, Progression { start: by, step: 0 }) => {
                    (a.start.checked_mul(by)?, a.step.checked_mul(by)?)
                }
                _ => return None,
            },
            // Indexing adds the size to a position that is negative.
            Op::Select => {
                let test = region.producer(node.inputs[0]);
                let is_less = matches!(test.op, Op::Compare(it) if it.direction == Direction::Lt);
                let bound = region.as_integer(*test.inputs.get(1).filter(|_| is_less)?)?;
                let tested = self.course(region, test.inputs[0], last, depth.checked_sub(1)?)?;
                let never = tested.start >= bound && tested.at(last) >= bound;
                input(2).filter(|_| never).map(|it| (it.start, it.step))?
            }
            _ => return None,
        };
        let (ty, course) = (region.ty(value), Progression { start, step });
        let (min, max) = ty.dtype.integer_range();
        let fits = (min..=max).contains(&start) && (min..=max).contains(&course.at(last));
        let moderate = step.unsigned_abs() <= u64::MAX.into();
        (ty.rank() == 0 && ty.dtype.is_integer() && fits && moderate).then_some(course)
    }
}
