//! Applies a scatter's updates in order, with lanes and tasks along the variables that never meet.

use itertools::Itertools;
use millstream_kernel::index::Var;
use millstream_kernel::{Builder, Scalar};

use super::crowding::Crowding;
use super::runs::Runs;
use super::updates::Updates;
use super::vectors::Vectors;
use super::walk::{Loop, Tiling, each};
use crate::nest::Nest;
use crate::schedule::{Context, Evaluator, Point};
use crate::target::Cpu;

/// A task's share of a window, so that two tasks seldom write to one cache line.
const NARROWEST_SHARE: i64 = 128;
const SHORTEST_VECTOR: i64 = 8;

/// Returns the number of tasks.
pub fn emit(
    b: &mut Builder,
    nest: &Nest,
    evaluator: Evaluator,
    (vectors, cpu): (&Vectors, &Cpu),
    mut tasks: i64,
    context: &mut Context,
) -> u64 {
    let (scatter, signature) = (nest.scatter.as_ref().expect("a scatter"), evaluator.signature);
    let indices = nest.exprs.vars(scatter.valid);
    // Windows that may overlap are in order, but the elements of one are apart, and can share a vector.
    let along = scatter.ordered.last().copied().filter(|&var| {
        vectors.outer.is_none()
            && var.extent >= SHORTEST_VECTOR
            && !indices.contains(var)
            && nest.stores.iter().all(|store| store.index.stride(var) == Some(1))
    });
    let crowding = Crowding::of(nest, along);
    let is_batch =
        |var: Var| indices.contains(var) || crowding.as_ref().is_some_and(|it| it.varies_with(var));
    let loops = nest.outer.iter().map(|&var| {
        // Each batch has counters of its own, so two cannot share a vector.
        match vectors.outer.filter(|it| it.var == var && !(crowding.is_some() && is_batch(var))) {
            Some(vector) => Loop { granule: NARROWEST_SHARE, ..vector },
            None => Loop::scalar(var),
        }
    });
    if let Some(crowding) = &crowding {
        // All the tasks' counters together take no more memory than the tensor.
        tasks = tasks.min(4 * scatter.elements as i64 / crowding.counters()).max(1);
    }
    let tiling = Tiling::new(loops.collect(), tasks);
    let groups = tiling.count() as u64;
    let task = b.group(Scalar::I64, if signature.is_generic() { u64::MAX } else { groups });

    // Batches go outside the updates, and windows inside them.
    let (batches, mut window): (Vec<_>, Vec<_>) =
        tiling.spans(b, signature, task).into_iter().partition(|span| is_batch(span.over.var));
    if let Some(var) = along {
        let lanes = (cpu.vector_bytes as i64 / 4).min(1 << var.extent.ilog2());
        let vector = Loop { var, lanes: lanes as u16, granule: lanes, peeled: true };
        window.insert(0, vector.whole(b, signature));
    }
    let sites = scatter.ordered.iter().filter(|&&var| Some(var) != along);
    let sites = sites.map(|&var| Loop::scalar(var).whole(b, signature)).collect_vec();
    // A branch skips a dropped update, since few are. Owners rely on it to leave others' counters alone.
    let skips = batches.iter().all(|span| span.over.lanes == 1);
    let runs = Runs::of(nest, cpu).filter(|_| skips && window.is_empty());
    let updates = Updates { nest, scatter, evaluator, sites, window, skips, runs };
    let crowding = crowding.map(|it| (it.temporaries(tiling.count(), context), it));
    each(b, signature, Point::default(), &batches, |b, batch| match &crowding {
        Some((temporaries, crowding)) => crowding.emit(b, &updates, &batch, (task, *temporaries)),
        None => {
            updates.walk(b, &batch, &[], &|b, site, total, _| {
                updates.apply(b, site, total);
                Vec::new()
            });
        }
    });
    groups
}
