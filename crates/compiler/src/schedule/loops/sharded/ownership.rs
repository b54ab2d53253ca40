//! Deals the points of a loop's nests to shards, so that no shard touches what another writes.

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::index::{Atom, Bound, Index, Var, Vars};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::nest::{BufferId, Nest, Substitution, by_stride, points};

pub struct Sharding {
    /// The nests may name it, though it is none of their loops.
    pub shard: Var,
    pub nests: Vec<Nest>,
    /// For each buffer that the loop writes.
    pub owners: FxHashMap<BufferId, Owner>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner {
    /// Shards take turns to own this many elements. With zero, each computes all of them alike.
    pub run: i64,
    pub dtype: DType,
}

impl Sharding {
    /// Cuts one variable of the nest at `seed`, and every other nest to match.
    pub fn new(body: &[Nest], seed: usize, var: Var, shards: i64) -> Option<Self> {
        let written = body.iter().flat_map(|nest| &nest.stores).map(|store| store.buffer).collect();
        let shard = Var { id: Var::LIMIT - 1, extent: shards };
        let mut sharding = Self { shard, nests: body.to_vec(), owners: FxHashMap::default() };
        sharding.accept(seed, sharding.cut(&body[seed], var, var.extent / shards)?, &written)?;

        let mut waiting = (0..body.len()).filter(|&position| position != seed).collect_vec();
        let linked = |sharding: &Self, position: usize| {
            accesses(&body[position]).find_map(|(buffer, _, index, _)| {
                Some((index, sharding.owners.get(&buffer).filter(|owner| owner.run > 0)?.run))
            })
        };
        while let Some((at, (index, run))) =
            waiting.iter().enumerate().find_map(|(at, &it)| Some((at, linked(&sharding, it)?)))
        {
            let position = waiting.remove(at);
            body[position].outer.iter().find_map(|&var| {
                let scale = scale_of(index, &Atom::Var(var)).filter(|scale| run % scale == 0)?;
                let cut = sharding.cut(&body[position], var, run / scale)?;
                sharding.accept(position, cut, &written)
            })?;
        }
        for position in waiting {
            sharding.accept(position, body[position].clone(), &written)?;
        }
        Some(sharding)
    }

    /// The nest with the shards taking turns at `run` values of `var`.
    fn cut(&self, nest: &Nest, var: Var, run: i64) -> Option<Nest> {
        let (mut ids, period) = (Vars::of(&nest.vars()), run * self.shard.extent);
        let round = ids.fresh(var.extent / period).filter(|_| var.extent % period == 0)?;
        if ids.contains(self.shard) {
            return None;
        }
        let position = Index::row_major(&[round, self.shard, Var { extent: run, ..var }]);
        let mut nest = nest.substituted(&Substitution::from_iter([(var, position)]));
        nest.outer.retain(|&var| var != self.shard);
        Some(nest)
    }

    /// Takes the nest, if its accesses agree with all those before.
    fn accept(&mut self, position: usize, nest: Nest, written: &FxHashSet<BufferId>) -> Option<()> {
        let is_cut = nest.indices().any(|index| index.vars().contains(self.shard));
        let mut owners = self.owners.clone();
        for (buffer, dtype, index, guard) in accesses(&nest).filter(|it| written.contains(&it.0)) {
            let run = match index.vars().contains(self.shard) {
                true => own_index(index, guard, self.shard)?.0,
                false if is_cut && nest.stores.iter().any(|it| it.buffer == buffer) => return None,
                false => 0,
            };
            let owner = Owner { run, dtype };
            (*owners.entry(buffer).or_insert(owner) == owner).then_some(())?;
        }
        (self.owners, self.nests[position]) = (owners, nest);
        Some(())
    }
}

pub fn accesses(nest: &Nest) -> impl Iterator<Item = (BufferId, DType, &Index, &[Bound])> {
    let stores =
        nest.stores.iter().map(|it| (it.buffer, nest.exprs.dtype(it.value), &it.index, &[][..]));
    stores.chain(nest.loads().map(|it| (it.buffer, it.dtype, &it.index, &it.guard[..])))
}

/// About how much memory the accesses reach in one shard.
pub fn touched_bytes<'a>(
    accesses: impl Iterator<Item = (BufferId, DType, &'a Index, &'a [Bound])>,
    shard: Var,
) -> usize {
    let touched = accesses.map(|(id, dtype, index, _)| {
        let vars = by_stride(index).into_iter().filter(|&var| var != shard).collect_vec();
        (id, points(&vars).saturating_mul(dtype.bytes() as i64) as usize)
    });
    touched.into_grouping_map().max().into_values().fold(0, usize::saturating_add)
}

/// If an access stays in its shard's runs: their length, and its position in them laid end to end.
pub fn own_index(index: &Index, guard: &[Bound], shard: Var) -> Option<(i64, Index)> {
    let run = scale_of(index, &Atom::Var(shard))?;
    let (period, unshifted) = (run * shard.extent, index.clone() - &(Index::from(shard) * run));
    // Where a guard holds, its part of the index has a narrower range than its terms say.
    let (mut rest, mut guarded) = (unshifted.clone(), 0);
    for bound in guard {
        if let Some((atom, own)) = bound.index.terms().first()
            && let Some(scale) = scale_of(&rest, atom).map(|scale| scale / own)
            && (1..run).contains(&scale)
        {
            rest = rest - &(bound.index.clone() * scale);
            guarded += (bound.limit - 1) * scale;
        }
    }
    let round = rest.div(period);
    let (low, high) = (rest - &(round.clone() * period)).range();
    (low >= 0 && high + guarded < run).then(|| (run, unshifted - &(round * (period - run))))
}

fn scale_of(index: &Index, atom: &Atom) -> Option<i64> {
    index.terms().iter().find(|term| term.0 == *atom && term.1 > 0).map(|term| term.1)
}
