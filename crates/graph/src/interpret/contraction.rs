//! Dots and convolutions.

use itertools::{Itertools, izip};

use super::regions::under_window;
use super::{index_at, offsets};
use crate::{Convolution, Dot, Literal, Scalar, TensorType};

/// Sums the products of the elements at pairs of positions.
fn sum_of_products(
    lhs: &[Scalar],
    rhs: &[Scalar],
    pairs: impl Iterator<Item = (usize, usize)>,
) -> Scalar {
    pairs.fold(Scalar::Int(0), |sum, (left, right)| match (lhs[left], rhs[right]) {
        (Scalar::Int(x), Scalar::Int(y)) => sum.to_i128().wrapping_add(x.wrapping_mul(y)).into(),
        (Scalar::Float(x), Scalar::Float(y)) => (sum.to_f64() + x * y).into(),
        (x, y) => (sum.to_complex() + x.to_complex() * y.to_complex()).into(),
    })
}

pub fn dot(dot: &Dot, lhs: &Literal, rhs: &Literal, ty: &TensorType) -> Literal {
    let (left, right) = (lhs.ty(), rhs.ty());
    let batches =
        izip!(offsets(left, &dot.lhs_batch), offsets(right, &dot.rhs_batch)).collect_vec();
    let terms = izip!(offsets(left, &dot.lhs_contract), offsets(right, &dot.rhs_contract));
    let terms = terms.collect_vec();
    let rows = offsets(left, &dot.lhs_free(left.rank()));
    let columns = offsets(right, &dot.rhs_free(right.rank()));
    let (lhs, rhs) = (lhs.iter().collect_vec(), rhs.iter().collect_vec());
    Literal::from_fn(ty.clone(), |position| {
        let index = index_at(&[batches.len(), rows.len(), columns.len()], position);
        let (left, right) = batches[index[0]];
        let (left, right) = (left + rows[index[1]], right + columns[index[2]]);
        sum_of_products(&lhs, &rhs, terms.iter().map(|term| (left + term.0, right + term.1)))
    })
}

pub fn convolution(
    op: &Convolution,
    input: &Literal,
    filter: &Literal,
    ty: &TensorType,
) -> Literal {
    let (shape, strides) = (&input.ty().shape, input.ty().strides());
    let filter_strides = filter.ty().strides();
    let depth = filter.ty().shape[op.filter.feature];
    let group_size = ty.shape[op.output.feature] / (op.feature_groups * op.batch_groups);
    let (lhs, rhs) = (input.iter().collect_vec(), filter.iter().collect_vec());
    Literal::from_fn(ty.clone(), |position| {
        let index = index_at(&ty.shape, position);
        let output = index[op.output.feature];
        let group = output / group_size;
        let batch = group % op.batch_groups * ty.shape[op.output.batch] + index[op.output.batch];
        let first_feature = group % op.feature_groups * depth;

        let mut taps =
            vec![(batch * strides[op.input.batch], output * filter_strides[op.filter.batch])];
        for (spatial, window) in op.window.iter().enumerate() {
            let (axis, place) = (op.input.spatial[spatial], index[op.output.spatial[spatial]]);
            let steps = (0..window.size).filter_map(|step| {
                let source = under_window(window, shape[axis], place, step)?;
                let tap = if window.reversed { window.size - 1 - step } else { step };
                Some((source * strides[axis], tap * filter_strides[op.filter.spatial[spatial]]))
            });
            taps =
                taps.iter().cartesian_product(steps).map(|(a, b)| (a.0 + b.0, a.1 + b.1)).collect();
        }
        let pairs = taps.iter().cartesian_product(0..depth).map(|(tap, feature)| {
            let source = tap.0 + (first_feature + feature) * strides[op.input.feature];
            (source, tap.1 + feature * filter_strides[op.filter.feature])
        });
        sum_of_products(&lhs, &rhs, pairs)
    })
}
