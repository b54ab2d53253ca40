//! Convolutions whose window does not slide, as dots: those with a 1x1 filter, their filter
//! gradients, and those with a filter as large as the input.

use itertools::izip;
use millstream_graph::{Convolution, Dims, Dot, Graph, Op, PadAxis, Result, SliceAxis, Value};

use crate::passes::axes::{pick, sorting};

/// `may_cut` allows the dot to take slices and pads of the operands.
pub fn as_dot(
    graph: &mut Graph,
    convolution: &Convolution,
    [input, filter]: [Value; 2],
    shape: &[usize],
    may_cut: bool,
) -> Result<Option<Value>> {
    let Convolution { window, input: image, filter: kernel, output, .. } = convolution;
    if convolution.feature_groups * convolution.batch_groups > 1 {
        return Ok(None);
    }
    let whole = |&limit: &usize| SliceAxis { start: 0, limit, stride: 1 };
    let mut input_part: Vec<_> = graph.shape(input).iter().map(whole).collect();
    let mut filter_part: Vec<_> = graph.shape(filter).iter().map(whole).collect();
    let mut padding = vec![PadAxis::default(); shape.len()];
    let mut reversed = Dims::new();
    let mut lhs_contract = Dims::from_elem(image.feature, 1);
    let mut rhs_contract = Dims::from_elem(kernel.feature, 1);
    // The output axis that each free axis of the input stands for.
    let mut destination = Dims::from_elem(output.batch, shape.len());
    for (window, &along, &tap, &place) in
        izip!(window, &image.spatial, &kernel.spatial, &output.spatial)
    {
        let slides = shape[place] > 1;
        if window.base_dilation > 1 || slides && window.size > 1 {
            return Ok(None);
        }
        // Of `count` positions `step` apart, those from `first` up to `end` are inside the input.
        let (count, step) = if slides {
            (shape[place], window.stride)
        } else {
            (window.size, window.window_dilation)
        };
        let reach = |edge: i64| (edge.max(0) as usize).div_ceil(step).min(count);
        let (first, end) =
            (reach(window.pad_low), reach(window.pad_low + graph.shape(input)[along] as i64));
        if first >= end {
            return Ok(None);
        }
        let start = ((first * step) as i64 - window.pad_low) as usize;
        let stride = if end - first > 1 { step } else { 1 };
        input_part[along] =
            SliceAxis { start, limit: start + (end - first - 1) * step + 1, stride };
        if slides {
            padding[place] = PadAxis { low: first as i64, high: (count - end) as i64, interior: 0 };
            destination[along] = place;
        } else {
            filter_part[tap] = SliceAxis { start: first, limit: end, stride: 1 };
            reversed.extend(window.reversed.then_some(tap));
            lhs_contract.push(along);
            rhs_contract.push(tap);
        }
    }
    let filter = graph.reverse(filter, &reversed)?;
    let operands = [graph.slice(input, &input_part)?, graph.slice(filter, &filter_part)?];
    if !may_cut
        && (operands != [input, filter] || padding.iter().any(|it| *it != PadAxis::default()))
    {
        return Ok(None);
    }
    let order = sorting(&lhs_contract);
    let dot = Dot {
        lhs_batch: Dims::new(),
        rhs_batch: Dims::new(),
        lhs_contract: pick(&lhs_contract, &order),
        rhs_contract: pick(&rhs_contract, &order),
        dtype: convolution.dtype,
        precision: convolution.precision,
    };
    let mut axes = pick(&destination, &dot.lhs_free(shape.len()));
    axes.push(output.feature);
    let product = graph.add(Op::Dot(Box::new(dot)), &operands)?;
    let inner = izip!(shape, &padding).map(|(size, it)| size - (it.low + it.high) as usize);
    let inner: Dims = inner.collect();
    let product = graph.reshape(product, &pick(&inner, &axes))?;
    let placed = graph.broadcast(product, &inner, &axes)?;
    let zero = graph.scalar(convolution.dtype, 0);
    graph.pad(placed, zero, &padding).map(Some)
}
