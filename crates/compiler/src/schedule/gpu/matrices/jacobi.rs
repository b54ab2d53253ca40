//! Symmetric eigenproblems by Jacobi's method, in shared memory.
//!
//! At each step the columns are paired as in a round-robin tournament. A few threads work out each
//! pair's rotation, and then each thread rotates the four elements where two pairs cross. A group
//! goes on until none of its matrices needs a rotation. One that is not needed changes no bit.

use millstream_kernel::{Builder, Memory, Reg, Scalar};

use super::{Algorithm, Team, is_negligible};
use crate::schedule::gpu::part::{div_rem, power_above};
use crate::target::Gpu;

/// Beyond this, one group is too little for a matrix.
const MOST_ROWS: i64 = 64;
/// Far more than are needed, since convergence is quadratic.
const MAX_SWEEPS: i64 = 40;

pub struct Jacobi {
    size: i64,
    lower: bool,
    has_vectors: bool,
    threads: i64,
}

/// A column becomes `1 - shrink` times itself plus `sine` times its partner, or minus that for the
/// second of a pair. Written that way, a rotation by a tiny angle does not lengthen it.
#[derive(Clone, Copy)]
struct Rotation {
    sine: Reg,
    shrink: Reg,
}

impl Rotation {
    /// The least one that diagonalises `[first, coupling; coupling, second]`, and whether it is needed.
    fn new(b: &mut Builder, [first, second, coupling]: [Reg; 3]) -> (Self, Reg) {
        let is_single = b.scalar_of(first) == Scalar::F32;
        let epsilon = if is_single { f32::EPSILON.into() } else { f64::EPSILON };
        let [zero, half, one, noise] =
            [0.0, 0.5, 1.0, epsilon * epsilon].map(|it| b.float_like(first, it));
        let (product, square) = (b.mul(first, second), b.mul(coupling, coupling));
        let product = b.abs(product);
        let product = b.fast_max(product, noise);
        let least = b.mul(product, noise);
        let (needed, gap) = (b.gt(square, least), b.sub(first, second));
        let gap = b.mul(gap, half);
        let length = b.loose_fma(gap, gap, square);
        let length = b.sqrt(length);
        let (sums, rises) = ([b.sub(gap, length), b.add(gap, length)], b.lt(gap, zero));
        let divisor = b.select(rises, sums[0], sums[1]);
        let tangent = b.div(coupling, divisor);
        let tangent = b.select(needed, tangent, zero);
        let secant = b.loose_fma(tangent, tangent, one);
        let secant = b.sqrt(secant);
        let sine = b.div(tangent, secant);
        let (above, below) = (b.mul(sine, tangent), b.add(secant, one));
        (Self { sine, shrink: b.div(above, below) }, needed)
    }

    fn apply(self, b: &mut Builder, [x, y]: [Reg; 2]) -> [Reg; 2] {
        let (loss, against) = (b.neg(self.shrink), b.neg(self.sine));
        [(x, y, self.sine), (y, x, against)].map(|(own, partner, sine)| {
            let lost = b.mul(own, loss);
            let change = b.loose_fma(partner, sine, lost);
            b.add(own, change)
        })
    }
}

impl Jacobi {
    pub fn new(size: i64, lower: bool, has_vectors: bool, gpu: &Gpu) -> Option<Self> {
        let pairs = (size + 1) / 2;
        let threads = power_above(pairs * pairs).min(gpu.group_threads());
        ((2..=MOST_ROWS).contains(&size) && pairs <= threads && gpu.data_dependent_barriers)
            .then_some(Self { size, lower, has_vectors, threads })
    }

    fn pairs(&self) -> i64 {
        (self.size + 1) / 2
    }

    /// An odd size is padded with a row and a column of zeros.
    fn side(&self) -> i64 {
        2 * self.pairs()
    }

    /// The rotations come first in a team's shared memory, then the matrix, then the vectors. The
    /// odd length of their rows spreads a column over the banks.
    fn cell(&self, b: &mut Builder, start: Reg, of_vectors: bool, [row, column]: [Reg; 2]) -> Reg {
        let before = self.side() + i64::from(of_vectors) * self.side() * (self.side() + 1);
        let (start, offset) = (b.add_int(start, before), b.mul_int(row, self.side() + 1));
        let start = b.add(start, offset);
        b.add(start, column)
    }

