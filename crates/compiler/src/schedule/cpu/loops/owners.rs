//! Spreads a scatter of wide rows over the cores: each owns a range of the places, looks at every update,
//! and applies only its own. A place takes its updates in the same order however many owners there are.

use millstream_graph::BinaryOp;
use millstream_kernel::index::{Bound, Index, Vars};

use crate::nest::{Expr, Nest, points};
use crate::schedule::destinations::Destinations;
use crate::schedule::div_ceil;
use crate::target::Cpu;

/// A narrower row is applied in less time than it takes to mispredict whose it is.
const NARROWEST_BYTES: i64 = 256;
/// With fewer places, the updates would be spread too unevenly.
const FEWEST_PLACES: i64 = 256;
const BYTES_AN_OWNER: i64 = 1 << 18;

pub fn suit(nest: &Nest) -> bool {
    let Some(scatter) = &nest.scatter else { return false };
    let places = Destinations::of(nest, scatter);
    row_bytes(nest) >= NARROWEST_BYTES
        && places.count() >= FEWEST_PLACES
        && places.stride >= nest.rows()
        && !nest.exprs.vars(scatter.valid).union(places.key.vars()).meets(Vars::of(&nest.outer))
}

fn row_bytes(nest: &Nest) -> i64 {
    nest.rows() * nest.exprs.dtype(nest.stores[0].value).bytes() as i64
}

/// The same scatter with a variable for the owners, unless one would do.
pub fn rewrite(nest: &Nest, cpu: &Cpu) -> Option<Nest> {
    let (scatter, mut owned) = (nest.scatter.as_ref()?, nest.clone());
    let places = Destinations::of(nest, scatter);
    let worthwhile = row_bytes(nest).saturating_mul(points(&scatter.ordered)) / BYTES_AN_OWNER;
    let owners = Some(worthwhile.min(cpu.threads as i64)).filter(|&owners| owners > 1)?;
    let (owner, each) = (Vars::of(&nest.vars()).fresh(owners)?, div_ceil(places.count(), owners));
    let is_own = Bound::new(places.key - &(Index::from(owner) * each), each);
    let is_own = owned.exprs.all_within(vec![is_own]);
    owned.scatter.as_mut()?.valid =
        owned.exprs.add(Expr::Binary(BinaryOp::And, scatter.valid, is_own));
    owned.outer.insert(0, owner);
    Some(owned)
}
