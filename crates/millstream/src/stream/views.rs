//! Reads and writes operands in their arrays: by slices where the strides allow, which fuse into
//! any kernel, and otherwise by gathers and scatters.

use itertools::Itertools;
use millstream_graph::{DType, IndexingAxes, Monoid, Op, SliceAxis, TensorType};

use super::trace::{Trace, Value, View};
use crate::layout::{Axis, Layout, Structure};
use crate::number::Numbers;

impl View {
    /// Moves the place of its lowest element into `numbers`, so that one program serves every offset.
    pub fn float(&mut self, numbers: &mut Numbers) {
        // A band at the start of its array begins with the corner that it does not store.
        let widths = self.layout.storage.iter().flat_map(|storage| [storage.below, storage.above]);
        let corner = widths.filter(|&width| width != usize::MAX).max().unwrap_or(0);
        if self.layout.elements() > 0
            && let Ok(low @ 1..) = i32::try_from(self.layout.reach().0)
            && low as usize != corner
        {
            self.start = Some(numbers.narrow.len());
            numbers.narrow.push(low as u32);
            self.layout.offset -= i64::from(low);
        }
    }

    pub fn is_sliced(&self) -> bool {
        self.sizes.is_none() && self.layout.is_nested()
    }
}

impl<'a> Trace<'a> {
    pub(super) fn array(&self, operand: usize) -> Value<'a> {
        self.arrays.borrow()[self.views[operand].slot]
    }

    /// Where an operand's layout counts from.
    pub(super) fn origin(&self, operand: usize) -> Value<'a> {
        let dtype = self.index_type(operand);
        match self.views[operand].start {
            Some(start) => self.word(start).convert(dtype),
            None => self.scope().full(dtype, &[], 0),
        }
    }

    /// The part of its array that an operand's layout counts in.
    pub(super) fn window(&self, operand: usize) -> Value<'a> {
        let (view, array) = (&self.views[operand], self.array(operand));
        if view.start.is_none() {
            return array;
        }
        let span = view.layout.reach().1 as usize + 1;
        self.scope().add(&[array, self.origin(operand)], |graph, x| {
            graph.dynamic_slice(x[0], &x[1..], &[span])
        })
    }

    pub(super) fn index_type(&self, operand: usize) -> DType {
        if self.array(operand).size(0).max(self.views[operand].layout.elements()) < 1 << 30 {
            DType::I32
        } else {
            DType::I64
        }
    }

    /// The position along an axis of an operand, with size one along the others.
    pub fn positions(&self, operand: usize, axis: usize) -> Value<'a> {
        let shape = self.shape(operand);
        self.scope().iota(self.index_type(operand), shape.len(), axis, shape[axis])
    }

    /// The place of each element of an operand.
    fn places(&self, operand: usize) -> Value<'a> {
        let layout = &self.views[operand].layout;
        if layout.storage.is_some() {
            return self
                .place(operand, self.positions(operand, 1), self.positions(operand, 2))
                .broadcast(&layout.shape());
        }
        let start = (self.origin(operand) + layout.offset).broadcast(&layout.shape());
        (0..layout.axes.len()).fold(start, |place, axis| {
            place + self.positions(operand, axis) * layout.axes[axis].stride
        })
    }

    pub fn read(&self, operand: usize) -> Value<'a> {
        let (view, array) = (&self.views[operand], self.array(operand));
        let layout = &view.layout;
        if layout.elements() == 0 {
            return self.scope().full(array.dtype(), &layout.shape(), 0);
        }
        if layout.storage.is_some() {
            return self.read_matrix(operand);
        }
        // An axis with no stride is a broadcast.
        let once =
            |axis: &Axis| Axis { size: if axis.stride == 0 { 1 } else { axis.size }, ..*axis };
        let distinct = Layout { axes: layout.axes.iter().map(once).collect(), ..layout.clone() };
        match distinct.is_nested() {
            true => sliced(self.window(operand), &distinct).broadcast(&layout.shape()),
            false => gather(array, self.places(operand)),
        }
    }

    /// Writes the elements that an operand stores, converted to its type.
    pub fn write(&self, operand: usize, value: Value<'a>) {
        let (view, array) = (&self.views[operand], self.array(operand));
        let layout = &view.layout;
        if layout.elements() == 0 {
            return;
        }
        let (mut value, mut stored) =
            (value.convert(array.dtype()).broadcast(&layout.shape()), None);
        if let Some(storage) = layout.storage {
            let (i, j) = (self.positions(operand, 1), self.positions(operand, 2));
            value = if storage.conjugate { value.conjugate() } else { value };
            if storage.structure == Structure::Hermitian {
                value = value.except(i.eq(j), value.real().convert(value.dtype()));
            }
            stored = (layout.is_partial() || view.sizes.is_some())
                .then(|| self.is_stored(operand, i, j));
        }
        let whole = Layout { storage: None, ..layout.clone() };
        let updated = if view.is_sliced() && whole.reach().1 < self.window(operand).size(0) as i128
        {
            let value = stored.map_or(value, |stored| {
                value.only_if(stored, sliced(self.window(operand), layout))
            });
            self.write_runs(operand, value, &whole)
        } else if self.takes_lines(operand) {
            self.write_lines(operand, value, Landing::InOrder)
        } else {
            let places = self.places(operand);
            let places = stored.map_or(places, |stored| places.only_if(stored, -1));
            scatter(array, places, value.with_new_axis(layout.axes.len()), Landing::Apart)
        };
        self.replace_array(operand, updated);
    }

    /// Adds to the elements that a matrix stores.
    pub fn add_to(&self, operand: usize, value: Value<'a>) {
        let whole = self.whole(operand);
        if !self.takes_lines(operand) || value.dtype().is_complex() {
            return self
                .write(operand, self.stored(operand, &whole).convert(value.dtype()) + value);
        }
        // This needs no copy of the old elements, and a negative zero changes none.
        let (value, [i, j]) = (value.convert(self.dtype(operand)), self.indices(operand, &whole));
        let value = value.only_if(self.is_stored(operand, i, j), -0.0);
        self.replace_array(operand, self.write_lines(operand, value, Landing::Added));
    }

    fn replace_array(&self, operand: usize, array: Value<'a>) {
        let slot = self.views[operand].slot;
        self.arrays.borrow_mut()[slot] = array;
        self.written.borrow_mut().push(slot);
    }

    fn takes_lines(&self, operand: usize) -> bool {
        let storage = self.views[operand].layout.storage;
        self.is_on_cpu && storage.is_some_and(|storage| storage.packed != [0, 0])
    }

    /// Writes a whole line for each line of a packed triangle, in the order in which the part that
    /// is not stored lands where a later line goes. A GPU would have to sort them to keep that order.
    fn write_lines(&self, operand: usize, value: Value<'a>, landing: Landing) -> Value<'a> {
        let (of_columns, line) = (self.is_column_major(operand), self.positions(operand, 1));
        let first = self.scope().full(line.dtype(), &[], 0);
        let (lines, starts) = match of_columns {
            true => (value.swap_axes(1, 2), self.place(operand, first, line)),
            false => (value, self.place(operand, line, first)),
        };
        let is_backward = landing == Landing::InOrder && self.triangle(operand) == Some(of_columns);
        let backward = if is_backward { &[1][..] } else { &[] };
        scatter(
            self.array(operand),
            starts.reshape(&starts.shape()[..2]).reverse(backward),
            lines.reverse(backward),
            landing,
        )
    }

    /// Writes each run of consecutive elements as one piece.
    fn write_runs(&self, operand: usize, value: Value<'a>, layout: &Layout) -> Value<'a> {
        let (array, order) = (self.array(operand), layout.by_stride());
        let mut axes = order.iter().map(|&axis| layout.axes[axis]).collect_vec();
        let backward = (0..axes.len()).filter(|&axis| axes[axis].stride < 0).collect_vec();
        let value = without_short_axes(value, layout).reverse(&backward);
        let mut run = 1;
        while let Some(axis) = axes.pop_if(|axis| axis.stride.unsigned_abs() as usize == run) {
            run *= axis.size;
        }
        let sizes = axes.iter().map(|axis| axis.size).collect_vec();
        let (scope, dtype) = (self.scope(), self.index_type(operand));
        let start = (self.origin(operand) + layout.reach().0 as i64).broadcast(&sizes);
        if axes.is_empty() {
            let value = value.reshape(&[run]);
            return match run == array.size(0) {
                true => value,
                false => scope.add(&[array, value, start], |graph, x| {
                    graph.dynamic_update_slice(x[0], x[1], &x[2..])
                }),
            };
        }
        let steps = axes
            .iter()
            .enumerate()
            .map(|(at, axis)| scope.iota(dtype, axes.len(), at, axis.size) * axis.stride.abs());
        scatter(
            array,
            steps.fold(start, |start, step| start + step),
            value.reshape(&[&sizes[..], &[run]].concat()),
            Landing::Apart,
        )
    }
}

/// The value with only its long axes, from the longest stride to the shortest.
fn without_short_axes<'a>(value: Value<'a>, layout: &Layout) -> Value<'a> {
    let order = layout.by_stride();
    let short = (0..layout.axes.len()).filter(|axis| !order.contains(axis));
    let sizes = order.iter().map(|&axis| layout.axes[axis].size).collect_vec();
    value.transpose(&short.chain(order.iter().copied()).collect_vec()).reshape(&sizes)
}

