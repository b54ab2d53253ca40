//! Fills whole vectors with the short rows of a pointwise nest, each vector starting where the last ended.
//!
//! Rows and vectors line up again after a few of each. That block is written out, so that each of its
//! vectors knows which lanes belong to which row and column, and what differs only by row or only by
//! column is one load and a shuffle. The rows that fill no block get a nest of their own.

use millstream_kernel::index::{Index, Var, Vars, gcd};

use super::vectors::register_lanes;
use crate::nest::{Nest, Substitution};
use crate::target::Cpu;

/// The most expressions in a block, beyond which its code takes too long to compile.
const LARGEST_BLOCK: i64 = 256;
const FEWEST_BLOCKS: i64 = 8;

/// Nests that together do this one's work, if its stores run on from row to row.
pub fn rewrite(nest: &Nest, cpu: &Cpu) -> Option<Vec<Nest>> {
    let ([slower @ .., rows, columns], lanes) = (&nest.outer[..], register_lanes(nest, cpu)) else {
        return None;
    };
    let (rows, columns, width) = (*rows, *columns, columns.extent);
    let common = gcd(lanes, width);
    let (height, vectors) = (lanes / common, width / common);
    let runs_on =
        |index: &Index| [rows, columns].map(|it| index.stride(it)) == [width, 1].map(Some);
    let suits = width < lanes
        && rows.extent >= FEWEST_BLOCKS * height
        && vectors * nest.exprs.len() as i64 <= LARGEST_BLOCK
        && nest.is_pointwise()
        && nest.stores.iter().all(|store| runs_on(&store.index));
    suits.then_some(())?;

    let mut ids = Vars::of(&nest.vars());
    let (vector, lane) = (ids.fresh(vectors)?, ids.fresh(lanes)?);
    let block = Var { extent: rows.extent / height, ..rows };
    let element = Index::row_major(&[vector, lane]);
    let row = Index::from(block) * height + &element.div(width);
    let mut blocks =
        nest.substituted(&Substitution::from_iter([(rows, row), (columns, element.rem(width))]));
    blocks.unroll(vector);
    blocks.outer = [slower, &[block, lane]].concat();

    let left = Var { extent: rows.extent % height, ..rows };
    let rest = (left.extent > 0).then(|| {
        let row = Index::from(left) + block.extent * height;
        nest.substituted(&Substitution::from_iter([(rows, row)]))
    });
    Some([blocks].into_iter().chain(rest).collect())
}
