//! The scalar expressions of a nest.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use millstream_graph::{BinaryOp, Comparison, DType, Monoid, Precision, UnaryOp};
use millstream_kernel::index::{Bound, Index, Var, Vars};
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::BufferId;

/// An expression's position in its `Exprs`. A `Data` in an index holds one as its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ExprId(pub u32);

impl ExprId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The ops mean what they do in a graph. Evaluating one is safe at every point of its variables.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    /// The bits as they are stored.
    Constant(DType, u64),
    /// An index as a value of an integer type that can hold it.
    Index(DType, Box<Index>),
    /// Whether a bound holds.
    Within(Box<Bound>),
    Load(Box<Load>),
    Unary(UnaryOp, ExprId),
    Binary(BinaryOp, ExprId, ExprId),
    Fma(ExprId, ExprId, ExprId),
    Compare(Comparison, ExprId, ExprId),
    Select(ExprId, ExprId, ExprId),
    Convert(DType, ExprId),
    Bitcast(DType, ExprId),
    ReducePrecision {
        exponent_bits: u32,
        mantissa_bits: u32,
        value: ExprId,
    },
    /// An `I32` whose bits are several integers of this type. Only the CPU's scheduler makes it, as
    /// both operands of `Combiner::Products`, which then multiplies them part by part.
    Packed(DType, ExprId),
    /// Has one value for each accumulator, which only `Reduced` reads.
    Reduce(Box<Reduction>),
    Reduced(ExprId, usize),
    /// An operand of the `Function` that holds this expression.
    Operand(DType, usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Load {
    pub buffer: BufferId,
    pub dtype: DType,
    pub index: Index,
    /// Unless all of these hold, the index may be out of range, and the value has all bits zero.
    pub guard: Vec<Bound>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    pub vars: Vec<Var>,
    pub operands: Vec<ExprId>,
    /// An identity for each accumulator, so any number of partial results may start from it.
    /// These do not depend on any variable.
    pub initial: Vec<ExprId>,
    pub combiner: Combiner,
    /// Makes it a scan: its value at a point of its one variable covers the points up to and
    /// including that one. A nest with a scan has no other reduction, and one stage.
    pub running: bool,
}

/// How accumulators take in operands.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Combiner {
    Monoid(Monoid),
    /// One accumulator sums the products of two operands, which may be of a narrower type.
    Products(Precision),
    /// Takes the accumulators, then the operands, and gives the new accumulators.
    General(Arc<Function>),
}

/// Scalar code with no variables, loads or reductions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    pub exprs: Exprs,
    pub results: Vec<ExprId>,
}

impl Expr {
    /// A load with no guard.
    pub fn load(buffer: BufferId, dtype: DType, index: Index) -> Self {
        Self::Load(Box::new(Load { buffer, dtype, index, guard: Vec::new() }))
    }

    /// The indices that it holds directly.
    pub fn indices(&self) -> impl Iterator<Item = &Index> {
        let (index, guard) = match self {
            Expr::Index(_, index) => (Some(&**index), &[][..]),
            Expr::Within(bound) => (Some(&bound.index), &[][..]),
            Expr::Load(load) => (Some(&load.index), &load.guard[..]),
            _ => (None, &[][..]),
        };
        index.into_iter().chain(guard.iter().map(|bound| &bound.index))
    }

    /// The expressions that it uses, those in its indices included.
    #[inline]
    pub fn children(&self) -> SmallVec<[ExprId; 4]> {
        match *self {
            Expr::Constant(..) | Expr::Operand(..) => SmallVec::new(),
            Expr::Unary(_, a)
            | Expr::Convert(_, a)
            | Expr::Bitcast(_, a)
            | Expr::Packed(_, a)
            | Expr::ReducePrecision { value: a, .. }
            | Expr::Reduced(a, _) => SmallVec::from_buf_and_len([a; 4], 1),
            Expr::Binary(_, a, b) | Expr::Compare(_, a, b) => {
                SmallVec::from_buf_and_len([a, b, b, b], 2)
            }
            Expr::Fma(a, b, c) | Expr::Select(a, b, c) => {
                SmallVec::from_buf_and_len([a, b, c, c], 3)
            }
            Expr::Reduce(ref reduction) => {
                reduction.operands.iter().chain(&reduction.initial).copied().collect()
            }
            _ => {
                let mut found = SmallVec::new();
                self.indices().for_each(|index| {
                    index.visit_data(&mut |data| found.push(ExprId(data.id)));
                });
                found
            }
        }
    }

    /// Roughly how many simple instructions it takes, not counting its children.
    pub fn cost(&self) -> i64 {
        match *self {
            Expr::Constant(..)
            | Expr::Operand(..)
            | Expr::Reduced(..)
            | Expr::Bitcast(..)
            | Expr::Packed(..) => 0,
            Expr::Unary(op, _) => unary_cost(op),
            Expr::Binary(op, ..) => binary_cost(op),
            _ => 1,
        }
    }
}

