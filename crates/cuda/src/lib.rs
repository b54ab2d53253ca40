//! The NVIDIA back end. It needs only the driver, which it loads at run time.

mod control;
mod custom;
mod device;
mod driver;
mod functions;
mod gate;
mod libraries;
mod memory;
pub mod nccl;
pub mod ptx;
mod queue;
mod replay;
mod sass;
mod steps;
mod transfer;

pub use device::{
    Properties, example_target, list, listings, machine, open, open_as_under_mps, properties,
    refusal,
};
pub use libraries::has_cublas;
#[doc(hidden)]
pub use libraries::solver::recipe as solver;
