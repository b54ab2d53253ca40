//! Runs graphs through the interpreter before and after the passes. The inputs are small whole
//! numbers, so that sums are exact in any order and the results must have the same bits.

mod complex;
mod forms;
mod loops;
mod selections;
mod views;
mod windows;

use fastrand::Rng;
use itertools::Itertools;
use millstream_graph::{
    DType, Dims, Graph, Literal, Op, Program, Result, TensorType, Value, interpret,
};
use millstream_testing::{Profile, Tolerance, fuzz, reference};

use crate::pipeline::optimize;
use crate::target::{Cpu, Machine};
use crate::{Options, Target};

const WHOLE: &[f64] = &[-2.0, -1.0, -0.0, 0.0, 1.0, 2.0];
const SPECIAL: &[f64] =
    &[-2.0, -0.0, -0.0, 0.0, 1.0, 4.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];

#[test]
fn programs_of_every_kind_agree_with_the_interpreter() {
    let subject =
        |program: &Program, arguments: &[Literal]| reference(&optimized(&program.graph), arguments);
    let profile = Profile::default();
    let failures = fuzz(0..150 * scale(), &profile, Tolerance::default(), subject);
    assert_eq!(failures.take(3).join("\n"), "");
}

/// Lets a longer search for faults multiply the number of random graphs.
fn scale() -> u64 {
    std::env::var("MILLSTREAM_TEST_SCALE").map_or(1, |it| it.parse().unwrap())
}

fn optimized(graph: &Graph) -> Graph {
    let cpu = Cpu {
        vector_bytes: 32,
        vector_registers: 16,
        cheap_masks: false,
        byte_products: crate::target::ByteProducts::None,
        threads: 1,
        l1_bytes: 32 << 10,
        l2_bytes: 512 << 10,
        figures: crate::target::CpuFigures::TYPICAL,
    };
    let target = Target { machine: Machine::Cpu(cpu), libraries: None };
    let options = Options { verify: true, ..Options::default() };
    optimize(graph.clone(), &target, &options).unwrap_or_else(|error| panic!("{error}\n{graph}"))
}

/// Returns the optimized graph, having checked it on arguments drawn from `numbers`.
fn checked(graph: &Graph, rng: &mut Rng, numbers: &[f64]) -> Graph {
    let argument = |&it: &Value| Literal::from_fn(graph.ty(it).clone(), |_| *choose(rng, numbers));
    let arguments = graph.parameters().iter().map(argument).collect_vec();
    let new = optimized(graph);
    let [expected, actual] = [graph, &new].map(|graph| interpret(graph, &arguments).unwrap());
    for (expected, actual) in expected.iter().zip_eq(&actual) {
        let text = |it: &Literal| it.iter().map(|element| format!("{element:?}")).collect_vec();
        assert!(
            expected.ty() == actual.ty() && text(expected) == text(actual),
            "{graph}\nbecame {new}\nand on {}\ngave {actual}\nnot {expected}",
            arguments.iter().format(", ")
        );
    }
    new
}

/// Checks the graphs that `build` makes from each of `count` seeds, and returns them optimized.
fn check_random(
    count: u64,
    numbers: &[f64],
    build: impl Fn(&mut Graph, &mut Rng) -> Result<Vec<Value>>,
) -> Vec<Graph> {
    let check = |seed| {
        let (mut graph, mut rng) = (Graph::new(), Rng::with_seed(seed));
        graph.outputs = build(&mut graph, &mut rng).unwrap();
        checked(&graph, &mut rng, numbers)
    };
    (0..count * scale()).map(check).collect()
}

fn choose<'a, T>(rng: &mut Rng, items: &'a [T]) -> &'a T {
    &items[rng.usize(..items.len())]
}

fn shuffled(rng: &mut Rng, rank: usize) -> Dims {
    let mut axes: Dims = (0..rank).collect();
    rng.shuffle(&mut axes);
    axes
}

fn input(graph: &mut Graph, shape: &[usize]) -> Value {
    graph.parameter(TensorType::new(DType::F32, shape))
}

/// The ops of a graph with this name, regions aside.
fn named<'a>(graph: &'a Graph, name: &str) -> Vec<&'a Op> {
    graph.nodes().iter().map(|node| &node.op).filter(|op| op.name() == name).collect()
}
