//! Reduces a matrix to a real bidiagonal one by reflections, from the left and from the right in turn.
//!
//! Each step reads the rest of the matrix once. On the way it applies the last step's two reflections,
//! multiplies by the new column's, and weights each column by its element of the row that results. That sum
//! is the product with the row's reflector but for a factor, as in Howell, Demmel, Fulton, Hammarling
//! and Marmol's method. Nothing is blocked, and no thread helps.

use faer::MatMut;
use faer::reborrow::ReborrowMut;

use crate::matrices::number::{Number, elements_mut, subtract_multiple, total};
use crate::matrices::qr::make_reflector;

const LANES: usize = 8;
/// The columns that share each load of the vectors.
const GROUP: usize = 2;
/// Products with a smaller row could vanish, so its reflector takes a pass of its own.
const LEAST_ROW: f64 = 1e-15;
/// The rows whose products are summed in one run.
const RUN: usize = 64 * LANES;

pub struct Reduced<T> {
    pub diagonal: Vec<f64>,
    pub above: Vec<f64>,
    /// Of the reflectors of the columns, and of those of the rows.
    pub scales: [Vec<T>; 2],
}

/// What is yet to be added to each column: these vectors, each times its own factor for that column.
struct Pending<T> {
    vectors: [Vec<T>; 2],
    factors: Vec<[T; 2]>,
}

/// Leaves the reflectors of the columns in `a`, and those of the rows in `of_rows` unless it is empty.
#[inline(always)]
pub fn reduce<T: Number>(mut a: MatMut<'_, T>, mut of_rows: MatMut<'_, T>) -> Reduced<T> {
    let mut reduced = Reduced { diagonal: Vec::new(), above: Vec::new(), scales: [vec![], vec![]] };
    let (zero, size) = (T::zeroed(), a.ncols());
    let zeros = || vec![zero; a.nrows()];
    let mut pending = Pending { vectors: [zeros(), zeros()], factors: vec![[zero; 2]; size] };
    let (mut u, mut sum, mut row) = (zeros(), zeros(), vec![zero; size]);
    for at in 0..size {
        let (first, mut rest) = a.rb_mut().get_mut(.., at..).split_at_col_mut(1);
        let first = &mut elements_mut(first.col_mut(0))[at..];
        for (vector, factor) in pending.vectors.iter().zip(pending.factors[at]) {
            subtract_multiple(first, zero - factor, &vector[at..]);
        }
        let scale = make_reflector(first);
        reduced.scales[0].push(scale);
        reduced.diagonal.push(first[0].widen().re);
        if at + 1 == size {
            break;
        }
        u[at..].copy_from_slice(first);
        u[at] = T::of(1.0);
        sum.fill(zero);

        // The finished rows of a vector that is partly so are zeros in `u`, and so count for nothing.
        let (top, row) =
            (at.saturating_sub((at + LANES - u.len() % LANES) % LANES), &mut row[at + 1..]);
        let [left, right] = &pending.vectors;
        let vectors = [&left[top..], &right[top..], &u[top..]];
        let mut pass = Pass { vectors, sum: &mut sum[top..], at: at - top, scale };
        let factors = &mut pending.factors[at + 1..];
        let mut columns = rest.rb_mut().col_iter_mut().map(|it| &mut elements_mut(it)[top..]);
        let mut next = || columns.next().expect("there is a column for each factor");
        pass.visit([next()], &mut factors[..1], &mut row[..1], false);
        for (factors, row) in factors[1..].chunks_mut(GROUP).zip(row[1..].chunks_mut(GROUP)) {
            match factors.len() {
                GROUP => pass.visit([next(), next()], factors, row, true),
                _ => pass.visit([next()], factors, row, true),
            }
        }
        drop(columns);

        let (head, of_u) = (row[0], weighted(factors, row));
        let scale = make_reflector(row);
        reduced.scales[1].push(scale);
        reduced.above.push(row[0].widen().re);
        let divisor = (head - row[0]).widen();
        row[0] = T::of(1.0);
        if of_rows.nrows() > 0 {
            elements_mut(of_rows.rb_mut().col_mut(at))[at + 1..].copy_from_slice(row);
        }
        let (sum_below, mut columns) = (&mut sum[at..], rest.col_iter_mut().map(elements_mut));
        let second = &columns.next().expect("there is another column")[at..];
        let (reciprocal, of_u) = if divisor.l1_norm() >= LEAST_ROW {
            (T::narrow(divisor.inv()), of_u)
        } else {
            sum_below.fill(zero);
            for (column, &element) in columns.zip(&row[1..]) {
                subtract_multiple(sum_below, zero - element, &column[at..]);
            }
            (T::of(1.0), weighted(factors, row))
        };
        for ((to, &second), &u) in sum_below.iter_mut().zip(second).zip(&u[at..]) {
            *to = scale * (second + u * factors[0][0] + (*to + u * of_u) * reciprocal);
        }
        factors
            .iter_mut()
            .zip(&*row)
            .for_each(|(own, element)| own[1] = zero - element.conjugate());
        std::mem::swap(&mut pending.vectors[0], &mut u);
        std::mem::swap(&mut pending.vectors[1], &mut sum);
        u[..=at].fill(zero);
        pending.vectors.iter_mut().for_each(|vector| vector[..=at].fill(zero));
    }
    reduced
}

