//! `MILLSTREAM_DUMP`: a folder for each program, with every stage of its compilation.

use std::cell::{Cell, RefCell};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use millstream_compiler::{Options, Plan, compile};
use millstream_graph::{Graph, Program};

use super::{Profile, Report};
use crate::backend::Backend;
use crate::{Error, Result};

const MAX_NAME: usize = 60;

pub(crate) struct Dump {
    folder: PathBuf,
    report: Report,
}

impl Dump {
    /// Each file is written as soon as it can be, so a compile that fails leaves those before it.
    pub fn compile(
        root: &Path,
        program: &Program,
        backend: &dyn Backend,
        options: Options<'_>,
    ) -> Result<(Plan, Self)> {
        let folder = new_folder(root, &program.name).map_err(|why| refused(root, &why))?;
        write(&folder, "input.mill", &program.to_string())?;

        let (passes, written) = (Cell::new(0), RefCell::new(Ok(())));
        let observer = |pass: &str, graph: &Graph| {
            options.observer.inspect(|observer| observer(pass, graph));
            passes.set(passes.get() + 1);
            let name = format!("pass-{:02}-{}.mill", passes.get(), file_name(pass));
            let stage = Program { graph: graph.clone(), ..program.clone() };
            if let failed @ Err(_) = write(&folder, &name, &stage.to_string()) {
                *written.borrow_mut() = failed;
            }
        };
        let plan =
            compile(program, backend.target(), &Options { observer: Some(&observer), ..options })?;
        written.into_inner()?;

        let mut report = Report::new(&plan, &backend.info().description);
        write(&folder, "explain.txt", &report.to_string())?;
        write(&folder, "nests.txt", &report.nests())?;
        write(&folder, "plan.txt", &report.memory_plan())?;
        report.add_code(&plan, |kernel| backend.listings(kernel))?;
        report.peak_flops = backend.peak_flops();
        for (number, kernel) in report.kernels.iter().enumerate() {
            write(&folder, &format!("kernel-{number:03}.kernel"), &kernel.ir)?;
            for listing in &kernel.listings {
                write(
                    &folder,
                    &format!("kernel-{number:03}.{}", listing.extension),
                    &listing.text,
                )?;
            }
        }
        write(&folder, "index.html", &report.page())?;
        Ok((plan, Self { folder, report }))
    }

    pub fn show_times(&mut self, profile: &Profile) -> Result<()> {
        self.report.add_times(profile);
        write(&self.folder, "index.html", &self.report.page())
    }
}

/// A folder that did not exist, numbered in the order of compilation.
fn new_folder(root: &Path, name: &str) -> io::Result<PathBuf> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    fs::create_dir_all(root)?;
    loop {
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let folder = root.join(format!("{number:04}-{}", file_name(name)));
        match fs::create_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            outcome => return outcome.map(|()| folder),
        }
    }
}

/// A user's name cannot steer where a file goes.
fn file_name(name: &str) -> String {
    name.chars().take(MAX_NAME).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect()
}

fn write(folder: &Path, name: &str, text: &str) -> Result<()> {
    let path = folder.join(name);
    fs::write(&path, text).map_err(|why| refused(&path, &why))
}

fn refused(path: &Path, why: &io::Error) -> Error {
    Error::Invalid(format!("MILLSTREAM_DUMP: cannot write {}: {why}", path.display()))
}
