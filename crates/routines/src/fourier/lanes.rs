//! Transforms several signals at once, one in each lane of a vector, by Stockham's method. No number
//! moves between lanes, so every length fills the vectors, and no signal rounds with another.

use std::f64::consts::TAU;
use std::marker::PhantomData;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use num_complex::Complex;
use pulp::{Arch, Simd, WithSimd};

use super::registers::InRegisters;
use super::{Float, root_of_unity};

/// Enough that gathering so many columns uses whole cache lines.
pub const LANES: usize = 16;
/// A pass takes time in proportion to its radix. Beyond this one, a convolution is faster.
const LARGEST_RADIX: usize = 67;

/// One element of each signal.
pub type Vector<T> = [Complex<T>; LANES];

/// A complex factor as two that multiply part by part: for a number, and for its parts exchanged.
type Factor<T> = [Complex<T>; 2];

fn factor<T: Float>(angle: f64) -> Factor<T> {
    let Complex { re, im } = root_of_unity::<T>(angle);
    [Complex::new(re, re), Complex::new(-im, im)]
}

pub struct Stockham<T> {
    pub length: usize,
    passes: Vec<Pass<T>>,
}

/// Splits each of several transforms into `radix` shorter ones, of `rest` elements.
struct Pass<T> {
    radix: usize,
    rest: usize,
    /// For each of the `rest`, what its results after the first are multiplied by.
    twiddles: Vec<Factor<T>>,
    /// A quarter of the radix's matrix, without its first row and column. The others follow by symmetry.
    roots: Vec<Factor<T>>,
}

/// The radix of each pass, if a length has small factors only.
fn radices(mut length: usize) -> Option<Vec<usize>> {
    let mut radices = Vec::new();
    for radix in [4, 2].into_iter().chain((3..=LARGEST_RADIX).step_by(2)) {
        while length.is_multiple_of(radix) {
            radices.push(radix);
            length /= radix;
        }
    }
    (length == 1).then_some(radices)
}

/// The most complex numbers in the tables for a length, unless it has a large factor.
pub fn table_elements(length: usize) -> Option<usize> {
    Some(2 * length + radices(length)?.iter().map(|radix| radix * radix / 2).sum::<usize>())
}

impl<T: Float> Stockham<T> {
    pub fn new(length: usize, inverse: bool) -> Option<Self> {
        let (turn, mut rest) = (if inverse { TAU } else { -TAU }, length);
        let passes = radices(length)?.into_iter().map(|radix| {
            rest /= radix;
            let table = |rows: std::ops::Range<usize>, columns: usize, period: usize| {
                let root = |at: usize| {
                    let steps = (rows.start + at / columns) * (1 + at % columns) % period;
                    factor(turn * steps as f64 / period as f64)
                };
                (0..rows.len() * columns).map(root).collect()
            };
            let twiddles = table(0..rest, radix - 1, radix * rest);
            Pass { radix, rest, twiddles, roots: table(1..radix / 2 + 1, radix / 2, radix) }
        });
        Some(Self { length, passes: passes.collect() })
    }

    /// Transforms the first half of `memory`, and returns the half that has the result. The memory
    /// is aligned for registers.
    pub fn run<'a>(&self, memory: &'a mut [Vector<T>]) -> &'a mut [Vector<T>] {
        let (mut from, mut to) = memory.split_at_mut(self.length);
        for pass in &self.passes {
            match pass.radix {
                2 => Arch::new().dispatch(Run::<T, 2> { pass, from, to }),
                3 => Arch::new().dispatch(Run::<T, 3> { pass, from, to }),
                4 => Arch::new().dispatch(Run::<T, 4> { pass, from, to }),
                5 => Arch::new().dispatch(Run::<T, 5> { pass, from, to }),
                7 => Arch::new().dispatch(Run::<T, 7> { pass, from, to }),
                _ => Arch::new().dispatch(Run::<T, LARGEST_RADIX> { pass, from, to }),
            }
            (from, to) = (to, from);
        }
        from
    }
}

/// A pass of this radix, whose butterflies are written out, or else of any up to `LARGEST_RADIX`.
struct Run<'a, T, const RADIX: usize> {
    pass: &'a Pass<T>,
    from: &'a [Vector<T>],
    to: &'a mut [Vector<T>],
}

