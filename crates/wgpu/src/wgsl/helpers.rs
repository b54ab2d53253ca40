//! Finds the functions of `helpers.wgsl` that a shader needs.

use std::collections::BTreeMap;
use std::sync::LazyLock;

/// Each function's text, by its name.
static LIBRARY: LazyLock<BTreeMap<String, String>> = LazyLock::new(|| {
    let text = include_str!("helpers.wgsl").replace("\r\n", "\n");
    let functions = text.split("\n\n").flat_map(|text| match text.contains("BITS") {
        true => vec![text.replace("BITS", "32"), text.replace("BITS", "64")],
        false => vec![text.to_owned()],
    });
    let named = |text: String| {
        let (name, _) = text.split_once("fn ")?.1.split_once('(')?;
        Some((name.to_owned(), format!("{}\n", text.trim_end())))
    };
    functions.filter_map(named).collect()
});

#[derive(Default)]
pub struct Helpers(BTreeMap<&'static str, &'static str>);

impl Helpers {
    /// Adds a function, and those that it calls.
    pub fn add(&mut self, name: &str) {
        let (name, text) = LIBRARY.get_key_value(name).expect("the helper exists");
        if self.0.insert(name, text).is_none() {
            let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
            words.filter(|word| LIBRARY.contains_key(*word)).for_each(|word| self.add(word));
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn text(&self) -> String {
        self.0.values().copied().collect()
    }
}
