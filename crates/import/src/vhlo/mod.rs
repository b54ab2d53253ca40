//! Reads StableHLO in its portable form: MLIR bytecode that holds the VHLO dialect.

mod attribute;
mod convert;
mod cursor;
mod devices;
mod location;
mod ops;
mod properties;
mod shardy;
mod syntax;
mod tables;
#[cfg(test)]
mod tests;
mod types;

use millstream_graph::{Program, Result, Shardings};

pub use self::devices::Ranks;

/// The newest version of StableHLO whose ops the reader knows.
pub const STABLEHLO_VERSION: [i64; 3] = [1, 27, 4];

/// Whether a file begins as MLIR bytecode does.
pub fn is_vhlo(file: &[u8]) -> bool {
    file.starts_with(tables::MAGIC)
}

/// Reads a module's `main` function, with all that it calls inlined and all tuples flattened.
pub fn read_vhlo(file: &[u8]) -> Result<Program> {
    Ok(read_vhlo_for(file, Ranks::ONE)?.0)
}

/// Like [`read_vhlo`], for any number of devices. For several, the program must then be partitioned.
pub fn read_vhlo_for(file: &[u8], ranks: Ranks) -> Result<(Program, Shardings)> {
    let tables = tables::Tables::read(file)?;
    let syntax = syntax::Syntax::read(&tables)?;
    convert::program(&tables, &syntax, ranks)
}
