//! Result types of the ops that hold regions.

use itertools::Itertools;

use super::{Checked, Types, distinct_axes, movement, pick, require, window_places, within_limits};
use crate::{DType, Dims, Graph, IndexingAxes, Region, TensorType, WindowAxis};

/// Checks a region's parameters, and returns the types of its outputs.
pub fn call<'a>(
    what: &str,
    region: &Graph,
    arguments: impl Iterator<Item = &'a TensorType> + Clone,
) -> Checked<Types> {
    let parameters = || region.parameters().iter().map(|&parameter| region.ty(parameter));
    require!(
        parameters().eq(arguments.clone()),
        "{what} takes ({}), not ({})",
        parameters().format(", "),
        arguments.format(", ")
    );
    let outputs = region.outputs.iter().map(|&output| region.try_ty(output).cloned());
    outputs.collect::<Option<_>>().ok_or_else(|| format!("an output of {what} is not defined"))
}

pub fn returns(what: &str, outputs: &[TensorType], expected: &[TensorType]) -> Checked<()> {
    require!(
        outputs == expected,
        "{what} returns ({}), not ({})",
        outputs.iter().format(", "),
        expected.iter().format(", ")
    );
    Ok(())
}

fn check_predicate<'a>(
    what: &str,
    region: &Graph,
    arguments: impl Iterator<Item = &'a TensorType> + Clone,
) -> Checked<()> {
    returns(what, &call(what, region, arguments)?, &[TensorType::scalar(DType::Bool)])
}

/// A region that is applied to elements runs in no particular order, so it may have no effects.
fn check_pure(region: &Graph) -> Checked<()> {
    let pure = !region.nodes().iter().any(|node| node.op.has_effects());
    require!(pure, "a region that is applied to elements cannot call the host");
    Ok(())
}

fn check_combiner(combiner: &Graph, scalars: &[TensorType]) -> Checked<()> {
    check_pure(combiner)?;
    let outputs = call("the combiner", combiner, scalars.iter().chain(scalars))?;
    returns("the combiner", &outputs, scalars)
}

/// The first of several tensors that share a shape.
fn one_shape<'a>(tensors: &[&'a TensorType]) -> Checked<&'a TensorType> {
    let first = tensors.first().ok_or("expected a tensor")?;
    require!(tensors.iter().all(|ty| ty.shape == first.shape), "the tensors must have one shape");
    Ok(first)
}

fn with_shape(tensors: &[&TensorType], shape: &[usize]) -> Types {
    tensors.iter().map(|ty| TensorType::new(ty.dtype, shape)).collect()
}

/// Checks N tensors, N initial values and their combiner, and returns the tensors.
fn reduced<'a>(combiner: &Graph, inputs: &'a [&'a TensorType]) -> Checked<&'a [&'a TensorType]> {
    let (tensors, initial) = inputs.split_at(inputs.len() / 2);
    one_shape(tensors)?;
    let scalars = with_shape(tensors, &[]);
    require!(
        scalars.iter().eq(initial.iter().copied()),
        "each tensor needs a scalar initial value of its own type"
    );
    check_combiner(combiner, &scalars)?;
    Ok(tensors)
}

pub fn reduce(axes: &[usize], combiner: &Graph, inputs: &[&TensorType]) -> Checked<Types> {
    let tensors = reduced(combiner, inputs)?;
    distinct_axes("the axes", axes, tensors[0].rank())?;
    Ok(with_shape(tensors, &pick(&tensors[0].shape, &tensors[0].other_axes(axes))))
}

fn pooled_shape(window: &[WindowAxis], input: &TensorType) -> Checked<Dims> {
    require!(window.iter().all(|axis| axis.size > 0), "the window must not be empty");
    require!(window.iter().all(|axis| !axis.reversed), "only convolutions reverse their window");
    let sizes: Dims = window.iter().map(|axis| axis.size).collect();
    within_limits(&TensorType::new(input.dtype, &sizes))?;
    window_places(window, &input.shape)
}

pub fn reduce_window(
    window: &[WindowAxis],
    combiner: &Graph,
    inputs: &[&TensorType],
) -> Checked<Types> {
    let tensors = reduced(combiner, inputs)?;
    Ok(with_shape(tensors, &pooled_shape(window, tensors[0])?))
}

pub fn select_and_scatter(
    window: &[WindowAxis],
    select: &Graph,
    scatter: &Graph,
    [input, source, initial]: [&TensorType; 3],
) -> Checked<TensorType> {
    let dilated = window.iter().any(|axis| axis.base_dilation != 1 || axis.window_dilation != 1);
    require!(!dilated, "the window cannot be dilated");
    let expected = TensorType::new(input.dtype, &pooled_shape(window, input)?);
    require!(*source == expected, "the source must be a {expected}");
    let scalar = TensorType::scalar(input.dtype);
    require!(*initial == scalar, "the initial value must be a {scalar}");
    check_pure(select)?;
    check_predicate("the selector", select, [&scalar, &scalar].into_iter())?;
    check_combiner(scatter, &[scalar])?;
    Ok(input.clone())
}

pub fn scan(axis: usize, combiner: &Graph, inputs: &[&TensorType]) -> Checked<Types> {
    let tensors = reduced(combiner, inputs)?;
    distinct_axes("the axis", [&axis], tensors[0].rank())?;
    Ok(with_shape(tensors, &tensors[0].shape))
}

pub fn scatter(axes: &IndexingAxes, combiner: &Graph, inputs: &[&TensorType]) -> Checked<Types> {
    require!(inputs.len() % 2 == 1, "expected N tensors, the indices and N updates");
    let (tensors, rest) = inputs.split_at(inputs.len() / 2);
    let (indices, updates) = (rest[0], &rest[1..]);
    movement::scatter(axes, one_shape(tensors)?, indices, &one_shape(updates)?.shape)?;
    let scalars = with_shape(tensors, &[]);
    require!(scalars == with_shape(updates, &[]), "updates must have their tensor's element type");
    check_combiner(combiner, &scalars)?;
    Ok(with_shape(tensors, &tensors[0].shape))
}

pub fn sort(axis: usize, comparator: &Graph, inputs: &[&TensorType]) -> Checked<Types> {
    let first = one_shape(inputs)?;
    distinct_axes("the axis", [&axis], first.rank())?;
    check_pure(comparator)?;
    let scalars = with_shape(inputs, &[]);
    check_predicate("the comparator", comparator, scalars.iter().flat_map(|ty| [ty, ty]))?;
    Ok(with_shape(inputs, &first.shape))
}

pub fn while_loop(condition: &Graph, body: &Graph, inputs: &[&TensorType]) -> Checked<Types> {
    check_predicate("the condition", condition, inputs.iter().copied())?;
    let outputs = call("the body", body, inputs.iter().copied())?;
    let carried: Types = inputs.iter().take(outputs.len()).copied().cloned().collect();
    returns("the body", &outputs, &carried)?;
    Ok(carried)
}

pub fn case(branches: &[Region], inputs: &[&TensorType]) -> Checked<Types> {
    let (&index, arguments) = inputs.split_first().ok_or("expected an index")?;
    require!(*index == TensorType::scalar(DType::I32), "the index must be an i32[]");
    let outputs = |branch| call("a branch", branch, arguments.iter().copied());
    let results = outputs(branches.first().ok_or("expected a branch")?)?;
    for branch in &branches[1..] {
        returns("a branch", &outputs(branch)?, &results)?;
    }
    Ok(results)
}
