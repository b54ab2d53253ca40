//! Turns MLIR's locations into origins.

use std::sync::Arc;

use millstream_graph::{Origin, Result};
use rustc_hash::FxHashMap;

use super::cursor::Cursor;
use super::tables::Tables;

const CALL_SITE: u64 = 10;
const FILE_LINE_COLUMN: u64 = 11;
const FUSED: u64 = 12;
const FUSED_WITH_METADATA: u64 = 13;
const NAMED: u64 = 14;
const FILE_RANGE: u64 = 22;

/// How many wrappers are looked through for a file and a line.
const MAX_WRAPPERS: usize = 16;

pub struct Locations<'a> {
    tables: &'a Tables<'a>,
    strings: FxHashMap<usize, Arc<str>>,
}

impl<'a> Locations<'a> {
    pub fn new(tables: &'a Tables<'a>) -> Self {
        Self { tables, strings: FxHashMap::default() }
    }

    /// JAX wraps a stack of calls, innermost first, in the op's name, and that in the op's kind,
    /// which ends with a colon.
    pub fn origin(&mut self, location: usize) -> Result<Origin> {
        let mut origin = Origin::default();
        let mut entry = &self.tables.attributes[location];
        for _ in 0..MAX_WRAPPERS {
            let mut data = entry.data;
            if entry.dialect != "builtin" {
                break;
            }
            match data.unsigned()? {
                NAMED => {
                    let name = self.string(&mut data)?;
                    if origin.name.as_ref().is_none_or(|outer| outer.ends_with(':')) {
                        origin.name = Some(name);
                    }
                }
                CALL_SITE => {}
                FUSED | FUSED_WITH_METADATA if data.index()? > 0 => {}
                code @ (FILE_LINE_COLUMN | FILE_RANGE) => {
                    let file = self.string(&mut data)?;
                    if code == FILE_LINE_COLUMN || data.index()? > 0 {
                        origin.source = Some((file, data.unsigned()? as u32));
                    }
                    break;
                }
                _ => break,
            }
            entry = data.pick(&self.tables.attributes)?;
        }
        Ok(origin)
    }

    /// Reads a reference to a string attribute of the builtin dialect.
    fn string(&mut self, cursor: &mut Cursor) -> Result<Arc<str>> {
        let index = cursor.index()?;
        if let Some(known) = self.strings.get(&index) {
            return Ok(known.clone());
        }
        let string: Arc<str> = String::from_utf8_lossy(self.tables.builtin_string(index)?).into();
        self.strings.insert(index, string.clone());
        Ok(string)
    }
}
