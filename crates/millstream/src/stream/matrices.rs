//! Reads matrices that store only some of their elements: bands, triangles and packed triangles.

use std::ops::Range;

use millstream_graph::DType;

use super::trace::{Trace, Value, View};
use super::views::{gather, gather_runs, sliced};
use crate::layout::{Axis, Layout, Storage, Structure};
use crate::number::Numbers;

/// Some rows and some columns.
pub(crate) type Block = [Range<usize>; 2];

/// A matrix's layout as scalars in the graph: constants, or numbers that each run passes.
struct Geometry<'a> {
    offset: Value<'a>,
    strides: [Value<'a>; 2],
    sizes: [Value<'a>; 2],
    band: [Value<'a>; 2],
    packed: [Value<'a>; 2],
}

fn geometry_of(layout: &Layout, storage: Storage) -> [i64; 9] {
    let (rows, columns) = (layout.axes[1], layout.axes[2]);
    let stride = |axis: Axis| if axis.size > 1 { axis.stride } else { 0 };
    let [below, above] =
        [storage.below.min(rows.size), storage.above.min(columns.size)].map(|band| band as i64);
    let [first, second] = storage.packed;
    [
        layout.offset,
        stride(rows),
        stride(columns),
        rows.size as i64,
        columns.size as i64,
        below,
        above,
        first,
        second,
    ]
}

impl View {
    /// Makes it a matrix of this size, whose real layout is added to `numbers`.
    pub fn pad(&mut self, [rows, columns]: [usize; 2], numbers: &mut Numbers) {
        let storage = self.layout.storage.expect("only matrices are padded");
        self.sizes = Some(numbers.narrow.len());
        numbers.narrow.extend(geometry_of(&self.layout, storage).map(|number| number as u32));
        let storage = Some(Storage { below: rows, above: columns, packed: [0, 0], ..storage });
        self.layout = Layout {
            offset: 0,
            axes: [1, rows, columns].map(|size| Axis { size, stride: 0 })[..].into(),
            storage,
        };
    }
}

impl<'a> Trace<'a> {
    pub fn storage(&self, operand: usize) -> Storage {
        self.views[operand].layout.storage.expect("the operand is a matrix")
    }

    pub fn is_column_major(&self, operand: usize) -> bool {
        self.views[operand].layout.is_column_major()
    }

    /// If a matrix stores just one whole triangle: whether that is the lower one.
    pub fn triangle(&self, operand: usize) -> Option<bool> {
        let (Storage { below, above, .. }, shape) = (self.storage(operand), self.shape(operand));
        (shape[1] == shape[2] && below.min(above) == 0 && below.max(above) == usize::MAX)
            .then_some(above == 0)
    }

    /// How far a matrix's stored elements reach below and above its diagonal, if that is a narrow band.
    pub fn narrow_band(&self, operand: usize) -> Option<[usize; 2]> {
        let Storage { below, above, .. } = self.storage(operand);
        (below.saturating_add(above) < self.shape(operand)[2] / 4).then_some([below, above])
    }

    fn geometry(&self, operand: usize) -> Geometry<'a> {
        let View { layout, sizes, .. } = &self.views[operand];
        let known = geometry_of(layout, self.storage(operand));
        let [offset, a, b, rows, columns, below, above, c, d] =
            std::array::from_fn(|position| match sizes {
                Some(start) => self.word(start + position).bitcast(DType::I32),
                None => self.scope().full(self.index_type(operand), &[], known[position]),
            });
        Geometry {
            offset,
            strides: [a, b],
            sizes: [rows, columns],
            band: [below, above],
            packed: [c, d],
        }
    }

    /// Whether element `(i, j)` of a matrix is stored, which its padding is not.
    pub fn is_stored(&self, operand: usize, i: Value<'a>, j: Value<'a>) -> Value<'a> {
        if let Some(is_lower) = self.triangle(operand) {
            return if is_lower { i.ge(j) } else { i.le(j) };
        }
        let Geometry { sizes, band, .. } = self.geometry(operand);
        i.ge(0)
            & j.ge(0)
            & i.lt(sizes[0])
            & j.lt(sizes[1])
            & (i - j).le(band[0])
            & (j - i).le(band[1])
    }

    pub(super) fn place(&self, operand: usize, i: Value<'a>, j: Value<'a>) -> Value<'a> {
        let Geometry { offset, strides, packed, .. } = self.geometry(operand);
        let batch = self.positions(operand, 0) * self.views[operand].layout.axes[0].stride;
        let along =
            |at: Value<'a>, axis: usize| at * strides[axis] + ((at * (at + 1)) >> 1) * packed[axis];
        self.origin(operand) + offset + batch + along(i, 0) + along(j, 1)
    }

    /// The row and the column of each element of a block.
    pub fn indices(&self, operand: usize, block: &Block) -> [Value<'a>; 2] {
        [0, 1].map(|axis| {
            self.scope().iota(self.index_type(operand), 3, axis + 1, block[axis].len())
                + block[axis].start
        })
    }

    pub fn whole(&self, operand: usize) -> Block {
        [1, 2].map(|axis| 0..self.shape(operand)[axis])
    }

    /// A block as it is in memory, with anything at all where no element is stored.
    pub fn raw(&self, operand: usize, block: &Block) -> Value<'a> {
        let (view, [i, j]) = (&self.views[operand], self.indices(operand, block));
        if view.is_sliced() {
            return sliced(self.window(operand), &view.layout)
                .slice(1, block[0].clone())
                .slice(2, block[1].clone());
        }
        let (array, shape) =
            (self.array(operand), [view.layout.axes[0].size, block[0].len(), block[1].len()]);
        // A packed triangle's lines are consecutive, and end inside it even when they overrun.
        match self.storage(operand).packed {
            [0, 0] => {
                gather(array, self.place(operand, i, j).only_if(self.is_stored(operand, i, j), 0))
            }
            [0, _] => gather_runs(
                array,
                self.place(operand, i.slice(1, 0..1), j).reshape(&[shape[0], shape[2]]),
                shape[1],
            )
            .swap_axes(1, 2),
            _ => gather_runs(
                array,
                self.place(operand, i, j.slice(2, 0..1)).reshape(&shape[..2]),
                shape[2],
            ),
        }
    }

    /// The elements of a block that are stored or on the diagonal, with zeros for the others.
    pub fn stored(&self, operand: usize, block: &Block) -> Value<'a> {
        self.masked(operand, self.indices(operand, block), self.raw(operand, block))
    }

    fn masked(&self, operand: usize, [i, j]: [Value<'a>; 2], raw: Value<'a>) -> Value<'a> {
        let (view, storage, stored) =
            (&self.views[operand], self.storage(operand), self.is_stored(operand, i, j));
        let own = if storage.conjugate { raw.conjugate() } else { raw };
        match storage.structure {
            Structure::General if view.sizes.is_none() && !view.layout.is_partial() => own,
            Structure::General | Structure::Symmetric => own.only_if(stored, 0),
            Structure::Hermitian => {
                own.except(i.eq(j), own.real().convert(own.dtype())).only_if(stored, 0)
            }
            // Ones on the diagonal of the padding keep a solve finite.
            Structure::Triangular => own.only_if(stored, 0).except(i.eq(j) & !stored, 1),
            Structure::UnitTriangular => own.only_if(stored, 0).except(i.eq(j), 1),
        }
    }

    /// What stored elements stand for across the diagonal, if the matrix mirrors them.
    pub fn reflected(&self, operand: usize, elements: Value<'a>) -> Option<Value<'a>> {
        match self.storage(operand).structure {
            Structure::Symmetric => Some(elements),
            Structure::Hermitian => Some(elements.conjugate()),
            Structure::General | Structure::Triangular | Structure::UnitTriangular => None,
        }
    }

    pub(super) fn read_matrix(&self, operand: usize) -> Value<'a> {
        let whole = self.whole(operand);
        let (own, [i, j]) = (self.stored(operand, &whole), self.indices(operand, &whole));
        self.reflected(operand, own)
            .map_or(own, |other| own.only_if(self.is_stored(operand, i, j), other.swap_axes(1, 2)))
    }

    /// The stored elements of each row of a narrow band, from the left, or those of each column,
    /// from the top.
    pub fn diagonals(&self, operand: usize, of_columns: bool) -> Value<'a> {
        let (Storage { below, above, .. }, layout) =
            (self.storage(operand), &self.views[operand].layout);
        let (along, across, before) = if of_columns { (2, 1, above) } else { (1, 2, below) };
        let (lines, width, step) =
            (layout.axes[along].size, below + above + 1, layout.axes[across].stride);
        let iota = |axis, count| self.scope().iota(self.index_type(operand), 3, axis, count);
        let (line, tap, pitch) = (iota(1, lines), iota(2, width), layout.axes[along].stride + step);
        // With room at both ends, every place is inside the array and needs no clamping.
        let (window, first) = (self.window(operand), layout.offset - before as i64 * step);
        let last = first
            + (layout.axes[0].size as i64 - 1) * layout.axes[0].stride
            + (lines as i64 - 1) * pitch
            + (width as i64 - 1) * step;
        let padded = window
            .pad(0, [(-first).max(0) as usize, (last as usize + 1).saturating_sub(window.size(0))]);
        let starts =
            self.positions(operand, 0) * layout.axes[0].stride + line * pitch + first.max(0);
        let raw = match step {
            1 => gather_runs(padded, starts.reshape(&starts.shape()[..2]), width),
            _ => gather(padded, starts + tap * step),
        };
        let other = line + tap - before;
        self.masked(operand, if of_columns { [other, line] } else { [line, other] }, raw)
    }
}
