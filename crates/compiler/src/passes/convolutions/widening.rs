//! Pads an odd number of channels, such as an image's three, so that tensor cores can be fed
//! several at a time.

use millstream_graph::{Convolution, Graph, Op, Result, Value};

use crate::Target;
use crate::target::Machine;

/// With a smaller input, the padding's own launch takes longer than it saves.
const LEAST_ELEMENTS: usize = 1 << 18;

/// `None` if the convolution is as good as it is.
pub fn with_whole_words(
    graph: &mut Graph,
    target: &Target,
    convolution: &Convolution,
    [input, filter]: [Value; 2],
) -> Result<Option<Value>> {
    let ty = graph.ty(input);
    let (last, channels) = (ty.rank() - 1, ty.shape[ty.rank() - 1]);
    let gains = matches!(&target.machine, Machine::Gpu(gpu) if gpu.tensor_cores.is_some())
        && ty.dtype.is_float()
        && matches!(ty.dtype.bits(), 16 | 32)
        && convolution.feature_groups * convolution.batch_groups == 1
        && convolution.window.iter().any(|axis| axis.size > 1)
        && ty.elements() >= LEAST_ELEMENTS
        && channels > 1
        && channels % 2 == 1
        && !convolution.input.spatial.contains(&last);
    if !gains {
        return Ok(None);
    }
    let added = [0, channels.next_multiple_of(if channels < 4 { 4 } else { 8 }) - channels];
    let (op, input) =
        (Op::Convolution(Box::new(convolution.clone())), graph.pad_axis(input, last, added, 0)?);
    if last == convolution.input.feature {
        let filter = graph.pad_axis(filter, convolution.filter.feature, added, 0)?;
        return graph.add(op, &[input, filter]).map(Some);
    }
    // In the gradient of a filter, the channels are the batch.
    let wide = graph.add(op, &[input, filter])?;
    graph.slice_axis(wide, convolution.output.batch, 0..channels).map(Some)
}
