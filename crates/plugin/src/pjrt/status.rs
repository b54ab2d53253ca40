//! Errors as PJRT passes them.

use std::ffi::c_void;
use std::ptr;

use millstream::{Error, Result};

use super::abi::{Text, free, hand_over, text};

const INVALID_ARGUMENT: i32 = 3;
const RESOURCE_EXHAUSTED: i32 = 8;
const FAILED_PRECONDITION: i32 = 9;
const ABORTED: i32 = 10;
const UNIMPLEMENTED: i32 = 12;
const INTERNAL: i32 = 13;

pub type CreateStatus = unsafe extern "C" fn(i32, *const u8, usize) -> *mut Status;

#[repr(C)]
pub struct Status {
    methods: &'static Methods,
    pub code: i32,
    pub message: String,
}

#[repr(C)]
struct Methods {
    size: usize,
    instance_size: usize,
    extensions: usize,
    destroy: unsafe extern "C" fn(*mut Status),
    message: extern "C" fn(&Status, &mut *const u8, &mut usize),
    code: extern "C" fn(&Status) -> i32,
    for_each_payload: extern "C" fn(&Status, *const c_void, *mut c_void),
}

static METHODS: Methods = {
    extern "C" fn message(status: &Status, start: &mut *const u8, length: &mut usize) {
        Text { start: *start, length: *length } = text(&status.message);
    }
    extern "C" fn code(status: &Status) -> i32 {
        status.code
    }
    extern "C" fn for_each_payload(_: &Status, _: *const c_void, _: *mut c_void) {}
    Methods {
        size: size_of::<Methods>(),
        instance_size: size_of::<Status>(),
        extensions: 0,
        destroy: free,
        message,
        code,
        for_each_payload,
    }
};

impl Status {
    /// Null for success, and otherwise an error that the receiver destroys.
    pub fn of(outcome: Result<()>) -> *mut Self {
        let Err(error) = outcome else { return ptr::null_mut() };
        let code = match error {
            Error::Invalid(_) => INVALID_ARGUMENT,
            Error::Unsupported(_) => UNIMPLEMENTED,
            Error::Unavailable(_) => FAILED_PRECONDITION,
            Error::OutOfMemory { .. } => RESOURCE_EXHAUSTED,
            Error::Peer(_) => ABORTED,
            _ => INTERNAL,
        };
        hand_over(Self { methods: &METHODS, code, message: error.to_string() })
    }

    /// What a caller's callback uses to make the error that it returns.
    pub const CREATE: CreateStatus = Self::create;

    /// What a callback has to say.
    ///
    /// # Safety
    /// `status` must be null, or come from `CREATE` and not be used again.
    pub unsafe fn take(status: *mut Self) -> Result<(), String> {
        // SAFETY: the caller's promise.
        if status.is_null() { Ok(()) } else { Err(unsafe { Box::from_raw(status) }.message) }
    }

    /// # Safety
    /// `start` must point to `length` bytes.
    unsafe extern "C" fn create(code: i32, start: *const u8, length: usize) -> *mut Self {
        // SAFETY: the caller's promise.
        let message = String::from_utf8_lossy(unsafe { Text { start, length }.get() }).into();
        hand_over(Self { methods: &METHODS, code, message })
    }
}
