//! Scatters that replace elements, where only the last update for each place counts.
//!
//! Every update writes its number at its place, and any one of them is left there. Those with a
//! higher number then put theirs by an atomic, so where none collide there is no atomic at all.

use millstream_kernel::index::Index;
use millstream_kernel::{Binary, Builder, Reg, Scalar};

use super::places::Places;
use super::{lanes, new_values, scatter_of, write};
use crate::nest::{BufferId, Combiner, Expr, Nest};
use crate::schedule::gpu::part::{Group, Launch, Part, Size, div_rem, locate};
use crate::schedule::{Context, Point};
use crate::target::Gpu;

/// A table of this many places is never too large, and otherwise it may have this many for each element written.
const SMALL_TABLE: i64 = 1 << 22;
const MOST_PLACES_EACH: i64 = 16;

#[derive(Clone, Copy)]
enum Stage {
    Claim,
    Contest,
    Write,
}

#[derive(Clone)]
struct Overwrite {
    nest: Nest,
    places: Places,
    stage: Stage,
    threads: i64,
    lanes: i64,
    /// For each list and place that has an update, the number of one.
    winners: BufferId,
}

pub fn is_overwrite(nest: &Nest) -> bool {
    let Combiner::General(function) = &scatter_of(nest).combiner else { return false };
    let mut results = (nest.stores.len()..).zip(&function.results);
    results.all(|(new, &id)| matches!(function.exprs[id], Expr::Operand(_, own) if own == new))
}

pub fn plan(nest: &Nest, places: &Places, gpu: &Gpu, context: &mut Context) -> Option<Vec<Launch>> {
    let (table, points) = (places.lists() * places.count(), nest.rows() * places.updates());
    let fits = table <= points.saturating_mul(MOST_PLACES_EACH).clamp(SMALL_TABLE, 1 << 30);
    (is_overwrite(nest) && fits).then_some(())?;
    let all = Overwrite {
        nest: nest.clone(),
        places: places.clone(),
        stage: Stage::Claim,
        threads: gpu.group_threads(),
        lanes: lanes(nest, points, gpu),
        winners: context.temporary(4 * table as usize),
    };
    let launch = |stage| -> Launch { vec![Box::new(Overwrite { stage, ..all.clone() })] };
    Some([Stage::Claim, Stage::Contest, Stage::Write].map(launch).into())
}

impl Overwrite {
    fn items(&self) -> i64 {
        match self.stage {
            Stage::Write => self.places.updates() * (self.nest.rows() / self.lanes),
            _ => self.places.entries(),
        }
    }

    /// An update's element of `winners`, and whether it lands.
    fn claim(&self, b: &mut Builder, group: &Group, point: &mut Point) -> (Reg, Reg) {
        let list = Index::row_major(&self.places.batch) * self.places.count();
        let (list, (place, valid)) =
            (group.evaluator.index(b, point, &list), self.places.of(b, group, point));
        (b.add(list, place), valid)
    }

    /// Whether the next update takes the same place, as most do where many take one.
    fn is_superseded(
        &self,
        b: &mut Builder,
        group: &Group,
        point: &Point,
        [number, claim]: [Reg; 2],
    ) -> Reg {
        let next = b.add_int(number, 1);
        let (exists, next) =
            (b.lt_int(next, self.places.updates()), b.min_int(next, self.places.updates() - 1));
        let mut point = self.places.update(b, point, next);
        let (other, valid) = self.claim(b, group, &mut point);
        let (same, lands) = (b.eq(other, claim), b.and(exists, valid));
        b.and(same, lands)
    }
}

impl Part for Overwrite {
    fn nest(&self) -> &Nest {
        &self.nest
    }

    fn size(&self) -> Size {
        Size::covering(self.items(), self.threads)
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let (nest, is_last) = (&self.nest, matches!(self.stage, Stage::Write));
        let winners = group.evaluator.signature.memory(b, self.winners, Scalar::U32, !is_last);
        group.for_item(b, self.items(), |b, item| {
            let (mut point, number) = if is_last {
                let (number, row) = div_rem(b, item, nest.rows() / self.lanes);
                let row = locate(b, &Point::default(), &nest.outer, self.lanes as u16, row);
                (self.places.update(b, &row, number), number)
            } else {
                self.places.entry(b, item)
            };
            let ((claim, valid), own) =
                (self.claim(b, group, &mut point), b.convert(number, Scalar::U32));
            if is_last {
                let winner = b.load(winners, claim, 1, Some(valid));
                let has_won = b.eq(winner, own);
                let writes = b.and(valid, has_won);
                let values = new_values(b, group.evaluator, nest, &mut point);
                return write(
                    b,
                    group.evaluator,
                    nest,
                    (&mut point, &nest.stores[0].index),
                    &values,
                    Some(writes),
                );
            }
            let is_superseded = self.is_superseded(b, group, &point, [number, claim]);
            let may_win = b.not(is_superseded);
            let competes = b.and(valid, may_win);
            if let Stage::Claim = self.stage {
                return b.store(winners, claim, own, Some(competes));
            }
            let holder = b.load(winners, claim, 1, Some(competes));
            let is_later = b.gt(own, holder);
            let wins = b.and(competes, is_later);
            b.atomic(Binary::Maximum, winners, claim, own, Some(wins));
        });
    }
}
