//! The tensor-core instructions, with the layouts that PTX's manual gives them.

use std::collections::VecDeque;

use itertools::{Itertools, iproduct};
use millstream_kernel::tensor::{Left, Queue, TILE_ROW_BYTES, TensorOp, Tile};
use millstream_kernel::{Access, Memory, Reg, Scalar};
use parking_lot::MutexGuard;

use super::POISON;
use super::group::{Group, SUBGROUP};
use super::scalars::{from_bytes, to_bytes};

const WARPGROUP: usize = 4 * SUBGROUP;

/// Bytes that a thread's copy will bring, or that its product has read and still depends on.
struct Unfinished {
    thread: usize,
    start: usize,
    bytes: Vec<u8>,
}

/// For each queue, the open batch and the closed ones. Each kernel has one local.
#[derive(Default)]
pub struct Background([(Vec<Unfinished>, VecDeque<Vec<Unfinished>>); 2]);

/// A matrix with one row for each position on its free axis.
type Factor = Vec<Vec<f32>>;

fn numbers(input: Scalar, bytes: &[u8]) -> Vec<f32> {
    let kept = if input == Scalar::F32 { !0x1fff } else { !0 };
    from_bytes(input, bytes).iter().map(|bits| input.float_from_bits(bits & kept) as f32).collect()
}

