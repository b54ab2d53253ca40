//! Brings a GPU's products of 8-bit operands onto tensor cores.
//!
//! A library takes them only as matrices whose rows run along the sum. Without one, 8-bit floats are
//! widened, which is exact.

use millstream_graph::{DType, Dims, Dot, Graph, Node, Op, PadAxis, Result, TensorType, Value};

use super::axes::pick;
use super::rewrite::{replace, rewrite};
use crate::Target;
use crate::target::{Gpu, Machine};

/// The library's rows and columns come in pieces of this many elements.
const PIECE: usize = 16;

pub fn place_byte_dots(graph: Graph, target: &Target) -> Result<Graph> {
    let Machine::Gpu(Gpu { tensor_cores, matrices, .. }) = &target.machine else {
        return Ok(graph);
    };
    let has_bfloat16 = tensor_cores.is_some() || matrices.is_some_and(|it| it.bfloat16);
    rewrite(
        graph,
        |op| matches!(op, Op::Dot(_)),
        |graph, node| {
            let (Op::Dot(dot), input) = (&node.op, graph.dtype(node.inputs[0])) else {
                return Ok(None);
            };
            if input.bits() != 8 || node.inputs.iter().any(|&it| graph.ty(it).elements() == 0) {
                return Ok(None);
            }
            if let Some(result) = for_library(graph, node, dot, target)? {
                return replace(result);
            }
            if !(input.is_float() && has_bfloat16) {
                return Ok(None);
            }
            let wide = node.inputs.iter().map(|&input| graph.convert(input, DType::Bf16));
            let wide = wide.collect::<Result<Vec<_>>>()?;
            replace(graph.add(node.op.clone(), &wide)?)
        },
    )
}

fn for_library(
    graph: &mut Graph,
    node: &Node,
    dot: &Dot,
    target: &Target,
) -> Result<Option<Value>> {
    let types = [0, 1].map(|side| graph.ty(node.inputs[side]).clone());
    let axes = [
        [dot.lhs_batch.clone(), dot.lhs_free(types[0].rank()), dot.lhs_contract.clone()],
        [dot.rhs_batch.clone(), dot.rhs_free(types[1].rank()), dot.rhs_contract.clone()],
    ];
    let shapes = [0, 1].map(|side| {
        axes[side].each_ref().map(|axes| pick(&types[side].shape, axes).iter().product::<usize>())
    });
    let padded = shapes.map(|[batch, rows, depth]| {
        [batch, rows.next_multiple_of(PIECE), depth.next_multiple_of(PIECE)]
    });
    let is_stored = matches!(dot.dtype, DType::F16 | DType::Bf16);
    let op = Op::Dot(Box::new(Dot {
        lhs_batch: Dims::from_elem(0, 1),
        rhs_batch: Dims::from_elem(0, 1),
        lhs_contract: Dims::from_elem(2, 1),
        rhs_contract: Dims::from_elem(2, 1),
        dtype: if is_stored {
            dot.dtype
        } else if dot.dtype.is_float() {
            DType::F32
        } else {
            DType::I32
        },
        precision: dot.precision,
    }));
    let matrices = padded.map(|shape| TensorType::new(types[0].dtype, &shape));
    let is_alike = dot.dtype.is_float() == types[0].dtype.is_float() && dot.dtype.bits() <= 32;
    let is_thin = shapes.iter().any(|[_, rows, _]| *rows < PIECE);
    if !is_alike || is_thin || !target.has_routine(&op, &matrices.each_ref()) {
        return Ok(None);
    }

    let (zero, mut inputs) = (graph.scalar(types[0].dtype, 0), node.inputs.clone());
    for (side, input) in inputs.iter_mut().enumerate() {
        let order: Dims = axes[side].iter().flatten().copied().collect();
        if !order.is_sorted() {
            *input = graph.transpose(*input, &order)?;
        }
        *input = graph.reshape(*input, &shapes[side])?;
        if padded[side] != shapes[side] {
            let high = |axis: usize| (padded[side][axis] - shapes[side][axis]) as i64;
            *input = graph.pad(
                *input,
                zero,
                &[0, 1, 2].map(|axis| PadAxis { high: high(axis), ..PadAxis::default() }),
            )?;
        }
    }
    let mut result = graph.add(op, &inputs)?;
    for side in (0..2).filter(|&side| padded[side][1] != shapes[side][1]) {
        result = graph.slice_axis(result, side + 1, 0..shapes[side][1])?;
    }
    if graph.dtype(result) != dot.dtype {
        result = graph.convert(result, dot.dtype)?;
    }
    graph.reshape(result, &node.types[0].shape).map(Some)
}
