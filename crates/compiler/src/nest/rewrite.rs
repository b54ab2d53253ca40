//! Copies expressions from one nest to another, under a change of variables.

use millstream_kernel::index::{Bound, Data, Index, Var};

use super::expr::data_in;
use super::{
    BufferId, Expr, ExprId, Exprs, Load, Nest, Reduction, Scatter, Store, by_stride,
    without_repeats,
};

/// What each variable becomes. Those that it does not name stay as they are.
#[derive(Clone, Debug, Default)]
pub struct Substitution(Vec<(Var, Index)>);

impl FromIterator<(Var, Index)> for Substitution {
    fn from_iter<I: IntoIterator<Item = (Var, Index)>>(pairs: I) -> Self {
        Self(pairs.into_iter().collect())
    }
}

impl Substitution {
    pub fn insert(&mut self, var: Var, index: Index) {
        self.0.push((var, index));
    }

    pub fn names(&self, var: Var) -> bool {
        self.0.iter().any(|(own, _)| own.id == var.id)
    }

    pub fn get(&self, var: Var) -> Index {
        let found = self.0.iter().find(|(own, _)| own.id == var.id);
        found.map_or_else(|| var.into(), |(_, index)| index.clone())
    }

    /// The variables that run over the same points as `vars` did, in the same order.
    pub fn loops(&self, vars: &[Var]) -> Vec<Var> {
        if self.0.is_empty() {
            return vars.iter().copied().filter(|var| var.extent > 1).collect();
        }
        without_repeats(vars.iter().flat_map(|&var| by_stride(&self.get(var))).collect())
    }
}

/// The outcome of `Exprs::import`.
pub struct Imported<'a> {
    substitution: &'a Substitution,
    copies: Vec<Option<ExprId>>,
}

impl Imported<'_> {
    pub fn id(&self, original: ExprId) -> ExprId {
        self.copies[original.index()].expect("the expression was among those imported")
    }

    fn index(&self, into: &Exprs, index: &Index) -> Index {
        if index.is_affine() && self.substitution.0.is_empty() {
            return index.clone();
        }
        index.substitute(&|var| self.substitution.get(var), &|data| {
            let id = self.id(ExprId(data.id));
            Data { id: id.0, max: data.max, vars: into.vars(id) }.into()
        })
    }

    pub fn store(&self, into: &Exprs, store: &Store) -> Store {
        let index = self.index(into, &store.index);
        Store { buffer: store.buffer, index, value: self.id(store.value) }
    }

    fn expr(&self, into: &Exprs, expr: &Expr) -> Expr {
        let id = |original| self.id(original);
        let ids = |originals: &[ExprId]| originals.iter().copied().map(id).collect();
        let bound = |bound: &Bound| Bound::new(self.index(into, &bound.index), bound.limit);
        match *expr {
            Expr::Constant(..) | Expr::Operand(..) => expr.clone(),
            Expr::Index(dtype, ref index) => Expr::Index(dtype, self.index(into, index).into()),
            Expr::Within(ref own) => Expr::Within(bound(own).into()),
            Expr::Load(ref load) => {
                let index = self.index(into, &load.index);
                let guard = load.guard.iter().map(bound).collect();
                Expr::Load(Load { index, guard, ..**load }.into())
            }
            Expr::Unary(op, a) => Expr::Unary(op, id(a)),
            Expr::Binary(op, a, b) => Expr::Binary(op, id(a), id(b)),
            Expr::Fma(a, b, c) => Expr::Fma(id(a), id(b), id(c)),
            Expr::Compare(comparison, a, b) => Expr::Compare(comparison, id(a), id(b)),
            Expr::Select(a, b, c) => Expr::Select(id(a), id(b), id(c)),
            Expr::Convert(dtype, a) => Expr::Convert(dtype, id(a)),
            Expr::Bitcast(dtype, a) => Expr::Bitcast(dtype, id(a)),
            Expr::Packed(part, a) => Expr::Packed(part, id(a)),
            Expr::ReducePrecision { exponent_bits, mantissa_bits, value } => {
                Expr::ReducePrecision { exponent_bits, mantissa_bits, value: id(value) }
            }
            Expr::Reduce(ref reduction) => Expr::Reduce(Box::new(Reduction {
                vars: self.substitution.loops(&reduction.vars),
                operands: ids(&reduction.operands),
                initial: ids(&reduction.initial),
                combiner: reduction.combiner.clone(),
                running: reduction.running,
            })),
            Expr::Reduced(reduce, position) => Expr::Reduced(id(reduce), position),
        }
    }
}

