//! The kernels on each side of a call to cuSOLVER. Sizes are arguments, so each compiles once.

use millstream_graph::DType;
use millstream_kernel::{Builder, Kernel, Scalar};

const TILE: usize = 32;
const THREADS: usize = 256;

/// A status is two i32s: cuSOLVER's `info`, and whether the input was refused.
pub const STATUS_BYTES: usize = 8;
const REFUSED: i64 = 1;

/// A kernel, its arguments and its number of groups.
pub struct Launch {
    pub kernel: Kernel,
    pub arguments: Vec<i64>,
    pub groups: usize,
}

/// What a copy does about failures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Guard {
    #[default]
    None,
    /// Writes zero for what is not finite, on which iterations may never end, and notes it.
    RefuseNonFinite,
    /// The same, but the diagonal may hold positive infinities.
    RefuseNonFiniteButPivots,
    /// Writes only NaNs if the status shows a failure.
    PoisonFailure,
}

/// A copy of a row-major matrix.
#[derive(Clone, Copy, Debug, Default)]
pub struct Copying {
    pub transposed: bool,
    pub conjugated: bool,
    /// Keeps only the source's lower triangle, or its upper one, with a real diagonal.
    pub lower: Option<bool>,
    pub guard: Guard,
}

impl Copying {
    /// Its buffers are the source, of this shape, the destination and the status.
    pub fn launch(self, dtype: DType, [rows, columns]: [usize; 2]) -> Launch {
        let groups = rows.div_ceil(TILE) * columns.div_ceil(TILE);
        Launch { kernel: self.kernel(dtype), arguments: vec![rows as i64, columns as i64], groups }
    }

    /// A tile goes through shared memory, so that loads and stores both follow rows.
    fn kernel(self, dtype: DType) -> Kernel {
        let scalar = if dtype.real() == DType::F32 { Scalar::F32 } else { Scalar::F64 };
        let (parts, tile, pitch) = (1 + i64::from(dtype.is_complex()), TILE as i64, TILE + 1);
        let refuses =
            matches!(self.guard, Guard::RefuseNonFinite | Guard::RefuseNonFiniteButPivots);
        let mut b = Builder::new(THREADS as u32);
        let (from, to) = (b.buffer(scalar, false), b.buffer(scalar, true));
        let status = b.buffer(Scalar::I32, refuses);
        let planes: Vec<_> = (0..parts).map(|_| b.local(scalar, TILE * pitch)).collect();
        let sizes = [(); 2].map(|()| b.argument(Scalar::I32));
        let (group, thread) = (b.group(Scalar::I32, 1 << 24), b.thread(Scalar::I32));
        let rounded = b.add_int(sizes[1], tile - 1);
        let across = b.div_int(rounded, tile);
        let corner = [b.div(group, across), b.rem(group, across)].map(|it| b.mul_int(it, tile));
        let (first_line, lane) = (b.div_int(thread, tile), b.rem_int(thread, tile));
        let [zero, infinity, nan] = [0.0, f64::INFINITY, f64::NAN].map(|it| b.float(scalar, it));
        let [info, refused] = [0, REFUSED].map(|it| b.int(Scalar::I32, it));

        // For this thread's element in a line of the tile: its row and column in the source, whether
        // it exists, its place in the tile, and its place in the source or its transpose.
        let locate = |b: &mut Builder, line: usize, transposed: bool| {
            let line = b.add_int(first_line, line as i64);
            let within = if transposed { [lane, line] } else { [line, lane] };
            let at = [0, 1].map(|axis| b.add(corner[axis], within[axis]));
            let inside = [0, 1].map(|axis| b.lt(at[axis], sizes[axis]));
            let (slow, fast) = (usize::from(transposed), usize::from(!transposed));
            let (slot, index) =
                (b.int_like(line, pitch as i64), b.fma(at[slow], sizes[fast], at[fast]));
            let slot = b.fma(within[0], slot, within[1]);
            (at, b.and(inside[0], inside[1]), slot, b.mul_int(index, parts))
        };
        let lines = || (0..TILE).step_by(THREADS / TILE);
        for line in lines() {
            let ([row, column], inside, slot, index) = locate(&mut b, line, false);
            for (part, &plane) in (0..).zip(&planes) {
                let kept = self.lower.map(|lower| {
                    let [far, near] = if lower { [row, column] } else { [column, row] };
                    if part == 0 { b.ge(far, near) } else { b.gt(far, near) }
                });
                let (index, read) =
                    (b.add_int(index, part), kept.map_or(inside, |it| b.and(it, inside)));
                let mut value = b.load(from, index, 1, Some(read));
                if self.conjugated && part == 1 {
                    value = b.neg(value);
                }
                value = b.select(read, value, zero);
                if refuses {
                    let size = b.abs(value);
                    let mut allowed = b.lt(size, infinity);
                    if self.guard == Guard::RefuseNonFiniteButPivots {
                        let (is_pivot, is_infinite) = (b.eq(row, column), b.eq(value, infinity));
                        let excused = b.and(is_pivot, is_infinite);
                        allowed = b.or(allowed, excused);
                    }
                    let is_refused = b.not(allowed);
                    b.store(status, refused, refused, Some(is_refused));
                    value = b.select(allowed, value, zero);
                }
                b.store(plane, slot, value, None);
            }
        }
        b.barrier();
        let failed = (self.guard == Guard::PoisonFailure).then(|| {
            let [info, refused] = [info, refused].map(|index| b.load(status, index, 1, None));
            let either = b.or(info, refused);
            b.ne_int(either, 0)
        });
        for line in lines() {
            let (_, inside, slot, index) = locate(&mut b, line, self.transposed);
            for (part, &plane) in (0..).zip(&planes) {
                let (index, value) = (b.add_int(index, part), b.load(plane, slot, 1, None));
                let value = failed.map_or(value, |failed| b.select(failed, nan, value));
                b.store(to, index, value, Some(inside));
            }
        }
        b.finish()
    }
}