/// What the column's reflection adds to the weighted sum of all but the first column, as a multiple of `u`.
#[inline(always)]
fn weighted<T: Number>(factors: &[[T; 2]], row: &[T]) -> T {
    factors.iter().zip(row).skip(1).fold(T::zeroed(), |sum, (own, &element)| sum + own[0] * element)
}

/// One step's pass over the columns.
struct Pass<'a, T> {
    /// The two that are pending, and the column's reflector.
    vectors: [&'a [T]; 3],
    sum: &'a mut [T],
    /// The step's row, and the scale of its column's reflector.
    at: usize,
    scale: T,
}

impl<T: Number> Pass<'_, T> {
    /// Updates some columns, and gives each its first factor for the next step and the conjugate of its
    /// element of the row.
    #[inline(always)]
    fn visit<const N: usize>(
        &mut self,
        columns: [&mut [T]; N],
        factors: &mut [[T; 2]],
        row: &mut [T],
        is_summed: bool,
    ) {
        let (length, zero) = (self.sum.len(), T::zeroed());
        let whole = length - length % LANES;
        let (mut products, mut weights) = ([zero; N], [zero; N]);
        let mut own = [[zero; 2]; N];
        own.copy_from_slice(factors);
        for start in (0..whole).step_by(RUN) {
            let (rows, mut lanes) = (start..whole.min(start + RUN), [[zero; LANES]; N]);
            let [left, right, u] = self.vectors;
            let left = left[rows.clone()].as_chunks::<LANES>().0;
            let right = &right[rows.clone()].as_chunks::<LANES>().0[..left.len()];
            let u = &u[rows].as_chunks::<LANES>().0[..left.len()];
            for block in 0..left.len() {
                let (left, right, u) = (left[block], right[block], u[block]);
                for at in 0..N {
                    let place = &mut columns[at][start..].as_chunks_mut::<LANES>().0[block];
                    let mut column = *place;
                    for lane in 0..LANES {
                        column[lane] += left[lane] * own[at][0] + right[lane] * own[at][1];
                        lanes[at][lane] += u[lane].conjugate() * column[lane];
                    }
                    *place = column;
                }
            }
            for at in 0..N {
                products[at] += total(lanes[at]);
            }
        }
        for at in 0..N {
            let [left, right, u] = self.vectors;
            for lane in whole..length {
                columns[at][lane] += left[lane] * own[at][0] + right[lane] * own[at][1];
                products[at] += u[lane].conjugate() * columns[at][lane];
            }
            factors[at][0] = zero - self.scale.conjugate() * products[at];
            weights[at] = (columns[at][self.at] + factors[at][0]).conjugate();
        }
        row.copy_from_slice(&weights);
        if is_summed {
            let (first, last) = (&columns[0][..length], &columns[N - 1][..length]);
            for (sum, (&first, &last)) in self.sum.iter_mut().zip(first.iter().zip(last)) {
                *sum += if N > 1 {
                    first * weights[0] + last * weights[N - 1]
                } else {
                    first * weights[0]
                };
            }
        }
    }
}
