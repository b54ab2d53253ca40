//! Reduces a Hermitian matrix to a real tridiagonal one. Each step reads the rest of the matrix
//! once, to apply the last reflection and to multiply by the next.

use faer::traits::math_utils::{abs, min_positive};
use faer::{Mat, MatMut};

use super::number::{Number, elements_mut, inner_product, total};
use super::qr::make_reflector;
use super::strips::for_each;
use crate::{Threads, vectorised};

/// The side of the blocks on the diagonal, which are kept whole so that no loop has a ragged end.
pub const BLOCK: usize = 8;
/// The columns that share each load of the vectors.
const GROUP: usize = 4;
/// A step is cut into a part for each this many rows. So the cuts do not depend on the threads.
const PART_ROWS: usize = 160;
const MOST_PARTS: usize = 8;

/// The last reflection subtracts `v w' + w v'`, and the next is along `u`. All are zero up to the
/// columns that are finished.
struct Vectors<T> {
    v: Vec<T>,
    w: Vec<T>,
    u: Vec<T>,
}

/// `a` is padded with zeros to whole blocks. It is left with the tridiagonal matrix and, below
/// that, the reflectors. There is a scale for each column but the last.
pub fn reduce<T: Number>(a: &mut Mat<T>, scales: &mut [T], threads: &dyn Threads) {
    let zeros = vec![T::zeroed(); a.nrows()];
    let mut vectors = Vectors { v: zeros.clone(), w: zeros.clone(), u: zeros.clone() };
    let mut products = vec![zeros; (a.nrows() / PART_ROWS).clamp(1, MOST_PARTS)];
    for at in 0..=scales.len() {
        let (Vectors { v, w, u }, column) = (&mut vectors, &mut a.col_as_slice_mut(at)[at..]);
        let factors = [w[at].conjugate(), v[at].conjugate()];
        for (element, (&v, &w)) in column.iter_mut().zip(v[at..].iter().zip(&w[at..])) {
            *element -= v * factors[0] + w * factors[1];
        }
        let Some(scale) = scales.get_mut(at) else { break };
        *scale = make_reflector(&mut column[1..]);
        // faer would overflow in taking a subnormal's phase.
        if abs(&column[1]) < min_positive() {
            column[1] = T::zeroed();
        }
        u[at..].copy_from_slice(column);
        u[at + 1] = T::of(1.0);
        (u[at], v[at], w[at]) = (T::zeroed(), T::zeroed(), T::zeroed());

        let parts = ((a.nrows() - at) / PART_ROWS).clamp(1, products.len());
        sweep(a.as_mut(), at + 1, &vectors, &mut products[..parts], threads);
        let Vectors { v, w, u } = &mut vectors;
        for (row, to) in w.iter_mut().enumerate().skip(at + 1) {
            *to = *scale * products[..parts].iter().fold(T::zeroed(), |sum, part| sum + part[row]);
        }
        let shift = T::of(0.5) * *scale * inner_product(&w[at..], &u[at..]);
        w.iter_mut().zip(&*u).skip(at).for_each(|(w, &u)| *w -= shift * u);
        v.copy_from_slice(u);
    }
}

/// Updates the columns from `first` on, and leaves their product with `u` as the sum of `products`.
fn sweep<T: Number>(
    a: MatMut<'_, T>,
    first: usize,
    vectors: &Vectors<T>,
    products: &mut [Vec<T>],
    threads: &dyn Threads,
) {
    let (count, groups) = (products.len(), first / GROUP..a.ncols() / GROUP);
    let mut columns = a.col_iter_mut().skip(groups.start * GROUP).map(elements_mut);
    let mut parts: Vec<_> =
        products.iter_mut().map(|product| (product, Vec::with_capacity(groups.len()))).collect();
    for group in groups {
        let own = [(); GROUP].map(|()| columns.next().expect("the groups are whole"));
        parts[group % count].1.push((group * GROUP, own));
    }
    for_each(threads, parts, |(product, groups)| {
        product.fill(T::zeroed());
        vectorised(
            #[inline(always)]
            || {
                for (first, columns) in groups {
                    sweep_group(columns, first, vectors, product);
                }
            },
        );
    });
}

#[inline(always)]
fn sweep_group<T: Number>(
    columns: [&mut [T]; GROUP],
    first: usize,
    Vectors { v, w, u }: &Vectors<T>,
    product: &mut [T],
) {
    let factors: [_; GROUP] = std::array::from_fn(|at| {
        (w[first + at].conjugate(), v[first + at].conjugate(), u[first + at])
    });
    let (mut sums, top) = ([[T::zeroed(); BLOCK]; GROUP], first / BLOCK);
    let blocks = &mut product.as_chunks_mut::<BLOCK>().0[top..];
    let count = blocks.len();
    let [v, w, u] = [v, w, u].map(|vector| &vector.as_chunks::<BLOCK>().0[top..][..count]);
    let columns = columns.map(|column| &mut column.as_chunks_mut::<BLOCK>().0[top..][..count]);
    for (block, to) in blocks.iter_mut().enumerate() {
        let (v, w, u, mut spread) = (v[block], w[block], u[block], *to);
        for at in 0..GROUP {
            let ((of_v, of_w, weight), mut own) = (factors[at], columns[at][block]);
            for lane in 0..BLOCK {
                own[lane] -= v[lane] * of_v + w[lane] * of_w;
                sums[at][lane] += own[lane].conjugate() * u[lane];
                spread[lane] += own[lane] * weight;
            }
            columns[at][block] = own;
        }
        // The block on the diagonal holds both halves, so its sums are all of its share.
        if block > 0 {
            *to = spread;
        }
    }
    for (to, sums) in product[first..].iter_mut().zip(sums) {
        *to += total(sums);
    }
}
