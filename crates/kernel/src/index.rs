//! Quasi-affine integer expressions over loop variables, kept simplified by their ranges.
//!
//! Every view of a tensor is a map from one `Index` per axis to another, so views compose here
//! and cost nothing at run time.

use std::fmt;
use std::ops::{Add, Mul, Sub};
use std::sync::Arc;

use itertools::{EitherOrBoth, Itertools};
use smallvec::SmallVec;

/// A loop variable that runs from 0 up to `extent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Var {
    /// Below `Var::LIMIT`, and unique within a loop nest.
    pub id: u32,
    pub extent: i64,
}

impl Var {
    pub const LIMIT: u32 = u128::BITS;
}

/// A set of variables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Vars(u128);

impl Vars {
    pub fn of(vars: &[Var]) -> Self {
        Self(vars.iter().fold(0, |set, var| set | 1 << var.id))
    }

    pub fn contains(self, var: Var) -> bool {
        self.0 >> var.id & 1 == 1
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// A variable whose id is not in the set, which then holds it.
    pub fn fresh(&mut self, extent: i64) -> Option<Var> {
        let id = self.0.trailing_ones();
        (id < Var::LIMIT).then(|| {
            self.0 |= 1 << id;
            Var { id, extent }
        })
    }
}

/// An integer that is computed from tensor contents, and already clamped to `0..=max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Data {
    /// Names the computation; what it means is up to the user of the index.
    pub id: u32,
    pub max: i64,
    pub vars: Vars,
}

/// Something that an index is a linear combination of. No atom is ever negative, and neither is
/// what a `Div` or a `Mod` divides.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    Var(Var),
    Data(Arc<Data>),
    Div(Arc<Index>, i64),
    Mod(Arc<Index>, i64),
}

impl Atom {
    fn range(&self) -> (i64, i64) {
        match self {
            Atom::Var(var) => (0, var.extent - 1),
            Atom::Data(data) => (0, data.max),
            Atom::Div(inner, by) => {
                let (low, high) = inner.range();
                (low / by, high / by)
            }
            Atom::Mod(_, by) => (0, by - 1),
        }
    }

    pub fn vars(&self) -> Vars {
        match self {
            Atom::Var(var) => Vars::of(&[*var]),
            Atom::Data(data) => data.vars,
            Atom::Div(inner, _) | Atom::Mod(inner, _) => inner.vars(),
        }
    }
}

/// A sum of atoms times coefficients, plus a constant. Division rounds down.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Index {
    /// Sorted by atom, with no zero coefficient.
    terms: SmallVec<[(Atom, i64); 3]>,
    constant: i64,
}

impl From<i64> for Index {
    fn from(constant: i64) -> Self {
        Self { terms: SmallVec::new(), constant }
    }
}

impl From<Var> for Index {
    fn from(var: Var) -> Self {
        Self::atom(Atom::Var(var))
    }
}

impl From<Data> for Index {
    fn from(data: Data) -> Self {
        Self::atom(Atom::Data(Arc::new(data)))
    }
}

impl Index {
    fn atom(atom: Atom) -> Self {
        match atom.range() {
            (low, high) if low >= high => low.into(),
            _ => Self { terms: smallvec::smallvec![(atom, 1)], constant: 0 },
        }
    }

    /// The position of `axes` in a row-major array of this shape.
    pub fn flatten(axes: &[Index], shape: &[usize]) -> Self {
        let sum = axes.iter().zip(shape);
        sum.fold(Self::from(0), |flat, (axis, &size)| flat * size as i64 + axis).rejoined()
    }

    /// The position of `vars` in the row-major order of their own extents.
    pub fn row_major(vars: &[Var]) -> Self {
        vars.iter().fold(Self::from(0), |flat, &var| flat * var.extent + &var.into())
    }

    /// The inverse of `flatten`. A position out of range gives a first axis that is out of range.
    pub fn unflatten(&self, shape: &[usize]) -> Vec<Index> {
        let mut stride: i64 = shape.iter().map(|&size| size as i64).product();
        let axes = shape.iter().enumerate().map(|(axis, &size)| {
            stride /= size as i64;
            let quotient = self.div(stride);
            if axis == 0 { quotient } else { quotient.rem(size as i64) }
        });
        axes.collect()
    }

