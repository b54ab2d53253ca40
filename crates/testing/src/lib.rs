//! Random programs, checked against the reference interpreter.
//!
//! ```
//! use millstream_testing::{Profile, Tolerance, fuzz, reference};
//!
//! // The subject would compile and run the program, or interpret it after a pass.
//! let profile = Profile::default();
//! let failures = fuzz(0..3, &profile, Tolerance::default(), |program, arguments| {
//!     reference(&program.graph, arguments)
//! });
//! assert_eq!(failures.count(), 0);
//! ```

#![forbid(unsafe_code)]

mod case;
mod compare;
#[cfg(feature = "device")]
mod device;
mod generate;
mod mutate;
mod noise;
mod shrink;

use std::fmt::Display;

pub use case::{Case, random_literal};
pub use compare::{Fault, Tolerance, compare, reference};
#[cfg(feature = "device")]
pub use device::{check_tunable_bits, run_on_device, run_with, skip, take_rank, tolerance_of};
pub use generate::{Profile, generate};
use millstream_graph::{Literal, Program};
pub use mutate::{check_accepted, damaged_bytes, with_edge_numbers, with_larger_sizes};
pub use shrink::shrink;

/// The most elements of a program, on average, that may be excused.
const MOST_EXCUSED: f64 = 0.005;

/// Runs the program of each seed on `subject`. Each failure comes as the text of a small test case.
/// It is one more if too many elements were excused, beyond one program's worth.
pub fn fuzz<E: Display>(
    seeds: impl IntoIterator<Item = u64>,
    profile: &Profile,
    tolerance: Tolerance,
    subject: impl Fn(&Program, &[Literal]) -> Result<Vec<Literal>, E>,
) -> impl Iterator<Item = String> {
    let (mut programs, mut excused) = (0.0, 0.0);
    seeds.into_iter().map(Some).chain([None]).filter_map(move |seed| {
        let Some(seed) = seed else {
            let count = format!("// {:.3}% of elements were excused", 100.0 * excused / programs);
            eprintln!("{count}");
            return (excused > 1.0 + MOST_EXCUSED * programs).then_some(count);
        };
        let case = generate(seed, profile);
        programs += 1.0;
        let fault = case.check(tolerance, &subject).map(|share| excused += share).err()?;
        let (case, fault) = shrink(case, fault, |case| case.check(tolerance, &subject).err());
        Some(format!("// {}\n{case}", fault.to_string().replace('\n', "\n// ")))
    })
}

#[cfg(test)]
mod tests;
