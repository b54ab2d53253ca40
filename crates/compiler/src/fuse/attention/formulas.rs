//! Finds the reductions that can compute a matrix of scores for themselves.
//!
//! It starts from each seed, a product such as `q @ k.T`, and follows the elementwise steps that use it:
//! scaling, masks, `exp`. Each gets a formula in the seed's own row and column. A reduction of such a formula
//! along one side becomes an attention nest. If any step needs the matrix in memory after all, the seed is
//! given up whole, since storing it and also computing it again would only cost more.

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::index::{Index, Var, Vars};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::dag::users;
use crate::fuse::align::{dense_extent, solve};
use crate::nest::{BufferId, Expr, ExprId, Exprs, Load, Nest, Substitution, by_stride, points};
use crate::step::{Buffers, Step};

const LONGEST_SUM: i64 = 128;
const SHORTEST_SIDE: i64 = 32;
/// The most expressions that are computed again for each element.
const FORMULA_LIMIT: usize = 160;
/// The most in a formula that is written in without being made from a seed.
const TRIVIAL_LIMIT: usize = 24;
/// A seed's outer variables keep their ids. These are where those of the other kinds begin.
const FIRST_FEATURE: u32 = 64;
const FIRST_SUMMED: u32 = 96;

#[derive(Default)]
pub struct Found {
    /// The positions of steps, each with the position of its seed and the attention nest that replaces it.
    pub nests: Vec<(usize, usize, Nest)>,
    /// The positions of the steps that those make needless.
    pub needless: Vec<usize>,
}

/// A nest that stores all of one buffer, and can take the place of a load from it.
struct Formula {
    nest: Nest,
    /// The position of the step whose variables it is written in, unless it is only trivial.
    seed: Option<usize>,
}

struct Finder<'a> {
    buffers: &'a Buffers,
    formulas: FxHashMap<BufferId, Formula>,
    /// Seeds that meet in a step stand or fall together. Each points to another of its family.
    families: FxHashMap<usize, usize>,
}

pub fn find(
    steps: &[Step],
    outputs: &FxHashSet<BufferId>,
    buffers: &Buffers,
    is_taken: &dyn Fn(&Nest) -> bool,
) -> Found {
    if !steps.iter().filter_map(Step::nest).any(is_seed) {
        return Found::default();
    }
    let writers = users(steps, Step::writes);
    let mut finder =
        Finder { buffers, formulas: FxHashMap::default(), families: FxHashMap::default() };
    let (mut nests, mut needless, mut failed) = (Vec::new(), Vec::new(), Vec::new());
    for (position, step) in steps.iter().enumerate() {
        let seeds = step.reads().into_iter().filter_map(|id| finder.formulas.get(&id)?.seed);
        let seeds = seeds.sorted().dedup().collect_vec();
        seeds.iter().for_each(|&other| finder.unite(seeds[0], other));
        let is_plain =
            step.updates.is_empty() && step.writes().iter().all(|id| writers[id].len() == 1);
        let nest = step.nest().filter(|nest| is_plain && finder.stores_one_buffer(nest));
        let (nest, seed) = match (nest, seeds.first()) {
            (None, _) => (None, seeds.first().copied()),
            (Some(nest), Some(&seed)) => (finder.rebased(nest, seed), Some(seed)),
            (Some(nest), None) if is_seed(nest) => (Some(with_summed_apart(nest)), Some(position)),
            (Some(nest), None) => (finder.trivial(nest), None),
        };
        match (nest, seed) {
            (Some(nest), Some(seed))
                if seed != position && !step.nest().is_some_and(Nest::is_pointwise) =>
            {
                if is_taken(&nest) { nests.push((position, seed, nest)) } else { failed.push(seed) }
            }
            (Some(nest), seed) => {
                let buffer = nest.stores[0].buffer;
                failed.extend(seed.filter(|_| outputs.contains(&buffer)));
                needless.extend(seed.map(|seed| (position, seed)));
                finder.formulas.insert(buffer, Formula { nest, seed });
            }
            (None, seed) => failed.extend(seed),
        }
    }
    let failed: FxHashSet<usize> = failed.into_iter().map(|seed| finder.family(seed)).collect();
    let stands = |seed: usize| !failed.contains(&finder.family(seed));
    nests.retain(|&(_, seed, _)| stands(seed));
    let needless = needless.into_iter().filter(|&(_, seed)| stands(seed));
    Found { nests, needless: needless.map(|(position, _)| position).collect() }
}

fn is_seed(nest: &Nest) -> bool {
    nest.contraction().is_some_and(|product| {
        let depth = points(&product.k);
        let side = points(&product.m).min(points(&product.n));
        let has_room = nest.vars().iter().all(|var| var.id < FIRST_SUMMED - FIRST_FEATURE);
        depth <= LONGEST_SUM && side >= depth.max(SHORTEST_SIDE) && has_room
    })
}

