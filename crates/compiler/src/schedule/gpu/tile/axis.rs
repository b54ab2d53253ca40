//! Several loop variables taken as one axis of a matrix.

use millstream_kernel::index::{Var, gcd};
use millstream_kernel::{Builder, Reg};

use crate::nest::points;
use crate::schedule::gpu::part::below;
use crate::schedule::{Lanes, Point};

/// The variables in row-major order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Axis(pub Vec<Var>);

impl Axis {
    pub fn extent(&self) -> usize {
        points(&self.0) as usize
    }

    /// How many positions share a value of the slowest variable.
    pub fn period(&self) -> usize {
        points(self.0.get(1..).unwrap_or_default()) as usize
    }

    pub fn fastest(&self) -> Option<Var> {
        self.0.last().copied()
    }

    /// The longest aligned run, of at most `most` positions, in which only one variable changes.
    pub fn run(&self, most: usize) -> usize {
        self.fastest().map_or(1, |var| gcd(var.extent, most as i64) as usize)
    }

    pub fn contains(&self, b: &mut Builder, position: Reg) -> Option<Reg> {
        below(b, position, self.extent() as i64)
    }

    /// `point` at a position on this axis.
    pub fn at(&self, b: &mut Builder, point: &Point, position: Reg) -> Point {
        let mut rest = position;
        let mut bindings = Vec::new();
        for (depth, &var) in self.0.iter().enumerate().rev() {
            let (quotient, remainder) = divide(b, rest, var.extent as usize);
            bindings.push((var, if depth == 0 { rest } else { remainder }));
            rest = quotient;
        }
        point.with_all(bindings.into_iter().rev())
    }

    /// `point` with lanes over a [`Self::run`] that starts at `position`.
    pub fn across(&self, b: &mut Builder, point: &Point, position: Reg, count: usize) -> Point {
        let point = self.at(b, point, position);
        let Some(var) = self.fastest().filter(|_| count > 1) else { return point };
        point.across(point.get(var), Lanes { var, count: count as u16, mask: None })
    }
}

/// The quotient and the remainder of a number that is not negative.
pub fn divide(b: &mut Builder, number: Reg, by: usize) -> (Reg, Reg) {
    let scalar = b.scalar_of(number);
    // Unsigned division is the cheaper.
    let unsigned = b.convert(number, scalar.unsigned());
    let (quotient, remainder) = (b.div_int(unsigned, by as i64), b.rem_int(unsigned, by as i64));
    (b.convert(quotient, scalar), b.convert(remainder, scalar))
}

/// `start + count * step`, in the type of `start`.
pub fn advance(b: &mut Builder, start: Reg, count: Reg, step: usize) -> Reg {
    let count = b.convert(count, b.scalar_of(start));
    let distance = b.mul_int(count, step as i64);
    b.add(start, distance)
}