    pub fn terms(&self) -> &[(Atom, i64)] {
        &self.terms
    }

    pub fn offset(&self) -> i64 {
        self.constant
    }

    pub fn as_constant(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.constant)
    }

    /// The least and the greatest value that it may take.
    pub fn range(&self) -> (i64, i64) {
        self.terms.iter().fold((self.constant, self.constant), |(low, high), (atom, scale)| {
            let (first, last) = atom.range();
            let (a, b) = (first * scale, last * scale);
            (low + a.min(b), high + a.max(b))
        })
    }

    pub fn vars(&self) -> Vars {
        self.terms.iter().fold(Vars::default(), |set, (atom, _)| set.union(atom.vars()))
    }

    /// Whether it is a linear combination of variables alone.
    pub fn is_affine(&self) -> bool {
        self.terms.iter().all(|(atom, _)| matches!(atom, Atom::Var(_)))
    }

    /// Whether it holds a division or a remainder.
    pub fn divides(&self) -> bool {
        self.terms.iter().any(|(atom, _)| matches!(atom, Atom::Div(..) | Atom::Mod(..)))
    }

    /// How far one step of `var` moves it, if that is always the same.
    pub fn stride(&self, var: Var) -> Option<i64> {
        let mut stride = 0;
        for (atom, scale) in &self.terms {
            match atom {
                Atom::Var(own) if own.id == var.id => stride = *scale,
                _ if atom.vars().contains(var) => return None,
                _ => {}
            }
        }
        Some(stride)
    }

    /// Whether it is a multiple of `lanes` whenever `var` is.
    pub fn is_aligned(&self, var: Var, lanes: i64) -> bool {
        let mut others = self.terms.iter().filter(|(atom, _)| *atom != Atom::Var(var));
        self.constant % lanes == 0 && others.all(|(_, scale)| scale % lanes == 0)
    }

    /// Calls `visit` on this index, and on each that it divides, with the divisor.
    pub fn visit(&self, divisor: Option<i64>, visit: &mut impl FnMut(&Index, Option<i64>)) {
        visit(self, divisor);
        for (atom, _) in &self.terms {
            if let Atom::Div(inner, by) | Atom::Mod(inner, by) = atom {
                inner.visit(Some(*by), visit);
            }
        }
    }

    /// Calls `visit` on each `Data` in it.
    pub fn visit_data(&self, visit: &mut impl FnMut(&Data)) {
        for (atom, _) in &self.terms {
            match atom {
                Atom::Var(_) => {}
                Atom::Data(data) => visit(data),
                Atom::Div(inner, _) | Atom::Mod(inner, _) => inner.visit_data(visit),
            }
        }
    }

    /// Replaces each variable and each `Data`, and simplifies.
    pub fn substitute(&self, var: &impl Fn(Var) -> Index, data: &impl Fn(&Data) -> Index) -> Self {
        let sum = self.terms.iter().fold(Self::from(self.constant), |sum, (atom, scale)| {
            let replaced = match atom {
                Atom::Var(own) => var(*own),
                Atom::Data(own) => data(own),
                Atom::Div(inner, by) => inner.substitute(var, data).div(*by),
                Atom::Mod(inner, by) => inner.substitute(var, data).rem(*by),
            };
            sum + &(replaced * *scale)
        });
        sum.rejoined()
    }

    /// Rounds down. `by` is positive.
    pub fn div(&self, by: i64) -> Self {
        let (quotient, rest) = self.split(by);
        if rest.range().1 < by {
            return quotient;
        }
        if let Some(line) = rest.through_two_values(|value| value / by) {
            return quotient + &line;
        }
        if let Some((factor, coarse, _)) = rest.factor(by) {
            return quotient + &coarse.div(by / factor);
        }
        let divided = match rest.terms.as_slice() {
            [(Atom::Div(inner, first), 1)] => {
                (Self::clone(inner) + rest.constant * first).div(first * by)
            }
            [(Atom::Mod(inner, period), 1)] if rest.constant == 0 && period % by == 0 => {
                inner.div(by).rem(period / by)
            }
            _ => Self::atom(Atom::Div(Arc::new(rest), by)),
        };
        quotient + &divided
    }

    /// The remainder that goes with `div`, which is never negative.
    pub fn rem(&self, by: i64) -> Self {
        let (_, rest) = self.split(by);
        if rest.range().1 < by {
            return rest;
        }
        if let Some(line) = rest.through_two_values(|value| value % by) {
            return line;
        }
        if let Some((factor, coarse, fine)) = rest.factor(by) {
            return coarse.rem(by / factor) * factor + &fine;
        }
        match rest.terms.as_slice() {
            [(Atom::Mod(inner, period), 1)] if period % by == 0 => {
                (Self::clone(inner) + rest.constant).rem(by)
            }
            _ => Self::atom(Atom::Mod(Arc::new(rest), by)),
        }
    }

    /// Any function of one variable that has only two values is affine in it.
    fn through_two_values(&self, function: impl Fn(i64) -> i64) -> Option<Self> {
        let [(Atom::Var(var @ Var { extent: 2, .. }), scale)] = self.terms[..] else { return None };
        let (first, second) = (function(self.constant), function(self.constant + scale));
        Some(Self::from(var) * (second - first) + first)
    }

    /// Writes it as `by * quotient + rest`, where the least value of `rest` is in `0..by`.
    fn split(&self, by: i64) -> (Self, Self) {
        let (mut quotient, mut rest) = (Self::from(0), Self::from(self.constant));
        for (atom, scale) in &self.terms {
            match scale % by {
                0 => quotient.terms.push((atom.clone(), scale / by)),
                _ => rest.terms.push((atom.clone(), *scale)),
            }
        }
        quotient.constant = rest.range().0.div_euclid(by);
        rest.constant -= quotient.constant * by;
        (quotient, rest)
    }

    /// Writes it as `factor * coarse + fine`, with `fine` in `0..factor` and `factor` dividing `by`.
    fn factor(&self, by: i64) -> Option<(i64, Self, Self)> {
        let factors = self.terms.iter().map(|(_, scale)| gcd(scale.abs(), by));
        factors.filter(|&factor| factor > 1).sorted().rev().find_map(|factor| {
            let (coarse, fine) = self.split(factor);
            (fine.range().1 < factor).then_some((factor, coarse, fine))
        })
    }

    /// Puts `x / n * n + x % n` back together.
    fn rejoined(mut self) -> Self {
        let divisions = |index: &Self| {
            index
                .terms
                .iter()
                .filter(|term| matches!(term.0, Atom::Div(..) | Atom::Mod(..)))
                .count()
        };
        loop {
            let simpler = self.terms.iter().enumerate().find_map(|(position, (atom, scale))| {
                let Atom::Mod(inner, by) = atom else { return None };
                let mut others = self.clone();
                others.terms.remove(position);
                let expanded = others + &((Self::clone(inner) - &(inner.div(*by) * *by)) * *scale);
                (divisions(&expanded) < divisions(&self)).then_some(expanded)
            });
            match simpler {
                Some(simpler) => self = simpler,
                None => return self,
            }
        }
    }
}

