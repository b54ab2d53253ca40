//! Reads a program in any of the formats that a file may have.

use millstream::{Error, Result};
use millstream_graph::Program;
use millstream_import::{is_vhlo, read_hlo, read_vhlo};

/// Turns StableHLO text into bytecode, or says why it cannot. Only Python has one, from jaxlib.
pub type Assembler<'a> = &'a dyn Fn(&str) -> Result<Vec<u8>, String>;

/// The contents decide the format.
pub fn read_program(bytes: &[u8], assembler: Option<Assembler<'_>>) -> Result<Program> {
    if is_vhlo(bytes) {
        return Ok(read_vhlo(bytes)?);
    }
    // An HLO proto has no mark of its own.
    let Some(text) = as_text(bytes) else { return Ok(read_hlo(bytes)?) };
    if !is_mlir(text) {
        return Ok(text.parse().map_err(millstream_graph::Error::from)?);
    }
    let assembler = assembler.ok_or_else(|| {
        Error::Unavailable("only the command that pip installs reads StableHLO text".into())
    })?;
    Ok(read_vhlo(&assembler(text).map_err(Error::Invalid)?)?)
}

fn as_text(bytes: &[u8]) -> Option<&str> {
    let text = str::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}');
    text.chars().all(|c| !c.is_control() || c.is_whitespace()).then_some(text)
}

fn is_mlir(text: &str) -> bool {
    let mut lines = text.lines().map(str::trim_start);
    lines.any(|line| {
        ["module", "func.func", "\"builtin.module\""].iter().any(|it| line.starts_with(it))
    })
}
