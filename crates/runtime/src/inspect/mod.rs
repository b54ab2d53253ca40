//! Shows what the compiler did, and where the time goes.

mod dump;
mod page;
mod profile;
mod report;
mod table;
mod trace;

pub(crate) use dump::Dump;
pub use profile::Profile;
pub use report::{Entry, KernelText, Report, Source};
pub use table::{Row, Table};
pub use trace::read_trace;
pub(crate) use trace::{Trace, Track};

/// A user's text, without the characters that a terminal would act on.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c }).collect()
}
