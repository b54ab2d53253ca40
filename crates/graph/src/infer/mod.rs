//! Checks an op's inputs and works out its result types.

mod blas;
mod composite;
mod contraction;
mod devices;
mod elementwise;
mod movement;
mod regions;

use itertools::Itertools;
use smallvec::{SmallVec, smallvec};

use crate::{Dims, Error, Op, Result, TensorType, WindowAxis};

type Types = SmallVec<[TensorType; 1]>;

/// A fault, to which `infer` adds the op's name and its inputs' types.
type Checked<T> = Result<T, String>;

macro_rules! require {
    ($condition:expr, $($fault:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($fault)+));
        }
    };
}
use require;

/// The types of `op`'s results, or why it cannot take these inputs.
pub fn infer(op: &Op, inputs: &[&TensorType]) -> Result<SmallVec<[TensorType; 1]>> {
    let checked = || {
        inputs.iter().try_for_each(|ty| within_limits(ty))?;
        let results = result_types(op, inputs)?;
        results.iter().try_for_each(within_limits)?;
        Ok(results)
    };
    checked().map_err(|fault: String| {
        Error::Invalid(format!("{}({}): {fault}", op.name(), inputs.iter().format(", ")))
    })
}

fn result_types(op: &Op, inputs: &[&TensorType]) -> Checked<Types> {
    let result = match op {
        Op::Parameter(_) => return Err("parameters are added with `Graph::parameter`".into()),
        Op::Constant(literal) => {
            let [] = exactly(inputs)?;
            literal.ty().clone()
        }
        Op::Iota { ty, axis } => {
            let [] = exactly(inputs)?;
            distinct_axes("the axis", [axis], ty.rank())?;
            ty.clone()
        }
        Op::Unary(op) => elementwise::unary(*op, exactly(inputs)?)?,
        Op::Binary(op) => elementwise::binary(*op, exactly(inputs)?)?,
        Op::Fma => elementwise::on_floats::<3>(exactly(inputs)?)?,
        Op::Compare(_) => elementwise::compare(exactly(inputs)?)?,
        Op::Select => elementwise::select(exactly(inputs)?)?,
        Op::Convert(dtype) => exactly::<1>(inputs)?[0].with_dtype(*dtype),
        Op::Bitcast(dtype) => elementwise::bitcast(*dtype, exactly(inputs)?)?,
        Op::ReducePrecision { exponent_bits, .. } => {
            require!(*exponent_bits > 0, "the exponent needs at least one bit");
            elementwise::on_floats::<1>(exactly(inputs)?)?
        }
        Op::Broadcast { shape, axes } => movement::broadcast(shape, axes, exactly(inputs)?)?,
        Op::Reshape(shape) => movement::reshape(shape, exactly(inputs)?)?,
        Op::Transpose(permutation) => movement::transpose(permutation, exactly(inputs)?)?,
        Op::Reverse(axes) => {
            let [input] = exactly(inputs)?;
            distinct_axes("the axes", axes, input.rank())?;
            input.clone()
        }
        Op::Slice(axes) => movement::slice(axes, exactly(inputs)?)?,
        Op::Pad(axes) => movement::pad(axes, exactly(inputs)?)?,
        Op::Concatenate { axis } => movement::concatenate(*axis, inputs)?,
        Op::DynamicSlice(shape) => movement::dynamic_slice(shape, inputs)?,
        Op::DynamicUpdateSlice => movement::dynamic_update_slice(inputs)?,
        Op::Gather { axes, slice_sizes } => movement::gather(axes, slice_sizes, exactly(inputs)?)?,
        Op::Scatter { axes, combiner, .. } => return regions::scatter(axes, combiner, inputs),
        Op::Reduce { axes, combiner } => return regions::reduce(axes, combiner, inputs),
        Op::ReduceWindow { window, combiner } => {
            return regions::reduce_window(window, combiner, inputs);
        }
        Op::SelectAndScatter { window, select, scatter } => {
            regions::select_and_scatter(window, select, scatter, exactly(inputs)?)?
        }
        Op::Scan { axis, combiner, .. } => return regions::scan(*axis, combiner, inputs),
        Op::Dot(dot) => contraction::dot(dot, exactly(inputs)?)?,
        Op::Convolution(convolution) => contraction::convolution(convolution, exactly(inputs)?)?,
        Op::While { condition, body } => return regions::while_loop(condition, body, inputs),
        Op::Case { branches } => return regions::case(branches, inputs),
        Op::Barrier => return Ok(inputs.iter().copied().cloned().collect()),
        Op::HostCall { results, .. } => return Ok(results.iter().cloned().collect()),
        Op::Exchange { exchange, .. } => devices::exchange(exchange, exactly(inputs)?)?,
        Op::Mesh(op) => devices::mesh(op, inputs)?,
        Op::Sort { axis, comparator } => return regions::sort(*axis, comparator, inputs),
        Op::TopK { k } => return composite::top_k(*k, exactly(inputs)?),
        Op::Fft { kind, lengths } => composite::fft(*kind, lengths, exactly(inputs)?)?,
        Op::RandomBits { ty, .. } => return composite::random_bits(ty, exactly(inputs)?),
        Op::Matrix(op) => return composite::matrix(*op, inputs),
        Op::Blas(call) => blas::blas(call, inputs)?,
    };
    Ok(smallvec![result])
}

