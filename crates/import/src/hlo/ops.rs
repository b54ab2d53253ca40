//! The graph ops that each HLO opcode stands for, given flattened operands.

use itertools::Itertools;
use millstream_graph::{
    Comparison, Convolution, ConvolutionAxes, DType, Dot, Error, FftKind, Graph, IndexingAxes,
    MatrixOp, Op, PadAxis, Precision, RandomAlgorithm, Region, Result, SliceAxis, TensorType,
    Value, WindowAxis,
};

use super::functions;
use super::proto::{self, Instruction};
use super::types::{self, size, sizes};
use crate::expand::{self, BatchNorm, CustomCall, Distribution, exactly};

pub fn add(
    graph: &mut Graph,
    instruction: &Instruction,
    inputs: &[Value],
    regions: &[Region],
) -> Result<Vec<Value>> {
    let mut results = Vec::new();
    types::tree(&instruction.shape)?.flatten_into(&mut results);
    let result = || results.last().ok_or_else(|| Error::Invalid("it has no result".into()));
    let batch_norm = || -> Result<_> {
        let feature_axis = size(instruction.feature_axis)?;
        Ok(BatchNorm { epsilon: instruction.epsilon.into(), feature_axis })
    };
    let value = match (instruction.opcode.as_str(), inputs, regions) {
        ("after-all", ..) => expand::zeros(graph, &TensorType::token()),
        ("replica-id" | "partition-id", ..) => expand::zeros(graph, result()?),
        ("opt-barrier", [], _) => return Ok(Vec::new()),
        ("opt-barrier", ..) => return graph.add_all(Op::Barrier, inputs),
        ("reshape", &[input], _) => graph.reshape(input, &result()?.shape)?,
        ("compare", &[lhs, _], _) => {
            graph.add(Op::Compare(comparison(instruction, graph.dtype(lhs))?), inputs)?
        }
        ("clamp", ..) => expand::clamp(graph, exactly(inputs)?)?,
        ("select", ..) => graph.elementwise(Op::Select, inputs)?,
        ("map", _, [function]) => expand::map(graph, inputs, function)?,
        ("get-dimension-size", &[input], _) => {
            expand::dimension_size(graph, input, axis(instruction)?)?
        }
        ("rng", ..) => {
            let kinds = [Distribution::Uniform, Distribution::Normal];
            let distribution = numbered(kinds, instruction.distribution.saturating_sub(1))?;
            expand::random(graph, distribution, exactly(inputs)?, result()?)?
        }
        ("batch-norm-inference", ..) => batch_norm()?.inference(graph, exactly(inputs)?)?,
        ("batch-norm-training", ..) => return batch_norm()?.training(graph, exactly(inputs)?),
        ("batch-norm-grad", ..) => return batch_norm()?.gradient(graph, exactly(inputs)?),
        ("custom-call", ..) => {
            let config = &String::from_utf8_lossy(&instruction.config);
            let target = &instruction.target;
            return CustomCall { target, config, inputs, results: &results }.add(graph);
        }
        ("while", _, [body, condition]) => {
            let op = Op::While { condition: condition.clone(), body: body.clone() };
            return graph.add_all(op, inputs);
        }
        (opcode, ..) => match (functions::named(opcode), inputs) {
            (Some(function), &[input]) => functions::apply(graph, function, input)?,
            _ => return expand::promoted(graph, op(instruction, result()?, regions)?, inputs),
        },
    };
    Ok(vec![value])
}

