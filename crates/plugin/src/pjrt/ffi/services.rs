//! The table of functions that a typed kernel may call.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use super::card::Card;
use super::context::UserData;
use crate::pjrt::abi::{Shared, Versioned, free, hand_over};

/// What a kernel can learn about the run that called it.
pub struct Invocation {
    pub user_data: UserData,
    pub run: i64,
    pub device: i32,
    pub threads: usize,
    pub card: Option<Card>,
}

#[repr(C)]
pub struct Failure {
    /// jaxlib's own kernels take a failure for XLA's, which begins with an `absl::Status`.
    status: usize,
    code: i32,
    message: CString,
}

impl Failure {
    fn create(code: i32, message: CString) -> *mut Self {
        hand_over(Self { status: (code as usize) << 2 | 1, code, message })
    }

    fn lacking(what: &str) -> *mut Self {
        const UNIMPLEMENTED: i32 = 12;
        let message = CString::new(format!("millstream does not support {what}"));
        Self::create(UNIMPLEMENTED, message.unwrap_or_default())
    }

    /// # Safety
    /// `failure` must be null, or come from this table and not be used again.
    pub unsafe fn take(failure: *mut Self) -> Result<(), String> {
        if failure.is_null() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        Err(unsafe { Box::from_raw(failure) }.message.to_string_lossy().into())
    }
}

/// The outcome of a kernel that returns before it is done.
pub struct Future {
    outcome: SyncSender<Result<(), String>>,
    arrival: Option<Receiver<Result<(), String>>>,
}

impl Future {
    /// # Safety
    /// `future` must be null, or come from this table and not be waited for again.
    pub unsafe fn wait(future: *mut Self) -> Result<(), String> {
        if future.is_null() {
            return Ok(());
        }
        // SAFETY: the kernel uses only the other field, and no longer once it has sent the outcome.
        unsafe {
            let outcome = (*future).arrival.take().and_then(|arrival| arrival.recv().ok());
            free(future);
            outcome.unwrap_or(Ok(()))
        }
    }

    /// # Safety
    /// `future` must come from this table, and not have been completed.
    unsafe fn complete(future: *const Self, outcome: Result<(), String>) -> *mut Failure {
        // SAFETY: the caller's promise. The waiter frees it on arrival, so a copy sends.
        let _ = unsafe { (*future).outcome.clone() }.send(outcome);
        ptr::null_mut()
    }
}

/// The fields of an argument struct.
#[repr(C)]
struct Arguments<A, B = (), C = ()>(A, B, C);

type Given<A, B = (), C = ()> = Versioned<Arguments<A, B, C>>;

impl Invocation {
    fn with_card(&self, work: impl FnOnce(&Card) -> millstream::Result<()>) -> *mut Failure {
        const RESOURCE_EXHAUSTED: i32 = 8;
        match self.card.as_ref().map(work) {
            None => Failure::lacking("a CPU kernel that asks for a stream or for its memory"),
            Some(Ok(())) => ptr::null_mut(),
            Some(Err(why)) => Failure::create(
                RESOURCE_EXHAUSTED,
                CString::new(why.to_string()).unwrap_or_default(),
            ),
        }
    }
}

extern "C" fn stream(given: &mut Given<&Invocation, usize>) -> *mut Failure {
    given.fields.0.with_card(|card| {
        given.fields.1 = card.stream();
        Ok(())
    })
}

/// The pair is a size and an alignment.
extern "C" fn allocate(given: &mut Given<&Invocation, [usize; 2], u64>) -> *mut Failure {
    let Arguments(invocation, [bytes, alignment], address) = &mut given.fields;
    invocation.with_card(|card| card.allocate(*bytes, *alignment).map(|start| *address = start))
}

extern "C" fn deallocate(given: &Given<&Invocation, usize, u64>) -> *mut Failure {
    given.fields.0.with_card(|card| {
        card.free(given.fields.2);
        Ok(())
    })
}

unsafe extern "C" fn create_failure(given: &Given<*const c_char, i32>) -> *mut Failure {
    let Arguments(message, code, ()) = given.fields;
    // SAFETY: the kernel passes a C string.
    Failure::create(code, unsafe { CStr::from_ptr(message) }.into())
}

