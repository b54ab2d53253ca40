//! Chooses which loops run across lanes, from an estimate of each choice's cycles.

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::index::{Index, Var, Vars};

use super::short_rows::ShortRows;
use super::shuffles::transposed_along;
use super::walk::Loop;
use crate::nest::{Expr, Load, Nest, Stage, by_stride, points};
use crate::schedule::{LanePattern, div_ceil, interleaved_with, shuffled_strides};
use crate::target::Cpu;

/// A body of this cost is written out several times, in a loop of this many points.
const LONG_CHAIN: std::ops::Range<i64> = 48..320;
const LONG_LOOP: i64 = 1 << 17;

/// Either one outer variable has the lanes, or each stage gives them to one of its inner variables.
pub struct Vectors {
    pub outer: Option<Loop>,
    pub inner: Vec<Option<Loop>>,
    /// The whole nest on one core.
    pub cycles: f64,
}

struct Estimator<'a> {
    nest: &'a Nest,
    cpu: &'a Cpu,
    generic: bool,
    /// The lanes of one register.
    width: i64,
}

impl Vectors {
    pub fn choose(nest: &Nest, stages: &[Stage], cpu: &Cpu, generic: bool) -> Self {
        let estimator = Estimator { nest, cpu, generic, width: register_lanes(nest, cpu) };

        let inner = stages.iter().map(|stage| {
            let ordered = nest.scatter.is_some() || nest.has_fixed_order(stage) && !nest.is_scan();
            let candidates = stage.inner.iter().rev().filter(|_| !ordered).map(|&var| Some(var));
            let costs =
                candidates.chain([None]).map(|var| (var, estimator.stage_cycles(stage, var)));
            costs.min_by(|a, b| a.1.total_cmp(&b.1)).expect("scalar code is always a candidate")
        });
        let inner = inner.collect_vec();
        // The owners of a scatter's places all store through one index.
        let is_stored_along =
            |var: &&Var| nest.scatter.is_none() || nest.stores[0].index.vars().contains(**var);
        let outer = nest.outer.iter().rev().filter(is_stored_along).map(|&var| {
            (var, stages.iter().map(|stage| estimator.stage_cycles(stage, Some(var))).sum::<f64>())
        });
        let by_rows: f64 = inner.iter().map(|(_, cycles)| cycles).sum();
        let outer = outer.min_by(|a, b| a.1.total_cmp(&b.1));
        let outer = outer.filter(|&(_, cycles)| cycles < by_rows || generic && nest.is_pointwise());

        let traffic = nest.accesses().map(|(index, dtype)| bytes(index, dtype)).sum::<f64>();
        let cycles = outer.map_or(by_rows, |(_, cycles)| cycles).max(traffic / 32.0);
        let all = stages.iter().collect_vec();
        let inner = stages.iter().zip(inner).map(|(stage, (var, _))| {
            var.filter(|_| outer.is_none()).map(|var| estimator.vector_loop(var, &[stage]))
        });
        Self {
            inner: inner.collect(),
            outer: outer.map(|(var, _)| estimator.vector_loop(var, &all)),
            cycles,
        }
    }

    /// How a stage turns its rows, if lanes run across them.
    pub fn short_rows(&self, nest: &Nest, stage: &Stage) -> Option<ShortRows> {
        self.outer.and_then(|vector| ShortRows::of(nest, stage, vector.var, vector.lanes))
    }

    /// Loops over a stage's inner variables, with the vector loop innermost if it is the stage's.
    pub fn inner_loops(&self, position: usize, stage: &Stage) -> Vec<Loop> {
        let vector = self.inner[position];
        let scalars =
            stage.inner.iter().filter(|&&var| vector.is_none_or(|vector| vector.var != var));
        scalars.map(|&var| Loop::scalar(var)).chain(vector).collect()
    }
}

/// The lanes of one register. A few 64-bit values take two each, and do not halve the lanes of the rest.
pub fn register_lanes(nest: &Nest, cpu: &Cpu) -> i64 {
    let varying = nest.exprs.iter().filter(|&(id, _)| !nest.exprs.vars(id).is_empty());
    let costs = varying.map(|(id, expr)| (nest.exprs.dtype(id).bytes() == 8, expr.cost()));
    let (wide, all) = costs.fold((0, 0), |(wide, all), (is_wide, cost)| {
        (wide + cost * i64::from(is_wide), all + cost)
    });
    cpu.vector_bytes as i64 / if 4 * wide > all { 8 } else { 4 }
}

fn bytes(index: &Index, dtype: DType) -> f64 {
    points(&by_stride(index)) as f64 * dtype.bytes() as f64
}

