//! Runs a whole loop as one launch, where its work is independent along an axis: the batch of a
//! recurrent layer, or of anything under `vmap`.
//!
//! Each task takes a shard of that axis through all the trips, with its state in its own scratch
//! memory. So cores neither wait for each other nor pass cache lines until the loop ends. On a GPU, a
//! task is a group, and its scratch memory is shared memory.

mod on_cpu;
mod on_gpu;
mod pieces;
mod sharding;

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::index::{Data, Index, Var, Vars};
use millstream_kernel::{Builder, Scalar};
use rustc_hash::FxHashMap;

use self::pieces::{Memories, Piece, SHARD, private, public};
use self::sharding::Sharding;
use super::ownership::{Owner, accesses, own_index};
use crate::nest::{BufferId, Expr, Exprs, Nest, Substitution, points};
use crate::schedule::{Context, Job, Signature};
use crate::step::Buffers;
use crate::target::Machine;

/// A shard first takes in its state and packs what does not change, which fewer trips would not repay.
const FEWEST_TRIPS: u64 = 4;
/// All of a body becomes one function, which one thread compiles.
const MOST_EXPRS: usize = 3_000;

pub struct ShardedLoop {
    sharding: Sharding,
    /// Of the buffers that the loop writes.
    bytes: FxHashMap<BufferId, usize>,
    /// As one task sees it.
    machine: Machine,
}

impl ShardedLoop {
    /// Each way to shard a loop's body.
    pub fn ways(body: &[Nest], buffers: &Buffers, machine: &Machine) -> Vec<Self> {
        let work = |nest: &Nest| points(&nest.vars()).saturating_mul(nest.exprs.len() as i64);
        let needs_launch = |nest: &Nest| {
            nest.scatter.is_some() || nest.has_epilogue_reduction() || nest.attention().is_some()
        };
        let is_suited = !body.iter().any(needs_launch)
            && body.iter().map(|nest| nest.exprs.len()).sum::<usize>() <= MOST_EXPRS;
        let Some(seed) = body.iter().position_max_by_key(|nest| work(nest)).filter(|_| is_suited)
        else {
            return Vec::new();
        };
        let cuts = body[seed].outer.iter().flat_map(|&var| {
            let cut = move |count| Sharding::new(body, seed, var, count);
            match machine {
                Machine::Cpu(_) => on_cpu::shard_counts(var.extent).map_while(cut).collect_vec(),
                Machine::Gpu(_) => on_gpu::shard_counts(var.extent).filter_map(cut).collect(),
            }
        });
        let ways = cuts.map(|sharding| {
            let bytes = sharding.owners.keys().map(|&id| (id, buffers.bytes(id))).collect();
            let machine = match machine {
                Machine::Cpu(cpu) => Machine::Cpu(on_cpu::for_a_task(cpu)),
                Machine::Gpu(gpu) => Machine::Gpu(on_gpu::for_a_task(gpu)),
            };
            Self { sharding, bytes, machine }
        });
        let fits = |way: &Self| match machine {
            Machine::Cpu(cpu) => on_cpu::fits(way, cpu),
            Machine::Gpu(gpu) => on_gpu::fits(way, gpu),
        };
        ways.filter(fits).collect()
    }

    /// The fastest way, if it beats making the body's `launches` in each trip.
    pub fn best(
        ways: Vec<Self>,
        (body, launches): (&[Nest], usize),
        trips: u64,
        machine: &Machine,
    ) -> Option<Self> {
        match machine {
            _ if trips < FEWEST_TRIPS => None,
            Machine::Cpu(cpu) => on_cpu::best(ways, body, trips, cpu),
            Machine::Gpu(gpu) => on_gpu::best(ways, body, launches, gpu),
        }
    }

    /// The buffers that every shard reads at the start, and the first writes at the end.
    pub fn common_buffers(&self) -> impl Iterator<Item = BufferId> {
        self.sharding.owners.iter().filter(|(_, owner)| owner.run == 0).map(|(&id, _)| id).sorted()
    }

    /// `start` gives the buffer that holds each carried buffer's first value, and `None` for a
    /// buffer that only passes values along within a trip.
    pub fn job(&self, trips: i64, start: impl Fn(BufferId) -> Option<BufferId>) -> Option<Job> {
        let Sharding { shard, nests, owners } = &self.sharding;
        let carried = owners.keys().copied().sorted().filter(|&id| self.is_private(id));
        let carried = carried.filter_map(|id| Some((id, start(id)?))).collect_vec();
        let (common, own): (Vec<_>, Vec<_>) =
            carried.iter().map(|it| it.0).partition(|id| owners[id].run == 0);
        let leaving = |ids: Vec<BufferId>| ids.iter().map(|&id| self.transfer(id, None)).collect();
        let parts: [Vec<Nest>; 4] = [
            carried.iter().map(|&(id, from)| self.transfer(id, Some(from))).collect(),
            nests.iter().map(|nest| self.for_a_task(nest)).collect(),
            leaving(own),
            leaving(common),
        ];

        let (mut b, index) = match &self.machine {
            Machine::Cpu(_) => (Builder::new(1), Scalar::I64),
            Machine::Gpu(gpu) => (gpu.builder(gpu.group_threads()), Scalar::I32),
        };
        let signature = Signature::new(index, false);
        let mut memories = Memories::new(self, &signature);
        let [entering, body, leaving, leaving_common] = parts.map(|nests| {
            let pieces = nests.iter().map(|nest| memories.pieces(&mut b, nest));
            pieces.collect::<Option<Vec<_>>>().map(|all| all.into_iter().flatten().collect_vec())
        });
        let (before, body): (Vec<_>, Vec<_>) = body?.into_iter().partition(|it| it.is_invariant);

        let (number, first) = (b.group(Scalar::I32, shard.extent as u64), b.zero(index));
        let holder = memories.of_buffer(&mut b, SHARD, Scalar::I32)?;
        b.store(holder, first, number, None);
        b.barrier();
        let run =
            |b: &mut Builder, pieces: &[Piece]| pieces.iter().for_each(|it| it.emit(b, index));
        run(&mut b, &entering?);
        run(&mut b, &before);
        b.repeat(if trips < 1 << 30 { index } else { Scalar::I64 }, trips, &[], |b, _, _| {
            run(b, &body);
            Vec::new()
        });
        run(&mut b, &leaving?);
        let (leads, leaving_common) = (b.eq_int(number, 0), leaving_common?);
        b.if_then(leads, |b| run(b, &leaving_common));
        Some(signature.finish(b, shard.extent as u64)).filter(|job| match &self.machine {
            Machine::Cpu(_) => true,
            Machine::Gpu(gpu) => on_gpu::can_launch(job, gpu),
        })
    }

