//! An accelerator runtime and fusing tensor compiler.

mod devices;

pub use devices::{default_device, list_devices, open_device};
pub use millstream_cpu::set_llvm_path;
pub use millstream_graph as graph;
pub use millstream_runtime::settings::DeviceChoice;
pub use millstream_runtime::{
    Buffer, Device, DeviceInfo, DeviceKind, Error, Event, Executable, Execution, HostCall,
    HostCallback, Promise, Result, Settings, Stats, Stream,
};
