//! TensorFlow's `MILL` device. `docs/tensorflow.md` describes how the parts fit together.
//!
//! A `jit_compile` function reaches millstream through PJRT. Every other op on the device, alone or
//! in a cluster that `rewrite` made, is a `Function`: TensorFlow lowers it to HLO and millstream
//! runs it, unless anything is in doubt, and then TensorFlow's own CPU kernels do.

mod api;
mod body;
mod compiled;
mod device;
mod function;
mod generator;
mod guard;
mod host;
mod kernel;
mod lowering;
mod node;
mod notes;
mod obstacles;
mod ops;
mod proto;
mod registry;
mod rewrite;
mod signatures;
mod value;

pub use api::load;
pub use notes::{Note, all as notes};
pub use obstacles::of_traced as obstacle;
