//! Products whose rows come in groups of sizes that are data, as a batch of products of tiles.
//!
//! Each group is covered by whole tiles of its own, so there are at most as many more tiles as there
//! are groups. A tile's rows past its group's end are computed and dropped, or masked.

use millstream_graph::BinaryOp::{
    Add, And, Divide, Maximum, Minimum, Multiply, Remainder, Subtract,
};
use millstream_graph::{
    DType, Dims, Direction, Dot, Error, Graph, IndexingAxes, Monoid, Op, Precision, Result,
    TensorType, Value,
};

use super::{common_type, exactly, zeros};

/// Taller tiles would use their weights no better.
const TALLEST_TILE: usize = 128;

struct Tiles {
    rows: usize,
    height: usize,
    count: usize,
    /// For each group: its first row and the one past its last, and the same for its tiles.
    row_ranges: [Value; 2],
    tile_ranges: [Value; 2],
    /// For each tile: its group, or the number of groups if it has none, and its first row.
    groups: Value,
    first_rows: Value,
}

/// The inputs are `[m, k]`, the other operand, and the groups' sizes. With `[g, k, n]` the result is
/// `[m, n]`, and zero past the last group. With `[m, n]` each group is summed over, to give `[g, k, n]`.
pub fn ragged_dot(
    graph: &mut Graph,
    inputs: &[Value],
    result: &TensorType,
    precision: Precision,
) -> Result<Value> {
    let [lhs, rhs, sizes] = exactly(inputs)?;
    let (&[rows @ 1..=0x3fff_ffff, _], &[groups @ (1..)]) =
        (&graph.shape(lhs)[..], &graph.shape(sizes)[..])
    else {
        return Err(Error::Invalid("a ragged dot takes a matrix, and a list of sizes".into()));
    };
    // Converting after the gathers would store a copy of the weights for each tile.
    let dtype = common_type(graph.dtype(lhs), graph.dtype(rhs), result.dtype);
    let (lhs, rhs) = (graph.convert(lhs, dtype)?, graph.convert(rhs, dtype)?);
    let product = |graph: &mut Graph, operands: [Value; 2], lhs_contract, dtype| {
        let [lhs_batch, rhs_batch, lhs_contract, rhs_contract] =
            [0, 0, lhs_contract, 1].map(|axis| Dims::from_elem(axis, 1));
        let dot = Dot { lhs_batch, rhs_batch, lhs_contract, rhs_contract, dtype, precision };
        graph.add(Op::Dot(Box::new(dot)), &operands)
    };
    let mean = 1 << (rows / groups).max(1).ilog2();
    if graph.shape(rhs).len() == 3 {
        let tiles = Tiles::new(graph, sizes, rows, (mean / 2).clamp(1, TALLEST_TILE))?;
        let operands = [tiles.of(graph, lhs)?, take(graph, rhs, tiles.groups)?];
        let products = product(graph, operands, 2, result.dtype)?;
        return tiles.rows_of(graph, products);
    }
    // Each tile has a whole result of its own, so there should be few.
    let tiles = Tiles::new(graph, sizes, rows, mean)?;
    let (operands, wide) =
        ([tiles.masked(graph, lhs)?, tiles.masked(graph, rhs)?], result.dtype.accumulator());
    let products = product(graph, operands, 1, wide)?;
    let (axes, combiner) = (Box::new(by_first_axis(3)), Monoid::Add.region(wide)?);
    let start = zeros(graph, &TensorType::new(wide, &result.shape));
    let sums = graph
        .add(Op::Scatter { axes, unique: false, combiner }, &[start, tiles.groups, products])?;
    graph.convert(sums, result.dtype)
}

impl Tiles {
    fn new(graph: &mut Graph, sizes: Value, rows: usize, height: usize) -> Result<Self> {
        let count = (rows + graph.ty(sizes).elements() * (height - 1)) / height;
        let most = graph.dtype(sizes).integer_range().1.min(rows as i128) as usize;
        let sizes = graph.binary_with(Minimum, sizes, most)?;
        let sizes = graph.binary_with(Maximum, sizes, 0)?;
        let sizes = graph.convert(sizes, DType::I32)?;
        let [starts, ends] = ranges(graph, sizes)?.map(|it| graph.binary_with(Minimum, it, rows));
        let row_ranges = [starts?, ends?];
        let sizes = graph.binary(Subtract, row_ranges[1], row_ranges[0])?;
        let rounded = graph.binary_with(Add, sizes, height - 1)?;
        let counts = graph.binary_with(Divide, rounded, height)?;
        let tile_ranges = ranges(graph, counts)?;
        let (groups, ranks) = locate(graph, tile_ranges, count)?;
        let (start, offset) =
            (take(graph, row_ranges[0], groups)?, graph.binary_with(Multiply, ranks, height)?);
        let first_rows = graph.binary(Add, start, offset)?;
        Ok(Self { rows, height, count, row_ranges, tile_ranges, groups, first_rows })
    }

