//! Proves that the lanes of a loop own what they write, so that they can run all its trips without
//! meeting. A lane is one value of a variable: a thread, a lane of a vector, or a shard.
//!
//! Lanes own a buffer if they take turns at runs of it, and every access stays in its own lane's
//! runs, whatever else its index depends on. A buffer that no access tells apart by lane is common:
//! each lane computes all of it alike. Anything else is refused, a neighbour's element included.

use millstream_graph::DType;
use millstream_kernel::index::{Atom, Bound, Index, Var};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::nest::{BufferId, Nest};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner {
    /// Lanes take turns to own this many elements. With zero, the buffer is common.
    pub run: i64,
    pub dtype: DType,
}

#[derive(Clone)]
pub struct Ownership {
    pub lane: Var,
    written: FxHashSet<BufferId>,
    /// For each written buffer that a nest so far has used.
    pub owners: FxHashMap<BufferId, Owner>,
}

impl Ownership {
    /// With none of the body's nests added yet.
    pub fn new(body: &[Nest], lane: Var) -> Self {
        let written = body.iter().flat_map(|nest| &nest.stores).map(|store| store.buffer).collect();
        Self { lane, written, owners: FxHashMap::default() }
    }

    pub fn of(body: &[Nest], lane: Var) -> Option<Self> {
        body.iter().try_fold(Self::new(body, lane), Self::with)
    }

    /// `None` unless the nest's accesses agree with all those before.
    pub fn with(mut self, nest: &Nest) -> Option<Self> {
        let has_lane = |index: &Index| index.vars().contains(self.lane);
        let differs_by_lane = nest.indices().any(has_lane);
        for access in accesses(nest).filter(|it| self.written.contains(&it.buffer)) {
            let run = match has_lane(access.index) {
                true => own_index(access.index, access.guard, self.lane)?.0,
                false if differs_by_lane && !access.is_load => return None,
                false => 0,
            };
            let owner = Owner { run, dtype: access.dtype };
            if *self.owners.entry(access.buffer).or_insert(owner) != owner {
                return None;
            }
        }
        Some(self)
    }
}

/// A load or a store.
pub struct Access<'a> {
    pub buffer: BufferId,
    pub dtype: DType,
    pub index: &'a Index,
    pub guard: &'a [Bound],
    pub is_load: bool,
}

pub fn accesses(nest: &Nest) -> impl Iterator<Item = Access<'_>> {
    let stores = nest.stores.iter().map(|store| {
        let (buffer, dtype) = (store.buffer, nest.exprs.dtype(store.value));
        Access { buffer, dtype, index: &store.index, guard: &[], is_load: false }
    });
    stores.chain(nest.loads().map(|load| {
        let (buffer, dtype) = (load.buffer, load.dtype);
        Access { buffer, dtype, index: &load.index, guard: &load.guard, is_load: true }
    }))
}

/// If an access stays in its lane's runs: their length, and its position in them laid end to end.
pub fn own_index(index: &Index, guard: &[Bound], lane: Var) -> Option<(i64, Index)> {
    let run = scale_of(index, &Atom::Var(lane))?;
    let (period, unshifted) = (run * lane.extent, index.clone() - &(Index::from(lane) * run));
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

pub fn scale_of(index: &Index, atom: &Atom) -> Option<i64> {
    index.terms().iter().find(|term| term.0 == *atom && term.1 > 0).map(|term| term.1)
}

/// A pointwise nest with its points counted by `layout`, in row-major order. Those along `own` are
/// written out, so that one lane has them all.
pub fn dealt_to_lanes(nest: &Nest, layout: &[Var], own: Var) -> Nest {
    let shape: Vec<_> = nest.outer.iter().map(|var| var.extent as usize).collect();
    let point = Index::row_major(layout).unflatten(&shape);
    let mut nest = nest.substituted(&nest.outer.iter().copied().zip(point).collect());
    nest.unroll(own);
    nest.outer = layout.iter().copied().filter(|&var| var != own && var.extent > 1).collect();
    nest
}
