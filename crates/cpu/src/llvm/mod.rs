//! Finds and loads LLVM, once a kernel turns out not to be cached.

mod api;
#[cfg(target_os = "linux")]
mod pages;

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use millstream_runtime::{Error, Result, Settings};
use parking_lot::Mutex;

use self::api::{Api, Handle};
use crate::Isa;

static PACKAGED_PATH: OnceLock<PathBuf> = OnceLock::new();

/// Names the library to use unless `MILLSTREAM_LLVM` names another: llvmlite's, under pip.
/// Only the first call counts.
pub fn set_llvm_path(path: PathBuf) {
    PACKAGED_PATH.get_or_init(|| path);
}

/// Loads LLVM, and says which it is.
pub fn llvm_description(settings: &Settings) -> Result<String> {
    let llvm = Llvm::get(path(settings).as_deref())?;
    Ok(format!("LLVM {} at {}", llvm.api.major_version, llvm.path.display()))
}

/// The library that would be loaded.
pub(crate) fn path(settings: &Settings) -> Option<PathBuf> {
    settings.llvm.clone().or_else(|| PACKAGED_PATH.get().cloned()).or_else(in_toolchain)
}

/// The largest file with the name, since the others are linker scripts and links.
fn in_toolchain() -> Option<PathBuf> {
    let files = Path::new(env!("RUST_SYSROOT")).join("lib").read_dir().ok()?.flatten();
    files
        .filter(|file| file.file_name().to_string_lossy().starts_with("libLLVM"))
        .max_by_key(|file| file.metadata().map_or(0, |metadata| metadata.len()))
        .map(|file| file.path())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Output {
    Object,
    /// For a user's IR, which may be wrong.
    VerifiedObject,
    Assembly,
}

pub(crate) struct Llvm {
    path: PathBuf,
    api: Api,
    /// Target machines that no thread is using. They are slow to make, so they are kept.
    idle: Mutex<Vec<Machine>>,
}

struct Machine {
    isa: Isa,
    handle: Handle,
}

// SAFETY: a target machine is not tied to a thread.
unsafe impl Send for Machine {}

impl Llvm {
    /// A library stays loaded once it is, since LLVM cannot be unloaded safely.
    pub fn get(path: Option<&Path>) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<&Llvm>> = Mutex::new(Vec::new());
        const ADVICE: &str = "install llvmlite, or set MILLSTREAM_LLVM to the path of a libLLVM";
        let path = path.ok_or_else(|| Error::Unavailable(format!("found no LLVM: {ADVICE}")))?;
        let mut loaded = LOADED.lock();
        if let Some(llvm) = loaded.iter().find(|llvm| llvm.path == path) {
            return Ok(llvm);
        }
        // SAFETY: the user or the toolchain names the library. Its symbols stay local to it.
        let api = unsafe {
            libloading::Library::new(path)
                .map_err(|error| std::error::Error::source(&error).unwrap_or(&error).to_string())
                .and_then(|library| Api::new(Box::leak(Box::new(library))))
        };
        let api = api.map_err(|why| {
            Error::Unavailable(format!("cannot use {} as LLVM ({why}): {ADVICE}", path.display()))
        })?;
        let llvm = Box::leak(Box::new(Self { path: path.into(), api, idle: Mutex::default() }));
        loaded.push(llvm);
        Ok(llvm)
    }

    /// Runs the code generator alone, on IR that needs no optimising.
    pub fn compile(&self, isa: Isa, module: String, output: Output) -> Result<Vec<u8>> {
        const LEVEL: i32 = 1;
        let failed = |why| match output {
            Output::VerifiedObject => Error::Invalid(why),
            _ => Error::Internal(format!("LLVM failed: {why}")),
        };
        let module = CString::new(module).expect("the emitter prints no NUL");
        let idle = self.idle.lock().extract_if(.., |machine| machine.isa == isa).next();
        let handle = match idle {
            Some(machine) => machine.handle,
            None => {
                self.api.create_machine(isa.triple(), isa.processor(), LEVEL).map_err(failed)?
            }
        };
        // SAFETY: the machine is out of the idle list, so only this thread has it.
        let compiled = unsafe { self.api.compile(handle, &module, output) };
        self.idle.lock().push(Machine { isa, handle });
        compiled.map_err(failed)
    }
}
