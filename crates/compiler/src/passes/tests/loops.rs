//! Random scans, and the shape that a recurrent layer's loops come out in.

use fastrand::Rng;
use itertools::Itertools;
use millstream_graph::{BinaryOp, DType, Graph, Monoid, Op, Result, TensorType, UnaryOp, Value};

use super::{WHOLE, check_random, checked, choose, input, named};
use crate::passes::trip_count;

const SIDE: usize = 6;

fn row_start(body: &mut Graph, trip: Value, stack: Value, backwards: bool) -> Result<[Value; 3]> {
    let (zero, last) =
        (body.scalar(DType::I32, 0), body.scalar(DType::I32, body.shape(stack)[0] - 1));
    Ok([if backwards { body.binary(BinaryOp::Subtract, last, trip)? } else { trip }, zero, zero])
}

fn read(body: &mut Graph, trip: Value, stack: Value, backwards: bool) -> Result<Value> {
    let starts = row_start(body, trip, stack, backwards)?;
    let row = body.dynamic_slice(stack, &starts, &[1, SIDE, SIDE])?;
    body.reshape(row, &[SIDE, SIDE])
}

fn write(
    body: &mut Graph,
    trip: Value,
    stack: Value,
    row: Value,
    backwards: bool,
) -> Result<Value> {
    let starts = row_start(body, trip, stack, backwards)?;
    let row = body.reshape(row, &[1, SIDE, SIDE])?;
    body.dynamic_update_slice(stack, row, &starts)
}

fn step(body: &mut Graph, rng: &mut Rng, values: &[Value]) -> Result<Value> {
    let (a, b) = (*choose(rng, values), *choose(rng, values));
    match rng.usize(..9) {
        0..3 => body.matmul(a, b),
        3 => body.transpose(a, &[1, 0]),
        4 => body.unary(UnaryOp::Sign, a),
        5 => {
            let sums = body.reduce(Monoid::Add, a, &[rng.usize(..2)])?;
            body.broadcast(sums, &[SIDE, SIDE], &[rng.usize(..2)])
        }
        6 => {
            let halves = [body.slice_axis(a, 1, 0..2)?, body.slice_axis(b, 1, 2..SIDE)?];
            body.concatenate(&halves, 1)
        }
        _ => {
            body.binary(*choose(rng, &[BinaryOp::Add, BinaryOp::Subtract, BinaryOp::Maximum]), a, b)
        }
    }
}

/// Carries two states, two sums and three stacks. Returns those, and reads `stacks`.
fn scan(graph: &mut Graph, rng: &mut Rng, trips: usize, stacks: &[Value]) -> Result<Vec<Value>> {
    let mut carried = (0..4).map(|_| input(graph, &[SIDE, SIDE])).collect_vec();
    carried.extend([graph.splat(graph.ty(stacks[0]).clone(), 0); 3]);
    let fixed = [&[input(graph, &[SIDE, SIDE])], stacks].concat();
    graph.repeat(trips, &carried, &fixed, |body, trip, carried, fixed| {
        let mut values = vec![carried[0], carried[1], fixed[0], fixed[0]];
        for &stack in &fixed[1..] {
            values.push(read(body, trip, stack, rng.bool())?);
        }
        let number = body.convert(trip, DType::F32)?;
        values.push(body.broadcast(number, &[SIDE, SIDE], &[])?);
        for _ in 0..rng.usize(..7) {
            let value = step(body, rng, &values)?;
            values.push(value);
        }
        let mut next =
            vec![body.unary(UnaryOp::Sign, *choose(rng, &values))?, *choose(rng, &values[..4])];
        for &sum in &carried[2..4] {
            next.push(body.binary(BinaryOp::Add, sum, *choose(rng, &values))?);
        }
        for &stack in &carried[4..] {
            next.push(write(body, trip, stack, *choose(rng, &values), rng.bool())?);
        }
        Ok(next)
    })
}

#[test]
fn random_scans_keep_their_values() {
    check_random(400, WHOLE, |graph, rng| {
        let trips = rng.usize(..7);
        let rows = input(graph, &[trips.max(1) + rng.usize(..8) / 7, SIDE, SIDE]);
        let first = scan(graph, rng, trips, &[rows])?;
        let signs = graph.unary(UnaryOp::Sign, first[4])?;
        let derived = graph.binary(BinaryOp::Subtract, signs, rows)?;
        let second = scan(graph, rng, trips, &[signs, rows, derived])?;
        let results = first.into_iter().chain(second).filter(|_| rng.bool());
        // A sum that is taken in another order may be another zero.
        results.map(|result| graph.binary_with(BinaryOp::Add, result, 0)).collect()
    });
}

