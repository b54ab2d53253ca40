//! Says why each step is a command of its own, for `millstream explain`.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::nest::BufferId;
use crate::step::{Step, Work};

pub struct Reasons<'a> {
    readers: FxHashMap<BufferId, Vec<&'a Step>>,
    outputs: &'a [BufferId],
}

impl<'a> Reasons<'a> {
    pub fn new(batches: &'a [Vec<Step>], outputs: &'a [BufferId]) -> Self {
        let steps = batches.iter().flatten();
        let reads = steps.flat_map(|step| step.reads().into_iter().map(move |read| (read, step)));
        Self { readers: reads.into_group_map().into_iter().collect(), outputs }
    }

    pub fn of(&self, batch: &[Step]) -> Vec<String> {
        let reasons = batch.iter().flat_map(|step| {
            let library = matches!(step.work, Work::Library { .. })
                .then_some("the device's library accepts this op, and is expected to be faster");
            let stored = step.writes().into_iter().flat_map(move |buffer| {
                let output = self.outputs.contains(&buffer).then_some("a result is an output");
                let readers = self.readers.get(&buffer).into_iter().flatten();
                output.into_iter().chain(readers.map(move |reader| apart(step, reader, buffer)))
            });
            library.into_iter().chain(stored)
        });
        reasons.unique().map(String::from).collect()
    }
}

fn apart(writer: &Step, reader: &Step, buffer: BufferId) -> &'static str {
    let (Some(first), Some(second)) = (writer.nest(), reader.nest()) else {
        return "a library call, a loop, a branch or a host call needs its operands and results in memory";
    };
    if reader.updates.iter().any(|update| update.old == buffer) {
        "a later op updates the result in place"
    } else if [first, second].iter().any(|nest| nest.scatter.is_some() || nest.is_scan()) {
        "a scatter or a scan runs in an order of its own"
    } else if second.contraction().is_some() {
        "a later product reads the result, and would compute each element many times"
    } else if first.contraction().is_some() && !second.is_pointwise() {
        "a later reduction needs whole rows, and a product finishes a tile at a time"
    } else {
        "a later kernel reads the result at other points, or must first wait for another kernel"
    }
}
