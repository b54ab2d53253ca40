//! Removes a buffer where its readers can compute its values for less than it costs to move them:
//! rematerialisation, within one region.
//!
//! A stored value is turned into a formula over what its nest loads, and written into every reader. That is
//! kept only if the estimates of all the nests together fall, and no update in place is lost. A value has
//! the same bits in each place, as the graph's roundings are fixed by then.
//!
//! Reductions are never computed again, and the operands of products and scatters stay plain loads.

use itertools::Itertools;
use millstream_graph::{BinaryOp, Comparison, DType, Direction};
use millstream_kernel::index::{Atom, Bound, Index, Var};
use rustc_hash::FxHashMap;

use super::align::{dense_extent, solve};
use super::cost::cost;
use super::tangles::is_tangled_by;
use super::{NEST_LIMIT, Rules};
use crate::dag::users;
use crate::nest::{BufferId, Expr, ExprId, Exprs, Load, Nest, Store, Substitution, by_stride};
use crate::step::{Step, Work, nest_can_overwrite};

/// A buffer with more readers than this is kept.
const READERS: usize = 8;

/// The most that a value may cost to compute from a source that is stored in its place.
const CHEAP: i64 = 4;

/// A stored value as an expression with no reduction in it.
struct Formula {
    buffer: BufferId,
    index: Index,
    exprs: Exprs,
    value: ExprId,
}

/// Says whether it changed anything. Nests may be left with no stores.
pub fn recompute(steps: &mut [Step], rules: &Rules) -> bool {
    let (mut readers, mut changed) = (users(steps, Step::reads), false);
    for writer in (0..steps.len()).rev() {
        let Some(nest) = steps[writer].nest().filter(|nest| nest.scatter.is_none()) else {
            continue;
        };
        let stored = nest.stores.iter().sorted_by_key(|store| store.value).rev();
        for buffer in stored.map(|store| store.buffer).collect_vec() {
            changed |= try_to_remove(steps, writer, buffer, &mut readers, rules)
                .or_else(|| try_to_share_a_source(steps, writer, buffer, &mut readers, rules))
                .or_else(|| try_the_positive_part(steps, writer, buffer, &mut readers, rules))
                .is_some();
        }
    }
    changed
}

type Readers = FxHashMap<BufferId, Vec<usize>>;

/// The steps that read a buffer, if all of them could compute its values instead.
fn willing_readers(
    steps: &[Step],
    buffer: BufferId,
    readers: &Readers,
    rules: &Rules,
) -> Option<Vec<usize>> {
    let is_fixed =
        [&rules.outputs, &rules.updated, &rules.updates].iter().any(|set| set.contains(&buffer));
    let users = readers.get(&buffer).filter(|users| !is_fixed && users.len() <= READERS)?;
    let is_willing = |&user: &usize| steps[user].nest().is_some_and(|nest| accepts(nest, buffer));
    users.iter().all(is_willing).then(|| users.clone())
}

