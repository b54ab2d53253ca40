//! Finds the libraries that pip installs, whose folders the system's loader does not search.

use std::path::{Path, PathBuf};

use libloading::Library;

// Where each is in NVIDIA's wheels for CUDA 13 and 12, on Linux and then on Windows.
pub const CUBLAS_LT: &[&str] = &[
    "cu13/lib/libcublasLt.so.13",
    "cublas/lib/libcublasLt.so.12",
    "cu13/bin/x86_64/cublasLt64_13.dll",
    "cublas/bin/cublasLt64_12.dll",
];
pub const CUBLAS: &[&str] = &[
    "cu13/lib/libcublas.so.13",
    "cublas/lib/libcublas.so.12",
    "cu13/bin/x86_64/cublas64_13.dll",
    "cublas/bin/cublas64_12.dll",
];
pub const CUFFT: &[&str] = &[
    "cu13/lib/libcufft.so.12",
    "cufft/lib/libcufft.so.11",
    "cu13/bin/x86_64/cufft64_12.dll",
    "cufft/bin/cufft64_11.dll",
];
pub const CUSOLVER: &[&str] = &[
    "cu13/lib/libcusolver.so.12",
    "cusolver/lib/libcusolver.so.11",
    "cu13/bin/x86_64/cusolver64_12.dll",
    "cusolver/bin/cusolver64_11.dll",
];
pub const CUSPARSE: &[&str] = &[
    "cu13/lib/libcusparse.so.12",
    "cusparse/lib/libcusparse.so.12",
    "cu13/bin/x86_64/cusparse64_12.dll",
    "cusparse/bin/cusparse64_12.dll",
];
pub const JIT_LINK: &[&str] = &[
    "cu13/lib/libnvJitLink.so.13",
    "nvjitlink/lib/libnvJitLink.so.12",
    "cu13/bin/x86_64/nvJitLink_130_0.dll",
    "nvjitlink/bin/nvJitLink_120_0.dll",
];

/// Where an `nvidia` package beside millstream's own would be.
pub fn packages() -> impl Iterator<Item = PathBuf> {
    let own = process_path::get_dylib_path().filter(|path| path.is_absolute());
    (1..=3).filter_map(move |up| Some(own.as_ref()?.ancestors().nth(up)?.join("nvidia")))
}

/// Loads the first of these files that is in an `nvidia` package beside millstream's own. Asking
/// for the library by name then finds it.
pub fn preload(files: &[&str]) {
    // It stays loaded for as long as the process lives.
    std::mem::forget(packages().find_map(|package| load_first(&package, files)));
}

/// The first of these files that is in such a package, or else that the system's loader finds.
pub fn open(files: &[&str]) -> Option<Library> {
    let names: Vec<_> = files.iter().filter_map(|file| file.rsplit('/').next()).collect();
    let installed = packages().find_map(|package| load_first(&package, files));
    installed.or_else(|| load_first(Path::new(""), &names))
}

fn load_first(package: &Path, files: &[&str]) -> Option<Library> {
    // Windows's loader wants its own separators.
    let mut paths = files.iter().map(|file| package.join(PathBuf::from_iter(file.split('/'))));
    // SAFETY: loading one of NVIDIA's libraries runs only its own initialisers.
    paths.find_map(|path| unsafe { Library::new(&path) }.ok())
}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod tests {
    use super::*;

    #[test]
    fn the_libraries_of_the_wheels_for_windows_are_found() {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let loaded = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
        let package = tempfile::tempdir().unwrap();
        let folder = package.path().join("cu13/bin/x86_64");
        std::fs::create_dir_all(&folder).unwrap();
        for (files, name) in [
            (CUBLAS_LT, "cublasLt64_13.dll"),
            (CUBLAS, "cublas64_13.dll"),
            (CUFFT, "cufft64_12.dll"),
            (CUSOLVER, "cusolver64_12.dll"),
        ] {
            assert!(load_first(package.path(), files).is_none());
            std::os::unix::fs::symlink(loaded, folder.join(name)).unwrap();
            assert!(load_first(package.path(), files).is_some());
        }
    }
}
