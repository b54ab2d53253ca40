//! One generator for matrix products and convolutions of every kind.
//!
//! `product` lays a contraction on vectors, `plan` lists each `tiling` of it and `cost` weighs them,
//! `staging` and `pack` prepare its operands, and `emit` writes the loop over register tiles. `inner` takes over
//! where it is estimated to be faster, and `words` brings narrow integers into a form for either.
//!
//! Every result is the sum of its own products. Winograd's and Fourier's methods multiply less, but
//! they round a result together with its neighbours' terms, and no cheap test says when that is safe.

mod alternatives;
mod axis;
mod cost;
mod emit;
mod inner;
mod pack;
mod plan;
mod prefetch;
mod product;
mod staging;
mod tile;
mod tiling;
mod words;

use std::fmt::{self, Display, Formatter};

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::index::Vars;

pub use self::alternatives::alternatives;
pub use self::axis::in_proportion;
use self::inner::InnerPlan;
use self::plan::Planner;
use self::product::Product;
use self::staging::in_shares;
pub use self::staging::with_long_runs;
use self::tile::Tile;
use self::tiling::{Left, Right, Tiling};
pub use self::words::Words;
use crate::nest::{Contraction, Expr, Nest, Substitution};
use crate::schedule::choice::fastest;
use crate::schedule::{Candidate, Context, Job};
use crate::target::Cpu;

/// The ways to lay a nest on vectors: none, unless it is a contraction that register tiles suit.
fn products<'a>(nest: &'a Nest, cpu: &Cpu) -> Vec<Product<'a>> {
    let suits = |it: &Contraction| !it.k.is_empty() && nest.exprs.dtype(it.reduce) != DType::Bool;
    nest.contraction().filter(suits).map_or_else(Vec::new, |it| Product::candidates(nest, &it, cpu))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// A position among the nest's `products`.
    layout: usize,
    method: Method,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Method {
    /// Lanes run along the columns.
    Outer(Tiling),
    /// Lanes run along the depth.
    Inner(Tile),
    /// A launch copies the left operand. The product that reads the copy has this schedule, or else
    /// its first candidate.
    Copy(Left, Option<Box<super::Schedule>>),
}

impl Schedule {
    fn shared_out(mut self, planners: &[Planner]) -> Self {
        if let Method::Outer(tiling) = &mut self.method {
            *tiling = planners[self.layout].share_out(tiling);
        }
        self
    }
}

impl Display for Schedule {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match &self.method {
            Method::Outer(tiling) => tiling.fmt(f)?,
            Method::Inner(tile) => write!(f, "inner products {}x{}", tile.rows, tile.vectors)?,
            Method::Copy(left, None) => write!(f, "product of a {left} copy")?,
            Method::Copy(left, Some(rest)) => write!(f, "product of a {left} copy ({rest})")?,
        }
        write!(f, ", layout {}", self.layout)
    }
}

/// Each way to run the products, with its estimate for one core.
fn estimates<'a>(
    planners: &'a [Planner],
    cpu: &'a Cpu,
    with_inner: bool,
) -> impl Iterator<Item = (Schedule, f64)> + 'a {
    let outer = planners.iter().enumerate().flat_map(|(layout, planner)| {
        let schedule = move |tiling: Tiling| {
            let method = if tiling.left.is_staged() {
                Method::Copy(tiling.left, None)
            } else {
                Method::Outer(tiling)
            };
            Schedule { layout, method }
        };
        planner.tilings().map(move |(tiling, cycles)| (schedule(tiling), cycles))
    });
    let inner =
        planners.iter().enumerate().filter(move |_| with_inner).filter_map(|(layout, planner)| {
            let plan = InnerPlan::new(planner.product, cpu, None)?;
            Some((Schedule { layout, method: Method::Inner(plan.tile) }, plan.cycles))
        });
    outer.chain(inner)
}

/// An estimate for one core.
pub fn cycles(nest: &Nest, cpu: &Cpu, context: &Context) -> Option<f64> {
    let products = products(nest, cpu);
    let planners = products.iter().map(|product| Planner::new(product, cpu, context)).collect_vec();
    estimates(&planners, cpu, true).map(|(_, cycles)| cycles).min_by(f64::total_cmp)
}

