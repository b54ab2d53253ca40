//! Measures what a stage does at each of its points, for the rules that choose a schedule.

use millstream_kernel::index::{Atom, Index, Var, Vars};

use super::part::power_below;
use crate::nest::{Expr, ExprId, Nest, Stage, points};

/// The widest access that a thread makes.
pub const VECTOR_BYTES: i64 = 16;

/// What an access costs, beside simple instructions.
const ACCESS_COST: i64 = 6;

pub struct Access<'a> {
    pub index: &'a Index,
    /// Of one element.
    pub bytes: i64,
    pub is_store: bool,
    /// Roughly how many elements it touches in all.
    pub footprint: i64,
}

impl Access<'_> {
    pub fn runs_along(&self, var: Var) -> bool {
        self.index.stride(var).is_some_and(|stride| stride.abs() == 1)
    }

    /// Whether each run of `lanes` along `var` starts equally far from a multiple of `lanes`.
    pub fn keeps_alignment(&self, var: Var, lanes: i64) -> bool {
        let mut others = self.index.terms().iter().filter(|(atom, _)| *atom != Atom::Var(var));
        others.all(|(_, scale)| scale % lanes == 0)
    }
}

pub struct Survey<'a> {
    nest: &'a Nest,
    /// What changes from one point of the stage to the next.
    varying: Vec<ExprId>,
    reductions: i64,
    pub accesses: Vec<Access<'a>>,
}

impl<'a> Survey<'a> {
    pub fn new(nest: &'a Nest, stage: &Stage) -> Self {
        let mut varying = nest.stage_exprs(stage);
        if !stage.inner.is_empty() {
            varying.retain(|&id| nest.exprs.vars(id).meets(Vars::of(&stage.inner)));
        }
        let loads = varying.iter().filter_map(|&id| match &nest.exprs[id] {
            Expr::Load(load) => Some((&load.index, load.dtype, false)),
            _ => None,
        });
        let stores = stage.stores.iter().map(|&position| &nest.stores[position]);
        let stores = stores.map(|store| (&store.index, nest.exprs.dtype(store.value), true));
        let vars = [&nest.outer[..], &stage.inner].concat();
        let accesses = stores.chain(loads).map(|(index, dtype, is_store)| {
            let named: Vec<Var> =
                vars.iter().copied().filter(|&v| index.vars().contains(v)).collect();
            let (low, high) = index.range();
            let footprint = points(&named).min(high - low + 1);
            Access { index, bytes: dtype.bytes() as i64, is_store, footprint }
        });
        Self {
            nest,
            accesses: accesses.collect(),
            varying,
            reductions: stage.reductions.len() as i64,
        }
    }

    /// The survey of a nest that has one stage.
    pub fn of_only_stage(nest: &'a Nest) -> Self {
        Self::new(nest, &nest.stages()[0])
    }

    /// The accesses that move most of the bytes.
    pub fn major(&self) -> impl Iterator<Item = &Access<'a>> {
        let largest = self.accesses.iter().map(|access| access.footprint).max().unwrap_or(0);
        self.accesses.iter().filter(move |access| access.footprint * 8 >= largest)
    }

    /// The bytes that threads reach together when they are neighbours along `var`.
    pub fn coalesced_bytes(&self, var: Var) -> i64 {
        let along = self.accesses.iter().filter(|access| access.runs_along(var));
        along
            .map(|access| access.footprint.saturating_mul(access.bytes))
            .fold(0, i64::saturating_add)
    }

    /// The most lanes along `var` with which the major accesses move whole aligned vectors.
    pub fn lanes(&self, var: Var) -> i64 {
        let along = || self.major().filter(|access| access.runs_along(var));
        let Some(widest) = along().map(|access| access.bytes).max() else { return 1 };
        let mut lanes = power_below((VECTOR_BYTES / widest).min(var.extent));
        // One access that must go lane by lane costs less than making all the others narrow.
        let suits = |lanes| {
            let aligned = along().filter(|access| access.keeps_alignment(var, lanes));
            2 * aligned.count() > along().count()
        };
        while lanes > 1 && !suits(lanes) {
            lanes /= 2;
        }
        lanes
    }

    /// Like `lanes`, but a divisor of the extent.
    pub fn dividing_lanes(&self, var: Var) -> i64 {
        self.lanes(var).min(1 << var.extent.trailing_zeros())
    }

    pub fn loads(&self) -> impl Iterator<Item = ExprId> {
        self.varying.iter().copied().filter(|&id| matches!(self.nest.exprs[id], Expr::Load(_)))
    }

    /// The bytes that the major loads bring in at one point.
    pub fn loaded_bytes(&self) -> i64 {
        self.major().filter(|access| !access.is_store).map(|access| access.bytes).sum()
    }

    /// Roughly how many instructions a thread takes for `lanes` points along `var`.
    pub fn instructions(&self, var: Option<Var>, lanes: i64) -> i64 {
        let copies = |vars: Vars| if var.is_some_and(|var| vars.contains(var)) { lanes } else { 1 };
        let exprs = &self.nest.exprs;
        let arithmetic: i64 =
            self.varying.iter().map(|&id| exprs[id].cost() * copies(exprs.vars(id))).sum();
        let vectors = self.accesses.iter().map(|access| {
            let lanes = copies(access.index.vars());
            let together = var.is_some_and(|var| access.runs_along(var));
            if together { (lanes * access.bytes / 8).max(1) } else { lanes }
        });
        arithmetic + ACCESS_COST * vectors.sum::<i64>() + self.reductions * lanes
    }
}
