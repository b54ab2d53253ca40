//! Reads StableHLO in its portable form: MLIR bytecode that holds the VHLO dialect.

mod attribute;
mod convert;
mod cursor;
mod location;
mod ops;
mod properties;
mod syntax;
mod tables;
#[cfg(test)]
mod tests;
mod types;

use millstream_graph::{Program, Result};

/// The newest version of StableHLO whose ops the reader knows.
pub const STABLEHLO_VERSION: [i64; 3] = [1, 27, 4];

/// Whether a file begins as MLIR bytecode does.
pub fn is_vhlo(file: &[u8]) -> bool {
    file.starts_with(tables::MAGIC)
}

/// Reads a module's `main` function, with all that it calls inlined and all tuples flattened.
pub fn read_vhlo(file: &[u8]) -> Result<Program> {
    let tables = tables::Tables::read(file)?;
    let syntax = syntax::Syntax::read(&tables)?;
    convert::program(&tables, &syntax)
}
