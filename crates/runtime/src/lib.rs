//! Devices, buffers, streams, events, executables and the kernel cache.
//!
//! A [`Buffer`] is a value: its contents never change while anyone can see them. A program updates
//! memory in place only when it is given the last handle to it. Back ends implement [`backend`].

pub mod backend;
mod background;
mod buffer;
pub mod cache;
mod code;
pub mod custom;
mod device;
mod error;
mod event;
pub mod exchange;
mod executable;
mod fork;
mod host;
mod idle;
pub mod inspect;
mod pool;
pub mod settings;
mod sharing;
mod stand_in;
mod stream;
mod tables;
mod tuner;
mod worker;

pub use buffer::{Buffer, Scratch};
pub use device::{Device, DeviceDetails, DeviceInfo, DeviceKind, Feature, SpareStream, Stats};
pub use error::{Error, Result};
pub use event::{Event, Promise};
pub use executable::{Cost, Executable, Execution, RunObserver, RunOptions};
pub use host::{HostCall, HostCallback, in_callback};
pub use settings::Settings;
pub use sharing::DeviceKernels;
pub use stream::Stream;