fn renumbered(
    vars: impl IntoIterator<Item = Var>,
    first: u32,
) -> impl Iterator<Item = (Var, Index)> {
    vars.into_iter().zip(first..).map(|(var, id)| (var, Var { id, ..var }.into()))
}

/// Gives a seed's summed variables ids that no nest that it is written into has.
fn with_summed_apart(seed: &Nest) -> Nest {
    let summed = seed.reductions().flat_map(|(_, reduction)| reduction.vars.clone());
    seed.substituted(&renumbered(summed, FIRST_SUMMED).collect())
}

impl Finder<'_> {
    fn family(&self, seed: usize) -> usize {
        std::iter::successors(Some(seed), |seed| self.families.get(seed).copied())
            .last()
            .unwrap_or(seed)
    }

    fn unite(&mut self, a: usize, b: usize) {
        let (a, b) = (self.family(a), self.family(b));
        if a != b {
            self.families.insert(a.max(b), a.min(b));
        }
    }

    fn stores_one_buffer(&self, nest: &Nest) -> bool {
        let [store] = &nest.stores[..] else { return false };
        let elements = self.buffers.bytes(store.buffer) / nest.exprs.dtype(store.value).bytes();
        nest.scatter.is_none() && dense_extent(&store.index) == Some(elements as i64)
    }

    /// Positions, a mask made from less than its own size, or a half-precision tensor that is only widened.
    fn trivial(&self, nest: &Nest) -> Option<Nest> {
        let value = nest.stores[0].value;
        let is_trivial = match nest.exprs[value] {
            Expr::Convert(DType::F32, narrow) => {
                matches!(&nest.exprs[narrow], Expr::Load(load) if load.dtype.bits() == 16)
            }
            Expr::Index(..) => nest.loads().next().is_none(),
            _ => {
                let is_small = |load: &Load| points(&by_stride(&load.index)) < nest.rows();
                nest.exprs.dtype(value) == DType::Bool && nest.loads().all(is_small)
            }
        };
        let is_own = |nest: &Nest| nest.loads().all(|load| self.seed_of(load).is_none());
        (is_trivial && nest.is_pointwise() && is_own(nest)).then_some(())?;
        self.written_in(nest, &Substitution::default()).filter(|it| it.exprs.len() <= TRIVIAL_LIMIT)
    }

    fn seed_of(&self, load: &Load) -> Option<usize> {
        self.formulas.get(&load.buffer)?.seed
    }

    /// A nest that goes once over a seed's elements, in that seed's variables and with no load of
    /// anything that has a formula.
    fn rebased(&self, nest: &Nest, seed: usize) -> Option<Nest> {
        let load = nest.loads().find(|load| self.seed_of(load) == Some(seed))?;
        let stored = &self.formulas[&load.buffer].nest.stores[0].index;
        (dense_extent(&load.index)? == points(&by_stride(stored))).then_some(())?;
        let mut substitution = solve(&load.index, stored);
        let features = nest.vars().into_iter().filter(|&var| !load.index.vars().contains(var));
        let features = features.collect_vec();
        let is_sum = nest.contraction().is_some() && features.len() < 8;
        (features.is_empty() || is_sum).then_some(())?;
        renumbered(features, FIRST_FEATURE).for_each(|(var, new)| substitution.insert(var, new));

        let reduced =
            nest.reductions().flat_map(|(_, it)| substitution.loops(&it.vars)).collect_vec();
        let mut rebased = self.written_in(nest, &substitution)?;
        rebased.outer.retain(|var| var.id < FIRST_FEATURE);
        rebased.outer.sort();
        let is_apart = !Vars::of(&rebased.outer).meets(Vars::of(&reduced));
        let is_dense = !reduced.is_empty() || dense_extent(&rebased.stores[0].index).is_some();
        (is_apart && is_dense && rebased.exprs.len() <= FORMULA_LIMIT).then_some(rebased)
    }

    fn written_in(&self, nest: &Nest, substitution: &Substitution) -> Option<Nest> {
        let mut is_sound = true;
        let nest = nest.rewritten(substitution, |exprs, mut expr| {
            if let Expr::Reduce(reduction) = &mut expr {
                reduction.vars.sort();
            }
            let Expr::Load(load) = &expr else { return exprs.add(expr) };
            let Some(formula) = self.formulas.get(&load.buffer) else { return exprs.add(expr) };
            let written = write_in(exprs, &formula.nest, load);
            is_sound &= written.is_some() || formula.seed.is_none();
            written.unwrap_or_else(|| exprs.add(expr))
        });
        is_sound.then_some(nest)
    }
}

fn write_in(exprs: &mut Exprs, formula: &Nest, load: &Load) -> Option<ExprId> {
    let store = &formula.stores[0];
    (load.guard.is_empty() && load.dtype == formula.exprs.dtype(store.value)).then(|| {
        let position = solve(&store.index, &load.index);
        exprs.import(&formula.exprs, &[store.value], &position, Exprs::add).id(store.value)
    })
}
