//! Lets Ctrl-C end the waits in which jaxlib does not look for it.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use millstream::{Error, Event, Result};
use pyo3::prelude::*;

const PERIOD: Duration = Duration::from_millis(50);

/// The Python function under which jaxlib does look. Unset if the caller is not JAX.
static INTERRUPTIBLE: OnceLock<String> = OnceLock::new();

thread_local! {
    /// Before Python gets to raise it, NumPy may ask for the same array again.
    static WILL_RAISE: Cell<bool> = const { Cell::new(false) };
}

pub fn watch_for_interrupts(except_in: String) {
    INTERRUPTIBLE.get_or_init(|| except_in);
}

/// Waits for the event, or leaves that to jaxlib. Fails if the handler of a signal raises meanwhile.
pub fn wait_unless_interrupted(event: &Event) -> Result<()> {
    let Some(interruptible) = INTERRUPTIBLE.get().filter(|_| !event.is_ready()) else {
        return Ok(());
    };
    let (sender, completed) = channel::<()>();
    event.on_ready(move |_| drop(sender));
    let look = |python: Python<'_>| {
        if !WILL_RAISE.get() {
            match caller(python) {
                Ok(Some(name)) if name == *interruptible => return Some(Ok(())),
                outcome => raise_later(outcome.and_then(|_| python.check_signals()).err()?),
            }
        }
        Some(Err(Error::Invalid("the wait was interrupted".into())))
    };
    while completed.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
        if let Some(outcome) = Python::try_attach(look).flatten() {
            return outcome;
        }
    }
    Ok(())
}

/// The outcome of a run, unless a signal's handler raises first. The run then goes on.
pub fn await_run(done: &Event) -> Result<()> {
    wait_unless_interrupted(done).map_or(Ok(()), |()| done.wait())
}

/// Reading a frame calls the program's audit hooks, in which a signal's handler may run and raise.
fn caller(python: Python<'_>) -> PyResult<Option<String>> {
    // SAFETY: the thread is attached, and the frame is borrowed or null.
    let frame =
        unsafe { Bound::from_borrowed_ptr_or_opt(python, pyo3::ffi::PyEval_GetFrame().cast()) };
    frame.map(|frame| frame.getattr("f_code")?.getattr("co_name")?.extract()).transpose()
}

/// Python raises it once the call is over. NumPy would discard the buffer protocol's own error.
fn raise_later(error: PyErr) {
    extern "C" fn raise(error: *mut c_void) -> c_int {
        // SAFETY: Python calls this once, with the box below.
        let error = unsafe { Box::from_raw(error.cast::<PyErr>()) };
        WILL_RAISE.set(false);
        Python::attach(|python| error.restore(python));
        -1
    }
    WILL_RAISE.set(true);
    // SAFETY: any thread may add a call.
    unsafe { pyo3::ffi::Py_AddPendingCall(Some(raise), Box::into_raw(Box::new(error)).cast()) };
}