/// Where two stored values are cheap functions of one that is not stored, as an activation's
/// residuals are, stores that source in the other's buffer and removes this one.
fn try_to_share_a_source(
    steps: &mut [Step],
    writer: usize,
    buffer: BufferId,
    readers: &mut Readers,
    rules: &Rules,
) -> Option<()> {
    let producer = steps[writer].nest().filter(|_| steps[writer].updates.is_empty())?;
    let own = producer.stores.iter().find(|store| store.buffer == buffer)?;
    let source = cheap_source(producer, own.value)?;
    let is_sibling = |other: &&Store| {
        (other.buffer != buffer && other.index == own.index)
            && cheap_source(producer, other.value) == Some(source)
    };
    let sibling = producer.stores.iter().find(is_sibling)?.clone();
    let users = willing_readers(steps, sibling.buffer, readers, rules)?;

    // The sibling's formula, as if the source were stored in the buffer that is to go.
    let with_source = |place: BufferId| {
        let mut nest = producer.clone();
        nest.stores.iter_mut().filter(|it| it.buffer == place).for_each(|it| it.value = source);
        nest
    };
    let mut formula = formula(&with_source(buffer), sibling.buffer, rules)?;
    let store = Store { value: formula.value, ..sibling.clone() };
    let moved = Nest { exprs: formula.exprs, stores: vec![store], ..Nest::default() }
        .with_buffers(|id| if id == buffer { sibling.buffer } else { id });
    (formula.value, formula.exprs) = (moved.stores[0].value, moved.exprs);

    let mut changes = vec![(writer, with_source(sibling.buffer).pruned())];
    for user in users {
        changes.push((user, inline(steps[user].nest()?, &formula)?));
    }
    let swap = |steps: &mut [Step], (position, work): (usize, Work)| {
        (position, std::mem::replace(&mut steps[position].work, work))
    };
    let changes = changes.into_iter().map(|(position, nest)| (position, Work::Nest(nest)));
    let originals = changes.map(|change| swap(steps, change)).collect_vec();
    try_to_remove(steps, writer, buffer, readers, rules).or_else(|| {
        originals.into_iter().for_each(|original| _ = swap(steps, original));
        None
    })
}

/// The value, not stored and of the same type, from which one is computed with a few constants.
fn cheap_source(nest: &Nest, value: ExprId) -> Option<ExprId> {
    let exprs = &nest.exprs;
    let varying = exprs[value].children().into_iter().filter(|&id| !exprs.vars(id).is_empty());
    let source = varying.unique().exactly_one().ok()?;
    let is_constant = |id: ExprId| id == source || matches!(exprs[id], Expr::Constant(..));
    let suits = matches!(exprs[value], Expr::Unary(..) | Expr::Binary(..) | Expr::Fma(..))
        && exprs[value].cost() <= CHEAP
        && exprs[value].children().into_iter().all(is_constant)
        && exprs.dtype(source) == exprs.dtype(value)
        && nest.stores.iter().all(|store| store.value != source);
    suits.then_some(source)
}

/// Where a value is stored beside its positive part, as a ReLU's input is, readers that only ask
/// whether it is positive can ask that of the other.
fn try_the_positive_part(
    steps: &mut [Step],
    writer: usize,
    buffer: BufferId,
    readers: &mut Readers,
    rules: &Rules,
) -> Option<()> {
    let producer = steps[writer].nest()?;
    let own = producer.stores.iter().filter(|it| it.buffer == buffer).exactly_one().ok()?;
    let is_part = |other: &&Store| {
        matches!(producer.exprs[other.value], Expr::Binary(BinaryOp::Maximum, value, zero)
            if value == own.value && is_zero(&producer.exprs, zero))
            && other.index == own.index
            && [buffer, other.buffer].iter().all(|&id| is_whole(producer, own, id, rules))
            && !rules.updated.contains(&other.buffer)
    };
    let part = producer.stores.iter().find(is_part)?.buffer;
    let (users, dtype) =
        (willing_readers(steps, buffer, readers, rules)?, producer.exprs.dtype(own.value));
    let asks_for_signs = |&user: &usize| {
        steps[user].nest().is_some_and(|nest| only_asks_for_signs(nest, buffer, dtype))
    };
    users.iter().all(asks_for_signs).then_some(())?;

    let mut shrunk = producer.clone();
    shrunk.stores.retain(|store| store.buffer != buffer);
    for user in users {
        let nest = steps[user].nest()?.with_buffers(|id| if id == buffer { part } else { id });
        replace(steps, user, nest, readers);
    }
    steps[writer].work = Work::Nest(shrunk);
    Some(())
}

fn is_zero(exprs: &Exprs, id: ExprId) -> bool {
    matches!(exprs[id], Expr::Constant(dtype, 0) if dtype.is_float() && dtype.bits() >= 16)
}

