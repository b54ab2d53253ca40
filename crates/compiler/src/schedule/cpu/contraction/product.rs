//! A contraction seen as a batch of matrix products, with one side chosen to lie along vectors.

use std::cmp::Reverse;

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::index::{Index, Var, Vars};
use millstream_kernel::{Builder, Reg, Scalar, scalar};

use super::axis::{Axis, VectorAxis};
use crate::nest::{Contraction, Expr, ExprId, Load, Nest, points};
use crate::schedule::{Context, Evaluator, Point};
use crate::target::Cpu;

/// `result[row, column] = sum over depth of left[row, depth] * right[depth, column]`. Elements of
/// `left` are broadcast, and `right` and the result have lanes along the last of `columns`.
#[derive(Clone)]
pub struct Product<'a> {
    pub nest: &'a Nest,
    pub reduce: ExprId,
    pub left: Operand<'a>,
    pub right: Operand<'a>,
    pub batch: Vec<Var>,
    pub rows: Vec<Var>,
    pub columns: Vec<Var>,
    pub depth: Vec<Var>,
    pub lanes: u16,
    /// Counts `columns` in vectors, for the right operand and the result alike.
    pub column_axis: VectorAxis,
}

/// An expression, with what evaluating it involves.
#[derive(Clone)]
pub struct Operand<'a> {
    pub id: ExprId,
    nest: &'a Nest,
    needed: Vec<ExprId>,
    /// What depends on no other variables is computed once for a whole matrix.
    batch: Vars,
}

impl<'a> Product<'a> {
    /// Each way to lay the contraction on vectors that is worth weighing.
    pub fn candidates(nest: &'a Nest, contraction: &Contraction, cpu: &Cpu) -> Vec<Self> {
        let Contraction { reduce, lhs, rhs, batch, m, n, k, .. } = contraction;
        let bytes = scalar::carrier(nest.exprs.dtype(*reduce)).bytes().max(4);
        let mut candidates = Vec::new();
        for (left, rows, right, columns) in [(*lhs, m, *rhs, n), (*rhs, n, *lhs, m)] {
            let [left, right] = [left, right]
                .map(|id| Operand { batch: Vars::of(batch), ..Operand::new(nest, id) });
            let contiguous = columns.iter().filter(|&&var| right.runs_along(var));
            let longest = columns.iter().max_by_key(|var| var.extent);
            for &lane_var in columns.last().into_iter().chain(contiguous).chain(longest).unique() {
                let others = columns.iter().copied().filter(|&var| var != lane_var);
                let lanes = (lane_var.extent as usize).next_power_of_two().max(16 / bytes);
                let lanes = lanes.min(cpu.vector_bytes / bytes) as u16;
                let columns = others.chain([lane_var]).collect_vec();
                candidates.push(Self {
                    column_axis: VectorAxis {
                        axis: Axis::new(&columns, nest.indices().collect_vec()),
                        lanes,
                    },
                    nest,
                    reduce: *reduce,
                    batch: batch.clone(),
                    rows: left.in_memory_order(rows),
                    columns,
                    depth: left.in_memory_order(k),
                    lanes,
                    left: left.clone(),
                    right: right.clone(),
                });
            }
        }
        candidates
    }

    /// The same product with its sides exchanged, for packing the left one.
    pub fn mirrored(&self, lanes: u16) -> Self {
        let Self { left, right, rows, columns, .. } = self.clone();
        let column_axis = VectorAxis { axis: Axis::new(&rows, left.indices()), lanes };
        Self {
            left: right,
            right: left,
            rows: columns,
            columns: rows,
            lanes,
            column_axis,
            ..self.clone()
        }
    }

    /// The type that products are summed in.
    pub fn dtype(&self) -> DType {
        self.nest.exprs.dtype(self.reduce)
    }

    pub fn scalar(&self) -> Scalar {
        scalar::carrier(self.dtype())
    }

    pub fn lane_var(&self) -> Var {
        self.columns[self.columns.len() - 1]
    }

    pub fn batch_axis(&self) -> Axis {
        Axis::new(&self.batch, self.nest.indices().collect_vec())
    }

    /// The number of sums.
    pub fn results(&self) -> i64 {
        points(&self.batch) * points(&self.rows) * points(&self.columns)
    }

    /// Adds the product of a left and a right factor to a sum.
    pub fn add_to(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        mut factors: [Reg; 2],
        sum: Reg,
    ) -> Reg {
        // Packed factors differ in type, so they go in the nest's order.
        let first = self.nest.exprs.reduction(self.reduce).operands[0];
        if matches!(self.nest.exprs[first], Expr::Packed(_, word) if word != self.left.id) {
            factors.reverse();
        }
        evaluator.add_product(b, self.reduce, factors, sum)
    }

    /// An operand's value in the type of the sum.
    pub fn factor(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        point: &mut Point,
        operand: &Operand,
    ) -> Reg {
        let value = evaluator.value(b, point, operand.id);
        scalar::convert(b, self.nest.exprs.dtype(operand.id), self.dtype(), value)
    }
}

impl<'a> Operand<'a> {
    pub fn new(nest: &'a Nest, id: ExprId) -> Self {
        Self { id, nest, needed: nest.exprs.needed(&[id], |_| false), batch: Vars::of(&[]) }
    }

