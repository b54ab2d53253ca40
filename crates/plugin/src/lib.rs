//! The C entry points that JAX, TensorFlow and the Python package call.

mod pjrt;
mod python;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod tensorflow;
