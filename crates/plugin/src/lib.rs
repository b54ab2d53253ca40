//! The C entry points that JAX, TensorFlow and the Python package call.

mod pjrt;
mod python;