pub fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Add<&Index> for Index {
    type Output = Index;

    fn add(mut self, other: &Index) -> Index {
        self.constant += other.constant;
        if other.terms.is_empty() {
            return self;
        }
        let pairs = self.terms.into_iter().merge_join_by(&other.terms, |a, b| a.0.cmp(&b.0));
        let terms = pairs.map(|pair| match pair {
            EitherOrBoth::Left(term) => term,
            EitherOrBoth::Right(term) => term.clone(),
            EitherOrBoth::Both((atom, a), (_, b)) => (atom, a + b),
        });
        Index { terms: terms.filter(|term| term.1 != 0).collect(), constant: self.constant }
    }
}

impl Sub<&Index> for Index {
    type Output = Index;

    fn sub(self, other: &Index) -> Index {
        self + &(other.clone() * -1)
    }
}

impl Add<i64> for Index {
    type Output = Index;

    fn add(mut self, constant: i64) -> Index {
        self.constant += constant;
        self
    }
}

impl Mul<i64> for Index {
    type Output = Index;

    fn mul(mut self, factor: i64) -> Index {
        if factor == 0 {
            return 0.into();
        }
        self.constant *= factor;
        self.terms.iter_mut().for_each(|term| term.1 *= factor);
        self
    }
}

/// The condition `0 <= index < limit`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Bound {
    pub index: Index,
    pub limit: i64,
}

