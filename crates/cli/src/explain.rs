//! `millstream explain`.

use std::path::PathBuf;

use millstream::Device;
use millstream_compiler::Options;
use millstream_graph::Program;
use millstream_runtime::inspect::Report;

use crate::target::{Destination, Kind};
use crate::{Context, Outcome, about};

#[derive(clap::Args)]
pub struct Arguments {
    /// A program: millstream's text, StableHLO or an HLO proto
    file: PathBuf,
    /// Compile for this kind of device, which need not be present
    #[arg(long)]
    target: Option<Kind>,
    /// Also write a page with the graph and each kernel's code
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: &Arguments, context: &mut Context<'_>) -> Outcome {
    let program = context.program(&arguments.file)?;
    let destination = Destination::new(arguments.target, &context.settings)?;
    let (_, report) = destination.report(&program, Options::default(), arguments.html.is_some())?;
    if let Some(path) = &arguments.html {
        about(path, std::fs::write(path, report.page()))?;
    }
    if arguments.json { context.json(&report) } else { Ok(write!(context.out, "{report}")?) }
}

/// What a program becomes on a device, with each kernel's code.
pub fn report(device: &Device, program: &Program) -> millstream::Result<Report> {
    Ok(Destination::Device(device.clone()).report(program, Options::default(), true)?.1)
}
