//! Passes from graph to graph. Each takes time in step with the graph's size, reaches into
//! regions, keeps origins, and but for `like_xla` keeps the meaning of NaN, infinities and signed zero.

mod aligned_dots;
pub mod axes;
mod barriers;
mod byte_dots;
mod complex;
mod convolutions;
mod dead_code;
mod dots;
mod fma;
pub mod lift;
mod like_xla;
mod loops;
mod norms;
pub mod patterns;
mod reorder;
pub mod rewrite;
mod routines;
mod select_and_scatter;
mod selections;
mod short_rows;
mod simplify;
#[cfg(test)]
mod tests;
mod totals;

pub use aligned_dots::align_dots;
pub use barriers::remove_barriers;
pub use byte_dots::place_byte_dots;
pub use complex::expand_complex;
pub use convolutions::optimize_convolutions;
pub use dead_code::remove_dead_code;
pub use dots::optimize_dots;
pub use fma::form_fma;
pub use like_xla::rewrite_like_xla;
pub use loops::{lay_out_loops, optimize_loops, overwritten_state, trip_count};
pub use norms::factor_deviations;
pub use routines::{drop_unused_vectors, inline_blas};
pub use select_and_scatter::expand_select_and_scatter;
pub use selections::select_ranks;
pub use short_rows::join_short_rows;
pub use simplify::simplify;
pub use totals::update_totals;
