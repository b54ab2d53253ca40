//! Copies an f32 product's right operand into the form that asynchronous products read: rounded to
//! TF32, with its summed axis along memory. The left one passes through registers instead.

use millstream_graph::{Comparison, DType, Direction};
use millstream_kernel::index::Index;

use super::problem::Problem;
use crate::nest::{Expr, Nest, Store, points};
use crate::schedule::Context;
use crate::schedule::gpu::tile::Operand;

/// Returns the nest that makes the copy, and makes `problem` read it.
pub fn copy_right(problem: &mut Problem, context: &mut Context) -> Nest {
    let nest = &mut problem.nest;
    let outer = [&problem.batch, &problem.n, &problem.k].map(|axis| &axis.0[..]).concat();
    let index = Index::row_major(&outer);
    let buffer = context.temporary(points(&outer) as usize * DType::F32.bytes());

    let (mut exprs, value) = (nest.exprs.clone(), problem.operands[1].value);
    let rounded = exprs.add(Expr::ReducePrecision { exponent_bits: 8, mantissa_bits: 10, value });
    // The cores would cut a NaN that has only low bits to an infinity.
    let equal = Comparison { direction: Direction::Eq, total_order: false };
    let is_number = exprs.add(Expr::Compare(equal, value, value));
    let nan = exprs.add(Expr::Constant(DType::F32, f32::NAN.to_bits().into()));
    let value = exprs.add(Expr::Select(is_number, rounded, nan));
    let stores = vec![Store { buffer, index: index.clone(), value }];
    let mut copy = Nest { outer, exprs, stores, ..nest.clone() }.pruned();
    copy.normalize();

    let copied = nest.exprs.add(Expr::load(buffer, DType::F32, index));
    problem.operands[1] = Operand::plain(copied, &problem.n, &problem.k);
    copy
}