impl Exprs {
    /// Copies what `roots` need from `from`. Each copy goes through `add`, which may replace it.
    pub fn import<'a>(
        &mut self,
        from: &Exprs,
        roots: &[ExprId],
        substitution: &'a Substitution,
        mut add: impl FnMut(&mut Exprs, Expr) -> ExprId,
    ) -> Imported<'a> {
        let mut imported = Imported { substitution, copies: vec![None; from.len()] };
        for id in from.needed(roots, |_| false) {
            let copy = imported.expr(self, &from[id]);
            imported.copies[id.index()] = Some(add(self, copy));
        }
        imported
    }
}

impl Store {
    /// The expressions that it needs: its value, and any in its index.
    pub fn roots(&self) -> impl Iterator<Item = ExprId> + use<> {
        data_in(&self.index).into_iter().chain([self.value])
    }
}

impl Nest {
    pub fn roots(&self) -> Vec<ExprId> {
        let valid = self.scatter.iter().map(|scatter| scatter.valid);
        self.stores.iter().flat_map(Store::roots).chain(valid).collect()
    }

    /// A copy under a change of variables that keeps the set of points, without unused expressions.
    pub fn rewritten(
        &self,
        substitution: &Substitution,
        add: impl FnMut(&mut Exprs, Expr) -> ExprId,
    ) -> Nest {
        let mut exprs = Exprs::default();
        let imported = exprs.import(&self.exprs, &self.roots(), substitution, add);
        let stores = self.stores.iter().map(|store| imported.store(&exprs, store)).collect();
        let scatter = self.scatter.as_ref().map(|scatter| Scatter {
            ordered: substitution.loops(&scatter.ordered),
            valid: imported.id(scatter.valid),
            ..scatter.clone()
        });
        Nest { exprs, outer: substitution.loops(&self.outer), stores, scatter }
    }

    pub fn substituted(&self, substitution: &Substitution) -> Nest {
        self.rewritten(substitution, Exprs::add)
    }

    /// A copy with only `stores`, and with whatever `replace` gives in place of an expression.
    /// `replace` is told the expression's id in this nest, and sees it with its operands replaced.
    pub(crate) fn rebuilt(
        &self,
        stores: Vec<Store>,
        mut replace: impl FnMut(&mut Exprs, ExprId, Expr) -> Expr,
    ) -> Nest {
        let nest = Nest { stores, ..self.clone() };
        let mut originals = nest.exprs.needed(&nest.roots(), |_| false).into_iter();
        let copy = nest.rewritten(&Substitution::default(), |exprs, expr| {
            let original = originals.next().expect("expressions are copied in order");
            let expr = replace(exprs, original, expr);
            exprs.add(expr)
        });
        copy.pruned()
    }

    /// A copy over other buffers.
    pub fn with_buffers(&self, mut rename: impl FnMut(BufferId) -> BufferId) -> Nest {
        let mut nest = self.rewritten(&Substitution::default(), |exprs, mut expr| {
            if let Expr::Load(load) = &mut expr {
                load.buffer = rename(load.buffer);
            }
            exprs.add(expr)
        });
        nest.stores.iter_mut().for_each(|store| store.buffer = rename(store.buffer));
        nest
    }

    /// A copy without unused expressions.
    pub fn pruned(&self) -> Nest {
        self.substituted(&Substitution::default())
    }

    /// Drops unused expressions, if there are any.
    pub fn prune(&mut self) {
        if self.exprs.needed(&self.roots(), |_| false).len() < self.exprs.len() {
            *self = self.pruned();
        }
    }
}