/// One step of a pendulum's swing, on a state that stacks its angle and its speed along `axis`.
fn swing(body: &mut Graph, rng: &mut Rng, state: Value, axis: usize) -> Result<Value> {
    let (angle, speed) = (body.slice_axis(state, axis, 0..1)?, body.slice_axis(state, axis, 1..2)?);
    let pull = body.unary(UnaryOp::Sign, angle)?;
    let slope = match rng.usize(..3) {
        0 => body.concatenate(&[speed, pull], axis)?,
        1 => body.pad_axis(pull, axis, [1, 0], 1)?,
        _ => {
            let starts = [0, 1].map(|it| body.scalar(DType::I32, usize::from(it == axis)));
            body.dynamic_update_slice(state, pull, &starts)?
        }
    };
    let along = rng.usize(..2);
    let peaks = body.reduce(Monoid::Max, slope, &[along])?;
    let peaks = body.broadcast(peaks, &body.shape(state).clone(), &[1 - along])?;
    body.binary(BinaryOp::Subtract, *choose(rng, &[state, peaks]), slope)
}

#[test]
fn stacked_state_is_split_and_small_sums_are_reduced_afterwards() {
    let graphs = check_random(60, WHOLE, |graph, rng| {
        let axis = rng.usize(..2);
        let shape = if axis == 0 { [2, SIDE] } else { [SIDE, 2] };
        let path = [&[5], &shape[..]].concat();
        let carried = [input(graph, &shape), input(graph, &path), input(graph, &[])];
        graph.repeat(5, &carried, &[], |body, trip, carried, _| {
            let (mut state, mut total) = (carried[0], carried[2]);
            for _ in 0..2 {
                state = swing(body, rng, state, axis)?;
                let sum = body.reduce(Monoid::Add, state, &[0, 1])?;
                total = body.binary(BinaryOp::Add, total, sum)?;
            }
            let starts = row_start(body, trip, carried[1], false)?;
            let row = body.reshape(state, &[1, shape[0], shape[1]])?;
            Ok(vec![state, body.dynamic_update_slice(carried[1], row, &starts)?, total])
        })
    });
    for graph in graphs {
        let body = named(&graph, "while")[0].regions()[1];
        assert!(named(body, "pad").is_empty() && named(body, "concatenate").is_empty(), "{graph}");
        let is_sum = |op: &&Op| Monoid::of(op.regions()[0]) == Some(Monoid::Add);
        assert!(!named(body, "reduce").iter().any(is_sum), "{graph}");
    }
}

#[test]
fn a_batched_loop_computes_its_mask_once() -> Result<()> {
    let mut graph = Graph::new();
    let start = input(&mut graph, &[SIDE]);
    let types = [graph.ty(start).clone()];
    let mask = |region: &mut Graph, x| region.compare_with(millstream_graph::Direction::Lt, x, 1);
    let condition = graph.region(types.clone(), |region, x| {
        let active = mask(region, x[0])?;
        Ok(vec![region.reduce(Monoid::Or, active, &[0])?])
    })?;
    let body = graph.region(types, |region, x| {
        let (active, next) = (mask(region, x[0])?, region.binary_with(BinaryOp::Add, x[0], 0.75)?);
        Ok(vec![region.select(active, next, x[0])?])
    })?;
    graph.outputs = graph.add_all(Op::While { condition, body }, &[start])?;
    let graph = checked(&graph, &mut Rng::with_seed(0), WHOLE);
    let regions = named(&graph, "while")[0].regions();
    assert_eq!(regions.iter().map(|it| named(it, "compare").len()).collect_vec(), [0, 1]);
    Ok(())
}

#[test]
fn gates_with_weights_of_their_own_share_one_product() -> Result<()> {
    let mut graph = Graph::new();
    let [h, u, v] = [(); 3].map(|()| input(&mut graph, &[SIDE, SIDE]));
    graph.outputs = graph.repeat(6, &[h], &[u, v], |body, _, h, weights| {
        let gates = [body.matmul(h[0], weights[0])?, body.matmul(h[0], weights[1])?];
        let difference = body.binary(BinaryOp::Subtract, gates[0], gates[1])?;
        Ok(vec![body.unary(UnaryOp::Sign, difference)?])
    })?;
    let graph = checked(&graph, &mut Rng::with_seed(0), WHOLE);
    assert_eq!(named(named(&graph, "while")[0].regions()[1], "dot").len(), 1, "{graph}");
    Ok(())
}

#[test]
fn a_sum_with_an_axis_of_size_one_leaves_the_loop() -> Result<()> {
    let mut graph = Graph::new();
    let (rows, start) = (input(&mut graph, &[7, SIDE, SIDE]), input(&mut graph, &[1, SIDE, SIDE]));
    graph.outputs = graph.repeat(7, &[start], &[rows], |body, trip, sum, rows| {
        let row = read(body, trip, rows[0], false)?;
        let row = body.reshape(row, &[1, SIDE, SIDE])?;
        Ok(vec![body.binary(BinaryOp::Add, sum[0], row)?])
    })?;
    let graph = checked(&graph, &mut Rng::with_seed(0), WHOLE);
    assert!(named(&graph, "while").is_empty(), "{graph}");
    Ok(())
}

