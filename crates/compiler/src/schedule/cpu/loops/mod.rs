//! Schedules any nest on a CPU, as loops in the order of memory with one of them in vectors.

mod columns;
mod crowding;
mod fission;
mod full_vectors;
mod owners;
mod private;
mod rows;
mod runs;
mod scatter;
mod short_rows;
mod shuffles;
mod split;
mod transposing;
mod updates;
mod vectors;
mod walk;
mod widened;

use millstream_kernel::{Builder, Scalar};

use self::columns::Columns;
use self::rows::Rows;
use self::split::Chunked;
use self::vectors::Vectors;
use self::walk::Tiling;
use crate::nest::{Nest, Stage};
use crate::schedule::{Context, Evaluator, Job, Signature};
use crate::target::Cpu;

/// Work of fewer cycles than this is done sooner than another core can be told about it.
const PARALLEL_CYCLES: f64 = 7_000.0;
/// A shorter task would spend too much of its time being claimed.
const LEAST_TASK_CYCLES: f64 = 2_500.0;
/// Enough that a thread which falls behind has something to be relieved of.
const TASKS_A_THREAD: i64 = 16;

pub fn cycles(nest: &Nest, cpu: &Cpu) -> f64 {
    Vectors::choose(nest, &nest.stages(), cpu, false).cycles
}

pub fn schedule(nest: &Nest, cpu: &Cpu, context: &mut Context) -> Vec<Job> {
    let stages = nest.stages();
    let vectors = Vectors::choose(nest, &stages, cpu, context.generic);
    if let Some(nests) = rewrite(nest, &stages, &vectors, cpu, context) {
        return nests.iter().flat_map(|nest| schedule(nest, cpu, context)).collect();
    }
    let pieces = if vectors.cycles < PARALLEL_CYCLES {
        1
    } else {
        (vectors.cycles / LEAST_TASK_CYCLES) as i64
    };
    let tasks = if cpu.threads == 1 { 1 } else { pieces.min(cpu.threads as i64 * TASKS_A_THREAD) };

    let (mut b, signature) = (Builder::new(1), Signature::new(Scalar::I64, context.generic));
    let evaluator = Evaluator::new(nest, &signature);
    if nest.scatter.is_some() {
        let groups = scatter::emit(&mut b, nest, evaluator, (&vectors, cpu), tasks, context);
        return vec![signature.finish(b, groups)];
    }

    let columns = Columns::choose(nest, &stages, &vectors, cpu).filter(|_| !context.generic);
    let tiling = |tasks| match &columns {
        Some(columns) => columns.tiling(tasks),
        None => Tiling::new(shuffles::outer_loops(nest, &vectors), tasks),
    };
    let natural = columns.as_ref().map_or_else(|| tiling(pieces).count(), Columns::natural_tiles);
    let split = Chunked::choose(nest, &stages, &vectors, pieces, natural, context);
    let chunks = split.as_ref().map_or(1, |split| split.chunks.count());
    let outer = tiling((tasks / chunks).max(1));

    let groups = (outer.count() * chunks) as u64;
    let group = b.group(Scalar::I64, if context.generic { u64::MAX } else { groups });
    // Neighbouring groups, which tend to share a core, take neighbouring memory.
    let (tile, chunk) = match &split {
        None => (group, group),
        Some(_) => {
            let minor =
                signature.size(&mut b, if columns.is_some() { outer.count() } else { chunks });
            let (high, low) = (b.div(group, minor), b.rem(group, minor));
            if columns.is_some() { (low, high) } else { (high, low) }
        }
    };
    let spans = outer.spans(&mut b, &signature, tile);
    let rows = Rows::new(
        &mut b,
        nest,
        evaluator,
        &stages,
        &vectors,
        split.as_ref().map(|split| (split, chunk)),
    );
    match &columns {
        Some(columns) => columns.emit(&mut b, &rows, &outer, &spans),
        None => rows.emit(&mut b, &spans),
    }
    drop(rows);
    let mut jobs = vec![signature.finish(b, groups)];
    if let Some(Chunked { split, .. }) = split {
        // It is too small to gain from knowing its sizes, and is then one kernel for many shapes.
        let generic = std::mem::replace(&mut context.generic, true);
        jobs.extend(schedule(&split.total, cpu, context));
        context.generic = generic;
    }
    jobs
}

/// Other nests that do the same work sooner.
fn rewrite(
    nest: &Nest,
    stages: &[Stage],
    vectors: &Vectors,
    cpu: &Cpu,
    context: &mut Context,
) -> Option<Vec<Nest>> {
    if nest.scatter.is_some() {
        if let Some(nests) = widened::rewrite(nest, context) {
            return Some(nests.into());
        }
        // Private copies would change the order of a sum, so a scatter that suits owners never has them.
        return match owners::suit(nest) {
            true => owners::rewrite(nest, cpu).map(|owned| vec![owned]),
            false => private::rewrite(nest, cpu, context).map(Vec::from),
        };
    }
    if context.generic {
        return None;
    }
    let pair = transposing::with_transposed_copy(nest, stages, vectors, context)
        .or_else(|| fission::rewrite(nest, stages, vectors, context));
    pair.map(Vec::from).or_else(|| {
        let single = transposing::by_components(nest, cpu)
            .or_else(|| transposing::with_joined_rows(nest, cpu));
        let least = single.as_ref().map_or(vectors.cycles, |single| cycles(single, cpu));
        let filled = full_vectors::rewrite(nest, cpu)
            .filter(|nests| nests.iter().map(|nest| cycles(nest, cpu)).sum::<f64>() < least);
        filled.or(single.map(|single| vec![single]))
    })
}
