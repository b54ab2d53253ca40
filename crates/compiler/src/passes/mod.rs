//! Passes from graph to graph. Each takes time in step with the graph's size, reaches into
//! regions, keeps origins, and keeps the meaning of NaN, infinities and signed zero.

mod dead_code;
pub mod rewrite;

pub use dead_code::remove_dead_code;
