//! The schedules of a product that give the same bits as a given one.
//!
//! A lane adds its products one after another, through a block of depth at a time, and the blocks'
//! sums are added in order. So the bits depend on the order of the depth's variables and on how it is
//! cut, and not on the tile, on which side lies along the lanes, on packing or on the tasks.
//! Products whose lanes run along the depth have no alternatives.

use itertools::Itertools;

use super::plan::Planner;
use super::product::Product;
use super::tiling::{Task, Tiling};
use super::{Method, Schedule, estimates, products, with_one_row};
use crate::nest::Nest;
use crate::schedule::choice::fastest;
use crate::schedule::{Candidate, Context, cpu, div_ceil};
use crate::target::Cpu;

/// Up to `most`, without `first` itself.
pub fn alternatives(
    nest: &Nest,
    cpu: &Cpu,
    context: &Context,
    first: &Schedule,
    most: usize,
) -> Vec<Candidate<Schedule>> {
    let widened = with_one_row(nest, cpu, context);
    let products = products(widened.as_ref().unwrap_or(nest), cpu);
    let layout = first.layout;
    match &first.method {
        Method::Outer(tiling) => {
            let planners = products.iter().map(|it| Planner::new(it, cpu, context)).collect_vec();
            let finer = finer_tasks(tiling)
                .map(|it| Candidate::by_rule(Schedule { layout, method: Method::Outer(it) }));
            let alike =
                estimates(&planners, cpu, false).filter(|(it, _)| it.has_bits_of(first, &products));
            let alike = fastest(alike, usize::MAX).into_iter();
            let all =
                finer.into_iter().chain(alike.map(|it| it.map(|it| it.shared_out(&planners))));
            let others = all.filter(|it| it.schedule != *first);
            others.unique_by(|it| it.schedule.clone()).take(most).collect()
        }
        // The copy stays, and the product that reads it varies.
        &Method::Copy(left, _) => {
            let (product, context) = (&products[layout], &mut context.clone());
            let Some(staged) = left.staged(product) else { return Vec::new() };
            let [_, rest] = staged.nests(product, context);
            let own = cpu::candidates(&rest, cpu, context, 1).remove(0).schedule;
            let after_copy =
                |it| Schedule { layout, method: Method::Copy(left, Some(Box::new(it))) };
            let all = cpu::alternatives(&rest, cpu, context, &own, most);
            all.into_iter().map(|it| it.map(after_copy)).collect()
        }
        Method::Inner(_) => Vec::new(),
    }
}

impl Schedule {
    fn has_bits_of(&self, other: &Self, products: &[Product]) -> bool {
        let order = |it: &Self| {
            let Method::Outer(tiling) = &it.method else { return None };
            // Shares are stored in the order of the tiles, which decides how a later launch adds them.
            let stored = (tiling.shares() > 1).then_some(it.layout);
            Some((&products[it.layout].depth, tiling.block_depth, tiling.share_blocks, stored))
        };
        order(self).is_some_and(|own| Some(own) == order(other))
    }
}

/// The tiling with half the strips in a task, and with half the panels.
fn finer_tasks(tiling: &Tiling) -> [Tiling; 2] {
    let task = tiling.task;
    let [strips, panels] = [task.strips, task.panels].map(|count| div_ceil(count, 2));
    [Task { strips, ..task }, Task { panels, ..task }].map(|task| Tiling { task, ..tiling.clone() })
}
