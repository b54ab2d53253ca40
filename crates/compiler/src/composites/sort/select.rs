//! Finds the elements that a stable sort would put at a few ranks, without sorting.
//!
//! The key of a rank is the largest number that at most so many keys are below. It is found a few bits
//! a pass, from the top, by counting. One more pass finds which of the elements with that key it is, as
//! those may differ: the two zeros do, and NaNs. No pass writes more than a few numbers for a row.

use itertools::Itertools;
use millstream_graph::{DType, Graph, Monoid, Op};

use super::keys;
use crate::arrays::Array;

/// With more, a pass's comparisons take longer than its loads.
const BITS_OF_A_PASS: usize = 2;

/// `rows` and `ranks` are matrices with equally many rows. The comparator has one key.
pub fn select<'a>(comparator: &Graph, rows: Array<'a>, ranks: Array<'a>) -> Array<'a> {
    let keys = keys::of_comparator(comparator, &[rows]).expect("the comparator has a key")[0];
    let found = keys_at(keys, ranks);
    let positions =
        columns(found).zip(columns(ranks)).map(|(key, rank)| position_of(keys, key, rank));
    rows.take(1, Array::concatenate(&positions.collect_vec(), 1))
}

fn columns(matrix: Array<'_>) -> impl Iterator<Item = Array<'_>> {
    (0..matrix.size(1)).map(move |at| matrix.slice(1, at..at + 1))
}

/// How many are true along an axis.
fn count(flags: Array<'_>, axis: usize) -> Array<'_> {
    flags.convert(DType::I32).sum(axis)
}

fn keys_at<'a>(keys: Array<'a>, ranks: Array<'a>) -> Array<'a> {
    let (scope, dtype) = (keys.scope(), keys.dtype());
    let passes = dtype.bits() / BITS_OF_A_PASS;
    let [found] = scope.repeat(passes, [scope.full(dtype, &ranks.shape(), 0)], |pass, [known]| {
        let shift = ((-pass + (passes - 1)) * BITS_OF_A_PASS).convert(dtype);
        let unit = scope.full(dtype, &[], 1) << shift;
        let refined = columns(known).zip(columns(ranks)).map(|(known, rank)| {
            (1..1_usize << BITS_OF_A_PASS).fold(known, |best, digit| {
                let trial = known + unit * digit;
                best.except(count(keys.lt(trial), 1).le(rank), trial)
            })
        });
        [Array::concatenate(&refined.collect_vec(), 1)]
    });
    found
}

/// Counts the key in each chunk of the row, and then looks through the chunk that has the one wanted.
fn position_of<'a>(keys: Array<'a>, key: Array<'a>, rank: Array<'a>) -> Array<'a> {
    let (rows, length) = (keys.size(0), keys.size(1));
    let chunk = length.isqrt().next_power_of_two();
    let chunks = length.div_ceil(chunk);
    let in_chunks = |flags: Array<'a>| {
        let padded = flags.convert(DType::I32).pad(1, [0, chunks * chunk - length]);
        padded.reshape(&[rows, chunks, chunk]).sum(2).reshape(&[rows, chunks])
    };
    let earlier = rank - in_chunks(keys.lt(key)).sum(1);
    let (which, earlier) = locate(in_chunks(keys.eq(key)), earlier);
    // Past the row's end its last key repeats, which is after the one wanted.
    let candidates = keys.take(1, which * chunk + keys.scope().iota(DType::I32, 2, 1, chunk));
    which * chunk + locate(candidates.eq(key).convert(DType::I32), earlier).0
}

/// Given how many items each bin has: the bin of item `number`, and the item's number in that.
fn locate<'a>(sizes: Array<'a>, number: Array<'a>) -> (Array<'a>, Array<'a>) {
    let scope = sizes.scope();
    let ends = scope.add(&[sizes, scope.full(DType::I32, &[], 0)], |graph, inputs| {
        let combiner = Monoid::Add.region(DType::I32)?;
        graph.add(Op::Scan { axis: 1, reverse: false, combiner }, inputs)
    });
    let is_before = ends.le(number);
    (count(is_before, 1), number - sizes.only_if(is_before, 0).sum(1))
}
