//! Reshapes a nest's loops without changing what it computes.

use itertools::Itertools;
use millstream_kernel::index::{Atom, Index, Var, Vars, gcd};

use super::{Exprs, Nest, Order, Substitution, by_stride};

impl Nest {
    /// Splits variables wherever that removes a division from an index.
    pub fn refine(&mut self) {
        loop {
            let division = self.indices().find_map(|index| self.division_in(index));
            if !division.is_some_and(|(var, fine)| self.split(var, fine)) {
                return;
            }
        }
    }

    /// Replaces `var` with two variables, of which the faster has the extent `fine`.
    pub fn split(&mut self, var: Var, fine: i64) -> bool {
        let Some(low) = Vars::of(&self.vars()).fresh(fine) else { return false };
        let high = Var { id: var.id, extent: var.extent / fine };
        *self = self.substituted(&Substitution::from_iter([(var, Index::row_major(&[high, low]))]));
        true
    }

    /// A variable to split, and the extent of its faster part, that would remove a division.
    pub fn division_in(&self, index: &Index) -> Option<(Var, i64)> {
        let mut found = None;
        index.visit(None, &mut |inner, divisor| {
            let Some(divisor) = divisor else { return };
            for (atom, scale) in inner.terms() {
                let Atom::Var(var) = *atom else { continue };
                let period = gcd(divisor / gcd(divisor, scale.abs()), var.extent);
                if 1 < period && period < var.extent && !self.scans(var) {
                    found = found.or(Some((var, period)));
                }
            }
        });
        found
    }

    fn scans(&self, var: Var) -> bool {
        self.reductions().any(|(_, reduction)| reduction.running && reduction.vars.contains(&var))
    }

    /// Writes the nest out once for each value of an outer variable.
    pub fn unroll(&mut self, var: Var) {
        let (mut exprs, mut stores, roots) = (Exprs::default(), Vec::new(), self.roots());
        for value in 0..var.extent {
            let fixed = Substitution::from_iter([(var, value.into())]);
            let imported = exprs.import(&self.exprs, &roots, &fixed, Exprs::add);
            stores.extend(self.stores.iter().map(|store| imported.store(&exprs, store)));
        }
        self.outer.retain(|&own| own != var);
        (self.exprs, self.stores) = (exprs, stores);
        self.prune();
    }

    /// Merges variables that always move as one, orders the loops as memory is ordered, and numbers
    /// the variables in that order, so that nests that do the same work are equal.
    pub fn normalize(&mut self) {
        let mut vars = self.vars();
        let mut merged: Vec<(Var, Var)> = Vec::new();
        let pairs = vars.iter().copied().tuple_combinations().flat_map(|(a, b)| [(a, b), (b, a)]);
        for (slow, fast) in pairs {
            let free =
                merged.iter().all(|&(a, b)| a != slow && b != fast && (a, b) != (fast, slow));
            if free && self.move_as_one(slow, fast) {
                merged.push((slow, fast));
            }
        }
        let largest = self.stores.iter().rev().max_by_key(|store| by_stride(&store.index).len());
        let order = largest.map(|store| by_stride(&store.index)).unwrap_or_default();
        self.outer.sort_by_key(|var| order.iter().position(|own| own == var));
        vars[..self.outer.len()].copy_from_slice(&self.outer);

        // A chain of merged variables keeps its fastest one, whose strides are the chain's.
        let slower = |fast: &Var| merged.iter().find(|pair| pair.1 == *fast).map(|pair| pair.0);
        let mut ids = Vars::default();
        let substitution = vars.iter().map(|&var| {
            if merged.iter().any(|pair| pair.0 == var) {
                return (var, 0.into());
            }
            let chain = std::iter::successors(Some(var), slower).take(vars.len());
            let renamed = ids.fresh(chain.map(|var| var.extent).product());
            (var, renamed.expect("there are no more variables than before").into())
        });
        *self = self.substituted(&substitution.collect());
    }

    fn move_as_one(&self, slow: Var, fast: Var) -> bool {
        let together = |vars: &[Var]| vars.contains(&slow) == vars.contains(&fast);
        let in_order = |vars: &[Var]| {
            !vars.contains(&slow) || vars.windows(2).any(|pair| pair == [slow, fast])
        };
        let mut joined = together(&self.outer)
            && self.reductions().all(|(id, reduction)| {
                together(&reduction.vars)
                    && (self.exprs.order(id) != Order::Fixed || in_order(&reduction.vars))
            })
            && self.scatter.iter().all(|scatter| in_order(&scatter.ordered));
        let mut named = false;
        let scale = |index: &Index, var| {
            index.terms().iter().find(|term| term.0 == Atom::Var(var)).map_or(0, |term| term.1)
        };
        for index in self.indices() {
            if !joined {
                break;
            }
            index.visit(None, &mut |index, _| {
                joined &= scale(index, slow) == scale(index, fast) * fast.extent;
                named |= scale(index, fast) != 0;
            });
        }
        joined && named
    }
}
