//! A depthwise convolution with a few filters for each channel, as one with a filter for each of
//! more channels. Its lanes can then run along all of them, and not along those few.

use millstream_graph::{BinaryOp, Convolution, DType, Graph, Result, TensorType, Value};

use crate::passes::axes::take;

/// With more filters than this for a channel, they fill enough lanes by themselves.
const FEW_FILTERS: usize = 7;

/// Also takes the filter's gradient, whose groups are along the batch.
pub fn with_repeated_channels(
    graph: &mut Graph,
    convolution: &Convolution,
    [input, filter]: [Value; 2],
) -> Result<Option<(Convolution, [Value; 2])>> {
    let (mut repeated, filters) =
        (convolution.clone(), graph.shape(filter)[convolution.filter.batch]);
    let (axis, groups) = match convolution.batch_groups {
        1 => (convolution.input.feature, &mut repeated.feature_groups),
        _ => (convolution.input.batch, &mut repeated.batch_groups),
    };
    let each = filters / *groups;
    if *groups == 1 || graph.shape(input)[axis] != *groups || !(2..=FEW_FILTERS).contains(&each) {
        return Ok(None);
    }
    *groups = filters;
    // Unlike a view, a gather is stored, so that reading it needs no division.
    let places = graph.iota(TensorType::new(DType::I32, &[filters]), 0)?;
    let channels = graph.binary_with(BinaryOp::Divide, places, each)?;
    Ok(Some((repeated, [take(graph, input, axis, channels)?, filter])))
}
