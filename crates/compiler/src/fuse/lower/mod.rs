//! Writes what a node computes as expressions over indices. With `millstream_kernel::scalar`, this
//! is the one lowering of each op, for every back end.

mod indexing;
mod reductions;
mod views;

use millstream_graph::{DType, Error, Graph, NodeId, Op, Result, Value};
use millstream_kernel::index::{Bound, Index, Var, Vars};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::placement::{Kind, Placement};
use crate::nest::{BufferId, Expr, ExprId, Exprs, Load, Nest, Store};

/// The values that have buffers, each with whether its users load it.
pub type InMemory = FxHashMap<Value, (BufferId, bool)>;

/// One expression for each result of a node.
type Results = SmallVec<[ExprId; 2]>;

/// Builds one nest.
pub struct Lowerer<'a> {
    graph: &'a Graph,
    /// Empty inside a combiner, where every node is inline.
    placements: &'a [Placement],
    memory: &'a InMemory,
    exprs: Exprs,
    ids: Vars,
    positions: FxHashMap<Vec<Index>, usize>,
    computed: FxHashMap<(NodeId, usize), Results>,
}

impl<'a> Lowerer<'a> {
    fn new(graph: &'a Graph, placements: &'a [Placement], memory: &'a InMemory) -> Self {
        let (exprs, ids, positions, computed) = Default::default();
        Self { graph, placements, memory, exprs, ids, positions, computed }
    }

    /// The nests that write a stored node's results.
    pub fn nests(
        graph: &'a Graph,
        placements: &'a [Placement],
        memory: &'a InMemory,
        id: NodeId,
        results: &[BufferId],
    ) -> Result<Vec<Nest>> {
        let (node, start) = (graph.node(id), || Self::new(graph, placements, memory));
        let has_loops = placements[id.index()].kind == Kind::Loops;
        let mut nests = match &node.op {
            Op::Concatenate { axis } if has_loops => {
                let (mut nests, mut corner) =
                    (Vec::new(), vec![Index::from(0); node.types[0].rank()]);
                for &piece in &node.inputs {
                    nests.extend(start().paste(piece, &corner, id, results[0])?);
                    corner[*axis] = corner[*axis].clone() + graph.ty(piece).shape[*axis] as i64;
                }
                nests
            }
            Op::DynamicUpdateSlice if has_loops => {
                let mut lowerer = start();
                let corner = lowerer.corner(node.inputs[0], node.inputs[1], &node.inputs[2..])?;
                lowerer.paste(node.inputs[1], &corner, id, results[0])?.into_iter().collect()
            }
            Op::Scatter { .. } => start().scatter(id, results)?.into_iter().collect(),
            Op::Scan { .. } => vec![start().scan(id, results)?],
            _ => {
                let mut lowerer = start();
                let (outer, at) = lowerer.loops(&node.types[0].shape)?;
                let values = lowerer.compute(id, &at)?;
                let index = Index::flatten(&at, &node.types[0].shape);
                vec![lowerer.finish(outer, results, &index, &values)]
            }
        };
        for nest in &mut nests {
            nest.refine();
            nest.normalize();
        }
        Ok(nests)
    }

    /// Writes `piece` into a node's result, with its first element at `corner`.
    fn paste(
        mut self,
        piece: Value,
        corner: &[Index],
        into: NodeId,
        buffer: BufferId,
    ) -> Result<Option<Nest>> {
        if self.graph.ty(piece).elements() == 0 {
            return Ok(None);
        }
        let (outer, at) = self.loops(self.graph.shape(piece))?;
        let value = self.value(piece, &at)?;
        let target: Vec<Index> = at.into_iter().zip(corner).map(|(at, start)| at + start).collect();
        let index = Index::flatten(&target, self.graph.shape(into.result(0)));
        Ok(Some(self.finish(outer, &[buffer], &index, &[value])))
    }

    fn finish(
        self,
        outer: Vec<Var>,
        buffers: &[BufferId],
        index: &Index,
        values: &[ExprId],
    ) -> Nest {
        let store = |(&buffer, &value)| Store { buffer, index: index.clone(), value };
        let stores = buffers.iter().zip(values).map(store).collect();
        Nest { exprs: self.exprs, outer, stores, scatter: None }
    }

    /// New variables that run over a shape, and the index along each of its axes.
    fn loops(&mut self, shape: &[usize]) -> Result<(Vec<Var>, Vec<Index>)> {
        let mut vars = Vec::new();
        let axes = shape.iter().map(|&size| {
            if size == 1 {
                return Ok(0.into());
            }
            let var = self.ids.fresh(size as i64).ok_or_else(|| {
                Error::Unsupported(format!("an op with more than {} loops", Var::LIMIT))
            })?;
            vars.push(var);
            Ok(var.into())
        });
        let axes = axes.collect::<Result<_>>()?;
        Ok((vars, axes))
    }

