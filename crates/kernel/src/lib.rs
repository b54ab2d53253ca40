//! The kernel IR, index algebra and the expansions that every back end shares.

mod ir;

pub use ir::*;
