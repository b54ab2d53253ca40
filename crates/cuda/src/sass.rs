//! Shows the machine code that NVIDIA's own tools make of PTX, where they are installed.

use std::env::consts::EXE_SUFFIX;
use std::path::Path;
use std::process::Command;

use crate::libraries::packages;

/// `None` unless `ptxas` and `nvdisasm` are both found, and know the PTX's target.
pub fn disassemble(ptx: &str) -> Option<String> {
    let target = ptx.lines().find_map(|line| line.strip_prefix(".target "))?;
    let folder = tempfile::tempdir().ok()?;
    std::fs::write(folder.path().join("kernel.ptx"), ptx).ok()?;
    run("ptxas", &["-arch", target, "-o", "kernel.cubin", "kernel.ptx"], folder.path())?;
    run("nvdisasm", &["--print-code", "kernel.cubin"], folder.path())
}

/// What a tool prints. pip's copy is tried before the one on the `PATH`.
fn run(tool: &str, arguments: &[&str], folder: &Path) -> Option<String> {
    let packaged = packages().map(|package| package.join(format!("cu13/bin/{tool}{EXE_SUFFIX}")));
    let attempt = |path| Command::new(path).args(arguments).current_dir(folder).output().ok();
    let output =
        packaged.chain([tool.into()]).filter_map(attempt).find(|it| it.status.success())?;
    String::from_utf8(output.stdout).ok()
}
