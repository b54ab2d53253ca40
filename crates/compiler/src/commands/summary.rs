//! Describes commands, for people and for profiles.

use itertools::Itertools;
use millstream_graph::{Op, Origin};
use millstream_kernel::index::Var;

use crate::nest::{BufferId, Combiner, Expr, Nest, by_stride, points};
use crate::plan::Summary;
use crate::step::{Buffers, Step, Tensors};

/// A label names no more ops than this.
const NAMED_OPS: usize = 7;

pub fn of_nests(
    nests: &[Nest],
    steps: &[Step],
    actual: &[BufferId],
    buffers: &Buffers,
    with_text: bool,
) -> Summary {
    let bytes = nests.iter().map(|nest| bytes(nest, |id| buffers.bytes(actual[id.index()]))).sum();
    Summary { bytes, ..of_work(nests, steps, with_text) }
}

/// All but the bytes.
pub fn of_work(nests: &[Nest], steps: &[Step], with_text: bool) -> Summary {
    let mut label = label(&nests[0]);
    if nests.len() > 1 {
        label += &format!(" and {} more", nests.len() - 1);
    }
    Summary {
        label,
        origins: origins(steps),
        nests: if with_text { nests.iter().join("\n") } else { String::new() },
        flops: nests.iter().map(flops).fold(0, u64::saturating_add),
        ..Summary::default()
    }
}

pub fn of_call(op: &Op, inputs: &Tensors, outputs: &Tensors, step: &Step) -> Summary {
    let result = &outputs[0].1;
    let terms = match op {
        Op::Dot(dot) => dot.lhs_contract.iter().map(|&axis| inputs[0].1.shape[axis]).product(),
        Op::Convolution(convolution) => {
            inputs[1].1.elements() / inputs[1].1.shape[convolution.filter.batch]
        }
        _ => 0,
    };
    let products = match op {
        Op::Blas(blas) => blas.call.work(),
        _ => result.elements().saturating_mul(terms),
    };
    Summary {
        label: format!("{} {} -> {result}", op.name(), inputs.iter().map(|(_, ty)| ty).format(" ")),
        origins: origins(std::slice::from_ref(step)),
        flops: (products as u64).saturating_mul(2),
        bytes: inputs.iter().chain(outputs).map(|(_, ty)| ty.bytes() as u64).sum(),
        ..Summary::default()
    }
}

impl Summary {
    pub fn of_copy(bytes: usize) -> Self {
        Self { label: format!("copy {bytes} bytes"), bytes: 2 * bytes as u64, ..Self::default() }
    }

    pub fn of_await(bytes: usize) -> Self {
        Self { label: format!("wait for {bytes} bytes from other devices"), ..Self::default() }
    }

    /// The operations and the bytes that a profile should count for one call.
    pub fn work(&self) -> (u64, u64) {
        self.own_work.unwrap_or((self.flops, self.bytes))
    }

    /// The summary of one of the launches that together do this work. Each has an equal share.
    pub(super) fn part(&self, position: usize, count: usize) -> Self {
        let label = if count > 1 {
            format!("{} ({}/{count})", self.label, position + 1)
        } else {
            self.label.clone()
        };
        Self {
            label,
            flops: self.flops / count as u64,
            bytes: self.bytes / count as u64,
            ..self.clone()
        }
    }
}

fn origins(steps: &[Step]) -> Vec<Origin> {
    let known = steps
        .iter()
        .flat_map(|step| &step.origins)
        .filter(|origin| origin.name.is_some() || origin.source.is_some());
    known.unique_by(|origin| (&origin.name, &origin.source, &origin.caller)).cloned().collect()
}

pub fn label(nest: &Nest) -> String {
    let names = nest.exprs.iter().filter_map(|(_, expr)| match expr {
        Expr::Reduce(reduction) if matches!(reduction.combiner, Combiner::Products(_)) => {
            Some("dot")
        }
        Expr::Constant(..)
        | Expr::Load(_)
        | Expr::Reduced(..)
        | Expr::Index(..)
        | Expr::Within(_) => None,
        other => Some(other.name()),
    });
    let mut names =
        nest.scatter.iter().map(|_| "scatter").chain(names).unique().take(NAMED_OPS).join("+");
    if names.is_empty() {
        names = if nest.loads().next().is_some() { "copy" } else { "fill" }.into();
    }
    let extents =
        |vars: &[millstream_kernel::index::Var]| vars.iter().map(|var| var.extent).join(",");
    let dtype = nest.exprs.dtype(nest.stores[0].value);
    let inner = nest
        .stages()
        .into_iter()
        .map(|stage| extents(&stage.inner))
        .filter(|inner| !inner.is_empty());
    format!(
        "{names} {dtype}[{}]{}",
        extents(&nest.outer),
        inner.map(|inner| format!("/[{inner}]")).join("")
    )
}

fn flops(nest: &Nest) -> u64 {
    // Attention and epilogue reductions have reductions of reductions, and their products are nearly all the work.
    if nest.reductions().any(|(_, it)| it.operands.iter().any(|&id| nest.holds_reduction(id))) {
        let vars = nest.vars();
        let products =
            nest.reductions().filter(|(_, it)| it.operands.len() == 2 && it.initial.len() == 1);
        let terms = products.map(|(_, it)| {
            let used = |var: &Var| it.operands.iter().any(|&id| nest.exprs.vars(id).contains(*var));
            points(&vars.iter().copied().filter(used).collect_vec()) as u64
        });
        if let terms @ 1.. = terms.fold(0, u64::saturating_add) {
            return terms.saturating_mul(2);
        }
    }
    let stages = nest.stages().into_iter().map(|stage| {
        let exprs = nest.stage_exprs(&stage).into_iter().map(|id| match nest.exprs[id] {
            _ if !nest.exprs.dtype(id).is_float() || nest.exprs.vars(id).is_empty() => 0,
            Expr::Fma(..) => 2,
            Expr::Unary(..) | Expr::Binary(..) => 1,
            _ => 0,
        });
        let reduced =
            stage.reductions.iter().map(|&id| nest.exprs.reduction(id).operands.len() as u64);
        (points(&stage.inner) as u64).saturating_mul(exprs.chain(reduced).sum())
    });
    stages.fold(0, u64::saturating_add).saturating_mul(nest.rows() as u64)
}

/// What it loads and stores, with no byte of a buffer counted twice in either direction.
fn bytes(nest: &Nest, size: impl Fn(BufferId) -> usize) -> u64 {
    let loads = nest.loads().map(|load| ((load.buffer, false), &load.index, load.dtype));
    let stores = nest
        .stores
        .iter()
        .map(|store| ((store.buffer, true), &store.index, nest.exprs.dtype(store.value)));
    let touched = loads
        .chain(stores)
        .map(|(key, index, dtype)| (key, points(&by_stride(index)) as f64 * dtype.bytes() as f64));
    let totals = touched.into_grouping_map().sum();
    totals.into_iter().map(|((buffer, _), bytes)| (bytes as u64).min(size(buffer) as u64)).sum()
}
