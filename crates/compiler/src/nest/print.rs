//! A readable form of nests, for dumps.

use std::fmt;

use itertools::Itertools;
use millstream_kernel::index::Var;

use super::{BufferId, Combiner, Expr, ExprId, Nest};

impl fmt::Display for BufferId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b{}", self.0)
    }
}

impl fmt::Display for ExprId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

impl fmt::Display for Combiner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Combiner::Monoid(monoid) => write!(f, "{}", format!("{monoid:?}").to_lowercase()),
            Combiner::Products(_) => write!(f, "products"),
            Combiner::General(_) => write!(f, "custom"),
        }
    }
}

fn loops(vars: &[Var]) -> String {
    vars.iter().map(|var| format!("{var} < {}", var.extent)).join(", ")
}

impl Expr {
    /// The name of what it does.
    pub fn name(&self) -> &'static str {
        match self {
            Expr::Constant(..) => "constant",
            Expr::Index(..) => "index",
            Expr::Within(_) => "within",
            Expr::Load(_) => "load",
            Expr::Unary(op, _) => op.into(),
            Expr::Binary(op, ..) => op.into(),
            Expr::Fma(..) => "fma",
            Expr::Compare(comparison, ..) => comparison.direction.into(),
            Expr::Select(..) => "select",
            Expr::Convert(..) => "convert",
            Expr::Bitcast(..) => "bitcast",
            Expr::ReducePrecision { .. } => "reduce_precision",
            Expr::Packed(..) => "packed",
            Expr::Reduce(reduction) if reduction.running => "scan",
            Expr::Reduce(_) => "reduce",
            Expr::Reduced(..) => "result",
            Expr::Operand(..) => "operand",
        }
    }
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.name())?;
        match self {
            Expr::Constant(_, bits) => write!(f, "{bits:#x}"),
            Expr::Index(_, index) => write!(f, "{index}"),
            Expr::Within(bound) => write!(f, "{bound}"),
            Expr::Load(load) => {
                write!(f, "{}[{}]", load.buffer, load.index)?;
                load.guard.iter().try_for_each(|bound| write!(f, " if {bound}"))
            }
            Expr::Reduce(reduction) => {
                let operands = reduction.operands.iter().format(", ");
                write!(f, "{} of {operands} over {}", reduction.combiner, loops(&reduction.vars))
            }
            Expr::Reduced(reduce, position) => write!(f, "{position} of {reduce}"),
            Expr::Operand(_, position) => write!(f, "{position}"),
            _ => write!(f, "{}", self.children().iter().format(", ")),
        }
    }
}

impl fmt::Display for Nest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "for {}", loops(&self.outer))?;
        for (id, expr) in self.exprs.iter() {
            writeln!(f, "  {id}: {} = {expr}", self.exprs.dtype(id))?;
        }
        if let Some(scatter) = &self.scatter {
            let ordered = loops(&scatter.ordered);
            writeln!(f, "  scatter {} if {} over {ordered}", scatter.combiner, scatter.valid)?;
        }
        self.stores.iter().try_for_each(|store| {
            writeln!(f, "  {}[{}] = {}", store.buffer, store.index, store.value)
        })
    }
}
