//! A place in a nest's loops, and the values already known there.

use millstream_kernel::Reg;
use millstream_kernel::index::{Var, Vars};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::nest::ExprId;

/// Spreads consecutive values of one variable across a vector.
#[derive(Clone, Copy, Debug)]
pub struct Lanes {
    pub var: Var,
    pub count: u16,
    /// The lanes that are inside the variable's extent, if some may not be.
    pub mask: Option<Reg>,
}

#[derive(Clone, Copy)]
pub(super) struct Known {
    pub value: Reg,
    /// The bits as they were in memory, where decoding and encoding might not keep them.
    pub stored: Option<Reg>,
    pub vars: Vars,
}

/// Make one inside the block that uses it, by extending a point of an enclosing block. A value that
/// does not depend on the variable of its lanes has one lane.
#[derive(Clone, Default)]
pub struct Point {
    /// Outermost first, which is the order in which an index adds them up.
    bindings: SmallVec<[(Var, Reg); 6]>,
    pub(super) lanes: Option<Lanes>,
    pub(super) mask: Option<Reg>,
    pub(super) known: FxHashMap<ExprId, Known>,
    pub(super) results: FxHashMap<ExprId, SmallVec<[Reg; 2]>>,
}

impl Point {
    /// This point with `var` at a scalar value, which must be inside its extent unless a mask is off.
    #[must_use]
    pub fn with(&self, var: Var, value: Reg) -> Self {
        self.with_all([(var, value)])
    }

    #[must_use]
    pub fn with_all(&self, bindings: impl IntoIterator<Item = (Var, Reg)>) -> Self {
        let mut point = self.clone();
        for (var, value) in bindings {
            point.bindings.retain(|(own, _)| own.id != var.id);
            point.bindings.push((var, value));
            point.known.retain(|_, known| !known.vars.contains(var));
            point.lanes = point.lanes.filter(|lanes| lanes.var.id != var.id);
        }
        point
    }

    /// This point with `lanes.var` running on from `first`, which is inside its extent. On a GPU
    /// `first` is a multiple of the count. A point has lanes along one variable at most.
    #[must_use]
    pub fn across(&self, first: Reg, lanes: Lanes) -> Self {
        let mut point = self.with(lanes.var, first);
        if let Some(old) = point.lanes {
            point.known.retain(|_, known| !known.vars.contains(old.var));
        }
        point.lanes = (lanes.count > 1).then_some(lanes);
        point
    }

    /// This point with every access under a scalar mask, in place of any that it had.
    #[must_use]
    pub fn masked(&self, mask: Option<Reg>) -> Self {
        Self { mask, ..self.clone() }
    }

    /// Supplies a reduction's accumulators, finished or running.
    pub fn set_results(&mut self, reduce: ExprId, results: &[Reg]) {
        self.results.insert(reduce, results.into());
    }

    pub fn lanes(&self) -> Option<Lanes> {
        self.lanes
    }

    pub fn get(&self, var: Var) -> Reg {
        self.bindings[self.depth(var).expect("the variable is bound")].1
    }

    pub(super) fn depth(&self, var: Var) -> Option<usize> {
        self.bindings.iter().position(|(own, _)| own.id == var.id)
    }

    /// How deep the innermost of these variables is bound.
    pub(super) fn depth_of(&self, vars: Vars) -> Option<usize> {
        self.bindings.iter().rposition(|&(var, _)| vars.contains(var))
    }
}
