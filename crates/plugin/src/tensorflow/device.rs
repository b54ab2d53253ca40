//! The entry point through which TensorFlow learns of the device: `TFNPD_InitPlugin`.

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::sync::OnceLock;

use millstream::{DeviceChoice, Error, Settings};

use super::api::{self, EagerContext, Failure, Opaque, Result};
use super::registry;
use crate::pjrt::Client;

pub const DEVICE_TYPE: &str = "MILL";
pub const DEVICE_TYPE_C: &CStr = c"MILL";
/// TensorFlow prefers the device with the highest, and gives its GPUs 210.
const PRIORITY: i32 = 300;

static CLIENT: OnceLock<Result<&'static Client>> = OnceLock::new();

pub fn client() -> &'static Client {
    let client = CLIENT.get().and_then(|client| client.as_ref().ok());
    client.expect("the device has a client before it has kernels")
}

/// `TFNPD_PluginParams`.
#[repr(C)]
pub struct Parameters {
    header: [usize; 2],
    device_type: *const c_char,
    compilation_device: *const c_char,
    priority: i32,
    is_pluggable_device: bool,
    compiles_on_demand: bool,
}

/// `XLA_Shape`, which owns the lists that do not fit inside it.
type Shape = [u64; SHAPE_WORDS];
const SHAPE_WORDS: usize = 67;

/// `TFNPD_Api`.
#[repr(C)]
pub struct Table {
    size: usize,
    private: usize,
    /// Events, allocators and transfers, which TensorFlow takes from PJRT instead.
    unused: [usize; 16],
    copy_buffer: unsafe extern "C" fn(&crate::pjrt::Buffer, Opaque, Opaque) -> Opaque,
    device_shape: extern "C" fn(&mut Shape, c_int, bool, c_int, &mut Shape, Opaque),
    device_count: extern "C" fn(Opaque) -> i32,
    initialize: unsafe extern "C" fn(Opaque),
}

static TABLE: Table = Table {
    size: size_of::<Table>(),
    private: 0,
    unused: [0; 16],
    copy_buffer,
    device_shape,
    device_count,
    initialize,
};

#[unsafe(export_name = "TFNPD_InitPlugin")]
pub extern "C" fn describe(parameters: &mut Parameters, _status: Opaque) -> &'static Table {
    parameters.device_type = DEVICE_TYPE_C.as_ptr();
    parameters.compilation_device = c"XLA_CPU_JIT".as_ptr();
    parameters.priority = PRIORITY;
    parameters.is_pluggable_device = true;
    // This would give every op that XLA knows a kernel, with XLA's meaning instead of TensorFlow's.
    parameters.compiles_on_demand = false;
    &TABLE
}

/// If `auto` finds no device, TensorFlow goes on without one. A bad setting, or a device that was
/// named and cannot be opened, is a failure.
fn is_offered() -> &'static Result<bool> {
    static IS_OFFERED: OnceLock<Result<bool>> = OnceLock::new();
    IS_OFFERED.get_or_init(|| match Error::catch(millstream::default_device) {
        Ok(_) => Ok(true),
        Err(error) if Settings::from_env().is_ok_and(|it| it.device == DeviceChoice::Auto) => {
            let _ = writeln!(std::io::stderr(), "millstream: not used: {error}");
            Ok(false)
        }
        Err(error) => Err(error.into()),
    })
}

extern "C" fn device_count(_status: Opaque) -> i32 {
    (!EagerContext::is_being_created() && matches!(is_offered(), Ok(true))).into()
}

/// Runs for each context and session that TensorFlow creates.
unsafe extern "C" fn initialize(status: Opaque) {
    let attach = || {
        api::attach_client(DEVICE_TYPE)?;
        registry::register()?;
        Client::last_created().ok_or_else(|| Failure::internal("TensorFlow created no client"))
    };
    let failure = match is_offered() {
        Ok(true) => CLIENT.get_or_init(|| Failure::catch(attach)).as_ref().err(),
        other => other.as_ref().err(),
    };
    if let Some(failure) = failure {
        // SAFETY: TensorFlow passes a status.
        unsafe { api::report(status, failure) }
    }
}

/// Shapes are the same on the device. TensorFlow only destroys the given one, so its lists move.
extern "C" fn device_shape(
    given: &mut Shape,
    _: c_int,
    _: bool,
    _: c_int,
    out: &mut Shape,
    _: Opaque,
) {
    *out = std::mem::replace(given, [0; SHAPE_WORDS]);
}

unsafe extern "C" fn copy_buffer(
    buffer: &crate::pjrt::Buffer,
    _: Opaque,
    status: Opaque,
) -> Opaque {
    match buffer.contents() {
        Ok(contents) => {
            crate::pjrt::Buffer::new(buffer.place, buffer.shape.clone(), contents).cast()
        }
        Err(error) => {
            // SAFETY: TensorFlow passes a status.
            unsafe { api::report(status, &error.into()) };
            std::ptr::null_mut()
        }
    }
}
