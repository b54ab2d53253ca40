//! `millstream gdeflate`.

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use millstream::gdeflate::{MAX_LEVEL, file};
use millstream::open_device;

use crate::{Context, Outcome, about};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Write a file as a DirectStorage tile stream
    Compress {
        #[command(flatten)]
        files: Files,
        /// From 0, which only stores, to 12, which is smallest and slowest
        #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u8).range(..=i64::from(MAX_LEVEL)))]
        level: u8,
    },
    /// Decode a tile stream on the device
    Decompress(Files),
}

#[derive(clap::Args)]
pub struct Files {
    #[arg(value_name = "IN")]
    input: PathBuf,
    #[arg(value_name = "OUT")]
    output: PathBuf,
}

pub fn main(action: &Action, context: &mut Context<'_>) -> Outcome {
    let (Action::Compress { files, .. } | Action::Decompress(files)) = action;
    let Files { input, output } = files;
    let from = about(input, File::open(input))?;
    let metadata = about(input, from.metadata())?;
    let style =
        ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    let bar = ProgressBar::new(metadata.len()).with_style(style.expect("the template is valid"));
    let from = bar.with_finish(ProgressFinish::AndClear).wrap_read(from);

    write_whole(output, |to| {
        let outcome = match *action {
            Action::Compress { .. } if !metadata.is_file() => {
                return about(input, Err("only a regular file can be compressed"));
            }
            Action::Compress { level, .. } => {
                file::compress(from, metadata.len(), to, level, context.settings.threads)
            }
            Action::Decompress(_) => file::decompress(&open_device(&context.settings)?, from, to),
        };
        match outcome {
            Err(file::Error::Device(error)) => Err(error.into()),
            Err(file::Error::Write(_)) => about(output, outcome),
            _ => about(input, outcome),
        }
    })
}

/// Replaces a file only once all of it has been written. A pipe or a device is written as it is.
fn write_whole(path: &Path, write: impl FnOnce(BufWriter<&File>) -> Outcome) -> Outcome {
    let old = path.metadata().ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return write(BufWriter::new(&about(path, File::options().write(true).open(path))?));
    }
    // A link keeps pointing to the file.
    let target = about(path, path.canonicalize().or_else(|_| std::path::absolute(path)))?;
    let folder = target.parent().unwrap_or(&target);
    let create = |name: &Path| File::create_new(name);
    let temporary =
        about(path, tempfile::Builder::new().prefix(".millstream").make_in(folder, create))?;
    if let Some(old) = old {
        about(path, temporary.as_file().set_permissions(old.permissions()))?;
    }
    write(BufWriter::new(temporary.as_file()))?;
    about(path, temporary.persist(&target)).map(drop)
}
