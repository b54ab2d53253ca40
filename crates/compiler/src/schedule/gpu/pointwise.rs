//! Nests without reductions: each thread takes a few vectors.

use itertools::Itertools;
use millstream_kernel::Builder;

use super::part::{Group, Launch, Part, Size, below, locate, power_below};
use super::reuse::{jam, restrict};
use super::survey::Survey;
use crate::nest::Nest;
use crate::schedule::{Point, div_ceil};
use crate::target::Gpu;

/// What a thread should have asked memory for before it first waits.
const BYTES_IN_FLIGHT: i64 = 32;

/// Limits on one thread's share, which keep it in registers.
const MOST_INSTRUCTIONS: i64 = 3000;
const MOST_LOADED_BYTES: i64 = 768;
const MOST_COPIES: i64 = 16;

/// With more loads than this, registers are better spent on more rows than on wider vectors.
const WINDOW_LOADS: usize = 12;

struct Pointwise {
    nest: Nest,
    threads: i64,
    /// Along the last outer variable.
    lanes: i64,
    /// How many vectors a thread takes, a group's width apart.
    repeats: i64,
}

/// Edges that do not fill a vector or a thread's rows become parts of their own.
pub fn plan(nest: &Nest, gpu: &Gpu) -> Launch {
    let mut edges = Vec::new();
    let (mut nest, lanes) = vectorise(nest, gpu, &mut edges);
    let mut copies = 1;
    while let Some((&fast, slower)) = nest.outer.split_last() {
        let cost = |jammed: &Nest| {
            let survey = Survey::of_only_stage(jammed);
            let instructions = survey.instructions(Some(fast), lanes);
            let fits = instructions <= MOST_INSTRUCTIONS
                && survey.loaded_bytes() * lanes <= MOST_LOADED_BYTES
                && copies * nest.rows() / jammed.rows() <= MOST_COPIES
                && jammed.rows() / lanes >= gpu.busy_threads() / 2;
            fits.then_some(instructions)
        };
        let Some(jammed) = jam(&nest, slower, true, cost) else { break };
        edges.extend(jammed.rest);
        (nest, copies) = (jammed.nest, copies * jammed.copies);
    }

    let survey = Survey::of_only_stage(&nest);
    let wanted = BYTES_IN_FLIGHT / (survey.loaded_bytes() * lanes).max(4);
    let affordable = 400 / survey.instructions(nest.outer.last().copied(), lanes);
    let repeats = power_below(wanted.min(affordable).min(nest.rows() / lanes / gpu.busy_threads()));
    let threads = gpu.group_threads();
    let edges = edges.into_iter().map(|nest| Pointwise { nest, threads, lanes: 1, repeats: 1 });
    let parts = [Pointwise { nest, threads, lanes, repeats }].into_iter().chain(edges);
    parts.map(|part| Box::new(part) as Box<dyn Part>).collect()
}

/// The part of the nest whose stores are whole aligned vectors, and their lanes.
fn vectorise(nest: &Nest, gpu: &Gpu, edges: &mut Vec<Nest>) -> (Nest, i64) {
    let Some(&fast) = nest.outer.last() else { return (nest.clone(), 1) };
    let survey = Survey::of_only_stage(nest);
    let mut lanes = survey.lanes(fast).min(power_below(nest.rows() / (gpu.busy_threads() / 8)));
    if survey.loads().count() > WINDOW_LOADS {
        lanes = lanes.min(4);
    }
    let store = &survey.accesses[0];
    let head = |lanes: i64| match store.index.stride(fast) {
        Some(1) if store.keeps_alignment(fast, lanes) => (-store.index.offset()).rem_euclid(lanes),
        _ => 0,
    };
    if fast.extent < 32 * lanes {
        while head(lanes) != 0 || fast.extent % lanes != 0 {
            lanes /= 2;
        }
    }
    let head = head(lanes);
    let body = (fast.extent - head) / lanes * lanes;
    let ends = [(0, head), (head + body, fast.extent - head - body)];
    let ends = ends.into_iter().filter(|&(_, extent)| extent > 0);
    edges.extend(ends.map(|(start, extent)| restrict(nest, fast, start, extent)));
    (restrict(nest, fast, head, body), lanes)
}

impl Pointwise {
    fn items(&self) -> i64 {
        self.nest.rows() / self.lanes
    }
}

impl Part for Pointwise {
    fn nest(&self) -> &Nest {
        &self.nest
    }

    fn size(&self) -> Size {
        Size::covering(div_ceil(self.items(), self.repeats), self.threads)
    }

    fn emit(&self, b: &mut Builder, group: &Group) {
        let (evaluator, outer) = (group.evaluator, &self.nest.outer);
        let stores = (0..self.nest.stores.len()).collect_vec();
        if self.repeats == 1 {
            return group.for_item(b, self.items(), |b, item| {
                let mut point = locate(b, &Point::default(), outer, self.lanes as u16, item);
                evaluator.store_all(b, &mut point, &stores);
            });
        }
        let first = b.mul_int(group.number, self.threads * self.repeats);
        let first = b.add(first, group.thread);
        let loads = Survey::of_only_stage(&self.nest).loads().collect_vec();
        let loaded = (0..self.repeats).map(|repeat| {
            // A thread past the end reads the last item again, so that only stores need a mask.
            let item = b.add_int(first, repeat * self.threads);
            let (wanted, item) = (below(b, item, self.items()), b.min_int(item, self.items() - 1));
            let mut point = locate(b, &Point::default(), outer, self.lanes as u16, item);
            evaluator.values(b, &mut point, &loads);
            point.masked(wanted)
        });
        for mut point in loaded.collect_vec() {
            evaluator.store_all(b, &mut point, &stores);
        }
    }
}