pub fn unary_cost(op: UnaryOp) -> i64 {
    use UnaryOp::*;
    match op {
        Sqrt | Rsqrt => 8,
        Exp | Exp2 | Expm1 | Log | Log2 => 18,
        Log1p | Logistic | Tanh | Sin | Cos | Erf => 26,
        Cbrt | Tan | Erfc => 40,
        _ => 1,
    }
}

pub fn binary_cost(op: BinaryOp) -> i64 {
    match op {
        BinaryOp::Divide => 8,
        BinaryOp::Power | BinaryOp::Atan2 | BinaryOp::Remainder => 60,
        _ => 1,
    }
}

/// The expressions that an index takes values from.
pub fn data_in(index: &Index) -> SmallVec<[ExprId; 4]> {
    let mut found = SmallVec::new();
    index.visit_data(&mut |data| found.push(ExprId(data.id)));
    found
}

/// Most nests have no more expressions than this.
const USUAL_COUNT: usize = 14;

#[derive(Clone, Debug)]
struct Entry {
    expr: Expr,
    dtype: DType,
    vars: Vars,
}

/// Expressions, each after those that it uses, with equal ones merged.
#[derive(Clone, Debug, Default)]
pub struct Exprs {
    entries: Vec<Entry>,
    by_hash: FxHashMap<u64, ExprId>,
}

impl Exprs {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (ExprId, &Expr)> {
        self.entries.iter().enumerate().map(|(id, entry)| (ExprId(id as u32), &entry.expr))
    }

    pub fn dtype(&self, id: ExprId) -> DType {
        self.entries[id.index()].dtype
    }

    /// The variables that its value depends on.
    pub fn vars(&self, id: ExprId) -> Vars {
        self.entries[id.index()].vars
    }

    pub fn reduction(&self, id: ExprId) -> &Reduction {
        match &self[id] {
            Expr::Reduce(reduction) => reduction,
            other => panic!("{other:?} is not a reduction"),
        }
    }

    /// The word that a `Packed` holds, or else the expression itself.
    pub fn unpacked(&self, id: ExprId) -> ExprId {
        if let Expr::Packed(_, word) = self[id] { word } else { id }
    }

    /// What evaluating `roots` needs, in order. It does not look inside those that `stop` accepts.
    pub fn needed(&self, roots: &[ExprId], stop: impl Fn(ExprId) -> bool) -> Vec<ExprId> {
        let mut wanted = vec![false; roots.iter().max().map_or(0, |last| last.index() + 1)];
        roots.iter().for_each(|root| wanted[root.index()] = true);
        let mut needed = Vec::new();
        for id in (0..wanted.len() as u32).rev().map(ExprId) {
            if wanted[id.index()] {
                needed.push(id);
                if !stop(id) {
                    self[id].children().iter().for_each(|child| wanted[child.index()] = true);
                }
            }
        }
        needed.reverse();
        needed
    }

    /// Adds an expression as it is.
    pub(super) fn intern(&mut self, expr: Expr) -> ExprId {
        if self.entries.is_empty() {
            self.entries.reserve(USUAL_COUNT);
            self.by_hash.reserve(USUAL_COUNT);
        }
        let hash = FxBuildHasher.hash_one(&expr);
        match self.by_hash.get(&hash) {
            Some(&id) if self[id] == expr => return id,
            _ => {}
        }
        let inherited = expr.children().into_iter().map(|child| self.vars(child));
        let vars =
            inherited.chain(expr.indices().map(Index::vars)).fold(Vars::default(), Vars::union);
        let vars = match &expr {
            Expr::Reduce(reduction) if reduction.running => vars.union(Vars::of(&reduction.vars)),
            Expr::Reduce(reduction) => vars.without(Vars::of(&reduction.vars)),
            _ => vars,
        };
        let id = ExprId(self.entries.len() as u32);
        self.entries.push(Entry { dtype: self.infer(&expr), expr, vars });
        self.by_hash.insert(hash, id);
        id
    }

    fn infer(&self, expr: &Expr) -> DType {
        match *expr {
            Expr::Constant(dtype, _)
            | Expr::Index(dtype, _)
            | Expr::Convert(dtype, _)
            | Expr::Bitcast(dtype, _)
            | Expr::Operand(dtype, _) => dtype,
            Expr::Load(ref load) => load.dtype,
            Expr::Within(_) | Expr::Compare(..) | Expr::Unary(UnaryOp::IsFinite, _) => DType::Bool,
            Expr::Unary(_, value)
            | Expr::Binary(_, value, _)
            | Expr::Fma(value, ..)
            | Expr::Select(_, value, _)
            | Expr::Packed(_, value)
            | Expr::ReducePrecision { value, .. } => self.dtype(value),
            Expr::Reduce(ref reduction) => self.dtype(reduction.initial[0]),
            Expr::Reduced(reduce, position) => self.dtype(self.reduction(reduce).initial[position]),
        }
    }
}

impl std::ops::Index<ExprId> for Exprs {
    type Output = Expr;

    fn index(&self, id: ExprId) -> &Expr {
        &self.entries[id.index()].expr
    }
}

impl PartialEq for Exprs {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for Exprs {}

impl Hash for Exprs {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.entries.iter().for_each(|entry| entry.expr.hash(state));
    }
}