/// A nested layout's elements. Each axis in turn is cut out of the flat remainder of the last.
pub(super) fn sliced<'a>(array: Value<'a>, layout: &Layout) -> Value<'a> {
    let (order, first) =
        (layout.by_stride(), Layout { storage: None, ..layout.clone() }.reach().0 as usize);
    let (mut value, mut sizes, mut start) = (array, Vec::new(), first);
    for (position, &axis) in order.iter().enumerate() {
        let (size, stride, last) =
            (layout.axes[axis].size, layout.axes[axis].stride.unsigned_abs() as usize, sizes.len());
        let is_fastest = position + 1 == order.len();
        let end = start + if is_fastest { (size - 1) * stride + 1 } else { size * stride };
        value = value.pad(last, [0, end.saturating_sub(value.size(last))]);
        let mut cuts = value
            .shape()
            .iter()
            .map(|&limit| SliceAxis { start: 0, limit, stride: 1 })
            .collect_vec();
        cuts[last] = SliceAxis { start, limit: end, stride: if is_fastest { stride } else { 1 } };
        value = value.scope().add(&[value], |graph, x| graph.slice(x[0], &cuts));
        sizes.push(size);
        if !is_fastest {
            value = value.reshape(&[&sizes[..], &[stride]].concat());
        }
        start = 0;
    }
    if order.is_empty() {
        return array.slice(0, first..first + 1).reshape(&layout.shape());
    }
    let backward = (0..order.len()).filter(|&at| layout.axes[order[at]].stride < 0).collect_vec();
    let restored = (0..order.len()).sorted_by_key(|&at| order[at]).collect_vec();
    value.reverse(&backward).transpose(&restored).reshape(&layout.shape())
}