    /// The last column stays where it is, and the others move round.
    fn pair(&self, b: &mut Builder, step: Reg, number: Reg) -> [Reg; 2] {
        let moving = self.side() - 1;
        let behind = b.sub(step, number);
        let [ahead, behind] = [b.add(step, number), b.add_int(behind, moving)].map(|column| {
            let (is_past, wrapped) = (b.ge_int(column, moving), b.sub_int(column, moving));
            b.select(is_past, wrapped, column)
        });
        let (is_first, last) = (b.eq_int(number, 0), b.int_like(step, moving));
        [ahead, b.select(is_first, last, behind)]
    }

    /// Shares the cells of a square among the team. Each thread may carry one value along.
    fn for_cells(
        &self,
        b: &mut Builder,
        team: &Team,
        (side, carried): (i64, &[Reg]),
        body: impl FnOnce(&mut Builder, [Reg; 2], &[Reg]) -> Vec<Reg>,
    ) -> Vec<Reg> {
        let [end, step] = [side * side, self.threads].map(|it| team.group.int(b, it));
        b.for_loop(team.member, end, step, carried, |b, cell, carried| {
            let cell = div_rem(b, cell, side).into();
            body(b, cell, carried)
        })
    }

    fn given(&self, b: &mut Builder, team: &Team, [row, column]: [Reg; 2]) -> Reg {
        let (low, high) = (b.min(row, column), b.max(row, column));
        let [row, column] = if self.lower { [high, low] } else { [low, high] };
        let (offset, exists) = (b.mul_int(row, self.size), b.lt_int(high, self.size));
        let offset = b.add(offset, column);
        let (input, index) = (team.input(b, 0), team.at(b, self.size * self.size, offset));
        b.load(input, index, 1, Some(exists))
    }

    /// Takes the matrix in, in units of its largest element. Returns that unit, and whether it is finite.
    fn enter(&self, b: &mut Builder, team: &Team) -> [Reg; 2] {
        let [zero, one, infinity] = [0.0, 1.0, f64::INFINITY].map(|it| b.float(team.element(), it));
        let own = self.for_cells(b, team, (self.size, &[zero]), |b, cell, largest| {
            let value = self.given(b, team, cell);
            let size = b.abs(value);
            vec![b.max(largest[0], size)]
        });
        let larger = |b: &mut Builder, x: &[Reg], y: &[Reg]| vec![b.max(x[0], y[0])];
        let largest = team.launch.teams.join_freely(b, team.group, &larger, own)[0];
        let (is_finite, is_zero) = (b.lt(largest, infinity), is_negligible(b, largest));
        let unit = b.select(is_zero, one, largest);
        self.for_cells(b, team, (self.side(), &[]), |b, cell, _| {
            let value = self.given(b, team, cell);
            let (scaled, is_diagonal) = (b.div(value, unit), b.eq(cell[0], cell[1]));
            let values = [b.select(is_finite, scaled, zero), b.select(is_diagonal, one, zero)];
            for (of_vectors, value) in self.squares().zip(values) {
                let index = self.cell(b, team.own_shared, of_vectors, cell);
                b.store(team.shared, index, value, None);
            }
            Vec::new()
        });
        [unit, is_finite]
    }

    fn squares(&self) -> impl Iterator<Item = bool> {
        [false, true].into_iter().take(1 + usize::from(self.has_vectors))
    }

    /// The group's first threads do this for all its teams, so that they fill their subgroups.
    fn find_rotations(
        &self,
        b: &mut Builder,
        team: &Team,
        step: Reg,
        [flag, sweep]: [Reg; 2],
        flags: Memory,
    ) {
        let (slot, number) = div_rem(b, team.group.thread, self.pairs());
        let has_pair = b.lt_int(slot, team.launch.teams.width);
        b.if_then(has_pair, |b| {
            let (start, [p, q]) =
                (b.mul_int(slot, self.shared_elements()), self.pair(b, step, number));
            let values = [[p, p], [q, q], [p, q]].map(|cell| {
                let index = self.cell(b, start, false, cell);
                b.load(team.shared, index, 1, None)
            });
            let ((Rotation { sine, shrink }, needed), offset) =
                (Rotation::new(b, values), b.mul_int(number, 2));
            let (index, both) = (b.add(start, offset), b.concat(&[sine, shrink]));
            b.store(team.shared, index, both, None);
            b.store(flags, flag, sweep, Some(needed));
        });
    }

