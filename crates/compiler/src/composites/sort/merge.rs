//! A stable merge sort in which every element of every pass is found on its own.

use millstream_graph::DType;

use crate::arrays::Array;

/// Rows up to this length compare every pair, which takes two passes in all.
pub const SHORT_ROW: usize = 32;

/// Whether one element comes strictly before another.
pub type Before<'a, 'f> = &'f dyn Fn(&[Array<'a>], &[Array<'a>]) -> Array<'a>;

/// The first `keep` of each row once it is sorted. `before` sees the first `compared` tensors.
pub fn sort<'a>(
    rows: &[Array<'a>],
    compared: usize,
    keep: usize,
    before: Before<'a, '_>,
) -> Vec<Array<'a>> {
    if rows[0].size(1) <= SHORT_ROW {
        return take(rows, sources_by_counting(&rows[..compared], keep, before));
    }
    let (mut rows, mut run) = (rows.to_vec(), 1);
    while rows[0].size(1) > run {
        let merged = keep.min(2 * run);
        rows = take(&rows, sources_of_merge(&rows[..compared], run, merged, before));
        run = merged;
    }
    rows
}

fn take<'a>(rows: &[Array<'a>], positions: Array<'a>) -> Vec<Array<'a>> {
    rows.iter().map(|row| row.take(1, positions)).collect()
}

fn sources_by_counting<'a>(keys: &[Array<'a>], keep: usize, before: Before<'a, '_>) -> Array<'a> {
    let [own, others] =
        [2, 1].map(|axis| keys.iter().map(|key| key.with_new_axis(axis)).collect::<Vec<_>>());
    let (position, other) = (own[0].positions(1), others[0].positions(2));
    let precedes = (!before(&own, &others)).only_if(other.lt(position), before(&others, &own));
    let rank = precedes.convert(DType::I32).sum(2);
    let wanted = rank.scope().iota(DType::I32, 3, 2, keep);
    position.only_if(rank.eq(wanted), 0).sum(1).reshape(&[rank.size(0), keep])
}

/// Merges neighbouring sorted runs of `run` elements into runs of the first `merged`. The last run
/// may be shorter. Returns where each element comes from.
fn sources_of_merge<'a>(
    keys: &[Array<'a>],
    run: usize,
    merged: usize,
    before: Before<'a, '_>,
) -> Array<'a> {
    let length = keys[0].size(1);
    let count = length / (2 * run) * merged + merged.min(length % (2 * run));
    let position = keys[0].scope().iota(DType::I32, 2, 1, count);
    let (left, rank) = (position / merged * (2 * run), position % merged);
    let right = (left + run).min(length);
    let end = (right + run).min(length);
    let in_order = |left, right| !before(&take(keys, right), &take(keys, left));

    // Searches for the first element of the left run that is not among the `rank` earlier ones. Then
    // `sum` minus its position is that of the right run's.
    let sum = left + right + rank;
    let (mut next, limit) = (left.max(sum - end), right.min(left + rank));
    for bit in (0..usize::BITS - run.min(merged - 1).leading_zeros()).rev() {
        let further = next + (1 << bit);
        next = further.only_if(further.le(limit) & in_order(further - 1, sum - further), next);
    }
    let other = sum - next;
    next.only_if(other.ge(end) | next.lt(right) & in_order(next, other), other)
}