impl<T: Float, const RADIX: usize> WithSimd for Run<'_, T, RADIX> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { pass: &Pass { radix, rest, ref twiddles, ref roots }, from, to } = self;
        let radix = if RADIX < LARGEST_RADIX { RADIX } else { radix };
        let (each, apart) =
            (size_of::<Vector<T>>() / size_of::<T::Register<S>>(), from.len() / radix);
        let (ops, roots) = (Ops::<T, S>(simd, PhantomData), &roots[..(radix / 2).pow(2)]);
        // Two registers at a time keep more multiply-adds under way, and share their factors.
        let mut x = [[T::Register::<S>::zeroed(); 2]; RADIX];
        for (transform, from) in from.chunks_exact(radix * rest).enumerate() {
            for (at, twiddles) in twiddles.chunks_exact(radix - 1).enumerate() {
                for pair in 0..each / 2 {
                    for k in 0..radix {
                        x[k] = cast_slice(&from[at + k * rest])[pair];
                    }
                    ops.transform(
                        &mut x[..radix],
                        roots,
                        #[inline(always)]
                        |k, result| {
                            let is_turned = k > 0 && at > 0;
                            let result =
                                if is_turned { ops.times(result, twiddles[k - 1]) } else { result };
                            cast_slice_mut(&mut to[transform * rest + at + k * apart])[pair] =
                                result;
                        },
                    );
                }
            }
        }
    }
}

type Pair<T, S> = [<T as InRegisters>::Register<S>; 2];

#[derive(Clone, Copy)]
struct Ops<T, S>(S, PhantomData<T>);

impl<T: Float, S: Simd> Ops<T, S> {
    #[inline(always)]
    fn butterfly(self, x: Pair<T, S>, y: Pair<T, S>) -> [Pair<T, S>; 2] {
        let [low, high] = [T::butterfly(self.0, [x[0], y[0]]), T::butterfly(self.0, [x[1], y[1]])];
        [[low[0], high[0]], [low[1], high[1]]]
    }

    #[inline(always)]
    fn swap(self, x: Pair<T, S>) -> Pair<T, S> {
        [T::swap(self.0, x[0]), T::swap(self.0, x[1])]
    }

    #[inline(always)]
    fn fma(self, x: Pair<T, S>, parts: Complex<T>, sum: Pair<T, S>) -> Pair<T, S> {
        let y = T::splat(self.0, parts);
        [T::fma_by_parts(self.0, [x[0], y, sum[0]]), T::fma_by_parts(self.0, [x[1], y, sum[1]])]
    }

    #[inline(always)]
    fn times(self, x: Pair<T, S>, [own, swapped]: Factor<T>) -> Pair<T, S> {
        self.fma(x, own, self.fma(self.swap(x), swapped, Zeroable::zeroed()))
    }

    /// One transform of length 2 or 4, or of an odd one. Mirrored inputs share a cosine and a sine,
    /// and mirrored results share the sums of both.
    #[inline(always)]
    fn transform(
        self,
        x: &mut [Pair<T, S>],
        roots: &[Factor<T>],
        mut emit: impl FnMut(usize, Pair<T, S>),
    ) {
        let (radix, half) = (x.len(), (x.len() - 1) / 2);
        for k in 1..half + 1 {
            let [sum, difference] = self.butterfly(x[k], x[radix - k]);
            (x[k], x[radix - k]) = (sum, self.swap(difference));
        }
        if radix.is_multiple_of(2) {
            let [mut first, mut middle] = self.butterfly(x[0], x[radix / 2]);
            if radix == 4 {
                let quarter_turn = roots[0][1];
                emit(1, self.fma(x[3], quarter_turn, middle));
                emit(3, self.fma(x[3], -quarter_turn, middle));
                [first, middle] = self.butterfly(first, x[1]);
            }
            emit(0, first);
            return emit(radix / 2, middle);
        }
        let mut total = x[0];
        for row in 0..half {
            let (mut even, mut odd) = (x[0], Zeroable::zeroed());
            for (k, &[cosine, sine]) in roots[row * half..][..half].iter().enumerate() {
                even = self.fma(x[k + 1], cosine, even);
                odd = self.fma(x[radix - 1 - k], sine, odd);
            }
            let [own, mirrored] = self.butterfly(even, odd);
            emit(row + 1, own);
            emit(radix - 1 - row, mirrored);
            [total, _] = self.butterfly(total, x[row + 1]);
        }
        emit(0, total);
    }
}
