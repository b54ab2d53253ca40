//! Finds the libraries that pip installs, whose folders the system's loader does not search.

use std::path::PathBuf;

/// Where an `nvidia` package beside millstream's own would be.
pub fn packages() -> impl Iterator<Item = PathBuf> {
    let own = process_path::get_dylib_path().filter(|path| path.is_absolute());
    (1..=3).filter_map(move |up| Some(own.as_ref()?.ancestors().nth(up)?.join("nvidia")))
}

/// Loads the first of these files that is in an `nvidia` package beside millstream's own. Asking
/// for the library by name then finds it.
pub fn preload(files: &[&str]) {
    let candidates =
        packages().flat_map(|package| files.iter().map(move |file| package.join(file)));
    // SAFETY: loading one of NVIDIA's libraries runs only its own initialisers.
    let mut loaded = candidates.filter_map(|path| unsafe { libloading::Library::new(&path) }.ok());
    // It stays loaded for as long as the process lives.
    std::mem::forget(loaded.next());
}
