//! Sorts and selections.
//!
//! Nearly every comparator compares keys. Those are computed once and mapped to unsigned integers,
//! which a library can sort by their digits.

mod keys;
mod merge;
mod select;

use itertools::Itertools;
use millstream_graph::{
    Comparison, DType, Direction, Error, Graph, Monoid, Op, Region, Result, TensorType,
};

pub use self::keys::has_one_key;
pub use self::merge::SHORT_ROW;
pub use self::select::select;
use super::call_library;
use crate::Target;
use crate::arrays::Array;
use crate::passes::lift::{is_liftable, lift};

/// Whether this is the form that sorts are brought into for libraries: u32 or u64 keys go into
/// ascending order along the last axis, and take four-byte values with them.
pub fn is_key_sort(op: &Op, inputs: &[&TensorType]) -> bool {
    let (Op::Sort { axis, comparator }, [keys, values]) = (op, inputs) else { return false };
    let comparison = comparator.node(comparator.outputs[0].node);
    matches!(keys.dtype, DType::U32 | DType::U64)
        && values.dtype.bytes() == 4
        && axis + 1 == keys.rank()
        && matches!(comparison.op, Op::Compare(Comparison { direction: Direction::Lt, .. }))
        && comparison.inputs[..] == comparator.parameters()[..2]
}

pub fn sort<'a>(
    axis: usize,
    comparator: &Region,
    inputs: &[Array<'a>],
    target: &Target,
) -> Result<Vec<Array<'a>>> {
    if !is_liftable(comparator) {
        return Err(Error::Unsupported("a sort whose comparator is not elementwise".into()));
    }
    let last = inputs[0].ty().rank() - 1;
    let moved = inputs.iter().map(|input| input.swap_axes(axis, last)).collect_vec();
    let rows = moved.iter().map(|&input| as_rows(input)).collect_vec();
    let length = rows[0].size(1);
    let sorted = match keys::of_comparator(comparator, &rows).as_deref() {
        _ if length == 1 => rows,
        Some(&[key]) if rows.len() == 1 && rows[0].dtype().bytes() == 4 => {
            vec![sort_by_key(key, rows[0], target)]
        }
        Some([major @ .., minor]) => {
            let first = sort_by_key(*minor, minor.positions(1).broadcast(&minor.shape()), target);
            let order = major
                .iter()
                .rfold(first, |order, key| sort_by_key(key.take(1, order), order, target));
            rows.iter().map(|row| row.take(1, order)).collect()
        }
        _ => merge::sort(&rows, rows.len(), length, &|a, b| apply(comparator, a, b)[0]),
    };
    Ok(sorted.iter().map(|rows| rows.reshape(&moved[0].shape()).swap_axes(axis, last)).collect())
}

pub fn top_k<'a>(k: usize, input: Array<'a>, target: &Target) -> Vec<Array<'a>> {
    let rows = as_rows(input);
    let key = keys::unsigned(rows, true);
    let positions = call_library(target, Op::TopK { k }, &[key])
        .map_or_else(|| positions_of_largest(k, key), |results| results[1]);
    let mut shape = input.shape();
    shape.pop();
    shape.push(k);
    vec![rows.take(1, positions).reshape(&shape), positions.reshape(&shape)]
}

/// In a long row, only the `k` chunks with the largest maxima can hold any of the `k` largest keys.
fn positions_of_largest(k: usize, keys: Array<'_>) -> Array<'_> {
    /// With fewer keys than this for each that is wanted, few would be ruled out.
    const LEAST_SURPLUS: usize = 256;
    let (rows, length) = (keys.size(0), keys.size(1));
    let (mut keys, mut positions) = (keys, keys.positions(1).broadcast(&keys.shape()));
    if length / k >= LEAST_SURPLUS {
        let chunk = (length / k).isqrt().next_power_of_two();
        let count = length.div_ceil(chunk);
        // The padding is the least key and comes last, so it loses every tie.
        let padded = keys.pad(1, [0, count * chunk - length]);
        let maxima = padded.reshape(&[rows, count, chunk]).reduce(Monoid::Max, &[2]);
        let chosen = positions_of_largest(k, maxima.reshape(&[rows, count]));
        let chosen = merge::sort(&[chosen], 1, k, &|a, b| a[0].lt(b[0]))[0];
        let within = keys.scope().iota(DType::I32, 3, 2, chunk);
        positions = (chosen.with_new_axis(2) * chunk + within).reshape(&[rows, k * chunk]);
        keys = padded.take(1, positions);
    }
    merge::sort(&[keys, positions], 1, k, &|a, b| a[0].gt(b[0]))[1]
}

fn as_rows(array: Array<'_>) -> Array<'_> {
    let length = array.size(array.ty().rank() - 1);
    array.reshape(&[array.ty().elements() / length, length])
}

/// The `values` in the order of their `keys`.
fn sort_by_key<'a>(keys: Array<'a>, values: Array<'a>, target: &Target) -> Array<'a> {
    let scalars = [keys, keys, values, values].map(|array| TensorType::scalar(array.dtype()));
    let ascending = Graph::new().region(scalars, |region, scalars| {
        Ok(vec![region.compare(Direction::Lt, scalars[0], scalars[1])?])
    });
    let op = Op::Sort { axis: 1, comparator: ascending.expect("keys can be compared") };
    call_library(target, op, &[keys, values])
        .unwrap_or_else(|| merge::sort(&[keys, values], 1, keys.size(1), &|a, b| a[0].lt(b[0])))[1]
}

/// The outputs of a region with a comparator's parameters, at each position.
fn apply<'a>(region: &Graph, a: &[Array<'a>], b: &[Array<'a>]) -> Vec<Array<'a>> {
    let arguments = Array::aligned(&a.iter().interleave(b).copied().collect_vec());
    let shape = arguments[0].shape();
    a[0].scope().add_all(&arguments, |graph, arguments| lift(graph, region, &shape, arguments))
}