    fn rotate(&self, b: &mut Builder, team: &Team, step: Reg) {
        self.for_cells(b, team, (self.pairs(), &[]), |b, numbers, _| {
            let [rows, columns] = numbers.map(|number| self.pair(b, step, number));
            let [of_rows, of_columns] = numbers.map(|number| {
                let offset = b.mul_int(number, 2);
                let index = b.add(team.own_shared, offset);
                let both = b.load(team.shared, index, 2, None);
                Rotation { sine: b.extract(both, 0), shrink: b.extract(both, 1) }
            });
            for of_vectors in self.squares() {
                let cells = rows.map(|row| {
                    columns.map(|column| self.cell(b, team.own_shared, of_vectors, [row, column]))
                });
                let old = cells.map(|row| row.map(|index| b.load(team.shared, index, 1, None)));
                let mut new = old.map(|row| of_columns.apply(b, row));
                if !of_vectors {
                    let [left, right] = [0, 1].map(|at| of_rows.apply(b, [new[0][at], new[1][at]]));
                    let (zero, is_own) = (b.zero(team.element()), b.eq(numbers[0], numbers[1]));
                    let is_turned = b.ne(of_rows.sine, zero);
                    let vanishes = b.and(is_own, is_turned);
                    let couplings = [right[0], left[1]].map(|it| b.select(vanishes, zero, it));
                    new = [[left[0], couplings[0]], [couplings[1], right[1]]];
                }
                for (&index, &value) in cells.as_flattened().iter().zip(new.as_flattened()) {
                    b.store(team.shared, index, value, None);
                }
            }
            Vec::new()
        });
    }

    fn iterate(&self, b: &mut Builder, team: &Team) {
        // It holds the last sweep that needed a rotation, counted from one.
        let (flags, flag, zero) =
            (b.local(Scalar::I32, 1), team.group.int(b, 0), b.zero(Scalar::I32));
        let leads = b.eq_int(team.group.thread, 0);
        b.store(flags, flag, zero, Some(leads));
        b.barrier();
        let goes_on = |b: &mut Builder, done: &[Reg]| {
            let last = b.load(flags, flag, 1, None);
            b.barrier();
            let (has_changed, has_time) = (b.eq(last, done[0]), b.lt_int(done[0], MAX_SWEEPS));
            b.and(has_changed, has_time)
        };
        b.while_loop(&[zero], goes_on, |b, done| {
            let sweep = b.add_int(done[0], 1);
            b.repeat(b.scalar_of(flag), self.side() - 1, &[], |b, step, _| {
                self.find_rotations(b, team, step, [flag, sweep], flags);
                b.barrier();
                self.rotate(b, team, step);
                b.barrier();
                Vec::new()
            });
            vec![sweep]
        });
    }

    /// Stores each value, and its vector, at its rank.
    fn leave(&self, b: &mut Builder, team: &Team, [unit, is_finite]: [Reg; 2]) {
        let values = team.result(b, usize::from(self.has_vectors), team.element());
        let vectors = self.has_vectors.then(|| team.result(b, 0, team.element()));
        let nan = b.float(team.element(), f64::NAN);
        let [zero, end, one, step] =
            [0, self.size, 1, self.threads].map(|it| team.group.int(b, it));
        let read = |b: &mut Builder, of_vectors: bool, cell: [Reg; 2]| {
            let index = self.cell(b, team.own_shared, of_vectors, cell);
            b.load(team.shared, index, 1, None)
        };
        let write = |b: &mut Builder, memory: Memory, index: Reg, value: Reg| {
            let value = b.select(is_finite, value, nan);
            b.store(memory, index, value, Some(team.exists));
        };
        b.for_each(team.member, end, step, |b, column| {
            let own = read(b, false, [column; 2]);
            let rank = b.for_loop(zero, end, one, &[zero], |b, other, rank| {
                let (value, is_earlier) = (read(b, false, [other; 2]), b.lt(other, column));
                let orders = [b.le(value, own), b.lt(value, own)];
                let precedes = b.select(is_earlier, orders[0], orders[1]);
                let precedes = b.convert(precedes, b.scalar_of(zero));
                vec![b.add(rank[0], precedes)]
            })[0];
            let (index, value) = (team.at(b, self.size, rank), b.mul(own, unit));
            write(b, values, index, value);
            let Some(vectors) = vectors else { return };
            b.for_each(zero, end, one, |b, row| {
                let (offset, value) = (b.mul_int(row, self.size), read(b, true, [row, column]));
                let offset = b.add(offset, rank);
                let index = team.at(b, self.size * self.size, offset);
                write(b, vectors, index, value);
            });
        });
    }
}

impl Algorithm for Jacobi {
    fn threads(&self) -> i64 {
        self.threads
    }

    fn shared_elements(&self) -> i64 {
        self.side() * (1 + self.squares().count() as i64 * (self.side() + 1))
    }

    fn joined_words(&self, element: Scalar) -> i64 {
        element.bytes() as i64 / 4
    }

    fn emit(&self, b: &mut Builder, team: &Team) {
        let unit = self.enter(b, team);
        self.iterate(b, team);
        self.leave(b, team, unit);
    }
}
