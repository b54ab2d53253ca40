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
    let unusable = |why: &str| Err(millstream::Error::Unavailable(why.into()));
    let cublas = if !settings.libraries {
        unusable("libraries are turned off")
    } else if millstream_cuda::has_cublas() {
        Ok("cuBLASLt, for large products on cuda".into())
    } else {
        unusable("cuBLASLt was not found, so products on cuda are generated")
    };
    lines.push(note("cublas", cublas));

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
