//! An accelerator runtime and fusing tensor compiler.
