//! Brings a GPU's products of 8-bit operands onto tensor cores.
//!
//! A library takes them only as matrices whose rows run along the sum. Without one they are widened to
//! 16-bit floats, which is exact. Integers are then summed in f32 over pieces of the depth that are too
//! short to round, and the pieces are added as integers.

use millstream_graph::{DType, Dims, Dot, Graph, Node, Op, Precision, Result, TensorType, Value};

use super::axes::pick;
use super::rewrite::{replace, rewrite};
use crate::Target;
use crate::arrays::{Array, Scope};
use crate::target::{Gpu, Machine};

/// The library's rows and columns come in multiples of this, and fewer do not fill a tensor core.
const GRAIN: usize = 16;
/// An f32 holds every whole number up to this.
const EXACT_SUM: usize = 1 << 24;
/// A piece of the depth is whole tiles.
const TILE_DEPTH: usize = 64;
/// Fewer multiplications take less time than the launches that widen their operands.
const LEAST_PRODUCTS: usize = 1 << 22;
/// The sums of all the pieces may take this much memory, or as much as the widened operands.
const FEW_PARTIAL_BYTES: usize = 16 << 20;

pub fn place_byte_dots(graph: Graph, target: &Target) -> Result<Graph> {
    let Machine::Gpu(Gpu { tensor_cores, matrices, .. }) = &target.machine else {
        return Ok(graph);
    };
    let has_float16 = tensor_cores.is_some() || matrices.is_some();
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
            if let Some(product) = Product::new(graph, node, dot) {
                if let Some(op) = product.library_op(target) {
                    return replace(product.build(graph, |inputs| product.by_library(op, inputs))?);
                }
                if has_float16 && product.suits_pieces() {
                    return replace(product.build(graph, |inputs| product.in_pieces(inputs))?);
                }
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

/// A dot, seen as a batch of matrix products.
struct Product<'n> {
    node: &'n Node,
    dot: &'n Dot,
    input: DType,
    /// For each operand: its batch, free and summed axes, and the elements along each kind.
    axes: [[Dims; 3]; 2],
    shapes: [[usize; 3]; 2],
}

impl<'n> Product<'n> {
    /// `None` if it is thin, or if its result is not what tensor cores sum.
    fn new(graph: &Graph, node: &'n Node, dot: &'n Dot) -> Option<Self> {
        let types = [0, 1].map(|side| graph.ty(node.inputs[side]));
        let axes = [
            [dot.lhs_batch.clone(), dot.lhs_free(types[0].rank()), dot.lhs_contract.clone()],
            [dot.rhs_batch.clone(), dot.rhs_free(types[1].rank()), dot.rhs_contract.clone()],
        ];
        let shapes = [0, 1].map(|side| {
            axes[side]
                .each_ref()
                .map(|axes| pick(&types[side].shape, axes).iter().product::<usize>())
        });
        let input = types[0].dtype;
        let is_alike = dot.dtype.is_float() == input.is_float() && dot.dtype.bits() <= 32;
        let is_thin = shapes.iter().any(|[_, rows, _]| *rows < GRAIN);
        (is_alike && !is_thin).then_some(Self { node, dot, input, axes, shapes })
    }

    /// An operand with its batch first, and its depth as the axis `summed`: one or two.
    fn matrices<'a>(&self, side: usize, input: Array<'a>, summed: usize) -> Array<'a> {
        let kinds = [0, 3 - summed, summed];
        let order: Dims = kinds.iter().flat_map(|&kind| self.axes[side][kind].clone()).collect();
        let input = if order.is_sorted() { input } else { input.transpose(&order) };
        input.reshape(&kinds.map(|kind| self.shapes[side][kind]))
    }

    fn build(
        &self,
        graph: &mut Graph,
        multiply: impl for<'a> FnOnce([Array<'a>; 2]) -> Array<'a>,
    ) -> Result<Value> {
        let results = Scope::build(graph, &self.node.inputs, |inputs| {
            let result = multiply([inputs[0], inputs[1]]);
            let is_converted = result.dtype() != self.dot.dtype;
            let result = if is_converted { result.convert(self.dot.dtype) } else { result };
            Ok(vec![result.reshape(&self.node.types[0].shape)])
        })?;
        Ok(results[0])
    }

    fn padded_shape(&self, side: usize) -> [usize; 3] {
        let [batch, rows, depth] = self.shapes[side];
        [batch, rows.next_multiple_of(GRAIN), depth.next_multiple_of(GRAIN)]
    }

    fn library_op(&self, target: &Target) -> Option<Op> {
        let dtype = match self.dot.dtype {
            DType::F16 | DType::Bf16 => self.dot.dtype,
            other if other.is_float() => DType::F32,
            _ => DType::I32,
        };
        let op = dot_op(1, [2, 2], dtype, self.dot.precision);
        let matrices = [0, 1].map(|side| TensorType::new(self.input, &self.padded_shape(side)));
        target.has_routine(&op, &matrices.each_ref()).then_some(op)
    }

    fn by_library<'a>(&self, op: Op, inputs: [Array<'a>; 2]) -> Array<'a> {
        let padded = [0, 1].map(|side| {
            (1..3).fold(self.matrices(side, inputs[side], 2), |x, axis| {
                padded_to(x, axis, self.padded_shape(side)[axis])
            })
        });
        let result = inputs[0].scope().add(&padded, |graph, inputs| graph.add(op, inputs));
        (1..3).zip(self.shapes).fold(result, |result, (axis, [_, rows, _])| {
            if result.size(axis) == rows { result } else { result.slice(axis, 0..rows) }
        })
    }

    fn suits_pieces(&self) -> bool {
        let [[batch, rows, depth], [_, columns, _]] = self.shapes;
        matches!(self.input, DType::I8 | DType::U8)
            && self.dot.dtype != DType::Bool
            && depth >= GRAIN
            && (batch * rows * depth).saturating_mul(columns) >= LEAST_PRODUCTS
    }

    /// The pieces are one batch if their sums take little memory. Otherwise a loop adds each to the
    /// result, in the product's epilogue.
    fn in_pieces<'a>(&self, inputs: [Array<'a>; 2]) -> Array<'a> {
        let ([[batch, rows, depth], [_, columns, _]], scope) = (self.shapes, inputs[0].scope());
        let largest_product = if self.input == DType::I8 { 1 << 14 } else { 1 << 16 };
        let count = depth.div_ceil(EXACT_SUM / largest_product);
        let piece = depth.div_ceil(count).next_multiple_of(TILE_DEPTH);
        // Each operand keeps the axis along which it is dense.
        let summed = self
            .axes
            .each_ref()
            .map(|[_, free, summed]| if summed.iter().max() < free.iter().max() { 1 } else { 2 });
        let pieces = [0, 1].map(|side| {
            let padded = padded_to(
                self.matrices(side, inputs[side], summed[side]),
                summed[side],
                count * piece,
            );
            let mut shape = padded.shape();
            shape[summed[side]] = piece;
            shape.insert(summed[side], count);
            padded.reshape(&shape)
        });
        let multiply = |pieces: [Array<'a>; 2]| {
            let wide =
                [0, 1].map(|side| pieces[side].swap_axes(1, summed[side]).convert(DType::F16));
            let op = dot_op(2, summed.map(|axis| axis + 1), DType::F32, Precision::Default);
            let sums = scope.add(&wide, |graph, inputs| graph.add(op, inputs)).convert(DType::I32);
            (if sums.size(1) > 1 { sums.sum(1) } else { sums }).reshape(&[batch, rows, columns])
        };
        let (partial_bytes, wide_bytes) =
            (4 * batch * count * rows * columns, 2 * batch * (rows + columns) * depth);
        if count == 1 || partial_bytes <= wide_bytes.max(FEW_PARTIAL_BYTES) {
            return multiply(pieces);
        }
        let first = multiply([0, 1].map(|side| pieces[side].slice(summed[side], 0..1)));
        let add_piece = |step: Array<'a>, [total]: [Array<'a>; 1]| {
            [total + multiply([0, 1].map(|side| pieces[side].at(summed[side], step + 1)))]
        };
        scope.repeat(count - 1, [first], add_piece)[0]
    }
}

/// The first `batch` axes are shared.
fn dot_op(batch: usize, summed: [usize; 2], dtype: DType, precision: Precision) -> Op {
    let ([lhs_batch, rhs_batch], [lhs_contract, rhs_contract]) =
        ([(); 2].map(|()| (0..batch).collect()), summed.map(|axis| Dims::from_elem(axis, 1)));
    Op::Dot(Box::new(Dot { lhs_batch, rhs_batch, lhs_contract, rhs_contract, dtype, precision }))
}

fn padded_to(x: Array<'_>, axis: usize, size: usize) -> Array<'_> {
    if x.size(axis) == size { x } else { x.pad(axis, [0, size - x.size(axis)]) }
}
