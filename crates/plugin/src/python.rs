//! The extension module `millstream._native`.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

fn exception(error: millstream::Error) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}

#[pymodule(name = "_native")]
mod native {
    use std::collections::BTreeMap;
    use std::path::PathBuf;

    use millstream::{DeviceChoice, Settings};
    use pyo3::prelude::*;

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
        Settings::from_env().is_ok_and(|settings| settings.device == DeviceChoice::Off)
    }

    #[pyfunction]
    fn stats(python: Python) -> PyResult<BTreeMap<&'static str, u64>> {
        let stats = python.detach(millstream::default_device).map_err(exception)?.stats();
        Ok(BTreeMap::from([
            ("compiles", stats.compiles),
            ("executions", stats.executions),
            ("allocations", stats.allocations),
            ("bytes_in_use", stats.bytes_in_use as u64),
            ("peak_bytes", stats.peak_bytes as u64),
            ("bytes_pooled", stats.bytes_pooled as u64),
            ("bytes_limit", stats.bytes_limit as u64),
        ]))
    }
}
