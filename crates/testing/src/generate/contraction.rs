//! Dots and convolutions.

use itertools::Itertools;
use millstream_graph::{
    Convolution, ConvolutionAxes, DType, Dims, Dot, Op, Precision, Result, TensorType, Value,
};

use super::operands::is_arithmetic;
use super::{Generator, require};

/// The most multiplications in one op, which the interpreter must get through.
const MAX_PRODUCTS: usize = 1 << 22;

fn result_type(g: &mut Generator, operands: DType) -> (DType, Precision) {
    let wider = if operands.is_integer() && operands.bits() < 32 {
        DType::I32
    } else {
        operands.accumulator()
    };
    (g.choose(&[operands, wider]), g.choose(&[Precision::Default, Precision::Highest]))
}

pub fn dot(g: &mut Generator) -> Result<Vec<Value>> {
    let x = g.pick(1, is_arithmetic)?;
    let ty = g.ty(x);
    let axes = g.shuffled(ty.rank());
    let contracted = g.choose(&[0, 1, 1, 1, 1, 1, 1, 2]).min(ty.rank());
    let batched = g.choose(&[0, 0, 1, 1, 2]).min(ty.rank().saturating_sub(contracted + 1));
    let shared = &axes[..contracted + batched];

    let mut sizes = shared.iter().map(|&axis| ty.shape[axis]).collect_vec();
    let depth = sizes[..contracted].iter().product::<usize>().max(1);
    for _ in 0..g.choose(&[0, 1, 1, 1, 1, 2]) {
        let widest = sizes.iter().product::<usize>().max(ty.elements() / depth);
        sizes.push(g.size(g.elements / widest.max(1)));
    }
    // An empty sum takes no products, and still has a result.
    let extents = ty.shape.iter().chain(&sizes[shared.len()..]);
    require(extents.map(|&extent| extent.max(1)).product::<usize>() <= MAX_PRODUCTS)?;
    let places = g.shuffled(sizes.len());
    let y = g.like(&placed(ty.dtype, &sizes, &places))?;

    let mut sides = [(x, shared), (y, &places[..shared.len()])];
    g.rng.shuffle(&mut sides);
    let [(lhs, lhs_axes), (rhs, rhs_axes)] = sides;
    let (dtype, precision) = result_type(g, ty.dtype);
    let dot = Dot {
        lhs_batch: lhs_axes[contracted..].into(),
        rhs_batch: rhs_axes[contracted..].into(),
        lhs_contract: lhs_axes[..contracted].into(),
        rhs_contract: rhs_axes[..contracted].into(),
        dtype,
        precision,
    };
    Ok(vec![g.graph.add(Op::Dot(Box::new(dot)), &[lhs, rhs])?])
}

/// A type that has each of `sizes` at its place.
fn placed(dtype: DType, sizes: &[usize], places: &[usize]) -> TensorType {
    let shape: Dims = places.iter().zip(sizes).sorted().map(|(_, &size)| size).collect();
    TensorType { dtype, shape }
}

/// The places of the batch, the features and the spatial axes: the `usual` ones, or others.
fn layout(g: &mut Generator, usual: &[usize]) -> Vec<usize> {
    match g.rng.u8(..5) {
        0 => g.shuffled(usual.len()),
        1 => (0..usual.len()).collect(),
        _ => usual.to_vec(),
    }
}

pub fn convolution(g: &mut Generator) -> Result<Vec<Value>> {
    let least_rank = g.choose(&[3, 4, 4, 4, 5]);
    let x = g.pick(least_rank, is_arithmetic)?;
    let ty = g.ty(x);
    let rank = ty.rank();
    let features_last = [0, rank - 1].into_iter().chain(1..rank - 1).collect_vec();
    let (input, output) = (layout(g, &features_last), layout(g, &features_last));
    let filter = layout(g, &[rank - 1, rank - 2].into_iter().chain(0..rank - 2).collect_vec());

    let mut window =
        input[2..].iter().map(|&axis| g.window_axis(ty.shape[axis], true)).collect_vec();
    window.iter_mut().for_each(|axis| axis.reversed = g.one_in(6));
    let (batch, features) = (ty.shape[input[0]], ty.shape[input[1]]);
    let divisor = |g: &mut Generator, size: usize| {
        g.choose(&(1..=size.max(1)).filter(|&divisor| size.is_multiple_of(divisor)).collect_vec())
    };
    let (feature_groups, batch_groups) = match g.rng.u8(..8) {
        0 => (features.max(1), 1),
        1 => (divisor(g, features), 1),
        2 => (1, divisor(g, batch)),
        _ => (1, 1),
    };
    let groups = feature_groups * batch_groups;
    let group_size = if groups > 1 && g.rng.bool() { 1 } else { g.size(64 / groups) };
    let mut sizes = vec![groups * group_size, features / feature_groups];
    sizes.extend(window.iter().map(|axis| axis.size));
    require(ty.elements() * group_size * sizes[2..].iter().product::<usize>() <= MAX_PRODUCTS)?;
    let weights = g.like(&placed(ty.dtype, &sizes, &filter))?;

    let [input, filter, output] = [input, filter, output].map(|places| ConvolutionAxes {
        batch: places[0],
        feature: places[1],
        spatial: places[2..].into(),
    });
    let (dtype, precision) = result_type(g, ty.dtype);
    let op = Convolution {
        window,
        input,
        filter,
        output,
        feature_groups,
        batch_groups,
        dtype,
        precision,
    };
    Ok(vec![g.graph.add(Op::Convolution(Box::new(op)), &[x, weights])?])
}
