//! The primitive encodings of MLIR bytecode.

use std::fmt::Display;

use millstream_graph::{Error, Result};

/// A place in a stretch of the file, which knows its offset from the file's start.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    rest: &'a [u8],
    offset: usize,
}

pub fn malformed(offset: usize, reason: impl Display) -> Error {
    Error::Invalid(format!("malformed StableHLO bytecode at byte {offset}: {reason}"))
}

impl<'a> Cursor<'a> {
    pub fn new(file: &'a [u8]) -> Self {
        Self { rest: file, offset: 0 }
    }

    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn error(&self, reason: impl Display) -> Error {
        malformed(self.offset, reason)
    }

    pub fn bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        let (taken, rest) =
            self.rest.split_at_checked(length).ok_or_else(|| self.error("it ends too early"))?;
        *self = Self { rest, offset: self.offset + length };
        Ok(taken)
    }

    /// Moves past `length` bytes, and returns a cursor over them.
    pub fn split(&mut self, length: usize) -> Result<Self> {
        Ok(Self { offset: self.offset, rest: self.bytes(length)? })
    }

    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.bytes(1)?[0])
    }

    /// The first byte's trailing zeros count the bytes that follow it.
    pub fn unsigned(&mut self) -> Result<u64> {
        let first = self.byte()?;
        let following = first.trailing_zeros() as usize;
        let mut word = [0; 8];
        word[..following].copy_from_slice(self.bytes(following)?);
        let high = u64::from_le_bytes(word);
        Ok(if first == 0 { high } else { (high << 8 | u64::from(first)) >> (following + 1) })
    }

    pub fn signed(&mut self) -> Result<i64> {
        let zigzag = self.unsigned()?;
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    pub fn index(&mut self) -> Result<usize> {
        usize::try_from(self.unsigned()?).map_err(|_| self.error("a number is too large"))
    }

    /// A number whose lowest bit is a flag.
    pub fn flagged(&mut self) -> Result<(usize, bool)> {
        self.index().map(|both| (both >> 1, both & 1 == 1))
    }

    /// Checks that `count` items of at least a byte each can follow.
    pub fn room_for(&self, count: usize) -> Result<usize> {
        if count > self.rest.len() {
            return Err(self.error(format_args!("{count} items do not fit in what is left")));
        }
        Ok(count)
    }

    /// A count, then as many items.
    pub fn list<T, List: FromIterator<T>>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<List> {
        let count = self.index()?;
        (0..self.room_for(count)?).map(|_| item(self)).collect()
    }

    /// A length, then as many bytes.
    pub fn blob(&mut self) -> Result<&'a [u8]> {
        let length = self.index()?;
        self.bytes(length)
    }

    /// The entry of `table` at `index`, which was just read.
    pub fn entry<'t, T>(&self, table: &'t [T], index: usize) -> Result<&'t T> {
        table.get(index).ok_or_else(|| self.error(format_args!("index {index} is out of range")))
    }

    /// Reads an index, and returns that entry of `table`.
    pub fn pick<'t, T>(&mut self, table: &'t [T]) -> Result<&'t T> {
        let index = self.index()?;
        self.entry(table, index)
    }

    /// A section's number and its contents.
    pub fn section(&mut self) -> Result<(u8, Self)> {
        const ALIGNED: u8 = 0x80;
        let id = self.byte()?;
        let length = self.index()?;
        if id & ALIGNED != 0 {
            let alignment = self.index()?;
            let start = self.offset.checked_next_multiple_of(alignment);
            self.bytes(start.ok_or_else(|| self.error("a bad alignment"))? - self.offset)?;
        }
        Ok((id & !ALIGNED, self.split(length)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_of_every_length() {
        assert_eq!(Cursor::new(&[0b0000_1011]).unsigned(), Ok(5));
        assert_eq!(Cursor::new(&[0b0000_0010, 0x02]).unsigned(), Ok(128));
        assert_eq!(Cursor::new(&[0x80, 1, 0, 0, 0, 0, 0, 0x80]).unsigned(), Ok(1 << 55 | 1));
        assert_eq!(
            Cursor::new(&[0, 255, 255, 255, 255, 255, 255, 255, 255]).signed(),
            Ok(i64::MIN)
        );
    }

    #[test]
    fn a_short_number_names_its_offset() {
        assert_eq!(Cursor::new(&[0b100, 1]).unsigned(), Err(malformed(1, "it ends too early")));
    }
}