fn within_limits(ty: &TensorType) -> Checked<()> {
    ty.check().map_err(|error| error.to_string())
}

fn exactly<'a, const N: usize>(inputs: &[&'a TensorType]) -> Checked<[&'a TensorType; N]> {
    inputs.try_into().map_err(|_| format!("expected {N} inputs, got {}", inputs.len()))
}

fn distinct_axes<'a>(
    what: &str,
    axes: impl IntoIterator<Item = &'a usize>,
    rank: usize,
) -> Checked<()> {
    let mut seen: SmallVec<[bool; 8]> = smallvec![false; rank];
    for &axis in axes {
        require!(axis < rank, "{what}: {axis} is out of range for rank {rank}");
        require!(!std::mem::replace(&mut seen[axis], true), "{what}: {axis} appears twice");
    }
    Ok(())
}

fn one_per_axis(what: &str, count: usize, rank: usize) -> Checked<()> {
    require!(count == rank, "expected {rank} {what}, got {count}");
    Ok(())
}

/// Widens a size or an attribute so that sums of a few products cannot overflow.
fn wide(value: impl TryInto<i64>) -> Checked<i128> {
    let value = value.try_into().ok().map(i128::from);
    let value = value.filter(|value| value.abs() <= TensorType::MAX_ELEMENTS as i128);
    value.ok_or_else(|| "a size or an attribute is too large".into())
}

/// The extent of `size` elements that are `step` apart, after padding.
fn spread(size: usize, step: usize, low: i64, high: i64) -> Checked<i128> {
    let extent = ((wide(size)? - 1) * wide(step)? + 1).max(0);
    wide(wide(extent)? + wide(low)? + wide(high)?)
}

/// The number of places that a window takes along each axis.
fn window_places(window: &[WindowAxis], sizes: &[usize]) -> Checked<Dims> {
    one_per_axis("window axes", window.len(), sizes.len())?;
    let places = |(axis, &size): (&WindowAxis, &usize)| {
        let least = axis.stride.min(axis.base_dilation).min(axis.window_dilation);
        require!(least > 0, "strides and dilations must be positive");
        let padded = spread(size, axis.base_dilation, axis.pad_low, axis.pad_high)?;
        let covered = spread(axis.size, axis.window_dilation, 0, 0)?;
        if padded <= 0 || covered > padded {
            return Ok(0);
        }
        Ok(((padded - covered) / wide(axis.stride)? + 1) as usize)
    };
    window.iter().zip(sizes).map(places).collect()
}

fn pick(shape: &[usize], axes: &[usize]) -> Dims {
    axes.iter().map(|&axis| shape[axis]).collect()
}
