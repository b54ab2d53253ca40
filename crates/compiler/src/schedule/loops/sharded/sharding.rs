//! Deals the points of a loop's nests to shards. One nest is cut first, and each other is cut to match
//! a buffer that it shares with those before. A nest that shares none is run whole by every shard.

use itertools::Itertools;
use millstream_kernel::index::{Atom, Index, Var, Vars};
use rustc_hash::FxHashMap;

use crate::nest::{BufferId, Nest, Substitution, by_stride, points};
use crate::schedule::loops::ownership::{Access, Owner, Ownership, accesses, scale_of};

pub struct Sharding {
    /// The nests may name it, though it is none of their loops.
    pub shard: Var,
    pub nests: Vec<Nest>,
    /// For each buffer that the loop writes.
    pub owners: FxHashMap<BufferId, Owner>,
}

impl Sharding {
    /// Cuts one variable of the nest at `seed`, and every other nest to match.
    pub fn new(body: &[Nest], seed: usize, var: Var, shards: i64) -> Option<Self> {
        let (shard, mut nests) = (Var { id: Var::LIMIT - 1, extent: shards }, body.to_vec());
        nests[seed] = cut(&body[seed], var, shard, var.extent / shards)?;
        let mut ownership = Ownership::new(body, shard).with(&nests[seed])?;

        let mut waiting = (0..body.len()).filter(|&position| position != seed).collect_vec();
        let linked = |ownership: &Ownership, position: usize| {
            accesses(&body[position]).find_map(|it| {
                Some((it.index, ownership.owners.get(&it.buffer).filter(|it| it.run > 0)?.run))
            })
        };
        while let Some((at, (index, run))) =
            waiting.iter().enumerate().find_map(|(at, &it)| Some((at, linked(&ownership, it)?)))
        {
            let position = waiting.remove(at);
            (ownership, nests[position]) = body[position].outer.iter().find_map(|&var| {
                let scale = scale_of(index, &Atom::Var(var)).filter(|scale| run % scale == 0)?;
                let cut = cut(&body[position], var, shard, run / scale)?;
                Some((ownership.clone().with(&cut)?, cut))
            })?;
        }
        let ownership = waiting.iter().map(|&it| &body[it]).try_fold(ownership, Ownership::with)?;
        Some(Self { shard, nests, owners: ownership.owners })
    }
}

/// The nest with the shards taking turns at `run` values of `var`.
fn cut(nest: &Nest, var: Var, shard: Var, run: i64) -> Option<Nest> {
    let (mut ids, period) = (Vars::of(&nest.vars()), run * shard.extent);
    let round = ids.fresh(var.extent / period).filter(|_| var.extent % period == 0)?;
    if ids.contains(shard) {
        return None;
    }
    let position = Index::row_major(&[round, shard, Var { extent: run, ..var }]);
    let mut nest = nest.substituted(&Substitution::from_iter([(var, position)]));
    nest.outer.retain(|&var| var != shard);
    Some(nest)
}

/// About how much memory the accesses reach in one shard.
pub fn touched_bytes<'a>(accesses: impl Iterator<Item = Access<'a>>, shard: Var) -> usize {
    let touched = accesses.map(|it| {
        let vars = by_stride(it.index).into_iter().filter(|&var| var != shard).collect_vec();
        (it.buffer, points(&vars).saturating_mul(it.dtype.bytes() as i64) as usize)
    });
    touched.into_grouping_map().max().into_values().fold(0, usize::saturating_add)
}