/// The `len` elements from each of `starts` on, along a new last axis.
pub(crate) fn gather_runs<'a>(array: Value<'a>, starts: Value<'a>, len: usize) -> Value<'a> {
    let index_vector = starts.ty().rank();
    let axes = IndexingAxes {
        window: [index_vector][..].into(),
        index_map: [0][..].into(),
        index_vector,
        ..IndexingAxes::default()
    };
    array.scope().add(&[array, starts], |graph, x| {
        graph.add(Op::Gather { axes: axes.into(), slice_sizes: [len][..].into() }, x)
    })
}

pub(super) fn gather<'a>(array: Value<'a>, places: Value<'a>) -> Value<'a> {
    let (collapsed, index_vector) = ([0][..].into(), places.ty().rank());
    let axes = Box::new(IndexingAxes {
        collapsed,
        index_map: [0][..].into(),
        index_vector,
        ..IndexingAxes::default()
    });
    array.scope().add(&[array, places], |graph, x| {
        graph.add(Op::Gather { axes, slice_sizes: [1][..].into() }, x)
    })
}

/// How the runs of a scatter meet.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Landing {
    Apart,
    InOrder,
    Added,
}

/// Puts the runs along the last axis of `runs` at `starts`, in order. A negative start drops its run.
fn scatter<'a>(
    array: Value<'a>,
    starts: Value<'a>,
    runs: Value<'a>,
    landing: Landing,
) -> Value<'a> {
    let index_vector = starts.ty().rank();
    let axes = IndexingAxes {
        window: [index_vector][..].into(),
        index_map: [0][..].into(),
        index_vector,
        ..IndexingAxes::default()
    };
    array.scope().add(&[array, starts, runs], |graph, x| {
        let (dtype, unique) = (graph.dtype(x[0]), landing == Landing::Apart);
        let combiner = match landing {
            Landing::Added => Monoid::Add.region(dtype)?,
            _ => graph.region(vec![TensorType::scalar(dtype); 2], |_, pair| Ok(vec![pair[1]]))?,
        };
        graph.add(Op::Scatter { axes: axes.into(), unique, combiner }, x)
    })
}