impl Group<'_> {
    pub fn tensor(&mut self, op: &TensorOp, threads: &[usize]) {
        let subgroups = threads.iter().copied().step_by(SUBGROUP);
        match *op {
            TensorOp::Matrix { .. } => unreachable!("the target has no cooperative matrices"),
            TensorOp::Copy { to, from, bytes } => {
                threads.iter().for_each(|&thread| self.copy(thread, to, from, bytes.into()));
            }
            TensorOp::Commit(queue) => {
                let (open, closed) = &mut self.background.0[queue as usize];
                closed.push_back(std::mem::take(open));
            }
            TensorOp::Wait(queue, left) => self.wait(queue, left.into()),
            TensorOp::PublishLocals | TensorOp::PublishValues => {}
            TensorOp::Send { to, value } => {
                threads.iter().for_each(|&it| self.store(&to, value, it))
            }
            TensorOp::Receive { result, from } => {
                MutexGuard::bump(&mut self.buffers);
                threads.iter().for_each(|&thread| self.load(result, &from, thread));
            }
            TensorOp::Hold { result, value } => self.assign(threads, [(result, value)]),
            TensorOp::LoadMatrices { result, index, transposed, .. } => {
                subgroups.for_each(|first| self.load_matrices(first, result, index, transposed));
            }
            TensorOp::Multiply { result, input, left, right, sum } => {
                for first in subgroups {
                    let factors = [left, right].map(|reg| self.fragment(first, input, reg));
                    self.multiply(first, result, &factors[0], &factors[1], sum);
                }
            }
            TensorOp::MultiplyAsync { result, input, left, right, sum } => {
                for warpgroup in threads.iter().copied().step_by(WARPGROUP) {
                    let right =
                        self.tile(warpgroup, input, right, 2 * usize::from(self.ty(sum).lanes));
                    let subgroups = (warpgroup..warpgroup + WARPGROUP).step_by(SUBGROUP);
                    let left = match left {
                        Left::Tile(tile) => self.tile(warpgroup, input, tile, 64),
                        Left::Fragment(reg) => {
                            subgroups.clone().flat_map(|it| self.fragment(it, input, reg)).collect()
                        }
                    };
                    for (first, left) in subgroups.zip(left.chunks(16)) {
                        self.multiply(first, result, left, &right, sum);
                    }
                }
            }
        }
    }

    fn copy(&mut self, thread: usize, to: Access, from: Access, size: usize) {
        let Memory::Buffer(buffer) = from.memory else { panic!("a copy out of {:?}", from.memory) };
        let scalar = self.kernel.buffers[buffer as usize].scalar;
        let source = self.locate(&from, scalar.lanes((size / scalar.bytes()) as u16), thread, 0);
        let buffer = &self.buffers[buffer as usize];
        let bytes = source.map_or(vec![0; size], |start| buffer[start..][..size].to_vec());
        let start = self.locate(&to, Scalar::U32.lanes(size as u16 / 4), thread, 0).unwrap();
        self.locals[0].write(thread, start, &vec![POISON; size]);
        self.background.0[Queue::Copies as usize].0.push(Unfinished { thread, start, bytes });
    }

    fn wait(&mut self, queue: Queue, left: usize) {
        let closed = &mut self.background.0[queue as usize].1;
        let finished = closed.drain(..closed.len().saturating_sub(left)).flatten();
        for Unfinished { thread, start, bytes } in finished {
            match queue {
                Queue::Copies => self.locals[0].write(thread, start, &bytes),
                Queue::Products => {
                    let now = self.locals[0].read(thread, start..start + bytes.len());
                    assert_eq!(now, bytes, "a tile changed under a product");
                }
            }
        }
    }

    fn load_matrices(&mut self, first: usize, result: Reg, index: Reg, transposed: bool) {
        let rows = (first..first + SUBGROUP).map(|thread| {
            let start = 4 * self.integer(index, thread, 0) as usize;
            assert!(start.is_multiple_of(16));
            from_bytes(Scalar::U16, self.locals[0].read(thread, start..start + 16))
        });
        let rows = rows.collect_vec();
        for lane in 0..SUBGROUP {
            let halves = iproduct!(rows.chunks(8), 0..2).map(|(matrix, half)| {
                let (row, column) = (lane / 4, lane % 4 * 2 + half);
                if transposed { matrix[column][row] } else { matrix[row][column] }
            });
            let bytes = to_bytes(Scalar::U16, &halves.collect_vec());
            self.set(result, first + lane, &from_bytes(Scalar::U32, &bytes));
        }
    }

    /// The 16 rows of a left fragment, or the 8 columns of a right one.
    fn fragment(&self, first: usize, input: Scalar, reg: Reg) -> Factor {
        let eighths = usize::from(self.ty(reg).lanes / 2);
        let row = |(eighth, row): (usize, usize)| {
            let words = iproduct!(0..2, 0..4).map(|(half, part)| {
                self.lanes(reg, first + 4 * row + part)[half * eighths + eighth]
            });
            numbers(input, &to_bytes(Scalar::U32, &words.collect_vec()))
        };
        iproduct!(0..eighths, 0..8).map(row).collect()
    }

    fn tile(&mut self, warpgroup: usize, input: Scalar, tile: Tile, width: usize) -> Factor {
        assert!(
            (warpgroup..warpgroup + WARPGROUP)
                .map(|it| self.integer(tile.index, it, 0))
                .all_equal()
        );
        let corner = 4 * self.integer(tile.index, warpgroup, 0) as usize;
        let mut piece = |offset: usize| {
            let start = (corner + offset) ^ ((corner + offset) / TILE_ROW_BYTES % 8 * 16);
            let bytes = self.locals[0].read(warpgroup, start..start + 16).to_vec();
            let numbers = numbers(input, &bytes);
            let unfinished = Unfinished { thread: warpgroup, start, bytes };
            self.background.0[Queue::Products as usize].0.push(unfinished);
            numbers
        };
        let Some(band) = tile.transposed else {
            let row = |row| [0, 16].map(|half| piece(row * TILE_ROW_BYTES + half)).concat();
            return (0..width).map(row).collect();
        };
        let mut factor = vec![Vec::new(); width];
        for (row, eighth) in iproduct!(0..16, 0..width / 8) {
            let numbers =
                piece(row * TILE_ROW_BYTES + eighth / 8 * band as usize + eighth % 8 * 16);
            factor[8 * eighth..].iter_mut().zip(numbers).for_each(|(line, it)| line.push(it));
        }
        factor
    }

    fn multiply(&mut self, first: usize, result: Reg, left: &[Vec<f32>], right: &Factor, sum: Reg) {
        for lane in 0..SUBGROUP {
            let sums = self.lanes(sum, first + lane).iter().enumerate().map(|(i, &bits)| {
                let (row, column) = (lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2);
                let products = left[row].iter().zip(&right[column]).map(|(x, y)| x * y);
                (f32::from_bits(bits as u32) + products.sum::<f32>()).to_bits().into()
            });
            let sums = sums.collect_vec();
            self.set(result, first + lane, &sums);
        }
    }
}
