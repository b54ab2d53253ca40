//! Reads StableHLO in its portable form: MLIR bytecode that holds the VHLO dialect.

mod attribute;
mod convert;
mod cursor;
mod devices;
mod foreign;
mod lapack;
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
pub use self::foreign::{Convention, ForeignCall, Setting};

/// A program, with what only a framework's plugin needs to know about it.
pub struct Module {
    pub program: Program,
    pub shardings: Shardings,
    pub foreign_calls: Vec<ForeignCall>,
    /// What the leading parameters ask for.
    pub parameter_storage: Vec<Storage>,
    pub result_storage: Vec<Storage>,
    /// Whether it asks for some array to be kept in the host's pinned memory.
    pub offloads: bool,
}

/// How a program wants an array kept, in XLA's words.
pub struct Storage {
    pub memory: Option<String>,
    pub layout: Option<String>,
}

impl From<Program> for Module {
    fn from(program: Program) -> Self {
        Self {
            program,
            shardings: Shardings::default(),
            foreign_calls: Vec::new(),
            offloads: false,
            parameter_storage: Vec::new(),
            result_storage: Vec::new(),
        }
    }
}

/// The newest version of StableHLO whose ops the reader knows.
pub const STABLEHLO_VERSION: [i64; 3] = [1, 27, 4];

/// Whether a file begins as MLIR bytecode does.
pub fn is_vhlo(file: &[u8]) -> bool {
    file.starts_with(tables::MAGIC)
}

/// Reads a module's `main` function, with all that it calls inlined and all tuples flattened.
pub fn read_vhlo(file: &[u8]) -> Result<Program> {
    Ok(read_vhlo_for(file, Ranks::ONE, |_| false)?.program)
}

/// Like [`read_vhlo`], for any number of devices. For several, the program must then be partitioned.
/// A custom call that is not known is left to the caller if `is_served` accepts its target.
pub fn read_vhlo_for(file: &[u8], ranks: Ranks, is_served: fn(&str) -> bool) -> Result<Module> {
    let tables = tables::Tables::read(file)?;
    let syntax = syntax::Syntax::read(&tables)?;
    convert::program(&tables, &syntax, ranks, is_served)
}
