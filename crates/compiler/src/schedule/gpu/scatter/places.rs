//! Where a scatter's updates land, for the schedules that work that out once for all the rows.

use itertools::Itertools;
use millstream_kernel::index::{Index, Var, Vars};
use millstream_kernel::{Builder, Reg};

use super::scatter_of;
use crate::nest::{Expr, ExprId, Nest, data_in, points};
use crate::schedule::destinations::Destinations;
use crate::schedule::gpu::part::{Group, div_rem, locate};
use crate::schedule::{Context, Point};

#[derive(Clone)]
pub struct Places {
    /// The outer variables that an update's place depends on. Each of their points has a list of updates.
    pub batch: Vec<Var>,
    ordered: Vec<Var>,
    key: Index,
    valid: ExprId,
    /// It stands for the key in `index`, the stores' index.
    pub place: Var,
    pub index: Index,
}

impl Places {
    /// `None` if the nest has no variable to spare.
    pub fn new(nest: &Nest, destinations: &Destinations) -> Option<Self> {
        let (scatter, key) = (scatter_of(nest), destinations.key.clone());
        let deciding = key.vars().union(nest.exprs.vars(scatter.valid));
        let place = Vars::of(&nest.vars()).fresh(destinations.count())?;
        Some(Self {
            batch: nest.outer.iter().copied().filter(|&var| deciding.contains(var)).collect(),
            ordered: scatter.ordered.clone(),
            key,
            valid: scatter.valid,
            place,
            index: Index::from(place) * destinations.stride + &destinations.base,
        })
    }

    pub fn count(&self) -> i64 {
        self.place.extent
    }

    pub fn lists(&self) -> i64 {
        points(&self.batch)
    }

    /// In each list.
    pub fn updates(&self) -> i64 {
        points(&self.ordered)
    }

    pub fn entries(&self) -> i64 {
        self.lists() * self.updates()
    }

    /// Whether they are the same in each trip of the loop around the nest.
    pub fn are_invariant(&self, nest: &Nest, context: &Context) -> bool {
        let roots = data_in(&self.key).into_iter().chain([self.valid]).collect_vec();
        let needed = nest.exprs.needed(&roots, |_| false).into_iter();
        let loads = needed.filter_map(|id| match &nest.exprs[id] {
            Expr::Load(load) => Some(context.is_invariant(load.buffer)),
            _ => None,
        });
        loads.reduce(|all, this| all && this) == Some(true)
    }

    /// The point of a row's update of this number.
    pub fn update(&self, b: &mut Builder, row: &Point, number: Reg) -> Point {
        locate(b, row, &self.ordered, 1, number)
    }

    /// The point of an entry of the lists, and its update's number.
    pub fn entry(&self, b: &mut Builder, entry: Reg) -> (Point, Reg) {
        let (list, number) = div_rem(b, entry, self.updates());
        let list = locate(b, &Point::default(), &self.batch, 1, list);
        (self.update(b, &list, number), number)
    }

    /// An update's place, and whether it lands at all.
    pub fn of(&self, b: &mut Builder, group: &Group, point: &mut Point) -> (Reg, Reg) {
        (group.evaluator.index(b, point, &self.key), group.evaluator.value(b, point, self.valid))
    }

    /// A row's point at the place with this key, where `index` can be evaluated.
    pub fn at(&self, b: &mut Builder, group: &Group, row: &Point, key: Reg) -> Point {
        let key = b.min_int(key, self.count() - 1);
        row.with(self.place, b.convert(key, group.evaluator.signature.index))
    }
}
