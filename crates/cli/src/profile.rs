//! `millstream profile`.

use std::path::PathBuf;

use millstream_runtime::inspect::read_trace;

use crate::{Context, Outcome, about};

#[derive(clap::Args)]
pub struct Arguments {
    trace: PathBuf,
    /// How many programs to list, the costliest first
    #[arg(long, default_value_t = 3)]
    programs: usize,
    /// How many kernels to list for each
    #[arg(long, default_value_t = 30)]
    top: u16,
    /// Print JSON, with every program and kernel
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: &Arguments, context: &mut Context<'_>) -> Outcome {
    let path = &arguments.trace;
    let tables = about(path, read_trace(&about(path, std::fs::read(path))?))?;
    if arguments.json {
        return context.json(&tables);
    }
    for table in tables.iter().take(arguments.programs) {
        writeln!(context.out, "{table:.0$}", arguments.top.into())?;
    }
    Ok(())
}