fn only_asks_for_signs(nest: &Nest, buffer: BufferId, dtype: DType) -> bool {
    let exprs = &nest.exprs;
    let is_value = |id: ExprId| matches!(&exprs[id], Expr::Load(load) if load.buffer == buffer);
    let is_harmless = |expr: &Expr| match *expr {
        Expr::Compare(Comparison { direction: Direction::Gt, total_order: false }, value, zero)
            if is_zero(exprs, zero) && exprs.dtype(value) == dtype =>
        {
            true
        }
        _ => !expr.children().into_iter().any(is_value),
    };
    exprs.iter().all(|(_, expr)| is_harmless(expr)) && !nest.roots().into_iter().any(is_value)
}

/// Whether the store would fill this buffer.
fn is_whole(nest: &Nest, store: &Store, buffer: BufferId, rules: &Rules) -> bool {
    let bytes = nest.exprs.dtype(store.value).bytes() as i64;
    dense_extent(&store.index).map(|extent| extent * bytes)
        == Some(rules.buffers.bytes(buffer) as i64)
}

fn replace(steps: &mut [Step], position: usize, nest: Nest, readers: &mut Readers) {
    let step = &mut steps[position];
    for read in step.reads() {
        readers.entry(read).or_default().retain(|&reader| reader != position);
    }
    step.work = Work::Nest(nest);
    step.reads().into_iter().for_each(|read| readers.entry(read).or_default().push(position));
}

fn try_to_remove(
    steps: &mut [Step],
    writer: usize,
    buffer: BufferId,
    readers: &mut Readers,
    rules: &Rules,
) -> Option<()> {
    let users = willing_readers(steps, buffer, readers, rules)?;
    let producer = steps[writer].nest()?;
    let formula = formula(producer, buffer, rules)?;

    let mut shrunk = producer.clone();
    shrunk.stores.retain(|store| store.buffer != buffer);
    shrunk.prune();
    let mut saving = cost(producer, rules) - cost(&shrunk, rules);
    let mut changes = vec![(writer, shrunk)];
    for user in users {
        let before = steps[user].nest()?;
        let after = inline(before, &formula)?;
        let in_place =
            |update: &crate::step::Update| nest_can_overwrite(&after, update.old, update.new);
        let buffers = after.loads().map(|load| load.buffer).unique().count() + after.stores.len();
        let fits = after.exprs.len() <= NEST_LIMIT
            && buffers < rules.machine.max_buffers()
            && !is_tangled_by(before, &after);
        (fits && steps[user].updates.iter().all(in_place)).then_some(())?;
        saving += cost(before, rules) - cost(&after, rules);
        changes.push((user, after));
    }
    (saving > 0.0).then_some(())?;

    let origins = steps[writer].origins.clone();
    for (position, nest) in changes {
        if position != writer && steps[position].origins.len() < NEST_LIMIT {
            steps[position].origins.extend_from_slice(&origins);
        }
        replace(steps, position, nest, readers);
    }
    Some(())
}

/// Scatters and the operands of products stay plain loads.
fn accepts(nest: &Nest, buffer: BufferId) -> bool {
    let loads_it =
        |id: &ExprId| matches!(&nest.exprs[*id], Expr::Load(load) if load.buffer == buffer);
    match nest.contraction() {
        Some(product) => {
            !nest.exprs.needed(&[product.lhs, product.rhs], |_| false).iter().any(loads_it)
        }
        None => nest.scatter.is_none(),
    }
}