#[test]
fn a_batch_of_small_matrices_is_carried_with_the_batch_last() -> Result<()> {
    let mut graph = Graph::new();
    let (start, turns) = (input(&mut graph, &[40, 2, 3]), input(&mut graph, &[6, 40, 3, 3]));
    let path = input(&mut graph, &[7, 40, 2, 3]);
    graph.outputs = graph.repeat(6, &[start, path], &[turns], |body, trip, state, turns| {
        let zero = body.scalar(DType::I32, 0);
        let starts = [trip, zero, zero, zero];
        let turn = body.dynamic_slice(turns[0], &starts, &[1, 40, 3, 3])?;
        let turn = body.reshape(turn, &[40, 3, 3])?;
        let next = body.matmul(state[0], turn)?;
        let next = body.reverse(next, &[2])?;
        let row = body.reshape(next, &[1, 40, 2, 3])?;
        Ok(vec![next, body.dynamic_update_slice(state[1], row, &starts)?])
    })?;
    let graph = checked(&graph, &mut Rng::with_seed(0), WHOLE);
    let body = named(&graph, "while")[0].regions()[1];
    assert!(body.outputs.iter().any(|&it| body.shape(it)[..] == [2, 3, 40]), "{graph}");
    let mut shapes = body.nodes().iter().map(|node| &node.types[0].shape);
    assert!(shapes.all(|shape| shape.last().is_none_or(|&row| row == 40)), "{graph}");
    Ok(())
}

#[test]
fn only_the_recurrent_product_stays_in_the_loop() -> Result<()> {
    let mut graph = Graph::new();
    let [xs, dxs] = [(); 2].map(|()| input(&mut graph, &[5, SIDE, SIDE]));
    let [h, w, u, dw] = [(); 4].map(|()| input(&mut graph, &[SIDE, SIDE]));
    graph.outputs = graph.repeat(5, &[h, dw, dxs], &[xs, w, u], |body, trip, carried, fixed| {
        let x = read(body, trip, fixed[0], true)?;
        let terms = [body.matmul(x, fixed[1])?, body.matmul(carried[0], fixed[2])?];
        let z = body.binary(BinaryOp::Add, terms[0], terms[1])?;
        let z = body.unary(UnaryOp::Sign, z)?;
        let (dw, dx) = (body.matmul(x, z)?, body.matmul(z, fixed[1])?);
        Ok(vec![
            z,
            body.binary(BinaryOp::Add, carried[1], dw)?,
            write(body, trip, carried[2], dx, true)?,
        ])
    })?;
    let graph = checked(&graph, &mut Rng::with_seed(0), WHOLE);
    let Op::While { body, .. } = named(&graph, "while")[0] else { unreachable!() };
    assert_eq!((named(body, "dot").len(), named(&graph, "dot").len()), (1, 3), "{graph}");
    assert_eq!(body.outputs.len(), 3, "{graph}");
    Ok(())
}

#[test]
fn trips_are_counted_unless_the_counter_wraps() -> Result<()> {
    use millstream_graph::Direction::*;
    for (start, step, direction, bound, expected) in [
        (0, 1, Lt, 10, Some(10)),
        (3, 4, Le, 11, Some(3)),
        (9, -2, Gt, 0, Some(5)),
        (9, -1, Ne, 2, Some(7)),
        (5, 1, Lt, 5, Some(0)),
        (0, -1, Lt, 5, None),
        (0, 1, Le, 127, None),
        (0, 100, Lt, 120, None),
    ] {
        let mut graph = Graph::new();
        let ty = || [TensorType::scalar(DType::I8)];
        let condition =
            graph.region(ty(), |it, at| Ok(vec![it.compare_with(direction, at[0], bound)?]))?;
        let body =
            graph.region(ty(), |it, at| Ok(vec![it.binary_with(BinaryOp::Add, at[0], step)?]))?;
        let start = graph.scalar(DType::I8, start);
        let node = graph.add_node(Op::While { condition, body }, &[start])?;
        assert_eq!(trip_count(&graph, node), expected, "{graph}");
    }
    Ok(())
}

#[test]
fn a_switch_of_many_costly_branches_runs_only_one() {
    for (count, cases) in [(2, 1), (3, 0), (40, 1)] {
        let mut graph = Graph::new();
        let inputs =
            [graph.parameter(TensorType::new(DType::I32, &[][..])), input(&mut graph, &[4])];
        let branch = |number: usize| {
            let mut branch = Graph::new();
            let x = input(&mut branch, &[4]);
            let shifted = branch.binary_with(BinaryOp::Add, x, number + 1).unwrap();
            branch.outputs = vec![branch.unary(UnaryOp::Sin, shifted).unwrap()];
            branch.into()
        };
        let case = Op::Case { branches: (0..count).map(branch).collect() };
        graph.outputs = graph.add_all(case, &inputs).unwrap();
        assert_eq!(named(&checked(&graph, &mut Rng::with_seed(0), WHOLE), "case").len(), cases);
    }
}