/// The product of a vector with a matrix that stays the same, as one of two matrices, so that it can
/// read packed panels. From beyond the caches, the matrix streams as fast in any order.
fn with_one_row(nest: &Nest, cpu: &Cpu, context: &Context) -> Option<Nest> {
    /// A smaller matrix stays in the first-level cache, however it is read.
    const LEAST_PACKED_BYTES: i64 = 1 << 14;
    let (reduce, reduction) = nest.reductions().exactly_one().ok()?;
    let (outer, summed) = (Vars::of(&nest.outer), Vars::of(&reduction.vars));
    let &[first, second] = &reduction.operands[..] else { return None };
    let is_vector = |id| !nest.exprs.vars(id).meets(outer);
    let (vector, matrix) = if is_vector(first) { (first, second) } else { (second, first) };
    let Expr::Load(load) = &nest.exprs[matrix] else { return None };
    let bytes = (load.index.range().1 + 1) * load.dtype.bytes() as i64;
    let suits = is_vector(vector)
        && outer.without(load.index.vars()).is_empty()
        && summed.without(load.index.vars()).is_empty()
        && context.is_invariant(load.buffer)
        && !context.generic
        && !context.invariants_are_large
        && (LEAST_PACKED_BYTES..=cpu.figures.cached_bytes as i64 / 2).contains(&bytes);
    suits.then_some(())?;
    let original = nest.exprs.reduction(reduce);
    let mut nest = nest.rewritten(&Substitution::default(), |exprs, mut expr| {
        if let (Expr::Reduce(own), true) = (&mut expr, original.operands[0] == matrix) {
            own.operands.reverse();
        }
        exprs.add(expr)
    });
    nest.outer.insert(0, Vars::of(&nest.vars()).fresh(1)?);
    Some(nest)
}

pub fn candidates(
    nest: &Nest,
    cpu: &Cpu,
    context: &Context,
    most: usize,
) -> Vec<Candidate<Schedule>> {
    let widened = with_one_row(nest, cpu, context);
    let products = products(widened.as_ref().unwrap_or(nest), cpu);
    let planners = products.iter().map(|product| Planner::new(product, cpu, context)).collect_vec();
    let best = fastest(estimates(&planners, cpu, !context.generic && widened.is_none()), most);
    // Tasks come last, so that the number of threads cannot change the order of a sum.
    let best = best.into_iter().map(|it| it.map(|it| it.shared_out(&planners)));
    best.unique_by(|it| it.schedule.clone()).collect()
}

/// `None` if the nest has no variable to spare for the parts of a sum.
pub fn emit(
    nest: &Nest,
    cpu: &Cpu,
    schedule: &Schedule,
    context: &mut Context,
) -> Option<Vec<Job>> {
    let widened = with_one_row(nest, cpu, context);
    let product = &products(widened.as_ref().unwrap_or(nest), cpu)[schedule.layout];
    match &schedule.method {
        Method::Copy(left, rest) => {
            Some(left.staged(product)?.schedule(product, rest.as_deref(), cpu, context))
        }
        Method::Outer(tiling) => emit_outer(product, tiling, cpu, context),
        Method::Inner(tile) => {
            emit_inner(product, &InnerPlan::new(product, cpu, Some(*tile))?, cpu, context)
        }
    }
}

fn emit_inner(
    product: &Product,
    plan: &InnerPlan,
    cpu: &Cpu,
    context: &mut Context,
) -> Option<Vec<Job>> {
    if let Some(staged) = &plan.staged {
        return Some(staged.schedule(product, None, cpu, context));
    }
    let shares = Some(plan.shares()).filter(|&shares| shares > 1);
    in_shares(product, shares, (cpu, context), |product, share, _| vec![plan.job(product, share)])
}

fn emit_outer(
    product: &Product,
    tiling: &Tiling,
    cpu: &Cpu,
    context: &mut Context,
) -> Option<Vec<Job>> {
    let shares = tiling.detached.then(|| tiling.shares());
    in_shares(product, shares, (cpu, context), |product, share, context| {
        let bytes = tiling.packed_elements(product) as usize * product.scalar().bytes();
        let packed = (tiling.right == Right::PackedAhead).then(|| context.temporary(bytes));
        let packing = packed.map(|buffer| pack::pack_ahead(product, tiling, buffer, cpu.threads));
        packing.into_iter().chain([emit::tile_loop(product, tiling, cpu, packed, share)]).collect()
    })
}
