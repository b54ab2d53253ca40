//! The three linear maps of a one-dimensional Winograd convolution, by the Toom-Cook construction.
//!
//! Polynomials are evaluated at zero, at pairs of opposite points, and at infinity, in that order.
//! The two of a pair share their even and odd parts, which nearly halves the arithmetic.

use itertools::Itertools;
use millstream_kernel::{Builder, Reg};

/// The positive points, by their number. They are short binary fractions, so that only the map of
/// the taps has rounded coefficients, and are spread around one to keep errors small.
const PAIRS: [&[f64]; 3] = [&[1.0], &[0.625, 1.5], &[0.5, 1.0, 2.0]];

/// `outputs` results of a filter of `taps`, from `outputs + taps - 1` products: 4, 6 or 8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Algorithm {
    pub outputs: i64,
    pub taps: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Map {
    /// From a patch of the image to the points.
    Image,
    /// From the taps to the points.
    Taps,
    /// From the points to the results.
    Results,
}

impl Algorithm {
    pub fn points(self) -> i64 {
        self.outputs + self.taps - 1
    }

    /// How many values a map takes, and how many it gives.
    pub fn arity(self, map: Map) -> (i64, i64) {
        match map {
            Map::Image => (self.points(), self.points()),
            Map::Taps => (self.taps, self.points()),
            Map::Results => (self.points(), self.outputs),
        }
    }

    pub fn apply(self, b: &mut Builder, map: Map, values: &[Reg]) -> Vec<Reg> {
        if map == Map::Results {
            return self.interpolate(b, values);
        }
        let row =
            |point| if map == Map::Image { self.image_row(point) } else { self.taps_row(point) };
        let terms = |point| row(point).into_iter().zip(values.iter().copied());
        let mut results = vec![combine(b, terms(Some(0.0)))];
        for &point in self.pairs() {
            let [even, odd] =
                [0, 1].map(|parity| combine(b, terms(Some(point)).skip(parity).step_by(2)));
            results.extend([b.add(even, odd), b.sub(even, odd)]);
        }
        results.push(combine(b, terms(None)));
        results
    }

    fn interpolate(self, b: &mut Builder, values: &[Reg]) -> Vec<Reg> {
        let pairs =
            values[1..].iter().tuples().map(|(&x, &y)| [b.add(x, y), b.sub(x, y)]).collect_vec();
        let result = |power: i64| {
            let weights = self.pairs().iter().map(|point| point.powi(power as i32));
            let paired = weights.zip(pairs.iter().map(|parts| parts[power as usize % 2]));
            let at_zero = (power == 0).then_some((1.0, values[0]));
            let at_infinity =
                (power == self.outputs - 1).then_some((1.0, values[values.len() - 1]));
            combine(b, paired.chain(at_zero).chain(at_infinity))
        };
        (0..self.outputs).map(result).collect()
    }

    fn pairs(self) -> &'static [f64] {
        PAIRS[self.points() as usize / 2 - 2]
    }

    /// The finite points other than this one. `None` is infinity.
    fn others(self, point: Option<f64>) -> impl Iterator<Item = f64> {
        let all = self.pairs().iter().flat_map(|&point| [point, -point]).chain([0.0]);
        all.filter(move |&other| Some(other) != point)
    }

    /// The polynomial whose roots are the other points, from its constant term up.
    fn image_row(self, point: Option<f64>) -> Vec<f64> {
        self.others(point).fold(vec![1.0], |polynomial, root| {
            let raised = [0.0].iter().chain(&polynomial);
            raised
                .zip(polynomial.iter().chain(&[0.0]))
                .map(|(high, low)| high - root * low)
                .collect()
        })
    }

    fn taps_row(self, point: Option<f64>) -> Vec<f64> {
        let Some(value) = point else {
            return (1..=self.taps).map(|tap| f64::from(tap == self.taps)).collect();
        };
        let scale: f64 = self.others(point).map(|other| value - other).product();
        (0..self.taps).map(|power| value.powi(power as i32) / scale).collect()
    }
}

/// A weighted sum. It starts from a weight of one, if there is one, to save a multiplication.
fn combine(b: &mut Builder, terms: impl Iterator<Item = (f64, Reg)>) -> Reg {
    let terms = terms.filter(|term| term.0 != 0.0).sorted_by_key(|term| term.0 != 1.0);
    let sum = terms.fold(None, |sum, (weight, value)| {
        let factor = b.float_like(value, weight);
        Some(match sum {
            None if weight == 1.0 => value,
            None => b.mul(value, factor),
            Some(sum) if weight == 1.0 => b.add(sum, value),
            Some(sum) if weight == -1.0 => b.sub(sum, value),
            Some(sum) => b.fma(value, factor, sum),
        })
    });
    sum.expect("every row of a map has a term")
}
