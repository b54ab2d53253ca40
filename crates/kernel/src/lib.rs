//! The kernel IR, index algebra and the expansions that every back end shares.

mod builder;
mod ir;
mod operands;
mod types;

pub use builder::Builder;
pub use ir::*;