/// Its buffers are `count` pivots from one, the same from zero, and the permutation of the rows.
/// Each thread traces one row back through the exchanges.
pub fn permutation(count: usize, rows: usize) -> Launch {
    let (arguments, groups) = (vec![count as i64, rows as i64], rows.div_ceil(THREADS));
    let mut b = Builder::new(THREADS as u32);
    let [from_one, from_zero, order] = [false, true, true].map(|it| b.buffer(Scalar::I32, it));
    let [count, rows] = [(); 2].map(|()| b.argument(Scalar::I32));
    let (group, thread) = (b.group(Scalar::I32, 1 << 22), b.thread(Scalar::I32));
    let [zero, one, threads] = [0, 1, THREADS as i64].map(|it| b.int(Scalar::I32, it));
    let row = b.fma(group, threads, thread);
    // A column of NaNs may leave a pivot out of range.
    let pivot = |b: &mut Builder, step, mask| {
        let pivot = b.load(from_one, step, 1, mask);
        let pivot = b.min(pivot, rows);
        let pivot = b.sub(pivot, one);
        b.max(pivot, step)
    };
    let has_pivot = Some(b.lt(row, count));
    let own = pivot(&mut b, row, has_pivot);
    b.store(from_zero, row, own, has_pivot);
    let last = b.sub(count, one);
    let source = b.for_loop(zero, count, one, &[row], |b, back, carried| {
        let (step, place) = (b.sub(last, back), carried[0]);
        let other = pivot(b, step, None);
        let [is_step, is_other] = [step, other].map(|it| b.eq(place, it));
        let place = b.select(is_other, step, place);
        vec![b.select(is_step, other, place)]
    });
    let exists = Some(b.lt(row, rows));
    b.store(order, row, source[0], exists);
    Launch { kernel: b.finish(), arguments, groups }
}