impl Estimator<'_> {
    /// The lanes for one register's worth of `var`, or fewer if it is short.
    fn lanes(&self, var: Var) -> i64 {
        if self.generic {
            self.width
        } else {
            self.width.min((var.extent as u64).next_power_of_two() as i64)
        }
    }

    /// How many times as many lanes fit a register, if the nest has only narrow integers.
    fn narrowness(&self) -> i64 {
        let dtypes = self.nest.exprs.iter().map(|(id, _)| self.nest.exprs.dtype(id));
        let widest = dtypes.map(|dtype| if dtype.is_float() { 4 } else { dtype.bytes() }).max();
        (4 / widest.unwrap_or(4)).max(1) as i64
    }

    fn vector_loop(&self, var: Var, stages: &[&Stage]) -> Loop {
        let exprs = stages.iter().flat_map(|stage| self.nest.stage_exprs(stage));
        let size: i64 = exprs.clone().map(|id| self.nest.exprs[id].cost()).sum();
        let inner = Vars::of(&stages.iter().flat_map(|stage| stage.inner.clone()).collect_vec());
        let in_loops = exprs.filter(|&id| self.nest.exprs.vars(id).meets(inner));
        let size_in_loops: i64 = in_loops.map(|id| self.nest.exprs[id].cost()).sum();
        let accumulators = stages.iter().flat_map(|stage| &stage.reductions);
        let accumulators: usize =
            accumulators.map(|&id| self.nest.exprs.reduction(id).initial.len()).sum();
        let is_plain = self.nest.indices().all(|index| matches!(index.stride(var), Some(-1..=1)));

        // Several registers at once hide the latency of an accumulator that little else waits on, and
        // of a long chain of operations, which alone would fill the processor's queues.
        let row = stages.iter().map(|stage| points(&stage.inner)).max().unwrap_or(1);
        let (points, registers) =
            (self.nest.rows().saturating_mul(row), self.cpu.vector_registers as i64);
        let is_chain = size >= LONG_CHAIN.start;
        let wanted = match accumulators {
            _ if !is_plain => 1,
            0 if self.generic && self.nest.is_pointwise() && self.nest.outer.len() == 1 => {
                self.narrowness()
            }
            _ if self.generic => 1,
            0 | 1 if LONG_CHAIN.contains(&size) && points >= 8 * LONG_LOOP => registers / 8,
            _ if is_chain && points >= LONG_LOOP => registers / 16,
            _ if self.nest.is_scan() => 1,
            0 if self.nest.scatter.is_none() => self.narrowness(),
            1 if size <= 6 => 4,
            1..=3 if self.narrowness() > 1 => self.narrowness(),
            1..=3 if size_in_loops <= 16 => 2,
            _ => 1,
        };
        let mut lanes = self.lanes(var);
        let wastes_little = |lanes: i64| {
            self.generic || div_ceil(var.extent, lanes) * lanes <= var.extent + var.extent / 8
        };
        while lanes < self.width * wanted && wastes_little(2 * lanes) {
            lanes *= 2;
        }
        let peeled = !self.cpu.cheap_masks || !is_plain || lanes > self.width && !is_chain;
        Loop { var, lanes: lanes as u16, granule: lanes, peeled }
    }

    /// A stage over all rows, with lanes along `vector`.
    fn stage_cycles(&self, stage: &Stage, vector: Option<Var>) -> f64 {
        let (nest, lanes) = (self.nest, vector.map_or(1, |var| self.lanes(var)));
        let iterations = |vars: &[Var]| -> f64 {
            let each = vars.iter().map(|&var| {
                if Some(var) == vector { div_ceil(var.extent, lanes) } else { var.extent }
            });
            each.map(|count| count as f64).product()
        };
        let access = |index: &Index, is_masked: bool| match vector.map(|var| index.stride(var)) {
            None | Some(Some(0)) => 0.5,
            Some(Some(1)) => 1.0,
            Some(Some(-1)) => 1.5,
            Some(Some(stride)) if !is_masked && shuffled_strides(lanes).contains(&stride) => {
                1.5 * stride as f64
            }
            _ => 1.5 * lanes as f64,
        };
        let (mut per_row, mut per_point, inner) = (2.0, 0.5, Vars::of(&stage.inner));
        let transposed = vector.and_then(|var| transposed_along(nest, var, lanes as u16));
        let short = vector.filter(|_| !self.generic);
        let short = short.and_then(|var| ShortRows::of(nest, stage, var, lanes as u16));
        per_point += short.as_ref().map_or(0.0, ShortRows::cycles);
        let is_patterned = |load: &Load| {
            vector.is_some_and(|var| !self.generic && LanePattern::of(load, var, lanes).is_some())
        };
        let innermost = vector.filter(|&var| inner.contains(var)).or(stage.inner.last().copied());
        for id in nest.stage_exprs(stage) {
            let cycles = match &nest.exprs[id] {
                Expr::Load(_)
                    if transposed.as_ref().is_some_and(|(_, loads)| loads.contains(&id)) =>
                {
                    5.0
                }
                Expr::Load(_) if short.as_ref().is_some_and(|it| it.covers(nest, id)) => 1.0,
                Expr::Load(load) if is_patterned(load) => 1.5,
                Expr::Load(load) => access(&load.index, !load.guard.is_empty()),
                expr => 0.4 * expr.cost() as f64,
            };
            let used = nest.exprs.vars(id);
            *if used.meets(inner) { &mut per_point } else { &mut per_row } += match innermost {
                _ if used.is_empty() => 0.0,
                // What the innermost loop does not change is computed once for all of it.
                Some(var) if used.meets(inner) && !used.contains(var) => {
                    cycles / iterations(&[var])
                }
                _ => cycles,
            };
        }
        for &position in &stage.stores {
            per_point += match vector
                .and_then(|var| interleaved_with(&nest.stores, &stage.stores, position, var))
            {
                Some(group) => 1.0 + group.len() as f64,
                None if nest.scatter.is_some() => 3.0 * access(&nest.stores[position].index, true),
                None => 1.5 * access(&nest.stores[position].index, true),
            };
        }
        let across_lanes =
            if vector.is_some_and(|var| inner.contains(var)) { lanes.ilog2() as f64 } else { 0.0 };
        for &id in &stage.reductions {
            let reduction = nest.exprs.reduction(id);
            let step = (reduction.initial.len() * reduction.initial.len()) as f64;
            per_point += 2.0 * step;
            *if reduction.running { &mut per_point } else { &mut per_row } +=
                2.0 * step * across_lanes;
        }
        iterations(&nest.outer) * (per_row + iterations(&stage.inner) * per_point)
    }
}
