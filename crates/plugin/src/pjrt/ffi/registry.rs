//! Looks kernels up in jaxlib's registry, which only Python can read.

use std::sync::OnceLock;

use millstream::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::frame::Stage;

/// Takes a name, and returns nothing, or a capsule or a dictionary of capsules by stage, and whether
/// they are for CUDA. Unset without JAX.
static KERNELS: OnceLock<Py<PyAny>> = OnceLock::new();

/// The address of a library's function.
#[derive(Clone, Copy)]
pub struct Function(pub usize);

pub enum Entry {
    Stages(Vec<(Stage, Function)>),
    Bare(Function),
}

pub fn find_kernels_with(kernels: Py<PyAny>) {
    KERNELS.get_or_init(|| kernels);
}

/// A kernel, and whether it is for CUDA.
pub fn find(target: &str) -> Result<Option<(Entry, bool)>> {
    let Some(kernels) = KERNELS.get() else { return Ok(None) };
    let find = |python: Python<'_>| {
        let found: Option<(Bound<PyAny>, bool)> =
            kernels.bind(python).call1((target,))?.extract()?;
        found.map(|(entry, is_for_cuda)| Ok((read(&entry)?, is_for_cuda))).transpose()
    };
    Python::attach(find).map_err(|why: PyErr| Error::Internal(why.to_string()))
}

fn read(entry: &Bound<PyAny>) -> PyResult<Entry> {
    let Ok(bundle) = entry.cast::<PyDict>() else { return function(entry).map(Entry::Bare) };
    let names = [
        ("prepare", Stage::Prepare),
        ("initialize", Stage::Initialize),
        ("execute", Stage::Execute),
    ];
    let mut stages = Vec::new();
    for (name, stage) in names {
        if let Some(capsule) = bundle.get_item(name)? {
            stages.push((stage, function(&capsule)?));
        }
    }
    Ok(Entry::Stages(stages))
}

fn function(capsule: &Bound<PyAny>) -> PyResult<Function> {
    let capsule = capsule.cast::<PyCapsule>()?;
    // SAFETY: the capsule keeps its name, which some libraries give it.
    let name = capsule.name()?.map(|name| unsafe { name.as_cstr() });
    Ok(Function(capsule.pointer_checked(name)?.as_ptr().expose_provenance()))
}
