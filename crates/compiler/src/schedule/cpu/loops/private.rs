//! Spreads a scatter of many updates to few places over the cores: each chunk of the updates goes
//! to a private copy, and the copies are then reduced. Where the order of the updates
//! matters, the chunks depend on sizes alone.

use millstream_graph::{BinaryOp, Monoid};
use millstream_kernel::index::{Bound, Index, Var, Vars};

use crate::nest::{Combiner, Expr, Exprs, Load, Nest, Reduction, Store, Substitution, points};
use crate::schedule::{Context, div_ceil, idle_update};
use crate::target::Cpu;

const MOST_CHUNKS: i64 = 16;
/// A chunk has at least this many updates, and this many for each element of its copy.
const SHORTEST_CHUNK: i64 = 4096;
const UPDATES_AN_ELEMENT: i64 = 3;
/// Copies start at multiples of this, so that no two cores write to one pair of cache lines.
const APART_BYTES: usize = 128;

/// Nests that together do the scatter, if it is of that kind.
pub fn rewrite(nest: &Nest, cpu: &Cpu, context: &mut Context) -> Option<[Nest; 3]> {
    let scatter = nest.scatter.as_ref()?;
    let (&Combiner::Monoid(monoid), [store], Some(&slowest)) =
        (&scatter.combiner, &nest.stores[..], scatter.ordered.first())
    else {
        return None;
    };
    let (dtype, elements, updates) =
        (nest.exprs.dtype(store.value), scatter.elements as i64, points(&scatter.ordered));
    let chunks =
        (updates / SHORTEST_CHUNK).min(updates * nest.rows() / (UPDATES_AN_ELEMENT * elements));
    let rounds = dtype.is_float() && matches!(monoid, Monoid::Add | Monoid::Multiply);
    let most = if rounds { MOST_CHUNKS } else { cpu.threads as i64 };
    let chunks = chunks.min(most).min(slowest.extent / 2);
    let is_batched = nest.outer.iter().any(|&var| nest.exprs.vars(scatter.valid).contains(var));
    if chunks < 2 || is_batched || elements < 2 || dtype.accumulator() != dtype {
        return None;
    }
    let step = div_ceil(slowest.extent, chunks);
    let chunks = div_ceil(slowest.extent, step);
    let mut ids = Vars::of(&nest.vars());
    let (chunk, place) = (ids.fresh(chunks)?, ids.fresh(elements)?);
    let pitch = (elements as usize).next_multiple_of(APART_BYTES / dtype.bytes());
    let copies = context.temporary(chunks as usize * pitch * dtype.bytes());
    let identity = Expr::Constant(dtype, idle_update(monoid, dtype));

    let mut fill = Nest { outer: vec![chunk, place], ..Nest::default() };
    let in_copies = Index::from(chunk) * pitch as i64 + &place.into();
    fill.stores.push(Store {
        buffer: copies,
        index: in_copies.clone(),
        value: fill.exprs.add(identity.clone()),
    });
    fill.normalize();

    // The last chunk moves back and skips what is not its own, so that no load needs a guard.
    let within = Var { extent: step, ..slowest };
    let moved = Index::from(chunk).div(chunks - 1) * (chunks * step - slowest.extent);
    let own = Index::from(within) - &moved;
    let position = Index::from(chunk) * step + &own;
    let mut private = nest.substituted(&Substitution::from_iter([(slowest, position)]));
    let exists = private.exprs.all_within(vec![Bound::new(own, step)]);
    let spread = private.scatter.as_mut()?;
    spread.valid = private.exprs.add(Expr::Binary(BinaryOp::And, spread.valid, exists));
    spread.ordered.retain(|&var| var != chunk);
    spread.elements = chunks as usize * pitch;
    private.outer.insert(0, chunk);
    private.stores[0].buffer = copies;
    private.stores[0].index = Index::from(chunk) * pitch as i64 + &private.stores[0].index;

    let mut exprs = Exprs::default();
    let [old, part] = [(store.buffer, place.into()), (copies, in_copies)].map(|(buffer, index)| {
        exprs.add(Expr::Load(Load { buffer, dtype, index, guard: Vec::new() }.into()))
    });
    let (initial, combiner) = (vec![exprs.add(identity)], scatter.combiner.clone());
    let reduction =
        Reduction { vars: vec![chunk], operands: vec![part], initial, combiner, running: false };
    let reduce = exprs.add(Expr::Reduce(reduction.into()));
    let total = exprs.add(Expr::Reduced(reduce, 0));
    let value = exprs.add(Expr::Binary(monoid.op(), old, total));
    let stores = vec![Store { buffer: store.buffer, index: place.into(), value }];
    Some([fill, private, Nest { exprs, outer: vec![place], stores, scatter: None }])
}
