//! Changes valid inputs a little, to reach the checks of what reads them.

use fastrand::Rng;
use itertools::Itertools;
use millstream_graph::Program;

const EDGES: [&str; 9] = [
    "0",
    "1",
    "-1",
    "65",
    "4294967296",
    "72057594037927936",
    "9223372036854775807",
    "-9223372036854775808",
    "18446744073709551615",
];

/// A few bytes changed, dropped or repeated.
pub fn damaged_bytes(rng: &mut Rng, original: &[u8]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..rng.u8(1..4) {
        let at = rng.usize(..bytes.len());
        let span = at..bytes.len().min(at + rng.usize(1..16));
        match rng.u8(..8) {
            0 if span.len() < bytes.len() => drop(bytes.drain(span)),
            1 => drop(bytes.splice(at..at, bytes[span].to_vec())),
            2 => bytes[span].fill(0xff),
            3 => bytes[at] = rng.u8(..8),
            4 => bytes[at] = bytes[rng.usize(..bytes.len())],
            _ => bytes[at] ^= 1 << rng.u8(..8),
        }
    }
    bytes
}

/// The program's text with no result types, which would refuse any change of shape, cut into words.
fn words(program: &Program) -> Vec<String> {
    let text = program.to_string();
    let text = text.lines().map(|line| line.split(" -> ").next().unwrap_or(line)).join("\n");
    let runs = text.chars().chunk_by(|c| c.is_alphanumeric() || "%._".contains(*c));
    runs.into_iter().map(|(_, run)| run.collect()).collect()
}

/// The program's text, with a number or two at the edge of some range.
pub fn with_edge_numbers(rng: &mut Rng, program: &Program) -> String {
    let mut words = words(program);
    let numbers = words.iter().positions(|word| word.parse::<u64>().is_ok()).skip(2).collect_vec();
    for at in (0..rng.u8(1..3)).filter_map(|_| rng.choice(&numbers)).collect_vec() {
        words[*at] = EDGES[rng.usize(..EDGES.len())].into();
    }
    words.concat()
}

/// The program with some of its sizes made huge wherever they stand, if that is still a program.
pub fn with_larger_sizes(program: &Program, seed: u64) -> Option<Program> {
    let (mut rng, words) = (Rng::with_seed(seed), words(program));
    let shapes = program.graph.nodes().iter().flat_map(|node| &node.types).flat_map(|ty| &ty.shape);
    let sizes = shapes.filter(|&&size| size > 4).map(usize::to_string).unique().collect_vec();
    let attempt = |_| {
        let mut words = words.clone();
        for _ in 0..rng.u8(1..4) {
            let old = rng.choice(&sizes)?;
            let new = (old.parse::<u64>().ok()? << rng.u8(10..44)).to_string();
            words.iter_mut().filter(|word| *word == old).for_each(|word| word.clone_from(&new));
        }
        words.concat().parse().ok()
    };
    (0..20).find_map(attempt)
}

/// What any reader promises: a program that it accepts is valid, and survives the text form.
///
/// # Panics
/// If that is not so.
pub fn check_accepted<E>(read: Result<Program, E>) -> bool {
    let Ok(program) = read else { return false };
    assert_eq!(program.verify(), Ok(()));
    assert!(program.to_string().parse::<Program>().as_ref() == Ok(&program), "{program}");
    true
}