unsafe extern "C" fn describe_failure(given: *mut Given<&Failure, *const c_char, i32>) {
    // SAFETY: the last field is written only if the struct's size covers it. Older ones lack it.
    unsafe {
        let failure = (*given).fields.0;
        (*given).fields.1 = failure.message.as_ptr();
        if given.cast::<usize>().read() > size_of::<Given<usize, usize>>() {
            (*given).fields.2 = failure.code;
        }
    }
}

unsafe extern "C" fn destroy_failure(given: &Given<*mut Failure>) {
    // SAFETY: it came from this table.
    unsafe { free(given.fields.0) }
}

extern "C" fn user_data(given: &mut Given<&Invocation, &i64, usize>) -> *mut Failure {
    let Arguments(invocation, kind, data) = &mut given.fields;
    let Some(found) = invocation.user_data.get(**kind) else {
        return Failure::lacking("a kernel whose user data was not given");
    };
    *data = found;
    ptr::null_mut()
}

type Task = unsafe extern "C" fn(*mut c_void);

unsafe extern "C" fn schedule(given: &Given<&Invocation, Task, *mut c_void>) -> *mut Failure {
    let (task, data) = (given.fields.1, given.fields.2);
    let shared = Shared(data);
    // SAFETY: the task may run once, on any thread.
    unsafe {
        if std::thread::Builder::new()
            .stack_size(8 << 20)
            .spawn(move || task(shared.get()))
            .is_err()
        {
            task(data);
        }
    }
    ptr::null_mut()
}

extern "C" fn count_threads(given: &mut Given<&Invocation, &mut i64>) -> *mut Failure {
    *given.fields.1 = given.fields.0.threads as i64;
    ptr::null_mut()
}

extern "C" fn create_future(given: &mut Given<*mut Future>) -> *mut Failure {
    let (outcome, arrival) = sync_channel(1);
    given.fields.0 = hand_over(Future { outcome, arrival: Some(arrival) });
    ptr::null_mut()
}

unsafe extern "C" fn complete_future(given: &Given<*const Future>) -> *mut Failure {
    // SAFETY: a kernel completes its future once.
    unsafe { Future::complete(given.fields.0, Ok(())) }
}

unsafe extern "C" fn fail_future(given: &Given<*const Future, *mut Failure>) -> *mut Failure {
    // SAFETY: as above, and it gives up the failure.
    unsafe { Future::complete(given.fields.0, Failure::take(given.fields.1)) }
}

extern "C" fn run_id(given: &mut Given<&Invocation, i64>) -> *mut Failure {
    given.fields.1 = given.fields.0.run;
    ptr::null_mut()
}

extern "C" fn device_ordinal(given: &mut Given<&Invocation, i32>) -> *mut Failure {
    given.fields.1 = given.fields.0.device;
    ptr::null_mut()
}

#[repr(C)]
struct Table {
    version: Versioned<[i32; 2]>,
    internal: usize,
    entries: [*const (); 21],
}

#[repr(transparent)]
pub struct Api(Versioned<Table>);

// SAFETY: it never changes, and points only to functions.
unsafe impl Sync for Api {}

macro_rules! lacking {
    ($what:literal) => {{
        extern "C" fn refuse(_: *mut c_void) -> *mut Failure {
            Failure::lacking($what)
        }
        refuse as _
    }};
}

pub static API: Api = Api(Versioned::new(
    ptr::null(),
    Table {
        version: Versioned::new(ptr::null(), [0, 6]),
        internal: 0,
        entries: [
            create_failure as _,
            describe_failure as _,
            destroy_failure as _,
            lacking!("a kernel that registers another"),
            stream as _,
            lacking!("a kernel that registers a type"),
            user_data as _,
            lacking!("a kernel that keeps state"),
            lacking!("a kernel that keeps state"),
            allocate as _,
            deallocate as _,
            schedule as _,
            count_threads as _,
            create_future as _,
            complete_future as _,
            fail_future as _,
            run_id as _,
            device_ordinal as _,
            lacking!("a kernel that asks for an extension"),
            lacking!("a kernel that asks for custom options"),
            lacking!("a kernel that asks for its logical device"),
        ],
    },
));
