//! Finds the masks that are straight lines through the scores, as causal and sliding ones are.
//!
//! A tile that lies wholly on the open side needs no test. One wholly on the other side is left out,
//! if it can be shown to add nothing: what is known only at run time is then checked at run time.

use itertools::Itertools;
use millstream_graph::{BinaryOp, Direction, Monoid, UnaryOp};
use millstream_kernel::index::{Atom, Index, Var, Vars};
use millstream_kernel::{Builder, Reg};

use crate::nest::{Combiner, Expr, ExprId, Exprs, Nest, Pass};
use crate::schedule::gpu::tile::{Axis, divide};

/// Keeps sums of positions well inside 32 bits.
const LARGEST: i64 = 1 << 29;

/// A condition that holds where `sign * (row - streamed) + offset >= 0`.
#[derive(Clone, Copy, Debug)]
pub struct Edge {
    pub condition: ExprId,
    pub row: Var,
    pub streamed: Var,
    sign: i64,
    offset: i64,
}

/// The edges that run between one row variable and one streamed variable.
pub fn edges(nest: &Nest, rows: &[Var], streamed: &[Var]) -> Vec<Edge> {
    let all =
        nest.exprs.iter().filter_map(|(id, _)| edge(&nest.exprs, id, rows, streamed)).collect_vec();
    all.iter()
        .copied()
        .filter(|it| (it.row, it.streamed) == (all[0].row, all[0].streamed))
        .collect()
}

fn edge(exprs: &Exprs, condition: ExprId, rows: &[Var], streamed: &[Var]) -> Option<Edge> {
    let Expr::Compare(comparison, a, b) = exprs[condition] else { return None };
    let (a, b) = (linear(exprs, a)?, linear(exprs, b)?);
    let margin = match comparison.direction {
        Direction::Ge => a - &b,
        Direction::Gt => a - &b + -1,
        Direction::Le => b - &a,
        Direction::Lt => b - &a + -1,
        _ => return None,
    };
    let term = |vars: &[Var]| {
        margin.terms().iter().find_map(|(atom, scale)| match atom {
            Atom::Var(var) if vars.contains(var) => Some((*var, *scale)),
            _ => None,
        })
    };
    let ((row, sign), (streamed, opposite)) = (term(rows)?, term(streamed)?);
    let is_diagonal = margin.terms().len() == 2 && sign.abs() == 1 && opposite == -sign;
    is_diagonal.then_some(Edge { condition, row, streamed, sign, offset: margin.offset() })
}

fn linear(exprs: &Exprs, id: ExprId) -> Option<Index> {
    let index = exprs.as_index(id)?;
    let (low, high) = index.range();
    (-LARGEST < low && high < LARGEST).then_some(index)
}

/// Some consecutive positions on an axis, as the first and the last value of its slowest variable.
pub fn span(b: &mut Builder, axis: &Axis, first: Reg, count: usize) -> [Reg; 2] {
    let last = b.add_int(first, count as i64 - 1);
    [first, last].map(|position| divide(b, position, axis.period()).0)
}

impl Edge {
    /// Whether later rows see more.
    pub fn widens(&self) -> bool {
        self.sign > 0
    }

    /// Whether it holds all over these spans.
    pub fn is_open(&self, b: &mut Builder, rows: [Reg; 2], streamed: [Reg; 2]) -> Reg {
        let (least, most) =
            if self.sign > 0 { (rows[0], streamed[1]) } else { (streamed[0], rows[1]) };
        let margin = b.sub(least, most);
        b.ge_int(margin, -self.offset)
    }

    /// Narrows a range of the streamed variable to where it holds for any of these rows.
    pub fn narrow(&self, b: &mut Builder, rows: [Reg; 2], [start, end]: [Reg; 2]) -> [Reg; 2] {
        if self.sign > 0 {
            let limit = b.add_int(rows[1], self.offset + 1);
            [start, b.min(end, limit)]
        } else {
            let limit = b.sub_int(rows[0], self.offset);
            [b.max(start, limit), end]
        }
    }
}

/// What it takes for a pass to leave out the tiles beyond some edges.
#[derive(Clone, Debug, Default)]
pub struct Omission {
    pub edges: Vec<Edge>,
    /// Values of a row alone, or of a streamed position alone, that must be zero where the edge's
    /// condition does not hold. Each comes with whether it is of a streamed position.
    pub witnesses: Vec<(Edge, ExprId, bool)>,
    /// Maxima and minima, each with the constant that those tiles would give it.
    pub constants: Vec<(ExprId, ExprId)>,
}

