//! `millstream devices`.

use millstream::{DeviceChoice, Settings};
use serde::Serialize;

use crate::{Context, Outcome};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Line {
    name: String,
    usable: bool,
    /// Whether `auto` picks it.
    default: bool,
    memory_bytes: Option<usize>,
    /// What it is, or why it is not usable.
    description: String,
}

pub fn main(arguments: &Arguments, context: &mut Context<'_>) -> Outcome {
    let settings = &context.settings;
    let automatic =
        millstream::open_device(&Settings { device: DeviceChoice::Auto, ..settings.clone() });
    let picked = automatic.map(|device| device.info().name.clone());
    let note = |name: &str, outcome: millstream::Result<String>| Line {
        name: name.into(),
        usable: outcome.is_ok(),
        default: false,
        memory_bytes: None,
        description: outcome.unwrap_or_else(|why| why.to_string()),
    };
    let mut lines = Vec::new();
    for (kind, found) in millstream::list_devices(settings) {
        match found {
            Ok(devices) => lines.extend(devices.into_iter().map(|info| Line {
                default: picked.as_ref() == Ok(&info.name),
                memory_bytes: info.memory_bytes,
                ..note(&info.name, Ok(info.description))
            })),
            Err(why) => lines.push(note(kind.name(), Err(why))),
        }
    }
    lines.push(note("llvm", millstream_cpu::llvm_description(settings)));

    if arguments.json {
        return context.json(&lines);
    }
    for Line { name, usable, default, memory_bytes, description } in lines {
        let gib = |bytes| format!(", {:.1} GiB", bytes as f64 / f64::from(1 << 30));
        let memory = memory_bytes.map(gib).unwrap_or_default();
        let state = if usable { "" } else { "not usable: " };
        let mark = if default { " (auto picks this)" } else { "" };
        writeln!(context.out, "{name:8}{state}{description}{memory}{mark}")?;
    }
    Ok(())
}
