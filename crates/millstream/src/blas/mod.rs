//! The BLAS, as methods of [`Stream`](crate::Stream).
//!
//! A [`Matrix`] says how it is stored, so one method serves each family of routines:
//!
//! | Method | Routines |
//! |---|---|
//! | `gemm` | gemm (also batched, f16, bf16 and int8), symm, hemm |
//! | `gemv` | gemv, gbmv, symv, sbmv, spmv, hemv, hbmv, hpmv |
//! | `ger` | ger, geru, gerc (with [`Vector::conjugate`]) |
//! | `syr`, `syr2` | syr, spr, her, hpr; syr2, spr2, her2, hpr2 |
//! | `syrk`, `syr2k` | syrk, herk; syr2k, her2k |
//! | `trmv`, `trsv` | trmv, tbmv, tpmv; trsv, tbsv, tpsv |
//! | `trmm`, `trsm` | trmm; trsm |
//! | `dot` | dot, dotu, dotc (with [`Vector::conjugate`]) |
//!
//! The other Level 1 routines have their own names. Sums are never rounded to TF32. As in the
//! reference, a zero `alpha` keeps its operands from being read, and a zero `beta` its result.

mod matrices;
mod products;
mod rotations;
mod structured;
mod vectors;
mod views;

pub use products::{Factor, Side};
pub use rotations::{Givens, rotg, rotmg};
pub use views::{Diagonal, Matrix, Triangle, Vector};
