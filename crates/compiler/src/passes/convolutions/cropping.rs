//! Computes only the part of a convolution's result that is used, as in the gradient of a padded input.

use itertools::izip;
use millstream_graph::{Graph, Op, Result};

use crate::passes::patterns::Patterns;
use crate::passes::rewrite::{Rewriter, use_counts};

pub fn absorb_slices(graph: &Graph) -> Result<Graph> {
    let uses = use_counts(graph);
    let mut rewriter = Rewriter::new(graph);
    for id in graph.ids() {
        let node = rewriter.begin(id);
        let new = &mut rewriter.new;
        if let Op::Slice(axes) = &node.op
            && let &[whole] = &graph.node(id).inputs[..]
            && let Op::Convolution(convolution) = graph.op(whole)
            && let (from, output) = (graph.shape(whole), &convolution.output)
            && [output.batch, output.feature].iter().all(|&it| from[it] == node.types[0].shape[it])
            && uses[whole] == 1
        {
            let mut cropped = convolution.clone();
            for (window, &axis) in izip!(&mut cropped.window, &output.spatial) {
                window.pad_low -= (axes[axis].start * window.stride) as i64;
                window.pad_high -= ((from[axis] - axes[axis].limit) * window.stride) as i64;
                window.stride *= axes[axis].stride;
            }
            let producer = new.producer(node.inputs[0]).clone();
            new.origin = producer.origin;
            let result = new.add(Op::Convolution(cropped), &producer.inputs)?;
            rewriter.replace(id, &[result])?;
        } else {
            rewriter.keep(id, node);
        }
    }
    Ok(rewriter.finish())
}
