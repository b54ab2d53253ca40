//! Scatters that replace elements, where only the last update for each place counts.
//!
//! Every update writes its number at its place, and any one of them is left there. Those with a
//! higher number then put theirs by an atomic, so where none collide there is no atomic at all.

use millstream_kernel::index::Index;
use millstream_kernel::{Binary, Builder, Memory, Reg, Scalar};

use super::places::Places;
use super::{lanes, new_values, scatter_of, updates_each, write};
use crate::nest::{BufferId, Combiner, Expr, Nest};
use crate::schedule::gpu::part::{Group, Launch, Part, Size, div_rem, locate};
use crate::schedule::{Context, Point, div_ceil};
use crate::target::Gpu;

/// A table of this many places is never too large, and otherwise it may have this many for each element written.
const SMALL_TABLE: i64 = 1 << 22;
const MOST_PLACES_EACH: i64 = 16;
const PROBED_BLOCK: i64 = 4096;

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
    /// The items of a thread.
    each: i64,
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
        each: updates_each(places.entries(), gpu),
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

    /// Whether one of a few later updates takes the same place, as is likely where many take one.
    fn is_superseded(
        &self,
        b: &mut Builder,
        group: &Group,
        point: &Point,
        [number, claim]: [Reg; 2],
    ) -> Reg {
        // But for the first, these are the same for a whole group.
        let last = b.or_int(number, PROBED_BLOCK - 1);
        let probes = [b.add_int(number, 1), last, b.sub_int(last, 1), b.sub_int(last, 2)];
        probes.into_iter().fold(b.bool(false), |found, probe| {
            let probe = b.min_int(probe, self.places.updates() - 1);
            let mut point = self.places.update(b, point, probe);
            let (other, valid) = self.claim(b, group, &mut point);
            let (same, is_later) = (b.eq(other, claim), b.gt(probe, number));
            let lands_later = b.and(valid, is_later);
            let supersedes = b.and(same, lands_later);
            b.or(found, supersedes)
        })
    }

    fn compete(&self, b: &mut Builder, group: &Group, winners: Memory) {
        let items = group.several_items(b, self.items(), self.each).into_iter();
        let entries = items.map(|(entry, exists)| {
            let (mut point, number) = self.places.entry(b, entry);
            let (claim, valid) = self.claim(b, group, &mut point);
            let is_superseded = self.is_superseded(b, group, &point, [number, claim]);
            let (lands, may_win) = (b.and(exists, valid), b.not(is_superseded));
            let (own, mut competes) = (b.convert(number, Scalar::U32), b.and(lands, may_win));
            if let Stage::Contest = self.stage {
                let holder = b.load(winners, claim, 1, Some(competes));
                let is_later = b.gt(own, holder);
                competes = b.and(competes, is_later);
            }
            (claim, own, Some(competes))
        });
        for (claim, own, mask) in entries.collect::<Vec<_>>() {
            match self.stage {
                Stage::Claim => b.store(winners, claim, own, mask),
                _ => b.atomic(Binary::Maximum, winners, claim, own, mask),
            }
        }
    }

    fn write_winners(&self, b: &mut Builder, group: &Group, winners: Memory) {
        let (nest, items) =
            (&self.nest, group.several_items(b, self.items(), self.each).into_iter());
        let updates = items.map(|(item, exists)| {
            let (number, row) = div_rem(b, item, nest.rows() / self.lanes);
            let row = locate(b, &Point::default(), &nest.outer, self.lanes as u16, row);
            let mut point = self.places.update(b, &row, number);
            let (claim, valid) = self.claim(b, group, &mut point);
            let (lands, own) = (b.and(exists, valid), b.convert(number, Scalar::U32));
            let winner = b.load(winners, claim, 1, Some(lands));
            let has_won = b.eq(winner, own);
            (new_values(b, group.evaluator, nest, &mut point), b.and(lands, has_won), point)
        });
        for (values, writes, mut point) in updates.collect::<Vec<_>>() {
            write(
                b,
                group.evaluator,
                nest,
                (&mut point, &nest.stores[0].index),
                &values,
                Some(writes),
            );
        }
    }
}

impl Part for Overwrite {
    fn nest(&self) -> &Nest {
        &self.nest
    }

    fn size(&self) -> Size {
        Size::covering(div_ceil(self.items(), self.each), self.threads)
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let is_last = matches!(self.stage, Stage::Write);
        let winners = group.evaluator.signature.memory(b, self.winners, Scalar::U32, !is_last);
        if is_last {
            self.write_winners(b, group, winners)
        } else {
            self.compete(b, group, winners)
        }
    }
}