    /// The element of a value at a position. Out of range it is unspecified, but safe to evaluate.
    fn value(&mut self, value: Value, at: &[Index]) -> Result<ExprId> {
        let ty = self.graph.ty(value);
        if ty.elements() == 0 {
            return Ok(self.zero(ty.dtype));
        }
        let Some(&(buffer, true)) = self.memory.get(&value) else {
            let position = match self.positions.get(at) {
                Some(&position) => position,
                None => {
                    self.positions.insert(at.to_vec(), self.positions.len());
                    self.positions.len() - 1
                }
            };
            if !self.computed.contains_key(&(value.node, position)) {
                let results = self.compute(value.node, at)?;
                self.computed.insert((value.node, position), results);
            }
            return Ok(self.computed[&(value.node, position)][value.result as usize]);
        };
        let (index, guard) = (Index::flatten(at, &ty.shape), inside(at, &ty.shape));
        if let (Op::Constant(literal), Some(position), true) =
            (&self.graph.node(value.node).op, index.as_constant(), guard.is_empty())
        {
            return Ok(self.add(Expr::Constant(ty.dtype, literal.bits(position as usize) as u64)));
        }
        Ok(self.add(Expr::Load(Load { buffer, dtype: ty.dtype, index, guard }.into())))
    }

    fn values(&mut self, values: &[Value], at: &[Index]) -> Result<Vec<ExprId>> {
        values.iter().map(|&value| self.value(value, at)).collect()
    }

    fn compute(&mut self, id: NodeId, at: &[Index]) -> Result<Results> {
        let node = self.graph.node(id);
        if let Some(ty) = node.types.iter().find(|ty| ty.dtype.is_complex()) {
            return Err(Error::Unsupported(format!("{} of {ty} in a kernel", node.op.name())));
        }
        if node.op.is_elementwise() {
            let x = self.values(&node.inputs, at)?;
            return Ok(smallvec![self.add(match node.op {
                Op::Unary(op) => Expr::Unary(op, x[0]),
                Op::Binary(op) => Expr::Binary(op, x[0], x[1]),
                Op::Compare(comparison) => Expr::Compare(comparison, x[0], x[1]),
                Op::Convert(dtype) => Expr::Convert(dtype, x[0]),
                Op::ReducePrecision { exponent_bits, mantissa_bits } => {
                    Expr::ReducePrecision { exponent_bits, mantissa_bits, value: x[0] }
                }
                Op::Select => Expr::Select(x[0], x[1], x[2]),
                _ => Expr::Fma(x[0], x[1], x[2]),
            })]);
        }
        match node.op {
            Op::Reduce { .. } | Op::ReduceWindow { .. } | Op::Dot(_) | Op::Convolution(_) => {
                self.reduction(id, at)
            }
            Op::Gather { .. } => Ok(smallvec![self.gather(node, at)?]),
            _ => Ok(smallvec![self.view(node, at)?]),
        }
    }

    /// `value` where all the bounds hold, and `fill` elsewhere.
    fn choose(&mut self, bounds: Vec<Bound>, value: ExprId, fill: ExprId) -> ExprId {
        if let (Expr::Load(load), Expr::Constant(_, 0)) = (&self.exprs[value], &self.exprs[fill]) {
            let guard = [&load.guard[..], &bounds].concat();
            return self.add(Expr::Load(Load { guard, ..(**load).clone() }.into()));
        }
        let holds = self.exprs.all_within(bounds);
        self.add(Expr::Select(holds, value, fill))
    }

    fn add(&mut self, expr: Expr) -> ExprId {
        self.exprs.add(expr)
    }

    fn zero(&mut self, dtype: DType) -> ExprId {
        self.add(Expr::Constant(dtype, 0))
    }

    fn number(&mut self, dtype: DType, value: i64) -> ExprId {
        self.add(Expr::Constant(
            dtype,
            millstream_graph::Literal::scalar(dtype, value).bits(0) as u64,
        ))
    }
}

/// The bounds that keep a position inside a shape, short of those that always hold.
fn inside(at: &[Index], shape: &[usize]) -> Vec<Bound> {
    let outside = |&(index, &size): &(&Index, &usize)| {
        let (low, high) = index.range();
        low < 0 || high >= size as i64
    };
    let axes = at.iter().zip(shape).filter(outside);
    axes.map(|(index, &size)| Bound::new(index.clone(), size as i64)).collect()
}
