//! Random programs under random splits, with an interpreter for each device.

use std::sync::mpsc::{Receiver, Sender, channel};

use fastrand::Rng;
use itertools::Itertools;
use millstream_graph::{
    BinaryOp, DType, Dims, Environment, Error, Graph, Literal, MeshAxis, MeshOp, Monoid, Op,
    Program, Result, Sharding, Shardings, TensorType, UnaryOp, Value, interpret_in,
};
use millstream_testing::{Profile, Tolerance, fuzz};
use rustc_hash::FxHashMap;

use crate::partition;

const RANKS: usize = 6;
/// The axes of a 2 × 3 mesh, and of a 3 × 2 one.
const AXES: [[usize; 2]; 4] = [[3, 2], [1, 3], [2, 3], [1, 2]];

struct Device {
    rank: usize,
    senders: Vec<Sender<Literal>>,
    receivers: Vec<Receiver<Literal>>,
}

impl Environment for Device {
    fn host_call(&mut self, _channel: i64, inputs: &[&Literal]) -> Result<Vec<Literal>> {
        Ok(inputs.iter().copied().cloned().collect())
    }

    fn share(&mut self, input: &Literal) -> Result<(usize, Vec<Literal>)> {
        self.senders.iter().for_each(|sender| drop(sender.send(input.clone())));
        let inputs: Result<_, _> = self.receivers.iter().map(Receiver::recv).collect();
        Ok((self.rank, inputs.map_err(|_| Error::Invalid("a device left early".into()))?))
    }
}

/// Each device's results.
fn run(graph: &Graph, arguments: &[Literal]) -> Result<Vec<Vec<Literal>>> {
    let device = |rank| Device { rank, senders: Vec::new(), receivers: Vec::new() };
    let mut devices = (0..RANKS).map(device).collect_vec();
    for (from, to) in (0..RANKS).cartesian_product(0..RANKS) {
        let (sender, receiver) = channel();
        devices[from].senders.push(sender);
        devices[to].receivers.push(receiver);
    }
    std::thread::scope(|scope| {
        let threads = devices.into_iter().map(|mut device| {
            let arguments =
                [arguments, &[Literal::scalar(DType::U32, device.rank as u32)]].concat();
            scope.spawn(move || interpret_in(&mut device, graph, &arguments))
        });
        threads.collect_vec().into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The same graph, with a random split asked of many of its values.
fn constrained(graph: &Graph, rng: &mut Rng) -> Result<Graph> {
    let (mut new, mut copies) = (Graph::new(), FxHashMap::<Value, Value>::default());
    for id in graph.ids() {
        let mut node = graph.node(id).clone();
        node.inputs.iter_mut().for_each(|input| *input = copies[input]);
        let copy = new.append(node);
        for (old, mut value) in graph.results(id).zip(new.results(copy)) {
            let rank = new.ty(value).rank();
            if rank > 0 && rng.bool() {
                let (mut split, mesh) = (vec![Vec::new(); rank], rng.usize(..2));
                for &[stride, size] in &AXES[2 * mesh..][..2] {
                    let axes = &mut split[rng.usize(..rank)];
                    axes.insert(rng.usize(..=axes.len()), MeshAxis { stride, size });
                }
                value =
                    new.add(Op::Mesh(MeshOp::Constrain { split, open: Dims::new() }), &[value])?;
            }
            copies.insert(old, value);
        }
    }
    new.outputs = graph.outputs.iter().map(|output| copies[output]).collect();
    Ok(new)
}

#[test]
fn random_programs_give_every_device_the_whole_programs_results() {
    let exchanges = std::cell::Cell::new(0);
    let subject = |program: &Program, arguments: &[Literal]| {
        let graph = constrained(&program.graph, &mut Rng::with_seed(arguments.len() as u64))?;
        let whole = |count| vec![Some(Sharding::default()); count];
        let given =
            Shardings { parameters: whole(arguments.len()), results: whole(graph.outputs.len()) };
        let local = partition(&Program { graph, ..program.clone() }, &given, RANKS)?.program.graph;
        exchanges.set(exchanges.get() + count_exchanges(&local));
        let results = run(&local, arguments)?.into_iter().all_equal_value();
        results.map_err(|_| Error::Invalid("the devices disagree".into()))
    };
    let count = std::env::var("MILLSTREAM_TEST_SCALE").map_or(1, |it| it.parse().unwrap()) * 200;
    assert_eq!(
        fuzz(
            0..count,
            &Profile { elements: 2000, ..Profile::default() },
            Tolerance::default(),
            subject
        )
        .take(3)
        .join("\n"),
        ""
    );
    assert!(exchanges.get() > 200);
}

fn count_exchanges(graph: &Graph) -> usize {
    graph.nodes().iter().filter(|node| matches!(node.op, Op::Exchange { .. })).count()
}

#[test]
fn independent_sums_travel_together() {
    let mut graph = Graph::new();
    let split = vec![vec![MeshAxis { stride: 1, size: 2 }], Vec::new()];
    let mut batch = graph.parameter(TensorType::new(DType::F32, &[8, 3]));
    for _ in 0..5 {
        batch = graph.unary(UnaryOp::Tanh, batch).unwrap();
        let sum = graph.reduce(Monoid::Add, batch, &[0]).unwrap();
        let scaled = graph.binary_with(BinaryOp::Multiply, sum, 0.1).unwrap();
        graph.outputs.push(scaled);
    }
    let given = Shardings {
        parameters: vec![Some(Sharding { split, ..Sharding::default() })],
        results: Vec::new(),
    };
    let program = Program { name: "sums".into(), graph, donated: Vec::new() };
    assert_eq!(count_exchanges(&partition(&program, &given, 2).unwrap().program.graph), 1);
}
