//! The `.mill` text form, which `Display` prints and `FromStr` reads back bit for bit.
//!
//! `docs/text-format.md` describes it.

mod attributes;
mod literal;
mod parse;
mod print;

pub use parse::ParseError;

/// The first line is `mill` and this number.
const VERSION: usize = 1;

#[cfg(test)]
mod tests;
