//! The CPU back end, and the runtime on top of it, driven by hand-made plans.

mod cache;
mod contractions;
mod kernels;
mod loops;
mod outlining;
mod plans;
mod runtime;
mod tuning;
