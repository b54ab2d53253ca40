//! Tells reports what each launch does of its op: its arithmetic, its traffic and its updates.

use itertools::Itertools;
use millstream_kernel::tensor::TensorOp;
use millstream_kernel::{Block, Inst, Kernel, Reg, Statement};
use rustc_hash::FxHashSet;

use crate::memory::Homes;
use crate::nest::BufferId;
use crate::plan::{Launch, Summary};
use crate::schedule::Job;
use crate::step::Step;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Arithmetic {
    None,
    Some,
    /// Multiply-adds in a loop that carries floats, or a matrix instruction.
    Products,
}

/// Which of an op's jobs do its arithmetic, where the others pad, pack or transform for them.
pub fn which_compute(jobs: &[Job]) -> Vec<bool> {
    if jobs.len() < 2 {
        return vec![true; jobs.len()];
    }
    let kinds = jobs.iter().map(|job| arithmetic(&job.kernel, &job.kernel.body, false));
    let kinds = kinds.collect_vec();
    kinds.iter().map(|kind| Some(kind) == kinds.iter().max()).collect()
}

fn arithmetic(kernel: &Kernel, block: &Block, is_summing: bool) -> Arithmetic {
    let is_float = |reg: &Reg| kernel.types[reg.0 as usize].scalar.is_float();
    let kinds = block.statements.iter().map(|statement| match statement {
        Statement::Let(reg, Inst::Fma(..)) if !is_float(reg) => Arithmetic::Products,
        Statement::Let(_, Inst::Fma(..) | Inst::LooseFma(..)) if is_summing => Arithmetic::Products,
        Statement::Tensor(
            TensorOp::Matrix { .. } | TensorOp::Multiply { .. } | TensorOp::MultiplyAsync { .. },
        ) => Arithmetic::Products,
        Statement::Let(reg, Inst::Fma(..) | Inst::LooseFma(..) | Inst::Binary(..))
            if is_float(reg) =>
        {
            Arithmetic::Some
        }
        Statement::For { carried, body, .. } | Statement::While { carried, body, .. } => {
            arithmetic(kernel, body, is_summing || carried.iter().any(|it| is_float(&it.current)))
        }
        Statement::If { then, otherwise, .. } => {
            arithmetic(kernel, then, is_summing).max(arithmetic(kernel, otherwise, is_summing))
        }
        _ => Arithmetic::None,
    });
    kinds.max().unwrap_or(Arithmetic::None)
}

/// Each launch's operations and bytes, if there are several. Those that compute share the
/// operations as they do the bytes. Buffers from `operands` on are temporaries.
pub fn own_work<'a>(
    whole: &Summary,
    launches: impl Iterator<Item = &'a Launch<BufferId>>,
    computes: &[bool],
    operands: usize,
    size: impl Fn(BufferId) -> u64,
) -> Vec<(u64, u64)> {
    if computes.len() < 2 {
        return Vec::new();
    }
    let bytes = launches.map(|launch| {
        let total = |is_operand: bool| {
            let buffers = launch.buffers.iter().filter(|id| (id.index() < operands) == is_operand);
            buffers.map(|&id| size(id)).fold(0, u64::saturating_add)
        };
        // An op may touch only a slice of an operand.
        total(true).min(whole.bytes).saturating_add(total(false))
    });
    let parts = bytes.zip(computes).map(|(bytes, &it)| (bytes, u128::from(bytes) * u128::from(it)));
    let parts = parts.collect_vec();
    let weights = parts.iter().map(|(_, weight)| weight).sum::<u128>().max(1);
    let share = |weight| (u128::from(whole.flops) * weight / weights) as u64;
    parts.into_iter().map(|(bytes, weight)| (share(weight), bytes)).collect()
}

/// The positions of the written buffers that were `filled` already. The others are added to that.
pub fn updated(
    buffers: &[BufferId],
    kernel: &Kernel,
    filled: &mut FxHashSet<BufferId>,
) -> Vec<usize> {
    let written = buffers.iter().zip(&kernel.buffers);
    written.positions(|(&id, buffer)| buffer.written && !filled.insert(id)).collect()
}

/// The buffers whose contents these steps start from.
pub fn filled_before(batch: &[Step], homes: &Homes) -> FxHashSet<BufferId> {
    let updated = batch.iter().flat_map(|step| &step.updates).map(|update| update.new);
    batch.iter().flat_map(Step::inputs).chain(updated).map(|id| homes.of(id)).collect()
}
