//! Splits a bytecode file into its sections, and indexes the tables that operations refer to.

use millstream_graph::{Error, Result};

use super::cursor::Cursor;

pub const MAGIC: &[u8] = b"ML\xefR";
/// The first version that keeps an operation's own attributes as properties, and the newest known.
const VERSIONS: std::ops::RangeInclusive<u64> = 5..=6;

const STRINGS: usize = 0;
const DIALECTS: usize = 1;
const ENTRY_DATA: usize = 2;
const ENTRY_SIZES: usize = 3;
const OPERATIONS: usize = 4;
const PROPERTIES: usize = 8;

#[derive(Clone, Copy)]
pub struct OperationName<'a> {
    pub dialect: &'a str,
    pub name: &'a str,
}

/// An attribute or a type that has not been decoded.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    /// The dialect whose encoding `data` has; empty if it is text.
    pub dialect: &'a str,
    pub data: Cursor<'a>,
}

pub struct Tables<'a> {
    /// Strings may hold any bytes, such as a custom call's opaque configuration.
    pub strings: Vec<&'a [u8]>,
    pub operation_names: Vec<OperationName<'a>>,
    pub attributes: Vec<Entry<'a>>,
    pub types: Vec<Entry<'a>>,
    pub properties: Vec<Cursor<'a>>,
    pub operations: Cursor<'a>,
}

impl<'a> Tables<'a> {
    pub fn read(file: &'a [u8]) -> Result<Self> {
        let mut cursor = Cursor::new(file);
        if !file.starts_with(MAGIC) {
            return Err(cursor.error("it does not begin as MLIR bytecode does"));
        }
        cursor.bytes(MAGIC.len())?;
        let version = cursor.unsigned()?;
        if !VERSIONS.contains(&version) {
            return Err(Error::Unsupported(format!("MLIR bytecode of version {version}")));
        }
        // The producer's name.
        while cursor.byte()? != 0 {}

        let mut sections = [None; PROPERTIES + 1];
        while !cursor.is_empty() {
            let (id, contents) = cursor.section()?;
            let slot = sections.get_mut(usize::from(id));
            *slot.ok_or_else(|| contents.error("an unknown section"))? = Some(contents);
        }
        let section = |id: usize| {
            sections[id].ok_or_else(|| cursor.error(format_args!("section {id} is missing")))
        };

        let strings = strings(section(STRINGS)?)?;
        let (dialects, operation_names) = names(section(DIALECTS)?, &strings)?;
        let (mut sizes, mut data) = (section(ENTRY_SIZES)?, section(ENTRY_DATA)?);
        let (attribute_count, type_count) = (sizes.index()?, sizes.index()?);
        let mut entry = |sizes: &mut Cursor<'a>, dialect| {
            let (size, binary) = sizes.flagged()?;
            Ok(Entry { dialect: if binary { dialect } else { "" }, data: data.split(size)? })
        };
        let attributes = grouped(&mut sizes, &dialects, attribute_count, &mut entry)?;
        let types = grouped(&mut sizes, &dialects, type_count, &mut entry)?;
        let properties = section(PROPERTIES)?.list(|cursor| {
            let size = cursor.index()?;
            cursor.split(size)
        })?;
        let operations = section(OPERATIONS)?;
        Ok(Self { strings, operation_names, attributes, types, properties, operations })
    }

    /// The attribute at `index`, which must be a string of the builtin dialect.
    pub fn builtin_string(&self, index: usize) -> Result<&'a [u8]> {
        const STRING: u64 = 2;
        let mut data = self.operations.entry(&self.attributes, index)?.data;
        if data.unsigned()? != STRING {
            return Err(data.error("an attribute is not a string"));
        }
        data.pick(&self.strings).copied()
    }
}

/// The sizes come last string first, and count a terminating zero.
fn strings(mut cursor: Cursor<'_>) -> Result<Vec<&[u8]>> {
    let sizes: Vec<usize> = cursor.list(Cursor::index)?;
    sizes.iter().rev().map(|&size| Ok(&cursor.bytes(size)?[..size.saturating_sub(1)])).collect()
}

pub fn text<'a>(at: &Cursor, bytes: &'a [u8]) -> Result<&'a str> {
    str::from_utf8(bytes).map_err(|_| at.error("a name is not UTF-8"))
}

fn names<'a>(
    mut cursor: Cursor<'a>,
    strings: &[&'a [u8]],
) -> Result<(Vec<&'a str>, Vec<OperationName<'a>>)> {
    let dialects: Vec<_> = cursor.list(|cursor| {
        let (name, has_version) = cursor.flagged()?;
        if has_version {
            cursor.section()?;
        }
        text(cursor, cursor.entry(strings, name)?)
    })?;
    let count = cursor.index()?;
    let operations = grouped(&mut cursor, &dialects, count, |cursor, dialect| {
        let (name, _registered) = cursor.flagged()?;
        Ok(OperationName { dialect, name: text(cursor, cursor.entry(strings, name)?)? })
    })?;
    Ok((dialects, operations))
}

/// Reads `count` items, which come in runs that each begin with a dialect.
fn grouped<'a, T>(
    cursor: &mut Cursor<'a>,
    dialects: &[&'a str],
    count: usize,
    mut item: impl FnMut(&mut Cursor<'a>, &'a str) -> Result<T>,
) -> Result<Vec<T>> {
    let mut items = Vec::with_capacity(cursor.room_for(count)?);
    while items.len() < count {
        let dialect = *cursor.pick(dialects)?;
        items.extend(cursor.list::<_, Vec<_>>(|cursor| item(cursor, dialect))?);
    }
    Ok(items)
}
