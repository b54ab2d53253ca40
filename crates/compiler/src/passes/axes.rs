//! Arithmetic on shapes, permutations and lists of axes.

use millstream_graph::{Dims, Graph, IndexingAxes, Op, Result, Value};

/// The entries of `list` at `positions`.
pub fn pick(list: &[usize], positions: &[usize]) -> Dims {
    positions.iter().map(|&position| list[position]).collect()
}

/// Where in `list` each of `items` is. Those that it lacks are left out.
pub fn positions_in(list: &[usize], items: &[usize]) -> Dims {
    items.iter().filter_map(|item| list.iter().position(|other| other == item)).collect()
}

pub fn sorted(axes: &[usize]) -> Dims {
    let mut axes = Dims::from(axes);
    axes.sort_unstable();
    axes
}

/// The permutation that sorts `axes`, which for a permutation is its inverse.
pub fn sorting(axes: &[usize]) -> Dims {
    positions_in(axes, &sorted(axes))
}

pub fn other_axes(rank: usize, axes: &[usize]) -> Dims {
    (0..rank).filter(|axis| !axes.contains(axis)).collect()
}

/// The axes whose size is not one.
pub fn proper_axes(shape: &[usize]) -> Dims {
    (0..shape.len()).filter(|&axis| shape[axis] != 1).collect()
}

/// Whether two shapes differ only by axes of size one.
pub fn alike(a: &[usize], b: &[usize]) -> bool {
    a.iter().filter(|&&size| size != 1).eq(b.iter().filter(|&&size| size != 1))
}

/// Drops the axes of size one.
pub fn squeeze(graph: &mut Graph, value: Value) -> Result<Value> {
    let shape: Dims = graph.shape(value).iter().copied().filter(|&size| size != 1).collect();
    graph.reshape(value, &shape)
}

/// `source` with the positions in a vector of `indices` along one axis.
pub fn take(graph: &mut Graph, source: Value, axis: usize, indices: Value) -> Result<Value> {
    let mut slice_sizes = graph.shape(source).clone();
    slice_sizes[axis] = 1;
    let lookup = IndexingAxes {
        window: other_axes(slice_sizes.len(), &[axis]),
        collapsed: Dims::from_elem(axis, 1),
        index_map: Dims::from_elem(axis, 1),
        index_vector: 1,
        ..IndexingAxes::default()
    };
    graph.add(Op::Gather { axes: Box::new(lookup), slice_sizes }, &[source, indices])
}
