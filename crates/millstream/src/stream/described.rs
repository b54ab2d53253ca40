//! Describes a BLAS call beside its graph, so that a device's library can take it whole.

use itertools::Itertools;
use millstream_graph::{
    Blas, BlasCall, BlasRoutine, DType, Graph, Op, StoredMatrix, Structure, TensorType,
};

use super::trace::View;
use crate::Result;
use crate::layout::Layout;

/// What the operands do not say. They are the factors in pairs, or a triangular one, then the result.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Purpose {
    pub routine: BlasRoutine,
    pub alpha_is_one: bool,
    pub beta_is_one: bool,
}

/// The graph of a call as one op, with itself as the body, if the BLAS has words for it.
pub(super) fn described(purpose: Purpose, views: &[View], graph: &Graph) -> Result<Option<Graph>> {
    let types = graph.parameters().iter().map(|&value| graph.ty(value).clone()).collect_vec();
    let (arrays, dtype) = (types.len() - 2, types[0].dtype);
    let suits = matches!(dtype.real(), DType::F32 | DType::F64)
        && types[..arrays].iter().all(|ty| ty.dtype == dtype);
    let Some((call, slots)) = call(purpose, views).filter(|_| suits) else { return Ok(None) };

    let mut outer = Graph::new();
    outer.origin = graph.origin.clone();
    let values = types.iter().map(|ty| outer.parameter(ty.clone())).collect_vec();
    let (narrow, is_wide) = (values[arrays], dtype.real() == DType::F64);
    let scales = if is_wide { values[arrays + 1] } else { outer.bitcast(narrow, DType::F32)? };
    let factors = slots[1..].iter().map(|&slot| values[slot]);
    let inputs = [values[slots[0]], scales, narrow].into_iter().chain(factors).collect_vec();

    let mut body = Graph::new();
    let own = inputs.iter().map(|&input| body.parameter(outer.ty(input).clone())).collect_vec();
    let wide = if is_wide { own[1] } else { body.splat(TensorType::new(DType::F64, &[0]), 0) };
    let tensors = [&own[..1], &own[3..]].concat();
    let array = |slot| slots.iter().position(|&own| own == slot).map(|at| tensors[at]);
    let arguments = (0..arrays).filter_map(array).chain([own[2], wide]).collect_vec();
    body.outputs = body.inline(graph, &arguments)?;

    // The op refuses what it has no words for, such as a product into a band.
    let result = outer.add(Op::Blas(Blas { call, body: body.into() }.into()), &inputs);
    Ok(result.ok().map(|result| {
        outer.outputs = vec![result];
        outer
    }))
}

/// With the arrays of the result and of each factor.
fn call(purpose: Purpose, views: &[View]) -> Option<(BlasCall, Vec<usize>)> {
    let Purpose { routine, alpha_is_one, beta_is_one } = purpose;
    let (written, given) = views.split_last()?;
    let step = if routine == BlasRoutine::Product { 1 } else { 2 };
    let factors = given.iter().step_by(step).map(|view| Some((stored(view)?, view.slot)));
    let (mut factors, mut result): (Vec<_>, _) =
        (factors.collect::<Option<_>>()?, stored(written)?);
    let right = result.transposed;
    if std::mem::take(&mut result.transposed) {
        factors.reverse();
        factors.iter_mut().for_each(|(factor, _)| *factor = transposed(*factor));
    }
    if result.structure == Structure::Hermitian && std::mem::take(&mut result.conjugate) {
        factors.reverse();
        factors.iter_mut().for_each(|(factor, _)| factor.conjugate ^= true);
    }
    let (factors, slots): (Vec<_>, Vec<_>) = factors.into_iter().unzip();
    let right = right && routine != BlasRoutine::Product;
    let call = BlasCall { routine, result, factors, right, alpha_is_one, beta_is_one };
    Some((call, [vec![written.slot], slots].concat()))
}

fn transposed(matrix: StoredMatrix) -> StoredMatrix {
    match matrix.structure {
        Structure::Symmetric => matrix,
        Structure::Hermitian => StoredMatrix { conjugate: !matrix.conjugate, ..matrix },
        _ => StoredMatrix { transposed: !matrix.transposed, ..matrix },
    }
}

fn stored(view: &View) -> Option<StoredMatrix> {
    let Layout { offset, ref axes, storage } = view.layout;
    let storage = storage.filter(|_| axes[0].size == 1 && view.layout.elements() > 0)?;
    let is_plain = storage.structure == Structure::General && !view.layout.is_partial();
    let is_turned = match storage.packed {
        [0, 0] if is_plain && axes[1].size.min(axes[2].size) == 1 => axes[2].size > 1,
        [0, 0] => axes[1].stride != 1,
        [along_rows, _] => along_rows != 0,
    };
    let [(rows, below), (columns, above)] = match is_turned {
        true => [(axes[2], storage.above), (axes[1], storage.below)],
        false => [(axes[1], storage.below), (axes[2], storage.above)],
    };
    let stride = if columns.size == 1 { rows.size } else { columns.stride.try_into().ok()? };
    let matrix = StoredMatrix {
        rows: rows.size,
        columns: columns.size,
        offset: offset.try_into().ok()?,
        origin: view.start,
        row_stride: rows.stride,
        column_stride: (storage.packed == [0, 0]).then_some(stride),
        below: below.min(rows.size - 1),
        above: above.min(columns.size - 1),
        structure: storage.structure,
        transposed: false,
        conjugate: storage.conjugate,
    };
    Some(if is_turned { transposed(matrix) } else { matrix })
}
