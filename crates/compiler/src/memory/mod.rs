//! Decides which buffers share memory: first those that are written over one another in place,
//! then, in the arena, those that are never needed at the same time.

mod arena;
mod check;
mod reuse;

pub use arena::{Layout, lay_out};
pub use check::check_plan;
pub use reuse::{Homes, order};
