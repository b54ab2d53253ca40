//! Applies a scatter's updates in order, with lanes and tasks along the variables that never meet.

use itertools::Itertools;
use millstream_kernel::index::Var;
use millstream_kernel::{Builder, Scalar, scalar};

use super::vectors::Vectors;
use super::walk::{Loop, Tiling, each};
use crate::nest::Nest;
use crate::schedule::{Evaluator, Point};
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
    tasks: i64,
) -> u64 {
    let (scatter, signature) = (nest.scatter.as_ref().expect("a scatter"), evaluator.signature);
    let loops =
        nest.outer.iter().map(|&var| match vectors.outer.filter(|vector| vector.var == var) {
            Some(vector) => Loop { granule: NARROWEST_SHARE, ..vector },
            None => Loop::scalar(var),
        });
    let tiling = Tiling::new(loops.collect(), tasks);
    let groups = tiling.count() as u64;
    let task = b.group(Scalar::I64, if signature.is_generic() { u64::MAX } else { groups });

    // Batches go outside the updates, and windows inside them.
    let indices = nest.exprs.vars(scatter.valid);
    let (mut spans, windows): (Vec<_>, Vec<_>) = tiling
        .spans(b, signature, task)
        .into_iter()
        .partition(|span| indices.contains(span.over.var));
    // Windows that may overlap are in order, but the elements of one are apart, and can share a vector.
    let is_window = |var: Var| {
        vectors.outer.is_none()
            && scatter.ordered.last() == Some(&var)
            && var.extent >= SHORTEST_VECTOR
            && !indices.contains(var)
            && nest.stores.iter().all(|store| store.index.stride(var) == Some(1))
    };
    let ordered = scatter.ordered.iter().map(|&var| match is_window(var) {
        true => {
            let lanes = (cpu.vector_bytes as i64 / 4).min(1 << var.extent.ilog2());
            Loop { var, lanes: lanes as u16, granule: lanes, peeled: true }
        }
        false => Loop::scalar(var),
    });
    spans.extend(ordered.map(|over| over.whole(b, signature)));
    spans.extend(windows);
    each(b, signature, Point::default(), &spans, |b, mut point| {
        let valid = evaluator.value(b, &mut point, scatter.valid);
        let dtypes = nest.stores.iter().map(|store| nest.exprs.dtype(store.value)).collect_vec();
        let (mut olds, mut news, mut memories) = (Vec::new(), Vec::new(), Vec::new());
        for (store, &dtype) in nest.stores.iter().zip(&dtypes) {
            let memory = evaluator.memory(b, store.buffer, dtype);
            let old = evaluator.read(b, &mut point, memory, &store.index, None);
            olds.push(scalar::decode(b, dtype, old));
            news.push(evaluator.value(b, &mut point, store.value));
            memories.push(memory);
        }
        let combined = evaluator.combine(b, &scatter.combiner, dtypes[0], &olds, &news);
        for (position, store) in nest.stores.iter().enumerate() {
            let stored = scalar::encode(b, dtypes[position], combined[position]);
            evaluator.write(b, &mut point, memories[position], &store.index, stored, Some(valid));
        }
    });
    groups
}
