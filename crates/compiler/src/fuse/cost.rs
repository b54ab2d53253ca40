//! Estimates a nest's time, in units of one simple operation on one element.

use itertools::Itertools;
use millstream_graph::UnaryOp;
use millstream_kernel::index::{Var, Vars};
use rustc_hash::FxHashMap;

use super::Rules;
use super::tidy::TINY_LOOP;
use crate::nest::{Expr, ExprId, Nest, by_stride, points};
use crate::target::Machine;

pub fn cost(nest: &Nest, rules: &Rules) -> f64 {
    if nest.stores.is_empty() {
        return 0.0;
    }
    let launch = match rules.machine {
        Machine::Cpu(_) => 4e3,
        Machine::Gpu(_) => 1e6,
    };
    launch + arithmetic(nest, rules.machine) + traffic(nest, rules)
}

fn arithmetic(nest: &Nest, machine: &Machine) -> f64 {
    // An expression that the innermost loop does not change runs once for that loop on a CPU, in a
    // whole vector's time, and once for the few points of a thread on a GPU.
    let hoisted = |innermost: f64| match machine {
        Machine::Cpu(cpu) => innermost.min(cpu.vector_bytes as f64 / 4.0),
        Machine::Gpu(_) => innermost / 4.0,
    };
    // It runs at each point of the other loops around it, except those that will be unrolled.
    let runs = |loops: &[Var], used: Vars| -> f64 {
        let counted = loops.iter().filter(|var| var.extent > TINY_LOOP || used.contains(**var));
        let mut factors = counted.map(|var| (var.extent as f64, used.contains(*var))).collect_vec();
        if let Some((innermost, false)) = factors.last_mut() {
            *innermost = hoisted(*innermost);
        }
        factors.into_iter().map(|(factor, _)| factor).product()
    };
    let mut total = 0.0;
    for stage in nest.stages() {
        let inner = Vars::of(&stage.inner);
        for id in nest.stage_exprs(&stage) {
            let used = nest.exprs.vars(id);
            let times = match used.meets(inner) {
                _ if used.is_empty() => 1.0,
                true => {
                    runs(&nest.outer, used).max(nest.rows() as f64 / TINY_LOOP as f64)
                        * points(&stage.inner) as f64
                }
                false => runs(&nest.outer, used),
            };
            total += instructions(nest, id, machine) as f64 * times;
        }
    }
    total
}

/// A GPU with tensor cores also has approximations that are good enough for 16-bit results.
fn instructions(nest: &Nest, id: ExprId, machine: &Machine) -> i64 {
    let (usual, dtype) = (nest.exprs[id].cost(), nest.exprs.dtype(id));
    let is_approximated = matches!(machine, Machine::Gpu(gpu) if gpu.tensor_cores.is_some())
        && dtype.is_float()
        && dtype.bits() == 16;
    match nest.exprs[id] {
        Expr::Unary(UnaryOp::Exp | UnaryOp::Logistic, _) if is_approximated => 6,
        Expr::Unary(UnaryOp::Erfc, _) if is_approximated => 22,
        _ => usual,
    }
}

fn traffic(nest: &Nest, rules: &Rules) -> f64 {
    let stores =
        nest.stores.iter().map(|store| (store.buffer, &store.index, nest.exprs.dtype(store.value)));
    let mut touched = FxHashMap::default();
    for (buffer, index, dtype) in
        nest.loads().map(|load| (load.buffer, &load.index, load.dtype)).chain(stores)
    {
        let used = index.vars();
        let vars = if index.is_affine() { by_stride(index) } else { nest.vars() };
        let elements = points(&vars.into_iter().filter(|&var| used.contains(var)).collect_vec());
        *touched.entry(buffer).or_insert(0.0) += elements as f64 * dtype.bytes() as f64;
    }
    let costs = touched.into_iter().map(|(buffer, bytes)| {
        let size = rules.buffers.bytes(buffer);
        let per_byte = match rules.machine {
            Machine::Cpu(cpu) if size <= cpu.l2_bytes / 4 => 0.75,
            Machine::Cpu(cpu) if size <= cpu.l2_bytes * 8 => 4.0,
            _ => 8.0,
        };
        (buffer, per_byte * bytes.min(size as f64))
    });
    // In a fixed order, so that rounding cannot make two compiles decide differently.
    costs.sorted_by_key(|(buffer, _)| *buffer).map(|(_, cost)| cost).sum()
}
