//! How a tile lies in shared memory, so that neither its rows nor its columns meet in a bank.

use millstream_graph::DType;
use millstream_kernel::tensor::TILE_ROW_BYTES;
use millstream_kernel::{Builder, Memory, Reg, Scalar};

use super::{advance, divide};

/// The kernel's first local, of `U32`s. Every place in it is given in those words.
pub const LOCAL: u32 = 0;
pub const SHARED: Memory = Memory::Local(LOCAL);

/// The unit of the swizzle, and the most that a thread moves at once.
pub const PIECE_BYTES: usize = 16;
pub const PIECE_WORDS: usize = PIECE_BYTES / 4;
pub const ROW_PIECES: usize = TILE_ROW_BYTES / PIECE_BYTES;
const ROW_WORDS: usize = TILE_ROW_BYTES / 4;
/// The swizzle repeats after eight rows.
pub const ALIGNMENT_WORDS: usize = 8 * ROW_WORDS;
/// After each row that is not swizzled. It keeps vectors aligned, and spreads a column over the banks.
const PADDING_WORDS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// Columns are stored in bands of 128 bytes, each with all its rows before the next band.
    Swizzled,
    /// Row after row, packed into words.
    Padded,
    /// Converted to this type, in a local of its own whose words are those elements. The free axis
    /// runs along that local, whichever way the operand's memory runs.
    Widened(DType),
}

/// A tile's rows and columns are those of the operand's memory. Both are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub rows: usize,
    pub columns: usize,
    /// Whether the rows, not the columns, are the summed axis.
    pub transposed: bool,
    pub element: Scalar,
    pub format: Format,
}

impl Layout {
    /// The elements in a piece.
    pub fn piece(self) -> usize {
        PIECE_BYTES / self.element.bytes()
    }

    pub fn per_word(self) -> usize {
        if matches!(self.format, Format::Widened(_)) { 1 } else { 4 / self.element.bytes() }
    }

    /// Whether the operand's columns become the local's rows.
    pub fn swaps_axes(self) -> bool {
        matches!(self.format, Format::Widened(_)) && !self.transposed
    }

    /// The words from one row of the local to the next, unless it is swizzled.
    pub fn pitch(self) -> usize {
        let length = if self.swaps_axes() { self.rows } else { self.columns };
        length / self.per_word() + PADDING_WORDS
    }

    pub fn band_words(self) -> usize {
        self.rows * ROW_WORDS
    }

    pub fn words(self) -> usize {
        match self.format {
            Format::Swizzled => {
                (self.columns / self.piece()).div_ceil(ROW_PIECES) * self.band_words()
            }
            _ => self.pitch() * if self.swaps_axes() { self.columns } else { self.rows },
        }
    }

    /// The word of an element, from the start of a tile that is not swizzled.
    pub fn offset(self, b: &mut Builder, [row, column]: [Reg; 2]) -> Reg {
        let (row, column) = if self.swaps_axes() { (column, row) } else { (row, column) };
        let (word, _) = divide(b, column, self.per_word());
        advance(b, word, row, self.pitch())
    }
}

/// A number as a part that varies and a constant, which addresses then share and fold.
pub type Offset = (Reg, usize);

#[derive(Clone, Copy, Debug)]
pub struct Tile {
    pub layout: Layout,
    pub memory: Memory,
    pub start: Reg,
}

impl Tile {
    /// Where a piece of a row is, in a swizzled tile.
    pub fn locate(self, b: &mut Builder, row: Offset, piece: Offset) -> Reg {
        let whole =
            (row.1 - row.1 % 8) * ROW_WORDS + piece.1 / ROW_PIECES * self.layout.band_words();
        let row = b.add_int(row.0, (row.1 % 8) as i64);
        let piece = b.add_int(piece.0, (piece.1 % ROW_PIECES) as i64);
        let (band, piece) = divide(b, piece, ROW_PIECES);
        let pattern = b.and_int(row, 7);
        let piece = b.xor(piece, pattern);
        let within = b.mul_int(piece, PIECE_WORDS as i64);
        let within = advance(b, within, row, ROW_WORDS);
        let within = advance(b, within, band, self.layout.band_words());
        let place = b.add(self.start, within);
        b.add_int(place, whole as i64)
    }

    /// Where a piece would be without the swizzle, as asynchronous products want it.
    pub fn corner(self, b: &mut Builder, row: Offset, piece: Offset) -> Reg {
        let band_words = self.layout.band_words();
        let (band, _) = divide(b, piece.0, ROW_PIECES);
        let within = b.mul_int(band, band_words as i64);
        let within = advance(b, within, row.0, ROW_WORDS);
        let place = b.add(self.start, within);
        let further = piece.1 / ROW_PIECES * band_words + piece.1 % ROW_PIECES * PIECE_WORDS;
        b.add_int(place, (row.1 * ROW_WORDS + further) as i64)
    }
}