impl Omission {
    /// `sides` are the variables of the rows and the streamed ones.
    pub fn of(nest: &Nest, pass: &Pass, edges: &[Edge], sides: [Vars; 2]) -> Self {
        let parts = edges.iter().filter_map(|&edge| Closed::new(nest, edge, sides).omission(pass));
        // With two edges, nothing says which of their constants a tile would have given.
        parts.fold(Self::default(), |mut all, part| {
            if all.edges.is_empty() || all.constants == part.constants {
                all.edges.extend(part.edges);
                all.witnesses.extend(part.witnesses);
                all.constants = part.constants;
            }
            all
        })
    }
}

/// A nest where an edge's condition does not hold.
struct Closed<'a> {
    exprs: &'a Exprs,
    edge: Edge,
    sides: [Vars; 2],
    /// For each expression, the one whose value it then has, and the variables that this depends on.
    folded: Vec<(ExprId, Vars)>,
}

impl<'a> Closed<'a> {
    fn new(nest: &'a Nest, edge: Edge, sides: [Vars; 2]) -> Self {
        let (exprs, mut folded) = (&nest.exprs, Vec::<(ExprId, Vars)>::new());
        for (id, expr) in exprs.iter() {
            let is_false = |id: ExprId| folded[id.index()].0 == edge.condition;
            folded.push(match *expr {
                _ if id == edge.condition => (id, Vars::default()),
                Expr::Select(condition, _, other) if is_false(condition) => folded[other.index()],
                Expr::Binary(BinaryOp::And, a, b) if is_false(a) || is_false(b) => {
                    folded[edge.condition.index()]
                }
                Expr::Unary(..) | Expr::Binary(..) | Expr::Fma(..) | Expr::Convert(..) => {
                    let parts = expr.children().into_iter().map(|child| folded[child.index()].1);
                    (id, parts.fold(Vars::default(), Vars::union))
                }
                _ => (id, exprs.vars(id)),
            });
        }
        Self { exprs, edge, sides, folded }
    }

    fn omission(&self, pass: &Pass) -> Option<Omission> {
        let mut omission = Omission { edges: vec![self.edge], ..Omission::default() };
        let mut terms = pass.weighted.iter().map(|sum| sum.near).collect_vec();
        for &total in &pass.totals {
            let reduction = self.exprs.reduction(total);
            let (operand, _) = self.folded[reduction.operands[0].index()];
            match (&reduction.combiner, &self.exprs[operand]) {
                (Combiner::Monoid(Monoid::Add), _) => terms.push(operand),
                (Combiner::Monoid(Monoid::Max | Monoid::Min), Expr::Constant(..)) => {
                    omission.constants.push((total, operand));
                }
                _ => return None,
            }
        }
        let witnesses =
            terms.into_iter().map(|term| self.witness(term)).collect::<Option<Vec<_>>>()?;
        let describe = |id: ExprId| (self.edge, id, self.folded[id.index()].1.meets(self.sides[1]));
        omission.witnesses.extend(witnesses.into_iter().flatten().unique().map(describe));
        Some(omission)
    }

    /// Shows a term to be zero: always, or wherever the value that is returned is.
    fn witness(&self, term: ExprId) -> Option<Option<ExprId>> {
        let mut known: Vec<Option<Option<ExprId>>> = Vec::new();
        for (id, expr) in self.exprs.iter().take(term.index() + 1) {
            let (folded, vars) = &self.folded[id.index()];
            let of = |id: ExprId| known[id.index()];
            known.push(match *expr {
                _ if *folded != id => of(*folded),
                Expr::Constant(_, 0) => Some(None),
                Expr::Unary(UnaryOp::Exp | UnaryOp::Exp2, _) => {
                    self.sides.iter().any(|&side| !vars.meets(side)).then_some(Some(id))
                }
                Expr::Convert(_, a) | Expr::Unary(UnaryOp::Negate, a) => of(a),
                Expr::Binary(BinaryOp::Multiply, a, b) => of(a).into_iter().chain(of(b)).min(),
                Expr::Select(_, a, b) => match (of(a), of(b)) {
                    (Some(None), other) | (other, Some(None)) => other,
                    _ => None,
                },
                _ => None,
            });
        }
        known[term.index()]
    }
}
