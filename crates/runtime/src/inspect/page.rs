//! A report as one HTML page that needs no other file.

use std::collections::BTreeMap;
use std::fs;

use itertools::Itertools;
use serde_json::json;

use super::Report;

const MAX_SOURCE_BYTES: u64 = 4 << 20;

impl Report {
    pub fn page(&self) -> String {
        let data = json!({ "report": self, "lines": self.source_lines() });
        // With no "<" left in the data, no name can end the element that holds it.
        let data = data.to_string().replace('<', "\\u003c");
        format!(
            include_str!("page.html"),
            style = include_str!("page.css"),
            script = include_str!("page.js"),
            data = data
        )
    }

    /// The text of each line that an op came from, by file and number.
    fn source_lines(&self) -> BTreeMap<&str, BTreeMap<u32, String>> {
        let sources = self.commands.iter().flat_map(|entry| &entry.sources);
        let places = sources.filter_map(|source| source.place.as_ref());
        let by_file = places.map(|(file, line)| (file.as_str(), *line)).into_group_map();
        let read = |(file, wanted): (_, Vec<u32>)| {
            let text = python_source(file)?;
            let lines = text.lines().collect_vec();
            let line = |number: u32| {
                Some((number, lines.get(number.checked_sub(1)? as usize)?.trim().into()))
            };
            Some((file, wanted.into_iter().filter_map(line).collect()))
        };
        by_file.into_iter().filter_map(read).collect()
    }
}

/// A program may name any file, and only Python's belong in a page that is passed around.
fn python_source(path: &str) -> Option<String> {
    let metadata = fs::metadata(path).ok()?;
    let wanted = path.ends_with(".py") && metadata.is_file() && metadata.len() <= MAX_SOURCE_BYTES;
    wanted.then(|| fs::read_to_string(path).ok())?
}
