//! Loop nests: what one fused kernel computes, before any schedule says how.
//!
//! A nest is a pure expression graph over loop variables, and the stores of its values. It means:
//!
//! ```text
//! for each point of `outer`, in any order:        # a "row"
//!     for each of `stages()`, in order:
//!         for each point of the stage's `inner`:  # one point if there are none
//!             evaluate, accumulate the stage's reductions, then do its stores
//! ```
//!
//! Nothing passes between stages through memory. A nest may update a buffer in place, and then
//! loads an element only where, or in an earlier stage of the row where, it stores that element.
//! So a schedule runs each store exactly once, after the loads of its point, and does not use a
//! stored buffer for partial results if the nest also loads it.

mod attention;
mod contraction;
mod domain;
mod expr;
mod fold;
mod order;
mod print;
mod rewrite;
mod stages;

pub use attention::{Pairing, Pass};
pub use contraction::{Blocks, Contraction};
pub use expr::{
    Combiner, Expr, ExprId, Exprs, Function, Load, Reduction, binary_cost, data_in, unary_cost,
};
pub use order::Order;
pub use rewrite::Substitution;
pub use stages::Stage;

use millstream_graph::DType;
use millstream_kernel::index::{Atom, Index, Var, Vars};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

/// An array in device memory, whose place is not planned yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferId(pub u32);

impl BufferId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// No variable has an extent below 2, and a scheduler sees only expressions that are used.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Nest {
    pub exprs: Exprs,
    /// From the longest stride to the shortest, in the nest's largest store.
    pub outer: Vec<Var>,
    pub stores: Vec<Store>,
    pub scatter: Option<Scatter>,
}

/// Unless the nest is a scatter, the index depends on every outer variable, and no two points
/// store to the same element.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    pub buffer: BufferId,
    pub index: Index,
    pub value: ExprId,
}

/// Makes a nest's stores combine with what their buffers already hold. Such a nest has no
/// reductions, and points that differ in an outer variable never meet at one element.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    /// The variables whose points may meet. They apply in row-major order, unless the combiner
    /// is a monoid, for which any fixed order will do.
    pub ordered: Vec<Var>,
    /// Where this is false, the update is dropped. Its index is in range all the same.
    pub valid: ExprId,
    /// Takes the old values of all the stores, then their new ones.
    pub combiner: Combiner,
    /// The elements of each stored buffer.
    pub elements: usize,
}

impl Nest {
    /// Moves an element from one buffer to another at each point of `vars`.
    pub fn copy(
        vars: &[Var],
        dtype: DType,
        from: (BufferId, Index),
        to: (BufferId, Index),
    ) -> Self {
        let mut exprs = Exprs::default();
        let value = exprs.add(Expr::load(from.0, dtype, from.1));
        let outer = vars.iter().copied().filter(|var| var.extent > 1).collect();
        Self {
            exprs,
            outer,
            stores: vec![Store { buffer: to.0, index: to.1, value }],
            scatter: None,
        }
    }

    /// The number of rows.
    pub fn rows(&self) -> i64 {
        points(&self.outer)
    }

    pub fn loads(&self) -> impl Iterator<Item = &Load> {
        self.exprs.iter().filter_map(|(_, expr)| match expr {
            Expr::Load(load) => Some(&**load),
            _ => None,
        })
    }

    pub fn reductions(&self) -> impl Iterator<Item = (ExprId, &Reduction)> {
        self.exprs.iter().filter_map(|(id, expr)| match expr {
            Expr::Reduce(reduction) => Some((id, &**reduction)),
            _ => None,
        })
    }

    /// The index and the element type of every load and store.
    pub fn accesses(&self) -> impl Iterator<Item = (&Index, DType)> {
        let stores = self.stores.iter().map(|store| (&store.index, self.exprs.dtype(store.value)));
        stores.chain(self.loads().map(|load| (&load.index, load.dtype)))
    }

    /// Every index in the nest: of accesses, of bounds, and those used as values.
    pub fn indices(&self) -> impl Iterator<Item = &Index> {
        let stores = self.stores.iter().map(|store| &store.index);
        stores.chain(self.exprs.iter().flat_map(|(_, expr)| expr.indices()))
    }

    /// Every variable, outer ones first.
    pub fn vars(&self) -> Vec<Var> {
        let ordered = self.scatter.iter().flat_map(|scatter| &scatter.ordered);
        let reduced = self.reductions().flat_map(|(_, reduction)| &reduction.vars);
        let stored = self.stores.iter().flat_map(|store| by_stride(&store.index));
        without_repeats(
            self.outer.iter().chain(ordered).chain(reduced).copied().chain(stored).collect(),
        )
    }

    pub fn is_scan(&self) -> bool {
        self.reductions().any(|(_, reduction)| reduction.running)
    }

    /// Whether each row only computes and stores.
    pub fn is_pointwise(&self) -> bool {
        let outer = Vars::of(&self.outer);
        self.scatter.is_none()
            && self.reductions().next().is_none()
            && self.stores.iter().all(|store| store.index.vars().without(outer).is_empty())
    }

    /// Whether a signed 32-bit integer can count its points and hold all its indices, with room
    /// for the lanes and tiles that hang over an edge.
    pub fn fits_32_bits(&self) -> bool {
        const LIMIT: i64 = 1 << 30;
        let mut fits =
            self.stages().iter().all(|stage| self.rows() < LIMIT && points(&stage.inner) < LIMIT);
        for index in self.indices() {
            index.visit(None, &mut |index, _| {
                let (low, high) = index.range();
                fits &= -LIMIT < low && high < LIMIT;
            });
        }
        fits
    }
}

/// How many points the variables span.
pub fn points(vars: &[Var]) -> i64 {
    vars.iter().fold(1, |points, var| points.saturating_mul(var.extent))
}

/// The variables that an index names, outside its `Data`, from the longest stride to the shortest.
pub fn by_stride(index: &Index) -> Vec<Var> {
    let mut terms: SmallVec<[_; 8]> = index.terms().iter().collect();
    terms.sort_by_key(|(_, scale)| -scale.abs());
    let mut vars = Vec::with_capacity(terms.len());
    for (atom, _) in terms {
        match atom {
            Atom::Var(var) => vars.push(*var),
            Atom::Data(_) => {}
            Atom::Div(inner, _) | Atom::Mod(inner, _) => vars.extend(by_stride(inner)),
        }
    }
    without_repeats(vars)
}

fn without_repeats(mut vars: Vec<Var>) -> Vec<Var> {
    let mut seen = Vars::default();
    vars.retain(|&var| {
        let before = seen;
        seen = seen.union(Vars::of(&[var]));
        seen != before
    });
    vars
}

/// Each buffer the first time that it comes. `Itertools::unique` hashes several times slower.
pub fn distinct(buffers: impl IntoIterator<Item = BufferId>) -> Vec<BufferId> {
    let mut seen = FxHashSet::default();
    buffers.into_iter().filter(|&buffer| seen.insert(buffer)).collect()
}