    /// Whether each task has its part of a buffer in scratch memory. Stacks stay where they are.
    fn is_private(&self, id: BufferId) -> bool {
        let Some(&Owner { run, dtype }) = self.sharding.owners.get(&id) else { return false };
        let period = (run * self.sharding.shard.extent) as usize * dtype.bytes();
        let mut uses = self.sharding.nests.iter().flat_map(accesses).filter(|it| it.buffer == id);
        let is_wanted = match &self.machine {
            Machine::Cpu(_) => uses.all(|it| it.index.is_affine()),
            Machine::Gpu(_) => self.private_bytes(id) <= on_gpu::LARGEST_PRIVATE,
        };
        run == 0 || self.bytes[&id].is_multiple_of(period) && is_wanted
    }

    fn private_bytes(&self, id: BufferId) -> usize {
        let shards =
            if self.sharding.owners[&id].run == 0 { 1 } else { self.sharding.shard.extent };
        self.bytes[&id] / shards as usize
    }

    fn all_private_bytes(&self) -> usize {
        let private = self.sharding.owners.keys().filter(|&&id| self.is_private(id));
        private.map(|&id| self.private_bytes(id)).sum()
    }

    /// The nest over buffers that count from zero, what those stand for, and its context.
    fn numbered(&self, nest: &Nest) -> (Nest, Vec<BufferId>, Context) {
        let ids = accesses(nest).map(|it| it.buffer).unique().collect_vec();
        let number = |id| ids.iter().position(|&own| own == id).expect("each is listed");
        let stays = |&id: &BufferId| !self.sharding.owners.contains_key(&public(id));
        let context = Context::new(ids.iter().map(stays).collect(), false);
        (nest.with_buffers(|id| BufferId(number(id) as u32)), ids, context)
    }

    /// The nest over a task's private buffers.
    fn for_a_task(&self, nest: &Nest) -> Nest {
        let relocate = |buffer: &mut BufferId, index: &mut Index, guard: &[_]| {
            if self.is_private(*buffer) {
                *buffer = private(*buffer);
                if let Some((_, own)) = own_index(index, guard, self.sharding.shard) {
                    *index = own;
                }
            }
        };
        let mut nest = nest.rewritten(&Substitution::default(), |exprs, mut expr| {
            if let Expr::Load(load) = &mut expr {
                relocate(&mut load.buffer, &mut load.index, &load.guard);
            }
            exprs.add(expr)
        });
        nest.stores.iter_mut().for_each(|store| relocate(&mut store.buffer, &mut store.index, &[]));
        self.with_shard_loaded(&nest)
    }

    /// Copies a task's part of a buffer into scratch memory `from` a buffer, or else back.
    fn transfer(&self, id: BufferId, from: Option<BufferId>) -> Nest {
        let Owner { run, dtype } = self.sharding.owners[&id];
        let elements = (self.private_bytes(id) / dtype.bytes()) as i64;
        let within = Var { id: 1, extent: if run == 0 { elements } else { run } };
        let round = Var { id: 0, extent: elements / within.extent };
        let inside = (private(id), Index::row_major(&[round, within]));
        let outside = match run {
            0 => inside.1.clone(),
            _ => Index::row_major(&[round, self.sharding.shard, within]),
        };
        let (source, target) = match from {
            Some(from) => ((from, outside), inside),
            None => (inside, (id, outside)),
        };
        self.with_shard_loaded(&Nest::copy(&[round, within], dtype, source, target))
    }

    fn with_shard_loaded(&self, nest: &Nest) -> Nest {
        let (mut exprs, shard) = (Exprs::default(), self.sharding.shard);
        let id = exprs.add(Expr::load(SHARD, DType::I32, 0.into())).0;
        let number = Data { id, max: shard.extent - 1, vars: Vars::default() };
        let substitution = Substitution::from_iter([(shard, number.into())]);
        let imported = exprs.import(&nest.exprs, &nest.roots(), &substitution, Exprs::add);
        let stores = nest.stores.iter().map(|store| imported.store(&exprs, store)).collect();
        let mut nest = Nest { exprs, outer: nest.outer.clone(), stores, scatter: None };
        nest.normalize();
        nest
    }
}