    /// Each tile's rows of a matrix. One that would hang over the end starts earlier.
    fn of(&self, graph: &mut Graph, matrix: Value) -> Result<Value> {
        let axes = Box::new(IndexingAxes { collapsed: Dims::new(), ..by_first_axis(3) });
        let slice_sizes =
            [self.height, graph.shape(matrix).get(1).copied().unwrap_or(0)][..].into();
        graph.add(Op::Gather { axes, slice_sizes }, &[matrix, self.first_rows])
    }

    fn held(&self, graph: &mut Graph, first_rows: Value) -> Result<Value> {
        graph.binary_with(Minimum, first_rows, self.rows - self.height)
    }

    /// The same, with zeros for the rows that are not the tile's own.
    fn masked(&self, graph: &mut Graph, matrix: Value) -> Result<Value> {
        let (tiles, shape) = (self.of(graph, matrix)?, [self.count, self.height]);
        let limits = [
            self.held(graph, self.first_rows)?,
            self.first_rows,
            take(graph, self.row_ranges[1], self.groups)?,
        ];
        let [held, first, end] = limits.map(|it| graph.broadcast(it, &shape, &[0]));
        let offsets = graph.iota(TensorType::new(DType::I32, &shape), 1)?;
        let rows = graph.binary(Add, held?, offsets)?;
        let bounds = [
            graph.compare(Direction::Ge, rows, first?)?,
            graph.compare(Direction::Lt, rows, end?)?,
        ];
        let is_own = graph.binary(And, bounds[0], bounds[1])?;
        only_where(graph, is_own, tiles)
    }

    /// Takes each row from the tile that owns it.
    fn rows_of(&self, graph: &mut Graph, tiles: Value) -> Result<Value> {
        let (groups, ranks) = locate(graph, self.row_ranges, self.rows)?;
        let [later, offset] =
            [Divide, Remainder].map(|op| graph.binary_with(op, ranks, self.height));
        let first_tile = take(graph, self.tile_ranges[0], groups)?;
        let tile = graph.binary(Add, first_tile, later?)?;
        let rows = graph.iota(graph.ty(ranks).clone(), 0)?;
        let first_row = graph.binary(Subtract, rows, offset?)?;
        let first_row = self.held(graph, first_row)?;
        let (start, offset) = (
            graph.binary_with(Multiply, tile, self.height)?,
            graph.binary(Subtract, rows, first_row)?,
        );
        let positions = graph.binary(Add, start, offset)?;
        let all = graph.reshape(tiles, &[self.count * self.height, graph.shape(tiles)[2]])?;
        let taken = take(graph, all, positions)?;
        let count = graph.ty(self.row_ranges[0]).elements();
        let has_group = graph.compare_with(Direction::Lt, groups, count)?;
        only_where(graph, has_group, taken)
    }
}

/// Where pieces of these sizes start and end, laid end to end.
fn ranges(graph: &mut Graph, sizes: Value) -> Result<[Value; 2]> {
    let (combiner, zero) = (Monoid::Add.region(DType::I32)?, graph.scalar(DType::I32, 0));
    let ends = graph.add(Op::Scan { axis: 0, reverse: false, combiner }, &[sizes, zero])?;
    Ok([graph.binary(Subtract, ends, sizes)?, ends])
}

/// For each number below `count`: the range that it is in, and how far into it.
fn locate(graph: &mut Graph, [starts, ends]: [Value; 2], count: usize) -> Result<(Value, Value)> {
    let shape = [count, graph.ty(ends).elements()];
    let (numbers, ends) =
        (graph.iota(TensorType::new(DType::I32, &shape), 0)?, graph.broadcast(ends, &shape, &[1])?);
    let is_past = graph.compare(Direction::Ge, numbers, ends)?;
    let is_past = graph.convert(is_past, DType::I32)?;
    let range = graph.reduce(Monoid::Add, is_past, &[1])?;
    let (numbers, start) = (graph.iota(graph.ty(range).clone(), 0)?, take(graph, starts, range)?);
    Ok((range, graph.binary(Subtract, numbers, start)?))
}

/// A list of positions along the first axis, of a tensor of this rank.
fn by_first_axis(rank: usize) -> IndexingAxes {
    let [collapsed, index_map] = [(); 2].map(|()| Dims::from_elem(0, 1));
    let window = (1..rank).collect();
    IndexingAxes { window, collapsed, index_map, index_vector: 1, ..IndexingAxes::default() }
}

fn take(graph: &mut Graph, tensor: Value, positions: Value) -> Result<Value> {
    let mut slice_sizes = graph.shape(tensor).clone();
    slice_sizes[0] = 1;
    let axes = Box::new(by_first_axis(slice_sizes.len()));
    graph.add(Op::Gather { axes, slice_sizes }, &[tensor, positions])
}

/// `mask` has all the axes of `values` but the last.
fn only_where(graph: &mut Graph, mask: Value, values: Value) -> Result<Value> {
    let (shape, zero) = (graph.shape(values).clone(), graph.full_like(values, 0));
    let mask = graph.broadcast(mask, &shape, &(0..shape.len() - 1).collect::<Dims>())?;
    graph.select(mask, values, zero)
}
