//! Makes a random program from a seed.
//!
//! Floats that have been rounded go only into continuous functions, so that every right
//! implementation gives nearly the same results, and exactly the same integers.

mod composite;
mod contraction;
mod control;
mod elementwise;
mod indexing;
mod operands;
mod reduction;
mod views;

use fastrand::Rng;
use itertools::Itertools;
use millstream_graph::{DType, Graph, Program, Result, Value};

use crate::Case;
use crate::shrink::pruned;

/// What programs may hold.
#[derive(Clone, Debug)]
pub struct Profile {
    /// Element types, which appear as often as they are listed. Bool and i32 appear in any case.
    pub dtypes: Vec<DType>,
    /// Sorts, transforms, random bits and matrix ops.
    pub composites: bool,
    /// The most steps in a program. Each adds an op or a common chain of ops.
    pub steps: usize,
    /// About the most elements in a tensor. Most programs stay far below it.
    pub elements: usize,
}

impl Default for Profile {
    fn default() -> Self {
        use DType::*;
        let common = [F32, F32, F32, F32, F32, F32, I32, I32, F64, Bf16, F16, Bool];
        let others = [I8, I16, I64, U8, U16, U32, U64, C64, C64, C128];
        let narrow = [I2, I4, U2, U4, F4E2M1Fn, F8E3M4, F8E4M3Fn, F8E4M3Fnuz, F8E5M2];
        let dtypes = [&common.repeat(5)[..], &others.repeat(2), &narrow].concat();
        Self { dtypes, composites: true, steps: 12, elements: 1 << 16 }
    }
}

/// Adds to the graph, and returns values that later steps may use. It may fail by drawing
/// attributes that make no valid op, and is then left out.
type Step = fn(&mut Generator) -> Result<Vec<Value>>;

/// Each step with its weight.
const STEPS: &[(usize, Step)] = &[
    (8, elementwise::unary),
    (14, elementwise::binary),
    (5, elementwise::select),
    (4, elementwise::convert),
    (1, elementwise::bitcast),
    (3, elementwise::float_only),
    (4, views::broadcast),
    (5, views::reshape),
    (5, views::transpose),
    (2, views::reverse),
    (4, views::slice),
    (3, views::pad),
    (4, views::concatenate),
    (2, indexing::dynamic_slice),
    (3, indexing::dynamic_update_slice),
    (3, indexing::gather),
    (3, indexing::scatter),
    (7, reduction::reduce),
    (2, reduction::arg_max),
    (4, reduction::normalise),
    (3, reduction::reduce_window),
    (1, reduction::select_and_scatter),
    (2, reduction::scan),
    (6, contraction::dot),
    (4, contraction::convolution),
    (3, control::repeat),
    (1, control::branch),
    (1, control::pass_through),
];

const COMPOSITE_STEPS: &[(usize, Step)] = &[
    (2, composite::sort),
    (1, composite::top_k),
    (1, composite::fft),
    (1, composite::random_bits),
    (2, composite::matrix),
];

struct Generator<'a> {
    rng: Rng,
    profile: &'a Profile,
    graph: Graph,
    /// What steps may use, oldest first.
    pool: Vec<Value>,
    /// The most elements in a tensor of this program.
    elements: usize,
    /// How many regions are around this graph.
    depth: usize,
}

pub fn generate(seed: u64, profile: &Profile) -> Case {
    let mut rng = Rng::with_seed(seed);
    let elements = [24, 200, 200, 1000, 1000, 5000, 5000, usize::MAX][rng.usize(..8)];
    let elements = elements.min(profile.elements);
    let steps = rng.usize(1..=profile.steps);
    let mut generator =
        Generator { rng, profile, graph: Graph::new(), pool: Vec::new(), elements, depth: 0 };
    generator.run_steps(steps);

    let outputs = generator.outputs();
    let Generator { mut rng, mut graph, .. } = generator;
    let mut donated = Vec::new();
    let mut free = (0..outputs.len()).collect_vec();
    for (position, &parameter) in graph.parameters().iter().enumerate() {
        if rng.u8(..3) == 0 {
            let taker = free.iter().position(|&at| graph.ty(outputs[at]) == graph.ty(parameter));
            donated.push((position, taker.map(|taker| free.remove(taker))));
        }
    }
    graph.outputs = outputs;
    let program = Program { name: format!("seed {seed}"), graph, donated };
    Case::new(pruned(&Case::new(program)).program)
}

impl Generator<'_> {
    fn run_steps(&mut self, mut count: usize) {
        let steps = [STEPS, if self.profile.composites { COMPOSITE_STEPS } else { &[] }].concat();
        let steps = steps.iter().flat_map(|&(weight, step)| vec![step; weight]).collect_vec();
        while count > 0 {
            let before = self.graph.nodes().len();
            let Ok(values) = self.choose(&steps)(self) else { continue };
            if values.iter().all(|&value| self.graph.ty(value).elements() <= 2 * self.elements)
                && are_quick(&self.graph.nodes()[before..])
            {
                self.pool.extend(values);
                count -= 1;
            }
        }
    }

    /// What no later step used, and now and then something that one did.
    fn outputs(&mut self) -> Vec<Value> {
        let mut needed = vec![false; self.graph.nodes().len()];
        let mut outputs = Vec::new();
        for id in self.graph.ids().rev() {
            let unused = !needed[id.index()];
            for value in self.pool.clone().into_iter().filter(|value| value.node == id) {
                let computed = !self.graph.node(id).inputs.is_empty();
                if self.one_in(10) || unused && computed {
                    outputs.push(value);
                    needed[id.index()] = true;
                }
            }
            if needed[id.index()] {
                self.graph
                    .node(id)
                    .inputs
                    .iter()
                    .for_each(|input| needed[input.node.index()] = true);
            }
        }
        self.rng.shuffle(&mut outputs);
        outputs
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.rng.usize(..odds) == 0
    }

    fn choose<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    /// The numbers below `count` in a random order.
    fn shuffled(&mut self, count: usize) -> Vec<usize> {
        let mut order = (0..count).collect_vec();
        self.rng.shuffle(&mut order);
        order
    }

    /// Some of the numbers below `count`, in order.
    fn subset(&mut self, count: usize) -> Vec<usize> {
        (0..count).filter(|_| self.rng.bool()).collect()
    }
}

/// Whether the interpreter gets through them. Shapes that come from an empty tensor can be huge.
fn are_quick(nodes: &[millstream_graph::Node]) -> bool {
    nodes.iter().all(|node| {
        node.types.iter().all(|ty| ty.elements() <= 1 << 22)
            && node.op.regions().iter().all(|region| are_quick(region.nodes()))
    })
}

/// Abandons a step unless `condition` holds.
fn require(condition: bool) -> Result<()> {
    condition
        .then_some(())
        .ok_or_else(|| millstream_graph::Error::Invalid("a step does not fit".into()))
}