/// `result` is the type of the last result.
fn op(instruction: &Instruction, result: &TensorType, regions: &[Region]) -> Result<Op> {
    let opcode = instruction.opcode.as_str();
    let axes = || sizes(&instruction.dimensions);
    let shape = result.shape.clone();
    let is_default = instruction.precisions.operands.iter().all(|&precision| precision == 0);
    let precision = if is_default { Precision::Default } else { Precision::Highest };
    Ok(match (opcode, regions) {
        ("iota", _) => Op::Iota { ty: result.clone(), axis: axis(instruction)? },
        ("convert", _) => Op::Convert(result.dtype),
        ("bitcast-convert", _) => Op::Bitcast(result.dtype),
        ("reduce-precision", _) => Op::ReducePrecision {
            exponent_bits: instruction.exponent_bits,
            mantissa_bits: instruction.mantissa_bits,
        },
        ("broadcast", _) => Op::Broadcast { shape, axes: axes()? },
        ("transpose", _) => Op::Transpose(axes()?),
        ("reverse", _) => Op::Reverse(axes()?),
        ("slice", _) => Op::Slice(instruction.slices.iter().map(slice_axis).try_collect()?),
        ("pad", _) => Op::Pad(instruction.padding.axes.iter().map(pad_axis).try_collect()?),
        ("concatenate", _) => Op::Concatenate { axis: axis(instruction)? },
        ("dynamic-slice", _) => Op::DynamicSlice(shape),
        ("dynamic-update-slice", _) => Op::DynamicUpdateSlice,
        ("gather", _) => Op::Gather {
            axes: indexing_axes(&instruction.gather_axes)?,
            slice_sizes: sizes(&instruction.slice_sizes)?,
        },
        ("scatter", [combiner]) => Op::Scatter {
            axes: indexing_axes(&instruction.scatter_axes)?,
            unique: instruction.unique_indices,
            combiner: combiner.clone(),
        },
        ("reduce", [combiner]) => Op::Reduce { axes: axes()?, combiner: combiner.clone() },
        ("reduce-window", [combiner]) => {
            Op::ReduceWindow { window: window(instruction)?, combiner: combiner.clone() }
        }
        ("select-and-scatter", [select, scatter]) => Op::SelectAndScatter {
            window: window(instruction)?,
            select: select.clone(),
            scatter: scatter.clone(),
        },
        ("dot", _) => Op::Dot(Box::new(Dot {
            lhs_batch: sizes(&instruction.dot_axes.lhs_batch)?,
            rhs_batch: sizes(&instruction.dot_axes.rhs_batch)?,
            lhs_contract: sizes(&instruction.dot_axes.lhs_contract)?,
            rhs_contract: sizes(&instruction.dot_axes.rhs_contract)?,
            dtype: result.dtype,
            precision,
        })),
        ("convolution", _) => convolution(instruction, result, precision)?,
        ("sort", [comparator]) => {
            Op::Sort { axis: axis(instruction)?, comparator: comparator.clone() }
        }
        ("topk", _) if instruction.largest => Op::TopK { k: size(instruction.k)? },
        ("fft", _) => {
            use FftKind::{Forward, Inverse, RealForward, RealInverse};
            let kind =
                numbered([Forward, Inverse, RealForward, RealInverse], instruction.fft_kind)?;
            Op::Fft { kind, lengths: sizes(&instruction.fft_lengths)? }
        }
        ("rng-bit-generator", _) => {
            use RandomAlgorithm::{Philox, ThreeFry};
            let algorithm = numbered([Philox, ThreeFry, Philox], instruction.random_algorithm)?;
            Op::RandomBits { algorithm, ty: result.clone() }
        }
        ("cholesky", _) => Op::Matrix(MatrixOp::Cholesky { lower: instruction.cholesky.lower }),
        ("triangular-solve", _) => {
            let proto::SolveOptions { left, lower, unit_diagonal, transpose } = instruction.solve;
            let (transpose, conjugate) = (transpose >= 2, transpose == 3);
            Op::Matrix(MatrixOp::TriangularSolve {
                left,
                lower,
                unit_diagonal,
                transpose,
                conjugate,
            })
        }
        _ => expand::elementwise(&opcode.replace('-', "_"))
            .ok_or_else(|| Error::Unsupported(format!("the op {opcode}")))?,
    })
}

fn numbered<T: Copy, const N: usize>(choices: [T; N], number: i32) -> Result<T> {
    let choice = choices.get(number as usize).copied();
    choice.ok_or_else(|| Error::Invalid(format!("there is no variant {number}")))
}

fn axis(instruction: &Instruction) -> Result<usize> {
    match instruction.dimensions[..] {
        [axis] => size(axis),
        _ => Err(Error::Invalid("it must have one axis".into())),
    }
}

fn comparison(instruction: &Instruction, dtype: DType) -> Result<Comparison> {
    let order = [&instruction.comparison_type, &instruction.comparison_order];
    let direction = instruction.direction.to_lowercase().parse();
    Ok(Comparison {
        direction: direction.map_err(|_| Error::Invalid("it has no direction".into()))?,
        total_order: dtype.is_float() && order.iter().any(|name| name.starts_with("TOTAL")),
    })
}

fn slice_axis(axis: &proto::Slice) -> Result<SliceAxis> {
    Ok(SliceAxis { start: size(axis.start)?, limit: size(axis.limit)?, stride: size(axis.stride)? })
}

fn pad_axis(axis: &proto::PadAxis) -> Result<PadAxis> {
    Ok(PadAxis { low: axis.low, high: axis.high, interior: size(axis.interior)? })
}

fn indexing_axes(axes: &proto::IndexingAxes) -> Result<Box<IndexingAxes>> {
    Ok(Box::new(IndexingAxes {
        window: sizes(&axes.window)?,
        collapsed: sizes(&axes.collapsed)?,
        operand_batch: sizes(&axes.operand_batch)?,
        indices_batch: sizes(&axes.indices_batch)?,
        index_map: sizes(&axes.index_map)?,
        index_vector: size(axes.index_vector)?,
    }))
}

fn window(instruction: &Instruction) -> Result<Vec<WindowAxis>> {
    let convert = |axis: &proto::WindowAxis| {
        Ok(WindowAxis {
            size: size(axis.size)?,
            stride: size(axis.stride)?,
            pad_low: axis.pad_low,
            pad_high: axis.pad_high,
            base_dilation: size(axis.base_dilation)?,
            window_dilation: size(axis.window_dilation)?,
            reversed: axis.reversed,
        })
    };
    instruction.window.axes.iter().map(convert).collect()
}

fn convolution(instruction: &Instruction, result: &TensorType, precision: Precision) -> Result<Op> {
    let all = &instruction.convolution_axes;
    let axes = |batch, feature, spatial: &[i64]| -> Result<_> {
        Ok(ConvolutionAxes {
            batch: size(batch)?,
            feature: size(feature)?,
            spatial: sizes(spatial)?,
        })
    };
    Ok(Op::Convolution(Box::new(Convolution {
        window: window(instruction)?,
        input: axes(all.input_batch, all.input_feature, &all.input_spatial)?,
        filter: axes(all.filter_output_feature, all.filter_input_feature, &all.filter_spatial)?,
        output: axes(all.output_batch, all.output_feature, &all.output_spatial)?,
        feature_groups: size(instruction.feature_groups.max(1))?,
        batch_groups: size(instruction.batch_groups.max(1))?,
        dtype: result.dtype,
        precision,
    })))
}
