//! Cholesky's upper factor. Each thread keeps what is left of one column, with the current row's
//! element in its first register. Each step shifts the registers by one, so the steps are a loop.

use millstream_kernel::{Builder, Reg, Scalar};

use super::rows::{Row, padded, unmasked};
use super::{Algorithm, Team, eliminated};
use crate::schedule::div_ceil;
use crate::schedule::gpu::part::power_above;

/// What a thread's registers can hold.
const COLUMN_BYTES: i64 = 512;
/// The steps are cut into so many loops, each of which carries only the rows that are left.
const LOOPS: i64 = 4;

pub struct Cholesky {
    size: i64,
}

impl Cholesky {
    pub fn new(size: i64, element: Scalar) -> Option<Self> {
        (size * element.bytes() as i64 <= COLUMN_BYTES).then_some(Self { size })
    }

    fn store(&self, b: &mut Builder, team: &Team, row: Reg, value: Reg) {
        let (factor, stores) = (team.result(b, 0, team.element()), team.is_among(b, self.size));
        let offset = b.mul_int(row, self.size);
        let offset = b.add(offset, team.member);
        let index = team.at(b, self.size * self.size, offset);
        b.store(factor, index, value, Some(stores));
    }

    /// `state` is whether all pivots were positive, and then the column.
    fn step(&self, b: &mut Builder, team: &Team, k: Reg, state: &[Reg]) -> Vec<Reg> {
        let (column, half) = (&state[1..], team.half_for(b, k));
        let (distance, is_open) = (b.sub(team.member, k), b.ge(team.member, k));
        let own = b.add(half, distance);
        b.store(team.shared, own, column[0], Some(is_open));
        b.barrier();
        let row = Row::aligned(team.shared, half).load(b, column.len() as i64, &unmasked);
        let (root, zero, is_diagonal) =
            (b.sqrt(row[0]), b.zero(team.element()), b.eq(team.member, k));
        let scaled = b.div(column[0], root);
        let scaled = b.select(is_diagonal, root, scaled);
        let result = b.select(is_open, scaled, zero);
        self.store(b, team, k, result);
        let (is_positive, factor) = (b.gt(row[0], zero), b.div(column[0], row[0]));
        let rest = eliminated(b, &column[1..], factor, &row[1..]);
        [vec![b.and(state[0], is_positive)], rest, vec![zero]].concat()
    }
}

impl Algorithm for Cholesky {
    fn threads(&self) -> i64 {
        power_above(self.size)
    }

    fn shared_elements(&self) -> i64 {
        2 * padded(self.threads())
    }

    fn emit(&self, b: &mut Builder, team: &Team) {
        let (size, memory) = (self.size, team.input(b, 0));
        let own = b.min_int(team.member, size - 1);
        let column = Row { memory, first: team.at(b, size * size, own), stride: size, multiple: 1 };
        let column = column.load(b, size, &|b, row| Some(b.ge_int(own, row)));
        let (mut state, trips) = ([vec![b.bool(true)], column].concat(), div_ceil(size, LOOPS));
        for first in (0..size).step_by(trips as usize) {
            state.truncate((1 + size - first) as usize);
            let [start, end, one] =
                [first, size.min(first + trips), 1].map(|it| team.group.int(b, it));
            state = b.for_loop(start, end, one, &state, |b, k, state| self.step(b, team, k, state));
        }
        let (failed, nan) = (b.not(state[0]), b.float(team.element(), f64::NAN));
        let [start, end, one] = [0, size, 1].map(|it| team.group.int(b, it));
        b.if_then(failed, |b| b.for_each(start, end, one, |b, row| self.store(b, team, row, nan)));
    }
}