    fn exprs(&self) -> impl Iterator<Item = &'a Expr> + Clone {
        let exprs = &self.nest.exprs;
        self.needed.iter().map(move |&id| &exprs[id])
    }

    pub fn dtype(&self) -> DType {
        self.nest.exprs.dtype(self.id)
    }

    pub fn vars(&self) -> Vars {
        self.nest.exprs.vars(self.id)
    }

    pub fn indices(&self) -> Vec<&'a Index> {
        self.exprs().flat_map(Expr::indices).collect()
    }

    pub fn loads(&self) -> impl Iterator<Item = &'a Load> {
        self.exprs().filter_map(|expr| match expr {
            Expr::Load(load) => Some(&**load),
            _ => None,
        })
    }

    /// Makes its value zero where a mask, which its loads were under, is off.
    pub fn zero_outside(&self, b: &mut Builder, value: Reg, mask: Option<Reg>) -> Reg {
        let is_load = matches!(self.nest.exprs[self.id], Expr::Load(_));
        let zero = b.int_like(value, 0);
        match mask {
            Some(mask) if !is_load || self.dtype().bits() < 16 => b.select(mask, value, zero),
            _ => value,
        }
    }

    /// Whether it is a load that has no guard, and moves evenly with these variables.
    pub fn is_plain_load(&self, vars: &[Var]) -> bool {
        let Expr::Load(load) = &self.nest.exprs[self.id] else { return false };
        load.guard.is_empty() && vars.iter().all(|&var| load.index.stride(var).is_some())
    }

    /// Whether it may be stored whole. A gathered one can be many times the size of its source.
    pub fn can_be_stored(&self) -> bool {
        !self.loads().any(is_gathered)
    }

    /// Whether it stays the same while a loop around the nest runs.
    pub fn is_invariant(&self, context: &Context) -> bool {
        self.loads().all(|load| context.is_invariant(load.buffer))
    }

    /// About how many instructions it takes beyond a plain load.
    pub fn extra_work(&self) -> i64 {
        let guards: usize = self.loads().map(|load| load.guard.len()).sum();
        let exprs = &self.nest.exprs;
        let varying =
            self.needed.iter().filter(|&&id| !exprs.vars(id).without(self.batch).is_empty());
        (varying.map(|&id| exprs[id].cost()).sum::<i64>() + guards as i64 - 1).max(0)
    }

    /// Whether lanes along `var` come from consecutive elements.
    pub fn runs_along(&self, var: Var) -> bool {
        let strides = self.loads().map(|load| load.index.stride(var).map(i64::abs));
        strides.filter(|&stride| stride != Some(0)).all_equal_value() == Ok(Some(1))
    }

    /// How far apart in memory neighbours along `var` are, at most.
    pub fn stride(&self, var: Var) -> i64 {
        let step = |load: &Load| match load.index.stride(var) {
            Some(stride) => stride.abs(),
            None => (load.index.range().1 - load.index.range().0) / var.extent,
        };
        self.loads().map(step).max().unwrap_or(0)
    }

    pub fn in_memory_order(&self, vars: &[Var]) -> Vec<Var> {
        vars.iter().copied().sorted_by_key(|&var| Reverse(self.stride(var))).collect()
    }
}

/// Whether data decides an element's place anew at the nest's points.
pub fn is_gathered(access: &Load) -> bool {
    let mut is_gathered = false;
    access.index.visit_data(&mut |data| is_gathered |= !data.vars.is_empty());
    is_gathered
}

/// What the stores evaluate once the sum is known.
pub struct Epilogue<'a> {
    nest: &'a Nest,
    needed: Vec<ExprId>,
}

impl<'a> Epilogue<'a> {
    pub fn of(nest: &'a Nest) -> Self {
        let is_sum = |id| matches!(nest.exprs[id], Expr::Reduced(..));
        Self { nest, needed: nest.exprs.needed(&nest.roots(), is_sum) }
    }

    pub fn indices(&self) -> Vec<&'a Index> {
        let evaluated = self.needed.iter().flat_map(|&id| self.nest.exprs[id].indices());
        self.nest.stores.iter().map(|store| &store.index).chain(evaluated).collect()
    }

    /// Each element that it reads or writes, without guards.
    pub fn accesses(&self) -> Vec<Load> {
        let exprs = &self.nest.exprs;
        let access = |buffer, dtype, index: &Index| Load {
            buffer,
            dtype,
            index: index.clone(),
            guard: Vec::new(),
        };
        let stored = self
            .nest
            .stores
            .iter()
            .map(|store| access(store.buffer, exprs.dtype(store.value), &store.index));
        let loaded = self.needed.iter().filter_map(|&id| match &exprs[id] {
            Expr::Load(load) => Some(access(load.buffer, load.dtype, &load.index)),
            _ => None,
        });
        stored.chain(loaded).unique().collect()
    }

    /// About how many instructions it takes.
    pub fn work(&self) -> i64 {
        let computed: i64 = self.needed.iter().map(|&id| self.nest.exprs[id].cost()).sum();
        computed + self.nest.stores.len() as i64
    }

    /// How many of its accesses need a gather or a scatter, with lanes along `var`.
    pub fn scattered_accesses(&self, var: Var) -> usize {
        let is_scattered = |access: &&Load| !matches!(access.index.stride(var), Some(-1..=1));
        self.accesses().iter().filter(is_scattered).count()
    }

    /// Does the stores at a point where the reduction's value is `sum`.
    pub fn emit(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        point: &mut Point,
        reduce: ExprId,
        sum: Reg,
    ) {
        point.set_results(reduce, &[sum]);
        evaluator.store_all(b, point, &(0..self.nest.stores.len()).collect_vec());
    }
}
