//! Keeps Python's state for a stream's thread, which it would otherwise make anew for each callback.

use pyo3::ffi::{
    Py_IsInitialized, PyEval_RestoreThread, PyEval_SaveThread, PyGILState_Ensure,
    PyGILState_GetThisThreadState, PyGILState_Release, PyGILState_STATE, PyThreadState,
};

struct Kept(Option<(PyGILState_STATE, *mut PyThreadState)>);

thread_local! {
    // SAFETY: the interpreter is running, and the thread lets go of it again at once.
    static KEPT: Kept = Kept(unsafe {
        let is_new = Py_IsInitialized() != 0 && PyGILState_GetThisThreadState().is_null();
        is_new.then(|| (PyGILState_Ensure(), PyEval_SaveThread()))
    });
}

pub fn keep_python_state() {
    KEPT.with(|_| ());
}

impl Drop for Kept {
    fn drop(&mut self) {
        // SAFETY: this undoes the above, unless the interpreter has ended and done so.
        unsafe {
            if let Some((before, state)) = self.0.filter(|_| Py_IsInitialized() != 0) {
                PyEval_RestoreThread(state);
                PyGILState_Release(before);
            }
        }
    }
}
