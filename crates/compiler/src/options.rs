//! What a caller may ask of the compiler, beside a program and a target.

use std::time::Instant;

use millstream_graph::Graph;

use crate::schedule::{Candidate, Tunable};

/// Is shown a graph after each pass, with the pass's name.
pub type Observer<'a> = &'a dyn Fn(&str, &Graph);

/// Is told the name of each stage as it ends, and when it began.
pub type Timer<'a> = &'a dyn Fn(&str, Instant);

/// Is given a nest's label and all its schedules, the best first, and returns the position of one.
pub type Chooser<'a> = &'a dyn Fn(&str, &[Candidate]) -> usize;

/// Is given each distinct nest that is worth tuning, and returns the position of one of its
/// [`trials`](Tunable::trials). Zero is the schedule that it would get anyway.
pub type Tuner<'a> = &'a dyn Fn(Tunable) -> usize;

#[derive(Clone, Copy)]
pub struct Options<'a> {
    /// Checks the graph after each pass, and the kernels and the memory plan at the end.
    /// A debug build does so by default.
    pub verify: bool,
    /// On a CPU: whether kernels take their sizes as arguments. `None` decides that for each kernel.
    pub generic: Option<bool>,
    /// Shards every loop that can be, whatever the estimates say, so that small tests do.
    pub always_shard: bool,
    /// With an observer, each command's `Summary` also keeps the text of its nests.
    pub observer: Option<Observer<'a>>,
    /// Forces schedules. A loop that becomes one kernel schedules its body itself.
    pub choose: Option<Chooser<'a>>,
    pub tune: Option<Tuner<'a>>,
    pub timer: Option<Timer<'a>>,
}

impl Default for Options<'_> {
    fn default() -> Self {
        Self {
            verify: cfg!(debug_assertions),
            generic: None,
            always_shard: false,
            observer: None,
            choose: None,
            tune: None,
            timer: None,
        }
    }
}

impl Options<'_> {
    pub(crate) fn timed<T>(&self, stage: &str, work: impl FnOnce() -> T) -> T {
        let Some(timer) = self.timer else { return work() };
        let (start, result) = (Instant::now(), work());
        timer(stage, start);
        result
    }
}
