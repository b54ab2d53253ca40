//! Joins two nests into one, by expressing the variables of one in those of the other.

use itertools::Itertools;
use millstream_kernel::index::{Atom, Index, Var, Vars};

use super::NEST_LIMIT;
use crate::nest::{BufferId, Expr, Nest, Substitution, by_stride, distinct, points};
use crate::target::Machine;

/// A row of up to this many elements is still in cache when the next stage comes back to it.
const RESIDENT_ROW: i64 = 1 << 17;
/// A nest of up to this many points runs on one core or in one group anyway.
const SMALL_NEST: i64 = 1 << 13;

/// A variable with fewer values than this does not take a run of memory far from the next one.
const LONG_RUN: i64 = 16;

/// The least that a GPU writes to memory at once.
const SECTOR_BYTES: i64 = 32;
/// From this many elements on, a product's stores cost more than another launch.
const LARGE_RESULT: i64 = 1 << 20;

/// How much a nest dictates about its loops. Of two that join, the higher keeps its variables.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Pointwise,
    Rows,
    Contraction,
    /// A scan or a scatter, which joins nothing.
    Alone,
}

pub fn class(nest: &Nest) -> Class {
    if nest.scatter.is_some() || nest.is_scan() {
        Class::Alone
    } else if nest.is_pointwise() {
        Class::Pointwise
    } else if nest.contraction().is_some() {
        Class::Contraction
    } else {
        Class::Rows
    }
}

/// One nest that does the work of both, where `second` may load what `first` stores. It keeps all
/// their stores. `shared` is a buffer that both use, whose accesses say how their loops line up.
pub fn join(first: &Nest, second: &Nest, shared: BufferId, machine: &Machine) -> Option<Nest> {
    let classes = [class(first), class(second)];
    let (low, high) = (classes[0].min(classes[1]), classes[0].max(classes[1]));
    let too_large = first.exprs.len() + second.exprs.len() > NEST_LIMIT;
    if too_large || high == Class::Alone || high == Class::Contraction && low != Class::Pointwise {
        return None;
    }
    let first_hosts = (classes[0], first.rows()) >= (classes[1], second.rows());
    let (host, guest) = if first_hosts { (first, second) } else { (second, first) };
    let (host, mapping) = line_up(host, guest, shared)?;
    let joined = match first_hosts {
        true => forward(host.clone(), second, &mapping)?,
        false => forward(first.substituted(&mapping), &host, &Substitution::default())?,
    };
    let joined = Nest { outer: host.outer, ..joined };

    let buffers = joined.loads().map(|load| load.buffer);
    let buffers = distinct(buffers.chain(joined.stores.iter().map(|store| store.buffer))).len();
    let sound = match high {
        Class::Contraction => {
            let is_scattered = matches!(machine, Machine::Gpu(_))
                && joined.rows() >= LARGE_RESULT
                && has_broken_runs(&joined)
                && ![first, second].into_iter().any(has_broken_runs);
            class(&joined) == Class::Contraction && !is_scattered
        }
        Class::Rows => {
            let is_crossed = matches!(machine, Machine::Cpu(_))
                && directions(&joined) > directions(first).max(directions(second)).max(1);
            !is_crossed
                && (passes(&joined) <= passes(first).max(passes(second))
                    || keeps_rows_close(&joined, machine))
        }
        _ => true,
    };
    (sound && buffers < machine.max_buffers()).then_some(joined)
}

/// Whether a product's rows and columns take turns in memory so often that a GPU's threads, which run
/// along one of them, would each write a part of a sector.
fn has_broken_runs(nest: &Nest) -> bool {
    let Some(product) = nest.contraction() else { return false };
    nest.stores.iter().any(|store| {
        let vars = by_stride(&store.index);
        let sides = [&product.m, &product.n];
        let side = sides.into_iter().find(|side| vars.last().is_some_and(|it| side.contains(it)));
        side.is_some_and(|side| {
            let run = vars.iter().rev().take_while(|var| side.contains(var)).copied().collect_vec();
            let bytes = points(&run) * nest.exprs.dtype(store.value).bytes() as i64;
            run.len() < side.len() && bytes < SECTOR_BYTES
        })
    })
}

/// Adds `consumer` to `producer`, with each load of a value that the producer stores replaced by
/// that value. It fails if such a load is at any other point than the store.
fn forward(mut producer: Nest, consumer: &Nest, mapping: &Substitution) -> Option<Nest> {
    let (mut exact, stores) = (true, &producer.stores);
    let imported =
        producer.exprs.import(&consumer.exprs, &consumer.roots(), mapping, |exprs, expr| {
            if let Expr::Load(load) = &expr
                && let Ok(stored) =
                    stores.iter().filter(|store| store.buffer == load.buffer).at_most_one()
                && stored.is_none_or(|store| {
                    store.index == load.index
                        && load.guard.is_empty()
                        && exprs.dtype(store.value) == load.dtype
                })
            {
                return stored.map_or_else(|| exprs.add(expr), |store| store.value);
            }
            exact &= !matches!(expr, Expr::Load(_));
            exprs.add(expr)
        });
    let added =
        consumer.stores.iter().map(|store| imported.store(&producer.exprs, store)).collect_vec();
    producer.stores.extend(added);
    exact.then_some(producer)
}

