//! LU with partial pivoting. Each thread keeps one row, and no row moves: a swap only exchanges the
//! positions that two threads will store theirs at.

use millstream_kernel::{Builder, Reg, Scalar};

use super::rows::{Row, padded, unmasked};
use super::{Algorithm, Team, eliminated, is_negligible};
use crate::schedule::gpu::part::power_above;
use crate::schedule::gpu::team::select;

/// The steps are written out, so the code grows with the square of this.
const MOST_COLUMNS: i64 = 32;
/// What a group's registers can hold of one column, beside so many others.
const COLUMN_BYTES: i64 = 2048;

pub struct Lu {
    rows: i64,
    columns: i64,
}

impl Lu {
    pub fn new(rows: i64, columns: i64, element: Scalar) -> Option<Self> {
        (columns <= MOST_COLUMNS && rows * element.bytes() as i64 <= COLUMN_BYTES)
            .then_some(Self { rows, columns })
    }

    /// The first position from `k` on whose value is largest. A NaN neither takes a place nor loses one.
    fn pivot(&self, b: &mut Builder, team: &Team, k: i64, [value, position]: [Reg; 2]) -> Reg {
        let [least, most] = [-1.0, f64::INFINITY].map(|it| b.float_like(value, it));
        let (size, is_number, is_first) = (b.abs(value), b.eq(value, value), b.eq_int(position, k));
        let of_nan = b.select(is_first, most, least);
        let (size, is_open) = (b.select(is_number, size, of_nan), b.ge_int(position, k));
        let own = vec![b.select(is_open, size, least), position];
        let larger = |b: &mut Builder, x: &[Reg], y: &[Reg]| {
            let (is_larger, ties, is_earlier) =
                (b.gt(x[0], y[0]), b.eq(x[0], y[0]), b.lt(x[1], y[1]));
            let wins_tie = b.and(ties, is_earlier);
            let wins = b.or(is_larger, wins_tie);
            select(b, wins, x, y)
        };
        team.launch.teams.join_freely(b, team.group, &larger, own)[1]
    }
}

impl Algorithm for Lu {
    fn threads(&self) -> i64 {
        power_above(self.rows)
    }

    fn shared_elements(&self) -> i64 {
        2 * padded(self.columns)
    }

    fn joined_words(&self, element: Scalar) -> i64 {
        element.bytes() as i64 / 4 + 1
    }

    fn emit(&self, b: &mut Builder, team: &Team) {
        let (&Self { rows, columns }, steps) = (self, self.rows.min(self.columns));
        let row_at = |b: &mut Builder, memory, position: Reg| {
            let position = b.convert(position, b.scalar_of(team.member));
            let offset = b.mul_int(position, columns);
            Row { memory, first: team.at(b, rows * columns, offset), stride: 1, multiple: columns }
        };
        let (input, number) = (team.input(b, 0), b.convert(team.member, Scalar::I32));
        let has_row = b.lt_int(number, rows);
        let mut row = row_at(b, input, number).load(b, columns, &|_, _| Some(has_row));
        let (mut position, mut own_pivot) = (number, number);
        for k in 0..steps {
            let (at, pivot) = (k as usize, self.pivot(b, team, k, [row[k as usize], position]));
            let (is_pivot, step) = (b.eq(position, pivot), team.group.int(b, k));
            let shared = Row::aligned(team.shared, team.half_for(b, step));
            b.if_then(is_pivot, |b| shared.store(b, &row[at..], &unmasked));
            b.barrier();

            let (was_there, step) = (b.eq_int(position, k), b.int(Scalar::I32, k));
            let displaced = b.select(was_there, pivot, position);
            let records = b.eq_int(number, k);
            (position, own_pivot) =
                (b.select(is_pivot, step, displaced), b.select(records, pivot, own_pivot));
            let reduce = |b: &mut Builder| {
                let top = shared.load(b, columns - k, &unmasked);
                let (is_zero, one) = (is_negligible(b, top[0]), b.float_like(top[0], 1.0));
                let divisor = b.select(is_zero, one, top[0]);
                let factor = b.div(row[at], divisor);
                [vec![factor], eliminated(b, &row[at + 1..], factor, &top[1..])].concat()
            };
            let is_below = b.gt_int(position, k);
            let rest = b.if_else(is_below, reduce, |_| row[at..].to_vec());
            row.splice(at.., rest);
        }

        let factors = team.result(b, 0, team.element());
        let [pivots, order] = [1, 2].map(|position| team.result(b, position, Scalar::I32));
        let [has_row, has_pivot] = [rows, steps].map(|members| Some(team.is_among(b, members)));
        row_at(b, factors, position).store(b, &row, &|_, _| has_row);
        let position = b.convert(position, b.scalar_of(team.member));
        let indices = [team.at(b, steps, team.member), team.at(b, rows, position)];
        b.store(pivots, indices[0], own_pivot, has_pivot);
        b.store(order, indices[1], number, has_row);
    }
}
