//! Factorisations and solves of small real matrices, each in one launch.
//!
//! A team of threads holds a matrix in registers or shared memory from its first step to its last. A
//! matrix's results do not depend on the others in its batch. Larger matrices come here as the
//! blocks that `composites/matrices` splits them into.

mod cholesky;
mod jacobi;
mod lu;
mod rows;
mod solve;

use millstream_graph::{DType, MatrixOp, TensorType};
use millstream_kernel::{Builder, Memory, Reg, Scalar, scalar};

use self::cholesky::Cholesky;
use self::jacobi::Jacobi;
use self::lu::Lu;
use self::solve::Solve;
use super::part::{Group, Part, Size, div_rem};
use super::team::Teams;
use crate::nest::{BufferId, Nest};
use crate::schedule::div_ceil;
use crate::target::Gpu;

/// Eliminating this many rows takes so few steps that a loop, which fuses with its neighbours, is as fast.
const FEW_ROWS: i64 = 8;

/// What one team does.
trait Algorithm {
    /// A power of two.
    fn threads(&self) -> i64;

    /// The teams that share a matrix.
    fn parts(&self) -> i64 {
        1
    }

    /// What a team keeps in shared memory, in the matrix's elements.
    fn shared_elements(&self) -> i64;

    /// The words of scratch that each thread needs, to join values with its team.
    fn joined_words(&self, _element: Scalar) -> i64 {
        0
    }

    fn emit(&self, b: &mut Builder, team: &Team);
}

/// The op's inputs and then its results are the first buffers.
pub struct SmallMatrices {
    algorithm: Box<dyn Algorithm>,
    element: Scalar,
    index: Scalar,
    inputs: usize,
    /// The matrices times the parts of each.
    items: i64,
    teams: Teams,
    /// Its kernel evaluates nothing.
    nothing: Nest,
}

impl SmallMatrices {
    /// `None` if the matrices do not fit.
    pub fn new(op: MatrixOp, inputs: &[&TensorType], gpu: &Gpu) -> Option<Self> {
        let (first, last) = (inputs[0], inputs[inputs.len() - 1]);
        if !matches!(first.dtype, DType::F32 | DType::F64) || last.elements() == 0 {
            return None;
        }
        let sides = |ty: &TensorType| [2, 1].map(|back| ty.shape[ty.rank() - back] as i64);
        let (element, [rows, columns]) = (scalar::storage(first.dtype), sides(first));
        let count = first.elements() as i64 / (rows * columns).max(1);
        let algorithm: Box<dyn Algorithm> = match op {
            MatrixOp::Eigh { lower } => Box::new(Jacobi::new(rows, lower, true, gpu)?),
            MatrixOp::Eigvalsh { lower } => Box::new(Jacobi::new(rows, lower, false, gpu)?),
            _ if rows <= FEW_ROWS => return None,
            MatrixOp::Lu => Box::new(Lu::new(rows, columns, element)?),
            MatrixOp::Cholesky { lower: false } => Box::new(Cholesky::new(rows, element)?),
            MatrixOp::TriangularSolve { .. } => Box::new(Solve::new(op, count, sides(last), gpu)?),
            _ => return None,
        };
        let size = algorithm.threads();
        let teams = Teams { size, width: (gpu.group_threads() / size).max(1), adjacent: true };
        let shared_bytes = teams.width * algorithm.shared_elements() * element.bytes() as i64
            + 4 * teams.threads() * algorithm.joined_words(element);
        // Each array in shared memory starts at a multiple of 64 bytes.
        let fits = size <= gpu.max_threads as i64 && shared_bytes + 256 <= gpu.shared_bytes as i64;
        let is_wide = first.elements().max(last.elements()) >= 1 << 30;
        fits.then(|| Self {
            items: count * algorithm.parts(),
            algorithm,
            element,
            index: if is_wide { Scalar::I64 } else { Scalar::I32 },
            inputs: inputs.len(),
            teams,
            nothing: Nest::default(),
        })
    }
}

impl Part for SmallMatrices {
    fn nest(&self) -> &Nest {
        &self.nothing
    }

    fn index(&self) -> Scalar {
        self.index
    }

    fn size(&self) -> Size {
        let threads = self.teams.threads();
        Size {
            scratch_words: threads * self.algorithm.joined_words(self.element),
            ..Size::new(div_ceil(self.items, self.teams.width), threads)
        }
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let ((item, member), shared_elements) =
            (self.teams.seat(b, group), self.algorithm.shared_elements());
        // Teams past the last item repeat it, as every thread must reach the barriers.
        let (exists, item) = (b.lt_int(item, self.items), b.min_int(item, self.items - 1));
        let (matrix, part) = div_rem(b, item, self.algorithm.parts());
        let slot = div_rem(b, group.thread, self.teams.size).0;
        let shared = b.local(self.element, (self.teams.width * shared_elements) as usize);
        let own_shared = b.mul_int(slot, shared_elements);
        let team = Team { launch: self, group, exists, matrix, part, member, shared, own_shared };
        self.algorithm.emit(b, &team);
    }
}

/// A thread's view of its team.
struct Team<'a> {
    launch: &'a SmallMatrices,
    group: &'a Group<'a>,
    /// Whether it may store results.
    exists: Reg,
    matrix: Reg,
    part: Reg,
    member: Reg,
    /// The group's, and where the team's part of it starts.
    shared: Memory,
    own_shared: Reg,
}

impl Team<'_> {
    fn element(&self) -> Scalar {
        self.launch.element
    }

    fn input(&self, b: &mut Builder, position: usize) -> Memory {
        self.group.evaluator.signature.memory(b, BufferId(position as u32), self.element(), false)
    }

    fn result(&self, b: &mut Builder, position: usize, scalar: Scalar) -> Memory {
        let id = BufferId((self.launch.inputs + position) as u32);
        self.group.evaluator.signature.memory(b, id, scalar, true)
    }

    /// The index `offset` into the team's own piece of a buffer, where each matrix has so many elements.
    fn at(&self, b: &mut Builder, elements: i64, offset: Reg) -> Reg {
        let first = b.mul_int(self.matrix, elements);
        b.add(first, offset)
    }

    /// Whether this thread stores, where the first `members` of a team do.
    fn is_among(&self, b: &mut Builder, members: i64) -> Reg {
        let is_early = b.lt_int(self.member, members);
        b.and(self.exists, is_early)
    }

    /// Each step uses the other of two halves of the team's shared memory, and so needs only one barrier.
    fn half_for(&self, b: &mut Builder, step: Reg) -> Reg {
        let parity = b.and_int(step, 1);
        let offset = b.mul_int(parity, self.launch.algorithm.shared_elements() / 2);
        b.add(self.own_shared, offset)
    }
}

/// Whether a float is zero or subnormal. A GPU may take a subnormal for zero in a division.
fn is_negligible(b: &mut Builder, value: Reg) -> Reg {
    let is_single = b.scalar_of(value) == Scalar::F32;
    let least = if is_single { f32::MIN_POSITIVE.into() } else { f64::MIN_POSITIVE };
    let (size, least) = (b.abs(value), b.float_like(value, least));
    b.lt(size, least)
}

/// `row - factor * other`.
fn eliminated(b: &mut Builder, row: &[Reg], factor: Reg, other: &[Reg]) -> Vec<Reg> {
    let negated = b.neg(factor);
    row.iter().zip(other).map(|(&own, &other)| b.loose_fma(negated, other, own)).collect()
}
