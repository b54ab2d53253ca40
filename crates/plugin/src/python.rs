//! The extension module `millstream._native`.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

fn exception(error: millstream::Error) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}

#[pymodule(name = "_native")]
mod native {
    use std::collections::BTreeMap;
    use std::ffi::OsString;
    use std::path::PathBuf;
    use std::ptr::NonNull;

    use millstream::{DeviceChoice, Settings};
    use millstream_import::is_vhlo;
    use millstream_runtime::inspect::Fallback;
    use pyo3::prelude::*;
    use pyo3::types::PyCapsule;

    use super::exception;

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn set_llvm_path(path: PathBuf) {
        millstream::set_llvm_path(path);
    }

    /// Whether the frameworks are to be left alone. A bad setting is reported when the device opens.
    #[pyfunction]
    fn is_off() -> bool {
        DeviceChoice::from_env() == Ok(DeviceChoice::Off)
    }

    /// Whether `auto` is in force and finds no usable NVIDIA card, and why if there is a card.
    #[pyfunction]
    fn lacks_cuda() -> (bool, Option<String>) {
        let automatic = Settings::from_env().ok().filter(|it| it.device == DeviceChoice::Auto);
        match automatic.is_some_and(|settings| millstream_cluster::cards(&settings).is_empty()) {
            true => (true, millstream_cuda::refusal()),
            false => (false, None),
        }
    }

    #[pyfunction]
    fn uses_host_memory(python: Python) -> PyResult<bool> {
        Ok(python.detach(millstream::default_device).map_err(exception)?.uses_host_memory())
    }

    /// Lets Ctrl-C end a wait for an array's memory, outside the function that sees to that itself.
    #[pyfunction]
    fn watch_for_interrupts(except_in: String) {
        crate::pjrt::watch_for_interrupts(except_in);
    }

    /// Takes a function that looks up the kernels which libraries have registered with JAX.
    #[pyfunction]
    fn find_kernels_with(kernels: Py<PyAny>) {
        crate::pjrt::find_kernels_with(kernels);
    }

    /// A DLPack capsule for the same tensor, which keeps nothing alive. It must be consumed while
    /// the original lives.
    #[pyfunction]
    fn without_owner(capsule: Bound<PyCapsule>) -> PyResult<Bound<PyCapsule>> {
        #[repr(C)]
        struct Managed {
            tensor: [usize; 6],
            owner: usize,
            release: extern "C" fn(Box<Managed>),
        }
        extern "C" fn release(_: Box<Managed>) {}
        let (name, python) = (c"dltensor", capsule.py());
        // SAFETY: a capsule of this name has such a struct, and the new one's consumer releases it.
        unsafe {
            let tensor = capsule.pointer_checked(Some(name))?.cast::<Managed>().as_ref().tensor;
            let copy = Box::leak(Box::new(Managed { tensor, owner: 0, release }));
            PyCapsule::new_with_pointer(python, NonNull::from(copy).cast(), name)
        }
    }

    /// Raises RuntimeError if this process could not exchange tensors with others, unless a device
    /// was asked for by name: that is reported when it opens.
    #[pyfunction]
    fn check_transport() -> PyResult<()> {
        let automatic = Settings::from_env().ok().filter(|it| it.device == DeviceChoice::Auto);
        automatic.as_ref().map_or(Ok(()), millstream_cluster::check_transport).map_err(exception)
    }

    #[pyfunction]
    fn leave_job(python: Python) {
        python.detach(crate::pjrt::leave_job);
    }

    /// The newest that the reader knows.
    #[pyfunction]
    fn stablehlo_version() -> String {
        millstream_import::STABLEHLO_VERSION.map(|part| part.to_string()).join(".")
    }

    /// Runs the `millstream` command. `assemble` turns StableHLO text into bytecode.
    #[pyfunction]
    fn command(python: Python, arguments: Vec<OsString>, assemble: Py<PyAny>) -> u8 {
        let assembler = |text: &str| {
            let bytecode =
                Python::attach(|python| assemble.call1(python, (text,))?.extract(python));
            bytecode.map_err(|why: PyErr| why.to_string())
        };
        python.detach(|| millstream_cli::main(arguments, Some(&assembler)))
    }

