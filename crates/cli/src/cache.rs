//! `millstream cache`.

use millstream_runtime::cache::DiskCache;
use serde_json::json;

use crate::{Context, Outcome, about};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(default_value = "show")]
    action: Action,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Action {
    Show,
    Clear,
}

pub fn main(arguments: &Arguments, context: &mut Context<'_>) -> Outcome {
    let Some(folder) = context.settings.cache.clone() else {
        return match arguments.json {
            true => context.json(&json!({ "folder": null })),
            false => Ok(writeln!(context.out, "The disk cache is off.")?),
        };
    };
    if arguments.action == Action::Clear {
        about(&folder, DiskCache::shrink(&folder, 0))?;
    }
    let usage = about(&folder, DiskCache::usage(&folder))?;
    if arguments.json {
        return context.json(&json!({
            "folder": folder.to_string_lossy(),
            "entries": usage.entries,
            "bytes": usage.bytes,
            "limit_bytes": usage.limit_bytes,
        }));
    }
    let [used, limit] =
        [usage.bytes, usage.limit_bytes].map(|bytes| bytes as f64 / f64::from(1 << 20));
    let (folder, entries) = (folder.display(), usage.entries);
    Ok(writeln!(context.out, "{folder}: {entries} entries, {used:.1} of {limit} MiB")?)
}