/// The guest's variables in terms of the host's, which may have to be split for it.
fn line_up(host: &Nest, guest: &Nest, shared: BufferId) -> Option<(Nest, Substitution)> {
    let guest_index = widest_access(guest, shared)?;
    let mut host = host.clone();
    let mut mapping = loop {
        let host_index = widest_access(&host, shared)?;
        let Some(mapping) = invert(guest_index, host_index) else {
            // Accesses that cover only part of the buffer line up if the loops are the same.
            let extents = |nest: &Nest| nest.outer.iter().map(|var| var.extent).collect_vec();
            let same = extents(&host) == extents(guest) && !host.outer.is_empty();
            let pairs = guest.outer.iter().zip(&host.outer).map(|(&var, &own)| (var, own.into()));
            break same.then(|| pairs.collect())?;
        };
        let mut images = by_stride(guest_index).into_iter().map(|var| mapping.get(var));
        match images.find(|image| !image.is_affine()) {
            None => break mapping,
            Some(image) => {
                let (var, fine) = host.division_in(&image)?;
                host.split(var, fine).then_some(())?;
            }
        }
    };

    let (host_vars, outer) = (host.vars(), Vars::of(&host.outer));
    let (named, others): (Vec<Var>, Vec<Var>) =
        guest.vars().into_iter().partition(|&var| mapping.names(var));
    let image = |vars: &[Var]| Vars::of(&mapping.loops(vars));
    let covered = image(&named);
    let fits = match class(guest) {
        Class::Pointwise if others.is_empty() => outer.without(covered).is_empty(),
        Class::Pointwise => covered == outer && class(&host) == Class::Rows,
        _ => guest.outer.iter().all(|&var| mapping.names(var)) && image(&guest.outer) == outer,
    };
    if !fits {
        return None;
    }
    // The guest's other loops become inner ones: the host's own, where it has one as long.
    let (mut ids, mut taken) = (Vars::of(&host_vars), covered.union(outer));
    for var in others {
        let free = host_vars.iter().find(|own| own.extent == var.extent && !taken.contains(**own));
        let own = free.copied().or_else(|| ids.fresh(var.extent))?;
        taken = taken.union(Vars::of(&[own]));
        mapping.insert(var, own.into());
    }
    Some((host, mapping))
}

fn widest_access(nest: &Nest, buffer: BufferId) -> Option<&Index> {
    let stores =
        nest.stores.iter().filter(|store| store.buffer == buffer).map(|store| &store.index);
    let loads = nest.loads().filter(|load| load.buffer == buffer).map(|load| &load.index);
    stores.chain(loads).max_by_key(|index| dense_extent(index))
}

/// How many elements an index covers, if it reaches each of the first so many exactly once.
pub fn dense_extent(index: &Index) -> Option<i64> {
    let mut terms = index.terms().iter().sorted_by_key(|(_, scale)| *scale);
    let extent = terms.try_fold(1, |stride, (atom, scale)| match atom {
        Atom::Var(var) if *scale == stride => Some(stride * var.extent),
        _ => None,
    });
    extent.filter(|_| index.offset() == 0)
}

/// The values of a dense index's variables at which it equals `position`.
pub fn solve(dense: &Index, position: &Index) -> Substitution {
    let vars = by_stride(dense);
    let shape = vars.iter().map(|var| var.extent as usize).collect_vec();
    vars.into_iter().zip(position.unflatten(&shape)).collect()
}

fn invert(guest: &Index, host: &Index) -> Option<Substitution> {
    (dense_extent(guest)? == dense_extent(host)?).then(|| solve(guest, host))
}

/// How many variables a nest's large arrays run along. Lanes can follow only one, so the sums of a
/// matrix's rows and of its columns are many times faster apart.
fn directions(nest: &Nest) -> usize {
    let orders = nest.accesses().map(|(index, _)| by_stride(index));
    let large = orders.filter(|vars| points(vars) > SMALL_NEST).collect_vec();
    let largest = large.iter().map(|vars| points(vars)).max();
    let whole = large.iter().filter(|vars| Some(points(vars)) == largest);
    let fastest = whole.filter_map(|vars| vars.iter().rfind(|var| var.extent >= LONG_RUN));
    fastest.sorted().dedup().count()
}

fn passes(nest: &Nest) -> usize {
    nest.stages().iter().filter(|stage| !stage.inner.is_empty()).count()
}

/// Whether going over each row several times is cheap, and leaves enough rows to run side by side.
fn keeps_rows_close(nest: &Nest, machine: &Machine) -> bool {
    let stages = nest.stages();
    let row = stages.iter().map(|stage| points(&stage.inner)).max().unwrap_or(1);
    if row.saturating_mul(nest.rows()) <= SMALL_NEST {
        return true;
    }
    let is_contiguous = |inner: &[Var]| {
        let whole = Vars::of(inner).union(Vars::of(&nest.outer));
        let mut accesses = nest.accesses().filter(|(index, _)| index.vars() == whole);
        let run = |index: &Index, var: &Var| {
            index.stride(*var) == Some(1) && (var.extent >= LONG_RUN || inner.len() == 1)
        };
        inner.is_empty() || accesses.all(|(index, _)| inner.iter().any(|var| run(index, var)))
    };
    let enough_rows = match machine {
        Machine::Cpu(_) => nest.rows() >= 8 || row <= RESIDENT_ROW / 4,
        Machine::Gpu(gpu) => nest.rows() >= gpu.multiprocessors as i64 / 4 || row <= SMALL_NEST,
    };
    row <= RESIDENT_ROW && enough_rows && stages.iter().all(|stage| is_contiguous(&stage.inner))
}
