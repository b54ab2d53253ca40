//! An accelerator runtime and fusing tensor compiler.
//!
//! A [`Stream`] runs BLAS, neural network, FFT and random number calls on [`Array`]s, in order, on
//! a CPU or a GPU. It holds small calls back, and runs a sequence that keeps coming as one fused
//! program.
//!
//! ```
//! use millstream::blas::Matrix;
//! use millstream::{Array, Stream, default_device};
//!
//! let device = default_device()?;
//! let stream = Stream::new(&device)?;
//! let a = Array::from_slice(&device, &[1.0f32, 2.0, 3.0, 4.0])?;
//! let c = Array::<f32>::zeros(&device, 4)?;
//! let square = Matrix::row_major(&a, 2, 2);
//! stream.gemm(1.0, square, square, 0.0, Matrix::row_major(&c, 2, 2))?.scal(0.5, &c)?;
//! assert_eq!(c.to_vec()?, [3.5, 5.0, 7.5, 11.0]);
//! # Ok::<(), millstream::Error>(())
//! ```
//!
//! To use the compiler directly, build a [`graph::Graph`] and make a [`Function`] of it.
//!
//! Whatever could break memory is `unsafe` or out of reach. That goes for a plan that is not checked,
//!
//! ```compile_fail,E0133
//! let _ = |device, plan| millstream::Executable::load(device, plan);
//! ```
//!
//! for a device's driver,
//!
//! ```compile_fail,E0624
//! let _ = |device: millstream::Device| device.backend().allocate(1);
//! ```
//!
//! and for declaring a result ready while it is being written.
//!
//! ```compile_fail,E0133
//! let _ = |buffer: millstream::Buffer| buffer.ready_after(millstream::Event::default());
//! ```

mod array;
pub mod blas;
mod devices;
pub mod dnn;
pub mod fft;
pub mod kernel;
mod layout;
mod number;
pub mod operators;
mod pinned;
pub mod random;
mod stream;
mod tensor;

pub use array::Array;
pub use devices::{default_device, default_device_or, list_devices, open_device};
pub use half::{bf16, f16};
pub use millstream_cpu::set_llvm_path;
pub use millstream_gdeflate as gdeflate;
pub use millstream_graph as graph;
pub use millstream_runtime::settings::{DeviceChoice, TuningMode};
pub use millstream_runtime::{
    Buffer, Device, DeviceDetails, DeviceInfo, DeviceKind, Error, Event, Executable, Execution,
    Feature, HostCall, HostCallback, Promise, Result, Scratch, Settings, Stats,
};
pub use num_complex::{Complex, Complex32, Complex64};
pub use number::{Element, Float, Number, Real, Sample};
pub use pinned::Pinned;
pub use stream::{Algorithm, CommandBuffer, Function, Stream, Timer, Transfer};
pub use tensor::{AnyTensor, Tensor};

/// Returns `Error::Invalid` with this message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
use require;
