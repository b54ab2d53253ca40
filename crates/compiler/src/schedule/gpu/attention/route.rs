//! Which tiles a group visits in a pass. It starts at the first that its rows can see, and goes on
//! past the last of those only if the rest turn out to matter.

use millstream_kernel::{Builder, Reg, Scalar};

use super::Emitter;
use super::masks::{Edge, span};
use super::staging::{SPAN, StagedPass};
use crate::nest::ExprId;
use crate::schedule::Point;
use crate::schedule::gpu::tile::{SHARED, advance, divide};

pub struct Route {
    /// How many there are in all.
    pub tiles: i64,
    /// Like `visible`, an `I32`.
    start: Reg,
    visible: Reg,
    index: Scalar,
}

impl Route {
    /// The first streamed position of the tile that a round visits.
    pub fn first_streamed(&self, b: &mut Builder, round: Reg) -> Reg {
        let tile = b.add(self.start, round);
        let ((_, tile), zero) = (divide(b, tile, self.tiles as usize), b.zero(self.index));
        advance(b, zero, tile, SPAN)
    }
}

impl Emitter<'_> {
    /// It ends in a barrier, after which the stages are free.
    pub(super) fn open_route(&self, b: &mut Builder, pass: &StagedPass) -> Route {
        let (streamed, index) = (&self.staging.streamed, self.evaluator.signature.index);
        let rows = span(b, &self.staging.rows, self.first_row, self.staging.group_rows);
        let values = (streamed.extent() / streamed.period()) as i64;
        let whole = [0, values].map(|value| b.int(index, value));
        let seen = pass.omission.edges.iter().fold(whole, |seen, edge| edge.narrow(b, rows, seen));
        let [start, end] = [(seen[0], 0), (seen[1], SPAN - 1)].map(|(value, rounding)| {
            let value = b.max_int(value, 0);
            let (value, rounding) = (b.min_int(value, values), b.int(index, rounding as i64));
            let position = advance(b, rounding, value, streamed.period());
            let (tile, _) = divide(b, position, SPAN);
            b.convert(tile, Scalar::I32)
        });
        let visible = b.sub(end, start);
        if !pass.omission.witnesses.is_empty() {
            b.barrier();
            self.vote(b, 0, None);
        }
        b.barrier();
        Route {
            tiles: streamed.extent().div_ceil(SPAN) as i64,
            start,
            visible: b.max_int(visible, 0),
            index,
        }
    }

    fn ballot(&self, b: &mut Builder) -> Reg {
        b.int(Scalar::I32, self.staging.near.words as i64)
    }

    fn vote(&self, b: &mut Builder, value: i64, mask: Option<Reg>) {
        let (ballot, value) = (self.ballot(b), b.int(Scalar::U32, value));
        b.store(SHARED, ballot, value, mask);
    }

    /// How many tiles the group must visit.
    pub(super) fn rounds(&self, b: &mut Builder, pass: &StagedPass, route: &Route) -> Reg {
        if pass.omission.witnesses.is_empty() {
            return route.visible;
        }
        let streamed = &self.staging.streamed;
        for &(edge, witness, is_of_streamed) in &pass.omission.witnesses {
            if is_of_streamed {
                let (thread, threads) = (b.thread(Scalar::I32), b.threads());
                let start = advance(b, thread, route.visible, SPAN);
                let [end, step] =
                    [route.tiles * SPAN as i64, threads.into()].map(|it| b.int(Scalar::I32, it));
                b.for_each(start, end, step, |b, step| {
                    let (round, within) = divide(b, step, SPAN);
                    let first = route.first_streamed(b, round);
                    let position = advance(b, first, within, 1);
                    let position = b.min_int(position, streamed.extent() as i64 - 1);
                    let point = streamed.at(b, &self.rows[0].point, position);
                    self.examine(b, pass, point, edge, witness);
                });
            } else {
                for row in &self.rows {
                    let anywhere = b.zero(route.index);
                    let point = streamed.at(b, &row.point, anywhere);
                    self.examine(b, pass, point, edge, witness);
                }
            }
        }
        b.barrier();
        let ballot = self.ballot(b);
        let outcome = b.load(SHARED, ballot, 1, None);
        let (all_matter, all) = (b.ne_int(outcome, 0), b.int(Scalar::I32, route.tiles));
        b.select(all_matter, all, route.visible)
    }

    fn examine(
        &self,
        b: &mut Builder,
        pass: &StagedPass,
        mut point: Point,
        edge: Edge,
        witness: ExprId,
    ) {
        // The witness does not depend on them once the condition is false.
        let unused = b.zero(Scalar::F32);
        pass.scores.iter().for_each(|score| point.set_results(score.sum.reduce, &[unused]));
        self.evaluator.assume(&mut point, edge.condition, b.bool(false));
        let value = self.evaluator.value(b, &mut point, witness);
        let matters = b.ne_int(value, 0);
        self.vote(b, 1, Some(matters));
    }

    /// Gives a total what the tiles that were left out would have given it.
    pub(super) fn with_omitted(
        &self,
        b: &mut Builder,
        pass: &StagedPass,
        route: &Route,
        rounds: Reg,
        id: ExprId,
        total: Reg,
    ) -> Reg {
        let Some(&(_, constant)) = pass.omission.constants.iter().find(|(own, _)| *own == id)
        else {
            return total;
        };
        let constant = self.evaluator.value(b, &mut Point::default(), constant);
        let merged = self.evaluator.merge(b, id, &[total], &[constant])[0];
        let any_omitted = b.lt_int(rounds, route.tiles);
        b.select(any_omitted, merged, total)
    }
}