    /// The text and the page that describe a serialised program. `host_ops` are those that
    /// TensorFlow would keep, each with the reason.
    #[pyfunction]
    fn explain(
        python: Python,
        program: &[u8],
        host_ops: Vec<(String, String)>,
        passes_for_cuda: bool,
    ) -> PyResult<(String, String)> {
        let explain = || {
            let program = match is_vhlo(program) {
                true => crate::pjrt::read_to_explain(program, passes_for_cuda)?,
                false => millstream_cli::read_program(program, None)?,
            };
            let mut report = millstream_cli::report(&millstream::default_device()?, &program)?;
            let on_host =
                |(op, why): &(String, String)| Fallback::of_tensorflow(&program.name, op, why);
            report.observed.fallbacks = host_ops.iter().map(on_host).collect();
            Ok((report.to_string(), report.page()))
        };
        python.detach(|| millstream::Error::catch(explain)).map_err(exception)
    }

    /// Readies the plugin for the TensorFlow that is loaded, or says why it cannot be attached.
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    #[pyfunction]
    fn prepare_tensorflow(version: &str) -> PyResult<()> {
        crate::tensorflow::load(version).map_err(super::PyRuntimeError::new_err)
    }

    /// Opens the device for TensorFlow, and says whether it is one of its own there. None, if there is
    /// no device.
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    #[pyfunction]
    fn open_for_tensorflow(python: Python, always_own_device: bool) -> PyResult<Option<bool>> {
        python
            .detach(|| crate::tensorflow::open(always_own_device))
            .map_err(super::PyRuntimeError::new_err)
    }

    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    #[pyfunction]
    fn offer_tensorflow_device(is_offered: bool) {
        crate::tensorflow::offer_device(is_offered);
    }

    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    #[pyfunction]
    fn limit_tensorflow_threads(within_an_op: usize, between_ops: usize) {
        crate::tensorflow::limit_threads(within_an_op, between_ops);
    }

    /// Takes the capsule of the eager context that has the program's functions, and keeps it alive.
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    #[pyfunction]
    fn set_tensorflow_context(capsule: Bound<PyCapsule>) -> PyResult<()> {
        static KEPT: parking_lot::Mutex<Option<Py<PyCapsule>>> = parking_lot::Mutex::new(None);
        // SAFETY: the capsule owns its name and the context, and is kept until the program has left
        // that for another.
        unsafe {
            let name = capsule.name()?.map(|name| name.as_cstr());
            crate::tensorflow::set_user_context(capsule.pointer_checked(name)?.as_ptr());
        }
        let old = KEPT.lock().replace(capsule.unbind());
        drop(old);
        Ok(())
    }

    /// What has been left to TensorFlow's CPU kernels so far.
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    #[pyfunction]
    fn tensorflow_notes() -> Vec<crate::tensorflow::Note> {
        crate::tensorflow::notes()
    }

    /// Why a serialised node would be left to TensorFlow's CPU kernel, if it would.
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    #[pyfunction]
    fn tensorflow_obstacle(node: &[u8]) -> Option<&'static str> {
        crate::tensorflow::obstacle(node)
    }

    #[pyfunction]
    fn count_fallback(python: Python) -> PyResult<()> {
        python.detach(millstream::default_device).map_err(exception)?.count_fallback();
        Ok(())
    }

    /// Tells a dump, if there is one, why a function is left to stock JAX.
    #[pyfunction]
    fn note_refusal(python: Python, function: String, reason: String) -> PyResult<()> {
        let fallback = Fallback { function, op: None, left_to: "stock JAX".into(), reason };
        python.detach(|| millstream::default_device()?.note_refusal(fallback)).map_err(exception)
    }

    #[pyfunction]
    fn trim(python: Python) -> PyResult<()> {
        python
            .detach(|| millstream::default_device().map(|device| device.trim()))
            .map_err(exception)
    }

    #[pyfunction]
    fn reset_peak(python: Python) -> PyResult<()> {
        python.detach(millstream::default_device).map_err(exception)?.reset_peak();
        Ok(())
    }

    #[pyfunction]
    fn stats(python: Python) -> PyResult<BTreeMap<&'static str, u64>> {
        let stats = python.detach(millstream::default_device).map_err(exception)?.stats();
        Ok(BTreeMap::from([
            ("compiles", stats.compiles),
            ("executions", stats.executions),
            ("fallbacks", stats.fallbacks),
            ("tuning", stats.tuning),
            ("tuned", stats.tuned),
            ("allocations", stats.allocations),
            ("bytes_in_use", stats.bytes_in_use as u64),
            ("peak_bytes", stats.peak_bytes as u64),
            ("bytes_pooled", stats.bytes_pooled as u64),
            ("bytes_limit", stats.bytes_limit as u64),
        ]))
    }
}
