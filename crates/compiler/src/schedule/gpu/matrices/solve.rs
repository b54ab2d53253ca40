//! Triangular solves, as `A X = B`: the other forms only have other strides. Each thread keeps one row
//! of a few right-hand sides. At each step, the thread whose row is solved hands it to the others.
//!
//! Like the BLAS's, it multiplies by the diagonal's reciprocals.

use millstream_graph::MatrixOp;
use millstream_kernel::{Builder, Reg};

use super::rows::{Row, padded, unmasked};
use super::{Algorithm, Team, eliminated};
use crate::schedule::div_ceil;
use crate::schedule::gpu::part::{power_above, power_below};
use crate::target::Gpu;

/// Beyond this, splitting the matrix leaves more of the work to products.
const MOST_ROWS: i64 = 128;
/// The most right-hand sides of a team.
const MOST_SIDES: i64 = 16;
/// The steps whose coefficients a thread loads together, while it takes those before.
const STEPS_AHEAD: i64 = 8;

pub struct Solve {
    size: i64,
    /// The right-hand sides: of the matrix, and of one team.
    sides: i64,
    own_sides: i64,
    lower: bool,
    unit_diagonal: bool,
    /// From row to row and from column to column, in `A` and in `B`.
    strides: [[i64; 2]; 2],
}

impl Solve {
    pub fn new(op: MatrixOp, count: i64, [rows, columns]: [i64; 2], gpu: &Gpu) -> Option<Self> {
        let MatrixOp::TriangularSolve { left, lower, unit_diagonal, transpose, .. } = op else {
            return None;
        };
        let (size, sides, of_sides) =
            if left { (rows, columns, [columns, 1]) } else { (columns, rows, [1, columns]) };
        // X A = B is the transpose of A' X' = B'.
        let (lower, of_matrix) =
            if transpose == left { (!lower, [1, size]) } else { (lower, [size, 1]) };
        let share = power_below(8 * count * sides * size / gpu.busy_threads());
        let (own_sides, strides) = (share.min(MOST_SIDES).min(sides), [of_matrix, of_sides]);
        (size <= MOST_ROWS).then_some(Self {
            size,
            sides,
            own_sides,
            lower,
            unit_diagonal,
            strides,
        })
    }

    fn rounds(&self) -> i64 {
        div_ceil(self.size, STEPS_AHEAD)
    }

    fn first_column(&self, b: &mut Builder, round: Reg) -> Reg {
        let block = if self.lower {
            round
        } else {
            let last = b.int_like(round, self.rounds() - 1);
            b.sub(last, round)
        };
        b.mul_int(block, STEPS_AHEAD)
    }

    /// Whether this thread's row takes in the solution's row `k`.
    fn depends_on(&self, b: &mut Builder, team: &Team, k: Reg) -> Reg {
        let [early, late] = if self.lower { [k, team.member] } else { [team.member, k] };
        let (is_before, exists) = (b.lt(early, late), b.lt_int(late, self.size));
        b.and(is_before, exists)
    }

    fn coefficients(&self, b: &mut Builder, team: &Team, round: Reg) -> Vec<Reg> {
        let (first, [down, stride]) = (self.first_column(b, round), self.strides[0]);
        let own = b.min_int(team.member, self.size - 1);
        let offsets = [b.mul_int(own, down), b.mul_int(first, stride)];
        let offset = b.add(offsets[0], offsets[1]);
        let (memory, start) = (team.input(b, 0), team.at(b, self.size * self.size, offset));
        // A round that lies wholly in the other triangle is not read.
        let is_needed = if self.lower {
            b.lt(first, own)
        } else {
            let last = b.add_int(first, STEPS_AHEAD - 1);
            b.gt(last, own)
        };
        let mask = |b: &mut Builder, column| {
            let exists = b.lt_int(first, self.size - column);
            Some(b.and(is_needed, exists))
        };
        Row { memory, first: start, stride, multiple: self.size }.load(b, STEPS_AHEAD, &mask)
    }

    /// What turns a row that has taken in all the others into the solution's.
    fn scale(&self, b: &mut Builder, team: &Team) -> Option<Reg> {
        (!self.unit_diagonal).then(|| {
            let (matrix, own) = (team.input(b, 0), b.min_int(team.member, self.size - 1));
            let offset = b.mul_int(own, self.size + 1);
            let index = team.at(b, self.size * self.size, offset);
            let (one, diagonal) = (b.float(team.element(), 1.0), b.load(matrix, index, 1, None));
            b.div(one, diagonal)
        })
    }
}

impl Algorithm for Solve {
    fn threads(&self) -> i64 {
        power_above(self.size)
    }

    fn parts(&self) -> i64 {
        div_ceil(self.sides, self.own_sides)
    }

    fn shared_elements(&self) -> i64 {
        2 * padded(self.own_sides)
    }

    fn emit(&self, b: &mut Builder, team: &Team) {
        let ([down, stride], own_sides) = (self.strides[1], self.own_sides);
        let (first_side, has_row) = (b.mul_int(team.part, own_sides), team.is_among(b, self.size));
        let offsets = [b.mul_int(team.member, down), b.mul_int(first_side, stride)];
        let offset = b.add(offsets[0], offsets[1]);
        let (memory, first) = (team.input(b, 1), team.at(b, self.size * self.sides, offset));
        let sides = Row { memory, first, stride, multiple: down | self.sides | own_sides };
        let exists = |b: &mut Builder, side| {
            let has_side = b.lt_int(first_side, self.sides - side);
            Some(b.and(has_row, has_side))
        };
        let scale = self.scale(b, team);
        let solved = |b: &mut Builder, row: &[Reg]| -> Vec<Reg> {
            row.iter().map(|&it| scale.map_or(it, |scale| b.mul(it, scale))).collect()
        };

        let zero = team.group.int(b, 0);
        let state = [self.coefficients(b, team, zero), sides.load(b, own_sides, &exists)].concat();
        let state = b.repeat(b.scalar_of(zero), self.rounds(), &state, |b, round, state| {
            let (coefficients, mut row) =
                (&state[..STEPS_AHEAD as usize], state[STEPS_AHEAD as usize..].to_vec());
            let (first, next) = (self.first_column(b, round), b.add_int(round, 1));
            let next = b.min_int(next, self.rounds() - 1);
            let ahead = self.coefficients(b, team, next);
            for step in 0..STEPS_AHEAD {
                let column = if self.lower { step } else { STEPS_AHEAD - 1 - step };
                let (k, step) = (b.add_int(first, column), team.group.int(b, step));
                let (shared, is_solved) =
                    (Row::aligned(team.shared, team.half_for(b, step)), b.eq(team.member, k));
                b.if_then(is_solved, |b| {
                    let solved = solved(b, &row);
                    shared.store(b, &solved, &unmasked);
                });
                b.barrier();
                let reduce = |b: &mut Builder| {
                    let known = shared.load(b, own_sides, &unmasked);
                    eliminated(b, &row, coefficients[column as usize], &known)
                };
                let depends = self.depends_on(b, team, k);
                row = b.if_else(depends, reduce, |_| row.clone());
            }
            [ahead, row].concat()
        });
        let (memory, solution) =
            (team.result(b, 0, team.element()), solved(b, &state[STEPS_AHEAD as usize..]));
        Row { memory, ..sides }.store(b, &solution, &exists);
    }
}