/// The buffer's value, from what the producer loads and from the other values that it stores.
fn formula(producer: &Nest, buffer: BufferId, rules: &Rules) -> Option<Formula> {
    let is_whole = |store: &Store| is_whole(producer, store, store.buffer, rules);
    let store = producer
        .stores
        .iter()
        .find(|store| store.buffer == buffer)
        .filter(|store| is_whole(store))?;
    let kept_as = |id: ExprId| {
        let mut others =
            producer.stores.iter().filter(|other| other.buffer != buffer && other.value == id);
        others.find(|other| {
            is_whole(other) && other.index.vars().without(store.index.vars()).is_empty()
        })
    };
    let needed = producer.exprs.needed(&[store.value], |id| kept_as(id).is_some());
    let usable = needed.iter().all(|&id| match (kept_as(id), &producer.exprs[id]) {
        (Some(other), _) => !rules.updated.contains(&other.buffer),
        (None, Expr::Reduce(_)) => false,
        (None, Expr::Load(load)) => !rules.updated.contains(&load.buffer),
        _ => true,
    });
    usable.then_some(())?;

    let (mut exprs, same) = (Exprs::default(), Substitution::default());
    let mut originals = producer.exprs.needed(&[store.value], |_| false).into_iter();
    let imported = exprs.import(&producer.exprs, &[store.value], &same, |exprs, expr| {
        let id = originals.next().expect("each expression is copied in turn");
        exprs.add(kept_as(id).map_or(expr, |other| {
            let (index, dtype) = (other.index.clone(), producer.exprs.dtype(id));
            Expr::load(other.buffer, dtype, index)
        }))
    });
    Some(Formula { buffer, index: store.index.clone(), value: imported.id(store.value), exprs })
}

/// Where a load is in a dense index. A guard's variable is taken to be inside it, as it is wherever the
/// value counts. Otherwise the elements of a padded row would seem to run into the next.
fn solve_under_guard(dense: &Index, load: &Load) -> Substitution {
    let (mut inward, mut outward) = (Substitution::default(), Substitution::default());
    for Bound { index, limit } in &load.guard {
        if let &[(Atom::Var(var), 1)] = index.terms()
            && *limit < var.extent
            && !inward.names(var)
        {
            let inside = Var { extent: *limit, ..var };
            inward.insert(var, Index::from(inside) + -index.offset());
            outward.insert(inside, index.clone());
        }
    }
    let under = |substitution: &Substitution, index: &Index| {
        index.substitute(&|var| substitution.get(var), &|&data| data.into())
    };
    let position = solve(dense, &under(&inward, &load.index));
    by_stride(dense).into_iter().map(|var| (var, under(&outward, &position.get(var)))).collect()
}

/// The reader, with each load of the buffer replaced by its formula.
fn inline(reader: &Nest, formula: &Formula) -> Option<Nest> {
    let dtype = formula.exprs.dtype(formula.value);
    let loads = || reader.loads().filter(|load| load.buffer == formula.buffer);
    let size = formula.exprs.needed(&[formula.value], |_| false).len() * loads().count();
    (size <= NEST_LIMIT && loads().all(|load| load.dtype == dtype)).then_some(())?;
    let mut nest = reader.rewritten(&Substitution::default(), |exprs, expr| match expr {
        Expr::Load(load) if load.buffer == formula.buffer => {
            let position = solve_under_guard(&formula.index, &load);
            let imported =
                exprs.import(&formula.exprs, &[formula.value], &position, |exprs, mut expr| {
                    if let Expr::Load(inner) = &mut expr {
                        inner.guard.extend_from_slice(&load.guard);
                    }
                    exprs.add(expr)
                });
            // Unused expressions would cost another copy of the nest.
            if load.guard.is_empty() {
                return imported.id(formula.value);
            }
            let (holds, zero) = (exprs.all_within(load.guard), exprs.add(Expr::Constant(dtype, 0)));
            exprs.add(Expr::Select(holds, imported.id(formula.value), zero))
        }
        other => exprs.add(other),
    });
    nest.prune();
    nest.refine();
    // An index that keeps a division is slow in ways that the cost does not see.
    let divisions = |nest: &Nest| nest.indices().filter(|index| index.divides()).count();
    (divisions(&nest) <= divisions(reader) || nest.rows() < 64).then_some(nest)
}