impl Bound {
    /// Drops the terms that are too fine to matter, so that `0 <= 8 * a + b < 16` tests only `a`.
    pub fn new(index: Index, limit: i64) -> Self {
        match index.factor(limit.max(1)) {
            Some((factor, coarse, _)) => Self { index: coarse, limit: limit / factor },
            None => Self { index, limit },
        }
    }

    /// Its value, if that is the same everywhere.
    pub fn decided(&self) -> Option<bool> {
        let (low, high) = self.index.range();
        if high < 0 || low >= self.limit || self.limit <= 0 {
            return Some(false);
        }
        (low >= 0 && high < self.limit).then_some(true)
    }
}

impl fmt::Display for Var {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.id)
    }
}

impl fmt::Display for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.terms.iter().map(|(atom, scale)| {
            let atom = match atom {
                Atom::Var(var) => var.to_string(),
                Atom::Data(data) => format!("%{}", data.id),
                Atom::Div(inner, by) => format!("(({inner}) / {by})"),
                Atom::Mod(inner, by) => format!("(({inner}) % {by})"),
            };
            if *scale == 1 { atom } else { format!("{scale}*{atom}") }
        });
        let constant = self.constant != 0 || self.terms.is_empty();
        write!(f, "{}", terms.chain(constant.then(|| self.constant.to_string())).format(" + "))
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "0 <= {} < {}", self.index, self.limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VARS: [Var; 3] =
        [Var { id: 0, extent: 4 }, Var { id: 1, extent: 6 }, Var { id: 2, extent: 3 }];

    fn value_at(index: &Index, point: &[i64]) -> i64 {
        let fixed = index.substitute(&|var| point[var.id as usize].into(), &|&data| data.into());
        fixed.as_constant().unwrap()
    }

    #[test]
    fn a_reshape_and_its_inverse_cancel() {
        let flat = Index::row_major(&VARS);
        for shape in [&[2, 36][..], &[9, 8], &[3, 2, 4, 3], &[72], &[1, 8, 1, 9]] {
            assert_eq!(Index::flatten(&flat.unflatten(shape), shape), flat, "{shape:?}");
        }
    }

    #[test]
    fn simplification_keeps_values_ranges_and_bounds() {
        let points = VARS.iter().map(|var| 0..var.extent).multi_cartesian_product().collect_vec();
        let mut seed = 1u64;
        let mut pick = |choices: &[i64]| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            choices[(seed >> 33) as usize % choices.len()]
        };
        for _ in 0..1500 {
            let (mut index, mut values) = (Index::from(0), vec![0; points.len()]);
            for _ in 0..7 {
                let (step, by) = (pick(&[0, 1, 2, 3, 4, 5]), pick(&[1, 2, 3, 4, 6, 12, 18]));
                let (signed, shift) = (by * pick(&[1, 1, -1]), pick(&[0, 0, 0, -5, 1, 6]));
                index = match step {
                    0..3 => index + &(Index::from(VARS[step as usize]) * signed) + shift,
                    3 => index.div(by),
                    4 => index.rem(by),
                    _ => index * signed,
                };
                for (value, point) in values.iter_mut().zip(&points) {
                    *value = match step {
                        0..3 => *value + point[step as usize] * signed + shift,
                        3 => value.div_euclid(by),
                        4 => value.rem_euclid(by),
                        _ => *value * signed,
                    };
                }
            }
            let (limit, (low, high)) = (pick(&[1, 4, 6, 12]), index.range());
            let bound = Bound::new(index.clone(), limit);
            for (&value, point) in values.iter().zip(&points) {
                assert_eq!(value_at(&index, point), value, "{index} at {point:?}");
                assert!((low..=high).contains(&value), "{index} at {point:?}");
                let holds = (0..bound.limit).contains(&value_at(&bound.index, point));
                assert_eq!(holds, (0..limit).contains(&value), "{bound} at {point:?}");
            }
        }
    }
}
