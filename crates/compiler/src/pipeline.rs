//! The whole compiler, from top to bottom.

use millstream_graph::{Error, Graph, Program, Result};

use crate::{Plan, Target};

/// Is shown a graph after each pass, with the pass's name.
pub type Observer<'a> = &'a dyn Fn(&str, &Graph);

#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// Checks the graph after each pass, and the kernels and the memory plan at the end.
    pub verify: bool,
    /// Prefers kernels whose sizes are arguments, which other shapes then find in the cache.
    pub generic: bool,
    /// With an observer, each command's `Summary` also keeps the text of its nests.
    pub observer: Option<Observer<'a>>,
}

pub fn compile(program: &Program, _target: &Target, _options: &Options) -> Result<Plan> {
    Err(Error::Unsupported(program.name.clone()))
}
