//! Readers for VHLO bytecode and HLO protos.

mod expand;
mod hlo;
mod tree;
mod vhlo;

use millstream_graph::{Error, MAX_NESTING};

pub use expand::{SEED_CHANNEL, map};
pub use hlo::read_hlo;
pub use vhlo::{Ranks, STABLEHLO_VERSION, is_vhlo, read_vhlo, read_vhlo_for};

/// The most ops that a program may have once its calls are inlined.
pub const MAX_OPS: usize = 1 << 24;

fn too_deep() -> Error {
    Error::Unsupported(format!("regions, calls or tuples nested over {MAX_NESTING} deep"))
}
