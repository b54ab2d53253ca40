//! Finds the libraries that pip installs, whose folders the system's loader does not search.

/// Loads the first of these files that is in an `nvidia` package beside millstream's own. Asking
/// for the library by name then finds it.
pub fn preload(files: &[&str]) {
    let Some(own) = process_path::get_dylib_path().filter(|path| path.is_absolute()) else {
        return;
    };
    let packages = own.ancestors().skip(1).take(3).map(|folder| folder.join("nvidia"));
    let candidates = packages.flat_map(|package| files.iter().map(move |file| package.join(file)));
    // SAFETY: loading one of NVIDIA's libraries runs only its own initialisers.
    let mut loaded = candidates.filter_map(|path| unsafe { libloading::Library::new(&path) }.ok());
    // It stays loaded for as long as the process lives.
    std::mem::forget(loaded.next());
}
