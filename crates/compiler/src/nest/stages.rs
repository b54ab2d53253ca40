//! Sorts a nest's reductions and stores into passes over a row.

use millstream_kernel::index::{Var, Vars};

use super::{Expr, ExprId, Nest, Order, by_stride, points};

/// One pass over the inner variables of a row. It uses only the reductions of earlier stages, and
/// its own if that is a scan.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stage {
    /// From the longest stride to the shortest, in the stage's largest access, unless the order is fixed.
    pub inner: Vec<Var>,
    pub reductions: Vec<ExprId>,
    /// Positions in `Nest::stores`.
    pub stores: Vec<usize>,
}

impl Nest {
    pub fn stages(&self) -> Vec<Stage> {
        if let Some(scatter) = &self.scatter {
            let stores = (0..self.stores.len()).collect();
            return vec![Stage { inner: scatter.ordered.clone(), reductions: Vec::new(), stores }];
        }
        let mut stages: Vec<(usize, Stage)> = Vec::new();
        let place =
            |stages: &mut Vec<(usize, Stage)>, level: usize, inner: &[Var], is_fixed: bool| {
                let same = |(own, stage): &(usize, Stage)| {
                    let order_suits =
                        !is_fixed || !self.has_fixed_order(stage) || stage.inner == inner;
                    *own == level && Vars::of(&stage.inner) == Vars::of(inner) && order_suits
                };
                let position = stages.iter().position(same).unwrap_or_else(|| {
                    stages.push((level, Stage { inner: inner.to_vec(), ..Stage::default() }));
                    stages.len() - 1
                });
                if is_fixed {
                    stages[position].1.inner = inner.to_vec();
                }
                position
            };

        // An expression's level counts the reductions that must finish, one after another, before it.
        let mut levels = Vec::with_capacity(self.exprs.len());
        for (id, expr) in self.exprs.iter() {
            let level =
                expr.children().iter().map(|child| levels[child.index()]).max().unwrap_or(0);
            levels.push(match expr {
                Expr::Reduce(reduction) => {
                    let stage = place(
                        &mut stages,
                        level,
                        &reduction.vars,
                        self.exprs.order(id) == Order::Fixed,
                    );
                    stages[stage].1.reductions.push(id);
                    level + usize::from(!reduction.running)
                }
                _ => level,
            });
        }
        for (position, store) in self.stores.iter().enumerate() {
            let mut inner = by_stride(&store.index);
            inner.retain(|var| !self.outer.contains(var));
            let level = store.roots().map(|root| levels[root.index()]).max().unwrap_or(0);
            let stage = place(&mut stages, level, &inner, false);
            stages[stage].1.stores.push(position);
        }
        stages.sort_by_key(|(level, _)| *level);
        stages.into_iter().map(|(_, stage)| self.in_memory_order(stage)).collect()
    }

    /// What a stage evaluates at each of its points.
    pub fn stage_roots(&self, stage: &Stage) -> Vec<ExprId> {
        let reduced = stage.reductions.iter().flat_map(|&id| &self.exprs.reduction(id).operands);
        let stored = stage.stores.iter().flat_map(|&position| self.stores[position].roots());
        let valid = self.scatter.iter().map(|scatter| scatter.valid);
        reduced.copied().chain(stored).chain(valid).collect()
    }

    /// All that a stage evaluates, in order, short of the insides of reductions.
    pub fn stage_exprs(&self, stage: &Stage) -> Vec<ExprId> {
        self.exprs
            .needed(&self.stage_roots(stage), |id| matches!(self.exprs[id], Expr::Reduced(..)))
    }

    /// Whether a stage must take its points in the row-major order of its inner variables.
    pub fn has_fixed_order(&self, stage: &Stage) -> bool {
        stage.reductions.iter().any(|&id| self.exprs.order(id) == Order::Fixed)
    }

    fn in_memory_order(&self, mut stage: Stage) -> Stage {
        if stage.inner.len() < 2 || self.has_fixed_order(&stage) {
            return stage;
        }
        let loads = self.stage_exprs(&stage).into_iter().filter_map(|id| match &self.exprs[id] {
            Expr::Load(load) => Some(&load.index),
            _ => None,
        });
        let stores = stage.stores.iter().map(|&position| &self.stores[position].index);
        let order = loads.chain(stores).map(by_stride).max_by_key(|vars| points(vars));
        let order = order.unwrap_or_default();
        stage.inner.sort_by_key(|var| order.iter().position(|own| own == var));
        stage
    }
}
